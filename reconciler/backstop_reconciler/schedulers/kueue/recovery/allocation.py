"""For a set of recovering jobs: the capacity that is left, the holds that are needed, and each job's route."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model.queueing import FlavorResource, Usage, Workload
from backstop_reconciler.model.routes import Pool, Route
from backstop_reconciler.recovery.affected_jobs import AffectedJob
from backstop_reconciler.schedulers.kueue.guarantee import Guarantors
from backstop_reconciler.schedulers.kueue.holds import carriers, diff, lost_gpus
from backstop_reconciler.schedulers.kueue.holds.carriers import DisplacedJob, Place
from backstop_reconciler.schedulers.kueue.parking import sparing
from backstop_reconciler.schedulers.kueue.parking.borrowers import gpus_in_use
from backstop_reconciler.schedulers.kueue.projection import leavers, ledger, room
from backstop_reconciler.schedulers.kueue.quota.ledger import Ledger, Tree
from backstop_reconciler.schedulers.kueue.recovery.pod_replacement import Replacement
from backstop_reconciler.schedulers.kueue.recovery.turns import is_recent, pod_gpus, taking_turns
from backstop_reconciler.schedulers.kueue.router import Router
from backstop_reconciler.schedulers.kueue.view import View

REORDER_UP_TO = 4
"""Recoveries at once. With more, a second order is not tried, since that would double a long plan."""


@dataclass(frozen=True, slots=True)
class RecoveringJob:
    """A Workload that is about to be requeued (`hit` says why), or that was and has not been admitted again."""

    workload: Workload
    affected: AffectedJob | None = None
    may_park: bool = False
    may_keep_room: bool = False
    """If it must wait, quota that comes free may be kept for it."""
    replacement: Replacement | None = None
    """Set if it keeps its quota, and only some of its pods are replaced."""
    why_whole: str = ""
    """Why it is requeued, where one would expect a replacement."""

    @property
    def was_broken(self) -> bool:
        """A fault broke one of its pods. Otherwise it only lacks a node."""
        recovery = self.workload.recovery if self.workload.in_recovery else None
        return bool((self.affected and self.affected.pods) or (recovery and recovery.pods))


@dataclass(frozen=True, slots=True)
class Allocation:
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
    return frozenset(w.uid for route in routes if route.parks_now for w in route.forecast.victims)


def requeuing(recovering: Mapping[str, RecoveringJob]) -> list[str]:
    """The UIDs of those that give up their quota."""
    return [uid for uid, job in recovering.items() if not job.replacement]


def ledger_with_holds(
    view: View, leaving: Mapping[str, Workload], wanted: Mapping[Place, int], kept: Iterable[Workload] = ()
) -> Ledger:
    """As Kueue will see it once the wanted holds, and the queues of ours that they need, exist."""
    queues = {queue.name: queue for queue in [*(place.queue() for place in wanted), *view.snapshot.queues]}
    tree = Tree(queues.values(), view.snapshot.cohorts)
    return ledger(view, leaving, tree, [*diff.as_workloads(wanted, view.now), *kept])


class _Approach(NamedTuple):
    unplaced: Mapping[str, Usage] = {}
    """An admitted pod that has no node uses quota but no GPU, so a full hold leaves less quota free than there are
    free GPUs. The hold is smaller by this usage, by Workload's UID."""
    largest_first: bool = False
    """Jobs with large pods choose first, so that small pods do not break up the nodes that they need."""
    last_first: bool = False
    """The order is reversed, in case the first job's choice is what keeps another waiting."""
    spared: frozenset[str] = frozenset()
    """Borrowers that are left alone, in case others would make room for more jobs."""
    prefers_parking: bool = False
    spares: bool = False
    """Other victims are sought for those that have a disruption budget or would not survive."""


def allocate(view: View, losses: Mapping[str, Loss], recovering: Mapping[str, RecoveringJob]) -> Allocation:
    """Holds and routes for these jobs. The borrowers' own settings count last, so they change nothing else."""
    approach, found = _best_approach(view, losses, recovering)
    if not any(route.last_resort for route in found.routes.values()):
        return found
    gentle = _settled(view, losses, recovering, approach._replace(spares=True))
    return gentle if sparing.is_fair(gentle.routes, found.routes) else found


def _best_approach(
    view: View, losses: Mapping[str, Loss], recovering: Mapping[str, RecoveringJob]
) -> tuple[_Approach, Allocation]:
    """Another approach is taken only if it is no worse for any of the jobs."""
    chosen, best = _Approach(), _settled(view, losses, recovering, _Approach())
    unplaced = _unplaced(view, leavers(view, requeuing(recovering))) if any(price(view, best, recovering)) else {}
    by_holds = [chosen, _Approach(unplaced)] if unplaced else [chosen]
    few = 1 < len(recovering) <= REORDER_UP_TO
    unlike = few and len({pod_gpus(view, job.workload) for job in recovering.values()}) > 1
    for approach in by_holds[1:] + [found._replace(largest_first=True) for found in by_holds if unlike]:
        other = _settled(view, losses, recovering, approach)
        new, old = price(view, other, recovering), price(view, best, recovering)
        # If all fit either way, large pods go first: small ones fit in more places if the forecast is off.
        safer = approach.largest_first and not (approach.unplaced or new[0])
        if is_no_worse(new, old) and (new != old or safer):
            chosen, best = approach, other
    if not (few and any(route.has_room for route in best.routes.values())):
        return chosen, best
    # Kueue would preempt for one job after another, and each choice could spoil the next. Parking is done at once.
    if any(route.preempts for route in best.routes.values()) and any(
        r.waits_its_turn and r.has_room for r in best.routes.values()
    ):
        other = _settled(view, losses, recovering, chosen._replace(prefers_parking=True))
        if is_no_worse(price(view, other, recovering), price(view, best, recovering)):
            chosen, best = chosen._replace(prefers_parking=True), other
    waiting = price(view, best, recovering)[0]
    victims = frozenset(w.uid for route in best.routes.values() if route.has_room for w in route.forecast.victims)
    retries = [found._replace(last_first=True) for found in by_holds] + [chosen._replace(spared=victims)] * bool(
        victims
    )
    for approach in retries if waiting else ():
        other = _settled(view, losses, recovering, approach._replace(prefers_parking=True))
        if price(view, other, recovering)[0] < waiting and not any(route.preempts for route in other.routes.values()):
            return approach._replace(prefers_parking=True), other
    return chosen, best


def price(view: View, found: Allocation, recovering: Mapping[str, RecoveringJob]) -> tuple[set[str], int]:
    """The guaranteed jobs that must wait, and how many GPUs others lose for the rest."""
    routes = {uid: found.routes[uid] for uid, job in recovering.items() if found.guarantors.of(job.workload)}
    victims = (victim for route in routes.values() if route.has_room for victim in route.forecast.victims)
    return {uid for uid, route in routes.items() if not route.has_room}, sum(gpus_in_use(view, v) for v in victims)


def is_no_worse(new: tuple[set[str], int], old: tuple[set[str], int]) -> bool:
    """Compares two prices. No job may be made to wait for the sake of another, or of a lower cost."""
    return new[0] < old[0] or (new[0] == old[0] and new[1] <= old[1])


def _unplaced(view: View, leaving: Collection[str]) -> dict[str, Usage]:
    """By Workload's UID: the GPU quota of its pods that have no node. A recovering job's are about to get one."""
    found: dict[str, Counter[FlavorResource]] = {}
    for pod in view.pods_on[""]:
        workload = view.workload_of(pod)
        if pod.state == "live" and workload and workload.uid not in leaving and not workload.in_recovery:
            for flavor_resource in view.gpu_usage(workload.usage):
                found.setdefault(workload.uid, Counter())[flavor_resource] += view.in_quota(
                    flavor_resource.resource, pod.requests
                )
    return dict(found)


def _settled(
    view: View, losses: Mapping[str, Loss], recovering: Mapping[str, RecoveringJob], approach: _Approach
) -> Allocation:
    """Looks again after each round of parking: a borrower may leave GPUs on a lost node, which grows the hold."""
    parking: dict[str, Route] = {}
    while True:
        found = _survey(view, losses, recovering, parking, approach)
        if parking_did_not_help := next((uid for uid in parking if not found.routes[uid].has_room), None):
            recovering = {**recovering, parking_did_not_help: replace(recovering[parking_did_not_help], may_park=False)}
            parking = {}
        elif not found.parked:
            parks = {
                uid: replace(
                    route,
                    waits_its_turn=found.routes[uid].waits_its_turn,
                    reserved=found.routes[uid].reserved,
                    parks_early=True,
                )
                for uid, route in parking.items()
            }
            return replace(found, routes={**found.routes, **parks})
        else:
            for uid, route in found.routes.items():
                if route.parks_now:
                    earlier = parking[uid].forecast.victims if uid in parking else ()
                    forecast = replace(route.forecast, victims=earlier + route.forecast.victims)
                    first = parking.get(uid, route)
                    parking[uid] = replace(
                        first, forecast=forecast, last_resort={**first.last_resort, **route.last_resort}
                    )


def _keeping_room(
    view: View, router: Router, routes: Mapping[str, Route], recovering: Mapping[str, RecoveringJob]
) -> dict[str, Route]:
    """The routes of the guaranteed jobs that wait without quota, with what is kept for them.

    Nothing is kept while another guaranteed job of the cohort is on its way to quota, since that could block it.
    """
    roots = {uid: queue.root for uid in routes if (queue := view.queue_of(recovering[uid].workload))}
    busy = {roots[uid] for uid, route in routes.items() if route.gets_quota}
    return {
        uid: replace(route, reserved=router.keep(recovering[uid].workload))
        for uid, route in routes.items()
        if route.may_get_room and recovering[uid].may_keep_room and roots[uid] not in busy
    }


def _route(router: Router, job: RecoveringJob, may_park: bool, spared: frozenset[str]) -> Route:
    if job.replacement:
        return router.route_pods(job.workload, job.replacement.running, job.replacement.shapes, may_park, spared)
    return router.route(job.workload, may_park, spared)


def _survey(
    view: View,
    losses: Mapping[str, Loss],
    recovering: Mapping[str, RecoveringJob],
    parking: Mapping[str, Route],
    approach: _Approach,
) -> Allocation:
    leaving = leavers(view, (*requeuing(recovering), *_parked(parking.values())))
    staying = ledger(view, leaving)
    guarantors = Guarantors(view, staying, [job.workload for job in recovering.values() if not job.replacement])
    going = [pod for job in recovering.values() if job.replacement for pod in job.replacement.running]
    pools = lost_gpus.pools(view, losses, leaving.keys(), going=going)
    victims = []
    recovered = (
        w
        for w in view.tracked_workloads
        if w.recovery and w.has_quota and not (w.uid in leaving or w.uid in recovering)
    )
    for workload in sorted([*recovered, *(job.workload for job in recovering.values())], key=lambda w: w.rank):
        affected = recovering[workload.uid].affected if workload.uid in recovering else None
        nodes = (*(affected.nodes if affected else ()), *(workload.recovery.nodes if workload.recovery else ()))
        if (queue := view.queue_of(workload)) and not losses.keys().isdisjoint(nodes):
            is_recovering = workload.uid in recovering or workload.requeued
            victims.append(
                DisplacedJob(workload, queue, guarantors.of(workload), view.claim(workload), nodes, is_recovering)
            )
    holds: Mapping[Place, int] = {}
    if view.settings.recovery.holds and pools:
        idle = sum(
            (Counter(usage) for uid, usage in approach.unplaced.items() if uid not in leaving),
            Counter[FlavorResource](),
        )
        backed = [
            replace(p, usable=p.usable + sum(idle[FlavorResource(f, p.resource)] for f in p.flavors)) for p in pools
        ]
        holds = carriers.place(view, backed, losses, staying, victims, leaving.values())
    routes: dict[str, Route] = {}
    if recovering:
        book = ledger_with_holds(view, leaving, holds)
        open_room = room(view, losses, leaving)
        router = Router(
            view, book, open_room.fork(), guarantors, recovering.keys(), approach.prefers_parking, approach.spares
        )
        # Room that borrowers have already given up for one job is not handed to another.
        promised = {w.recovery.parked_for for w in view.tracked_workloads if w.recovery} | parking.keys()

        ordered = sorted(recovering.values(), key=lambda job: job.workload.rank, reverse=approach.last_first)
        ordered.sort(key=lambda job: (job.workload.uid not in promised, not job.was_broken))
        if approach.largest_first:
            ordered.sort(key=lambda job: (not job.was_broken, -pod_gpus(view, job.workload)))
        # A job that only lacks a node may not displace a guaranteed one that has recovered. They could swap for ever.
        settled = frozenset(v.workload.uid for v in victims if v.guarantor and v.workload.uid not in recovering)
        for job in (job for job in ordered if guarantors.of(job.workload)):
            spared = approach.spared if job.was_broken else approach.spared | settled
            routes[job.workload.uid] = _route(router, job, job.may_park, spared)
        routes |= _keeping_room(view, router, routes, recovering)
        for job in (job for job in ordered if job.workload.uid not in routes):
            routes[job.workload.uid] = _route(router, job, False, frozenset() if job.was_broken else settled)
        old = {uid for uid, job in recovering.items() if not is_recent(view, losses, job.workload, job.affected)}
        routes = taking_turns(view, routes, open_room, guarantors, old - parking.keys())
    return Allocation(pools, holds, routes, guarantors, staying)
