"""Puts the writes of all recoveries in order: holds before evictions, and evictions only once that is safe."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Sequence

from backstop_reconciler.model.actions import AddHold, Plan, Probe, Steps, Wake, job_events
from backstop_reconciler.model.decisions import Obstacle
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.stored import HOLDS
from backstop_reconciler.schedulers.kueue.holds import diff
from backstop_reconciler.schedulers.kueue.recovery import stages, steps
from backstop_reconciler.schedulers.kueue.recovery.situation import Situation
from backstop_reconciler.schedulers.kueue.view import View


def in_order(view: View, staged: Sequence[tuple[Situation, stages.Stage]], wanted: Collection[diff.WantedHold]) -> Plan:
    """Kueue does what was forecast only once the holds are as they should be, so a job's steps wait for those."""
    # The changes to a job's own reservation are among its steps, where the table of stages puts them.
    in_own_steps = {target.hold.earmark_for for target in wanted} - {"", diff.SURPLUS}
    in_own_steps |= {
        situation.workload.uid for situation, stage in staged if steps.release in stages.STAGES[stage].steps
    }
    changes = list(diff.changes(view, wanted))
    own = {change.earmark_for: change.steps for change in changes if change.earmark_for in in_own_steps}
    first = [change for change in changes if change.earmark_for not in in_own_steps]
    probe = _probe(view, (situation for situation, _ in staged))
    at_once, after_holds = list[Steps](), list[Steps]()
    for situation, stage in staged:
        awaited = [change for change in first if _concerns(change, situation)]
        if all(change.steps for change in awaited) and not (probe and situation.job.affected):
            reserving = dataclasses.replace(situation, reservation_steps=own.get(situation.workload.uid, ()))
            (after_holds if awaited else at_once).append(stages.writes(reserving, stage))
    holds = tuple(change.steps for change in first if change.steps)
    return Plan(holds, tuple(filter(None, after_holds)), tuple(filter(None, at_once)), probe=probe)


def _concerns(change: diff.Change, situation: Situation) -> bool:
    view, workload = situation.view, situation.workload
    cohort, usage = view.cohort_of(workload), (*view.claim(workload), *situation.route.forecast.usage)
    return any((cohort, quota.flavor) in change.quotas for quota in usage)


def _probe(view: View, situations: Iterable[Situation]) -> Probe | None:
    """While there is a probe, holds are made but no job is stopped."""
    nodes = tuple(view.nodes[name] for name in sorted(view.snapshot.doubted_fences) if name in view.nodes)
    if view.observes or not nodes:
        return None
    why = "kube-scheduler may not have seen the fence yet, and could put its new pods on that node"
    notices = tuple(
        notice
        for job in (situation.job for situation in situations if situation.job.affected)
        for notice in job_events(
            job.workload, "WaitingForScheduler", f"{job.cause}. The job is not requeued: {why}", job.lost_nodes
        )
    )
    return Probe(nodes, notices) if notices else None


def refused_writes(view: View, jobs: Iterable[Workload], planned: Plan) -> Iterator[tuple[str, Obstacle]]:
    """The UID of each job whose recovery waits for a write that the API server refuses, with that obstacle."""
    refused, lead = view.snapshot.state.refused_writes, "It cannot be recovered, since "
    awaiting_holds = {action.target.uid for steps in planned.after_holds for action in steps}
    awaiting_holds |= {action.hold.earmark_for for action in planned.actions if isinstance(action, AddHold)}
    for uid in (workload.uid for workload in jobs):
        if uid in refused:
            yield uid, Obstacle("WriteRefused", f"the API server refuses our write: {refused[uid]}", lead)
        elif HOLDS in refused and uid in awaiting_holds:
            why = f"the API server refuses the hold that must come first: {refused[HOLDS]}"
            yield uid, Obstacle("WriteRefused", why, lead)


def wake_forgotten(view: View, planned: Plan) -> list[Steps]:
    """A Kueue that does not know our reason for an eviction would leave the job out of its queue for ever."""
    written = {action.target for action in planned.actions}
    return [(Wake(w),) for w in view.open_recoveries if w.not_requeued and w.pending and w.ref not in written]
