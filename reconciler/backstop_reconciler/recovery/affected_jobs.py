"""Which Workloads a loss has broken."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model.index import total
from backstop_reconciler.model.kubernetes import Pod
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.stored import PLANNED, Reason
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.placement import fit, matching
from backstop_reconciler.recovery import holders, stuck_pods


@dataclass(frozen=True, slots=True)
class AffectedJob:
    workload: Workload
    cause: str
    nodes: tuple[str, ...]
    pods: tuple[Pod, ...] = ()
    certain: bool = True
    reason: Reason = "failed"
    counts: bool = True
    """Whether the move counts towards `maxRequeuesPerHour`. A drain or a drill leaves that room for a real fault."""
    by: float = math.inf
    """For a planned move: from when the job is stopped even if it has no room."""
    may_hang: bool = False
    """For a planned move: a fault may also have hit the job."""

    @property
    def is_planned(self) -> bool:
        return self.reason in PLANNED

    @property
    def broken_pods(self) -> tuple[Pod, ...]:
        return () if self.is_planned else self.pods

    @property
    def first_node(self) -> str:
        """Empty for a stalled gang, which has lost none."""
        return next(iter(self.nodes), "")

    @property
    def only_lacks_a_node(self) -> bool:
        return self.reason in ("stranded", "cordoned")


def broken(view: ClusterView, losses: Mapping[str, Loss]) -> dict[str, AffectedJob]:
    """The Workloads with a pod on a failed device, by UID. Each appears once, however many such pods it has."""
    found: dict[str, list[holders.BrokenPod]] = {}
    # The node that has failed is named as the cause, ahead of peers on which the job has only crashed.
    for loss in sorted(losses.values(), key=lambda loss: (loss.only_crashed_programs, loss.node.name)):
        for entry in holders.of_loss(view, loss):
            workload = view.workload_of(entry.pod)
            if workload and is_current(view, workload, entry.pod):
                found.setdefault(workload.uid, []).append(entry)
    result = {}
    for uid, entries in found.items():
        entries = [entry for entry in entries if entry.is_certain] or entries
        pods = tuple({entry.pod.uid: entry.pod for entry in entries}.values())
        nodes, first = tuple(dict.fromkeys(pod.node for pod in pods)), entries[0]
        counts = not all(_is_only_ordered(losses[pod.node], pod) for pod in pods)
        result[uid] = AffectedJob(view.workloads[uid], first.cause, nodes, pods, first.is_certain, counts=counts)
    return result


def _is_only_ordered(loss: Loss, pod: Pod) -> bool:
    """Whether the pod moves only because someone has said so, by a drill or by declaring a fault.

    One that came afterwards tolerates our taint, and would be moved again and again.
    """
    ordered = all(fault.breaks_every_job and pod.bound_at <= loss.began(fault) for fault in loss.faults)
    return bool(loss.faults) and ordered and not loss.gone


def is_current(view: ClusterView, workload: Workload, pod: Pod) -> bool:
    """Whether this pod belongs to the Workload's current run."""
    recovery = workload.recovery
    if view.was_requeued_for(workload, pod):
        return False
    if workload.finished:
        return workload.finished == "failed" and pod.state == "failed"
    if not (workload.running and workload.admitted):
        return False
    if pod.state == "failed":
        earlier = pod.bound_at < workload.reserved_at or bool(recovery and pod.created <= recovery.since)
        return not (earlier or _is_replaced(view, workload, pod) or view.is_whole(workload))
    if pod.state == "terminating":
        # Kubernetes deletes the pods of a node that has been away for minutes, but nothing there can end them.
        is_stuck = pod.node in view.nodes and not view.nodes[pod.node].ready and stuck_pods.blocks_successor(view, pod)
        return is_stuck and not (stuck_pods.has_lost_its_peer(view, workload, pod) or view.is_whole(workload))
    return pod.state == "live"


def _is_replaced(view: ClusterView, workload: Workload, failed: Pod) -> bool:
    """Whether a newer pod has taken its place. Counting running pods cannot tell this once the job is finishing."""
    key = "newest pod", workload.uid
    if key not in view.cache:
        started = (pod.created for pod in view.pods_of[workload.uid] if pod.placed or pod.state == "succeeded")
        view.cache[key] = max(started, default=0)
    return failed.last_failure_at is not None and bool(view.cache[key] > failed.last_failure_at)


def stranded(view: ClusterView, losses: Mapping[str, Loss], room: fit.Room) -> dict[str, AffectedJob]:
    """Admitted Workloads with a pod that fits nowhere, if they are recovering or if a lost node would take it."""
    found = {}
    patience = view.settings.recovery.stranded_for
    for uid, shape in room.waiting:
        workload = view.workloads.get(uid)
        if not workload or uid in found or not (workload.running and workload.admitted):
            continue
        refused = [pod.unschedulable_since for pod in view.pods_of[uid] if not pod.node and pod.state == "live"]
        if not any(since is not None and view.now - since >= patience for since in refused):
            continue
        if workload.recovery and workload.requeued:
            found[uid] = AffectedJob(workload, workload.recovery.cause, workload.recovery.nodes, reason="stranded")
        elif affected := _stranded_by_loss(view, losses, workload, shape):
            found[uid] = affected
    return found


def _stranded_by_loss(
    view: ClusterView, losses: Mapping[str, Loss], workload: Workload, shape: fit.Shape
) -> AffectedJob | None:
    missed = (loss for loss in losses.values() if loss.only_for is None or workload.uid in loss.only_for)
    nodes = sorted(would_take(view, missed, shape), key=lambda name: losses[name].only_for is not None)
    if not nodes:
        return None
    node, has_failed = losses[nodes[0]].node, losses[nodes[0]].only_for is None
    state = "lost capacity" if has_failed else "is cordoned" if node.uid else "was deleted"
    cause = f"A pod fits no healthy node, since node {node.name} {state}"
    return AffectedJob(
        workload, cause, tuple(nodes[:8]), reason="stranded" if has_failed else "cordoned", counts=has_failed
    )


def would_take(view: ClusterView, losses: Iterable[Loss], shape: fit.Shape) -> Iterator[str]:
    for loss in sorted((loss for loss in losses if not loss.only_crashed_programs), key=lambda loss: loss.node.name):
        node = loss.node
        tenants = total(pod.requests for pod in view.pods_on[node.name] if pod.placed)
        # Of a deleted node only the accelerators are remembered.
        needs = shape.requests if node.uid else view.gpus(shape.requests)
        suits = matching.selects(shape.placement, node)
        if view.gpus(shape.requests) and suits and fit.slots(needs, {**node.allocatable, **loss.inventory}, tenants):
            yield node.name
