"""What the sources saw, and what the checks make of it, as plain values."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from backstop_core.faults import Activity, Fault, Gpu, Kind, Port, Severity
from backstop_core.text import printable

_PCI = re.compile(r"([0-9a-f]{4,8}):([0-9a-f]{2}):([0-9a-f]{2})(?:\.[0-7])?", re.IGNORECASE)

ADDRESS = r"([0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})(?:\.[0-7])?"
"""A PCI address in a log line. Its group leaves out the function."""

GPU_LOST = "GpuLost"
UNKNOWN_GPU_ERROR, UNKNOWN_NIC_ERROR = "UnknownGpuError", "UnknownNicError"
PORT_MISSING = "PortMissing"
REBOOT_REQUIRED = "RebootRequired"
ACTION_REASONS = frozenset(
    {REBOOT_REQUIRED, "ResetRequired", "BusResetRequired", "DrainAndReset", "DrainPeerToPeer", "RecoverImexDomain"}
    | {"RecoveryAction"}
)
"""The reasons of faults in which a driver asks for a repair. The driver can also show that it was done."""
CONTAINED_XID = 94
"""The code of an uncorrectable memory error that harmed only one application."""


def pci_device(address: str) -> str | None:
    """The one spelling of a PCI device, 0000:3b:00, from the log's, sysfs's or NVML's."""
    match = _PCI.fullmatch(address)
    return "{:04x}:{:02x}:{:02x}".format(*(int(part, 16) for part in match.groups())) if match else None


def logged_fault(
    device: str,
    kind: Kind,
    severity: Severity,
    reason: str,
    message: str,
    xid: int | None = None,
    closes_node: bool = False,
) -> Fault:
    """A fault from a line of the kernel log. One that does not fence ends once such lines have stopped."""
    device = pci_device(device) or device
    fault = Fault(device, kind, severity, reason, printable(message, 200), xid=xid, closes_node=closes_node)
    return fault if fault.wants_fence else replace(fault, clears="quiet")


class Load(msgspec.Struct, frozen=True):
    """How busy a GPU is."""

    kernels: int
    """The percentage of the last moment in which a kernel ran."""
    memory: int
    """The percentage in which its memory was read or written."""
    watts: float | None = None
    max_watts: float | None = None
    nvlink: int | None = None
    """A counter of the data that has crossed its NVLinks."""
    pcie: tuple[int, int] | None = None
    """Counters of the bytes sent and received."""


class GpuReading(msgspec.Struct, frozen=True):
    """None stands for a value that the GPU or driver does not support."""

    device: str | None = None
    uuid: str | None = None
    error: int = 0
    """The NVML error that kept this GPU from answering at all."""
    minor: int | None = None
    mig_enabled: bool = False
    mig: tuple[str, ...] = ()
    recovery_action: int | None = None
    ecc_uncorrected: int | None = None
    sram_exceeded: int | None = None
    remap: tuple[int, int, int, int] | None = None
    """Corrected rows, uncorrected rows, pending, failed."""
    retire_pending: int | None = None
    retired_pages: int | None = None
    nvlinks: int | None = None
    link_counters: dict[str, int] = {}
    """By names such as "recoveries on link 14". Most probes leave them out."""
    fabric: tuple[int, int, int] | None = None
    """State, status, health mask."""
    clock_reasons: int | None = None
    load: Load | None = None
    pcie_width: int | None = None
    pcie_max_width: int | None = None
    pcie_generation: int | None = None
    pcie_replays: int | None = None
    unmeasured: dict[str, int] = {}
    """The NVML error of each query that failed on a GPU which answers others."""
    index: int | None = None
    serial: str | None = None
    model: str | None = None
    persistent: bool | None = None


class Probe(msgspec.Struct, frozen=True):
    gpus: tuple[GpuReading, ...] = ()
    error: int = 0
    """The NVML error that kept the probe from starting."""
    hung_on: str | None = None
    """The device that was being asked at the deadline."""
    driver: str | None = None


class PcieLink(NamedTuple):
    model: str
    width: int
    max_width: int


class PortSetup(NamedTuple):
    """What seldom changes about a port, and so is not read at every poll."""

    link: PcieLink | None = None
    gids: Literal["", "none", "link-local", "routable"] = ""
    """The best of a RoCE port's addresses."""


@dataclass(frozen=True, slots=True)
class PortReading:
    device: str
    port: str
    name: str
    state: Literal["up", "down", "waiting", "switched-off", "unreadable"]
    detail: str = ""
    layer: str = ""
    model: str = ""
    megabits: int | None = None
    bonded: bool = False
    """A member of a bond that is still up."""
    counters: Mapping[str, int] = field(default_factory=dict)
    comes_and_goes: bool = False
    """A cloud plugs such cards in and out of a running machine."""
    was_used: bool = False
    """Of an RDMA port that is down: its counters show that it has been up since the boot."""
    setup: PortSetup | None = None


@dataclass(frozen=True, slots=True)
class Allocation:
    """The kubelet's devices, each as (resource or DRA driver, id)."""

    pods: Mapping[str, frozenset[tuple[str, str]]]
    offered: frozenset[tuple[str, str]] | None
    cards: Mapping[str, str] = field(default_factory=dict)
    """The physical card behind each id that names a PCI function or subfunction."""


@dataclass(frozen=True, slots=True)
class Finding:
    fault: Fault
    confirm: bool = False
    """The finding must show in `confirmPolls` polls in a row."""
    lasts: float = 0
    """The finding must show for this many seconds."""
    muted: bool = False
    """The finding raises no fault, but it is no sign of health either."""
    shows_reset: bool = False
    """When the finding goes away, that proves that the GPU was reset."""
    backdated: bool = False
    """The fault's time is that of the first poll that showed it, and not of the one that confirmed it."""


@dataclass(frozen=True, slots=True)
class Poll:
    """One round of one source. With nothing in `answered` the source is blind."""

    source: str
    findings: tuple[Finding, ...] = ()
    answered: frozenset[str] = frozenset()
    no_reset_due: frozenset[str] = frozenset()
    """GPUs whose driver says that no recovery action is needed, or that show nothing which a reset would clear."""
    error: str = ""
    """Why the source could not be read, in whole or in part."""
    gpus: tuple[Gpu, ...] | None = None
    ports: tuple[Port, ...] | None = None
    """`gpus` and `ports` each replace that part of the inventory, unless they are None."""
    driver: str | None = None
    unwatched: tuple[str, ...] = ()
    """The devices that this source cannot judge, in words."""
    activity: Mapping[str, Activity] | None = None
    """This replaces the record's, unless it is None."""
    rest: float = 0
    """The next poll should wait at least this long."""


@dataclass(frozen=True, slots=True)
class Recovered:
    """Xid 154 said that a GPU's recovery action went back to none, or a NIC's driver that it has recovered."""

    device: str
    nic: bool = False


@dataclass(frozen=True, slots=True)
class Identified:
    """The driver named a GPU's UUID, as it does before that GPU's first Xid."""

    device: str
    uuid: str


Logged = Fault | Recovered | Identified
