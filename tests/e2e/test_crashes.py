"""The reconciler dies after each of its writes, and the next one finishes the job."""

import asyncio
import itertools

import pytest

from backstop_sandbox.objects import cohort, job, queue
from backstop_sandbox.proxy import proxying
from tests.e2e.test_job_kinds import replicated
from tests.e2e.world import prioritised

BORROWING = queue("besteffort", 0, reclaim="Never")
PATIENCE = 300
"""Each wait spans several starts of the reconciler."""


class Executioner:
    """Lets a number of writes through, and kills the reconciler before it hears of the last."""

    def __init__(self, box, proxy, account):
        self._box, self._kubeconfig = box, proxy.kubeconfig(account)
        self._dead = asyncio.Event()
        self.allowed, self.then, self.deaths = float("inf"), float("inf"), []
        self.refuses_evictions = False
        proxy.refuses, proxy.wrote = self._refuses, self._wrote

    @staticmethod
    def _counts(request):
        return request.method != "GET" and ("kueue" in request.path or "/default/pods/" in request.path)

    def _refuses(self, request):
        evicts = request.query.get("fieldManager") == "gpu-backstop-evicted"
        return (evicts and self.refuses_evictions) or (self._counts(request) and self.allowed <= 0)

    async def _wrote(self, request):
        if self._counts(request):
            self.allowed -= 1
            if self.allowed == 0:
                await self._box.processes.stop("reconciler")
                self.deaths.append(f"{request.method} {request.path}")
                self._dead.set()

    async def start(self):
        await self._box.start_reconciler(self._kubeconfig)

    async def revive(self):
        while await self._dead.wait():
            self._dead.clear()
            self.allowed = self.then
            await self._box.start_reconciler(self._kubeconfig, wait=False)


@pytest.fixture
async def executioner(world):
    async with proxying(world.box.plane) as proxy:
        found = Executioner(world.box, proxy, await world.account("reconciler"))
        await found.start()
        reviving = asyncio.create_task(found.revive())
        yield found
        reviving.cancel()
    await world.box.start_reconciler()


async def recovers(world):
    before = world.recovery("gang").get("since")
    await world.fail_under("gang")
    await world.until("a new recovery", lambda: world.recovery("gang").get("since") != before, PATIENCE)
    await world.until("its end", lambda: world.recovery("gang")["phase"] == "done" and not world.inactive(), PATIENCE)
    assert world.recovery("gang")["outcome"] == "Recovered"
    await world.runs("gang", 2)
    await world.until("only the hold for the lost node", lambda: len(world.seen.holds()) == 1, PATIENCE)
    await world.finish()


@pytest.mark.parametrize("path", ["NodeFailures", "Deactivated"], ids=["eviction", "fallback"])
async def test_killed_after_each_write_of_a_recovery_with_parking_in_turn(world, executioner, path):
    executioner.refuses_evictions = path == "Deactivated"
    settings = {"recovery": {"maxRequeuesPerHour": 99, "deactivateAfter": "1h" if path == "NodeFailures" else "100ms"}}
    await world.start(*queue("standard", 32, cpu=0), *BORROWING, settings=settings)
    await world.run(job("gang", "standard", pods=2))
    await world.run(*(prioritised(job(f"b{i}", "besteffort"), i) for i in (1, 2)))
    await world.apply(job("waiting", "besteffort"))
    for turn in itertools.count(1):
        await world.until("full nodes", lambda: len(world.seen.pods()) == 4)
        if turn == 2:
            # Our LocalQueue is there from now on, which makes every later recovery one write shorter.
            executioner.deaths.clear()
        executioner.allowed = max(1, turn - 1)
        await recovers(world)
        if len(executioner.deaths) < turn - 1:
            break

    kinds = {(death.split()[0], "earmark" in death, death.endswith("/status")) for death in executioner.deaths}
    assert {("POST", False, False), ("PATCH", False, True), ("PATCH", False, False)} <= kinds
    assert ({("PATCH", True, True), ("DELETE", True, False)} <= kinds) == (path == "Deactivated")
    assert len(executioner.deaths) >= (11 if path == "Deactivated" else 7)
    assert {why for name, why in world.seen.evictions if name == "gang"} == {path}


async def test_killed_after_each_write_of_a_replacement_in_turn(world, executioner):
    await world.start(*queue("standard", 32), *BORROWING, settings={"recovery": {"maxRequeuesPerHour": 99}})
    await world.apply(replicated("StatefulSet", "gang"))
    await world.runs("gang", 2)
    await world.run(*(prioritised(job(f"b{i}", "besteffort"), i) for i in (1, 2)))
    await world.apply(job("waiting", "besteffort"))
    for turn in itertools.count(1):
        await world.until("full nodes", lambda: len(world.seen.pods()) == 4)
        if turn == 2:
            executioner.deaths.clear()
        executioner.allowed, before = max(1, turn - 1), world.uids("gang")
        await recovers(world)
        assert len(world.uids("gang") & before) == 1
        if len(executioner.deaths) < turn - 1:
            break

    assert any(death.endswith("/eviction") for death in executioner.deaths)
    assert len(executioner.deaths) >= 7
    assert len(world.evicted()) == turn


async def test_killed_after_every_write_of_one_recovery_through_a_cohort(world, executioner):
    await world.start(
        cohort("team", 32, 256, parentName="all"),
        *queue("standard", 0, 0, cohort="team"),
        *BORROWING,
        settings={"recovery": {"deactivateAfter": "1h"}},
    )
    await world.run(job("gang", "standard", pods=2))
    await world.run(job("b1", "besteffort"), job("b2", "besteffort"))
    executioner.allowed = executioner.then = 1

    await recovers(world)

    assert len(executioner.deaths) >= 7
    assert len(world.evicted("Preempted")) == 1
