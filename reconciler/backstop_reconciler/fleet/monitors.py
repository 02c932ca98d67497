"""Two detectors: for other monitors' Node conditions, and for declared faults that no agent has taken up."""

from collections.abc import Iterator
from typing import Literal

from msgspec.structs import replace

from backstop_core.faults import DECLARED, MONITOR, OPERATOR, WHOLE_NODE, Fault, declared
from backstop_core.settings import NodeCondition as Rule
from backstop_core.settings import Settings, matches
from backstop_core.text import printable
from backstop_reconciler.model.kubernetes import Node, NodeCondition
from backstop_reconciler.model.view import ClusterView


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


def of_conditions(view: ClusterView) -> Iterator[tuple[Node, Fault]]:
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


def of_declarations(view: ClusterView) -> Iterator[tuple[Node, Fault]]:
    for node in view.node_index.where(_has_declaration):
        declaration, own = node.declaration, node.faults[: len(node.faults) - len(node.reported)]
        # Only an agent can tell which pods hold one GPU.
        if not declaration or (declaration.gpu and node.record and node.record.inventory.gpus):
            continue
        if all(fault.reason != DECLARED for fault in own):
            fault = replace(declared(declaration), source=MONITOR if declaration.gpu else OPERATOR)
            same = (old for old in node.reported if (old.message, old.source) == (fault.message, fault.source))
            yield node, next(same, replace(fault, since=round(view.now, 3)))


def _of_condition(
    condition: NodeCondition, its: list[Rule], before: Fault | None, settings: Settings, now: float
) -> Fault | None:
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
        fault = Fault(WHOLE_NODE, rule.kind, rule.severity, condition.type, message, round(now, 3), source=MONITOR)
        return replace(fault, needs_grant=failed, clears="passing", needs="service" if failed else "")
    return None
