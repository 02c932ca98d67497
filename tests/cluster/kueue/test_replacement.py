"""Only the broken pod is replaced, on real Kueue with the real Job, StatefulSet and disruption controllers."""

import asyncio
import json

import pytest

from backstop_core.mirror import Mirror
from backstop_sandbox import manifests
from backstop_sandbox.objects import flavor, job, kueue_object, queue
from tests.support.sandbox.jobs import BORROWING, borrow, budget, replicated, restarting, trainer

HOSTNAME = "kubernetes.io/hostname"


async def service(world, at_least, settings=None):
    await world.start(*queue("standard", 32), *BORROWING, settings=settings)
    await world.apply(replicated("StatefulSet", "app"))
    await world.runs("app", 2)
    await budget(world, "app", {"app": "app"}, at_least, 2)
    await borrow(world)


async def test_an_indexed_job_keeps_its_healthy_pods_spends_no_retry_and_costs_one_borrower(world):
    await world.start(*queue("standard", 48), *BORROWING, nodes=6)
    await world.run(trainer(4))
    await borrow(world)
    before, admitted = world.uids("gang"), len(world.seen.reservations)

    await world.fail_under("gang")

    assert "b1" in await world.told("gang", "Recovered")
    await world.runs("gang", 4)
    assert len(world.uids("gang") & before) == 3
    assert world.evicted() == ["b1"]
    assert {name.partition("-")[0] for name in world.seen.reservations[admitted:]} <= {"hold", "kept"}
    await world.finish()


async def test_a_service_never_has_fewer_than_one_replica(world):
    await service(world, at_least=1)
    counts = []

    def count(old, new):
        if watch.synced:
            pods = watch.items.values()
            counts.append(
                sum(p["status"]["phase"] == "Running" and "deletionTimestamp" not in p["metadata"] for p in pods)
            )

    watch = Mirror(world.kube, "/api/v1/pods", json.loads, count, query={"labelSelector": "app=app"})
    watching = asyncio.create_task(watch.run())
    try:
        await world.until("the watch", lambda: watch.synced)
        await world.fail_under("app", xid=48)
        await world.told("app", "Recovered")
        await world.runs("app", 2)
    finally:
        watching.cancel()
    assert (min(counts), world.evicted()) == (1, ["b1"])
    await world.finish()


async def test_a_budget_that_blocks_the_broken_pod_is_reported_and_obeyed(world):
    await service(world, at_least=2, settings={"recovery": {"replaceWithin": "1h"}})
    before = world.uids("app")

    await world.fail_under("app")

    assert "PodDisruptionBudget default/app" in await world.told("app", "WaitingForBudget")
    await world.configure({"recovery": {"replaceWithin": "1s"}})
    await world.told("app", "BlockedByBudget")
    assert (world.uids("app"), world.evicted()) == (before, [])
    await world.configure({})
    await world.kube.patch(
        manifests.path("policy/v1", "PodDisruptionBudget", "default", "app"), {"spec": {"minAvailable": 1}}
    )
    await world.runs("app", 2)
    assert (len(world.uids("app") & before), world.evicted()) == (1, ["b1"])
    await world.finish()


async def test_a_borrower_with_a_budget_is_passed_over_and_a_job_that_would_spend_a_retry_is_requeued(world):
    await world.start(*queue("standard", 32), *BORROWING)
    await world.run(restarting(job("gang", "standard", pods=2), "pod"))
    await world.run(job("b2", "besteffort"))
    await world.next_second()
    await world.run(job("b1", "besteffort"))
    await budget(world, "b1", {"job-name": "b1"}, 1, 1)

    await world.fail_under("gang")

    assert "Job gang would spend a retry" in await world.told("gang", "Requeued")
    await world.runs("gang", 2)
    assert world.evicted() == ["b2", "gang"]
    await world.finish()


async def test_at_the_deadline_the_job_is_requeued_into_the_room_that_was_made(world):
    await world.start(*queue("standard", 32), *BORROWING, settings={"recovery": {"replaceWithin": "1s"}})
    await world.run(trainer(2))
    await borrow(world)
    await world.box.processes.stop("kube-controller-manager")

    try:
        await world.fail_under("gang")
        assert "not placed within 1s" in await world.told("gang", "Requeued")
    finally:
        await world.box.plane.start_controllers()
    await world.runs("gang", 2)
    assert world.evicted() == ["b1", "gang"]
    await world.finish()


@pytest.mark.parametrize("restart", ["pod", "job"])
async def test_under_topology_aware_scheduling_room_is_made_in_the_gangs_rack(world, restart):
    topology = kueue_object("Topology", "racks", {"levels": [{"nodeLabel": "rack"}, {"nodeLabel": HOSTNAME}]})
    await world.start(topology, flavor(topologyName="racks"), *queue("standard", 32), *BORROWING)
    for name, rack in zip(sorted(world.box.machines), "aaab", strict=True):
        await world.kube.patch(f"/api/v1/nodes/{name}", {"metadata": {"labels": {"rack": rack}}})
    gang = restarting(trainer(2), restart)
    gang["spec"]["template"]["metadata"] = {"annotations": {"kueue.x-k8s.io/podset-required-topology": "rack"}}
    await world.run(gang)
    await borrow(world)
    before = world.uids("gang")
    [in_its_rack] = [name for name in ("b1", "b2") if world.seen.nodes_of(name) != ["gpu-3"]]

    await world.fail_under("gang")

    await world.runs("gang", 2)
    assert "gpu-3" not in world.seen.nodes_of("gang")
    assert len(world.uids("gang") & before) == (restart == "pod")
    assert world.evicted() == [in_its_rack, *["gang"] * (restart == "job")]
    await world.finish()
