"""Workloads, queues and flavors as the planner sees them, in Kueue's words."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from backstop_core.notices import Ref
from backstop_core.quantity import Amounts
from backstop_reconciler.model.kubernetes import ANYWHERE, ClaimRef, Placement, Requirement, Taint, Toleration
from backstop_reconciler.model.labels import NO_LABELS, Labels
from backstop_reconciler.model.stored import Recovery, Unfit

KUEUE_GROUP = "kueue.x-k8s.io"
KUEUE = f"{KUEUE_GROUP}/v1beta2"
OUR_EVICTION = "Evicted by gpu-backstop"
"""How the message of our condition Evicted begins."""
HOLD_PRIORITY = 2**31 - 1


class FlavorResource(NamedTuple):
    flavor: str
    resource: str


Usage = Mapping[FlavorResource, int]


@dataclass(frozen=True, slots=True)
class PodSet:
    name: str
    count: int
    requests: Amounts
    """What one pod takes of a node."""
    charge: Amounts
    """What one pod takes of quota."""
    placement: Placement = ANYWHERE
    min_count: int | None = None
    flavors: Mapping[str, str] = field(default_factory=dict)
    admitted_count: int | None = None
    grace: int = 0
    """The seconds that a pod may take to stop."""
    labels: Labels = NO_LABELS
    """Those of its template. Its pods get more."""
    assigned_by: str = ""
    """If Kueue has assigned its pods to topology domains: the node label of the narrowest level."""
    device_claims: tuple[ClaimRef, ...] = ()
    images: frozenset[int] = frozenset()
    """The `image_id` of each container's image."""
    cut_short_at: int | None = None
    """The seconds after which `torchrun` ends the grace period, if it does."""
    asks_for_levels: tuple[str, ...] | None = None
    """The levels of a Topology that it requires or prefers. None if it asks for no topology-aware scheduling."""


@dataclass(frozen=True, slots=True)
class Hold:
    queue: str
    usage: Usage
    earmark_for: str = ""
    """The UID of the Workload for which it keeps freed quota from the backlog."""
    units: int = 1
    """Its pod count. With more than one, it can shrink in place."""
    nodes: tuple[str, ...] = ()
    """The lost nodes that it stands for, together with the other holds of their flavor."""

    def __str__(self) -> str:
        return ", ".join(f"{amount} {flavor_resource.resource}" for flavor_resource, amount in self.usage.items())


class CheckState(NamedTuple):
    name: str
    state: str
    message: str = ""
    since: float = 0


@dataclass(frozen=True, slots=True)
class Workload:
    ref: Ref
    version: str = ""
    local_queue: str = ""
    priority: int = 0
    created: float = 0
    pod_sets: tuple[PodSet, ...] = ()
    active: bool = True
    deactivated_by_others: bool = False
    queue: str = ""
    """The ClusterQueue in which it has quota reserved, if any."""
    usage: Usage = field(default_factory=dict)
    reserved_at: float = 0
    admitted: bool = False
    evicted_at: float | None = None
    finished: Literal["", "succeeded", "failed"] = ""
    deleting: bool = False
    seen_by_kueue: bool = False
    """Kueue has written a verdict on it."""
    owners: tuple[Ref, ...] = ()
    ignored: bool = False
    recovery: Recovery | None = None
    hold: Hold | None = None
    checks: tuple[CheckState, ...] = ()
    unfit: Unfit | None = None
    when_unsure: str = ""
    """The annotation gpu-backstop/when-unsure."""
    when_stalled: str = ""
    """The annotation gpu-backstop/when-stalled."""
    our_eviction: str = ""
    """The message of its condition Evicted, true or since turned false, if we wrote it."""
    preempted_for: str = ""
    """While it is evicted: the UID of the Workload for which Kueue preempted it."""
    not_requeued: bool = False
    """The condition Requeued is false: after our eviction of a job, or because we hide a hold from the scheduler."""
    needs_full_eviction: bool = False
    """Its status has parts that only an eviction by Kueue itself clears, such as an admission check's pod updates."""
    restart: str = ""
    """The annotation gpu-backstop/restart."""
    unhealthy_nodes: tuple[str, ...] = ()
    """The nodes for which Kueue's topology-aware scheduling is seeking others."""
    from_multikueue: bool = False
    """A MultiKueue manager sent it here, and takes it back if it is evicted or deactivated."""
    grows_from: str = ""
    """The namespace and name of the slice whose quota this slice of an elastic job takes over."""

    @property
    def uid(self) -> str:
        return self.ref.uid

    @property
    def job(self) -> Ref:
        """What its owner submitted."""
        return next((owner for owner in self.owners if owner.kind != "Pod"), self.ref)

    @property
    def event_targets(self) -> tuple[Ref, ...]:
        return self.ref, *self.owners[:1]

    @property
    def record_key(self) -> str:
        """The key of a gang's restart in our state: the UID of its job if it has one, which outlives its PodGroups."""
        return next((owner.uid for owner in self.owners), self.uid)

    @property
    def over(self) -> bool:
        return bool(self.finished) or self.deleting

    @property
    def charges(self) -> dict[str, dict[str, int]]:
        return {pod_set.name: dict(pod_set.charge) for pod_set in self.pod_sets}

    @property
    def grace(self) -> int:
        return max((pod_set.grace for pod_set in self.pod_sets), default=0)

    @property
    def admitted_pods(self) -> int:
        return sum(pod_set.admitted_count or 0 for pod_set in self.pod_sets)

    @property
    def running(self) -> bool:
        """It has quota, and is not being evicted, finished or deleted."""
        return bool(self.queue) and self.active and self.evicted_at is None and not self.over

    @property
    def pending(self) -> bool:
        return not self.queue and self.active and not self.over

    @property
    def has_quota(self) -> bool:
        return bool(self.queue) and not self.over

    @property
    def returns(self) -> bool:
        """It is active, or we will reactivate it."""
        return self.active or self.in_recovery

    @property
    def in_recovery(self) -> bool:
        return bool(self.recovery and not self.recovery.is_over)

    @property
    def parked(self) -> bool:
        return bool(self.recovery and self.recovery.is_parked)

    @property
    def requeued(self) -> bool:
        """We put it back in its queue, and its pods are not all placed yet."""
        return bool(self.recovery and self.recovery.is_queued)

    @property
    def replacing(self) -> bool:
        """It keeps its quota and its healthy pods while the broken ones are replaced."""
        return bool(self.recovery and self.requeued and self.running and 0 < self.recovery.replaces == self.reserved_at)

    @property
    def deactivated_by_us(self) -> bool:
        ours = (self.recovery and self.recovery.is_stopped_by_us) or (self.unfit and self.unfit.waiting)
        return bool(ours) and not self.active and not self.deactivated_by_others

    @property
    def has_stopped(self) -> bool:
        """Kueue has acted on our deactivation, so reactivating it no longer cancels the eviction."""
        return (self.evicted_at is not None and not self.our_eviction) or not self.queue

    @property
    def awaits_eviction(self) -> bool:
        """Its record says that we evict it, but we have not yet written the condition Evicted.

        Kueue may admit it again before we look, even within the same second, but it then keeps our message.
        """
        recovery = self.recovery
        due = recovery and recovery.is_queued and self.running and 0 < recovery.evicts == self.reserved_at
        return bool(recovery and due and recovery.eviction_stamp not in self.our_eviction)

    @property
    def evicted_for(self) -> str:
        """The UID of the Workload for which it is preempted or parked, once Kueue has evicted it."""
        parked_for = self.recovery.parked_for if self.recovery else ""
        return "" if self.evicted_at is None or self.hold else parked_for or self.preempted_for

    @property
    def is_tracked(self) -> bool:
        settled = self.running and self.admitted and all(check.state == "Ready" for check in self.checks)
        return bool(self.recovery or self.unfit or (self.has_quota and not settled))

    @property
    def demand(self) -> Amounts:
        found: dict[str, int] = {}
        for pod_set in self.pod_sets:
            for name, amount in pod_set.charge.items():
                found[name] = found.get(name, 0) + amount * pod_set.count
        return found

    def at_fewest(self) -> "Workload":
        """With the fewest pods that partial admission would accept."""
        fewest = (replace(p, count=min(p.count, p.min_count or p.count)) for p in self.pod_sets)
        return replace(self, pod_sets=tuple(fewest))

    @property
    def devices(self) -> int:
        """Its use of extended resources. For sorting by size where the settings that name GPUs are not at hand."""
        return sum(amount for flavor_resource, amount in self.usage.items() if "/" in flavor_resource.resource)

    @property
    def preemption_order(self) -> tuple[int, float, str]:
        """A sort key: Kueue preempts the Workload with the lowest first."""
        return self.priority, -self.reserved_at, self.ref.uid

    @property
    def phase(self) -> str:
        return self.recovery.phase if self.recovery else "done"

    @property
    def is_kept_inactive(self) -> bool:
        """We have stopped it, and keep it out of its queue until there is room."""
        return bool(self.recovery and self.recovery.is_requeuing and not self.active and not self.queue)

    @property
    def rank(self) -> tuple[int, float, str]:
        return -self.priority, self.created, self.uid


class Quota(NamedTuple):
    nominal: int
    borrowing_limit: int | None = None
    lending_limit: int | None = None


class ResourceGroup(NamedTuple):
    resources: frozenset[str]
    flavors: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Policy:
    reclaim: str = "Never"
    within_queue: str = "Never"
    while_borrowing: bool = False
    borrowing_threshold: int | None = None
    next_flavor_before_borrowing: bool = False
    next_flavor_before_preempting: bool = True
    prefers_preempting: bool = False
    fair_sharing: bool = False
    strict_fifo: bool = False
    ranks_by_usage: bool = False
    """Admission fair sharing: a LocalQueue's past usage counts before a Workload's priority."""


@dataclass(frozen=True, slots=True)
class Queue:
    """A ClusterQueue. A Cohort is read into the same shape, with only quota, parent and weight."""

    name: str
    cohort: str = ""
    quotas: Mapping[FlavorResource, Quota] = field(default_factory=dict)
    groups: tuple[ResourceGroup, ...] = ()
    policy: Policy = Policy()
    weight: float = 1
    stopped: str = ""
    """Why it admits nothing."""
    drains: bool = False
    """It evicts what it has admitted, or is being deleted."""
    checks: tuple[str, ...] = ()
    ours: bool = False
    uid: str = ""
    namespaces: tuple[Requirement, ...] | None = ()
    """Its namespaceSelector. None matches no namespace."""
    served: bool = False
    """Kueue has marked it active."""
    ignored: bool = False

    @property
    def ref(self) -> Ref:
        return Ref(KUEUE, "ClusterQueue", "", self.name, self.uid)


@dataclass(frozen=True, slots=True)
class LocalQueue:
    ref: Ref
    queue: str
    stopped: bool = False
    ours: bool = False
    past_use: float = 0
    """By which admission fair sharing orders it, with every resource weighed alike."""
    ignored: bool = False


@dataclass(frozen=True, slots=True)
class Flavor:
    name: str
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: tuple[Taint, ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    topology: str = ""
    """The name of its Topology, if it has one."""
    levels: tuple[str, ...] = ()
    """The node labels of that Topology. Kueue ignores a node that lacks one of them."""

    def covers(self, labels: Mapping[str, str]) -> bool:
        return self.labels.items() <= labels.items()


class Levels(NamedTuple):
    """One of Kueue's Topology objects."""

    name: str
    labels: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class AdmissionCheck:
    ref: Ref
    ours: bool
    active: bool
    controller: str = ""
