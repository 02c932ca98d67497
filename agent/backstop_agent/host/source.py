"""The source that polls the host's mounts and memory controllers. Any file may be absent."""

import asyncio
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from backstop_agent import sysfs
from backstop_agent.host import log
from backstop_agent.readings import Finding, Poll
from backstop_agent.source import Now
from backstop_core.faults import WHOLE_NODE

EVERY = 6
"""Polls. The kernel log tells of all this at once, so a poll only finds what the log no longer holds."""
ALSO_NEEDED = ("/", "/host/usr", "/etc/resolv.conf", "/var/lib/containerd")
"""Paths on the root's and the runtime's file systems. The runtime keeps a container's resolv.conf on its own."""
CLOUD_VOLUMES = re.compile(r"Elastic Block Store|nvme_card-pd|MSFT NVMe Accelerator")
"""The models of the NVMe controllers behind which AWS, Google and Azure attach volumes."""


class Mount(NamedTuple):
    number: str
    point: str
    source: str
    is_read_only: bool
    """The file system itself is, whatever this mount of it allows."""


def _mounts(proc: Path) -> Iterator[Mount]:
    try:
        lines = (proc / "self/mountinfo").read_text(errors="replace").splitlines()
    except OSError:
        return
    for line in lines:
        own, _, shared = (part.split(" ") for part in line.partition(" - "))
        if len(own) > 4 and len(shared) > 2:
            is_read_only = not {"ro", "emergency_ro"}.isdisjoint(shared[2].split(","))
            yield Mount(own[2], own[4].replace("\\040", " "), shared[1], is_read_only)


def _holding(path: Path, mounts: Sequence[Mount]) -> Mount | None:
    """Of two mounts on one point, the later hides the earlier."""
    above = (mount for mount in reversed(mounts) if path.is_relative_to(mount.point))
    return max(above, key=lambda mount: len(mount.point), default=None)


def _below(folder: Path) -> Iterator[str]:
    """The names of a block device and of all that it is made of: its drive, that one's controller, an array's parts."""
    real = Path(os.path.realpath(folder))
    if real.exists():
        yield from (part for part in real.parts[-4:] if real.name.startswith(part))
        whole = real.parent if real.name.startswith(real.parent.name) else real
        for part in whole.glob("slaves/*"):
            yield from _below(part)


def look(proc: Path, root: Path, kubelet: Path) -> tuple[log.Disks, list[Finding]]:
    """`kubelet` is any path on the kubelet's file system."""
    mounts, findings = list(_mounts(proc)), memory_errors(root)
    needed = {mount for path in (kubelet, *map(Path, ALSO_NEEDED)) if (mount := _holding(path, mounts))}
    own = {name for mount in needed for name in _below(root / "dev/block" / mount.number)}
    # Btrfs has no device's number.
    sources = (Path(mount.source).name for mount in needed if mount.source.startswith("/dev/"))
    own |= {name for source in sources for name in _below(root / "class/block" / source)}
    if (mount := _holding(kubelet, mounts)) and mount.is_read_only:
        fault = log.fault("failed", log.FILE_SYSTEM, f"The kubelet's file system on {mount.source} is read-only")
        findings.append(Finding(replace(fault, clears="passing", needs_grant=True)))
    models = {path.parent.name: sysfs.text(str(path)) for path in root.glob("class/nvme/*/model")}
    attached = frozenset(name for name, model in models.items() if CLOUD_VOLUMES.search(model))
    return log.Disks(frozenset(own) or None, attached), findings


def memory_errors(root: Path) -> list[Finding]:
    counts = (sysfs.number(str(path)) or 0 for path in root.glob("devices/system/edac/mc/mc*/ue_count"))
    words = f"Uncorrected errors in the host's memory since the boot: {(count := sum(counts))}"
    return [Finding(log.fault("fence", log.MEMORY, words))] if count else []


class HostSource:
    name = "host"

    def __init__(self, proc: Path, root: Path, kubelet: Path, now: Now) -> None:
        self._places, self._now = (proc, root, kubelet.absolute()), now
        self.disks = look(*self._places)[0]

    async def poll(self) -> Poll:
        disks, findings = await asyncio.to_thread(look, *self._places)
        # A drive that has died is gone from sysfs before all its lines are read.
        own = (self.disks.own or frozenset()) | (disks.own or frozenset())
        self.disks = log.Disks(own or None, self.disks.attached | disks.attached)
        rest = EVERY * self._now().settings.poll_interval
        return Poll(self.name, tuple(findings), frozenset({WHOLE_NODE}), rest=rest)

    def forget(self) -> None:
        pass

    async def close(self) -> None:
        pass
