"""The nodes and jobs that an alert may have to name, each as the labels of its series."""

from collections.abc import Iterator

from backstop_core import repairs
from backstop_reconciler.model.actions import Plan
from backstop_reconciler.model.stored import Recovery
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.status import present

FAILED = "FailedInRecovery"
FAILURE_SHOWN_FOR = 15 * 60


def fenced_nodes(view: ClusterView) -> Iterator[tuple[str, ...]]:
    """Each with the repair that it needs."""
    for node in view.snapshot.nodes:
        if node.taints and node.fenced:
            yield node.name, repairs.greatest(node.faults)


def repairing_nodes(view: ClusterView) -> Iterator[tuple[str, ...]]:
    """Each with the phase of its repair."""
    return ((n.name, n.repair.phase) for n in view.snapshot.nodes if n.repair and n.repair.phase != "returned")


def _recoveries(view: ClusterView) -> Iterator[tuple[str, Recovery]]:
    yield from ((str(w.job), w.recovery) for w in view.unusual if w.recovery)
    yield from ((record.job, record) for record in view.snapshot.state.restarts.values())


def short_nodes(view: ClusterView) -> Iterator[tuple[str, ...]]:
    """Each with the cause. A fenced node has an alert of its own, unless it is not ready."""
    found = present.unplanned_shortages(view)
    return ((node.name, cause) for node, cause, _ in found if not (node.fenced and node.ready))


def guaranteed_jobs_down(plan: Plan) -> Iterator[tuple[str, ...]]:
    return ((job.job, job.queue, job.reason) for job in plan.down if job.guaranteed)


def waiting_jobs(plan: Plan) -> Iterator[tuple[str, ...]]:
    """Those that are down and wait for room. Each with its queue."""
    return ((job.job, job.queue) for job in plan.down if job.standing in ("recovering", "stuck"))


def unrecovered_jobs(view: ClusterView, plan: Plan) -> Iterator[tuple[str, ...]]:
    """Each with its queue and the reason of its Event."""
    yield from ((job.job, job.queue, job.reason) for job in plan.down if job.standing == "hanging")
    for job, record in _recoveries(view):
        if record.outcome == FAILED and view.now - record.phase_since < FAILURE_SHOWN_FOR:
            yield job, record.queue, FAILED
