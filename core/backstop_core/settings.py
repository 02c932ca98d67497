"""The settings that both services read, with their defaults and limits."""

import fnmatch
import functools
import re
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    StrictBool,
    StrictInt,
    WithJsonSchema,
    field_validator,
)
from pydantic.alias_generators import to_camel

from backstop_core import names, ratings, text
from backstop_core.faults import Severity

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = r"(\d{1,9}(?:\.\d{1,9})?)(ms|s|m|h|d)"


def seconds(value: object) -> float:
    if str(value) == "0":
        return 0
    if not isinstance(value, str) or not re.fullmatch(f"(?:{_PART})+", value):
        raise ValueError("should be a duration with a unit, such as 500ms, 30s or 1h30m")
    return sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_PART, value))


def _interval(value: object) -> float:
    if (found := seconds(value)) < 0.05:
        raise ValueError("should be at least 50ms")
    return found


_AS_TEXT = WithJsonSchema({"type": "string", "pattern": f"^(0|({_PART})+)$"})
Duration = Annotated[float, BeforeValidator(seconds), PlainSerializer(text.duration), _AS_TEXT]
Interval = Annotated[float, BeforeValidator(_interval), PlainSerializer(text.duration), _AS_TEXT]
Count = Annotated[StrictInt, Field(ge=0)]
Positive = Annotated[StrictInt, Field(ge=1)]
Name = Annotated[str, Field(min_length=1, max_length=320)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, alias_generator=to_camel, defer_build=True)


class Detection(Section):
    poll_interval: Interval = Field(default=5, description="How often NVML, sysfs and the kubelet are read.")
    confirm_polls: Positive = Field(default=3, description="In how many polls in a row a sign must show to count.")
    clear_after: Duration = Field(
        default=120, description="Healthy time after evidence of repair. Doubles for a repeat offender."
    )
    xids: dict[Annotated[int, Field(ge=0)], Severity] = Field(
        default={}, description="Severity by Xid, over the built-in table, such as `{109: failed}`."
    )
    reasons: dict[Annotated[str, AfterValidator(ratings.known)], ratings.Rating] = Field(
        default={},
        description="A rating by reason, over the built-in one, such as `{Slowdown: fence}`. With `fence` the node "
        "takes no new work, and its jobs may finish.",
    )
    unknown_xid: Severity = Field(default="degraded", description="Severity of an Xid that the table lacks.")
    forget_after: Interval = Field(
        default=3600, description="Quiet time that ends a logged fault which does not fence."
    )
    offender_window: Duration = Field(
        default=86400, description="A device that fails again this soon after clearing is a repeat offender."
    )
    boot_grace: Duration = Field(default=300, description="Time after boot in which links may be down.")
    probe_timeout: Interval = Field(default=30, description="Deadline for a GPU to answer NVML's queries.")
    start_timeout: Interval = Field(
        default=120, description="Deadline of a probe in which NVML is slow to start, as without persistence mode."
    )
    expected_gpus: Count = Field(
        default=0,
        description="GPUs that every node must have; 0 trusts the remembered inventory. "
        "The Node label `gpu-backstop/expected-gpus` overrides it.",
    )
    expected_ports: tuple[Name, ...] = Field(
        default=(), description="Ports that must be up even if never seen active: names, PCI addresses or globs."
    )
    ignored_ports: tuple[Name, ...] = Field(default=(), description="Ports never to judge, in the same forms.")
    slowdown_for: Duration = Field(default=300, description="How long a thermal or power-brake slowdown must last.")
    flaps: Positive = Field(default=3, description="Link drops within `flapWindow` that fail a port.")
    flap_window: Interval = Field(default=600, description="The time over which link drops are counted.")
    port_errors_per_hour: dict[Name, Count] = Field(
        default={},
        description="Allowed rise by error counter, over the built-in limits, such as `{symbol_error: 500}`.",
    )


class Recovery(Section):
    withdrawn_for: Duration = Field(
        default=60,
        description="How long a GPU must be withheld, or a node in a state of `lostNodes`, to count as lost.",
    )
    trust_allocatable: StrictBool = Field(
        default=False,
        description="Where no agent can tell why a node offers fewer GPUs than a job holds there, requeue that job.",
    )
    max_requeues_per_hour: Count = Field(default=3, description="The most requeues of one Workload in an hour.")
    park_borrowers: StrictBool = Field(default=True, description="Park borrowers where Kueue's reclaim falls short.")
    holds: StrictBool = Field(default=True, description="Hold the quota of lost GPUs. Without it nothing is reclaimed.")
    spare_queues: tuple[Name, ...] = Field(default=(), description="ClusterQueues whose unused quota is held first.")
    protected_queues: tuple[Name, ...] = Field(
        default=(), description="ClusterQueues and Cohorts that never carry a hold, except for a job of their own."
    )
    autoscaled_flavors: tuple[Name, ...] = Field(
        default=(), description="ResourceFlavors whose nodes an autoscaler replaces. They get no hold."
    )
    lost_nodes: tuple[Literal["NotReady", "Cordoned", "Deleted"], ...] = Field(
        default=("NotReady",), description="The states in which a GPU node counts as lost, after `withdrawnFor`."
    )
    domain_label: Annotated[str, Field(max_length=320)] = Field(
        default="nvidia.com/gpu.clique",
        description="Nodes with the same value of this label share one NVLink fabric. When they fail together they "
        "count once for the breaker and for `repair.maxBurst`. Empty makes each node count by itself.",
    )
    forget_deleted_after: Duration = Field(default=3600, description="How long a deleted node counts as lost.")
    stranded_for: Duration = Field(
        default=5, description="How long an admitted job's pod must be unschedulable before the job is moved."
    )
    replace_pods: StrictBool = Field(
        default=True,
        description="Replace only a job's broken pods where its kind, its spec or its annotation allows that. "
        "On Volcano, also restart a gang in two steps.",
    )
    replace_within: Interval = Field(
        default=120,
        description="Deadline for a new pod to get a node, counted from the end of the old one's grace period. Then "
        "the job is requeued. Keep it below Kueue's `waitForPodsReady.recoveryTimeout`.",
    )
    requeue_by: Literal["eviction", "deactivation"] = Field(
        default="eviction",
        description="`eviction` sets the condition `Evicted` with the reason `NodeFailures`, which leaves the backlog "
        "no gap. `deactivation` turns `spec.active` off and on.",
    )
    deactivate_after: Interval = Field(
        default=10, description="If Kueue has not acted on that condition by then, the Workload is deactivated."
    )
    eviction_timeout: Interval = Field(
        default=120, description="Deadline for Kueue to evict a deactivated Workload and release its quota."
    )
    scheduler_lag: Duration = Field(
        default=120,
        description="How long kube-scheduler may miss new fences after the API server was away. In that time a job "
        "is requeued only once a probe pod shows that it has seen the fence. 0 turns this off.",
    )
    keep_room_for: Duration = Field(
        default=600, description="How long quota that comes free is kept for a guaranteed job that must wait."
    )
    max_park: Interval = Field(default=600, description="Deadline for a gang to be placed while borrowers are parked.")
    max_wait: Interval = Field(default=1800, description="Deadline of a whole recovery. Then the job is left to Kueue.")
    when_unsure: Literal["wait", "requeue"] = Field(
        default="wait",
        description="For a gang with placement rules that we cannot judge, where Kueue would preempt: "
        "keep it inactive until there is free room, or let Kueue preempt. "
        "A job with the annotation `gpu-backstop/when-unsure: wait` always waits.",
    )
    jobs_may_requeue_when_unsure: StrictBool = Field(
        default=False,
        description="Lets a job's annotation `gpu-backstop/when-unsure: requeue` override `whenUnsure: wait`. "
        "Any tenant can then have borrowers evicted for a gang that may not fit.",
    )
    stalled_after: Interval = Field(
        default=600, description="A gang whose GPUs have not worked for this long, while one spins, is stalled."
    )
    when_stalled: Literal["report", "requeue"] = Field(
        default="report",
        description="What is done about a stalled gang. The annotation `gpu-backstop/when-stalled` on a job "
        "overrides it.",
    )
    restartable_kinds: tuple[Name, ...] = Field(
        default=(), description="More kinds of job, or of pod owner, that survive a requeue."
    )
    allow_destructive: StrictBool = Field(
        default=False, description="Also requeue a broken job that does not survive it, such as a bare pod."
    )


class Breaker(Section):
    nodes: Count = Field(
        default=3,
        description="Opens when newly faulty GPU nodes exceed this and `percent`. A domain counts as one node.",
    )
    percent: Annotated[float, Field(ge=0, le=100, strict=True)] = Field(
        default=15, description="The share of all GPU nodes that must fail for the breaker to open."
    )
    window: Interval = Field(default=300, description="How long a fault counts as new.")


class Repair(Section):
    mode: Literal["advise", "request", "auto"] = Field(
        default="advise",
        description="`advise` only names the repair. `request` sets the Node condition `GPURepairRequested` once the "
        "node is empty. `auto` has the agent reset or reboot, if it was installed with `agent.allowRepair`.",
    )
    max_at_once: Positive = Field(default=1, description="The most nodes that are repaired or verified at once.")
    max_reboots: Count = Field(
        default=2, description="For one node, until it has been well for `detection.offenderWindow`."
    )
    max_burst: Positive = Field(
        default=10, description="If more nodes than this need a repair within `breaker.window`, they wait for a person."
    )
    start_after: Duration = Field(
        default=10, description="The wait before each repair, in which a fault of many nodes can open the breaker."
    )
    drain_after: Duration | None = Field(
        default=None, description="After this long, jobs in the way of a repair are moved. Unset, they finish first."
    )
    max_wait: Interval = Field(
        default=3 * 86400, description="A node whose repair has not begun by then is reported as needing a person."
    )
    reset_timeout: Interval = Field(
        default=120, description="Deadline for a reset, and for the device plugin to offer that GPU again."
    )
    timeout: Interval = Field(
        default=2700,
        description="Deadline for a reboot or a requested repair, and for each step of verifying it. "
        "Keep it well above the 30 minutes after which systemd forces a hung reboot.",
    )


class History(Section):
    keep_for: Interval = Field(default=90 * 86400, description="How long an incident is kept after it has ended.")
    max_incidents: Positive = Field(default=10_000, description="Beyond this many, the oldest that have ended go.")
    max_per_node_per_day: Positive = Field(
        default=10, description="A node's further faults in 24 hours are added to its latest incident."
    )


class Reconciler(Section):
    lease_duration: Annotated[Interval, Field(ge=1)] = Field(
        default=15, description="How long after a leader dies the other replica takes over."
    )
    certificate_lifetime: Annotated[Interval, Field(ge=3, le=8760 * 3600)] = Field(
        default=2160 * 3600, description="Of the certificate that it makes. It is renewed after two thirds of this."
    )


class Volcano(Section):
    version: Annotated[str, Field(pattern=r"^(v?\d{1,4}\.\d{1,4}(\.\d{1,4})?)?$")] = Field(
        default="",
        description="Such as `v1.12.1`, since its rules differ by version. Default: from its scheduler's image.",
    )


class ConditionMatch(Section):
    type: Name
    status: Literal["True", "False"] = "True"
    """The one that counts."""
    reasons: tuple[Name, ...] = ()
    """Globs. With none, any reason counts."""
    messages: tuple[Name, ...] = ()
    """Globs likewise."""

    @field_validator("status", mode="before")
    @classmethod
    def _unquoted(cls, value: object) -> object:
        return str(value) if isinstance(value, bool) else value

    def fits(self, reason: str, message: str) -> bool:
        return _fits(reason, self.reasons) and _fits(message, self.messages)


class MarkMatch(Section):
    """It matches a Node's labels, its taints or its annotations."""

    key: Name
    """A glob."""
    values: tuple[Name, ...] = ()
    """Globs. With none, any value counts."""

    @field_validator("key")
    @classmethod
    def _is_not_ours(cls, key: str) -> str:
        if matches(key, names.OUR_KEYS):
            raise ValueError("should be a key that gpu-backstop itself never sets")
        return key

    def fits(self, key: str, value: str) -> bool:
        return matches(key, (self.key,)) and _fits(value, self.values) and not matches(key, names.OUR_KEYS)


def _fits(text: str, globs: tuple[str, ...]) -> bool:
    return not globs or matches(text, globs)


class Rating(Section):
    severity: Literal["degraded", "failed"] = "failed"
    kind: Literal["gpu", "nic"] = "gpu"


class NodeCondition(Rating, ConditionMatch):
    pass


class MarkRule(Rating, MarkMatch):
    pass


class Meaning(Section):
    means: Literal["planned", "timed", "now"] = "planned"
    """The work waits for the jobs; or it begins at the time that the signal gives; or it has begun."""
    when_cordoned: StrictBool = False
    """The signal counts only once its sender has cordoned the node."""


class ConditionSignal(Meaning, ConditionMatch):
    pass


class MarkSignal(Meaning, MarkMatch):
    pass


SignalPreset = Literal["kubernetes", "gke", "aks", "aws", "coreweave", "nebius", "karpenter", "kured", "gpu-operator"]


class Maintenance(Section):
    max_at_once: Positive = Field(
        default=4, description="Nodes that are being emptied. A gang with more due nodes than this goes alone."
    )
    lead: Duration = Field(default=3600, description="How long before a signal's time its node's maintenance begins.")
    stop_before: Duration = Field(
        default=300, description="How long before a signal's time a job is stopped although it has no room."
    )
    leave_degraded: StrictBool = Field(
        default=False, description="Move a job off a GPU that is degraded and fenced, once there is room for it."
    )
    presets: tuple[SignalPreset, ...] = Field(
        default=("kubernetes",), description="Whose signals announce maintenance."
    )
    conditions: Annotated[tuple[ConditionSignal, ...], Field(max_length=32)] = Field(
        default=(),
        description="Up to 32 more signals, such as `[{type: RackWork, messages: [Power*], means: planned}]`.",
    )
    labels: Annotated[tuple[MarkSignal, ...], Field(max_length=32)] = Field(
        default=(), description="Up to 32 for Node labels, such as `[{key: example.com/work-at, means: timed}]`."
    )
    taints: Annotated[tuple[MarkSignal, ...], Field(max_length=32)] = Field(
        default=(), description="Up to 32 for taints, in the same form."
    )
    annotations: Annotated[tuple[MarkSignal, ...], Field(max_length=32)] = Field(
        default=(), description="Up to 32 for annotations, in the same form. Only a value's first 200 characters count."
    )


class Monitors(Section):
    presets: tuple[Literal["nvsentinel", "eks", "aks", "amd", "node-problem-detector"], ...] = Field(
        default=(),
        description="Other monitors whose findings count as faults. `amd` adds `amd.com/gpu` to `accelerators`.",
    )
    conditions: Annotated[tuple[NodeCondition, ...], Field(max_length=32)] = Field(
        default=(),
        description="Up to 32 more, which go before the presets', such as "
        '`[{type: GpuBroken, status: "True", reasons: [Xid*], severity: failed, kind: gpu}]`.',
    )
    labels: Annotated[tuple[MarkRule, ...], Field(max_length=32)] = Field(
        default=(),
        description="Up to 32 rules for Node labels, which go before the presets', such as "
        "`[{key: example.com/gpu-*, values: [bad], severity: failed, kind: gpu}]`.",
    )
    taints: Annotated[tuple[MarkRule, ...], Field(max_length=32)] = Field(
        default=(), description="Up to 32 rules for taints, in the same form."
    )

    @property
    def gpu_presets(self) -> tuple[str, ...]:
        """The presets without node-problem-detector's, which judges any machine and knows nothing of GPUs."""
        return tuple(name for name in self.presets if name != "node-problem-detector")

    @property
    def watch_gpus(self) -> bool:
        return bool(self.gpu_presets or self.conditions or self.labels or self.taints)


class Settings(Section):
    mode: Literal["enforce", "observe"] = Field(
        default="enforce",
        description="`observe` reports what would be done and changes nothing in scheduling. "
        "The Node label `gpu-backstop/mode` overrides it.",
    )
    accelerators: Annotated[tuple[Name, ...], Field(min_length=1)] = Field(
        default=("nvidia.com/gpu", "nvidia.com/gpu.shared", "nvidia.com/mig-*"),
        description="The resources that count as GPUs. Globs work.",
    )
    fence: Literal["node", "device"] = Field(
        default="node",
        description="`device` lifts the taint while the device plugin withholds the bad GPU, or under DRA while a "
        "DeviceTaintRule of ours does.",
    )
    detection: Detection = Field(default_factory=Detection)
    monitors: Monitors = Field(default_factory=Monitors)
    recovery: Recovery = Field(default_factory=Recovery)
    breaker: Breaker = Field(default_factory=Breaker)
    repair: Repair = Field(default_factory=Repair)
    maintenance: Maintenance = Field(default_factory=Maintenance)
    history: History = Field(default_factory=History)
    reconciler: Reconciler = Field(default_factory=Reconciler)
    volcano: Volcano = Field(default_factory=Volcano)

    is_paused: ClassVar[bool] = False

    def observes(self, labels: Mapping[str, str]) -> bool:
        """Whether a node with these labels is in observe mode. A misspelt label must not turn enforcement on."""
        return labels.get(names.MODE_LABEL, self.mode) != "enforce"

    def gpus_in(self, amounts: Mapping[str, int]) -> dict[str, int]:
        return {name: count for name, count in amounts.items() if count and self.is_accelerator(name)}

    def is_accelerator(self, resource: str) -> bool:
        if matches(resource, self.accelerators) or resource == names.DRA_GPU:
            return True
        return resource == "amd.com/gpu" and "amd" in self.monitors.presets


class PausedSettings(Settings):
    """While an operator has paused us, every node is in observe mode, whatever its label says."""

    is_paused: ClassVar[bool] = True

    def observes(self, labels: Mapping[str, str]) -> bool:
        return True


@functools.lru_cache(maxsize=4096)
def matches(name: str, globs: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name, glob) for glob in globs)
