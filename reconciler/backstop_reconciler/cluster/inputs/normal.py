"""Manifests and older API versions, rewritten as the v1beta2 objects that the API server would hold."""

from typing import Any

from backstop_core.api import Json

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
CLUSTER_SCOPED = {
    "Node",
    "Namespace",
    "PersistentVolume",
    "ClusterQueue",
    "Cohort",
    "ResourceFlavor",
    "AdmissionCheck",
    "Topology",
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


def with_identity(item: Json, default_namespace: str) -> Json:
    meta, kind = item["metadata"], item["kind"]
    namespace = "" if kind in CLUSTER_SCOPED else meta.get("namespace") or default_namespace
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


def group_of_pod(pod: Json, placed: bool) -> Json:
    """The PodGroup that Volcano makes for a plain Pod."""
    meta = pod["metadata"]
    return {
        "kind": "PodGroup",
        "metadata": {"name": meta["name"], "namespace": meta["namespace"], "uid": f"of {meta['uid']}"},
        "spec": {"minMember": 1, "queue": at(meta, "annotations", "scheduling.volcano.sh/queue-name") or "default"},
        "status": {"phase": "Running" if placed else "Pending"},
    }


def workload_of_status(queue: Json) -> Json | None:
    """One Workload with all that a ClusterQueue's status says is in use."""
    name, flavors = queue["metadata"]["name"], listed_at(queue, "status", "flavorsReservation")
    assignments = []
    for index, flavor in enumerate(flavors or listed_at(queue, "status", "flavorsUsage")):
        totals = {str(at(found, "name")): at(found, "total") for found in listed_at(flavor, "resources")}
        if used := {resource: total for resource, total in totals.items() if total not in (None, 0, "0")}:
            assignments.append(
                {"name": str(index), "flavors": dict.fromkeys(used, flavor.get("name")), "resourceUsage": used}
            )
    workload = {
        "kind": "Workload",
        "metadata": {"name": f"jobs-of-{name}", "namespace": "", "uid": f"usage of {name}"},
        "spec": {"queueName": name, "podSets": [{"name": found["name"]} for found in assignments]},
        "status": {"admission": {"clusterQueue": name, "podSetAssignments": assignments}},
    }
    return completed(workload) if assignments else None


def completed(workload: Json, priority: int = 0) -> Json:
    """With what Kueue would have filled in: the priority, and the conditions that go with an admission."""
    spec, status = at(workload, "spec"), at(workload, "status")
    if isinstance(spec, dict) and spec.get("priority") is None:
        workload = {**workload, "spec": {**spec, "priority": priority}}
    conditions = at(status, "conditions") or []
    if at(status, "admission") and isinstance(conditions, list):
        stated = {at(condition, "type") for condition in conditions if isinstance(at(condition, "type"), str)}
        if "QuotaReserved" not in stated:
            added = [{"type": kind, "status": "True"} for kind in ("QuotaReserved", "Admitted") if kind not in stated]
            workload = {**workload, "status": {**status, "conditions": [*conditions, *added]}}
    return workload
