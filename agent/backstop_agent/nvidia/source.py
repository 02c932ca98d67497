"""The source that polls GPUs through NVML."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

from backstop_agent import sysfs
from backstop_agent.nvidia import activity, gpus
from backstop_agent.nvidia.nvml import Prober
from backstop_agent.pods import holders
from backstop_agent.readings import Poll, Probe
from backstop_agent.source import Now, steady_time
from backstop_core import names
from backstop_core.faults import Activity
from backstop_core.repair_labels import DEPLOY
from backstop_core.settings_file import LiveSettings

REST_FACTOR, MAX_REST_SECONDS = 10, 300


def pausing_label(labels: Mapping[str, str]) -> str:
    """The label by which the GPU Operator, or a tool that resets GPUs, asks everyone to let go of the driver."""
    for key, value in sorted(labels.items()):
        if key.startswith(DEPLOY) and ("paused-for-" in value or (key, value) == (f"{DEPLOY}client", "false")):
            return f"{key}={value}"
    return ""


class NvmlSource:
    name = "nvml"

    def __init__(self, prober: Prober, sysfs_root: Path, booted_at: float, now: Now, settings: LiveSettings) -> None:
        self._prober, self._sysfs, self._now, self._settings = prober, sysfs_root, now, settings
        self._watches: Mapping[str, activity.Watch] = {}
        self._memory = gpus.Memory(booted_at)
        self._drivers: Mapping[str, str] | None = None
        self._unwatched: tuple[str, ...] = ()
        self._paused, self._turn = False, asyncio.Lock()

    @contextlib.asynccontextmanager
    async def closed(self) -> AsyncIterator[None]:
        """Lets go of the driver meanwhile, since a GPU that is in use cannot be reset."""
        async with self._turn:
            await self._prober.stop()
            self._paused = True
            yield

    async def poll(self) -> Poll:
        async with self._turn:
            return await self._poll()

    async def _poll(self) -> Poll:
        health, labels, settings = self._now()
        if label := pausing_label(labels):
            await self._prober.stop()
            self._paused, self._watches = True, {}
            return Poll(self.name, error=f"NVML is closed while the Node has the label {label}", activity={})
        began = steady_time()
        if self._paused:
            self._paused, self._memory = False, gpus.Memory(began)
        probe = await self._prober.probe(settings.probe_timeout, bool(health.blind.get("kmsg")), settings.start_timeout)
        # Without persistence mode, each probe of an idle GPU sets up the driver's state anew.
        is_cold = any(gpu.persistent is False for gpu in probe.gpus)
        rest = min(REST_FACTOR * (steady_time() - began), MAX_REST_SECONDS) if is_cold else 0
        if self._drivers is None or sum(not gpu.error for gpu in probe.gpus) != len(self._drivers):
            self._drivers = await asyncio.to_thread(sysfs.gpu_drivers, self._sysfs)
            self._unwatched = await asyncio.to_thread(sysfs.other_gpus, self._sysfs)
        doing = await self._activity(probe)
        health, labels, settings = self._now()
        label = labels.get(names.EXPECTED_GPUS_LABEL, "")
        expected = int(label) if label.isdecimal() else settings.expected_gpus
        inventory = health.record.inventory
        known = gpus.Known(inventory.gpus, expected, health.record.contained, self._drivers, inventory.former)
        poll, found, self._memory = gpus.judge(probe, known, self._memory, steady_time(), settings)
        return dataclasses.replace(poll, gpus=found, unwatched=self._unwatched, activity=doing, rest=rest)

    async def _activity(self, probe: Probe) -> dict[str, Activity]:
        at, health, settings = steady_time(), self._now().health, self._settings.current
        pods, told = holders.sole(health.history, health.record.inventory.gpus, settings), health.record.activity
        if health.history.at is None:
            # The kubelet has not answered yet. What an earlier agent saw of the pods' work must outlast that.
            return {
                device: Activity(past.pod, "works", has_worked=True) for device, past in told.items() if past.has_worked
            }
        pods = pods if health.history.fresh(time.time(), settings) else {}
        needs_rdma = activity.any_rests(tuple(gpu for gpu in probe.gpus if gpu.device in pods))
        rdma = await asyncio.to_thread(sysfs.rdma_bytes, self._sysfs) if needs_rdma else None
        self._watches = activity.watched(self._watches, activity.samples_of(probe.gpus, at, rdma), pods, told)
        return activity.to_tell(self._watches, told, settings.recovery.stalled_after, time.time() - steady_time())

    def forget(self) -> None:
        self._memory = gpus.Memory(self._memory.driver_since)

    async def close(self) -> None:
        await self._prober.stop()
