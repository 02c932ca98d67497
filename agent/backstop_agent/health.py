"""Turns findings and the time into the node's health. A source that cannot be read raises and ends no fault."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from backstop_agent.checks import holders, nics
from backstop_agent.readings import (
    ACTION_REASONS,
    CONTAINED_XID,
    GPU_LOST,
    REBOOT_REQUIRED,
    Allocation,
    Identified,
    Logged,
    Poll,
    Recovered,
)
from backstop_core import faults, stored
from backstop_core.faults import MAX_HOLDERS as MAX_HOLDERS
from backstop_core.faults import RANK, WHOLE_NODE, WITHDRAWN, Fault, Gpu, HealthRecord, Holder, Offence
from backstop_core.settings import Detection, Settings

MAX_FAULTS = 64
"""With MAX_HOLDERS, this keeps the annotation well within the 256 KiB that a Node may carry."""
MAX_DOUBLINGS = 6
OWN_RECORD = "record"
"""The name under which we report parts of the Node's annotation that this release does not know."""

Key = tuple[str, str]


def key(fault: Fault) -> Key:
    return fault.device, fault.reason


@dataclass(frozen=True, slots=True)
class Health:
    record: HealthRecord
    """Includes the info faults and the live cursor, which `stored` leaves out."""
    last_seen: Mapping[Key, float] = field(default_factory=dict)
    well_since: Mapping[Key, float] = field(default_factory=dict)
    streaks: Mapping[str, Mapping[Key, tuple[int, float]]] = field(default_factory=dict)
    """By source: for how many polls in a row each finding has shown, and since when."""
    blind: Mapping[str, str] = field(default_factory=dict)
    """By source that has been read: why it could not be, or nothing."""
    history: holders.History = field(default_factory=holders.History)

    @property
    def faults(self) -> tuple[Fault, ...]:
        return self.record.faults

    def stored(self) -> HealthRecord:
        return replace(self.record, faults=tuple(f for f in self.faults if f.severity != "info"))

    def with_record(self, **changes: object) -> "Health":
        return dataclasses.replace(self, record=replace(self.record, **changes))

    def with_blindness(self, source: str, cause: str) -> "Health":
        return dataclasses.replace(self, blind={**self.blind, source: cause})


def start(record: HealthRecord | None, fenced: bool, boot_id: str, now: float) -> Health:
    """Takes over from an earlier agent. A restart is not a repair; a reboot is evidence of one."""
    if record is None:
        message = "The node is fenced, but its health annotation is missing or unreadable"
        unexplained = Fault(WHOLE_NODE, "gpu", "degraded", "UnexplainedFence", message, round(now, 3), drain=True)
        record = HealthRecord(faults.VERSION, boot_id, faults=(unexplained,) if fenced else ())
    if record.boot_id != boot_id:
        kept = tuple(replace(fault, repair="seen") for fault in record.faults if fault.clears != "quiet")
        record = replace(record, boot_id=boot_id, cursor=-1, faults=kept, contained=())
    unknown = sorted(set(stored.not_understood(record)))
    blind = {OWN_RECORD: stored.describe(unknown)} if unknown else {}
    return Health(record, last_seen={key(fault): now for fault in record.faults}, blind=blind)


def on_clear(health: Health, theirs: HealthRecord) -> Health:
    """An operator declared the node repaired. Log lines that were read before raise no fault again."""
    record = faults.cleared(health.record, theirs.cleared_at)
    blind = {source: cause for source, cause in health.blind.items() if source != OWN_RECORD}
    return Health(record, blind=blind, history=health.history)


def on_drill(health: Health, running: bool, now: float) -> Health:
    others = [fault for fault in health.faults if fault.reason != faults.DRILL]
    if running == (len(others) < len(health.faults)):
        return health
    if running:
        return _raise(health, faults.drill(now), now)
    failed = {fault.device for fault in others if fault.severity == "failed"}
    holders = {device: named for device, named in health.record.holders.items() if device in failed}
    return health.with_record(faults=tuple(others), holders=holders)


def on_log(health: Health, item: Logged, now: float, settings: Detection, age: float = 0) -> Health:
    inventory = health.record.inventory
    if isinstance(item, Identified):
        if any(gpu.device == item.device for gpu in inventory.gpus) or len(inventory.gpus) >= MAX_FAULTS:
            return health
        gpus = (*inventory.gpus, Gpu(item.device, item.uuid))
        return health.with_record(inventory=replace(inventory, gpus=gpus))
    if isinstance(item, Recovered):
        return _after_reset(health, {item.device})
    if item.xid == CONTAINED_XID and item.kind == "gpu":
        health = health.with_record(contained=tuple(sorted({*health.record.contained, item.device}))[:MAX_FAULTS])
    knows_ports = bool(inventory.ports) or health.blind.get("sysfs") == ""
    if item.kind == "nic" and knows_ports and all(port.device != item.device for port in inventory.ports):
        # No port of this card was ever in use.
        item = replace(item, severity=min(item.severity, "degraded", key=RANK.__getitem__), clears="quiet")
    if age > settings.forget_after:
        if not item.wants_fence:
            return health
        # The GPU may have been reset since, and the jobs on it now have nothing to do with that line.
        item = replace(item, severity="degraded", drain=True, repair="awaited")
    elif item.reason in ACTION_REASONS:
        item = replace(item, repair="awaited")
    return _raise(health, item, now)


def on_poll(health: Health, poll: Poll, now: float, settings: Detection) -> Health:
    before = health.streaks.get(poll.source, {})
    streaks = {}
    for finding in poll.findings:
        if not finding.muted:
            count, first = before.get(key(finding.fault), (0, now))
            streaks[key(finding.fault)] = count + 1, first
            confirmed = not finding.confirm or count + 1 >= settings.confirm_polls
            if confirmed and now - first >= finding.lasts:
                shows_reset = finding.fault.reason in (*ACTION_REASONS, GPU_LOST)
                fault = replace(finding.fault, repair="awaited" if shows_reset else "none")
                health = _raise(
                    health, fault if fault.ended_by == poll.source else replace(fault, source=poll.source), now
                )
    health = dataclasses.replace(health, streaks={**health.streaks, poll.source: streaks})
    return _heal(health.with_blindness(poll.source, poll.blind), poll, now, settings)


def on_grants(health: Health, granted: Collection[str] | None) -> Health:
    """None grants everything, for an agent that has no reconciler."""

    def told(fault: Fault) -> Fault:
        if granted is None:
            return replace(fault, needs_grant=False)
        waits = fault.needs_grant and fault.id not in granted
        return replace(fault, needs_grant=waits, tainted=fault.taint_id in granted)

    return health.with_record(faults=tuple(map(told, health.faults)))


def on_pods(health: Health, allocation: Allocation | None, now: float, settings: Settings) -> Health:
    """Names the holders of failed devices. With no answer from the kubelet, recent history serves."""
    gpus = health.record.inventory.gpus
    if allocation:
        health = dataclasses.replace(health, history=holders.remember(health.history, allocation, now, settings))
        fencing = [fault for fault in health.faults if fault.fences]
        confined = all(f.kind == "gpu" and not f.fabric and f.reason != REBOOT_REQUIRED for f in fencing)
        lifted = settings.fence == "device" and bool(fencing) and confined
        devices = {fault.device for fault in fencing}
        kept_out = all(fault.tainted for fault in fencing) or holders.withheld(devices, allocation, gpus, settings)
        health = health.with_record(withheld=lifted and kept_out)
    if not health.history.fresh(now, settings):
        return health
    named = dict(health.record.holders)
    for fault in health.faults:
        if fault.severity == "failed" and fault.repair != "seen":
            known = {holder.pod: holder for holder in named.get(fault.device, ())}
            room = MAX_HOLDERS - sum(map(len, named.values()))
            for holder in holders.holders(fault.device, fault.kind, health.history, gpus, settings):
                if holder.pod in known or room > 0:
                    room -= holder.pod not in known
                    known[holder.pod] = _later(known.get(holder.pod), holder)
            named[fault.device] = tuple(known.values())
    return health.with_record(holders=named)


def _later(old: Holder | None, new: Holder) -> Holder:
    return old if old and old.at >= new.at and old.certain >= new.certain else new


def _raise(health: Health, new: Fault, now: float) -> Health:
    current = {key(fault): fault for fault in health.faults}
    old = current.get(key(new))
    if old and _repeats(health, old, new):
        return dataclasses.replace(health, last_seen={**health.last_seen, key(new): now})
    worse = old is None or _weight(new) > _weight(old) or (old.needs_grant and new.fences)
    if old is None or worse:
        current[key(new)] = replace(new, since=round(now, 3))
    elif old.xid is None and new.xid is not None:
        current[key(new)] = replace(old, xid=new.xid, message=new.message)
    if new.wants_fence:
        # It is failing now, whatever looked like a repair before.
        for name, fault in current.items():
            if fault.device == new.device and (fault.repair == "seen" or new.repair == "awaited"):
                current[name] = replace(fault, repair=new.repair)
    kept = _without_bystanders(current.values())
    if len(kept) > MAX_FAULTS:
        kept.remove(min(kept, key=lambda fault: (_weight(fault), -fault.since)))
    names = {key(fault) for fault in kept}
    # A fence that was lifted for other GPUs does not cover this one.
    withheld = health.record.withheld and not (worse and new.wants_fence)
    return dataclasses.replace(
        health.with_record(faults=tuple(kept), withheld=withheld),
        last_seen={name: at for name, at in {**health.last_seen, key(new): now}.items() if name in names},
        well_since={
            name: at
            for name, at in health.well_since.items()
            if name in names and name != key(new) and not (new.wants_fence and name[0] == new.device)
        },
    )


def _repeats(health: Health, old: Fault, new: Fault) -> bool:
    """A fast path for one log line repeated many times: nothing is new, and no fault had begun to clear."""
    same = _weight(new) <= _weight(old) and (new.xid, new.repair) == (old.xid, old.repair) and not old.needs_grant
    spreads = new.repair == "awaited" and any(f.device == new.device and f.repair == "none" for f in health.faults)
    return same and not spreads and not health.well_since and all(fault.repair != "seen" for fault in health.faults)


def _weight(fault: Fault) -> tuple[int, bool]:
    # "Reboot required" is weighed as it stands after _without_bystanders, so that polls do not renew it.
    if fault.reason == REBOOT_REQUIRED:
        return RANK["degraded"], True
    return fault.rank, fault.drain


def _without_bystanders(found: Iterable[Fault]) -> list[Fault]:
    """One broken GPU makes all ask for a reboot. The jobs on the others may run on until then."""
    found = list(found)
    culprits = {f.device for f in found if f.severity == "failed" and f.reason not in (REBOOT_REQUIRED, faults.DRILL)}
    return [
        replace(fault, severity="degraded", drain=True)
        if fault.reason == REBOOT_REQUIRED and culprits and fault.device not in culprits
        else fault
        for fault in found
    ]


def _after_reset(health: Health, devices: Collection[str]) -> Health:
    return health.with_record(
        faults=tuple(
            replace(fault, repair="seen") if fault.device in devices and fault.repair == "awaited" else fault
            for fault in health.faults
        )
    )


def _heal(health: Health, poll: Poll, now: float, settings: Detection) -> Health:
    showing = {key(finding.fault) for finding in poll.findings}
    sick = {finding.fault.device for finding in poll.findings if finding.fault.wants_fence}
    lost = (f for f in health.faults if f.reason == GPU_LOST and f.severity == "failed" and f.ended_by == poll.source)
    health = _after_reset(health, (poll.no_reset_due | ({fault.device for fault in lost} & poll.answered)) - sick)
    kept, well_since, ended = [], dict(health.well_since), set()
    for fault in health.faults:
        name = key(fault)
        if fault.clears == "quiet":
            if now - health.last_seen.get(name, now) >= settings.forget_after:
                continue
        elif fault.ended_by == poll.source and fault.reason != faults.DRILL:
            if fault.kind == "switch" or (fault.device == WHOLE_NODE and fault.clears == "repair"):
                well = WHOLE_NODE in poll.answered and not sick
            elif fault.reason == nics.PORT_MISSING:
                # The address may have been a typo, and then never answers.
                well = WHOLE_NODE in poll.answered and fault.device not in sick
            else:
                well = fault.device in poll.answered and not (fault.wants_fence and fault.device in sick)
            if well and name not in showing and (fault.clears == "passing" or fault.repair == "seen"):
                fault = replace(fault, repair="seen") if fault.wants_fence else fault
                if now - well_since.setdefault(name, now) >= clear_after(health.record, fault, settings):
                    ended |= {fault.device} if fault.fences else set()
                    del well_since[name]
                    continue
            else:
                well_since.pop(name, None)
        kept.append(fault)
    return dataclasses.replace(health, record=_settle(health.record, kept, ended, settings, now), well_since=well_since)


def clear_after(record: HealthRecord, fault: Fault, settings: Detection) -> float:
    """The healthy time that ends this fault."""
    if fault.reason == WITHDRAWN:
        return 0
    return settings.clear_after * (1 << min(_offences(record, fault.device, fault.since, settings), MAX_DOUBLINGS))


def _offences(record: HealthRecord, device: str, at: float, settings: Detection) -> int:
    offence = record.offences.get(device)
    return offence.count if offence and at - offence.cleared_at < settings.offender_window else 0


def _settle(record: HealthRecord, kept: list[Fault], ended: set[str], settings: Detection, now: float) -> HealthRecord:
    """The record with only the faults in `kept`. A device's count of offences rises when its last fault ends."""
    offences = dict(record.offences)
    for device in ended - {fault.device for fault in kept if fault.fences}:
        began = min(fault.since for fault in record.faults if fault.device == device and fault.fences)
        offences[device] = Offence(_offences(record, device, began, settings) + 1, round(now, 3))
    failed = {fault.device for fault in kept if fault.severity == "failed"}
    return replace(
        record,
        faults=tuple(kept),
        offences=dict(sorted(offences.items(), key=lambda item: item[1].cleared_at)[-MAX_FAULTS:]),
        holders={device: named for device, named in record.holders.items() if device in failed},
        withheld=record.withheld and any(fault.fences for fault in kept),
    )
