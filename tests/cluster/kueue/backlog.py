"""One recovery while new borrowers arrive. `make soak-backlog` runs many."""

import argparse
import asyncio
import itertools
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from backstop_sandbox import tools
from backstop_sandbox.objects import job, queue
from tests.support.sandbox.lending import new_world

ARRIVAL_SECONDS = 0.1
SCENES = {
    "Kueue preempts": {"cpu": 256, "borrowers": [1, 1]},
    "we park": {"cpu": 0, "borrowers": [1, 1]},
    "the borrower is larger than the loss": {"cpu": 256, "borrowers": [2]},
}
"""The owner's CPU quota, and each borrower's nodes."""


def admitted_since(world, count):
    ours = ("hold-", "earmark-", "kept-")
    return [name for name in world.seen.reservations[count:] if not name.startswith(ours)]


async def admitted_ahead(world, scene, max_unseen=math.inf):
    """The jobs that got quota between the fault and the gang's own readmission.

    Arrivals pause while `max_unseen` Jobs still have no Workload. On a machine where Kueue cannot keep up with them,
    its work queue would otherwise grow without end, and the gang's restart would wait in that queue.
    """
    await world.start(*queue("standard", 32, cpu=SCENES[scene]["cpu"]), *queue("besteffort", 0, reclaim="Never"))
    await world.run(job("gang", "standard", pods=2))
    await world.run(*(job(f"b{i}", "besteffort", pods) for i, pods in enumerate(SCENES[scene]["borrowers"])))
    before = len(world.seen.reservations)

    async def arrive():
        number = 0
        while "gang" not in admitted_since(world, before):
            if number < max_unseen or world.seen.workload(f"new-{number - max_unseen}"):
                # Sizes differ, since Kueue passes over a job that is like one which it has just refused.
                size = {"gpus": (8, 4, 2, 1)[number % 4], "pod": {"cpu": f"{1000 + number}m"}}
                tasks.create_task(world.apply(job(f"new-{number}", "besteffort", **size)))
                number += 1
            await asyncio.sleep(ARRIVAL_SECONDS)

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(arrive())
        await world.waits("new-2")
        await world.fail_under("gang")
        await world.until("the eviction", lambda: "gang" in world.evicted())
        await world.runs("gang", 2)
        await world.until("its readmission", lambda: "gang" in admitted_since(world, before))
    admitted = admitted_since(world, before)
    return admitted[: admitted.index("gang")]


async def soak(version, recoveries):
    """The second half runs with every core kept busy. Returns how many recoveries the backlog won."""
    folder, lost, loops = Path(tempfile.mkdtemp(prefix="backlog-")), 0, []
    async with new_world(await tools.install(kueue_version=version), folder) as world:
        try:
            for number, scene in zip(range(recoveries), itertools.cycle(SCENES)):
                if number == recoveries // 2:
                    loops = [
                        subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(os.cpu_count())
                    ]
                await world.reset()
                lost += bool(ahead := await admitted_ahead(world, scene))
                print(f"Kueue {version}, {number + 1} of {recoveries}, {scene}: ahead of the gang: {ahead}", flush=True)
        finally:
            for loop in loops:
                loop.kill()
        world.check_log()
    print(f"Kueue {version}: the backlog won {lost} of {recoveries}. The logs are in {folder}")
    return lost


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recoveries", type=int, default=50)
    parser.add_argument("versions", nargs="*", default=tools.KUEUE_VERSIONS)
    options = parser.parse_args()
    sys.exit(sum(asyncio.run(soak(version, options.recoveries)) for version in options.versions) > 0)
