"""Keeps from the backlog the quota that a recovery frees beyond its job's own.

A borrower of 16 GPUs may make room for a pod of 8. A waiting job that got the other 8 at once would have its pods
Pending beside the gang's, and could split the node that was cleared. So that quota is held until the gang is placed.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping

from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.routes import Route
from backstop_reconciler.recovery import stuck_pods
from backstop_reconciler.schedulers.kueue import projection
from backstop_reconciler.schedulers.kueue.holds import carriers
from backstop_reconciler.schedulers.kueue.holds.carriers import Place
from backstop_reconciler.schedulers.kueue.quota.ledger import Account
from backstop_reconciler.schedulers.kueue.recovery import allocation, moves
from backstop_reconciler.schedulers.kueue.recovery.allocation import Allocation, RecoveringJob
from backstop_reconciler.schedulers.kueue.recovery.turns import is_recent
from backstop_reconciler.schedulers.kueue.view import View

SURPLUS = "surplus"
"""The `earmark_for` of these holds, which serve all recoveries of their cohort tree."""
WHILE_PODS_END = 64
"""GPUs. At least this much free quota is held for a Job that waits for its old pods, since any new job goes to the
emptiest node first. A cohort with more to spare goes on admitting."""


def taken_gpus(view: View, workload: Workload, route: Route | None) -> int:
    """The GPUs of all that are evicted for it. Its route no longer shows those that are already leaving."""
    victims = route.forecast.victims if route and route.has_room else ()
    recorded = workload.recovery.takes_gpus if workload.recovery and workload.in_recovery else 0
    return max(recorded, sum(sum(view.gpu_usage(victim.usage).values()) for victim in victims))


def wanted(
    view: View,
    allocated: Allocation,
    moving: Mapping[str, RecoveringJob],
    going: Iterable[Workload],
    losses: Mapping[str, Loss],
) -> Counter[Place]:
    jobs = {w.uid: w for w in going if w.requeued and w.running} | {uid: job.workload for uid, job in moving.items()}
    most, homes = Counter[Place](), set[Account]()
    if not view.settings.recovery.holds:
        return most
    unbound = any(view.index.workload_of.get(pod.uid) in jobs for pod in view.pods_on[""])
    waiting = (
        projection.room(view, losses, projection.leavers(view, allocation.requeuing(moving))).waiting if unbound else ()
    )
    for workload, amount in _claims(view, allocated, jobs.values(), moving, {uid for uid, _ in waiting}):
        if amount and (queue := view.queue_of(workload)) and allocated.guarantors.of(workload):
            route = allocated.routes.get(workload.uid)
            homes.update(queue.path())
            for flavor_resource in view.gpu_usage(
                route.forecast.usage if route and route.has_room else view.claim(workload)
            ):
                most[Place(queue.root, flavor_resource)] += amount
    if not most:
        return most
    book = allocated.staying.fork()
    for (account, flavor_resource), amount in allocated.holds.items():
        book.charge(account, {flavor_resource: amount})
    for uid, route in allocated.routes.items():
        for victim in route.forecast.victims if route.quota_is_reserved else ():
            if not (victim.hold or book.lacks(victim)):
                book.remove(victim)
        if queue := view.queue_of(jobs[uid]):
            gets_quota = route.quota_is_reserved if route.has_room else route.gets_quota and not route.waits_its_turn
            book.charge(queue, route.forecast.usage if gets_quota else route.reserved)
    free = Counter({place: min(amount, book.unused(*place)) for place, amount in most.items()})
    parked = [w for w in view.tracked_workloads if w.parked and w.recovery and w.recovery.parked_for in jobs]
    parked += [view.workloads[uid] for uid in allocated.parked]
    emptied = {queue.name for queue in map(view.queue_of, parked) if queue}
    # Another queue's waiting job would have time to take a room that stands empty until old pods have gone.
    for uid, workload in jobs.items():
        if (queue := view.queue_of(workload)) and _awaits_old_pods(view, workload, moving.get(uid)):
            emptied.update(other.name for other in queue.root.queues())
    return carriers.place_surplus(view, book, +free, homes, SURPLUS, emptied)


def _awaits_old_pods(view: View, workload: Workload, job: RecoveringJob | None) -> bool:
    going = job.affected.pods if job and job.affected else ()
    return stuck_pods.awaits_old_pods(view, workload, going) and moves.may_keep_room(view, workload)


def _claims(
    view: View,
    allocated: Allocation,
    jobs: Iterable[Workload],
    moving: Mapping[str, RecoveringJob],
    lacks_nodes: Collection[str],
) -> Iterator[tuple[Workload, int]]:
    """The most that is held for each job, so that a large cohort with quota to spare does not stand still."""
    for workload in jobs:
        route, own = allocated.routes.get(workload.uid), sum(view.gpu_usage(view.claim(workload)).values())
        if route and route.has_room and (route.replaces or not route.quota_is_reserved):
            yield workload, own
        elif route and not route.has_room:
            # Free quota that it cannot use lies in pieces too small for its pods. Those must not be filled again.
            yield workload, own if route.may_get_room and moving[workload.uid].may_keep_room else 0
        elif not route and workload.uid in lacks_nodes and moves.may_keep_room(view, workload):
            yield workload, own
        elif _awaits_old_pods(view, workload, moving.get(workload.uid)):
            # Its room stands empty until its old pods have gone, and a new job could land there first.
            yield workload, max(own, taken_gpus(view, workload, route), WHILE_PODS_END)
        elif (route and moving[workload.uid].affected) or is_recent(view, {}, workload, None):
            yield workload, taken_gpus(view, workload, route)
