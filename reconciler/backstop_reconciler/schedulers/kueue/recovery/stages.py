"""The stage that each recovery is at, and the table of what is reserved and written at each stage.

A stage is never stored. It follows from the job's record, from what Kueue shows of the job, and from the job's route.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum
from typing import NamedTuple

from backstop_reconciler.model.actions import Action, Steps
from backstop_reconciler.model.decisions import Way
from backstop_reconciler.recovery import survival
from backstop_reconciler.schedulers.kueue.recovery import steps
from backstop_reconciler.schedulers.kueue.recovery.situation import Situation

TURN_SECONDS = 2
"""How long an eviction waits for that of another job in the same ClusterQueue."""


class Stage(Enum):
    PREPARE = "The job still works, and runs on until its new room is free"
    REPLACE_PODS = "The job keeps its quota, and only its broken pods go"
    MAKE_ROOM = "The job is to be evicted, but another job or its borrowers must give up their quota first"
    EVICT = "The job may compete again at once"
    DEACTIVATE = "The job must not compete at once, or cannot be evicted by the condition"
    WAIT_INACTIVE = "The job is inactive and has room, but waits for its turn or for pods to go"
    REACTIVATE = "The job is inactive, and its quota is ready"
    RELEASE = "The job waits in its queue, and its reservation has become enough"
    WAIT_FOR_KUEUE = "The job is in its queue, and Kueue is expected to admit it"
    REJOIN_QUEUE = "The job is inactive and has no room, but can wait in its queue without harm"
    WAIT_FOR_ROOM = "The job has no room. It stays inactive if Kueue would preempt in vain"


class Reserves(Enum):
    NOTHING = "nothing"
    FREED_QUOTA = "while it has no room, what comes free"
    ITS_QUOTA = "all that it will take, or with no room what comes free"


class Row(NamedTuple):
    reserves: Reserves
    steps: tuple[Callable[[Situation], Iterable[Action]], ...]


STAGES = {
    Stage.PREPARE: Row(Reserves.NOTHING, (steps.park,)),
    # The broken pods are evicted before anyone is parked, since the Eviction API may refuse.
    Stage.REPLACE_PODS: Row(Reserves.NOTHING, (steps.record_replacement, steps.evict_broken_pods, steps.park)),
    Stage.MAKE_ROOM: Row(Reserves.FREED_QUOTA, (steps.reserve, steps.mark_own_pods, steps.record_eviction, steps.park)),
    Stage.EVICT: Row(
        Reserves.FREED_QUOTA,
        (steps.reserve, steps.mark_own_pods, steps.record_eviction, steps.park, steps.mark_victims, steps.evict),
    ),
    Stage.DEACTIVATE: Row(Reserves.ITS_QUOTA, (steps.reserve, steps.mark_own_pods, steps.deactivate, steps.park)),
    Stage.WAIT_INACTIVE: Row(Reserves.ITS_QUOTA, (steps.reserve,)),
    # The job is woken first, so that the release and the reactivation are consecutive writes.
    Stage.REACTIVATE: Row(Reserves.NOTHING, (steps.mark_victims, steps.wake, steps.release, steps.reactivate)),
    Stage.RELEASE: Row(Reserves.NOTHING, (steps.mark_victims, steps.release, steps.wake)),
    Stage.WAIT_FOR_KUEUE: Row(Reserves.NOTHING, (steps.keep_time,)),
    Stage.REJOIN_QUEUE: Row(Reserves.FREED_QUOTA, (steps.reserve, steps.reactivate)),
    Stage.WAIT_FOR_ROOM: Row(Reserves.FREED_QUOTA, (steps.reserve, steps.keep_time)),
}


def writes(situation: Situation, stage: Stage) -> Steps:
    return tuple(action for step in STAGES[stage].steps for action in step(situation))


def assign(situations: Sequence[Situation]) -> Iterator[tuple[Situation, Stage]]:
    """A job with room is evicted after those whose quota it counts on, and after others of its own ClusterQueue.

    Kueue admits one job of a ClusterQueue in each cycle, and would give the second one's quota to a borrower.
    """
    competing = {s.view.queue_of(s.workload) for s in situations if _is_about_to_be_admitted(s)}
    giving_up = {s.view.cohort_of(s.workload) for s in situations if _gives_up_quota(s)}
    for situation in situations:
        view, workload = situation.view, situation.workload
        is_behind_another = view.queue_of(workload) in competing or view.cohort_of(workload) in giving_up
        stage = _stage(situation, is_behind_another)
        if stage is Stage.EVICT and situation.route.has_room:
            competing.add(view.queue_of(workload))
        yield situation, stage


def _gives_up_quota(situation: Situation) -> bool:
    """Whether the job is about to be stopped, and will not take its quota back at once."""
    is_stopped_now = situation.workload.running and not (situation.job.replacement or situation.runs_on)
    return is_stopped_now and (situation.route.waits_its_turn or not situation.route.has_room)


def _is_about_to_be_admitted(situation: Situation) -> bool:
    return situation.workload.requeued and not situation.workload.running and situation.route.has_room


def _stage(situation: Situation, is_behind_another: bool) -> Stage:
    workload, route = situation.workload, situation.route
    if situation.runs_on:
        return Stage.PREPARE
    if situation.job.replacement:
        return Stage.REPLACE_PODS
    if _must_stop(situation):
        if not _can_evict(situation):
            return Stage.DEACTIVATE
        return Stage.MAKE_ROOM if _eviction_must_wait(situation, is_behind_another) else Stage.EVICT
    takes_its_quota = route.has_room or (route.gets_quota and not route.waits_its_turn)
    if workload.active and takes_its_quota:
        return Stage.RELEASE if situation.has_reservation else Stage.WAIT_FOR_KUEUE
    may_return = not workload.active and _may_compete(situation) and workload.has_stopped
    if not takes_its_quota:
        return Stage.REJOIN_QUEUE if may_return else Stage.WAIT_FOR_ROOM
    return Stage.REACTIVATE if may_return and not _awaits_departures(situation) else Stage.WAIT_INACTIVE


def _must_stop(situation: Situation) -> bool:
    workload, route = situation.workload, situation.route
    if situation.job.affected or route.parks_now or workload.awaits_eviction or situation.eviction_was_ignored:
        return True
    # A job that competes for quota although it has no room would make Kueue preempt in vain.
    competes = workload.active and not workload.from_multikueue and (not workload.queue or workload.our_eviction)
    return route.way == Way.STAY_INACTIVE and bool(competes)


def _may_compete(situation: Situation) -> bool:
    route = situation.route
    is_held_back = route.way == Way.STAY_INACTIVE or route.waits_its_turn
    view, workload, affected = situation.view, situation.workload, situation.job.affected
    is_saving = (affected and affected.is_planned) or survival.is_saving(view, workload)
    return not (is_held_back or is_saving or survival.lingering(view, workload))


def _can_evict(situation: Situation) -> bool:
    """An evicted job competes again at once. One that must not, or that Kueue must reset, is deactivated."""
    workload = situation.workload
    if not (workload.running and situation.may_set_conditions) or situation.eviction_was_ignored:
        return False
    if survival.assess(situation.view, workload).replaced_by:
        return False
    is_plain = workload.reserved_at > 0 and not workload.needs_full_eviction
    return workload.from_multikueue or (is_plain and _may_compete(situation))


def _eviction_must_wait(situation: Situation, is_behind_another: bool) -> bool:
    view, route, recovery = situation.view, situation.route, situation.workload.recovery
    waited = view.now - recovery.phase_since if recovery and not situation.job.affected else 0
    if is_behind_another and route.has_room and waited < TURN_SECONDS:
        return True
    # While its borrowers still have quota, Kueue would give the job the next flavor that has room.
    return view.has_other_flavors(situation.workload) and (route.parks_now or any(w.queue for w in situation.parked))


def _awaits_departures(situation: Situation) -> bool:
    """Whether the job or one of its borrowers still has quota, or a borrower still has a pod in the way."""
    view, parked = situation.view, situation.parked
    if not (parked or situation.has_reservation):
        return False
    if situation.job.is_planned:
        # Its room was free before it was stopped, so the pods that are still ending are in no one's way.
        return any(w.queue for w in (situation.workload, *parked))
    nodes = view.node_index.named(pod.node for w in parked for pod in view.pods_of[w.uid] if pod.occupies)
    # A pod on a node that takes no new ones is in no one's way, and may never end.
    return any(node.ready and not node.fenced for node in nodes) or any(w.queue for w in (situation.workload, *parked))
