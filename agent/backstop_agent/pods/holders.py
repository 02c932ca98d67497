"""From the kubelet's device ids to physical devices, and so from a failed device to its pods."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from backstop_agent.readings import Allocation
from backstop_core import names
from backstop_core.faults import WHOLE_NODE, Gpu, Holder, Kind
from backstop_core.settings import Settings

UNRESOLVED = "?"
_BY_MINOR = re.compile(r"(?:nvidia|gpu-)([0-9]{1,4})(?:[/-].*)?")


@dataclass(frozen=True, slots=True)
class Sighting:
    devices: frozenset[tuple[str, str]]
    first: float
    last: float


@dataclass(frozen=True, slots=True)
class History:
    """Pods seen lately. The kubelet forgets a pod as soon as it ends, and a fault may be what ended it."""

    pods: Mapping[str, Sighting] = field(default_factory=dict)
    cards: Mapping[str, str] = field(default_factory=dict)
    at: float | None = None

    def fresh(self, now: float, settings: Settings) -> bool:
        return self.at is not None and now - self.at <= _span(settings)

    @property
    def lent(self) -> frozenset[str]:
        return frozenset(self.cards.values())


def _span(settings: Settings) -> float:
    """Long enough for a soft sign to be confirmed."""
    return max(10, (settings.detection.confirm_polls + 2) * settings.detection.poll_interval)


def remember(history: History, allocation: Allocation, now: float, settings: Settings) -> History:
    pods = {pod: seen for pod, seen in history.pods.items() if now - seen.last <= _span(settings)}
    for pod, devices in allocation.pods.items():
        before = history.pods.get(pod)
        stayed = before and before.devices == devices and before.last == history.at
        pods[pod] = Sighting(devices, before.first if before and stayed else now, now)
    held = {id_ for seen in pods.values() for _, id_ in seen.devices}
    cards = {id_: card for id_, card in {**history.cards, **allocation.cards}.items() if id_ in held}
    return History(pods, cards, now)


def gpu_of(resource: str, id_: str, gpus: tuple[Gpu, ...], settings: Settings) -> str | None:
    """The GPU behind an id: its device, UNRESOLVED, or None if the id is not a GPU's."""
    id_ = id_.partition("::")[0]
    if not (id_.startswith(("GPU-", "MIG-")) or resource == names.DRA_DRIVER or settings.is_accelerator(resource)):
        return None
    for gpu in gpus:
        if id_ == gpu.uuid:
            return gpu.device
    minor = _BY_MINOR.fullmatch(id_)
    for gpu in gpus:
        by_uuid = id_ in gpu.mig or id_.startswith((f"MIG-{gpu.uuid}/", f"{gpu.uuid}-"))
        if by_uuid or (minor and int(minor[1]) == gpu.minor):
            return gpu.device
    return UNRESOLVED


def holders(device: str, kind: Kind, history: History, gpus: tuple[Gpu, ...], settings: Settings) -> list[Holder]:
    found = []
    for pod, seen in sorted(history.pods.items()):
        if kind == "nic":
            # A shared RDMA slot names no card: its holder can use them all.
            shared = any(r.startswith("rdma/") and id_ not in history.cards for r, id_ in seen.devices)
            own = any(history.cards.get(id_) == device for _, id_ in seen.devices)
            certain, possible = own or (shared and device != WHOLE_NODE), shared
        else:
            on = {gpu_of(resource, id_, gpus, settings) for resource, id_ in seen.devices} - {None}
            certain = bool(on) if kind == "switch" else device in on
            possible = bool(on) and (device == WHOLE_NODE or UNRESOLVED in on)
        if certain or possible:
            found.append(Holder(pod, round(seen.first, 3), certain))
    return found


def by_gpu(sightings: Mapping[str, Sighting], gpus: tuple[Gpu, ...], settings: Settings) -> dict[str, list[str]]:
    """These pods, by each GPU that they hold or by UNRESOLVED."""
    found: dict[str, list[str]] = {}
    for pod, seen in sorted(sightings.items()):
        for device in ids_by_gpu(seen.devices, gpus, settings):
            found.setdefault(device, []).append(pod)
    return found


def sole(history: History, gpus: tuple[Gpu, ...], settings: Settings) -> dict[str, str]:
    """By GPU, the pod that has it alone now. A pod whose GPU we cannot tell may share any."""
    found = by_gpu({pod: seen for pod, seen in history.pods.items() if seen.last == history.at}, gpus, settings)
    return {} if UNRESOLVED in found else {device: pods[0] for device, pods in found.items() if len(pods) == 1}


def ids_by_gpu(devices: Iterable[tuple[str, str]], gpus: tuple[Gpu, ...], settings: Settings) -> dict[str, set[str]]:
    """The kubelet's ids, by the GPU behind them or UNRESOLVED."""
    found: dict[str, set[str]] = {}
    for resource, id_ in devices:
        if gpu := gpu_of(resource, id_, gpus, settings):
            found.setdefault(gpu, set()).add(id_)
    return found


def withheld(devices: set[str], allocation: Allocation, gpus: tuple[Gpu, ...], settings: Settings) -> bool:
    """Whether the device plugin is running, and offers no part of these GPUs."""
    offered = ids_by_gpu(allocation.offered or (), gpus, settings).keys()
    return bool(offered) and devices <= {gpu.device for gpu in gpus} and not offered & {UNRESOLVED, *devices}
