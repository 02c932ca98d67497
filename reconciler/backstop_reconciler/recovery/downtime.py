"""The one rule that says a job is down, and the decision that each plan starts from for such a job.

A job is down from when a loss breaks it, or leaves one of its pods without a node, until it runs whole again or ends.
It makes no difference whether we are moving it, cannot move it or have given up.
"""

from backstop_core.text import duration
from backstop_reconciler.model.decisions import Decision, Status
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.stored import Recovery
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.recovery.affected_jobs import AffectedJob


def of_record(view: ClusterView, uid: str, record: Recovery, workload: Workload | None) -> Decision:
    """For a job that we have stopped, and that has not run since."""
    progress, waited = Status("recovering", "Recovering", record.cause), view.now - record.since
    if record.is_over or waited > view.settings.recovery.eviction_timeout:
        message = f"It has not come back in {duration(round(waited))}. {record.cause}"
        progress = Status("stuck", record.outcome or "Overdue", message)
    return Decision(
        uid=uid,
        job=record.job or str(workload and workload.job),
        about=workload.event_targets if workload else (),
        queue=record.queue,
        gpus=record.gpus,
        nodes=record.nodes,
        reason=record.reason,
        cause=record.cause,
        occasion=str(record.since),
        progress=progress,
    )


def of_affected(view: ClusterView, uid: str, affected: AffectedJob, gpus: int) -> Decision:
    """For a job that a loss has hit, and that we have not yet stopped for it."""
    workload, cause = affected.workload, affected.cause
    return Decision(
        uid=uid,
        job=str(workload.job),
        about=workload.event_targets,
        queue=view.queue_name(workload),
        gpus=gpus,
        nodes=affected.nodes,
        reason=affected.reason,
        cause=cause,
        occasion=str((workload.reserved_at, affected.nodes)),
        is_down=affected.may_hang or not affected.is_planned,
        progress=Status("exempt", "WouldRequeue", cause)
        if view.observes
        else Status("recovering", "Recovering", cause),
    )


def is_down(workload: Workload) -> bool:
    return bool(workload.recovery and workload.recovery.is_down and not workload.over)


def of_workloads(view: ClusterView) -> dict[str, Decision]:
    """For the Workloads that are down by their own record."""
    return {w.uid: of_record(view, w.uid, w.recovery, w) for w in view.tracked_workloads if w.recovery and is_down(w)}


def by_records_alone(view: ClusterView) -> dict[str, Decision]:
    """For when no plan can be made. The jobs that we have not touched are missing."""
    restarts = view.snapshot.state.restarts.items()
    return of_workloads(view) | {key: of_record(view, key, record, None) for key, record in restarts if record.is_down}
