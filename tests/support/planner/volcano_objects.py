"""Builders for Volcano's objects."""

import yaml

from backstop_sandbox.objects import pod_spec

GPU = "nvidia.com/gpu"
SCHEDULING = "scheduling.volcano.sh/v1beta1"


def queue(name, **spec):
    return {"apiVersion": SCHEDULING, "kind": "Queue", "metadata": {"name": name}, "spec": spec}


def vcjob(name, queue_name, pods=1, gpus=8, cpu=1, grace=0, **spec):
    task = {"name": "worker", "replicas": pods, "template": {"spec": pod_spec(gpus, cpu, grace)}}
    spec = {"schedulerName": "volcano", "queue": queue_name, "minAvailable": pods, "tasks": [task], **spec}
    metadata = {"name": name, "namespace": "default"}
    return {"apiVersion": "batch.volcano.sh/v1alpha1", "kind": "Job", "metadata": metadata, "spec": spec}


def configuration(*tiers, actions="enqueue, allocate, reclaim, backfill"):
    """Each tier is a list of plugins: names, or their whole entries."""
    tiers = [{"plugins": [{"name": p} if isinstance(p, str) else p for p in tier]} for tier in tiers]
    return yaml.safe_dump({"actions": actions, "tiers": tiers}, sort_keys=False)


def configmap(text):
    metadata = {"name": "volcano-scheduler-configmap", "namespace": "volcano-system"}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"volcano-scheduler.conf": text}}


def group(name, queue_name, on, gpus=1, cpu=0, owner=None, **spec):
    """A PodGroup and its pods, as a dump shows them. "" is an unbound pod."""
    metadata = {"name": name, "namespace": "default", **({"ownerReferences": [owner]} if owner else {})}
    spec = {"queue": queue_name, "minMember": len(on), "minResources": {GPU: gpus * len(on)}, **spec}
    status = {"phase": "Running" if all(on) else "Inqueue"}
    yield {"apiVersion": SCHEDULING, "kind": "PodGroup", "metadata": metadata, "spec": spec, "status": status}
    for index, node in enumerate(on):
        meta = {**metadata, "name": f"{name}-{index}", "annotations": {"scheduling.k8s.io/group-name": name}}
        yield {"apiVersion": "v1", "kind": "Pod", "metadata": meta, "spec": pod_spec(gpus, cpu, nodeName=node)}


def running(name, queue_name, on, gpus=1, cpu=0, status=None, **spec):
    """A vcjob with its PodGroup and pods."""
    job = vcjob(name, queue_name, len(on), gpus, cpu, **spec)
    job["metadata"]["uid"], job["status"] = name, status or {}
    owner = {"apiVersion": job["apiVersion"], "kind": "Job", "name": name, "uid": name, "controller": True}
    return [job, *group(name, queue_name, on, gpus, cpu, owner)]


GANG_OFF = {"name": "gang", "enableReclaimable": False}
REST = ["predicates", "drf", "nodeorder", "binpack"]
REPORTED = configuration(["priority", "gang", "conformance"], ["capacity", *REST])
FIRST_SUGGESTION = configuration(
    ["priority", {"name": "gang", "enablePreemptable": False}, "conformance", "capacity"], REST
)
SECOND_MENDED = configuration(["priority", GANG_OFF, "conformance"], ["capacity", *REST])
SECOND_SUGGESTION = SECOND_MENDED.replace("    enableReclaimable", "     enableReclaimable")
SOUND = configuration(["priority", GANG_OFF, "conformance", "capacity"], REST)
