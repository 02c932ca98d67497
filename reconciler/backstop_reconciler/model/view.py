"""A snapshot with the settings and the time, and the look-ups that planning needs under any scheduler."""

import copy
import dataclasses
import functools
from collections import ChainMap
from collections.abc import Iterable, Mapping
from typing import Any, Self

from backstop_core import names
from backstop_core.notices import Ref
from backstop_core.quantity import Amounts
from backstop_core.settings import Settings
from backstop_reconciler.model.kubernetes import Node, Pod
from backstop_reconciler.model.node_index import Labelling, NodeIndex, labelling
from backstop_reconciler.model.queueing import FlavorResource, Usage, Workload
from backstop_reconciler.model.snapshot import Part, Snapshot
from backstop_reconciler.model.stored import MAX_NAMED_PODS, Recovery

HURRY_SECONDS = 2


class ClusterView:
    def __init__(self, snapshot: Snapshot, settings: Settings, now: float) -> None:
        self.snapshot, self.settings, self.now, self.index = snapshot, settings, now, snapshot.index
        self.holds = sorted(self.index.holds.values(), key=lambda w: (w.created, w.ref.name))
        self.part, self.gpus = snapshot.main_part, settings.gpus_in
        self.workloads: Mapping[str, Workload] = self.index.workloads
        self.tracked_workloads = sorted(self.index.tracked_workloads.values(), key=lambda w: w.rank)
        self.pods_of, self.pods_on = self.index.pods_of, self.index.pods_on
        self.cache: dict[object, Any] = {}
        """A cache for costly results that one plan needs several times."""

    @functools.cached_property
    def node_index(self) -> NodeIndex:
        return self.snapshot.node_index

    @functools.cached_property
    def nodes(self) -> dict[str, Node]:
        return self.node_index.by_name

    @property
    def _by_mode_label(self) -> Mapping[Labelling, frozenset[str]]:
        return self.node_index.grouped(labelling, (names.MODE_LABEL,)) if self.snapshot.minds_mode_labels else {}

    @functools.cached_property
    def observed(self) -> frozenset[str]:
        """The nodes in observe mode, if any node has a mode of its own."""
        groups = self._by_mode_label.items() if any(self._by_mode_label) else ()
        return frozenset[str]().union(*(nodes for labels, nodes in groups if self.settings.observes(dict(labels))))

    @functools.cached_property
    def observes(self) -> bool:
        """Whether the whole cluster is in observe mode."""
        return self.settings.mode == "observe" and all(map(self.settings.observes, map(dict, self._by_mode_label)))

    @functools.cached_property
    def recovery_just_started(self) -> bool:
        """A recovery has only just begun. Writes that merely inform people wait, so that it has the API server."""
        records = (*(w.recovery for w in self.tracked_workloads), *self.snapshot.state.restarts.values())
        return any(r and not r.is_over and 0 <= self.now - r.since < HURRY_SECONDS for r in records)

    def runs_on_observed(self, workload: Workload) -> bool:
        """Whether it has a pod on a node in observe mode, while other nodes are not."""
        pods = self.pods_of[workload.uid] if self.observed and not self.observes else ()
        return any(pod.node in self.observed for pod in pods)

    def ignoring(self, workload: Workload) -> str:
        """Names the Namespace or queue of this job that has the ignore label, if one has."""
        namespace = workload.ref.namespace
        if self.index.surroundings.namespaces.get(namespace, {}).get(names.IGNORE_LABEL) == "true":
            return f"Namespace {namespace}"
        exempt = self.part.exempt_queues
        return exempt.get((namespace, workload.local_queue)) or exempt.get(("", workload.queue), "")

    @functools.cached_property
    def ignores_any(self) -> bool:
        """Whether any Namespace or queue has the ignore label."""
        namespaces = self.index.surroundings.namespaces.values()
        return bool(self.part.exempt_queues) or any(labels.get(names.IGNORE_LABEL) == "true" for labels in namespaces)

    def of_part(self, part: Part) -> "ClusterView":
        """The view whose Workloads are that scheduler's jobs."""
        if not part.index:
            return self
        return ClusterView(dataclasses.replace(self.snapshot, index=part.index, parts={}), self.settings, self.now)

    def of_each_part(self) -> list["ClusterView"]:
        return [self.of_part(part) for _, part in sorted(self.snapshot.parts.items())]

    def replacing(self, changed: dict[str, Workload]) -> Self:
        if not changed:
            return self
        later = copy.copy(self)
        later.workloads = ChainMap(changed, self.index.workloads)
        later.tracked_workloads = [changed.get(workload.uid, workload) for workload in self.tracked_workloads]
        return later

    def workload_of(self, pod: Pod) -> Workload | None:
        uid = self.index.workload_of.get(pod.uid)
        return self.workloads[uid] if uid else None

    def is_leaving(self, pod: Pod) -> bool:
        """Whether the pod, or its job, has been told to stop."""
        return pod.state == "terminating" or bool((workload := self.workload_of(pod)) and not workload.running)

    def was_given(self, pod: Pod, device: str) -> bool:
        """Whether DRA served the pod's request for an extended resource with the GPU at this PCI address."""
        if not (pod.extended_claim and (record := self.nodes[pod.node].record)):
            return False
        return any(gpu.device == device and self.index.devices.was_given(pod, gpu) for gpu in record.inventory.gpus)

    def owners_above(self, workload: Workload) -> list[Ref]:
        """The owners of the Workload and of its pods, and theirs."""
        pods = self.pods_of[workload.uid]
        starts = {*(owner for owner in workload.owners if owner.kind != "Pod"), *(pod.owner for pod in pods)}
        return sorted({ref for start in starts for ref in self.index.chain(start)}, key=lambda ref: ref.uid)

    def gpu_usage(self, usage: Usage) -> dict[FlavorResource, int]:
        return {
            flavor_resource: count
            for flavor_resource, count in usage.items()
            if self.is_gpu_quota(flavor_resource.resource)
        }

    def gpu_count(self, workload: Workload) -> int:
        """The GPUs that it has quota for."""
        if self.rates:
            return sum((p.admitted_count or 0) * sum(self.gpus(p.requests).values()) for p in workload.pod_sets)
        return sum(self.gpu_usage(workload.usage).values())

    def gpus_asked(self, workload: Workload) -> int:
        """The GPUs of all its pods, whether or not it has quota."""
        return sum(pod_set.count * sum(self.gpus(pod_set.requests).values()) for pod_set in workload.pod_sets)

    def uses_gpu(self, pod: Pod) -> bool:
        return bool(self.gpus(pod.requests)) or self.index.devices.may_use_gpu(pod)

    def gpus_of(self, pods: Iterable[Pod]) -> int:
        """The GPUs that these pods have on nodes."""
        return sum(sum(self.gpus(pod.requests).values()) for pod in pods if pod.placed)

    def queue_name(self, workload: Workload) -> str:
        """Its ClusterQueue, whether or not it has quota there."""
        return workload.queue or self.part.queue_names.get((workload.ref.namespace, workload.local_queue), "")

    @functools.cached_property
    def rates(self) -> dict[str, dict[str, int]]:
        """By the name of a quota that stands for GPUs, and by their resource: how much of it one GPU takes.

        Kueue's transformations are not in its API, so they are learnt from what it charges. Other resources may add
        to the same quota, so the lowest rate is the best guess.
        """
        found: dict[str, dict[str, int]] = {}
        for resource, name, rate in sorted(self.index.rates, reverse=True):
            if self.settings.is_accelerator(resource):
                found.setdefault(name, {})[resource] = rate
        return found

    def is_gpu_quota(self, name: str) -> bool:
        return name in self.rates or self.settings.is_accelerator(name)

    def in_quota(self, name: str, amounts: Amounts) -> int:
        """How much of this quota the GPUs among these amounts take."""
        return amounts.get(name, 0) + sum(amounts.get(r, 0) * rate for r, rate in self.rates.get(name, {}).items())

    def was_requeued_for(self, workload: Workload, pod: Pod) -> bool:
        """Whether its last recovery has dealt with this pod, which a watch that lags may still show as running."""
        if not (recovery := workload.recovery):
            return False
        # If the recovery ended badly, a pod that it does not name may really have survived.
        is_cut = len(recovery.pods) >= MAX_NAMED_PODS and (not recovery.is_over or recovery.outcome == "Recovered")
        # A requeue stops every pod, and none gets a node before its job has quota.
        ending = recovery.is_requeuing or (not recovery.is_over and 0 < recovery.evicts == workload.reserved_at)
        earlier = bool(pod.node) and (ending or pod.bound_at < workload.reserved_at)
        return (is_cut and earlier) or pod.uid in recovery.pods

    def is_whole(self, workload: Workload) -> bool:
        """Whether every GPU pod that it was admitted for is on a node."""
        wanted = sum(pod_set.admitted_count or 0 for pod_set in workload.pod_sets if self.gpus(pod_set.requests))
        placed = [pod for pod in self.pods_of[workload.uid] if pod.placed and not self.was_requeued_for(workload, pod)]
        if not wanted:
            return len(placed) >= workload.admitted_pods
        return sum(bool(self.gpus(pod.requests)) for pod in placed) >= wanted

    def finished_pods(self, workload: Workload) -> int:
        return sum(pod.has_done_its_work for pod in self.pods_of[workload.uid])

    def lost_pods(self, workload: Workload, record: Recovery, has_now: int) -> int:
        """How many fewer pods it has than when its recovery began, not counting those that have done their work."""
        finished_since = max(0, self.finished_pods(workload) - record.finished_pods)
        return max(0, record.pod_count - finished_since - has_now)
