"""Which pods a loss has broken, and whether that is certain."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from backstop_core.faults import CLOCK_SLACK, DRILL, MONITOR, OPERATOR, WHOLE_NODE, WITHDRAWN, Fault, Holder
from backstop_core.notices import Notice, Ref
from backstop_core.text import duration
from backstop_reconciler.fleet import clocks
from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model.actions import Plan
from backstop_reconciler.model.index import total
from backstop_reconciler.model.kubernetes import Pod
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.stored import CapacityDrop
from backstop_reconciler.model.view import ClusterView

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
CRASH_IS_FRESH = 300
"""For this long a crash moves its job. Later the program may have restarted inside its pod, which we cannot see."""
CRASHES_AFTER = CLOCK_SLACK + 1
"""No program crashes this soon after its pod was bound. A pod that seems to have is the successor of one that did."""
_NAMESAKE = ". A pod named {} held it before this one was made, by the node's clock, which may be slow"


class BrokenPod(NamedTuple):
    is_certain: bool
    pod: Pod
    cause: str


class _Match(NamedTuple):
    is_certain: bool
    detail: str = ""
    """Words to add to the cause."""


def of_loss(view: ClusterView, loss: Loss) -> Iterator[BrokenPod]:
    """Each pod that the loss may have broken. One pod may appear for several faults."""
    node = loss.node
    pods = sorted(view.pods_on[node.name], key=lambda pod: pod.uid)
    for fault in loss.faults:
        named = {holder.pod: holder for holder in node.record.holders.get(fault.device, ())} if node.record else {}
        device, cause = _FailedDevice(view, loss, fault, pods, named), _cause(node.name, fault)
        for pod in pods:
            if match := device.match(pod):
                is_certain = match.is_certain or fault.reason == DRILL
                yield BrokenPod(is_certain, pod, cause if is_certain else cause + match.detail)
    if loss.gone:
        state = "was deleted" if loss.gone.cause == "Deleted" else "is not ready"
        yield from (BrokenPod(True, pod, f"Node {node.name} {state}") for pod in pods)
    yield from _on_withdrawn_gpus(view, loss, pods)
    if loss.withdrawn:
        yield from _under_drop(view, loss, loss.withdrawn, pods)


def namesakes(loss: Loss, fault: Fault, pod: Pod) -> list[Holder]:
    """The holders of the fault's device that have this pod's name. One may be an earlier pod."""
    named = loss.node.record.holders.get(fault.device, ()) if loss.node.record else ()
    return [holder for holder in named if holder.pod == f"{pod.namespace}/{pod.name}"]


def _cause(node: str, fault: Fault) -> str:
    if fault.reason == DRILL:
        return f"Node {node} is in a drill"
    if fault.device == WHOLE_NODE and (fault.source in (MONITOR, OPERATOR) or fault.kind == "host"):
        return f"Node {node} has a fault ({fault.message})"
    if fault.kills:
        return f"An NVLink error crashed the program on GPU {fault.device} of node {node} ({fault.message})"
    kind = fault.kind.replace("gpu", "GPU").replace("nic", "NIC")
    return f"{kind} {fault.device} on node {node} failed ({fault.message})"


def _on_withdrawn_gpus(view: ClusterView, loss: Loss, pods: list[Pod]) -> Iterator[BrokenPod]:
    """A harmless Xid breaks no job. But a holder that then fails may not get its GPU back."""
    for fault in (fault for fault in loss.node.faults if fault.reason == WITHDRAWN):
        for pod in pods:
            held_it = namesakes(loss, fault, pod) and pod.bound_at <= fault.since - clocks.stated(loss.node)
            if held_it and _is_troubled(view, loss, pod, fault.since):
                yield BrokenPod(
                    True, pod, f"GPU {fault.device} on node {loss.node.name} is withdrawn, and {_trouble(pod)}"
                )


def _trouble(pod: Pod) -> str:
    return f"pod {pod.name} there failed, restarted or turned unready"


def _under_drop(view: ClusterView, loss: Loss, drop: CapacityDrop, pods: list[Pod]) -> Iterator[BrokenPod]:
    """For the missing GPUs that no agent has accounted for."""
    for resource, offered, since in reversed(drop.falls):
        count = drop.inventory.get(resource, 0)
        if (loss.plugin_away and not offered) or offered >= count - _accounted_for(loss, count):
            continue
        cause = f"Node {loss.node.name} offers only {offered} of its {count} {resource}"
        # A pod that came later was given a good GPU.
        users = [pod for pod in pods if pod.requests.get(resource) and pod.bound_at <= since]
        for pod in users:
            held = sum(p.requests[resource] for p in users if p.placed and view.workload_of(p) is view.workload_of(pod))
            if match := _under_fall(view, loss, (resource, offered, since), pod, held):
                yield BrokenPod(match.is_certain, pod, f"{cause}, and {match.detail}")


def _under_fall(view: ClusterView, loss: Loss, fall: tuple[str, int, float], pod: Pod, held: int) -> _Match | None:
    """`held` is how many GPUs the pod's job has on the node."""
    resource, offered, since = fall
    # The kubelet stamps a pod's trouble by the node's clock.
    if troubled := _is_troubled(view, loss, pod, since + clocks.stated(loss.node)):
        return _Match(True, _trouble(pod))
    if loss.explained:
        return (
            _Match(False, f"pod {pod.name} there failed or restarted at an unknown time") if troubled is None else None
        )
    has_capacity = loss.node.ready and loss.node.capacity.get(resource, 0) > 0
    if not offered and has_capacity and view.now - since >= PLUGIN_FORGOTTEN:
        return _Match(True, f"its device plugin has withheld them for {duration(PLUGIN_FORGOTTEN)}")
    if view.settings.recovery.trust_allocatable and held > offered:
        return _Match(True, f"this job holds {held}")
    return _Match(False, "no agent there can tell why")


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


@dataclass(frozen=True, slots=True)
class _FailedDevice:
    """The rules by which a pod is taken to have used one failed device, the surest first."""

    view: ClusterView
    loss: Loss
    fault: Fault
    pods: list[Pod]
    """All pods on the node."""
    holders: dict[str, Holder]
    """By namespace and name, the pods that the agent has named."""

    def match(self, pod: Pod) -> _Match | None:
        view, fault, workload = self.view, self.fault, self.view.workload_of(pod)
        if not workload or (fault.fabric and view.gpu_count(workload) == 1):
            return None
        holder, slack = self.holders.get(f"{pod.namespace}/{pod.name}"), self._slack(workload)
        if holder and _is_holder(view, self.loss, fault, holder, workload, pod, slack):
            match: _Match | None = _Match(holder.certain)
        elif pod.bound_at > self.loss.began(fault) + slack:
            return self._later_namesake(workload, pod) if holder else None
        else:
            match = self._not_named(workload, pod, has_namesake=bool(holder))
        match = _Match(True) if match and self._is_confirmed(workload, pod) else match
        return self._after_crash(pod, match) if match and fault.kills else match

    def _after_crash(self, pod: Pod, match: _Match) -> _Match | None:
        """The GPU is well, so a pod that came to it later is too."""
        began = self.loss.began(self.fault)
        if pod.bound_at > began - CRASHES_AFTER:
            return None
        if self.view.now - began < CRASH_IS_FRESH:
            return match
        has_restarted = _is_troubled(self.view, self.loss, pod, self.fault.since)
        return None if has_restarted else _Match(False, ". It may have restarted by itself since")

    def _was_requeued_since(self, workload: Workload) -> bool:
        recovery = workload.recovery
        return bool(recovery and max((recovery.since, *recovery.requeues)) + CLOCK_SLACK >= self.loss.began(self.fault))

    def _slack(self, workload: Workload) -> float:
        """How long after the fault a pod may have come, and still have been given the device."""
        # After a requeue, a new pod with the same name may start within the slack, so none is allowed.
        if self._was_requeued_since(workload):
            return 0
        # With another monitor's fault, the device plugin may go on handing out the GPU until the node is fenced.
        return MAX_UNSTATED_SKEW if self.fault.source == MONITOR else CLOCK_SLACK

    def _later_namesake(self, workload: Workload, pod: Pod) -> _Match | None:
        """A pod that came after the fault has a holder's name. Only a slow clock could make it that holder."""
        left_node = workload.recovery and self.loss.node.name in workload.recovery.nodes
        is_dealt_with = self.fault.breaks_every_job or (left_node and self._was_requeued_since(workload))
        if is_dealt_with or pod.bound_at > self.loss.began(self.fault) + MAX_UNSTATED_SKEW:
            return None
        return _Match(False, _NAMESAKE.format(pod.name))

    def _not_named(self, workload: Workload, pod: Pod, has_namesake: bool) -> _Match | None:
        """For a pod that was there at the fault, and that the agent has not named."""
        fault, record, gpus = self.fault, self.loss.node.record, self.view.gpus(pod.requests)
        assert record
        is_complete = record.names_all_holders(fault.device)
        if self.view.was_given(pod, fault.device):
            return _Match(True)
        if fault.kind == "nic" and gpus and pod.host_devices and _spans_nodes(self.view, workload):
            return _Match(":" in fault.device)
        if has_namesake and (is_complete or fault.kind != "switch"):
            return _Match(False, _NAMESAKE.format(pod.name))
        if fault.kind == "nic":
            # The kubelet hands out NICs as extended resources too.
            may_hold = not is_complete and any("/" in name for name in pod.requests.keys() - gpus.keys())
        else:
            may_hold = not is_complete or fault.breaks_every_job or fault.source == MONITOR
        detail = ", and its agent could not name all the pods there" if fault.device in record.holders else ""
        return _Match(fault.kind == "switch", detail) if gpus and may_hold else None

    def _is_confirmed(self, workload: Workload, pod: Pod) -> bool:
        """Whether a pod that may have used the device surely did: it has all the node's GPUs, or is in trouble."""
        view, fault = self.view, self.fault
        if fault.breaks_every_job or _is_troubled(view, self.loss, pod, fault.since):
            return True
        if fault.kind == "gpu" and fault.source == MONITOR:
            # No monitor names the GPU, so only a job that has all of them is sure to have that one.
            own = (p.requests for p in self.pods if p.placed and view.workload_of(p) is workload)
            return view.gpus(total(own)) == self.loss.inventory
        return fault.kind == "gpu" and ":" in fault.device and view.gpus(pod.requests) == self.loss.inventory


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


def outside_any_queue(view: ClusterView, losses: Mapping[str, Loss]) -> Plan:
    """We do not move a pod that belongs to no queue, so its owner must be told."""
    pods, notices = list[Pod](), list[Notice]()
    indexes = [part.index or view.index for part in view.snapshot.parts.values()]
    for name, loss in sorted(losses.items()):
        faults = [fault for fault in loss.faults if fault.kind == "gpu" and fault.reason != DRILL and not fault.kills]
        for pod in view.pods_on[name]:
            is_queued = pod.workload or pod.group or any(pod.uid in index.workload_of for index in indexes)
            if is_queued or pod.verifies or not (pod.placed and view.gpus(pod.requests)):
                continue
            if fault := next((fault for fault in faults if _holds(view, loss, fault, pod)), None):
                message = (
                    f"Pod {pod.name} holds a failed GPU on node {name} ({fault.message}). "
                    "It belongs to no queue, so it is not moved. Delete it to have it made again"
                )
                told = Ref("v1", "Pod", pod.namespace, pod.name, pod.uid), *list(view.index.chain(pod.owner))[-1:]
                notices += (Notice(about, "HoldsFailedGPU", message, pod.uid) for about in told)
                pods.append(pod)
    return Plan(notices=tuple(notices), unqueued=tuple(pods))


def _holds(view: ClusterView, loss: Loss, fault: Fault, pod: Pod) -> bool:
    # A later pod of the same name is another pod.
    seen = (holder.at - fault.since + loss.began(fault) for holder in namesakes(loss, fault, pod))
    if any(pod.created <= at + CLOCK_SLACK for at in seen) or view.was_given(pod, fault.device):
        return True
    has_all = fault.breaks_every_job or view.gpus(pod.requests) == loss.inventory
    return has_all and pod.bound_at <= loss.began(fault) + CLOCK_SLACK
