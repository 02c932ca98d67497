"""Pods that cannot end: which of them we abandon, and which keep their job from coming back.

On a Ready node such a pod has been killed, and is stuck in the driver. On a node that cannot be reached it may still
be running and writing, so its successor must not start unless that is known to be safe.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping

from backstop_core import names
from backstop_core.faults import DRILL
from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model.actions import AbandonPod, Steps, job_events
from backstop_reconciler.model.job_kinds import kind_of
from backstop_reconciler.model.kubernetes import KILL_SECONDS, Node, Pod
from backstop_reconciler.model.node_index import is_closed
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.recovery import survival

CANNOT_END = "PodCannotEnd"
UNREACHABLE_SECONDS = 60
"""How long after its grace period a pod on a node that cannot be reached is abandoned."""


def blocks_successor(view: ClusterView, pod: Pod) -> bool:
    """Whether the pod must be gone before another can do its work. Most controllers reuse its name."""
    if _single_writer_volume(view, pod) or not pod.owner:
        return True
    if pod.is_of_job:
        owner = view.index.owners.get(pod.owner.uid)
        return not owner or owner.awaits_old_pods
    return not kind_of(pod.owner).has_spare_pods


def awaits_old_pods(view: ClusterView, workload: Workload, going: Iterable[Pod] = ()) -> bool:
    """Whether it is a Job that makes new pods only once these, or its terminating ones, have gone."""
    old = (*going, *(pod for pod in view.pods_of[workload.uid] if pod.state == "terminating"))
    return any(pod.occupies and pod.is_of_job and blocks_successor(view, pod) for pod in old)


def peer_node(view: ClusterView, workload: Workload, lost_nodes: Collection[str]) -> str:
    """A Ready node on which a requeue stops one of the job's pods, or nothing. One with no fault is preferred."""
    nodes = view.node_index.named(pod.node for pod in view.pods_of[workload.uid] if pod.placed)
    return min((node.name for node in nodes if node.ready), key=lambda name: name in lost_nodes, default="")


def obstacle(view: ClusterView, workload: Workload, pods: Iterable[Pod], stops_peer: bool = False) -> str:
    """Names one of these pods that could not go if it were stopped, and the cure. Nothing if all can."""
    for pod in sorted((pod for pod in pods if pod.occupies), key=lambda pod: pod.name):
        if not ((node := view.nodes.get(pod.node)) and _keeps_its_pods(node) and blocks_successor(view, pod)):
            continue
        if why := _danger(view, pod, stops_peer or has_lost_its_peer(view, workload, pod)):
            return (
                f"its pod {pod.name} cannot end while node {node.name} is not ready, and may still be running: {why}. "
                f"Switch that node off, then run: kubectl taint node {node.name} "
                f"{names.OUT_OF_SERVICE}=nodeshutdown:NoExecute"
            )
    return ""


def of_recovery(view: ClusterView, workload: Workload) -> str:
    """As `obstacle`, for the pods that a recovery has already stopped."""
    return obstacle(view, workload, (pod for pod in view.pods_of[workload.uid] if pod.state == "terminating"))


def abandon(view: ClusterView, losses: Mapping[str, Loss]) -> Iterator[Steps]:
    """A live kubelet writes Running back over our Failed, so this is planned again until the pod has gone."""
    for node in view.node_index.named((*losses, *(node.name for node in view.node_index.where(is_closed)))):
        if node.ignored or (node.name in view.observed and not view.observes):
            continue
        for pod in view.pods_on[node.name]:
            is_due = pod.state == "terminating" or (pod.state == "failed" and not pod.is_forced)
            if not (is_due and pod.deadline and (workload := view.workload_of(pod))):
                continue
            why = _why_abandon(view, losses.get(node.name), node, workload, pod, view.now - pod.deadline)
            if why and not survival.opt_out(view, workload):
                owner = view.index.owners.get(pod.owner.uid) if pod.owner else None
                message = f"Its pod {pod.name} is marked as failed and deleted, so that it can be replaced. {why}"
                notices = job_events(workload, "PodAbandoned", message, pod.uid)
                yield (AbandonPod(pod, why, not (owner and owner.dies_marked), notices=notices),)


def _why_abandon(view: ClusterView, loss: Loss | None, node: Node, workload: Workload, pod: Pod, late: float) -> str:
    if node.ready:
        is_stuck = loss and _has_failed_device(loss) and view.gpus(pod.requests) and late >= KILL_SECONDS
        return f"It outlived its kill on node {node.name}, which has a failed device" if is_stuck else ""
    if late < UNREACHABLE_SECONDS or not (loss or workload.in_recovery):
        return ""
    is_ending = any(
        _is_reachable(view, peer) and not peer.outlives_its_kill(view.now) for peer in _peers(view, workload)
    )
    danger = _danger(view, pod, has_lost_its_peer(view, workload, pod) and not is_ending)
    return "" if danger else f"It cannot end while node {node.name} is not ready"


def _peers(view: ClusterView, workload: Workload) -> list[Pod]:
    """The job's pods on its `peer_node` that have not ended yet."""
    pods = view.pods_on[workload.recovery.peer_node] if workload.recovery and workload.recovery.peer_node else ()
    return [pod for pod in pods if pod.state == "terminating" and view.index.workload_of.get(pod.uid) == workload.uid]


def has_lost_its_peer(view: ClusterView, workload: Workload, pod: Pod) -> bool:
    """Whether a pod that ran together with this one has ended, or is ending on a node that can still be reached."""
    ran_then = workload.recovery and pod.bound_at < workload.recovery.peer_stopped_at
    return bool(ran_then) and all(_is_reachable(view, peer) for peer in _peers(view, workload))


def _is_reachable(view: ClusterView, pod: Pod) -> bool:
    return pod.node in view.nodes and view.nodes[pod.node].ready


def _has_failed_device(loss: Loss) -> bool:
    is_withheld = bool(loss.withdrawn) and not (loss.plugin_away or loss.explained)
    return is_withheld or any(fault.wants_fence and fault.reason != DRILL for fault in loss.node.faults)


def _keeps_its_pods(node: Node) -> bool:
    """Kubernetes itself removes the pods of a node that is marked out of service."""
    return not node.ready and all(taint.key != names.OUT_OF_SERVICE for taint in node.taints)


def _danger(view: ClusterView, pod: Pod, peer_is_stopped: bool) -> str:
    """Why the pod must not be abandoned on a node that cannot be reached. Nothing if it may be."""
    if not pod.is_of_job:
        return f"a {pod.owner.kind if pod.owner else 'bare Pod'} must not have two copies of one pod"
    if volume := _single_writer_volume(view, pod):
        return f"{volume} may have only one writer"
    if not (peer_is_stopped or pod.safe_to_force):
        return f"no pod on a Ready node is stopped with it, and it lacks the annotation {names.SAFE_TO_FORCE}"
    return ""


def _single_writer_volume(view: ClusterView, pod: Pod) -> str:
    """A claim that cannot be read is taken for one."""
    claims = view.index.surroundings.claims.get(pod.namespace, {})
    for name in pod.placement.rules.claims:
        if name not in claims or claims[name].single_writer:
            return f"its claim {name}"
    return "its disk" if pod.has_block_device else ""
