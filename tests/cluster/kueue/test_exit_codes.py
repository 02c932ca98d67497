"""No job ends, or loses an index, because we moved it, however its pods exit when they are told to stop."""

import itertools

import pytest

from backstop_sandbox import manifests
from backstop_sandbox.objects import job, queue
from backstop_sandbox.observer import condition
from tests.support.sandbox import roles
from tests.support.sandbox.jobs import IGNORE_DISRUPTION, exiting, replicated, restarting

ADVISED = {"podFailurePolicy": {"rules": [IGNORE_DISRUPTION]}}


def app(**spec):
    item = job("app", "standard", pods=2, **spec)
    item["spec"]["template"]["metadata"] = {"labels": {"app": "app"}}
    item["spec"] = {key: value for key, value in item["spec"].items() if value is not None}
    return item


KINDS = {
    "Job": app(),
    "Indexed Job": app(completionMode="Indexed"),
    "work queue": app(completions=None),
    "Job, restart pod": restarting(app(**ADVISED), "pod"),
    "Indexed Job, restart pod": restarting(app(completionMode="Indexed", **ADVISED), "pod"),
    "work queue, restart pod": restarting(app(completions=None, **ADVISED), "pod"),
    "StatefulSet": replicated("StatefulSet", "app"),
    "StatefulSet, restart job": restarting(replicated("StatefulSet", "app"), "job"),
    "Deployment": replicated("Deployment", "app"),
}
ON_EVERY_CHANGE = {("Indexed Job, restart pod", "broken", 0), ("Indexed Job, restart pod", "drained", 0)}


@pytest.mark.parametrize(
    ("kind", "role", "code"),
    [
        pytest.param(*case, marks=() if case in ON_EVERY_CHANGE else pytest.mark.long)
        for case in itertools.product(KINDS, roles.ROLES, roles.EXIT_CODES)
    ],
)
async def test_it_runs_whole_again(world, kind, role, code):
    kept = await roles.move(world, exiting(KINDS[kind], code), role)

    status = (await world.kube.get(manifests.path_of(KINDS[kind])))["status"]
    assert (status.get("succeeded", 0), status.get("failed", 0)) == (0, 0)
    if role == "broken" and kind.endswith("restart pod"):
        assert kept == 1


async def with_one_pod_done(world, queue_name):
    """A work queue of two pods of 8 GPUs, of which one has found no more work."""
    item = app(completions=None)
    item["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] = queue_name
    await world.run(item)
    pod = roles.pods(world)[0]
    await world.box.machines[pod["spec"]["nodeName"]].kubelet.end(pod["metadata"]["uid"], 0)
    await world.until("Kueue to count it", lambda: world.seen.workload("app")["status"].get("reclaimablePods"))
    return item


async def test_a_work_queue_that_has_begun_to_finish_is_left_alone(world):
    await world.start(*queue("standard", 32))
    item = await with_one_pod_done(world, "standard")

    await world.fail_under("app")

    assert "count as complete" in await world.told("app", "WouldNotSurvive")
    assert (world.evicted(), condition(await world.kube.get(manifests.path_of(item)), "Complete")) == ([], None)
    await world.finish()


async def test_and_as_a_borrower_it_is_passed_over(world):
    """It is the younger of the two, so Kueue would preempt it."""
    await world.start(*queue("standard", 32), *roles.BORROWING)
    await world.run(job("other", "besteffort"))
    await world.next_second()
    await with_one_pod_done(world, "besteffort")
    await world.run(job("gang", "standard", pods=2))

    await world.fail_under("gang")

    await world.runs("gang", 2)
    assert (world.evicted(), len(roles.pods(world))) == (["gang", "other"], 1)
    await world.finish()


async def test_a_job_that_kueue_readmits_with_fewer_pods_is_not_called_recovered(world):
    await world.start(*queue("standard", 32), settings={"recovery": {"keepRoomFor": "0s"}})
    item = job("gang", "standard", pods=4)
    item["metadata"]["annotations"] = {"kueue.x-k8s.io/job-min-parallelism": "2"}
    await world.run(item)

    await world.fail_under("gang")

    assert "lacks 1 of its 4 pods" in await world.told("gang", "Shrunk")
    assert await world.events("Recovered") == []
    await world.finish()
