"""What a snapshot shows of each node's trouble."""

from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from backstop_core import repairs
from backstop_core.faults import WHOLE_NODE, Fault
from backstop_reconciler.fleet import clocks, events, losses, maintenance
from backstop_reconciler.fleet.capacity_drops import inventory
from backstop_reconciler.model.incidents import MAINTENANCE_KIND, NODE_KIND, PastFault, moment
from backstop_reconciler.model.kubernetes import Node
from backstop_reconciler.model.stored import CapacityDrop
from backstop_reconciler.model.view import ClusterView


@dataclass(frozen=True, slots=True)
class Trouble:
    node: Node
    grave: tuple[PastFault, ...]
    """The faults that take it out of service, the oldest first. Only these open an incident."""
    minor: tuple[PastFault, ...]
    idle_gpus: int

    @property
    def is_maintenance(self) -> bool:
        return any(fault.kind == MAINTENANCE_KIND for fault in self.grave)


def troubles(view: ClusterView) -> dict[str, Trouble]:
    """By name, the nodes that are out of service, or in observe mode would be."""
    snapshot = view.snapshot
    due = (node.name for node in view.node_index.where(maintenance.has_record))
    suspects = losses.suspects(snapshot, (*due, *(drop.node for drop in snapshot.state.gaps)))
    lost = losses.find(snapshot, snapshot.state.gaps, view.settings, view.now)
    found = {}
    for name, node in ({name: loss.node for name, loss in lost.items()} | {n.name: n for n in suspects}).items():
        loss, recorded = lost.get(name), node.faults
        seen = [(f.wants_fence, _past(f, clocks.began(node, f, snapshot.state, view.now))) for f in recorded]
        grave = [fault for is_grave, fault in seen if is_grave]
        grave = grave or list(_without_fault(view, node, loss))
        if not node.ignored and (grave or node.fenced or (loss and (loss.withdrawn or loss.gone))):
            grave.sort(key=lambda fault: fault.since)
            minor = tuple(fault for is_grave, fault in seen if not is_grave)
            found[name] = Trouble(node, tuple(grave), minor, _idle_gpus(view, node, loss))
    return found


def returned_at(node: Node) -> float:
    """When its agent last ended a fault that fenced it, or an operator did."""
    if not node.record:
        return 0
    ended = (offence.cleared_at - clocks.stated(node) for offence in node.record.offences.values())
    return max((node.record.cleared_at, *ended))


def _past(fault: Fault, began: float) -> PastFault:
    return msgspec.convert({"id": fault.id, "since": moment(began), **repairs.for_vendor(fault)}, PastFault)


def _without_fault(view: ClusterView, node: Node, loss: losses.Loss | None) -> Iterator[PastFault]:
    """For a node with no grave fault. A withdrawal or a reboot that follows one is no second failure."""
    drops = list(_drops(loss)) if loss and not losses.is_emptied(view.snapshot, node, view.settings) else []
    yield from drops
    if (record := node.maintenance) and not drops:
        fault = Fault(WHOLE_NODE, "gpu", "info", "Maintenance", record.reason, record.since, needs="none")
        yield replace(_past(fault, record.since), kind=MAINTENANCE_KIND)


def _drops(loss: losses.Loss) -> Iterator[PastFault]:
    if drop := loss.gone:
        yield _of_drop(drop, NODE_KIND, "The node was deleted" if drop.cause == "Deleted" else "The node is not ready")
    if drop := loss.withdrawn:
        yield _of_drop(drop, "gpu", f"The node {events.shortage(loss.node, drop.inventory)}")


def _of_drop(drop: CapacityDrop, kind: str, message: str) -> PastFault:
    fault = Fault(WHOLE_NODE, "gpu", "failed", drop.cause, message, drop.since, needs="none")
    return replace(_past(fault, drop.since), kind=kind)


def _idle_gpus(view: ClusterView, node: Node, loss: losses.Loss | None) -> int:
    """Counts the GPUs that neither run a pod nor can take one."""
    had = loss.inventory if loss else inventory(node, view.settings)
    if loss and loss.gone:
        return sum(had.values())
    used = view.gpus_of(view.pods_on[node.name])
    offered = 0 if node.fenced or node.maintenance else sum(view.gpus(node.allocatable).values())
    return max(0, sum(had.values()) - max(used, offered))
