"""The writes that bring a Node in line with its health, touching nothing that is not ours."""

from collections.abc import Iterator, Sequence
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from backstop_agent.health import MAX_FAULTS, OWN_RECORD, Health
from backstop_core import cordons, faults, names, repairs, stored
from backstop_core.api import Json
from backstop_core.conditions import Manager, is_foreign
from backstop_core.faults import CLOCK_SLACK, MAX_DRILL_SECONDS, VERSION, Drill, Fault, HealthRecord, decode_record
from backstop_core.notices import Notice, Ref
from backstop_core.settings import Settings
from backstop_core.text import listed, printable, timestamp


class Meta(msgspec.Struct, frozen=True, rename="camel"):
    name: str
    uid: str = ""
    resource_version: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    managed_fields: tuple[Manager, ...] = ()


class Spec(msgspec.Struct, frozen=True):
    taints: list[Json] = []
    unschedulable: bool = False


class Status(msgspec.Struct, frozen=True):
    conditions: list[Json] = []
    capacity: dict[str, str] = {}
    allocatable: dict[str, str] = {}


class Node(msgspec.Struct, frozen=True):
    metadata: Meta
    spec: Spec = Spec()
    status: Status = Status()

    @property
    def record(self) -> HealthRecord | None:
        return decode_record(self.metadata.annotations.get(names.HEALTH_ANNOTATION))

    @property
    def declaration(self) -> faults.Declaration | None:
        return faults.decode_declaration(self.metadata.annotations.get(names.FENCE_ANNOTATION))

    @property
    def reported(self) -> tuple[Fault, ...]:
        """The reconciler fences the node for these, with the same taint."""
        return faults.decode_reported(self.metadata.annotations.get(names.REPORTED_ANNOTATION))

    @property
    def all_faults(self) -> tuple[Fault, ...]:
        """The agent's faults, and then the reported ones."""
        return (*record.faults, *self.reported) if (record := self.record) else self.reported

    @property
    def repair(self) -> repairs.RepairRecord | None:
        return repairs.decode_repair(self.metadata.annotations.get(names.REPAIR_ANNOTATION))

    @property
    def cordon(self) -> cordons.Cordon | None:
        return cordons.decode(self.metadata.annotations.get(names.CORDON_ANNOTATION))

    @property
    def fence(self) -> str | None:
        """The value of our taint, also while a cordon stands in for it."""
        if self.spec.unschedulable and (cordon := self.cordon) and cordon.is_in_use:
            return cordon.taint
        return next((taint.get("value", "") for taint in self.spec.taints if taint["key"] == names.TAINT), None)

    @property
    def has_lost_its_cordon(self) -> bool:
        return self.fence is None and bool((cordon := self.cordon) and cordon.is_in_use)


def decode(raw: bytes) -> Node:
    return msgspec.json.decode(raw, type=Node)


def path(name: str) -> str:
    return f"/api/v1/nodes/{quote(name, safe='') or '-'}"


def is_drilling(node: Node, now: float) -> bool:
    if not (drill := stored.read(node.metadata.annotations.get(names.DRILL_ANNOTATION), Drill)):
        return False
    now -= record.clock_ahead if (record := node.record) else 0
    # The minute allows for the clock of whoever asked.
    return drill.version == VERSION and 0 < drill.until - now <= MAX_DRILL_SECONDS + 60


def is_ignored(node: Node) -> bool:
    return node.metadata.labels.get(names.IGNORE_LABEL) == "true"


def wanted_fence(node: Node, record: HealthRecord, settings: Settings) -> str | None:
    wanted = faults.fence_for(node.reported if record.withheld else (*record.faults, *node.reported))
    if is_ignored(node):
        return None
    if not wanted and (repair := node.repair) and repair.keeps_fence:
        wanted = "gpu"
    standing = node.cordon.taint if node.cordon and node.has_lost_its_cordon else node.fence
    if not wanted:
        # A fault that we cannot judge neither adds a fence nor lifts one.
        return standing if record.has_unread_faults else None
    return standing if settings.observes(node.metadata.labels) else wanted


def with_clock(record: HealthRecord, written: HealthRecord | None, measured: float | None) -> HealthRecord:
    """Notes how far our clock is off. The figure stays while a fencing fault does, since it dates that fault."""
    ahead = written.clock_ahead if written else 0
    dated = {fault.id for fault in written.faults if fault.wants_fence} if written else set()
    if measured is not None and abs(measured - ahead) > CLOCK_SLACK and dated.isdisjoint(f.id for f in record.faults):
        ahead = round(measured) if abs(measured) > CLOCK_SLACK else 0
    return replace(record, clock_ahead=ahead)


def main_patch(node: Node, record: HealthRecord, settings: Settings, now: float) -> Json | None:
    """One merge patch for the taint and the annotation. The version guards other people's taints."""
    written, fence = node.record, wanted_fence(node, record, settings)
    if not fence and all(taint["key"] != names.TAINT for taint in node.spec.taints):
        # Only the reconciler can end a cordon that stands in for the taint.
        fence = node.fence
    spent = names.DRILL_ANNOTATION in node.metadata.annotations and not is_drilling(node, now)
    # The cursor moves with every kernel message, so it is saved only along with something else.
    same = written and (replace(written, cursor=record.cursor) == record or _reads_back_as(record, written))
    if same and fence == node.fence and not spent:
        return None
    annotations: Json = {names.HEALTH_ANNOTATION: record.encode()}
    if spent:
        annotations[names.DRILL_ANNOTATION] = None
    patch: Json = {"metadata": {"resourceVersion": node.metadata.resource_version, "annotations": annotations}}
    if fence != node.fence:
        patch["spec"] = {"taints": [taint for taint in node.spec.taints if taint["key"] != names.TAINT]}
        if fence:
            patch["spec"]["taints"].append({"key": names.TAINT, "value": fence, "effect": "NoSchedule"})
    return patch


def _reads_back_as(record: HealthRecord, written: HealthRecord) -> bool:
    """A value that we set replaces one that we could not read, so such a record changes as it is written."""
    return bool(record.unread) and decode_record(replace(record, cursor=written.cursor).encode()) == written


def status_patch(node: Node, health: Health, now: float) -> Json | None:
    """A strategic merge patch for the conditions that differ. One that another monitor wrote is left alone."""
    changed = []
    for kind, source, nic in ((names.GPU_CONDITION, "nvml", False), (names.NIC_CONDITION, "sysfs", True)):
        found = [fault for fault in health.stored().faults if (fault.kind == "nic") == nic]
        unread = health.blind.get(OWN_RECORD) if health.record.has_unread_faults else None
        wanted = _condition(found, unread or health.blind.get(source))
        if wanted and (unwatched := health.unwatched.get(source)):
            wanted["message"] += f". Not watched: {listed(unwatched)}"
        old = next((condition for condition in node.status.conditions if condition["type"] == kind), {})
        if old and is_foreign(kind, old.get("reason", ""), node.metadata.managed_fields):
            continue
        if wanted and any(old.get(name) != value for name, value in wanted.items()):
            since = old.get("lastTransitionTime") if old.get("status") == wanted["status"] else None
            times = {"lastHeartbeatTime": timestamp(now), "lastTransitionTime": since or timestamp(now)}
            changed.append({"type": kind, **wanted, **times})
    return {"status": {"conditions": changed}} if changed else None


def _condition(found: Sequence[Fault], blind: str | None) -> dict[str, str] | None:
    worst = sorted(found, key=lambda fault: (-fault.rank, not fault.closes_node, fault.since))
    told = printable("; ".join(f"{fault.device}: {fault.message}" for fault in worst), 600)
    if worst and worst[0].wants_fence:
        return {"status": "True", "reason": worst[0].reason, "message": told}
    if blind is None:
        return None
    if blind:
        return {"status": "Unknown", "reason": "CannotSee", "message": blind}
    if worst:
        return {"status": "False", "reason": "Degraded", "message": told}
    return {"status": "False", "reason": "Healthy", "message": "No fault found"}


def notices(before: Node, after: Node, settings: Settings) -> Iterator[Notice]:
    """What one write of ours changed."""
    about, version = ref(after), after.metadata.resource_version
    old, new = ({fault.id: fault for fault in r.faults} if r else {} for r in (before.record, after.record))
    yield from _fault_notices(about, old, new, settings.observes(after.metadata.labels))
    if cut := set(_cuts(after.record)) - set(_cuts(before.record)):
        yield Notice(about, "RecordFull", "; ".join(sorted(cut)), version)
    if after.fence and not before.fence:
        yield Notice(about, "Fenced", f"Tainted {names.TAINT}={after.fence}:NoSchedule", version)
    elif before.fence and not after.fence:
        removed = f"Removed the taint {names.TAINT}"
        if is_ignored(after) and any(fault.wants_fence for fault in new.values()):
            message = f"{removed}, since the Node has the label {names.IGNORE_LABEL}. It is still faulty"
            yield Notice(about, "FaultIgnored", message, version)
        else:
            yield Notice(about, "Unfenced", removed, version, warning=False)


def _fault_notices(about: Ref, old: dict[str, Fault], new: dict[str, Fault], observed: bool) -> Iterator[Notice]:
    """One notice for each fault that has begun or ended. `old` and `new` are keyed by the fault's id."""
    for fault in new.values():
        if fault.id not in old:
            unfenced = " (observe mode: not fenced)" if observed and fault.wants_fence else ""
            yield Notice(about, fault.event_reason, f"{fault.device}: {fault.message}{unfenced}", fault.id)
    for fault in old.values():
        if all((other.device, other.reason) != (fault.device, fault.reason) for other in new.values()):
            yield Notice(about, "FaultCleared", f"{fault.device}: {fault.reason} is over", fault.id, False)


def _cuts(record: HealthRecord | None) -> Iterator[str]:
    """Says what the record has had to leave out."""
    if record and record.faults_cut:
        yield f"It has over {MAX_FAULTS} faults, so only the worst are recorded, at least one for each device"
    if record and record.holders_cut:
        yield f"Only {faults.MAX_HOLDERS} pods are named, so any other may have held a failed device"


def ref(node: Node) -> Ref:
    return Ref("v1", "Node", "", node.metadata.name, node.metadata.uid)
