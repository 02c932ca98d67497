"""The reconciler dies after every one of its writes. tests/long has each write in turn."""

from backstop_sandbox.objects import cohort, job, queue
from tests.e2e.executioner import PATIENCE, executing

BORROWING = queue("besteffort", 0, reclaim="Never")


async def recovers(world):
    before = world.recovery("gang").get("since")
    await world.fail_under("gang")
    await world.until("a new recovery", lambda: world.recovery("gang").get("since") != before, PATIENCE)
    await world.until("its end", lambda: world.recovery("gang")["phase"] == "done" and not world.inactive(), PATIENCE)
    assert world.recovery("gang")["outcome"] == "Recovered"
    await world.runs("gang", 2)
    await world.until("only the hold for the lost node", lambda: len(world.seen.holds()) == 1, PATIENCE)
    await world.finish()
    await world.until("full nodes", lambda: len(world.seen.pods()) == 4, PATIENCE)


async def test_killed_after_every_write_of_one_recovery_through_a_cohort(world):
    await world.start(
        cohort("team", 32, 256, parentName="all"),
        *queue("standard", 0, 0, cohort="team"),
        *BORROWING,
        settings={"recovery": {"deactivateAfter": "1h"}},
    )
    await world.run(job("gang", "standard", pods=2))
    await world.run(job("b1", "besteffort"), job("b2", "besteffort"))

    async with executing(world) as executioner:
        executioner.allowed = executioner.then = 1
        await recovers(world)

    assert len(executioner.deaths) >= 7
    assert (len(world.evicted("Preempted")), world.evicted("NodeFailures")) == (1, ["gang"])
