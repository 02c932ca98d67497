"""Reads /dev/kmsg as it is written, or a saved log once."""

import asyncio
import codecs
import io
import json
import os
import re
import stat
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from backstop_agent.kernel_log import formats

CHUNK = 1 << 16
READS_PER_TURN = 64
END_OF_FILE_SECONDS = 0.2
OVERLAP = 200
PACKED = (b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"LPKSHHRH", b"PK\x03\x04", b"BZh9")
"""How gzip, xz, zstd, journal, zip and bzip2 files begin."""
_NOT_TEXT = re.compile(r"[\x01-\x08\x0e-\x1a\x1c-\x1f\ufffd]")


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


async def follow(descriptor: int) -> AsyncIterator[list[formats.Record]]:
    """Batches of records, from the oldest in the ring. One empty batch marks the end of those that were there."""
    loop, rest, caught_up = asyncio.get_running_loop(), "", False
    while True:
        text, chunk = "", None
        for _ in range(READS_PER_TURN):
            if len(text) >= CHUNK or not (chunk := _read(descriptor)):
                break
            text += chunk.decode("latin-1")
        lines, rest = formats.split(rest, text)
        if records := [record for line in lines if (record := formats.record(line))]:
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


def saved_batches(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Lines and the number of the first, from a file or pipe of any size, or from what /dev/kmsg holds now.

    A line that is too long to keep comes in overlapping parts, each in a batch of its own.
    """
    descriptor = open_log(path) if stat.S_ISCHR(path.stat().st_mode) else os.open(path, os.O_RDONLY)
    try:
        chunk, rest, number = _read(descriptor) or b"", "", 1
        # Zeros are what a crash, or truncating it in place, leaves in a log.
        encoding = json.detect_encoding(chunk.lstrip(b"\0") if chunk.startswith(bytes(4)) else chunk)
        start = chunk.decode(encoding, errors="replace")
        if chunk.startswith(PACKED) or len(_NOT_TEXT.findall(start)) > max(len(start) // 10, 8):
            raise OSError(
                0, "compressed or binary; give it as text, for example through zcat, unzip -p or journalctl -k"
            )
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(errors="replace"), translate=True)
        while chunk:
            *lines, rest = (rest + decoder.decode(chunk)).split("\n")
            yield number, lines
            number += len(lines)
            if len(rest) > formats.MAX_LINE:
                yield number, [rest]
                rest = f"(continued) {rest[-OVERLAP:]}"
            chunk = _read(descriptor) or b""
        yield number, [rest] if rest else []
    finally:
        os.close(descriptor)
