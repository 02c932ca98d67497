"""The Workloads that Kueue would make for a job's manifest, with the defaults that its webhooks fill in."""

import re
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from backstop_core.api import Json
from backstop_core.errors import BackstopError
from backstop_reconciler.cluster.inputs.decoding import decoded
from backstop_reconciler.cluster.inputs.normal import QUEUE_LABEL, at
from backstop_reconciler.model import job_templates
from backstop_reconciler.model.job_kinds import listed_kind
from backstop_reconciler.model.job_templates import Pods, Role

PRIORITY_LABEL = "kueue.x-k8s.io/priority-class"
FEWEST = "kueue.x-k8s.io/job-min-parallelism"
TOPOLOGY = {
    "kueue.x-k8s.io/podset-required-topology": "required",
    "kueue.x-k8s.io/podset-preferred-topology": "preferred",
    "kueue.x-k8s.io/podset-unconstrained-topology": "unconstrained",
    "kueue.x-k8s.io/podset-group-name": "podSetGroupName",
    "kueue.x-k8s.io/podset-slice-required-topology": "podSetSliceRequiredTopology",
    "kueue.x-k8s.io/podset-slice-size": "podSetSliceSize",
}
"""A template's annotations, each with the field of a topologyRequest that it fills."""
NO_BEARING = {"kueue.x-k8s.io/safe-to-forcefully-delete", "kueue.x-k8s.io/max-exec-time-seconds"}
UNMANAGED = ("kube-system", "kueue-system")
MAX_GROUPS, MAX_POD_SETS = 1000, 8


@dataclass
class Priorities:
    """The values of the priority classes, by kind and name."""

    values: dict[tuple[str, str], int] = field(default_factory=dict)
    defaults: list[int] = field(default_factory=list)

    def add(self, item: Json) -> None:
        self.values[item["kind"], item["metadata"]["name"]] = item["value"]
        if item["kind"] == "PriorityClass" and item.get("globalDefault") is True:
            self.defaults.append(item["value"])

    def of(self, kind: str, name: str) -> int | None:
        return self.values.get((kind, name)) if name else min(self.defaults, default=0)

    def of_workload(self, workload: Json) -> tuple[str, int | None]:
        """The class that a Workload's manifest names, and its value."""
        name = str(at(workload, "spec", "priorityClassName") or at(workload, "spec", "priorityClassRef", "name") or "")
        known = (self.values.get((kind, name)) for kind in ("WorkloadPriorityClass", "PriorityClass"))
        return name, next((value for value in known if value is not None), None) if name else 0


class Made(NamedTuple):
    workloads: list[Json]
    doubts: list[str]
    """What bears on their admission and is not modelled."""
    framework: str
    """The name under which Kueue's configuration turns on this kind."""
    missing_class: str = ""


def is_judged(item: Json) -> bool:
    return bool(listed_kind(str(item.get("apiVersion")), item["kind"]).pods)


def queue_of(job: Json, local_queues: Container[tuple[str, str]]) -> str:
    namespace = job["metadata"]["namespace"]
    has_default = (namespace, "default") in local_queues and namespace not in UNMANAGED
    return str(at(job, "metadata", "labels", QUEUE_LABEL) or ("default" if has_default else ""))


def made_for(job: Json, place: str, priorities: Priorities, queue: str, is_taken: Callable[[str], bool]) -> Made:
    """`is_taken` tells whether another job's Workload has a name. If so, the job's kind is put before its own."""
    meta, kind = job["metadata"], listed_kind(str(job.get("apiVersion")), job["kind"])
    pods = _pods(job, place)
    if job["kind"] == "Pod":
        pods.roles[0].template["metadata"] = {"annotations": meta.get("annotations") or {}}
    if name := at(meta, "labels", PRIORITY_LABEL):
        priority_class = "WorkloadPriorityClass", str(name)
    else:
        named = (at(role.template, "spec", "priorityClassName") for role in pods.roles)
        priority_class = "PriorityClass", str(pods.priority_class or next(filter(None, named), ""))
    priority = priorities.of(*priority_class)
    pod_sets = [_pod_set(role) for role in pods.roles]
    if job["kind"] == "Job" and (fewest := _fewest(job, place, pods.roles[0].pods)):
        pod_sets[0]["minCount"] = fewest
    owner = {"apiVersion": job.get("apiVersion") or "v1", "kind": job["kind"], "name": meta["name"], "uid": meta["uid"]}
    suffixes = [""] if pods.groups == 1 else [f"-{index}" for index in range(pods.groups)]
    prefix = f"{job['kind'].lower()}-" if any(is_taken(meta["name"] + suffix) for suffix in suffixes) else ""
    workloads = [
        {
            "kind": "Workload",
            "metadata": meta
            | {"name": prefix + meta["name"] + suffix, "uid": f"of {meta['uid']}{suffix}"}
            | {"ownerReferences": [owner | {"controller": True}]},
            "spec": {"queueName": queue, "priority": priority or 0, "podSets": pod_sets},
        }
        for suffix in suffixes
    ]
    framework = f"{kind.group}/{job['kind'].lower()}".removeprefix("/")
    return Made(workloads, list(_doubts(job, pods)), framework, "/".join(priority_class) if priority is None else "")


def _pods(job: Json, place: str) -> Pods:
    read = listed_kind(str(job.get("apiVersion")), job["kind"]).pods or job_templates.of_pod
    pods = decoded(lambda raw: read(msgspec.json.decode(raw).get("spec") or {}), job, place)
    if pods.groups > MAX_GROUPS:
        raise BackstopError(f"{_named(job, place)}: more than the limit of {MAX_GROUPS:,} replicas")
    if min(pods.groups, *(role.pods for role in pods.roles), 0) < 0:
        raise BackstopError(f"{_named(job, place)}: a count of pods or replicas is negative")
    return pods


def _named(job: Json, place: str) -> str:
    return f"{place}: {job['kind']} {job['metadata']['name']}"


def _fewest(job: Json, place: str, parallelism: int) -> int | None:
    if (stated := at(job, "metadata", "annotations", FEWEST)) is None:
        return None
    if not (str(stated).isdecimal() and len(str(stated)) < 10 and 0 < int(stated) < parallelism):
        raise BackstopError(f"{_named(job, place)}: {FEWEST} should be above 0 and below its {parallelism} pods")
    return int(stated)


def _pod_set(role: Role) -> Json:
    stated = {key: at(role.template, "metadata", "annotations", note) for note, key in TOPOLOGY.items()}
    request: Json = {key: value for key, value in stated.items() if value is not None}
    if "unconstrained" in request:
        request["unconstrained"] = str(request["unconstrained"]).lower() == "true"
    if re.fullmatch("[0-9]{1,9}", str(request.get("podSetSliceSize"))):
        request["podSetSliceSize"] = int(request["podSetSliceSize"])
    return {"name": role.name, "count": role.pods, "template": role.template, "topologyRequest": request}


def _keys(part: object, *path: str) -> list[str]:
    return list(map(str, found)) if isinstance(found := at(part, *path), dict) else []


def _doubts(job: Json, pods: Pods) -> Iterator[str]:
    if pods.doubt:
        yield pods.doubt
    if len({role.name for role in pods.roles}) < len(pods.roles):
        yield "its pod sets, two of which have one name"
    # Kubeflow names the field after the kind, as in tfReplicaSpecs and xgbReplicaSpecs.
    for key in (key for key in _keys(job, "spec") if key.endswith("ReplicaSpecs")):
        if not job["kind"].lower().startswith(key.removesuffix("ReplicaSpecs")):
            yield f"its {key}, which a {job['kind']} does not have"
    if len(pods.roles) > MAX_POD_SETS:
        yield f"its {len(pods.roles)} pod sets, which may be more than Kueue allows"
    # Kueue reads a topology only from a pod's own annotations.
    stated = set() if job["kind"] == "Pod" else {*_keys(job, "metadata", "annotations")} - {FEWEST}
    stated |= {*_keys(job, "metadata", "labels")} - {QUEUE_LABEL, PRIORITY_LABEL}
    for role in pods.roles:
        stated |= {*_keys(role.template, "metadata", "annotations")} - TOPOLOGY.keys()
        yield from job_templates.doubts_of(role.template)
    yield from sorted(key for key in stated - NO_BEARING if key.startswith("kueue."))
