"""Which GPUs the device plugin withholds, and whether a harmless Xid explains that.

A plugin that is away looks the same on the Node as one that withholds every GPU. Only its socket tells them apart.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from backstop_agent import health as machine
from backstop_agent.health import Health
from backstop_agent.nvidia import xids
from backstop_agent.pods import holders
from backstop_agent.readings import GPU_LOST, Allocation, Finding, Logged, Poll
from backstop_core.faults import WITHDRAWN, WITHHELD, Fault, Gpu, HealthRecord
from backstop_core.settings import Detection, Settings
from backstop_core.xid_table import XIDS

SOURCE = "plugin"
LOST_XID = 79
REACTS_WITHIN = 60
"""A GPU that is still offered this many seconds after an Xid was not withdrawn for that Xid."""


class Plugin(NamedTuple):
    is_short: bool
    """The Node's allocatable is below its capacity. A GPU that the plugin was never meant to offer is in neither."""
    answers: bool | None
    """Whether its socket accepts a connection. None if that is not known."""


def socket_patterns(resources: Collection[str]) -> list[str]:
    """NVIDIA's plugin names a socket after each resource, and GKE's after the time at which it started."""
    return [*(f"nvidia-{name.rpartition('/')[2]}.sock" for name in resources), "nvidiaGPU*.sock"]


def on_log(health: Health, item: Logged, at: float, settings: Detection) -> Health:
    """The plugin never takes a GPU back, so the line is remembered however old it is."""
    if not (isinstance(item, Fault) and item.kind == "gpu" and _is_known(item, settings)):
        return health
    noted = health.record.harmless_xids
    # A storm of lines must not become a storm of writes.
    is_noted = at - noted.get(item.device, 0) < REACTS_WITHIN / 2
    is_full = item.device not in noted and len(noted) >= machine.MAX_FAULTS
    if item.severity == "failed" or item.xid in xids.PLUGIN_IGNORES or is_noted or is_full:
        return health
    return health.with_record(harmless_xids={**noted, item.device: round(at)})


def _is_known(fault: Fault, settings: Detection) -> bool:
    return fault.xid in XIDS or fault.xid in settings.xids


def on_allocation(health: Health, allocation: Allocation, plugin: Plugin, now: float, settings: Settings) -> Health:
    record, gpus = health.record, health.record.inventory.gpus
    offered = holders.ids_by_gpu(allocation.offered or (), gpus, settings)
    offers_none = allocation.offered is not None and not offered
    is_away = offers_none and plugin.answers is False and health.blind.get("nvml") == ""
    health = health.with_record(plugin_away=is_away)
    is_live = bool(offered) or (offers_none and plugin.answers)
    if not is_live or holders.UNRESOLVED in offered:
        return machine.on_poll(health, Poll(SOURCE), now, settings.detection)

    withheld = _withheld(allocation, offered, plugin, record, settings)
    if offers_none:
        withheld = _not_for_a_lost_gpu(withheld, record, settings.detection)
    noted = record.harmless_xids.items()
    health = health.with_record(harmless_xids={d: at for d, at in noted if d in withheld or now - at < REACTS_WITHIN})
    poll = Poll(SOURCE, _findings(withheld, offered, record, settings), frozenset(gpu.device for gpu in gpus))
    return machine.on_poll(health, poll, now, settings.detection)


def _withheld(
    allocation: Allocation, offered: Mapping[str, set[str]], plugin: Plugin, record: HealthRecord, settings: Settings
) -> list[str]:
    gpus = record.inventory.gpus
    held = holders.ids_by_gpu((device for devices in allocation.pods.values() for device in devices), gpus, settings)
    return [gpu.device for gpu in gpus if _is_withheld(gpu, offered, held, plugin, record)]


def _not_for_a_lost_gpu(withheld: list[str], record: HealthRecord, settings: Detection) -> list[str]:
    """NVIDIA's plugin withholds every GPU if it cannot ask which one an Xid is about. The others' jobs are well."""
    lost = [fault.since for fault in record.faults if fault.reason == GPU_LOST or fault.xid == LOST_XID]
    if not lost:
        return withheld
    # Without the kernel log, we may learn of the lost GPU a poll later than the plugin does.
    return [f.device for f in record.faults if f.is_withdrawal and f.since < min(lost) - 2 * settings.poll_interval]


def _findings(
    withheld: list[str], offered: Collection[str], record: HealthRecord, settings: Settings
) -> tuple[Finding, ...]:
    # A fault that fences the node says more about its GPU than the withdrawal does.
    fenced = {fault.device for fault in record.faults if fault.wants_fence and not fault.is_withdrawal}
    offer = f"offers {len(record.inventory.gpus) - len(withheld) if offered else 0} of {len(record.inventory.gpus)}"
    return tuple(_finding(gpu, offer, gpu in offered, record, settings) for gpu in withheld if gpu not in fenced)


def _is_withheld(
    gpu: Gpu, offered: Mapping[str, set[str]], held: Mapping[str, set[str]], plugin: Plugin, record: HealthRecord
) -> bool:
    if not (ids := offered.get(gpu.device)):
        # A plugin that restarts may leave the GPU out of the capacity too.
        return plugin.is_short or gpu.device in record.harmless_xids or bool(record.holders.get(gpu.device))
    # The plugin marks only one part of a GPU that is shared or divided.
    parts = {id_.partition("::")[0] for id_ in ids}
    lacks_instance = not parts.isdisjoint(gpu.mig) and not parts.issuperset(gpu.mig)
    lacks_replica = _replicas(ids) in range(1, max(map(_replicas, offered.values())))
    return plugin.is_short and (lacks_instance or lacks_replica or not ids.issuperset(held.get(gpu.device, ())))


def _replicas(ids: Collection[str]) -> int:
    """How many replicas of a whole GPU are among these ids."""
    return sum(id_.startswith("GPU-") and "::" in id_ for id_ in ids)


def _finding(device: str, offer: str, in_part: bool, record: HealthRecord, settings: Settings) -> Finding:
    gpu_faults = [fault for fault in record.faults if fault.device == device]
    has_unknown_xid = any(fault.xid is not None and not _is_known(fault, settings.detection) for fault in gpu_faults)
    reason = WITHDRAWN if device in record.harmless_xids and not has_unknown_xid else WITHHELD
    # The Xids behind the first judgement are forgotten before the plugin offers the GPU again.
    reason = next((fault.reason for fault in gpu_faults if fault.is_withdrawal), reason)
    if reason == WITHDRAWN:
        message = f"The device plugin withdrew this GPU after a harmless Xid, and {offer}"
    else:
        message = f"The device plugin withholds this GPU, and {offer}"
    # New pods would land on the parts of a broken GPU that are still offered.
    fences = in_part and reason == WITHHELD
    fault = Fault(device, "gpu", "degraded", reason, message, closes_node=fences, needs_grant=fences, clears="passing")
    return Finding(fault, confirm=True, backdated=True)
