"""When a job that still works may be stopped: its turn has come, and its new room is free."""

import functools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from msgspec import structs

from backstop_core.text import timestamp
from backstop_reconciler.fleet import maintenance
from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model.actions import Advance, Plan
from backstop_reconciler.model.decisions import Obstacle, Route
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.stored import MakingRoom, State
from backstop_reconciler.placement import fit
from backstop_reconciler.recovery import eligibility, planned_moves, services, survival
from backstop_reconciler.recovery.affected_jobs import AffectedJob
from backstop_reconciler.recovery.budgets import Budgets
from backstop_reconciler.schedulers.kueue import projection
from backstop_reconciler.schedulers.kueue.guarantee import Guarantors
from backstop_reconciler.schedulers.kueue.quota.ledger import Account
from backstop_reconciler.schedulers.kueue.recovery import allocation, turns
from backstop_reconciler.schedulers.kueue.recovery.allocation import Allocation
from backstop_reconciler.schedulers.kueue.recovery.moves import RecoveringJob
from backstop_reconciler.schedulers.kueue.view import View

TRIED_FOR_EACH_NODE = 2
"""A plan seeks room for twice this many new jobs for each node of `maintenance.maxAtOnce`."""
ROTATION_SECONDS = 2
EVICTION_SECONDS = 15
"""Allowed beyond a borrower's grace period, for Kueue, its controller and its kubelet."""
BEHIND_ANOTHER = planned_moves.later("once another job in its cohort is placed")
BEHIND_A_REPLICA = planned_moves.later("once the service's last pod to move is ready again")
BEHIND_ENDING_PODS = planned_moves.later("once the pods that are ending on its new nodes have gone")


def _no_room(affected: AffectedJob, route: Route) -> Obstacle:
    until = f" until {timestamp(affected.by)}" if affected.by < math.inf else ""
    return Obstacle("WaitingForCapacity", route.why, lead=f"The job runs on{until}, since it has no room elsewhere: ")


def parked_for(view: View, uid: str) -> list[Workload]:
    return [w for w in view.open_recoveries if w.recovery and w.recovery.parked_for == uid]


@dataclass
class Planned:
    """What becomes of the jobs that await room. All is by UID."""

    jobs: dict[str, RecoveringJob] = field(default_factory=dict)
    """Those that are stopped now, or for which room is being made."""
    running_on: set[str] = field(default_factory=set)
    """Of those, the ones that must not be stopped yet."""
    obstacles: dict[str, Obstacle] = field(default_factory=dict)


def candidates(view: View, found: Collection[AffectedJob]) -> list[AffectedJob]:
    """The planned moves that may go on now, the most pressing first."""
    if not found:
        return []
    begun, is_settling = _begun(view), planned_moves.is_settling(view)
    overdue, early = [job for job in found if view.now >= job.by], [job for job in found if view.now < job.by]
    ready = [job for job in early if not job.workload.in_recovery and (job.workload.uid in begun or not is_settling)]
    guarantors = Guarantors.now(view)
    ready.sort(key=lambda j: (j.workload.uid not in begun, j.by, not guarantors.of(j.workload), j.workload.rank))
    return [*overdue, *ready]


def add(
    view: View,
    losses: Mapping[str, Loss],
    jobs: Mapping[str, RecoveringJob],
    allocated: Allocation,
    awaiting: Iterable[RecoveringJob],
) -> tuple[Allocation, Planned]:
    """Gives room to one job after another, after all the jobs that are down.

    A job is kept only if it can be stopped now, or if its borrowers can go or are going, since quota is held for it.
    """
    if not (awaiting := list(awaiting)):
        return allocated, Planned()
    adding = _Adding(view, losses, jobs, allocated)
    fresh = [job for job in awaiting if job.workload.uid not in adding.begun]
    tried = {*adding.begun, *(job.workload.uid for job in _tried_now(view, fresh))}
    for job in awaiting:
        if obstacle := adding.add(job) if job.workload.uid in tried else BEHIND_ANOTHER:
            adding.planned.obstacles[job.workload.uid] = obstacle
    return adding.allocated, adding.planned


def _tried_now(view: View, fresh: Sequence[RecoveringJob]) -> list[RecoveringJob]:
    """A fault would have to wait for each search. So the first few jobs are tried, and the others in rotation."""
    count = TRIED_FOR_EACH_NODE * view.settings.maintenance.max_at_once if view.snapshot.takes_turns else len(fresh)
    first, rest = fresh[:count], list(fresh[count:])
    start = int(view.now / ROTATION_SECONDS) * count % (len(rest) or 1)
    return [*first, *(rest[start:] + rest[:start])[:count]]


def remembered(view: View, state: State, result: Plan, planned: Planned) -> State:
    """Our state, with what this plan's writes do for planned moves."""
    advanced = () if view.observes else [action for action in result.actions if isinstance(action, Advance)]
    stopped = (planned.jobs[uid] for uid in planned.jobs.keys() & {action.workload.uid for action in advanced})
    moving = services.moving(view, (pod for job in stopped if job.affected for pod in job.affected.pods))
    return structs.replace(state, making_room=_making_room(view, advanced, planned.running_on), moving_services=moving)


def _making_room(view: View, advanced: Iterable[Advance], running_on: Collection[str]) -> dict[str, MakingRoom]:
    known = filter(None, map(view.workloads.get, view.snapshot.state.making_room))
    before = {workload.uid: entry for workload in known if (entry := view.making_room(workload))}
    parking: dict[str, list[Workload]] = {}
    for action in advanced:
        if action.active is False and action.recovery.is_parked:
            parking.setdefault(action.recovery.parked_for, []).append(action.workload)
    found, now = dict(before), round(view.now, 3)
    for uid, borrowers in parking.items():
        if uid in running_on:
            last = before.get(uid) or MakingRoom(0, 0, 0, 0)
            until = max(last.until, now + max(borrower.grace for borrower in borrowers) + EVICTION_SECONDS)
            gpus = (last.gpus if now < last.until else 0) + sum(map(view.gpus_asked, borrowers))
            found[uid] = MakingRoom(now, until, gpus, last.rounds + 1)
    return found


class _Adding:
    def __init__(
        self, view: View, losses: Mapping[str, Loss], jobs: Mapping[str, RecoveringJob], allocated: Allocation
    ) -> None:
        self._view, self._losses, self._jobs = view, losses, dict(jobs)
        room = allocated.room.fork() if allocated.room else projection.room(view, losses, projection.leavers(view))
        room.keep_stuck(view.now)
        self.allocated, self.planned, self.begun = replace(allocated, room=room), Planned(), _begun(view)
        self._moving = _cohorts_on_the_move(view, losses, jobs, allocated.routes)
        self._kinds: dict[Account | None, turns.Kind] = {}
        """By cohort: the kind of job whose turn it is."""
        self._services = set[str]()
        """Those of which a pod has its turn."""
        nodes = view.node_index.where(maintenance.has_record)
        self._emptying = {n.name for n in nodes if any(view.is_leaving(p) for p in maintenance.in_the_way(view, n))}

    @functools.cached_property
    def _room_now(self) -> fit.Room:
        return projection.room(self._view, self._losses, projection.leavers(self._view), as_now=True)

    def add(self, job: RecoveringJob) -> Obstacle | None:
        view, workload, affected = self._view, job.workload, job.affected
        assert affected
        if view.snapshot.takes_turns and (obstacle := self._why_not_its_turn(job, affected)):
            return obstacle
        extended = allocation.with_planned(view, self._losses, [*self._jobs.values(), job], self.allocated)
        if not (route := extended.routes[workload.uid]).has_room:
            return _no_room(affected, route)
        kind = turns.kind_of(view, workload, route, self._room_now, extended.guarantors)
        is_free, obstacle = self._readiness(job, route, kind) if view.snapshot.takes_turns else (False, None)
        if obstacle:
            return obstacle
        self.allocated, self.planned.jobs[workload.uid], self._jobs[workload.uid] = extended, job, job
        self._kinds.setdefault(view.cohort_of(workload), kind)
        self._services.add(services.of(view, affected.pods[0]))
        self._emptying.update(affected.nodes if affected.reason == "maintenance" else ())
        self.planned.running_on.update(() if is_free else [workload.uid])
        return None

    def _why_not_its_turn(self, job: RecoveringJob, affected: AffectedJob) -> Obstacle | None:
        view, uid, service = self._view, job.workload.uid, services.of(self._view, affected.pods[0])
        if service and (service in self._services or services.lacks_a_pod(view, service, affected)):
            return BEHIND_A_REPLICA
        budgets = Budgets(view, lambda other, pod: other.uid in self._jobs and self._jobs[other.uid].takes_down(pod))
        if not job.replacement and eligibility.by_budget(view, affected, budgets):
            return BEHIND_ANOTHER
        if uid in self.begun:
            return None
        if view.cohort_of(job.workload) in self._moving:
            return BEHIND_ANOTHER
        return None if planned_moves.has_place(view, self._emptying, affected) else planned_moves.OVER_THE_LIMIT

    def _readiness(self, job: RecoveringJob, route: Route, kind: turns.Kind) -> tuple[bool, Obstacle | None]:
        """Whether a job that has room can be stopped now, and if not, why no room is being made for it either."""
        view, uid, running_on = self._view, job.workload.uid, self.planned.running_on
        cohort = view.cohort_of(job.workload)
        has_turn = cohort not in self._moving and self._kinds.get(cohort, kind) == kind
        ahead = {other for other, its in self.planned.jobs.items() if view.cohort_of(its.workload) is cohort}
        # Its route may count on what a job ahead of it leaves. And a Pending pod may fit where two jobs leave at once.
        is_next = ahead.isdisjoint(running_on) and not (ahead and self._room_now.waiting)
        if has_turn and is_next and self._book_if_free(job, route):
            return True, None
        # Parking stirs up the pods that wait for a node, which could cost a job that is being stopped its room.
        if not (has_turn and ahead <= running_on):
            return False, None if uid in self.begun else BEHIND_ANOTHER
        if route.parks_now or (uid in self.begun and (ahead or _borrowers_are_going(view, job.workload))):
            return False, None
        return False, BEHIND_ANOTHER if ahead else BEHIND_ENDING_PODS

    def _book_if_free(self, job: RecoveringJob, route: Route) -> bool:
        """Whether the job's new pods would fit at once, if only its own old pods went."""
        view, uid = self._view, job.workload.uid
        if route.parks_now or any(borrower.queue for borrower in parked_for(view, uid)):
            return False
        if job.replacement:
            going, shapes = job.replacement.running, list(job.replacement.shapes)
        else:
            going = tuple(pod for pod in view.pods_of[uid] if pod.placed)
            shapes = fit.gang(job.workload, route.forecast.flavors, view.flavors)
        (trial := self._room_now.fork()).thin(uid, going)
        if not trial.fits(shapes):
            return False
        trial.book(uid, shapes)
        self._room_now = trial
        return True


def _begun(view: View) -> set[str]:
    """The UIDs of the jobs for which a borrower is parked. They keep their turn."""
    recorded = {uid for uid, entry in view.snapshot.state.making_room.items() if view.now < entry.until}
    return recorded | {w.recovery.parked_for for w in view.open_recoveries if w.recovery}


def _cohorts_on_the_move(
    view: View, losses: Mapping[str, Loss], jobs: Mapping[str, RecoveringJob], routes: Mapping[str, Route]
) -> set[Account | None]:
    """The cohorts in which a job that is down is about to take room. It could take the very room that was made."""
    placing = (w for w in view.open_recoveries if w.requeued and w.running and w.uid not in routes)
    routed = (job.workload for uid, job in jobs.items() if routes[uid].has_room)
    stopping = {uid for uid, job in jobs.items() if job.affected}
    moving = [
        workload
        for workload in (*placing, *routed)
        if workload.uid in stopping
        or survival.is_saving(view, workload)
        or turns.is_recent(view, losses, workload, None)
    ]
    return set(map(view.cohort_of, (*moving, *_returning(view))))


def _returning(view: View) -> Iterator[Workload]:
    """The borrowers whose parking is just ending. Kueue may admit one, and it must have done so before we plan."""
    for workload in view.tracked_workloads:
        if record := workload.recovery:
            claimant = view.workloads.get(record.parked_for)
            is_due = (
                claimant
                and claimant.recovery
                and claimant.recovery.is_over
                and claimant.recovery.phase_since > record.since
            )
            if is_due or (
                record.was_parked_for and 0 <= view.now - record.phase_since < planned_moves.SETTLING_SECONDS
            ):
                yield workload


def _borrowers_are_going(view: View, workload: Workload) -> bool:
    earlier, parked = view.making_room(workload), parked_for(view, workload.uid)
    pods = (pod for borrower in parked for pod in view.pods_of[borrower.uid])
    is_early = bool(earlier and view.now < earlier.until)
    return is_early or any(borrower.queue for borrower in parked) or any(pod.may_still_run(view.now) for pod in pods)
