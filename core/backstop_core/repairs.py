"""The least repair that each fault needs, and the record of a node's repair in its annotation."""

from collections.abc import Iterable
from typing import Literal, get_args

import msgspec

from backstop_core import stored
from backstop_core.faults import MONITOR, PODS, UNEXPLAINED, Declaration, Fault, HealthRecord
from backstop_core.stored import Stored

Repair = Literal["none", "reset", "reboot", "service", "network"]

BY_REASON: dict[str, Repair] = {
    **dict.fromkeys(("ResetRequired", "DrainAndReset", "DrainPeerToPeer", "RemapPending", "UncorrectableEcc"), "reset"),
    **dict.fromkeys(("RemapFailed", "SramErrors", "MemoryWorn", "GpuMissing", "GpuProbeFailed"), "service"),
    **dict.fromkeys(("Xid54", "Xid64", "Declared", "PortVanished"), "service"),
    **dict.fromkeys(("FabricDown", "FabricDegraded", "RecoverImexDomain", "PortDown", "PortFlapping"), "network"),
    **dict.fromkeys(("PortWaiting", "PortSlow", "PortErrors", "PortMissing", "NicModuleHot"), "network"),
    **dict.fromkeys(("PortDownAlone", "PortLacksAddress", "LinkLost", "LinkFlapping"), "network"),
    **dict.fromkeys(("HostMemoryError", "HostHardwareError", "DriveDead"), "service"),
    "NvLinkTraining": "reboot",
    "Drill": "none",
}
ADVICE = {
    "reset": "Reset the GPU, or reboot the node",
    "reboot": "Reboot the node",
    "service": "Have it serviced",
    "network": "Check its cables, the switch and Fabric Manager",
}
RESET_XIDS = frozenset({46, 48, 62, 74, 94, 95, 110, 119, 120, 136, 140, 143, *range(144, 151), 155, 158, 175})


Phase = Literal["waiting", "repairing", "verifying", "returned", "needs-person"]
Stage = Literal["", "watched", "awaiting-plugin", "paused", "making-job", "running-job"]


class Try(Stored, frozen=True):
    action: str
    gpus: tuple[str, ...] = ()


class RepairRecord(Stored, frozen=True):
    """Only the reconciler writes this record, and only its repair/machine.py decides what it says."""

    version: int
    phase: Phase
    since: float
    """When this repair was first wanted."""
    phase_since: float
    why: str = ""
    """Where it stands, as a sentence."""
    keeps_fence: bool = False
    """The agent leaves the taint on, even once the faults have ended."""
    action: str = ""
    """The reset or reboot that is next, under way, or being verified."""
    gpus: tuple[str, ...] = ()
    """The PCI addresses of the GPUs that must be free, and are then reset. With none, it concerns all of them."""
    by: str = ""
    """While it is repairing: `auto` or `request`."""
    boot_id: str = ""
    """The boot in which it was asked for."""
    tried: tuple[Try, ...] = ()
    """The repairs tried since the node was last well for a whole `offenderWindow`."""
    refusals: int = 0
    """How often its agent would not act, or its verification gave no result. Each doubles the wait for the next try."""
    drains: bool = False
    """The jobs in its way are to be moved."""
    is_withheld: bool = False
    """After a reset the device plugin still withheld a GPU."""
    job: str = ""
    """The Job that verifies it."""
    passed_over: tuple[str, ...] = msgspec.field(default=(), name="stuckPods")
    """While it is repairing: the pods that the agent does not wait for. They cannot end, or only watch GPUs."""
    cloud: str = ""
    """While it is repairing: the cloud whose label asks for the reboot."""
    tested_boot: str = ""
    """The boot in which a verification began that has not ended yet."""
    resumes_at: float = 0
    """Set if a step was not done in time, or could not run: from when the repair goes on if the node is well."""
    is_final: bool = False
    """Only `clear` ends this repair. Otherwise one that needs a person goes on once nothing is in its way."""
    stage: Stage = ""
    """The step of `verifying` that began at `phase_since`, or that stalled. Older releases stored none."""

    @property
    def has_known_phase(self) -> bool:
        return self.phase in get_args(Phase)

    @property
    def request(self) -> str:
        """Names one request to the agent. The reconciler sends it among its grants while it may be carried out."""
        return f"repair/{self.boot_id}/{self.action}/{','.join(self.gpus)}@{self.phase_since:.3f}"


def decode_repair(text: str | None) -> RepairRecord | None:
    return stored.read(text, RepairRecord) if text else None


def needed(fault: Fault) -> str:
    """A fault that fences and is in no table needs a reboot, which covers a reset."""
    if known := fault.needs or BY_REASON.get(fault.reason):
        return known
    if not fault.wants_fence:
        return "none"
    return "reset" if fault.kind == "gpu" and fault.xid in RESET_XIDS else "reboot"


def greatest(faults: Iterable[Fault]) -> str:
    """The one repair to name for a node with these faults."""
    needs = {needed(fault) for fault in faults if fault.wants_fence}
    return next((repair for repair in ("service", "reboot", "reset", "network") if repair in needs), "none")


def still_needed(faults: Iterable[Fault], record: RepairRecord | None) -> str:
    """The repair that `greatest` gives, but never one that has been tried and did not hold."""
    need = greatest(faults)
    if not record or record.phase == "returned" or need not in ("none", "reset", "reboot"):
        return need
    if record.is_final:
        return "service"
    return "reboot" if record.action == "reboot" and (need == "reset" or record.is_withheld) else need


def hardware_faults(faults: Iterable[Fault]) -> list[Fault]:
    """The faults that fence a node and that a repair is for. Another monitor's are left to its own remediation."""
    return [
        fault
        for fault in faults
        if fault.fences and fault.kind != "nic" and fault.source not in (MONITOR, PODS) and not fault.is_ordered
        if fault.reason != UNEXPLAINED and needed(fault) not in ("none", "network")
    ]


def forbidden(record: HealthRecord | None, declaration: Declaration | None) -> str:
    """What on the Node itself rules out a reset or a reboot. The reconciler's guard asks, and so does the agent."""
    if declaration:
        return "A fault was also declared by hand, so someone may be at work on it"
    if not record:
        return "Its agent's record cannot be read"
    if record.has_unread_faults:
        return "It has a fault that this release does not know"
    for fault in hardware_faults(record.faults):
        if fault.repair_evidence != "seen" and needed(fault) not in ("reset", "reboot"):
            return f"No reset or reboot mends {fault.device}: {fault.message}"
    return ""


def for_vendor(fault: Fault) -> dict[str, object]:
    """What the commands' JSON says of a fault."""
    fields = ("device", "kind", "severity", "reason", "xid", "message", "uuid", "index", "serial", "model", "driver")
    return {name: getattr(fault, name) for name in (*fields, "line")} | {"repair": needed(fault)}
