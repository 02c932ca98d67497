"""Faults that other monitors report as Node conditions, and declared ones that no agent has taken up."""

from collections.abc import Iterator
from typing import Literal

from msgspec.structs import replace

from backstop_core import faults
from backstop_core.faults import MONITOR, WHOLE_NODE, Fault
from backstop_core.settings import NodeCondition as Rule
from backstop_core.settings import Settings, matches
from backstop_core.text import printable
from backstop_reconciler.model.kubernetes import Node, NodeCondition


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


def rules(settings: Settings) -> tuple[Rule, ...]:
    return (*settings.monitors.conditions, *(rule for name in settings.monitors.presets for rule in PRESETS[name]))


def current(node: Node, in_force: tuple[Rule, ...], settings: Settings, now: float) -> Iterator[Fault]:
    """What the Node's annotation should hold. A monitor's new fault waits for a grant, as a soft sign does."""
    before = {fault.reason: fault for fault in node.reported}
    for condition in node.conditions:
        if its := [rule for rule in in_force if rule.type == condition.type]:
            yield from _of_condition(condition, its, before.get(condition.type), settings, now)
    own = node.faults[: len(node.faults) - len(node.reported)]
    if not (declaration := node.declaration) or any(fault.reason == faults.DECLARED for fault in own):
        return
    # Only an agent can tell which pods hold one GPU.
    if not (declaration.gpu and node.record and node.record.inventory.gpus):
        fault = replace(faults.declared(declaration), source=MONITOR if declaration.gpu else faults.OPERATOR)
        old = before.get(faults.DECLARED)
        same = old and (old.message, old.source) == (fault.message, fault.source)
        yield old if old and same else replace(fault, since=round(now, 3))


def _of_condition(
    condition: NodeCondition, its: list[Rule], before: Fault | None, settings: Settings, now: float
) -> Iterator[Fault]:
    bad = (rule for rule in its if rule.status == condition.status)
    rule = next((rule for rule in bad if not rule.reasons or matches(condition.reason, rule.reasons)), None)
    failed = bool(rule and rule.severity == "failed")
    if before and (condition.status == "Unknown" or (rule and before.wants_fence == failed)):
        yield replace(before, repair_evidence="none", ends_at=0)
    elif before and before.fences and now < (ends_at := before.ends_at or round(now + settings.detection.clear_after)):
        yield replace(before, repair_evidence="seen", ends_at=ends_at)
    elif rule:
        message = printable(
            f"{condition.type} is {condition.status}: {condition.reason} {condition.message}".strip(), 300
        )
        fault = Fault(WHOLE_NODE, rule.kind, rule.severity, condition.type, message, round(now, 3), source=MONITOR)
        yield replace(fault, needs_grant=failed, clears="passing", needs="service" if failed else "")
