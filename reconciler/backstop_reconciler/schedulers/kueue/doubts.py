"""What is done where we cannot tell whether a gang would get the room that is made for it."""

from typing import NamedTuple

from backstop_core import names
from backstop_reconciler.model.decisions import Forecast
from backstop_reconciler.model.queueing import Queue, Workload
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.recovery import survival
from backstop_reconciler.schedulers.kueue.view import View

CHOICES = ("wait", "requeue")


class Doubt(NamedTuple):
    blocks: bool = False
    """No one may be evicted for the gang."""
    why: str = ""


def doubt(view: ClusterView, workload: Workload, rule: str) -> Doubt:
    """`rule` names what cannot be judged, if anything."""
    return (
        _decide(view, workload, f"its pods have {rule}, so it cannot be told whether they would fit")
        if rule
        else Doubt()
    )


def of_order(view: View, workload: Workload, queue: Queue) -> Doubt:
    """Under admission fair sharing, a waiting job of a LocalQueue that has used less goes first."""
    own = workload.ref.namespace, workload.local_queue
    waiting = view.pending_in(queue.name) if queue.policy.ranks_by_usage else ()
    if rival := next((w for w in waiting if (w.ref.namespace, w.local_queue) != own), None):
        return _decide(view, workload, f"ClusterQueue {queue.name} ranks by past usage, so {rival.ref} may go first")
    return Doubt()


def of_victims(view: View, forecast: Forecast) -> str:
    """Why Kueue may preempt others than those forecast, or nothing."""
    for name in sorted({victim.queue for victim in forecast.victims}):
        if name in view.tree.queues and view.tree.queues[name].spec.policy.ranks_by_usage:
            members = view.index.queue_members[name].members if name in view.index.queue_members else ()
            if len({(w.ref.namespace, w.local_queue) for w in members}) > 1:
                return f"Kueue picks its victims in ClusterQueue {name} by past usage, which we cannot foresee"
    return ""


def _decide(view: ClusterView, workload: Workload, doubt: str) -> Doubt:
    """Of several annotations, the most cautious counts. A tenant may be more careful than the operator."""
    stated = {workload.when_unsure, *(owner.when_unsure for owner in survival.readable_owners(view, workload))} - {""}
    annotation, limits = f"the annotation {names.WHEN_UNSURE_ANNOTATION}", view.settings.recovery
    if wrong := stated.difference(CHOICES):
        blocks, decided = True, f"{annotation} should be wait or requeue, not {min(wrong)[:40]!r}"
    elif "wait" in stated:
        blocks, decided = True, f"{annotation} says wait"
    elif stated and limits.jobs_may_requeue_when_unsure:
        blocks, decided = False, f"{annotation} overrides recovery.whenUnsure"
    else:
        blocks, decided = limits.when_unsure == "wait", f"recovery.whenUnsure is {limits.when_unsure}"
        if stated and blocks:
            decided += f", and {annotation} overrides that only with recovery.jobsMayRequeueWhenUnsure"
    return Doubt(blocks, f"{doubt} ({decided})")
