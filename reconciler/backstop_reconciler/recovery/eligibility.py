"""Why a job that a loss has broken is left alone, whichever scheduler it belongs to."""

from collections.abc import Collection

from backstop_core import names
from backstop_reconciler.model.decisions import Obstacle
from backstop_reconciler.model.kubernetes import Node, Taint
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.placement import matching
from backstop_reconciler.recovery import stuck_pods, suspects
from backstop_reconciler.recovery.affected_jobs import AffectedJob
from backstop_reconciler.recovery.budgets import Budgets, named
from backstop_reconciler.recovery.planned_moves import to_drain
from backstop_reconciler.recovery.survival import Survival

HOUR = 3600


def recent_requeues(view: ClusterView, workload: Workload, replaced_by: str) -> tuple[float, ...]:
    """When it was requeued in the last hour, counting the earlier Workloads of the owner `replaced_by`."""
    own = workload.recovery.requeues if workload.recovery else ()
    earlier = view.snapshot.state.requeues.get(replaced_by, {})
    times = (*own, *(at for uid, at in earlier.items() if uid != workload.uid))
    return tuple(at for at in times if view.now - at < HOUR)


def requeues_with(view: ClusterView, affected: AffectedJob, replaced_by: str = "") -> tuple[float, ...]:
    """The same, once the job has been moved for this cause."""
    earlier = recent_requeues(view, affected.workload, replaced_by)
    return (*earlier, round(view.now, 3)) if affected.counts else earlier


def by_budget(view: ClusterView, affected: AffectedJob, budgets: Budgets, why_whole: str = "") -> Obstacle | None:
    """For a job all of whose pods would be stopped."""
    if not (budget := budgets.against(view.pods_of[affected.workload.uid], affected.broken_pods)):
        return None
    why = f"that would take down healthy pods, which {named(budget)} forbids"
    return Obstacle("BlockedByBudget", why + (f". Nor is a pod replaced, since {why_whole}" if why_whole else ""))


def by_stuck_pod(view: ClusterView, affected: AffectedJob, stops_peer: bool) -> Obstacle | None:
    """The job could not come back, so no one may be evicted for it."""
    why = stuck_pods.obstacle(view, affected.workload, view.pods_of[affected.workload.uid], stops_peer)
    return Obstacle(stuck_pods.CANNOT_END, why) if why else None


def by_blocked_repair(view: ClusterView, affected: AffectedJob, staying: Collection[str]) -> Obstacle | None:
    """A healthy job is not moved for a repair that a job with one of these UIDs blocks all the same."""

    def is_blocked(node: str) -> bool:
        return any(workload.uid in staying for workload, _ in to_drain(view, view.nodes[node]))

    if affected.reason == "drained" and all(map(is_blocked, affected.nodes)):
        return Obstacle(
            "DrainBlocked", f"another job cannot leave node {affected.nodes[0]}, so the repair could not begin"
        )
    return None


def _ignored_taint(view: ClusterView, affected: AffectedJob) -> str:
    """The key of a taint that would not keep the job's new pods off a node that it is to leave, if there is one."""
    workload, recovery = affected.workload, affected.workload.recovery
    flavors = {what.flavor for what in workload.usage}
    placements = [pod_set.placement for pod_set in workload.pod_sets] + [pod.placement for pod in affected.pods]
    tolerations = [t for placement in placements for t in placement.tolerations]
    tolerations += (t for flavor in view.part.flavors if flavor.name in flavors for t in flavor.tolerations)
    for pod in affected.pods:
        node = view.nodes[pod.node]
        taints, began = _closing_taints(node), (record.since for record in (node.repair, node.maintenance) if record)
        # A toleration that a webhook adds shows only once the job has come back to that node.
        came_back = (
            recovery and pod.node in recovery.nodes and any(t <= recovery.since <= pod.created + 1 for t in began)
        )
        if taints and (came_back or all(matching.tolerates(tolerations, taint) for taint in taints)):
            return taints[0].key
    return ""


def _closing_taints(node: Node) -> list[Taint]:
    ours = [taint for taint in node.taints if taint.key == names.TAINT]
    return [*ours, Taint(names.UNSCHEDULABLE)] if node.cordoned else ours


def refusal(view: ClusterView, affected: AffectedJob, fate: Survival, breaker_open: bool) -> Obstacle | None:
    workload = affected.workload
    if workload.finished:
        return Obstacle("KilledByFault", "it had already failed for good. A higher backoffLimit would have saved it")
    if fate.code:
        return Obstacle(fate.code, fate.why)
    if not affected.certain:
        return Obstacle(
            "PossiblyAffected", "it is not known whether it holds that device, and its pod there looks well"
        )
    if suspicion := suspects.refusal(view, affected):
        return suspicion
    if affected.is_planned and (key := _ignored_taint(view, affected)):
        return Obstacle("DrainBlocked", f"its pods tolerate the taint {key}, so they could land on that node again")
    if breaker_open:
        return Obstacle("BreakerOpen", "too many nodes failed at once, and the circuit breaker is open")
    limit = view.settings.recovery.max_requeues_per_hour
    if affected.reason != "maintenance" and len(recent_requeues(view, workload, fate.replaced_by)) >= limit:
        return Obstacle(
            "RequeueLimit", f"it has had the {limit} requeues that an hour allows (does it tolerate our taint?)"
        )
    return None
