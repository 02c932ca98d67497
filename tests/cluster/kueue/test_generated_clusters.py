"""Clusters that no one arranged for us, on real Kueue."""

import pytest

from backstop_sandbox.objects import job, queue
from tests.simulation import judging, real, recipes
from tests.support.planner import specs
from tests.support.sandbox.jobs import on

SEEDS = [seed for seed in range(100) if recipes.draw(seed).nodes == 4][:4]


@pytest.mark.parametrize("seed", SEEDS)
async def test_a_generated_cluster(world, seed):
    tally = await real.run(world, recipes.draw(seed))
    assert tally.keys() & set(judging.WRONG) == set()
    assert any(" room: " in key for key in tally), "no guaranteed job was broken"


async def test_a_generated_cluster_with_a_scope(world):
    recipe = next(r for seed in range(999) if (r := recipes.draw(seed, scoped=True)).nodes == 4 and r.observed)
    tally = await real.run(world, recipe)
    assert tally
    assert tally.keys() & set(judging.WRONG) == set()


async def test_a_borrowing_queue_gives_up_a_node_although_each_has_one_of_its_oldest_jobs(world):
    policy = {"preemption": {"reclaimWithinCohort": "Any", "withinClusterQueue": "LowerPriority"}}
    await world.start(*(item for name in ("llm", "serve", "research") for item in queue(name, 16, **policy)), nodes=6)
    await world.run(job("gang", "llm", pods=2))
    free = sorted(world.box.machines.keys() - set(world.seen.nodes_of("gang")))
    for age in ("old", "young"):
        await world.run(*(job(f"{age}-{node}", "research", gpus=4, pod=on(node)) for node in free))
        await world.next_second()
    await world.apply(*(job(f"waiting-{index}", "research", gpus=4) for index in range(2)))
    await world.waits("waiting-0", "waiting-1")

    await world.fail_under("gang", 119)

    await world.runs("gang", 2)
    [taken] = set(free) & set(world.seen.nodes_of("gang"))
    assert [name for name in world.evicted() if not name.startswith("waiting")] == [
        "gang",
        f"old-{taken}",
        f"young-{taken}",
    ]
    await world.finish()


OWN_PODS = specs.term(specs.HOST, {"job-name": "gang"})


@pytest.mark.parametrize("rule", [specs.apart(OWN_PODS), specs.spread(OWN_PODS)], ids=["anti-affinity", "spread"])
async def test_a_gang_that_keeps_its_pods_apart_takes_a_node_back(world, rule):
    await world.start(*queue("llm", 32), *queue("research", 0))
    await world.run(job("gang", "llm", pods=2, pod=rule))
    await world.run(job("b1", "research"), job("b2", "research"))

    await world.fail_under("gang")

    await world.runs("gang", 2)
    assert world.evicted() in (["b1", "gang"], ["b2", "gang"])
    await world.finish()


@pytest.mark.long
async def test_no_one_is_evicted_for_a_job_whose_volume_is_on_the_failed_node(world):
    await world.start(*queue("llm", 32), *queue("research", 0), *specs.bound("scratch", "gpu-0"))
    await world.run(job("gang", "llm", pod=specs.mounts("scratch")))
    await world.run(*(job(f"b{index}", "research") for index in range(3)))

    await world.fail_under("gang")

    cause = "its volume pv-scratch (claim scratch) can be used only on node gpu-0, which is fenced"
    assert cause in await world.told("gang", "WaitingForCapacity")
    assert cause in (await world.json("explain", "gang"))["next"]
    findings = (await world.json("doctor", status=1))["findings"]
    assert [cause in finding["message"] for finding in findings if finding["code"] == "recovery-stuck"] == [True]
    await world.finish()
    await world.runs("gang", 1)
    assert world.evicted() == ["gang"]
