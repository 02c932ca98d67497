"""Whether each GPU works, spins or idles. It is told only when that has changed for some time.

A GPU that waits in a collective shows 100% use, as one that trains does. It differs in all else: it leaves its memory
alone, draws little power and moves no data. Whatever is in doubt counts as work, since only rest can stall a gang.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from backstop_agent.readings import GpuReading, Load
from backstop_core.faults import Activity


class Limit(NamedTuple):
    value: float
    meaning: str
    origin: str


LIMITS = {
    "kernels": Limit(95, "A kernel runs for at least this percentage of the time", "sichek"),
    "memory": Limit(5, "Memory is in use for less than this percentage of the time", "sichek"),
    "watts": Limit(100, "Power is below this many watts, or else below the next line's share", "sichek"),
    "power share": Limit(160 / 700, "Power is below this share of the GPU's limit", "sichek's 160 W for an H100"),
    "pcie": Limit(300e6, "PCIe carries fewer bytes a second than this, each way", "sichek"),
    "nvlink": Limit(0, "The NVLink counters rise by no more than this", "Ours"),
    "rdma": Limit(
        1e6, "The node's RDMA ports carry fewer bytes a second than this", "Ours. ByteRobust asks for no traffic"
    ),
}
"""A GPU spins if all of these hold. docs/jobs/stalls.md has a table that is generated from this one."""
WORK_SHARE, REST_SHARE = 0.1, 0.5
"""Of `stalledAfter`: for how long a GPU must compute to have worked, and must rest before that is told."""

Doing = Literal["computes", "stirs", "spins", "idles"]
"""A GPU that stirs shows some sign of life, but no sure sign of the work that a hang interrupts."""


class Sample(NamedTuple):
    at: float
    load: Load
    rdma: int | None = None
    """The bytes that the node's RDMA ports have carried."""


@dataclass(frozen=True, slots=True)
class Watch:
    """What we have seen one GPU do for one pod."""

    pod: str
    last: Sample
    moved_at: float
    worked_for: float = 0
    doing: Doing = "stirs"


def any_rests(gpus: tuple[GpuReading, ...]) -> bool:
    """Only then do the RDMA counters matter. Each read of one is a command to its card."""
    return any(gpu.load and not _computes(gpu.load) for gpu in gpus)


def _computes(load: Load) -> bool:
    most = max(LIMITS["watts"].value, LIMITS["power share"].value * (load.max_watts or 0))
    return load.kernels > 0 and (load.memory >= LIMITS["memory"].value or (load.watts or 0) >= most)


def _moves_data(before: Sample, now: Sample) -> bool:
    old, new, seconds = before.load, now.load, max(now.at - before.at, 0.001)
    # The PCIe counters wrap at 32 bits.
    pcie = max(
        ((b - a) % 2**32 if b < a else b - a for a, b in zip(old.pcie or (), new.pcie or (), strict=False)), default=0
    )
    rdma = abs(now.rdma - before.rdma) if now.rdma is not None and before.rdma is not None else 0
    nvlink = abs((new.nvlink or 0) - (old.nvlink or 0))
    return (
        nvlink > LIMITS["nvlink"].value
        or pcie / seconds >= LIMITS["pcie"].value
        or rdma / seconds >= LIMITS["rdma"].value
    )


def doing(before: Sample, now: Sample) -> Doing:
    load = now.load
    if _computes(load):
        return "computes"
    # A small model can stay within every limit, but its use of memory does not stand still.
    if _moves_data(before, now) or load.memory != before.load.memory or 0 < load.kernels < LIMITS["kernels"].value:
        return "stirs"
    return "spins" if load.kernels else "idles"


def watched(
    watches: Mapping[str, Watch], samples: Mapping[str, Sample], pods: Mapping[str, str], told: Mapping[str, Activity]
) -> dict[str, Watch]:
    """All are by device. `pods` has the GPUs that one pod holds alone. `told` may be an earlier agent's."""
    found = {}
    for device in samples.keys() & pods.keys():
        sample, pod, watch = samples[device], pods[device], watches.get(device)
        if not watch or watch.pod != pod:
            had_worked = device in told and told[device].pod == pod and told[device].has_worked
            found[device] = Watch(pod, sample, sample.at, float("inf") if had_worked else 0)
            continue
        now = doing(watch.last, sample)
        worked = sample.at - watch.last.at if now == "computes" else 0
        moved_at = watch.moved_at if now in ("spins", "idles") else sample.at
        found[device] = replace(watch, last=sample, moved_at=moved_at, worked_for=watch.worked_for + worked, doing=now)
    return found


def to_tell(
    watches: Mapping[str, Watch], told: Mapping[str, Activity], stalled_after: float, offset: float = 0
) -> dict[str, Activity]:
    """`offset` turns the samples' times into the time of day."""
    found = {}
    for device, watch in sorted(watches.items()):
        has_worked, before = watch.worked_for >= WORK_SHARE * stalled_after, told.get(device)
        if watch.last.at - watch.moved_at >= REST_SHARE * stalled_after:
            is_same_rest = before and before.pod == watch.pod and abs(before.since - watch.moved_at - offset) < 2
            since = before.since if before and is_same_rest else round(watch.moved_at + offset, 1)
            found[device] = Activity(watch.pod, "spins" if watch.doing == "spins" else "idles", since, has_worked)
        elif has_worked:
            found[device] = Activity(watch.pod, "works", has_worked=True)
    return found


def samples_of(gpus: tuple[GpuReading, ...], at: float, rdma: int | None) -> dict[str, Sample]:
    """Without its power, or with a query that failed, a GPU is not measured. MIG gives no use of the whole GPU."""
    return {
        gpu.device: Sample(at, gpu.load, rdma)
        for gpu in gpus
        if gpu.device and gpu.load and gpu.load.watts is not None and not (gpu.error or gpu.mig_enabled)
    }
