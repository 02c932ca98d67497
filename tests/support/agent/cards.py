"""Network cards in a simulated sysfs, laid out as each kind is in a real one."""

import shutil

from backstop_sandbox.hardware import write

SWITCHED_OFF = {"flags": "0x1002", "operstate": "down"}
ROCE_DOWN = {"state": "1: DOWN", "phys_state": "3: Disabled", "link_layer": "Ethernet"}
"""mlx5 shows this for a port that is switched off, and for one with no carrier."""


def ethernet(hardware, name="eth0", function="0000:0a:00.0", **values):
    folder = hardware.sysfs / "class/net" / name
    for file, value in ({"type": 1, "flags": "0x1003", "operstate": "up", "speed": 100000} | values).items():
        write(folder / file, f"{value}\n")
    if function and not (folder / "device").exists():
        (folder / "device").symlink_to(hardware.pci_function(function))
    return folder


def roce(hardware, name="mlx5_8", function="0000:0b:00.0"):
    hardware.add_port(name, function)
    hardware.set_port(name, {"link_layer": "Ethernet"})
    return ethernet(hardware, f"net-{name}", function)


def _driven_by(device, driver):
    device.mkdir(parents=True, exist_ok=True)
    (device / "driver").symlink_to(f"../../drivers/{driver}")


def eni(hardware, function="0000:00:07.0"):
    _driven_by(ethernet(hardware, "ens7", function) / "device", "ena")


def azure_function(hardware, function="7870:00:02.0"):
    _driven_by(roce(hardware, "mlx5_9", function) / "master/device", "hv_netvsc")


def unplug(hardware, function):
    for link in list(hardware.sysfs.glob("class/*/*/device")):
        if link.resolve().name == function:
            shutil.rmtree(link.parent)
    shutil.rmtree(hardware.pci_function(function))
