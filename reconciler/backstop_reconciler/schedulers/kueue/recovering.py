"""The next steps for one mover: mark, earmark, deactivate, park, reactivate."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from backstop_core.notices import Notice
from backstop_core.text import counted, listed
from backstop_reconciler.model import Hold, Workload
from backstop_reconciler.model.actions import Action, AddHold, AdmitHold, Advance, Delete, MarkPod, Steps, tell
from backstop_reconciler.model.stored import VERSION, Recovery
from backstop_reconciler.recovery import survival
from backstop_reconciler.recovery.affected import Hit
from backstop_reconciler.schedulers.kueue import closing
from backstop_reconciler.schedulers.kueue.holds import hold_changes
from backstop_reconciler.schedulers.kueue.outlook import Mover, Outlook
from backstop_reconciler.schedulers.kueue.routing.routes import Route, Way
from backstop_reconciler.schedulers.kueue.view import View

HOUR = 3600
MAX_REMEMBERED_PODS = 64


@dataclass(frozen=True, slots=True)
class Progress:
    steps: Steps = ()
    notices: tuple[Notice, ...] = ()
    keeps_earmark: bool = False


def recent_requeues(view: View, workload: Workload, replaced_by: str) -> tuple[float, ...]:
    own = workload.recovery.requeues if workload.recovery else ()
    forerunners = view.snapshot.state.requeues.get(replaced_by, {})
    times = (*own, *(at for uid, at in forerunners.items() if uid != workload.uid))
    return tuple(at for at in times if view.now - at < HOUR)


def advance(
    view: View, mover: Mover, outlook: Outlook, parked: Sequence[Workload], earmark: Workload | None
) -> Progress:
    workload, route = mover.workload, outlook.routes[mover.workload.uid]
    waiting = _waiting(view, workload, outlook, route) if route.way in (Way.QUEUE, Way.WAIT) else ()
    if route.way == Way.PARK:
        steps = (*_earmark(view, workload, route, earmark), *_park(view, mover, route, outlook))
        return Progress(steps, keeps_earmark=True)
    if mover.hit:
        return Progress(tuple(_deactivate(view, mover, route, outlook)))
    if workload.active:
        stop = tuple(_deactivate(view, mover, route, outlook)) if route.way == Way.WAIT and not workload.queue else ()
        return Progress(stop or tuple(_time_preemption(view, workload, route)), waiting)
    if not closing.has_stopped(workload) or route.way == Way.WAIT or route.yields:
        return Progress(notices=waiting, keeps_earmark=route.way == Way.KUEUE)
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
    """Nothing is written in the first seconds, in which Kueue nearly always acts."""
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
    """A hold of the job's own size, which keeps the backlog off each piece of quota as it is freed."""
    queue = view.queue_of(workload)
    assert queue
    if not existing:
        usage = {what: amount for what, amount in route.verdict.usage.items() if what.resource != "pods"}
        name = hold_changes.free_name(view, "earmark", workload.uid)
        yield AddHold(name, Hold(queue.name, usage, workload.uid), queue.spec, f"kept for {workload.ref}")
    elif not existing.running:
        yield AdmitHold(existing, queue.spec)


def _opened(view: View, hit: Hit, outlook: Outlook) -> Recovery:
    workload, now = hit.workload, round(view.now, 3)
    replaced_by = survival.assess(view, workload).replaced_by
    before = workload.recovery or Recovery(VERSION, "done")
    # A second try, or a second failure, goes on within the deadlines of the first.
    base = before if before.phase == "queued" else Recovery(VERSION, "done", since=now)
    # Holds stay beside the job for as long as an earlier node of its own is lost.
    still_lost = (node for node in before.nodes if any(node in pool.lost for pool in outlook.pools))
    return replace(
        base,
        cause=hit.cause,
        nodes=tuple(dict.fromkeys((*hit.nodes, *base.nodes, *still_lost)))[:MAX_REMEMBERED_PODS],
        pods=tuple(pod.uid for pod in hit.pods[:MAX_REMEMBERED_PODS]),
        requeues=(*recent_requeues(view, workload, replaced_by), now),
        usage=tuple((*what, amount) for what, amount in sorted(workload.usage.items())),
        charges=workload.charges,
        disposable=bool(replaced_by),
    )


def _deactivate(view: View, mover: Mover, route: Route, outlook: Outlook) -> Iterator[Action]:
    workload, hit, now = mover.workload, mover.hit, round(view.now, 3)
    recovery = _opened(view, hit, outlook) if hit else workload.recovery
    assert recovery
    if workload.active:
        recovery = replace(recovery, phase="requeuing", phase_since=now, preemption_due=0)
    if route.way == Way.PARK:
        since, rounds = recovery.parking_since or now, recovery.parking_rounds + 1
        recovery = replace(recovery, parking_since=since, parking_rounds=rounds)
    notices: tuple[Notice, ...] = ()
    if hit:
        yield from _marks(view, workload, hit.cause)
        role = "guaranteed" if outlook.guarantors.of(workload) else "borrowing"
        notices = tell(workload, "Requeued", f"{hit.cause}. This {role} job is requeued: {intent(route)}", now)
    elif route.way == Way.PARK:
        notices = tell(workload, "MakingRoom", intent(route), now)
    yield Advance(workload, recovery, False if workload.active else None, notices)


def intent(route: Route) -> str:
    victims = route.verdict.victims
    named = listed(str(victim.ref) for victim in victims)
    if route.way == Way.PARK:
        return f"{route.why}, so room is made by parking {counted(len(victims), 'borrower')} ({named})"
    if route.way == Way.KUEUE:
        return f"Kueue will preempt {named} for it" if victims else "Kueue will place it on healthy nodes"
    return f"it must wait, since {route.why}"


def _park(view: View, mover: Mover, route: Route, outlook: Outlook) -> Iterator[Action]:
    workload, now = mover.workload, round(view.now, 3)
    yield from _deactivate(view, mover, route, outlook)
    cause = mover.hit.cause if mover.hit else workload.recovery.cause if workload.recovery else ""
    for borrower in route.verdict.victims:
        message = (
            f"Parked, since it runs on borrowed quota that the guaranteed job {workload.ref} needs back. "
            f"It returns to the queue once that job is placed. {cause}"
        )
        recovery = Recovery(
            VERSION,
            "parked",
            since=now,
            phase_since=now,
            cause=cause,
            requeues=borrower.recovery.requeues if borrower.recovery else (),
            disposable=bool(survival.assess(view, borrower).replaced_by),
            parked_for=workload.uid,
        )
        yield from _marks(view, borrower, f"Making room for {workload.ref}")
        yield Advance(borrower, recovery, False, tell(borrower, "Parked", message, now))


def _waiting(view: View, workload: Workload, outlook: Outlook, route: Route) -> tuple[Notice, ...]:
    needs = view.gpu_usage(view.claim(workload))
    pools = [p for p in outlook.pools if any(w.resource == p.resource and w.flavor in p.flavors for w in needs)]
    asked = " and ".join(f"{amount} {what.resource}" for what, amount in needs.items())
    where = "stays inactive, so that no one is preempted in vain" if route.way == Way.WAIT else "waits in the queue"
    message = "; ".join([f"It needs {asked or 'room'}", *map(str, pools)]) + f". It {where}: {route.why}"
    key = (workload.recovery and workload.recovery.since, route.way.name, [pool.usable for pool in pools])
    return tell(workload, "WaitingForCapacity", message, key)
