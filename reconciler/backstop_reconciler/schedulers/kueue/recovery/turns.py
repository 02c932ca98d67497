"""Which recoveries must stay inactive for a moment, so that they do not take room that is meant for another."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model.decisions import Route
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.placement import fit
from backstop_reconciler.recovery.affected_jobs import AffectedJob
from backstop_reconciler.schedulers.kueue.guarantee import Guarantors
from backstop_reconciler.schedulers.kueue.quota.ledger import Account
from backstop_reconciler.schedulers.kueue.view import View


class Kind(NamedTuple):
    """Jobs of one kind move together, since it does not matter which of them gets which node."""

    pod_gpus: int
    guaranteed: bool
    reclaim: str
    preempts_in_own_queue: bool
    """Kueue would sooner let such a job borrow the quota that another has just given up."""
    choosy: str
    """The job's UID, if placement rules make it matter which nodes it gets."""


def kind_of(view: View, workload: Workload, route: Route | None, room: fit.Room, guarantors: Guarantors) -> Kind:
    queue = view.queue_of(workload)
    assert queue
    at_home = bool(route and any(victim.queue == queue.name for victim in route.preempted))
    choosy = workload.uid if room.is_choosy(fit.gang(workload, [{}] * len(workload.pod_sets), {})) else ""
    is_guaranteed = bool(guarantors.of(workload))
    return Kind(view.largest_pod_gpus(workload), is_guaranteed, queue.spec.policy.reclaim, at_home, choosy)


def is_recent(view: View, losses: Mapping[str, Loss], workload: Workload, affected: AffectedJob | None) -> bool:
    """Whether other jobs should still wait for this one. A recovery that is slow must not block them."""
    if workload.recovery and workload.in_recovery:
        since = max(workload.recovery.since, workload.recovery.parking_since)
    else:
        since = max((losses[node].since for node in (affected.nodes if affected else ()) if node in losses), default=0)
    return view.now - since <= view.settings.recovery.eviction_timeout


def taking_turns(
    view: View, routes: Mapping[str, Route], room: fit.Room, guarantors: Guarantors, slow: Collection[str]
) -> dict[str, Route]:
    """`routes` is in the order in which room was booked. Kueue and the scheduler know nothing of that order.

    So only jobs of one kind move together. Otherwise a small pod could land in the middle of a node that was cleared
    for a large one, or a borrower could get in first. The jobs in `slow` hold up no one.
    """

    def kind(workload: Workload) -> Kind:
        return kind_of(view, workload, routes.get(workload.uid), room, guarantors)

    # By cohort with a job on the move: the kind whose turn it is, or None if any may go.
    turns: dict[Account | None, Kind | None] = {}
    with_room = (view.workloads[uid] for uid, route in routes.items() if route.has_room)
    for workload in (*_landing(view, routes, room), *with_room):
        if (cohort := view.cohort_of(workload)) and not turns.get(cohort):
            turns[cohort] = None if workload.uid in slow else kind(workload)
    preempting = {view.cohort_of(view.workloads[uid]) for uid, route in routes.items() if route.preempted}
    in_turn = dict(routes)
    for uid, route in routes.items():
        cohort = view.cohort_of(workload := view.workloads[uid])
        if not route.has_room:
            in_turn[uid] = dataclasses.replace(route, waits_its_turn=cohort in turns)
            if route.gets_quota:
                turns.setdefault(cohort, None)
        elif (ahead := turns.get(cohort)) and ahead != (own := kind(workload)):
            in_turn[uid] = _behind(route, own, ahead, cohort in preempting)
    return in_turn


def _landing(view: View, routes: Mapping[str, Route], room: fit.Room) -> Iterator[Workload]:
    """The jobs that have just been admitted again, and whose pods are about to get nodes."""
    stuck = {uid for uid, _ in room.waiting}
    for workload in view.tracked_workloads:
        is_back = workload.requeued and workload.running and not workload.replacing
        is_on_its_way = is_back and workload.uid not in routes and workload.uid not in stuck
        if is_on_its_way and not view.is_whole(workload) and is_recent(view, {}, workload, None):
            yield workload


def _behind(route: Route, own: Kind, ahead: Kind, another_preempts: bool) -> Route:
    """The route of a job that has room, but must wait for a job of another kind."""
    # Pods that are no smaller than its own leave as much room as they take, wherever they land.
    parks_early = ahead.pod_gpus >= own.pod_gpus and not (ahead.choosy or own.choosy)
    # A reservation could push a queue over its nominal quota, and Kueue does not preempt for a queue that borrows.
    may_reserve = own.guaranteed and not another_preempts and (parks_early or not route.forecast.victims)
    reserved = route.forecast.usage if may_reserve else {}
    return dataclasses.replace(route, waits_its_turn=True, parks_early=parks_early, reserved=reserved)
