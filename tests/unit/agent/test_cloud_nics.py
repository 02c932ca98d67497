"""Network cards as clouds, drivers and operators really treat them."""

import pytest

from backstop_agent import sysfs
from backstop_sandbox.hardware import Hardware, write
from tests.support.agent import cards
from tests.support.agent.cards import ROCE_DOWN, SWITCHED_OFF, ethernet
from tests.support.agent.rig import Rig

N = Hardware.nic_address
BOND_UP, BOND_DOWN = ({"master/bonding/mode": 4, "master/operstate": state} for state in ("up", "down"))
CLEARING = 26
"""Polls that outlast `clearAfter`."""


@pytest.fixture
def rig(hardware):
    return Rig(hardware)


def watch(rig, polls=4):
    for _ in range(polls):
        rig.read_ports()
        rig.grant()
    return rig.faults


@pytest.mark.parametrize("plug", [cards.eni, cards.azure_function])
@pytest.mark.parametrize(("expected", "fence"), [([], None), (["0000:00:07"], "nic")])
def test_a_card_that_the_cloud_unplugs_is_missed_only_if_expected(hardware, plug, expected, fence):
    rig = Rig(hardware, expectedPorts=expected)
    plug(hardware, "0000:00:07.0")
    watch(rig)
    assert ("the cloud may unplug it" in rig.conditions()["NICUnhealthy"]["message"]) == (not expected)
    cards.unplug(hardware, "0000:00:07.0")
    watch(rig)
    assert rig.fence == fence


def test_a_card_that_was_taken_out_is_forgotten_after_a_reboot(rig):
    watch(rig)
    cards.unplug(rig.hardware, f"{N(1)}.0")
    assert watch(rig) == [(N(1), "failed", "PortVanished")]
    rig.restart()
    assert watch(rig, 100)
    rig.restart(reboot=True)
    assert watch(rig, 100) == []


@pytest.mark.parametrize(("netdev", "faults"), [(SWITCHED_OFF, 0), ({"operstate": "down"}, 1)])
def test_a_roce_port_that_is_switched_off_has_not_failed(rig, netdev, faults):
    cards.roce(rig.hardware)
    watch(rig)
    rig.hardware.set_port("mlx5_8", ROCE_DOWN)
    ethernet(rig.hardware, "net-mlx5_8", **netdev)
    assert len(watch(rig)) == faults


def test_switching_a_port_off_and_on_is_no_flapping(rig):
    for drops in range(1, 8):
        ethernet(rig.hardware, carrier_down_count=drops - 1)
        watch(rig, 1)
        ethernet(rig.hardware, carrier_down_count=drops, **SWITCHED_OFF)
        assert watch(rig, 1) == []


def test_switching_a_dead_port_off_does_not_mend_it(rig):
    ethernet(rig.hardware)
    watch(rig)
    ethernet(rig.hardware, operstate="down")
    watch(rig)
    ethernet(rig.hardware, **SWITCHED_OFF)
    rig.restart()
    assert watch(rig, 100) == [("0000:0a:00", "failed", "PortDown")]
    ethernet(rig.hardware)
    assert watch(rig, CLEARING) == []


def test_when_a_bond_comes_back_its_dead_member_steps_down(rig):
    for first, second, bond in (("up", "up", BOND_UP), ("down", "down", BOND_DOWN), ("up", "down", BOND_UP)):
        ethernet(rig.hardware, "eth0", "0000:0a:00.0", operstate=first, **bond)
        ethernet(rig.hardware, "eth1", "0000:0b:00.0", operstate=second, **bond)
        watch(rig)
    assert rig.fence == "nic"
    assert all(watch(rig, 1) for _ in range(CLEARING))
    assert (rig.faults, rig.fence) == ([("0000:0b:00", "degraded", "PortDown")], None)


def test_a_virtio_card_is_judged(rig):
    device = rig.hardware.pci_function("0000:00:03.0") / "virtio4"
    device.mkdir()
    (ethernet(rig.hardware, function=None) / "device").symlink_to(device)
    watch(rig)
    ethernet(rig.hardware, function=None, operstate="down")
    assert watch(rig) == [("0000:00:03", "failed", "PortDown")]


def test_soft_roce_is_never_read_and_one_unplug_is_one_fault(rig):
    ethernet(rig.hardware)
    rig.hardware.set_port("rxe0", {"state": "4: ACTIVE", "phys_state": "5: LinkUp"})
    write(rig.hardware.sysfs / "class/infiniband/rxe0/parent", "eth0\n")
    assert "rxe0" not in [port.name for port in sysfs.ports(rig.hardware.sysfs, ())]
    watch(rig)
    cards.unplug(rig.hardware, "0000:0a:00.0")
    rig.hardware.set_port("rxe0", {"state": "1: DOWN"})
    assert watch(rig) == [("0000:0a:00", "failed", "PortVanished")]


def test_an_efa_that_leaves_commands_unanswered(rig):
    rig.hardware.add_port("rdmap16s27", "0000:10:1b.0")
    for count in (0, 2):
        write(rig.hardware.sysfs / "class/infiniband/rdmap16s27/hw_counters/no_completion_cmds", count)
        watch(rig)
    assert rig.faults == [("0000:10:1b", "degraded", "PortErrors")]


@pytest.mark.parametrize(
    ("ending", "fence"),
    [
        ("", None),
        ("health recovery succeeded", None),
        ("health revovery succeded", None),
        ("health recovery failed", "nic"),
        ("health recovery flow aborted, PCI reads still not working", "nic"),
        ("Driver is in error state. Unloading", "nic"),
    ],
)
def test_the_endings_of_an_mlx5_recovery_with_the_port_up(rig, ending, fence):
    watch(rig)
    rig.log(*(f"mlx5_core {N(0)}.0: {text}" for text in ("device's health compromised", ending)))
    assert rig.fence == fence
    watch(rig, CLEARING)
    assert rig.fence == fence


def test_devices_of_other_makes_are_listed(hardware):
    for function, vendor, kind in (("0000:46:00.0", "0x1002", "0x120000"), ("0000:03:00.0", "0x1a03", "0x030000")):
        write(hardware.pci_function(function) / "vendor", vendor)
        write(hardware.pci_function(function) / "class", kind)
    (ethernet(hardware, "usb0", None) / "device").symlink_to("../../1-3:2.0")
    assert sysfs.other_gpus(hardware.sysfs) == ("0000:46:00 (AMD)",)
    assert sysfs.other_nics(hardware.sysfs) == ("usb0 (not a PCI card)",)
