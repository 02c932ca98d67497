"""The words of a recovery's Events: for the job itself, for the jobs that pay for it, and for queues with a hold."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from backstop_core.faults import CLOCK_SLACK
from backstop_core.notices import Notice
from backstop_core.text import duration, listed
from backstop_reconciler.model.actions import job_events
from backstop_reconciler.model.decisions import NO_OTHER_BORROWERS, Obstacle, Pool, Way, flavor_change, intent
from backstop_reconciler.model.directory import anonymous
from backstop_reconciler.model.queueing import FlavorResource, Workload
from backstop_reconciler.schedulers.kueue.holds import diff
from backstop_reconciler.schedulers.kueue.recovery.allocation import Allocation
from backstop_reconciler.schedulers.kueue.recovery.moves import RecoveringJob
from backstop_reconciler.schedulers.kueue.recovery.situation import Situation
from backstop_reconciler.schedulers.kueue.view import View

MOST_NAMED = 12


def _victims(view: View, workload: Workload) -> list[Workload]:
    """Those that Kueue has evicted for this recovery. It may have evicted others when it first admitted the job."""
    assert workload.recovery
    since = int(workload.recovery.room_since) - CLOCK_SLACK
    found = (victim for victim in view.index.evicted_for[workload.uid] if (victim.evicted_at or 0) >= since)
    return sorted(found, key=lambda victim: str(victim.ref))


def who_paid(view: View, workload: Workload) -> str:
    victims = _victims(view, workload)
    named = (f"{victim.ref} ({'parked' if victim.parked else 'preempted'})" for victim in victims)
    return f"Evicted for it: {listed(named, MOST_NAMED)}" if victims else "No other job was evicted for it"


def new_flavor(view: View, workload: Workload) -> str:
    """A sentence, if Kueue has admitted the job on other flavors than it had."""
    assert workload.recovery
    had = {FlavorResource(flavor, resource): amount for flavor, resource, amount in workload.recovery.usage}
    change = flavor_change(view.gpu_usage(had), view.gpu_usage(workload.usage))
    return f"It has moved {change}" if change else ""


def preempted(view: View) -> Iterator[Notice]:
    """For each job that Kueue has preempted for a recovery. A parked one has had its Event."""
    for workload in view.tracked_workloads:
        if (recovery := workload.recovery) and workload.in_recovery:
            for victim in (victim for victim in _victims(view, workload) if not victim.parked):
                job, cause = name_for(view, victim, workload), cause_for(victim, RecoveringJob(workload))
                message = f"Kueue preempted it to make room for {job}. {cause}"
                yield from job_events(victim, "PreemptedForRecovery", message, recovery.since)


def name_for(view: View, reader: Workload, workload: Workload) -> str:
    """How a recovering job is named to the owner of a job that makes room for it."""
    if reader.ref.namespace != workload.ref.namespace:
        return anonymous(workload, view.queue_name(workload))
    job = next((f"{owner.kind} {owner}" for owner in workload.owners if owner.kind != "Pod"), "the job")
    return f"{job} (Workload {workload.ref})"


def cause_for(reader: Workload, job: RecoveringJob) -> str:
    """A cause may name the broken job's pods, so another namespace learns only the node."""
    if reader.ref.namespace == job.workload.ref.namespace:
        return job.cause
    if job.is_planned and job.lost_nodes:
        return f"That job must leave node {job.lost_nodes[0]}"
    return f"That job lost the use of node {job.lost_nodes[0]}" if job.lost_nodes else "That job lost a node"


def of_stop(situation: Situation) -> Iterator[Notice]:
    """The Events that go with the write of a job's record."""
    view, workload, route, now = situation.view, situation.workload, situation.route, round(situation.view.now, 3)
    if affected := situation.job.affected:
        yield from job_events(workload, *announcement(situation), now)
    elif route.parks_now:
        yield from job_events(workload, "MakingRoom", intent(route), now)
    if situation.eviction_was_ignored:
        failure = "could not be set" if workload.awaits_eviction else "did not stop it"
        waited = duration(view.settings.recovery.deactivate_after)
        message = f"The condition Evicted {failure} within {waited}, so it is deactivated instead"
        yield from job_events(workload, "EvictionIgnored", message, now)
    for victim in route.preempted:
        if affected and (harm := route.last_resort.get(victim.uid)):
            message = f"Kueue is expected to preempt it for a guaranteed job, although {harm}: {NO_OTHER_BORROWERS}"
            yield from job_events(victim, "LastResort", message, victim.reserved_at)


def announcement(situation: Situation) -> tuple[str, str]:
    """The reason of the Event that opens a recovery, and its message."""
    job, route, role = situation.job, situation.route, "This borrowing job"
    if situation.is_guaranteed:
        # A job that its queue's policy gives no room is not called guaranteed.
        role = "This guaranteed job" if route.has_room else "This job, which fits in nominal quota,"
    if job.replacement:
        pods = listed(pod.name for pod in job.replacement.pods)
        scope = f"only {pods} must be replaced" if pods else "only a node is sought"
        return "Replacing", f"{job.cause}. {role} keeps its quota and its other pods, and {scope}: {intent(route)}"
    whole = f". All its pods restart, since {job.why_whole}" if job.why_whole else ""
    if job.workload.from_multikueue:
        words = "The job is evicted, and its MultiKueue manager is expected to dispatch it anew"
        return "HandedBack", f"{job.cause}. {words}{whole}"
    return "Requeued", f"{job.cause}. {role} is requeued: {intent(route)}{whole}"


def of_parking(situation: Situation, borrower: Workload) -> tuple[Notice, ...]:
    message = (
        f"Parked, since it runs on borrowed quota that the guaranteed job {situation.workload.ref} needs back. "
        f"It returns to the queue once that job is placed. {cause_for(borrower, situation.job)}"
    )
    if harm := situation.route.last_resort.get(borrower.uid):
        message += f". It goes as a last resort, although {harm}: {NO_OTHER_BORROWERS}"
    return job_events(borrower, "Parked", message, round(situation.view.now, 3))


def of_allocation(view: View, allocated: Allocation, situations: Iterable[Situation]) -> Iterator[Notice]:
    """For the jobs that must wait, and for the queues that carry a hold."""
    yield from _kept_waiting(view, allocated)
    yield from _carriers(view, allocated.pools)
    for situation in situations:
        if situation.runs_on and situation.route.parks_now:
            message = f"{situation.job.cause}. The job is to be moved: {intent(situation.route)}"
            yield from job_events(situation.workload, "MakingRoom", message, message, warning=False)
        # A job that is being stopped gets the Event that says so, and does not wait yet.
        if not situation.route.has_room and (situation.job.replacement or not situation.workload.running):
            yield from _waiting(situation, allocated.pools)


def of_parked(view: View, obstacles: Mapping[str, Obstacle]) -> Iterator[Notice]:
    """For the borrowers that cannot return yet. Any other job's obstacle is told from its decision."""
    for uid, obstacle in obstacles.items():
        if (record := view.workloads[uid].recovery) and not record.is_down:
            yield from job_events(view.workloads[uid], obstacle.code, obstacle.lead + obstacle.why, record.since)


def _waiting(situation: Situation, pools: Sequence[Pool]) -> tuple[Notice, ...]:
    """The Events of a job whose recovery has begun, and which has no room."""
    view, workload, route = situation.view, situation.workload, situation.route
    since = workload.recovery.since if workload.recovery and workload.in_recovery else round(view.now, 3)
    if situation.job.replacement:
        return job_events(
            workload, "WaitingForCapacity", f"It keeps its quota and its healthy pods, but {route.why}", since
        )
    needs = view.gpu_usage(view.claim(workload))
    pools = [pool for pool in pools if any(map(pool.covers, needs))]
    asked = " and ".join(f"{amount} {gpus.resource}" for gpus, amount in needs.items())
    stays = route.way == Way.STAY_INACTIVE
    where = "stays inactive, so that no one is preempted in vain" if stays else "waits in the queue"
    message = "; ".join([f"It needs {asked or 'room'}", *map(str, pools)]) + f". It {where}: {route.why}"
    if route.reserved:
        message += (
            f". Quota that comes free is kept for it, for {duration(view.settings.recovery.keep_room_for)} at most"
        )
    return job_events(workload, "WaitingForCapacity", message, (since, route.way.name, [pool.usable for pool in pools]))


def _carriers(view: View, pools: Sequence[Pool]) -> Iterator[Notice]:
    """On each ClusterQueue that carries a hold, and on its LocalQueues, where its users look."""
    if view.recovery_just_started:
        return
    carried: dict[str, Counter[tuple[str, tuple[str, ...]]]] = {}
    holds = [w.hold for w in view.holds if w.hold and w.running and w.hold.nodes]
    # While a hold still names other nodes, the Event would give an amount that does not go with its nodes.
    unsettled = {hold.queue for hold in holds if hold.nodes != diff.lost_nodes(hold, pools)}
    for hold in (hold for hold in holds if hold.queue not in unsettled):
        amounts = {(flavor_resource.resource, hold.nodes): amount for flavor_resource, amount in hold.usage.items()}
        carried.setdefault(hold.queue, Counter()).update(amounts)
    told = [(queue.name, queue.ref) for queue in view.kueue.queues if queue.name in carried and not queue.ours]
    told += [(local.queue, local.ref) for local in view.kueue.local_queues if not local.ours] if told else []
    for queue, about in told:
        for (resource, nodes), amount in carried.get(queue, {}).items():
            message = (
                f"{amount} {resource} of the quota of ClusterQueue {queue} are held, since GPUs are lost on "
                f"{listed(nodes)}. They come back when those nodes do"
            )
            yield Notice(about, "CarriesHold", message, f"{amount} {resource} {nodes}")


def _kept_waiting(view: View, allocated: Allocation) -> Iterator[Notice]:
    """For each pending Workload that would fit in its queue's own quota if we did not hold some of it."""
    for (account, held), amount in allocated.holds.items():
        if account.is_cohort:
            continue
        unused = allocated.staying.unused(account, held)
        for workload in view.pending_in(account.name):
            needs = workload.demand.get(held.resource, 0)
            # From 0.18 on, Kueue writes no verdict on a Workload that is like one that it has refused.
            refused = workload.seen_by_kueue or view.now - workload.created > view.settings.recovery.stranded_for
            if refused and workload.uid not in allocated.routes and unused - amount < needs <= unused:
                pool = next(pool for pool in allocated.pools if pool.covers(held))
                message = f"It needs {needs} {held.resource}; {pool}. It waits in the queue"
                yield from job_events(workload, "WaitingForCapacity", message, pool.usable)
