"""The incidents of stalled gangs. Each lasts until its gang works again, has been placed anew, or has ended."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from backstop_core.faults import WHOLE_NODE
from backstop_core.text import printable
from backstop_reconciler.history.jobs import MAX_WHY, owners_of
from backstop_reconciler.model.actions import Plan
from backstop_reconciler.model.decisions import Stall
from backstop_reconciler.model.incidents import OPEN, STALL_KIND, STALLED, Incident, PastFault, StoppedJob, moment
from backstop_reconciler.model.stored import VERSION
from backstop_reconciler.model.view import ClusterView

OVER = "Over"


def revised(view: ClusterView, plan: Plan, unsettled: Iterable[Incident]) -> Iterator[Incident]:
    stalled = {stall.workload.uid: stall for stall in plan.stalls}
    for incident in unsettled:
        yield incident if stalled.pop(incident.stalled_job, None) else _followed(view, incident)
    yield from (_opened(view, stall) for stall in stalled.values())


def _opened(view: ClusterView, stall: Stall) -> Incident:
    workload, since, why = stall.workload, moment(stall.since), printable(stall.cause, MAX_WHY)
    key = workload.uid if workload.ref.kind == "Workload" else workload.record_key
    # An operator reads the fault, and needs to know whose gang it is.
    fault = PastFault(
        f"{key}@{stall.since:.0f}", since, WHOLE_NODE, STALL_KIND, "info", STALLED, f"{workload.job}: {why}"
    )
    job = StoppedJob(
        str(workload.job), key, STALLED, since, stall.queue, stall.gpus, why=why, owners=owners_of(view, key)
    )
    return Incident(
        VERSION, stall.node, since, OPEN, STALLED, since, 0, 1, 0, False, faults=(fault,), affected=(job,),
        stalled_job=workload.uid,
    )  # fmt: skip


def _followed(view: ClusterView, incident: Incident) -> Incident:
    [job, *_], now = incident.affected, moment(view.now)
    workload = view.workloads.get(job.uid)
    record = workload.recovery if workload else view.snapshot.state.restarts.get(job.uid)
    if record and record.reason == "stalled" and moment(record.since) >= job.since:
        until = None if record.is_down and not (workload and workload.over) else moment(record.phase_since)
        job = replace(job, how="Restarted" if record.job else "Requeued", outcome=record.outcome, until=until)
    else:
        job = replace(job, outcome="Ended" if workload and workload.over else OVER, until=now)
    return replace(incident, affected=(job,), ended_at=job.until, state=OVER if job.until else OPEN)
