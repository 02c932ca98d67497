"""Which nodes have lost capacity, and whether so many did at once that the breaker must open."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from backstop_core.faults import WITHDRAWN, Fault
from backstop_core.quantity import Amounts
from backstop_core.settings import Settings
from backstop_reconciler.model import Node
from backstop_reconciler.model.snapshot import Snapshot
from backstop_reconciler.model.stored import Gap


@dataclass(frozen=True, slots=True)
class Loss:
    node: Node
    inventory: Amounts
    """Its accelerators when it was last healthy."""
    closed: bool
    """It takes no new work at all. Otherwise only what is no longer allocatable is lost."""
    faults: tuple[Fault, ...] = ()
    """Those that move jobs."""
    gone: Gap | None = None
    """Why nothing runs on it any more."""
    withdrawn: Gap | None = None
    explained: bool = False
    """The agent knows why the device plugin withholds a GPU."""


def _accelerators(amounts: Amounts, settings: Settings) -> dict[str, int]:
    return {name: count for name, count in amounts.items() if count and settings.is_accelerator(name)}


def gaps(snapshot: Snapshot, settings: Settings, now: float) -> tuple[Gap, ...]:
    """The gaps to remember, young ones included."""
    before: dict[tuple[str, str], Gap] = {(gap.node, gap.cause): gap for gap in snapshot.state.gaps}
    known, others = {gap.node for gap in before.values()}, bool(settings.recovery.lost_nodes)
    found: list[Gap] = []
    # Nodes share their amounts, so nearly all are cleared by a look-up.
    whole: dict[tuple[int, int], bool] = {}
    for node in snapshot.nodes:
        amounts = id(node.capacity), id(node.allocatable)
        if amounts not in whole:
            whole[amounts] = not _is_short(node, settings)
        odd = not whole[amounts] or node.name in known or (others and (node.cordoned or not node.ready))
        if odd and not node.ignored:
            found += _node_gaps(node, before, settings, now)
    if "Deleted" in settings.recovery.lost_nodes:
        keys = {key for flavor in snapshot.flavors for key in flavor.labels}
        deleted = {gap.node: gap for gap in before.values() if gap.cause == "Deleted"}
        for node, at in snapshot.deleted_nodes:
            if (inventory := _inventory(node, settings)) and not node.ignored:
                labels = {key: value for key, value in node.labels.items() if key in keys}
                deleted.setdefault(node.name, Gap(node.name, "Deleted", round(at, 3), inventory, labels))
        present, keep = {node.name for node in snapshot.nodes}, settings.recovery.forget_deleted_after
        found += [gap for gap in deleted.values() if gap.node not in present and now - gap.since < keep]
    return tuple(sorted(found, key=lambda gap: (gap.node, gap.cause)))


def _is_short(node: Node, settings: Settings) -> bool:
    return any(node.allocatable.get(name, 0) < n for name, n in _accelerators(node.capacity, settings).items())


def _node_gaps(node: Node, before: Mapping[tuple[str, str], Gap], settings: Settings, now: float) -> Iterator[Gap]:
    old = before.get((node.name, "Withdrawn"))
    capacity = _accelerators(node.capacity, settings)
    short = _is_short(node, settings)
    # A kubelet lowers capacity too once a plugin has been away for minutes, or comes back without a GPU.
    shrunk = old and (not capacity or any(0 < capacity.get(name, 0) < n for name, n in old.inventory.items()))
    if old and (short or not node.ready or (shrunk and not _is_meant(node, old, capacity))):
        yield old
    elif short and node.ready:
        yield Gap(node.name, "Withdrawn", round(now, 3), capacity)
    for cause in settings.recovery.lost_nodes:
        applies = {"NotReady": not node.ready, "Cordoned": node.cordoned}.get(cause)
        if applies and (inventory := _inventory(node, settings)):
            yield before.get((node.name, cause)) or Gap(node.name, cause, round(now, 3), inventory)


def _is_meant(node: Node, gap: Gap, capacity: Amounts) -> bool:
    """A lower capacity is a new set-up if an operator says so, or if the agent found every GPU well with it."""
    if not node.record:
        return False
    well = bool(capacity) and not node.record.faults and node.record.inventory.resources == capacity
    return well or node.record.cleared_at > gap.since


def _inventory(node: Node, settings: Settings, gap: Gap | None = None) -> dict[str, int]:
    sources = (node.capacity, node.record.inventory.resources if node.record else {}, gap.inventory if gap else {})
    names = {name for source in sources for name in _accelerators(source, settings)}
    return {name: max(source.get(name, 0) for source in sources) for name in sorted(names)}


def find(snapshot: Snapshot, known: tuple[Gap, ...], settings: Settings, now: float) -> dict[str, Loss]:
    by_node: dict[str, dict[str, Gap]] = {}
    for gap in known:
        by_node.setdefault(gap.node, {})[gap.cause] = gap
    deleted = [Node(g.node, "", g.labels, g.inventory, {}, ready=False) for g in known if g.cause == "Deleted"]
    losses = {}
    for node in (*snapshot.nodes, *deleted):
        record = node.record
        if not (node.name in by_node or (record and record.faults) or (node.taints and node.fenced)) or node.ignored:
            continue
        young = by_node.get(node.name, {})
        faults = record.faults if record else ()
        ripe = {cause: gap for cause, gap in young.items() if now - gap.since >= settings.recovery.withdrawn_for}
        withheld = bool(record and record.withheld)
        # In observe mode no agent fences, so the plan is made as if they had.
        fenced = node.fenced or (settings.mode == "observe" and not withheld and any(f.fences for f in faults))
        explained = withheld or any(fault.reason == WITHDRAWN for fault in faults)
        if fenced or explained or ripe:
            losses[node.name] = Loss(
                node,
                _inventory(node, settings, young.get("Withdrawn")),
                closed=fenced or bool(ripe.keys() - {"Withdrawn"}),
                faults=tuple(fault for fault in faults if fault.moves_jobs) if fenced or withheld else (),
                gone=ripe.get("Deleted") or ripe.get("NotReady"),
                withdrawn=ripe.get("Withdrawn"),
                explained=explained or any(fault.wants_fence for fault in faults),
            )
    return losses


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
        gap = loss.gone or (None if loss.explained else loss.withdrawn)
        if gap and gap.since + settings.recovery.withdrawn_for >= start:
            faulty.add(name)
    if len(faulty) <= settings.breaker.nodes:
        return Breaker(None)
    fleet = len({node.name for node in snapshot.nodes if _inventory(node, settings)} | faulty)
    is_open = len(faulty) * 100 > settings.breaker.percent * fleet
    return Breaker(start if is_open else None, tuple(sorted(faulty)), fleet)


def grants(snapshot: Snapshot, settings: Settings, now: float) -> dict[str, frozenset[str]]:
    """Soft faults that may be fenced. They wait one poll, in which a fleet-wide sign opens the breaker."""
    found = {}
    for node in snapshot.nodes:
        if not (node.record and node.record.faults):
            continue
        waiting = [f for f in node.record.faults if f.needs_grant and f.repair != "seen"]
        if ripe := frozenset(f.id for f in waiting if now - f.since >= settings.detection.poll_interval):
            found[node.name] = ripe
    return found
