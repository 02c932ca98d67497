"""Every reservation that the recoveries want. A reservation is a hold that keeps quota from the backlog."""

import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping

from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model.decisions import Route
from backstop_reconciler.model.queueing import Hold
from backstop_reconciler.recovery import stuck_pods, survival
from backstop_reconciler.schedulers.kueue import projection
from backstop_reconciler.schedulers.kueue.holds import carriers, diff
from backstop_reconciler.schedulers.kueue.quota.ledger import Account, Ledger
from backstop_reconciler.schedulers.kueue.recovery import moves, room_first, turns
from backstop_reconciler.schedulers.kueue.recovery.allocation import Allocation
from backstop_reconciler.schedulers.kueue.recovery.situation import Situation
from backstop_reconciler.schedulers.kueue.recovery.stages import STAGES, Reserves, Stage
from backstop_reconciler.schedulers.kueue.view import View


def wanted(
    view: View,
    losses: Mapping[str, Loss],
    allocated: Allocation,
    jobs: Mapping[str, moves.RecoveringJob],
    staged: Iterable[tuple[Situation, Stage]],
) -> Iterator[diff.WantedHold]:
    if view.settings.recovery.holds:
        yield from filter(None, (_for_job(situation, STAGES[stage].reserves) for situation, stage in staged))
        yield from diff.at_places(_surplus(view, losses, allocated, jobs), diff.Purpose.SURPLUS, ())


def _for_job(situation: Situation, reserves: Reserves) -> diff.WantedHold | None:
    """A job's reservation is in its own queue, and stands in for the job."""
    view, workload, route = situation.view, situation.workload, situation.route
    if not route.has_room and reserves is not Reserves.NOTHING:
        purpose, usage = diff.Purpose.FREED_QUOTA, route.reserved
    elif reserves is not Reserves.ITS_QUOTA or not (
        situation.is_guaranteed or (situation.job.is_planned and route.has_room)
    ):
        return None
    elif route.waits_its_turn:
        purpose, usage = diff.Purpose.LATER_TURN, route.reserved
    else:
        purpose, usage = diff.Purpose.INACTIVE_JOB, route.forecast.usage
    queue, usage = view.queue_of(workload), {quota: n for quota, n in usage.items() if quota.resource != "pods"}
    # A Workload that deactivation deletes never comes back for its quota.
    if not (queue and usage) or survival.assess(view, workload).replaced_by:
        return None
    return diff.WantedHold(
        purpose, queue.root, queue.spec, Hold(queue.name, usage, workload.uid), f"kept for {workload.ref}"
    )


WHILE_PODS_END = 64
"""GPUs. At least this much free quota is held for a Job that waits for its old pods, since any new job goes to the
emptiest node first. A cohort with more to spare goes on admitting."""


def _surplus(
    view: View, losses: Mapping[str, Loss], allocated: Allocation, selected: Mapping[str, moves.RecoveringJob]
) -> Counter[carriers.Place]:
    admitted_again = (w for w in view.open_recoveries if w.requeued and w.running)
    jobs = {w.uid: moves.RecoveringJob(w, may_keep_room=moves.may_keep_room(view, w)) for w in admitted_again}
    jobs |= selected
    lacking_nodes = _lacking_nodes(view, losses, jobs, selected)
    most, freed, homes = Counter[carriers.Place](), Counter[carriers.Place](), set[Account]()
    for uid, job in jobs.items():
        route, queue = allocated.routes.get(uid), view.queue_of(job.workload)
        amount = _most_for(view, job, route, uid in lacking_nodes)
        if amount and queue and allocated.guarantors.of(job.workload):
            homes.update(queue.path())
            for gpus in view.gpu_usage(route.forecast.usage if route and route.has_room else view.claim(job.workload)):
                most[carriers.Place(queue.root, gpus)] += amount
                freed[carriers.Place(queue.root, gpus)] += _freed_ahead(view, job, route)
    if not most:
        return most
    ledger = _once_all_are_admitted(view, allocated)
    free = Counter({place: min(amount, ledger.unused(*place)) for place, amount in most.items()})
    placed = carriers.place_surplus(view, ledger, +free, homes, diff.SURPLUS, _emptied_queues(view, allocated, jobs))
    return placed + _in_the_borrowers_stead(free, freed, placed)


def _freed_ahead(view: View, job: moves.RecoveringJob, route: Route | None) -> int:
    """The GPUs of the borrowers that are parked for a planned move."""
    if not job.is_planned:
        return 0
    earlier, parking = view.making_room(job.workload), route.forecast.victims if route and route.parks_now else ()
    recorded = sum(map(view.gpus_asked, room_first.parked_for(view, job.workload.uid)))
    return max(recorded, earlier.gpus if earlier else 0) + sum(map(view.gpus_asked, parking))


def _in_the_borrowers_stead(
    free: Counter[carriers.Place], freed: Counter[carriers.Place], placed: Counter[carriers.Place]
) -> Counter[carriers.Place]:
    """Quota that no queue may carry is borrowed by a queue of ours, as far as the parked borrowers had it before."""
    left = free.copy()
    for (account, quota), amount in placed.items():
        left[carriers.Place(account.root, quota)] -= amount
    return Counter({place: amount for place, amount in (left & freed).items() if place.account.is_cohort})


def _lacking_nodes(
    view: View, losses: Mapping[str, Loss], jobs: Collection[str], selected: Mapping[str, moves.RecoveringJob]
) -> set[str]:
    """The UIDs of the admitted jobs with a pod that fits nowhere."""
    if not any(view.index.workload_of.get(pod.uid) in jobs for pod in view.pods_on[""]):
        return set()
    leaving = projection.leavers(view, moves.giving_up_quota(selected.values()))
    return {uid for uid, _ in projection.room(view, losses, leaving).waiting}


def _most_for(view: View, job: moves.RecoveringJob, route: Route | None, lacks_nodes: bool) -> int:
    """The most GPUs that are held for one job, so that a large cohort with quota to spare does not stand still."""
    workload = job.workload
    own = sum(view.gpu_usage(view.claim(workload)).values())
    if route and not route.has_room:
        # Free quota that it cannot use lies in pieces too small for its pods. Those must not be filled again.
        return own if route.may_get_room and job.may_keep_room else 0
    if not lacks_nodes and _freed_ahead(view, job, route):
        # Room is scarce, and what was made of it stands empty for a grace period or two.
        return sys.maxsize
    if (route.replaces or not route.quota_is_reserved) if route else (lacks_nodes and job.may_keep_room):
        return own
    if _awaits_old_pods(view, job):
        # Its room stands empty until its old pods have gone, and a new job could land there first.
        return max(own, moves.taken_gpus(view, workload, route), WHILE_PODS_END)
    return moves.taken_gpus(view, workload, route) if job.affected or turns.is_recent(view, {}, workload, None) else 0


def _awaits_old_pods(view: View, job: moves.RecoveringJob) -> bool:
    if job.is_planned and (job.affected or not job.workload.running):
        return True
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
