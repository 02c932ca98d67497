"""The jobs on GPUs that are degraded. They run on, unless their own crash confirms the fault."""

from collections.abc import Iterator

from backstop_core.faults import Fault
from backstop_core.notices import Notice
from backstop_reconciler.fleet import clocks
from backstop_reconciler.model.actions import Plan, job_events
from backstop_reconciler.model.decisions import OnDegraded
from backstop_reconciler.model.kubernetes import Node, Pod
from backstop_reconciler.model.node_index import has_faults
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.recovery.affected_jobs import AffectedJob, is_current
from backstop_reconciler.recovery.holders import CRASH_IS_FRESH

CONFIRMS = {
    "memory": {"UncorrectableEcc", "RemapPending", "MemoryWorn", "SramErrors", "DrainAndReset", "Xid63", "Xid94"},
    "nvlink": {"NvLinkUnstable", "NvLinksFew", "FabricDegraded", *(f"Xid{xid}" for xid in range(144, 151))},
}
"""By the part that a pod's termination message blames: the reasons of the faults that this confirms."""


def described(node: Node, fault: Fault) -> str:
    return f"GPU {fault.device} on node {node.name} is degraded ({fault.message})"


def _holders(view: ClusterView) -> Iterator[tuple[Node, Fault, Workload, Pod]]:
    for node in view.node_index.where(has_faults):
        failed = {fault.device for fault in node.faults if fault.severity == "failed"}
        for fault in node.faults:
            if node.record and fault.degrades_gpu and fault.repair_evidence != "seen" and fault.device not in failed:
                named = node.record.on_degraded.get(fault.device, ())
                # An agent of an earlier release names only the holders of a GPU that it fences for.
                named += tuple(holder.pod for holder in node.record.holders.get(fault.device, ()))
                for pod in view.pods_on[node.name]:
                    has_all = pod.placed and view.gpus(pod.requests) == view.gpus(node.capacity) != {}
                    workload = view.workload_of(pod)
                    if workload and (f"{pod.namespace}/{pod.name}" in named or has_all) and not node.ignored:
                        yield node, fault, workload, pod


def plan(cluster: ClusterView) -> Plan:
    """Tells each job on such a GPU, whether or not it is moved."""
    notices, jobs = list[Notice](), dict[tuple[str, str, str], OnDegraded]()
    for view in cluster.of_each_part():
        for node, fault, workload, pod in _holders(view):
            if pod.placed and is_current(view, workload, pod):
                then = "It runs on, and may be slower or less safe"
                if fault.fences:
                    moves = view.settings.maintenance.leave_degraded
                    then = "It is moved once it has room" if moves else "It runs on, so save its work soon"
                notices += job_events(workload, "OnDegradedGPU", f"{described(node, fault)}. {then}", fault.id)
                found = OnDegraded(workload, view.queue_name(workload), node.name, fault.reason)
                jobs[workload.uid, node.name, fault.reason] = found
    return Plan(notices=tuple(dict.fromkeys(notices)), on_degraded=tuple(jobs.values()))


def confirmed(view: ClusterView) -> dict[str, AffectedJob]:
    """By UID, the jobs that have crashed of what we already saw on their GPU. What a tenant prints fences nothing."""
    found = {}
    for node, fault, workload, pod in _holders(view):
        is_fresh = view.now + clocks.stated(node) - pod.crashed_at < CRASH_IS_FRESH
        fits = fault.reason in CONFIRMS.get(pod.blames, ()) and is_fresh
        if fits and is_current(view, workload, pod) and not view.runs_on_observed(workload):
            cause = f"{described(node, fault)}, and pod {pod.name} has crashed of a hardware error of that kind"
            found[workload.uid] = AffectedJob(workload, cause, (node.name,), (pod,))
    return found
