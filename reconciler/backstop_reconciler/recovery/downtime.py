"""The one rule that says a job is down. `status`, `doctor`, the metrics and the history all read its answer.

A job is down from when a loss breaks it, or leaves one of its pods without a node, until it runs whole again or ends.
It makes no difference whether we are moving it, cannot move it or have given up.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping

from backstop_core.notices import Notice, Ref
from backstop_core.text import duration
from backstop_reconciler.model.downtime import DownJob, Standing
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.routes import Route, intent
from backstop_reconciler.model.stored import Recovery
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.recovery.affected_jobs import AffectedJob

STANDINGS: Mapping[str, Standing] = {
    "OptedOut": "exempt",
    "Stranded": "stuck",
    "ReclaimBlocked": "stuck",
    "WaitingForBudget": "recovering",
    "WaitingForKueue": "recovering",
    "WaitingForScheduler": "recovering",
}
"""By the reason of the Event that says why a job is not being moved. With any other reason, it is hanging."""


def of_record(view: ClusterView, uid: str, job: str, about: Ref | None, record: Recovery) -> DownJob:
    down = DownJob(uid, job, about, record.queue, record.gpus, record.nodes, record.cause)
    waited = view.now - record.since
    if record.is_over or waited > view.settings.recovery.eviction_timeout:
        message = f"It has not come back in {duration(round(waited))}. {record.cause}"
        return dataclasses.replace(down, standing="stuck", reason=record.outcome or "Overdue", message=message)
    return down


def of_hit(view: ClusterView, uid: str, affected: AffectedJob, gpus: int) -> DownJob:
    workload = affected.workload
    down = DownJob(
        uid, str(workload.job), workload.ref, view.queue_name(workload), gpus, affected.nodes, affected.cause
    )
    return dataclasses.replace(down, standing="exempt", reason="WouldRequeue") if view.observes else down


def recovering_workloads(view: ClusterView) -> Iterator[DownJob]:
    for workload in view.tracked_workloads:
        if is_down(workload) and workload.recovery:
            yield of_record(view, workload.uid, str(workload.job), workload.ref, workload.recovery)


def is_down(workload: Workload) -> bool:
    return bool(workload.recovery and workload.recovery.is_down and not workload.over)


def by_records_alone(view: ClusterView) -> tuple[DownJob, ...]:
    """For when no plan can be made. It lacks the jobs that we have not touched."""
    restarts = view.snapshot.state.restarts.items()
    gangs = (of_record(view, key, record.job, None, record) for key, record in restarts if record.is_down)
    return *recovering_workloads(view), *gangs


def explained(jobs: Iterable[DownJob], notices: Iterable[Notice], routes: Mapping[str, Route]) -> list[DownJob]:
    """Each job once, as it was first given, with what the plan says keeps it from running."""
    refusals = {notice.about: notice for notice in notices if notice.why}
    found: dict[str, DownJob] = {}
    for job in jobs:
        if job.about and (notice := refusals.get(job.about)):
            standing = STANDINGS.get(notice.reason, "hanging")
            job = dataclasses.replace(
                job, standing=standing, reason=notice.reason, message=notice.message, refusal=notice.why
            )
        elif (route := routes.get(job.uid)) and not route.has_room:
            message = f"A fault has hit it, and {intent(route)}"
            job = dataclasses.replace(job, standing="stuck", reason="WaitingForCapacity", message=message)
        found.setdefault(job.uid, job)
    return list(found.values())
