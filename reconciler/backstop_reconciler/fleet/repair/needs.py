"""The least repair that a node's faults need, and the pods that are in its way."""

import re
from typing import NamedTuple

from backstop_core import repairs
from backstop_core.faults import DECLARED, DRILL, MONITOR, UNEXPLAINED, Fault, Gpu
from backstop_reconciler.model import Node, Pod
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.placement import matching

_BEFORE_AMPERE = re.compile(r"[PV]100|TITAN|Quadro|RTX 20")
"""The models with NVLink on which a reset takes all peers with it."""


class Need(NamedTuple):
    action: str
    gpus: tuple[str, ...] = ()
    """For a reset of some GPUs only."""
    why_not: str = ""
    """Why it is a matter for a person."""


def hardware_faults(node: Node) -> list[Fault]:
    """Those that fence it and that a repair is for. Another monitor's are left to that monitor's own remediation."""
    return [
        fault
        for fault in node.faults
        if fault.fences and fault.kind != "nic" and fault.source != MONITOR
        if fault.reason not in (DRILL, DECLARED, UNEXPLAINED) and repairs.needed(fault) not in ("none", "network")
    ]


def need(node: Node) -> Need | None:
    found = [fault for fault in hardware_faults(node) if fault.repair != "seen"]
    if not (found and node.record):
        return None
    if node.declaration:
        return Need("", why_not="A fault was also declared by hand, so someone may be at work on it")
    if node.record.has_unread_faults:
        return Need("", why_not="It has a fault that this release does not know")
    if worst := next((fault for fault in found if repairs.needed(fault) not in ("reset", "reboot")), None):
        return Need("", why_not=f"No reset or reboot mends {worst.device}: {worst.message}")
    if repairs.greatest(found) == "reboot":
        return Need("reboot")
    devices, alone = {fault.device for fault in found}, {g.device for g in node.record.inventory.gpus if _alone(g)}
    return Need("reset", tuple(sorted(devices)) if devices <= alone else ())


def _alone(gpu: Gpu) -> bool:
    """Whether it can be reset while the others run. Of a GPU that only the kernel log has named, that is not known."""
    return bool(gpu.model) and not (gpu.nvlinks and _BEFORE_AMPERE.search(gpu.model))


def stuck_pods(view: ClusterView, node: Node) -> list[Pod]:
    """A pod that outlives its own kill is no running job, and only the repair can end it."""
    return [pod for pod in view.pods_on[node.name] if pod.outlives_its_kill(view.now)]


def in_the_way(view: ClusterView, node: Node, action: str, gpus: tuple[str, ...]) -> list[Pod]:
    """The pods that must have gone first. Those that are still in their grace period count."""
    pods = [pod for pod in view.pods_on[node.name] if pod.occupies and not pod.outlives_its_kill(view.now)]
    pods.sort(key=lambda pod: (pod.namespace, pod.name))
    if action == "reboot":
        return [pod for pod in pods if _would_lose_work(view, pod)]
    pods = [pod for pod in pods if view.gpus(pod.requests) or pod.device_claims or pod.verifies]
    # The agent names only the holders of a GPU that has failed.
    if gpus and node.record and all(map(node.record.names_all_holders, gpus)):
        named = {holder.pod for gpu in gpus for holder in node.record.holders[gpu]}
        return [pod for pod in pods if f"{pod.namespace}/{pod.name}" in named or pod.verifies]
    return pods


def _would_lose_work(view: ClusterView, pod: Pod) -> bool:
    """Of a reboot. The node's own services come back with it, and a Deployment's pod is made to be restarted."""
    if view.gpus(pod.requests) or pod.device_claims or pod.group or view.workload_of(pod) or not pod.owner:
        return True
    if pod.owner.kind == "ReplicaSet":
        return any(
            not budget.allowed and matching.covers(budget, pod)
            for budget in view.index.surroundings.budgets[pod.namespace]
        )
    return pod.owner.kind not in ("DaemonSet", "Node")
