"""Kueue's v1beta2 queues, cohorts, flavors, topologies and admission checks, from JSON into the model."""

import msgspec

from backstop_core import names, quantity
from backstop_reconciler.model import wire
from backstop_reconciler.model.queueing import (
    KUEUE,
    AdmissionCheck,
    Flavor,
    FlavorResource,
    Levels,
    LocalQueue,
    Policy,
    Queue,
    Quota,
    ResourceGroup,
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
    admission_checks: tuple[wire.Named, ...] = ()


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
