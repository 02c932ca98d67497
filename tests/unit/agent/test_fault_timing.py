"""Faults that are easy to miss or to misjudge: by their time, their number, or their company."""

import asyncio
import time

import pytest

from backstop_agent import health
from backstop_agent.monitor import Monitor, Paths
from backstop_agent.node import patch as node_patch
from backstop_agent.readings import Allocation, GpuReading, Probe
from backstop_core import faults, names
from backstop_core.settings_file import LiveSettings
from backstop_sandbox import waiting
from backstop_sandbox.hardware import Hardware, write
from tests.support.agent.rig import NODE, Rig

A = Hardware.gpu_address
PROBE = Probe(tuple(GpuReading(A(index), f"GPU-{index}", index=index) for index in range(8)))
HARMLESS = [37, 38, 44, 66, 67, 106, 107, 141, 152, 153, 8, 11, 25, 39, 40, 41, 60, 70, 71, 72, 75, 76, 77, 80]
HARMLESS += [*range(82, 87), 88, 89, *range(96, 106), *range(126, 136), 139]


def xid(number, index=0, text="x"):
    return f"NVRM: Xid (PCI:{A(index)}): {number}, {text}"


def sxid(switch, code):
    return f"nvidia-nvswitch{switch}: SXid (PCI:0000:c{switch}:00.0): {code}, Fatal, Link 1 error"


def with_record(record):
    return node_patch.Node(node_patch.Meta("test", annotations={names.HEALTH_ANNOTATION: record.encode()}))


def cuts(rig):
    told = node_patch.notices(NODE, with_record(rig.health.stored()), rig.settings)
    return [notice.message for notice in told if notice.reason == "RecordFull"]


@pytest.fixture
def rig():
    made = Rig()
    made.judge(PROBE)
    return made


@pytest.fixture
async def watch(hardware, nvml_library, tmp_path):
    """Starts the agent's real loops over the simulated machine."""
    tasks = []

    def start(node=NODE):
        paths = Paths(hardware.kmsg, hardware.sysfs, hardware.proc, tmp_path / "none", (nvml_library,), tmp_path)
        monitor = Monitor(paths, LiveSettings(None), node, True, lambda: None)
        tasks.append(asyncio.create_task(monitor.run()))
        return monitor

    yield start
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def test_a_live_line_is_fresh_however_far_its_stamp_has_drifted(hardware, watch):
    write(hardware.proc / "uptime", f"{86400 + 10 * 3600} 0\n")
    monitor = watch()
    await waiting.until("the log to be read", lambda: monitor.health.blind.get("kmsg") == "")
    hardware.log(xid(48))
    await waiting.until("the fault", lambda: monitor.health.faults)
    assert [fault.severity for fault in monitor.health.faults] == ["failed"]


async def test_a_repeated_line_from_before_a_clear_is_not_replayed(hardware, watch):
    hardware.log(xid(79))
    hardware.log(xid(79))
    boot_id = (hardware.proc / "sys/kernel/random/boot_id").read_text().strip()
    monitor = watch(with_record(faults.HealthRecord(1, boot_id, cursor=1, cleared_at=time.time() + 1)))
    await waiting.until("the log to be read", lambda: monitor.health.record.cursor == 2)
    assert monitor.health.faults == ()
    hardware.log(xid(79))
    await waiting.until("a new line to count", lambda: monitor.health.faults)


def test_harmless_xids(rig):
    rig.log(*map(xid, HARMLESS))
    assert rig.faults == []


@pytest.mark.parametrize(("number", "severity"), [(151, "failed"), *((n, "degraded") for n in (167, 169, 173))])
def test_serious_xids(rig, number, severity):
    rig.log(xid(number))
    assert (rig.faults, rig.fence) == ([(A(0), severity, f"Xid{number}")], "gpu")


@pytest.mark.parametrize(
    ("other", "severity"),
    [(xid(79, 1), "degraded"), ("mlx5_core 0000:1c:00.0: unrecoverable hardware error", "failed")],
)
def test_only_another_gpus_failure_explains_a_demand_for_a_reboot(rig, other, severity):
    rig.log(xid(154, text="GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)"), other)
    assert (A(0), severity, "RebootRequired") in rig.faults


def test_a_full_record_keeps_each_devices_worst_and_says_so(rig):
    rig.log(*(sxid(0, 20000 + code) for code in range(64)))
    assert cuts(rig) == []
    rig.log(xid(79))
    assert (len(rig.faults), rig.faults[0]) == (64, (A(0), "failed", "GpuLost"))
    assert "over 64 faults" in cuts(rig)[0]


def test_a_gpus_pods_are_named_first_and_a_cut_list_is_incomplete(rig):
    pods = {f"ns/p{n}": frozenset({("nvidia.com/gpu", f"GPU-{n % 8}::{n}")}) for n in range(104)}
    for lines in ([sxid(switch, 20034) for switch in range(4)], [xid(79)]):
        rig.log(*lines)
        rig.health = health.on_pods(rig.health, Allocation(pods, None), rig.now, rig.settings)
    record = rig.health.stored()
    assert (len(record.holders[A(0)]), record.names_all_holders("0000:c3:00")) == (13, False)
    assert "Only 400 pods are named" in cuts(rig)[0]


@pytest.mark.parametrize(
    ("text", "device", "severity"),
    [
        ("NCCL test failed", "node", "failed"),
        ('{"reason": "slow", "gpu": 3}', A(3), "failed"),
        ('{"reason": "slow", "gpu": "GPU-3"}', A(3), "failed"),
        ('{"reason": "slow", "gpu": "00000000:4A:00.0"}', A(3), "failed"),
        ('{"reason": "slow", "gpu": "9"}', "node", "degraded"),
    ],
)
def test_a_declared_fault_outlasts_a_reboot_and_ends_with_its_annotation(rig, text, device, severity):
    rig.health = health.on_declaration(rig.health, faults.decode_declaration(text), rig.now)
    rig.restart(reboot=True)
    rig.judge(PROBE, 100)
    assert (rig.faults, rig.fence) == ([(device, severity, "Declared")], "gpu")
    rig.health = health.on_declaration(rig.health, None, rig.now)
    assert rig.faults == []


def test_a_clock_that_is_set_back_does_not_keep_a_repaired_node_out(rig):
    rig.log(xid(48))
    rig.restart(reboot=True)
    rig.judge(PROBE, 10)
    rig.clock_error = -86400
    rig.judge(PROBE, 26)
    assert rig.faults == []
