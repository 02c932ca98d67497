"""The backlog never gets a recovering job's room, and what happens where Kueue or the scheduler does not play along."""

import json

import pytest

from backstop_core.kube import ApiError, Kube
from backstop_reconciler.cluster import scheduler_probe
from backstop_reconciler.model.kubernetes import Node
from backstop_sandbox import manifests
from backstop_sandbox.objects import job, kueue_object, queue
from backstop_sandbox.observer import condition
from tests.cluster.kueue import backlog
from tests.support.sandbox.proxy import proxying

QUEUES = [*queue("standard", 32), *queue("besteffort", 0, reclaim="Never")]


async def full(world, *queues, **start):
    await world.start(*(queues or QUEUES), **start)
    await world.run(job("gang", "standard", pods=2))
    await world.run(job("b1", "besteffort"), job("b2", "besteffort"))


@pytest.mark.parametrize("scene", backlog.SCENES)
async def test_no_arriving_borrower_is_admitted_ahead_of_the_gang(world, scene):
    assert await backlog.admitted_ahead(world, scene, max_unseen=10) == []


async def test_the_events_name_the_real_victim_and_the_fault(world):
    await full(world)
    node = await world.fail_under("gang")
    closing = await world.told("gang", "Recovered")
    [victim] = world.evicted("Preempted")
    assert closing.endswith(f"Evicted for it: default/{world.seen.workload(victim)['metadata']['name']} (preempted)")
    assert "is expected to preempt" in await world.told("gang", "Requeued")
    message = await world.told(victim, "PreemptedForRecovery")
    assert "Job default/gang" in message
    assert f"GPU 0000:1a:00 on node {node} failed" in message
    await world.finish()


async def test_any_character_in_the_fault_reaches_the_eviction(world):
    await full(world)
    reason = 'caf\N{LATIN SMALL LETTER E WITH ACUTE} \N{SNOWMAN} \N{FIRE} "a": \\ud83d \\\N{FIRE} #b'
    await world.cli("fence", world.seen.nodes_of("gang")[0], "--reason", reason)
    await world.told("gang", "Recovered")
    assert world.evicted("NodeFailures") == ["gang"]
    [evicted] = [c for c in world.seen.workload("gang")["status"]["conditions"] if c["type"] == "Evicted"]
    assert reason in evicted["message"]
    await world.finish()


async def test_a_waiting_job_goes_before_younger_jobs_of_its_queue_and_before_borrowers(world):
    await world.start(*queue("standard", 16), *queue("idle", 16), *queue("besteffort", 0))
    await world.run(job("gang", "standard", pods=2))
    await world.next_second()
    await world.run(job("second", "standard"), job("third", "standard"))
    await world.apply(job("younger", "standard"), job("borrower", "besteffort"))
    await world.waits("younger", "borrower")
    before = len(world.seen.reservations)

    await world.fail_under("gang")
    assert "is kept for it" in await world.told("gang", "WaitingForCapacity")
    await world.waits("gang")
    await world.apply(job("youngest", "standard", gpus=4))
    await world.waits("youngest")
    await world.delete("third")

    await world.runs("gang", 2)
    assert backlog.admitted_since(world, before) == ["gang"]
    await world.finish()


async def test_admission_checks_must_answer_again(world):
    await world.activate_check(kueue_object("AdmissionCheck", "theirs", {"controllerName": "example.com/theirs"}))
    await world.start(*queue("standard", 32, admissionChecksStrategy={"admissionChecks": [{"name": "theirs"}]}))

    async def answer(**more):
        def asks():
            workload = world.seen.workload("gang") or {}
            checks = workload.get("status", {}).get("admissionChecks", ())
            return (
                condition(workload, "QuotaReserved")
                and not condition(workload, "Evicted")
                and [check["state"] for check in checks] == ["Pending"]
            )

        await world.until("the question", asks)
        assert not condition(world.seen.workload("gang"), "Admitted")
        said = {"name": "theirs", "state": "Ready", "message": "", "lastTransitionTime": "2025-01-01T00:00:00Z", **more}
        path = manifests.path_of(world.seen.workload("gang"))
        await world.kube.patch(f"{path}/status", {"status": {"admissionChecks": [said]}})
        await world.runs("gang", 1)

    await world.apply(job("gang", "standard"))
    await answer()
    await world.fail_under("gang")
    await answer(podSetUpdates=[{"name": "main", "labels": {"answer": "old"}}])
    await world.told("gang", "Recovered")
    await world.fail_under("gang")
    await answer()

    assert [why for _, why in world.seen.evictions] == ["NodeFailures", "Deactivated"]
    assert "answer" not in world.seen.pods("gang")[0]["metadata"]["labels"]
    await world.finish()


async def test_the_setting_chooses_deactivation(world):
    await full(world, settings={"recovery": {"requeueBy": "deactivation"}})
    await world.fail_under("gang")
    await world.runs("gang", 2)
    assert (world.evicted("Deactivated"), len(world.evicted("Preempted"))) == (["gang"], 1)
    await world.finish()


async def test_a_kueue_that_does_not_know_the_reason_still_queues_the_job(world):
    await full(world)
    async with proxying(world.box.plane) as proxy:
        proxy.rewrites = lambda body: body.replace(b"NodeFailures", b"Unheard")
        try:
            await world.box.start_reconciler(proxy.kubeconfig(await world.account("reconciler")))
            await world.fail_under("gang")
            await world.runs("gang", 2)
        finally:
            await world.box.start_reconciler()
    assert world.evicted("Unheard") == ["gang"]
    await world.finish()


async def test_no_job_is_requeued_while_the_scheduler_has_not_seen_the_fence(world):
    """Only the scheduler's watch of Nodes lags, as it may for a minute after the API server was away."""
    await full(world)
    async with proxying(world.box.plane) as ours, proxying(world.box.plane) as schedulers:
        admin = json.loads(world.box.plane.kubeconfig.read_text())["users"][0]["user"]["token"]
        schedulers.headers = {"Authorization": f"Bearer {admin}"}
        try:
            await world.box.plane.start_scheduler(schedulers.kubeconfig(world.box.plane.kubeconfig))
            await world.box.start_reconciler(ours.kubeconfig(await world.account("reconciler")))
            await world.run(job("proof", "besteffort", gpus=0))
            schedulers.refuses = lambda request: request.path == "/api/v1/nodes"
            for proxy in (ours, schedulers):
                proxy.cut_watches()

            node = await world.fail_under("gang")

            await world.told("gang", "WaitingForScheduler")
            assert not world.evicted()
            await world.box.plane.start_scheduler()
            await world.runs("gang", 2)
        finally:
            await world.box.plane.start_scheduler()
            await world.box.start_reconciler()
    assert node not in world.seen.nodes_of("gang")
    await world.finish()


async def test_the_reconciler_may_create_no_pod_but_its_probe(world):
    pod = scheduler_probe.probe_pod([Node("gpu-0", "", {}, {}, {})])
    others = [{"serviceAccountName": "gpu-backstop-agent"}, {"containers": [{"name": "c", "image": "shell"}]}]
    async with await Kube.connect(await world.account("reconciler")) as kube:
        await kube.request("POST", scheduler_probe.PODS, pod, query={"dryRun": "All"})
        for change in others:
            with pytest.raises(ApiError, match="only its probe pod"):
                await kube.request(
                    "POST", scheduler_probe.PODS, {**pod, "spec": pod["spec"] | change}, query={"dryRun": "All"}
                )
