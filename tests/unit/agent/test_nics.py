import asyncio
import shutil

import pytest

from backstop_agent.monitor import Monitor, Paths
from backstop_core.settings_file import LiveSettings
from backstop_sandbox import waiting
from backstop_sandbox.hardware import Hardware
from tests.support.agent.cards import ethernet
from tests.support.agent.rig import NODE, Rig

N = Hardware.nic_address
DOWN = {"state": "1: DOWN", "phys_state": "3: Disabled"}


@pytest.fixture
def rig(hardware):
    made = Rig(hardware)
    made.read_ports()
    return made


def test_a_port_that_was_active_fails_after_confirmation_and_a_grant(rig):
    rig.hardware.fail_nic(1)
    rig.read_ports(2)
    assert rig.faults == []
    rig.read_ports()
    assert (rig.faults, rig.fence) == ([(N(1), "failed", "PortDown")], None)
    rig.grant()
    assert rig.fence == "nic"

    rig.hardware.mend()
    rig.read_ports(24)
    assert rig.fence == "nic"
    rig.read_ports(2)
    assert rig.faults == []


def test_a_port_that_was_never_up_is_not_a_fault_unless_expected(hardware):
    hardware.add_port("mlx5_3", f"{N(1)}.1")
    hardware.set_port("mlx5_3", {**DOWN, "link_layer": "Ethernet"})
    for expected, faults in (([], []), (["mlx5_3"], [(N(1), "failed", "PortDown")])):
        rig = Rig(hardware, expectedPorts=expected)
        rig.read_ports(5)
        assert rig.faults == faults


def test_an_expected_port_that_is_absent(hardware):
    rig = Rig(hardware, expectedPorts=["mlx5_*", "0000:ff:00"])
    rig.read_ports(3)
    assert rig.faults == [("0000:ff:00", "failed", "PortMissing")]


def test_an_ignored_port(hardware):
    rig = Rig(hardware, ignoredPorts=[N(0)])
    rig.read_ports()
    hardware.fail_nic(0)
    rig.read_ports(5)
    assert rig.faults == []


def test_links_may_be_down_after_boot_but_a_reboot_does_not_forget_them(rig):
    rig.restart(reboot=True)
    rig.hardware.fail_nic(0)
    rig.read_ports(50)
    assert rig.faults == []
    rig.read_ports(15)
    assert rig.faults == [(N(0), "failed", "PortDown")]


def test_a_new_name_is_the_same_port(rig):
    shutil.rmtree(rig.hardware.sysfs / "class/infiniband/mlx5_0")
    rig.hardware.add_port("mlx5_bond_0", f"{N(0)}.0")
    rig.read_ports(5)
    assert rig.faults == []


def test_flaps_between_polls(rig):
    for drops in (1, 2, 3, 3, 3):
        assert rig.faults == []
        rig.hardware.set_port("mlx5_0", {"counters/link_downed": str(drops)})
        rig.read_ports()
    assert rig.faults == [(N(0), "failed", "PortFlapping")]


def test_flaps_of_a_port_with_no_counter(rig):
    for _ in range(3):
        rig.hardware.fail_nic(0)
        rig.read_ports()
        rig.hardware.mend()
        rig.read_ports(2)
    assert rig.faults == [(N(0), "failed", "PortFlapping")]


@pytest.mark.parametrize(
    ("card_gone", "lent", "faults"),
    [
        (True, (), [(N(0), "failed", "PortVanished")]),
        (False, (N(0),), []),
        (False, (), [(N(0), "degraded", "PortVanished")]),
    ],
    ids=["the card died", "moved into a pod", "moved by something else"],
)
def test_a_port_that_leaves_sysfs(rig, card_gone, lent, faults):
    shutil.rmtree(rig.hardware.sysfs / "class/infiniband/mlx5_0")
    if card_gone:
        shutil.rmtree(rig.hardware.pci_function(f"{N(0)}.0"))
    rig.lent = lent
    rig.read_ports(3)
    assert rig.faults == faults


CHANGES = {
    "waiting for the subnet manager": ({"state": "2: INIT"}, "PortWaiting"),
    "slower than its sibling": ({"rate": "2.5 Gb/sec (1X SDR)"}, "PortSlow"),
    "rising symbol errors": ({"counters/symbol_error": "121"}, "PortErrors"),
    "a few symbol errors": ({"counters/symbol_error": "120"}, None),
    "an unreadable counter": ({"counters/symbol_error": "N/A (no PMA)"}, None),
    "an unreadable state": ({"state": ""}, None),
    "an unreadable rate": ({"rate": ""}, None),
    "congestion": ({"counters/port_xmit_discards": "9999", "counters/port_xmit_wait": "9999"}, None),
    "a remote peer's failure": ({"hw_counters/local_ack_timeout_err": "9999"}, None),
}


@pytest.mark.parametrize(("values", "reason"), CHANGES.values(), ids=CHANGES)
def test_changes_that_never_fence(rig, values, reason):
    rig.hardware.set_port("mlx5_0", values)
    rig.read_ports(4)
    rig.grant()
    assert (rig.faults, rig.fence) == ([(N(0), "degraded", reason)] if reason else [], None)


def test_errors_outlast_the_polls_that_do_not_read_them_and_then_age_out(rig):
    rig.hardware.set_port("mlx5_0", {"counters/symbol_error": "121"})
    rig.read_ports()
    rig.hardware.set_port("mlx5_0", {"counters/symbol_error": "unread"})
    rig.read_ports(5)
    assert rig.faults == [(N(0), "degraded", "PortErrors")]
    rig.now += 3600
    rig.read_ports(30)
    assert rig.faults == []


def test_totals_and_resets_mean_nothing(hardware):
    hardware.set_port("mlx5_0", {"counters/symbol_error": "65535", "counters/link_downed": "255"})
    rig = Rig(hardware)
    rig.read_ports(4)
    hardware.mend()
    rig.read_ports(4)
    assert rig.faults == []


def test_a_slower_storage_network_is_by_design(rig):
    for index in (2, 3):
        rig.hardware.add_port(f"mlx5_{index}", f"{N(index)}.0")
        rig.hardware.set_port(f"mlx5_{index}", {"rate": "100 Gb/sec (4X EDR)"})
    rig.read_ports(4)
    assert rig.faults == []


@pytest.mark.parametrize("kind", ["virtual function", "NVSwitch manager"])
def test_functions_that_are_down_by_design(rig, kind):
    function = rig.hardware.pci_function("0000:1c:02.1")
    if kind == "virtual function":
        (function / "physfn").symlink_to(f"../{N(0)}.0")
    else:
        (function / "vpd").write_bytes(b"\x82\x00ConnectX\xffSMDL=SW_MNG")
    rig.hardware.add_port("mlx5_9", "0000:1c:02.1")
    rig.read_ports()
    rig.hardware.set_port("mlx5_9", DOWN)
    rig.read_ports(4)
    assert rig.faults == []


ETHERNET = {
    "no carrier": ({}, {"operstate": "down"}, "failed"),
    "switched off by an administrator": ({}, {"operstate": "down", "flags": "0x1002"}, None),
    "a member of a bond that is up": ({"master/bonding/mode": 4, "master/operstate": "up"}, {"operstate": "down"}, "degraded"),
    "IPoIB": ({"type": 32}, {"operstate": "down"}, None),
    "a virtual interface": ({"function": None}, {"operstate": "down"}, None),
    "no speed": ({}, {"speed": -1}, None),
    "CRC errors": ({"statistics/rx_crc_errors": 0}, {"statistics/rx_crc_errors": 999}, "degraded"),
}  # fmt: skip


@pytest.mark.parametrize(("before", "change", "severity"), ETHERNET.values(), ids=ETHERNET)
def test_ethernet(rig, before, change, severity):
    ethernet(rig.hardware, **before)
    rig.read_ports()
    ethernet(rig.hardware, **before | change)
    rig.read_ports(3)
    assert [fault[:2] for fault in rig.faults] == ([("0000:0a:00", severity)] if severity else [])


def test_dead_firmware_fences_only_on_a_card_in_use(rig):
    rig.log("mlx5_core 0000:ee:00.0: device's health compromised - reached miss count")
    rig.grant()
    assert rig.fence is None
    rig.log(f"mlx5_core {N(0)}.0: device's health compromised - reached miss count")
    rig.grant()
    assert rig.fence == "nic"


def test_a_bond_covers_a_member_that_has_an_rdma_device(rig):
    ethernet(rig.hardware, function=f"{N(0)}.0", **{"master/bonding/mode": 4, "master/operstate": "up"})
    rig.hardware.fail_nic(0)
    rig.read_ports(3)
    assert rig.faults == [(N(0), "degraded", "PortDown")]


def test_dead_firmware_on_an_ignored_card_fences_nothing(hardware):
    rig = Rig(hardware, ignoredPorts=["*"])
    rig.read_ports()
    rig.log(f"mlx5_core {N(0)}.0: device's health compromised - reached miss count")
    assert (rig.faults, rig.fence) == ([(N(0), "degraded", "NicFirmware")], None)


async def test_a_first_start_knows_the_ports_before_it_replays_the_log(hardware, nvml_library):
    hardware.log("mlx5_core 0000:ee:00.0: device's health compromised - reached miss count")
    paths = Paths(
        hardware.kmsg, hardware.sysfs, hardware.proc, hardware.folder / "absent.sock", (nvml_library,), hardware.folder
    )
    monitor = Monitor(paths, LiveSettings(None), NODE, True, lambda: None)
    task = asyncio.create_task(monitor.run())
    try:
        await waiting.until("the fault", lambda: monitor.health.faults)
    finally:
        task.cancel()
        await asyncio.wait([task])
    assert [(fault.severity, fault.fences) for fault in monitor.health.faults] == [("degraded", False)]


def test_a_mistyped_expected_port_clears_once_it_is_taken_out(hardware):
    rig = Rig(hardware, expectedPorts=["0000:ff:00"])
    rig.read_ports(40)
    rig.grant()
    assert rig.fence == "nic"
    rig.settings = Rig().settings
    rig.read_ports(26)
    assert rig.faults == []


def test_no_sysfs_is_unknown(rig):
    shutil.rmtree(rig.hardware.sysfs)
    rig.read_ports(5)
    assert rig.faults == []
    assert rig.health.blind["sysfs"]
