"""Faults that do not come from the agent's own checks, and the label that pauses those."""

import json
import time
from pathlib import Path

import pytest

from backstop_core import names
from backstop_core.api import STRATEGIC
from backstop_core.text import timestamp
from backstop_sandbox.hardware import write
from backstop_sandbox.objects import GPU, job, queue
from backstop_sandbox.observer import condition
from tests.support.sandbox.jobs import on

AMD = "amd.com/gpu"
QUEUES = [*queue("standard", 32), *queue("besteffort", 0)]


def with_amd(*items):
    return json.loads(json.dumps(items).replace(GPU, AMD))


async def set_condition(world, node, kind, status):
    found = {
        "type": kind,
        "status": status,
        "reason": "AMDGPUHardwareError",
        "lastTransitionTime": timestamp(time.time()),
    }
    await world.kube.patch(f"/api/v1/nodes/{node}/status", {"status": {"conditions": [found]}}, STRATEGIC)


def is_back(world, node):
    nodes = world.seen.nodes_of("gang")
    return len(nodes) == 2 and node not in nodes


async def test_a_presets_condition_on_an_amd_node_with_no_agent_ends_in_a_recovered_gang(world):
    await world.start(*with_amd(*QUEUES), settings={"monitors": {"presets": ["amd"]}}, agents=False)
    world.tampered.update(world.box.machines)
    for name, machine in world.box.machines.items():
        machine.kubelet.devices[AMD] = machine.kubelet.devices.pop(GPU)
        gone = {"capacity": {GPU: None}, "allocatable": {GPU: None}}
        await world.kube.patch(f"/api/v1/nodes/{name}/status", {"status": gone})
        await machine.kubelet.publish()
    await world.run(*with_amd(job("gang", "standard", pods=2), job("a", "besteffort"), job("b", "besteffort")))
    node = world.seen.nodes_of("gang")[0]

    await set_condition(world, node, "AMDGPUProblem", "True")
    await world.until("the gang to be back", lambda: is_back(world, node))
    assert "AMDGPUProblem is True" in await world.told("gang", "Requeued")
    assert (world.seen.fenced(), world.evicted()) in (({node}, ["a", "gang"]), ({node}, ["b", "gang"]))
    await set_condition(world, node, "AMDGPUProblem", "False")
    await world.finish()


async def test_fence_moves_the_nodes_jobs_and_lasts_through_a_reboot_until_clear(world):
    await world.start(*QUEUES)
    await world.run(job("gang", "standard", pods=2), job("a", "besteffort"), job("b", "besteffort"))
    node = world.seen.nodes_of("gang")[0]
    assert "is fenced until" in await world.cli("fence", node, "--reason", "NCCL test failed")
    await world.until("the gang to be back", lambda: is_back(world, node))
    assert "NCCL test failed" in await world.told("gang", "Requeued")

    boot = world.record(node).boot_id
    await world.box.repair(node)
    await world.until("the new boot", lambda: world.record(node).boot_id != boot)
    assert ([fault.reason for fault in world.record(node).faults], world.seen.fenced()) == (["Declared"], {node})
    await world.cli("clear", node)
    await world.finish()
    assert len(world.evicted()) == 2


async def test_fence_with_a_gpu_moves_only_that_gpus_job(world):
    await world.start(*QUEUES)
    await world.run(job("holder", "standard", gpus=4))
    [node] = world.seen.nodes_of("holder")
    await world.run(job("neighbour", "standard", gpus=4, pod=on(node)))
    assert "has no GPU of that" in await world.cli("fence", node, "--reason=slow", "--gpu=9", status=2)
    await world.cli("fence", node, "--reason=slow", "--gpu=0")
    await world.until("the job to move", lambda: world.seen.nodes_of("holder") not in ([], [node]))
    [fault] = (await world.json("status", status=1))["faults"]
    assert (fault["index"], fault["serial"], fault["repair"]) == (0, "165000", "service")
    await world.finish()
    assert world.evicted() == ["holder"]


async def test_a_script_fences_a_node_that_has_no_agent(world):
    await world.start(*QUEUES, agents=False)
    await world.run(job("gang", "standard", pods=2))
    node = world.seen.nodes_of("gang")[0]
    await world.kubectl("annotate", "node", node, f"{names.FENCE_ANNOTATION}=NCCL test failed")
    await world.until("the gang to be back", lambda: is_back(world, node))
    await world.cli("clear", node)
    await world.finish()


@pytest.mark.long
async def test_a_paused_label_closes_nvml_and_fences_nothing(world):
    await world.start()
    world.tampered.add("gpu-0")
    hardware = world.box.machines["gpu-0"].hardware

    async def label(value, status):
        await world.kubectl("label", "--overwrite", "node", "gpu-0", f"nvidia.com/gpu.deploy.device-plugin={value}")

        def told():
            return [
                c["status"] for c in world.seen.node("gpu-0")["status"]["conditions"] if c["type"] == "GPUUnhealthy"
            ]

        await world.until(f"the condition to be {status}", lambda: told() == [status])

    def has_nvml():
        agent = world.box.processes.pid("agent-gpu-0")
        return any(path.read_text() for path in Path(f"/proc/{agent}/task").glob("*/children"))

    assert has_nvml()
    await label("paused-for-driver-upgrade", "Unknown")
    assert not has_nvml()
    write(hardware.nvml / "init", "!15")
    # A port's fault takes several polls to show, so NVML has had its turns too.
    hardware.set_port("mlx5_0", {"state": "2: INIT"})
    await world.told("gpu-0", "NICDegraded")
    assert (has_nvml(), world.seen.fenced(), condition(world.seen.node("gpu-0"), "GPUUnhealthy")) == (
        False,
        set(),
        None,
    )
    hardware.mend()
    await label("true", "False")
    assert not await world.events("Fenced")
