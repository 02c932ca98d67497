"""A stand-in for NVIDIA's device plugin, as far as the kubelet and the agent can see it."""

import asyncio
import time
from pathlib import Path

FORGOTTEN_AFTER = 300
"""Seconds after which a kubelet also zeroes the capacity of a plugin that has gone."""


class DevicePlugin:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._server: asyncio.Server | None = None
        self._gone_at: float | None = None

    @property
    def is_away(self) -> bool:
        return self._gone_at is not None

    @property
    def is_forgotten(self) -> bool:
        return self._gone_at is not None and time.monotonic() - self._gone_at > FORGOTTEN_AFTER

    async def start(self) -> None:
        self.stop()
        self.folder.mkdir(exist_ok=True)
        self._server = await asyncio.start_unix_server(
            lambda _, writer: writer.close(), self.folder / "nvidia-gpu.sock"
        )
        self._gone_at = None

    def stop(self) -> None:
        """As after a crash, the socket's file stays."""
        if self._server:
            self._server.close()
            self._server, self._gone_at = None, time.monotonic()
