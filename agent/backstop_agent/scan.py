"""One look at a machine or a saved log, with the agent's own checks and no cluster."""

import dataclasses
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from backstop_agent import health, kernel_log
from backstop_agent.checks import log_formats, nics
from backstop_agent.health import Health
from backstop_agent.nvidia import gpus, xids
from backstop_agent.nvidia.nvml import Prober
from backstop_agent.readings import Poll, pci_device
from backstop_agent.sources import kmsg, sysfs
from backstop_core.errors import BackstopError
from backstop_core.faults import RANK, Fault
from backstop_core.settings import Detection
from backstop_core.text import counted

LONG_AGO = float("-inf")
AMD = "amdgpu"
_AMD_GPU = re.compile(rf"{AMD} ([0-9a-f:.]{{12}}): (.*)")
_TROUBLE = re.compile("error|fail|timeout|reset|fault|hang", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    name: str
    read: bool
    detail: str


@dataclass(frozen=True)
class Scan:
    status: Literal["healthy", "degraded", "failed", "unknown"]
    faults: list[Fault]
    sources: list[Source]
    unwatched: tuple[str, ...] = ()


async def scan(log: Path | None, sysfs_root: Path | None, settings: Detection) -> Scan:
    """Looks at the named inputs only, or with none at this machine."""
    # One look cannot confirm anything, so every sign counts at once.
    settings = settings.model_copy(update={"confirm_polls": 1})
    state, sources = health.start(None, False, "", time.time()), []
    live = not (log or sysfs_root)
    if sysfs_root and not sysfs_root.is_dir():
        raise BackstopError(f"{sysfs_root}: not a folder; it stands for /sys")
    booted_at = time.time() - sysfs.boot(Path("/proc"))[1] if live and Path("/proc/uptime").exists() else LONG_AGO
    if log or live:
        path = log or Path("/dev/kmsg")
        try:
            state, source = _read_log(state, path, settings)
            sources.append(source)
        except OSError as error:
            if log:
                raise BackstopError(f"{log}: {error.strerror}") from error
            sources.append(Source("kernel log", False, f"{path}: {error.strerror}"))
    root = sysfs_root or Path("/sys")
    if live:
        prober = Prober(())
        probe = await prober.probe(settings.probe_timeout, slow_start=settings.start_timeout)
        await prober.stop()
        known = gpus.Known((), settings.expected_gpus, state.record.contained, sysfs.gpu_drivers(root))
        poll, found, _ = gpus.judge(probe, known, gpus.Memory(booted_at), time.time(), settings)
        inventory = replace(
            state.record.inventory, gpus=found or state.record.inventory.gpus, driver=probe.driver or ""
        )
        state = _polled(state.with_record(inventory=inventory), poll, settings)
        sources.append(Source("NVML", not poll.blind, poll.blind or counted(len(probe.gpus), "GPU")))
    if sysfs_root or live:
        state = _not_watching(state, "PCI bus", sysfs.other_gpus(root) + sysfs.other_nics(root))
        ports = sysfs.ports(root, ())
        poll, up, _ = nics.judge(ports, nics.Known(booted_at=booted_at), {}, time.time(), settings)
        state = _polled(state, poll, settings)
        seen = f"{len(up)} of {counted(len(ports or ()), 'port')} up"
        if ports and not up and not settings.expected_ports:
            seen += "; a port that was never seen up counts only if detection.expectedPorts names it"
        sources.append(Source("network ports", not poll.blind, f"{root}: {poll.blind or seen}"))
    faults = [f for f in state.faults if not (f.repair == "seen" and _ends_at_once(f))]
    unwatched = tuple(dict.fromkeys(device for found in state.unwatched.values() for device in found))
    faults.sort(key=lambda fault: (-RANK[fault.severity], fault.device))
    if faults and faults[0].severity != "info":
        return Scan(faults[0].severity, faults, sources, unwatched)
    sees = not state.blind["nvml"] if live else any(source.read for source in sources)
    return Scan("healthy" if sees and not state.blind.get(AMD) else "unknown", faults, sources, unwatched)


def _ends_at_once(fault: Fault) -> bool:
    """Whether the driver's own word that it is over is enough."""
    return fault.reason in xids.ACTION_REASONS or (fault.kind == "nic" and fault.wants_fence)


def _not_watching(state: Health, where: str, devices: tuple[str, ...]) -> Health:
    known = dict.fromkeys((*state.unwatched.get(where, ()), *devices))
    return dataclasses.replace(state, unwatched={**state.unwatched, where: tuple(known)[: health.MAX_FAULTS]})


def _polled(state: Health, poll: Poll, settings: Detection) -> Health:
    """Nothing heals in one look, and a slowdown seen once may be a blip."""
    findings = tuple(
        dataclasses.replace(finding, fault=replace(finding.fault, severity="info"), lasts=0)
        if finding.lasts
        else finding
        for finding in poll.findings
    )
    return health.on_poll(state, Poll(poll.source, findings, blind=poll.blind, unwatched=poll.unwatched), 0, settings)


def _read_log(state: Health, path: Path, settings: Detection) -> tuple[Health, Source]:
    unfinished, previous, passed_over = None, None, 0
    for line in kmsg.saved_lines(path):
        message = log_formats.message(line)
        if "NVRM: Xid" in line and not message.startswith("NVRM: "):
            if log_formats.is_journal_field(line):
                raise BackstopError(f"{path}: this form of the journal cannot be read; give journalctl -k -o short")
            passed_over += 1
        if amd := _AMD_GPU.match(message):
            state = _not_watching(state, AMD, (f"{pci_device(amd[1])} (AMD)",))
            state = state.with_blindness(AMD, "it logged trouble") if _TROUBLE.search(amd[2]) else state
        if message != previous:
            item, unfinished = kernel_log.read(message, unfinished, settings)
            state = health.on_log(state, item, 0, settings) if item else state
        previous = message
    if previous is None:
        return state, Source("kernel log", False, f"{path}: it is empty")
    others = f"; passed over {counted(passed_over, 'Xid line')} not known to be the kernel's" if passed_over else ""
    return state, Source("kernel log", True, f"{path}{others}")
