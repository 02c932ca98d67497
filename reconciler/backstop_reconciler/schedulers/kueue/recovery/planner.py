"""Kueue's part of a plan: holds, requeues, parking, and the node-fit check."""

import dataclasses
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from backstop_reconciler.fleet import losses
from backstop_reconciler.model.actions import Advance, Delete, Evict, Plan, Steps
from backstop_reconciler.model.downtime import DownJob
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.stored import State
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.recovery import affected_jobs, downtime, eligibility, stuck_pods, survival, suspects
from backstop_reconciler.recovery.affected_jobs import AffectedJob
from backstop_reconciler.schedulers.kueue import node_fit, projection
from backstop_reconciler.schedulers.kueue.guarantee import Guarantors
from backstop_reconciler.schedulers.kueue.holds import diff
from backstop_reconciler.schedulers.kueue.recovery import absent_nodes, events, reservations, selection, write_order
from backstop_reconciler.schedulers.kueue.recovery import endings as recovery_endings
from backstop_reconciler.schedulers.kueue.recovery.allocation import Allocation, RecoveringJob
from backstop_reconciler.schedulers.kueue.recovery.reservations import SURPLUS
from backstop_reconciler.schedulers.kueue.view import View


def plan(cluster: ClusterView, lost: Mapping[str, losses.Loss], breaker_open: bool, state: State) -> tuple[Plan, State]:
    view, snapshot = View.of(cluster), cluster.snapshot
    requeues = {
        owner: recent
        for owner, times in state.requeues.items()
        if (recent := {uid: at for uid, at in times.items() if view.now - at < eligibility.HOUR})
    }
    state = replace(state, requeues=requeues, unheld_since=None)
    lost = absent_nodes.with_missed(view, lost, state.gaps)
    busy = (
        bool(lost or view.holds)
        or any(workload.in_recovery or downtime.is_down(workload) for workload in view.tracked_workloads)
        or any(local.ours for local in snapshot.local_queues)
        or any(queue.ours for queue in snapshot.queues)
    )
    result, state = _recover(view, lost, breaker_open, state) if busy else (Plan(), state)
    taken = {action.workload.uid for action in result.actions if isinstance(action, Advance | Evict)}
    gating = tuple((action,) for action in node_fit.actions(view, lost, taken, breaker_open))
    needs_timer = busy or any(node_fit.concerns(view, workload) for workload in view.tracked_workloads)
    return dataclasses.replace(result, steps=result.steps + gating, needs_timer=needs_timer), state


def deadlines(cluster: ClusterView, state: State) -> tuple[Plan, State]:
    view = View.of(cluster)
    endings = recovery_endings.endings(view, (), halted=False)
    view = view.after(endings.values())
    going = _in_recovery(view)
    uids = {workload.uid for workload in going}
    earmarks = ((Delete(w.ref),) for w in view.holds if w.hold and w.hold.earmark_for not in ("", *uids))
    unparking = _unpark(view, (w for w in going if w.parked), uids)
    return Plan(steps=(*earmarks, *((step,) for step in endings.values()), *unparking)), state


def _in_recovery(view: View) -> list[Workload]:
    """Leaves out the Workloads that our deactivation deletes, and those in a phase that we do not know."""
    found = (w for w in view.tracked_workloads if w.in_recovery and not w.deleting)
    return [w for w in found if w.recovery and w.recovery.has_known_phase and not w.recovery.disposable]


def _recover(view: View, lost: Mapping[str, losses.Loss], breaker_open: bool, state: State) -> tuple[Plan, State]:
    halted = breaker_open or view.observes
    affected_by_uid = affected_jobs.broken(view, lost)
    strikes = suspects.judged(
        view, lost, affected_by_uid.values(), state.strikes, lambda job: not _guarantors(view, [job]).of(job)
    )
    endings = recovery_endings.endings(view, affected_by_uid.keys(), halted)
    notices = [*events.preempted(view), *suspects.named(view, affected_by_uid.values())]
    view = view.after(endings.values())
    going = _in_recovery(view)
    parked = [w for w in going if w.parked]
    held_up = {w.uid: recovery_endings.held_up(view, w) for w in going}
    underway = [w for w in going if not w.parked and _is_leaving(view, w) and not held_up[w.uid]]
    moving, allocated, left_alone, stranded = selection.choose(view, lost, affected_by_uid, underway, breaker_open)
    notices += [*left_alone, *(notice for told in held_up.values() for notice in told)]
    notices += events.kept_waiting(view, allocated, moving.keys())
    notices += events.carriers(view, allocated.pools)
    kept = {} if halted else reservations.wanted(view, allocated, moving, going, lost)
    trees = diff.by_tree(view, allocated.holds, allocated.pools), diff.by_tree(view, kept, (), SURPLUS)

    acting = {uid: job for uid, job in moving.items() if uid not in endings and (job.affected or not halted)}
    probe = None if view.observes else write_order.probe(view, acting.values())
    result = write_order.in_order(
        view, acting, allocated, parked, [entry for tree in trees for entry in tree.items()], bool(probe)
    )
    notices += events.refused_writes(view, acting.values(), result)
    steps: list[Steps] = [(endings[uid],) for uid in sorted(endings.keys() - allocated.parked)]
    served = set() if halted else _served((w for w in going if not held_up[w.uid]), moving, allocated)
    steps += _unpark(view, parked, served)
    steps += () if breaker_open else stuck_pods.abandon(view, lost)
    unheld_since, removals = diff.idle_queues(view, bool(allocated.holds or kept))
    result = result.joined(
        Plan(
            steps=(*steps, *removals, *write_order.wake_held_back(going, result)),
            labelling=tuple(diff.renamings(view, allocated.pools, {action.target for action in result.actions})),
            notices=tuple(notices),
            routes=allocated.routes,
            pools=tuple(allocated.pools),
            probe=probe,
        )
    )
    result = dataclasses.replace(result, down=_down(view, (*affected_by_uid.values(), *stranded), result))
    requeues = state.requeues if view.observes else _note_disposals(view, result, state)
    backoffs = diff.backoffs_of(view, (changes for tree in trees for changes in tree.values()))
    return result, replace(state, requeues=requeues, evicted_holds=backoffs, unheld_since=unheld_since, strikes=strikes)


def _down(view: View, affected_by_uid: Iterable[AffectedJob], result: Plan) -> tuple[DownJob, ...]:
    broken = (
        downtime.of_hit(view, h.workload.uid, h, view.gpu_count(h.workload)) for h in affected_by_uid if not h.healthy
    )
    jobs = downtime.explained((*downtime.recovering_workloads(view), *broken), result.notices, result.routes)
    if not jobs:
        return ()
    guarantors = _guarantors(view, (view.workloads[job.uid] for job in jobs))
    return tuple(dataclasses.replace(job, guaranteed=bool(guarantors.of(view.workloads[job.uid]))) for job in jobs)


def _guarantors(view: View, asked_about: Iterable[Workload]) -> Guarantors:
    leaving = projection.leavers(view)
    returning = [w for w in asked_about if w.uid in leaving or not w.has_quota]
    return Guarantors(view, projection.ledger(view, leaving), returning)


def _is_leaving(view: View, workload: Workload) -> bool:
    """It may have opted out since its record was written."""
    due = workload.awaits_eviction or workload.replacing
    return not workload.running or (due and not survival.assess(view, workload).code)


def _served(going: Iterable[Workload], moving: Mapping[str, RecoveringJob], allocated: Allocation) -> set[str]:
    """The UIDs of the jobs that have room, or are about to get it. Their borrowers stay parked."""
    landing = {w.uid for w in going if w.requeued and w.running and w.uid not in moving}
    return landing | {uid for uid, route in allocated.routes.items() if route.has_room}


def _unpark(view: View, parked: Iterable[Workload], served: set[str]) -> list[Steps]:
    found = (recovery_endings.unpark(view, w, w.recovery.parked_for in served) for w in parked if w.recovery)
    return [(step,) for step in found if step]


def _note_disposals(view: View, result: Plan, state: State) -> dict[str, dict[str, float]]:
    """Counts requeues in our state for Workloads that a requeue deletes, since their annotation goes with them."""
    requeues = dict(state.requeues)
    for action in result.actions:
        if not (isinstance(action, Advance) and action.recovery.disposable and action.recovery.is_requeuing):
            continue
        if round(view.now, 3) in action.recovery.requeues:
            owner = survival.of_eviction(view, action.workload).replaced_by
            requeues[owner] = {action.workload.uid: round(view.now, 3), **requeues.get(owner, {})}
    return requeues
