"""The signal from our own agent: its taint, and the faults in its annotation."""

from collections.abc import Mapping

from backstop_core.faults import WITHDRAWN, WITHHELD, Fault
from backstop_core.settings import Settings
from backstop_reconciler.model.kubernetes import Node
from backstop_reconciler.model.stored import CapacityDrop
from backstop_reconciler.signals.evidence import Evidence


def evidence(node: Node, drops: Mapping[str, CapacityDrop], settings: Settings, now: float) -> Evidence:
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
