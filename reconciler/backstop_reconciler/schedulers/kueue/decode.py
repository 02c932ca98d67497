"""Kueue's v1beta2 objects, from JSON into the model."""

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
    AdmissionCheck,
    CheckState,
    Flavor,
    FlavorResource,
    Hold,
    Levels,
    LocalQueue,
    PodSet,
    Policy,
    Queue,
    Quota,
    ResourceGroup,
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
    pod_set_group_name: str = ""
    pod_set_slice_required_topology: str = ""
    pod_set_slice_size: int = 1
    podset_slice_required_topology_constraints: tuple[_Slices, ...] = ()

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


class _Named(wire.Wire, frozen=True):
    name: str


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
    unhealthy_nodes: tuple[_Named, ...] = ()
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


class _ResourceQuota(wire.Wire, frozen=True):
    name: str
    nominal_quota: wire.Quantity = 0
    borrowing_limit: wire.Quantity | None = None
    lending_limit: wire.Quantity | None = None

    def quota(self) -> Quota:
        limits = (self.borrowing_limit, self.lending_limit)
        parsed = (None if limit is None else quantity.parse(self.name, limit) for limit in limits)
        return Quota(quantity.parse(self.name, self.nominal_quota), *parsed)


class _FlavorQuotas(wire.Wire, frozen=True):
    name: str
    resources: tuple[_ResourceQuota, ...] = ()


class _Group(wire.Wire, frozen=True):
    covered_resources: tuple[str, ...] = ()
    flavors: tuple[_FlavorQuotas, ...] = ()


class _Borrowing(wire.Wire, frozen=True):
    policy: str = "Never"
    max_priority_threshold: int | None = None


class _Preemption(wire.Wire, frozen=True):
    reclaim_within_cohort: str = "Never"
    within_cluster_queue: str = "Never"
    borrow_within_cohort: _Borrowing = _Borrowing()


class _Fungibility(wire.Wire, frozen=True):
    when_can_borrow: str = "MayStopSearch"
    when_can_preempt: str = "TryNextFlavor"
    preference: str = ""


class _FairSharing(wire.Wire, frozen=True):
    weight: wire.Quantity = 1


class _Checks(wire.Wire, frozen=True):
    admission_checks: tuple[_Named, ...] = ()


class _Scope(wire.Wire, frozen=True):
    admission_mode: str = ""


class _QueueSpec(wire.Wire, frozen=True):
    admission_scope: _Scope = _Scope()
    namespace_selector: wire.Selector | None = None
    cohort_name: str = ""
    parent_name: str = ""
    resource_groups: tuple[_Group, ...] = ()
    preemption: _Preemption = _Preemption()
    flavor_fungibility: _Fungibility = _Fungibility()
    fair_sharing: _FairSharing = _FairSharing()
    queueing_strategy: str = ""
    stop_policy: str = "None"
    admission_checks_strategy: _Checks = _Checks()
    cluster_queue: str = ""
    controller_name: str = ""


class _EffectiveQuotas(wire.Wire, frozen=True):
    resource_groups: tuple[_Group, ...] = ()


class _Consumed(wire.Wire, frozen=True):
    consumed_resources: dict[str, wire.Quantity] = {}


class _Share(wire.Wire, frozen=True):
    admission_fair_sharing_status: _Consumed = _Consumed()


class _QueueStatus(wire.Wire, frozen=True):
    effective_quotas: _EffectiveQuotas | None = None
    conditions: tuple[wire.Condition, ...] = ()
    fair_sharing: _Share | None = None


class _Queue(wire.Object, frozen=True):
    spec: _QueueSpec = _QueueSpec()
    status: _QueueStatus = _QueueStatus()


def queue(raw: bytes) -> Queue:
    """A ClusterQueue or a Cohort."""
    item = msgspec.json.decode(raw, type=_Queue)
    meta, spec = item.metadata, item.spec
    preemption, fungibility = spec.preemption, spec.flavor_fungibility
    policy = Policy(
        preemption.reclaim_within_cohort,
        preemption.within_cluster_queue,
        preemption.borrow_within_cohort.policy != "Never",
        preemption.borrow_within_cohort.max_priority_threshold,
        fungibility.when_can_borrow == "TryNextFlavor",
        fungibility.when_can_preempt == "TryNextFlavor",
        fungibility.preference == "PreemptionOverBorrowing",
        # Kueue's configuration is not in the API, but it reports a share only when fair sharing is on.
        fair_sharing=item.status.fair_sharing is not None,
        strict_fifo=spec.queueing_strategy == "StrictFIFO",
        ranks_by_usage=spec.admission_scope.admission_mode == "UsageBasedAdmissionFairSharing",
    )
    groups = (item.status.effective_quotas or spec).resource_groups
    inactive = wire.condition(item.status.conditions, "Active", "False")
    stopped = f"stopPolicy {spec.stop_policy}" if spec.stop_policy != "None" else inactive.reason if inactive else ""
    return Queue(
        meta.name,
        spec.cohort_name or spec.parent_name,
        {
            FlavorResource(flavor.name, resource.name): resource.quota()
            for group in groups
            for flavor in group.flavors
            for resource in flavor.resources
        },
        tuple(
            ResourceGroup(frozenset(group.covered_resources), tuple(f.name for f in group.flavors)) for group in groups
        ),
        policy,
        float(quantity.exact(spec.fair_sharing.weight)),
        stopped,
        drains=spec.stop_policy == "HoldAndDrain" or meta.deletion_timestamp is not None,
        checks=tuple(check.name for check in spec.admission_checks_strategy.admission_checks),
        ours=names.HOLD_LABEL in meta.labels,
        uid=meta.uid,
        namespaces=spec.namespace_selector.requirements() if spec.namespace_selector else None,
        served=wire.condition(item.status.conditions, "Active") is not None,
        ignored=meta.ignored,
    )


def local_queue(raw: bytes) -> LocalQueue:
    item = msgspec.json.decode(raw, type=_Queue)
    meta = item.metadata
    ours = meta.namespace == names.NAMESPACE and names.HOLD_LABEL in meta.labels
    used = (item.status.fair_sharing or _Share()).admission_fair_sharing_status.consumed_resources.values()
    past_use = float(sum(map(quantity.exact, used))) / (float(quantity.exact(item.spec.fair_sharing.weight)) or 1e-9)
    stopped = item.spec.stop_policy != "None"
    return LocalQueue(meta.ref(KUEUE, "LocalQueue"), item.spec.cluster_queue, stopped, ours, past_use, meta.ignored)


def admission_check(raw: bytes) -> AdmissionCheck:
    item = msgspec.json.decode(raw, type=_Queue)
    ours, active = item.spec.controller_name == names.NODE_FIT, wire.condition(item.status.conditions, "Active")
    return AdmissionCheck(
        item.metadata.ref(KUEUE, "AdmissionCheck"), ours, active is not None, item.spec.controller_name
    )


class _FlavorSpec(wire.Wire, frozen=True):
    node_labels: dict[str, str] = {}
    node_taints: tuple[wire.Rule, ...] = ()
    tolerations: tuple[wire.Rule, ...] = ()
    topology_name: str = ""


class _Flavor(wire.Object, frozen=True):
    spec: _FlavorSpec = _FlavorSpec()


def flavor(raw: bytes) -> Flavor:
    item = msgspec.json.decode(raw, type=_Flavor)
    spec = item.spec
    rules = wire.taints(spec.node_taints), wire.tolerations(spec.tolerations)
    return Flavor(item.metadata.name, spec.node_labels, *rules, spec.topology_name)


class _Level(wire.Wire, frozen=True):
    node_label: str


class _TopologySpec(wire.Wire, frozen=True):
    levels: tuple[_Level, ...] = ()


class _Topology(wire.Object, frozen=True):
    spec: _TopologySpec = _TopologySpec()


def topology(raw: bytes) -> Levels:
    item = msgspec.json.decode(raw, type=_Topology)
    return Levels(item.metadata.name, tuple(level.node_label for level in item.spec.levels))
