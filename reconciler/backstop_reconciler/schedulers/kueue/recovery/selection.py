"""Which affected Workloads we move, and why we leave the others alone."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from backstop_core.notices import Notice
from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model.actions import job_events
from backstop_reconciler.model.kubernetes import Pod
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.routes import Route, Way
from backstop_reconciler.recovery import affected_jobs, eligibility, survival
from backstop_reconciler.recovery.affected_jobs import AffectedJob
from backstop_reconciler.recovery.budgets import Budgets
from backstop_reconciler.schedulers.kueue import projection
from backstop_reconciler.schedulers.kueue.quota.ledger import Account
from backstop_reconciler.schedulers.kueue.recovery import allocation, moves
from backstop_reconciler.schedulers.kueue.recovery.allocation import Allocation, RecoveringJob
from backstop_reconciler.schedulers.kueue.recovery.turns import is_recent
from backstop_reconciler.schedulers.kueue.view import View


class Choice(NamedTuple):
    moving: dict[str, RecoveringJob]
    allocation: Allocation
    notices: list[Notice]
    stranded: list[AffectedJob]
    """The jobs that only lack a node, whether or not they are moved."""


def choose(
    view: View,
    losses: Mapping[str, Loss],
    affected_by_uid: Mapping[str, AffectedJob],
    underway: Iterable[Workload],
    breaker_open: bool,
) -> Choice:
    recovering: dict[str, RecoveringJob] = {}
    further: dict[str, list[RecoveringJob]] = {}
    """For each job, the ways that are left to try if it has no room."""
    notices: list[Notice] = []

    def leaves(workload: Workload, pod: Pod) -> bool:
        job = recovering.get(workload.uid)
        return bool(job and (not job.replacement or job.replacement.takes_down(pod)))

    budgets = Budgets(view, leaves)
    underway = list(underway)
    cohorts = Counter(
        _cohort(view, w)
        for w in {w.uid: w for w in (*underway, *(h.workload for h in affected_by_uid.values()))}.values()
    )

    def crowded(workload: Workload) -> bool:
        return cohorts[_cohort(view, workload)] > 1

    def take(workload: Workload, found: moves.Options) -> None:
        notices.extend(found.notices)
        if found.ways:
            recovering[workload.uid], *further[workload.uid] = found.ways

    def consider(found: Iterable[AffectedJob]) -> None:
        for affected in found:
            take(
                affected.workload,
                moves.for_new(view, losses, affected, budgets, breaker_open, crowded(affected.workload)),
            )

    for workload in underway:
        take(workload, moves.for_open(view, workload, budgets, breaker_open))
    consider(affected_by_uid.values())
    stranded: dict[str, AffectedJob] = {}
    if any(pod.unschedulable_since is not None for pod in view.pods_on[""]):
        room = projection.room(view, losses, projection.leavers(view, allocation.requeuing(recovering)))
        stranded = affected_jobs.stranded(view, losses, room)
        # A job that only lacks a node waits for the broken ones, since its plan would upset theirs.
        later = _broken_jobs_are_moving(view, losses, recovering)
        fresh = stranded.keys() - affected_by_uid.keys() - recovering.keys()
        consider(
            affected for uid, affected in stranded.items() if uid in fresh and (affected.workload.requeued or not later)
        )
    while True:
        allocated = allocation.allocate(view, losses, recovering)
        # A job that keeps its quota may be another's victim. It is requeued instead, so that it comes back too.
        if displaced := sorted(_victims(allocated) & recovering.keys()):
            for job in map(recovering.pop, displaced):
                take(job.workload, moves.for_displaced(view, job, budgets))
            continue
        if stuck := [uid for uid in recovering if further[uid] and not allocated.routes[uid].has_room]:
            for uid in stuck:
                # Another job may have used up a shared budget since this way was found.
                last, way = recovering.pop(uid), further[uid].pop(0)
                barred = way.affected and not way.replacement and eligibility.by_budget(view, way.affected, budgets)
                recovering[uid] = last if barred else way
            continue
        if blocked := _blocked_drains(view, affected_by_uid, recovering):
            for uid, refusal in blocked.items():
                notices += eligibility.left_alone(affected_by_uid[uid], *refusal)
                del recovering[uid]
            continue
        futile = [
            m.affected
            for uid, m in recovering.items()
            if m.affected and _is_futile(view, m, allocated, allocated.routes[uid])
        ]
        if not futile:
            first, allocated = _without_later_turns(view, losses, recovering, allocated)
            for affected in (job.affected for uid, job in recovering.items() if job.affected and uid not in first):
                message = f"{affected.cause}. The job will be requeued once another recovery in its cohort is placed"
                notices += job_events(affected.workload, "WaitingItsTurn", message, affected.workload.reserved_at)
            return Choice(first, allocated, notices, list(stranded.values()))
        # These jobs are not moved after all, which changes the room and the holds for the rest.
        for affected in futile:
            why = f"a requeue would not help: {allocated.routes[affected.workload.uid].why}"
            notices.extend(
                eligibility.left_alone(affected, "Stranded" if affected.stranded else "WaitingForCapacity", why)
            )
            del recovering[affected.workload.uid]


def _blocked_drains(
    view: View, affected_by_uid: Mapping[str, AffectedJob], recovering: Mapping[str, RecoveringJob]
) -> dict[str, tuple[str, str]]:
    """By UID: the refusal for each job that would be moved for a repair which cannot begin anyway."""
    staying, blocked = affected_by_uid.keys() - recovering.keys(), {}
    for uid, job in recovering.items():
        if job.affected and (refusal := eligibility.by_blocked_repair(view, job.affected, staying)):
            blocked[uid] = refusal
    return blocked


def _without_later_turns(
    view: View, losses: Mapping[str, Loss], recovering: dict[str, RecoveringJob], allocated: Allocation
) -> tuple[dict[str, RecoveringJob], Allocation]:
    """A guaranteed job that must wait its turn is not stopped yet if no quota can be kept for it meanwhile.

    It is stopped at once only if those ahead of it need what it leaves, or would otherwise evict other jobs: the
    room that was planned for it may depend on who goes.
    """
    later = {
        uid
        for uid, route in allocated.routes.items()
        if route.has_room and not route.quota_is_reserved and recovering[uid].affected
    }
    later = {uid for uid in later if allocated.guarantors.of(recovering[uid].workload)}
    if not later or view.observes:
        return recovering, allocated
    first = {uid: job for uid, job in recovering.items() if uid not in later}
    without = allocation.allocate(view, losses, first)
    no_worse = allocation.is_no_worse(allocation.price(view, without, first), allocation.price(view, allocated, first))
    return (first, without) if no_worse and _victims(without) <= _victims(allocated) else (recovering, allocated)


def _cohort(view: View, workload: Workload) -> Account | None:
    return queue.root if (queue := view.queue_of(workload)) else None


def _victims(allocated: Allocation) -> set[str]:
    return {victim.uid for route in allocated.routes.values() if route.has_room for victim in route.forecast.victims}


def _broken_jobs_are_moving(view: View, losses: Mapping[str, Loss], recovering: Mapping[str, RecoveringJob]) -> bool:
    broken = [(w, None) for w in view.tracked_workloads if w.in_recovery and w.recovery and w.recovery.pods]
    beginning = [(job.workload, job.affected) for job in recovering.values() if job.affected]
    return any(is_recent(view, losses, workload, affected) for workload, affected in (*broken, *beginning))


def _is_futile(view: View, job: RecoveringJob, allocated: Allocation, route: Route) -> bool:
    if route.has_room or not (affected := job.affected):
        return False
    # A guaranteed job that runs well does not give up its place for a repair.
    if affected.healthy and (job.replacement or allocated.guarantors.of(affected.workload)):
        return True
    if job.replacement:
        return affected.stranded or job.replacement.by_kueue
    if not affected.stranded:
        # The pod that replaces it would be queued at once, and we could not keep it waiting.
        return route.way == Way.STAY_INACTIVE and bool(survival.assess(view, affected.workload).replaced_by)
    # Where there is no room, a job is requeued only if it has no running work to lose.
    idle = affected.workload.requeued or not any(pod.placed for pod in view.pods_of[affected.workload.uid])
    return not (idle and route.forecast.outcome == "blocked")
