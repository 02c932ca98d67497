"""The signal from our own agent: its taint, and the faults in its annotation."""

from collections.abc import Mapping

from backstop_core.faults import WITHDRAWN
from backstop_core.settings import Settings
from backstop_reconciler.model import Node
from backstop_reconciler.model.stored import CapacityDrop
from backstop_reconciler.signals.evidence import Evidence


def evidence(node: Node, drops: Mapping[str, CapacityDrop], settings: Settings, now: float) -> Evidence:
    faults, withheld = (node.record.faults, node.record.withheld) if node.record else ((), False)
    # In observe mode no agent fences, so the plan is made as if they had.
    fenced = node.fenced or (settings.observes(node.labels) and not withheld and any(f.fences for f in faults))
    withdrawn = withheld or any(fault.reason == WITHDRAWN for fault in faults)
    return Evidence(
        lost=fenced or withdrawn,
        closed=fenced,
        faults=tuple(fault for fault in faults if fault.moves_jobs) if fenced or withheld else (),
        explained=withdrawn or any(fault.wants_fence for fault in faults),
    )
