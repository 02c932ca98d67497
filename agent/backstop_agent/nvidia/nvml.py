"""Runs NVML probes in one long-lived child process, under a deadline."""

import asyncio
import contextlib
import json
import os
import sys
import time
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from backstop_agent.readings import Probe
from backstop_core.faults import WHOLE_NODE

CHILD = Path(__file__).with_name("nvml_child.py")
LIBRARY_CHANGES = {9, 12, 18}
"""No driver, no library, or the wrong one: only a new process loads what is installed next."""
CRASHED = 999
EXIT_SECONDS = 1
LOOKS = 4
"""How often within its deadline we look how far a slow probe has come."""


class _Line(msgspec.Struct):
    probe: Probe | None = None
    xid: int | None = None
    device: str = WHOLE_NODE


class Prober:
    def __init__(self, driver_roots: Sequence[Path], on_xid: Callable[[str, int], None] | None = None) -> None:
        self._roots, self._on_xid = driver_roots, on_xid
        self._child: Process | None = None
        self._killed = False
        self._hung_on = WHOLE_NODE
        self._note: int | None = None
        """The pipe on which the child names each GPU. We do not wait on it, so that it does not wake us."""
        self._reader: asyncio.Task[None] | None = None
        self._answers: asyncio.Queue[Probe] = asyncio.Queue()

    @property
    def pid(self) -> int | None:
        return self._child.pid if self._child else None

    async def probe(self, deadline: float, listen: bool = False, slow_start: float = 0) -> Probe:
        """A probe may take up to `slow_start` in all, as long as no one GPU takes over `deadline` to answer."""
        if self._child is None or self._child.returncode is not None:
            await self._start()
        elif self._killed:
            # The child is stuck in the driver, where it cannot be killed. A new child would get stuck too.
            return Probe(hung_on=self._hung_on)
        assert self._child
        assert self._child.stdin
        self._child.stdin.write(json.dumps({"listen": listen}).encode() + b"\n")
        probe = await self._answer(deadline, max(deadline, slow_start))
        if probe.hung_on or probe.error in LIBRARY_CHANGES:
            await self.stop()
        return probe

    async def _answer(self, deadline: float, limit: float) -> Probe:
        began = moved = time.monotonic()
        self._hung_on = WHOLE_NODE
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(deadline / LOOKS):
                    probe = await self._answers.get()
                self._last_asked()
                return probe
            if asked := self._last_asked():
                self._hung_on, moved = asked, time.monotonic() - deadline / LOOKS
            now = time.monotonic()
            if now - began >= limit or (self._hung_on != WHOLE_NODE and now - moved >= deadline):
                return Probe(hung_on=self._hung_on)

    async def stop(self) -> None:
        self._drop_note()
        if self._child:
            self._killed = True
            with contextlib.suppress(ProcessLookupError):
                self._child.kill()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(EXIT_SECONDS):
                    await self._child.wait()

    def _last_asked(self) -> str:
        """The device that the child last began to ask since the previous call, if any."""
        assert self._note is not None
        try:
            return (os.read(self._note, 1 << 16).decode().split() or [""])[-1]
        except BlockingIOError:
            return ""

    def _drop_note(self) -> None:
        if self._note is not None:
            os.close(self._note)
            self._note = None

    async def _start(self) -> None:
        self._drop_note()
        self._note, theirs = os.pipe()
        os.set_blocking(self._note, False)
        # -P keeps this folder off the child's import path.
        command = map(str, (sys.executable, "-P", CHILD, theirs, *self._roots))
        try:
            self._child = await asyncio.create_subprocess_exec(
                *command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, limit=1 << 20, pass_fds=[theirs]
            )
        finally:
            os.close(theirs)
        self._hung_on = WHOLE_NODE
        self._killed, self._answers = False, asyncio.Queue()
        self._reader = asyncio.create_task(self._read(self._child, self._answers))

    async def _read(self, child: Process, answers: asyncio.Queue[Probe]) -> None:
        assert child.stdout
        async for text in child.stdout:
            try:
                line = msgspec.json.decode(text, type=_Line)
            except msgspec.DecodeError:
                continue  # The library prints warnings of its own.
            if line.probe:
                answers.put_nowait(line.probe)
            elif line.xid is not None and self._on_xid:
                self._on_xid(line.device, line.xid)
        answers.put_nowait(Probe(error=CRASHED))
