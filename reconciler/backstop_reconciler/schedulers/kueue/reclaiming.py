"""Kueue's part of a plan: holds, requeues, parking, and the node-fit check."""

import dataclasses
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from backstop_reconciler.fleet import losses
from backstop_reconciler.model import Workload
from backstop_reconciler.model.actions import Advance, Delete, Plan, Steps
from backstop_reconciler.model.stored import State
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.recovery import affected, refusals, survival
from backstop_reconciler.schedulers.kueue import choosing, closing, node_fit, recovering, reporting
from backstop_reconciler.schedulers.kueue.holds import hold_changes
from backstop_reconciler.schedulers.kueue.outlook import Outlook, RecoveringJob
from backstop_reconciler.schedulers.kueue.view import View


def plan(whole: ClusterView, lost: Mapping[str, losses.Loss], breaker_open: bool, state: State) -> tuple[Plan, State]:
    view, snapshot = View.of(whole), whole.snapshot
    requeues = {
        owner: recent
        for owner, times in state.requeues.items()
        if (recent := {uid: at for uid, at in times.items() if view.now - at < refusals.HOUR})
    }
    state = replace(state, requeues=requeues, unheld_since=None)
    busy = (
        bool(lost or view.holds)
        or any(workload.in_recovery for workload in view.unusual)
        or any(local.ours for local in snapshot.local_queues)
        or any(queue.ours for queue in snapshot.queues)
    )
    result, state = _recover(view, lost, breaker_open, state) if busy else (Plan(), state)
    taken = {action.workload.uid for action in result.actions if isinstance(action, Advance)}
    gating = tuple((action,) for action in node_fit.actions(view, lost, taken, breaker_open))
    needs_timer = busy or any(node_fit.concerns(view, workload) for workload in view.unusual)
    return dataclasses.replace(result, steps=result.steps + gating, needs_timer=needs_timer), state


def deadlines(whole: ClusterView, state: State) -> tuple[Plan, State]:
    view = View.of(whole)
    endings = closing.endings(view, (), halted=False)
    view = view.after(endings.values())
    going = _in_recovery(view)
    uids = {workload.uid for workload in going}
    earmarks = ((Delete(w.ref),) for w in view.holds if w.hold and w.hold.earmark_for not in ("", *uids))
    unparking = _unpark(view, (w for w in going if w.parked), uids)
    return Plan(steps=(*earmarks, *((step,) for step in endings.values()), *unparking)), state


def _in_recovery(view: View) -> list[Workload]:
    """Leaves out the Workloads that our deactivation deletes, and those in a phase that we do not know."""
    found = (w for w in view.unusual if w.in_recovery and not w.deleting)
    return [w for w in found if w.recovery and w.recovery.has_known_phase and not w.recovery.disposable]


def _recover(view: View, lost: Mapping[str, losses.Loss], breaker_open: bool, state: State) -> tuple[Plan, State]:
    observes = view.settings.mode == "observe"
    halted = breaker_open or observes
    hits = affected.broken(view, lost)
    endings = closing.endings(view, hits.keys(), halted)
    view = view.after(endings.values())
    going = _in_recovery(view)
    parked = [w for w in going if w.parked]
    held_up = {w.uid: closing.held_up(view, w) for w in going}
    underway = [w for w in going if not w.parked and not w.running and not held_up[w.uid]]
    moving, survey, notices = choosing.choose(view, lost, hits, underway, breaker_open)
    notices += [notice for told in held_up.values() for notice in told]
    notices += reporting.kept_waiting(view, survey, moving.keys())
    holds = hold_changes.changes(view, survey.holds, survey.pools)

    steps: list[Steps] = []
    after_holds: list[Steps] = []
    earmarks = {w.hold.earmark_for: w for w in view.holds if w.hold and w.hold.earmark_for and not w.deleting}
    kept = set()
    for uid, mover in moving.items():
        earmark = earmarks.get(uid)
        if uid in endings or (halted and not mover.hit) or (earmark and hold_changes.is_evicted(earmark)):
            continue
        flavors = {what.flavor for what in (*view.claim(mover.workload), *survey.routes[uid].verdict.usage)}
        progress = recovering.Progress(keeps_earmark=True)
        if flavors.isdisjoint(holds.delayed):
            its_parked = [w for w in parked if w.recovery and w.recovery.parked_for == uid]
            progress = recovering.advance(view, mover, survey, its_parked, earmark)
        # Kueue does what was forecast only once the holds are as they should be.
        (steps if flavors.isdisjoint(holds.unsettled) else after_holds).append(progress.steps)
        notices += progress.notices
        if earmark and progress.keeps_earmark:
            kept.add(earmark.uid)
    steps += [(Delete(w.ref),) for w in view.holds if w.hold and w.hold.earmark_for and w.uid not in kept]
    steps += [(endings[uid],) for uid in sorted(endings.keys() - survey.parked)]
    steps += _unpark(view, parked, set() if halted else _served(going, moving, survey))

    unheld_since, removals = hold_changes.idle_queues(view, bool(survey.holds))
    result = Plan(holds.steps, tuple(filter(None, after_holds)), (*filter(None, steps), *removals), tuple(notices))
    result = dataclasses.replace(result, routes=survey.routes, pools=tuple(survey.pools))
    requeues = state.requeues if observes else _note_disposals(view, result, state)
    return result, replace(state, requeues=requeues, evicted_holds=holds.backoffs, unheld_since=unheld_since)


def _served(going: Iterable[Workload], moving: Mapping[str, RecoveringJob], survey: Outlook) -> set[str]:
    """The UIDs of the jobs that have room, or are about to get it. Their borrowers stay parked."""
    landing = {w.uid for w in going if w.requeued and w.running and w.uid not in moving}
    return landing | {uid for uid, route in survey.routes.items() if route.has_room}


def _unpark(view: View, parked: Iterable[Workload], served: set[str]) -> list[Steps]:
    found = (closing.unpark(view, w, w.recovery.parked_for in served) for w in parked if w.recovery)
    return [(step,) for step in found if step]


def _note_disposals(view: View, result: Plan, state: State) -> dict[str, dict[str, float]]:
    """Counts requeues in our state for Workloads that a requeue deletes, since their annotation goes with them."""
    requeues = dict(state.requeues)
    for action in result.actions:
        if isinstance(action, Advance) and action.recovery.disposable and action.recovery.is_requeuing:
            owner = survival.assess(view, action.workload).replaced_by
            requeues[owner] = {action.workload.uid: round(view.now, 3), **requeues.get(owner, {})}
    return requeues
