"""Whether a device plugin is running, by its socket in the kubelet's folder."""

import asyncio
import fnmatch
import os
from collections.abc import Iterable
from pathlib import Path

CONNECT_SECONDS = 1


async def answers(folder: Path, patterns: Iterable[str]) -> bool | None:
    """Whether a matching socket accepts a connection, or None if that cannot be told.

    Nothing is sent, since a second ListAndWatch would take events from the kubelet.
    """
    try:
        present = os.listdir(folder)
        for name in (name for pattern in patterns for name in fnmatch.filter(present, pattern)):
            if await _accepts(folder / name):
                return True
    except OSError:
        return None
    return False


async def _accepts(socket: Path) -> bool:
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            _, writer = await asyncio.open_unix_connection(socket)
    except (ConnectionRefusedError, FileNotFoundError):
        return False
    writer.close()
    return True
