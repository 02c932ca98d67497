"""Network ports and PCI facts from sysfs, and the boot from /proc. Any file may be absent or fail to read."""

import dataclasses
import functools
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Literal

from backstop_agent.readings import PcieLink, PortReading, PortSetup, pci_device
from backstop_core.text import printable

_RATE = re.compile(r"([0-9]{1,6}(?:\.[0-9]+)?) Gb/sec")
_DASHED_PCI = re.compile(r"(?:pci-)?([0-9a-f]{4})-([0-9a-f]{2})-([0-9a-f]{2})-([0-7])")
_SUBFUNCTION = re.compile(r"mlx5_core\.sf\.[0-9]+")
NVIDIA, AMD = "0x10de", "0x1002"
SIGNS_OF_USE = ("link_downed", "port_rcv_data")
FIRST_GIDS = 16
TRAFFIC = {
    **dict.fromkeys(("counters/port_xmit_data", "counters/port_rcv_data"), 4),
    **dict.fromkeys(("hw_counters/tx_bytes", "hw_counters/rx_bytes"), 1),
}
"""Each counter, with the bytes that one step of it stands for. EFA has the last two."""
INFINIBAND_STATES: dict[str, Literal["up", "down", "waiting"]] = {
    "DOWN": "down",
    "INIT": "waiting",
    "ARMED": "waiting",
    "ACTIVE": "up",
    "ACTIVE_DEFER": "up",
}


def text(path: str) -> str:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 4096).decode(errors="replace").strip()
        finally:
            os.close(descriptor)
    except OSError:
        return ""


def number(path: str) -> int | None:
    try:
        return int(text(path), 0)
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
    slot = None if target else re.search(r"PCI_SLOT_NAME=(\S+)", text(f"{device}/uevent"))
    return slot[1] if slot else target


def _counters(folder: str, names: Collection[str]) -> dict[str, int]:
    return {name: value for name in names if (value := number(f"{folder}/{name}")) is not None}


@functools.lru_cache(maxsize=256)
def _manages_switch(device: str) -> bool:
    """HGX B200 and B300 have ConnectX functions that carry no traffic. Reading VPD is slow."""
    return "SMDL=SW_MNG" in text(f"{device}/vpd")


def ports(root: Path, counters: Collection[str], setups: bool = True) -> list[PortReading] | None:
    """Every physical port, or None if this sysfs shows no network classes."""
    if not any((root / "class" / name).is_dir() for name in ("infiniband", "net")):
        return None
    rdma = list(_rdma_ports(f"{root}/class/infiniband", counters, setups))
    ethernet = list(_ethernet_ports(f"{root}/class/net", counters, setups))
    taken, netdevs = set(map(_pci_function, rdma)), {(port.device, port.port): port for port in ethernet}
    rdma = [_with_netdev(port, netdevs.get((port.device, port.port))) for port in rdma]
    return rdma + [port for port in ethernet if _pci_function(port) not in taken]


def _with_netdev(port: PortReading, netdev: PortReading | None) -> PortReading:
    """Only the netdev shows a bond, and tells a RoCE port that is switched off from one with no carrier."""
    if not netdev:
        return port
    off = netdev.state == "switched-off" and port.layer == "Ethernet" and port.state == "down"
    state = netdev.state if off else port.state
    drops = {name: count for name, count in netdev.counters.items() if name == "carrier_down_count"}
    return dataclasses.replace(
        port,
        state=state,
        bonded=netdev.bonded,
        comes_and_goes=netdev.comes_and_goes,
        counters={**drops, **port.counters},
    )


def _pci_function(port: PortReading) -> tuple[str, str]:
    return port.device, port.port.partition("/")[0]


def _place(folder: str, index: str) -> tuple[str, str] | None:
    """The device and port of a physical function. Virtual ones follow their parent, and idle ones are down."""
    device = f"{folder}/device"
    function = _function(device)
    card = pci_device(function)
    if (function and not card) or os.path.lexists(f"{device}/physfn") or _manages_switch(device):
        return None
    return card or printable(os.path.basename(folder), 40), f"{function.partition('.')[2] or 0}/{index}"


def _rdma_ports(root: str, counters: Collection[str], setups: bool) -> Iterator[PortReading]:
    for name in _names(root):
        # A software device follows the netdev that it is made on. Reading its ports would also write to the kernel log.
        if not os.path.lexists(f"{root}/{name}/device") and os.path.exists(f"{root}/{name}/parent"):
            continue
        for index in _names(f"{root}/{name}/ports"):
            if not (place := _place(f"{root}/{name}", index)):
                continue
            port = f"{root}/{name}/ports/{index}"
            state, physical = (text(f"{port}/{file}").rpartition(": ")[2] for file in ("state", "phys_state"))
            rate, counts = _RATE.match(text(f"{port}/rate")), _counters(f"{port}/counters", counters)
            for folder in (port, f"{root}/{name}"):
                counts |= _counters(f"{folder}/hw_counters", [key for key in counters if key not in counts])
            layer, model = (
                text(f"{port}/link_layer"),
                text(f"{root}/{name}/device/device") or text(f"{root}/{name}/hca_type"),
            )
            has_gids = setups and layer == "Ethernet" and state == "ACTIVE"
            yield PortReading(
                *place,
                name=printable(name, 40),
                state=INFINIBAND_STATES.get(state, "unreadable"),
                detail=printable(f"{state} ({physical})", 60),
                layer=layer,
                model=model,
                megabits=round(float(rate[1]) * 1000) if rate else None,
                counters=counts,
                was_used=state == "DOWN" and any(_counters(f"{port}/counters", SIGNS_OF_USE).values()),
                setup=PortSetup(_link(f"{root}/{name}/device", model), _gids(port) if has_gids else "")
                if setups
                else None,
            )


def _link(device: str, model: str) -> PcieLink | None:
    """A virtual machine may show a width of 0 or 63, which means nothing."""
    width, most = number(f"{device}/current_link_width") or 0, number(f"{device}/max_link_width") or 0
    return PcieLink(model, width, most) if 0 < width <= most <= 32 else None


def _gids(port: str) -> Literal["", "none", "link-local", "routable"]:
    """An address goes into the first free entry of the table, so the rest of its 255 need not be read."""
    gids = {index: gid for index in range(FIRST_GIDS) if (gid := text(f"{port}/gids/{index}"))}
    usable = [g for index, g in gids.items() if g.strip("0:") and "v1" not in text(f"{port}/gid_attrs/types/{index}")]
    if not usable:
        return "none" if gids else ""
    return "link-local" if all(gid.startswith("fe80:") for gid in usable) else "routable"


def rdma_bytes(root: Path) -> int | None:
    """All that the machine's RDMA ports have sent and received. None if none has such a counter."""
    counts = [
        unit * count
        for name in _names(f"{root}/class/infiniband")
        for index in _names(f"{root}/class/infiniband/{name}/ports")
        for file, unit in TRAFFIC.items()
        if (count := number(f"{root}/class/infiniband/{name}/ports/{index}/{file}")) is not None
    ]
    return sum(counts) if counts else None


def _ethernet_ports(root: str, counters: Collection[str], setups: bool) -> Iterator[PortReading]:
    for name in _names(root):
        folder = f"{root}/{name}"
        # Virtual interfaces have no device, and IPoIB (type 32) may be down while RDMA works.
        if not os.path.lexists(f"{folder}/device") or number(f"{folder}/type") not in (1, None):
            continue
        if not (place := _place(folder, str((number(f"{folder}/dev_port") or 0) + 1))):
            continue
        operstate, flags = text(f"{folder}/operstate"), number(f"{folder}/flags")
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
            model=text(f"{folder}/device/device"),
            megabits=max(number(f"{folder}/speed") or 0, 0) or None,
            bonded=os.path.isdir(f"{folder}/master/bonding") and text(f"{folder}/master/operstate") == "up",
            counters=_counters(f"{folder}/statistics", counters) | _counters(folder, counters),
            comes_and_goes=_target(f"{folder}/device/driver") == "ena" or _is_synthetic(f"{folder}/master"),
            setup=PortSetup(_link(f"{folder}/device", text(f"{folder}/device/device"))) if setups else None,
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
        vendor, kind = (text(f"{root}/bus/pci/devices/{name}/{file}") for file in ("vendor", "class"))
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


def gpu_links(root: Path) -> dict[str, PcieLink]:
    folders = {name: f"{root}/bus/pci/devices/{name}" for name in _names(f"{root}/bus/pci/devices")}
    links = {name: _link(at, text(f"{at}/device")) for name, at in folders.items() if _is_nvidia_gpu(at)}
    return {pci_device(name) or name: link for name, link in links.items() if link}


def _is_nvidia_gpu(folder: str) -> bool:
    return text(f"{folder}/vendor") == NVIDIA and text(f"{folder}/class").startswith(("0x0302", "0x0300"))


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
