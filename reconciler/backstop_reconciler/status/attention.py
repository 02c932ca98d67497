"""The nodes and jobs that an alert may have to name, each as the labels of its series."""

from collections.abc import Iterator

from backstop_core import repairs
from backstop_core.notices import Notice
from backstop_reconciler.model import Workload
from backstop_reconciler.model.actions import Plan
from backstop_reconciler.model.stored import Recovery
from backstop_reconciler.model.view import ClusterView

NOT_RECOVERED = ("WouldNotSurvive", "RequeueLimit", "KilledByFault")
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


def waiting_jobs(view: ClusterView) -> Iterator[tuple[str, ...]]:
    """Those that a fault has hit, and that do not run again yet. Each with its queue."""
    return ((job, record.queue) for job, record in _recoveries(view) if record.is_requeuing or record.is_queued)


def unrecovered_jobs(view: ClusterView, plan: Plan) -> Iterator[tuple[str, ...]]:
    """Each with its queue and the reason of its Event."""
    for notice in plan.notices:
        if notice.reason in NOT_RECOVERED and (workload := _about(view, notice)):
            yield str(workload.job), view.queue_name(workload), notice.reason
    for job, record in _recoveries(view):
        if record.outcome == FAILED and view.now - record.phase_since < FAILURE_SHOWN_FOR:
            yield job, record.queue, FAILED


def _about(view: ClusterView, notice: Notice) -> Workload | None:
    groups = view.snapshot.volcano.index.workloads if view.snapshot.volcano else {}
    return view.workloads.get(notice.about.uid) or groups.get(notice.about.uid)
