"""The least repair that each fault needs."""

from typing import Literal

from backstop_core.faults import Fault

Repair = Literal["none", "reset", "reboot", "service", "network"]

BY_REASON: dict[str, Repair] = {
    **dict.fromkeys(("ResetRequired", "DrainAndReset", "DrainPeerToPeer", "RemapPending", "UncorrectableEcc"), "reset"),
    **dict.fromkeys(("RemapFailed", "SramErrors", "MemoryWorn", "GpuMissing", "GpuProbeFailed"), "service"),
    **dict.fromkeys(("Xid54", "Xid64", "Declared", "PortVanished"), "service"),
    **dict.fromkeys(("FabricDown", "FabricDegraded", "RecoverImexDomain", "PortDown", "PortFlapping"), "network"),
    **dict.fromkeys(("PortWaiting", "PortSlow", "PortErrors", "PortMissing", "NicModuleHot"), "network"),
    "NvLinkTraining": "reboot",
    "Drill": "none",
}
RESET_XIDS = frozenset({46, 48, 62, 74, 94, 95, 110, 119, 120, 136, 140, 143, *range(144, 151), 155, 158})


def needed(fault: Fault) -> str:
    """A fault that fences and is in no table needs a reboot, which covers a reset."""
    if known := fault.needs or BY_REASON.get(fault.reason):
        return known
    if not fault.wants_fence:
        return "none"
    return "reset" if fault.kind == "gpu" and fault.xid in RESET_XIDS else "reboot"


def for_vendor(fault: Fault) -> dict[str, object]:
    """What the commands' JSON says of a fault."""
    fields = ("device", "kind", "severity", "reason", "xid", "message", "uuid", "index", "serial", "model", "driver")
    return {name: getattr(fault, name) for name in (*fields, "line")} | {"repair": needed(fault)}
