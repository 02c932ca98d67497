"""When a job that still works may be stopped: its turn has come, and its new room is free."""

import functools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from backstop_core.text import timestamp
from backstop_reconciler.fleet import maintenance
from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model.decisions import Obstacle, Route
from backstop_reconciler.model.job_kinds import kind_of
from backstop_reconciler.model.kubernetes import Pod
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.placement import fit
from backstop_reconciler.recovery import planned_moves, survival
from backstop_reconciler.recovery.affected_jobs import AffectedJob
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
    later_routes: dict[str, Route] = field(default_factory=dict)
    """How the moves that only wait for their turn are expected to go."""


def candidates(view: View, found: Collection[AffectedJob]) -> tuple[list[AffectedJob], dict[str, Obstacle]]:
    """The planned moves that may go on now, the most pressing first, and by UID why others must wait."""
    if not found:
        return [], {}
    begun, is_settling = _begun(view), planned_moves.is_settling(view)
    overdue, early = [job for job in found if view.now >= job.by], [job for job in found if view.now < job.by]
    ready = [job for job in early if not job.workload.in_recovery and (job.workload.uid in begun or not is_settling)]
    guarantors = Guarantors.now(view)
    ready.sort(key=lambda j: (j.workload.uid not in begun, j.by, not guarantors.of(j.workload), j.workload.rank))
    waiting = dict.fromkeys(_behind_a_replica(view, ready), BEHIND_A_REPLICA)
    return [*overdue, *(job for job in ready if job.workload.uid not in waiting)], waiting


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
    count = TRIED_FOR_EACH_NODE * view.settings.maintenance.max_at_once
    first, rest = fresh[:count], list(fresh[count:])
    start = int(view.now / ROTATION_SECONDS) * count % (len(rest) or 1)
    return [*first, *(rest[start:] + rest[:start])[:count]]


class _Adding:
    def __init__(
        self, view: View, losses: Mapping[str, Loss], jobs: Mapping[str, RecoveringJob], allocated: Allocation
    ) -> None:
        self._view, self._losses, self._jobs = view, losses, list(jobs.values())
        self.allocated, self.planned, self.begun = allocated, Planned(), _begun(view)
        self._moving = _cohorts_on_the_move(view, losses, jobs, allocated.routes)
        self._kinds: dict[Account | None, turns.Kind] = {}
        """By cohort: the kind of job whose turn it is."""
        nodes = view.node_index.where(maintenance.has_record)
        self._emptying = {n.name for n in nodes if any(_is_leaving(view, p) for p in maintenance.in_the_way(view, n))}

    @functools.cached_property
    def _room_now(self) -> fit.Room:
        return projection.room(self._view, self._losses, projection.leavers(self._view), as_now=True)

    def add(self, job: RecoveringJob) -> Obstacle | None:
        view, workload, affected = self._view, job.workload, job.affected
        assert affected
        uid, cohort, has_begun = workload.uid, view.cohort_of(workload), workload.uid in self.begun
        if not has_begun and cohort in self._moving:
            return BEHIND_ANOTHER
        if not (has_begun or planned_moves.has_place(view, self._emptying, affected)):
            return planned_moves.OVER_THE_LIMIT
        extended = allocation.with_planned(view, self._losses, [*self._jobs, job], self.allocated)
        if not (route := extended.routes[uid]).has_room:
            return _no_room(affected, route)
        kind = turns.kind_of(view, workload, route, self._room_now, extended.guarantors)
        has_turn = cohort not in self._moving and self._kinds.get(cohort, kind) == kind
        ahead = {other for other, its in self.planned.jobs.items() if view.cohort_of(its.workload) is cohort}
        # Its route may count on what a job ahead of it leaves.
        is_free = has_turn and ahead.isdisjoint(self.planned.running_on) and self._book_if_free(job, route)
        # Parking stirs up the pods that wait for a node, which could cost a job that is being stopped its room.
        has_turn = has_turn and ahead <= self.planned.running_on
        if obstacle := None if is_free else self._why_no_room_is_made(uid, route, has_turn):
            self.planned.later_routes[uid] = route
            return obstacle
        self.allocated, self.planned.jobs[uid] = extended, job
        self._jobs.append(job)
        self._kinds.setdefault(cohort, kind)
        self._emptying.update(affected.nodes if affected.reason == "maintenance" else ())
        self.planned.running_on.update(() if is_free else [uid])
        return None

    def _why_no_room_is_made(self, uid: str, route: Route, has_turn: bool) -> Obstacle | None:
        if not has_turn:
            return None if uid in self.begun else BEHIND_ANOTHER
        borrowers = (w for w in self._view.open_recoveries if w.parked)
        is_under_way = route.parks_now or (uid in self.begun and any(_is_going(self._view, w) for w in borrowers))
        return None if is_under_way else BEHIND_ANOTHER if self.planned.running_on else BEHIND_ENDING_PODS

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
    return {w.recovery.parked_for for w in view.open_recoveries if w.recovery}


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


def _is_going(view: View, borrower: Workload) -> bool:
    pods = view.pods_of[borrower.uid]
    return bool(borrower.queue) or any(pod.may_still_run(view.now) for pod in pods)


def _is_leaving(view: View, pod: Pod) -> bool:
    return pod.state == "terminating" or bool((workload := view.workload_of(pod)) and not workload.running)


def _behind_a_replica(view: View, in_order: Iterable[AffectedJob]) -> Iterator[str]:
    """The UIDs of the jobs that belong to a service of which another pod is being moved."""
    moving: dict[str, bool] = {}
    for affected in in_order:
        if not (service := _service(view, affected.pods[0])):
            continue
        if service not in moving:
            moving[service] = _lacks_a_pod(view, service, affected)
        if moving[service]:
            yield affected.workload.uid
        moving[service] = True


def _service(view: View, pod: Pod) -> str:
    """The UID of the topmost owner of a pod that serves, such as its Deployment. Nothing for any other pod."""
    chain = list(view.index.chain(pod.owner))
    return chain[-1].uid if any(kind_of(ref).serves or kind_of(ref).has_spare_pods for ref in chain) else ""


def _lacks_a_pod(view: View, service: str, affected: AffectedJob) -> bool:
    """A pod that was unready before the nodes were due holds up nothing, since it may never be ready."""
    records = (record for node in view.node_index.named(affected.nodes) for record in (node.maintenance, node.repair))
    began = min((record.since for record in records if record), default=view.now)
    namespace = affected.workload.ref.namespace
    for pod in (pod for pod in view.index.pods.values() if pod.namespace == namespace):
        is_new = pod.state in ("gated", "live") and pod.created >= int(began) and not (pod.placed and pod.ready)
        is_going = pod.may_still_run(view.now) and _is_leaving(view, pod)
        if (is_new or is_going) and _service(view, pod) == service:
            return True
    return False
