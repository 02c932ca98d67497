"""The parts of Kubernetes' JSON that several kinds share. Decoding only these fields keeps memory small."""

import functools
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import datetime

import msgspec

from backstop_core import names, quantity
from backstop_core.notices import Ref
from backstop_reconciler.model.kubernetes import (
    ANYWHERE,
    HOST_PORT,
    NO_RULES,
    UNKNOWN_CLAIM,
    ClaimRef,
    Peers,
    Placement,
    Requirement,
    Rules,
    Skew,
    Taint,
    Toleration,
    Topology,
)
from backstop_reconciler.model.labels import Labels, share

Quantity = str | int | float
_NULL = msgspec.Raw(b"null")


class Wire(msgspec.Struct, rename="camel", frozen=True, gc=False):
    """A part of an object's JSON. Fields that it does not name are skipped."""


class OwnerReference(Wire, frozen=True):
    api_version: str = ""
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False


class Meta(Wire, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    deletion_grace_period_seconds: int | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: tuple[OwnerReference, ...] = ()
    generation: int = 0

    def ref(self, api_version: str, kind: str) -> Ref:
        return Ref(api_version, kind, sys.intern(self.namespace), self.name, self.uid)

    @property
    def owners(self) -> tuple[Ref, ...]:
        """The controller first."""
        found = sorted(self.owner_references, key=lambda owner: not owner.controller)
        return tuple(Ref(sys.intern(o.api_version), sys.intern(o.kind), self.namespace, o.name, o.uid) for o in found)

    @property
    def controller(self) -> Ref | None:
        return self.owners[0] if any(owner.controller for owner in self.owner_references) else None

    @property
    def pod_labels(self) -> Labels:
        return share(Labels(self.labels))

    @property
    def ignored(self) -> bool:
        return self.labels.get(names.IGNORE_LABEL) == "true"

    @property
    def restart(self) -> str:
        return self.annotations.get(names.RESTART_ANNOTATION, "")


class Object(Wire, frozen=True):
    metadata: Meta


class Condition(Wire, frozen=True):
    type: str
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None

    @property
    def since(self) -> float:
        return seconds(self.last_transition_time)


def seconds(moment: datetime | None) -> float:
    return moment.timestamp() if moment else 0


def condition(conditions: Iterable[Condition], kind: str, status: str = "True") -> Condition | None:
    return next((found for found in conditions if found.type == kind and found.status == status), None)


class Rule(Wire, frozen=True):
    """A taint or a toleration."""

    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""


def taints(rules: Iterable[Rule]) -> tuple[Taint, ...]:
    return tuple(Taint(rule.key, rule.value, rule.effect) for rule in rules)


def tolerations(rules: Iterable[Rule]) -> tuple[Toleration, ...]:
    return tuple(Toleration(rule.key, rule.operator or "Equal", rule.value, rule.effect) for rule in rules)


class Resources(Wire, frozen=True):
    requests: dict[str, Quantity] = {}
    limits: dict[str, Quantity] = {}

    def amounts(self) -> Counter[str]:
        # A limit with no request is the request.
        return Counter(quantity.parse_all(self.limits | self.requests))


class ContainerPort(Wire, frozen=True):
    container_port: int = 0
    host_port: int = 0
    protocol: str = "TCP"


class SecurityContext(Wire, frozen=True):
    privileged: bool = False


class Container(Wire, frozen=True):
    name: str = ""
    resources: Resources = Resources()
    restart_policy: str = ""
    ports: tuple[ContainerPort, ...] = ()
    security_context: SecurityContext = SecurityContext()
    image: str = ""
    # These can be long and are seldom needed, so they are not decoded with the rest.
    command: msgspec.Raw = _NULL
    args: msgspec.Raw = _NULL
    env: msgspec.Raw = _NULL


class Expression(Wire, frozen=True):
    key: str
    operator: str
    values: tuple[str, ...] = ()


def requirements(expressions: Iterable[Expression]) -> tuple[Requirement, ...]:
    return tuple(Requirement(e.key, e.operator, e.values) for e in expressions)


class Selector(Wire, frozen=True):
    match_labels: dict[str, str] = {}
    match_expressions: tuple[Expression, ...] = ()

    def requirements(self) -> tuple[Requirement, ...]:
        exact = (Requirement(key, "In", (value,)) for key, value in self.match_labels.items())
        return (*exact, *requirements(self.match_expressions))


class Term(Wire, frozen=True):
    match_expressions: tuple[Expression, ...] = ()
    match_fields: tuple[Expression, ...] = ()


class NodeSelector(Wire, frozen=True):
    node_selector_terms: tuple[Term, ...] = ()


class NodeAffinity(Wire, frozen=True):
    required_during_scheduling_ignored_during_execution: NodeSelector = NodeSelector()


class Opaque(Wire, frozen=True):
    """A part of which only the presence matters."""


class PodTerm(Wire, frozen=True):
    topology_key: str = ""
    label_selector: Selector | None = None
    namespaces: tuple[str, ...] = ()
    namespace_selector: Selector | None = None
    match_label_keys: tuple[str, ...] = ()
    mismatch_label_keys: tuple[str, ...] = ()

    def peers(self) -> Peers:
        return Peers(
            self.topology_key,
            self.label_selector.requirements() if self.label_selector else None,
            self.namespaces,
            self.namespace_selector.requirements() if self.namespace_selector else None,
            self.match_label_keys,
            self.mismatch_label_keys,
        )


class PodAffinity(Wire, frozen=True):
    required_during_scheduling_ignored_during_execution: tuple[PodTerm, ...] = ()


class Affinity(Wire, frozen=True):
    node_affinity: NodeAffinity = NodeAffinity()
    pod_affinity: PodAffinity = PodAffinity()
    pod_anti_affinity: PodAffinity = PodAffinity()


class Spread(PodTerm, frozen=True):
    when_unsatisfiable: str = ""
    max_skew: int = 1
    min_domains: int = 1
    node_affinity_policy: str = "Honor"
    node_taints_policy: str = "Ignore"

    def skew(self) -> Skew:
        honours = self.node_affinity_policy == "Honor", self.node_taints_policy == "Honor"
        return Skew(self.peers(), self.max_skew, self.min_domains, *honours)


class ClaimSource(Wire, frozen=True):
    claim_name: str = ""


class Named(Wire, frozen=True):
    name: str


class HostPath(Wire, frozen=True):
    path: str = ""


class PodVolume(Wire, frozen=True):
    name: str = ""
    host_path: HostPath = HostPath()
    persistent_volume_claim: ClaimSource | None = None
    ephemeral: Opaque | None = None
    aws_elastic_block_store: Opaque | None = None
    azure_disk: Opaque | None = None
    cinder: Opaque | None = None
    fc: Opaque | None = None
    gce_persistent_disk: Opaque | None = None
    iscsi: Opaque | None = None
    rbd: Opaque | None = None
    vsphere_volume: Opaque | None = None

    @property
    def is_block_device(self) -> bool:
        cloud = self.aws_elastic_block_store or self.azure_disk or self.gce_persistent_disk
        return bool(cloud or self.cinder or self.fc or self.iscsi or self.rbd or self.vsphere_volume)


class PodClaim(Wire, frozen=True):
    name: str = ""
    resource_claim_name: str = ""
    resource_claim_template_name: str = ""


class PodSpec(Wire, frozen=True):
    node_name: str = ""
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    resources: Resources = Resources()
    overhead: dict[str, Quantity] = {}
    host_network: bool = False
    priority_class_name: str = ""
    node_selector: dict[str, str] = {}
    affinity: Affinity = Affinity()
    tolerations: tuple[Rule, ...] = ()
    topology_spread_constraints: tuple[Spread, ...] = ()
    resource_claims: tuple[PodClaim, ...] = ()
    scheduling_group: Opaque | None = None
    scheduling_gates: tuple[Opaque, ...] = ()
    volumes: tuple[PodVolume, ...] = ()
    termination_grace_period_seconds: int = 30

    def charge(self) -> dict[str, int]:
        """The pod's effective requests: init containers run one by one, sidecars beside the rest."""
        sidecars: Counter[str] = Counter()
        peak: Counter[str] = Counter()
        for container in self.init_containers:
            peak |= sidecars + container.resources.amounts()
            if container.restart_policy == "Always":
                sidecars += container.resources.amounts()
        total = sum((container.resources.amounts() for container in self.containers), sidecars) | peak
        # Requests of the pod as a whole take the place of its containers'.
        stated = Counter({**total, **quantity.parse_all(self.resources.requests)}) if self.resources.requests else total
        return dict(stated + Counter(quantity.parse_all(self.overhead)))

    def requests(self) -> Mapping[str, int]:
        ports = {
            f"{HOST_PORT}{number}/{port.protocol}": 1
            for container in self.containers
            for port in container.ports
            if (number := port.host_port or (self.host_network and port.container_port))
        }
        return shared(tuple({**self.charge(), **ports, "pods": 1}.items()))

    def template_placement(self, topology: Topology | None) -> Placement:
        own = self.placement()
        pin = (Requirement("metadata.name", "In", (self.node_name,), on_name=True),) if self.node_name else ()
        rules = own.rules._replace(topology=topology) if topology else own.rules
        return Placement(own.required + pin, own.any_of, own.tolerations, own.unknown, extended(self.charge()), rules)

    def placement(self) -> Placement:
        """Where this pod may run, and so a pod that is made to replace it."""
        required = [Requirement(key, "In", (value,)) for key, value in self.node_selector.items()]
        terms = self.affinity.node_affinity.required_during_scheduling_ignored_during_execution.node_selector_terms
        any_of = tuple(
            requirements(term.match_expressions)
            + tuple(Requirement(e.key, e.operator, e.values, on_name=True) for e in term.match_fields)
            for term in terms
        )
        return Placement(tuple(required), any_of, tolerations(self.tolerations), self._unknown(), rules=self.rules())

    def _unknown(self) -> str:
        """A rule that is not modelled. A claim comes last, since `Devices` may yet find that it can judge that."""
        if self.scheduling_group:
            return "a scheduling group, whose gang and topology the scheduler judges"
        if odd := [rule.operator for rule in self.tolerations if rule.operator not in ("", "Equal", "Exists")]:
            return f"a toleration with the operator {odd[0]}"
        return UNKNOWN_CLAIM if self.resource_claims else ""

    def device_claims(self, made: Iterable[PodClaim] = ()) -> tuple[ClaimRef, ...]:
        """`made` is from the pod's status, which names the claims that were made from templates."""
        named = {entry.name: entry.resource_claim_name for entry in made}
        return tuple(
            ClaimRef(entry.resource_claim_name or named.get(entry.name, ""), entry.resource_claim_template_name)
            for entry in self.resource_claims
        )

    def bound_placement(self) -> Placement:
        """What still matters of a pod that has its node."""
        rules = self.rules()
        return ANYWHERE if rules is NO_RULES else share(Placement(rules=rules))

    def rules(self) -> Rules:
        near, apart = (
            affinity.required_during_scheduling_ignored_during_execution
            for affinity in (self.affinity.pod_affinity, self.affinity.pod_anti_affinity)
        )
        skews = [s.skew() for s in self.topology_spread_constraints if s.when_unsatisfiable == "DoNotSchedule"]
        claims = [v.persistent_volume_claim.claim_name for v in self.volumes if v.persistent_volume_claim]
        scratch = [volume.name for volume in self.volumes if volume.ephemeral]
        if not (near or apart or skews or claims or scratch):
            return NO_RULES
        return share(
            Rules(
                tuple(map(PodTerm.peers, near)),
                tuple(map(PodTerm.peers, apart)),
                tuple(skews),
                tuple(claims),
                tuple(scratch),
            )
        )


def extended(requests: Mapping[str, int]) -> tuple[str, ...]:
    return tuple(name for name in requests if "/" in name and not name.startswith(HOST_PORT))


@functools.lru_cache(maxsize=4096)
def shared(amounts: tuple[tuple[str, int], ...]) -> Mapping[str, int]:
    """One mapping for the many pods and nodes that are alike."""
    return dict(amounts)
