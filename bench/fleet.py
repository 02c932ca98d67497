"""A large cluster as the API server would list it, with 6 daemon pods on each node and no GPU free.

Of every 250 nodes, 50 run guaranteed gangs of whole nodes. The others have 4 one-pod jobs of 2 GPUs: on 25 nodes all
are borrowers, and on the rest one is. All queues share one cohort, which is the hardest case. One owner in five
has no CPU quota, so its recoveries need parking.
"""

import itertools
from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from backstop_core import faults, names
from backstop_core.faults import Fault, Gpu, HealthRecord, Holder, Inventory, Port
from backstop_sandbox import objects
from backstop_sandbox.kubelet import GPU, MACHINE
from backstop_sandbox.manifests import KUEUE

OWNERS, LENDERS = 50, 10
BLOCK, GANGS, LENT = 250, (32, 8, 4, 2, 2, 2), 25
THEN = "2025-01-01T00:00:00Z"
DEVICE = "0000:1a:00"
HEALTHY = HealthRecord(
    faults.VERSION,
    "0" * 36,
    inventory=Inventory(
        tuple(Gpu(f"0000:{0x1A + 16 * i:02x}:00", f"GPU-{i:036}", i, (), 18, 16) for i in range(8)),
        tuple(Port(f"0000:{0x1C + 16 * i:02x}:00", "0/1", f"mlx5_{i}") for i in range(8)),
        {GPU: 8},
    ),
)


class Gang(NamedTuple):
    first: int
    """The index of its first node, after which it is named."""
    size: int
    owner: int


def gang_on(index):
    block, place = divmod(index, BLOCK)
    for number, (size, end) in enumerate(zip(GANGS, itertools.accumulate(GANGS), strict=True)):
        if place < end:
            return Gang(block * BLOCK + end - size, size, (block * len(GANGS) + number) % OWNERS)
    return None


def is_lent(index):
    return index % BLOCK >= BLOCK - LENT


def victim(index):
    """The job and the pod that have the node's first GPU."""
    first = gang.first if (gang := gang_on(index)) else index
    return f"j{first}-0", f"j{first}-0-{index - first}"


def conditions(*kinds, status="True", **more):
    return [
        {"type": k, "status": status, "reason": k, "message": "", "lastTransitionTime": THEN, **more} for k in kinds
    ]


def metadata(name, owner=None, **more):
    found = {"name": name, "namespace": "default", "uid": f"uid-{name}", "creationTimestamp": THEN, **more}
    fields = {f"f:field{index}": {".": {}, "f:name": {}, "f:value": {}} for index in range(25)}
    found["managedFields"] = [
        {"manager": m, "operation": "Update", "fieldsType": "FieldsV1", "fieldsV1": fields} for m in "ab"
    ]
    if owner:
        found["ownerReferences"] = [
            {"apiVersion": owner[0], "kind": owner[1], "name": owner[2], "uid": f"uid-{owner[2]}"}
        ]
        found["ownerReferences"][0]["controller"] = True
    return found


def node(index):
    name, size = f"node-{index}", {**MACHINE, GPU: "8", "hugepages-2Mi": "0"}
    labels = {"pool": "gpu", "kubernetes.io/hostname": name, **{f"nvidia.com/feature-{i}": "true" for i in range(60)}}
    meta = metadata(name, labels=labels, annotations={names.HEALTH_ANNOTATION: HEALTHY.encode()})
    images = [{"names": [f"example.com/team/image-{i}@sha256:{'0' * 64}"], "sizeBytes": 1 << 30} for i in range(40)]
    found = conditions("Ready") + conditions("MemoryPressure", "DiskPressure", names.GPU_CONDITION, status="False")
    status = {"capacity": size, "allocatable": size, "conditions": found, "images": images}
    return {"apiVersion": "v1", "kind": "Node", "metadata": {**meta, "namespace": ""}, "spec": {}, "status": status}


def spec(gpus):
    found = objects.pod_spec(gpus, 4 if gpus else "100m", extra={"memory": "32Gi" if gpus else "128Mi"})
    container = found["containers"][0]
    container["env"] = [{"name": f"SETTING_{index}", "value": "a value of some length"} for index in range(30)]
    container["volumeMounts"] = [{"name": f"v{index}", "mountPath": f"/mnt/{index}"} for index in range(5)]
    return {**found, "volumes": [{"name": f"v{index}", "emptyDir": {}} for index in range(5)]}


def pod(name, on, owner, gpus, workload=""):
    meta = metadata(
        name, owner, labels={"app": owner[2]}, annotations={"kueue.x-k8s.io/workload": workload} if workload else {}
    )
    running = {"name": "main", "image": "trainer", "imageID": "", "ready": True, "restartCount": 0}
    status = {"phase": "Running", "conditions": conditions("PodScheduled", "Initialized", "ContainersReady", "Ready")}
    status["containerStatuses"] = [{**running, "state": {"running": {"startedAt": THEN}}}]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": meta,
        "spec": {**spec(gpus), "nodeName": on},
        "status": status,
    }


def workload(name, queue, gpus=2, admitted=True, pods=1):
    pod_sets = [{"name": "main", "count": pods, "template": {"spec": spec(gpus)}}]
    usage = {"cpu": str(4 * pods), "memory": f"{32 * pods}Gi", GPU: str(gpus * pods)}
    assignment = {"name": "main", "count": pods, "flavors": dict.fromkeys(usage, "gpu"), "resourceUsage": usage}
    status = {"admission": {"clusterQueue": queue, "podSetAssignments": [assignment]}}
    return {
        "apiVersion": KUEUE,
        "kind": "Workload",
        "metadata": metadata(f"job-{name}", ("batch/v1", "Job", name)),
        "spec": {"queueName": queue, "priority": 0, "active": True, "podSets": pod_sets},
        "status": {**status, "conditions": conditions("QuotaReserved", "Admitted")} if admitted else {},
    }


def queues(nodes, gangs=True, first=0):
    yield objects.flavor()
    indexes = range(first, first + nodes)
    shares = Counter(gang.owner if gangs and (gang := gang_on(index)) else index % OWNERS for index in indexes)
    for name, gpus, cpu in (
        *((f"owner-{i}", 8 * shares[i], 0 if i % 5 == 4 else 20 * shares[i]) for i in range(OWNERS)),
        *((f"lend-{i}", 0, 0) for i in range(LENDERS)),
    ):
        quotas = objects.group({"cpu": cpu, "memory": f"{16 * gpus}Gi", GPU: gpus})
        yield from objects.queue(name, 0, reclaim="Any" if gpus else "Never", resourceGroups=[quotas])


def job(name, queue, gpus, on):
    item = objects.job(name, queue, len(on), template={"spec": spec(gpus)})
    yield {**item, "metadata": metadata(name, labels=item["metadata"]["labels"])}
    yield workload(name, queue, gpus, pods=len(on))
    for number, index in enumerate(on):
        yield pod(f"{name}-{number}", f"node-{index}", ("batch/v1", "Job", name), gpus, f"job-{name}")


def jobs(index, guaranteed=3):
    for slot in range(4):
        queue = f"owner-{index % OWNERS}" if slot < guaranteed else f"lend-{index % LENDERS}"
        yield from job(f"j{index}-{slot}", queue, 2, [index])


def of_node(index):
    yield node(index)
    yield from (pod(f"d{index}-{slot}", f"node-{index}", ("apps/v1", "DaemonSet", f"d{slot}"), 0) for slot in range(6))
    if not (gang := gang_on(index)):
        yield from jobs(index, 0 if is_lent(index) else 3)
    elif gang.first == index:
        yield from job(f"j{index}-0", f"owner-{gang.owner}", 8, range(index, index + gang.size))


def node_patch(index, failed_at=None):
    """What the agent writes when the GPU under the node's first job fails, or is well again."""
    record, taints = HEALTHY, None
    if failed_at:
        fault = Fault(DEVICE, "gpu", "failed", "GpuLost", "Xid 79: the GPU has fallen off the bus", failed_at, 79)
        record = replace(
            HEALTHY, faults=(fault,), holders={DEVICE: (Holder(f"default/{victim(index)[1]}", failed_at),)}
        )
        taints = [{"key": names.TAINT, "value": "gpu", "effect": "NoSchedule"}]
    return {"metadata": {"annotations": {names.HEALTH_ANNOTATION: record.encode()}}, "spec": {"taints": taints}}
