"""The writes that the table of stages is made of. Each step yields none if it has nothing to do."""

from collections.abc import Iterator

from msgspec.structs import replace

from backstop_reconciler.model.actions import Action, Advance, Evict, EvictPod, MarkPod, Steps, Wake
from backstop_reconciler.model.queueing import OUR_EVICTION, Workload
from backstop_reconciler.model.routes import Way
from backstop_reconciler.model.stored import Recovery
from backstop_reconciler.recovery import machine, survival
from backstop_reconciler.schedulers.kueue.recovery import events, records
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
    return _record(situation, records.for_replacement(situation), evicts=True)


def record_eviction(situation: Situation) -> Iterator[Advance]:
    return _record(situation, records.for_eviction(situation), evicts=True)


def deactivate(situation: Situation) -> Iterator[Advance]:
    """One write has the record and `spec.active`, so that a successor knows that the deactivation was ours."""
    return _record(situation, records.for_deactivation(situation), evicts=False)


def _record(situation: Situation, record: Recovery, evicts: bool) -> Iterator[Advance]:
    workload = situation.workload
    if record != workload.recovery:
        preempts = len(situation.route.preempted) if situation.job.affected and evicts else 0
        active = False if workload.active and not evicts else None
        yield Advance(workload, record, active, tuple(events.of_stop(situation)), preempts, evicts)


def evict(situation: Situation) -> Iterator[Evict]:
    record = records.for_eviction(situation)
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
        yield Advance(borrower, record, False, events.of_parking(situation, borrower))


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
