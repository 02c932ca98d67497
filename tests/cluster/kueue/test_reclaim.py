"""A GPU fails, and the guaranteed job takes capacity back through Kueue's own reclaim."""

import json

import pytest

from backstop_sandbox import manifests
from backstop_sandbox.objects import flavor, job, kueue_object, queue
from backstop_sandbox.observer import condition
from tests.support.sandbox.jobs import on

HUNDRED = [8] * 12 + [4]
TWO_QUEUES = [*queue("standard", 32), *queue("besteffort", 0, reclaim="Never")]


async def gang_and_two_borrowers(world, **gang):
    await world.run(job("gang", "standard", pods=2, **gang))
    await world.run(job("b1", "besteffort"), job("b2", "besteffort"))


async def test_kueue_reclaims_and_repair_undoes_it(world):
    await world.start(*TWO_QUEUES)
    await gang_and_two_borrowers(world)
    node = await world.fail_under("gang")
    await world.runs("gang", 2)

    assert node not in world.seen.nodes_of("gang")
    assert world.seen.node(node)["spec"]["taints"] == [
        {"key": "gpu-backstop/unhealthy", "value": "gpu", "effect": "NoSchedule"}
    ]
    assert condition(world.seen.node(node), "Ready")
    assert condition(world.seen.node(node), "GPUUnhealthy")["reason"] == "GpuLost"
    assert "Xid 79" in await world.told(node, "GPUFailed")
    assert f"GPU 0000:1a:00 on node {node} failed" in await world.told("gang", "Requeued")
    assert world.seen.held() == {"standard": 8}
    assert world.evicted("NodeFailures") == ["gang"]
    [borrower] = world.evicted("Preempted")

    await world.finish(reboot=True)
    await world.runs(borrower, 1)
    assert world.recovery("gang")["outcome"] == "Recovered"
    assert world.evicted() == [borrower, "gang"]


@pytest.mark.long
async def test_control_without_holds_the_pod_stays_pending(world):
    await world.start(*TWO_QUEUES, settings={"recovery": {"holds": False}})
    await gang_and_two_borrowers(world)
    await world.fail_under("gang")

    await world.told("gang", "Stranded")
    assert condition(world.seen.workload("gang"), "Admitted")
    assert len(world.seen.pods("gang")) == len(world.seen.pods("gang", "Pending")) == 1
    assert world.seen.evictions == [("gang", "NodeFailures")]
    assert not world.seen.holds()
    await world.finish()


async def test_two_guaranteed_queues_one_idle(world):
    await world.start(*queue("standard", 16), *queue("idle", 16), *queue("besteffort", 0))
    await gang_and_two_borrowers(world)
    await world.fail_under("gang")
    await world.runs("gang", 2)
    assert world.seen.held() == {"idle": 8}
    assert len(world.evicted("Preempted")) == 1
    assert world.evicted("NodeFailures") == ["gang"]
    await world.finish()


async def test_spare_hardware_needs_no_hold_and_no_preemption(world):
    await world.start(*queue("standard", 24), *queue("besteffort", 0))
    await world.run(job("gang", "standard", pods=2), job("b1", "besteffort"))
    await world.fail_under("gang")
    await world.runs("gang", 2)
    assert not world.seen.holds()
    await world.finish()
    assert world.evicted() == ["gang"]
    assert not await world.events("Held")


async def test_topology_aware_flavor_gets_no_hold(world):
    topology = kueue_object("Topology", "hosts", {"levels": [{"nodeLabel": "kubernetes.io/hostname"}]})
    await world.start(topology, flavor(topologyName="hosts"), *TWO_QUEUES)
    await gang_and_two_borrowers(world)
    await world.fail_under("gang")
    await world.runs("gang", 2)
    assert (len(world.evicted("Deactivated")), world.evicted("NodeFailures"), world.seen.held()) == (1, ["gang"], {})
    await world.finish()
    assert not await world.events("Held")


async def test_nodes_with_the_gpu_taint_and_a_queue_named_default(world):
    await world.start(*queue("default", 32), *queue("besteffort", 0))
    world.tampered |= world.box.machines.keys()
    taint = {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}
    for name in world.box.machines:
        await world.kube.patch(f"/api/v1/nodes/{name}", {"spec": {"taints": [taint]}})
    await world.run(job("gang", "default", pods=2))
    await world.run(job("b1", "besteffort"), job("b2", "besteffort"))

    await world.fail_under("gang")

    await world.runs("gang", 2)
    assert (world.seen.held(), len(world.evicted("Preempted"))) == ({"default": 8}, 1)
    # A LocalQueue named default would have Kueue queue everything in our namespace.
    ours = job("cleanup", "") | {"metadata": {"name": "cleanup"}}
    path = manifests.path("batch/v1", "Job", "gpu-backstop")
    assert not json.loads(await world.kube.request("POST", path, ours, query={"dryRun": "All"}))["spec"]["suspend"]
    await world.finish()


async def test_an_affected_borrower_is_requeued_and_no_one_is_evicted_for_it(world):
    await world.start(*TWO_QUEUES)
    await gang_and_two_borrowers(world)
    await world.fail_under("b1")
    assert "borrowing job is requeued" in await world.told("b1", "Requeued")
    await world.waits("b1")
    await world.finish()
    await world.runs("b1", 1)
    assert world.evicted() == ["b1"]


async def hundred_gpus(world, **gang):
    """standard runs 50: a gang of 48 and 2 more. Borrowers have the other 50."""
    await world.run(job("small", "standard", gpus=2, pod=on("gpu-12")))
    await world.run(job("gang", "standard", pods=6, **gang))
    await world.run(job("b-small", "besteffort", gpus=2, pod=on("gpu-12")))
    await world.run(*(job(f"b{i}", "besteffort") for i in range(6)))


def gpus_of_borrowers(world):
    pods = [pod for pod in world.seen.pods() if pod["metadata"]["name"].startswith("b")]
    return sum(int(pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]) for pod in pods)


HUNDRED_QUEUES = [*queue("standard", 100), *queue("besteffort", 0, reclaim="Never")]


async def test_100_gpus_8_fail_with_xids(world):
    await world.start(*HUNDRED_QUEUES, nodes=HUNDRED)
    await hundred_gpus(world)
    node = world.seen.nodes_of("gang")[0]
    for gpu in range(8):
        await world.box.fail(node, gpu, 79)
    await check_50_and_42(world)


async def check_50_and_42(world):
    await world.until("the requeue", lambda: "gang" in world.evicted())
    await world.runs("gang", 6)
    await world.until("borrowers to be down to 42", lambda: gpus_of_borrowers(world) == 42)
    assert len(world.seen.pods("small")) == 1
    assert world.seen.held() == {"standard": 8}
    assert world.evicted("NodeFailures") == ["gang"]
    assert len(world.evicted("Preempted")) == 1
    await world.finish()
    await world.until("borrowers to have 50 again", lambda: gpus_of_borrowers(world) == 50)


async def test_100_wanted_and_92_left_while_standard_runs_100(world):
    await world.start(*HUNDRED_QUEUES, nodes=HUNDRED)
    await world.run(job("small", "standard", gpus=4, pod=on("gpu-12")))
    await world.run(job("gang", "standard", pods=6), job("other", "standard", pods=6))
    await world.fail_under("gang")
    await world.waits("gang")
    message = await world.told("gang", "WaitingForCapacity")
    assert "needs 48" in message
    assert "92 nvidia.com/gpu are usable for a quota of 100" in message
    await world.finish()
    await world.runs("gang", 6)
    assert world.evicted() == ["gang"]


async def test_100_wanted_and_92_left_when_a_100_gpu_gang_arrives(world):
    await world.start(*HUNDRED_QUEUES, nodes=HUNDRED)
    await world.run(job("b1", "besteffort", pod=on("gpu-1")))
    await world.box.fail("gpu-0", 0, 79)
    await world.until("the hold", lambda: world.seen.held() == {"standard": 8})
    await world.apply(job("gang", "standard", pods=25, gpus=4))
    await world.waits("gang")
    message = await world.told("gang", "WaitingForCapacity")
    assert "needs 100" in message
    assert "92 nvidia.com/gpu are usable" in message
    assert not world.evicted()
    await world.finish()
    await world.runs("gang", 25)


@pytest.mark.parametrize("sign", ["pod crashes", "trustAllocatable"])
@pytest.mark.long
async def test_100_gpus_8_fail_with_only_allocatable_falling(world, sign):
    settings = {"recovery": {"trustAllocatable": sign == "trustAllocatable", "withdrawnFor": "1s"}}
    await world.start(*HUNDRED_QUEUES, nodes=HUNDRED, settings=settings, agents=False)
    await hundred_gpus(world, backoffLimit=int(sign == "pod crashes"))
    machine = world.box.machines[world.seen.nodes_of("gang")[0]]
    machine.hardware.withdrawn.update(machine.hardware.uuids)
    await machine.kubelet.publish()
    if sign == "pod crashes":
        assert "0 of 8" in await world.told(machine.kubelet.name, "CapacityLost")
        assert not world.evicted()
        await world.crash("gang", machine.kubelet.name)
    await check_50_and_42(world)


async def test_any_configured_accelerator_counts_but_a_plugin_restart_does_not(world):
    settings = {"accelerators": ["example.com/*"], "recovery": {"withdrawnFor": "1h"}}
    quota = {"coveredResources": ["example.com/tpu"], "flavors": [{"name": "gpu", "resources": []}]}
    quota["flavors"][0]["resources"].append({"name": "example.com/tpu", "nominalQuota": 8})
    await world.start(*queue("standard", 0, resourceGroups=[quota]), nodes=2, settings=settings, agents=False)
    world.tampered |= {"gpu-0", "gpu-1"}
    restarting, failing = world.box.machines.values()
    for machine in (restarting, failing):
        machine.kubelet.devices["example.com/tpu"] = ["t0", "t1", "t2", "t3"]

    async def gaps():
        return "gpu-0" in str(await world.kube.get("/api/v1/namespaces/gpu-backstop/configmaps/gpu-backstop-state"))

    restarting.hardware.withdrawn.update(["t0", "t1", "t2", "t3"])
    await restarting.kubelet.publish()
    await world.until("the reconciler to notice the dip", gaps)
    restarting.hardware.withdrawn.clear()
    await restarting.kubelet.publish()

    async def forgotten():
        return not await gaps()

    await world.until("the reconciler to forget the dip", forgotten)
    assert not world.seen.holds()
    await world.configure({**settings, "recovery": {"withdrawnFor": "1s"}})
    failing.hardware.withdrawn.add("t0")
    await failing.kubelet.publish()

    await world.until("the hold", lambda: world.seen.held() == {"standard": 1})
    assert "3 of 4 example.com/tpu" in await world.told("gpu-1", "CapacityLost")
    assert not await world.events("CapacityLost", "gpu-0")
    await world.finish()
