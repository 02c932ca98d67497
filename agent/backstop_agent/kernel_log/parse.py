"""Kernel messages to faults: which table judges a line, and what must be remembered from one line to the next."""

import re
from dataclasses import dataclass

from msgspec.structs import replace

from backstop_agent.host import log as host_log
from backstop_agent.kernel_log.traces import Traces
from backstop_agent.network import log as network_log
from backstop_agent.nvidia import log as nvidia_log
from backstop_agent.readings import ADDRESS, UNKNOWN_GPU_ERROR, UNKNOWN_NIC_ERROR, Logged, logged_fault
from backstop_core.faults import WHOLE_NODE, Fault, Kind
from backstop_core.settings import Detection
from backstop_core.text import printable

_PCIE_FATAL = re.compile(rf"\w+ {ADDRESS}: (?:DPC: containment event|(?:AER|PCIe Bus Error):.*Uncorrect\w+ \(Fatal\))")
_PCIE_END = re.compile(rf"\w+ {ADDRESS}: AER: [Dd]evice recovery (?:failed|successful)")
_NOT_RECOVERED = re.compile(rf"nvidia {ADDRESS}: AER: can't recover")
PCIE_LINES = 40
"""Within so many lines that may matter, a fatal PCIe error is followed by the devices that it reached."""
GRAVE = re.compile(
    r"(?i)(?<![a-z])(?:(?<!non)(?<!non-)fatal|[ui][nr]recoverable|uncorrect(?:ed|able)|catastrophic|corrupt\w*|poison\w*"
    r"|hang|hung|stuck|wedged|deadlock\w*|dead|halt(?:ed)?|crash(?:ed)?|panic|time[ds]?[ -]?out|lost|fallen|xid"
    r"|not respond\w*|unresponsive|reboot|reset (?:is )?(?:required|needed)|(?:needs|requires) (?:a )?reset|aborting"
    r"|giving up|(?:hardware|hw|firmware|fw|internal|ecc|parity)[ _](?:error|fault|failure)|error state|overheat\w*"
    r"|high temperature|over-?temp\w*|error while waiting|inaccessible|no longer accessible"
    r"|(?:reset|recovery|training|boot(?:strap)?|init_adapter|firmware load\w*) (?:has )?failed"
    r"|(?:failed|unable|cannot)(?: to)? (?:reset|recover|boot|train|initialize (?:gsp|the gpu|gpu|device|hardware)))"
    r"(?![a-z])"
)
"""Words that no healthy card's driver has a use for. Both drivers say "failed" and "error" of much that is harmless."""
_HARMLESS = re.compile(
    r"Waiting for FW (?:pre-)?initializ|(?i:work queue catastrophic|timeout (?:is )?set)|firmware version"
)
_OF_A_CARD = re.compile(ADDRESS)
_BEGINS_WITH_A_PROCESS = re.compile(
    r".{0,15}(?:\[[0-9]+\](?::| bad frame| overflowed| \w*vsyscall)| invoked oom-killer| \([0-9]+\): |: page allocation"
    r"|: vmalloc)"
)
"""The kernel begins some messages with a process's name, and ends some with a file's. A workload chooses both."""
MAX_REMEMBERED = 256


@dataclass(frozen=True, slots=True)
class _Unfinished:
    """The start of a message of several lines: about a GPU at driver probe, or a fatal PCIe error."""

    device: str
    lines_left: int = 2
    pcie: bool = False


class Reader:
    """Reads the messages of one boot of one machine, in their order."""

    def __init__(self, settings: Detection) -> None:
        self._settings, self._disks = settings, host_log.Disks()
        self._unfinished: _Unfinished | None = None
        self._traces, self.links = Traces(), network_log.Links()
        self._meanings: dict[str, Logged | None] = {}

    def use(self, settings: Detection, disks: host_log.Disks) -> None:
        if settings is not self._settings or disks != self._disks:
            self._settings, self._disks, self._meanings = settings, disks, {}

    def read(self, message: str, at: float = 0) -> Logged | None:
        """`at` is the message's time in seconds, from any start."""
        if _BEGINS_WITH_A_PROCESS.match(message):
            return None
        found = (
            self._of_several_lines(message)
            or self._traces.read(message, at, self.links.timed_out)
            or self.links.read(message, at, self._settings)
        )
        self.links.note(found, at)
        return replace(found, line=printable(message, 300)) if isinstance(found, Fault) else found

    def _of_several_lines(self, message: str) -> Logged | None:
        before = self._unfinished
        if match := _PCIE_FATAL.match(message):
            self._unfinished = _Unfinished(match[1], PCIE_LINES, pcie=True)
            return None
        if match := _NOT_RECOVERED.match(message):
            # The kernel says the same after an error that is not fatal, and the GPU then works on.
            if before and before.pcie:
                words = "It did not recover from a fatal PCIe error"
                return logged_fault(match[1], "gpu", "failed", "PcieFatal", words)
            return logged_fault(match[1], "gpu", "degraded", "PcieError", "An uncorrected PCIe error reached it")
        if message.startswith("NVRM:") and (match := nvidia_log.PROBE_START.match(message)):
            before = _Unfinished(match[1], lines_left=3)
        found = self._alone(message)
        if before and before.pcie:
            self._unfinished = None if _PCIE_END.match(message) else _one_line_on(before)
        elif before and message.startswith("NVRM:") and not nvidia_log.is_numbered(message):
            is_end = nvidia_log.PROBE_END in message
            self._unfinished = None if is_end else _one_line_on(before)
            return nvidia_log.off_the_bus(before.device) if is_end else found
        return found

    def _alone(self, message: str) -> Logged | None:
        # A storm is a few lines over and over.
        if message not in self._meanings:
            if len(self._meanings) >= MAX_REMEMBERED:
                self._meanings = {}
            self._meanings[message] = alone(message, self._settings, self._disks)
        return self._meanings[message]


def _one_line_on(before: _Unfinished) -> _Unfinished | None:
    return _Unfinished(before.device, before.lines_left - 1, before.pcie) if before.lines_left > 1 else None


def alone(message: str, settings: Detection, disks: host_log.Disks | None = None) -> Logged | None:
    """What a message says without those around it."""
    if nvidia_log.DRIVER.match(message):
        found = nvidia_log.meaning(message, settings)
        return found or (None if nvidia_log.is_numbered(message) else _unknown(message, "gpu", UNKNOWN_GPU_ERROR))
    if network_log.DRIVER.match(message):
        return network_log.meaning(message) or _unknown(message, "nic", UNKNOWN_NIC_ERROR)
    return host_log.meaning(message, disks or host_log.Disks())


def _unknown(message: str, kind: Kind, reason: str) -> Fault | None:
    """A line that we do not know never fences, but it is not passed over as healthy if it sounds grave."""
    if not GRAVE.search(message) or _HARMLESS.search(message):
        return None
    device = address[1] if (address := _OF_A_CARD.search(message, 0, 60)) else WHOLE_NODE
    return logged_fault(device, kind, "degraded", reason, f"The driver logged an error that we do not know: {message}")
