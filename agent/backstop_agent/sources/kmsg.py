"""Reads /dev/kmsg as it is written, or a saved log once."""

import asyncio
import codecs
import os
import stat
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from backstop_agent.checks import log_formats
from backstop_core import documents

CHUNK = 1 << 16
READS_PER_TURN = 64
END_OF_FILE_SECONDS = 0.2


def open_log(path: Path) -> int:
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK)


def _read(descriptor: int) -> bytes | None:
    """None when there is nothing more for now, and no bytes at the end of a file."""
    while True:
        try:
            return os.read(descriptor, CHUNK)
        except BlockingIOError:
            return None
        except BrokenPipeError:
            continue  # Unread records were overwritten; the next read starts at the oldest that is left.


async def follow(descriptor: int) -> AsyncIterator[list[log_formats.Record]]:
    """Batches of records, from the oldest in the ring. One empty batch marks the end of those that were there."""
    loop, rest, caught_up = asyncio.get_running_loop(), "", False
    while True:
        text, chunk = "", None
        for _ in range(READS_PER_TURN):
            if len(text) >= CHUNK or not (chunk := _read(descriptor)):
                break
            text += chunk.decode("latin-1")
        lines, rest = log_formats.split(rest, text)
        if records := [record for line in lines if (record := log_formats.record(line))]:
            yield records
        if not (chunk or caught_up):
            caught_up = True
            yield []
        if chunk is None:
            readable = asyncio.Event()
            loop.add_reader(descriptor, readable.set)
            try:
                await readable.wait()
            finally:
                loop.remove_reader(descriptor)
        else:
            await asyncio.sleep(0 if chunk else END_OF_FILE_SECONDS)


def saved_lines(path: Path) -> Iterator[str]:
    """The lines that may matter, from a file or pipe of any size, or from what /dev/kmsg holds now.

    Only an empty log gives none.
    """
    descriptor = open_log(path) if stat.S_ISCHR(path.stat().st_mode) else os.open(path, os.O_RDONLY)
    try:
        chunk, rest, empty = _read(descriptor) or b"", "", True
        if chunk.startswith((b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"LPKSHHRH")):
            raise OSError(0, "compressed or binary; give it as text, for example through zcat or journalctl -k")
        decoder = codecs.getincrementaldecoder(documents.sniff_encoding(chunk))(errors="replace")
        while chunk:
            # Zeros are what a crash leaves in a log, often right before the next boot's first line.
            lines, rest = log_formats.split(rest, decoder.decode(chunk).replace("\0", "\n"))
            yield from filter(log_formats.may_matter, lines)
            empty = empty and all(line.strip() in ("", "-- No entries --") for line in lines)
            chunk = _read(descriptor) or b""
        if not empty or rest.strip():
            yield rest
    finally:
        os.close(descriptor)
