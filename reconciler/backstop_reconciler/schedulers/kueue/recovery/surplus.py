"""How much of the quota that a recovery frees beyond its job's own is kept from the backlog, and where.

A borrower of 16 GPUs may make room for a pod of 8. A waiting job that got the other 8 at once would have its pods
Pending beside the gang's, and could split the node that was cleared. So that quota is held until the gang is placed.
"""

from collections import Counter
from collections.abc import Collection, Mapping

from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.routes import Route
from backstop_reconciler.recovery import stuck_pods
from backstop_reconciler.schedulers.kueue import projection
from backstop_reconciler.schedulers.kueue.holds import carriers
from backstop_reconciler.schedulers.kueue.holds.diff import SURPLUS
from backstop_reconciler.schedulers.kueue.quota.ledger import Account, Ledger
from backstop_reconciler.schedulers.kueue.recovery import moves, turns
from backstop_reconciler.schedulers.kueue.recovery.allocation import Allocation
from backstop_reconciler.schedulers.kueue.view import View

WHILE_PODS_END = 64
"""GPUs. At least this much free quota is held for a Job that waits for its old pods, since any new job goes to the
emptiest node first. A cohort with more to spare goes on admitting."""


def taken_gpus(view: View, workload: Workload, route: Route | None) -> int:
    """The GPUs of all jobs that are evicted for this one. Its route no longer shows those that are already leaving."""
    victims = route.forecast.victims if route and route.has_room else ()
    recorded = workload.recovery.takes_gpus if workload.recovery and workload.in_recovery else 0
    return max(recorded, sum(sum(view.gpu_usage(victim.usage).values()) for victim in victims))


def wanted(
    view: View, losses: Mapping[str, Loss], allocated: Allocation, selected: Mapping[str, moves.RecoveringJob]
) -> Counter[carriers.Place]:
    admitted_again = (w for w in view.open_recoveries if w.requeued and w.running)
    jobs = {w.uid: moves.RecoveringJob(w, may_keep_room=moves.may_keep_room(view, w)) for w in admitted_again}
    jobs |= selected
    lacking_nodes = _lacking_nodes(view, losses, jobs, selected)
    most, homes = Counter[carriers.Place](), set[Account]()
    for uid, job in jobs.items():
        route, queue = allocated.routes.get(uid), view.queue_of(job.workload)
        amount = _most_for(view, job, route, uid in lacking_nodes)
        if amount and queue and allocated.guarantors.of(job.workload):
            homes.update(queue.path())
            for gpus in view.gpu_usage(route.forecast.usage if route and route.has_room else view.claim(job.workload)):
                most[carriers.Place(queue.root, gpus)] += amount
    if not most:
        return most
    ledger = _once_all_are_admitted(view, allocated)
    free = Counter({place: min(amount, ledger.unused(*place)) for place, amount in most.items()})
    return carriers.place_surplus(view, ledger, +free, homes, SURPLUS, _emptied_queues(view, allocated, jobs))


def _lacking_nodes(
    view: View, losses: Mapping[str, Loss], jobs: Collection[str], selected: Mapping[str, moves.RecoveringJob]
) -> set[str]:
    """The UIDs of the admitted jobs with a pod that fits nowhere."""
    if not any(view.index.workload_of.get(pod.uid) in jobs for pod in view.pods_on[""]):
        return set()
    leaving = projection.leavers(view, moves.requeuing(selected.values()))
    return {uid for uid, _ in projection.room(view, losses, leaving).waiting}


def _most_for(view: View, job: moves.RecoveringJob, route: Route | None, lacks_nodes: bool) -> int:
    """The most GPUs that are held for one job, so that a large cohort with quota to spare does not stand still."""
    workload = job.workload
    own = sum(view.gpu_usage(view.claim(workload)).values())
    if route and not route.has_room:
        # Free quota that it cannot use lies in pieces too small for its pods. Those must not be filled again.
        return own if route.may_get_room and job.may_keep_room else 0
    if (route.replaces or not route.quota_is_reserved) if route else (lacks_nodes and job.may_keep_room):
        return own
    if _awaits_old_pods(view, job):
        # Its room stands empty until its old pods have gone, and a new job could land there first.
        return max(own, taken_gpus(view, workload, route), WHILE_PODS_END)
    return taken_gpus(view, workload, route) if job.affected or turns.is_recent(view, {}, workload, None) else 0


def _awaits_old_pods(view: View, job: moves.RecoveringJob) -> bool:
    broken = job.affected.pods if job.affected else ()
    return stuck_pods.awaits_old_pods(view, job.workload, broken) and moves.may_keep_room(view, job.workload)


def _once_all_are_admitted(view: View, allocated: Allocation) -> Ledger:
    """The quota once the holds exist, and each job has its room or its reservation."""
    ledger = allocated.staying.fork()
    for (account, held), amount in allocated.holds.items():
        ledger.charge(account, {held: amount})
    for uid, route in allocated.routes.items():
        for victim in route.forecast.victims:
            if route.quota_is_reserved and not (victim.hold or ledger.lacks(victim)):
                ledger.remove(victim)
        if queue := view.queue_of(view.workloads[uid]):
            gets_quota = route.quota_is_reserved if route.has_room else route.gets_quota and not route.waits_its_turn
            ledger.charge(queue, route.forecast.usage if gets_quota else route.reserved)
    return ledger


def _emptied_queues(view: View, allocated: Allocation, jobs: Mapping[str, moves.RecoveringJob]) -> set[str]:
    """The names of the queues that give even quota which their own waiting jobs want."""
    parked = [w for w in view.open_recoveries if w.recovery and w.recovery.parked_for in jobs]
    parked += [view.workloads[uid] for uid in allocated.parked]
    names = {queue.name for queue in map(view.queue_of, parked) if queue}
    # Another queue's waiting job would have time to take a room that stands empty until old pods have gone.
    for job in jobs.values():
        if (cohort := view.cohort_of(job.workload)) and _awaits_old_pods(view, job):
            names.update(queue.name for queue in cohort.queues())
    return names
