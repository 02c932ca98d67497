"""Queue set-ups from public reports. Each has its own cohort, so that all can share one real Kueue."""

from dataclasses import dataclass

from backstop_sandbox.objects import cohort, flavor, group, kueue_object, pod_spec, queue

GPU = "nvidia.com/gpu"
CORE, RATIO, VRAM = (f"example.com/vcuda-{part}" for part in ("core", "ratio", "memory"))
FLAVORS = [flavor(), flavor("host")]


def workload(name, queue_name, asks, priority=0, count=1):
    pod = pod_spec(0, extra=asks) if "cpu" in asks else pod_spec(0, 0, extra=asks)
    spec = {"queueName": queue_name, "priority": priority}
    spec["podSets"] = [{"name": "main", "count": count, "template": {"spec": pod}}]
    return kueue_object("Workload", name, spec, "default")


def admitted(item, flavor_of=lambda resource: "gpu"):
    """As a dump would show it."""
    [pod_set] = item["spec"]["podSets"]
    asks = {k: v for k, v in pod_set["template"]["spec"]["containers"][0]["resources"]["limits"].items() if v}
    usage = {name: n * pod_set["count"] for name, n in asks.items()}
    assignment = {"name": "main", "flavors": {name: flavor_of(name) for name in asks}, "resourceUsage": usage}
    admission = {"clusterQueue": item["spec"]["queueName"], "podSetAssignments": [assignment]}
    conditions = [{"type": kind, "status": "True"} for kind in ("QuotaReserved", "Admitted")]
    return {**item, "status": {"admission": admission, "conditions": conditions}}


def v1beta1(items):
    for item in items:
        spec = {"cohort" if key == "cohortName" else key: value for key, value in item["spec"].items()}
        yield {**item, "apiVersion": "kueue.x-k8s.io/v1beta1", "spec": spec}


@dataclass
class Case:
    queues: list
    running: list
    """The borrower is the last."""
    claimant: dict
    code: str
    """Of the finding that explains the block."""

    def dump(self):
        two_groups = self.claimant["metadata"]["name"].startswith("vcuda")
        running = [admitted(w, lambda r: "host" if two_groups and "/" not in r else "gpu") for w in self.running]
        return [*FLAVORS, *self.queues, *running, self.claimant]


def _owning(name, cohort_name, *groups, **spec):
    return queue(name, 0, cohort=cohort_name, resourceGroups=list(groups), **spec)


def cpu_borrowed(name, pool_gpus):
    asks = {GPU: 1, "cpu": 2, "memory": "2Gi"}
    queues = [
        *_owning(f"{name}-team1", name, group({"cpu": 0, "memory": 0, GPU: 1})),
        *_owning(f"{name}-team2", name, group({"cpu": 0, "memory": 0, GPU: 0}), reclaim="Never"),
        _owning(f"{name}-pool", name, group({"cpu": 2, "memory": "2Gi", GPU: pool_gpus}), reclaim="Never")[0],
    ]
    borrower, claimant = (
        workload(f"{name}-borrower", f"{name}-team2", asks),
        workload(f"{name}-claim", f"{name}-team1", asks),
    )
    return Case(list(v1beta1(queues)), [borrower], claimant, "owner-borrows")


def vcuda():
    def quota(nominal, borrowing):
        return {"nominalQuota": nominal, "borrowingLimit": borrowing}

    def asks(*amounts):
        return dict(zip(("cpu", "memory", CORE, RATIO, VRAM), amounts, strict=True))

    host = group({"cpu": quota(660, 40), "memory": quota("3450Gi", "250Gi")}, "host")
    owner = _owning(
        "vcuda-owner", "vcuda", host, group({CORE: quota(560, 0), RATIO: quota(3500, 0), VRAM: quota(6265, 0)})
    )
    sibling = _owning(
        "vcuda-sibling", "vcuda", group({"cpu": 200, "memory": "1000Gi"}, "host"), group({CORE: 100, RATIO: 0, VRAM: 0})
    )
    running = [
        workload("vcuda-own", "vcuda-owner", asks("668900m", "3612500Mi", 34, 2900, 5186)),
        workload("vcuda-borrower", "vcuda-sibling", asks(4, "8Gi", 6, 600, 1079)),
    ]
    return Case(
        [*owner, *sibling],
        running,
        workload("vcuda-claim", "vcuda-owner", asks(8, "16Gi", 1, 100, 179)),
        "owner-borrows",
    )


def by_policy(name, reclaim, code):
    queues = [*queue(f"{name}-owner", 2, cohort=name, reclaim=reclaim), *queue(f"{name}-lend", 0, cohort=name)]
    borrower, claimant = (
        workload(f"{name}-borrower", f"{name}-lend", {GPU: 2}),
        workload(f"{name}-claim", f"{name}-owner", {GPU: 2}),
    )
    return Case(queues, [borrower], claimant, code)


BLOCKED = {
    "spare": cpu_borrowed("spare", pool_gpus=1),
    "tight": cpu_borrowed("tight", pool_gpus=0),
    "vcuda": vcuda(),
    "never": by_policy("never", "Never", "reclaim-disabled"),
    "equal": by_policy("equal", "LowerPriority", "reclaim-defeated-by-priority"),
}

CHILD_COHORT = [
    *FLAVORS,
    cohort("team", 0, 1, parentName="root"),
    *queue("spare", 0, 0, cohort="root"),
    *queue("owner", 0, 0, cohort="team"),
    admitted(workload("borrower", "spare", {"cpu": 1})),
    workload("claim", "owner", {"cpu": 1}),
]


def node(name, gpus=8, cpu=64, offered=None, labels=None, **spec):
    size = {"cpu": cpu, "pods": 110, GPU: gpus}
    status = {"capacity": size, "allocatable": {**size, GPU: gpus if offered is None else offered}}
    status["conditions"] = [{"type": "Ready", "status": "True"}]
    metadata = {"name": name, "labels": labels or {"pool": "gpu"}}
    return {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": spec, "status": status}


def pod(name, on, of="", gpus=8, cpu=1):
    metadata = {"name": name, "namespace": "default", "annotations": {"kueue.x-k8s.io/workload": of}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod_spec(gpus, cpu, nodeName=on)}


def running(name, queue_name, on, gpus=8, cpu=1, **job_spec):
    """A Job, its Workload and its pods."""
    job = {"apiVersion": "batch/v1", "kind": "Job", "spec": job_spec}
    job["metadata"] = {"name": name, "namespace": "default", "uid": name, "resourceVersion": "1"}
    item = admitted(workload(name, queue_name, {GPU: gpus, "cpu": cpu}, count=len(on)))
    owners = [{"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": name, "controller": True}]
    pods = [pod(f"{name}-{index}", where, name, gpus, cpu) for index, where in enumerate(on)]
    for owned in (item, *pods):
        owned["metadata"]["ownerReferences"] = owners
    return [job, item, *pods]


def hundred_gpus(offered=8):
    nodes = [node("n0", offered=offered), *(node(f"n{i}") for i in range(1, 12)), node("n12", 4)]
    return [*FLAVORS, *queue("standard", 100), *queue("besteffort", 0, reclaim="Never"), *nodes]


def sound():
    """standard owns 100 and runs 50; besteffort borrows the other 50."""
    jobs = [
        running("gang", "standard", [f"n{i}" for i in range(6)]),
        running("small", "standard", ["n12"], gpus=2),
        running("b-small", "besteffort", ["n12"], gpus=2),
        *(running(f"b{i}", "besteffort", [f"n{i}"]) for i in range(6, 12)),
    ]
    return [*hundred_gpus(), *(item for job in jobs for item in job), workload("waiting", "besteffort", {GPU: 8})]
