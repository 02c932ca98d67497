"""Short builders for the queues and jobs that the demo and the tests use."""

from collections.abc import Mapping
from typing import Any

from backstop_core.api import Json
from backstop_sandbox import dra
from backstop_sandbox.kubelet import GPU
from backstop_sandbox.manifests import KUEUE

NAMESPACE = "default"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
Quota = int | str | Json
"""A nominal quota, or Kueue's own fields such as {"nominalQuota": 8, "lendingLimit": 0}."""


def kueue_object(kind: str, name: str, spec: Json, namespace: str = "") -> Json:
    metadata = {"name": name, "namespace": namespace} if namespace else {"name": name}
    return {"apiVersion": KUEUE, "kind": kind, "metadata": metadata, "spec": spec}


def flavor(name: str = "gpu", **spec: Any) -> Json:
    return kueue_object("ResourceFlavor", name, {"nodeLabels": {"pool": "gpu"}, **spec})


def group(quotas: Mapping[str, Quota], flavor: str = "gpu") -> Json:
    resources = [
        {"name": name, **(quota if isinstance(quota, dict) else {"nominalQuota": quota})}
        for name, quota in quotas.items()
    ]
    return {"coveredResources": list(quotas), "flavors": [{"name": flavor, "resources": resources}]}


def queue(
    name: str, gpus: Quota, cpu: Quota = 256, cohort: str = "all", reclaim: str = "Any", **spec: Any
) -> list[Json]:
    """A ClusterQueue and its LocalQueue."""
    defaults = {
        "cohortName": cohort,
        "namespaceSelector": {},
        "preemption": {"reclaimWithinCohort": reclaim},
        "resourceGroups": [group({"cpu": cpu, GPU: gpus})],
    }
    return [
        kueue_object("ClusterQueue", name, defaults | spec),
        kueue_object("LocalQueue", name, {"clusterQueue": name}, NAMESPACE),
    ]


def dra_queue(name: str, gpus: Quota, cpu: Quota = 256, **spec: Any) -> list[Json]:
    return queue(name, 0, resourceGroups=[group({"cpu": cpu, dra.QUOTA: gpus})], **spec)


def dra_job(name: str, queue: str, pods: int = 1, gpus: int = 8, **spec: Any) -> Json:
    return job(name, queue, pods, 0, dra.claiming(gpus), **spec)


def cohort(name: str, gpus: Quota = 0, cpu: Quota = 0, **spec: Any) -> Json:
    return kueue_object("Cohort", name, {"resourceGroups": [group({"cpu": cpu, GPU: gpus})], **spec})


def pod_spec(gpus: int = 8, cpu: int | str = 1, grace: int = 0, extra: Json | None = None, **spec: Any) -> Json:
    limits = {"cpu": cpu, **({GPU: gpus} if gpus else {}), **(extra or {})}
    container = {"name": "main", "image": "trainer", "resources": {"limits": limits}}
    return {"restartPolicy": "Never", "terminationGracePeriodSeconds": grace, "containers": [container], **spec}


def job(name: str, queue: str, pods: int = 1, gpus: int = 8, pod: Json | None = None, **spec: Any) -> Json:
    """A gang with no retry to spare. `pod` has the arguments of pod_spec."""
    template = {"spec": pod_spec(gpus, **(pod or {}))}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "namespace": NAMESPACE, "labels": {QUEUE_LABEL: queue}},
        "spec": {"parallelism": pods, "completions": pods, "backoffLimit": 0, "template": template, **spec},
    }
