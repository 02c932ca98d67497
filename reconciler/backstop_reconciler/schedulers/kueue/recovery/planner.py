"""Kueue's part of a plan: holds, requeues, parking, and the node-fit check."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from msgspec.structs import replace

from backstop_reconciler.fleet import losses, maintenance
from backstop_reconciler.model.actions import Advance, Delete, Evict, Plan, Steps
from backstop_reconciler.model.decisions import Decision, Obstacle
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.stored import State
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.recovery import (
    affected_jobs,
    downtime,
    eligibility,
    planned_moves,
    stuck_pods,
    survival,
    suspects,
    symptoms,
)
from backstop_reconciler.schedulers.kueue import node_fit
from backstop_reconciler.schedulers.kueue.guarantee import Guarantors
from backstop_reconciler.schedulers.kueue.holds import diff
from backstop_reconciler.schedulers.kueue.recovery import (
    absent_nodes,
    endings,
    events,
    reservations,
    room_first,
    stages,
    write_order,
)
from backstop_reconciler.schedulers.kueue.recovery.allocation import Allocation
from backstop_reconciler.schedulers.kueue.recovery.moves import RecoveringJob
from backstop_reconciler.schedulers.kueue.recovery.selection import Selection
from backstop_reconciler.schedulers.kueue.recovery.situation import Situation
from backstop_reconciler.schedulers.kueue.view import View


def plan(cluster: ClusterView, lost: Mapping[str, losses.Loss], breaker_open: bool, state: State) -> tuple[Plan, State]:
    view = View.of(cluster)
    requeues = {
        owner: recent
        for owner, times in state.requeues.items()
        if (recent := {uid: at for uid, at in times.items() if view.now - at < eligibility.HOUR})
    }
    state = replace(state, requeues=requeues, unheld_since=None, making_room={}, moving_services={})
    lost = absent_nodes.with_missed(view, lost, state.gaps)
    busy = (
        bool(lost or symptoms.beside(view, {}) or view.holds or view.node_index.where(maintenance.has_record))
        or any(workload.in_recovery or downtime.is_down(workload) for workload in view.tracked_workloads)
        or any(local.ours for local in view.kueue.local_queues)
        or any(queue.ours for queue in view.kueue.queues)
    )
    result, state = _recover(view, lost, breaker_open, state) if busy else (Plan(), state)
    taken = {action.workload.uid for action in result.actions if isinstance(action, Advance | Evict)}
    gating = tuple((action,) for action in node_fit.actions(view, lost, taken, breaker_open))
    needs_timer = busy or any(node_fit.concerns(view, workload) for workload in view.tracked_workloads)
    return dataclasses.replace(result, steps=result.steps + gating, needs_timer=needs_timer), state


def deadlines(cluster: ClusterView, state: State) -> tuple[Plan, State]:
    view = View.of(cluster)
    ending = endings.endings(view, (), halted=False)
    view = view.after(ending.values())
    uids = {workload.uid for workload in view.open_recoveries}
    releases = ((Delete(w.ref),) for w in view.holds if w.hold and w.hold.earmark_for not in ("", *uids))
    return Plan(steps=(*releases, *((step,) for step in ending.values()), *endings.unpark(view, uids))), state


def _recover(view: View, lost: Mapping[str, losses.Loss], breaker_open: bool, state: State) -> tuple[Plan, State]:
    halted = breaker_open or view.observes
    broken = symptoms.beside(view, affected_jobs.broken(view, lost))
    strikes = suspects.judged(view, lost, broken.values(), state.strikes, lambda w: not Guarantors.now(view, [w]).of(w))
    notices = [*events.preempted(view), *suspects.named(view, broken.values())]

    # 1. Recoveries that are over end.
    ending = endings.endings(view, broken.keys(), halted)
    view = view.after(ending.values())
    held_up = {w.uid: obstacle for w in view.open_recoveries if (obstacle := endings.held_up(view, w))}

    # 2. The jobs to move are selected, and room is allocated to them.
    underway = [w for w in view.open_recoveries if _is_leaving(view, w) and w.uid not in held_up]
    selection = Selection(view, lost, planned_moves.beside(view, broken), underway, breaker_open)
    allocated, jobs = selection.allocate(), selection.jobs

    # 3. Each job's stage says what is reserved for it, and what is written next.
    acting = [jobs[uid] for uid in allocated.routes if uid not in ending and (jobs[uid].affected or not halted)]
    situations = _situations(view, allocated, acting, selection.planned.running_on)
    staged = list(stages.assign(situations))
    wanted = list(diff.at_places(allocated.holds, diff.Purpose.LOST_GPUS, allocated.pools))
    if not halted:
        wanted += reservations.wanted(view, lost, allocated, selection.jobs, staged)
    result = write_order.in_order(view, staged, wanted)

    # 4. Borrowers return, and what is left over is tidied up.
    unheld_since, removals = diff.idle_queues(view, bool(wanted))
    steps: list[Steps] = [(ending[uid],) for uid in sorted(ending.keys() - allocated.parked)]
    steps += endings.unpark(view, set() if halted else _served(view, allocated) - held_up.keys())
    if not breaker_open:
        steps += stuck_pods.abandon(view, lost)
    steps += (*removals, *write_order.wake_forgotten(view, result))

    # 5. The plan says what it has decided for each job.
    refused = write_order.refused_writes(view, (job.workload for job in acting), result)
    obstacles = selection.obstacles | held_up | dict(refused)
    rest = Plan(
        steps=tuple(steps),
        labelling=tuple(diff.renamings(view, allocated.pools, result)),
        notices=(*notices, *events.of_allocation(view, allocated, situations), *events.of_parked(view, held_up)),
        decisions=_decisions(view, selection, allocated, situations, obstacles),
        pools=tuple(allocated.pools),
    )
    requeues, backoffs = _with_disposals(view, result, state), diff.backoffs_of(view)
    state = replace(state, requeues=requeues, evicted_holds=backoffs, unheld_since=unheld_since, strikes=strikes)
    return result.joined(rest), room_first.remembered(view, state, result, selection.planned)


def _situations(
    view: View, allocated: Allocation, jobs: Iterable[RecoveringJob], runs_on: Collection[str]
) -> list[Situation]:
    parked: dict[str, list[Workload]] = defaultdict(list)
    for workload in view.open_recoveries:
        parked[workload.recovery.parked_for if workload.recovery else ""].append(workload)
    reserved_for = {w.hold.earmark_for for w in view.holds if w.hold and not w.deleting}
    lost_nodes = {node for pool in allocated.pools for node in pool.lost}
    return [
        Situation(
            view,
            job,
            allocated.routes[job.workload.uid],
            bool(allocated.guarantors.of(job.workload)),
            parked[job.workload.uid],
            job.workload.uid in reserved_for,
            lost_nodes,
            job.workload.uid in runs_on,
        )
        for job in jobs
    ]


def _decisions(
    view: View,
    selection: Selection,
    allocated: Allocation,
    situations: Iterable[Situation],
    obstacles: Mapping[str, Obstacle],
) -> dict[str, Decision]:
    bare = {
        uid: downtime.of_affected(view, uid, job, view.gpu_count(job.workload))
        for uid, job in selection.affected.items()
    }
    bare |= downtime.of_workloads(view)
    if not bare:
        return {}
    guarantors = Guarantors.now(view, map(view.workloads.__getitem__, bare))
    announced = {s.workload.uid: events.announcement(s)[1] for s in situations if s.job.affected}
    return {
        uid: dataclasses.replace(
            decision,
            guaranteed=bool(guarantors.of(view.workloads[uid])),
            route=allocated.routes.get(uid),
            announcement=announced.get(uid, ""),
            obstacle=obstacles.get(uid),
        )
        for uid, decision in bare.items()
    }


def _is_leaving(view: View, workload: Workload) -> bool:
    """Whether the job is out for its own fault, or about to be. It may have opted out since its record was written."""
    is_due = workload.awaits_eviction or workload.replacing
    return not workload.parked and (not workload.running or (is_due and not survival.assess(view, workload).code))


def _served(view: View, allocated: Allocation) -> set[str]:
    """The UIDs of the jobs that have room, or are about to get it. Their borrowers stay parked."""
    landing = {w.uid for w in view.open_recoveries if w.requeued and w.running and w.uid not in allocated.routes}
    landing.update(w.uid for w in view.tracked_workloads if _awaits_its_successor(view, w))
    return landing | {uid for uid, route in allocated.routes.items() if route.has_room}


def _awaits_its_successor(view: View, workload: Workload) -> bool:
    """A Deployment's new pod takes a moment to reach its queue, and a borrower must not get there first."""
    record = workload.recovery
    return bool(record and record.disposable and view.now - record.since < view.settings.recovery.stranded_for)


def _with_disposals(view: View, result: Plan, state: State) -> dict[str, dict[str, float]]:
    """Counts requeues in our state for Workloads that a requeue deletes, since their annotation goes with them."""
    requeues = dict(state.requeues)
    for action in (action for action in result.actions if isinstance(action, Advance) and not view.observes):
        record = action.recovery
        if record.disposable and record.is_requeuing and round(view.now, 3) in record.requeues:
            owner = survival.of_eviction(view, action.workload).replaced_by
            requeues[owner] = {action.workload.uid: round(view.now, 3), **requeues.get(owner, {})}
    return requeues
