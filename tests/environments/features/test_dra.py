"""GPUs that are offered through DRA, under the real scheduler's DRA plugin and real Kueue."""

import os

import pytest

from backstop_core import names
from backstop_core.kube import ApiError, Kube
from backstop_reconciler.cluster.cleanup import Cleanup
from backstop_sandbox import dra, manifests
from backstop_sandbox.objects import dra_job, dra_queue, job, pod_spec, queue
from tests.support.sandbox.jobs import prioritised, replicated
from tests.support.sandbox.lending import Lender, new_world

RULES = manifests.path("resource.k8s.io/v1alpha3", "DeviceTaintRule")
BORROWING = dra_queue("besteffort", 0, reclaim="Never")


@pytest.fixture(scope="module")
async def _lender(installed, tmp_path_factory):
    async with Lender(lambda: new_world(installed, tmp_path_factory.mktemp("dra"), dra=True)) as lender:
        yield lender


async def borrow(world):
    await world.run(*(prioritised(dra_job(f"b{i}", "besteffort"), i) for i in (1, 2)))
    await world.apply(dra_job("waiting", "besteffort", gpus=4))


async def rules(world):
    return [item["spec"]["deviceSelector"] for item in (await world.kube.get(RULES))["items"]]


@pytest.mark.parametrize(("cpu", "how"), [(256, "Preempted"), (0, "Deactivated")])
async def test_the_gang_comes_back_and_the_loss_is_held_under_kueues_name(world, cpu, how):
    await world.start(*dra_queue("standard", 32, cpu), *BORROWING)
    await world.run(dra_job("gang", "standard", pods=2))
    await borrow(world)
    assert (await world.json("doctor", status=int(not cpu)))["guarantees"][0]["outcome"] == "recovers"

    node = await world.fail_under("gang")

    await world.runs("gang", 2)
    assert (world.evicted(how), world.seen.held(), world.seen.fenced()) == (["b1"], {"standard": 8}, {node})
    assert list(world.seen.holds()[0]["status"]["admission"]["podSetAssignments"][0]["resourceUsage"]) == [dra.QUOTA]
    assert await rules(world) == []
    await world.finish()


async def test_pods_that_ask_for_nvidia_com_gpu_are_served_by_dra_and_recovered(world):
    await world.start(*queue("standard", 32), *queue("besteffort", 0, reclaim="Never"))
    path = manifests.path_of(dra.DEVICE_CLASS)
    await world.kube.patch(path, {"spec": {"extendedResourceName": "nvidia.com/gpu"}})
    try:
        await world.run(job("gang", "standard", pods=2, gpus=6))
        await world.run(*(prioritised(job(f"b{i}", "besteffort"), i) for i in (1, 2)))
        await world.run(*(job(name, "standard", gpus=2) for name in ("near", "far")))
        neighbours = world.uids("near", "far")

        node = await world.fail_under("gang")

        await world.runs("gang", 2)
        assert (world.evicted(), world.seen.held(), world.seen.fenced()) == (["b1", "gang"], {"standard": 6}, {node})
        assert world.uids("near", "far") == neighbours
        await world.finish()
    finally:
        await world.kube.patch(path, {"spec": {"extendedResourceName": None}})


async def test_one_replica_is_replaced(world):
    await world.start(*dra_queue("standard", 32), *BORROWING)
    service = replicated("StatefulSet", "app")
    service["spec"]["template"]["spec"] = pod_spec(0, restartPolicy="Always", **dra.claiming(8))
    await world.apply(service)
    await world.runs("app", 2)
    await borrow(world)
    before = world.uids("app")

    await world.fail_under("app")

    await world.runs("app", 2)
    assert (len(world.uids("app") & before), world.evicted()) == (1, ["b1"])
    await world.finish()


async def test_a_device_fence_takes_out_only_the_bad_gpu(world):
    await world.start(*dra_queue("standard", 32), *BORROWING, settings={"fence": "device"})
    await world.apply(*manifests.shipped("device-fence/rbac.yaml"))
    await world.run(*(dra_job(f"full{i}", "standard") for i in range(3)))
    [node] = world.box.machines.keys() - {node for i in range(3) for node in world.seen.nodes_of(f"full{i}")}

    await world.box.fail(node, 3, 79)

    await world.until("the node's taint to go", lambda: world.record(node).withheld and not world.seen.fenced())
    await world.until("a hold for one GPU", lambda: world.seen.held() == {"standard": 1})
    assert await rules(world) == [{"driver": names.DRA_DRIVER, "pool": node, "device": "gpu-3"}]
    await world.run(dra_job("seven", "standard", gpus=7))
    assert world.seen.nodes_of("seven") == [node]
    said = []
    await Cleanup(world.kube, said.append, dry_run=True).run()
    assert any(line.startswith("Delete DeviceTaintRule") for line in said)
    await world.finish()

    async def gone():
        return not await rules(world)

    await world.until("the rule to go", gone)


async def test_the_reconciler_may_make_no_rule_that_evicts(world):
    selector = {"driver": names.DRA_DRIVER, "pool": "gpu-0", "device": "gpu-0"}
    metadata = {"name": "evicting", "labels": {names.DEVICE_FENCE_LABEL: "true"}}
    rule = {"metadata": metadata, "spec": {"deviceSelector": selector, "taint": {"key": "k", "effect": "NoExecute"}}}
    async with await Kube.connect(await world.account("reconciler")) as kube:
        with pytest.raises(ApiError, match="only its own DeviceTaintRules"):
            await kube.request("POST", RULES, rule, query={"dryRun": "All"})


@pytest.mark.cluster
def test_the_demo_recovers(cli):
    result = cli("demo", "--dra", env=dict(os.environ))

    assert result.returncode == 0, result.stderr
    assert "holds the quota of 8 lost GPUs" in result.stdout
    assert "Kueue preempts borrower-" in result.stdout
