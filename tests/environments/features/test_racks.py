"""Two NVLink racks, on real Kueue and under the real scheduler's DRA plugin."""

import asyncio

import pytest

from backstop_sandbox import racks
from backstop_sandbox.hardware import XID_TEXT
from tests.simulation.racks import Racks, Tenant
from tests.support.sandbox.racks import fill, forecast

RACK_OF = {f"gpu-{number}": "ab"[number // 4] for number in range(8)}
FIRST, SECOND = sorted(RACK_OF)[:4], sorted(RACK_OF)[4:]


async def lend_the_rest(world, tie, has_channels=True, together=3):
    gang = (*FIRST[:together], *(SECOND[:together] if tie == "slices" else ()))
    others = tuple(Tenant(f"b{node[-1]}", (node,)) for node in RACK_OF if node not in gang)
    await fill(world, Racks(0, RACK_OF, tie, has_channels, gang, others, "one"))
    return len(gang)


async def let_the_program_start(world):
    """No program crashes within 3 s of its pod being bound."""
    for _ in range(4):
        await world.next_second()


def log_lost_packets(world, node, gpus=range(racks.NODE_GPUS)):
    hardware = world.box.machines[node].hardware
    for gpu in gpus:
        hardware.log(f"NVRM: Xid (PCI:{hardware.gpu_address(gpu)}): 145, {XID_TEXT[145]}")


async def restarted(world, pods, old):
    await world.until("the gang's new pods", lambda: len(world.uids("gang") - old) == pods, 40)


@pytest.mark.parametrize(
    ("tie", "has_channels"), [("topology", False), ("slices", False), ("topology", True), ("affinity", True)]
)
async def test_a_lost_node_costs_the_one_borrower_that_was_forecast(world, tie, has_channels):
    pods = await lend_the_rest(world, tie, has_channels)
    assert await forecast(world, "gpu-0") == (True, ["b3"])
    report = await world.json("doctor")
    assert "b3" in report["guarantees"][0]["victims"][0]
    assert "with 1 spare: 0 idle and 1 lent" in str(report["findings"])

    await world.fail_under("gang")

    await world.runs("gang", pods)
    assert world.evicted() == ["b3", "gang"]
    claims = (await world.kube.get("/apis/resource.k8s.io/v1/resourceclaims"))["items"]
    assert sum("allocation" in claim.get("status", {}) for claim in claims) == pods * has_channels
    await world.finish()


async def test_one_bad_link_fences_one_node_although_every_gpu_of_the_job_logs_an_xid(world):
    await lend_the_rest(world, "topology")
    await let_the_program_start(world)
    old = world.uids("gang")

    await world.box.fail("gpu-1", xid=149)
    for node in FIRST[:3]:
        log_lost_packets(world, node, range(node == "gpu-1", racks.NODE_GPUS))

    await restarted(world, 3, old)
    assert (world.seen.fenced(), world.evicted()) == ({"gpu-1"}, ["b3", "gang"])
    assert await world.events("BreakerOpened") == []
    await world.finish()


async def test_the_same_where_the_device_plugin_withdraws_the_peers_gpus_too(world):
    await lend_the_rest(world, "topology")
    await let_the_program_start(world)

    await world.box.fail("gpu-1", xid=149)
    await asyncio.gather(*(world.box.fail(node, gpu=None, xid=145) for node in ("gpu-0", "gpu-2")))

    await world.runs("gang", 3)
    assert world.seen.fenced() == {"gpu-1"}
    assert set(world.seen.nodes_of("gang")) < set(SECOND)
    assert await world.events("BreakerOpened") == []
    await world.finish()


async def test_lost_packets_alone_restart_the_job_where_it_was(world):
    await lend_the_rest(world, "topology")
    await let_the_program_start(world)
    old = world.uids("gang")

    for node in FIRST[:3]:
        log_lost_packets(world, node)

    await restarted(world, 3, old)
    assert "An NVLink error crashed the program" in await world.told("gang", "Requeued")
    await world.told("gang", "Recovered")
    assert (world.seen.fenced(), world.evicted()) == (set(), ["gang"])
    await world.finish()


async def test_a_fault_under_a_whole_rack_moves_the_gang_to_the_other(world):
    await lend_the_rest(world, "topology")
    selected = await world.json("drill", "-l", f"{racks.CLIQUE}={racks.clique('a')}")
    assert selected["nodes"] == FIRST

    await asyncio.gather(*(world.box.fail(node, gpu=None, xid=149) for node in FIRST))

    await world.runs("gang", 3)
    assert set(world.seen.nodes_of("gang")) < set(SECOND)
    assert len({"b4", "b5", "b6", "b7"}.intersection(world.evicted())) == 3
    assert await world.events("BreakerOpened") == []

    async def are_linked():
        found = [incident for incident in await world.incidents() if "endedAt" not in incident]
        return [len(incident.get("together", ())) >= 3 for incident in found] == [True] * 4

    await world.until("incidents that name each other", are_linked)
    assert f"in domain {racks.clique('a')}" in " ".join((await world.cli("history")).split())
    await world.finish()


async def test_a_real_drill_of_two_nodes(world):
    await lend_the_rest(world, "topology", together=2)

    await world.cli("drill", "gpu-0", "gpu-1", "--confirm")

    await world.until("the gang to move", lambda: len(set(world.seen.nodes_of("gang")) - {"gpu-0", "gpu-1"}) == 2, 40)
    assert (world.seen.fenced(), world.evicted().count("gang")) == ({"gpu-0", "gpu-1"}, 1)
    await world.finish()
