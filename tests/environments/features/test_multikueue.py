"""We run on a MultiKueue worker. A second real Kueue, with no nodes, is its manager."""

import base64

import pytest

from backstop_sandbox import manifests, objects, sandbox
from backstop_sandbox.objects import job, kueue_object, queue
from backstop_sandbox.observer import condition
from tests.support.sandbox.jobs import BORROWING, borrow, trainer
from tests.support.sandbox.lending import Lender, new_world


@pytest.fixture(scope="module")
async def _clusters(installed, tmp_path_factory):
    manager_logs, logs = tmp_path_factory.mktemp("manager"), tmp_path_factory.mktemp("worker")
    only_jobs = {"integrations": {"frameworks": ["batch/job"]}}
    async with (
        sandbox.running(installed, manager_logs, kueue_config=only_jobs) as manager,
        Lender(lambda: new_world(installed, logs)) as lender,
    ):
        await manager.processes.stop("reconciler")
        yield manager, lender


@pytest.fixture
async def clusters(_clusters, request):
    manager, lender = _clusters
    async with lender.lend(request.node) as world:
        await world.start(*queue("standard", 32), *BORROWING)
        await connect(manager, world)
        yield manager, world
        await manager.kube.request(
            "DELETE", manifests.path("batch/v1", "Job", "default", "gang"), {"propagationPolicy": "Background"}
        )
        await world.until("the manager to take the job back", lambda: not world.seen.workload("gang"))


async def connect(manager, world):
    data = {"kubeconfig": base64.b64encode(world.box.plane.kubeconfig.read_bytes()).decode()}
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "worker", "namespace": "kueue-system"}}
    source = {"clusterSource": {"kubeConfig": {"locationType": "Secret", "location": "worker"}}}
    parameters = {"apiGroup": "kueue.x-k8s.io", "kind": "MultiKueueConfig", "name": "workers"}
    check = {"controllerName": "kueue.x-k8s.io/multikueue", "parameters": parameters}
    dispatching = queue("standard", 32, admissionChecksStrategy={"admissionChecks": [{"name": "dispatch"}]})
    await manifests.apply(
        manager.kube,
        secret | {"data": data},
        kueue_object("MultiKueueCluster", "worker", source),
        kueue_object("MultiKueueConfig", "workers", {"clusters": ["worker"]}),
        kueue_object("AdmissionCheck", "dispatch", check),
        objects.flavor(),
        *dispatching,
    )

    async def is_active():
        return condition(await manager.kube.get(manifests.path_of(dispatching[0])), "Active")

    await world.until("the manager to reach its worker", is_active)


async def test_a_job_that_must_restart_is_handed_back_and_dispatched_anew(clusters):
    manager, world = clusters
    await manifests.apply(manager.kube, gang := job("gang", "standard", pods=2))
    await world.runs("gang", 2)
    await borrow(world)
    first = world.seen.workload("gang")["metadata"]["uid"]

    await world.fail_under("gang")

    await world.told("gang", "HandedBack")
    await world.until(
        "a new Workload", lambda: (now := world.seen.workload("gang")) and now["metadata"]["uid"] != first
    )
    await world.runs("gang", 2)
    assert (world.evicted("NodeFailures"), world.evicted("Deactivated")) == (["gang"], [])
    assert not condition(await manager.kube.get(manifests.path_of(gang)), "Failed")


async def test_a_job_that_opts_in_stays_on_the_worker(clusters):
    manager, world = clusters
    await manifests.apply(manager.kube, trainer(2))
    await world.runs("gang", 2)
    await borrow(world)
    before = world.uids("gang")

    await world.fail_under("gang")

    await world.told("gang", "Recovered")
    await world.runs("gang", 2)
    assert (len(world.uids("gang") & before), world.evicted()) == (1, ["b1"])
