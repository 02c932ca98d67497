"""The nodes and jobs that an alert may have to name, each as the labels of its series."""

from collections.abc import Iterator
from typing import NamedTuple

from backstop_core import repairs
from backstop_reconciler.fleet import losses
from backstop_reconciler.model.actions import Plan
from backstop_reconciler.model.incidents import Incident, PastFault
from backstop_reconciler.model.node_index import has_faults
from backstop_reconciler.model.stored import Recovery
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.recovery.machine import SHRUNK
from backstop_reconciler.status import problems

BAD_ENDS = ("FailedInRecovery", SHRUNK)
FAILURE_SHOWN_FOR = 15 * 60


class Name(NamedTuple):
    """A tenant's job or pod. A scraper that has not authenticated gets its UID."""

    name: str
    uid: str


Series = tuple[str | Name, ...]


def fenced_nodes(view: ClusterView) -> Iterator[tuple[str, ...]]:
    """The fenced nodes, each with the repair that it needs."""
    for node in view.snapshot.nodes:
        if node.taints and node.fenced:
            yield node.name, repairs.still_needed(node.faults, node.repair)


def repairing_nodes(view: ClusterView) -> Iterator[tuple[str, ...]]:
    """The nodes in repair, each with the phase of its repair."""
    return ((n.name, n.repair.phase) for n in view.snapshot.nodes if n.repair and n.repair.phase != "returned")


def _recoveries(view: ClusterView) -> Iterator[tuple[Name, Recovery]]:
    yield from ((Name(str(w.job), w.uid), w.recovery) for w in view.tracked_workloads if w.recovery)
    yield from ((Name(record.job, key), record) for key, record in view.snapshot.state.restarts.items())


def short_nodes(view: ClusterView) -> Iterator[tuple[str, ...]]:
    """The nodes that are short and were not emptied on purpose, each with the cause.

    A fenced node has an alert of its own, unless it is not ready.
    """
    return (
        (node.name, cause)
        for node, cause, _ in problems.shortages(view)
        if not (losses.is_emptied(view.snapshot, node, view.settings) or (node.fenced and node.ready))
    )


def guaranteed_jobs_down(plan: Plan) -> Iterator[Series]:
    return ((Name(job.job, job.uid), job.queue, job.status.code) for job in plan.down if job.guaranteed)


def waiting_jobs(plan: Plan) -> Iterator[Series]:
    """The jobs that are down and wait for room, each with its queue."""
    return ((Name(job.job, job.uid), job.queue) for job in plan.down if job.status.standing in ("recovering", "stuck"))


def unrecovered_jobs(view: ClusterView, plan: Plan) -> Iterator[Series]:
    """The jobs that we cannot recover, each with its queue and the reason of its Event."""
    yield from (
        (Name(job.job, job.uid), job.queue, job.status.code) for job in plan.down if job.status.standing == "hanging"
    )
    for job, record in _recoveries(view):
        if record.outcome in BAD_ENDS and view.now - record.phase_since < FAILURE_SHOWN_FOR:
            yield job, record.queue, record.outcome


def suspect_jobs(view: ClusterView) -> Iterator[Series]:
    """The jobs that may be wedging their own GPUs, each with its queue and the Xid."""
    for key, strike in view.snapshot.state.strikes.items():
        if strike.is_repeat and view.now - strike.at < FAILURE_SHOWN_FOR:
            yield Name(strike.job, key), strike.queue, str(strike.xid)


def unqueued_pods(plan: Plan) -> Iterator[Series]:
    """The pods outside any queue that hold a failed GPU, each with its node."""
    return ((Name(f"{pod.namespace}/{pod.name}", pod.uid), pod.node) for pod in plan.unqueued)


def stalled_jobs(plan: Plan) -> Iterator[Series]:
    return ((Name(str(stall.workload.job), stall.workload.uid), stall.queue) for stall in plan.stalls)


def jobs_on_degraded_gpus(plan: Plan) -> Iterator[Series]:
    return ((Name(str(w.job), w.uid), queue, node, reason) for w, queue, node, reason in plan.on_degraded)


def degraded_nodes(view: ClusterView) -> Iterator[Series]:
    """The nodes that still take work in spite of a fault, each with the reason."""
    for node in view.node_index.where(has_faults):
        if not (node.fenced or node.ignored):
            yield from ((node.name, fault.reason) for fault in node.faults if fault.severity == "degraded")


def present_fault(incident: Incident) -> PastFault:
    """What put the node out this time. An incident that was opened again also has the faults of the earlier times."""
    first = PastFault("", incident.started_at, "", "", "", incident.reason, "")
    later = (fault for fault in incident.faults if fault.severity == "failed") if incident.repeats else ()
    return max(later, key=lambda fault: fault.since, default=first)
