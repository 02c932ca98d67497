"""Which affected Workloads we move, and why we leave the others alone."""

from collections.abc import Iterable, Mapping

from backstop_core.notices import Notice
from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model import Workload
from backstop_reconciler.model.actions import job_events
from backstop_reconciler.model.routes import Route, Way
from backstop_reconciler.recovery import affected, refusals, survival
from backstop_reconciler.recovery.affected import AffectedJob
from backstop_reconciler.schedulers.kueue import outlook
from backstop_reconciler.schedulers.kueue.holds import hold_changes
from backstop_reconciler.schedulers.kueue.outlook import Outlook, RecoveringJob
from backstop_reconciler.schedulers.kueue.routing.turns import is_recent
from backstop_reconciler.schedulers.kueue.view import View

MAX_PARKING_ROUNDS = 10


def choose(
    view: View,
    losses: Mapping[str, Loss],
    hits: Mapping[str, AffectedJob],
    underway: Iterable[Workload],
    breaker_open: bool,
) -> tuple[dict[str, RecoveringJob], Outlook, list[Notice]]:
    movers = {w.uid: RecoveringJob(w) if breaker_open else _mover(view, w, None) for w in underway}
    notices: list[Notice] = []

    def consider(found: Iterable[AffectedJob]) -> None:
        for hit in found:
            if refusal := refusals.refusal(view, hit, survival.assess(view, hit.workload), breaker_open):
                notices.extend(refusals.left_alone(hit, *refusal))
            else:
                movers[hit.workload.uid] = _mover(view, hit.workload, hit)

    consider(hits.values())
    if any(pod.unschedulable_since is not None for pod in view.pods_on[""]):
        stranded = affected.stranded(view, losses, outlook.room(view, losses, outlook.leavers(view, movers)))
        # A job that only lacks a node waits for the broken ones, since its plan would upset theirs.
        later = _broken_jobs_are_moving(view, losses, movers)
        fresh = stranded.keys() - hits.keys() - movers.keys()
        consider(hit for uid, hit in stranded.items() if uid in fresh and (hit.workload.requeued or not later))
    while True:
        survey = outlook.survey(view, losses, movers)
        futile = [m.hit for uid, m in movers.items() if m.hit and _is_futile(view, m.hit, survey.routes[uid])]
        if not futile:
            first, survey = _without_later_turns(view, losses, movers, survey)
            for hit in (job.hit for uid, job in movers.items() if job.hit and uid not in first):
                message = f"{hit.cause}. The job will be requeued once another recovery in its cohort is placed"
                notices += job_events(hit.workload, "WaitingItsTurn", message, hit.workload.reserved_at)
            return first, survey, notices
        # These jobs are not moved after all, which changes the room and the holds for the rest.
        for hit in futile:
            why = f"a requeue would not help: {survey.routes[hit.workload.uid].why}"
            notices.extend(refusals.left_alone(hit, "Stranded" if hit.stranded else "WaitingForCapacity", why))
            del movers[hit.workload.uid]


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
    if not later or view.settings.mode == "observe":
        return movers, survey
    first = {uid: job for uid, job in movers.items() if uid not in later}
    without = outlook.survey(view, losses, first)
    no_worse = outlook.is_no_worse(outlook.price(view, without, first), outlook.price(view, survey, first))
    return (first, without) if no_worse and _victims(without) <= _victims(survey) else (movers, survey)


def _victims(survey: Outlook) -> set[str]:
    return {victim.uid for route in survey.routes.values() if route.has_room for victim in route.verdict.victims}


def _broken_jobs_are_moving(view: View, losses: Mapping[str, Loss], movers: Mapping[str, RecoveringJob]) -> bool:
    broken = [(w, None) for w in view.unusual if w.in_recovery and w.recovery and w.recovery.pods]
    beginning = [(job.workload, job.hit) for job in movers.values() if job.hit]
    return any(is_recent(view, losses, workload, hit) for workload, hit in (*broken, *beginning))


def _mover(view: View, workload: Workload, hit: AffectedJob | None) -> RecoveringJob:
    if hit and survival.assess(view, workload).replaced_by:
        # Another Workload takes its place, and we cannot tell which.
        return RecoveringJob(workload, hit)
    return RecoveringJob(workload, hit, _may_park(view, workload), may_keep_room(view, workload))


def may_keep_room(view: View, workload: Workload) -> bool:
    limits = view.settings.recovery
    since = workload.recovery.since if workload.recovery and workload.in_recovery else view.now
    rests = (queue := view.queue_of(workload)) and hold_changes.earmarks_rest(view, queue)
    return limits.holds and not rests and view.now - since < limits.keep_room_for


def _may_park(view: View, workload: Workload) -> bool:
    limits, recovery = view.settings.recovery, workload.recovery
    if not (limits.park_borrowers and limits.holds):
        return False
    if not recovery or recovery.is_over or not recovery.parking_since:
        return True
    return recovery.parking_rounds < MAX_PARKING_ROUNDS and view.now - recovery.parking_since <= limits.max_park


def _is_futile(view: View, hit: AffectedJob, route: Route) -> bool:
    if route.has_room:
        return False
    if not hit.stranded:
        # The pod that replaces it would be queued at once, and we could not keep it waiting.
        return route.way == Way.STAY_INACTIVE and bool(survival.assess(view, hit.workload).replaced_by)
    # Where there is no room, a job is requeued only if it has no running work to lose.
    idle = hit.workload.requeued or not any(pod.placed for pod in view.pods_of[hit.workload.uid])
    return not (idle and route.verdict.outcome == "blocked")
