"""GPUs that are lost without an Xid, and pods that cannot end, on real Kueue."""

import time

import pytest

from backstop_core.api import JSON, STRATEGIC
from backstop_core.kube import ApiError, Kube
from backstop_sandbox import manifests
from backstop_sandbox.kubelet import EXIT_ON_SIGTERM
from backstop_sandbox.objects import job, queue
from tests.support.sandbox.jobs import IGNORE_DISRUPTION, preferring, prioritised, replicated, restarting

QUEUES = [*queue("standard", 32), *queue("besteffort", 0, reclaim="Never")]
SOON = {"recovery": {"withdrawnFor": "1s"}}
GANG_DOWN = 'job_down{{queue="standard",reason="{}",workload="default/gang"}}'


def gang(**spec):
    """With a grace period of 0 the API server would remove its pods by itself."""
    return job("gang", "standard", pods=2, pod={"grace": 1}, completionMode="Indexed", **spec)


def advised():
    return gang(podFailurePolicy={"rules": [IGNORE_DISRUPTION]})


def service():
    item = replicated("StatefulSet", "gang")
    item["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = 1
    return item


async def fill(world, item, settings=SOON, agents=True):
    """The item takes two nodes, and the borrowers b1 and b2 take the others. b1 is the cheaper."""
    await world.start(*QUEUES, settings=settings, agents=agents)
    await world.apply(item)
    await world.runs("gang", 2)
    await world.run(*(prioritised(job(f"b{i}", "besteffort"), i) for i in (1, 2)))
    return world.seen.nodes_of("gang")[0]


@pytest.mark.parametrize("gpu", [None, 3], ids=["all 8", "1 of 8"])
@pytest.mark.long_except("1 of 8")
async def test_a_gang_whose_gpus_the_plugin_withholds_comes_back(world, gpu):
    node = await fill(world, gang(), {"recovery": {"withdrawnFor": "1s", "trustAllocatable": False}})

    await world.box.fail(node, gpu, how="withdraw")

    await world.runs("gang", 2)
    assert "The device plugin withholds this GPU" in await world.told("gang", "Requeued")
    assert world.evicted() == ["b1", "gang"]
    status = await world.json("status", status=1)
    assert [(entry["node"], entry["cause"]) for entry in status["shortages"]] == [(node, "Withheld")]
    assert {"name": node, "state": "degraded"} in status["nodes"]
    await world.finish()


async def test_only_the_holder_of_a_withheld_gpu_moves_and_not_after_a_harmless_xid(world):
    await world.start(*QUEUES, settings=SOON)
    jobs = [job(name, "standard", gpus=2, pod=preferring("gpu-0")) for name in ("holder", "buggy", "neighbour")]
    await world.run(*jobs)
    staying = world.uids("buggy", "neighbour")

    await world.fail_under("buggy", xid=69)
    await world.until("the first withdrawal", lambda: world.record("gpu-0").faults)
    await world.fail_under("holder", how="withdraw")

    await world.told("holder", "Recovered")
    assert sorted(fault.reason for fault in world.record("gpu-0").faults) == ["Withdrawn", "Withheld"]
    assert (world.evicted(), world.uids("buggy", "neighbour")) == (["holder"], staying)
    assert await world.events("PossiblyAffected") == []
    await world.finish()


@pytest.mark.parametrize("count", [1, 4], ids=["one node", "all nodes"])
@pytest.mark.long_except("one node")
async def test_a_plugin_that_is_away_moves_no_job(world, count):
    # An open breaker would hide a wrong decision.
    first = await fill(world, gang(), {"recovery": {"withdrawnFor": "4s"}, "breaker": {"nodes": 99}})
    nodes, before = [first, *(world.box.machines.keys() - {first})][:count], world.uids("gang", "b1", "b2")

    for node in nodes:
        await world.box.fail(node, how="plugin-down")

    for node in nodes:
        assert "its device plugin is not running" in await world.told(node, "CapacityLost")
    status = await world.json("status", status=1)
    assert ([entry["cause"] for entry in status["shortages"]], status["down"]) == (["PluginAway"] * count, [])
    assert await world.measures(f'node_short{{cause="PluginAway",node="{first}"}}', 1)
    assert (world.evicted(), world.uids("gang", "b1", "b2")) == ([], before)
    await world.finish()


@pytest.mark.long
async def test_with_no_agent_a_withdrawal_is_said_on_the_job_in_status_and_in_a_metric(world):
    node = await fill(world, gang(), agents=False)

    await world.box.fail(node, None, how="withdraw")

    assert "no agent there can tell why" in await world.told("gang", "PossiblyAffected")
    status = await world.json("status", status=1)
    assert [(entry["job"], entry["reason"]) for entry in status["down"]] == [("default/gang", "PossiblyAffected")]
    assert await world.measures('job_left_alone{queue="standard",reason="PossiblyAffected",workload="default/gang"}', 1)
    assert not world.evicted()
    await world.finish()


async def test_a_dead_node_is_recovered_from_recorded_and_alerted(world):
    node = await fill(world, gang())

    await world.kill(node)

    await world.runs("gang", 2)
    assert f"Node {node} is not ready" in await world.told("gang", "Requeued")
    assert world.evicted() == ["b1", "gang"]

    async def recorded():
        found = [i for i in await world.incidents() if (i["node"], i["state"]) == (node, "Open")]
        return [(i["faults"][0]["kind"], i["affectedJobs"], i["evictedJobs"]) for i in found] == [("node", 1, 1)]

    await world.until("its incident", recorded)
    assert await world.measures(f'node_short{{cause="NotReady",node="{node}"}}', 1)
    assert "gpus-not-offered" in [finding["code"] for finding in (await world.json("doctor", status=1))["findings"]]
    await world.finish(reboot=True)
    await world.runs("b1", 1)


@pytest.mark.long
async def test_a_job_that_waits_for_its_old_pods_comes_back_from_a_dead_node(world):
    node = await fill(world, advised())

    await world.kill(node)

    await world.told("gang", "Requeued")
    stopped_at = time.monotonic()
    await world.until("the job to be in a metric", lambda: world.measures(GANG_DOWN.format("Recovering"), 1))
    await world.runs("gang", 2, seconds=120)
    assert time.monotonic() - stopped_at > 55
    assert f"while node {node} is not ready" in await world.told("gang", "PodAbandoned")
    assert world.evicted() == ["b1", "gang"]
    await world.finish(reboot=True)


@pytest.mark.long
async def test_no_one_is_evicted_for_a_stateful_set_on_a_dead_node_until_its_pod_can_go(world):
    node = await fill(world, service())
    [pod] = [pod["metadata"]["name"] for pod in world.seen.pods("gang") if pod["spec"]["nodeName"] == node]

    await world.kill(node)

    message = await world.told("gang", "PodCannotEnd")
    assert f"its pod {pod} cannot end" in message
    assert [entry["reason"] for entry in (await world.json("status", status=1))["down"]] == ["PodCannotEnd"]
    assert await world.measures(GANG_DOWN.format("PodCannotEnd"), 1)
    assert not world.evicted()
    await world.kubectl(*message.partition("run: kubectl ")[2].split())
    await world.runs("gang", 2, seconds=90)
    assert world.evicted() == ["b1"]


@pytest.mark.long
async def test_a_node_that_is_not_ready_for_30_s_moves_no_job(world):
    node = await fill(world, gang(), settings={})
    kubelet, before = world.box.machines[node].kubelet, world.uids("gang")

    kubelet.ready, back_at = False, time.monotonic() + 30
    await kubelet.publish()
    await world.until("30 s to pass", lambda: time.monotonic() > back_at)
    kubelet.ready = True
    await kubelet.heartbeat()

    async def forgotten():
        return node not in await world.kubectl("get", "configmap", "gpu-backstop-state", "-oyaml", "-ngpu-backstop")

    await world.until("the reconciler to forget it", forgotten)
    assert (world.evicted(), world.uids("gang"), world.seen.holds()) == ([], before, [])


STUCK = {
    "a plain Job": gang(),
    "a Job with the advised rule": advised(),
    "a Job with restart: pod": restarting(advised(), "pod"),
    "a StatefulSet": service(),
}


@pytest.mark.parametrize("kind", STUCK)
@pytest.mark.long_except("a Job with the advised rule")
async def test_a_job_whose_pod_never_ends_comes_back(world, kind):
    await fill(world, STUCK[kind])

    await world.fail_under("gang", unkillable=True)

    await world.runs("gang", 2)
    assert "outlived its kill" in await world.told("gang", "PodAbandoned")
    assert [name for name in world.evicted() if name != "gang"] == ["b1"]
    await world.finish()


@pytest.mark.parametrize(("xid", "repairs"), [(79, ["reboot"]), (119, ["reset", "reboot"])])
@pytest.mark.long
async def test_a_reboot_does_not_wait_for_a_pod_that_cannot_end(world, xid, repairs):
    """It belongs to no queue, so it is not abandoned, and the kubelet still lists it."""
    await world.start(*QUEUES, settings={"repair": {"mode": "auto", "startAfter": "0s"}})
    item = gang(backoffLimit=6)
    del item["metadata"]["labels"]
    await world.run(item)
    node = await world.fail_under("gang", xid, unkillable=True)
    assert "belongs to no queue" in await world.told("gang", "HoldsFailedGPU")
    [entry] = (await world.json("status", status=1))["unqueued"]
    assert await world.measures(f'unqueued_pod_hit{{node="{node}",pod_name="{entry["pod"]}"}}', 1)

    await world.delete("gang")

    await world.told(node, "Repaired")
    assert world.box.machines[node].host.asked == repairs
    await world.finish()


@pytest.mark.long
async def test_a_gang_that_a_drain_has_stranded_gets_room_and_a_cordon_alone_moves_no_job(world):
    node = await fill(world, gang(backoffLimit=6), {"recovery": {"withdrawnFor": "1s", "strandedFor": "1s"}})
    before, known = world.uids("gang"), len(await world.incidents())
    await world.cordon(node)
    assert (await world.json("status"))["down"] == []

    await world.kubectl("drain", node, "--force")
    await world.box.fail(node, how="plugin-down")

    assert f"node {node} is cordoned" in await world.told("gang", "Replacing")
    await world.runs("gang", 2)
    await world.until("the hold", lambda: world.seen.held() == {"standard": 8})
    assert (world.evicted(), len(world.uids("gang") & before)) == (["b1"], 1)
    assert len(await world.incidents()) == known
    await world.kubectl("uncordon", node)
    world.crashes["gang"] = 1
    await world.finish()
    await world.runs("b1", 1)


@pytest.mark.long
async def test_a_gang_whose_node_was_deleted_gets_room(world):
    node = await fill(world, gang(backoffLimit=6), {"recovery": {"strandedFor": "1s"}})
    [pod] = [pod for pod in world.seen.pods("gang") if pod["spec"]["nodeName"] == node]

    await world.box.remove_machine(node)
    # Kubernetes' garbage collector does this within a minute.
    await world.kube.request(
        "DELETE", manifests.path("v1", "Pod", "default", pod["metadata"]["name"]), {"gracePeriodSeconds": 0}
    )

    assert f"node {node} was deleted" in await world.told("gang", "Replacing")
    await world.runs("gang", 2)
    assert world.evicted() == ["b1"]
    await world.box.add_machines({node: 8})
    await world.runs("b1", 1)


async def test_a_sandbox_pod_can_end_at_once_with_any_exit_code(world):
    await world.start(*QUEUES)
    item = job("gang", "standard", pod={"grace": 3600})
    item["spec"]["template"]["metadata"] = {"annotations": {EXIT_ON_SIGTERM: "0"}}
    await world.run(item)

    await world.kubectl("delete", "pod", world.seen.pods("gang")[0]["metadata"]["name"], "--timeout=30s")

    assert "Complete" in await world.kubectl("wait", "job/gang", "--for=condition=Complete", "-oyaml")


async def test_the_reconciler_may_abandon_only_a_pod_that_is_being_deleted(world):
    await world.start(*QUEUES)
    await world.run(job("gang", "standard", pod={"grace": 3600}))
    path = manifests.path("v1", "Pod", "default", world.seen.pods("gang")[0]["metadata"]["name"])
    fail, force = {"status": {"phase": "Failed"}}, {"gracePeriodSeconds": 0}
    others = [
        {"status": {"phase": "Succeeded"}},
        {"status": {"podIP": "10.0.0.1"}},
        {"status": {"conditions": [{"type": "Ready", "status": "False"}]}},
        {"metadata": {"labels": {"app": "other"}}},
    ]
    async with await Kube.connect(await world.account("reconciler")) as kube:

        async def is_refused(body):
            request = ("DELETE", path, body) if body is force else ("PATCH", f"{path}/status", body)
            try:
                await kube.request(*request, content_type=JSON if body is force else STRATEGIC)
            except ApiError as error:
                return "gpu-backstop-reconciler-pods" in str(error)
            return False

        assert [await is_refused(body) for body in (fail, force)] == [True, True]
        await world.kube.request("DELETE", path)
        assert [await is_refused(body) for body in (*others, fail, force)] == [True] * len(others) + [False, False]
