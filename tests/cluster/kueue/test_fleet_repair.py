import pytest

from backstop_sandbox.objects import queue
from tests.support.sandbox.repairs import NODE, needs_a_person

pytestmark = pytest.mark.long


async def test_twenty_nodes_that_fail_at_once_cause_no_reboot(world):
    await world.start(*queue("standard", 160), nodes=20, settings={"repair": {"mode": "auto", "maxWait": "20s"}})

    for name in world.box.machines:
        await world.box.fail(name, 0, 79)

    def all_gave_up():
        return all((record := world.repair(name)) and record.phase == "needs-person" for name in world.box.machines)

    await world.until("every wait to pass its deadline", all_gave_up, 120)
    assert "the breaker is open" in world.repair("gpu-0").why
    assert [machine.host.asked for machine in world.box.machines.values()] == [[]] * 20
    await world.configure({})


async def test_a_reboot_that_never_comes_is_not_asked_for_twice(world):
    await world.start(settings={"repair": {"mode": "auto", "startAfter": "0s", "timeout": "10s"}})
    host = world.box.machines[NODE].host
    host.behaviours["reboot"] = "hangs"

    await world.box.fail(NODE, 0, 79)

    assert "it was not done within 10s" in await needs_a_person(world)
    assert host.asked == ["reboot"]
