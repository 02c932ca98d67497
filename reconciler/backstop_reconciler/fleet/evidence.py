"""What one signal says about one node."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from backstop_core.faults import WITHDRAWN, WITHHELD, Fault
from backstop_core.quantity import Amounts
from backstop_core.settings import Settings
from backstop_reconciler.model.kubernetes import Node
from backstop_reconciler.model.stored import CapacityDrop


@dataclass(frozen=True, slots=True)
class Evidence:
    lost: bool = False
    """The node has lost GPUs."""
    closed: bool = False
    """It takes no new work at all."""
    faults: tuple[Fault, ...] = ()
    """The faults for which jobs are moved."""
    gone: CapacityDrop | None = None
    """Set if the node is not ready or was deleted, so that nothing runs on it any more."""
    withdrawn: CapacityDrop | None = None
    explained: bool = False
    """The cause of a drop in allocatable is known."""


Signal = Callable[[Node, Mapping[str, CapacityDrop], Settings, float], Evidence]
"""It is given the node, the node's remembered drops by cause, the settings and the time."""


def accelerators(amounts: Amounts, settings: Settings) -> dict[str, int]:
    return {name: count for name, count in amounts.items() if count and settings.is_accelerator(name)}


def inventory(node: Node, settings: Settings, drop: CapacityDrop | None = None) -> dict[str, int]:
    """The node's accelerators when it was last healthy."""
    sources = (node.capacity, node.record.inventory.resources if node.record else {}, drop.inventory if drop else {})
    names = {name for source in sources for name in accelerators(source, settings)}
    return {name: max(source.get(name, 0) for source in sources) for name in sorted(names)}


def of_agent(node: Node, drops: Mapping[str, CapacityDrop], settings: Settings, now: float) -> Evidence:
    faults, withheld = (node.record.faults, node.record.withheld) if node.record else ((), False)
    # In observe mode no agent fences, so the plan is made as if they had.
    fenced = node.fenced or (settings.observes(node.labels) and not withheld and any(f.fences for f in faults))
    withdrawn = withheld or any(fault.reason == WITHDRAWN for fault in faults)
    unexplained = [fault for fault in faults if fault.reason == WITHHELD]
    moving = [fault for fault in faults if fault.moves_jobs] if fenced or withheld else []
    return Evidence(
        lost=fenced or withdrawn,
        closed=fenced,
        faults=(*moving, *(fault for fault in unexplained if _has_lasted(node, fault, drops, settings, now))),
        explained=not unexplained and (withdrawn or any(fault.wants_fence for fault in faults)),
    )


def _has_lasted(node: Node, fault: Fault, drops: Mapping[str, CapacityDrop], settings: Settings, now: float) -> bool:
    """The Node must show the withdrawal too, since an agent that has stopped leaves its last record behind."""
    if not (node.record and (drop := drops.get("Withdrawn"))):
        return False
    return now - max(drop.since, fault.since - node.record.clock_ahead) >= settings.recovery.withdrawn_for
