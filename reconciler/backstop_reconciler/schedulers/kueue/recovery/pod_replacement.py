"""A job that keeps its quota and its healthy pods: which pods must go, and what the new ones need."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model.kubernetes import HOSTNAME, Budget, Pod
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.stored import MAX_NAMED_PODS
from backstop_reconciler.placement import fit
from backstop_reconciler.recovery import restart_scope, stuck_pods
from backstop_reconciler.recovery.affected_jobs import AffectedJob
from backstop_reconciler.recovery.budgets import Budgets, named
from backstop_reconciler.schedulers.kueue.projection import missing_pods
from backstop_reconciler.schedulers.kueue.view import View


@dataclass(frozen=True, slots=True)
class Replacement:
    pods: tuple[Pod, ...]
    """Those that are replaced, as far as they still exist."""
    shapes: tuple[fit.Shape, ...]
    """All that the job lacks once they have gone."""
    evictable: tuple[Pod, ...]
    blocker: Budget | None
    """A budget that keeps one of the pods from being evicted."""
    by_kueue: bool
    """Kueue has tied its pods to nodes. It swaps a tainted node once the job has no pod left there."""
    choice: restart_scope.Choice

    def takes_down(self, pod: Pod) -> bool:
        return self.choice.restarts_group or any(pod.uid == own.uid for own in self.pods)

    @property
    def running(self) -> tuple[Pod, ...]:
        return tuple(pod for pod in self.pods if pod.placed)

    @property
    def count(self) -> int:
        return sum(shape.count for shape in self.shapes)

    @property
    def is_blocked(self) -> bool:
        """No pod has gone, and none may go."""
        return bool(self.blocker) and not self.evictable and self.count <= len(self.running)


def propose(
    view: View, losses: Mapping[str, Loss], affected: AffectedJob, budgets: Budgets
) -> tuple[Replacement | None, restart_scope.Choice]:
    workload, everything = affected.workload, view.pods_of[affected.workload.uid]
    levels = {pod_set.assigned_by for pod_set in workload.pod_sets} - {""}
    pods = _to_replace(view, affected, whole_nodes=bool(levels))
    judged = list(pods.values()) or successors(view, workload)
    swapping = bool(levels) and not any(pod.placed for pod in pods.values())
    choice = restart_scope.choose(view, workload, judged, swapping or affected.reason == "cordoned")
    if not choice.replaces or (affected.only_lacks_a_node and (levels or workload.requeued)):
        return None, choice
    going = everything if choice.restarts_group else pods.values()
    why_not = _why_no_swap(losses, affected, levels) if levels else ""
    if len(pods) >= MAX_NAMED_PODS:
        why_not = f"it has {len(pods)} pods to replace, and the limit is {MAX_NAMED_PODS - 1}"
    elif budget := budgets.against(going, affected.broken_pods):
        why_not = f"healthy pods would go too, which {named(budget)} forbids"
    elif stuck_pods.obstacle(view, workload, pods.values()):
        why_not = "a pod on a node that is not ready cannot be replaced alone"
    if why_not:
        return None, choice._replace(replaces=False, why_not=why_not)
    return _of(view, workload, tuple(pods.values()), affected.nodes, budgets, choice), choice


def _to_replace(view: View, affected: AffectedJob, whole_nodes: bool) -> dict[str, Pod]:
    """By UID. Kueue swaps a node only for all of a job's pods there."""
    pods = view.pods_of[affected.workload.uid]
    neighbours = (pod for pod in pods if whole_nodes and pod.node in affected.nodes and pod.placed)
    return {pod.uid: pod for pod in (*affected.pods, *_recorded(view, affected.workload), *neighbours)}


def with_all(view: View, first: Replacement, affected: AffectedJob, budgets: Budgets) -> Replacement:
    """All the pods that would follow this one. A budget is asked for one at a time."""
    return replace(
        _of(view, affected.workload, affected.pods, affected.nodes, budgets, first.choice), blocker=first.blocker
    )


def underway(view: View, workload: Workload, budgets: Budgets) -> Replacement:
    assert workload.recovery
    pods = _recorded(view, workload)
    choice = restart_scope.choose(view, workload, pods or successors(view, workload))
    return _of(view, workload, pods, workload.recovery.nodes, budgets, choice)


def successors(view: View, workload: Workload) -> list[Pod]:
    """Its pods that wait for a node."""
    return [pod for pod in view.pods_of[workload.uid] if not pod.node and pod.state == "live"]


def is_overdue(view: View, workload: Workload, deadlines: int = 1) -> bool:
    assert workload.recovery
    began = max(workload.recovery.phase_since, view.snapshot.leading_since)
    return view.now - began > workload.grace + deadlines * view.settings.recovery.replace_within


def _recorded(view: View, workload: Workload) -> tuple[Pod, ...]:
    uids = workload.recovery.pods if workload.recovery and workload.replacing else ()
    return tuple(view.index.pods[uid] for uid in uids if uid in view.index.pods)


def _why_no_swap(losses: Mapping[str, Loss], affected: AffectedJob, levels: Collection[str]) -> str:
    recovery = affected.workload.recovery if affected.workload.replacing else None
    if levels != {HOSTNAME}:
        return "Kueue swaps a node only if the Topology's last level is the hostname"
    if len({*affected.nodes, *affected.workload.unhealthy_nodes, *(recovery.nodes[:1] if recovery else ())}) > 1:
        return "Kueue swaps only one node of a job at a time"
    is_tainted = (loss := losses.get(affected.nodes[0])) and loss.closed and loss.only_for is None
    return "" if is_tainted else "Kueue has tied its pods to that node, which is not tainted"


def _of(
    view: View,
    workload: Workload,
    pods: tuple[Pod, ...],
    nodes: Sequence[str],
    budgets: Budgets,
    choice: restart_scope.Choice,
) -> Replacement:
    evictable, blocker = budgets.evictable(pod for pod in pods if pod.placed)
    lost = view.nodes[nodes[0]].labels if nodes and nodes[0] in view.nodes else {}
    shapes = tuple(_in_its_domain(shape, lost) for shape in missing_pods(view, workload, {pod.uid for pod in pods}))
    by_kueue = any(pod_set.assigned_by for pod_set in workload.pod_sets)
    # Kueue swaps nothing until all the job's pods have left the node.
    return Replacement(pods, shapes, () if by_kueue and blocker else tuple(evictable), blocker, by_kueue, choice)


def _in_its_domain(shape: fit.Shape, lost: Mapping[str, str]) -> fit.Shape:
    """Where a topology is required, a new pod must join the others in the lost node's rack or zone."""
    if not (topology := shape.placement.rules.topology):
        return shape
    for key in (topology.key, *(key for key, _ in topology.slices)):
        shape = fit.loosened(shape, key, lost[key]) if key in lost and key != HOSTNAME else fit.loosened(shape)
    return shape
