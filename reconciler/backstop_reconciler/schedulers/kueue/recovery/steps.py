"""The next writes for one recovering job: mark its pods, keep quota for it, park, and evict it or its broken pods."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from backstop_core.notices import Notice
from backstop_core.text import duration, listed
from backstop_reconciler.model.actions import (
    Action,
    AddHold,
    AdmitHold,
    Advance,
    Delete,
    Evict,
    EvictPod,
    MarkPod,
    Steps,
    Wake,
    job_events,
)
from backstop_reconciler.model.kubernetes import Pod
from backstop_reconciler.model.queueing import OUR_EVICTION, Hold, Usage, Workload
from backstop_reconciler.model.routes import NO_OTHER_BORROWERS, Route, Way, intent
from backstop_reconciler.model.stored import MAX_NAMED_PODS, Recovery
from backstop_reconciler.recovery import eligibility, machine, stuck_pods, survival
from backstop_reconciler.recovery.affected_jobs import AffectedJob
from backstop_reconciler.schedulers.kueue.holds import diff
from backstop_reconciler.schedulers.kueue.recovery import endings, events, reservations
from backstop_reconciler.schedulers.kueue.recovery.allocation import Allocation, RecoveringJob
from backstop_reconciler.schedulers.kueue.view import View

TURN_SECONDS = 2
"""How long an eviction waits for that of another job in the same ClusterQueue."""


@dataclass(frozen=True, slots=True)
class Progress:
    steps: Steps = ()
    notices: tuple[Notice, ...] = ()
    keeps_earmark: bool = False
    """The earmark stays, or these steps delete it themselves."""


def advance(
    view: View,
    job: RecoveringJob,
    allocated: Allocation,
    parked: Sequence[Workload],
    earmark: Workload | None,
    behind_another: bool = False,
) -> Progress:
    """`behind_another`: a job of its ClusterQueue has been evicted, and is about to get quota again."""
    workload, route = job.workload, allocated.routes[job.workload.uid]
    if job.replacement:
        return _replace(view, job, allocated, parked)
    waiting = _waiting(view, workload, allocated, route) if not route.has_room else ()
    # Once our eviction has freed its quota, Kueue would at once preempt in vain.
    competes = workload.active and not workload.from_multikueue and (not workload.queue or workload.our_eviction)
    harms = route.way == Way.STAY_INACTIVE and competes
    if job.affected or route.parks_now or workload.awaits_eviction or harms or _was_ignored(view, workload):
        return _stop(view, job, allocated, parked, earmark, behind_another)
    if not route.has_room:
        kept = tuple(_earmark(view, workload, route.reserved, earmark))
        stays = route.way == Way.STAY_INACTIVE or route.waits_its_turn or not workload.has_stopped
        joins = not (workload.active or stays or survival.lingering(view, workload))
        clocks = (
            _put_off_deadline(view, workload) if route.eviction_is_futile else _time_preemption(view, workload, route)
        )
        steps = (endings.requeued(view, workload),) if joins else tuple(clocks)
        return Progress((*kept, *steps), waiting, bool(route.reserved))
    if workload.active:
        if earmark:
            return Progress(
                (*_victim_marks(view, workload, route), Delete(earmark.ref), *_wake(view, workload)), (), True
            )
        return Progress(tuple(_time_preemption(view, workload, route)))
    if route.waits_its_turn or not workload.has_stopped:
        kept = tuple(_earmark(view, workload, route.reserved, earmark))
        return Progress(kept, keeps_earmark=route.quota_is_reserved)
    if survival.lingering(view, workload) or ((parked or earmark) and not _have_left(view, workload, parked)):
        return Progress(tuple(_earmark(view, workload, route.forecast.usage, earmark)), keeps_earmark=True)
    # Woken first, it joins the queue with the very write after the one that frees the quota.
    release = (*_wake(view, workload), Delete(earmark.ref)) if earmark else ()
    back = endings.requeued(view, workload, len(route.forecast.victims))
    return Progress((*_victim_marks(view, workload, route), *release, back), keeps_earmark=True)


def _replace(view: View, job: RecoveringJob, allocated: Allocation, parked: Sequence[Workload]) -> Progress:
    """The broken pods are evicted before anyone is parked, since the Eviction API may refuse."""
    workload, route, replacement = job.workload, allocated.routes[job.workload.uid], job.replacement
    assert replacement
    record = _record(view, job, allocated, evicts=True)
    steps: list[Action] = [record] if record.recovery != workload.recovery else []
    # Kueue seeks another node at once, preempts no one for it, and evicts the whole job if it finds none.
    is_clear = route.way == Way.KUEUE and not any(borrower.queue for borrower in parked)
    if not route.waits_its_turn and (is_clear or not replacement.by_kueue):
        steps += (EvictPod(pod, survival.may_count_as_done(view, pod)) for pod in replacement.evictable)
    if route.parks_now:
        steps += _park(view, workload, route, record.recovery)
    message = f"It keeps its quota and its healthy pods, but {route.why}"
    waiting = () if route.has_room else job_events(workload, "WaitingForCapacity", message, record.recovery.since)
    return Progress(tuple(steps), waiting)


def _stop(
    view: View,
    job: RecoveringJob,
    allocated: Allocation,
    parked: Sequence[Workload],
    earmark: Workload | None,
    behind: bool,
) -> Progress:
    """Room is made while the job still has its quota, or an earmark stands in for that."""
    workload, route = job.workload, allocated.routes[job.workload.uid]
    evicts = _can_evict(view, workload, route)
    lasts = allocated.guarantors.of(workload) and not survival.assess(view, workload).replaced_by
    needs_earmark = route.quota_is_reserved and lasts and view.settings.recovery.holds and not evicts
    kept = route.forecast.usage if needs_earmark else route.reserved
    steps = list(_earmark(view, workload, kept, earmark))
    record = _record(view, job, allocated, evicts)
    if workload.has_quota:
        steps += (MarkPod(pod, record.recovery.cause) for pod in survival.assess(view, workload).marks)
    if record.recovery != workload.recovery:
        steps.append(record)
    if route.parks_now:
        steps += _park(view, workload, route, record.recovery)
    # Kueue admits one job of a ClusterQueue in each cycle, and would give the second one's quota to a borrower.
    waits_its_turn = behind and route.has_room and view.now - record.recovery.phase_since < TURN_SECONDS
    # While its borrowers still have quota, Kueue would give the job the next flavor that has room.
    waits_for_quota = view.has_other_flavors(workload) and (route.parks_now or any(w.queue for w in parked))
    if evicts and not (waits_its_turn or waits_for_quota):
        message = f"{OUR_EVICTION} at {record.recovery.eviction_stamp}: {record.recovery.cause}"
        steps += (*_victim_marks(view, workload, route), Evict(workload, message))
    return Progress(tuple(steps), keeps_earmark=bool(kept))


def _uses_conditions(view: View, workload: Workload) -> bool:
    fell_back = workload.recovery and workload.in_recovery and workload.recovery.fell_back
    return view.settings.recovery.requeue_by == "eviction" and not fell_back


def _can_evict(view: View, workload: Workload, route: Route) -> bool:
    """An evicted job competes again at once. One that must not, or that Kueue must reset, is deactivated."""
    competes = route.way != Way.STAY_INACTIVE and not route.waits_its_turn and not survival.lingering(view, workload)
    plain = workload.running and workload.reserved_at > 0 and not workload.needs_full_eviction
    if workload.from_multikueue:
        competes, plain = True, workload.running
    lasts = not survival.assess(view, workload).replaced_by
    return competes and plain and lasts and _uses_conditions(view, workload) and not _was_ignored(view, workload)


def _was_ignored(view: View, workload: Workload) -> bool:
    """Whether the job still has its quota and its pods, well after we set out to evict it."""
    recovery = workload.recovery
    if not (recovery and workload.requeued and workload.has_quota and 0 < recovery.evicts == workload.reserved_at):
        return False
    limit = view.settings.recovery.deactivate_after
    if workload.awaits_eviction:
        return view.now - max(recovery.phase_since, view.snapshot.leading_since) > limit
    # A large job's pods go slowly, since its controller's requests are rate limited.
    unheeded = workload.evicted_at is not None and _untouched(view, workload) >= max(1, recovery.had_pods)
    return unheeded and view.now - max(recovery.phase_since, workload.evicted_at or 0) > limit


def _untouched(view: View, workload: Workload) -> int:
    """How many of its pods no one has deleted."""
    return sum(pod.state != "terminating" for pod in view.pods_of[workload.uid])


def _wake(view: View, workload: Workload) -> Steps:
    return (Wake(workload),) if _uses_conditions(view, workload) and not workload.queue else ()


def _time_preemption(view: View, workload: Workload, route: Route) -> Iterator[Advance]:
    """Records since when Kueue has failed to preempt for it. Kueue nearly always acts within the first seconds."""
    recovery = workload.recovery
    assert recovery
    late = view.now - recovery.phase_since >= view.settings.recovery.stranded_for
    due = late and workload.pending and route.way == Way.KUEUE and bool(route.forecast.victims)
    if due != bool(recovery.preemption_due):
        yield Advance(workload, replace(recovery, preemption_due=round(view.now, 3) if due else 0))


def _put_off_deadline(view: View, workload: Workload) -> Iterator[Advance]:
    """Left to Kueue, a job that no eviction can help would have borrowers preempted in vain."""
    recovery = workload.recovery
    assert recovery
    if view.now - max(recovery.since, recovery.waits_from) > view.settings.recovery.max_wait / 2:
        yield Advance(workload, replace(recovery, waits_from=round(view.now, 3)))


def _have_left(view: View, workload: Workload, parked: Sequence[Workload]) -> bool:
    pods = (pod for borrower in parked for pod in view.pods_of[borrower.uid] if pod.occupies)
    # A pod on a node that takes no new ones is in no one's way, and may never end.
    lingering = any(node.ready and not node.fenced for node in view.node_index.named(pod.node for pod in pods))
    return not lingering and not any(other.queue for other in (workload, *parked))


def _marks(view: View, victim: Workload, workload: Workload) -> Iterator[MarkPod]:
    """A victim whose pods we may not mark must not keep the job from coming back."""
    if not (victim.hold or victim.uid in view.snapshot.refused):
        why = f"Making room for {events.name_for(view, victim, workload)}"
        yield from (MarkPod(pod, why) for pod in survival.of_eviction(view, victim).marks)


def _victim_marks(view: View, workload: Workload, route: Route) -> Iterator[MarkPod]:
    """For the jobs that Kueue is expected to preempt."""
    for victim in route.forecast.victims if route.way == Way.KUEUE else ():
        yield from _marks(view, victim, workload)


def _earmark(view: View, workload: Workload, usage: Usage, existing: Workload | None) -> Iterator[Action]:
    """An earmark is a hold in the job's own queue. It keeps the backlog from taking quota as that is freed."""
    queue, usage = (
        view.queue_of(workload),
        {flavor_resource: n for flavor_resource, n in usage.items() if flavor_resource.resource != "pods"},
    )
    if not (queue and usage):
        return
    if not (existing and existing.hold and view.gpu_usage(existing.hold.usage) == view.gpu_usage(usage)):
        name = diff.free_name(view, "earmark", workload.uid)
        yield AddHold(name, Hold(queue.name, usage, workload.uid), queue.spec, f"kept for {workload.ref}")
        yield from [Delete(existing.ref)] if existing else ()
    elif not existing.running:
        yield AdmitHold(existing, queue.spec)


def _opened(view: View, affected: AffectedJob, allocated: Allocation, pods: Sequence[Pod]) -> Recovery:
    workload, before = affected.workload, affected.workload.recovery
    replaced_by = survival.assess(view, workload).replaced_by
    base = machine.begin(before, view.now)
    # While a node that it lost earlier is still down, that node's hold stays in this job's cohort.
    still_lost = (
        node for node in (before.nodes if before else ()) if any(node in pool.lost for pool in allocated.pools)
    )
    return replace(
        base,
        cause=affected.cause,
        nodes=tuple(dict.fromkeys((*affected.nodes, *base.nodes, *still_lost)))[:MAX_NAMED_PODS],
        pods=tuple(pod.uid for pod in pods[:MAX_NAMED_PODS]) or base.pods,
        requeues=eligibility.requeues_with(view, affected, replaced_by),
        usage=tuple((*flavor_resource, amount) for flavor_resource, amount in sorted(workload.usage.items())),
        charges=workload.charges,
        disposable=bool(replaced_by),
        queue=workload.queue,
        gpus=view.gpu_count(workload),
        # A recovery that goes on is still held to the size that the job had when it began.
        pod_count=base.pod_count or workload.admitted_pods,
        finished_pods=base.finished_pods if base.pod_count else view.finished_pods(workload),
    )


def _record(view: View, job: RecoveringJob, allocated: Allocation, evicts: bool) -> Advance:
    """The write of the job's record. Unless the job is to be evicted, the same write deactivates it."""
    workload, affected, now = job.workload, job.affected, round(view.now, 3)
    route, replacement = allocated.routes[workload.uid], job.replacement
    recovery = _opened(view, affected, allocated, (replacement or affected).pods) if affected else workload.recovery
    assert recovery
    if affected and replacement:
        recovery = machine.replace_pods(recovery, workload.reserved_at, now)
    elif affected and evicts:
        recovery = replace(machine.evict(recovery, workload.reserved_at, now), had_pods=_untouched(view, workload))
    elif workload.active and not evicts:
        recovery = machine.stop_again(recovery, now)
    if affected and not replacement and (peer_node := stuck_pods.peer_node(view, workload, affected.nodes)):
        recovery = replace(recovery, peer_node=peer_node, peer_stopped_at=now)
    recovery = replace(recovery, takes_gpus=reservations.taken_gpus(view, workload, route))
    if route.parks_now:
        since, rounds = recovery.parking_since or now, recovery.parking_rounds + 1
        recovery = replace(recovery, parking_since=since, parking_rounds=rounds)
    notices: tuple[Notice, ...] = ()
    if affected:
        reason, words = _announcement(job, route, bool(allocated.guarantors.of(workload)))
        notices = job_events(workload, reason, f"{affected.cause}. {words}", now)
    elif route.parks_now:
        notices = job_events(workload, "MakingRoom", intent(route), now)
    if _was_ignored(view, workload):
        recovery, waited = replace(recovery, fell_back=True), duration(view.settings.recovery.deactivate_after)
        failure = "could not be set" if workload.awaits_eviction else "did not stop it"
        message = f"The condition Evicted {failure} within {waited}, so it is deactivated instead"
        notices += job_events(workload, "EvictionIgnored", message, now)
    if affected and route.way == Way.KUEUE:
        notices += _last_resort(view, route)
    preempts = len(route.forecast.victims) if affected and evicts and route.way == Way.KUEUE else 0
    return Advance(workload, recovery, False if workload.active and not evicts else None, notices, preempts, evicts)


def _last_resort(view: View, route: Route) -> tuple[Notice, ...]:
    """For the victims of Kueue's that we would have spared."""
    notices: tuple[Notice, ...] = ()
    for uid, why in route.last_resort.items():
        message = f"Kueue is expected to preempt it for a guaranteed job, although {why}: {NO_OTHER_BORROWERS}"
        notices += job_events(view.workloads[uid], "LastResort", message, view.workloads[uid].reserved_at)
    return notices


def _announcement(job: RecoveringJob, route: Route, guaranteed: bool) -> tuple[str, str]:
    """The reason of the Event that opens a recovery, and its message after the cause."""
    role = _role(guaranteed, route)
    if job.replacement:
        pods = listed(pod.name for pod in job.replacement.pods)
        scope = f"only {pods} must be replaced" if pods else "only a node is sought"
        return "Replacing", f"{role} keeps its quota and its other pods, and {scope}: {intent(route)}"
    whole = f". All its pods restart, since {job.why_whole}" if job.why_whole else ""
    if job.workload.from_multikueue:
        return "HandedBack", f"The job is evicted, and its MultiKueue manager is expected to dispatch it anew{whole}"
    return "Requeued", f"{role} is requeued: {intent(route)}{whole}"


def _role(guaranteed: bool, route: Route) -> str:
    """A job that its queue's policy gives no room is not called guaranteed."""
    if not guaranteed:
        return "This borrowing job"
    return "This guaranteed job" if route.has_room else "This job, which fits in nominal quota,"


def _park(view: View, workload: Workload, route: Route, its_recovery: Recovery) -> Iterator[Action]:
    now = round(view.now, 3)
    for borrower in route.forecast.victims:
        cause = events.cause_for(borrower, workload, its_recovery)
        message = (
            f"Parked, since it runs on borrowed quota that the guaranteed job {workload.ref} needs back. "
            f"It returns to the queue once that job is placed. {cause}"
        )
        if why := route.last_resort.get(borrower.uid):
            message += f". It goes as a last resort, although {why}: {NO_OTHER_BORROWERS}"
        disposable = bool(survival.of_eviction(view, borrower).replaced_by)
        recovery = replace(machine.park(borrower.recovery, workload.uid, now), cause=cause, disposable=disposable)
        recovery = replace(recovery, queue=borrower.queue)
        yield from _marks(view, borrower, workload)
        yield Advance(borrower, recovery, False, job_events(borrower, "Parked", message, now))


def _waiting(view: View, workload: Workload, allocated: Allocation, route: Route) -> tuple[Notice, ...]:
    needs = view.gpu_usage(view.claim(workload))
    pools = [p for p in allocated.pools if any(w.resource == p.resource and w.flavor in p.flavors for w in needs)]
    asked = " and ".join(f"{amount} {flavor_resource.resource}" for flavor_resource, amount in needs.items())
    where = (
        "stays inactive, so that no one is preempted in vain"
        if route.way == Way.STAY_INACTIVE
        else "waits in the queue"
    )
    message = "; ".join([f"It needs {asked or 'room'}", *map(str, pools)]) + f". It {where}: {route.why}"
    if route.reserved:
        message += (
            f". Quota that comes free is kept for it, for {duration(view.settings.recovery.keep_room_for)} at most"
        )
    key = (workload.recovery and workload.recovery.since, route.way.name, [pool.usable for pool in pools])
    return job_events(workload, "WaitingForCapacity", message, key)
