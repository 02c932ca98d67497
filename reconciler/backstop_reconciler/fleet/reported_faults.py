"""Records other monitors' faults on their Nodes and fences for them, as an agent does for its own."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from backstop_core import faults, names
from backstop_core.faults import Fault
from backstop_core.notices import Notice
from backstop_reconciler.fleet import monitors
from backstop_reconciler.model.actions import Plan, ReportFaults, Steps
from backstop_reconciler.model.kubernetes import Node
from backstop_reconciler.model.view import ClusterView


def plan(view: ClusterView, grants: Mapping[str, frozenset[str]]) -> Plan:
    rules, steps, waits = monitors.rules(view.settings), list[Steps](), False
    for node in view.node_index.where(_is_concerned, frozenset((rule.type, rule.status) for rule in rules)):
        found, granted = (
            () if node.ignored else monitors.current(node, rules, view.settings, view.now),
            grants.get(node.name, ()),
        )
        wanted = tuple(replace(fault, needs_grant=False) if fault.id in granted else fault for fault in found)
        fence = None if view.settings.observes(node.labels) else faults.fence_for(wanted)
        waits = waits or any(fault.repair_evidence == "seen" for fault in wanted)
        if wanted != node.reported or (fence and not node.fenced):
            steps.append((ReportFaults(node, wanted, fence, tuple(_notices(node, wanted, fence))),))
    return Plan(steps=tuple(steps), needs_timer=waits)


def _is_concerned(node: Node, bad: frozenset[tuple[str, str]]) -> bool:
    """`bad` has the type and status of each condition that a rule is about."""
    return bool(node.reported or node.declaration or (bad and any((c.type, c.status) in bad for c in node.conditions)))


def _notices(node: Node, wanted: tuple[Fault, ...], fence: str | None) -> Iterator[Notice]:
    known = {fault.id for fault in node.reported}
    for fault in (fault for fault in wanted if fault.id not in known):
        yield Notice(node.ref, f"{fault.kind.upper()}{fault.severity.capitalize()}", fault.message, fault.id)
    for fault in node.reported:
        if all(other.reason != fault.reason for other in wanted) and not node.declaration:
            yield Notice(node.ref, "FaultCleared", f"{fault.reason} is over", fault.id, False)
    if fence and not node.fenced:
        yield Notice(node.ref, "Fenced", f"Tainted {names.TAINT}={fence}:NoSchedule", wanted[0].id)
