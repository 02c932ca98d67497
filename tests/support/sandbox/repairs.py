"""Steps that the scenarios with a repair share."""

from backstop_sandbox.objects import job
from tests.support.sandbox.jobs import on

AUTO = {"repair": {"mode": "auto", "startAfter": "0s"}}
NODE = "gpu-0"


async def with_neighbour(world, xid):
    """It has GPUs 0 and 1."""
    await world.run(job("neighbour", "standard", gpus=2, pod=on(NODE)))
    await world.box.fail(NODE, 7, xid)


def is_back(world):
    record = world.repair(NODE)
    return record and record.phase == "returned" and not (world.seen.fenced() or world.seen.holds())


async def needs_a_person(world):
    await world.until("it to need a person", lambda: (record := world.repair(NODE)) and record.phase == "needs-person")
    assert world.seen.fenced() == {NODE}
    return world.repair(NODE).why


async def ended(world, count):
    return ["endedAt" in incident for incident in await world.incidents()] == [True] * count
