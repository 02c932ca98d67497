"""What Kueue alone would do with a waiting Workload, and whether its pods would then fit on nodes.

Recovery and the doctor both ask here, so they cannot disagree.
"""

from dataclasses import dataclass

from backstop_reconciler.model.decisions import Forecast
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.placement import fit, matching
from backstop_reconciler.schedulers.kueue.quota import scheduling
from backstop_reconciler.schedulers.kueue.quota.ledger import Account, Ledger
from backstop_reconciler.schedulers.kueue.view import View


@dataclass(frozen=True, slots=True)
class Admission:
    whole: Forecast
    """For all its pods."""
    forecast: Forecast
    """The same, unless Kueue would admit it only with fewer pods."""
    shapes: list[fit.Shape]
    room: fit.Room | None
    """The nodes once the victims have gone. None if it is blocked, or if the nodes are not known."""
    pods_fit: bool
    sees_nodes: bool
    """The job's flavor has a Topology, so Kueue itself checks that the pods fit."""
    checked: bool
    """The job's queue has our node-fit check."""


def barrier(view: View, workload: Workload, queue: Account, ahead: Workload | None) -> str:
    """Why Kueue would not even weigh it, or nothing. `ahead` is a job that blocks its StrictFIFO queue."""
    namespace, selector = workload.ref.namespace, queue.spec.namespaces
    local = view.local_queues.get((namespace, workload.local_queue))
    if not local or local.stopped:
        return f"LocalQueue {workload.local_queue} is {'stopped' if local else 'missing'}"
    if selector is None or not matching.selects_namespace(selector, namespace, view.index.surroundings.namespaces):
        return f"the namespaceSelector of ClusterQueue {queue.name} does not match namespace {namespace}"
    return f"it is behind {ahead.ref} in the StrictFIFO ClusterQueue {queue.name}" if ahead else ""


def foresee(view: View, ledger: Ledger, room: fit.Room | None, workload: Workload, queue: Account) -> Admission:
    forecast = whole = scheduling.forecast(ledger, workload, queue, view.flavors)
    if whole.outcome == "blocked" and any(pod_set.min_count for pod_set in workload.pod_sets):
        partial = scheduling.forecast(ledger, workload.at_fewest(), queue, view.flavors)
        if partial.outcome != "blocked":
            workload, forecast = workload.at_fewest(), partial
    sees_nodes = any(view.flavors[name].topology for chosen in forecast.flavors for name in chosen.values())
    checked = not view.our_checks.isdisjoint(queue.spec.checks)
    if forecast.outcome == "blocked" or not room:
        return Admission(whole, forecast, [], None, False, sees_nodes, checked)
    after, shapes = room.fork(), fit.gang(workload, forecast.flavors, view.flavors)
    after.evict({victim.uid for victim in forecast.victims})
    pods_fit = after.fits(shapes, surely=bool(forecast.victims))
    return Admission(whole, forecast, shapes, after, pods_fit, sees_nodes, checked)
