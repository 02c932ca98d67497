"""Which recoveries must stay inactive for a moment, so that they do not take room that is meant for another."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import NamedTuple

from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.routes import Route
from backstop_reconciler.placement import fit
from backstop_reconciler.recovery.affected_jobs import AffectedJob
from backstop_reconciler.schedulers.kueue.guarantee import Guarantors
from backstop_reconciler.schedulers.kueue.quota.ledger import Account
from backstop_reconciler.schedulers.kueue.view import View


class _Kind(NamedTuple):
    pod_gpus: int
    guaranteed: bool
    reclaim: str
    preempts_in_own_queue: bool
    """Kueue would sooner let such a job borrow the quota that another has just given up."""
    choosy: str
    """Its UID, if placement rules make it matter which nodes it gets."""


def pod_gpus(view: View, workload: Workload) -> int:
    """The GPUs of its largest pod."""
    return max((sum(view.gpus(pod_set.requests).values()) for pod_set in workload.pod_sets), default=0)


def is_recent(view: View, losses: Mapping[str, Loss], workload: Workload, affected: AffectedJob | None) -> bool:
    """Whether other jobs should still wait for it. One that is slow to be stopped or placed must not block them."""
    if workload.recovery and workload.in_recovery:
        since = max(workload.recovery.since, workload.recovery.parking_since)
    else:
        since = max((losses[node].since for node in (affected.nodes if affected else ()) if node in losses), default=0)
    return view.now - since <= view.settings.recovery.eviction_timeout


def taking_turns(
    view: View, routes: Mapping[str, Route], room: fit.Room, guarantors: Guarantors, old: Collection[str]
) -> dict[str, Route]:
    """`routes` is in the order in which room was booked. Kueue and the scheduler know nothing of that order.

    So only jobs that are alike move together: it does not matter which of them gets which node. Otherwise a small
    pod could land in the middle of a node that was cleared for a large one, or a borrower could get in first.
    The jobs in `old` hold up no one.
    """

    def kind(workload: Workload, queue: Account) -> _Kind:
        route = routes.get(workload.uid)
        at_home = bool(route and route.preempts and any(w.queue == queue.name for w in route.forecast.victims))
        choosy = workload.uid if room.is_choosy(fit.gang(workload, [{}] * len(workload.pod_sets), {})) else ""
        return _Kind(
            pod_gpus(view, workload), bool(guarantors.of(workload)), queue.spec.policy.reclaim, at_home, choosy
        )

    stuck = {uid for uid, _ in room.waiting}
    requeued = (w for w in view.tracked_workloads if w.requeued and w.running and not w.replacing)
    landing = (w for w in requeued if w.uid not in routes and w.uid not in stuck)
    with_room = (view.workloads[uid] for uid, route in routes.items() if route.has_room)
    moving: dict[Account, _Kind | None] = {}
    """By cohort: the kind of job whose turn it is."""
    for workload in (*(w for w in landing if not view.is_whole(w) and is_recent(view, {}, w, None)), *with_room):
        if queue := view.queue_of(workload):
            moving[queue.root] = moving.get(queue.root) or (None if workload.uid in old else kind(workload, queue))
    found = dict(routes)
    # Quota that is set aside could make a job that is to preempt a borrower, which may not.
    preempting = {
        q.root for uid, route in routes.items() if route.preempts and (q := view.queue_of(view.workloads[uid]))
    }
    for uid, route in routes.items():
        if not (queue := view.queue_of(workload := view.workloads[uid])):
            continue
        if not route.has_room:
            found[uid] = dataclasses.replace(route, waits_its_turn=queue.root in moving)
            if route.gets_quota:
                moving.setdefault(queue.root, None)
        elif (ahead := moving[queue.root]) not in (None, mine := kind(workload, queue)):
            # Pods that are no smaller than its own leave as much room as they take, wherever they land.
            early = bool(ahead and ahead.pod_gpus >= mine.pod_gpus and not (ahead.choosy or mine.choosy))
            keeps = mine.guaranteed and queue.root not in preempting and (early or not route.forecast.victims)
            found[uid] = dataclasses.replace(
                route, waits_its_turn=True, parks_early=early, reserved=route.forecast.usage if keeps else {}
            )
    return found
