"""The real agent, as a process under its shipped RBAC."""

import asyncio
import os
import re
import time
from pathlib import Path

import pytest

from backstop_sandbox.hardware import Hardware, write
from backstop_sandbox.objects import job, queue
from backstop_sandbox.observer import condition
from tests.support.sandbox.jobs import on

QUEUES = [*queue("standard", 32), *queue("besteffort", 0)]
RDMA = {"rdma/ib": 1}


def reasons(world, node):
    return sorted(fault.reason for fault in world.record(node).faults)


async def test_a_nic_failure_moves_the_job_that_used_it(world):
    standard = queue("standard", 32)
    standard[0]["spec"]["resourceGroups"][0]["coveredResources"].append("rdma/ib")
    standard[0]["spec"]["resourceGroups"][0]["flavors"][0]["resources"].append({"name": "rdma/ib", "nominalQuota": 9})
    await world.start(*standard)
    await world.run(job("user", "standard", gpus=4, pod={"extra": RDMA}))
    [node] = world.seen.nodes_of("user")
    await world.run(job("neighbour", "standard", gpus=4, pod=on(node)))
    world.box.machines[node].hardware.fail_nic(1)

    await world.until("the job to move", lambda: world.seen.nodes_of("user") not in ([], [node]))
    assert world.seen.node(node)["spec"]["taints"][0]["value"] == "nic"
    assert condition(world.seen.node(node), "NICUnhealthy")["reason"] == "PortDown"
    assert "NIC 0000:2c:00" in await world.told("user", "Requeued")
    world.box.machines[node].hardware.mend()
    await world.until("the fence to lift by itself", lambda: not world.seen.fenced())
    await world.finish()
    assert world.evicted() == ["user"]


async def test_application_xids_and_degraded_gpus_move_nothing(world):
    await world.start(*QUEUES)
    await world.run(job("gang", "standard", pods=4))
    for xid in (13, 31, 43, 109):
        node = await world.fail_under("gang", xid)
    await world.told(node, "GPUDegraded")
    assert reasons(world, node) == ["Xid109"]
    assert not world.seen.fenced()
    await world.finish()
    assert not world.evicted()


async def test_a_contained_error_is_lost_capacity_and_its_job_is_left_alone(world):
    await world.start(*QUEUES, settings={"recovery": {"withdrawnFor": "1h", "trustAllocatable": True}})
    await world.run(job("gang", "standard", gpus=4))
    node = await world.fail_under("gang", 94)
    await world.until("the hold", lambda: world.seen.held() == {"standard": 1})
    assert "offers 7 of 8" in await world.told(node, "GPUDegraded")
    assert not world.seen.fenced()
    await world.finish()
    assert not world.evicted()


async def test_with_nvml_hung_an_xid_is_still_fenced(world):
    await world.start(*QUEUES, settings={"detection": {"probeTimeout": "1h"}})
    await world.run(job("gang", "standard"))
    hardware = world.box.machines[world.seen.nodes_of("gang")[0]].hardware
    hardware.set_gpu(7, {"ecc": "hang"})
    sessions = hardware.nvml / "sessions"
    # The probe that hangs may have begun already, so only its age tells.
    await world.until(
        "a probe to hang", lambda: sessions.read_text() == "1" and time.time() - sessions.stat().st_mtime > 1
    )
    node = await world.fail_under("gang", 119)
    await world.runs("gang", 1)
    assert world.seen.fenced() == {node}
    assert sessions.read_text() == "1"
    await world.finish()


async def test_nvml_events_take_over_when_the_log_is_unreadable(world):
    await world.start(*QUEUES)
    world.tampered.add("gpu-0")
    await world.box.start_agent("gpu-0", "--kmsg=/nonexistent")
    assert "NVML's Xid events" in await world.told("gpu-0", "CannotSee")
    hardware = world.box.machines["gpu-0"].hardware

    def fenced():
        # An event from before the agent listens is lost, as on real hardware.
        hardware.fail_gpu(2, 48)
        return world.seen.fenced()

    await world.until("the fence", fenced)
    assert reasons(world, "gpu-0") == ["Xid48"]


async def test_someone_elses_taint_and_cordon_survive(world):
    await world.start()
    world.tampered.add("gpu-0")
    theirs = {"key": "example.com/maintenance", "effect": "NoSchedule"}
    await world.kube.patch("/api/v1/nodes/gpu-0", {"spec": {"unschedulable": True, "taints": [theirs]}})
    await world.box.fail("gpu-0", 0, 79)
    await world.until("the fence", world.seen.fenced)
    await world.finish(reboot=True)
    spec = world.seen.node("gpu-0")["spec"]
    assert spec["unschedulable"]
    assert theirs in spec["taints"]


@pytest.mark.long
async def test_restarts_lose_no_fault_and_clear_is_for_good(world):
    await world.start()
    await world.box.processes.stop("agent-gpu-0")
    hardware = world.box.machines["gpu-0"].hardware
    hardware.log(f"NVRM: Xid (PCI:{Hardware.gpu_address(0)}): 62, forged by a user", priority=12)
    await world.box.fail("gpu-0", 1, 48)
    await world.box.start_agent("gpu-0")
    await world.until("the fault from while it was down", world.seen.fenced)
    assert reasons(world, "gpu-0") == ["Xid48"]

    await world.box.start_agent("gpu-0")
    await world.box.fail("gpu-0", 2, 109)
    await world.until("the new agent", lambda: reasons(world, "gpu-0") == ["Xid109", "Xid48"])
    assert world.seen.fenced()

    hardware.mend()
    assert "Forgot 0000:2a:00: Xid 48" in await world.cli("clear", "gpu-0")
    await world.box.start_agent("gpu-0")
    await world.box.fail("gpu-0", 3, 109)
    await world.until("the third agent", lambda: world.record("gpu-0").faults)
    assert (reasons(world, "gpu-0"), world.seen.fenced()) == (["Xid109"], set())


async def test_a_fault_logged_after_a_reboot_before_the_agent_starts(world):
    await world.start()
    hardware = world.box.machines["gpu-0"].hardware
    for _ in range(50):
        hardware.log("an ordinary line")
    await world.box.fail("gpu-0", 0, 109)
    await world.until("the cursor to be saved", lambda: world.record("gpu-0").cursor > 50)
    await world.box.processes.stop("agent-gpu-0")
    hardware.boot(uptime=17)
    hardware.log("NVRM: Xid (PCI:0000:8a:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus.")
    hardware.log(
        "NVRM: Xid (PCI:0000:8a:00): 154, GPU recovery action changed from 0x0 (None) to 0x4 (Drain and Reset)"
    )
    hardware.set_gpu(7, {"field.230": None})
    await world.box.start_agent("gpu-0")
    await world.until("the fence", world.seen.fenced)
    assert reasons(world, "gpu-0") == ["DrainAndReset", "GpuLost"]


async def test_fence_device_keeps_the_good_gpus_in_service(world):
    await world.start(*QUEUES, settings={"fence": "device"})
    await world.run(job("gang", "standard", gpus=4, pod=on("gpu-0")))
    await world.fail_under("gang", 48)
    await world.runs("gang", 1)
    assert (world.seen.fenced(), world.evicted()) == (set(), ["gang"])
    await world.until("a hold of one GPU", lambda: world.seen.held() == {"standard": 1})

    machine = world.box.machines["gpu-0"]
    machine.hardware.withdrawn.clear()
    await machine.kubelet.publish()
    await world.until("the fence to return", world.seen.fenced)
    await world.finish()


async def test_soft_signs_wait_for_the_reconciler_and_nothing_is_lost_while_it_is_down(world):
    await world.start(*QUEUES)
    await world.run(job("gang", "standard", pods=2), job("b1", "besteffort"))
    [idle] = world.box.machines.keys() - {pod["spec"]["nodeName"] for pod in world.seen.pods()}
    await world.box.processes.stop("reconciler")
    try:
        world.box.machines[idle].hardware.fail_nic(0)
        await world.told(idle, "NICFailed")
        node = await world.fail_under("gang")
        await world.until("the fence that needs no grant", lambda: world.seen.fenced() == {node})
    finally:
        await world.box.start_reconciler()
    await world.until("the grant", lambda: idle in world.seen.fenced())
    await world.runs("gang", 2)
    await world.finish()


@pytest.mark.long
async def test_nothing_is_lost_while_the_api_server_is_down(world):
    await world.start(*QUEUES)
    await world.run(job("gang", "standard", pods=2), job("b1", "besteffort"), job("b2", "besteffort"))
    machine = world.box.machines[world.seen.nodes_of("gang")[0]]

    async def failed_writes():
        return await world.box.measure('agent_node_writes_total{result="failed"}', f"agent-{machine.kubelet.name}")

    async def tried_twice():
        return await failed_writes() > before + 1

    before = await failed_writes()
    # Only our own services sit it out. The others' watches would come back stale.
    for process in ("kube-scheduler", "kube-controller-manager", "kueue", "kube-apiserver"):
        await world.box.processes.stop(process)
    try:
        machine.hardware.fail_gpu(0, 79)
        await world.until("the agent to try twice", tried_twice)
    finally:
        await world.box.plane.start_api_server(world.kube)
        await world.box.plane.start_scheduler()
        await world.box.plane.start_controllers()
        await world.box.kueue.start({})
    await world.until("the gang to move", lambda: machine.kubelet.name not in world.seen.nodes_of("gang"), 120)
    await world.until("it to run", lambda: len(world.seen.pods("gang")) == 2, 120)
    await world.finish()


async def node_writes(world):
    metrics = (await world.kube.request("GET", "/metrics", accept="text/plain")).decode()
    lines = re.findall(
        r'^apiserver_request_total\{.*resource="nodes".*verb="(?:PATCH|PUT|APPLY)".* (\d+)$', metrics, re.M
    )
    return sum(map(int, lines))


def resident_mib(pid):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


@pytest.mark.long
async def test_a_healthy_node_writes_nothing_and_a_million_xids_write_little(world):
    await world.start()
    world.tampered.add("gpu-0")
    hardware, pid = world.box.machines["gpu-0"].hardware, world.box.processes.pid("agent-gpu-0")

    async def polls(count):
        for _ in range(count):
            write(hardware.nvml / "sessions", "waiting")
            await world.until("a probe", lambda: (hardware.nvml / "sessions").read_text() == "0")

    await polls(5)
    before, memory = await node_writes(world), resident_mib(pid)
    hardware.fail_gpu(0, 13)
    await polls(8)
    assert await node_writes(world) == before

    def flood():
        uptime = hardware.proc.joinpath("uptime").read_text().split(".")[0]
        with open(os.open(hardware.kmsg, os.O_WRONLY), "w") as pipe:
            for n in range(1_000_000):
                text = f"95, pid={n % 29}, name=trainer, Uncontained: FBHUB. RST: Yes, D-RST: No"
                pipe.write(f"4,{10_000 + n},{uptime}000000,-;NVRM: Xid (PCI:0000:1a:00): {text}\n")
            pipe.write(f"4,2000000,{uptime}000000,-;NVRM: Xid (PCI:0000:2a:00): 109, the end\n")

    await asyncio.to_thread(flood)
    await world.until("the last line", lambda: "Xid109" in reasons(world, "gpu-0"))
    assert world.seen.fenced() == {"gpu-0"}
    assert await node_writes(world) - before <= 8
    assert resident_mib(pid) < memory + 10
