"""Given who moves: the capacity that is left, the holds that it calls for, and each mover's route."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from backstop_reconciler.fleet.losses import Loss, open_nodes
from backstop_reconciler.model import Workload
from backstop_reconciler.model.index import NOBODY
from backstop_reconciler.model.routes import Pool, Route, Way
from backstop_reconciler.placement import fit
from backstop_reconciler.recovery.affected import AffectedJob
from backstop_reconciler.schedulers.kueue.holds import capacity, hold_changes, hold_places
from backstop_reconciler.schedulers.kueue.holds.hold_places import Place, Victim
from backstop_reconciler.schedulers.kueue.quota.ledger import Ledger, Tree
from backstop_reconciler.schedulers.kueue.routing.guarantee import Guarantors
from backstop_reconciler.schedulers.kueue.routing.routes import Router
from backstop_reconciler.schedulers.kueue.view import View


@dataclass(frozen=True, slots=True)
class RecoveringJob:
    """A Workload that is about to be requeued (it has a hit), or was and has no quota again yet."""

    workload: Workload
    hit: AffectedJob | None = None
    may_park: bool = False


@dataclass(frozen=True, slots=True)
class Outlook:
    pools: list[Pool]
    holds: Mapping[Place, int]
    routes: Mapping[str, Route]
    guarantors: Guarantors
    staying: Ledger

    @property
    def parked(self) -> frozenset[str]:
        """The UIDs of the borrowers that are to be parked."""
        return _parked(self.routes.values())


def _parked(routes: Iterable[Route]) -> frozenset[str]:
    return frozenset(w.uid for route in routes if route.way == Way.PARK for w in route.verdict.victims)


def leavers(view: View, moving: Iterable[str] = ()) -> dict[str, Workload]:
    """Those with quota who are about to give it up."""
    evicted = (w for w in view.unusual if not (w.running or view.is_stuck(w)))
    return {w.uid: w for w in (*evicted, *(view.workloads[uid] for uid in moving)) if w.has_quota}


def ledger(
    view: View, leaving: Mapping[str, Workload], tree: Tree | None = None, holds: Iterable[Workload] = ()
) -> Ledger:
    found = Ledger(tree or view.tree, view.index.rosters, holds)
    for workload in leaving.values():
        if workload.queue in found.tree.queues:
            found.remove(workload)
    return found


def ledger_with_holds(
    view: View, leaving: Mapping[str, Workload], wanted: Mapping[Place, int], kept: Iterable[Workload] = ()
) -> Ledger:
    """As Kueue will see it once the wanted holds, and the queues of ours that they need, exist."""
    queues = {queue.name: queue for queue in [*(place.queue() for place in wanted), *view.snapshot.queues]}
    tree = Tree(queues.values(), view.snapshot.cohorts)
    return ledger(view, leaving, tree, [*hold_changes.as_workloads(wanted, view.now), *kept])


def room(view: View, losses: Mapping[str, Loss], leaving: Collection[str], as_now: bool = False) -> fit.Room:
    found = fit.Room(open_nodes(view, losses), view.index, as_now, view.snapshot.nodes)
    found.evict(leaving)
    unbound = ((view.workload_of(pod), pod) for pod in view.pods_on[""] if pod.state == "live")
    found.line_up(
        (w.uid if w else NOBODY, pod) for w, pod in unbound if not w or (w.has_quota and w.uid not in leaving)
    )
    for workload in view.unusual:
        # Readmitted a moment ago: its pods are on their way.
        landing = workload.requeued and workload.has_quota and workload.uid not in leaving
        if landing and not any(pod.state == "live" for pod in view.pods_of[workload.uid]):
            found.seat_all(workload.uid, fit.admitted_gang(workload, view.flavors))
    return found


def survey(view: View, losses: Mapping[str, Loss], movers: Mapping[str, RecoveringJob]) -> Outlook:
    """Looks again after each round of parking: a borrower may leave GPUs on a lost node, which grows the hold."""
    parking: dict[str, Route] = {}
    while True:
        found = _survey(view, losses, movers, parking)
        if vain := next((uid for uid in parking if not found.routes[uid].has_room), None):
            movers, parking = {**movers, vain: replace(movers[vain], may_park=False)}, {}
        elif not found.parked:
            return replace(found, routes={**found.routes, **parking})
        else:
            for uid, route in found.routes.items():
                if route.way == Way.PARK:
                    earlier = parking[uid].verdict.victims if uid in parking else ()
                    verdict = replace(route.verdict, victims=earlier + route.verdict.victims)
                    parking[uid] = replace(parking.get(uid, route), verdict=verdict)


def _survey(
    view: View, losses: Mapping[str, Loss], movers: Mapping[str, RecoveringJob], parking: Mapping[str, Route]
) -> Outlook:
    leaving = leavers(view, (*movers, *_parked(parking.values())))
    staying = ledger(view, leaving)
    guarantors = Guarantors(view, staying, [mover.workload for mover in movers.values()])
    pools = capacity.pools(view, losses, leaving.keys())
    victims = []
    recovered = (w for w in view.unusual if w.recovery and w.has_quota and w.uid not in leaving)
    for workload in sorted([*recovered, *(mover.workload for mover in movers.values())], key=lambda w: w.rank):
        hit = movers[workload.uid].hit if workload.uid in movers else None
        nodes = (*(hit.nodes if hit else ()), *(workload.recovery.nodes if workload.recovery else ()))
        if (queue := view.queue_of(workload)) and not losses.keys().isdisjoint(nodes):
            recovering = workload.uid in movers or workload.requeued
            victims.append(Victim(workload, queue, guarantors.of(workload), view.claim(workload), nodes, recovering))
    holds: Mapping[Place, int] = {}
    if view.settings.recovery.holds and pools:
        holds = hold_places.place(view, pools, losses, staying, victims, leaving.values())
    routes = {}
    if movers:
        book = ledger_with_holds(view, leaving, holds)
        router = Router(view, book, room(view, losses, leaving), guarantors, movers.keys())
        # Room that borrowers have already given up for one job is not handed to another.
        promised = {w.hold.earmark_for for w in view.holds if w.hold} | parking.keys()
        promised |= {w.recovery.parked_for for w in view.unusual if w.recovery}

        def turn(mover: RecoveringJob) -> tuple[object, ...]:
            return mover.workload.uid not in promised, not guarantors.of(mover.workload), mover.workload.rank

        routes = {m.workload.uid: router.route(m.workload, m.may_park) for m in sorted(movers.values(), key=turn)}
    return Outlook(pools, holds, routes, guarantors, staying)
