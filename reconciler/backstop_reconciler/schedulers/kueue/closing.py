"""How recoveries end, by success, deadline or someone else's hand. We reactivate only what we deactivated."""

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from backstop_core.notices import Notice
from backstop_core.text import duration
from backstop_reconciler.model import Pod, Workload
from backstop_reconciler.model.actions import Advance, tell
from backstop_reconciler.recovery import survival
from backstop_reconciler.schedulers.kueue.view import View

OPEN = ("requeuing", "parked")


def has_stopped(workload: Workload) -> bool:
    """Kueue has acted on our deactivation, so undoing it no longer undoes the eviction."""
    return workload.evicted_at is not None or not workload.queue


def finish(view: View, workload: Workload, outcome: str, message: str, warning: bool = True) -> Advance:
    assert workload.recovery
    recovery = replace(workload.recovery, phase="done", phase_since=round(view.now, 3), outcome=outcome, parked_for="")
    ours = workload.phase in OPEN and not workload.active and not workload.deactivated_by_others
    notices = tell(workload, outcome, message, workload.recovery.since, warning) if message else ()
    return Advance(workload, recovery, True if ours else None, notices)


def endings(view: View, hit: Collection[str], halted: bool) -> dict[str, Advance]:
    """By UID. `halted`: we may start nothing."""
    found = (_close(view, w, halted) for w in view.unusual if w.phase != "done" and not w.deleting)
    # A job that is hit again as it lands has not recovered.
    return {s.workload.uid: s for s in found if s and not (s.workload.uid in hit and s.recovery.outcome == "Recovered")}


def _close(view: View, workload: Workload, halted: bool) -> Advance | None:
    recovery, limits = workload.recovery, view.settings.recovery
    assert recovery
    waited = view.now - recovery.since
    if not workload.active and (workload.deactivated_by_others or recovery.phase not in OPEN):
        return finish(view, workload, "RecoveryAbandoned", "Someone else deactivated it, so it is left inactive")
    if recovery.disposable:
        expired = waited > limits.max_wait
        return finish(view, workload, "RecoveryTimedOut", "Its pod was never deleted") if expired else None
    if workload.finished:
        return _over(view, workload)
    if recovery.phase in OPEN and workload.active:
        if recovery.phase == "parked":
            return finish(view, workload, "Unparked", "Someone else reactivated it", warning=False)
        return finish(view, workload, "RecoveryAbandoned", "Someone else reactivated it, so it is left to Kueue")
    if recovery.phase in OPEN and not has_stopped(workload):
        if view.now - recovery.phase_since <= limits.eviction_timeout:
            return None
        message = f"Kueue did not evict it within {duration(limits.eviction_timeout)}. Is Kueue running?"
        return _not_evicted(view, workload, message)
    if recovery.phase == "parked":
        return None
    if view.is_stuck(workload):
        message = f"It was evicted, but Kueue has not released its quota in {duration(limits.eviction_timeout)}"
        return finish(view, workload, "QuotaNotReleased", message)
    if recovery.phase == "queued" and workload.running and workload.admitted and (ended := _landed(view, workload)):
        return ended
    if waited > limits.max_wait:
        why = (
            "Its old pods did not go"
            if recovery.phase in OPEN and survival.lingering(view, workload)
            else "It found no room"
        )
        message = f"{why} within {duration(limits.max_wait)}, and it is now left to Kueue"
        return finish(view, workload, "RecoveryTimedOut", message)
    if recovery.phase == "requeuing" and (halted or survival.assess(view, workload).code == "OptedOut"):
        return None if survival.lingering(view, workload) else requeued(view, workload)
    return None


def _over(view: View, workload: Workload) -> Advance:
    if workload.finished != "failed":
        return finish(view, workload, "Finished", "")
    return finish(view, workload, "FailedInRecovery", failure(view.pods_of[workload.uid]))


def failure(pods: Iterable[Pod]) -> str:
    """The message of FailedInRecovery, for a job with these pods."""
    message = "It failed for good before it was placed again"
    if failed := [pod for pod in pods if pod.state == "failed" and pod.node]:
        last = max(failed, key=lambda pod: (pod.created, pod.name))
        message += f". Its pod {last.name} failed on node {last.node}"
    return message


def _may_be_refused(view: View, pod: Pod) -> bool:
    """A scheduler that has not yet seen our taint binds a pod to a node that lacks its GPUs."""
    node = view.nodes.get(pod.node)
    return pod.placed and not pod.accepted and bool(node and node.fenced)


def _landed(view: View, workload: Workload) -> Advance | None:
    """Kueue has admitted it again."""
    recovery, limit = workload.recovery, view.settings.recovery.eviction_timeout
    assert recovery
    if view.is_whole(workload) and not any(_may_be_refused(view, pod) for pod in view.pods_of[workload.uid]):
        waited = view.now - recovery.since
        return finish(view, workload, "Recovered", f"All its pods are placed again after {waited:.1f} s", False)
    # A job's controller can miss a short suspension. The long wait rules out that it is our own watch that lags.
    old = [pod.name for pod in view.pods_of[workload.uid] if pod.uid in recovery.pods and pod.state == "live"]
    if old and view.now - recovery.phase_since > limit:
        return _not_evicted(view, workload, f"Kueue admitted it again, but its pod {min(old)} was never stopped")
    return None


def _not_evicted(view: View, workload: Workload, message: str) -> Advance:
    """Its pods are still on the failed device, so it may be tried again."""
    step = finish(view, workload, "EvictionTimedOut", message)
    return Advance(workload, replace(step.recovery, pods=()), step.active, step.notices)


def held_up(view: View, workload: Workload) -> tuple[Notice, ...]:
    """The Event of a job that an overdue pod keeps from resuming. No room is kept or made for it meanwhile."""
    recovery, limit = workload.recovery, view.settings.recovery.eviction_timeout
    overdue = recovery and recovery.phase in OPEN and view.now - recovery.phase_since > limit
    if not (recovery and overdue and (pod := survival.lingering(view, workload))):
        return ()
    message = f"Its pod {pod.name} has not gone within {duration(limit)}, and it cannot safely resume before that"
    return tell(workload, "PodLingers", message, recovery.since)


def requeued(view: View, workload: Workload, preempts: int = 0) -> Advance:
    assert workload.recovery
    return Advance(
        workload,
        replace(workload.recovery, phase="queued", phase_since=round(view.now, 3), preemption_due=0),
        True,
        (),
        preempts,
    )


def unpark(view: View, workload: Workload, still_needed: bool) -> Advance | None:
    assert workload.recovery
    limit, waited = view.settings.recovery.max_park, view.now - workload.recovery.since
    if not has_stopped(workload) or workload.recovery.disposable:
        return None
    if survival.lingering(view, workload) and waited <= view.settings.recovery.max_wait:
        return None
    if still_needed and waited > limit:
        message = f"The job that it made room for was not placed within {duration(limit)}; it is back in the queue"
        return finish(view, workload, "ParkingTimedOut", message)
    return None if still_needed else finish(view, workload, "Unparked", "It is back in the queue", warning=False)
