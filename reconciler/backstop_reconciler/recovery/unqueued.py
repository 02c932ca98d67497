"""Pods that hold a failed GPU and belong to no queue. We do not move them, so their owners must be told."""

from collections.abc import Mapping

from backstop_core.faults import CLOCK_SLACK, DRILL, Fault
from backstop_core.notices import Notice, Ref
from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model.actions import Plan
from backstop_reconciler.model.kubernetes import Pod
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.recovery import holders


def plan(view: ClusterView, losses: Mapping[str, Loss]) -> Plan:
    pods, notices = list[Pod](), list[Notice]()
    indexes = [part.index or view.index for part in view.snapshot.parts.values()]
    for name, loss in sorted(losses.items()):
        faults = [fault for fault in loss.faults if fault.kind == "gpu" and fault.reason != DRILL]
        for pod in view.pods_on[name]:
            is_queued = pod.workload or pod.group or any(pod.uid in index.workload_of for index in indexes)
            if is_queued or pod.verifies or not (pod.placed and view.gpus(pod.requests)):
                continue
            if fault := next((fault for fault in faults if _holds(view, loss, fault, pod)), None):
                message = (
                    f"Pod {pod.name} holds a failed GPU on node {name} ({fault.message}). "
                    "It belongs to no queue, so it is not moved. Delete it to have it made again"
                )
                told = Ref("v1", "Pod", pod.namespace, pod.name, pod.uid), *list(view.index.chain(pod.owner))[-1:]
                notices += (Notice(about, "HoldsFailedGPU", message, pod.uid) for about in told)
                pods.append(pod)
    return Plan(notices=tuple(notices), unqueued=tuple(pods))


def _holds(view: ClusterView, loss: Loss, fault: Fault, pod: Pod) -> bool:
    # A later pod of the same name is another pod.
    seen = (holder.at - fault.since + loss.began(fault) for holder in holders.namesakes(loss, fault, pod))
    if any(pod.created <= at + CLOCK_SLACK for at in seen):
        return True
    has_all = fault.breaks_every_job or view.gpus(pod.requests) == loss.inventory
    return has_all and pod.bound_at <= loss.began(fault) + CLOCK_SLACK
