"""Which Workloads a loss has broken."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from backstop_core.faults import DRILL, Fault
from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model import Pod, Workload
from backstop_reconciler.model.index import total
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.placement import fit, matching

CLOCK_SLACK = 2
"""Seconds by which a node's clock may differ from the API server's."""
STATUS_LAG = 30
"""A pod may crash this long before the kubelet reports the GPU that did it."""


@dataclass(frozen=True, slots=True)
class AffectedJob:
    workload: Workload
    cause: str
    nodes: tuple[str, ...]
    pods: tuple[Pod, ...] = ()
    certain: bool = True
    stranded: bool = False
    """Nothing of it is broken, but a pod has no node to go to."""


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
        result[uid] = AffectedJob(view.workloads[uid], entries[0][2], nodes, pods, certain=entries[0][0])
    return result


def _is_current(view: ClusterView, workload: Workload, pod: Pod) -> bool:
    """Whether this pod belongs to the Workload's current run."""
    recovery = workload.recovery
    if recovery and pod.uid in recovery.pods:
        return False
    if workload.finished:
        return workload.finished == "failed" and pod.state == "failed"
    if not (workload.running and workload.admitted):
        return False
    if pod.state == "failed":
        earlier = pod.bound_at < workload.reserved_at or bool(recovery and pod.created <= recovery.since)
        return not (earlier or _is_replaced(view, workload, pod) or view.is_whole(workload))
    return pod.state == "live"


def _is_replaced(view: ClusterView, workload: Workload, failed: Pod) -> bool:
    """Whether a newer pod has taken its place. Counting running pods cannot tell this once the job is finishing."""
    key = "newest pod", workload.uid
    if key not in view.worked_out:
        started = (pod.created for pod in view.pods_of[workload.uid] if pod.placed or pod.state == "succeeded")
        view.worked_out[key] = max(started, default=0)
    return failed.troubled_at is not None and bool(view.worked_out[key] > failed.troubled_at)


def _suspects(view: ClusterView, loss: Loss) -> Iterator[tuple[bool, Pod, str]]:
    """For each pod that the loss may have broken: whether that is certain, the pod, and the cause in words."""
    node = loss.node
    pods = sorted(view.pods_on[node.name], key=lambda pod: pod.uid)
    for fault in loss.faults:
        cause = f"{fault.kind.replace('gpu', 'GPU').replace('nic', 'NIC')} {fault.device} on node {node.name} failed"
        for certain, pod in _on_device(view, loss, fault, pods):
            drill = fault.reason == DRILL
            yield certain or drill, pod, f"Node {node.name} is in a drill" if drill else f"{cause} ({fault.message})"
    if loss.gone:
        state = "was deleted" if loss.gone.cause == "Deleted" else "is not ready"
        yield from ((True, pod, f"Node {node.name} {state}") for pod in pods)
    if drop := loss.withdrawn:
        for resource, count in drop.inventory.items():
            offered = node.allocatable.get(resource, 0)
            cause = f"Node {node.name} offers only {offered} of its {count} {resource}"
            # A pod that came later was given a good GPU.
            users = [pod for pod in pods if pod.requests.get(resource) and pod.bound_at <= drop.since]
            for pod in users if offered < count - _accounted_for(loss, count) else ():
                if pod.troubled_at is not None and pod.troubled_at >= drop.since - STATUS_LAG:
                    yield True, pod, f"{cause}, and pod {pod.name} there failed, restarted or turned unready"
                elif view.settings.recovery.trust_allocatable and not loss.explained:
                    mine = view.workload_of(pod)
                    held = sum(p.requests[resource] for p in users if p.placed and view.workload_of(p) is mine)
                    if held > offered:
                        yield True, pod, f"{cause}, and this job holds {held}"


def _accounted_for(loss: Loss, count: int) -> int:
    """How many missing units belong to failed GPUs whose pods the agent has named. Those cannot be another pod's."""
    if not (record := loss.node.record):
        return 0
    named = {f.device for f in loss.faults if f.kind == "gpu" and ":" in f.device and f.device in record.holders}
    return len(named) * max(1, count // (len(record.inventory.gpus) or count))


def _on_device(view: ClusterView, loss: Loss, fault: Fault, pods: list[Pod]) -> Iterator[tuple[bool, Pod]]:
    assert loss.node.record
    named = loss.node.record.holders.get(fault.device)
    holders = {holder.pod: holder for holder in named or ()}
    for pod in pods:
        workload, gpus = view.workload_of(pod), view.gpus(pod.requests)
        if not workload or (fault.fabric and sum(view.gpu_usage(workload.usage).values()) == 1):
            continue
        holder = holders.get(f"{pod.namespace}/{pod.name}")
        # After a requeue, a new pod with the same name may start within the slack, so none is allowed.
        slack = 0 if workload.recovery and workload.recovery.since >= fault.since else CLOCK_SLACK
        if holder and pod.created <= holder.at + slack:
            certain = holder.certain
        elif pod.bound_at > fault.since + slack or not gpus:
            continue
        elif fault.kind == "nic":
            if not (pod.host_devices and len({other.node for other in view.pods_of[workload.uid]} - {""}) > 1):
                continue
            certain = ":" in fault.device
        elif named is None or fault.reason == DRILL:
            certain = fault.kind == "switch"
        else:
            continue
        has_all = fault.kind == "gpu" and ":" in fault.device and gpus == loss.inventory
        crashed = pod.troubled_at is not None and pod.troubled_at >= fault.since - STATUS_LAG
        yield certain or has_all or crashed, pod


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
        elif nodes := tuple(_would_take(view, losses.values(), shape)):
            cause = f"A pod fits no healthy node, since node {nodes[0]} lost capacity"
            found[uid] = AffectedJob(workload, cause, nodes[:8], stranded=True)
    return found


def _would_take(view: ClusterView, losses: Iterable[Loss], shape: fit.Shape) -> Iterator[str]:
    for loss in sorted(losses, key=lambda loss: loss.node.name):
        node = loss.node
        tenants = total(pod.requests for pod in view.pods_on[node.name] if pod.placed)
        # Of a deleted node only the accelerators are remembered.
        needs = shape.requests if node.uid else view.gpus(shape.requests)
        suits = matching.selects(shape.placement, node)
        if view.gpus(shape.requests) and suits and fit.slots(needs, {**node.allocatable, **loss.inventory}, tenants):
            yield node.name
