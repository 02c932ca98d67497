"""Observe mode, the breaker, the cap, and other people's decisions."""

import asyncio

import pytest

from backstop_sandbox import manifests
from backstop_sandbox.manifests import KUEUE
from backstop_sandbox.objects import job, kueue_object, queue
from tests.support.sandbox.jobs import on
from tests.support.sandbox.proxy import proxying

QUEUES = [*queue("standard", 32), *queue("besteffort", 0, reclaim="Never")]


async def full(world, *queues, **start):
    await world.start(*(queues or QUEUES), **start)
    await world.run(job("gang", "standard", pods=2))
    await world.run(job("b1", "besteffort"), job("b2", "besteffort"))


async def test_observe_mode_only_tells_until_it_is_turned_off(world):
    await full(world, settings={"mode": "observe"})

    node = await world.fail_under("gang")

    assert "Kueue is expected to preempt" in await world.told("gang", "WouldRequeue")
    assert "hold 8 nvidia.com/gpu" in await world.told("standard", "WouldHold")
    assert "not fenced" in await world.told(node, "GPUFailed")
    assert not any((world.seen.fenced(), world.seen.holds(), world.evicted(), world.recovery("gang")))
    await world.configure({})
    await world.runs("gang", 2)
    await world.finish()


async def test_an_open_breaker_survives_a_restart_and_closes_after_repairs(world):
    settings = {"breaker": {"nodes": 1, "percent": 30, "window": "1h"}}
    await world.start(*QUEUES, settings=settings)
    await world.run(job("gang", "standard", pod={"cpu": 64}))
    spare = sorted(world.box.machines.keys() - set(world.seen.nodes_of("gang")))
    await world.box.fail(spare[0], 0, 79)
    await world.told("standard", "CarriesHold")
    await world.box.fail(spare[1], 0, 79)
    assert "2 of 4 GPU nodes" in await world.told("gpu-backstop-state", "BreakerOpened")
    # Only what was saved can keep it open now, since those faults are more than a window apart.
    await world.configure({"breaker": {**settings["breaker"], "window": "50ms"}})
    await world.box.start_reconciler()

    await world.fail_under("gang")

    await world.told("gang", "BreakerOpen")
    await world.until("holds for what stands idle", lambda: world.seen.held() == {"standard": 16})
    assert not world.evicted()
    await world.mend(*spare[:2])
    await world.runs("gang", 1)
    await world.finish()


@pytest.mark.long
async def test_a_job_that_tolerates_our_taint_is_requeued_only_so_often(world):
    settings = {"recovery": {"maxRequeuesPerHour": 2}}
    # In a queue that may preempt, it would be kept inactive until its node is back.
    await world.start(*queue("standard", 32, reclaim="Never"), nodes=4, settings=settings)
    await world.run(job("gang", "standard", gpus=1, pod=on("gpu-0", tolerations=[{"operator": "Exists"}])))

    # The device plugin goes on offering a GPU after this Xid, so the job lands on it again.
    await world.configure({**settings, "detection": {"xids": {109: "failed"}}})
    await world.fail_under("gang", 109)

    await world.until("the cap", lambda: world.events("RequeueLimit", "gang"))
    assert world.evicted() == ["gang", "gang"]
    await world.finish()


@pytest.mark.long
async def test_a_recovered_job_is_not_requeued_again_for_the_old_fault(world):
    await full(world)
    await world.fail_under("gang")
    await world.told("gang", "Recovered")
    pods = {pod["metadata"]["uid"] for pod in world.seen.pods("gang")}

    await world.box.start_reconciler()
    [preempted] = world.evicted("Preempted")
    [survivor] = {"b1", "b2"} - {preempted}
    await world.fail_under(survivor)

    await world.waits(survivor)
    assert world.evicted() == ["b1", "b2", "gang"]
    assert {pod["metadata"]["uid"] for pod in world.seen.pods("gang")} >= pods
    await world.finish()


async def test_a_workload_that_its_user_deactivated_stays_inactive(world):
    await world.start(*queue("standard", 32, reclaim="Never"), *queue("besteffort", 0))
    await world.run(job("before", "standard"), job("during", "standard"))
    await world.run(job("b1", "besteffort"), job("b2", "besteffort"))

    async def deactivate(name):
        await world.kube.patch(manifests.path_of(world.seen.workload(name)), {"spec": {"active": False}})

    await world.box.processes.stop("reconciler")
    try:
        await world.fail_under("before")
        await deactivate("before")
    finally:
        await world.box.start_reconciler()
    await world.fail_under("during")
    await world.told("during", "WaitingForCapacity")
    await world.waits("during")
    await deactivate("during")

    await world.told("during", "RecoveryAbandoned")
    await world.mend(*world.seen.fenced())
    await world.until("the holds to go", lambda: not world.seen.holds())
    assert world.inactive() == ["before", "during"]


@pytest.mark.parametrize("state", ["Cordoned", "Deleted"])
@pytest.mark.long
async def test_other_lost_nodes_by_opt_in(world, state):
    await world.start(*QUEUES)
    # This reconciler has seen the nodes of earlier tests go, and would count those as lost too.
    await world.box.start_reconciler()
    await world.configure({"recovery": {"lostNodes": [state], "withdrawnFor": "1s"}})

    await (world.scale_down if state == "Deleted" else world.cordon)("gpu-0")

    await world.until("its hold, although no job misses it", lambda: world.seen.held() == {"standard": 8})
    await (world.box.add_machines({"gpu-0": 8}) if state == "Deleted" else world.kubectl("uncordon", "gpu-0"))
    await world.until("the hold to go", lambda: not world.seen.holds())


async def test_a_job_that_fails_while_every_node_is_not_ready_recovers_when_they_return(world):
    await full(world)
    kubelets = [machine.kubelet for machine in world.box.machines.values()]
    world.tampered |= world.box.machines.keys()
    for kubelet in kubelets:
        kubelet.ready = False
        await kubelet.publish()
    await world.fail_under("gang")
    await world.told("gang", "WaitingForCapacity")
    await world.until("its eviction", world.evicted)
    assert world.evicted() == ["gang"]

    for kubelet in kubelets:
        kubelet.ready = True
        await kubelet.heartbeat()

    await world.runs("gang", 2)
    await world.until("a hold of the loss alone", lambda: world.seen.held() == {"standard": 8})
    await world.finish()


@pytest.mark.long
async def test_a_job_whose_controller_missed_the_requeue_is_requeued_again(world):
    """A Job controller with a stale watch counts no active pod, so Kueue resumes the job before any is deleted."""
    await full(world, settings={"recovery": {"evictionTimeout": "6s"}})
    path = manifests.path("batch/v1", "Job", "default", "gang")
    generation = (await world.kube.get(path))["metadata"]["generation"]

    async def resumed():
        gang = await world.kube.get(path)
        return gang["metadata"]["generation"] > generation and not gang["spec"]["suspend"]

    await world.box.processes.stop("kube-controller-manager")
    try:
        for name in ("gang", "b1", "b2"):
            status = f"{manifests.path('batch/v1', 'Job', 'default', name)}/status"
            await world.kube.patch(status, {"status": {"active": 0, "ready": 0}})
        await world.fail_under("gang")
        await world.until("Kueue to resume the job", resumed)
    finally:
        await world.box.plane.start_controllers()

    assert "was never stopped" in await world.told("gang", "EvictionTimedOut")
    await world.runs("gang", 2)
    await world.finish()


@pytest.mark.long
async def test_a_job_that_a_lagging_scheduler_sends_back_to_the_fenced_node_is_reported(world):
    """We bind its new pod as a scheduler does that has not yet seen the taint. The Job has no retry to spare."""
    await world.start(*QUEUES)
    await world.run(job("gang", "standard"))
    await world.box.processes.stop("kube-scheduler")
    try:
        node = await world.fail_under("gang")
        await world.until("the new pod", lambda: world.seen.pods("gang", "Pending"))
        name = world.seen.pods("gang", "Pending")[0]["metadata"]["name"]
        await world.bind(name, node)
    finally:
        await world.box.plane.start_scheduler()

    assert f"Its pod {name} failed on node {node}" in await world.told("gang", "FailedInRecovery")
    await world.delete("gang")
    await world.finish()


async def test_a_hold_shrinks_in_place_and_passes_admission_checks(world):
    await world.activate_check(kueue_object("AdmissionCheck", "theirs", {"controllerName": "example.com/theirs"}))
    checked = queue("standard", 32, admissionChecksStrategy={"admissionChecks": [{"name": "theirs"}]})
    await world.start(*checked, agents=False, settings={"recovery": {"withdrawnFor": "1s"}})
    machine = world.box.machines["gpu-0"]

    async def counted(gpus):
        status = (await world.kube.get(manifests.path(KUEUE, "ClusterQueue", name="standard")))["status"]
        return {"name": "nvidia.com/gpu", "total": str(gpus), "borrowed": "0"} in status["flavorsUsage"][0]["resources"]

    holds = []
    for lost in (5, 2):
        machine.hardware.withdrawn = set(machine.hardware.uuids[:lost])
        await machine.kubelet.publish()
        await world.until(f"Kueue to count {lost}", lambda lost=lost: counted(lost))
        holds += [hold["metadata"]["uid"] for hold in world.seen.holds()]

    assert holds[0] == holds[1]
    await world.finish()


@pytest.mark.long
async def test_a_node_that_is_repaired_while_its_hold_is_made_costs_no_eviction(world):
    await full(world)
    async with proxying(world.box.plane) as proxy:

        async def repair(request):
            if request.method == "POST" and request.path.endswith("/workloads"):
                proxy.wrote = None
                await world.mend(*world.seen.fenced())
                await world.until("the reconciler to see it", lambda: world.measures("fenced_nodes", 0))
                repaired.set()

        proxy.wrote, repaired = repair, asyncio.Event()
        try:
            await world.box.start_reconciler(proxy.kubeconfig(await world.account("reconciler")))
            await world.fail_under("gang")
            await world.until("the repair", repaired.is_set)
            await world.finish()
        finally:
            await world.box.start_reconciler()
    assert not world.evicted()
