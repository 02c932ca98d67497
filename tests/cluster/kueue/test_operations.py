"""Two replicas, settings, metrics, and the way out."""

import asyncio
import json
import os
import signal

import pytest

from backstop_reconciler.cluster.election import LEASE
from backstop_sandbox import manifests, waiting
from backstop_sandbox.objects import cohort, job, queue
from tests.support.sandbox.jobs import prioritised
from tests.support.sandbox.proxy import proxying
from tests.support.sandbox.world import CHART, helm, helm_install

BORROWING = queue("besteffort", 0, reclaim="Never")
SHORT_LEASE = {"reconciler": {"leaseDuration": "3s"}}


async def needs_parking(world, *queues, grace=1, **start):
    await world.start(*(queues or queue("standard", 32, cpu=0)), *BORROWING, **start)
    await world.run(job("gang", "standard", pods=2))
    await world.run(*(prioritised(job(f"b{i}", "besteffort", pod={"grace": grace}), i) for i in (1, 2)))


@pytest.fixture
async def standby(world):
    yield
    await world.box.processes.stop("standby")
    await world.kube.patch(LEASE, {"spec": {"holderIdentity": None}})
    await world.box.start_reconciler()


async def test_the_other_replica_finishes_a_dead_leaders_recovery(world, standby):
    await needs_parking(world, settings=SHORT_LEASE)
    await world.box.start_reconciler(name="standby")
    assert (await world.box.measure("leader"), await world.box.measure("leader", "standby")) == (1, 0)

    await world.fail_under("gang")
    await world.until("the parking", lambda: world.evicted() == ["b1", "gang"])
    await world.box.processes.stop("reconciler")

    await world.told("gang", "Recovered")
    await world.until("the agents to find it", lambda: world.measures("agents_connected", 4, "standby"))
    await world.finish()
    assert world.evicted() == ["b1", "gang"]


async def test_a_leader_that_is_asked_to_stop_gives_up_its_lease(world, standby):
    await world.until("it to lead", lambda: world.measures("leader", 1))

    async def given_up():
        return "holderIdentity" not in (await world.kube.get(LEASE))["spec"]

    os.kill(world.box.processes.pid("reconciler"), signal.SIGTERM)

    await waiting.until("the lease to be free", given_up)


@pytest.mark.long
async def test_a_leader_that_is_cut_off_writes_nothing_once_its_lease_has_ended(world, standby):
    """Only its lease is cut off, so nothing but its own discipline keeps it from writing."""
    await needs_parking(world, settings=SHORT_LEASE)
    writes = []

    async def wrote(request):
        # A review of a scraper's token stores nothing.
        if not request.path.endswith("reviews"):
            writes.append(request.path)

    async with proxying(world.box.plane) as proxy:
        await world.box.start_reconciler(proxy.kubeconfig(await world.account("reconciler")))
        await world.until("it to lead", lambda: world.measures("leader", 1))
        await world.box.start_reconciler(name="standby")
        proxy.refuses = lambda request: "/leases" in request.path
        await world.until("the other to lead", lambda: world.measures("leader", 1, "standby"))
        proxy.wrote = wrote
        assert await world.box.measure("leader") == 0

        await world.fail_under("gang")

        await world.told("gang", "Recovered")
        assert (writes, await world.box.measure("watches_current")) == ([], 1)
        proxy.refuses = lambda request: True
        proxy.cut_watches()
        await world.until("it to notice", lambda: world.measures("watches_current", 0))
        assert await world.box.scrape(path="/healthz") == "ok\n"
        await world.finish()


async def test_a_bad_edit_changes_nothing_even_across_restarts_and_a_good_one_needs_none(world):
    await world.start(settings={"mode": "observe"})
    last_good = world.box.volumes.published / "last-good.yaml"
    await world.until("the good settings to be kept", lambda: "observe" in last_good.read_text())

    await world.box.configure("mode: enforce\ndetection: {polInterval: 1s}")

    assert "did you mean detection.pollInterval?" in await world.told("gpu-backstop", "SettingsRefused")
    await world.box.start_reconciler()
    await world.box.start_agent("gpu-0")
    for process in ("reconciler", "agent-gpu-0", "agent-gpu-1"):
        await world.until("the metric", lambda process=process: world.measures("settings_valid", 0, process))
    await world.box.fail("gpu-0", 0, 79)
    assert "observe mode" in await world.told("gpu-0", "GPUFailed")
    pid = world.box.processes.pid("agent-gpu-0")
    await world.configure({})
    await world.until("the fence", world.seen.fenced)
    assert (pid, await world.box.measure("settings_valid")) == (world.box.processes.pid("agent-gpu-0"), 1)


async def test_metrics_tell_of_a_recovery(world):
    await needs_parking(world, grace=0)
    counters = [
        'evictions_total{cause="failure"}',
        'evictions_total{cause="parked"}',
        'recovery_seconds_count{phase="total"}',
    ]
    before = [await world.box.measure(series) or 0 for series in counters]

    node = await world.fail_under("gang")

    await world.told("gang", "Recovered")
    expected = {
        **{series: value + 1 for series, value in zip(counters, before, strict=True)},
        "fenced_nodes": 1,
        'faults{kind="gpu",severity="failed"}': 1,
        'lost_gpus{flavors="gpu",resource="nvidia.com/gpu"}': 8,
        'held_gpus{queue="standard",resource="nvidia.com/gpu"}': 8,
        "breaker_open": 0,
    }
    assert {series: await world.box.measure(series) for series in expected} == expected
    assert await world.box.measure('agent_faults{kind="gpu",reason="GpuLost",severity="failed"}', f"agent-{node}") == 1
    assert await world.box.scrape(f"agent-{node}", "/healthz") == "ok\n"
    await world.box.processes.stop(f"agent-{node}")
    await world.until("the agent to be missed", lambda: world.measures("agents_missing", 1))
    await world.box.start_agent(node)
    assert all(
        json.loads(line).keys() >= {"event", "level", "timestamp"} for line in world.log(f"agent-{node}").splitlines()
    )


async def test_the_plain_manifests_and_the_charts_options_are_accepted(world):
    applied = await world.kubectl("apply", "--dry-run=server", "--kustomize", CHART.parent)
    assert "daemonset.apps/gpu-backstop-agent" in applied
    options = (
        "reconciler.tlsSecret=own,agent.driverRoot=/opt/nvidia,agent.nodeSelector.pool=gpu,monitoring.dashboard=true"
    )
    (world.folder / "all.yaml").write_text(
        await helm(
            world.box,
            "template",
            "x",
            CHART,
            "--kube-version=1.34.0",
            f"--set={options},settings.mode=observe,renderUninstallHook=true",
        )
    )
    assert "job.batch/gpu-backstop-cleanup" in await world.kubectl(
        "apply", "--dry-run=server", "-f", world.folder / "all.yaml"
    )


async def test_the_first_releases_values_still_apply(world):
    flags = "--kube-version=1.34.0", f"--values={CHART.parents[1] / 'tests/deploy/values-deb8ea0.yaml'}"
    (world.folder / "old.yaml").write_text(await helm(world.box, "template", "x", CHART, *flags))
    applied = await world.kubectl("apply", "--dry-run=server", "-f", world.folder / "old.yaml")
    assert "daemonset.apps/gpu-backstop-agent" in applied


async def test_an_uninstall_in_the_middle_of_a_recovery_leaves_only_the_history(world):
    team = cohort("team", 32, 0, parentName="all"), *queue("standard", 0, 0, cohort="team")
    await needs_parking(world, *team, grace=3, settings={"recovery": {"requeueBy": "deactivation"}})
    await world.apply(job("theirs", "besteffort"))
    await world.waits("theirs")
    await world.kube.patch(manifests.path_of(world.seen.workload("theirs")), {"spec": {"active": False}})
    assert "reconciler reconciler still run" in await world.cli("cleanup", "--wait=0s", status=2)
    failed = await world.fail_under("gang")
    await world.until("the parking", lambda: world.inactive() == ["b1", "gang", "theirs"])
    await world.until("its incident", lambda: world.measures("open_incidents", 1))
    await world.until("that to be written", world.incidents)
    world.tampered |= world.box.machines.keys()
    for process in ("reconciler", *(f"agent-{name}" for name in world.box.machines)):
        await world.box.processes.stop(process)
    assert len(world.seen.holds()) == 2

    try:
        uninstall = asyncio.create_task(helm(world.box, "uninstall", "gpu-backstop"))
        await world.runs("gpu-backstop-cleanup", 1)
        [pod] = world.seen.pods("gpu-backstop-cleanup")
        _, *arguments = pod["spec"]["containers"][0]["command"]
        said = await world.cli(*arguments, f"--kubeconfig={await world.account('cleanup')}")
        await world.box.machines[pod["spec"]["nodeName"]].kubelet.end(pod["metadata"]["uid"], 0)
        await uninstall

        assert [line.split()[0] for line in said.splitlines()] == [
            *["Reactivate"] * 2,
            "Cordon",
            "Untaint",
            *["Delete"] * 5,
            "Done.",
        ]
        assert world.inactive() == ["theirs"]
        assert [name for name in world.box.machines if world.seen.node(name)["spec"].get("unschedulable")] == [failed]
        kinds = "nodes,workloads,clusterqueues,localqueues,clusterroles,validatingadmissionpolicies,secrets,leases,ds"
        left = json.loads(await world.kubectl("get", f"{kinds},configmaps", "--all-namespaces", "-o", "json"))["items"]
        ours = [i["metadata"]["name"] for i in left if "gpu-backstop" in json.dumps(i) or "Unhealthy" in json.dumps(i)]
        assert ours == ["kube-root-ca.crt"]
        assert await world.incidents(), "the history stays"
    finally:
        await helm_install(world.box)
        await world.box.configure(world.settings_text({}))
        await world.box.start_reconciler()
