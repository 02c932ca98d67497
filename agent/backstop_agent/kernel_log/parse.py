"""Kernel messages to faults. Patterns are anchored, since workloads choose parts of what the kernel logs."""

import re
from dataclasses import dataclass

from msgspec.structs import replace

from backstop_agent.network import log as network_log
from backstop_agent.nvidia import xids
from backstop_agent.readings import CONTAINED_XID, GPU_LOST, Identified, Logged, Recovered, pci_device
from backstop_core.faults import WHOLE_NODE, Fault, Kind, Severity
from backstop_core.settings import Detection
from backstop_core.text import printable
from backstop_core.xid_table import XIDS, Xid

_ADDRESS = r"([0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})(?:\.[0-7])?"
_XID = re.compile(rf"NVRM: Xid \((?:PCI:)?{_ADDRESS}(?: GPU-I:\d+)?(?: GPU-CI:\d+)?\): ([0-9]{{1,9}})\b,? ?(.*)")
_SXID = re.compile(rf"(?:nvidia-nvswitch\d*: )?SXid \(PCI:{_ADDRESS}\): ([0-9]{{1,9}}), ?(.*)")
_UUID = re.compile(rf"NVRM: GPU at PCI:{_ADDRESS}: (GPU-[0-9a-f-]{{36}})")
_OFF_BUS = re.compile(rf"NVRM: GPU (?:at )?{_ADDRESS}:? (?:GPU )?has fallen off the bus")
_INIT_FAILED = re.compile(rf"NVRM: GPU {_ADDRESS}: RmInitAdapter failed")
_PROBE_START = re.compile(rf"NVRM: The NVIDIA GPU {_ADDRESS}")
_PROBE_END = "fallen off the bus and is not responding"
_PROBE_FAILED = re.compile(rf"nvidia(?:: probe of| (?=\S+ probe with driver)) ?{_ADDRESS}:? .*failed with error")
_RESET_REQUIRED = re.compile(r"NVRM: \w+: .{0,80}\[NV_ERR_RESET_REQUIRED\]")
_NVLINK_TRAINING = re.compile(r"NVRM: knvlink\w+: (?:Failed to update Rx Detect Link mask|.*postRxDetLinkMask failed)")
_PCIE_FATAL = re.compile(rf"\w+ {_ADDRESS}: (?:DPC: containment event|(?:AER|PCIe Bus Error):.*Uncorrect\w+ \(Fatal\))")
_PCIE_END = re.compile(rf"\w+ {_ADDRESS}: AER: [Dd]evice recovery (?:failed|successful)")
_NOT_RECOVERED = re.compile(rf"nvidia {_ADDRESS}: AER: can't recover")
_NIC = re.compile(rf"\w+ {_ADDRESS}(?: \S+)?: (.*)")
PCIE_LINES = 40
"""Within so many lines that may matter, a fatal PCIe error is followed by the devices that it reached."""
_CALLER = re.compile(r"^pid=[^,]*, (?:name=[^,]*, )?")
_SEVERITY_WORD = re.compile(r"\b(Nonfatal|Fatal)\b")
_SOURCE_TRACKING = re.compile(
    r"RLW_SRC_TRACK +Nonfatal +XC\d +i\d +Link +-?\d+ \(0x[0-9a-f]{8} 0x([0-9a-f]{8})[ 0-9a-fx]*\)\W*$"
)
_ACTION = re.compile(r"GPU recovery action changed from 0x[0-9a-f]+ \([^)]*\) to 0x([0-9a-f]{1,8})\b")
_RESET_FLAGS = re.compile(r"\bRST: (Yes|No), D-RST: (Yes|No)\W*$")


@dataclass(frozen=True, slots=True)
class Unfinished:
    """The start of a message of several lines: about a GPU at driver probe, or a fatal PCIe error."""

    device: str
    lines_left: int = 2
    pcie: bool = False


def read(message: str, before: Unfinished | None, settings: Detection) -> tuple[Logged | None, Unfinished | None]:
    """What one kernel message says, and what to pass as `before` with the next."""
    found, after = _read(message, before, settings)
    return replace(found, line=printable(message, 300)) if isinstance(found, Fault) else found, after


def _read(message: str, before: Unfinished | None, settings: Detection) -> tuple[Logged | None, Unfinished | None]:
    if match := _PCIE_FATAL.match(message):
        return None, Unfinished(_device(match), PCIE_LINES, pcie=True)
    if match := _NOT_RECOVERED.match(message):
        # The kernel says the same after an error that is not fatal, and the GPU then works on.
        if before and before.pcie:
            return _fault(
                _device(match), "gpu", "failed", "PcieFatal", "It did not recover from a fatal PCIe error"
            ), before
        return _fault(_device(match), "gpu", "degraded", "PcieError", "An uncorrected PCIe error reached it"), before
    if match := _PROBE_START.match(message):
        before = Unfinished(_device(match), lines_left=3)
    elif before and before.pcie:
        goes_on = before.lines_left > 1 and not _PCIE_END.match(message)
        return _single(message, settings), Unfinished(before.device, before.lines_left - 1, True) if goes_on else None
    elif found := _single(message, settings):
        return found, before
    if not before or not message.startswith("NVRM: "):
        return None, before
    if _PROBE_END in message:
        return _off_the_bus(before.device), None
    return None, Unfinished(before.device, before.lines_left - 1) if before.lines_left > 1 else None


def _single(message: str, settings: Detection) -> Logged | None:
    if match := _XID.match(message):
        return from_xid(_device(match), int(match[2]), match[3], settings)
    if match := _SXID.match(message):
        return _from_sxid(_device(match), int(match[2]), match[3])
    if match := _UUID.match(message):
        return Identified(_device(match), match[2])
    if match := _OFF_BUS.match(message):
        # This line accompanies Xid 79, so it follows that number's override.
        return _off_the_bus(_device(match), settings.xids.get(79, "failed"))
    if match := _INIT_FAILED.match(message):
        # The driver tries again at the next open, so a GPU that then answers is well.
        fault = _fault(_device(match), "gpu", "failed", "GpuInitFailed", "The driver could not start the GPU")
        return replace(fault, clears="passing")
    if match := _PROBE_FAILED.match(message):
        # No pod can get this GPU, so there is nothing to fence.
        return _fault(_device(match), "gpu", "degraded", "GpuProbeFailed", "The driver refused the GPU")
    if _RESET_REQUIRED.match(message):
        fault = _fault(
            WHOLE_NODE, "gpu", "degraded", "ResetDemanded", "The driver says that a GPU must be reset", closes_node=True
        )
        return replace(fault, clears="passing", needs="reset")
    if _NVLINK_TRAINING.match(message):
        return _fault(WHOLE_NODE, "gpu", "degraded", "NvLinkTraining", "The driver cannot train an NVLink")
    if (match := _NIC.match(message)) and (driver := message.partition(" ")[0]) in network_log.BY_DRIVER:
        return _from_nic(driver, _device(match), match[2])
    return None


def _from_nic(driver: str, device: str, text: str) -> Fault | Recovered | None:
    if network_log.RECOVERED.search(text):
        return Recovered(device, nic=True)
    if not (found := network_log.meaning(driver, text)):
        return None
    fault = _fault(device, "nic", *found, text)
    return replace(fault, needs_grant=True, clears="passing") if fault.reason == network_log.MAY_RECOVER else fault


def from_xid(device: str, xid: int, text: str, settings: Detection) -> Fault | Recovered | None:
    """`text` is the rest of the line, and empty for an NVML event."""
    override = settings.xids.get(xid)
    if xid == xids.RECOVERY_XID:
        if not (change := _ACTION.search(text)):
            return None
        if not (value := int(change[1], 16)):
            return Recovered(device)
        if not override:
            return xids.action_fault(device, value, xid)
    known = XIDS.get(xid, Xid(settings.unknown_xid, "not in the table of known Xids"))
    severity, closes_node = override or known.severity, known.closes_node and not override
    if severity == "by line":
        severity, closes_node = _by_line(xid, text)
    # The process named is only the caller, and would be taken for the culprit.
    detail = _CALLER.sub("", text)
    repeats = detail.rstrip(".").lower() in known.meaning.lower()
    message = f"Xid {xid}: {known.meaning}" + ("" if repeats else f" ({detail})")
    fault = _fault(device, "gpu", severity, GPU_LOST if xid == 79 else f"Xid{xid}", message, xid, closes_node)
    status = _SOURCE_TRACKING.search(text) if xid == 145 and severity == "degraded" else None
    # It has a reason of its own, so that a milder line with the same Xid does not hide it.
    return (
        replace(fault, reason="NvLinkPacketsLost", kills=True)
        if status and int(status[1], 16) & xids.LOST_PACKETS
        else fault
    )


def _by_line(xid: int, text: str) -> tuple[Severity, bool]:
    if xid == CONTAINED_XID:
        flags = _RESET_FLAGS.search(text)
        if flags and flags[1] == "Yes":
            return "failed", False
        return ("degraded", True) if flags and flags[2] == "Yes" else ("info", False)
    # The last word counts: the process name comes first, and the workload chooses it.
    words = _SEVERITY_WORD.findall(text)
    fatal = words[-1] == "Fatal" if words else xid == 150
    return "failed" if fatal else xids.UNLESS_FATAL.get(xid, "degraded"), False


def _from_sxid(device: str, code: int, text: str) -> Fault | None:
    severity: Severity
    if text.startswith("Fatal") or code in xids.ALWAYS_FATAL_SXIDS:
        severity = "failed"
    elif text.startswith("Non-fatal"):
        severity = "info" if code in xids.CORRECTED_SXIDS else "degraded"
    else:
        return None  # A follow-up line, which repeats the code.
    fault = _fault(device, "switch", severity, f"SXid{code}", f"NVSwitch SXid {code}: {text}", code)
    return replace(fault, fabric=True)


def _off_the_bus(device: str, severity: Severity = "failed") -> Fault:
    return _fault(device, "gpu", severity, GPU_LOST, "The GPU has fallen off the bus")


def _fault(
    device: str,
    kind: Kind,
    severity: Severity,
    reason: str,
    message: str,
    xid: int | None = None,
    closes_node: bool = False,
) -> Fault:
    fault = Fault(device, kind, severity, reason, printable(message, 200), xid=xid, closes_node=closes_node)
    return fault if fault.wants_fence else replace(fault, clears="quiet")


def _device(match: re.Match[str]) -> str:
    return pci_device(match[1]) or match[1]
