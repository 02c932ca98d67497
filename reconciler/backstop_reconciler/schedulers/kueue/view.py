"""A snapshot with the settings and the time, and the look-ups that every part of the planner needs."""

import copy
import dataclasses
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from backstop_core.quantity import Amounts
from backstop_core.settings import Settings
from backstop_reconciler.model import FlavorResource, Pod, Usage, Workload
from backstop_reconciler.model.actions import Advance
from backstop_reconciler.model.snapshot import Snapshot
from backstop_reconciler.schedulers.kueue.quota.ledger import Account, Tree


class View:
    def __init__(self, snapshot: Snapshot, settings: Settings, now: float) -> None:
        self.snapshot, self.settings, self.now, self.index = snapshot, settings, now, snapshot.index
        self.nodes = {node.name: node for node in snapshot.nodes}
        self.flavors = {flavor.name: flavor for flavor in snapshot.flavors}
        self.tree = Tree(snapshot.queues, snapshot.cohorts)
        self.holds = sorted(self.index.holds.values(), key=lambda w: (w.created, w.ref.name))
        self.workloads: Mapping[str, Workload] = self.index.workloads
        self.unusual = sorted(self.index.unusual.values(), key=lambda w: w.rank)
        self.local_queues = {(queue.ref.namespace, queue.ref.name): queue for queue in snapshot.local_queues}
        self.worked_out: dict[object, Any] = {}
        """Passes over every node, which one plan would otherwise make several times."""
        self.our_checks = frozenset(check.ref.name for check in snapshot.checks if check.ours)
        self.pods_of, self.pods_on = self.index.pods_of, self.index.pods_on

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
        return self.replacing(changed)

    def replacing(self, changed: dict[str, Workload]) -> "View":
        if not changed:
            return self
        later = copy.copy(self)
        later.workloads = ChainMap(changed, self.index.workloads)
        later.unusual = [changed.get(workload.uid, workload) for workload in self.unusual]
        return later

    def workload_of(self, pod: Pod) -> Workload | None:
        uid = self.index.workload_of.get(pod.uid)
        return self.workloads[uid] if uid else None

    def queue_of(self, workload: Workload) -> Account | None:
        local = self.local_queues.get((workload.ref.namespace, workload.local_queue))
        return self.tree.queues.get(workload.queue or (local.queue if local else ""))

    def pending_in(self, queue: str) -> Iterator[Workload]:
        for key, local in self.local_queues.items():
            if local.queue == queue:
                yield from (now for w in self.index.waiting[key] if (now := self.workloads[w.uid]).pending)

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
