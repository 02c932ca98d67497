"""The cluster as the planner sees it: small frozen values, in Kueue's words."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from backstop_core import names
from backstop_core.faults import Declaration, Fault, HealthRecord
from backstop_core.notices import Ref
from backstop_core.quantity import Amounts
from backstop_reconciler.model.labels import NO_LABELS, Labels
from backstop_reconciler.model.stored import Recovery, Unfit

KUEUE = "kueue.x-k8s.io/v1beta2"
HOST_PORT = "host port "
"""A host port is modelled as a resource of which every node has one."""
OUR_EVICTION = "Evicted by gpu-backstop"
"""How the message of our condition Evicted begins."""
UNKNOWN_CLAIM = "a resource claim that is not for whole GPUs of the DeviceClass gpu.nvidia.com"
HOLD_PRIORITY = 2**31 - 1
KILL_CODES = (137, 143)
HOSTNAME = "kubernetes.io/hostname"
KUBEFLOW = frozenset({"JAXJob", "MPIJob", "PaddleJob", "PyTorchJob", "TFJob", "XGBoostJob"})
SCHEDULER_IMAGE = "vc-scheduler"
ZONE_LABELS = {
    f"{prefix}.kubernetes.io/{name}": f"topology.kubernetes.io/{name}"
    for prefix in ("topology", "failure-domain.beta")
    for name in ("zone", "region")
}
"""The labels that tie a volume to nodes, each with its current name."""


class FlavorResource(NamedTuple):
    flavor: str
    resource: str


Usage = Mapping[FlavorResource, int]


class Taint(NamedTuple):
    key: str
    value: str = ""
    effect: str = "NoSchedule"


class Toleration(NamedTuple):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""


class Requirement(NamedTuple):
    key: str
    operator: str
    values: tuple[str, ...] = ()
    on_name: bool = False
    """It tests the node's name, not a label."""


class Peers(NamedTuple):
    """The pods that a term of pod affinity or a spread constraint is about. It counts them by domain."""

    key: str
    """A domain is the nodes that have one value of this label."""
    selector: tuple[Requirement, ...] | None
    """None matches no pod."""
    namespaces: tuple[str, ...] = ()
    namespace_selector: tuple[Requirement, ...] | None = None
    same: tuple[str, ...] = ()
    """Labels in which they must be like the pod that has the rule."""
    different: tuple[str, ...] = ()

    def of(self, namespace: str, labels: Mapping[str, str]) -> "Peers":
        """As it applies to this pod. The API server may have added the labels of this pod, or of one like it."""
        selector = self.selector
        if selector is not None and (self.same or self.different):
            keys = dict.fromkeys(self.same, "In") | dict.fromkeys(self.different, "NotIn")
            added = [Requirement(key, operator, (labels[key],)) for key, operator in keys.items() if key in labels]
            replaced = {rule[:2] for rule in added}
            selector = (*(rule for rule in selector if rule[:2] not in replaced), *added)
        own = not self.namespaces and self.namespace_selector is None
        return Peers(self.key, selector, (namespace,) if own else self.namespaces, self.namespace_selector)

    @property
    def tested(self) -> set[str]:
        """The keys of the pod labels that it looks at."""
        return {*(rule.key for rule in self.selector or ()), *self.same, *self.different}


class Skew(NamedTuple):
    """A spread constraint with DoNotSchedule."""

    peers: Peers
    most: int = 1
    min_domains: int = 1
    minds_affinity: bool = True
    minds_taints: bool = False


class Topology(NamedTuple):
    """What a pod set requires of Kueue's topology-aware scheduling."""

    key: str = ""
    """All its pods go in one domain of this node label."""
    group: str = ""
    """So do those of the other pod sets with this name."""
    slices: tuple[tuple[str, int], ...] = ()
    """Node labels, the widest first, each with the number of pods that go together in one of its domains."""


class Rules(NamedTuple):
    """What ties a pod's node to other objects."""

    near: tuple[Peers, ...] = ()
    apart: tuple[Peers, ...] = ()
    skews: tuple[Skew, ...] = ()
    claims: tuple[str, ...] = ()
    scratch: tuple[str, ...] = ()
    """The names of its generic ephemeral volumes."""
    topology: Topology | None = None

    @property
    def peers(self) -> tuple[Peers, ...]:
        return (*self.near, *self.apart, *(skew.peers for skew in self.skews))


NO_RULES = Rules()


class Claim(NamedTuple):
    namespace: str
    name: str
    uid: str
    volume: str
    """Empty until it is bound."""


class Volume(NamedTuple):
    name: str
    uid: str = ""
    any_of: tuple[tuple[Requirement, ...], ...] = ()
    zones: tuple[Requirement, ...] = ()
    """From its zone and region labels."""

    @property
    def is_tied(self) -> bool:
        """Only some nodes can use it."""
        return bool(self.any_of or self.zones)


@dataclass(frozen=True, slots=True)
class Placement:
    required: tuple[Requirement, ...] = ()
    any_of: tuple[tuple[Requirement, ...], ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    unknown: str = ""
    """A rule that the model cannot judge."""
    extended: tuple[str, ...] = ()
    """For a pod template: the extended resources that it asks for. Its pods may get tolerations for them."""
    rules: Rules = NO_RULES
    volumes: tuple[tuple[str, Volume], ...] = ()
    """Once its claims have been looked up: those whose volume is tied to some nodes, with that volume."""


ANYWHERE = Placement()


class NodeCondition(NamedTuple):
    type: str
    status: str
    reason: str = ""
    message: str = ""


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    uid: str
    labels: Mapping[str, str]
    capacity: Amounts
    allocatable: Amounts
    taints: tuple[Taint, ...] = ()
    ready: bool = True
    cordoned: bool = False
    record: HealthRecord | None = None
    """Its agent's, with the faults in `reported` added."""
    reported: tuple[Fault, ...] = ()
    conditions: tuple[NodeCondition, ...] = ()
    """Those that neither the kubelet nor our agent writes."""
    declaration: Declaration | None = None

    @property
    def fenced(self) -> bool:
        return any(taint.key == names.TAINT for taint in self.taints)

    @property
    def ignored(self) -> bool:
        return self.labels.get(names.IGNORE_LABEL) == "true"

    @property
    def ref(self) -> Ref:
        return Ref("v1", "Node", "", self.name, self.uid)


class Wanted(NamedTuple):
    """A pod's entry in resourceClaims."""

    claim: str = ""
    """Empty until the ResourceClaim has been made from the template."""
    template: str = ""


@dataclass(frozen=True, slots=True)
class Pod:
    namespace: str
    name: str
    uid: str
    requests: Amounts
    node: str = ""
    created: float = 0
    bound_at: float = 0
    state: Literal["gated", "live", "terminating", "succeeded", "failed"] = "live"
    owner: Ref | None = None
    workload: str = ""
    """The name of its Workload, where a label or annotation gives it."""
    placement: Placement = ANYWHERE
    """Once it is bound, only its rules are kept."""
    unschedulable_since: float | None = None
    troubled_at: float | None = None
    """When it last failed, restarted or turned unready."""
    host_devices: bool = False
    """It can use the node's NICs with no record at the kubelet."""
    marked: bool = False
    """It has the condition DisruptionTarget."""
    ignored: bool = False
    group: str = ""
    """The name of its PodGroup."""
    shielded: bool = False
    """It is marked as not preemptable."""
    critical: bool = False
    tagged: bool = False
    """Its controller has been asked to replace it."""
    accepted: bool = True
    """Its kubelet has answered. Until then it may still be refused its devices."""
    scheduler_image: str = ""
    """Its image, if it runs a scheduler whose rules differ by version."""
    labels: Labels = NO_LABELS
    ready: bool = True
    restart: str = ""
    """As on an Owner."""
    device_claims: tuple[Wanted, ...] = ()

    @property
    def occupies(self) -> bool:
        return bool(self.node) and self.state in ("live", "terminating")

    @property
    def may_be_a_job(self) -> bool:
        return bool(self.workload or self.group or self.device_claims) or any(
            "/" in resource for resource in self.requests
        )

    @property
    def placed(self) -> bool:
        return bool(self.node) and self.state == "live"


class Mending(NamedTuple):
    """What a job's spec says about the loss of one pod."""

    free: bool = False
    """Of a Job: an evicted pod costs no retry."""
    rejoins: bool = False
    """Its program is made to carry on with a new pod."""
    exhausted: bool = False
    """One more restart would fail it."""
    restarts_group: bool = False
    """Of a LeaderWorkerSet: it makes the whole group anew when it loses a worker."""
    tolerant_roles: frozenset[str] = frozenset()
    """Of a Kubeflow job: the replica types whose failed pods do not fail it, in lower case."""
    rendezvous: str = ""
    """Of an elastic PyTorchJob: the host at which its workers meet."""


UNMENDED = Mending()


class Budget(NamedTuple):
    """A PodDisruptionBudget."""

    ref: Ref
    selector: tuple[Requirement, ...] | None
    """None matches no pod."""
    allowed: int = 0
    """How many more of its Ready pods may go, by its status."""
    desired: int = 0
    """How many must stay Ready."""
    lets_unready_go: bool = False


@dataclass(frozen=True, slots=True)
class Owner:
    """A Job, JobSet or other object above a pod."""

    ref: Ref
    parent: Ref | None = None
    ignored: bool = False
    dies_unmarked: bool = False
    """Its pod failure policy fails it when its pods are killed."""
    saved_by_mark: bool = False
    """Its pod failure policy ignores a killed pod that has the condition DisruptionTarget."""
    when_unsure: str = ""
    """The value of its annotation that overrides the setting of that name."""
    restart: str = ""
    """The value of its annotation gpu-backstop/restart."""
    mending: Mending = UNMENDED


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
    device_claims: tuple[Wanted, ...] = ()


@dataclass(frozen=True, slots=True)
class Hold:
    queue: str
    usage: Usage
    earmark_for: str = ""
    """The UID of the Workload for which it keeps freed quota from the backlog."""
    units: int = 1
    """Its pod count. With more than one, it can shrink in place."""

    def __str__(self) -> str:
        return ", ".join(f"{amount} {what.resource}" for what, amount in self.usage.items())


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
    considered: bool = False
    """Kueue has written a verdict on it."""
    owners: tuple[Ref, ...] = ()
    ignored: bool = False
    recovery: Recovery | None = None
    hold: Hold | None = None
    checks: tuple[CheckState, ...] = ()
    unfit: Unfit | None = None
    when_unsure: str = ""
    """As on an Owner."""
    our_eviction: str = ""
    """The message of its condition Evicted, true or since turned false, if we wrote it."""
    preempted_for: str = ""
    """While it is evicted: the UID of the Workload for which Kueue preempted it."""
    held_back: bool = False
    """Kueue took its quota for our eviction, but did not put it back in its queue."""
    has_leftovers: bool = False
    """Its status has parts that only an eviction by Kueue itself clears, such as an admission check's pod updates."""
    weighed: bool = False
    """The verdict on it comes from Kueue's scheduler, and not from its controller, which may speak first."""
    restart: str = ""
    """As on an Owner."""
    unhealthy_nodes: tuple[str, ...] = ()
    """The nodes for which Kueue's topology-aware scheduling is seeking others."""
    dispatched: bool = False
    """A MultiKueue manager sent it here, and takes it back if it is evicted or deactivated."""
    grows_from: str = ""
    """Of an elastic job's slice: the namespace and name of the slice whose quota it takes over."""

    @property
    def uid(self) -> str:
        return self.ref.uid

    @property
    def over(self) -> bool:
        return bool(self.finished) or self.deleting

    @property
    def charges(self) -> dict[str, dict[str, int]]:
        return {pod_set.name: dict(pod_set.charge) for pod_set in self.pod_sets}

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
    def is_unusual(self) -> bool:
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
        return sum(amount for what, amount in self.usage.items() if "/" in what.resource)

    @property
    def expendability(self) -> tuple[int, float, str]:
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


@dataclass(frozen=True, slots=True)
class Flavor:
    name: str
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: tuple[Taint, ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    topology: bool = False

    def covers(self, labels: Mapping[str, str]) -> bool:
        return self.labels.items() <= labels.items()


@dataclass(frozen=True, slots=True)
class AdmissionCheck:
    ref: Ref
    ours: bool
    active: bool
    controller: str = ""
