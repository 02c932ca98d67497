"""A stand-in for NVIDIA's device plugin, as far as the kubelet and the agent can see it.

`make test-plugin` holds it to what the real one does.
"""

import asyncio
import time
from collections.abc import Sequence

from backstop_sandbox.hardware import Hardware

FORGOTTEN_AFTER = 300
"""Seconds after which a kubelet also zeroes the capacity of a plugin that has gone."""


class DevicePlugin:
    def __init__(self, hardware: Hardware) -> None:
        self.hardware, self.folder = hardware, hardware.folder / "device-plugins"
        self._server: asyncio.Server | None = None
        self._gone_at: float | None = None

    @property
    def is_away(self) -> bool:
        return self._gone_at is not None

    @property
    def is_forgotten(self) -> bool:
        return self._gone_at is not None and time.monotonic() - self._gone_at > FORGOTTEN_AFTER

    @property
    def holds_gpus(self) -> bool:
        """The plugin keeps NVML open for as long as it runs."""
        return self._server is not None

    def unhealthy(self) -> set[str]:
        hardware = self.hardware
        return hardware.withdrawn.union(hardware.uuids if self.is_away or hardware.withdraws_all else ())

    async def allocate(self, uuids: Sequence[str]) -> None:
        """The stand-in has nothing to prepare for a container."""

    async def start(self) -> None:
        """A new plugin knows of no earlier Xid. It cannot start while a GPU is lost."""
        await self.stop()
        if self.hardware.has_lost_gpu:
            return
        self.hardware.withdrawn.clear()
        self.hardware.withdraws_all = False
        self.folder.mkdir(exist_ok=True)
        self._server = await asyncio.start_unix_server(
            lambda _, writer: writer.close(), self.folder / "nvidia-gpu.sock"
        )
        self._gone_at = None

    async def stop(self) -> None:
        """As after a crash, the socket's file stays."""
        if self._server:
            self._server.close()
        self._server, self._gone_at = None, self._gone_at or time.monotonic()

    async def close(self) -> None:
        await self.stop()
