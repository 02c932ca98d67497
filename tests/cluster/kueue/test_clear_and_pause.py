"""`clear`, `pause` and `resume`, and commands that must not exit 0 when they could not do their work."""

import pytest

from backstop_core import names
from backstop_sandbox.objects import job, queue
from tests.support.sandbox.roles import BORROWING

QUEUES = [*queue("standard", 32), *BORROWING]
NODE = "gpu-0"


def reasons(world):
    return sorted(fault.reason for fault in world.record(NODE).faults)


async def test_clear_ends_a_declared_fault_and_keeps_the_port_that_went_down_meanwhile(world):
    await world.start()
    await world.cli("fence", NODE, "--reason=fan swap")
    world.box.machines[NODE].hardware.fail_nic(0)
    await world.until("the port's fault", lambda: sum(fault.fences for fault in world.record(NODE).faults) == 2)

    said = await world.cli("clear", NODE, status=1)

    assert [line.split()[0] for line in said.splitlines()[:2]] == ["Ended", "Remains"]
    assert "--force" in await world.cli("clear", NODE, status=1)
    await world.until("the watch", lambda: world.record(NODE).cleared_at)
    assert (reasons(world), world.seen.fenced()) == (["PortDown"], {NODE})
    assert "is cleared" in await world.cli("clear", NODE, "--force")
    await world.until("the fence to lift", lambda: not world.seen.fenced())
    await world.mend(NODE)


async def test_clear_ends_a_drill_and_keeps_the_xid_that_came_meanwhile(world):
    await world.start()
    await world.cli("drill", NODE, "--confirm")
    await world.box.fail(NODE, 3, 119)
    await world.until("the Xid", lambda: "Xid119" in reasons(world))

    assert "Remains" in await world.cli("clear", NODE, status=1)

    await world.until("the drill to end", lambda: "Drill" not in reasons(world))
    assert ("Xid119" in reasons(world), world.seen.fenced()) == (True, {NODE})
    await world.finish()


async def test_a_pause_stops_both_services_whatever_a_label_says_and_outlasts_their_restart(world):
    await world.start(*QUEUES)
    await world.run(job("gang", "standard", pods=2), job("b1", "besteffort"), job("b2", "besteffort"))
    node = world.seen.nodes_of("gang")[0]
    await world.label(f"/api/v1/nodes/{node}", names.MODE_LABEL, "enforce")

    assert "Paused" in await world.cli("pause")
    await world.box.start_reconciler()
    await world.box.start_agent(node)
    await world.fail_under("gang")

    await world.told("gang", "WouldRequeue")
    assert (world.seen.fenced(), world.seen.holds(), world.evicted()) == (set(), [], [])
    assert ("PAUSED" in await world.cli("status", status=1), await world.box.measure("paused")) == (True, 1)
    assert "is paused" in await world.cli("fence", world.seen.nodes_of("gang")[1], "--reason=x", status=1)
    await world.cli("clear", world.seen.nodes_of("gang")[1])

    await world.cli("resume")
    await world.runs("gang", 2)
    await world.until("the hold", world.seen.holds)
    await world.cli("pause", "--free-holds")
    await world.until("the hold to go", lambda: not world.seen.holds())
    assert world.seen.fenced() == {node}
    await world.cli("resume")
    await world.finish()


@pytest.mark.long
async def test_declared_faults_do_not_open_the_breaker_and_resume_closes_it(world):
    await world.start(*QUEUES, settings={"breaker": {"nodes": 1}}, nodes=6)
    await world.run(job("gang", "standard"))
    [home], idle = world.seen.nodes_of("gang"), sorted(world.box.machines.keys() - set(world.seen.nodes_of("gang")))
    for node in idle[:2]:
        await world.cli("fence", node, "--reason=rack maintenance")
    await world.box.fail(idle[2], 0, 79)
    await world.until("the fence", lambda: idle[2] in world.seen.fenced())
    assert not (await world.json("status", status=1))["breaker"]["open"]

    await world.fail_under("gang")
    await world.told("gang", "BreakerOpen")
    assert "the breaker is open" in await world.cli("fence", idle[3], "--reason=x", status=1)

    assert "The breaker is closed" in await world.cli("resume")
    await world.runs("gang", 1)
    assert world.seen.nodes_of("gang") == [idle[4]]
    assert (home in world.seen.fenced(), await world.box.measure("breaker_open")) == (True, 0)
    await world.finish()


async def test_status_exits_1_where_no_agent_watches(world):
    await world.start(agents=False)
    assert "no agent has reported" in await world.cli("status", status=1)
