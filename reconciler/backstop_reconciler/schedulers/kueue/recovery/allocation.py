"""Allocates room to the recovering jobs in one pass: first the holds for lost GPUs, then a route for each job."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model.decisions import Pool, Route
from backstop_reconciler.model.queueing import FlavorResource, Workload
from backstop_reconciler.placement import fit
from backstop_reconciler.schedulers.kueue import projection
from backstop_reconciler.schedulers.kueue.guarantee import Guarantors
from backstop_reconciler.schedulers.kueue.holds import carriers, lost_gpus
from backstop_reconciler.schedulers.kueue.parking import sparing
from backstop_reconciler.schedulers.kueue.quota.ledger import Ledger
from backstop_reconciler.schedulers.kueue.recovery import absent_nodes, turns
from backstop_reconciler.schedulers.kueue.recovery.moves import RecoveringJob, giving_up_quota
from backstop_reconciler.schedulers.kueue.router import Router
from backstop_reconciler.schedulers.kueue.view import View

REORDER_UP_TO = 4
"""With more recoveries at once they choose strictly by rank, since a second attempt would double a long plan."""


@dataclass(frozen=True, slots=True)
class Allocation:
    pools: list[Pool]
    holds: Mapping[carriers.Place, int]
    """The holds that the lost GPUs call for."""
    routes: Mapping[str, Route]
    """By Workload's UID, in the order in which the jobs chose."""
    guarantors: Guarantors
    staying: Ledger
    """The quota of the jobs that stay, without holds."""
    left_waiting: frozenset[str]
    """The UIDs of the guaranteed jobs that got no room."""
    room: fit.Room | None = None
    """The nodes, with every job on its route. It is left out if there is no job."""

    @property
    def parked(self) -> frozenset[str]:
        """The UIDs of the borrowers that are to be parked now."""
        return _victims(route for route in self.routes.values() if route.parks_now)

    @property
    def victims(self) -> frozenset[str]:
        """The UIDs of all jobs that are to be parked or preempted."""
        return _victims(route for route in self.routes.values() if route.has_room)


def _victims(routes: Iterable[Route]) -> frozenset[str]:
    return frozenset(victim.uid for route in routes for victim in route.forecast.victims)


def allocate(view: View, losses: Mapping[str, Loss], jobs: Mapping[str, RecoveringJob]) -> Allocation:
    """The largest pods choose first, so that small ones do not break up the nodes that the large ones need."""
    losses = absent_nodes.with_vacated(view, losses, jobs.values())
    promised = {w.recovery.parked_for for w in view.tracked_workloads if w.recovery}
    by_rank = sorted(jobs.values(), key=lambda j: (not j.was_broken, j.workload.uid not in promised, j.workload.rank))
    order, may_reorder = by_rank, len(jobs) <= REORDER_UP_TO
    if may_reorder:
        order = sorted(by_rank, key=lambda job: (not job.was_broken, -view.largest_pod_gpus(job.workload)))
    allocated = _with_parked_gone(view, losses, order)
    if may_reorder and allocated.left_waiting and any(route.has_room for route in allocated.routes.values()):
        order, allocated = _second_attempt(view, losses, by_rank, order, allocated)
    if any(route.last_resort for route in allocated.routes.values()):
        # The borrowers' own settings count last, so that they change nothing but which borrowers go.
        gentle = _with_parked_gone(view, losses, order, spares=True)
        return gentle if sparing.is_fair(gentle.routes, allocated.routes) else allocated
    return allocated


def with_planned(
    view: View, losses: Mapping[str, Loss], jobs: Sequence[RecoveringJob], before: Allocation
) -> Allocation:
    """Adds the last of these jobs, which awaits room. The others keep their routes, so it gets only what they leave."""
    assert before.room
    job, losses, found = jobs[-1], absent_nodes.with_vacated(view, losses, jobs), None
    while True:
        parked = _victims([found] if found else [])
        held = _holds(view, losses, jobs, before.victims | parked)
        ledger = projection.ledger_with_holds(view, held.leaving, held.holds)
        for uid, route in before.routes.items():
            if queue := view.queue_of(view.workloads[uid]):
                ledger.charge(
                    ledger.tree.queues[queue.name], route.forecast.usage if route.gets_quota else route.reserved
                )
        room = before.room.fork()
        room.evict({*parked, *giving_up_quota([job])})
        router = Router(view, ledger, room, held.guarantors, {other.workload.uid for other in jobs}, spares=True)
        route = _route(router, job, job.may_park and bool(held.guarantors.of(job.workload)), frozenset(before.routes))
        if not route.parks_now:
            routes = {**before.routes, job.workload.uid: found if found and route.has_room else route}
            return Allocation(held.pools, held.holds, routes, held.guarantors, held.staying, before.left_waiting, room)
        # A borrower may leave GPUs on a lost node, which grows the hold.
        found = _joined(found, route)


def _second_attempt(
    view: View,
    losses: Mapping[str, Loss],
    by_rank: list[RecoveringJob],
    order: list[RecoveringJob],
    first: Allocation,
) -> tuple[list[RecoveringJob], Allocation]:
    """One job's choice may be what keeps another waiting. So that one chooses first, or other borrowers are taken."""

    def waiting(allocated: Allocation) -> list[bool]:
        return [job.workload.uid in allocated.left_waiting for job in by_rank]

    attempts = [sorted(by_rank, key=lambda job: job.workload.uid not in first.left_waiting)]
    if first.victims:
        attempts.append([replace(job, untouchable=first.victims) for job in order])
    for attempt in attempts:
        # No job is made to wait for the sake of one that ranks below it.
        if waiting(second := _with_parked_gone(view, losses, attempt)) < waiting(first):
            return attempt, second
    return order, first


def _with_parked_gone(
    view: View, losses: Mapping[str, Loss], order: Sequence[RecoveringJob], spares: bool = False
) -> Allocation:
    """Repeats the pass without the borrowers that it parks. One may leave GPUs on a lost node, which grows the hold."""
    parking: dict[str, Route] = {}
    while True:
        allocated = _one_pass(view, losses, order, _victims(parking.values()), parking.keys(), spares)
        routes = allocated.routes
        if unhelped := next((uid for uid in parking if not routes[uid].has_room), None):
            order = [replace(job, may_park=False) if job.workload.uid == unhelped else job for job in order]
            parking = {}
        elif allocated.parked:
            parking |= {uid: _joined(parking.get(uid), route) for uid, route in routes.items() if route.parks_now}
        else:
            parked = {
                uid: replace(
                    route, waits_its_turn=routes[uid].waits_its_turn, reserved=routes[uid].reserved, parks_early=True
                )
                for uid, route in parking.items()
            }
            return replace(allocated, routes={**routes, **parked})


def _joined(earlier: Route | None, later: Route) -> Route:
    if not earlier:
        return later
    forecast = replace(later.forecast, victims=earlier.forecast.victims + later.forecast.victims)
    return replace(earlier, forecast=forecast, last_resort={**earlier.last_resort, **later.last_resort})


class _Held(NamedTuple):
    leaving: Mapping[str, Workload]
    staying: Ledger
    guarantors: Guarantors
    guaranteed: list[RecoveringJob]
    displaced: list[carriers.DisplacedJob]
    pools: list[Pool]
    holds: Mapping[carriers.Place, int]


def _holds(view: View, losses: Mapping[str, Loss], order: Sequence[RecoveringJob], parked: Collection[str]) -> _Held:
    """The holds for lost GPUs once these jobs and borrowers have left, with what was found on the way to them."""
    uids = {job.workload.uid for job in order}
    leaving = projection.leavers(view, (*giving_up_quota(order), *parked))
    staying = projection.ledger(view, leaving)
    guarantors = Guarantors(view, staying, [job.workload for job in order if not job.replacement])
    guaranteed = [job for job in order if guarantors.of(job.workload)]
    replaced_pods = [pod for job in order if job.replacement for pod in job.replacement.running]
    pools = lost_gpus.pools(view, losses, leaving.keys(), going=replaced_pods)
    displaced = _displaced_jobs(view, losses, order, leaving, guarantors)
    holds: Mapping[carriers.Place, int] = {}
    if view.settings.recovery.holds and pools:
        backed = list(_with_unplaced_pods(view, pools, staying, guaranteed, {*leaving, *uids}))
        holds = carriers.place(view, backed, losses, staying, displaced, leaving.values())
    return _Held(leaving, staying, guarantors, guaranteed, displaced, pools, holds)


def _one_pass(
    view: View,
    losses: Mapping[str, Loss],
    order: Sequence[RecoveringJob],
    parked: Collection[str],
    parking_for: Collection[str],
    spares: bool,
) -> Allocation:
    leaving, staying, guarantors, guaranteed, displaced, pools, holds = _holds(view, losses, order, parked)
    if not order:
        return Allocation(pools, holds, {}, guarantors, staying, frozenset())

    room, uids = projection.room(view, losses, leaving), {job.workload.uid for job in order}
    ledger, booked = projection.ledger_with_holds(view, leaving, holds), room.fork()
    router = Router(view, ledger, booked, guarantors, uids, _prefers_parking(view, guaranteed), spares)
    recovered = frozenset(job.workload.uid for job in displaced if job.guarantor) - uids
    routes = _route_all(view, router, guaranteed, order, recovered)
    routes = turns.taking_turns(view, routes, room, guarantors, _slow(view, losses, order).difference(parking_for))
    waiting = frozenset(job.workload.uid for job in guaranteed if not routes[job.workload.uid].has_room)
    return Allocation(pools, holds, routes, guarantors, staying, waiting, booked)


def _prefers_parking(view: View, guaranteed: Sequence[RecoveringJob]) -> bool:
    """Parking is done at once. Kueue preempts for one job after another, and each choice could spoil the next.

    For a job that is saving its work, Kueue would preempt only once that is over.
    """
    kinds = {(view.largest_pod_gpus(job.workload), view.queue_of(job.workload)) for job in guaranteed}
    return len(kinds) > 1 or any(job.is_planned for job in guaranteed)


def _slow(view: View, losses: Mapping[str, Loss], jobs: Iterable[RecoveringJob]) -> set[str]:
    return {job.workload.uid for job in jobs if not turns.is_recent(view, losses, job.workload, job.affected)}


def _route_all(
    view: View,
    router: Router,
    guaranteed: Sequence[RecoveringJob],
    order: Sequence[RecoveringJob],
    recovered: frozenset[str],
) -> dict[str, Route]:
    """Guaranteed jobs get room, then quota is kept for those that wait, and the other jobs share what is left."""

    def route(job: RecoveringJob, may_park: bool) -> Route:
        # A job that only lacks a node may not displace a guaranteed one that has recovered. They could swap for ever.
        return _route(router, job, may_park, job.untouchable if job.was_broken else job.untouchable | recovered)

    routes = {job.workload.uid: route(job, job.may_park) for job in guaranteed}
    # Quota that is kept for one job could block another of its cohort that is on its way to quota.
    busy = {view.cohort_of(job.workload) for job in guaranteed if routes[job.workload.uid].gets_quota}
    for job in guaranteed:
        uid = job.workload.uid
        if routes[uid].may_get_room and job.may_keep_room and view.cohort_of(job.workload) not in busy:
            routes[uid] = replace(routes[uid], reserved=router.reserve(job.workload))
    return routes | {job.workload.uid: route(job, False) for job in order if job.workload.uid not in routes}


def _route(router: Router, job: RecoveringJob, may_park: bool, untouchable: frozenset[str]) -> Route:
    if job.replacement:
        return router.route_pods(job.workload, job.replacement.running, job.replacement.shapes, may_park, untouchable)
    return router.route(job.workload, may_park, untouchable, job.awaits_room)


def _displaced_jobs(
    view: View,
    losses: Mapping[str, Loss],
    order: Sequence[RecoveringJob],
    leaving: Collection[str],
    guarantors: Guarantors,
) -> list[carriers.DisplacedJob]:
    """The jobs that are or were moved off a node that is still lost. That node's hold goes in their cohort."""
    jobs = {w.uid: RecoveringJob(w) for w in view.tracked_workloads if w.recovery and w.has_quota}
    recovering = {job.workload.uid: job for job in order}
    jobs = {uid: job for uid, job in jobs.items() if uid not in leaving} | recovering
    displaced, lost = [], {name for name, loss in losses.items() if not loss.only_crashed_programs}
    for job in sorted(jobs.values(), key=lambda job: job.workload.rank):
        workload = job.workload
        if (queue := view.queue_of(workload)) and not lost.isdisjoint(job.lost_nodes):
            is_recovering = workload.uid in recovering or workload.requeued
            claim, guarantor = view.claim(workload), guarantors.of(workload)
            displaced.append(carriers.DisplacedJob(workload, queue, guarantor, claim, job.lost_nodes, is_recovering))
    return displaced


def _with_unplaced_pods(
    view: View, pools: Iterable[Pool], staying: Ledger, guaranteed: Sequence[RecoveringJob], moving: Collection[str]
) -> Iterator[Pool]:
    """A pod with no node uses quota but no GPU. The hold is smaller by that much, as far as guaranteed jobs need it."""
    unplaced, needs = Counter[FlavorResource](), Counter[FlavorResource]()
    for pod in view.pods_on[""]:
        workload = view.workload_of(pod)
        if pod.state == "live" and workload and workload.uid not in moving and not workload.in_recovery:
            unplaced.update({q: view.in_quota(q.resource, pod.requests) for q in view.gpu_usage(workload.usage)})
    for job in guaranteed:
        needs.update({} if job.replacement else view.claim(job.workload))
    for pool in pools:
        quotas, extra = [FlavorResource(flavor, pool.resource) for flavor in pool.flavors], 0
        if guaranteed and (idle := sum(unplaced[quota] for quota in quotas)):
            used = sum(staying.used(queue, quota) for quota in quotas for queue in staying.tree.queues.values())
            extra = min(idle, max(0, used + sum(needs[quota] for quota in quotas) - pool.usable))
        yield replace(pool, usable=pool.usable + extra)
