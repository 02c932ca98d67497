"""Nodes, pods, volumes, disruption budgets and our state, from JSON into the model."""

import sys
from collections.abc import Iterator
from datetime import datetime
from typing import Literal

import msgspec
from msgspec.structs import replace

from backstop_core import cordons, faults, names, quantity, repairs, stored
from backstop_core.conditions import Manager, is_foreign
from backstop_reconciler.model import maintenance, wire
from backstop_reconciler.model.kubernetes import (
    SCHEDULER_IMAGE,
    ZONE_LABELS,
    Budget,
    Claim,
    DaemonSet,
    Node,
    NodeCondition,
    Pod,
    Requirement,
    Taint,
    Volume,
    image_id,
)
from backstop_reconciler.model.labels import share
from backstop_reconciler.model.stored import STATE_KEY, VERSION, State

WORKLOAD_NAME_KEYS = (
    "kueue.x-k8s.io/workload",
    "kueue.x-k8s.io/prebuilt-workload-name",
    "kueue.x-k8s.io/pod-group-name",
)
USUAL_CONDITIONS = frozenset({"Ready", "MemoryPressure", "DiskPressure", "PIDPressure"})
PLUGIN_FOLDERS = ("/device-plugins", "/plugins_registry")
NEVER_STARTED = ("StartError", "ContainerStatusUnknown")
NO_CRASH = ("OOMKilled", "ContainerStatusUnknown")
ALWAYS_TOLERATED = {(f"node.kubernetes.io/{state}", "NoExecute") for state in ("not-ready", "unreachable")}
"""The API server gives every pod a toleration of these. They stay on a node for seconds after it is ready again."""
LARGE_IMAGE = 1 << 30
"""Bytes. A smaller image is pulled too quickly to matter."""
MAX_TEXT = 200
HARDWARE_WORDS = {
    "memory": ("uncorrectable ECC error", "CUDA_ERROR_ECC_UNCORRECTABLE"),
    "nvlink": ("uncorrectable NVLink error", "CUDA_ERROR_NVLINK_UNCORRECTABLE"),
}
"""How CUDA's runtime and its driver word the errors that no program can cause."""
CRITICAL_CLASSES = ("system-cluster-critical", "system-node-critical")


class _NodeSpec(wire.Wire, frozen=True):
    taints: tuple[wire.Rule, ...] = ()
    unschedulable: bool = False


class _NodeInfo(wire.Wire, frozen=True):
    boot_id: str = msgspec.field(default="", name="bootID")


class _Image(wire.Wire, frozen=True):
    names: tuple[str, ...] | None = None
    size_bytes: int = 0


class _NodeStatus(wire.Wire, frozen=True):
    images: tuple[_Image, ...] = ()
    node_info: _NodeInfo = _NodeInfo()
    capacity: dict[str, wire.Quantity] = {}
    allocatable: dict[str, wire.Quantity] = {}
    conditions: tuple[wire.Condition, ...] = ()


class _NodeMeta(wire.Meta, frozen=True):
    managed_fields: tuple[Manager, ...] = ()


class _Node(wire.Object, frozen=True):
    metadata: _NodeMeta
    spec: _NodeSpec = _NodeSpec()
    status: _NodeStatus = _NodeStatus()


def _health_record(meta: wire.Meta, reported: tuple[faults.Fault, ...]) -> faults.HealthRecord | None:
    """The agent's record, with the faults that other monitors have reported."""
    record = faults.decode_record(meta.annotations.get(names.HEALTH_ANNOTATION))
    if not reported:
        return record
    record = record or faults.HealthRecord(faults.VERSION)
    withheld = record.withheld and not faults.fence_for(reported)
    return replace(record, faults=(*record.faults, *reported), withheld=withheld)


def node(raw: bytes) -> Node:
    item = msgspec.json.decode(raw, type=_Node)
    meta, status = item.metadata, item.status
    reported = faults.decode_reported(meta.annotations.get(names.REPORTED_ANNOTATION))
    taints = _taints(item.spec)
    cordon = cordons.decode(meta.annotations.get(names.CORDON_ANNOTATION))
    is_tainted = any(taint.key == names.TAINT for taint in taints)
    in_use = cordon if cordon and cordon.is_in_use else None
    agents = [c for c in status.conditions if c.type in (names.GPU_CONDITION, names.NIC_CONDITION)]
    agents = [c for c in agents if not is_foreign(c.type, c.reason, meta.managed_fields)]
    return Node(
        sys.intern(meta.name),
        meta.uid,
        {sys.intern(key): sys.intern(value) for key, value in meta.labels.items()},
        wire.shared(tuple(quantity.parse_all(status.capacity).items())),
        wire.shared(tuple(quantity.parse_all(status.allocatable).items())),
        (*taints, Taint(names.TAINT, in_use.taint)) if in_use and not is_tainted else taints,
        ready=wire.condition(status.conditions, "Ready") is not None,
        cordoned=item.spec.unschedulable and not (in_use and in_use.is_ours),
        cordon=cordon,
        has_only_cordon=item.spec.unschedulable and not is_tainted,
        boot_id=status.node_info.boot_id,
        record=_health_record(meta, reported),
        reported=reported,
        conditions=tuple(
            NodeCondition(sys.intern(c.type), c.status, sys.intern(c.reason), c.message[:MAX_TEXT])
            for c in status.conditions
            if c.type not in USUAL_CONDITIONS and c not in agents
        ),
        declaration=faults.decode_declaration(meta.annotations.get(names.FENCE_ANNOTATION)),
        repair=repairs.decode_repair(meta.annotations.get(names.REPAIR_ANNOTATION)),
        blind=next((c.message for c in agents if (c.type, c.status) == (names.GPU_CONDITION, "Unknown")), ""),
        request=maintenance.decode_request(meta.annotations.get(names.MAINTENANCE_ANNOTATION)),
        maintenance=maintenance.decode(meta.annotations.get(names.MAINTAINING_ANNOTATION)),
        annotations=_foreign_annotations(meta),
        images=_large_images(status),
    )


def _taints(spec: _NodeSpec) -> tuple[Taint, ...]:
    return tuple(taint for taint in wire.taints(spec.taints) if (taint.key, taint.effect) not in ALWAYS_TOLERATED)


def _foreign_annotations(meta: wire.Meta) -> tuple[tuple[str, str], ...]:
    foreign = (item for item in meta.annotations.items() if not item[0].startswith(f"{names.NAMESPACE}/"))
    return share(tuple((sys.intern(key), sys.intern(value[:MAX_TEXT])) for key, value in foreign))


def _large_images(status: _NodeStatus) -> frozenset[int]:
    large = (image for image in status.images if image.size_bytes >= LARGE_IMAGE)
    return share(frozenset(image_id(name) for image in large for name in image.names or ()))


class _Run(wire.Wire, frozen=True):
    started_at: datetime | None = None
    finished_at: datetime | None = None
    exit_code: int = 0
    reason: str = ""
    message: str = ""


class _ContainerState(wire.Wire, frozen=True):
    running: _Run | None = None
    terminated: _Run | None = None


class _ContainerStatus(wire.Wire, frozen=True):
    state: _ContainerState = _ContainerState()
    last_state: _ContainerState = _ContainerState()
    restart_count: int = 0


class _PodStatus(wire.Wire, frozen=True):
    phase: str = ""
    reason: str = ""
    start_time: datetime | None = None
    conditions: tuple[wire.Condition, ...] = ()
    container_statuses: tuple[_ContainerStatus, ...] = ()
    resource_claim_statuses: tuple[wire.PodClaim, ...] = ()
    extended_resource_claim_status: wire.PodClaim = wire.PodClaim()

    def termination_message(self) -> str:
        return "\n".join(c.state.terminated.message for c in self.container_statuses if c.state.terminated)

    def has_run(self) -> bool:
        return any(
            c.state.terminated and c.state.terminated.reason not in NEVER_STARTED for c in self.container_statuses
        )

    def last_crash(self) -> _Run | None:
        ends = (state.terminated for c in self.container_statuses for state in (c.state, c.last_state))
        crashes = [run for run in ends if run and run.exit_code and run.reason not in NO_CRASH]
        return max(crashes, key=lambda run: wire.seconds(run.finished_at), default=None)

    def troubles(self) -> Iterator[float]:
        """The times at which the pod failed, restarted or turned unready. Infinity if its status gives no time."""
        started = 0.0
        for container in self.container_statuses:
            began = wire.seconds(container.state.running.started_at) if container.state.running else 0
            started = max(started, began)
            ends = [run for run in (container.state.terminated, container.last_state.terminated) if run]
            yield from (wire.seconds(run.finished_at) or float("inf") for run in ends if run.exit_code)
            if container.restart_count and not ends:
                yield began or float("inf")
        unready = wire.condition(self.conditions, "Ready", "False")
        if self.phase == "Failed":
            yield (unready and unready.since) or float("inf")
        elif self.phase == "Running" and unready and started and unready.since > started:
            yield unready.since


class _Pod(wire.Object, frozen=True):
    spec: wire.PodSpec
    status: _PodStatus = _PodStatus()

    def state(self) -> Literal["gated", "live", "terminating", "succeeded", "failed"]:
        if self.status.phase in ("Succeeded", "Failed"):
            return "failed" if self.status.phase == "Failed" else "succeeded"
        if self.metadata.deletion_timestamp:
            return "terminating"
        return "gated" if self.spec.scheduling_gates else "live"

    def workload_name(self) -> str:
        sources = self.metadata.annotations, self.metadata.labels
        return next(filter(None, (source.get(key) for key in WORKLOAD_NAME_KEYS for source in sources)), "")


def pod(raw: bytes) -> Pod:
    item = msgspec.json.decode(raw, type=_Pod)
    meta, spec, status = item.metadata, item.spec, item.status
    bound = wire.condition(status.conditions, "PodScheduled")
    refused = wire.condition(status.conditions, "PodScheduled", "False")
    created = wire.seconds(meta.creation_timestamp)
    group = meta.annotations.get("scheduling.k8s.io/group-name", "")
    # The kubelet gives a reason for a pod that it has evicted, timed out or shut down.
    crash = None if meta.deletion_timestamp or status.reason else status.last_crash()
    is_refused = status.reason == "UnexpectedAdmissionError"
    return Pod(
        sys.intern(meta.namespace),
        meta.name,
        meta.uid,
        spec.requests(),
        sys.intern(spec.node_name),
        created,
        bound_at=bound.since if bound else created,
        state=item.state(),
        owner=meta.controller,
        workload=item.workload_name(),
        # A PodGroup has no template, so its pods stand for their replacements.
        placement=spec.bound_placement() if spec.node_name and not group else spec.placement(),
        unschedulable_since=refused.since if refused and refused.reason == "Unschedulable" else None,
        # A pod that was told to stop has not crashed, whatever its exit code.
        last_failure_at=None if meta.deletion_timestamp else max(status.troubles(), default=None),
        host_devices=spec.host_network or any(c.security_context.privileged for c in spec.containers),
        disruption_target=wire.condition(status.conditions, "DisruptionTarget") is not None,
        ignored=meta.ignored,
        group=group,
        not_preemptable=is_shielded(meta),
        critical=meta.namespace == "kube-system" or spec.priority_class_name in CRITICAL_CLASSES,
        out_of_sync=names.OUT_OF_SYNC in meta.annotations,
        accepted=status.phase != "Pending" or bool(status.container_statuses),
        scheduler_image=next((c.image for c in spec.containers if SCHEDULER_IMAGE in c.image), ""),
        labels=meta.pod_labels,
        ready=wire.condition(status.conditions, "Ready") is not None,
        restart="job" if meta.annotations.get("kueue.x-k8s.io/retriable-in-group") == "false" else meta.restart,
        device_claims=spec.device_claims(status.resource_claim_statuses) if spec.resource_claims else (),
        termination_message=status.termination_message() if meta.namespace == names.NAMESPACE else "",
        has_run=meta.namespace != names.NAMESPACE or status.has_run(),
        extended_claim=status.extended_resource_claim_status.resource_claim_name,
        deadline=wire.seconds(meta.deletion_timestamp) or None,
        is_forced=meta.deletion_grace_period_seconds == 0,
        safe_to_force=meta.annotations.get(names.SAFE_TO_FORCE) == "true",
        has_block_device=any(volume.is_block_device for volume in spec.volumes),
        crashed_at=wire.seconds(crash.finished_at) if crash else 0,
        blames=_blamed(crash.message) if crash else "",
        refused_at=(wire.seconds(status.start_time) or created) if is_refused else 0,
    )


def _blamed(message: str) -> str:
    return next((part for part, texts in HARDWARE_WORDS.items() if any(text in message for text in texts)), "")


def is_shielded(meta: wire.Meta) -> bool:
    """Whether Volcano may not preempt it. Volcano reads any value but Go's words for true as false."""
    key = "volcano.sh/preemptable"
    return meta.annotations.get(key, meta.labels.get(key, "true")) not in ("1", "t", "T", "true", "True", "TRUE")


class _ClaimSpec(wire.Wire, frozen=True):
    volume_name: str = ""
    access_modes: tuple[str, ...] = ()


class _Claim(wire.Object, frozen=True):
    spec: _ClaimSpec = _ClaimSpec()


def claim(raw: bytes) -> Claim:
    item = msgspec.json.decode(raw, type=_Claim)
    meta, spec = item.metadata, item.spec
    single_writer = "ReadWriteMany" not in spec.access_modes and spec.access_modes != ("ReadOnlyMany",)
    return Claim(sys.intern(meta.namespace), meta.name, meta.uid, spec.volume_name, single_writer)


class _VolumeAffinity(wire.Wire, frozen=True):
    required: wire.NodeSelector = wire.NodeSelector()


class _VolumeSpec(wire.Wire, frozen=True):
    node_affinity: _VolumeAffinity = _VolumeAffinity()


class _Volume(wire.Object, frozen=True):
    spec: _VolumeSpec = _VolumeSpec()


def volume(raw: bytes) -> Volume:
    item = msgspec.json.decode(raw, type=_Volume)
    meta, terms = item.metadata, item.spec.node_affinity.required.node_selector_terms
    # The scheduler tests a volume against a node's labels alone, so a term with only matchFields admits any node.
    anywhere = any(term.match_fields and not term.match_expressions for term in terms)
    any_of = () if anywhere else tuple(wire.requirements(term.match_expressions) for term in terms)
    listed = ((key, tuple(meta.labels[key].split("__"))) for key in ZONE_LABELS if key in meta.labels)
    zones = tuple(Requirement(key, "In", values) for key, values in listed if all(values))
    return Volume(meta.name, meta.uid, share(any_of), share(zones))


class _BudgetSpec(wire.Wire, frozen=True):
    selector: wire.Selector | None = None
    unhealthy_pod_eviction_policy: str = ""


class _BudgetStatus(wire.Wire, frozen=True):
    observed_generation: int = 0
    disruptions_allowed: int = 0
    current_healthy: int = 0
    desired_healthy: int = 0


class _Budget(wire.Object, frozen=True):
    spec: _BudgetSpec = _BudgetSpec()
    status: _BudgetStatus = _BudgetStatus()


def budget(raw: bytes) -> Budget:
    """By the rules of the Eviction API, which allows nothing by a status that is out of date."""
    item = msgspec.json.decode(raw, type=_Budget)
    spec, status = item.spec, item.status
    return Budget(
        item.metadata.ref("policy/v1", "PodDisruptionBudget"),
        spec.selector.requirements() if spec.selector else None,
        status.disruptions_allowed if status.observed_generation >= item.metadata.generation else 0,
        status.desired_healthy,
        spec.unhealthy_pod_eviction_policy == "AlwaysAllow" or 0 < status.desired_healthy <= status.current_healthy,
    )


class _Template(wire.Wire, frozen=True):
    spec: wire.PodSpec = wire.PodSpec()


class _DaemonSetSpec(wire.Wire, frozen=True):
    template: _Template = _Template()


class _DaemonSet(wire.Object, frozen=True):
    spec: _DaemonSetSpec = _DaemonSetSpec()


def daemon_set(raw: bytes) -> DaemonSet:
    item = msgspec.json.decode(raw, type=_DaemonSet)
    meta, pod = item.metadata, item.spec.template.spec
    registers = any(volume.host_path.path.rstrip("/").endswith(PLUGIN_FOLDERS) for volume in pod.volumes)
    return DaemonSet(
        meta.ref("apps/v1", "DaemonSet"), pod.placement(), meta.controller, registers and "nvidia" in meta.name
    )


def metadata(raw: bytes) -> wire.Meta:
    return msgspec.json.decode(raw, type=wire.Object).metadata


class _ConfigMap(wire.Wire, frozen=True):
    data: dict[str, str] = {}


def state(raw: bytes) -> State:
    text = msgspec.json.decode(raw, type=_ConfigMap).data.get(STATE_KEY)
    return stored.read(text, State) or State(VERSION)
