"""Pods and Workloads with their cross-references and sums, kept current one change at a time.

There are tens of thousands of them, so a plan must cost what has changed and not what there is. Whoever owns
an Index calls `settle` before handing it to the planner, which only reads it.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from operator import attrgetter
from typing import NamedTuple, TypeVar

from backstop_core.notices import Ref
from backstop_core.quantity import Amounts
from backstop_reconciler.model.devices import Devices, key_of, keys
from backstop_reconciler.model.dra import DeviceClaim, DeviceClass
from backstop_reconciler.model.groups import Groups
from backstop_reconciler.model.kubernetes import ClaimRef, Owner, Pod
from backstop_reconciler.model.queueing import FlavorResource, Usage, Workload
from backstop_reconciler.model.surroundings import Surroundings

MAX_OWNER_DEPTH = 8
NOBODY = ""
"""Stands for the Workload's UID, for pods that belong to no Workload."""

K = TypeVar("K")
V = TypeVar("V")


class NodeUsage(NamedTuple):
    """What the pods on one node request. A tenant is a Workload that has pods there."""

    tenants: Mapping[str, Amounts]
    """By the UID of a Workload with quota, or NOBODY."""
    used: Amounts
    """Their sum."""
    departing: Amounts
    """What terminating pods, and those of Workloads with no quota, still take."""


VACANT = NodeUsage({}, {}, {})


class QueueMembers(NamedTuple):
    """The Workloads with quota in one ClusterQueue."""

    members: tuple[Workload, ...]
    """In the order in which Kueue preempts."""
    usage: Usage
    by_size: tuple[Workload, ...]


def total(parts: Iterable[Amounts]) -> dict[str, int]:
    found: dict[str, int] = {}
    for part in parts:
        for name, amount in part.items():
            found[name] = found.get(name, 0) + amount
    return found


def roster(workloads: Iterable[Workload]) -> QueueMembers:
    members = tuple(sorted(workloads, key=lambda workload: workload.preemption_order))
    usage: Counter[FlavorResource] = Counter()
    for member in members:
        for flavor_resource, amount in member.usage.items():
            usage[flavor_resource] += amount
    return QueueMembers(members, usage, tuple(sorted(members, key=lambda workload: workload.devices)))


class Index:
    def __init__(
        self,
        pods: Iterable[Pod] = (),
        workloads: Iterable[Workload] = (),
        owners: Iterable[Owner] = (),
        names: Callable[[Pod], str] = attrgetter("workload"),
    ) -> None:
        self._names = names
        """Gives the name by which a pod refers to its Workload."""
        self.pods: dict[str, Pod] = {}
        self.surroundings = Surroundings(self.pods)
        self.devices = Devices()
        self.scheduler_pods: dict[str, Pod] = {}
        self.verifiers: dict[str, Pod] = {}
        self.failed_pods: dict[str, Pod] = {}
        """The pods that have crashed, or that a kubelet has refused."""
        self.owners: dict[str, Owner] = {}
        self.workloads: dict[str, Workload] = {}
        """By UID, without our holds."""
        self.holds: dict[str, Workload] = {}
        self.tracked_workloads: dict[str, Workload] = {}
        """The few that need a closer look: in or after a recovery, being evicted, or with a check not yet Ready."""
        self.waiting: Groups[Workload] = Groups()
        """The Workloads without quota, by namespace and LocalQueue."""
        self.evicted_for: Groups[Workload] = Groups()
        """By UID: the Workloads that were evicted for it, as they were then. While it recovers, none is forgotten."""
        self.owned_by: Groups[Workload] = Groups()
        """By the UID of each of their owners."""
        self.pods_on: Groups[Pod] = Groups()
        self.pods_of: Groups[Pod] = Groups()
        self.workload_of: dict[str, str] = {}
        """From a pod's UID to its Workload's."""
        self.node_usage: dict[str, NodeUsage] = {}
        self.nodes_using: Groups[str] = Groups()
        """By resource and amount: the nodes whose tenants use just that much."""
        self.nodes_used_outside: Groups[str] = Groups()
        """By resource: the nodes on which pods of no Workload request it."""
        self.queue_members: dict[str, QueueMembers] = {}
        self.demands: dict[tuple[str, str], Amounts] = {}
        """What the waiting Workloads ask for, by namespace and LocalQueue."""
        self.rates: Counter[tuple[str, str, int]] = Counter()
        """Where Kueue charges a device under another name: the resource, that name, the rate, and for how many jobs."""
        self._by_name: dict[tuple[str, str], str] = {}
        self._members: Groups[Workload] = Groups()
        self._below: Groups[str] = Groups()
        """The UIDs of the pods and owners under an owner's UID, and of the pods that name a Workload."""
        self._claimants: Groups[Pod | Workload] = Groups()
        """By the key of a DRA claim or template: those that name it, as they were given."""
        self._stale_pods: set[str] = set()
        self._stale_nodes: set[str] = set()
        self._stale_queues: set[str] = set()
        self._stale_locals: set[tuple[str, str]] = set()
        for owner in owners:
            self.put_owner(None, owner)
        for workload in workloads:
            self.put_workload(None, workload)
        for pod in pods:
            self.put_pod(None, pod)
        self.settle()

    def chain(self, start: Ref | None) -> Iterator[Ref]:
        """An owner and those above it, as far as we can see."""
        for _ in range(MAX_OWNER_DEPTH):
            if not start:
                return
            yield start
            owner = self.owners.get(start.uid)
            start = owner.parent if owner else None

    def named(self, namespace: str, name: str) -> Workload | None:
        return self.workloads.get(self._by_name.get((namespace, name), ""))

    def put_device_claim(self, old: DeviceClaim | None, new: DeviceClaim | None) -> None:
        if old and self.devices.claims.get(key_of(old)) == old:
            del self.devices.claims[key_of(old)]
        if new:
            self.devices.claims[key_of(new)] = new
        if claim := new or old:
            self._show_again([key_of(claim)])

    def put_device_class(self, old: DeviceClass | None, new: DeviceClass | None) -> None:
        self.devices.put_class(old, new)
        self._show_again(self._claimants.keys())

    def _show_again(self, claims: Iterable[Hashable]) -> None:
        for claimant in [claimant for claim in claims for claimant in self._claimants[claim]]:
            if isinstance(claimant, Pod):
                self.put_pod(claimant, claimant)
            else:
                self.put_workload(claimant, claimant)

    def _note_claimant(
        self, namespace: str, uid: str, entries: Iterable[ClaimRef], given: Pod | Workload | None
    ) -> None:
        for claim in keys(namespace, entries):
            self._claimants.set(claim, uid, given)

    def put_pod(self, old: Pod | None, new: Pod | None) -> None:
        # The index has its own copy of a pod with DRA claims, in which their GPUs are among its requests.
        old = self.pods.get(old.uid, old) if old and old.device_claims else old
        if old and old.device_claims:
            self._note_claimant(old.namespace, old.uid, old.device_claims, None)
        if new and new.device_claims:
            self._note_claimant(new.namespace, new.uid, new.device_claims, new)
            new = self.devices.pod(new)
        if old and not new and (job := self.workloads.get(self.workload_of.get(old.uid, ""))) and not job.over:
            self.surroundings.pod_left(job.uid, old)
        for pod, value in ((old, None), (new, new)):
            if pod:
                _set(self.pods, pod.uid, value)
                self.surroundings.put_pod(pod, value)
                if pod.scheduler_image:
                    _set(self.scheduler_pods, pod.uid, value)
                if pod.verifies:
                    _set(self.verifiers, pod.uid, value)
                if pod.crashed_at or pod.refused_at:
                    _set(self.failed_pods, pod.uid, value)
                self.pods_on.set(pod.node, pod.uid, value)
                for key in (pod.owner and pod.owner.uid, self._names(pod) and (pod.namespace, self._names(pod))):
                    if key:
                        self._below.set(key, pod.uid, pod.uid if value else None)
                self._stale_pods.add(pod.uid)
                self._stale_nodes.add(pod.node)

    def put_owner(self, old: Owner | None, new: Owner | None) -> None:
        for owner, value in ((old, None), (new, new)):
            if owner:
                _set(self.owners, owner.ref.uid, value)
                if owner.parent:
                    self._below.set(owner.parent.uid, owner.ref.uid, owner.ref.uid if value else None)
                    self._touch_below(owner.ref.uid)

    def put_workload(self, old: Workload | None, new: Workload | None) -> None:
        if old and _claims(old):
            old = self.workloads.get(old.uid, old)
            self._note_claimant(old.ref.namespace, old.uid, _claims(old), None)
        if new and _claims(new):
            self._note_claimant(new.ref.namespace, new.uid, _claims(new), new)
            new = self.devices.workload(new)
        for workload, value in ((old, None), (new, new)):
            if workload and workload.hold:
                _set(self.holds, workload.uid, value)
            elif workload:
                self._file(workload, value)
        self._note_victims(old, new)
        if old and (not new or new.over):
            self.surroundings.former.pop(old.uid, None)

    def _note_victims(self, old: Workload | None, new: Workload | None) -> None:
        if old and old.evicted_for and not ((served := self.workloads.get(old.evicted_for)) and served.in_recovery):
            self.evicted_for.set(old.evicted_for, old.uid, None)
        if new and new.evicted_for:
            self.evicted_for.set(new.evicted_for, new.uid, new)
        if old and old.in_recovery and not (new and new.in_recovery):
            for victim in list(self.evicted_for[old.uid]):
                now = self.workloads.get(victim.uid)
                self.evicted_for.set(old.uid, victim.uid, now if now and now.evicted_for == old.uid else None)

    def _file(self, workload: Workload, value: Workload | None) -> None:
        uid, name = workload.uid, (workload.ref.namespace, workload.ref.name)
        _set(self.workloads, uid, value)
        for rate in _rates(workload):
            _set(self.rates, rate, self.rates[rate] + (1 if value else -1) or None)
        _set(self.tracked_workloads, uid, value if workload.is_tracked else None)
        # A new Workload with the same name may have arrived before this one's deletion.
        if value or self._by_name.get(name) == uid:
            _set(self._by_name, name, uid if value else None)
        self._touch_below(name)
        for owner in workload.owners:
            self.owned_by.set(owner.uid, uid, value)
            self._stale_pods.add(owner.uid)
            self._touch_below(owner.uid)
        if workload.has_quota:
            self._members.set(workload.queue, uid, value)
            self._stale_queues.add(workload.queue)
        elif not workload.over:
            local = workload.ref.namespace, workload.local_queue
            self.waiting.set(local, uid, value)
            self._stale_locals.add(local)

    def _touch_below(self, key: Hashable, depth: int = MAX_OWNER_DEPTH) -> None:
        for uid in self._below[key]:
            self._stale_pods.add(uid)
            if depth > 1:
                self._touch_below(uid, depth - 1)

    def settle(self) -> None:
        for uid in self._stale_pods:
            self.pods_of.set(before := self.workload_of.pop(uid, None), uid, None)
            if pod := self.pods.get(uid):
                self._stale_nodes.add(pod.node)
                if found := self._find_workload(pod):
                    self.workload_of[uid] = found
                    self.pods_of.set(found, uid, pod)
                    if found != before:
                        self.surroundings.pod_came(found, pod)
        for node in self._stale_nodes - {""}:
            self._put_tenancy(node, self._tenancy(node) if self.pods_on[node] else None)
        for queue in self._stale_queues:
            _set(self.queue_members, queue, roster(self._members[queue]) if self._members[queue] else None)
        for local in self._stale_locals:
            _set(self.demands, local, total(w.demand for w in self.waiting[local] if w.returns) or None)
        for stale in (self._stale_pods, self._stale_nodes, self._stale_queues, self._stale_locals):
            stale.clear()

    def _find_workload(self, pod: Pod) -> str | None:
        named = self._by_name.get((pod.namespace, self._names(pod)))
        # An elastic job gets a new Workload each time that it grows, and its pods go on naming the finished one.
        if named and not self.workloads[named].finished:
            return named
        for uid in (pod.uid, *(owner.uid for owner in self.chain(pod.owner))):
            if found := self.owned_by[uid]:
                current = [workload for workload in found if not workload.over] or list(found)
                current = [workload for workload in current if workload.has_quota] or current
                return current[0].uid if len(current) == 1 else named
        return named

    def _put_tenancy(self, node: str, new: NodeUsage | None) -> None:
        for tenancy, value in ((self.node_usage.get(node, VACANT), None), (new or VACANT, node)):
            for use in tenancy.used.items():
                self.nodes_using.set(use, node, value)
            for resource, amount in tenancy.tenants.get(NOBODY, {}).items():
                self.nodes_used_outside.set(resource, node, value if amount else None)
        _set(self.node_usage, node, new)

    def _tenancy(self, node: str) -> NodeUsage:
        parts: dict[str, list[Amounts]] = {}
        departing = []
        for pod in self.pods_on[node]:
            tenant = self.workload_of.get(pod.uid, NOBODY)
            if pod.placed and (tenant == NOBODY or self.workloads[tenant].has_quota):
                parts.setdefault(tenant, []).append(pod.requests)
            elif pod.occupies:
                departing.append(pod.requests)
        tenants = {tenant: found[0] if len(found) == 1 else total(found) for tenant, found in parts.items()}
        return NodeUsage(tenants, total(tenants.values()), total(departing) or VACANT.departing)


def _claims(workload: Workload) -> list[ClaimRef]:
    return [entry for pod_set in workload.pod_sets for entry in pod_set.device_claims]


def _rates(workload: Workload) -> set[tuple[str, str, int]]:
    """A pod's device that Kueue does not charge, with each thing that it charges and that the pod does not ask for."""
    return {
        (device, name, amount // count)
        for pod_set in workload.pod_sets
        for device, count in pod_set.requests.items()
        if count and "/" in device and device not in pod_set.charge
        for name, amount in pod_set.charge.items()
        if name not in pod_set.requests and amount >= count and not _is_ordinary(name)
    }


def _is_ordinary(resource: str) -> bool:
    """Kueue adds these to a charge for a LimitRange's defaults and a RuntimeClass's overhead."""
    return resource in ("cpu", "memory", "ephemeral-storage", "pods") or resource.startswith("hugepages-")


def _set(mapping: dict[K, V], key: K, value: V | None) -> None:
    if value is None:
        mapping.pop(key, None)
    else:
        mapping[key] = value
