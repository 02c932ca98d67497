"""The kinds of job whose controllers are part of Kubernetes, with and without the pod's workload annotation."""

import pytest

from backstop_core import names
from backstop_sandbox import manifests
from backstop_sandbox.objects import QUEUE_LABEL, job, pod_spec
from backstop_sandbox.observer import condition
from tests.support.sandbox.jobs import (
    FAIL_ON_ERROR,
    IGNORE_DISRUPTION,
    NO_TOPOLOGY,
    QUEUES,
    on,
    prioritised,
    replicated,
    restarting,
)


def bare_pod(name, group=None):
    metadata = {"name": name, "namespace": "default", "labels": {QUEUE_LABEL: "standard", "app": group or name}}
    if group:
        metadata["labels"]["kueue.x-k8s.io/pod-group-name"] = group
        metadata["annotations"] = {"kueue.x-k8s.io/pod-group-total-count": "2"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod_spec()}


def nodes(world, app):
    return sorted(p["spec"]["nodeName"] for p in world.seen.pods() if p["metadata"]["labels"].get("app") == app)


def indexed(name):
    item = job(name, "standard", pods=2, completionMode="Indexed")
    item["spec"]["template"]["metadata"] = {"labels": {"app": name}}
    return item


KINDS = {
    "Indexed Job": indexed("app"),
    "StatefulSet": replicated("StatefulSet", "app"),
    "StatefulSet that restarts whole": restarting(replicated("StatefulSet", "app"), "job"),
    "Deployment": replicated("Deployment", "app"),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("annotated", [True, False], ids=["annotated", "plain"])
async def test_it_gets_its_gpus_back(world, kind, annotated):
    await world.start(*QUEUES, kueue=None if annotated else {"featureGates": NO_TOPOLOGY})
    await world.apply(KINDS[kind])
    await world.until("its pods", lambda: len(nodes(world, "app")) == 2)
    assert all(
        ("kueue.x-k8s.io/workload" in p["metadata"].get("annotations", {})) == annotated for p in world.seen.pods()
    )
    await world.run(job("b1", "besteffort"), job("b2", "besteffort"))
    node = nodes(world, "app")[0]

    await world.box.fail(node, 0, 79)

    await world.until("it to move", lambda: len(nodes(world, "app")) == 2 and node not in nodes(world, "app"), 40)
    assert len(world.evicted("Deactivated" if kind == "StatefulSet" else "Preempted")) == 1
    await world.finish()


@pytest.mark.parametrize(
    "pods", [[bare_pod("app")], [bare_pod(f"app-{i}", "app") for i in (0, 1)]], ids=["bare", "group"]
)
async def test_pods_that_nothing_would_make_again_are_reported(world, pods):
    await world.start(*QUEUES)
    await world.apply(*pods)
    await world.until("its pods", lambda: len(nodes(world, "app")) == len(pods))

    await world.box.fail(nodes(world, "app")[0], 0, 79)

    assert "nothing would make its pods again" in await world.told(None, "WouldNotSurvive")
    await world.finish()
    assert (len(nodes(world, "app")), world.evicted()) == (len(pods), [])


async def test_marked_pods_save_a_victim_and_a_borrower_whose_policy_would_fail_them(world):
    policy = {"podFailurePolicy": {"rules": [IGNORE_DISRUPTION, FAIL_ON_ERROR]}, "pod": {"grace": 1}}
    await world.start(*QUEUES)
    await world.run(job("gang", "standard", pods=2, **policy))
    await world.run(*(prioritised(job(f"b{i}", "besteffort", **policy), i) for i in (1, 2)))

    await world.fail_under("gang")

    await world.runs("gang", 2)
    assert world.evicted() == ["b1", "gang"]
    await world.finish()
    await world.runs("b1", 1)


async def test_a_job_that_suspension_would_fail_is_left_alone_and_passed_over(world):
    fragile = {"podFailurePolicy": {"rules": [FAIL_ON_ERROR]}, "pod": {"grace": 1}}
    await world.start(*QUEUES)
    await world.run(job("gang", "standard"), job("doomed", "standard", **fragile))
    await world.run(job("b2", "besteffort"))
    await world.next_second()
    await world.run(job("b1", "besteffort", **fragile))

    await world.fail_under("doomed")
    assert "podFailurePolicy" in await world.told("doomed", "WouldNotSurvive")
    await world.fail_under("gang")

    await world.runs("gang", 1)
    assert world.evicted() == ["b2", "gang"]
    await world.finish()


async def test_a_job_that_the_fault_killed_first_is_reported(world):
    await world.start(*QUEUES)
    await world.run(job("gang", "standard", pod=on("gpu-0")))
    await world.box.processes.stop("reconciler")
    try:
        await world.fail_under("gang")
        await world.until("the fence", world.seen.fenced)
        await world.crash("gang", "gpu-0")
        await world.until("the Job to fail", lambda: condition(world.seen.workload("gang"), "Finished"))
    finally:
        await world.box.start_reconciler()

    assert "GPU 0000:1a:00 on node gpu-0 failed" in await world.told("gang", "KilledByFault")
    assert not world.recovery("gang")


async def test_the_opt_out_label_on_a_job_or_a_node(world):
    await world.start(*QUEUES)
    world.tampered.add("gpu-1")
    await world.run(job("job", "standard", pod=on("gpu-0")), job("tenant", "standard", pod=on("gpu-1")))
    for path in (manifests.path("batch/v1", "Job", "default", "job"), "/api/v1/nodes/gpu-1"):
        await world.kube.patch(path, {"metadata": {"labels": {names.IGNORE_LABEL: "true"}}})

    await world.fail_under("tenant")
    await world.told("gpu-1", "GPUFailed")
    await world.fail_under("job")

    await world.told("job", "OptedOut")
    assert world.seen.fenced() == {"gpu-0"}
    await world.finish()
    assert not world.evicted()
