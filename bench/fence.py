"""From the Xid to the taint."""

import asyncio
import json
import statistics
import time

from backstop_core.mirror import Mirror
from bench.common import at_most, figure, percentile, world_for


async def fences(world, node, count):
    """Milliseconds from the line being written to a watch showing the taint."""
    tainted, found = asyncio.Event(), []

    def changed(old, new):
        (tainted.set if new and new["spec"].get("taints") else tainted.clear)()

    watch = Mirror(world.kube, "/api/v1/nodes", json.loads, changed, query={"fieldSelector": f"metadata.name={node}"})
    watching = asyncio.create_task(watch.run())
    for _ in range(count):
        await asyncio.sleep(0.3)
        began = time.monotonic()
        world.box.machines[node].hardware.log("NVRM: Xid (PCI:0000:1a:00): 48, pid=1, name=a, An uncorrectable error")
        async with asyncio.timeout(30):
            await tainted.wait()
        found.append(1000 * (time.monotonic() - began))
        await asyncio.sleep(0.2)
        await world.clear(node)
    watching.cancel()
    return found


async def run(options):
    async with world_for("fence") as world:
        await world.box.add_machines({"fenced": 8})
        latencies = await fences(world, "fenced", 3 if options.smoke else 100)
    yield figure("Xid to taint: median", statistics.median(latencies), "ms")
    yield at_most("Xid to taint: p99", percentile(latencies, 0.99), "ms", 50)
