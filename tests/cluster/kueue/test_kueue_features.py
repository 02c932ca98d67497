"""Features of Kueue that change what a Workload or a quota means, each turned on in real Kueue."""

import pytest

from backstop_reconciler.model.queueing import FlavorResource, Hold
from backstop_reconciler.schedulers.kueue import writes as holds
from backstop_sandbox import manifests
from backstop_sandbox.kubelet import GPU
from backstop_sandbox.objects import group, job, kueue_object, queue
from backstop_sandbox.observer import condition
from tests.support.sandbox.jobs import prioritised

BORROWING = queue("besteffort", 0, reclaim="Never")
CREDITS = "example.com/credits"


async def two_borrowers(world, second="besteffort"):
    await world.run(prioritised(job("b1", "besteffort"), 1), prioritised(job("b2", second), 2))


@pytest.mark.long
async def test_an_elastic_job_is_recovered_after_it_has_grown(world):
    await world.start(
        *queue("standard", 32), *BORROWING, kueue={"featureGates": {"ElasticJobsViaWorkloadSlices": True}}
    )
    gang = job("gang", "standard", completions=100)
    gang["metadata"]["annotations"] = {"kueue.x-k8s.io/elastic-job": "true"}
    await world.run(gang)
    [first] = world.seen.nodes_of("gang")
    await world.kube.patch(manifests.path_of(gang), {"spec": {"parallelism": 2}})
    await world.runs("gang", 2)
    await two_borrowers(world)

    await world.box.fail(first, 0, 79)

    await world.told("gang", "Recovered")
    await world.runs("gang", 2)
    assert world.evicted() == ["b1", "gang"]
    await world.finish()


async def test_quota_under_a_transformed_name_is_held(world):
    rule = {"input": GPU, "strategy": "Replace", "outputs": {CREDITS: 10}}
    own, lend = ([group({"cpu": 256, CREDITS: credits})] for credits in (320, 0))
    queues = *queue("standard", 0, resourceGroups=own), *queue("besteffort", 0, resourceGroups=lend)
    await world.start(*queues, kueue={"resources": {"transformations": [rule]}})
    await world.run(job("gang", "standard", pods=2))
    await two_borrowers(world)

    await world.fail_under("gang")

    await world.runs("gang", 2)
    assert (world.evicted("Preempted"), world.seen.held()) == (["b1"], {"standard": 80})
    await world.finish()


async def test_a_pending_hold_preempts_no_one_where_kueue_ignores_undeclared_resources(world, pytestconfig):
    """Kueue has this setting from 0.18 on. Before that it ignores no resource."""
    has_it = pytestconfig.getoption("--kueue-version") >= "0.18"
    config = {"resources": {"quotaCheckStrategy": "IgnoreUndeclared"}} if has_it else None
    await world.start(*queue("standard", 32), *BORROWING, kueue=config)
    await world.run(job("gang", "standard", pods=2))
    await two_borrowers(world)
    await world.box.processes.stop("reconciler")
    try:
        hold = holds.workload("hold", Hold("standard", {FlavorResource("gpu", GPU): 8}))
        await world.apply(holds.local_queue("standard"), hold)
        await world.until(
            "Kueue's verdict", lambda: world.evicted() or "must not exceed" in str(world.seen.workload("hold"))
        )
        assert (world.evicted(), condition(world.seen.workload("hold"), "QuotaReserved")) == ([], None)
    finally:
        await world.box.start_reconciler()

    await world.fail_under("gang")

    await world.runs("gang", 2)
    assert world.evicted() == ["b1", "gang"]
    await world.finish()


async def test_under_admission_fair_sharing_the_victim_is_our_choice(world):
    """Kueue would preempt in the LocalQueue that has used most, whatever the priorities."""
    config = {"admissionFairSharing": {"usageHalfLifeTime": "1m", "usageSamplingInterval": "1s"}}
    by_usage = {"admissionScope": {"admissionMode": "UsageBasedAdmissionFairSharing"}}
    greedy = kueue_object(
        "LocalQueue", "greedy", {"clusterQueue": "besteffort", "fairSharing": {"weight": "1m"}}, "default"
    )
    await world.start(*queue("standard", 32), *queue("besteffort", 0, **by_usage), greedy, kueue=config)
    await world.run(job("gang", "standard", pods=2))
    await two_borrowers(world, second="greedy")

    await world.fail_under("gang")

    assert "by past usage" in await world.told("gang", "Requeued")
    await world.runs("gang", 2)
    assert world.evicted() == ["b1", "gang"]
    await world.finish()
