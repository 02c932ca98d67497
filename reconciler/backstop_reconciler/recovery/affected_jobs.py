"""Which Workloads a loss has broken."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from backstop_core.faults import CLOCK_SLACK, DRILL, MONITOR, OPERATOR, WHOLE_NODE, WITHDRAWN, Fault, Holder
from backstop_core.text import duration
from backstop_reconciler.fleet import clocks
from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model.index import total
from backstop_reconciler.model.kubernetes import Node, Pod
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.stored import CapacityDrop
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.placement import fit, matching
from backstop_reconciler.recovery import stuck_pods
from backstop_reconciler.repair import needs

STATUS_LAG = 30
"""A pod may crash this long before the kubelet reports the GPU that did it."""
AFTER_DROP = 40 * 60
"""Later trouble is not put down to a drop in allocatable. A job may hang for 30 minutes before it times out."""
AFTER_FAULT = 6 * 3600
"""The same where the agent has found failed hardware on the node, which makes a coincidence less likely."""
PLUGIN_FORGOTTEN = 6 * 60
"""A kubelet zeroes the capacity of a plugin that has been away for five minutes. If it stands, the plugin is live."""
MAX_UNSTATED_SKEW = 3600
"""A pod with a holder's name that came this long after the fault is another pod, whatever the node's clock says."""
_NAMESAKE = ". A pod named {} held it before this one was made, by the node's clock, which may be slow"


@dataclass(frozen=True, slots=True)
class AffectedJob:
    workload: Workload
    cause: str
    nodes: tuple[str, ...]
    pods: tuple[Pod, ...] = ()
    certain: bool = True
    stranded: bool = False
    """Nothing of it is broken, but a pod has no node to go to."""
    drained: bool = False
    """The node that it lacks has not failed, and is only cordoned or deleted."""
    healthy: bool = False
    """Its pods are only in the way of a repair."""
    counts: bool = True
    """Its move counts towards `maxRequeuesPerHour`. A drain's and a drill's do not, so they leave room for a fault."""

    @property
    def broken_pods(self) -> tuple[Pod, ...]:
        return () if self.healthy else self.pods


def broken(view: ClusterView, losses: Mapping[str, Loss]) -> dict[str, AffectedJob]:
    """The Workloads with a pod on a failed device, by UID. Each appears once, however many such pods it has."""
    found: dict[str, list[tuple[bool, Pod, str]]] = {}
    for _, loss in sorted(losses.items()):
        for certain, pod, cause in _suspects(view, loss):
            workload = view.workload_of(pod)
            if workload and _is_current(view, workload, pod):
                found.setdefault(workload.uid, []).append((certain, pod, cause))
    result = {}
    for uid, entries in found.items():
        entries = [entry for entry in entries if entry[0]] or entries
        pods = tuple({pod.uid: pod for _, pod, _ in entries}.values())
        nodes = tuple(sorted({pod.node for pod in pods}))
        counts = not all(_is_only_ordered(losses[pod.node], pod) for pod in pods)
        result[uid] = AffectedJob(view.workloads[uid], entries[0][2], nodes, pods, certain=entries[0][0], counts=counts)
    return result | {
        uid: job for uid, job in _drained(view, losses).items() if not (uid in result and result[uid].certain)
    }


def _is_only_ordered(loss: Loss, pod: Pod) -> bool:
    """Whether the pod moves only because someone has said so, by a drill or by declaring a fault.

    One that came afterwards tolerates our taint, and would be moved again and again.
    """
    ordered = all(fault.breaks_every_job and pod.bound_at <= loss.began(fault) for fault in loss.faults)
    return bool(loss.faults) and ordered and not loss.gone


def to_drain(view: ClusterView, node: Node) -> Iterator[tuple[Workload, Pod]]:
    """The running pods that must be moved for this node's repair, each with its job."""
    if node.fenced and (repair := node.repair) and repair.drains:
        for pod in needs.in_the_way(view, node, repair.action, repair.gpus):
            if pod.placed and (workload := view.workload_of(pod)) and _is_current(view, workload, pod):
                yield workload, pod


def _drained(view: ClusterView, losses: Mapping[str, Loss]) -> dict[str, AffectedJob]:
    found: dict[str, list[Pod]] = {}
    for _, loss in sorted(losses.items()):
        for workload, pod in to_drain(view, loss.node):
            found.setdefault(workload.uid, []).append(pod)
    return {
        uid: AffectedJob(
            view.workloads[uid],
            f"Node {pods[0].node} is being emptied for its repair",
            tuple(dict.fromkeys(pod.node for pod in pods)),
            tuple(pods),
            healthy=True,
            counts=False,
        )
        for uid, pods in found.items()
    }


def _is_current(view: ClusterView, workload: Workload, pod: Pod) -> bool:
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


def _suspects(view: ClusterView, loss: Loss) -> Iterator[tuple[bool, Pod, str]]:
    """For each pod that the loss may have broken: whether that is certain, the pod, and the cause in words."""
    node = loss.node
    pods = sorted(view.pods_on[node.name], key=lambda pod: pod.uid)
    for fault in loss.faults:
        cause = f"{fault.kind.replace('gpu', 'GPU').replace('nic', 'NIC')} {fault.device} on node {node.name} failed"
        for certain, pod, doubt in _on_device(view, loss, fault, pods):
            if fault.reason == DRILL:
                yield True, pod, f"Node {node.name} is in a drill"
            elif fault.device == WHOLE_NODE and fault.source in (MONITOR, OPERATOR):
                yield certain, pod, f"Node {node.name} has a fault ({fault.message}){'' if certain else doubt}"
            else:
                yield certain, pod, f"{cause} ({fault.message}){'' if certain else doubt}"
    if loss.gone:
        state = "was deleted" if loss.gone.cause == "Deleted" else "is not ready"
        yield from ((True, pod, f"Node {node.name} {state}") for pod in pods)
    yield from _on_withdrawn_gpus(view, loss, pods)
    if loss.withdrawn:
        yield from _under_drop(view, loss, loss.withdrawn, pods)


def _on_withdrawn_gpus(view: ClusterView, loss: Loss, pods: list[Pod]) -> Iterator[tuple[bool, Pod, str]]:
    """A harmless Xid breaks no job. But a holder that then fails may not get its GPU back."""
    record = loss.node.record
    for fault in (fault for fault in loss.node.faults if fault.reason == WITHDRAWN):
        named = {holder.pod for holder in record.holders.get(fault.device, ())} if record else set()
        for pod in pods:
            held_it = f"{pod.namespace}/{pod.name}" in named and pod.bound_at <= fault.since - clocks.stated(loss.node)
            if held_it and _is_troubled(view, loss, pod, fault.since):
                yield True, pod, f"GPU {fault.device} on node {loss.node.name} is withdrawn, and {_trouble(pod)}"


def _trouble(pod: Pod) -> str:
    return f"pod {pod.name} there failed, restarted or turned unready"


def _under_drop(view: ClusterView, loss: Loss, drop: CapacityDrop, pods: list[Pod]) -> Iterator[tuple[bool, Pod, str]]:
    """For the missing GPUs that no agent has accounted for."""
    for resource, offered, since in reversed(drop.falls):
        count = drop.inventory.get(resource, 0)
        if (loss.plugin_away and not offered) or offered >= count - _accounted_for(loss, count):
            continue
        cause = f"Node {loss.node.name} offers only {offered} of its {count} {resource}"
        has_capacity = loss.node.ready and loss.node.capacity.get(resource, 0) > 0
        is_all_withheld = not offered and has_capacity and view.now - since >= PLUGIN_FORGOTTEN
        # A pod that came later was given a good GPU.
        users = [pod for pod in pods if pod.requests.get(resource) and pod.bound_at <= since]
        for pod in users:
            # The kubelet stamps a pod's trouble by the node's clock.
            troubled = _is_troubled(view, loss, pod, since + clocks.stated(loss.node))
            held = sum(p.requests[resource] for p in users if p.placed and view.workload_of(p) is view.workload_of(pod))
            if troubled:
                yield True, pod, f"{cause}, and {_trouble(pod)}"
            elif troubled is None and loss.explained:
                yield False, pod, f"{cause}, and pod {pod.name} there failed or restarted at an unknown time"
            elif loss.explained:
                continue
            elif is_all_withheld:
                yield True, pod, f"{cause}, and its device plugin has withheld them for {duration(PLUGIN_FORGOTTEN)}"
            elif view.settings.recovery.trust_allocatable and held > offered:
                yield True, pod, f"{cause}, and this job holds {held}"
            else:
                yield False, pod, f"{cause}, and no agent there can tell why"


def _is_troubled(view: ClusterView, loss: Loss, pod: Pod, at: float) -> bool | None:
    """Whether it had trouble near this time on its node's clock. None if its status does not say when."""
    until = at + (AFTER_FAULT if loss.faults else AFTER_DROP)
    if pod.last_failure_at == float("inf"):
        return view.now + clocks.stated(loss.node) <= until or None
    return pod.last_failure_at is not None and at - STATUS_LAG <= pod.last_failure_at <= until


def _accounted_for(loss: Loss, count: int) -> int:
    """How many missing units belong to GPUs whose pods the agent has named. Those cannot be another pod's."""
    if not (record := loss.node.record):
        return 0
    faults = (*loss.faults, *(fault for fault in record.faults if fault.is_withdrawal))
    named = {f.device for f in faults if f.kind == "gpu" and ":" in f.device and record.names_all_holders(f.device)}
    return len(named) * max(1, count // (len(record.inventory.gpus) or count))


def _on_device(view: ClusterView, loss: Loss, fault: Fault, pods: list[Pod]) -> Iterator[tuple[bool, Pod, str]]:
    """Also gives the words for a doubt that has a cause of its own."""
    record = loss.node.record
    assert record
    holders = {holder.pod: holder for holder in record.holders.get(fault.device, ())}
    complete, since = record.names_all_holders(fault.device), loss.began(fault)
    unnamed = ", and its agent could not name all the pods there" if fault.device in record.holders else ""
    for pod in pods:
        workload, gpus = view.workload_of(pod), view.gpus(pod.requests)
        if not workload or (fault.fabric and view.gpu_count(workload) == 1):
            continue
        holder, recovery = holders.get(f"{pod.namespace}/{pod.name}"), workload.recovery
        # After a requeue, a new pod with the same name may start within the slack, so none is allowed.
        requeued = bool(recovery and max((recovery.since, *recovery.requeues)) + CLOCK_SLACK >= since)
        # With another monitor's fault, the device plugin may go on handing out the GPU until the node is fenced.
        slack, doubt = 0 if requeued else MAX_UNSTATED_SKEW if fault.source == MONITOR else CLOCK_SLACK, ""
        if holder and _is_holder(view, loss, fault, holder, workload, pod, slack):
            certain = holder.certain
        elif pod.bound_at > since + slack:
            dealt_with = fault.breaks_every_job or (requeued and recovery and loss.node.name in recovery.nodes)
            if holder and not dealt_with and pod.bound_at <= since + MAX_UNSTATED_SKEW:
                yield False, pod, _NAMESAKE.format(pod.name)
            continue
        elif fault.kind == "nic" and gpus and pod.host_devices and _spans_nodes(view, workload):
            certain = ":" in fault.device
        elif holder and (complete or fault.kind != "switch"):
            certain, doubt = False, _NAMESAKE.format(pod.name)
        elif fault.kind == "nic":
            # The kubelet hands out NICs as extended resources too.
            if complete or not gpus or not any("/" in name for name in pod.requests.keys() - gpus.keys()):
                continue
            certain, doubt = False, unnamed
        elif gpus and (not complete or fault.breaks_every_job or fault.source == MONITOR):
            certain, doubt = fault.kind == "switch", unnamed
        else:
            continue
        has_all = fault.kind == "gpu" and ":" in fault.device and gpus == loss.inventory
        if fault.kind == "gpu" and fault.source == MONITOR:
            # No monitor names the GPU, so only a job that has all of them is sure to have that one.
            has_all = (
                view.gpus(total(p.requests for p in pods if p.placed and view.workload_of(p) is workload))
                == loss.inventory
            )
        yield (
            certain or has_all or fault.breaks_every_job or bool(_is_troubled(view, loss, pod, fault.since)),
            pod,
            doubt,
        )


def _spans_nodes(view: ClusterView, workload: Workload) -> bool:
    return len({pod.node for pod in view.pods_of[workload.uid]} - {""}) > 1


def _is_holder(
    view: ClusterView, loss: Loss, fault: Fault, holder: Holder, workload: Workload, pod: Pod, slack: float
) -> bool:
    """Whether the agent means this pod, and not an earlier one with the same name."""
    seen = holder.at - (fault.since - loss.began(fault))
    if pod.created <= seen + slack:
        return True
    # Holders outlast a device's first fault, so the name may be that of a pod which we have already replaced.
    if (
        (recovery := workload.recovery)
        and loss.node.name in recovery.nodes
        and seen <= recovery.since <= pod.created + 1
    ):
        return False
    # The agent asks the kubelet at every poll. If the pod was there before the fault, the agent has seen this very
    # pod, and only a slow clock makes it look earlier.
    first = min(loss.began(other) for other in loss.faults if other.device == fault.device)
    return pod.bound_at + view.settings.detection.poll_interval + CLOCK_SLACK <= first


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
            found[uid] = AffectedJob(workload, workload.recovery.cause, workload.recovery.nodes, stranded=True)
            continue
        missed = (loss for loss in losses.values() if loss.only_for is None or uid in loss.only_for)
        nodes = sorted(would_take(view, missed, shape), key=lambda name: losses[name].only_for is not None)
        if nodes:
            node, drained = losses[nodes[0]].node, losses[nodes[0]].only_for is not None
            state = "lost capacity" if not drained else "is cordoned" if node.uid else "was deleted"
            cause = f"A pod fits no healthy node, since node {node.name} {state}"
            found[uid] = AffectedJob(
                workload, cause, tuple(nodes[:8]), stranded=True, drained=drained, counts=not drained
            )
    return found


def would_take(view: ClusterView, losses: Iterable[Loss], shape: fit.Shape) -> Iterator[str]:
    for loss in sorted(losses, key=lambda loss: loss.node.name):
        node = loss.node
        tenants = total(pod.requests for pod in view.pods_on[node.name] if pod.placed)
        # Of a deleted node only the accelerators are remembered.
        needs = shape.requests if node.uid else view.gpus(shape.requests)
        suits = matching.selects(shape.placement, node)
        if view.gpus(shape.requests) and suits and fit.slots(needs, {**node.allocatable, **loss.inventory}, tenants):
            yield node.name
