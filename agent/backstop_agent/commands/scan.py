"""One look at a machine or a saved log, with the agent's own checks and no cluster."""

import dataclasses
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from backstop_agent import health, sysfs
from backstop_agent.commands import saved_log
from backstop_agent.commands.saved_log import Log, Place, Run
from backstop_agent.health import Health
from backstop_agent.host import source as host
from backstop_agent.kernel_log import kmsg
from backstop_agent.network import ports as network_ports
from backstop_agent.nvidia import gpus
from backstop_agent.nvidia.nvml import Prober
from backstop_agent.readings import Poll
from backstop_core.errors import BackstopError
from backstop_core.faults import Fault
from backstop_core.settings import Detection
from backstop_core.text import counted, listed

LONG_AGO = float("-inf")
Status = Literal["healthy", "degraded", "failed", "unknown"]


@dataclass(frozen=True)
class Source:
    name: str
    read: bool
    detail: str


@dataclass(frozen=True)
class Scan:
    status: Status
    faults: list[Fault]
    sources: list[Source]
    unwatched: tuple[str, ...] = ()
    places: list[Place] = field(default_factory=list)
    """Where each fault is first logged, in the order of `faults`."""
    passed_over: tuple[int, ...] = ()
    """The numbers of the first lines that look like faults and were not understood."""


async def scan(log: Path | None, sysfs_root: Path | None, settings: Detection) -> Scan:
    """Looks at the named inputs only, or with none at this machine."""
    # One look cannot confirm anything, so every sign counts at once.
    settings = settings.model_copy(update={"confirm_polls": 1})
    return _scan_inputs(log, sysfs_root, settings) if log or sysfs_root else await _scan_machine(settings)


async def _scan_machine(settings: Detection) -> Scan:
    root = Path("/sys")
    disks, of_host = host.look(Path("/proc"), root, Path("/var/lib/kubelet"))
    read = Log(settings, disks)
    booted_at = time.time() - sysfs.boot(Path("/proc"))[1] if Path("/proc/uptime").exists() else LONG_AGO
    kernel_log = _read_log(read, Path("/dev/kmsg"))
    # The probes carry on from the log, so that both can speak of one fault.
    machine = read.runs.pop("", None) or read.new_run()
    machine.state = _polled(machine.state, Poll("host", tuple(of_host)), settings)
    machine.state, nvml = await _probe(machine.state, root, booted_at, settings)
    machine.state, network = _read_ports(machine.state, root, booted_at, settings)
    return _result(machine, read, [kernel_log, nvml, network], sees=nvml.read)


def _scan_inputs(log: Path | None, sysfs_root: Path | None, settings: Detection) -> Scan:
    if sysfs_root and not sysfs_root.is_dir():
        raise BackstopError(f"{sysfs_root}: not a folder; it stands for /sys")
    read, sources = Log(settings), []
    machine = read.new_run()
    if log:
        sources.append(_read_log(read, log))
        if not sources[0].read:
            raise BackstopError(sources[0].detail)
    if sysfs_root:
        machine.state, network = _read_ports(machine.state, sysfs_root, LONG_AGO, settings)
        narrow = gpus.narrow_links(sysfs.gpu_links(sysfs_root))
        for poll in (Poll("host", tuple(host.memory_errors(sysfs_root))), Poll("nvml", tuple(narrow))):
            machine.state = _polled(machine.state, poll, settings)
        sources.append(network)
    return _result(machine, read, sources, sees=any(source.read for source in sources))


def _result(machine: Run, read: Log, sources: list[Source], sees: bool) -> Scan:
    """Joins the faults of the machine that was looked at with those that only the log tells of."""
    found = [(f, machine.places.get(health.key(f), Place())) for f in machine.state.faults if not saved_log.is_over(f)]
    found = sorted((*found, *read.found()), key=lambda f: (f[1].earlier_boot, -f[0].rank, f[1].host, f[0].device))
    unwatched = (*sorted(read.amd_gpus), *machine.state.unwatched.get("sysfs", ()))
    return Scan(
        _status(found, sees, doubts=bool(read.passed_over)),
        [fault for fault, _ in found],
        sources,
        tuple(dict.fromkeys(unwatched)),
        [place for _, place in found],
        tuple(read.passed_over_at),
    )


def _status(found: list[tuple[Fault, Place]], sees: bool, doubts: bool) -> Status:
    present = {fault.severity for fault, place in found if not place.earlier_boot}
    if "failed" in present:
        return "failed"
    # A log cannot show whether a reboot has mended a fault.
    if doubts or any(place.earlier_boot and fault.wants_fence for fault, place in found):
        return "unknown"
    return "degraded" if "degraded" in present else "healthy" if sees else "unknown"


async def _probe(state: Health, root: Path, booted_at: float, settings: Detection) -> tuple[Health, Source]:
    prober, inventory = Prober(()), state.record.inventory
    probe = await prober.probe(settings.probe_timeout, slow_start=settings.start_timeout)
    await prober.stop()
    known = gpus.Known((), settings.expected_gpus, state.record.contained, sysfs.gpu_drivers(root))
    poll, found, _ = gpus.judge(probe, known, gpus.Memory(booted_at), time.time(), settings)
    inventory = replace(inventory, gpus=found or inventory.gpus, driver=probe.driver or inventory.driver)
    source = Source("NVML", not poll.error, poll.error or counted(len(probe.gpus), "GPU"))
    return _polled(state.with_record(inventory=inventory), poll, settings), source


def _read_ports(state: Health, root: Path, booted_at: float, settings: Detection) -> tuple[Health, Source]:
    ports = sysfs.ports(root, ())
    poll, up, _ = network_ports.judge(ports, network_ports.Known(booted_at=booted_at), {}, time.time(), settings)
    poll = dataclasses.replace(poll, unwatched=sysfs.other_gpus(root) + sysfs.other_nics(root) + poll.unwatched)
    seen = f"{len(up)} of {counted(len(ports or ()), 'port')} up"
    if ports and not up and not settings.expected_ports:
        seen += "; a port that was never seen up counts only if detection.expectedPorts names it"
    return _polled(state, poll, settings), Source("network ports", not poll.error, f"{root}: {poll.error or seen}")


def _polled(state: Health, poll: Poll, settings: Detection) -> Health:
    """Nothing heals in one look, and a slowdown seen once may be a blip."""
    findings = tuple(
        dataclasses.replace(finding, fault=replace(finding.fault, severity="info"), lasts=0)
        if finding.lasts
        else finding
        for finding in poll.findings
    )
    return health.on_poll(state, Poll(poll.source, findings, error=poll.error, unwatched=poll.unwatched), 0, settings)


def _read_log(log: Log, path: Path) -> Source:
    try:
        for first, lines in kmsg.saved_batches(path):
            log.take(first, lines)
    except OSError as error:
        return Source("kernel log", False, f"{path}: {error.strerror}")
    doubts = ""
    if numbers := listed(map(str, log.passed_over_at), saved_log.MAX_LISTED):
        doubts = f"; passed over {counted(log.passed_over, 'line')} that may be a fault, at line {numbers}"
    if not log.has_kernel_line:
        cause = f"no line of the kernel's among its {counted(log.lines, 'line')}" if log.lines else "it is empty"
        return Source("kernel log", False, f"{path}: {cause}{doubts}. Give what dmesg or journalctl -k -o short prints")
    seen = f"{counted(log.lines, 'line')}, and understood {log.understood} about boots, devices or drivers"
    return Source("kernel log", True, f"{path}: {seen}{doubts}")
