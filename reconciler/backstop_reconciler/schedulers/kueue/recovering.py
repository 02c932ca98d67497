"""The next writes for one recovering job: mark its pods, keep quota for it, deactivate, park, reactivate."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from backstop_core.notices import Notice
from backstop_reconciler.model import Hold, Workload
from backstop_reconciler.model.actions import Action, AddHold, AdmitHold, Advance, Delete, MarkPod, Steps, job_events
from backstop_reconciler.model.routes import Route, Way, intent
from backstop_reconciler.model.stored import Recovery
from backstop_reconciler.recovery import machine, refusals, survival
from backstop_reconciler.recovery.affected import AffectedJob
from backstop_reconciler.schedulers.kueue import closing
from backstop_reconciler.schedulers.kueue.holds import hold_changes
from backstop_reconciler.schedulers.kueue.outlook import Outlook, RecoveringJob
from backstop_reconciler.schedulers.kueue.view import View

MAX_REMEMBERED_PODS = 64


@dataclass(frozen=True, slots=True)
class Progress:
    steps: Steps = ()
    notices: tuple[Notice, ...] = ()
    keeps_earmark: bool = False


def advance(
    view: View, mover: RecoveringJob, outlook: Outlook, parked: Sequence[Workload], earmark: Workload | None
) -> Progress:
    workload, route = mover.workload, outlook.routes[mover.workload.uid]
    waiting = _waiting(view, workload, outlook, route) if not route.has_room else ()
    if route.parks_now:
        steps = (*_earmark(view, workload, route, earmark), *_park(view, mover, route, outlook))
        return Progress(steps, keeps_earmark=True)
    if mover.hit:
        return Progress(tuple(_deactivate(view, mover, route, outlook)))
    if workload.active:
        stop = (
            tuple(_deactivate(view, mover, route, outlook))
            if route.way == Way.STAY_INACTIVE and not workload.queue
            else ()
        )
        return Progress(stop or tuple(_time_preemption(view, workload, route)), waiting)
    if not workload.has_stopped or route.way == Way.STAY_INACTIVE or route.yields:
        return Progress(notices=waiting, keeps_earmark=route.has_room)
    lingers = survival.lingering(view, workload)
    if route.way == Way.KUEUE and (lingers or ((parked or earmark) and not _have_left(view, workload, parked))):
        return Progress(tuple(_earmark(view, workload, route, earmark)), keeps_earmark=True)
    if lingers:
        return Progress(notices=waiting)
    # The job joins the queue at once, while Kueue wakes the backlog only a second after the earmark goes.
    release = (Delete(earmark.ref),) if earmark else ()
    marks = [
        step for victim in route.verdict.victims for step in _marks(view, victim, f"Making room for {workload.ref}")
    ]
    return Progress(
        (*marks, *release, closing.requeued(view, workload, len(route.verdict.victims))), waiting, keeps_earmark=True
    )


def _time_preemption(view: View, workload: Workload, route: Route) -> Iterator[Advance]:
    """Records since when Kueue has failed to preempt for it. Kueue nearly always acts within the first seconds."""
    recovery = workload.recovery
    assert recovery
    late = view.now - recovery.phase_since >= view.settings.recovery.stranded_for
    due = late and workload.pending and route.way == Way.KUEUE and bool(route.verdict.victims)
    if due != bool(recovery.preemption_due):
        yield Advance(workload, replace(recovery, preemption_due=round(view.now, 3) if due else 0))


def _have_left(view: View, workload: Workload, parked: Sequence[Workload]) -> bool:
    lingering = any(pod.occupies for borrower in parked for pod in view.pods_of[borrower.uid])
    return not lingering and not any(other.queue for other in (workload, *parked))


def _marks(view: View, workload: Workload, why: str) -> Iterator[MarkPod]:
    if not workload.hold:
        yield from (MarkPod(pod, why) for pod in survival.assess(view, workload).marks)


def _earmark(view: View, workload: Workload, route: Route, existing: Workload | None) -> Iterator[Action]:
    """An earmark is a hold of the job's own size. It keeps the backlog from taking quota as that is freed."""
    queue = view.queue_of(workload)
    assert queue
    if not existing:
        usage = {what: amount for what, amount in route.verdict.usage.items() if what.resource != "pods"}
        name = hold_changes.free_name(view, "earmark", workload.uid)
        yield AddHold(name, Hold(queue.name, usage, workload.uid), queue.spec, f"kept for {workload.ref}")
    elif not existing.running:
        yield AdmitHold(existing, queue.spec)


def _opened(view: View, hit: AffectedJob, outlook: Outlook) -> Recovery:
    workload, before = hit.workload, hit.workload.recovery
    replaced_by = survival.assess(view, workload).replaced_by
    base = machine.begin(before, view.now)
    # While a node that it lost earlier is still down, that node's hold stays in this job's cohort.
    still_lost = (node for node in (before.nodes if before else ()) if any(node in pool.lost for pool in outlook.pools))
    return replace(
        base,
        cause=hit.cause,
        nodes=tuple(dict.fromkeys((*hit.nodes, *base.nodes, *still_lost)))[:MAX_REMEMBERED_PODS],
        pods=tuple(pod.uid for pod in hit.pods[:MAX_REMEMBERED_PODS]) or base.pods,
        requeues=(*refusals.recent_requeues(view, workload, replaced_by), round(view.now, 3)),
        usage=tuple((*what, amount) for what, amount in sorted(workload.usage.items())),
        charges=workload.charges,
        disposable=bool(replaced_by),
    )


def _deactivate(view: View, mover: RecoveringJob, route: Route, outlook: Outlook) -> Iterator[Action]:
    workload, hit, now = mover.workload, mover.hit, round(view.now, 3)
    recovery = _opened(view, hit, outlook) if hit else workload.recovery
    assert recovery
    if workload.active:
        recovery = machine.stop_again(recovery, now)
    if route.parks_now:
        since, rounds = recovery.parking_since or now, recovery.parking_rounds + 1
        recovery = replace(recovery, parking_since=since, parking_rounds=rounds)
    notices: tuple[Notice, ...] = ()
    if hit:
        yield from _marks(view, workload, hit.cause)
        role = "guaranteed" if outlook.guarantors.of(workload) else "borrowing"
        notices = job_events(workload, "Requeued", f"{hit.cause}. This {role} job is requeued: {intent(route)}", now)
    elif route.parks_now:
        notices = job_events(workload, "MakingRoom", intent(route), now)
    yield Advance(workload, recovery, False if workload.active else None, notices)


def _park(view: View, mover: RecoveringJob, route: Route, outlook: Outlook) -> Iterator[Action]:
    workload, now = mover.workload, round(view.now, 3)
    yield from _deactivate(view, mover, route, outlook)
    cause = mover.hit.cause if mover.hit else workload.recovery.cause if workload.recovery else ""
    for borrower in route.verdict.victims:
        message = (
            f"Parked, since it runs on borrowed quota that the guaranteed job {workload.ref} needs back. "
            f"It returns to the queue once that job is placed. {cause}"
        )
        disposable = bool(survival.assess(view, borrower).replaced_by)
        recovery = replace(machine.park(borrower.recovery, workload.uid, now), cause=cause, disposable=disposable)
        yield from _marks(view, borrower, f"Making room for {workload.ref}")
        yield Advance(borrower, recovery, False, job_events(borrower, "Parked", message, now))


def _waiting(view: View, workload: Workload, outlook: Outlook, route: Route) -> tuple[Notice, ...]:
    needs = view.gpu_usage(view.claim(workload))
    pools = [p for p in outlook.pools if any(w.resource == p.resource and w.flavor in p.flavors for w in needs)]
    asked = " and ".join(f"{amount} {what.resource}" for what, amount in needs.items())
    where = (
        "stays inactive, so that no one is preempted in vain"
        if route.way == Way.STAY_INACTIVE
        else "waits in the queue"
    )
    message = "; ".join([f"It needs {asked or 'room'}", *map(str, pools)]) + f". It {where}: {route.why}"
    key = (workload.recovery and workload.recovery.since, route.way.name, [pool.usable for pool in pools])
    return job_events(workload, "WaitingForCapacity", message, key)
