"""The source that polls GPUs through NVML."""

import asyncio
import dataclasses
import time
from collections.abc import Mapping
from pathlib import Path

from backstop_agent.nvidia import gpus
from backstop_agent.nvidia.nvml import Prober
from backstop_agent.readings import Poll
from backstop_agent.sources import sysfs
from backstop_agent.sources.base import Now
from backstop_core import names


class NvmlSource:
    name = "nvml"

    def __init__(self, prober: Prober, sysfs_root: Path, booted_at: float, now: Now) -> None:
        self._prober, self._sysfs, self._now = prober, sysfs_root, now
        self._memory = gpus.Memory(booted_at)
        self._drivers: Mapping[str, str] | None = None

    async def poll(self) -> Poll:
        health, _, settings = self._now()
        probe = await self._prober.probe(settings.probe_timeout, listen=bool(health.blind.get("kmsg")))
        if self._drivers is None or sum(not gpu.error for gpu in probe.gpus) != len(self._drivers):
            self._drivers = await asyncio.to_thread(sysfs.gpu_drivers, self._sysfs)
        health, labels, settings = self._now()
        label = labels.get(names.EXPECTED_GPUS_LABEL, "")
        expected = int(label) if label.isdecimal() else settings.expected_gpus
        known = gpus.Known(health.record.inventory.gpus, expected, health.record.contained, self._drivers)
        poll, found, self._memory = gpus.judge(probe, known, self._memory, time.time(), settings)
        return dataclasses.replace(poll, gpus=found)

    def forget(self) -> None:
        self._memory = gpus.Memory(self._memory.driver_since)

    async def close(self) -> None:
        await self._prober.stop()
