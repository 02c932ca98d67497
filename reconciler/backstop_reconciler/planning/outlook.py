"""Given who moves: the capacity that is left, the holds that it calls for, and each mover's route."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from backstop_reconciler.model import Pod, Workload
from backstop_reconciler.planning import capacity, fit, guarantee, hold_changes, hold_places
from backstop_reconciler.planning.affected import Hit
from backstop_reconciler.planning.hold_places import Place, Victim
from backstop_reconciler.planning.losses import Loss
from backstop_reconciler.planning.quota import Account, Ledger, Tree
from backstop_reconciler.planning.routes import Route, Router, Way
from backstop_reconciler.planning.view import View


@dataclass(frozen=True, slots=True)
class Mover:
    """A Workload that is about to be requeued (it has a hit), or was and has no quota again yet."""

    workload: Workload
    hit: Hit | None = None
    may_park: bool = False


@dataclass(frozen=True, slots=True)
class Outlook:
    pools: list[capacity.Pool]
    holds: Mapping[Place, int]
    routes: Mapping[str, Route]
    guarantors: Mapping[str, Account]
    staying: Ledger

    @property
    def parked(self) -> frozenset[str]:
        """The UIDs of the borrowers that are to be parked."""
        return _parked(self.routes.values())


def _parked(routes: Iterable[Route]) -> frozenset[str]:
    return frozenset(w.uid for route in routes if route.way == Way.PARK for w in route.verdict.victims)


def _staying(view: View, leaving: Collection[str]) -> dict[str, Workload]:
    return {
        uid: workload
        for uid, workload in view.workloads.items()
        if uid not in leaving and (workload.running or (view.is_stuck(workload) and not workload.over))
    }


def room(view: View, losses: Mapping[str, Loss], leaving: Collection[str]) -> fit.Room:
    staying = _staying(view, leaving)

    def tenant_of(pod: Pod) -> str | None:
        workload = view.workload_of.get(pod.uid)
        return fit.NOBODY if not workload else workload.uid if workload.uid in staying else None

    nodes = (node for node in view.snapshot.nodes if capacity.is_open(node, losses.get(node.name)))
    found = fit.Room.of(nodes, view.snapshot.pods, tenant_of)
    for workload in sorted((w for w in staying.values() if w.phase == "queued"), key=lambda w: w.rank):
        # Readmitted a moment ago: its pods are on their way.
        if not any(pod.state == "live" for pod in view.pods_of[workload.uid]):
            found.seat_all(workload.uid, fit.gang(workload, [p.flavors for p in workload.pod_sets], view.flavors))
    return found


def survey(view: View, losses: Mapping[str, Loss], movers: Mapping[str, Mover]) -> Outlook:
    """Looks again after each round of parking: a borrower may leave GPUs on a lost node, which grows the hold."""
    parking: dict[str, Route] = {}
    while True:
        found = _survey(view, losses, movers, parking)
        if vain := next((uid for uid in parking if found.routes[uid].way not in (Way.KUEUE, Way.PARK)), None):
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
    view: View, losses: Mapping[str, Loss], movers: Mapping[str, Mover], parking: Mapping[str, Route]
) -> Outlook:
    leaving = {*movers, *_parked(parking.values())}
    staying = _staying(view, leaving)
    guarantors = guarantee.guarantors(view, [*staying.values(), *(mover.workload for mover in movers.values())])
    ledger = Ledger(view.tree, staying.values())
    pools = capacity.pools(
        view, losses, lambda pod: (w := view.workload_of.get(pod.uid)) is not None and w.uid in staying
    )

    victims = []
    for workload in [*(w for w in staying.values() if w.recovery), *(mover.workload for mover in movers.values())]:
        hit = movers[workload.uid].hit if workload.uid in movers else None
        nodes = (*(hit.nodes if hit else ()), *(workload.recovery.nodes if workload.recovery else ()))
        if (queue := view.queue_of(workload)) and not losses.keys().isdisjoint(nodes):
            recovering = workload.uid in movers or workload.phase == "queued"
            victims.append(
                Victim(workload, queue, guarantors.get(workload.uid), view.claim(workload), nodes, recovering)
            )
    victims.sort(key=lambda victim: victim.workload.rank)
    holds = hold_places.place(view, pools, losses, ledger, victims) if view.settings.recovery.holds else {}

    routes = {}
    if movers:
        queues = {queue.name: queue for queue in [*(place.queue() for place in holds), *view.snapshot.queues]}
        tree = Tree(queues.values(), view.snapshot.cohorts)
        book = Ledger(tree, [*staying.values(), *hold_changes.as_workloads(holds, view.now)])
        router = Router(view, book, room(view, losses, leaving), guarantors, movers.keys())
        # Room that borrowers have already given up for one job is not handed to another.
        promised = {w.hold.earmark_for for w in view.holds if w.hold} | parking.keys()
        promised |= {w.recovery.parked_for for w in view.workloads.values() if w.recovery}
        for uid in sorted(movers, key=lambda u: (u not in promised, u not in guarantors, movers[u].workload.rank)):
            routes[uid] = router.route(movers[uid].workload, movers[uid].may_park)
    return Outlook(pools, holds, routes, guarantors, ledger)
