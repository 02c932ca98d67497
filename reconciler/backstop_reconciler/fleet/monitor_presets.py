"""What other monitors write on a Node, and how we rate it. A table in the docs is generated from this."""

import re
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from backstop_core.faults import Severity
from backstop_core.settings import MarkRule, Settings
from backstop_core.settings import NodeCondition as ConditionRule
from backstop_core.xid_table import XIDS
from backstop_reconciler.model.kubernetes import NodeCondition

_EKS = "AcceleratedHardwareReady"
_EKS_XID = re.compile(r"\bXID-([0-9]{1,9})\b(?=[^0-9])")
"""Our copy of a message is cut short, so a number at its very end may not be whole."""
_AMD_FAILURES = (
    "Problem Unhealthy Xgmi HBMError BootFailed DeviceInternalError HwsHang PcieAer WatchdogTimeoutWdt "
    "HardwareAssertionHwa BadPageRetirementThreshold ProgramFaultDueToHardwareError OnDieEcc EndToEndCrc Wafl"
)


class Rules(NamedTuple):
    conditions: tuple[ConditionRule, ...] = ()
    labels: tuple[MarkRule, ...] = ()
    taints: tuple[MarkRule, ...] = ()


def _each(types: str, severity: Literal["degraded", "failed"] = "failed", prefix: str = "") -> list[ConditionRule]:
    return [ConditionRule(type=prefix + name, severity=severity) for name in types.split()]


def presets(xids: Mapping[int, Severity]) -> dict[str, Rules]:
    """`xids` has the user's own ratings."""
    return _FIXED | {"eks": _eks(xids)}


def _eks(xids: Mapping[int, Severity]) -> Rules:
    """EKS sets its condition only for what it calls fatal. DCGMError means no more than that DCGM did not answer."""
    rated = {number: xid.severity for number, xid in XIDS.items() if not xid.closes_node} | dict(xids)
    mild = [_eks_reason(number) for number, severity in sorted(rated.items()) if severity in ("info", "degraded")]
    return Rules(
        (
            ConditionRule(type=_EKS, status="False", reasons=("DCGMError", *mild), severity="degraded"),
            ConditionRule(type=_EKS, status="False"),
        )
    )


def _eks_reason(xid: int | str) -> str:
    return f"NvidiaXID{xid}Error"


_FIXED = {
    "nvsentinel": Rules(
        (
            *_each("GpuAllWatch GpuMemWatch GpuNvlinkWatch GpuNvswitchFatalWatch GpuPcieWatch GpuSmWatch"),
            *_each("GpuMcuWatch GpuPmuWatch GpuDriverWatch SysLogsXIDError SysLogsSXIDError SysLogsGPUFallenOff"),
            *_each("GpuThermalWatch GpuPowerWatch GpuInforomWatch", "degraded"),
        )
    ),
    "aks": Rules(
        (
            *_each("GPUMissing NVLinkStatusInactive"),
            ConditionRule(type="IBLinkFlapping", kind="nic"),
            # AKS does not say which Xids count, so a bug in one job could otherwise stop the others.
            *_each("XIDErrors GPUXIDErrors GPUClockThrottling UnhealthyNvidiaDevicePlugin", "degraded"),
        )
    ),
    "amd": Rules(
        tuple(_each(_AMD_FAILURES, prefix="AMDGPU")),
        (
            MarkRule(key="metricsexporter.amd.com.gpu.*.state", values=("unhealthy",)),
            MarkRule(key="metricsexporter.amd.com.nic.*", values=("unhealthy",), kind="nic"),
        ),
    ),
    "node-problem-detector": Rules(
        (
            *_each("KernelDeadlock ReadonlyFilesystem XfsShutdown CperHardwareErrorFatal"),
            # Running containers outlast these.
            *_each("ContainerRuntimeUnhealthy KubeletUnhealthy CorruptDockerOverlay2", "degraded"),
            *_each("KubeletRestart ContainerdRestart DockerRestart UnregisterNetDevice", "degraded", "Frequent"),
        )
    ),
}


def rules_of(settings: Settings, names: Iterable[str]) -> Rules:
    """The user's own rules, and after them those of the named presets."""
    own = settings.monitors
    chosen = [presets(settings.detection.xids)[name] for name in names]
    return Rules(
        (*own.conditions, *(rule for preset in chosen for rule in preset.conditions)),
        (*own.labels, *(rule for preset in chosen for rule in preset.labels)),
        own.taints,
    )


def reasons_of(condition: NodeCondition) -> list[str]:
    """Each finding of EKS's replaces the reason, as when Xid 63 follows Xid 48, but its message keeps them all."""
    if condition.type != _EKS:
        return [condition.reason]
    return [condition.reason, *map(_eks_reason, _EKS_XID.findall(condition.message))]
