"""Small changes to the jobs that scenarios submit."""

import json

from backstop_core import names
from backstop_sandbox import manifests
from backstop_sandbox.kubelet import EXIT_ON_SIGTERM
from backstop_sandbox.objects import QUEUE_LABEL, job, pod_spec, queue


def on(node, **pod):
    """Pod arguments that pin a job to a node."""
    return {"nodeSelector": {"kubernetes.io/hostname": node}, **pod}


def preferring(node):
    """Pod arguments that put a job on a node while that has room."""
    term = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]}
    preferred = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": term}]}
    return {"affinity": {"nodeAffinity": preferred}}


def prioritised(item, priority):
    item["metadata"]["labels"]["kueue.x-k8s.io/priority-class"] = f"p{priority}"
    return item


def restarting(item, what):
    item["metadata"].setdefault("annotations", {})[names.RESTART_ANNOTATION] = what
    return item


def exiting(item, code):
    """Its pods end as soon as they are told to, with this exit code."""

    def visit(part):
        if isinstance(part, dict) and "containers" in part.get("spec", {}):
            part.setdefault("metadata", {}).setdefault("annotations", {})[EXIT_ON_SIGTERM] = str(code)
            part["spec"]["terminationGracePeriodSeconds"] = 30
        elif isinstance(part, dict | list):
            for inner in part.values() if isinstance(part, dict) else part:
                visit(inner)

    visit(item := json.loads(json.dumps(item)))
    return item


QUEUES = [*queue("standard", 32), *queue("besteffort", 0, reclaim="Never")]
IGNORE_DISRUPTION = {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}
FAIL_ON_ERROR = {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [0]}}
# Kueue refuses to start if a gate that depends on topology-aware scheduling stays on.
TOPOLOGY_GATES = """TopologyAwareScheduling TASProfileMixed TASHandleOverlappingFlavors TASFailedNodeReplacement
    TASFailedNodeReplacementFailFast TASReplaceNodeOnPodTermination TASReplaceNodeOnNodeTaints TASMultiLayerTopology
    TASRecomputeAssignmentWithinSchedulingCycle TASReplaceNodeDueToNotReadyOverFixedTime"""
NO_TOPOLOGY = dict.fromkeys(TOPOLOGY_GATES.split(), False)


def replicated(kind, name, replicas=2):
    template = {"metadata": {"labels": {"app": name}}, "spec": pod_spec(restartPolicy="Always")}
    spec = {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template}
    metadata = {"name": name, "namespace": "default", "labels": {QUEUE_LABEL: "standard"}}
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": metadata, "spec": spec}


BORROWING = queue("besteffort", 0, reclaim="Never")


def trainer(pods, **spec):
    policy = {"rules": [IGNORE_DISRUPTION]}
    return restarting(job("gang", "standard", pods, completionMode="Indexed", podFailurePolicy=policy, **spec), "pod")


async def borrow(world):
    """Two borrowers run, of which b1 is the cheaper, and more wait."""
    await world.run(*(prioritised(job(f"b{i}", "besteffort"), i) for i in (1, 2)))
    await world.apply(*(job(f"w{gpus}", "besteffort", gpus=gpus) for gpus in (8, 4, 1)))
    await world.waits("w8", "w4", "w1")


async def budget(world, name, labels, at_least, pods):
    spec = {"minAvailable": at_least, "selector": {"matchLabels": labels}}
    item = {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": name, "namespace": "default"},
    }
    await world.apply(item | {"spec": spec})

    async def counted():
        status = (await world.kube.get(manifests.path_of(item)))["status"]
        return (status["currentHealthy"], status["desiredHealthy"]) == (pods, at_least)

    await world.until("the budget's status", counted)
