"""One bad link: the Xid of the GPU that has it, those of its peers, and the counters that warn of it."""

import pytest

from backstop_agent import health
from backstop_agent.nvidia.nvml_child import RESCAN_EVERY
from backstop_agent.readings import Allocation
from backstop_core.faults import Gpu, Inventory
from backstop_sandbox.hardware import XID_TEXT, Hardware
from tests.support.agent.rig import Rig

A = Hardware.gpu_address
RECOVERIES, RECEIVE_ERRORS = "field.215.2", "field.208.2"


def line(status, unit="RLW_SRC_TRACK", word="Nonfatal", name="python"):
    text = f"{unit} {word} XC1 i0 Link 10 (0x04082907 {status:#010x} 0x00000000 0x00000000 0x00000000 0x00000000)"
    return f"NVRM: Xid (PCI:{A(0)}): 145, pid=7, name={name}, {text}"


@pytest.mark.parametrize(
    ("message", "kills", "fence"),
    [
        (line(0x4), True, None),
        (line(0x8), True, None),
        (line(0x2), False, None),
        (line(0x8, unit="RLW_RXPIPE"), False, None),
        (line(0x2, name=XID_TEXT[145]), False, None),
        (line(0x1, word="Fatal"), False, "gpu"),
        (f"NVRM: Xid (PCI:{A(0)}): 149, {XID_TEXT[149]}", False, "gpu"),
    ],
)
def test_lost_packets_kill_the_program_and_only_a_fatal_error_fences(message, kills, fence):
    rig = Rig()
    rig.log(message)
    assert ([fault.kills for fault in rig.health.faults], rig.fence) == ([kills], fence)


def test_a_peer_is_fenced_if_its_own_driver_asks_for_a_reset():
    rig = Rig()
    rig.log(line(0x8), f"NVRM: Xid (PCI:{A(0)}): 154, {XID_TEXT[154]}")
    assert rig.fence == "gpu"


def test_the_operator_can_rate_the_xid_as_harmless():
    rig = Rig(xids={145: "info"})
    rig.log(line(0x8))
    assert not rig.health.faults[0].kills


def test_a_crash_is_dated_by_its_latest_line_and_a_burst_counts_once():
    rig, dates = Rig(), []
    began = rig.now
    rig.log(line(0x2))
    for after, age in ((0, 600), (0, 0), (1, 0), (60, 0)):
        rig.now += after
        rig.log(line(0x8), age=age)
        dates += [fault.since - began for fault in rig.health.faults if fault.kills]
    assert dates == [-600, 0, 0, 61]


@pytest.mark.parametrize("second", [line(0x8), f"NVRM: Xid (PCI:{A(0)}): 79, {XID_TEXT[79]}"], ids=["crash", "failure"])
def test_the_pod_of_an_earlier_crash_is_not_named_for_the_next_fault(second):
    rig = Rig()
    rig.health = rig.health.with_record(inventory=Inventory((Gpu(A(0), "GPU-a"), Gpu(A(1), "GPU-b"))))

    def poll(**held):
        pods = {f"ns/{pod}": frozenset({("nvidia.com/gpu", gpu)}) for pod, gpu in held.items()}
        rig.health = health.on_pods(rig.health, Allocation(pods, None), rig.now, rig.settings)
        rig.now += 300

    rig.log(line(0x8))
    poll(first="GPU-a")
    for _ in range(2):
        poll(first="GPU-b", later="GPU-a")
    rig.log(second)
    poll(first="GPU-b", later="GPU-a")
    assert [holder.pod for holder in rig.health.record.holders[A(0)]] == ["ns/later"]


async def play(rig, field, values):
    """The counter has each value for a minute and a little."""
    for value in values:
        rig.hardware.set_gpu(1, {field: value})
        await rig.probe(RESCAN_EVERY)
        rig.now += 5


@pytest.mark.parametrize(("field", "name"), [(RECOVERIES, "recoveries"), (RECEIVE_ERRORS, "receive errors")])
async def test_a_link_whose_counter_keeps_rising_is_named(hardware, prober, field, name):
    rig = Rig(hardware, prober)
    await play(rig, field, [502, 503, 503, 504])
    assert rig.faults == []
    await play(rig, field, [505])
    assert (rig.faults, rig.fence) == ([(A(1), "degraded", "NvLinkUnstable")], None)
    assert rig.health.faults[0].message == f"NVLink counters keep rising: {name} on link 2"


async def test_an_old_total_one_burst_and_a_reset_say_nothing(hardware, prober):
    rig = Rig(hardware, prober)
    await play(rig, RECOVERIES, [505, 505, 9000, 9000, 0])
    assert rig.faults == []
