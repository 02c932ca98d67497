"""Volcano's objects and its scheduler's configuration, from JSON into the model."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from backstop_core import documents, quantity
from backstop_core.errors import BackstopError
from backstop_reconciler.model import decode, job_templates, wire
from backstop_reconciler.model.queueing import FlavorResource, PodSet, Workload
from backstop_reconciler.schedulers.volcano import model

CONFIG_KEY = "volcano-scheduler.conf"
PLAIN_RESOURCES = ("cpu", "memory", "pods", "ephemeral-storage", "hugepages-", "attachable-volumes-")


class _Guarantee(wire.Wire, frozen=True):
    resource: dict[str, wire.Quantity] = {}


class _QueueSpec(wire.Wire, frozen=True):
    deserved: dict[str, wire.Quantity] = {}
    capability: dict[str, wire.Quantity] = {}
    guarantee: _Guarantee = _Guarantee()
    weight: int = 1
    reclaimable: bool = True
    parent: str = ""


class _QueueStatus(wire.Wire, frozen=True):
    state: str = "Open"


class _Queue(wire.Object, frozen=True):
    spec: _QueueSpec = _QueueSpec()
    status: _QueueStatus = _QueueStatus()


def queue(raw: bytes) -> model.Queue:
    item = msgspec.json.decode(raw, type=_Queue)
    spec = item.spec
    fields = {"deserved": spec.deserved, "capability": spec.capability, "guarantee.resource": spec.guarantee.resource}

    def known(name: str) -> bool:
        return "/" in name or name.startswith(PLAIN_RESOURCES)

    deserved, capability, guarantee = (
        {k: n for k, n in quantity.parse_all(f).items() if known(k)} for f in fields.values()
    )
    dropped = tuple(f"{field}.{name}" for field, amounts in fields.items() for name in amounts if not known(name))
    is_open = item.status.state == "Open"
    return model.Queue(
        item.metadata.name,
        deserved,
        capability,
        guarantee,
        spec.weight,
        spec.reclaimable,
        is_open,
        dropped,
        parent="" if spec.parent == "root" else spec.parent,
        is_manifest=not item.metadata.resource_version,
    )


class _GroupSpec(wire.Wire, frozen=True):
    queue: str = "default"
    min_member: int = 1
    min_resources: dict[str, wire.Quantity] = {}


class _Phase(wire.Wire, frozen=True):
    phase: str = ""


class _Group(wire.Object, frozen=True):
    spec: _GroupSpec = _GroupSpec()
    status: _Phase = _Phase()


def group(raw: bytes) -> model.Group:
    item = msgspec.json.decode(raw, type=_Group)
    meta, spec = item.metadata, item.spec
    # A quota's names for the same amounts stand beside the plain ones.
    needs = {
        k: n
        for k, n in quantity.parse_all(spec.min_resources).items()
        if not re.match(r"requests\.|limits\.|count/", k)
    }
    workload = Workload(
        meta.ref(model.SCHEDULING, "PodGroup"),
        pod_sets=(PodSet("gang", spec.min_member, {}, {}, admitted_count=spec.min_member),),
        queue=spec.queue or "default",
        usage={FlavorResource("", name): amount for name, amount in needs.items()},
        admitted=True,
        finished="succeeded" if item.status.phase == "Completed" else "",
        deleting=meta.deletion_timestamp is not None,
        # Other owners are judged by way of the pods.
        owners=tuple(owner for owner in meta.owners if owner.api_version == model.BATCH),
        ignored=meta.ignored,
    )
    return model.Group(workload, spec.min_member, needs, item.status.phase)


DNS_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")
JOB_PLUGINS = {"ssh", "env", "svc", "tensorflow", "mpi", "pytorch", "hcclrank", "ray"}
POLICY_WORDS = {
    *("", "*", "PodFailed", "PodEvicted", "PodPending", "Unknown", "TaskCompleted", "TaskFailed", "JobUpdated"),
    *("AbortJob", "TerminateJob", "CompleteJob", "ResumeJob"),
    *("RestartJob", "RestartTask", "RestartPod", "RestartPartition"),
}


class _Policy(wire.Wire, frozen=True):
    action: str = ""
    event: str = ""
    events: tuple[str, ...] = ()
    exit_code: int | None = None


class _Task(wire.Wire, frozen=True):
    name: str = ""
    replicas: int = 1
    min_available: int | None = None
    depends_on: wire.Opaque | None = None
    partition_policy: wire.Opaque | None = None
    policies: tuple[_Policy, ...] = ()
    template: dict[str, Any] = {}


class _JobSpec(wire.Wire, frozen=True):
    queue: str = "default"
    min_available: int | None = None
    max_retry: int = 3
    policies: tuple[_Policy, ...] = ()
    tasks: tuple[_Task, ...] = ()
    scheduler_name: str = ""
    plugins: dict[str, Any] = {}
    network_topology: wire.Opaque | None = None

    @property
    def minimum(self) -> int:
        return max(self.min_available or 0, 0) or sum(
            t.replicas if t.min_available is None else t.min_available for t in self.tasks
        )

    def refusals(self) -> Iterator[str]:
        named = [task.name for task in self.tasks if task.name]
        if not self.tasks:
            yield "It has no task"
        if min(self.min_available or 0, self.max_retry, *(task.replicas for task in self.tasks)) < 0:
            yield "Its minAvailable, maxRetry or replicas is negative"
        yield from (f"The task name {name!r} is not a DNS label" for name in named if not DNS_LABEL.fullmatch(name))
        if self.minimum > (replicas := sum(task.replicas for task in self.tasks)):
            yield f"Its minAvailable of {self.minimum} is above its {replicas} replicas"
        if len(set(named)) < len(named):
            yield "Two of its tasks have one name"
        for task in (task for task in self.tasks if (task.min_available or 0) > task.replicas):
            yield f"The minAvailable of task {task.name} is above its {task.replicas} replicas"

    def unmodelled(self) -> tuple[str, ...]:
        has_minimums = len(self.tasks) > 1 and self.minimum < sum(task.replicas for task in self.tasks)
        stated = {
            "schedulerName": self.scheduler_name not in ("", "volcano"),
            "networkTopology": self.network_topology,
            "tasks.dependsOn": any(task.depends_on for task in self.tasks),
            "tasks.partitionPolicy": any(task.partition_policy for task in self.tasks),
            "which tasks make up minAvailable": has_minimums,
        }
        policies = (*self.policies, *(policy for task in self.tasks for policy in task.policies))
        words = {word for policy in policies for word in (policy.action, policy.event, *policy.events)}
        # A later Volcano may know more words than these, so they are doubts and no refusals.
        unknown = sorted((words - POLICY_WORDS) | (self.plugins.keys() - JOB_PLUGINS))
        return (
            *(name for name, value in stated.items() if value),
            *(f"the policy or plugin {word!r}, which v1.14 refuses" for word in unknown),
            *dict.fromkeys(doubt for task in self.tasks for doubt in job_templates.doubts_of(task.template)),
        )


class _JobStatus(wire.Wire, frozen=True):
    state: _Phase = _Phase()
    retry_count: int = 0


class _Job(wire.Object, frozen=True):
    spec: _JobSpec = _JobSpec()
    status: _JobStatus = _JobStatus()


def job(raw: bytes) -> model.Job:
    item = msgspec.json.decode(raw, type=_Job)
    meta, spec, tasks = item.metadata, item.spec, []
    for task in spec.tasks:
        pod = decode.pod(msgspec.json.encode({"metadata": {}, "spec": {}, **task.template}))
        placement = dataclasses.replace(pod.placement, extended=wire.extended(pod.requests))
        shielded = pod.not_preemptable or decode.is_shielded(meta)
        tasks.append(
            (
                task.replicas,
                dataclasses.replace(pod, namespace=meta.namespace, placement=placement, not_preemptable=shielded),
            )
        )
    policies = (*spec.policies, *(policy for task in spec.tasks for policy in task.policies))
    return model.Job(
        meta.ref(model.BATCH, "Job"),
        spec.queue or "default",
        spec.minimum,
        tuple(tasks),
        tuple(model.Policy(p.action, frozenset((p.event, *p.events)), p.exit_code) for p in policies),
        item.status.state.phase,
        item.status.retry_count,
        spec.max_retry or 3,
        is_manifest=not meta.resource_version,
        refusals=() if meta.resource_version else tuple(spec.refusals()),
        unmodelled=spec.unmodelled(),
    )


class _Tier(msgspec.Struct):
    plugins: list[dict[str, Any]] | None = None


class _Config(msgspec.Struct):
    actions: str = ""
    tiers: list[_Tier] | None = None


def is_config(values: dict[Any, Any]) -> bool:
    """Whether a document with no kind is the scheduler's own file."""
    tiers, actions = values.get("tiers"), values.get("actions")
    has_plugins = isinstance(tiers, list) and any(isinstance(tier, dict) and "plugins" in tier for tier in tiers)
    return has_plugins or values.keys() >= {"actions", "tiers"} or (isinstance(actions, str) and "allocate" in actions)


def config(name: str, values: Any) -> model.Config:
    try:
        found = msgspec.convert(values, _Config)
    except msgspec.ValidationError as error:
        return model.Config(name, error=str(error).replace("`", ""))
    tiers = (tuple(model.Plugin(str(p.get("name")), p) for p in tier.plugins or ()) for tier in found.tiers or ())
    return model.Config(name, tuple(action.strip() for action in found.actions.split(",")), tuple(tiers))


class _ConfigMap(wire.Object, frozen=True):
    data: dict[str, str] = {}


def configmap(raw: bytes) -> model.Config:
    item = msgspec.json.decode(raw, type=_ConfigMap)
    name = f"ConfigMap/{item.metadata.name}"
    try:
        found = config(name, next(iter(documents.parse(item.data.get(CONFIG_KEY, ""), CONFIG_KEY)), {}))
    except BackstopError as error:
        found = model.Config(name, error=str(error))
    return dataclasses.replace(found, namespace=item.metadata.namespace)


def from_document(document: dict[Any, Any], place: str) -> model.Config | None:
    """None unless it is the scheduler's own file, or a ConfigMap that holds one."""
    if "kind" not in document:
        return config(place, document) if is_config(document) else None
    data = document.get("data")
    if document["kind"] == "ConfigMap" and isinstance(data, dict) and data.get(CONFIG_KEY) is not None:
        return configmap(msgspec.json.encode(document))
    return None
