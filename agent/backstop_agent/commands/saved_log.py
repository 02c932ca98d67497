"""Judges a saved kernel log, which may hold several hosts, several boots and other programs' lines."""

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from backstop_agent import health
from backstop_agent.health import Health
from backstop_agent.host.log import Disks
from backstop_agent.kernel_log import formats, parse
from backstop_agent.kernel_log.formats import Line
from backstop_agent.nvidia import log as nvidia_log
from backstop_agent.readings import ACTION_REASONS, UNKNOWN_GPU_ERROR, UNKNOWN_NIC_ERROR, Identified, Logged, pci_device
from backstop_core.errors import BackstopError
from backstop_core.faults import Fault
from backstop_core.settings import Detection
from backstop_core.text import printable

MAX_HOSTS = 10_000
MAX_LISTED = 20
"""At most this many of the lines that were passed over are named."""
_WORDS = (*formats.WORDS, "Xid", "fallen", "efa", "Linux version", "-- Boot", "-- Reboot", "rc=", "] =>", "<==")
_ESCAPE = re.compile(r"\\+(?:[tnr]|x[0-9a-f]{2}|u[0-9a-f]{4})|&#?\w{2,6};")
_NEW_BOOT = re.compile(r"-- (?:Boot [0-9a-f]+|Reboot) --$")
_LOOKS_BAD = re.compile(
    r"NVRM\W{1,9}(?i:xid)|\bXid\W{0,9}PCI|fallen\W{1,9}off|RmInitAdapter\W{1,9}failed"
    r"|SXid.{0,60}Fatal|health\W{1,9}(?:compromised|recovery\W{1,9}(?:failed|flow\W{1,9}aborted))"
)
_START = re.compile(r"NVRM: |SXid |(?:nvidia|mlx5_core|bnxt_en|efa):? ")
_SERIAL = re.compile(r"NVRM: GPU Board Serial Number: (\w{1,40})")
_DRIVER = re.compile(r"NVRM: loading NVIDIA .*? ([0-9]{3}\.[0-9.]{1,12})")
_TOLD_XID = re.compile(r"\bXid[ :=]{1,2}([0-9]{1,3})\b")
_AMD_GPU = re.compile(r"amdgpu ([0-9a-f:.]{12}): ")
_AMD_TROUBLE = re.compile(_AMD_GPU.pattern + r".{0,200}?\b(?i:errors?|fail|timeout|reset|fault|hang|hung)")
_HEADING = re.compile(r"(\S+) \| \w+ \| rc=|\w+: \[(\S+)\] =>|==> (\S+) <==")
"""The headings by which Ansible and tail name the source of the lines that follow."""
_QUOTED_LOG = re.compile(r"""["'](?:\[ *[0-9]+\.|[A-Z][a-z]{2} +[0-9]).{0,2000}?\\n""")
_CLOCK = re.compile(r"(?:([A-Z][a-z]{2}) ([0-9]+) |([0-9]{4}-[0-9]{2}-[0-9]{2}).)([0-9]{2}:[0-9]{2}:[0-9]{2})")
_MONTHS = "JanFebMarAprMayJunJulAugSepOctNovDec"


class Place(NamedTuple):
    """Where a fault is first logged."""

    host: str = ""
    time: str = ""
    line: int | None = None
    earlier_boot: bool = False
    """The log shows that the machine has started again since."""


@dataclass
class Run:
    """One host's lines for as long as time goes forward and it does not boot. Only within it can a fault end."""

    reader: parse.Reader
    state: Health = field(default_factory=lambda: health.start(None, False, "", 0))
    places: dict[health.Key, Place] = field(default_factory=dict)
    last: Line = field(default_factory=Line)
    named: str = ""
    """The GPU that the driver last gave the UUID of. Its serial number comes next."""
    boot_marked: bool = False
    """The journal has marked another boot after it. That is an earlier one if the newest lines come first."""


def _is_understood(item: Logged | None) -> bool:
    return bool(item) and not (isinstance(item, Fault) and item.reason in (UNKNOWN_GPU_ERROR, UNKNOWN_NIC_ERROR))


def is_over(fault: Fault) -> bool:
    """Whether the driver's own word that it is over is enough."""
    return fault.repair_evidence == "seen" and (
        fault.reason in ACTION_REASONS or (fault.kind == "nic" and fault.wants_fence)
    )


def _sortable(time: str) -> tuple[str, ...]:
    found = _CLOCK.search(time)
    return (found[3] or f"{_MONTHS.find(found[1]):02} {found[2]:0>2}", found[4]) if found else ()


def _goes_back(last: Line, line: Line) -> tuple[bool, bool]:
    """Whether time goes back by the time of day, and whether by the uptime. Two CPUs' stamps may differ a little."""
    uptime = line.uptime is not None and last.uptime is not None and line.uptime < last.uptime - 1
    return bool(line.time) and _sortable(line.time) < _sortable(last.time), uptime


def _with_words(lines: list[str]) -> list[int]:
    """The indexes of the lines that may matter. Most words are in no line of a batch, which one search shows."""
    whole = "\n".join(lines)
    present = [word for word in _WORDS if word in whole]
    return sorted({at for word in present for at, line in enumerate(lines) if word in line})


def _seconds(line: Line) -> float:
    """Good only for the time between lines that are close. All lines without a stamp count as simultaneous."""
    if line.uptime is not None or not (found := _CLOCK.search(line.time)):
        return line.uptime or 0
    hour, minute, second = map(int, found[4].split(":"))
    return ((int(found[2] or found[3][-2:]) * 24 + hour) * 60 + minute) * 60 + second


def _when(line: Line) -> str:
    return line.time or ("" if line.uptime is None else f"{line.uptime:.0f} s after boot")


class Log:
    def __init__(self, settings: Detection, disks: Disks | None = None) -> None:
        self._settings, self._disks, self._host, self._heading = settings, disks or Disks(), "", ""
        self.runs: dict[str, Run] = {}
        self._ended: dict[tuple[str, bool, health.Key], tuple[Fault, Place]] = {}
        self.lines = self.understood = self.passed_over = 0
        self.passed_over_at: list[int] = []
        self.has_kernel_line = False
        self.amd_gpus: set[str] = set()

    def take(self, first: int, lines: list[str]) -> None:
        self.lines = first + len(lines) - 1 if lines else self.lines
        self.has_kernel_line = self.has_kernel_line or any(formats.read(line).from_kernel for line in lines)
        for number, text in ((first + at, lines[at]) for at in _with_words(lines)):
            # Zeros are what a crash leaves in a log, often right before the next boot's first line.
            parts = text.split("\0")
            if _QUOTED_LOG.search(text, 0, formats.MAX_LINE) and formats.read(text).message:
                parts = text.split("\\n")
            for part in filter(None, parts):
                self._take(number, part)

    def new_run(self) -> Run:
        reader = parse.Reader(self._settings)
        reader.use(self._settings, self._disks)
        return Run(reader)

    def found(self) -> Iterable[tuple[Fault, Place]]:
        for host, run in list(self.runs.items()):
            self._end(host, rebooted=bool(host) and run.boot_marked)
        return self._ended.values()

    def _take(self, number: int, text: str) -> None:
        line, item = formats.read(text), None
        if _NEW_BOOT.search(line.message) and self._host in self.runs:
            self.runs[self._host].boot_marked = True
        if heading := _HEADING.match(text, 0, formats.MAX_PREFIX):
            self._host = self._heading = "".join(filter(None, heading.groups()))
        if line.from_kernel:
            self.has_kernel_line = True
            item = self._from_kernel(number, line)
        if self._hides_a_fault(formats.plain(_ESCAPE.sub(" ", text)), item):
            self.passed_over += 1
            self.passed_over_at = [*self.passed_over_at, number][:MAX_LISTED]
        else:
            self.understood += line.from_kernel

    def _hides_a_fault(self, text: str, item: Logged | None) -> bool:
        """`item` is what was understood of the line. Several messages may have been run together in it."""
        if isinstance(item, Fault) and item.wants_fence:
            return False
        starts = [match.start() for match in _START.finditer(text)]
        others = [parse.alone(text[start : start + 400], self._settings) for start in starts[bool(item) :]]
        told = [nvidia_log.from_xid("", int(xid), "", self._settings) for xid in _TOLD_XID.findall(text)]
        is_serious = any(isinstance(found, Fault) and found.severity != "info" for found in (*others, *told))
        understood = sum(map(_is_understood, (item, *others)))
        return is_serious or len(_LOOKS_BAD.findall(text)) > understood or bool(_AMD_TROUBLE.search(text))

    def _from_kernel(self, number: int, line: Line) -> Logged | None:
        # The later lines of a message have no prefix.
        bare = not (line.host or line.time) and line.uptime is None
        host = self._host = self._host if bare else line.host or self._heading
        self._end_at_break(host, line)
        if len(self.runs) >= MAX_HOSTS and host not in self.runs:
            raise BackstopError(f"line {number}: the log has more than the limit of {MAX_HOSTS:,} hosts")
        run = self.runs.get(host) or self.runs.setdefault(host, self.new_run())
        run.last = run.last if bare else line
        self._note_facts(run, line.message)
        item = run.reader.read(line.message, _seconds(run.last))
        if item:
            run.state = health.on_log(run.state, item, 0, self._settings)
            run.named = item.device if isinstance(item, Identified) else run.named
        if isinstance(item, Fault) and any(health.key(fault) == health.key(item) for fault in run.state.faults):
            run.places.setdefault(health.key(item), Place(printable(host, 100), _when(run.last), number))
        return item

    def _end_at_break(self, host: str, line: Line) -> None:
        """Ends the host's run if this line shows a new boot, or time going back."""
        if run := self.runs.get(host):
            by_clock, by_uptime = _goes_back(run.last, line)
            boots = run.boot_marked or line.message.startswith("Linux version ") or (by_uptime and bool(line.time))
            if boots or by_clock or by_uptime:
                # With no name, it may as well be the next machine's log.
                self._end(host, rebooted=bool(host) and boots and not by_clock)

    def _note_facts(self, run: Run, message: str) -> None:
        inventory = run.state.record.inventory
        if serial := _SERIAL.match(message):
            gpus = tuple(replace(gpu, serial=serial[1]) if gpu.device == run.named else gpu for gpu in inventory.gpus)
            run.state = run.state.with_record(inventory=replace(inventory, gpus=gpus))
        elif driver := _DRIVER.match(message):
            run.state = run.state.with_record(inventory=replace(inventory, driver=driver[1]))
        elif (amd := _AMD_GPU.match(message)) and len(self.amd_gpus) < health.MAX_FAULTS:
            self.amd_gpus.add(f"{pci_device(amd[1])} (AMD)")

    def _end(self, host: str, rebooted: bool) -> None:
        run = self.runs.pop(host, None) or self.new_run()
        # A machine takes its links down as it shuts down.
        for lost in () if rebooted else run.reader.links.lost():
            run.state = health.on_log(run.state, lost, 0, self._settings)
        for fault in itertools.filterfalse(is_over, run.state.faults):
            place = run.places.get(health.key(fault), Place(printable(host, 100)))._replace(earlier_boot=rebooted)
            known = self._ended.get(key := (host, rebooted, health.key(fault)))
            self._ended[key] = known if known and known[0].rank >= fault.rank else (fault, place)
