"""The least repair that a node's faults need, and the pods that are in its way."""

import math
import re
from typing import NamedTuple

from backstop_core import repair_labels, repairs
from backstop_core.faults import Gpu
from backstop_reconciler.model.job_kinds import kind_of
from backstop_reconciler.model.kubernetes import Node, Pod
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.placement import matching

_BEFORE_AMPERE = re.compile(r"[PV]100|TITAN|Quadro|RTX 20")
"""The models with NVLink on which a reset takes all peers with it."""


class Need(NamedTuple):
    action: str
    gpus: tuple[str, ...] = ()
    """For a reset of some GPUs only."""


def need(node: Node) -> Need | None:
    """Whether anything forbids that repair is the guard's business."""
    unrepaired = [fault for fault in repairs.hardware_faults(node.faults) if fault.repair_evidence != "seen"]
    if not (unrepaired and node.record):
        return None
    if repairs.greatest(unrepaired) != "reset":
        return Need("reboot")
    devices, alone = {fault.device for fault in unrepaired}, {g.device for g in node.record.inventory.gpus if _alone(g)}
    # The MPS daemon leaves with the device plugin, and would take the jobs on the other GPUs with it.
    is_confined = devices <= alone and node.labels.get("nvidia.com/mps.capable") != "true"
    return Need("reset", tuple(sorted(devices)) if is_confined else ())


def _alone(gpu: Gpu) -> bool:
    """Whether it can be reset while the others run. Of a GPU that only the kernel log has named, that is not known."""
    return bool(gpu.model) and not (gpu.nvlinks and _BEFORE_AMPERE.search(gpu.model))


def in_the_way(view: ClusterView, node: Node, action: str, gpus: tuple[str, ...]) -> list[Pod]:
    """The pods that must have gone first. Those that are still in their grace period count."""
    pods = [pod for pod in view.pods_on[node.name] if pod.may_still_run(view.now)]
    pods.sort(key=lambda pod: (pod.namespace, pod.name))
    if action == "reboot":
        return [pod for pod in pods if _would_lose_work(view, pod) or _breaks_a_budget(view, node, pod)]
    return _may_hold(view, node, gpus, [pod for pod in pods if view.uses_gpu(pod) or pod.verifies])


def _may_hold(view: ClusterView, node: Node, gpus: tuple[str, ...], pods: list[Pod]) -> list[Pod]:
    """Those of the pods that may have one of these GPUs open. The agent names only the holders of a failed GPU."""
    if not (gpus and node.record and all(map(node.record.names_all_holders, gpus))):
        return pods
    named = {holder.pod for gpu in gpus for holder in node.record.holders[gpu]}
    given = {pod.uid for pod in pods for gpu in gpus if view.was_given(pod, gpu)}
    return [pod for pod in pods if f"{pod.namespace}/{pod.name}" in named or pod.uid in given or pod.verifies]


def passed_over(view: ClusterView, node: Node) -> tuple[str, ...]:
    """The pods that the kubelet lists with a GPU, and that are no running job. It does not tell adminAccess apart."""
    pods = view.pods_on[node.name]
    found = (pod for pod in pods if pod.outlives_its_kill(view.now) or (pod.device_claims and not view.uses_gpu(pod)))
    return tuple(sorted(f"{pod.namespace}/{pod.name}" for pod in found))


def has_clients(view: ClusterView, node: Node) -> bool:
    """Whether a pod of the GPU Operator's that keeps every GPU open is on the node, or may still come."""
    daemon_sets = view.index.surroundings.daemon_sets
    owners = (daemon_sets.get(pod.owner.uid) for pod in view.pods_on[node.name] if pod.owner and pod.occupies)
    labels = {rule.key for owner in owners if owner for rule in owner.placement.required}
    return bool(repair_labels.clients_off(node.labels)) or not labels.isdisjoint(repair_labels.CLIENTS)


def _would_lose_work(view: ClusterView, pod: Pod) -> bool:
    """A reboot costs nothing to the node's own services, or to a Deployment's pod, which is made to be restarted."""
    if view.uses_gpu(pod) or pod.group or view.workload_of(pod) or not pod.owner:
        return True
    return not (kind_of(pod.owner).has_spare_pods or pod.owner.kind in ("DaemonSet", "Node"))


def _breaks_a_budget(view: ClusterView, node: Node, pod: Pod) -> bool:
    """A reboot takes all of a Deployment's pods there at once. Those on a node that reboots first still look Ready."""
    is_replica = kind_of(pod.owner).has_spare_pods
    budgets = [budget for budget in view.index.surroundings.budgets[pod.namespace] if matching.covers(budget, pod)]
    if not (is_replica and budgets):
        return False
    rebooting = [other for other in view.node_index.where(_is_rebooting) if _turn(other) < _turn(node)]
    lost = [other for one in (node, *rebooting) for other in view.pods_on[one.name] if other.placed and other.ready]
    return any(max(1, sum(matching.covers(budget, other) for other in lost)) > budget.allowed for budget in budgets)


def _is_rebooting(node: Node) -> bool:
    return bool(node.repair and (node.repair.phase, node.repair.action) == ("repairing", "reboot"))


def _turn(node: Node) -> tuple[float, str]:
    return node.repair.phase_since if node.repair and _is_rebooting(node) else math.inf, node.name
