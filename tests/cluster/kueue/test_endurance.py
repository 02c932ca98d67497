"""The short form of the endurance benchmark."""

import random

import pytest

from bench.endurance import Run


@pytest.mark.long
async def test_faults_and_repairs_under_every_upset(world):
    run = Run(world, random.Random(1))
    async with run.set_up():
        for upset in ("reconciler killed", "agent killed", "streams cut", "watches expired", "Kueue killed", "nothing"):
            await run.fault(upset)
        assert await run.end() == []
    assert run.tally["faults"] == 6
    assert {"gang", "solo"} & {*world.evicted("NodeFailures")}
