"""The circuit breaker: when many nodes fail together, the cause is more likely ours than theirs."""

from collections.abc import Mapping
from dataclasses import dataclass

from backstop_core.settings import Settings
from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model.snapshot import Snapshot
from backstop_reconciler.signals.evidence import inventory


@dataclass(frozen=True, slots=True)
class Breaker:
    open_from: float | None
    faulty: tuple[str, ...] = ()
    fleet: int = 0


def breaker(snapshot: Snapshot, losses: Mapping[str, Loss], settings: Settings, now: float) -> Breaker:
    """Once open, it keeps counting the faults that opened it, and closes when few enough are left."""
    start = snapshot.state.breaker_from
    start = round(now - settings.breaker.window, 3) if start is None else start
    faulty = {
        node.name
        for node in snapshot.nodes
        if node.record and node.record.faults and not node.ignored
        if any(f.wants_fence and f.repair != "seen" and f.since >= start for f in node.record.faults)
    }
    for name, loss in losses.items():
        drop = loss.gone or (None if loss.explained else loss.withdrawn)
        if drop and drop.since + settings.recovery.withdrawn_for >= start:
            faulty.add(name)
    if len(faulty) <= settings.breaker.nodes:
        return Breaker(None)
    fleet = len({node.name for node in snapshot.nodes if inventory(node, settings)} | faulty)
    is_open = len(faulty) * 100 > settings.breaker.percent * fleet
    return Breaker(start if is_open else None, tuple(sorted(faulty)), fleet)
