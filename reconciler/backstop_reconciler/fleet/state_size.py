"""Keeps our state within the 1 MiB of a ConfigMap. Each part has its own share, so none crowds out another."""

import itertools
from collections.abc import Callable, Mapping
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from backstop_core.notices import Notice
from backstop_reconciler.model.stored import STATE_REF, CapacityDrop, Recovery, State

KIB = 1 << 10
DROPS, RESTARTS, REQUEUES, MINOR = 500 * KIB, 300 * KIB, 80 * KIB, 32 * KIB
CLOSING = 200
"""The bytes by which an open restart's record may still grow."""
FULL = "StateFull"
_WORTH = {"Deleted": 0, "NotReady": 1, "Withdrawn": 2, "Cordoned": 3}
"""The lowest is kept first. Only we know of a deleted node, and a cordon breaks no job."""

T = TypeVar("T")


def size(value: object) -> int:
    """In bytes, and never less than it takes as stored."""
    return len(msgspec.json.encode(value))


def _first_within(items: list[T], share: int) -> list[T]:
    """The longest start of the list that fits in so many bytes, with a comma after each item."""
    totals = itertools.accumulate(size(item) + 1 for item in items)
    return items[: len(list(itertools.takewhile(lambda total: total <= share, totals)))]


def _full(part: str, effect: str) -> Notice:
    return Notice(STATE_REF, FULL, f"Our state has no room for all {part}. {effect}", part)


def drops(found: tuple[CapacityDrop, ...], state: State) -> tuple[tuple[CapacityDrop, ...], list[CapacityDrop]]:
    """The drops that we can remember, and the rest. Older ones come first, so each plan makes the same choice."""
    if not found:
        return found, []
    # Restarts that an older release began are never cut, and what a later one stored is not ours to cut.
    share = DROPS - max(0, size(state.restarts) - RESTARTS) - len(state.unread.encode())
    if size(found) <= share:
        return found, []
    ranked = sorted(found, key=lambda drop: (_WORTH.get(drop.cause, 0), drop.since, drop.node))
    kept = _first_within(ranked, share)
    return tuple(sorted(kept, key=lambda drop: (drop.node, drop.cause))), ranked[len(kept) :]


def forgotten(cut: list[CapacityDrop]) -> tuple[Notice, ...]:
    if not cut:
        return ()
    effect = (
        f"{len(cut)} are left out, such as {cut[0].cause} of node {cut[0].node}. They move no job and get no hold "
        "until there is room. All but cordons count towards the breaker"
    )
    return (_full("losses of capacity", effect),)


def needs(record: Recovery, key: str) -> int:
    """What a restart takes of RESTARTS. One that is over gives way to new ones."""
    return 0 if record.is_over else size((key, record)) + CLOSING


def trimmed(state: State) -> tuple[State, tuple[Notice, ...]]:
    """Cuts the parts other than the drops, the oldest entries first."""
    notices = []

    def cut(part: dict[str, T], share: int, rank: Callable[[T], float], name: str, effect: str) -> dict[str, T]:
        if not part or size(part) <= share:
            return part
        notices.append(_full(name, effect))
        return dict(_first_within(sorted(part.items(), key=lambda item: (rank(item[1]), item[0])), share))

    def newest(times: Mapping[str, float]) -> float:
        return -max(times.values(), default=0)

    uncounted = "The oldest are forgotten, and no longer count towards recovery.maxRequeuesPerHour"
    going = {key: record for key, record in state.restarts.items() if not record.is_over}
    over = {key: record for key, record in state.restarts.items() if record.is_over}
    state = replace(
        state,
        restarts=going | cut(over, RESTARTS - size(going), lambda r: -r.phase_since, "past restarts", uncounted),
        requeues=cut(state.requeues, REQUEUES, newest, "past requeues", uncounted),
        evicted_holds=cut(
            state.evicted_holds, MINOR, lambda b: -b.until, "evicted holds", "Some are made again without a pause"
        ),
        strikes=cut(state.strikes, MINOR, lambda s: -s.at, "suspects", "The oldest are forgotten"),
        first_seen=cut(state.first_seen, MINOR, float, "faults on fast clocks", "Some of their grants come late"),
    )
    return state, tuple(notices)
