"""How many running borrowers real Volcano evicts for a gang of four nodes that loses one, with a backlog."""

import contextlib
import tempfile
from collections import Counter
from pathlib import Path

from backstop_sandbox import tools, waiting
from bench.common import Row
from tests.support.planner import volcano_objects
from tests.support.sandbox.lending import new_world
from tests.support.sandbox.volcano import SETTINGS, VolcanoWorld, chart

GANG, PATIENCE = 4, 15
SCENES = ((2, True, 10), (4, True, 10), (2, False, 2), (4, False, 2))
"""Running borrowers of a node each, whether the restart has two steps, and trials."""


async def trial(world, borrowers, in_steps):
    await world.with_volcano(volcano_objects.SOUND, in_steps, GANG + borrowers)
    await world.fill(pods=GANG)
    names = [f"b{number + 1}" for number in range(borrowers)]
    for name in (*names[2:], "w1", "w2"):
        await world.submitted(volcano_objects.vcjob(name, "lend"))
        if name in names:
            await world.runs(name, 1)
    gang, running = world.uids("gang"), world.uids(*names)
    await world.fail_under("gang")
    with contextlib.suppress(waiting.WaitError):
        await world.until("the gang", lambda: world.events("Recovered", "gang"), PATIENCE)
    back = len(world.uids("gang") - gang) == GANG
    return f"{'back' if back else 'not back'}, {len(running - world.uids(*names))} evicted"


async def run(options):
    async def install(box):
        await chart(box, kueue=False, volcano=False)

    folder = Path(tempfile.mkdtemp(prefix="bench-volcano-"))
    async with new_world(await tools.install(), folder, VolcanoWorld, SETTINGS, install, False) as world:
        await world.reset()
        for borrowers, in_steps, trials in SCENES:
            found = Counter([await trial(world, borrowers, in_steps) for _ in range(1 if options.smoke else trials)])
            for outcome, count in sorted(found.items()):
                yield Row(
                    f"{borrowers} borrowers, {'two steps' if in_steps else 'one step'}: {outcome}", count, "trials"
                )
