"""Manifests and older API versions, rewritten as the v1beta2 objects that the API server would hold."""

from collections.abc import Mapping
from typing import Any

from backstop_core.api import Json

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
PRIORITY_LABEL = "kueue.x-k8s.io/priority-class"
CLUSTER_SCOPED = {
    "Node",
    "Namespace",
    "PersistentVolume",
    "ClusterQueue",
    "Cohort",
    "ResourceFlavor",
    "AdmissionCheck",
    "Queue",
}
RENAMED = {"ClusterQueue": ("cohort", "cohortName"), "Cohort": ("parent", "parentName")}


def at(value: Any, *path: str) -> Any:
    """What lies at the path, or None."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def listed_at(value: Any, *path: str) -> list[Any]:
    found = at(value, *path)
    return found if isinstance(found, list) else []


def without_nulls(value: Any) -> Any:
    """The API server takes a null for an absent field."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def with_identity(item: Json) -> Json:
    meta, kind = item["metadata"], item["kind"]
    namespace = "" if kind in CLUSTER_SCOPED else meta.get("namespace") or "default"
    uid = meta.get("uid") or f"{kind} {namespace}/{meta['name']}"
    return {**item, "metadata": {**meta, "namespace": namespace, "uid": uid}}


def upgraded(item: Json) -> Json:
    """A ClusterQueue or Cohort from before v1beta2."""
    old, new = RENAMED[item["kind"]]
    spec = dict(item.get("spec") or {})
    if item["kind"] == "ClusterQueue":
        spec.pop(new, None)
    if old in spec:
        spec[new] = spec.pop(old)
    if isinstance(checks := spec.get("admissionChecks"), list):
        spec["admissionChecksStrategy"] = {"admissionChecks": [{"name": name} for name in checks]}
    return {**item, "spec": spec}


def workload_of_job(job: Json) -> Json:
    """The Workload that Kueue makes for a batch Job."""
    meta, spec = job["metadata"], job.get("spec") or {}
    counts = [n for n in (spec.get("parallelism", 1), spec.get("completions")) if isinstance(n, int)]
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": meta["name"], "uid": meta["uid"], "controller": True}
    pod_set = {"name": "main", "count": min(counts, default=1), "template": spec.get("template") or {}}
    priority = meta["labels"].get(PRIORITY_LABEL) or at(spec, "template", "spec", "priorityClassName")
    return {
        "kind": "Workload",
        "metadata": {**meta, "uid": f"of {meta['uid']}", "ownerReferences": [owner]},
        "spec": {"queueName": meta["labels"][QUEUE_LABEL], "priorityClassName": priority, "podSets": [pod_set]},
    }


def priority_class(workload: Json) -> str:
    return str(at(workload, "spec", "priorityClassName") or at(workload, "spec", "priorityClassRef", "name") or "")


def completed(workload: Json, priorities: Mapping[str, int]) -> Json:
    """With what Kueue would have filled in: the priority, and the conditions that go with an admission."""
    spec, status = at(workload, "spec"), at(workload, "status")
    if isinstance(spec, dict) and spec.get("priority") is None:
        workload = {**workload, "spec": {**spec, "priority": priorities.get(priority_class(workload), 0)}}
    conditions = at(status, "conditions") or []
    if at(status, "admission") and isinstance(conditions, list):
        stated = {at(condition, "type") for condition in conditions if isinstance(at(condition, "type"), str)}
        if "QuotaReserved" not in stated:
            added = [{"type": kind, "status": "True"} for kind in ("QuotaReserved", "Admitted") if kind not in stated]
            workload = {**workload, "status": {**status, "conditions": [*conditions, *added]}}
    return workload
