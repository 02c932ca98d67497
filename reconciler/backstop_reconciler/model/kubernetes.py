"""Kubernetes' own objects as the planner sees them: nodes, pods, their owners, volumes and placement rules."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from backstop_core import names
from backstop_core.cordons import Cordon
from backstop_core.faults import Declaration, Fault, HealthRecord, fence_for
from backstop_core.notices import Ref
from backstop_core.quantity import Amounts
from backstop_core.repairs import RepairRecord
from backstop_reconciler.model.labels import NO_LABELS, Labels
from backstop_reconciler.model.maintenance import Maintenance, Request

HOST_PORT = "host port "
"""A host port is modelled as a resource of which every node has one."""
UNKNOWN_CLAIM = "a resource claim that is not for whole GPUs of the DeviceClass gpu.nvidia.com"
KILL_CODES = (1, 137, 143)
"""With which a pod that is told to stop may fail. torchrun, for one, exits with 1."""
KILL_SECONDS = 5
"""How long a kubelet may take to end a pod once its grace period is over."""
HOSTNAME = "kubernetes.io/hostname"
SCHEDULER_IMAGE = "vc-scheduler"
ZONE_LABELS = {
    f"{prefix}.kubernetes.io/{name}": f"topology.kubernetes.io/{name}"
    for prefix in ("topology", "failure-domain.beta")
    for name in ("zone", "region")
}
"""The labels that tie a volume to nodes, each with its current name."""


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
    single_writer: bool = True
    """Only one node or one pod may mount it."""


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
    repair: RepairRecord | None = None
    blind: str = ""
    """Why its agent cannot judge its GPUs, if it cannot."""
    boot_id: str = ""
    """As the kubelet reports it."""
    cordon: Cordon | None = None
    """While that is in use, `taints` has our taint all the same, and `cordoned` is only for someone else's cordon."""
    has_only_cordon: bool = False
    """The node is cordoned, and our taint is really off it."""
    request: Request | None = None
    maintenance: Maintenance | None = None
    annotations: tuple[tuple[str, str], ...] = ()
    """Other programs' annotations, with long values cut."""
    images: frozenset[int] = frozenset()
    """The `image_id` of each large image that the kubelet lists."""

    @property
    def faults(self) -> tuple[Fault, ...]:
        """Those in its record, if it has one."""
        return self.record.faults if self.record else ()

    @property
    def fenced(self) -> bool:
        return any(taint.key == names.TAINT for taint in self.taints)

    @property
    def needs_fence(self) -> bool:
        """Whether anything that is recorded on the Node calls for a fence, or may."""
        is_faulty = self.record and (
            self.record.has_unread_faults or (fence_for(self.faults) and not self.record.withheld)
        )
        return not self.ignored and bool(is_faulty or (self.repair and self.repair.keeps_fence) or not self.record)

    @property
    def ignored(self) -> bool:
        return self.labels.get(names.IGNORE_LABEL) == "true"

    @property
    def ref(self) -> Ref:
        return Ref("v1", "Node", "", self.name, self.uid)


def image_id(name: str) -> int:
    """A kubelet lists an image by its full name, which a pod may shorten."""
    short = name.removeprefix("docker.io/").removeprefix("library/").removesuffix(":latest")
    return zlib.crc32(short.rpartition("@")[2].encode())


class ClaimRef(NamedTuple):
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
    last_failure_at: float | None = None
    """When it last failed, restarted or turned unready."""
    host_devices: bool = False
    """It can use the node's NICs with no record at the kubelet."""
    disruption_target: bool = False
    """It has the condition DisruptionTarget."""
    ignored: bool = False
    group: str = ""
    """The name of its PodGroup."""
    not_preemptable: bool = False
    """It is marked as not preemptable."""
    critical: bool = False
    out_of_sync: bool = False
    """Its controller has been asked to replace it."""
    accepted: bool = True
    """Its kubelet has answered. Until then it may still be refused its devices."""
    scheduler_image: str = ""
    """Its image, if it runs a scheduler whose rules differ by version."""
    labels: Labels = NO_LABELS
    ready: bool = True
    restart: str = ""
    """The annotation gpu-backstop/restart."""
    device_claims: tuple[ClaimRef, ...] = ()
    termination_message: str = ""
    """Of a pod that has verified a node: its containers' termination messages."""
    has_run: bool = True
    """Of such a pod that has ended: one of its containers was started."""
    extended_claim: str = ""
    """The ResourceClaim that the scheduler made, if DRA serves the pod's request for an extended resource."""
    deadline: float | None = None
    """Once it is being deleted: when its grace period ends."""
    is_forced: bool = False
    """It was deleted with no grace period, so only its finalizers keep it."""
    safe_to_force: bool = False
    """Its owner says, by Kueue's annotation, that it may be deleted while its node cannot be reached."""
    has_block_device: bool = False
    """It mounts a disk directly, and not through a claim."""
    crashed_at: float = 0
    """When a container of it last failed by itself, for any reason but a lack of memory."""
    blames: str = ""
    """The part of a GPU that its last words blame, `memory` or `nvlink`. A tenant writes those."""
    refused_at: float = 0
    """When its kubelet first saw it, if the kubelet could not give it its devices."""

    def outlives_its_kill(self, now: float) -> bool:
        return self.state == "terminating" and self.deadline is not None and now - self.deadline >= KILL_SECONDS

    def may_still_run(self, now: float) -> bool:
        return self.occupies and not self.outlives_its_kill(now)

    @property
    def occupies(self) -> bool:
        return bool(self.node) and self.state in ("live", "terminating")

    @property
    def may_be_a_job(self) -> bool:
        return bool(self.workload or self.group or self.device_claims) or any(
            "/" in resource for resource in self.requests
        )

    @property
    def is_of_job(self) -> bool:
        """Whether Kubernetes' own Job controller made it. Volcano has a kind of the same name."""
        return bool(self.owner and self.owner.kind == "Job" and not self.owner.api_version.startswith("batch.volcano"))

    @property
    def has_done_its_work(self) -> bool:
        """Whether it succeeded by itself. A pod that is told to stop may exit with 0 too."""
        return self.state == "succeeded" and self.deadline is None

    @property
    def verifies(self) -> bool:
        """It belongs to a Job of ours that tests a repaired node."""
        return self.namespace == names.NAMESPACE and bool(self.owner and self.owner.name.startswith(names.VERIFICATION))

    @property
    def placed(self) -> bool:
        return bool(self.node) and self.state == "live"


class DaemonSet(NamedTuple):
    ref: Ref
    placement: Placement
    owner: Ref | None = None
    is_plugin: bool = False
    """It is NVIDIA's device plugin or DRA driver."""


class PodLossPolicy(NamedTuple):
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


DEFAULT_POD_LOSS = PodLossPolicy()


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
    when_stalled: str = ""
    """Likewise."""
    restart: str = ""
    """The value of its annotation gpu-backstop/restart."""
    pod_loss: PodLossPolicy = DEFAULT_POD_LOSS
    dies_marked: bool = False
    """Its pod failure policy fails it for a pod that has the condition DisruptionTarget."""
    awaits_old_pods: bool = False
    """Of a Job: it makes no successor for a pod that is still terminating."""
    is_work_queue: bool = False
    """Of a Job: it has no `completions`, so it makes no more pods once one has succeeded."""
    has_succeeded_pod: bool = False
