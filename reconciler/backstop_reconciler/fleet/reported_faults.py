"""Records the detectors' faults on their Nodes and fences for them. From there they count as an agent's own do."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Literal

from msgspec.structs import replace

from backstop_core import faults, names
from backstop_core.notices import Notice
from backstop_core.settings import NodeCondition as Rule
from backstop_core.settings import Settings, matches
from backstop_core.text import printable
from backstop_reconciler.model.actions import Plan, ReportFaults, Steps
from backstop_reconciler.model.kubernetes import Node, NodeCondition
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
    steps, waits = list[Steps](), False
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
        yield Notice(node.ref, f"{fault.kind.upper()}{fault.severity.capitalize()}", fault.message, fault.id)
    for fault in node.reported:
        if all(other.reason != fault.reason for other in wanted) and not node.declaration:
            yield Notice(node.ref, "FaultCleared", f"{fault.reason} is over", fault.id, False)
    if fence and not node.fenced:
        yield Notice(node.ref, "Fenced", f"Tainted {names.TAINT}={fence}:NoSchedule", wanted[0].id)


def _each(types: str, severity: Literal["degraded", "failed"] = "failed") -> tuple[Rule, ...]:
    return tuple(Rule(type=name, severity=severity) for name in types.split())


_EKS_FATAL = ("NvidiaXID*Error", "NvidiaDoubleBitError", "NvidiaNVLinkError", "NvidiaDeviceCountMismatch", "Neuron*")
PRESETS: dict[str, tuple[Rule, ...]] = {
    "nvsentinel": (
        *_each("GpuMemWatch GpuNvlinkWatch GpuPcieWatch GpuSmWatch GpuMcuWatch GpuPmuWatch GpuDriverWatch"),
        *_each("SysLogsXIDError SysLogsSXIDError SysLogsGPUFallenOff"),
        *_each("GpuThermalWatch GpuPowerWatch GpuInforomWatch", "degraded"),
    ),
    # Its other reasons, such as DCGMError, need not mean that any hardware has failed.
    "eks": (
        Rule(type="AcceleratedHardwareReady", status="False", reasons=_EKS_FATAL),
        Rule(type="AcceleratedHardwareReady", status="False", severity="degraded"),
    ),
    "aks": (
        *_each("GPUMissing XIDErrors GPUXIDErrors NVLinkStatusInactive"),
        Rule(type="IBLinkFlapping", kind="nic"),
        *_each("GPUClockThrottling UnhealthyNvidiaDevicePlugin", "degraded"),
    ),
    "amd": _each("AMDGPUProblem AMDGPUUnhealthy"),
}


def of_conditions(view: ClusterView) -> Iterator[tuple[Node, faults.Fault]]:
    """A monitor's new fault waits for a grant, as an agent's soft sign does."""
    monitors = view.settings.monitors
    rules = (*monitors.conditions, *(rule for name in monitors.presets for rule in PRESETS[name]))
    for node in view.node_index.where(_is_concerned, frozenset((rule.type, rule.status) for rule in rules)):
        before = {fault.reason: fault for fault in node.reported}
        for condition in node.conditions:
            its = [rule for rule in rules if rule.type == condition.type]
            if its and (fault := _of_condition(condition, its, before.get(condition.type), view.settings, view.now)):
                yield node, fault


def _is_concerned(node: Node, bad: frozenset[tuple[str, str]]) -> bool:
    """`bad` has the type and status of each condition that a rule is about."""
    return bool(node.reported or (bad and any((c.type, c.status) in bad for c in node.conditions)))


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


def _of_condition(
    condition: NodeCondition, its: list[Rule], before: faults.Fault | None, settings: Settings, now: float
) -> faults.Fault | None:
    bad = (rule for rule in its if rule.status == condition.status)
    rule = next((rule for rule in bad if not rule.reasons or matches(condition.reason, rule.reasons)), None)
    failed = bool(rule and rule.severity == "failed")
    if before and (condition.status == "Unknown" or (rule and before.wants_fence == failed)):
        return replace(before, repair_evidence="none", ends_at=0)
    if before and before.fences and now < (ends_at := before.ends_at or round(now + settings.detection.clear_after)):
        return replace(before, repair_evidence="seen", ends_at=ends_at)
    if rule:
        message = printable(
            f"{condition.type} is {condition.status}: {condition.reason} {condition.message}".strip(), 300
        )
        fault = faults.Fault(
            faults.WHOLE_NODE, rule.kind, rule.severity, condition.type, message, round(now, 3), source=faults.MONITOR
        )
        return replace(fault, needs_grant=failed, clears="passing", needs="service" if failed else "")
    return None


DETECTORS: list[Detector] = [of_conditions, of_declarations]
