"""Which recoveries must stay inactive for a moment, so that they do not take room that is meant for another."""

import dataclasses
from collections.abc import Collection, Mapping

from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model import Workload
from backstop_reconciler.model.routes import Route, Way
from backstop_reconciler.placement import fit
from backstop_reconciler.recovery.affected import AffectedJob
from backstop_reconciler.schedulers.kueue.quota.ledger import Account
from backstop_reconciler.schedulers.kueue.routing.guarantee import Guarantors
from backstop_reconciler.schedulers.kueue.view import View


def pod_gpus(view: View, workload: Workload) -> int:
    """The GPUs of its largest pod."""
    return max((sum(view.gpus(pod_set.requests).values()) for pod_set in workload.pod_sets), default=0)


def is_recent(view: View, losses: Mapping[str, Loss], workload: Workload, hit: AffectedJob | None) -> bool:
    """Whether other jobs should still wait for it. One that is slow to be stopped or placed must not block them."""
    if workload.recovery and workload.in_recovery:
        since = workload.recovery.since
    else:
        since = max((losses[node].since for node in (hit.nodes if hit else ()) if node in losses), default=0)
    return view.now - since <= view.settings.recovery.eviction_timeout


def taking_turns(
    view: View, routes: Mapping[str, Route], room: fit.Room, guarantors: Guarantors, old: Collection[str]
) -> dict[str, Route]:
    """`routes` is in the order in which room was booked. Kueue and the scheduler know nothing of that order.

    So only jobs that are alike move together: it does not matter which of them gets which node. Otherwise a small
    pod could land in the middle of a node that was cleared for a large one, or a borrower could get in first.
    The jobs in `old` hold up no one.
    """

    def kind(workload: Workload, queue: Account) -> tuple[object, ...]:
        return pod_gpus(view, workload), bool(guarantors.of(workload)), queue.spec.policy.reclaim

    stuck = {uid for uid, _ in room.waiting}
    landing = (w for w in view.unusual if w.requeued and w.running and w.uid not in routes and w.uid not in stuck)
    with_room = (view.workloads[uid] for uid, route in routes.items() if route.has_room)
    moving: dict[Account, tuple[object, ...] | None] = {}
    """By cohort: the kind of job whose turn it is."""
    for workload in (*(w for w in landing if not view.is_whole(w) and is_recent(view, {}, w, None)), *with_room):
        if queue := view.queue_of(workload):
            moving[queue.root] = moving.get(queue.root) or (None if workload.uid in old else kind(workload, queue))
    found = dict(routes)
    for uid, route in routes.items():
        if not (queue := view.queue_of(workload := view.workloads[uid])):
            continue
        if route.has_room:
            yields = moving[queue.root] not in (None, kind(workload, queue))
        else:
            # Kueue may admit a job whose pods do not all fit. It then takes quota, and some nodes.
            yields = queue.root in moving
            if route.way == Way.WAIT_IN_QUEUE and route.verdict.outcome == "fits":
                moving.setdefault(queue.root, None)
        found[uid] = dataclasses.replace(route, yields=yields)
    return found
