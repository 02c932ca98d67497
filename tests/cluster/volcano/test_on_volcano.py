"""Real Volcano, alone and beside Kueue, and a cluster with neither."""

import asyncio
import contextlib
import json

import pytest

from backstop_core import names
from backstop_core.kube import ApiError, Kube
from backstop_sandbox import manifests, objects
from tests.support.doctor.manifests import for_volcano
from tests.support.planner import volcano_objects
from tests.support.planner.volcano_objects import vcjob
from tests.support.sandbox.jobs import exiting
from tests.support.sandbox.lending import Lender, new_world
from tests.support.sandbox.proxy import proxying
from tests.support.sandbox.volcano import IDLE_IGNORED, JOBS, SETTINGS, VolcanoWorld, chart

RESTARTING = [{"event": event, "action": "RestartJob"} for event in ("PodEvicted", "PodFailed")]


@pytest.fixture(scope="module")
def make_world(installed, tmp_path_factory):
    async def install(box):
        await chart(box, kueue=False, volcano=False)

    return lambda: new_world(installed, tmp_path_factory.mktemp("volcano"), VolcanoWorld, SETTINGS, install, False)


@pytest.fixture(scope="module")
async def _lender(make_world):
    async with Lender(make_world) as lender:
        yield lender


@pytest.fixture
async def world(_lender, make_world, request):
    """A scheduler cannot be taken out again, so the tests about which are installed get a sandbox of their own."""
    own = request.node.get_closest_marker("own_sandbox")
    async with Lender(make_world) as lender, (lender if own else _lender).lend(request.node) as found:
        yield found


def complaints(world):
    lines = [json.loads(line) for line in world.log("reconciler").splitlines()]
    return [line for line in lines if line["level"] != "info" and "forbidden" in str(line)]


@pytest.mark.own_sandbox
@pytest.mark.long
async def test_with_neither_scheduler_it_still_grants_fences_and_lacks_no_right(world):
    world.box.machines["gpu-0"].hardware.fail_nic(0)
    await world.until("the granted fence", world.seen.fenced)
    assert complaints(world) == []
    assert "neither Kueue nor Volcano" in await world.cli("doctor", status=2)


@pytest.mark.parametrize("policies", [[], RESTARTING], ids=["plain", "restart policy"])
async def test_a_gang_of_four_nodes_that_loses_one_costs_one_borrower(world, policies):
    await world.with_volcano(volcano_objects.SOUND, nodes=6)
    await world.fill(pods=4, policies=policies)
    report = await world.json("doctor")
    assert (report["findings"], len(report["guarantees"][0]["victims"])) == ([], 1)
    gang, borrowers = world.uids("gang"), world.uids("b1", "b2")

    await world.fail_under("gang")

    await world.told("gang", "Recovered")
    await world.runs("gang", 4)
    assert (len(world.uids("gang") & gang), len(world.uids("b1", "b2") & borrowers)) == (0, 1)
    assert (await world.status("gang"))[1:] == (0, 0)


async def test_in_one_step_a_gang_is_restarted_once_although_the_reconciler_dies(world):
    await world.with_volcano(volcano_objects.SOUND, in_steps=False)
    await world.fill(policies=RESTARTING)
    first, writes, died = world.uids("gang", "b1", "b2"), [], asyncio.Event()
    # Whom Volcano evicts depends on whether it sees the new pods together or one by one.
    await world.box.processes.stop("volcano-scheduler")

    async with proxying(world.box.plane) as proxy:

        def all_but_the_first_pod_write(request):
            if request.method == "GET" or "/default/pods/" not in request.path:
                return False
            writes.append(request.path)
            return len(writes) > 1

        async def die(request):
            if "/default/pods/" in request.path:
                await world.box.processes.stop("reconciler")
                died.set()

        proxy.refuses, proxy.wrote = all_but_the_first_pod_write, die
        await world.box.start_reconciler(proxy.kubeconfig(await world.account("reconciler")))
        node = await world.fail_under("gang")
        await world.until("its death between the two pods", died.is_set)
        await world.box.start_reconciler()

    await world.until("new pods", lambda: len(world.seen.pods("gang", "Pending")) == 2)
    await world.volcano.schedule(volcano_objects.SOUND)
    await world.until("them to run", lambda: len(world.uids("gang") - first) == 2)
    assert node not in world.seen.nodes_of("gang")
    # Volcano evicts a borrower for each pod, as foretold, and one of them starts again on the node that is left.
    await world.until("one borrower to run again", lambda: len(world.uids("b1", "b2") - first) == 1)
    assert not world.uids("b1", "b2") & first

    async def recovered():
        return await world.events("Recovered", "gang")

    await world.until("the end of the recovery", recovered)
    story = await world.json("explain", "vcjob/gang")
    assert (story["state"], story["guaranteedBy"], story["recovery"]["outcome"]) == ("admitted", "own", "Recovered")
    assert "Requeued" in [event["reason"] for event in story["events"]]
    state = await world.kube.get("/api/v1/namespaces/gpu-backstop/configmaps/gpu-backstop-state")
    assert {len(record["requeues"]) for record in json.loads(state["data"]["state.json"])["restarts"].values()} == {1}

    assert (await world.status("gang"))[1:] == (0, 0)
    assert complaints(world) == []


@pytest.mark.parametrize("policies", [[], RESTARTING], ids=["no policy", "restart policies"])
@pytest.mark.long_except("no policy")
async def test_a_gang_whose_pod_never_ends_comes_back(world, policies):
    await world.with_volcano(volcano_objects.SOUND)
    await world.fill(policies=policies)

    await world.fail_under("gang", unkillable=True)

    await world.told("gang", "PodAbandoned")
    await world.told("gang", "Recovered")
    await world.runs("gang", 2)
    assert (await world.status("gang"))[1] == 0


@pytest.mark.long
async def test_a_gang_veto_is_told_and_the_doctors_fix_lifts_it(world):
    await world.with_volcano(volcano_objects.FIRST_SUGGESTION)
    await world.fill()

    await world.fail_under("gang")

    assert "gang plugin keeps" in await world.told("gang", "ReclaimBlocked")
    report = await world.json("doctor", status=1)
    assert [finding["code"] for finding in report["findings"]] == [
        "recovery-stuck",
        "volcano-gang-veto",
        "volcano-wrong-switch",
        "node-failed",
    ]
    assert not world.seen.pods("gang")
    await world.volcano.schedule(volcano_objects.SOUND)
    await world.runs("gang", 2)


@pytest.mark.long
async def test_a_gang_with_more_pods_than_victims_is_told_whom_to_stop(world):
    await world.with_volcano(volcano_objects.SOUND, in_steps=False)
    await world.fill(b2_queue="own")
    borrower = world.uids("b1")
    assert [finding["code"] for finding in (await world.json("doctor", status=1))["findings"]] == [
        "would-not-come-back",
        IDLE_IGNORED,
    ]

    await world.fail_under("gang")

    assert "stop default/b1" in await world.told("gang", "ReclaimBlocked")

    def both_refused():
        return sum(bool(pod["status"].get("conditions")) for pod in world.seen.pods("gang", "Pending")) == 2

    await world.until("Volcano to give up on both pods", both_refused)
    assert (world.uids("gang"), world.uids("b1")) == (set(), borrower)
    no_pods = {**(await world.kube.get(f"{JOBS}/b1"))["spec"]["tasks"][0], "replicas": 0, "minAvailable": 0}
    await world.kube.patch(f"{JOBS}/b1", {"spec": {"minAvailable": 0, "tasks": [no_pods]}})
    await world.runs("gang", 2)


async def test_the_reporters_layout_reclaims_and_an_abort_policy_is_not_tripped(world):
    await world.with_volcano(volcano_objects.REPORTED)
    await world.fill(policies=[{"event": "PodEvicted", "action": "AbortJob"}])
    assert (await world.json("doctor", status=1))["guarantees"][0]["outcome"] == "left-alone"

    await world.fail_under("gang")
    assert "AbortJob" in await world.told("gang", "WouldNotSurvive")
    await world.submitted(vcjob("claim", "own"))

    await world.runs("claim", 1)
    assert await world.status("gang") == ("Running", 0, 0)


async def test_a_gang_whose_new_pod_finds_its_gpus_taken_is_reported(world):
    """We bind the new pod to a full node, as one of two schedulers does that share their nodes."""
    await world.with_volcano(volcano_objects.SOUND)
    for name in ("gang", "other"):
        await world.until("the webhook to know the queue", lambda name=name: world.submitted(vcjob(name, "own")))
        await world.runs(name, 1)
    [full] = world.seen.nodes_of("other")
    await world.box.processes.stop("volcano-scheduler")

    await world.fail_under("gang")
    await world.until("the new pod", lambda: world.seen.pods("gang", "Pending"))
    await world.bind("gang-worker-0", full)

    assert f"Its pod gang-worker-0 failed on node {full}" in await world.told("gang", "FailedInRecovery")
    assert not await world.events("Recovered", "gang")


@pytest.mark.own_sandbox
@pytest.mark.long
async def test_with_both_each_job_is_recovered_by_its_own_scheduler(world):
    await world.with_volcano(volcano_objects.SOUND)
    await chart(world.box, kueue=True, volcano=True)
    await world.box.add_kueue({})
    # Two schedulers that shared a node could both give it away at once.
    for index, name in enumerate(world.box.machines):
        await world.kube.patch(f"/api/v1/nodes/{name}", {"metadata": {"labels": {"side": "kv"[index % 2]}}})
    await world.apply(objects.flavor(nodeLabels={"side": "k"}), *objects.queue("q", 8))
    await world.run(objects.job("batch", "q"))
    gang = vcjob("gang", "own")
    gang["spec"]["tasks"][0]["template"]["spec"]["nodeSelector"] = {"side": "v"}
    await world.submitted(gang)
    await world.runs("gang", 1)

    for name in ("batch", "gang"):
        await world.fail_under(name)

    for name in ("batch", "gang"):
        await world.runs(name, 1)
    async with await Kube.connect(await world.account("reconciler")) as kube:
        with pytest.raises(ApiError, match="may delete only pods that are already being deleted, Volcano's pods"):
            await kube.request(
                "DELETE", manifests.path_of({**world.seen.pods("batch")[0], "apiVersion": "v1", "kind": "Pod"})
            )
        probe = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": names.PROBE_POD, "namespace": names.NAMESPACE}}
        await world.apply(probe | {"spec": objects.pod_spec(0, schedulerName="none")})
        await kube.request("DELETE", manifests.path_of(probe))
    assert complaints(world) == []


@pytest.mark.parametrize("code", [0, *(pytest.param(code, marks=pytest.mark.long) for code in (1, 137, 143))])
@pytest.mark.parametrize("in_steps", [True, pytest.param(False, marks=pytest.mark.long)])
async def test_a_gang_with_a_launchers_policy_runs_again_however_its_pods_exit(world, in_steps, code):
    await world.with_volcano(volcano_objects.SOUND, in_steps)
    item = exiting(vcjob("gang", "own", 2, policies=[{"event": "TaskCompleted", "action": "CompleteJob"}]), code)
    await world.until("the webhook to know the queue", lambda: world.submitted(item))
    await world.runs("gang", 2)

    await world.fail_under("gang")

    await world.told("gang", "Recovered")
    await world.runs("gang", 2)

    async def runs_on():
        return await world.status("gang") == ("Running", 0, 0)

    await world.until("the job to run", runs_on)


QUICK = (6, 30)


@pytest.mark.parametrize("seed", [s if s in QUICK else pytest.param(s, marks=pytest.mark.long) for s in range(40)])
async def test_a_generated_job_that_is_said_to_fit_runs(world, cli, tmp_path, seed):
    configuration, queues, jobs = for_volcano(seed)
    await world.with_volcano(configuration)
    nodes = (await world.kube.get("/api/v1/nodes"))["items"]
    items = [volcano_objects.configmap(configuration), *({"apiVersion": "v1", "kind": "Node", **n} for n in nodes)]
    (tmp_path / "all.json").write_text(json.dumps([*items, *queues, *jobs]))
    report = json.loads(cli("doctor", "-f", tmp_path / "all.json", "--volcano-version=v1.14.1", "-o", "json").stdout)
    fitting = {entry["workload"].removeprefix("default/") for entry in report["pending"] if entry["outcome"] == "fits"}
    assert fitting or seed not in QUICK

    try:
        for item in queues:
            await world.offer_queue(item)
        for item in jobs:
            if item["metadata"]["name"] in fitting:
                await world.until("the webhook to take the job", lambda item=item: world.submitted(item))
            else:
                with contextlib.suppress(ApiError):
                    await world.submitted(item)
        for item in jobs:
            if (name := item["metadata"]["name"]) in fitting:
                enough = item["spec"]["minAvailable"]
                await world.until(f"{name} to run", lambda n=name, e=enough: len(world.seen.pods(n, "Running")) >= e)
    finally:
        for item in queues:
            with contextlib.suppress(ApiError):
                await world.kube.request("DELETE", manifests.path_of(item))
