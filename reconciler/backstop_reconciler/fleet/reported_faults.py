"""Records the detectors' faults on their Nodes and fences for them. From there they count as an agent's own do."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from msgspec.structs import replace

from backstop_core import faults, names
from backstop_core.notices import Notice
from backstop_reconciler.fleet import mishaps, monitors
from backstop_reconciler.model.actions import Plan, ReportFaults, Steps
from backstop_reconciler.model.kubernetes import Node
from backstop_reconciler.model.node_index import has_faults
from backstop_reconciler.model.view import ClusterView

Detector = Callable[[ClusterView], Iterable[tuple[Node, faults.Fault]]]
"""Gives every fault that it sees now. A fault ends once it is no longer given. `node.reported` has the last ones."""


def plan(view: ClusterView, grants: Mapping[str, frozenset[str]]) -> Plan:
    detected: dict[str, list[faults.Fault]] = {
        node.name: [] for node in view.node_index.where(has_faults) if node.reported
    }
    for node, fault in (found for detector in DETECTORS for found in detector(view)):
        if not node.ignored:
            detected.setdefault(node.name, []).append(fault)
    steps, waits = list[Steps](), mishaps.awaits_time(view)
    for node in view.node_index.named(detected):
        found, granted = detected[node.name], grants.get(node.name, ())
        wanted = tuple(replace(fault, needs_grant=False) if fault.id in granted else fault for fault in found)
        fence = None if view.settings.observes(node.labels) else faults.fence_for(wanted)
        waits = waits or any(fault.repair_evidence == "seen" for fault in wanted)
        if wanted != node.reported or (fence and not node.fenced):
            steps.append((ReportFaults(node, wanted, fence, notices=tuple(_notices(node, wanted, fence))),))
    return Plan(steps=tuple(steps), needs_timer=waits)


def _notices(node: Node, wanted: tuple[faults.Fault, ...], fence: str | None) -> Iterator[Notice]:
    known = {fault.id for fault in node.reported}
    for fault in (fault for fault in wanted if fault.id not in known):
        yield Notice(node.ref, fault.event_reason, fault.message, fault.id)
    for fault in node.reported:
        if all(other.reason != fault.reason for other in wanted) and not node.declaration:
            yield Notice(node.ref, "FaultCleared", f"{fault.reason} is over", fault.id, False)
    if fence and not node.fenced:
        yield Notice(node.ref, "Fenced", f"Tainted {names.TAINT}={fence}:NoSchedule", wanted[0].id)


def _has_declaration(node: Node) -> bool:
    return bool(node.declaration)


def of_declarations(view: ClusterView) -> Iterator[tuple[Node, faults.Fault]]:
    for node in view.node_index.where(_has_declaration):
        declaration, own = node.declaration, node.faults[: len(node.faults) - len(node.reported)]
        # Only an agent can tell which pods hold one GPU.
        if not declaration or (declaration.gpu and node.record and node.record.inventory.gpus):
            continue
        if all(fault.reason != faults.DECLARED for fault in own):
            fault = replace(faults.declared(declaration), source=faults.MONITOR if declaration.gpu else faults.OPERATOR)
            same = (old for old in node.reported if (old.message, old.source) == (fault.message, fault.source))
            yield node, next(same, replace(fault, since=round(view.now, 3)))


DETECTORS: list[Detector] = [monitors.detect, of_declarations, mishaps.refusing]
