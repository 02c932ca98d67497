"""The moves that are open to one affected job, in the order in which they are tried: new pods, or a requeue."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from backstop_core.text import duration, timestamp
from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model.decisions import Obstacle, Route
from backstop_reconciler.model.kubernetes import Budget, Pod
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.recovery import eligibility, restart_scope, stuck_pods, survival
from backstop_reconciler.recovery.affected_jobs import AffectedJob
from backstop_reconciler.recovery.budgets import Budgets, named
from backstop_reconciler.schedulers.kueue.guarantee import Guarantors
from backstop_reconciler.schedulers.kueue.holds import diff
from backstop_reconciler.schedulers.kueue.recovery import pod_replacement
from backstop_reconciler.schedulers.kueue.view import View

MAX_PARKING_ROUNDS = 10


@dataclasses.dataclass(frozen=True, slots=True)
class RecoveringJob:
    """A Workload that is about to be requeued (`affected` says why), or that was and has not been admitted again."""

    workload: Workload
    affected: AffectedJob | None = None
    may_park: bool = False
    may_keep_room: bool = False
    """If the job must wait, quota that comes free may be kept for it."""
    replacement: pod_replacement.Replacement | None = None
    """Set if the job keeps its quota, and only some of its pods are replaced."""
    why_whole: str = ""
    """Why the job is requeued, where one would expect a replacement."""
    untouchable: frozenset[str] = frozenset()
    """The UIDs of the jobs that may not be evicted for this one."""
    awaits_room: bool = False
    """The job still works, and is stopped only once its new room is free."""

    @property
    def is_planned(self) -> bool:
        source = self.affected or self.workload.recovery
        return bool(source and source.is_planned)

    @property
    def was_broken(self) -> bool:
        """Whether a fault broke one of the job's pods. Otherwise the job lacks a node, or its move is planned."""
        recovery = self.workload.recovery if self.workload.in_recovery else None
        has_pods = (self.affected and self.affected.pods) or (recovery and recovery.pods)
        return bool(has_pods) and not self.is_planned

    def takes_down(self, pod: Pod) -> bool:
        return not self.replacement or self.replacement.takes_down(pod)

    @property
    def cause(self) -> str:
        source = self.affected or self.workload.recovery
        return source.cause if source else ""

    @property
    def lost_nodes(self) -> tuple[str, ...]:
        recovery = self.workload.recovery
        return *(self.affected.nodes if self.affected else ()), *(recovery.nodes if recovery else ())


def giving_up_quota(jobs: Iterable[RecoveringJob]) -> list[str]:
    """The UIDs of the jobs that give up their quota."""
    return [job.workload.uid for job in jobs if not job.replacement]


class Options(NamedTuple):
    moves: tuple[RecoveringJob, ...] = ()
    """The first that has room is taken, or else the last. With none, the job is left alone."""
    obstacle: Obstacle | None = None


def for_new(
    view: View, losses: Mapping[str, Loss], affected: AffectedJob, budgets: Budgets, breaker_open: bool, crowded: bool
) -> Options:
    """`crowded`: other jobs of its cohort are recovering, and may need the nodes that it would keep while it waits."""
    workload, fate = affected.workload, survival.assess(view, affected.workload)
    if refusal := eligibility.refusal(view, affected, fate, breaker_open):
        return Options((), refusal)
    if affected.is_planned:
        return _planned(view, losses, affected, budgets)
    if fate.replaced_by or affected.reason == "stalled":
        return _whole(view, affected, budgets, "")
    found, choice = pod_replacement.propose(view, losses, affected, budgets)
    why_whole = choice.why_not
    deadline = max((losses[node].since for node in affected.nodes if node in losses), default=0)
    deadline += view.settings.recovery.replace_within
    if found and found.blocker and found.is_blocked:
        if view.now <= deadline:
            return Options((), _waits_for(found.blocker, deadline))
        why_whole = f"{named(found.blocker)} has kept the broken pod from being evicted"
        found = None
    if not found:
        if workload.unhealthy_nodes and view.now <= deadline:
            return Options((), Obstacle("WaitingForKueue", "Kueue is seeking another node for it"))
        return _whole(view, affected, budgets, why_whole)
    alone = _job(view, workload, affected, found)
    # If Kueue finds no other node it evicts the job itself, whatever its budget.
    waits = not (found.by_kueue or affected.only_lacks_a_node)
    if waits and choice.serves:
        return Options((alone,))
    whole = _whole(view, affected, budgets, "no room was found for new pods alone").moves
    return Options((alone, *whole, alone) if waits and not crowded else (alone, *whole))


def _planned(view: View, losses: Mapping[str, Loss], affected: AffectedJob, budgets: Budgets) -> Options:
    """A service gives up one pod at a time, until its deadline."""
    workload, awaits_room = affected.workload, view.now < affected.by
    found, why_whole = None, ""
    if not survival.assess(view, workload).replaced_by:
        going = affected
        if awaits_room and restart_scope.choose(view, workload, affected.pods).serves:
            going = dataclasses.replace(affected, pods=affected.pods[:1], nodes=(affected.pods[0].node,))
        found, choice = pod_replacement.propose(view, losses, going, budgets)
        if found and not view.snapshot.takes_turns:
            found, going = pod_replacement.with_all(view, found, affected, budgets), affected
        affected, why_whole = going if found else affected, choice.why_not
    if found and found.blocker:
        return Options((), Obstacle("BlockedByBudget", f"{named(found.blocker)} does not let its pod be evicted"))
    options = Options((_job(view, workload, affected, found),)) if found else _whole(view, affected, budgets, why_whole)
    # Of the jobs that run well, only a borrower gives up its place for a repair.
    gives_way = affected.reason == "drained" and not (found or Guarantors.now(view, [workload]).of(workload))
    if gives_way or not (awaits_room and options.moves):
        return options
    # Borrowers go before the job does, so it does not matter if a new Workload then takes this one's place.
    rounds = earlier.rounds if (earlier := view.making_room(workload)) else 0
    may_park = _may_park(view, workload) and not workload.from_multikueue and rounds < MAX_PARKING_ROUNDS
    return Options((dataclasses.replace(options.moves[0], awaits_room=True, may_park=may_park),))


def for_open(view: View, workload: Workload, budgets: Budgets, breaker_open: bool) -> Options:
    found = pod_replacement.underway(view, workload, budgets) if workload.replacing else None
    if breaker_open:
        return Options((RecoveringJob(workload, replacement=found),))
    going_on, recovery = _job(view, workload, None, found), workload.recovery
    if not (found and recovery):
        return Options((going_on,))
    affected, limit = _affected(going_on), view.settings.recovery
    if not pod_replacement.is_overdue(view, workload):
        told = _waits_for(found.blocker, recovery.phase_since + limit.replace_within) if found.blocker else None
        return Options((going_on,), told)
    whole = _whole(view, affected, budgets, f"its new pods were not placed within {duration(limit.replace_within)}")
    if not found.choice.serves:
        return Options(whole.moves or (going_on,), whole.obstacle)
    # A service loses its healthy pods only if a new pod exists and that is its one way to room. Its controller may
    # be waiting for another pod to turn Ready, and no requeue can make a pod again while its namesake is there.
    if any(pod.state == "terminating" for pod in found.pods) or not pod_replacement.successors(view, workload):
        return Options((going_on,), whole.obstacle)
    return Options((going_on, *whole.moves, going_on), whole.obstacle)


def for_preempted(view: View, job: RecoveringJob, budgets: Budgets) -> Options:
    return _whole(view, _affected(job), budgets, "another guaranteed job needs its room")


def _affected(job: RecoveringJob) -> AffectedJob:
    if job.affected:
        return job.affected
    recovery = job.workload.recovery
    assert recovery
    # A requeue finishes the recovery that the replacement began, so it does not count again towards the limit.
    pods = job.replacement.running if job.replacement else ()
    reason = recovery.reason if recovery.is_planned else "failed"
    return AffectedJob(job.workload, recovery.cause, recovery.nodes, pods, reason=reason, counts=False)


def _whole(view: View, affected: AffectedJob, budgets: Budgets, why: str) -> Options:
    stops_peer = bool(stuck_pods.peer_node(view, affected.workload, affected.nodes))
    if refusal := eligibility.by_stuck_pod(view, affected, stops_peer) or eligibility.by_budget(
        view, affected, budgets, why
    ):
        return Options((), refusal)
    return Options((dataclasses.replace(_job(view, affected.workload, affected, None), why_whole=why),))


def _waits_for(budget: Budget, deadline: float) -> Obstacle:
    why = (
        f"{named(budget)} does not let the broken pod be evicted. If it still does not at {timestamp(deadline)}, "
        "the job is requeued, provided that this takes down no healthy pod against a budget"
    )
    return Obstacle("WaitingForBudget", why, lead="")


def _job(
    view: View, workload: Workload, affected: AffectedJob | None, found: pod_replacement.Replacement | None
) -> RecoveringJob:
    if found:
        return RecoveringJob(workload, affected, _may_park(view, workload) and not found.is_blocked, replacement=found)
    if workload.from_multikueue or (affected and survival.assess(view, workload).replaced_by):
        # Another Workload takes its place, and we cannot tell which.
        return RecoveringJob(workload, affected)
    return RecoveringJob(workload, affected, _may_park(view, workload), may_keep_room(view, workload))


def may_keep_room(view: View, workload: Workload) -> bool:
    limits = view.settings.recovery
    since = workload.recovery.since if workload.recovery and workload.in_recovery else view.now
    rests = (queue := view.queue_of(workload)) and diff.reservation_backs_off(view, queue)
    return limits.holds and not rests and view.now - since < limits.keep_room_for


def _may_park(view: View, workload: Workload) -> bool:
    limits, recovery = view.settings.recovery, workload.recovery
    if not (limits.park_borrowers and limits.holds):
        return False
    if not recovery or recovery.is_over or not recovery.parking_since:
        return True
    # A StatefulSet makes its pods one after another, so the next may come long after room was made for the first.
    made = (pod.created for pod in pod_replacement.successors(view, workload)) if workload.replacing else ()
    since = max((recovery.parking_since, *made))
    return recovery.parking_rounds < MAX_PARKING_ROUNDS and view.now - since <= limits.max_park


def taken_gpus(view: View, workload: Workload, route: Route | None) -> int:
    """The GPUs of all jobs that are evicted for this one. Its route no longer shows those that are already leaving."""
    victims = route.forecast.victims if route and route.has_room else ()
    recorded = workload.recovery.takes_gpus if workload.recovery and workload.in_recovery else 0
    return max(recorded, sum(sum(view.gpu_usage(victim.usage).values()) for victim in victims))
