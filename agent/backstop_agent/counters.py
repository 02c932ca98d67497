"""How far a hardware counter rose lately. Totals mean nothing: they outlive repairs and can be reset."""

from dataclasses import dataclass

STEPS = 60


@dataclass(frozen=True, slots=True)
class Counter:
    value: int
    rises: tuple[tuple[float, int], ...] = ()

    @property
    def rise(self) -> int:
        return sum(amount for _, amount in self.rises)


def advance(before: Counter | None, value: int, now: float, window: float) -> Counter:
    if before is None:
        return Counter(value)
    rises = [(at, amount) for at, amount in before.rises if now - at < window]
    if value > before.value:
        # Rises close in time share an entry, which bounds the history.
        at, amount = rises.pop() if rises and now - rises[-1][0] < window / STEPS else (now, 0)
        rises.append((at, amount + value - before.value))
    return Counter(value, tuple(rises))
