"""Turns findings and the time into the node's health. A source that cannot be read raises and ends no fault."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from backstop_agent.pods import holders
from backstop_agent.readings import (
    ACTION_REASONS,
    CONTAINED_XID,
    GPU_LOST,
    PORT_MISSING,
    REBOOT_REQUIRED,
    Allocation,
    Identified,
    Logged,
    Poll,
    Recovered,
)
from backstop_core import faults, ratings, repairs, stored
from backstop_core.faults import (
    MAX_HOLDERS,
    RANK,
    WHOLE_NODE,
    Declaration,
    Fault,
    Gpu,
    HealthRecord,
    Holder,
    Inventory,
    RepeatFailure,
)
from backstop_core.settings import Detection, Settings
from backstop_core.text import printable

MAX_FAULTS = 64
"""With MAX_HOLDERS, this keeps the annotation well within the 256 KiB that a Node may carry."""
BURST_SECONDS = 5
MAX_DOUBLINGS = 6
MAX_ON_DEGRADED = 16
"""The pods that are named for one degraded GPU."""
OWN_RECORD = "record"
"""The name under which we report parts of the Node's annotation that this release does not know."""

Key = tuple[str, str]


def key(fault: Fault) -> Key:
    return fault.device, fault.reason


@dataclass(frozen=True, slots=True)
class Health:
    record: HealthRecord
    """This record includes the info faults and the live cursor, which `stored` leaves out."""
    last_seen: Mapping[Key, float] = field(default_factory=dict)
    well_since: Mapping[Key, float] = field(default_factory=dict)
    streaks: Mapping[str, Mapping[Key, tuple[int, float]]] = field(default_factory=dict)
    """For how many polls in a row each finding has shown, and since when, by source."""
    blind: Mapping[str, str] = field(default_factory=dict)
    """Why each source could not be read. The text is empty if it could, and a source not yet tried is absent."""
    history: holders.History = field(default_factory=holders.History)
    unwatched: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The devices that each source cannot judge."""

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
        unexplained = Fault(WHOLE_NODE, "gpu", "degraded", faults.UNEXPLAINED, message, round(now, 3), closes_node=True)
        record = HealthRecord(faults.VERSION, boot_id, faults=(unexplained,) if fenced else ())
    if record.boot_id != boot_id:
        kept = tuple(
            replace(fault, repair_evidence="seen", ends_at=0) for fault in record.faults if fault.clears != "quiet"
        )
        inventory = replace(record.inventory, ports=tuple(replace(p, unseen=True) for p in record.inventory.ports))
        record = replace(record, boot_id=boot_id, cursor=-1, faults=kept, inventory=inventory)
        record = replace(record, contained=(), harmless_xids={}, owed_persistence=(), activity={}, on_degraded={})
    unknown = sorted(set(stored.not_understood(record)))
    blind = {OWN_RECORD: stored.describe(unknown)} if unknown else {}
    return Health(record, last_seen={key(fault): now for fault in record.faults}, blind=blind)


def on_clear(health: Health, theirs: HealthRecord) -> Health:
    """An operator declared the node repaired. Log lines that were read before raise no fault again."""
    record = faults.cleared(health.record, theirs.cleared_at, theirs.faults)
    blind = {source: cause for source, cause in health.blind.items() if source != OWN_RECORD}
    return Health(record, blind=blind, history=health.history, unwatched=health.unwatched)


def on_reset(health: Health, devices: Collection[str]) -> Health:
    """We have reset these GPUs, or with none named all of them."""

    def mended(fault: Fault) -> Fault:
        is_covered = (
            fault.kind == "gpu" and (not devices or fault.device in devices) and repairs.needed(fault) == "reset"
        )
        return replace(fault, repair_evidence="seen", ends_at=0) if is_covered and fault.wants_fence else fault

    return health.with_record(faults=tuple(map(mended, health.faults)))


def on_drill(health: Health, running: bool, now: float) -> Health:
    return _follow(health, faults.DRILL, faults.drill(now) if running else None, now)


def on_declaration(health: Health, declaration: Declaration | None, now: float) -> Health:
    if not declaration:
        return _follow(health, faults.DECLARED, None, now)
    fault, gpus = faults.declared(declaration), health.record.inventory.gpus
    if gpu := next((gpu for gpu in gpus if declaration.gpu and gpu.is_named(declaration.gpu)), None):
        fault = replace(fault, device=gpu.device)
    elif declaration.gpu:
        message = f"{fault.message}. No GPU here is named {printable(declaration.gpu, 60)}, so no job is moved"
        fault = replace(fault, severity="degraded", closes_node=True, message=message)
    return _follow(health, faults.DECLARED, fault, now)


def _follow(health: Health, reason: str, wanted: Fault | None, now: float) -> Health:
    """Raises or ends a fault that lasts exactly as long as an annotation asks for it."""
    current = [(fault.device, fault.message) for fault in health.faults if fault.reason == reason]
    if current == ([(wanted.device, wanted.message)] if wanted else []):
        return health
    others = [fault for fault in health.faults if fault.reason != reason]
    health = dataclasses.replace(health, record=faults.with_only(health.record, others))
    return _raise(health, wanted, now) if wanted else health


def on_log(health: Health, item: Logged, now: float, settings: Detection, age: float = 0) -> Health:
    """Takes in one message of the kernel's, which was written `age` seconds ago."""
    if isinstance(item, Identified):
        return _with_gpu(health, item)
    if isinstance(item, Recovered):
        return _after_nic_recovery(health, item.device) if item.nic else _after_reset(health, {item.device})
    if item.xid == CONTAINED_XID and item.kind == "gpu":
        health = health.with_record(contained=tuple(sorted({*health.record.contained, item.device}))[:MAX_FAULTS])
    item = ratings.rated(item, settings.reasons)
    if item.kind == "nic" and item.device != WHOLE_NODE and _is_unused_card(health, item.device):
        severity = min(item.severity, "degraded", key=RANK.__getitem__)
        item = replace(item, severity=severity, clears="quiet", needs_grant=False, closes_node=False)
    if age > settings.forget_after:
        # If a fault that ends by a passing check is still there, that check will say so.
        if not item.wants_fence or item.clears != "repair":
            return health
        # The GPU may have been reset since, and the jobs on it now have nothing to do with that line.
        item = replace(item, severity="degraded", closes_node=True, repair_evidence="awaited")
    elif item.reason in ACTION_REASONS:
        item = replace(item, repair_evidence="awaited")
    return _with_crash(health, item, now, now - age) if item.kills else _raise(health, item, now)


def _with_crash(health: Health, new: Fault, now: float, at: float) -> Health:
    """Only the pods that were there at the latest line have crashed. Lines that come in a burst share one time."""
    kept = (fault for fault in health.faults if key(fault) != key(new) or at - fault.since < BURST_SECONDS)
    return _raise(health.with_record(faults=tuple(kept)), new, now, at)


def _current_holders(record: HealthRecord, new: Fault) -> dict[str, tuple[Holder, ...]]:
    """A GPU stays in use after a crash, so the pods that were named for one say nothing of the next fault."""
    is_kept_out = any(f.device == new.device and f.names_holders and not f.kills for f in record.faults)
    is_outdated = new.names_holders and not is_kept_out
    return {device: pods for device, pods in record.holders.items() if not (is_outdated and device == new.device)}


def _with_gpu(health: Health, named: Identified) -> Health:
    inventory = health.record.inventory
    if any(gpu.device == named.device for gpu in inventory.gpus) or len(inventory.gpus) >= MAX_FAULTS:
        return health
    return health.with_record(inventory=replace(inventory, gpus=(*inventory.gpus, Gpu(named.device, named.uuid))))


def _after_nic_recovery(health: Health, device: str) -> Health:
    """A driver's word that its card has recovered counts only for the faults that came from the log."""
    mended = (replace(f, repair_evidence="seen") if f.device == device and f.line else f for f in health.faults)
    return health.with_record(faults=tuple(mended))


def _is_unused_card(health: Health, device: str) -> bool:
    """Whether we know the node's ports, and none of this card's was ever in use."""
    ports = health.record.inventory.ports
    knows_ports = bool(ports) or health.blind.get("sysfs") == ""
    return knows_ports and all(port.device != device for port in ports)


def on_poll(health: Health, poll: Poll, now: float, settings: Detection) -> Health:
    rerated = (dataclasses.replace(f, fault=ratings.rated(f.fault, settings.reasons)) for f in poll.findings)
    poll, before = dataclasses.replace(poll, findings=tuple(rerated)), health.streaks.get(poll.source, {})
    streaks, due, began = {}, [], {}
    for finding in poll.findings:
        if not finding.muted:
            count, first = before.get(key(finding.fault), (0, now))
            streaks[key(finding.fault)] = count + 1, first
            confirmed = not finding.confirm or count + 1 >= settings.confirm_polls
            if confirmed and now - first >= finding.lasts:
                shows_reset = finding.shows_reset or finding.fault.reason in (*ACTION_REASONS, GPU_LOST)
                fault = replace(finding.fault, repair_evidence="awaited" if shows_reset else "none")
                began[key(fault)] = first if finding.backdated else now
                due.append(fault if fault.ended_by == poll.source else replace(fault, source=poll.source))
    milder = [fault for fault in due if _has_eased(health, fault)]
    for fault in (fault for fault in due if fault not in milder):
        health = _raise(health, fault, now, began[key(fault)])
    unwatched = {**health.unwatched, poll.source: poll.unwatched}
    health = dataclasses.replace(health, streaks={**health.streaks, poll.source: streaks}, unwatched=unwatched)
    if poll.driver and poll.driver != health.record.inventory.driver:
        health = health.with_record(inventory=replace(health.record.inventory, driver=printable(poll.driver, 40)))
    health = health.with_record(faults=tuple(_described(fault, health.record.inventory) for fault in health.faults))
    health = _heal(health.with_blindness(poll.source, poll.error), poll, now, settings)
    for fault in milder:
        health = health if _has_eased(health, fault) else _raise(health, fault, now)
    return health


def _has_eased(health: Health, seen: Fault) -> bool:
    """Whether a fault that fences now shows only in a form that does not. It steps down after the healthy time."""
    fencing = (fault for fault in health.faults if fault.wants_fence and fault.clears == "passing")
    return not seen.wants_fence and any(key(fault) == key(seen) for fault in fencing)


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
    degraded = {fault.device for fault in health.faults if fault.degrades_gpu}
    held = holders.by_gpu(health.history.pods, gpus, settings) if degraded else {}
    health = health.with_record(
        on_degraded={d: tuple(pods[:MAX_ON_DEGRADED]) for d, pods in held.items() if d in degraded}
    )
    named = dict(health.record.holders)
    for fault in health.faults:
        if fault.names_holders and fault.repair_evidence != "seen":
            known = {holder.pod: holder for holder in named.get(fault.device, ())}
            for holder in holders.holders(fault.device, fault.kind, health.history, gpus, settings):
                known[holder.pod] = _later(known.get(holder.pod), holder)
            named[fault.device] = tuple(known.values())
    return health.with_record(holders=_within_limit(named, health.faults))


def _within_limit(named: Mapping[str, tuple[Holder, ...]], found: Iterable[Fault]) -> dict[str, tuple[Holder, ...]]:
    """A GPU's pods go first. Those of a switch or a NIC can mostly be told without a list."""
    of_gpus, room, kept = {f.device for f in found if f.kind == "gpu"} - {WHOLE_NODE}, MAX_HOLDERS, {}
    for device in sorted(named, key=lambda device: device not in of_gpus):
        kept[device] = named[device][:room]
        room -= len(kept[device])
    return kept


def _described(fault: Fault, inventory: Inventory) -> Fault:
    """Adds the repair and what a vendor asks for. Both stay as they were at the fault, whatever GPU comes later."""
    fault = fault if fault.needs else replace(fault, needs=repairs.needed(fault))
    if fault.kind in ("gpu", "switch") and inventory.driver and not fault.driver:
        fault = replace(fault, driver=inventory.driver)
    gpu = next((gpu for gpu in (*inventory.gpus, *inventory.former) if gpu.device == fault.device), None)
    if not gpu or fault.index is not None or fault.uuid not in ("", gpu.uuid):
        return fault
    return replace(fault, uuid=gpu.uuid, index=gpu.index, serial=gpu.serial, model=gpu.model)


def _later(old: Holder | None, new: Holder) -> Holder:
    return old if old and old.at >= new.at and old.certain >= new.certain else new


def _raise(health: Health, new: Fault, now: float, began: float | None = None) -> Health:
    """Records a fault. One that is already known keeps its time, unless it has become worse."""
    current = {key(fault): fault for fault in health.faults}
    old = current.get(key(new))
    if old and _repeats(health, old, new):
        return dataclasses.replace(health, last_seen={**health.last_seen, key(new): now})
    withheld = health.record.withheld
    if old is None or _weight(new) > _weight(old) or (old.needs_grant and new.fences):
        current[key(new)] = _described(replace(new, since=round(began or now, 3)), health.record.inventory)
        health = health.with_record(holders=_current_holders(health.record, new))
        # A fence that was lifted for other GPUs does not cover this one.
        withheld = withheld and not new.wants_fence
    elif old.xid is None and new.xid is not None:
        current[key(new)] = replace(old, xid=new.xid, message=new.message, line=new.line)
    kept = _without_bystanders([_failing_again(fault, new) for fault in current.values()])
    faults_cut = health.record.faults_cut
    if len(kept) > MAX_FAULTS:
        kept.remove(least := _least(kept))
        faults_cut = faults_cut or least.severity != "info"
    return _restart_timers(health.with_record(faults=tuple(kept), withheld=withheld, faults_cut=faults_cut), new, now)


def _proves_failing(new: Fault, device: str) -> bool:
    """Whether `new` shows that this device is failing now. A drill or a declaration shows nothing."""
    return new.device == device and new.wants_fence and not new.is_ordered


def _failing_again(fault: Fault, new: Fault) -> Fault:
    """A device that is failing now is not repaired, whatever looked like a repair before."""
    if _proves_failing(new, fault.device) and (fault.repair_evidence == "seen" or new.repair_evidence == "awaited"):
        return replace(fault, repair_evidence=new.repair_evidence, ends_at=0)
    return fault


def _restart_timers(health: Health, new: Fault, now: float) -> Health:
    """The healthy time starts again for `new`, and for every fault of a device that it proves to be failing."""
    names = {key(fault) for fault in health.faults}
    return dataclasses.replace(
        health,
        last_seen={name: at for name, at in {**health.last_seen, key(new): now}.items() if name in names},
        well_since={
            name: at
            for name, at in health.well_since.items()
            if name in names and name != key(new) and not _proves_failing(new, name[0])
        },
    )


def _least(found: Collection[Fault]) -> Fault:
    """The fault to drop from a full record. Each device keeps its worst."""

    def worth(fault: Fault) -> tuple[object, ...]:
        return _weight(fault), fault.clears == "repair", fault.kind == "gpu", -fault.since

    worst = {fault.device: fault for fault in sorted(found, key=worth)}
    return min(found, key=lambda fault: (fault.wants_fence and worst[fault.device] is fault, worth(fault)))


def _repeats(health: Health, old: Fault, new: Fault) -> bool:
    """A fast path for one log line repeated many times: nothing is new, and no fault had begun to clear."""
    same = (
        _weight(new) <= _weight(old)
        and (new.xid, new.repair_evidence) == (old.xid, old.repair_evidence)
        and not old.needs_grant
    )
    spreads = new.repair_evidence == "awaited" and any(
        f.device == new.device and f.repair_evidence == "none" for f in health.faults
    )
    return (
        same
        and not spreads
        and not health.well_since
        and all(fault.repair_evidence != "seen" for fault in health.faults)
    )


def _weight(fault: Fault) -> tuple[int, bool]:
    # "Reboot required" is weighed as it stands after _without_bystanders, so that polls do not renew it.
    if fault.reason == REBOOT_REQUIRED:
        return RANK["degraded"], True
    return fault.rank, fault.closes_node


def _without_bystanders(found: Collection[Fault]) -> list[Fault]:
    """One broken GPU makes all ask for a reboot. The jobs on the others may run on until then."""
    culprits = {
        f.device
        for f in found
        if (f.kind, f.severity) == ("gpu", "failed") and f.reason != REBOOT_REQUIRED and not f.is_ordered
    }
    return [
        replace(fault, severity="degraded", closes_node=True)
        if fault.reason == REBOOT_REQUIRED and culprits and fault.device not in culprits
        else fault
        for fault in found
    ]


def _after_reset(health: Health, devices: Collection[str]) -> Health:
    return health.with_record(
        faults=tuple(
            replace(fault, repair_evidence="seen")
            if fault.device in devices and fault.repair_evidence == "awaited"
            else fault
            for fault in health.faults
        )
    )


class _Signs(NamedTuple):
    """What one poll says about the faults that are already known."""

    answered: frozenset[str]
    showing: set[Key]
    sick: set[str]
    """The devices with a finding that would fence."""
    were_reset: frozenset[str]

    def passes(self, fault: Fault, inventory: Inventory) -> bool:
        """Whether the check behind this fault was made, and found its device well."""
        if key(fault) in self.showing:
            return False
        if fault.kind == "switch" or (fault.device == WHOLE_NODE and fault.clears == "repair"):
            return WHOLE_NODE in self.answered and not self.sick
        if fault.reason == PORT_MISSING or _is_of_former_card(fault, inventory):
            # The address may have been a typo, or its card was taken out, and then it never answers.
            return WHOLE_NODE in self.answered and fault.device not in self.sick
        return fault.device in self.answered and not (fault.wants_fence and fault.device in self.sick)


def _signs(health: Health, poll: Poll) -> _Signs:
    showing = {key(finding.fault) for finding in poll.findings if not _has_eased(health, finding.fault)}
    sick = {finding.fault.device for finding in poll.findings if finding.fault.wants_fence}
    lost = (f for f in health.faults if f.reason == GPU_LOST and f.severity == "failed" and f.ended_by == poll.source)
    are_back = {fault.device for fault in lost} & poll.answered
    return _Signs(poll.answered, showing, sick, (poll.no_reset_due | are_back) - sick)


def _heal(health: Health, poll: Poll, now: float, settings: Detection) -> Health:
    """Ends each fault that has been quiet, or whose check has passed, for long enough."""
    signs = _signs(health, poll)
    health = _after_reset(health, signs.were_reset)
    kept, well_since, ended = [], dict(health.well_since), set()
    for fault in health.faults:
        name = key(fault)
        if fault.clears == "quiet":
            if now - health.last_seen.get(name, now) >= settings.forget_after:
                continue
        elif fault.ended_by == poll.source and not fault.is_ordered:
            passes = signs.passes(fault, health.record.inventory)
            if passes and (fault.clears == "passing" or fault.repair_evidence == "seen"):
                # The clock may have been set back.
                well_since[name] = min(well_since.get(name, now), now)
                ends_at = well_since[name] + clear_after(health.record, fault, settings)
                if now >= ends_at:
                    if fault.fences:
                        ended.add(fault.device)
                    del well_since[name]
                    continue
                if fault.wants_fence:
                    fault = replace(fault, repair_evidence="seen", ends_at=round(ends_at))
            else:
                well_since.pop(name, None)
                fault = replace(fault, ends_at=0)
            # Only `clear` reads this, so it is written only where it changes what that does.
            fault = replace(fault, passes=passes and replace(fault, passes=False).still_shows)
        kept.append(fault)
    return dataclasses.replace(health, record=_settle(health.record, kept, ended, settings, now), well_since=well_since)


def _is_of_former_card(fault: Fault, inventory: Inventory) -> bool:
    return (
        fault.kind == "nic"
        and fault.repair_evidence == "seen"
        and all(p.device != fault.device for p in inventory.ports)
    )


def clear_after(record: HealthRecord, fault: Fault, settings: Detection) -> float:
    """The healthy time that ends this fault."""
    if fault.is_withdrawal:
        return 0
    doublings = min(_repeat_failures(record, fault.device, fault.since, settings), MAX_DOUBLINGS)
    return settings.clear_after * (1 << doublings)


def _repeat_failures(record: HealthRecord, device: str, at: float, settings: Detection) -> int:
    earlier = record.offences.get(device)
    return earlier.count if earlier and at - earlier.cleared_at < settings.offender_window else 0


def _settle(record: HealthRecord, kept: list[Fault], ended: set[str], settings: Detection, now: float) -> HealthRecord:
    """The record with only the faults in `kept`. A device's count of failures rises when its last fault ends."""
    offences = dict(record.offences)
    for device in ended - {fault.device for fault in kept if fault.fences}:
        began = min(fault.since for fault in record.faults if fault.device == device and fault.fences)
        offences[device] = RepeatFailure(_repeat_failures(record, device, began, settings) + 1, round(now, 3))
    failed = {fault.device for fault in kept if fault.names_holders}
    return replace(
        record,
        faults=tuple(kept),
        offences=dict(sorted(offences.items(), key=lambda item: item[1].cleared_at)[-MAX_FAULTS:]),
        holders={device: named for device, named in record.holders.items() if device in failed},
        withheld=record.withheld and any(fault.fences for fault in kept),
        faults_cut=record.faults_cut and bool(kept),
    )
