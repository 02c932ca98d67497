"""One agent and its child, with 8 GPUs and 8 ports, at the default settings."""

import asyncio
from pathlib import Path

from backstop_sandbox.objects import flavor, job, queue
from bench.common import at_most, cpu_seconds, figure, memory_mib, world_for

WARM_UP, SECONDS, SCRAPE_EVERY = 15, 120, 30
NVLINKS = 18


async def run(options):
    async with world_for("agent") as world:
        await world.box.add_machines({"gpu-0": 8}, nics=8)
        for index in range(8):
            world.box.machines["gpu-0"].hardware.set_gpu(index, {f"nvlink.{link}": 1 for link in range(NVLINKS)})
        await world.apply(flavor(), *queue("q", 8))
        await world.run(*(job(f"job-{index}", "q", gpus=2) for index in range(4)))
        await world.until("the links", lambda: world.record("gpu-0").inventory.gpus[-1].nvlinks == NVLINKS, 90)
        await asyncio.sleep(WARM_UP)
        parent = world.box.processes.pid("agent-gpu-0")
        children = (task.joinpath("children").read_text().split() for task in Path(f"/proc/{parent}/task").iterdir())
        pids = [parent, *(int(pid) for found in children for pid in found)]
        assert (len(pids), len(world.record("gpu-0").inventory.ports)) == (2, 8)
        before = list(map(cpu_seconds, pids))
        for _ in range(SECONDS // SCRAPE_EVERY):
            assert await world.box.measure("agent_connected", "agent-gpu-0")
            await asyncio.sleep(SCRAPE_EVERY)
        used = [100 * (cpu_seconds(pid) - start) / SECONDS for pid, start in zip(pids, before, strict=True)]
        yield at_most("CPU", sum(used), "% of a core", 0.5)
        yield figure("of which the child, with the simulated library", used[1], "% of a core")
        yield at_most("peak resident memory, summed", sum(memory_mib(pid, "VmHWM") for pid in pids), "MiB", 100)
