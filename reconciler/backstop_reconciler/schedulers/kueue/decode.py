"""Kueue's v1beta2 Workloads, from JSON into the model."""

import re
from collections import Counter
from datetime import datetime
from typing import Literal

import msgspec

from backstop_core import names, quantity, stored
from backstop_reconciler.model import torchrun, wire
from backstop_reconciler.model.kubernetes import Topology, image_id
from backstop_reconciler.model.labels import share
from backstop_reconciler.model.queueing import (
    KUEUE,
    OUR_EVICTION,
    CheckState,
    FlavorResource,
    Hold,
    PodSet,
    Workload,
)
from backstop_reconciler.model.stored import VERSION, Recovery, Unfit

HOLD_ANNOTATION = "gpu-backstop/hold"
FOR_DEFAULT = "gpu-backstop-default"
"""Our LocalQueue for a ClusterQueue named default. Under that name, Kueue would queue our own pods in it."""
PREEMPTOR = re.compile(r"\(UID: ([^,)]+)")
"""Kueue names the preempting Workload only in its message."""


class StoredHold(msgspec.Struct, rename="camel", omit_defaults=True):
    version: int
    usage: list[tuple[str, str, int]]
    earmark_for: str = ""
    queue: str = ""


class _Manager(wire.Wire, frozen=True):
    manager: str = ""
    fields_v1: msgspec.Raw = msgspec.Raw(b"{}")


class _WorkloadMeta(wire.Meta, frozen=True):
    managed_fields: tuple[_Manager, ...] = ()


class _Template(wire.Wire, frozen=True):
    metadata: wire.Meta = wire.Meta()
    spec: wire.PodSpec = wire.PodSpec()


class _Slices(wire.Wire, frozen=True):
    topology: str = ""
    size: int = 1


class _TopologyRequest(wire.Wire, frozen=True):
    required: str = ""
    preferred: str = ""
    unconstrained: bool | None = None
    pod_set_group_name: str = ""
    pod_set_slice_required_topology: str = ""
    pod_set_slice_size: int = 1
    podset_slice_required_topology_constraints: tuple[_Slices, ...] = ()

    def levels(self) -> tuple[str, ...] | None:
        layers = (layer.topology for layer in self.podset_slice_required_topology_constraints)
        levels = tuple(filter(None, (self.required, self.preferred, self.pod_set_slice_required_topology, *layers)))
        return levels if levels or self.unconstrained is not None else None

    def topology(self, pod_set: str) -> Topology | None:
        single = _Slices(self.pod_set_slice_required_topology, self.pod_set_slice_size)
        layers = self.podset_slice_required_topology_constraints or (single,)
        slices = tuple((layer.topology, max(layer.size, 1)) for layer in layers if layer.topology)
        group = self.pod_set_group_name or f"pod set {pod_set}"
        return Topology(self.required, group, slices) if self.required or slices else None


class _PodSet(wire.Wire, frozen=True):
    name: str = "main"
    count: int = 1
    min_count: int | None = None
    template: _Template = _Template()
    topology_request: _TopologyRequest = _TopologyRequest()


class _WorkloadSpec(wire.Wire, frozen=True):
    pod_sets: tuple[_PodSet, ...] = ()
    queue_name: str = ""
    priority: int = 0
    active: bool = True


class _Domains(wire.Wire, frozen=True):
    levels: tuple[str, ...] = ()


class _Assignment(wire.Wire, frozen=True):
    topology_assignment: _Domains = _Domains()
    name: str = "main"
    count: int | None = None
    flavors: dict[str, str] = {}
    resource_usage: dict[str, wire.Quantity] = {}


class _Admission(wire.Wire, frozen=True):
    cluster_queue: str
    pod_set_assignments: tuple[_Assignment, ...] = ()


class _Reclaimable(wire.Wire, frozen=True):
    name: str
    count: int


class _Requested(wire.Wire, frozen=True):
    name: str
    resources: dict[str, wire.Quantity] = {}


class _CheckState(wire.Wire, frozen=True):
    name: str
    state: str = "Pending"
    message: str = ""
    last_transition_time: datetime | None = None
    pod_set_updates: tuple[wire.Opaque, ...] = ()


class _WorkloadStatus(wire.Wire, frozen=True):
    admission_checks: tuple[_CheckState, ...] = ()
    admission: _Admission | None = None
    conditions: tuple[wire.Condition, ...] = ()
    unhealthy_nodes: tuple[wire.Named, ...] = ()
    reclaimable_pods: tuple[_Reclaimable, ...] = ()
    resource_requests: tuple[_Requested, ...] = ()


class _Workload(wire.Wire, frozen=True):
    metadata: _WorkloadMeta
    spec: _WorkloadSpec
    status: _WorkloadStatus = _WorkloadStatus()


def _pod_set(
    spec: _PodSet, status: _WorkloadStatus, admission: _Admission | None, remembered: dict[str, dict[str, int]]
) -> PodSet:
    done = next((entry.count for entry in status.reclaimable_pods if entry.name == spec.name), 0)
    count = max(0, spec.count - done)
    assigned = next((a for a in admission.pod_set_assignments if a.name == spec.name), None) if admission else None
    asked = next((entry for entry in status.resource_requests if entry.name == spec.name), None)
    admitted = None

    def per_pod(total: dict[str, wire.Quantity], pods: int) -> dict[str, int]:
        return {name: amount // max(pods, 1) for name, amount in quantity.parse_all(total).items()}

    # Kueue's own figures come first: its configuration may drop or transform resources.
    if assigned:
        reserved = spec.count if assigned.count is None else assigned.count
        charge, admitted = per_pod(assigned.resource_usage, reserved), min(reserved, count)
    elif spec.name in remembered:
        charge = remembered[spec.name]
    else:
        charge = per_pod(asked.resources, count) if asked else spec.template.spec.charge()
    pod = spec.template.spec
    return PodSet(
        spec.name,
        count,
        pod.requests(),
        charge,
        pod.template_placement(topology=spec.topology_request.topology(spec.name)),
        spec.min_count,
        assigned.flavors if assigned else {},
        admitted,
        pod.termination_grace_period_seconds,
        spec.template.metadata.pod_labels,
        "".join(assigned.topology_assignment.levels[-1:]) if assigned else "",
        pod.device_claims(),
        share(frozenset(image_id(container.image) for container in pod.containers)),
        torchrun.cuts_short_at(pod.containers, pod.termination_grace_period_seconds),
        spec.topology_request.levels(),
    )


def _hold(item: _Workload) -> Hold | None:
    if item.metadata.namespace != names.NAMESPACE or names.HOLD_LABEL not in item.metadata.labels:
        return None
    try:
        found = msgspec.json.decode(item.metadata.annotations.get(HOLD_ANNOTATION, ""), type=StoredHold)
    except msgspec.DecodeError:
        found = StoredHold(VERSION, [])
    units, given_back = (item.spec.pod_sets[0].count, sum(entry.count for entry in item.status.reclaimable_pods))
    usage = {FlavorResource(flavor, resource): amount - given_back for flavor, resource, amount in found.usage}
    queue = "default" if item.spec.queue_name == FOR_DEFAULT else item.spec.queue_name or found.queue
    nodes = tuple(filter(None, item.metadata.annotations.get(names.LOST_NODES_ANNOTATION, "").split(",")))
    return Hold(queue, usage, found.earmark_for, units, nodes)


def _deactivated_by_others(item: _Workload) -> bool:
    """The API server records who last set each field, which outlasts our own restarts."""
    owned = (bytes(entry.fields_v1) for entry in item.metadata.managed_fields if entry.manager != names.FIELD_MANAGER)
    # A label of a pod template may have the same name.
    return any(
        b'"f:active"' in fields and "f:active" in msgspec.json.decode(fields).get("f:spec", {}) for fields in owned
    )


def _remembered_charges(unfit: Unfit | None, recovery: Recovery | None) -> dict[str, dict[str, int]]:
    """What Kueue charged for each pod set before we took the Workload's admission away."""
    return unfit.charges if unfit and unfit.waiting else recovery.charges if recovery else {}


def _usage(pod_sets: tuple[PodSet, ...]) -> dict[FlavorResource, int]:
    usage: Counter[FlavorResource] = Counter()
    for pod_set in pod_sets:
        for resource, flavor in pod_set.flavors.items():
            usage[FlavorResource(flavor, resource)] += pod_set.charge.get(resource, 0) * (pod_set.admitted_count or 0)
    return dict(+usage)


def _outcome(finished: wire.Condition) -> Literal["succeeded", "failed"]:
    return "failed" if finished.reason == "Failed" else "succeeded"


def _is_not_requeued(status: _WorkloadStatus, is_hold: bool) -> bool:
    """Whether Kueue keeps it out of its queue: a hold for any cause, and a job only after our own eviction."""
    message = next((c.message for c in status.conditions if (c.type, c.status) == ("Requeued", "False")), "")
    return bool(message) if is_hold else OUR_EVICTION in message


def _needs_full_eviction(status: _WorkloadStatus) -> bool:
    return bool(status.unhealthy_nodes) or any(check.pod_set_updates for check in status.admission_checks)


def workload(raw: bytes) -> Workload:
    item = msgspec.json.decode(raw, type=_Workload)
    meta, spec, status = item.metadata, item.spec, item.status
    reserved, evicted, ended = (
        wire.condition(status.conditions, kind) for kind in ("QuotaReserved", "Evicted", "Finished")
    )
    admission = status.admission if reserved and not ended else None
    recovery = stored.read(meta.annotations.get(names.RECOVERY_ANNOTATION), Recovery)
    unfit = stored.read(meta.annotations.get(names.UNFIT_ANNOTATION), Unfit)
    remembered = _remembered_charges(unfit, recovery)
    pod_sets = tuple(_pod_set(pod_set, status, admission, remembered) for pod_set in spec.pod_sets)
    eviction = next((found.message for found in status.conditions if found.type == "Evicted"), "")
    preemptor = PREEMPTOR.search(eviction) if evicted and evicted.reason == "Preempted" else None
    return Workload(
        meta.ref(KUEUE, "Workload"),
        meta.resource_version,
        spec.queue_name,
        spec.priority,
        wire.seconds(meta.creation_timestamp),
        pod_sets,
        spec.active,
        not spec.active and _deactivated_by_others(item),
        queue=admission.cluster_queue if admission else "",
        usage=_usage(pod_sets),
        reserved_at=reserved.since if reserved else 0,
        admitted=wire.condition(status.conditions, "Admitted") is not None,
        evicted_at=evicted.since if evicted else None,
        finished=_outcome(ended) if ended else "",
        deleting=meta.deletion_timestamp is not None,
        seen_by_kueue=any(found.type == "QuotaReserved" for found in status.conditions),
        owners=meta.owners,
        ignored=meta.ignored,
        recovery=recovery,
        hold=(hold := _hold(item)),
        checks=tuple(
            CheckState(check.name, check.state, check.message, wire.seconds(check.last_transition_time))
            for check in status.admission_checks
        ),
        unfit=unfit,
        when_stalled=meta.annotations.get(names.WHEN_STALLED_ANNOTATION, ""),
        when_unsure=meta.annotations.get(names.WHEN_UNSURE_ANNOTATION, ""),
        our_eviction=eviction if OUR_EVICTION in eviction else "",
        preempted_for=preemptor[1] if preemptor else "",
        not_requeued=not reserved and _is_not_requeued(status, hold is not None),
        restart=meta.restart,
        unhealthy_nodes=tuple(node.name for node in status.unhealthy_nodes),
        from_multikueue="kueue.x-k8s.io/multikueue-origin" in meta.labels,
        grows_from=meta.annotations.get("kueue.x-k8s.io/workload-slice-replacement-for", ""),
        needs_full_eviction=_needs_full_eviction(status),
    )
