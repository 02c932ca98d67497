"""The source that polls network ports through sysfs."""

import asyncio
import dataclasses
import itertools
from pathlib import Path

from backstop_agent import sysfs
from backstop_agent.network import ports
from backstop_agent.readings import Poll
from backstop_agent.source import Now, steady_time
from backstop_core.settings import Detection

ERROR_COUNTERS_EVERY = 6
"""Polls. Error counters are judged by the hour, and each read is a command to the card."""


def port_counters(settings: Detection) -> list[str]:
    return [*ports.DROP_COUNTERS, *ports.ERRORS_PER_HOUR, *settings.port_errors_per_hour]


class PortSource:
    name = "sysfs"

    def __init__(self, root: Path, booted_at: float, now: Now) -> None:
        self._root, self._booted_at, self._now, self._turns = root, booted_at, now, itertools.count()
        self._memory: ports.Memory = {}
        self._unwatched: tuple[str, ...] = ()

    async def poll(self) -> Poll:
        errors_too = next(self._turns) % ERROR_COUNTERS_EVERY == 0
        counters, root = port_counters(self._now().settings) if errors_too else ports.DROP_COUNTERS, self._root
        # In a thread, since a counter read waits for the card's firmware.
        readings, on_bus = await asyncio.to_thread(
            lambda: (sysfs.ports(root, counters, errors_too), sysfs.on_bus(root))
        )
        if errors_too:
            self._unwatched = await asyncio.to_thread(sysfs.other_nics, root)
        health, _, settings = self._now()
        known = ports.Known(health.record.inventory.ports, self._booted_at, on_bus, health.history.lent)
        poll, found, self._memory = ports.judge(readings, known, self._memory, steady_time(), settings)
        return dataclasses.replace(poll, ports=found, unwatched=poll.unwatched + self._unwatched)

    def forget(self) -> None:
        self._memory = {}

    async def close(self) -> None:
        pass
