"""What one signal says about one node."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from backstop_core.faults import Fault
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
