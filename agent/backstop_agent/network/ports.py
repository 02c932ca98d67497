"""Judges network ports. Only those that were seen up, or are configured as expected, can fence the node."""

import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from backstop_agent import counters, pcie
from backstop_agent.readings import PORT_MISSING, Finding, Poll, PortReading, PortSetup, pci_device
from backstop_core.faults import WHOLE_NODE, Fault, Port, Severity
from backstop_core.settings import Detection, matches
from backstop_core.text import duration

ERRORS_PER_HOUR = {
    "symbol_error": 120,
    "link_error_recovery": 12,
    "local_link_integrity_errors": 0,
    "excessive_buffer_overrun_errors": 2,
    "port_rcv_errors": 120,
    "rx_crc_errors": 120,
    "no_completion_cmds": 0,
}
DROP_COUNTERS = ("link_downed", "carrier_down_count")
_SEEN_DROPS = "drops seen by polling"


@dataclass(frozen=True, slots=True)
class PortMemory:
    up: bool = False
    counts: Mapping[str, counters.Counter] = field(default_factory=dict)
    setup: PortSetup = field(default_factory=PortSetup)


Key = tuple[str, str]
"""A card's device, and a port of that card."""
Memory = Mapping[Key, PortMemory]


@dataclass(frozen=True, slots=True)
class Known:
    inventory: tuple[Port, ...] = ()
    booted_at: float = float("-inf")
    on_bus: Collection[str] = ()
    """The remembered cards whose PCI entry is still there."""
    lent: Collection[str] = ()
    """The cards of which a pod holds a function, and so may have moved into its namespace."""


def judge(
    readings: Sequence[PortReading] | None, known: Known, memory: Memory, now: float, settings: Detection
) -> tuple[Poll, tuple[Port, ...], Memory]:
    if readings is None:
        return Poll("sysfs", error="sysfs lists no network devices"), known.inventory, memory
    booting = now < known.booted_at + settings.boot_grace
    ports = {(p.device, p.port): p for p in readings if not _named(p, settings.ignored_ports)}
    unpluggable = {key for key, p in ports.items() if p.comes_and_goes and not _named(p, settings.expected_ports)}
    inventory = _inventory(ports, unpluggable, known, booting, settings)
    judged = {key: p for key, p in ports.items() if key in inventory or _named(p, settings.expected_ports)}
    memory = {} if booting else {key: _remember(p, memory.get(key), now, settings) for key, p in judged.items()}

    gone = [port for key, port in inventory.items() if key not in ports]
    unjudged = [port for key, port in ports.items() if key not in judged and key not in unpluggable]
    faults = (
        *_present(judged, memory, settings),
        *_badly_set_up(judged, memory, known.lent),
        *_down_among_sisters(unjudged, list(ports.values())),
        *_absent(gone, readings, known, settings),
    )
    findings = (*(Finding(fault, confirm=True, muted=booting) for fault in faults), *_dead_and_off(judged, inventory))
    unwatched = tuple(f"{ports[key].name} (the cloud may unplug it)" for key in sorted(unpluggable))
    poll = Poll("sysfs", findings, _answered(readings, judged), unwatched=unwatched)
    return poll, tuple(inventory[key] for key in sorted(inventory)), memory


def _inventory(
    ports: Mapping[Key, PortReading], unpluggable: Collection[Key], known: Known, booting: bool, settings: Detection
) -> dict[Key, Port]:
    """The ports to remember: those that were ever up, unless they are ignored, come and go, or were taken out."""
    inventory = {(p.device, p.port): p for p in known.inventory if not _named(p, settings.ignored_ports)}
    for key, port in ports.items():
        if key in unpluggable:
            inventory.pop(key, None)
        elif port.state == "up":
            remembered = inventory.get(key, Port(port.device, port.port, ""))
            inventory[key] = replace(remembered, name=port.name, went_down=False, unseen=False)
        elif key in inventory:
            went_down = inventory[key].went_down or (port.state == "down" and not booting)
            inventory[key] = replace(inventory[key], went_down=went_down, unseen=False)
    if booting:
        return inventory
    return {key: p for key, p in inventory.items() if not _was_taken_out(p, known, settings)}


def _present(judged: Mapping[Key, PortReading], memory: Memory, settings: Detection) -> Iterator[Fault]:
    """The faults of the ports that sysfs lists."""
    for port in judged.values():
        yield from _state(port, settings)
    yield from _slower([port for port in judged.values() if port.state == "up"])
    for key, past in memory.items():
        yield from _history(judged[key], past, settings)


def _badly_set_up(judged: Mapping[Key, PortReading], memory: Memory, lent: Collection[str]) -> Iterator[Fault]:
    setups = {key: past.setup for key, past in memory.items()}
    links = {device: setup.link for (device, _), setup in setups.items() if setup.link}
    for device, link in links.items():
        if link.width < (expected := pcie.expected_width(link, links.values())):
            message = f"The PCIe link runs x{link.width}, and should have at least {expected} lanes"
            yield _fault(device, "degraded", "NicPcieNarrow", message)
    for key, setup in setups.items():
        port = judged[key]
        sisters = [setups[other].gids for other in setups if _are_sisters(port, judged[other])]
        # A port with no IP address is only wrong where the others have one. A bond or a pod may have taken it over.
        is_odd = setup.gids == "link-local" and sisters.count("routable") * 2 > len(sisters)
        if (is_odd or setup.gids == "none") and not (port.bonded or port.device in lent):
            message = f"Port {port.name} is up, but has no RoCE v2 GID that others can reach"
            yield _fault(port.device, "degraded", "PortLacksAddress", message)


def _are_sisters(port: PortReading, other: PortReading) -> bool:
    """Whether the two are the same port of two cards of one model."""
    return other.device != port.device and (port.layer, port.model, port.port) == (other.layer, other.model, other.port)


def _down_among_sisters(unjudged: Sequence[PortReading], every: Sequence[PortReading]) -> Iterator[Fault]:
    """For the ports that we have never seen up. Such a port may have no cable on purpose, so it fences nothing."""
    for port in (port for port in unjudged if port.state == "down" and port.layer != "netdev"):
        states = [other.state for other in every if _are_sisters(port, other)]
        is_alone = len(states) >= 2 and set(states) == {"up"}
        if is_alone or (port.was_used and "up" in states):
            before = ", although it has been up since the boot," if port.was_used else ""
            message = f"Port {port.name} is {port.detail}{before} while {states.count('up')} like it are up"
            yield _fault(port.device, "degraded", "PortDownAlone", message)


def _dead_and_off(judged: Mapping[Key, PortReading], inventory: Mapping[Key, Port]) -> Iterator[Finding]:
    """Switching a dead port off does not mend it."""
    for key, port in judged.items():
        if port.state == "switched-off" and key in inventory and inventory[key].went_down:
            yield Finding(_down(port), muted=True)


def _answered(readings: Sequence[PortReading], judged: Mapping[Key, PortReading]) -> frozenset[str]:
    """A card that is now ignored counts as answering, or its old fault would keep the node fenced for ever."""
    unread = {port.device for port in judged.values() if port.state == "unreadable"}
    return frozenset({WHOLE_NODE, *(port.device for port in readings)} - unread)


def _was_taken_out(port: Port, known: Known, settings: Detection) -> bool:
    return port.unseen and port.device not in known.on_bus and not _named(port, settings.expected_ports)


def _named(port: Port | PortReading, globs: tuple[str, ...]) -> bool:
    if not globs:
        return False
    function, _, number = port.port.partition("/")
    forms = (port.name, f"{port.name}/{number}", f"{port.name}:{number}", port.device, f"{port.device}.{function}")
    return any(matches(form, globs) for form in forms)


def _fault(device: str, severity: Severity, reason: str, message: str) -> Fault:
    return Fault(device, "nic", severity, reason, message, needs_grant=severity == "failed", clears="passing")


def _down(port: PortReading) -> Fault:
    return _fault(
        port.device, "degraded" if port.bonded else "failed", "PortDown", f"Port {port.name} is {port.detail}"
    )


def _state(port: PortReading, settings: Detection) -> Iterator[Fault]:
    if port.state == "down" or (port.state == "switched-off" and _named(port, settings.expected_ports)):
        yield _down(port)
    elif port.state == "waiting":
        message = f"Port {port.name} is {port.detail}: it waits for the subnet manager"
        yield _fault(port.device, "degraded", "PortWaiting", message)


def _slower(ports: Sequence[PortReading]) -> Iterator[Fault]:
    for port in ports:
        others = [p for p in ports if (p.layer, p.model) == (port.layer, port.model) and p.device != port.device]
        rates = [p.megabits for p in others if p.megabits]
        # Several cards at one lower rate are another network, such as storage.
        if port.megabits and rates and port.megabits not in rates:
            usual = max(statistics.multimode(rates))
            if port.megabits < usual:
                message = f"Port {port.name} runs at {port.megabits / 1000:g} Gb/s, its siblings at {usual / 1000:g}"
                yield _fault(port.device, "degraded", "PortSlow", message)


def _remember(port: PortReading, before: PortMemory | None, now: float, settings: Detection) -> PortMemory:
    if port.state == "switched-off":
        # The kernel counts that as a drop too.
        return PortMemory(counts={_SEEN_DROPS: counters.Counter(0)})
    before = before or PortMemory()
    drops = before.counts.get(_SEEN_DROPS, counters.Counter(0)).value + (before.up and port.state == "down")
    counts = {}
    # Not every poll reads every counter.
    unread = {name: counter.value for name, counter in before.counts.items()}
    for name, value in {**unread, **port.counters, _SEEN_DROPS: drops}.items():
        window = settings.flap_window if name in (*DROP_COUNTERS, _SEEN_DROPS) else 3600
        counts[name] = counters.advance(before.counts.get(name), value, now, window)
    return PortMemory(port.state == "up", counts, port.setup or before.setup)


def _history(port: PortReading, past: PortMemory, settings: Detection) -> Iterator[Fault]:
    drops = max(past.counts[name].rise for name in (*DROP_COUNTERS, _SEEN_DROPS) if name in past.counts)
    if drops >= settings.flaps:
        message = f"Port {port.name} dropped {drops} times in {duration(settings.flap_window)}"
        yield _fault(port.device, "degraded" if port.bonded else "failed", "PortFlapping", message)
    for name, limit in {**ERRORS_PER_HOUR, **settings.port_errors_per_hour}.items():
        if name in past.counts and past.counts[name].rise > limit:
            message = f"Port {port.name}: {name} rose by {past.counts[name].rise} in an hour; the limit is {limit}"
            yield _fault(port.device, "degraded", "PortErrors", message)


def _absent(
    gone: Sequence[Port], readings: Sequence[PortReading], known: Known, settings: Detection
) -> Iterator[Fault]:
    for port in gone:
        if port.device not in known.on_bus:
            yield _fault(port.device, "failed", "PortVanished", f"Port {port.name} and its card are gone")
        elif port.device not in known.lent:
            # A network plugin may have moved it into a pod without the kubelet knowing.
            severity: Severity = "failed" if _named(port, settings.expected_ports) else "degraded"
            yield _fault(port.device, severity, "PortVanished", f"Port {port.name} is gone from its card")
    present: list[Port | PortReading] = [*readings, *gone]
    for glob in settings.expected_ports:
        if not any(_named(port, (glob,)) for port in present) and pci_device(glob) not in known.lent:
            yield _fault(pci_device(glob) or WHOLE_NODE, "failed", PORT_MISSING, f"No port matches {glob}")
