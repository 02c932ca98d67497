"""`doctor`, `status` and `explain` on a cluster in trouble."""

import asyncio
import os
import signal
import time
from datetime import datetime

import pytest

from backstop_core import names
from backstop_reconciler.cluster import election
from backstop_sandbox import manifests
from backstop_sandbox.objects import QUEUE_LABEL, job, pod_spec, queue
from backstop_sandbox.observer import condition
from backstop_sandbox.sandbox import PROGRAM
from tests.support.objects import bound
from tests.support.sandbox.jobs import on

BORROWING = [*queue("standard", 32), *queue("besteffort", 0)]
FAILS = {"rules": [{"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [0]}}]}


def codes(report):
    return {finding["code"] for finding in report["findings"]}


async def test_a_gang_with_no_room_is_foreseen_and_then_reported(world):
    await world.start(*queue("a", 16), *queue("b", 16))
    await world.run(job("gang", "a", pods=2), job("other", "b", pods=2))
    assert codes(await world.json("doctor", status=1)) == {"would-not-come-back"}

    node = await world.fail_under("gang")
    await world.told("gang", "Requeued")
    await world.until("its quota to go", lambda: "admission" not in world.seen.workload("gang")["status"])
    report = await world.json("doctor", status=1)
    [stuck] = [finding for finding in report["findings"] if finding["code"] == "recovery-stuck"]
    assert "job-gang" in stuck["object"]
    assert "held by gpu-backstop" in report["pending"][0]["reasons"][0]
    assert [g["outcome"] for g in report["guarantees"] if g["queue"] == "a"] == ["waits"]
    assert f"lost on {node}" in await world.cli("status", status=1)
    await world.finish()


@pytest.mark.long
async def test_the_stories_of_a_node_and_of_the_borrower_that_paid(world):
    await world.start(*BORROWING, settings={"detection": {"clearAfter": "1h"}})
    await world.run(job("gang", "standard", pods=2), job("borrower", "besteffort", pods=2))
    node = await world.fail_under("gang")
    await world.told("gang", "Recovered")

    paid = (await world.json("explain", "borrower"))["evictedFor"]
    assert ("job-gang" in paid["workload"], "Xid 79" in paid["cause"]) == (True, True)
    assert "Xid 79" in await world.told("borrower", "PreemptedForRecovery")
    ticket, uuid = await world.cli("explain", node), world.box.machines[node].hardware.uuids[0]
    for fact in (uuid, "165000", "Simulated H100", "570.0.0", "NVRM: Xid (PCI:0000:1a:00): 79", "job-gang", "reboot"):
        assert fact in ticket

    assert "Remains 0000:1a:00" in await world.cli("clear", node, status=1)
    await world.cli("clear", node, "--force")
    await world.until("the fault to return", lambda: world.record(node).faults)
    assert [(fault.device, fault.uuid) for fault in world.record(node).faults] == [("0000:1a:00", uuid)]

    await world.box.repair(node)
    await world.until("the repair to show", lambda: any(fault.ends_at for fault in world.record(node).faults))
    assert "Repaired; returns in 3" in await world.cli("status", status=1)
    await world.finish()


async def test_a_job_that_is_left_on_its_failed_gpu_and_a_node_that_is_ignored(world):
    await world.start(*BORROWING)
    world.tampered.add("gpu-0")
    await world.run(job("fragile", "standard", pod=on("gpu-0"), podFailurePolicy=FAILS))
    await world.fail_under("fragile")
    await world.told("fragile", "WouldNotSurvive")
    assert "job-left-hanging" in codes(await world.json("doctor", status=1))
    assert [pod["failedDevice"] for pod in (await world.json("explain", "fragile"))["pods"]] == ["0000:1a:00"]

    await world.kubectl("label", "node", "gpu-0", f"{names.IGNORE_LABEL}=true")
    assert "still faulty" in await world.told("gpu-0", "FaultIgnored")
    assert "never fenced: gpu-0" in await world.cli("status", status=1)


async def test_a_drained_node_is_no_reason_to_cut_quota(world):
    await world.start(*BORROWING)
    await world.cordon("gpu-0")
    [finding] = (await world.json("doctor", status=1))["findings"]
    assert ("lostNodes: [Cordoned]" in finding["fix"], finding["patches"]) == (True, [])


@pytest.mark.long
async def test_both_commands_say_when_no_reconciler_leads(world):
    await world.start(*BORROWING, settings={"reconciler": {"leaseDuration": "3s"}})
    assert (await world.json("status"))["leader"] == "reconciler"

    async def is_stale():
        spec = (await world.kube.get(election.LEASE))["spec"]
        return time.time() - datetime.fromisoformat(spec["renewTime"]).timestamp() > spec["leaseDurationSeconds"] + 7

    os.kill(pid := world.box.processes.pid("reconciler"), signal.SIGSTOP)
    try:
        await world.until("the Lease to go stale", is_stale, 60)
        assert "Leader: NONE" in await world.cli("status", status=1)
        assert codes(await world.json("doctor", status=1)) == {"reconciler-missing"}
    finally:
        os.kill(pid, signal.SIGCONT)
        await world.box.start_reconciler()


async def test_a_user_with_rights_in_one_namespace_and_then_with_the_reader_role(world):
    await world.start(*BORROWING)
    await world.run(job("gang", "standard", pods=2))
    await world.fail_under("gang")
    await world.told("gang", "Recovered")
    account = {"name": "gpu-backstop-user", "namespace": names.NAMESPACE}
    here, everywhere = bound("RoleBinding", "gpu-backstop-reader"), bound("ClusterRoleBinding", "gpu-backstop-reader")
    await world.apply({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": account}, here)
    user = f"--kubeconfig={await world.account('user')}"

    story = await world.json("explain", "gang", user, "-n", "default")
    assert (story["recovery"]["outcome"], len(story["pods"]), "/api/v1/nodes" in story["notRead"]) == (
        "Recovered",
        2,
        True,
    )
    status = await world.cli("status", user, "-n", "default")
    assert all(words in status for words in ("Breaker: unknown", "You may not read", "job-gang"))
    assert codes(await world.json("doctor", user, "-n", "default")) == {"not-checked"}

    await world.apply(everywhere)
    try:
        assert (await world.json("explain", "gang", user, "-n", "default"))["guaranteedBy"] == "standard"
    finally:
        await world.kube.request("DELETE", manifests.path_of(everywhere))
    await world.finish()


async def test_a_pending_pod_group_gets_one_answer_and_a_recovery_counts_once(world):
    await world.start(*BORROWING)
    series = 'recoveries_total{outcome="Recovered"}'
    before = await world.box.measure(series)
    await world.run(job("gang", "standard", gpus=1))
    await world.fail_under("gang")
    await world.told("gang", "Recovered")
    await world.until("the count", lambda: world.measures(series, before + 1))
    await world.finish()

    metadata = {"name": "member", "namespace": "default"}
    metadata["labels"] = {QUEUE_LABEL: "standard", "kueue.x-k8s.io/pod-group-name": "group"}
    metadata["annotations"] = {"kueue.x-k8s.io/pod-group-total-count": "1"}
    await world.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod_spec(**on("absent"))})

    def is_admitted():
        return any(
            w["metadata"]["name"] == "group" and condition(w, "Admitted") for w in world.seen.workloads.items.values()
        )

    await world.until("its admission", is_admitted)
    report = await world.json("doctor", status=1)
    assert ("would-not-survive" in codes(report), [g["outcome"] for g in report["guarantees"]]) == (
        True,
        ["left-alone"],
    )


async def test_status_watch_shows_each_change_until_it_is_ended(world):
    await world.start(nodes=2)
    command = [*PROGRAM, "status", "--watch", f"--kubeconfig={world.box.plane.kubeconfig}"]
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        async with asyncio.timeout(60):
            assert b"Each mark is one node" in await process.stdout.readuntil(b"gpu-0 to gpu-1")
            await world.cordon("gpu-1")
            await process.stdout.readuntil(b"Not ready or cordoned: gpu-1")
    finally:
        process.terminate()
    assert await process.wait() == 128 + signal.SIGTERM
