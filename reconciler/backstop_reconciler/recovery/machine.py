"""The phases and deadlines of a recovery. No other module sets a phase.

    begin -> requeuing -> queued -> done          park -> parked -> done
                 ^----------'  (stop_again)

A job that is evicted by a condition is never stopped by us, so its record is first written in the phase queued. So is
that of a job whose broken pods are replaced. An earlier release would wait for those pods, and then requeue the job.

A scheduler's code says what it sees, as Facts, and carries out the Intent that comes back.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Literal, NamedTuple

from msgspec.structs import replace

from backstop_core.settings import Recovery as Limits
from backstop_core.text import duration
from backstop_reconciler.model.kubernetes import Pod
from backstop_reconciler.model.stored import VERSION, Phase, Recovery

RECOVERED = "Recovered"
SHRUNK = "Shrunk"
NOT_EVICTED = "EvictionTimedOut"
ABANDONED = "RecoveryAbandoned"
TIMED_OUT = "RecoveryTimedOut"


@dataclass(frozen=True, slots=True)
class Facts:
    stopped: bool
    """The scheduler has acted on our request to stop the job."""
    ended: Literal["", "succeeded", "failed"] = ""
    pods: tuple[Pod, ...] = ()
    """Needed only once it has failed, to say where."""
    changed_by_others: Literal["", "deactivated", "reactivated"] = ""
    keeps_quota: bool = False
    """It was evicted long ago, and its quota was never released."""
    placed: bool = False
    """All its new pods are on nodes."""
    lost_pods: int = 0
    """How many fewer pods it runs than before, not counting those that have since done their work."""
    surviving_pod: str = ""
    """A broken pod that still runs, although the job was admitted again."""
    old_pods_remain: bool = False
    """Killed pods that must be gone before the job may resume."""
    is_saving: bool = False
    """Its old pods may still be saving its work."""
    resume_now: bool = False
    """We will make no room for it, so it need not stay stopped."""
    room_needed: bool | None = None
    """Whether the job for which this borrower is parked still needs the room. None if not known yet."""
    why_not_stopped: str = "Its pods were not replaced within {}"


class Intent(Enum):
    WAIT = "write nothing but the record"
    STOP = "go on stopping the job"
    RESUME = "undo our stop, if the job is still stopped by us"


class Transition(NamedTuple):
    record: Recovery
    intent: Intent = Intent.WAIT
    message: str = ""
    """For an Event whose reason is the record's outcome."""
    warning: bool = True


def _enter(record: Recovery, phase: Phase, now: float) -> Recovery:
    return replace(record, phase=phase, phase_since=round(now, 3), preemption_due=0)


def _new(before: Recovery | None, phase: Phase, now: float) -> Recovery:
    fresh = Recovery(VERSION, phase, round(now, 3), round(now, 3))
    if not before:
        return fresh
    # A pod that the last recovery stopped may still be on a dead node.
    return replace(fresh, unread=before.unread, peer_node=before.peer_node, peer_stopped_at=before.peer_stopped_at)


def begin(before: Recovery | None, now: float) -> Recovery:
    """If the job was still waiting to be placed, the deadlines of that recovery keep running."""
    return stop_again(before, now) if before and before.is_queued else _new(before, "requeuing", now)


def stop_again(record: Recovery, now: float) -> Recovery:
    return replace(_enter(record, "requeuing", now), evicts=0, replaces=0)


def evict(record: Recovery, reserved_at: float, now: float) -> Recovery:
    return replace(_enter(record, "queued", now), evicts=reserved_at)


def replace_pods(record: Recovery, reserved_at: float, now: float) -> Recovery:
    return replace(_enter(record, "queued", now), replaces=reserved_at)


def resume(record: Recovery, now: float) -> Recovery:
    return _enter(record, "queued", now)


def park(before: Recovery | None, for_uid: str, now: float) -> Recovery:
    record = replace(_new(before, "parked", now), parked_for=for_uid, requeues=before.requeues if before else ())
    if before and before.is_down:
        return replace(record, still_down=True, nodes=before.nodes, gpus=before.gpus, usage=before.usage)
    return record


def end(record: Recovery, now: float, outcome: str, message: str = "", warning: bool = True) -> Transition:
    ended = replace(_enter(record, "done", now), outcome=outcome, parked_for="", was_parked_for=record.parked_for)
    return Transition(ended, Intent.RESUME if record.is_stopped_by_us else Intent.WAIT, message, warning)


def _give_up(record: Recovery, now: float, outcome: str, message: str) -> Transition:
    """The job is left to its scheduler, and counts as down until it runs again."""
    return end(replace(record, still_down=record.is_down), now, outcome, message)


def advance(record: Recovery, facts: Facts, limits: Limits, now: float) -> Transition:
    """The next step of a recovery."""
    if out_of_our_hands := _out_of_our_hands(record, facts, limits, now):
        return out_of_our_hands
    stop_overdue, timeout = now - record.phase_since > limits.eviction_timeout, duration(limits.eviction_timeout)
    if record.is_stopped_by_us and not facts.stopped:
        message = facts.why_not_stopped.format(timeout)
        return _end_and_retry(record, now, NOT_EVICTED, message) if stop_overdue else Transition(record, Intent.STOP)
    if record.is_parked:
        return _advance_parked(record, facts, limits, now)
    if facts.keeps_quota:
        message = f"It was evicted, but Kueue has not released its quota in {timeout}"
        return _give_up(record, now, "QuotaNotReleased", message)
    if record.is_queued and facts.placed:
        return _placed(record, facts, now)
    # A job's controller can miss a short suspension. The long wait rules out that it is our own watch that lags.
    if record.is_queued and facts.surviving_pod and stop_overdue:
        message = f"It is still admitted, and its pod {facts.surviving_pod} was never stopped"
        return _end_and_retry(record, now, NOT_EVICTED, message)
    if _has_waited_too_long(record, limits, now):
        why = "Its old pods did not go" if facts.old_pods_remain else "It found no room"
        return _give_up(
            record, now, TIMED_OUT, f"{why} within {duration(limits.max_wait)}, and it is now left to its queue"
        )
    if record.is_stopped_by_us and facts.resume_now and not (facts.old_pods_remain or facts.is_saving):
        return Transition(resume(record, now), Intent.RESUME)
    return Transition(record)


def _has_waited_too_long(record: Recovery, limits: Limits, now: float) -> bool:
    return now - max(record.since, record.waits_from) > limits.max_wait


def _out_of_our_hands(record: Recovery, facts: Facts, limits: Limits, now: float) -> Transition | None:
    """For a job that we have given up on, that has ended or been taken over, or whose record we cannot follow."""
    if record.is_over:
        is_settled = facts.placed or facts.ended or facts.changed_by_others
        return Transition(replace(_enter(record, "done", now), still_down=False) if is_settled else record)
    overdue = _has_waited_too_long(record, limits, now)
    if facts.changed_by_others == "deactivated":
        return end(record, now, ABANDONED, "Someone else deactivated it, so it is left inactive")
    if record.disposable:
        # Stopping the job deletes this record with its Workload, so only a deadline can end it.
        return end(record, now, TIMED_OUT, "Its pod was never deleted") if overdue else Transition(record)
    if facts.ended == "failed":
        return end(record, now, "FailedInRecovery", failure(facts.pods))
    if facts.ended:
        return end(record, now, "Finished")
    if not record.has_known_phase:
        if facts.old_pods_remain and not overdue:
            return Transition(record)
        message = f"This release does not know the phase '{record.phase}', so the job is left to its scheduler"
        return _end_and_retry(record, now, ABANDONED, message)
    if facts.changed_by_others and record.is_parked:
        return end(record, now, "Unparked", "Someone else reactivated it", warning=False)
    if facts.changed_by_others:
        return _give_up(record, now, ABANDONED, "Someone else reactivated it, so it is left to Kueue")
    return None


def _placed(record: Recovery, facts: Facts, now: float) -> Transition:
    after = f"after {now - record.since:.1f} s"
    if facts.lost_pods:
        return end(
            record, now, SHRUNK, f"It runs again {after}, but lacks {facts.lost_pods} of its {record.pod_count} pods"
        )
    return end(record, now, RECOVERED, f"All its pods are placed again {after}", warning=False)


def _advance_parked(record: Recovery, facts: Facts, limits: Limits, now: float) -> Transition:
    waited = now - record.since
    if facts.room_needed is None or (facts.old_pods_remain and waited <= limits.max_wait):
        return Transition(record)
    if not facts.room_needed:
        return end(record, now, "Unparked", "It is back in the queue", warning=False)
    if waited > limits.max_park:
        within = duration(limits.max_park)
        message = f"The job that it made room for was not placed within {within}; it is back in the queue"
        return end(record, now, "ParkingTimedOut", message)
    return Transition(record)


def _end_and_retry(record: Recovery, now: float, outcome: str, message: str) -> Transition:
    """Forgets which pods were dealt with, so that any still on the failed device begin a new recovery."""
    return _give_up(replace(record, pods=()), now, outcome, message)


def failure(pods: Iterable[Pod]) -> str:
    """The message of FailedInRecovery, for a job with these pods."""
    message = "It failed for good before it was placed again"
    if failed := [pod for pod in pods if pod.state == "failed" and pod.node]:
        last = max(failed, key=lambda pod: (pod.created, pod.name))
        message += f". Its pod {last.name} failed on node {last.node}"
    return message
