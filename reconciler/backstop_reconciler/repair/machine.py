"""The phases and deadlines of one node's repair. No other module sets a phase.

    waiting -> repairing -> verifying -> returned
       ^-----------'------------'        the repair failed or the fault is back, so it goes one step up

Any phase can lead to needs-person. From there it goes on by itself once the cause has gone, unless it `is_final`.
"""

from typing import Any

from msgspec.structs import replace

from backstop_core.faults import VERSION
from backstop_core.repairs import Phase, RepairRecord, Stage, Try
from backstop_core.settings import Settings
from backstop_core.text import counted, duration, listed, printable
from backstop_reconciler.repair import guard
from backstop_reconciler.repair.needs import Need
from backstop_reconciler.repair.verification import Verdict, job_name

MAX_REFUSALS = 8
IF_WELL = "The repair goes on if the node comes back well"
WATCHED = "It looks repaired. Its agent watches it for detection.clearAfter"


def advance(record: RepairRecord | None, facts: guard.Facts, settings: Settings, now: float) -> RepairRecord | None:
    if record and (record.is_final or not record.has_known_phase):
        return record
    if record and record.phase == "returned" and now - record.phase_since > settings.detection.offender_window:
        record = None
    if not record or record.phase == "returned":
        is_wanted = (facts.need and settings.repair.mode != "advise") or (facts.faulty and facts.verifies)
        if not (is_wanted and facts.enforced):
            return record
        fresh = RepairRecord(VERSION, "waiting", round(now, 3), round(now, 3))
        record = replace(fresh, tried=record.tried, unread=record.unread) if record else fresh
    step = {"repairing": _repairing, "verifying": _verifying}.get(
        record.phase, _stalled if record.resumes_at else _waiting
    )
    return step(record, facts, settings, now)


def is_granted(record: RepairRecord, facts: guard.Facts, settings: Settings, now: float) -> bool:
    """Whether its agent may act now. This is asked again in every plan, up to the moment that it does."""
    # If the clients do not leave, the reset is tried all the same. It then fails, and a reboot follows.
    is_early = (
        record.action == "reset" and facts.has_clients and now - record.phase_since < settings.repair.reset_timeout
    )
    return (record.phase, record.by) == ("repairing", "auto") and not (is_early or _withdrawal(record, facts, settings))


def _enter(record: RepairRecord, phase: Phase, now: float, why: str, **changes: Any) -> RepairRecord:
    since = record.phase_since if phase == record.phase else round(now, 3)
    cleared = {"drains": False, "by": "", "job": "", "passed_over": (), "stage": "", "cloud": "", "resumes_at": 0}
    return replace(record, phase=phase, phase_since=since, why=printable(why, 600), **(cleared | changes))


def _give_up(record: RepairRecord, now: float, why: str) -> RepairRecord:
    return _enter(record, "needs-person", now, f"{why}. It stays fenced until `clear`", is_final=True, keeps_fence=True)


def _stall(record: RepairRecord, facts: guard.Facts, now: float, why: str, pause: float = 0) -> RepairRecord:
    """For a step that gave no result. That is no proof of a fault, so the repair goes on if the node turns out well."""
    changes = {"resumes_at": round(now + pause, 3), "boot_id": facts.boot_id, "keeps_fence": True}
    stage = (record.stage or "watched") if record.phase == "verifying" else ""
    return _enter(record, "needs-person", now, why, stage=stage, **changes)


def _stalled(record: RepairRecord, facts: guard.Facts, settings: Settings, now: float) -> RepairRecord:
    is_well = facts.offers_all and not (facts.need or facts.faulty or facts.unreadable)
    has_failed_anew = record.stage and facts.need
    if facts.boot_id != record.boot_id or has_failed_anew or (is_well and now >= record.resumes_at):
        return _enter(record, "verifying", now, WATCHED, stage="watched", is_withheld=False)
    return record


def _verify_later(record: RepairRecord, facts: guard.Facts, settings: Settings, now: float, why: str) -> RepairRecord:
    record = replace(record, refusals=min(record.refusals + 1, MAX_REFUSALS), tested_boot="")
    pause = _pause(record, settings)
    return _stall(record, facts, now, f"It is verified again in {duration(pause)}. {why}", pause)


def _pause(record: RepairRecord, settings: Settings) -> float:
    start_after = settings.repair.start_after
    return max(start_after, 1) * (1 << record.refusals) if record.refusals else start_after


def _next(record: RepairRecord, need: Need, settings: Settings) -> Try | None:
    """The next repair is one step above what has been tried on these GPUs. There is none at the limit."""
    resets = [past.gpus for past in record.tried if past.action == "reset"]
    was_reset = any(not gpus or not need.gpus or set(gpus) & set(need.gpus) for gpus in resets)
    # A remediator does not reset. It reboots the machine, or replaces it.
    if need.action == "reset" and not was_reset and settings.repair.mode == "auto":
        return Try("reset", need.gpus)
    return Try("reboot") if _reboots(record) < settings.repair.max_reboots else None


def _reboots(record: RepairRecord) -> int:
    return sum(past.action == "reboot" for past in record.tried)


def _need(record: RepairRecord, facts: guard.Facts) -> Need | None:
    return facts.need or (Need("reboot") if record.is_withheld and not facts.offers_all else None)


def _waiting(record: RepairRecord, facts: guard.Facts, settings: Settings, now: float) -> RepairRecord:
    if not (need := _need(record, facts)):
        return _skip_to_verifying(record, facts, settings, now)
    step = _next(record, need, settings)
    # The verification needs every GPU free, so there is no point in resetting one sooner.
    action, gpus = (step or need).action, () if facts.verifies else (step or need).gpus
    objection = guard.objection(action, gpus, facts, settings)
    if objection and objection.needs_person:
        # With `fence: device` its good GPUs go on working until someone comes.
        keeps = (facts.verifies or record.is_withheld) and settings.fence == "node"
        return _enter(record, "needs-person", now, objection.why, action=action, gpus=need.gpus, keeps_fence=keeps)
    if not step:
        return _give_up(record, now, f"It needs a reboot, and has had {counted(_reboots(record), 'reboot')} already")
    record = replace(record, action=action, gpus=gpus, keeps_fence=True)
    if objection:
        is_late = settings.repair.drain_after is not None and now - record.since >= settings.repair.drain_after
        # No job is moved for a repair that another pod would block all the same.
        drains = objection.yields_to_drain and is_late and facts.can_move(action, gpus)
        return _held_up(record, settings, now, objection.why, drains)
    return _ask_for(step, record, facts, settings, now)


def _skip_to_verifying(record: RepairRecord, facts: guard.Facts, settings: Settings, now: float) -> RepairRecord:
    """The node needs no repair of ours, as when someone else has repaired it."""
    record = replace(record, action="", gpus=(), keeps_fence=record.keeps_fence or facts.verifies)
    if facts.verifies and (pods := facts.in_the_way("", ())):
        return _held_up(record, settings, now, f"Its verification waits for {listed(pods)} to leave")
    return _enter(record, "verifying", now, WATCHED, stage="watched")


def _ask_for(step: Try, record: RepairRecord, facts: guard.Facts, settings: Settings, now: float) -> RepairRecord:
    """Requests a repair to which the guard has no objection, after a pause that doubles with each refusal."""
    limits = settings.repair
    if now - record.phase_since < _pause(record, settings):
        return replace(record, why=record.why or f"Its {step.action} begins in {duration(limits.start_after)}")
    what = f"a reset of {listed(step.gpus) or 'all GPUs'}" if step.action == "reset" else "a reboot"
    why = f"Its agent is asked for {what}" if limits.mode == "auto" else "A remediator is asked to repair it"
    record = replace(record, gpus=step.gpus, boot_id=facts.boot_id, tried=(*record.tried, step))
    cloud = facts.cloud if limits.mode == "request" else ""
    return _enter(record, "repairing", now, why, by=limits.mode, passed_over=facts.passed_over, cloud=cloud)


def _held_up(record: RepairRecord, settings: Settings, now: float, why: str, drains: bool = False) -> RepairRecord:
    if now - record.since > (limit := settings.repair.max_wait):
        return _enter(record, "needs-person", now, f"It has waited for over {duration(limit)}. {why}", drains=drains)
    return _enter(record, "waiting", now, why, drains=drains)


def _withdrawal(record: RepairRecord, facts: guard.Facts, settings: Settings) -> str:
    """Why a request no longer stands, if it does not."""
    if not (need := _need(record, facts)):
        return "Its faults have passed"
    if objection := guard.objection(record.action, record.gpus, facts, settings):
        return objection.why
    if record.by != settings.repair.mode:
        return f"repair.mode is now {settings.repair.mode}"
    is_due = _next(replace(record, tried=record.tried[:-1]), need, settings) == Try(record.action, record.gpus)
    return "" if is_due else "It needs another repair than was asked for"


def _repairing(record: RepairRecord, facts: guard.Facts, settings: Settings, now: float) -> RepairRecord:
    limits, is_reset = settings.repair, record.action == "reset"
    attempt = facts.attempt if facts.attempt and facts.attempt.request == record.request else None
    state, why = (attempt.state, attempt.why) if attempt else ("", "")
    was_mended = record.by == "request" and not _need(record, facts)
    if facts.boot_id != record.boot_id or (is_reset and state == "done") or was_mended:
        return _enter(record, "verifying", now, WATCHED, stage="watched", is_withheld=False)
    if state == "refused":
        record, why = replace(record, tried=record.tried[:-1]), f"Its agent did not act, since {why}"
        if record.refusals >= MAX_REFUSALS:
            return _give_up(record, now, why)
        return _enter(record, "waiting", now, why, refusals=record.refusals + 1)
    if not attempt and (cause := _withdrawal(record, facts, settings)):
        return _enter(record, "waiting", now, cause, tried=record.tried[:-1])
    # The agent gives up on a reset by itself, so this is for one that has died.
    deadline = limits.reset_timeout + limits.timeout if is_reset and attempt else limits.timeout
    if state != "failed" and now - record.phase_since <= deadline:
        return record
    why = f"Its {record.action} failed: {why or f'it was not done within {duration(deadline)}'}"
    if is_reset:
        return _enter(record, "waiting", now, why)
    return _give_up(record, now, why) if state == "failed" else _stall(record, facts, now, f"{why}. {IF_WELL}")


def _verifying(record: RepairRecord, facts: guard.Facts, settings: Settings, now: float) -> RepairRecord:
    """The node returns once its faults have ended, it offers every GPU, and it has passed its Job if one is set up."""
    if facts.need:
        return _enter(record, "waiting", now, "Its fault is back", tested_boot="")
    if record.tested_boot not in ("", facts.boot_id):
        return _give_up(record, now, "It went down while it was being verified")
    if facts.faulty or facts.unreadable:
        return _wait_at(
            "watched", "It waits for its agent to report" if facts.unreadable else WATCHED, record, facts, settings, now
        )
    if record.keeps_fence and not facts.offers_all:
        is_overdue = record.stage == "awaiting-plugin" and now - record.phase_since > settings.repair.reset_timeout
        if record.action == "reset" and is_overdue:
            return _enter(record, "waiting", now, "The device plugin still withholds a GPU", is_withheld=True)
        why = "It waits for the device plugin to offer every GPU"
        return _wait_at("awaiting-plugin", why, record, facts, settings, now)
    if facts.verifies:
        return _verifying_by_job(record, facts, settings, now)
    return _enter(record, "returned", now, "It is repaired", keeps_fence=False)


def _verifying_by_job(record: RepairRecord, facts: guard.Facts, settings: Settings, now: float) -> RepairRecord:
    if not record.job:
        if facts.in_the_way("reset", ()):
            return _waiting(record, facts, settings, now)
        if settings.is_paused:
            return _enter(
                record, "verifying", now, "Its verification waits until gpu-backstop is resumed", stage="paused"
            )
        # This stage is stored first, so that its deadline runs even if the Job is refused.
        if (
            making := _wait_at("making-job", "Its verification Job is being made", record, facts, settings, now)
        ) != record:
            return making
    if not record.job or facts.verdict is None:
        job, record = record.job or job_name(facts.name, record), replace(record, tested_boot=facts.boot_id)
        return _wait_at("running-job", f"Job {job} verifies it", record, facts, settings, now, job)
    return _after_job(record, facts.verdict, facts, settings, now)


def _after_job(
    record: RepairRecord, verdict: Verdict, facts: guard.Facts, settings: Settings, now: float
) -> RepairRecord:
    match verdict.outcome:
        case "failed":
            return _give_up(record, now, f"It did not pass Job {record.job}: {verdict.why}")
        case "not-run":
            return _verify_later(record, facts, settings, now, f"Job {record.job} could not test it: {verdict.why}")
        case "skipped":
            why = f"It is repaired, but not verified. Job {record.job} skipped it: {verdict.why}"
        case "passed":
            why = f"It is repaired, and every GPU has passed Job {record.job}"
    return _enter(record, "returned", now, why, keeps_fence=False)


def _wait_at(
    stage: Stage, why: str, record: RepairRecord, facts: guard.Facts, settings: Settings, now: float, job: str = ""
) -> RepairRecord:
    """Each stage of `verifying` has a deadline of its own, which runs from when that stage was entered."""
    entered = _enter(record, "verifying", now, why, stage=stage, job=job)
    if record.stage not in ("", stage):
        return replace(entered, phase_since=round(now, 3))
    if now - max(record.phase_since, facts.ends_at) <= settings.repair.timeout:
        return entered
    why = f"This step took over {duration(settings.repair.timeout)}: {why}"
    if stage in ("making-job", "running-job"):
        return _verify_later(record, facts, settings, now, why)
    return _stall(record, facts, now, f"{why}. {IF_WELL}")
