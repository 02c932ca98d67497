"""Network ports and PCI facts from sysfs, and the boot from /proc. Any file may be absent or fail to read."""

import dataclasses
import functools
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Literal

from backstop_agent.readings import PortReading, pci_device
from backstop_core.text import printable

_RATE = re.compile(r"([0-9]{1,6}(?:\.[0-9]+)?) Gb/sec")
_DASHED_PCI = re.compile(r"(?:pci-)?([0-9a-f]{4})-([0-9a-f]{2})-([0-9a-f]{2})-([0-7])")
_SUBFUNCTION = re.compile(r"mlx5_core\.sf\.[0-9]+")
NVIDIA, AMD = "0x10de", "0x1002"
INFINIBAND_STATES: dict[str, Literal["up", "down", "waiting"]] = {
    "DOWN": "down",
    "INIT": "waiting",
    "ARMED": "waiting",
    "ACTIVE": "up",
    "ACTIVE_DEFER": "up",
}


def _text(path: str) -> str:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 4096).decode(errors="replace").strip()
        finally:
            os.close(descriptor)
    except OSError:
        return ""


def _number(path: str) -> int | None:
    try:
        return int(_text(path), 0)
    except ValueError:
        return None


def _names(path: str) -> list[str]:
    try:
        return sorted(os.listdir(path))
    except OSError:
        return []


def _target(link: str) -> str:
    try:
        return os.path.basename(os.readlink(link))
    except OSError:
        return ""


def _function(device: str) -> str:
    """The PCI address behind a `device` link, also in a copy of sysfs that has lost its links."""
    target = _target(device)
    if target.startswith("virtio"):
        return Path(os.path.realpath(device)).parent.name
    slot = None if target else re.search(r"PCI_SLOT_NAME=(\S+)", _text(f"{device}/uevent"))
    return slot[1] if slot else target


def _counters(folder: str, names: Collection[str]) -> dict[str, int]:
    return {name: value for name in names if (value := _number(f"{folder}/{name}")) is not None}


@functools.lru_cache(maxsize=256)
def _manages_switch(device: str) -> bool:
    """HGX B200 and B300 have ConnectX functions that carry no traffic. Reading VPD is slow."""
    return "SMDL=SW_MNG" in _text(f"{device}/vpd")


def ports(root: Path, counters: Collection[str]) -> list[PortReading] | None:
    """Every physical port, or None if this sysfs shows no network classes."""
    if not any((root / "class" / name).is_dir() for name in ("infiniband", "net")):
        return None
    rdma = list(_rdma_ports(f"{root}/class/infiniband", counters))
    ethernet = list(_ethernet_ports(f"{root}/class/net", counters))
    taken, netdevs = set(map(_pci_function, rdma)), {(port.device, port.port): port for port in ethernet}
    rdma = [_with_netdev(port, netdevs.get((port.device, port.port))) for port in rdma]
    return rdma + [port for port in ethernet if _pci_function(port) not in taken]


def _with_netdev(port: PortReading, netdev: PortReading | None) -> PortReading:
    """Only the netdev shows a bond, and tells a RoCE port that is switched off from one with no carrier."""
    if not netdev:
        return port
    off = netdev.state == "switched-off" and port.layer == "Ethernet" and port.state == "down"
    state = netdev.state if off else port.state
    return dataclasses.replace(port, state=state, bonded=netdev.bonded, comes_and_goes=netdev.comes_and_goes)


def _pci_function(port: PortReading) -> tuple[str, str]:
    return port.device, port.port.partition("/")[0]


def _place(folder: str, number: str) -> tuple[str, str] | None:
    """The device and port of a physical function. Virtual ones follow their parent, and idle ones are down."""
    device = f"{folder}/device"
    function = _function(device)
    card = pci_device(function)
    if (function and not card) or os.path.lexists(f"{device}/physfn") or _manages_switch(device):
        return None
    return card or printable(os.path.basename(folder), 40), f"{function.partition('.')[2] or 0}/{number}"


def _rdma_ports(root: str, counters: Collection[str]) -> Iterator[PortReading]:
    for name in _names(root):
        # A software device follows the netdev that it is made on. Reading its ports would also write to the kernel log.
        if not os.path.lexists(f"{root}/{name}/device") and os.path.exists(f"{root}/{name}/parent"):
            continue
        for number in _names(f"{root}/{name}/ports"):
            if not (place := _place(f"{root}/{name}", number)):
                continue
            port = f"{root}/{name}/ports/{number}"
            state, physical = (_text(f"{port}/{file}").rpartition(": ")[2] for file in ("state", "phys_state"))
            rate, counts = _RATE.match(_text(f"{port}/rate")), _counters(f"{port}/counters", counters)
            for folder in (port, f"{root}/{name}"):
                counts |= _counters(f"{folder}/hw_counters", [key for key in counters if key not in counts])
            yield PortReading(
                *place,
                name=printable(name, 40),
                state=INFINIBAND_STATES.get(state, "unreadable"),
                detail=printable(f"{state} ({physical})", 60),
                layer=_text(f"{port}/link_layer"),
                model=_text(f"{root}/{name}/device/device"),
                megabits=round(float(rate[1]) * 1000) if rate else None,
                counters=counts,
            )


def _ethernet_ports(root: str, counters: Collection[str]) -> Iterator[PortReading]:
    for name in _names(root):
        folder = f"{root}/{name}"
        # Virtual interfaces have no device, and IPoIB (type 32) may be down while RDMA works.
        if not os.path.lexists(f"{folder}/device") or _number(f"{folder}/type") not in (1, None):
            continue
        if not (place := _place(folder, str((_number(f"{folder}/dev_port") or 0) + 1))):
            continue
        operstate, flags = _text(f"{folder}/operstate"), _number(f"{folder}/flags")
        state: Literal["up", "down", "switched-off", "unreadable"] = "unreadable"
        if flags is not None and not flags & 1:
            state = "switched-off"
        elif operstate in ("up", "down", "lowerlayerdown"):
            state = "up" if operstate == "up" else "down"
        yield PortReading(
            *place,
            name=printable(name, 40),
            state=state,
            detail=printable(operstate, 60),
            layer="netdev",
            model=_text(f"{folder}/device/device"),
            megabits=max(_number(f"{folder}/speed") or 0, 0) or None,
            bonded=os.path.isdir(f"{folder}/master/bonding") and _text(f"{folder}/master/operstate") == "up",
            counters=_counters(f"{folder}/statistics", counters) | _counters(folder, counters),
            comes_and_goes=_target(f"{folder}/device/driver") == "ena" or _is_synthetic(f"{folder}/master"),
        )


def _is_synthetic(netdev: str) -> bool:
    """On Azure, such an interface carries on while the host takes the function below it away."""
    return _target(f"{netdev}/device/driver") == "hv_netvsc"


def other_nics(root: Path) -> tuple[str, ...]:
    """Interfaces with a device that is not on the PCI bus. A subfunction follows its card."""
    functions = {name: _function(f"{root}/class/net/{name}/device") for name in _names(f"{root}/class/net")}
    others = (
        name for name, found in functions.items() if found and not (pci_device(found) or _SUBFUNCTION.match(found))
    )
    return tuple(f"{printable(name, 40)} (not a PCI card)" for name in others)


def other_gpus(root: Path) -> tuple[str, ...]:
    """Accelerators of other makers. A server's plain display adapter is none."""
    found = []
    for name in _names(f"{root}/bus/pci/devices"):
        vendor, kind = (_text(f"{root}/bus/pci/devices/{name}/{file}") for file in ("vendor", "class"))
        computes = kind.startswith(("0x0302", "0x0380", "0x12")) or (vendor == AMD and kind.startswith("0x03"))
        if computes and vendor != NVIDIA:
            found.append(f"{pci_device(name)} ({'AMD' if vendor == AMD else f'vendor {printable(vendor, 10)}'})")
    return tuple(dict.fromkeys(found))


def on_bus(root: Path) -> frozenset[str]:
    return frozenset(filter(None, map(pci_device, _names(f"{root}/bus/pci/devices"))))


def gpu_drivers(root: Path) -> dict[str, str]:
    """The kernel driver of each NVIDIA GPU on the PCI bus."""
    folders = {name: f"{root}/bus/pci/devices/{name}" for name in _names(f"{root}/bus/pci/devices")}
    return {pci_device(name) or name: _target(f"{at}/driver") for name, at in folders.items() if _is_nvidia_gpu(at)}


def _is_nvidia_gpu(folder: str) -> bool:
    return _text(f"{folder}/vendor") == NVIDIA and _text(f"{folder}/class").startswith(("0x0302", "0x0300"))


def card_of(root: Path, id_: str) -> str | None:
    """The physical card behind a kubelet device id that names a PCI function or an mlx5 subfunction."""
    if dashed := _DASHED_PCI.fullmatch(id_):
        id_ = "{}:{}:{}.{}".format(*dashed.groups())
    elif _SUBFUNCTION.fullmatch(id_):
        id_ = Path(os.path.realpath(f"{root}/bus/auxiliary/devices/{id_}")).parent.name
    if not pci_device(id_):
        return None
    return pci_device(_target(f"{root}/bus/pci/devices/{id_}/physfn") or id_)


def boot(proc: Path) -> tuple[str, float]:
    """This boot's id, and the seconds since it began."""
    boot_id = (proc / "sys/kernel/random/boot_id").read_text().strip()
    return boot_id, float((proc / "uptime").read_text().split()[0])
