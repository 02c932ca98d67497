"""The reasons of our own faults, and what a rating from the settings does to one."""

import difflib
import re
from collections.abc import Mapping
from typing import Literal

from msgspec.structs import replace

from backstop_core.faults import Fault

Rating = Literal["info", "degraded", "fence", "failed"]
"""A severity, or `fence`: the node takes no new work, and its jobs may finish."""

_GPU = """BusResetRequired DrainAndReset DrainPeerToPeer DriverBlocked DriverCrashed DriverMismatch FabricDegraded
    FabricDown GpuInitFailed GpuLost GpuMissing GpuProbeFailed MemoryWorn NvLinkDown NvLinkPacketsLost NvLinkTraining
    NvLinkUnstable NvLinksFew NvmlHung PcieError PcieFatal PcieNarrow PcieReplays PlatformError RebootDemanded
    RebootRequired RecoverImexDomain RecoveryAction RemapFailed RemapPending ResetDemanded ResetRequired Slowdown
    SramErrors UncorrectableEcc UnknownGpuError"""
_NIC = """LinkFlapping LinkLost NicCableUnplugged NicDead NicDriverBlocked NicDriverCrashed NicFatalSensor NicFirmware
    NicFirmwareReset NicModuleHot NicPcieNarrow NicPower NicProbeFailed NicTimeout PortDown PortDownAlone PortErrors
    PortFlapping PortLacksAddress PortMissing PortSlow PortVanished PortWaiting UnknownNicError"""
_HOST = """DriveDead DriveErrors HostCorrectedError HostFileSystem HostHardwareError HostMemoryError RefusesPods
    VolumeTrouble"""
REASONS = frozenset(f"{_GPU} {_NIC} {_HOST}".split())
"""With the Xids and SXids, these are the reasons that a check gives. A drill and a declaration are no checks."""


def known(reason: str) -> str:
    if reason in REASONS or re.fullmatch(r"S?Xid[0-9]{1,9}", reason):
        return reason
    near = difflib.get_close_matches(reason, REASONS, n=1)
    raise ValueError(f"should be the reason of one of our checks, such as {near[0] if near else 'Slowdown'}")


def rated(fault: Fault, ratings: Mapping[str, Rating]) -> Fault:
    """A fault that fences only by its new rating waits for a grant, since its sign may show on a whole fleet."""
    if not (rating := ratings.get(fault.reason)):
        return fault
    new = replace(fault, severity="degraded" if rating == "fence" else rating, closes_node=rating == "fence")
    new = replace(new, kills=fault.kills and rating == "degraded")
    if new.wants_fence == fault.wants_fence:
        return new
    if new.wants_fence:
        # No check can show that what a log line told of is over.
        return replace(new, needs_grant=True, clears="repair" if fault.line and fault.kind != "nic" else fault.clears)
    return replace(new, needs_grant=False, clears="quiet" if fault.line else "passing")
