"""The admission check gpu-backstop/node-fit: Ready only when every pod fits on healthy nodes.

Retry cannot turn a Workload back: with no delay Kueue reserves for it again at once, and with one it keeps
the quota. So we deactivate it, and reactivate it when it would fit.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from msgspec.structs import replace

from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model.actions import Action, ActivateCheck, Advance, Answer, SetUnfit, job_events
from backstop_reconciler.model.decisions import Way
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.stored import VERSION, Unfit
from backstop_reconciler.placement import fit
from backstop_reconciler.recovery import machine, survival
from backstop_reconciler.schedulers.kueue import projection
from backstop_reconciler.schedulers.kueue.guarantee import Guarantors
from backstop_reconciler.schedulers.kueue.router import Router
from backstop_reconciler.schedulers.kueue.view import View

ARRIVAL_SECONDS = 120
"""How long room is kept for a Workload that was passed or let in, and whose pods have yet to appear."""
MAX_BACKOFF = 600
FORGIVEN_AFTER = 3600
TERMINATING = "Waiting for terminating pods to leave the nodes"


def asks(view: View, workload: Workload) -> bool:
    return workload.running and any(c.state == "Pending" and c.name in view.our_checks for c in workload.checks)


def concerns(view: View, workload: Workload) -> bool:
    return asks(view, workload) or bool(workload.unfit and workload.unfit.waiting)


def actions(view: View, losses: Mapping[str, Loss], busy: Collection[str], breaker_open: bool) -> Iterator[Action]:
    """`busy` has the UIDs of the Workloads that a recovery writes to in the same plan."""
    yield from (ActivateCheck(check.ref) for check in view.kueue.checks if check.ours and not check.active)
    unusual = sorted((w for w in view.tracked_workloads if w.uid not in busy), key=lambda w: not w.requeued)
    asking = [w for w in unusual if asks(view, w)]
    turned_back = [w for w in unusual if w.unfit and w.unfit.waiting and not w.over]
    if asking or turned_back:
        gate = _Gate(
            view, losses, {w.uid for w in view.tracked_workloads if asks(view, w) and not w.admitted}, breaker_open
        )
        yield from filter(None, map(gate.answer, asking))
        yield from gate.let_in(turned_back)


class _Gate:
    def __init__(self, view: View, losses: Mapping[str, Loss], asking: Collection[str], breaker_open: bool) -> None:
        self._view, self._leaving, self._breaker_open = view, projection.leavers(view), breaker_open
        self._later, self._now = (
            projection.room(view, losses, {*self._leaving, *asking}, now) for now in (False, True)
        )
        for workload in self._arriving(asking):
            for room in (self._later, self._now):
                for shape in self._podless(workload):
                    room.seat(workload.uid, shape)

    def _arriving(self, asking: Collection[str]) -> Iterator[Workload]:
        view, since = self._view, self._view.now - ARRIVAL_SECONDS
        for roster in view.index.queue_members.values():
            for w in roster.members:
                passed = w.checks and any(c.name in view.our_checks and c.since > since for c in w.checks)
                recent = passed or w.reserved_at > since or not w.admitted
                # The room already has recovering jobs in it.
                if recent and w.running and w.uid not in asking and not w.requeued:
                    yield w

    def _podless(self, workload: Workload) -> Iterator[fit.Shape]:
        """The job's pods that do not exist yet. Webhooks add to requests, so pods are matched by their GPUs."""
        view = self._view
        made = Counter(
            frozenset(view.gpus(p.requests).items()) for p in view.pods_of[workload.uid] if p.state == "live"
        )
        for shape in fit.admitted_gang(workload, view.flavors):
            key = frozenset(view.gpus(shape.requests).items())
            existing = min(shape.count, made[key])
            made[key] -= existing
            if existing < shape.count:
                yield shape.times(shape.count - existing)

    def answer(self, workload: Workload) -> Action | None:
        view, shapes = self._view, fit.admitted_gang(workload, self._view.flavors)
        if workload.admitted:
            return self._say(workload, "Ready", "It was running before this check was added")
        if survival.assess(view, workload).code == "OptedOut":
            return self._say(workload, "Ready", "It has opted out")
        later, now = self._later.fork(), self._now.fork()
        fits = later.seat_all(workload.uid, shapes)
        if fits and now.seat_all(workload.uid, shapes):
            self._later, self._now = later, now
            unknown = next((f", not counting {s.placement.unknown}" for s in shapes if s.placement.unknown), "")
            return self._say(workload, "Ready", f"Every pod fits on healthy nodes{unknown}")
        why = "terminating pods did not leave in time" if fits else fit.why_not(self._later, shapes)
        if view.settings.mode == "observe":
            would = () if fits else job_events(workload, "WouldTurnBack", f"Observe mode, so it is passed, but {why}")
            return Answer(workload, self._ours(workload), "Ready", "Observe mode", notices=would)
        if fits and view.now - workload.reserved_at <= view.settings.recovery.max_park:
            self._later = later
            return self._say(workload, "Pending", TERMINATING)
        if self._would_resume_too_soon(workload):
            return self._say(workload, "Pending", TERMINATING)
        return self._turn_back(workload, why)

    def _would_resume_too_soon(self, workload: Workload) -> bool:
        """Whether its quota could go back to a job that was preempted for it, and whose killed pods still linger."""
        view, queue = self._view, self._view.queue_of(workload)
        if not queue or view.now - workload.reserved_at > view.settings.recovery.eviction_timeout:
            return False
        waiting = (other for near in queue.root.queues() for other in view.pending_in(near.name))
        return any(other.evicted_at is not None and survival.lingering(view, other) for other in waiting)

    def _turn_back(self, workload: Workload, why: str) -> Action | None:
        view, now, recovery = self._view, round(self._view.now, 3), workload.recovery
        if recovery and recovery.is_queued:
            # Stop it again, so that its recovery can make room.
            due = not self._breaker_open and now - recovery.phase_since >= view.settings.recovery.stranded_for
            return Advance(workload, machine.stop_again(recovery, now), False) if due else None
        if workload.owners and all(owner.kind == "Pod" for owner in workload.owners):
            message = "Its pods fit no healthy nodes. It keeps its quota, since giving that up would delete them"
            return self._say(workload, "Pending", message)
        before = workload.unfit
        count = before.count + 1 if before and now - before.since < FORGIVEN_AFTER else 1
        message = f"Not admitted, since {why}. It is inactive, and holds no quota, until there is room"
        return SetUnfit(
            workload,
            Unfit(VERSION, True, now, count, why, workload.charges, unread=before.unread if before else ""),
            False,
            notices=job_events(workload, "NoNodeFits", message, now),
        )

    def _ours(self, workload: Workload) -> tuple[str, ...]:
        return tuple(check.name for check in workload.checks if check.name in self._view.our_checks)

    def _say(self, workload: Workload, state: str, message: str) -> Answer | None:
        ours = self._ours(workload)
        said = all((check.state, check.message) == (state, message) for check in workload.checks if check.name in ours)
        return None if said else Answer(workload, ours, state, message)

    def let_in(self, turned_back: Collection[Workload]) -> Iterator[SetUnfit]:
        view = self._view
        ledger = projection.ledger(view, self._leaving, holds=[hold for hold in view.holds if hold.running])
        router = Router(view, ledger, self._later.fork(), Guarantors(view, ledger), ())
        for w in view.tracked_workloads:
            if w.pending and w.unfit and not w.unfit.waiting and view.now - w.unfit.since < ARRIVAL_SECONDS:
                router.route(w, may_park=False)
        for workload in turned_back:
            assert workload.unfit
            over = replace(workload.unfit, waiting=False, since=round(view.now, 3))
            queue = view.queue_of(workload)
            checked = queue and not view.our_checks.isdisjoint(queue.spec.checks) and view.settings.mode == "enforce"
            rested = view.now - workload.unfit.since >= min(1 << min(workload.unfit.count - 1, 16), MAX_BACKOFF)
            if workload.active or workload.deactivated_by_others:
                yield SetUnfit(workload, over, None)
            elif not checked:
                yield SetUnfit(workload, over, True)
            elif workload.has_stopped and rested and router.route(workload, False).way == Way.KUEUE:
                notices = job_events(
                    workload, "RoomFound", "Its pods now fit, so it is back in the queue", over.since, False
                )
                yield SetUnfit(workload, over, True, notices=notices)
