"""A job that keeps its quota and its healthy pods: which pods must go, and what the new ones need."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model.kubernetes import HOSTNAME, NO_RULES, Budget, Pod
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.stored import MAX_NAMED_PODS
from backstop_reconciler.model.surroundings import POD_SET_LABEL
from backstop_reconciler.placement import fit
from backstop_reconciler.recovery import mending, stuck_pods
from backstop_reconciler.recovery.affected import AffectedJob
from backstop_reconciler.recovery.budgets import Budgets, named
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
    choice: mending.Choice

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
    view: View, losses: Mapping[str, Loss], hit: AffectedJob, budgets: Budgets
) -> tuple[Replacement | None, mending.Choice]:
    workload, everything = hit.workload, view.pods_of[hit.workload.uid]
    levels = {pod_set.assigned_by for pod_set in workload.pod_sets} - {""}
    pods = {pod.uid: pod for pod in (*hit.pods, *_recorded(view, workload))}
    if levels:
        pods |= {pod.uid: pod for pod in everything if pod.node in hit.nodes and pod.placed}
    judged = list(pods.values()) or successors(view, workload)
    swapping = bool(levels) and not any(pod.placed for pod in pods.values())
    choice = mending.choose(view, workload, judged, swapping or hit.drained)
    if not choice.replaces or (hit.stranded and (levels or workload.requeued)):
        return None, choice
    going = everything if choice.restarts_group else pods.values()
    why_not = _why_no_swap(losses, hit, levels) if levels else ""
    if len(pods) >= MAX_NAMED_PODS:
        why_not = f"it has {len(pods)} pods to replace, and the limit is {MAX_NAMED_PODS - 1}"
    elif budget := budgets.against(going, hit.broken_pods):
        why_not = f"healthy pods would go too, which {named(budget)} forbids"
    elif stuck_pods.obstacle(view, workload, pods.values()):
        why_not = "a pod on a node that is not ready cannot be replaced alone"
    if why_not:
        return None, choice._replace(replaces=False, why_not=why_not)
    return _of(view, workload, tuple(pods.values()), hit.nodes, budgets, choice), choice


def underway(view: View, workload: Workload, budgets: Budgets) -> Replacement:
    assert workload.recovery
    pods = _recorded(view, workload)
    choice = mending.choose(view, workload, pods or successors(view, workload))
    return _of(view, workload, pods, workload.recovery.nodes, budgets, choice)


def successors(view: View, workload: Workload) -> list[Pod]:
    """Its pods that wait for a node."""
    return [pod for pod in view.pods_of[workload.uid] if not pod.node and pod.state == "live"]


def is_overdue(view: View, workload: Workload, deadlines: int = 1) -> bool:
    assert workload.recovery
    grace = max((pod_set.grace for pod_set in workload.pod_sets), default=0)
    began = max(workload.recovery.phase_since, view.snapshot.leading_since)
    return view.now - began > grace + deadlines * view.settings.recovery.replace_within


def _recorded(view: View, workload: Workload) -> tuple[Pod, ...]:
    uids = workload.recovery.pods if workload.recovery and workload.replacing else ()
    return tuple(view.index.pods[uid] for uid in uids if uid in view.index.pods)


def _why_no_swap(losses: Mapping[str, Loss], hit: AffectedJob, levels: Collection[str]) -> str:
    recovery = hit.workload.recovery if hit.workload.replacing else None
    if levels != {HOSTNAME}:
        return "Kueue swaps a node only if the Topology's last level is the hostname"
    if len({*hit.nodes, *hit.workload.unhealthy_nodes, *(recovery.nodes[:1] if recovery else ())}) > 1:
        return "Kueue swaps only one node of a job at a time"
    return "" if losses[hit.nodes[0]].closed else "Kueue has tied its pods to that node, which is not tainted"


def _of(
    view: View,
    workload: Workload,
    pods: tuple[Pod, ...],
    nodes: Sequence[str],
    budgets: Budgets,
    choice: mending.Choice,
) -> Replacement:
    evictable, blocker = budgets.evictable(pod for pod in pods if pod.placed)
    lost = view.nodes[nodes[0]].labels if nodes and nodes[0] in view.nodes else {}
    shapes = tuple(_in_its_domain(shape, lost) for shape in missing(view, workload, {pod.uid for pod in pods}))
    by_kueue = any(pod_set.assigned_by for pod_set in workload.pod_sets)
    # Kueue swaps nothing until all the job's pods have left the node.
    return Replacement(pods, shapes, () if by_kueue and blocker else tuple(evictable), blocker, by_kueue, choice)


def missing(view: View, workload: Workload, going: Collection[str]) -> Iterator[fit.Shape]:
    """A pod's own labels and claims are known from its successor if that exists, or else from itself."""
    templates, pods = fit.admitted_gang(workload, view.flavors), view.pods_of[workload.uid]
    left = Counter({template.pod_set: template.count for template in templates})

    def take(pod: Pod) -> fit.Shape | None:
        name, gpus = pod.labels.get(POD_SET_LABEL), view.gpus(pod.requests)
        its = (t for t in templates if (t.pod_set == name if name in left else view.gpus(t.requests) == gpus))
        if template := next((template for template in its if left[template.pod_set]), None):
            left[template.pod_set] -= 1
        return template

    staying = {pod.name: pod for pod in pods if pod.placed and pod.uid not in going}
    for pod in staying.values():
        take(pod)
    around, seen = view.index.surroundings, set(staying)
    others = sorted((pod for pod in pods if pod.state != "succeeded"), key=lambda pod: (bool(pod.node), -pod.created))
    for pod in (*others, *reversed(around.former.get(workload.uid, {}).values())):
        if pod.name not in seen and (rules := pod.placement.rules) is not NO_RULES and (template := take(pod)):
            seen.add(pod.name)
            scratch = () if around.scratch_roams(pod) else rules.scratch
            rules = rules._replace(topology=template.placement.rules.topology, scratch=scratch)
            placement = dataclasses.replace(template.placement, rules=rules)
            yield fit.Shape(1, template.requests, placement, pod.namespace, pod.labels)
    yield from (template.times(left[template.pod_set]) for template in templates if left[template.pod_set])


def _in_its_domain(shape: fit.Shape, lost: Mapping[str, str]) -> fit.Shape:
    """Where a topology is required, a new pod must join the others in the lost node's rack or zone."""
    topology = shape.placement.rules.topology
    for key in (topology.key, *(key for key, _ in topology.slices)) if topology else ():
        shape = fit.loosened(shape, key, lost[key]) if key in lost and key != HOSTNAME else fit.loosened(shape)
    return shape
