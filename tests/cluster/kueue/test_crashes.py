"""A service dies after a write, and the next one finishes the job."""

import pytest

from backstop_core import names
from backstop_sandbox import gpu_operator
from backstop_sandbox.objects import cohort, job, queue
from tests.support.sandbox.executioner import PATIENCE, executing, of_a_recovery
from tests.support.sandbox.jobs import BORROWING, prioritised, replicated
from tests.support.sandbox.repairs import AUTO, as_found, ended, is_back, with_neighbour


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


@pytest.fixture
async def executioner(world):
    async with executing(world) as found:
        yield found


@pytest.mark.parametrize("path", ["NodeFailures", "Deactivated"], ids=["eviction", "fallback"])
@pytest.mark.long
async def test_killed_after_each_write_of_a_recovery_with_parking_in_turn(world, executioner, path):
    executioner.refuses_evictions = path == "Deactivated"
    settings = {"recovery": {"maxRequeuesPerHour": 99, "deactivateAfter": "1h" if path == "NodeFailures" else "100ms"}}
    await world.start(*queue("standard", 32, cpu=0), *BORROWING, settings=settings)
    await world.run(job("gang", "standard", pods=2))
    await world.run(*(prioritised(job(f"b{i}", "besteffort"), i) for i in (1, 2)))
    await world.apply(job("waiting", "besteffort"))
    for _ in executioner.turns():
        await recovers(world)

    kinds = {(death.split()[0], "earmark" in death, death.endswith("/status")) for death in executioner.deaths}
    assert {("POST", False, False), ("PATCH", False, True), ("PATCH", False, False)} <= kinds
    assert ({("PATCH", True, True), ("DELETE", True, False)} <= kinds) == (path == "Deactivated")
    assert len(executioner.deaths) >= (11 if path == "Deactivated" else 7)
    assert {why for name, why in world.seen.evictions if name == "gang"} == {path}


@pytest.mark.long
async def test_killed_after_each_write_of_a_replacement_in_turn(world, executioner):
    await world.start(*queue("standard", 32), *BORROWING, settings={"recovery": {"maxRequeuesPerHour": 99}})
    await world.apply(replicated("StatefulSet", "gang"))
    await world.runs("gang", 2)
    await world.run(*(prioritised(job(f"b{i}", "besteffort"), i) for i in (1, 2)))
    await world.apply(job("waiting", "besteffort"))
    for _ in executioner.turns():
        before = world.uids("gang")
        await recovers(world)
        assert len(world.uids("gang") & before) == 1

    assert any(death.endswith("/eviction") for death in executioner.deaths)
    assert len(executioner.deaths) >= 7
    assert len(world.evicted()) == len(executioner.deaths) + 2


@pytest.mark.long
@pytest.mark.parametrize("of_history_only", [False, True])
async def test_the_history_is_whole_whichever_write_was_the_last(world, of_history_only):
    """Incidents are written beside a recovery's writes, so only a count of their own is sure to stop at each."""

    def counts(request):
        is_other = of_a_recovery(request) or "/nodes/" in request.path
        return "gpuincidents" in request.path or (is_other and not of_history_only)

    await world.start(*queue("standard", 32, cpu=0), *BORROWING, settings={"recovery": {"maxRequeuesPerHour": 99}})
    await world.run(job("gang", "standard", pods=2))
    await world.run(*(prioritised(job(f"b{i}", "besteffort"), i) for i in (1, 2)))
    async with executing(world, counts) as executioner:
        await world.forget_history()
        for _ in executioner.turns():
            await recovers(world)
            await world.until("the incident to end", lambda: ended(world, 1), PATIENCE)
            [incident] = (await world.json("history"))["incidents"]
            found = [fault["xid"] for fault in incident["faults"]], incident["affected"], incident["evicted"]
            assert found == ([79], ["default/gang"], ["default/b1"]), executioner.deaths
            await world.forget_history()

    methods = {death.split()[0] for death in executioner.deaths if "gpuincidents" in death}
    assert methods == {"POST", "PATCH"} if of_history_only else len(executioner.deaths) >= 7


@pytest.mark.parametrize("xid", [79, 119])
@pytest.mark.parametrize("node", [None, "gpu-0"], ids=["the reconciler", "the agent"])
@pytest.mark.long
async def test_a_repair_happens_once_and_under_no_job_whichever_write_was_the_last(world, node, xid):
    await world.start(*queue("standard", 16), nodes=2, settings=AUTO, operator=True)
    machine = world.box.machines["gpu-0"]
    await world.until("the Operator's pods", lambda: len(machine.operands.pods()) == len(gpu_operator.APPS))
    before = as_found(world)
    async with executing(world, lambda request: "/nodes/gpu-0" in request.path, node) as executioner:
        for _ in executioner.turns():
            machine.host.asked.clear()
            await with_neighbour(world, xid)
            await world.until("a repair", lambda: world.repair("gpu-0"), PATIENCE)
            await world.delete("neighbour")
            await world.until("the return", lambda: is_back(world), PATIENCE)
            await world.until("all to be as it was", lambda: as_found(world) == before, PATIENCE)
            assert (machine.host.asked, machine.lost_pods) == (["reboot" if xid == 79 else "reset"], [])
            executioner.allowed = float("inf")
            await world.mend("gpu-0")

    # At the least: three phases and the label, or the fence, two words on the attempt and the fence's end.
    assert len(executioner.deaths) >= 4


@pytest.mark.long
async def test_persistence_mode_is_on_again_if_the_agent_dies_in_a_reset_that_is_then_withdrawn(world):
    await world.start(*queue("standard", 16), nodes=2, settings=AUTO, operator=True)
    machine = world.box.machines["gpu-0"]
    machine.host.behaviours["reset"] = "hangs"
    await world.box.fail("gpu-0", 7, 119)
    await world.until("the reset", lambda: machine.host.asked)
    assert not machine.hardware.is_persistent(7)

    await world.box.processes.stop("agent-gpu-0")
    await world.label("/api/v1/nodes/gpu-0", names.MODE_LABEL, "observe")
    await world.box.start_agent("gpu-0")

    await world.until(
        "the mode", lambda: machine.hardware.is_persistent(7) and not world.record("gpu-0").owed_persistence
    )
    # Their pods return once the taint goes, since no cordon stands in for it in observe mode.
    labels = gpu_operator.LABELS.items()
    await world.until("the Operator's labels", lambda: labels <= world.seen.node("gpu-0")["metadata"]["labels"].items())
