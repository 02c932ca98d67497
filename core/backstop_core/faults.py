"""Faults, and the record of them that an agent keeps in its Node's annotation."""

import json
from collections.abc import Collection, Iterable
from typing import Literal

import msgspec
from msgspec.structs import replace

from backstop_core import stored
from backstop_core.stored import Stored
from backstop_core.text import printable

VERSION = 1
WHOLE_NODE = "node"
"""The device of a fault that no one PCI device explains."""
WITHDRAWN = "Withdrawn"
"""The reason of the fault on a GPU that the device plugin no longer offers, because of an Xid that broke no job."""
WITHHELD = "Withheld"
"""The reason of that fault where nothing harmless explains it, so that the GPU counts as broken."""

UNEXPLAINED = "UnexplainedFence"
"""The reason of the fault that stands for a fence whose record is lost."""

DRILL = "Drill"
DECLARED = "Declared"
"""The reason of a fault that a person or a script has declared."""
COMPANIONS = frozenset(
    {"ResetRequired", "RebootRequired", "DrainAndReset", "ResetDemanded", "RebootDemanded", "NvmlHung", "DriverBlocked"}
)
"""The reasons of the faults that follow a wedged GPU, whatever has wedged it."""
OPERATOR, MONITOR = "operator", "monitor"
"""The sources of declared faults, and of those that another monitor's Node condition reports."""
PODS = "pods"
"""The source of a fault that only the fate of the node's pods shows."""
MAX_DRILL_SECONDS = 3600
MAX_HOLDERS = 400
"""The limit is for all devices of a node together. Agents of every release stop naming pods at this many."""
CLOCK_SLACK = 2
"""Seconds by which a node's clock may differ from the API server's and still be taken as right."""

Severity = Literal["info", "degraded", "failed"]
Kind = Literal["gpu", "nic", "switch", "host"]
RANK: dict[Severity, int] = {"info": 0, "degraded": 1, "failed": 2}


class Fault(Stored, frozen=True):
    device: str
    kind: Kind
    severity: Severity
    reason: str
    message: str
    since: float = 0
    xid: int | None = None
    closes_node: bool = msgspec.field(default=False, name="drain")
    """The fault is only degraded, so running jobs stay, but the node must take no new work."""
    fabric: bool = False
    """The fault breaks only jobs that span several GPUs."""
    needs_grant: bool = False
    clears: Literal["repair", "passing", "quiet"] = "repair"
    """What ends the fault: a reboot or reset, its check passing again, or not recurring."""
    repair_evidence: Literal["none", "awaited", "seen"] = msgspec.field(default="none", name="repair")
    """`awaited`: NVML has shown the damage, so NVML can also show the repair."""
    source: str = ""
    """The source whose polls can end it, if that is not the usual one for its kind."""
    tainted: bool = False
    """The reconciler has said that a DeviceTaintRule keeps new pods off this GPU."""
    needs: str = ""
    """The repair that the fault needs, as `repairs.needed` gives it."""
    line: str = ""
    """The kernel's message. With the next five, it is what a vendor asks for."""
    uuid: str = ""
    index: int | None = None
    serial: str = ""
    model: str = ""
    driver: str = ""
    ends_at: float = 0
    """When a repaired fault ends, by the node's clock, if the device stays well."""
    passes: bool = False
    """The check that found the fault no longer shows it, although nothing has shown a repair either."""
    kills: bool = False
    """The fault has crashed the program that used the GPU. The GPU is well, so nothing is fenced."""

    @property
    def still_shows(self) -> bool:
        """Whether a check goes on finding the fault. A kernel log line is no check: it is written only once."""
        is_logged = bool(self.line) or self.xid is not None or self.reason == UNEXPLAINED or self.source == PODS
        return not (self.passes or self.ends_at) and (self.repair_evidence == "awaited" or not is_logged)

    @property
    def ended_by(self) -> str:
        usual = {"gpu": "nvml", "switch": "nvml", "nic": "sysfs", "host": "host"}.get(self.kind, "")
        return self.source or ("plugin" if self.is_withdrawal else usual)

    @property
    def is_withdrawal(self) -> bool:
        return self.reason in (WITHDRAWN, WITHHELD)

    @property
    def is_ordered(self) -> bool:
        """Someone asked for the fault, by a drill or a declaration. No check has found it."""
        return self.reason in (DRILL, DECLARED)

    @property
    def names_holders(self) -> bool:
        """Whether the record lists the pods that held this device."""
        return self.severity == "failed" or self.is_withdrawal or self.leaves_gpu_working or self.kills

    @property
    def leaves_gpu_working(self) -> bool:
        """The GPU needs a repair and its node is fenced, but the job on it runs on."""
        return self.degrades_gpu and self.closes_node

    @property
    def degrades_gpu(self) -> bool:
        """One GPU is unwell, and still runs its job."""
        is_degraded = self.kind == "gpu" and self.severity == "degraded" and self.device != WHOLE_NODE
        return is_degraded and not (self.is_withdrawal or self.kills)

    @property
    def event_reason(self) -> str:
        return {"nic": "NIC", "host": "Host"}.get(self.kind, "GPU") + self.severity.capitalize()

    @property
    def rank(self) -> int:
        """A severity that we do not know ranks as degraded."""
        return RANK.get(self.severity, RANK["degraded"])

    @property
    def id(self) -> str:
        return f"{self.device}/{self.reason}@{self.since:.3f}"

    @property
    def taint_id(self) -> str:
        """The id of the grant which means that a DeviceTaintRule covers this GPU."""
        return f"{self.id}/tainted"

    @property
    def breaks_every_job(self) -> bool:
        """Someone has said that all jobs on the node's GPUs must move."""
        return self.device == WHOLE_NODE and self.is_ordered and self.source != MONITOR

    @property
    def wants_fence(self) -> bool:
        return self.severity == "failed" or self.closes_node

    @property
    def fences(self) -> bool:
        return self.wants_fence and not self.needs_grant

    @property
    def moves_jobs(self) -> bool:
        return self.severity == "failed" and not self.needs_grant and self.repair_evidence != "seen"


class Drill(Stored, frozen=True):
    """An operator's request, in an annotation of its own, that the agent report a failure until then."""

    version: int
    until: float


def drill(now: float) -> Fault:
    return Fault(WHOLE_NODE, "gpu", "failed", DRILL, "A drill: nothing is broken", round(now, 3))


class Declaration(Stored, frozen=True):
    """The annotation by which a person or a script declares a fault. It may also be the reason alone, as plain text."""

    reason: str
    gpu: str = ""
    """A UUID, an index or a PCI address. Without one, the fault is the whole node's."""
    at: str = ""


def decode_declaration(text: str | None) -> Declaration | None:
    if text is None:
        return None
    found = stored.read(text, Declaration) or Declaration(text)
    # A script may well write an index as a number.
    return replace(found, gpu=found.gpu or str(found.unread_fields().get("gpu", "")))


def declared(declaration: Declaration) -> Fault:
    message = printable(f"Declared by hand: {declaration.reason or 'no reason given'}", 300)
    return Fault(WHOLE_NODE, "gpu", "failed", DECLARED, message, source=OPERATOR, needs="service")


class Reported(Stored, frozen=True):
    """The faults that the reconciler keeps on a Node: other monitors', and declared ones that no agent has taken up."""

    version: int
    faults: tuple[Fault, ...] = ()


def decode_reported(text: str | None) -> tuple[Fault, ...]:
    return found.faults if (found := stored.read(text, Reported)) else ()


def fence_for(faults: Iterable[Fault]) -> str | None:
    """The value of the taint that these faults call for, if any."""
    kinds = {fault.kind for fault in faults if fault.fences}
    return "nic" if kinds == {"nic"} else "gpu" if kinds else None


class Holder(Stored, frozen=True):
    """A pod that held a failed device. The kubelet gives no UID, so `at` tells namesakes apart."""

    pod: str
    at: float
    certain: bool = True


class Gpu(Stored, frozen=True):
    device: str
    uuid: str
    minor: int | None = None
    mig: tuple[str, ...] = ()
    nvlinks: int = 0
    pcie_width: int = 0
    index: int | None = None
    serial: str = ""
    model: str = ""

    def is_named(self, id_: str) -> bool:
        address = id_.lower().partition(".")[0]
        # nvidia-smi pads a PCI domain to eight digits.
        return id_ in (self.uuid, str(self.index)) or address in (self.device, f"0000{self.device}")


class Port(Stored, frozen=True):
    device: str
    port: str
    """The PCI function and port number, such as 0/1: names change, these do not."""
    name: str
    went_down: bool = False
    """The port has not been up since it was last seen down."""
    unseen: bool = False
    """The port has not been seen since the machine booted."""


class Inventory(Stored, frozen=True):
    """What was last seen healthy."""

    gpus: tuple[Gpu, ...] = ()
    ports: tuple[Port, ...] = ()
    resources: dict[str, int] = {}
    driver: str = ""
    former: tuple[Gpu, ...] = ()
    """The GPUs from before a `clear`. None is missed, but they name one that still cannot say who it is."""


class RepeatFailure(Stored, frozen=True):
    """How often in a row a device has fenced its node and come back. Each time doubles its next healthy time."""

    count: int
    cleared_at: float


class Attempt(Stored, frozen=True):
    """What the agent has done about the reconciler's latest request for a repair."""

    request: str
    state: Literal["started", "done", "failed", "refused"]
    why: str = ""


class Activity(Stored, frozen=True):
    """What a GPU does for the one pod that holds it."""

    pod: str
    state: Literal["works", "spins", "idles"]
    since: float = 0
    """Unless it works: when it last did, or else when the pod was first seen, by the node's clock."""
    has_worked: bool = False
    """It has computed for this pod for longer than a program's start does."""


class HealthRecord(Stored, frozen=True):
    version: int
    boot_id: str = ""
    cursor: int = -1
    """The last kernel log record of this boot that the faults account for."""
    faults: tuple[Fault, ...] = ()
    holders: dict[str, tuple[Holder, ...]] = {}
    """The pods that held each failed or withdrawn device. A device is absent until the kubelet has answered."""
    inventory: Inventory = Inventory()
    offences: dict[str, RepeatFailure] = {}
    contained: tuple[str, ...] = ()
    """GPUs whose uncorrectable errors of this boot were confined to one application."""
    withheld: bool = False
    """The taint is lifted because the device plugin withholds every bad GPU."""
    cleared_at: float = 0
    clock_ahead: float = 0
    """By how many seconds the node's clock, which stamps faults and holders, is ahead of the API server's."""
    faults_cut: bool = False
    """There were more faults than a record holds. Each device's worst was kept."""
    may_repair: bool = False
    """The node's agent was installed with permission to reset and reboot."""
    attempt: Attempt | None = None
    harmless_xids: dict[str, float] = {}
    """When each GPU logged an Xid that breaks no job, but on which the device plugin withdraws it."""
    plugin_away: bool = False
    """The node offers no GPU because its device plugin is not running, and NVML can still see them."""
    owed_persistence: tuple[str, ...] = ()
    """The UUIDs of the GPUs whose persistence mode the agent turns off for a reset, until it is on again."""
    on_degraded: dict[str, tuple[str, ...]] = {}
    """The pods that hold each degraded GPU now, or did a moment ago."""
    activity: dict[str, Activity] = {}
    """By device. A GPU is left out if it is free, shared or cannot be measured, and until there is something to say."""

    @property
    def holders_cut(self) -> bool:
        return sum(map(len, self.holders.values())) >= MAX_HOLDERS

    def names_all_holders(self, device: str) -> bool:
        """Whether a pod that is not named is known not to have held this device."""
        return device in self.holders and not self.holders_cut

    @property
    def has_unread_faults(self) -> bool:
        """A later release recorded a fault, and we cannot tell whether it fences."""
        return "faults" in self.unread_fields() or any(fault.severity not in RANK for fault in self.faults)

    def encode(self) -> str:
        return stored.write(self)


def decode_record(text: str | None) -> HealthRecord | None:
    """None if it is absent, damaged or of another format version. The node's health is then unknown."""
    record = stored.read(text, HealthRecord)
    return record if record and record.version == VERSION else None


def cleared(record: HealthRecord, now: float, kept: Collection[Fault] = ()) -> HealthRecord:
    """The record of a node declared repaired. What it has now becomes its inventory.

    While some faults are `kept`, the inventory stays too, since their checks compare against it.
    """
    if kept:
        return replace(with_only(record, kept), cleared_at=round(now, 3), offences={}, attempt=None)
    fresh = HealthRecord(VERSION, record.boot_id, record.cursor, contained=record.contained, cleared_at=round(now, 3))
    former = {gpu.device: gpu for gpu in (*record.inventory.former, *record.inventory.gpus)}
    fresh = replace(fresh, inventory=Inventory(former=tuple(former.values())), harmless_xids=record.harmless_xids)
    fresh = replace(fresh, owed_persistence=record.owed_persistence, activity=record.activity)
    unread = {key: value for key, value in record.unread_fields().items() if key not in ("faults", "holders")}
    return replace(fresh, unread=json.dumps(unread, sort_keys=True) if unread else "")


def with_only(record: HealthRecord, kept: Collection[Fault]) -> HealthRecord:
    """The record without its other faults, and without their holders."""
    named = {fault.device for fault in kept if fault.names_holders}
    holders = {device: pods for device, pods in record.holders.items() if device in named}
    return replace(record, faults=tuple(kept), holders=holders)
