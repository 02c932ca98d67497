"""A snapshot with its cross-references worked out: pod to Workload, Workload to queue."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from backstop_core.notices import Ref
from backstop_core.quantity import Amounts
from backstop_core.settings import Settings
from backstop_reconciler.model import FlavorResource, Pod, Snapshot, Usage, Workload
from backstop_reconciler.planning.actions import Advance
from backstop_reconciler.planning.quota import Account, Tree

MAX_OWNER_DEPTH = 8


class View:
    def __init__(self, snapshot: Snapshot, settings: Settings, now: float) -> None:
        self.snapshot, self.settings, self.now = snapshot, settings, now
        self.nodes = {node.name: node for node in snapshot.nodes}
        self.flavors = {flavor.name: flavor for flavor in snapshot.flavors}
        self.tree = Tree(snapshot.queues, snapshot.cohorts)
        self.holds = sorted((w for w in snapshot.workloads if w.hold), key=lambda w: (w.created, w.ref.name))
        self.workloads = {w.uid: w for w in snapshot.workloads if not w.hold}
        self.local_queues = {(queue.ref.namespace, queue.ref.name): queue for queue in snapshot.local_queues}
        self._by_name = {(w.ref.namespace, w.ref.name): w for w in self.workloads.values()}
        self._by_owner: dict[str, list[Workload]] = defaultdict(list)
        for workload in self.workloads.values():
            for owner in workload.owners:
                self._by_owner[owner.uid].append(workload)
        self.workload_of: dict[str, Workload] = {}
        """By pod's UID."""
        self.pods_of: Mapping[str, list[Pod]] = defaultdict(list)
        self.pods_on: Mapping[str, list[Pod]] = defaultdict(list)
        for pod in snapshot.pods:
            self.pods_on[pod.node].append(pod)
            if found := self._find_workload(pod):
                self.workload_of[pod.uid] = found
                self.pods_of[found.uid].append(pod)

    def after(self, steps: Iterable[Advance]) -> "View":
        """The view once these writes have been made."""
        changed = {
            step.workload.uid: dataclasses.replace(
                step.workload,
                recovery=step.recovery,
                active=step.workload.active if step.active is None else step.active,
            )
            for step in steps
        }
        if not changed:
            return self
        workloads = [changed.get(workload.uid, workload) for workload in self.snapshot.workloads]
        return View(dataclasses.replace(self.snapshot, workloads=workloads), self.settings, self.now)

    def _find_workload(self, pod: Pod) -> Workload | None:
        if named := self._by_name.get((pod.namespace, pod.workload)):
            return named
        for uid in (pod.uid, *(owner.uid for owner in self.chain(pod.owner))):
            if found := self._by_owner.get(uid):
                current = [workload for workload in found if not workload.over] or found
                return current[0] if len(current) == 1 else None
        return None

    def chain(self, start: Ref | None) -> Iterator[Ref]:
        """An owner and those above it, as far as we can see."""
        for _ in range(MAX_OWNER_DEPTH):
            if not start:
                return
            yield start
            owner = self.snapshot.owners.get(start.uid)
            start = owner.parent if owner else None

    def queue_of(self, workload: Workload) -> Account | None:
        local = self.local_queues.get((workload.ref.namespace, workload.local_queue))
        return self.tree.queues.get(workload.queue or (local.queue if local else ""))

    def gpus(self, amounts: Amounts) -> dict[str, int]:
        return {name: count for name, count in amounts.items() if count and self.settings.is_accelerator(name)}

    def gpu_usage(self, usage: Usage) -> dict[FlavorResource, int]:
        return {what: count for what, count in usage.items() if self.settings.is_accelerator(what.resource)}

    def claim(self, workload: Workload) -> Usage:
        """Its usage, or while it recovers that of its last admission."""
        if workload.usage or not workload.recovery:
            return workload.usage
        return {FlavorResource(flavor, name): amount for flavor, name, amount in workload.recovery.usage}

    def is_whole(self, workload: Workload) -> bool:
        """Whether every GPU pod that it was admitted for is on a node."""
        wanted = sum(pod_set.admitted_count or 0 for pod_set in workload.pod_sets if self.gpus(pod_set.requests))
        old = workload.recovery.pods if workload.recovery else ()
        placed = [pod for pod in self.pods_of[workload.uid] if pod.placed and pod.uid not in old]
        if not wanted:
            return len(placed) >= sum(pod_set.admitted_count or 0 for pod_set in workload.pod_sets)
        return sum(bool(self.gpus(pod.requests)) for pod in placed) >= wanted

    def is_stuck(self, workload: Workload) -> bool:
        """Evicted long ago, yet its quota was never released."""
        waited = self.now - (self.now if workload.evicted_at is None else workload.evicted_at)
        return bool(workload.queue) and waited > self.settings.recovery.eviction_timeout
