"""Each kind of job under its real operator and the real Kueue: as the victim of a fault, and as a parked borrower."""

import pytest

from backstop_reconciler.cluster.cleanup import Cleanup
from backstop_sandbox import manifests, tools
from backstop_sandbox.kueue_manager import FRAMEWORKS
from backstop_sandbox.objects import QUEUE_LABEL, job, kueue_object, pod_spec, queue
from backstop_sandbox.observer import condition
from tests.environments.operators import running
from tests.support.sandbox import roles
from tests.support.sandbox.jobs import IGNORE_DISRUPTION, NO_TOPOLOGY, exiting, restarting
from tests.support.sandbox.lending import Lender, new_world
from tests.support.sandbox.world import World, helm_install

KUEUE = {"integrations": {"frameworks": [*FRAMEWORKS, *running.FRAMEWORKS]}}
BORROWING = queue("besteffort", 0, reclaim="Never")


def template(**spec):
    return {"metadata": {"labels": {"app": "app"}}, "spec": pod_spec(grace=2, **spec)}


def inner_job(pods):
    return {"parallelism": pods, "completions": pods, "backoffLimit": 0, "template": template()}


def jobset():
    jobs = [{"name": "workers", "replicas": 2, "template": {"spec": inner_job(1)}}]
    return "jobset.x-k8s.io/v1alpha2", "JobSet", {"replicatedJobs": jobs}


def pytorch_job():
    pod = template()
    pod["spec"]["containers"][0]["name"] = "pytorch"
    roles = {role: {"replicas": 1, "restartPolicy": "Never", "template": pod} for role in ("Master", "Worker")}
    return "kubeflow.org/v1", "PyTorchJob", {"pytorchReplicaSpecs": roles}


def ray_cluster():
    head = {"template": template(), "rayStartParams": {"num-gpus": "8"}}
    workers = {**head, "groupName": "workers", "replicas": 1, "minReplicas": 1, "maxReplicas": 1}
    return "ray.io/v1", "RayCluster", {"headGroupSpec": head, "workerGroupSpecs": [workers]}


def leader_worker_set():
    group = {"size": 2, "workerTemplate": template(restartPolicy="Always")}
    return "leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", {"replicas": 1, "leaderWorkerTemplate": group}


def app_wrapper():
    wrapped = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "wrapped"}, "spec": inner_job(2)}
    return "workload.codeflare.dev/v1beta2", "AppWrapper", {"components": [{"template": wrapped}]}


KINDS = [jobset, pytorch_job, ray_cluster, leader_worker_set, app_wrapper]
"""Each has two pods of 8 GPUs."""


def app(kind, queue_name):
    api_version, name, spec = kind()
    metadata = {"name": "app", "namespace": "default", "labels": {QUEUE_LABEL: queue_name}}
    return {"apiVersion": api_version, "kind": name, "metadata": metadata, "spec": spec}


def pods(world):
    return [pod for pod in world.seen.pods() if pod["metadata"]["labels"].get("app") == "app"]


def nodes(world):
    return sorted(pod["spec"]["nodeName"] for pod in pods(world))


async def unharmed(world, item):
    """It runs whole, and its operator has counted no failure or restart."""
    await world.until("both its pods", lambda: len(pods(world)) == 2 and not world.inactive())
    found = await world.kube.get(manifests.path_of(item))
    status = found.get("status", {})
    assert not condition(found, "Failed")
    assert (status.get("restarts", 0), status.get("resettingCount", 0)) == (0, 0)


class OperatorWorld(World):
    job_kinds = (*(kind()[:2] for kind in KINDS), *World.job_kinds)


@pytest.fixture(scope="module")
async def _lender(installed, tmp_path_factory):
    programs = await tools.build(running.BUILD)

    async def install(box):
        await running.Operators(box, programs).start()
        await helm_install(box)

    async with Lender(
        lambda: new_world(installed, tmp_path_factory.mktemp("box"), OperatorWorld, {}, install)
    ) as lender:
        yield lender


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("annotated", [True, False], ids=["annotated", "plain"])
async def test_it_gets_its_gpus_back(world, kind, annotated):
    kueue = {**KUEUE, "featureGates": {} if annotated else NO_TOPOLOGY}
    await world.start(*queue("standard", 32), *BORROWING, kueue=kueue)
    await world.apply(item := restarting(app(kind, "standard"), "job"))
    await world.until("its pods", lambda: len(pods(world)) == 2)
    await world.run(job("b1", "besteffort"), job("b2", "besteffort"))
    node = nodes(world)[0]

    await world.box.fail(node, 0, 79)

    assert f"on node {node} failed" in await world.told("app", "Requeued")
    await world.told("app", "Recovered")
    await world.until("it to move", lambda: len(nodes(world)) == 2 and node not in nodes(world))
    assert world.evicted() in (["app", "b1"], ["app", "b2"])
    await world.finish()
    await unharmed(world, item)


def mending_jobset():
    api_version, kind, spec = jobset()
    spec["replicatedJobs"][0]["template"]["spec"]["podFailurePolicy"] = {"rules": [IGNORE_DISRUPTION]}
    return api_version, kind, spec


def mending_leader_worker_set():
    api_version, kind, spec = leader_worker_set()
    spec["leaderWorkerTemplate"]["restartPolicy"] = "None"
    return api_version, kind, spec


@pytest.mark.parametrize(
    ("kind", "stated"), [*((kind, "job") for kind in (*KINDS, mending_jobset)), (mending_jobset, "pod")]
)
async def test_it_comes_back_although_its_broken_pod_never_ends(world, kind, stated):
    await world.start(*queue("standard", 32), *BORROWING, kueue=KUEUE)
    await world.apply(item := restarting(app(kind, "standard"), stated))
    await world.until("its pods", lambda: len(pods(world)) == 2)
    await world.run(job("b1", "besteffort"), job("b2", "besteffort"))
    node = nodes(world)[0]

    await world.box.fail(node, 0, 79, unkillable=True)

    await world.told("app", "PodAbandoned")
    await world.until("it to move", lambda: len(nodes(world)) == 2 and node not in nodes(world))
    assert [name for name in world.evicted() if name != "app"] in (["b1"], ["b2"])
    await world.finish()
    await unharmed(world, item)


@pytest.mark.parametrize(
    ("kind", "stated", "kept"),
    [(mending_jobset, "pod", 1), (mending_leader_worker_set, "", 1), (leader_worker_set, "", 0), (ray_cluster, "", 1)],
    ids=["JobSet", "LeaderWorkerSet", "LeaderWorkerSet that restarts its group", "RayCluster"],
)
async def test_it_keeps_its_quota_while_a_worker_is_replaced(world, kind, stated, kept):
    await world.start(*queue("standard", 32), *BORROWING, kueue=KUEUE)
    await world.apply(item := restarting(app(kind, "standard"), stated))
    await world.until("its pods", lambda: len(pods(world)) == 2)
    await world.run(job("b1", "besteffort"), job("b2", "besteffort"))
    await world.apply(job("waiting", "besteffort"))
    before = {pod["metadata"]["uid"] for pod in pods(world)}
    node = max(pods(world), key=lambda pod: pod["metadata"]["name"])["spec"]["nodeName"]

    await world.box.fail(node, 0, 79)

    await world.told("app", "Recovered")

    def moved():
        now = {pod["metadata"]["uid"] for pod in pods(world)}
        return (len(now), len(now & before)) == (2, kept) and node not in nodes(world)

    await world.until("it to move", moved)
    assert world.evicted() in (["b1"], ["b2"])
    await world.finish()
    await unharmed(world, item)


@pytest.mark.parametrize("kind", KINDS)
async def test_it_comes_back_after_being_parked(world, kind):
    await world.start(*queue("standard", 32, cpu=0), *BORROWING, kueue=KUEUE)
    await world.run(job("gang", "standard", pods=2))
    await world.apply(item := app(kind, "besteffort"))
    await world.until("its pods", lambda: len(pods(world)) == 2)

    await world.fail_under("gang")

    await world.told("app", "Parked")
    await world.runs("gang", 2)
    assert world.evicted() == ["app", "gang"]
    await world.finish()
    await unharmed(world, item)


async def test_only_the_affected_group_of_a_leader_worker_set_restarts(world):
    await world.start(*queue("standard", 48), *BORROWING, nodes=6, kueue=KUEUE)
    item = app(leader_worker_set, "standard")
    item["spec"]["replicas"] = 2
    await world.apply(item)
    await world.until("its pods", lambda: len(pods(world)) == 4)
    await world.run(job("b1", "besteffort"), job("b2", "besteffort"))
    before = {pod["metadata"]["name"]: pod for pod in pods(world)}

    await world.box.fail(before["app-1-1"]["spec"]["nodeName"], 0, 79)

    await world.told("app", "Recovered")
    await world.until("its pods", lambda: len(pods(world)) == 4)
    uids = {pod["metadata"]["uid"] for pod in pods(world)}
    assert sorted(name for name, pod in before.items() if pod["metadata"]["uid"] in uids) == ["app-0", "app-0-1"]
    await world.finish()


async def test_the_backlog_does_not_get_a_pytorch_jobs_quota_while_its_pods_terminate(world):
    await world.start(*queue("standard", 32), *BORROWING, kueue=KUEUE)
    await world.apply(item := app(pytorch_job, "standard"))
    await world.until("its pods", lambda: len(pods(world)) == 2)
    await world.run(job("b1", "besteffort"), job("b2", "besteffort"))
    await world.apply(job("waiting", "besteffort"))
    await world.waits("waiting")

    await world.box.fail(nodes(world)[0], 0, 79)

    await world.told("app", "Recovered")
    assert "waiting" not in world.seen.reservations
    await unharmed(world, item)
    await world.finish()


async def test_a_pytorch_job_survives_being_preempted_for_a_job_that_node_fit_turns_back(world):
    check = kueue_object("AdmissionCheck", "node-fit", {"controllerName": "gpu-backstop/node-fit"})
    checked = queue("standard", 16, admissionChecksStrategy={"admissionChecks": [{"name": "node-fit"}]})
    await world.start(check, *checked, *BORROWING, kueue=KUEUE)
    await world.apply(item := app(pytorch_job, "besteffort"))
    await world.until("its pods", lambda: len(pods(world)) == 2)

    await world.apply(job("too-wide", "standard", gpus=16))

    await world.told("too-wide", "NoNodeFits")
    await world.delete("too-wide")
    await unharmed(world, item)
    assert world.evicted("Preempted") == ["app"]


async def test_cleanup_does_not_resume_a_pytorch_job_over_its_killed_pods(world):
    await world.start(*queue("standard", 32), kueue=KUEUE)
    item = app(pytorch_job, "standard")
    item["spec"]["pytorchReplicaSpecs"]["Master"]["template"]["spec"]["terminationGracePeriodSeconds"] = 10
    await world.apply(item)
    await world.until("its pods", lambda: len(pods(world)) == 2)
    old = {pod["metadata"]["uid"] for pod in pods(world)}
    # The cleanup cordons it.
    world.tampered.add(node := nodes(world)[0])
    await world.box.fail(node, 0, 79)
    await world.until("the eviction", world.evicted)
    await world.box.processes.stop("reconciler")
    try:
        await Cleanup(world.kube, print, dry_run=False).run()
        assert old.isdisjoint(pod["metadata"]["uid"] for pod in (await world.kube.get("/api/v1/pods"))["items"])
        await unharmed(world, item)
    finally:
        await world.box.start_reconciler()


def elastic_pytorch_job():
    api_version, kind, spec = pytorch_job()
    worker = spec["pytorchReplicaSpecs"]["Worker"] | {"replicas": 2, "restartPolicy": "OnFailure"}
    elastic = {"minReplicas": 2, "maxReplicas": 2, "maxRestarts": 9}
    return api_version, kind, {"pytorchReplicaSpecs": {"Worker": worker}, "elasticPolicy": elastic}


@pytest.mark.parametrize("code", roles.EXIT_CODES)
@pytest.mark.parametrize("role", roles.ROLES)
@pytest.mark.parametrize("kind", [*KINDS, mending_jobset, elastic_pytorch_job])
async def test_it_runs_whole_again_however_its_pods_exit(world, kind, role, code):
    item = exiting(restarting(app(kind, "standard"), "pod" if kind is mending_jobset else ""), code)

    kept = await roles.move(world, item, role, kueue=KUEUE)

    await unharmed(world, item)
    found = await world.kube.get(manifests.path_of(item))
    assert (condition(found, "Succeeded"), condition(found, "Completed")) == (None, None)
    if role == "broken" and kind in (mending_jobset, elastic_pytorch_job):
        assert kept == 1
