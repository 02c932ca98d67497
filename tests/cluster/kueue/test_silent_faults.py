"""Faults that log no Xid, from the simulated hardware to the Events."""

from backstop_core import names
from backstop_sandbox import manifests
from backstop_sandbox.objects import job, pod_spec, queue

STALLS_SOON = {"recovery": {"stalledAfter": "3s"}}


def resting(world, node):
    return [gpu.state for gpu in world.record(node).activity.values()] == ["spins"] * 8


async def test_a_gang_is_stalled_only_once_all_its_nodes_are(world):
    await world.start(*queue("own", 32), settings=STALLS_SOON)
    await world.run(job("gang", "own", pods=2), job("sentinel", "own"))
    (first, second), pods = world.seen.nodes_of("gang"), world.uids("gang")

    await world.box.fail(first, how="stall")
    await world.until("its GPUs to spin", lambda: resting(world, first))
    # This stall begins later, so the gang has had its time when it is reported.
    await world.box.fail(world.seen.nodes_of("sentinel")[0], how="stall")
    await world.told("sentinel", "Stalled")
    assert await world.events("Stalled", "gang") == []

    await world.box.fail(second, how="stall")
    assert "None of its 16 GPUs has worked for 3s" in await world.told("gang", "Stalled")
    assert "default/gang" in [stall["job"] for stall in (await world.json("status", status=1))["stalled"]]
    assert "job_stalled{" in await world.box.scrape()

    async def recorded():
        return ["default/gang"] in [i["affected"] for i in (await world.json("history"))["incidents"] if i["stall"]]

    await world.until("the record", recorded)
    assert (world.uids("gang"), world.evicted(), sorted(world.seen.fenced())) == (pods, [], [])


async def test_a_stalled_gang_that_asks_for_it_is_requeued_once(world):
    await world.start(*queue("own", 16), *queue("lend", 16), settings=STALLS_SOON)
    gang = job("gang", "own", pods=2)
    gang["metadata"]["annotations"] = {names.WHEN_STALLED_ANNOTATION: "requeue"}
    await world.run(gang, job("other", "lend", pods=2))
    pods = world.uids("gang")

    for node in world.seen.nodes_of("gang"):
        await world.box.fail(node, how="stall")
    await world.told("gang", "Recovered")

    def works_again():
        doing = [gpu.state for node in world.seen.nodes_of("gang") for gpu in world.record(node).activity.values()]
        return doing == ["works"] * 16

    await world.until("the gang to work again", works_again)
    assert (world.uids("gang") & pods, world.evicted(), sorted(world.seen.fenced())) == (set(), ["gang"], [])


async def test_a_hot_gpu_is_reported_and_fenced_once_it_is_rated_so(world):
    await world.start(*queue("own", 8), nodes=1, settings={"detection": {"slowdownFor": "0s"}})
    await world.run(job("holder", "own", gpus=4), job("neighbour", "own", gpus=4))
    await world.fail_under("holder", how="slow")
    assert "Clocks are held down" in await world.told("holder", "OnDegradedGPU")
    assert 'reason="Slowdown"' in await world.box.scrape()
    assert sorted(world.seen.fenced()) == []

    await world.configure({"detection": {"slowdownFor": "0s", "reasons": {"Slowdown": "fence"}}})
    await world.until("the fence", world.seen.fenced)
    assert (world.evicted(), await world.events("OnDegradedGPU", "neighbour")) == ([], [])
    await world.finish()


async def test_the_kubelets_file_system_fences_and_a_tenants_does_not(world):
    await world.start(nodes=2)
    for node, disk in (("gpu-0", "nvme4n1"), ("gpu-1", "nvme0n1p2")):
        world.box.machines[node].hardware.log(f"EXT4-fs ({disk}): Remounting filesystem read-only")
    assert "takes no more writes" in await world.told("gpu-1", "HostFailed")
    await world.until("the other line to be read", lambda: "The host does not need it" in world.log("agent-gpu-0"))
    assert sorted(world.seen.fenced()) == ["gpu-1"]
    await world.finish(reboot=True)


async def test_a_node_that_refuses_every_pod_is_fenced_and_one_tenants_crashes_fence_nothing(world):
    await world.start(nodes=2)
    world.tampered.update(world.box.machines)
    crashing, refusing = (world.box.machines[name].kubelet for name in ("gpu-0", "gpu-1"))
    refusing.refuses_gpus = True
    for at in range(6):
        for node, namespace in (("gpu-0", "default"), ("gpu-1", ("default", names.NAMESPACE)[at % 2])):
            meta = {"name": f"{node}-{at}", "namespace": namespace}
            spec = pod_spec(1, nodeName=node, serviceAccountName="default")
            await manifests.apply(world.kube, {"apiVersion": "v1", "kind": "Pod", "metadata": meta, "spec": spec})
    await world.until("the pods", lambda: len(crashing.running) == 6)
    for uid in list(crashing.running):
        await crashing.end(uid, 1, "CUDA error: uncorrectable ECC error encountered. NVRM: Xid (PCI:0000:1a:00): 79")

    await world.until("the fence", world.seen.fenced, 60)
    suspects = [entry["node"] for entry in (await world.json("status", status=1))["suspectNodes"]]
    assert (sorted(world.seen.fenced()), suspects) == (["gpu-1"], ["gpu-1"])
    await world.cli("clear", "gpu-1")
    assert (await world.json("status"))["fences"] == []
