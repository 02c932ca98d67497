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
from backstop_reconciler.recovery import affected, refusals, survival
from backstop_reconciler.recovery.affected import AffectedJob
from backstop_reconciler.recovery.budgets import Budgets
from backstop_reconciler.schedulers.kueue import options, outlook
from backstop_reconciler.schedulers.kueue.outlook import Outlook, RecoveringJob
from backstop_reconciler.schedulers.kueue.quota.ledger import Account
from backstop_reconciler.schedulers.kueue.routing.turns import is_recent
from backstop_reconciler.schedulers.kueue.view import View


class Choice(NamedTuple):
    moving: dict[str, RecoveringJob]
    outlook: Outlook
    notices: list[Notice]
    stranded: list[AffectedJob]
    """The jobs that only lack a node, whether or not they are moved."""


def choose(
    view: View,
    losses: Mapping[str, Loss],
    hits: Mapping[str, AffectedJob],
    underway: Iterable[Workload],
    breaker_open: bool,
) -> Choice:
    movers: dict[str, RecoveringJob] = {}
    further: dict[str, list[RecoveringJob]] = {}
    """For each job, the ways that are left to try if it has no room."""
    notices: list[Notice] = []

    def leaves(workload: Workload, pod: Pod) -> bool:
        job = movers.get(workload.uid)
        return bool(job and (not job.replacement or job.replacement.takes_down(pod)))

    budgets = Budgets(view, leaves)
    underway = list(underway)
    cohorts = Counter(
        _cohort(view, w) for w in {w.uid: w for w in (*underway, *(h.workload for h in hits.values()))}.values()
    )

    def crowded(workload: Workload) -> bool:
        return cohorts[_cohort(view, workload)] > 1

    def take(workload: Workload, found: options.Options) -> None:
        notices.extend(found.notices)
        if found.ways:
            movers[workload.uid], *further[workload.uid] = found.ways

    def consider(found: Iterable[AffectedJob]) -> None:
        for hit in found:
            take(hit.workload, options.for_new(view, losses, hit, budgets, breaker_open, crowded(hit.workload)))

    for workload in underway:
        take(workload, options.for_open(view, workload, budgets, breaker_open))
    consider(hits.values())
    stranded: dict[str, AffectedJob] = {}
    if any(pod.unschedulable_since is not None for pod in view.pods_on[""]):
        room = outlook.room(view, losses, outlook.leavers(view, outlook.requeuing(movers)))
        stranded = affected.stranded(view, losses, room)
        # A job that only lacks a node waits for the broken ones, since its plan would upset theirs.
        later = _broken_jobs_are_moving(view, losses, movers)
        fresh = stranded.keys() - hits.keys() - movers.keys()
        consider(hit for uid, hit in stranded.items() if uid in fresh and (hit.workload.requeued or not later))
    while True:
        survey = outlook.survey(view, losses, movers)
        # A job that keeps its quota may be another's victim. It is requeued instead, so that it comes back too.
        if displaced := sorted(_victims(survey) & movers.keys()):
            for job in map(movers.pop, displaced):
                take(job.workload, options.for_displaced(view, job, budgets))
            continue
        if stuck := [uid for uid in movers if further[uid] and not survey.routes[uid].has_room]:
            for uid in stuck:
                # Another job may have used up a shared budget since this way was found.
                last, way = movers.pop(uid), further[uid].pop(0)
                barred = way.hit and not way.replacement and refusals.by_budget(view, way.hit, budgets)
                movers[uid] = last if barred else way
            continue
        if blocked := _blocked_drains(view, hits, movers):
            for uid, refusal in blocked.items():
                notices += refusals.left_alone(hits[uid], *refusal)
                del movers[uid]
            continue
        futile = [m.hit for uid, m in movers.items() if m.hit and _is_futile(view, m, survey, survey.routes[uid])]
        if not futile:
            first, survey = _without_later_turns(view, losses, movers, survey)
            for hit in (job.hit for uid, job in movers.items() if job.hit and uid not in first):
                message = f"{hit.cause}. The job will be requeued once another recovery in its cohort is placed"
                notices += job_events(hit.workload, "WaitingItsTurn", message, hit.workload.reserved_at)
            return Choice(first, survey, notices, list(stranded.values()))
        # These jobs are not moved after all, which changes the room and the holds for the rest.
        for hit in futile:
            why = f"a requeue would not help: {survey.routes[hit.workload.uid].why}"
            notices.extend(refusals.left_alone(hit, "Stranded" if hit.stranded else "WaitingForCapacity", why))
            del movers[hit.workload.uid]


def _blocked_drains(
    view: View, hits: Mapping[str, AffectedJob], movers: Mapping[str, RecoveringJob]
) -> dict[str, tuple[str, str]]:
    """By UID: the refusal for each job that would be moved for a repair which cannot begin anyway."""
    staying, blocked = hits.keys() - movers.keys(), {}
    for uid, job in movers.items():
        if job.hit and (refusal := refusals.by_blocked_repair(view, job.hit, staying)):
            blocked[uid] = refusal
    return blocked


def _without_later_turns(
    view: View, losses: Mapping[str, Loss], movers: dict[str, RecoveringJob], survey: Outlook
) -> tuple[dict[str, RecoveringJob], Outlook]:
    """A guaranteed job that must wait its turn is not stopped yet if no quota can be kept for it meanwhile.

    It is stopped at once only if those ahead of it need what it leaves, or would otherwise evict other jobs: the
    room that was planned for it may depend on who goes.
    """
    later = {
        uid for uid, route in survey.routes.items() if route.has_room and not route.keeps_its_usage and movers[uid].hit
    }
    later = {uid for uid in later if survey.guarantors.of(movers[uid].workload)}
    if not later or view.observes:
        return movers, survey
    first = {uid: job for uid, job in movers.items() if uid not in later}
    without = outlook.survey(view, losses, first)
    no_worse = outlook.is_no_worse(outlook.price(view, without, first), outlook.price(view, survey, first))
    return (first, without) if no_worse and _victims(without) <= _victims(survey) else (movers, survey)


def _cohort(view: View, workload: Workload) -> Account | None:
    return queue.root if (queue := view.queue_of(workload)) else None


def _victims(survey: Outlook) -> set[str]:
    return {victim.uid for route in survey.routes.values() if route.has_room for victim in route.verdict.victims}


def _broken_jobs_are_moving(view: View, losses: Mapping[str, Loss], movers: Mapping[str, RecoveringJob]) -> bool:
    broken = [(w, None) for w in view.unusual if w.in_recovery and w.recovery and w.recovery.pods]
    beginning = [(job.workload, job.hit) for job in movers.values() if job.hit]
    return any(is_recent(view, losses, workload, hit) for workload, hit in (*broken, *beginning))


def _is_futile(view: View, job: RecoveringJob, survey: Outlook, route: Route) -> bool:
    if route.has_room or not (hit := job.hit):
        return False
    # A guaranteed job that runs well does not give up its place for a repair.
    if hit.healthy and (job.replacement or survey.guarantors.of(hit.workload)):
        return True
    if job.replacement:
        return hit.stranded or job.replacement.by_kueue
    if not hit.stranded:
        # The pod that replaces it would be queued at once, and we could not keep it waiting.
        return route.way == Way.STAY_INACTIVE and bool(survival.assess(view, hit.workload).replaced_by)
    # Where there is no room, a job is requeued only if it has no running work to lose.
    idle = hit.workload.requeued or not any(pod.placed for pod in view.pods_of[hit.workload.uid])
    return not (idle and route.verdict.outcome == "blocked")
