"""Tells the state machine what Kueue shows of each open recovery, and turns its answers into writes."""

from collections.abc import Collection
from typing import Literal

from backstop_core.text import duration
from backstop_reconciler.model.actions import Advance, Steps, job_events
from backstop_reconciler.model.decisions import Obstacle
from backstop_reconciler.model.kubernetes import Pod
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.recovery import machine, stuck_pods, survival
from backstop_reconciler.schedulers.kueue.recovery import events, pod_replacement
from backstop_reconciler.schedulers.kueue.view import View


def facts(view: View, workload: Workload, halted: bool = False, room_needed: bool | None = None) -> machine.Facts:
    """`halted`: the breaker is open or the mode is observe, so no room may be made."""
    assert workload.recovery
    pods, stopped_by_us = tuple(view.pods_of[workload.uid]), workload.recovery.is_stopped_by_us
    admitted, broken = workload.running and workload.admitted, workload.recovery.pods
    survivor = min((p.name for p in pods if admitted and p.uid in broken and p.state == "live"), default="")
    # A replacement has a deadline of its own, at which the job is requeued.
    is_replacing = bool(survivor) and workload.replacing
    return machine.Facts(
        workload.has_stopped,
        workload.finished,
        pods,
        changed_by_others=_changed_by_others(workload, stopped_by_us),
        keeps_quota=view.is_stuck(workload),
        placed=admitted
        and view.is_whole(workload)
        and not (is_replacing or any(_may_be_refused(view, p) for p in pods)),
        # Kueue may admit a job with fewer pods, and it takes back the quota of a pod that counts as finished.
        lost_pods=view.lost_pods(workload, workload.recovery, workload.admitted_pods),
        surviving_pod="" if is_replacing and not pod_replacement.is_overdue(view, workload, deadlines=2) else survivor,
        old_pods_remain=stopped_by_us and bool(survival.lingering(view, workload)),
        is_saving=survival.is_saving(view, workload),
        resume_now=halted or (stopped_by_us and survival.assess(view, workload).code == "OptedOut"),
        room_needed=room_needed,
        why_not_stopped="Kueue did not evict it within {}. Is Kueue running?",
    )


def _changed_by_others(workload: Workload, stopped_by_us: bool) -> Literal["", "deactivated", "reactivated"]:
    if workload.active:
        return "reactivated" if stopped_by_us else ""
    return "deactivated" if workload.deactivated_by_others or not stopped_by_us else ""


def _may_be_refused(view: View, pod: Pod) -> bool:
    """A scheduler that has not yet seen our taint binds a pod to a node that lacks its GPUs."""
    node = view.nodes.get(pod.node)
    return pod.placed and not pod.accepted and bool(node and node.fenced)


def _advance(view: View, workload: Workload, seen: machine.Facts) -> Advance | None:
    """The write for the record's next step, if it has one. We reactivate only what we deactivated."""
    assert workload.recovery
    record, intent, message, warning = machine.advance(workload.recovery, seen, view.settings.recovery, view.now)
    if record == workload.recovery:
        return None
    if message and record.is_over and not workload.parked:
        message = ". ".join(filter(None, (message, events.new_flavor(view, workload), events.who_paid(view, workload))))
    reactivates = intent == machine.Intent.RESUME and workload.deactivated_by_us
    notices = job_events(workload, record.outcome, message, record.since, warning) if message else ()
    return Advance(workload, record, True if reactivates else None, notices=notices)


def endings(view: View, affected: Collection[str], halted: bool) -> dict[str, Advance]:
    """The writes that end or resume recoveries, by UID. `affected` has the UIDs of jobs that are on a failed device."""
    steps = {}
    for workload in (workload for workload in view.tracked_workloads if not workload.deleting):
        is_hit_again, is_still_down = workload.uid in affected, workload.recovery and workload.recovery.still_down
        is_followed = workload.in_recovery or (is_still_down and not (is_hit_again or workload.deactivated_by_us))
        step = _advance(view, workload, facts(view, workload, halted)) if is_followed else None
        # A job whose new pods are already on a failed device has not recovered.
        if step and not (is_hit_again and step.recovery.outcome in (machine.RECOVERED, machine.SHRUNK)):
            steps[workload.uid] = step
    return steps


def unpark(view: View, served: Collection[str]) -> list[Steps]:
    """The writes for parked borrowers. `served` has the UIDs of the jobs that still need the room made for them."""
    parked = ((w, w.recovery.parked_for in served) for w in view.open_recoveries if w.recovery and w.parked)
    return [(step,) for w, needed in parked if (step := _advance(view, w, facts(view, w, room_needed=needed)))]


def held_up(view: View, workload: Workload) -> Obstacle | None:
    """For a job that cannot resume because an old pod is overdue to go. No room is kept for it meanwhile."""
    recovery, limit = workload.recovery, view.settings.recovery.eviction_timeout
    if recovery and not recovery.is_parked and (why := stuck_pods.of_recovery(view, workload)):
        return Obstacle(stuck_pods.CANNOT_END, why, lead="No room is made for it, since ")
    overdue = recovery and recovery.is_stopped_by_us and view.now - recovery.phase_since > limit
    if overdue and not survival.is_saving(view, workload) and (pod := survival.lingering(view, workload)):
        why = f"Its pod {pod.name} has not gone within {duration(limit)}, and it cannot safely resume before that"
        return Obstacle("PodLingers", why, lead="")
    return None
