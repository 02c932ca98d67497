"""What the messages of NVIDIA's driver mean.

Patterns are anchored, since workloads choose parts of what the driver logs, such as a process's name.
"""

import re

from msgspec.structs import replace

from backstop_agent.nvidia import xids
from backstop_agent.readings import (
    ADDRESS,
    CONTAINED_XID,
    GPU_LOST,
    Identified,
    Logged,
    Recovered,
    logged_fault,
    pci_device,
)
from backstop_core.faults import WHOLE_NODE, Fault, Severity
from backstop_core.settings import Detection
from backstop_core.xid_table import XIDS, Xid

_LABEL = r"(?:\[[^\]]{1,40}\]|GPU|[\w.:=#/()-]{0,30}[0-9][\w.:=#/()-]{0,30}):? +"
_LEAD = rf"(?:nvidia[\w-]*:? (?:{_LABEL})?)?(?:NVRM: *)?(?:{_LABEL}){{0,4}}?"
"""What may come before a message: the driver's name, and a few labels such as `GPU2` or `[pid 7]`, in any form.

A plain word is no label, so no sentence that quotes a workload can pass for one of the messages below.
"""
DRIVER = re.compile(r"NVRM:|nvidia[\w-]*[: ]|SXid \(")


def _message(pattern: str) -> re.Pattern[str]:
    return re.compile(_LEAD + pattern)


_XID = _message(rf"Xid \((?:PCI:)?{ADDRESS}(?: GPU-I:\d+)?(?: GPU-CI:\d+)?\): ([0-9]{{1,9}})\b,? ?(.*)")
_SXID = _message(rf"SXid \(PCI:{ADDRESS}\): ([0-9]{{1,9}}), ?(.*)")
_UUID = _message(rf"GPU at PCI:{ADDRESS}: (GPU-[0-9a-f-]{{36}})")
_OFF_BUS = _message(rf"GPU (?:at )?{ADDRESS}:? (?:GPU )?has fallen off the bus")
_INIT_FAILED = _message(rf"GPU {ADDRESS}: RmInitAdapter failed")
PROBE_START = _message(rf"The NVIDIA GPU {ADDRESS}")
PROBE_END = "fallen off the bus and is not responding"
_PROBE_FAILED = re.compile(rf"nvidia(?:: probe of| (?=\S+ probe with driver)) ?{ADDRESS}:? .*failed with error")
_RESET_REQUIRED = _message(r"\w+: .{0,80}\[NV_ERR_RESET_REQUIRED\]")
_REBOOT_REQUIRED = _message(r"\w+: .{0,80}requiring (?i:os) reboot")
_NVLINK_TRAINING = _message(r"knvlink\w+: (?:Failed to update Rx Detect Link mask|.*postRxDetLinkMask failed)")
_MISMATCH = _message(r"API mismatch: ")
_CALLER = re.compile(r"^pid=[^,]*, (?:name=[^,]*, )?")
_SEVERITY_WORD = re.compile(r"\b(Nonfatal|Fatal)\b")
_SOURCE_TRACKING = re.compile(
    r"RLW_SRC_TRACK +Nonfatal +XC\d +i\d +Link +-?\d+ \(0x[0-9a-f]{8} 0x([0-9a-f]{8})[ 0-9a-fx]*\)\W*$"
)
_ACTION = re.compile(r"GPU recovery action changed from 0x[0-9a-f]+ \([^)]*\) to 0x([0-9a-f]{1,8})\b")
_RESET_FLAGS = re.compile(r"\bRST: (Yes|No), D-RST: (Yes|No)\W*$")


def is_numbered(message: str) -> bool:
    """Whether the line has an Xid or an SXid. Some of those only add detail to the line before."""
    return bool(_XID.match(message) or _SXID.match(message))


def meaning(message: str, settings: Detection) -> Logged | None:
    if match := _XID.match(message):
        return from_xid(pci_device(match[1]) or match[1], int(match[2]), match[3], settings)
    if match := _SXID.match(message):
        return _from_sxid(match[1], int(match[2]), match[3])
    if match := _UUID.match(message):
        return Identified(pci_device(match[1]) or match[1], match[2])
    if match := _OFF_BUS.match(message):
        # This line accompanies Xid 79, so it follows that number's override.
        return off_the_bus(match[1], settings.xids.get(79, "failed"))
    if match := _INIT_FAILED.match(message):
        # The driver tries again at the next open, so a GPU that then answers is well.
        fault = logged_fault(match[1], "gpu", "failed", "GpuInitFailed", "The driver could not start the GPU")
        return replace(fault, clears="passing")
    if match := _PROBE_FAILED.match(message):
        # No pod can get this GPU, so there is nothing to fence.
        return logged_fault(match[1], "gpu", "degraded", "GpuProbeFailed", "The driver refused the GPU")
    return _of_no_gpu(message)


def _of_no_gpu(message: str) -> Fault | None:
    """The messages that give no GPU's address. They move no job, since any might be the one that is hit."""

    def fault(reason: str, words: str, closes_node: bool = False) -> Fault:
        return logged_fault(WHOLE_NODE, "gpu", "degraded", reason, words, closes_node=closes_node)

    if _RESET_REQUIRED.match(message):
        demanded = fault("ResetDemanded", "The driver says that a GPU must be reset", closes_node=True)
        return replace(demanded, clears="passing", needs="reset")
    if _REBOOT_REQUIRED.match(message):
        return fault("RebootDemanded", "The driver says that only a reboot will recover it", closes_node=True)
    if _NVLINK_TRAINING.match(message):
        return fault("NvLinkTraining", "The driver cannot train an NVLink")
    if _MISMATCH.match(message):
        # A tenant that brings a library of its own causes the same line.
        return fault("DriverMismatch", "The driver turned a program away for a mismatch of their versions")
    return None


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
    fault = logged_fault(device, "gpu", severity, GPU_LOST if xid == 79 else f"Xid{xid}", message, xid, closes_node)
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
    fault = logged_fault(device, "switch", severity, f"SXid{code}", f"NVSwitch SXid {code}: {text}", code)
    return replace(fault, fabric=True)


def off_the_bus(device: str, severity: Severity = "failed") -> Fault:
    return logged_fault(device, "gpu", severity, GPU_LOST, "The GPU has fallen off the bus")
