"""Whether the agent may carry out the repair that its Node asks for."""

from collections.abc import Collection

from backstop_agent.node import patch as node_patch
from backstop_agent.node.patch import Node
from backstop_agent.pods import holders
from backstop_agent.readings import Allocation
from backstop_core.faults import HealthRecord
from backstop_core.repairs import RepairRecord, forbidden
from backstop_core.settings import Settings


def due(node: Node, record: HealthRecord, granted: Collection[str], settings: Settings) -> RepairRecord | None:
    """Anyone who may annotate a Node could write a request, but only the reconciler can grant it over the stream."""
    asked = node.repair
    if not (asked and (asked.phase, asked.by) == ("repairing", "auto") and asked.action in ("reset", "reboot")):
        return None
    is_ours = asked.boot_id == record.boot_id and asked.request in granted
    is_over = record.attempt and record.attempt.request == asked.request and record.attempt.state != "started"
    # The reconciler withdraws its grant for these too, but the agent may see its own Node change first.
    is_allowed = settings.repair.mode == "auto" and not settings.observes(node.metadata.labels)
    is_allowed = is_allowed and not forbidden(record, node.declaration)
    return asked if is_ours and is_allowed and node.fence and not (is_over or node_patch.is_ignored(node)) else None


def in_the_way(asked: RepairRecord, allocation: Allocation, record: HealthRecord, settings: Settings) -> list[str]:
    """The pods that, by the kubelet, hold or may hold a GPU that the repair would take down."""

    def is_touched(resource: str, id_: str) -> bool:
        gpu = holders.gpu_of(resource, id_, record.inventory.gpus, settings)
        return gpu is not None and (not asked.gpus or gpu in (*asked.gpus, holders.UNRESOLVED))

    touched = {pod for pod, devices in allocation.pods.items() if any(is_touched(*device) for device in devices)}
    return sorted(touched.difference(asked.passed_over))
