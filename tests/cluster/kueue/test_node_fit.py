"""The admission check, on the real Kueue."""

import asyncio

from backstop_sandbox.objects import job, kueue_object, pod_spec, queue
from backstop_sandbox.observer import condition
from tests.support.sandbox.jobs import on

CHECK = kueue_object("AdmissionCheck", "node-fit", {"controllerName": "gpu-backstop/node-fit"})
CHECKED = {"admissionChecksStrategy": {"admissionChecks": [{"name": "node-fit"}]}}


def outsider(node, gpus=0, cpu=1):
    """A pod that Kueue does not know."""
    metadata = {"name": f"outsider-{node}", "namespace": "default"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod_spec(gpus, cpu, nodeName=node)}


def reservations(world, name):
    return world.seen.reservations.count(name)


async def test_no_node_has_three_cores_free(world):
    """The report's cluster, with every figure times 16."""
    await world.start(CHECK, *queue("q", 0, cpu=128, **CHECKED), *(outsider(f"gpu-{i}", cpu=16) for i in range(4)))
    await world.run(*(job(f"tenant-{i}", "q", gpus=0, pod=on(f"gpu-{i}", cpu=16)) for i in range(4)))

    await world.apply(job("big", "q", gpus=0, pod={"cpu": 48}))

    assert "room for 0 of its 1 pod of 48 cpu" in await world.told("big", "NoNodeFits")
    await world.run(job("small", "q", gpus=0, pod=on("gpu-1", cpu=32)))
    assert (reservations(world, "big"), world.seen.pods("big", "Pending")) == (1, [])
    await world.delete("tenant-0")
    await world.runs("big", 1)
    await world.finish()


async def test_an_8_gpu_pod_on_nodes_with_4_each_preempts_only_once(world):
    halves = [outsider(f"gpu-{i}", gpus=4 if i < 2 else 8) for i in range(4)]
    await world.start(CHECK, *queue("q", 8, **CHECKED), *queue("lend", 0), *halves)
    await world.run(job("borrower", "lend", gpus=4))

    await world.apply(job("big", "q"))

    await world.told("big", "NoNodeFits")
    await world.run(job("small", "q", gpus=4))
    await world.runs("borrower", 1)
    assert (world.evicted("Preempted"), reservations(world, "big"), world.inactive()) == (["borrower"], 1, ["big"])
    await world.apply(*queue("q", 8))
    await world.until("it to be handed back with the check's removal", lambda: not world.inactive())


async def test_two_workloads_are_not_both_passed_for_one_free_node(world):
    await world.start(CHECK, *queue("q", 32, **CHECKED), *(outsider(f"gpu-{i}", gpus=8) for i in range(3)))
    # With no controller to make their pods, only our own count keeps them apart.
    bare = [kueue_object("Workload", name, {"queueName": "q"}, "default") for name in ("one", "two", "three")]
    for item in bare:
        item["spec"]["podSets"] = [{"name": "main", "count": 1, "template": {"spec": pod_spec()}}]

    await asyncio.gather(*map(world.apply, bare[:2]))
    await world.until("one to be turned back", world.inactive)
    await world.apply(bare[2])

    await world.until("the third to be turned back", lambda: len(world.inactive()) == 2)
    [passed] = {"one", "two"} - set(world.inactive())
    await world.until("the other to be admitted", lambda: condition(world.seen.workload(passed), "Admitted"))


async def test_a_recovery_waits_for_terminating_pods(world):
    await world.start(CHECK, *queue("q", 32, **CHECKED), *queue("lend", 0))
    await world.run(job("gang", "q", pods=2))
    await world.run(*(job(name, "lend", pod={"grace": 3}) for name in ("b1", "b2")))

    await world.fail_under("gang")

    await world.until("the wait", lambda: "terminating" in str(world.seen.workload("gang")["status"]))
    await world.runs("gang", 2)
    assert (len(world.evicted("Preempted")), world.evicted("NodeFailures")) == (1, ["gang"])
    await world.finish()
