"""Shows DRA's GPUs and channels as ordinary resources of nodes and pods, so that the planner needs no other rules."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from backstop_core.faults import Gpu
from backstop_core.names import DRA_DRIVER, DRA_GPU
from backstop_core.quantity import Amounts
from backstop_reconciler.model import wire
from backstop_reconciler.model.dra import DOMAIN_DRIVER, Device, DeviceClaim, DeviceClass, Slice, TaintRule
from backstop_reconciler.model.groups import Groups
from backstop_reconciler.model.kubernetes import UNKNOWN_CLAIM, ClaimRef, Node, Placement, Pod, Requirement
from backstop_reconciler.model.queueing import PodSet, Workload

PLUGIN_GPU = "nvidia.com/gpu"
CHANNEL = f"{DOMAIN_DRIVER}/channel"
"""A node has one, so it runs one pod with a ComputeDomain claim at a time, and is in one such domain."""
SERVES_CLAIMS = Requirement("gpu-backstop/serves-claims", "Exists")
"""Where both kinds of node show `nvidia.com/gpu`, a label in our model keeps a claim to those that have DRA."""

Key = tuple[str, str, str]
"""The kind, namespace and name of a claim or a template."""


def keys(namespace: str, entries: Iterable[ClaimRef]) -> Iterator[Key]:
    for entry in entries:
        named = ("ResourceClaim", entry.claim), ("ResourceClaimTemplate", entry.template)
        yield from ((kind, namespace, name) for kind, name in named if name)


def key_of(claim: DeviceClaim) -> Key:
    return claim.ref.kind, claim.ref.namespace, claim.ref.name


class Devices:
    def __init__(self) -> None:
        self.claims: dict[Key, DeviceClaim] = {}
        self.rules: Collection[TaintRule] = ()
        self.rule_api = ""
        """The version in which DeviceTaintRules are served, if they are."""
        self._resource = DRA_GPU
        """The name under which the GPUs are shown."""
        self._slices: Groups[Slice] = Groups()
        self._shown: dict[str, tuple[Node, Node]] = {}
        """By name: a node as it was given, and as it was shown. Few change between two snapshots."""

    def put_slice(self, old: Slice | None, new: Slice | None) -> None:
        for found, value in ((old, None), (new, new)):
            if found and found.node and (found.devices or found.has_channel):
                self._slices.set(found.node, found.ref.uid, value)
                self._shown.pop(found.node, None)

    def put_class(self, old: DeviceClass | None, new: DeviceClass | None) -> None:
        """Where DRA also serves pods that ask for `nvidia.com/gpu`, they and the claims take the same GPUs."""
        if (found := new or old) and found.ref.name == DRA_DRIVER:
            self._resource = PLUGIN_GPU if new and new.extended_resource == PLUGIN_GPU else DRA_GPU
            self._shown.clear()

    def use_rules(self, api_version: str, rules: Collection[TaintRule]) -> None:
        if rules != self.rules:
            self._shown.clear()
        self.rule_api, self.rules = api_version, rules

    def _current(self, node: str) -> list[Slice]:
        """Only the newest generation of a pool counts. Each driver has pools of its own."""
        slices = sorted(self._slices[node], key=lambda found: found.generation)
        newest = {(found.has_channel, found.pool): found.generation for found in slices}
        return [found for found in slices if found.generation == newest[found.has_channel, found.pool]]

    def on(self, node: str) -> list[tuple[str, Device]]:
        """The node's GPUs and their parts, each with its pool."""
        return [(found.pool, device) for found in self._current(node) for device in found.devices]

    def nodes(self, given: Iterable[Node]) -> list[Node]:
        if not self._slices.keys():
            return list(given)
        known, self._shown = self._shown, {}
        for node in given:
            before = known.get(node.name)
            self._shown[node.name] = before if before and before[0] is node else (node, self._node(node))
        return [shown for _, shown in self._shown.values()]

    def _node(self, node: Node) -> Node:
        node = self._with_gpus(node)
        if not any(found.has_channel for found in self._current(node.name)):
            return node
        channel = {CHANNEL: 1}
        return replace(node, capacity=_plus(node.capacity, channel), allocatable=_plus(node.allocatable, channel))

    def _with_gpus(self, node: Node) -> Node:
        devices = self.on(node.name)
        whole = [(pool, device) for pool, device in devices if device.whole]
        offered = sum(not (device.tainted or self._is_barred(pool, device)) for pool, device in whole)
        count = len(whole) + _dropped(node, [device for _, device in devices])
        if not count or node.capacity.get(self._resource):
            return node
        labels = node.labels if self._resource == DRA_GPU else {**node.labels, SERVES_CLAIMS.key: ""}
        capacity = _plus(node.capacity, {self._resource: count})
        allocatable = _plus(node.allocatable, {self._resource: offered})
        return replace(node, labels=labels, capacity=capacity, allocatable=allocatable)

    def _is_barred(self, pool: str, device: Device) -> bool:
        return any(rule.bars and rule.pool in ("", pool) and rule.device in ("", device.name) for rule in self.rules)

    def pod(self, pod: Pod) -> Pod:
        asked, plain = self._asked(pod.namespace, pod.device_claims, pod.uid)
        placement = pod.placement if pod.node and not pod.group else self._judged(pod.placement, asked, plain)
        return replace(pod, requests=_plus(pod.requests, asked), placement=placement)

    def workload(self, workload: Workload) -> Workload:
        def shown(pod_set: PodSet) -> PodSet:
            asked, plain = self._asked(workload.ref.namespace, pod_set.device_claims, "")
            placement = self._judged(pod_set.placement, asked, plain)
            return replace(pod_set, requests=_plus(pod_set.requests, asked), placement=placement)

        return replace(workload, pod_sets=tuple(shown(p) if p.device_claims else p for p in workload.pod_sets))

    def _asked(self, namespace: str, entries: Iterable[ClaimRef], user: str) -> tuple[Amounts, bool]:
        """What they ask for, and whether any device will do. A claim that outlives its pods may tie them to a node."""
        gpus, channels, plain = 0, 0, True
        for entry in entries:
            claim = self._claim(namespace, entry)
            if claim and claim.first_user in ("", user):
                gpus, channels = gpus + claim.gpus, channels + claim.channels
            plain = plain and bool(claim and claim.plain and entry.template)
        return {self._resource: gpus, CHANNEL: channels}, plain

    def _claim(self, namespace: str, entry: ClaimRef) -> DeviceClaim | None:
        return next(filter(None, map(self.claims.get, keys(namespace, [entry]))), None)

    def may_use_gpu(self, pod: Pod) -> bool:
        """A claim for a NIC does not count, nor one with adminAccess. One that cannot be read does."""
        claims = (self._claim(pod.namespace, entry) for entry in pod.device_claims)
        return any(not claim or claim.gpus or claim.devices for claim in claims)

    def was_given(self, pod: Pod, gpu: Gpu) -> bool:
        """For a request for an extended resource, of which a kubelet need not tell the agent."""
        if not (claim := self._claim(pod.namespace, ClaimRef(pod.extended_claim))):
            return False
        published = {device.name for _, device in self.on(pod.node) if device.gpu == gpu.uuid}
        return not (published or {f"gpu-{gpu.minor}"}).isdisjoint(claim.devices)

    def _judged(self, placement: Placement, asked: Amounts, plain: bool) -> Placement:
        if asked[self._resource] and self._resource != DRA_GPU:
            placement = replace(placement, required=(*placement.required, SERVES_CLAIMS))
        return replace(placement, unknown="") if plain and placement.unknown == UNKNOWN_CLAIM else placement


def _plus(amounts: Amounts, more: Amounts) -> Amounts:
    sums = {name: amounts.get(name, 0) + amount for name, amount in more.items() if amount}
    return wire.shared(tuple({**amounts, **sums}.items()))


def _dropped(node: Node, published: Collection[Device]) -> int:
    """How many GPUs the driver has stopped publishing on a node with a failed one. It may stop altogether."""
    record = node.record
    # A node that has moved to DRA goes on listing the device plugin's resource, with 0.
    has_plugin = any(
        name.startswith("nvidia.com/") and (count or not published) for name, count in node.capacity.items()
    )
    if not record or has_plugin:
        return 0
    failed = {fault.device for fault in record.faults if fault.wants_fence}
    listed = {device.gpu for device in published}
    gone = [gpu for gpu in record.inventory.gpus if gpu.uuid not in listed and not gpu.mig]
    return sum(gpu.device in failed for gpu in gone) if published or not failed else len(gone)
