"""NVIDIA's real device plugin on the simulated NVML, under real Kueue. Each test also runs on our stand-in for it."""

import pytest

from backstop_sandbox.kubelet import GPU
from backstop_sandbox.objects import job, queue
from tests.support.sandbox.jobs import on, prioritised
from tests.support.sandbox.repairs import AUTO, NODE, add_backlog, closed_until_it_returns, is_back

SOON = {"recovery": {"withdrawnFor": "2s"}}
BORROWING = queue("besteffort", 0, reclaim="Never")


@pytest.fixture(params=[True, False], ids=["real", "stand-in"])
def kind(request):
    return {"real_plugin": request.param}


async def offers(world, node, count):
    await world.until(f"{count} GPUs", lambda: world.seen.node(node)["status"]["allocatable"][GPU] == str(count))


async def scene(world, kind):
    """Every GPU is in use. On gpu-0, a job has GPUs 0 to 3 and its neighbour the rest."""
    await world.start(*queue("standard", 16), *BORROWING, nodes=2, settings=SOON, **kind)
    await world.cordon("gpu-1")
    for name in ("hit", "neighbour"):
        await world.run(job(name, "standard", gpus=4))
    await world.kube.patch("/api/v1/nodes/gpu-1", {"spec": {"unschedulable": None}})
    await world.run(*(prioritised(job(f"b{i}", "besteffort", gpus=4), i) for i in (1, 2)))
    return world.uids("neighbour")


async def outlasts_the_wait(world, kind, node):
    """A GPU that is withheld later moves its job, so any earlier withdrawal has had its time."""
    [victim] = world.uids("b2")
    machine = world.box.machines[node]
    await world.box.fail(node, machine.hardware.uuids.index(machine.kubelet.running[victim][1][GPU][0]), how="withdraw")
    await world.until("that job to be moved", lambda: "b2" in world.evicted())


@pytest.mark.parametrize(("xid", "offered"), [(119, 7), (79, 0)])
async def test_an_xid_moves_only_the_job_on_that_gpu(world, kind, xid, offered):
    neighbour = await scene(world, kind)

    await world.box.fail(NODE, 0, xid)

    await offers(world, NODE, offered)
    await world.runs("hit", 1)
    assert (world.seen.nodes_of("hit"), world.seen.fenced(), world.evicted()) == (["gpu-1"], {NODE}, ["b1", "hit"])
    await outlasts_the_wait(world, kind, "gpu-1")
    assert (world.uids("neighbour"), {fault.device for fault in world.record(NODE).faults}) == (
        neighbour,
        {"0000:1a:00"},
    )


async def test_a_gpu_that_it_withdraws_while_the_kernel_log_is_silent(world, kind):
    neighbour = await scene(world, kind)

    await world.box.fail(NODE, 0, how="withdraw")

    await offers(world, NODE, 7)
    await world.runs("hit", 1)
    assert (world.seen.nodes_of("hit"), world.uids("neighbour"), world.seen.fenced()) == (["gpu-1"], neighbour, set())
    assert [(fault.reason, fault.xid) for fault in world.record(NODE).faults] == [("Withheld", None)]
    await world.box.machines[NODE].kubelet.plugin.start()
    await world.box.machines[NODE].kubelet.publish()
    await world.until("the fault and its hold to end", lambda: not (world.record(NODE).faults or world.seen.holds()))


async def test_its_own_restart_moves_no_job(world, kind):
    await scene(world, kind)
    before, kubelet = world.uids("hit", "neighbour"), world.box.machines[NODE].kubelet

    await world.box.fail(NODE, how="plugin-down")

    await world.until("the agent to see that", lambda: world.record(NODE).plugin_away)
    assert "its device plugin is not running" in await world.cli("status", status=1)
    await outlasts_the_wait(world, kind, "gpu-1")
    await kubelet.plugin.start()
    await kubelet.publish()
    await offers(world, NODE, 8)
    await world.until("the agent to see it back", lambda: not world.record(NODE).plugin_away)
    assert (world.uids("hit", "neighbour"), world.record(NODE).faults) == (before, ())


async def test_what_it_does_by_itself(world, kind):
    await world.start(*queue("standard", 8), nodes=1, **kind)
    machine = world.box.machines[NODE]
    plugin, hardware = machine.kubelet.plugin, machine.hardware
    await world.run(job("one", "standard", gpus=2, pod=on(NODE)))
    assert not kind["real_plugin"] or plugin.allocated == [hardware.uuids[:2]]

    for gpu, xid in enumerate((13, 31, 43, 45, 68, 109, 94)):
        await world.box.fail(NODE, gpu + 1, xid)
    await offers(world, NODE, 7)
    hardware.reset(7)
    assert (plugin.unhealthy(), plugin.holds_gpus) == ({hardware.uuids[7]}, True), "it never takes a GPU back"

    await world.box.fail(NODE, 6, 119)
    await offers(world, NODE, 6)
    await plugin.start()
    assert plugin.unhealthy() == set(), "a new plugin offers even a broken GPU"

    await world.box.fail(NODE, 5, 79)
    await offers(world, NODE, 0)
    await plugin.start()
    assert (plugin.is_away, plugin.holds_gpus) == (True, False), "it cannot start while a GPU is lost"


@pytest.mark.parametrize(("xid", "repair"), [(79, "reboot"), (119, "reset")])
async def test_a_repair_with_the_real_plugin_in_the_operators_pod(world, xid, repair):
    await world.start(*queue("standard", 8), nodes=1, settings=AUTO, operator=True, real_plugin=True)

    async with closed_until_it_returns(world):
        await world.box.fail(NODE, 7, xid)
        await world.until("the fence", world.seen.fenced)
        await add_backlog(world)
        await world.until("the return", lambda: is_back(world))

    assert world.box.machines[NODE].host.asked == [repair]
