"""The writes that the table of stages is made of. Each step yields none if it has nothing to do."""

from collections.abc import Iterator

from msgspec.structs import replace

from backstop_reconciler.model.actions import Action, Advance, Evict, EvictPod, MarkPod, Steps, Wake
from backstop_reconciler.model.decisions import Way
from backstop_reconciler.model.queueing import OUR_EVICTION, Workload
from backstop_reconciler.model.stored import MAX_NAMED_PODS, Recovery
from backstop_reconciler.recovery import eligibility, machine, stuck_pods, survival
from backstop_reconciler.recovery.affected_jobs import AffectedJob
from backstop_reconciler.schedulers.kueue.recovery import events, moves
from backstop_reconciler.schedulers.kueue.recovery.situation import Situation


def reserve(situation: Situation) -> Steps:
    return situation.reservation_steps


def release(situation: Situation) -> Steps:
    """Deletes the job's reservation. Any other unwanted reservation is deleted with the holds, before all steps."""
    return situation.reservation_steps


def mark_own_pods(situation: Situation) -> Iterator[MarkPod]:
    if situation.workload.has_quota:
        for pod in survival.assess(situation.view, situation.workload).marks:
            yield MarkPod(pod, situation.job.cause)


def mark_victims(situation: Situation) -> Iterator[MarkPod]:
    """Marks the pods of the jobs that Kueue is expected to preempt."""
    for victim in situation.route.preempted:
        yield from _marks(situation, victim)


def _marks(situation: Situation, victim: Workload) -> Iterator[MarkPod]:
    """A victim whose pods we may not mark must not keep the job from coming back."""
    view = situation.view
    if not (victim.hold or victim.uid in view.snapshot.refused):
        why = f"Making room for {events.name_for(view, victim, situation.workload)}"
        yield from (MarkPod(pod, why) for pod in survival.of_eviction(view, victim).marks)


def record_replacement(situation: Situation) -> Iterator[Advance]:
    record = _current_record(situation)
    if situation.job.affected:
        record = machine.replace_pods(record, situation.workload.reserved_at, situation.view.now)
    return _record(situation, record, evicts=True)


def record_eviction(situation: Situation) -> Iterator[Advance]:
    return _record(situation, _eviction_record(situation), evicts=True)


def deactivate(situation: Situation) -> Iterator[Advance]:
    """One write has the record and `spec.active`, so that a successor knows that the deactivation was ours."""
    record = _current_record(situation)
    if situation.workload.active and not situation.job.affected:
        record = machine.stop_again(record, situation.view.now)
    if situation.eviction_was_ignored:
        record = replace(record, fell_back=True)
    return _record(situation, record, evicts=False)


def _record(situation: Situation, record: Recovery, evicts: bool) -> Iterator[Advance]:
    workload = situation.workload
    if record != workload.recovery:
        preempts = len(situation.route.preempted) if situation.job.affected and evicts else 0
        active = False if workload.active and not evicts else None
        yield Advance(workload, record, active, preempts, evicts, notices=tuple(events.of_stop(situation)))


def evict(situation: Situation) -> Iterator[Evict]:
    record = _eviction_record(situation)
    yield Evict(situation.workload, f"{OUR_EVICTION} at {record.eviction_stamp}: {record.cause}")


def evict_broken_pods(situation: Situation) -> Iterator[EvictPod]:
    route, replacement = situation.route, situation.job.replacement
    assert replacement
    # Kueue seeks another node at once, preempts no one for it, and evicts the whole job if it finds none.
    is_clear = route.way == Way.KUEUE and not any(borrower.queue for borrower in situation.parked)
    if not route.waits_its_turn and (is_clear or not replacement.by_kueue):
        yield from (EvictPod(pod, survival.may_count_as_done(situation.view, pod)) for pod in replacement.evictable)


def park(situation: Situation) -> Iterator[Action]:
    view, workload = situation.view, situation.workload
    if not situation.route.parks_now:
        return
    for borrower in situation.route.forecast.victims:
        record = replace(
            machine.park(borrower.recovery, workload.uid, view.now),
            cause=events.cause_for(borrower, situation.job),
            disposable=bool(survival.of_eviction(view, borrower).replaced_by),
            queue=borrower.queue,
        )
        yield from _marks(situation, borrower)
        yield Advance(borrower, record, False, notices=events.of_parking(situation, borrower))


def wake(situation: Situation) -> Iterator[Wake]:
    if situation.has_reservation and situation.may_set_conditions and not situation.workload.queue:
        yield Wake(situation.workload)


def reactivate(situation: Situation) -> Iterator[Advance]:
    workload = situation.workload
    assert workload.recovery
    record = machine.resume(workload.recovery, situation.view.now)
    yield Advance(workload, record, True, preempts=len(situation.route.preempted))


def keep_time(situation: Situation) -> Iterator[Advance]:
    """Records since when Kueue has failed to preempt for the job, or puts off the end of its wait."""
    view, workload, route, record = situation.view, situation.workload, situation.route, situation.workload.recovery
    assert record
    limits, now = view.settings.recovery, round(view.now, 3)
    if route.eviction_is_futile:
        # Left to Kueue, a job that no eviction can help would have borrowers preempted in vain.
        if now - max(record.since, record.waits_from) > limits.max_wait / 2:
            yield Advance(workload, replace(record, waits_from=now))
        return
    # Kueue nearly always acts within the first seconds.
    is_due = bool(route.preempted) and workload.pending and now - record.phase_since >= limits.stranded_for
    if is_due != bool(record.preemption_due):
        yield Advance(workload, replace(record, preemption_due=now if is_due else 0))


def _eviction_record(situation: Situation) -> Recovery:
    record = _current_record(situation)
    if situation.job.affected:
        evicting = machine.evict(record, situation.workload.reserved_at, situation.view.now)
        return replace(evicting, had_pods=situation.untouched_pods)
    return record


def _current_record(situation: Situation) -> Recovery:
    """The record with this plan's victims, and with the new fault if there is one."""
    view, workload, route = situation.view, situation.workload, situation.route
    record = _opened_record(situation, affected) if (affected := situation.job.affected) else workload.recovery
    assert record
    record = replace(record, takes_gpus=moves.taken_gpus(view, workload, route))
    if not route.parks_now:
        return record
    since = record.parking_since or round(view.now, 3)
    return replace(record, parking_since=since, parking_rounds=record.parking_rounds + 1)


def _opened_record(situation: Situation, affected: AffectedJob) -> Recovery:
    view, workload, job = situation.view, situation.workload, situation.job
    replaced_by = survival.assess(view, workload).replaced_by
    base = machine.begin(workload.recovery, view.now)
    if not job.replacement and (peer_node := stuck_pods.peer_node(view, workload, affected.nodes)):
        base = replace(base, peer_node=peer_node, peer_stopped_at=round(view.now, 3))
    # While a node that it lost earlier is still down, that node's hold stays in this job's cohort.
    still_lost = (node for node in job.lost_nodes if node in situation.lost_nodes)
    parked_at = (borrower.recovery.since for borrower in situation.parked if borrower.recovery)
    if affected.is_planned and not base.parking_since:
        base = replace(base, parking_since=min(parked_at, default=0), waits_from=round(view.now, 3) + workload.grace)
    return replace(
        base,
        cause=affected.cause,
        reason=affected.reason,
        nodes=tuple(dict.fromkeys((*affected.nodes, *base.nodes, *still_lost)))[:MAX_NAMED_PODS],
        pods=tuple(pod.uid for pod in (job.replacement or affected).pods[:MAX_NAMED_PODS]) or base.pods,
        requeues=eligibility.requeues_with(view, affected, replaced_by),
        usage=tuple((*used, amount) for used, amount in sorted(workload.usage.items())),
        charges=workload.charges,
        disposable=bool(replaced_by),
        queue=workload.queue,
        gpus=view.gpu_count(workload),
        # A recovery that goes on is still held to the size that the job had when it began.
        pod_count=base.pod_count or workload.admitted_pods,
        finished_pods=base.finished_pods if base.pod_count else view.finished_pods(workload),
    )
