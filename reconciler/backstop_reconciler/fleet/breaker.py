"""The circuit breaker and grants: when many nodes fail together, the cause is more likely ours than theirs.

A grant is our leave for an agent to fence a node on a sign that could be false across the whole fleet.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from backstop_core.faults import CLOCK_SLACK, COMPANIONS
from backstop_core.pause import Pause
from backstop_core.settings import Settings
from backstop_reconciler.fleet import capacity_drops, clocks, domains
from backstop_reconciler.fleet.losses import Loss, is_emptied
from backstop_reconciler.model.node_index import has_faults
from backstop_reconciler.model.snapshot import Snapshot
from backstop_reconciler.model.stored import CapacityDrop, State


@dataclass(frozen=True, slots=True)
class Breaker:
    open_from: float | None
    faulty: tuple[str, ...] = ()
    fleet: int = 0
    closed: float | None = None
    """For State.breaker_closed."""
    window: float = 0
    """For State.breaker_window."""


def breaker(
    snapshot: Snapshot,
    losses: Mapping[str, Loss],
    settings: Settings,
    now: float,
    drops: Iterable[CapacityDrop],
    undated: Iterable[CapacityDrop],
) -> Breaker:
    """The breaker is open while too many of the nodes that are still faulty failed within one window of each other.

    So it does not matter when we first see them. `undated` are the drops that our state has no room for. Each of
    those may belong to any window. The nodes of one NVLink domain count as one.
    """
    state, limits, drops = snapshot.state, settings.breaker, list(drops)
    # Shortening the window repairs no node, so it does not close an open breaker.
    opened_with = (state.breaker_from is not None and state.breaker_window) or limits.window
    window = max(opened_with, limits.window)
    always = {drop.node for drop in undated if _is_failure(drop, settings) and drop.since > state.breaker_dismissed}
    failures = sorted((*_faults(snapshot, settings, now), *_drops(snapshot, losses, drops, settings)))
    judged = None if state.breaker_closed is None else min(state.breaker_closed, now - window)
    domain = _domain_of(snapshot, settings, drops)
    dated = [failure for failure in failures if failure[1] not in always]
    start, faulty = _worst_window(dated, window, judged, domain) or (now, set())
    faulty |= always
    closed = round(now, 3) if state.breaker_from is not None else state.breaker_closed
    closed = closed if closed is not None and failures and failures[0][0] <= closed else None
    if len(faulty) <= limits.nodes:
        return Breaker(None, closed=closed)
    fleet = _gpu_nodes(snapshot, settings) | faulty
    if not _are_too_many(faulty, fleet, domain, settings):
        return Breaker(None, tuple(sorted(faulty)), len(fleet), closed)
    # Rounded down, since an older release counts the faults from this time on.
    opened = float(int(start)) if state.breaker_from is None else state.breaker_from
    return Breaker(opened, tuple(sorted(faulty)), len(fleet), state.breaker_closed, opened_with)


def would_open(snapshot: Snapshot, settings: Settings, failing: Collection[str]) -> bool:
    """Whether these nodes alone would open it, if they really failed together."""
    if len(failing) <= settings.breaker.nodes:
        return False
    return _are_too_many(failing, _gpu_nodes(snapshot, settings), _domain_of(snapshot, settings, ()), settings)


def _gpu_nodes(snapshot: Snapshot, settings: Settings) -> set[str]:
    return {node.name for node in snapshot.nodes if capacity_drops.inventory(node, settings)}


def _domain_of(snapshot: Snapshot, settings: Settings, drops: Iterable[CapacityDrop]) -> Callable[[str], str]:
    nodes, deleted = snapshot.node_index.by_name, {drop.node: drop.labels for drop in drops}
    return lambda name: domains.counted_as(
        name, nodes[name].labels if name in nodes else deleted.get(name, {}), settings
    )


def _are_too_many(
    faulty: Collection[str], fleet: Collection[str], domain: Callable[[str], str], settings: Settings
) -> bool:
    limits, hit, every = settings.breaker, len(set(map(domain, faulty))), len(set(map(domain, fleet)))
    # A fleet of a few racks has too few domains to pass the limit, yet a false sign would fence all of it.
    is_everywhere = hit >= min(2, every) and len(faulty) * 100 > max(limits.percent, 50) * len(fleet)
    return is_everywhere or (hit > limits.nodes and hit * 100 > limits.percent * every)


def after_resume(state: State, pause: Pause | None, now: float) -> State:
    """Notes the last `pause` or `resume`. A `resume` closes an open breaker for the failures up to then."""
    if not pause or pause.at == state.pause_seen:
        return state
    if not pause.is_on and state.breaker_from is not None:
        state = replace(state, breaker_dismissed=round(min(now, pause.at + CLOCK_SLACK), 3))
    return replace(state, pause_seen=pause.at)


def _faults(snapshot: Snapshot, settings: Settings, now: float) -> Iterator[tuple[float, str]]:
    """A drill or a declared fault is no false alarm. Nor is a fault that a borrower's own program has caused.

    On a node that was emptied for maintenance, a fault moves no job, and is most likely the work itself.
    """
    state = snapshot.state
    caused = {fault for strike in state.strikes.values() if strike.is_borrower for fault in strike.faults}
    for node in snapshot.node_index.where(has_faults):
        if node.ignored or (node.maintenance and is_emptied(snapshot, node, settings)):
            continue
        excused = {fault.id for fault in node.faults if (node.name, fault.id) in caused}
        if excused:
            excused |= {fault.id for fault in node.faults if fault.reason in COMPANIONS}
        for fault in node.faults:
            counts = (
                fault.wants_fence and fault.repair_evidence != "seen" and not (fault.is_ordered or fault.id in excused)
            )
            began = clocks.began(node, fault, state, now)
            if counts and began > state.breaker_dismissed:
                yield began, node.name


def _is_failure(drop: CapacityDrop, settings: Settings) -> bool:
    return drop.cause != "Cordoned" and capacity_drops.counts(drop, settings)


def _drops(
    snapshot: Snapshot, losses: Mapping[str, Loss], drops: Iterable[CapacityDrop], settings: Settings
) -> list[tuple[float, str]]:
    """Nodes that fail together are noticed seconds apart. So once one has lasted, those that followed it count too."""
    dismissed = snapshot.state.breaker_dismissed
    found = [
        (at + settings.recovery.withdrawn_for, name)
        for name, loss in losses.items()
        if (drop := loss.gone or (None if loss.explained else loss.withdrawn))
        if not is_emptied(snapshot, loss.node, settings)
        for at in drop.times
        if at > dismissed
    ]
    latest, nodes = max((at for at, _ in found), default=0), snapshot.node_index.by_name
    for drop in drops:
        followed = drop.node not in losses and dismissed < drop.since <= latest and _is_failure(drop, settings)
        if followed and not (drop.node in nodes and is_emptied(snapshot, nodes[drop.node], settings)):
            found.append((latest, drop.node))
    return found


def _worst_window(
    failures: Sequence[tuple[float, str]], window: float, judged: float | None, domain: Callable[[str], str]
) -> tuple[float, set[str]] | None:
    """The start and the nodes of the window with the most domains and then nodes, of those that end after `judged`."""
    hit, nodes, first, most, worst = Counter[str](), Counter[str](), 0, (0, 0), slice(0)

    def count(node: str, change: int) -> None:
        for inside, name in ((hit, domain(node)), (nodes, node)):
            inside[name] += change
            if not inside[name]:
                del inside[name]

    for last, (at, node) in enumerate(failures):
        count(node, 1)
        while failures[first][0] < at - window:
            count(failures[first][1], -1)
            first += 1
        if (len(hit), len(nodes)) > most and (judged is None or at > judged):
            most, worst = (len(hit), len(nodes)), slice(first, last + 1)
    return (failures[worst.start][0], {node for _, node in failures[worst]}) if any(most) else None


def grants(snapshot: Snapshot, settings: Settings, now: float) -> dict[str, frozenset[str]]:
    """Fault ids by node. Each waits one poll, so that a sign on many nodes opens the breaker first."""
    found = {}
    for node in snapshot.node_index.where(has_faults):
        waiting = [f for f in node.faults if f.needs_grant and f.repair_evidence != "seen"]
        if confirmed := frozenset(
            f.id
            for f in waiting
            if now - clocks.began(node, f, snapshot.state, now) >= settings.detection.poll_interval
        ):
            found[node.name] = confirmed
    return found
