"""Child processes that cannot outlive the sandbox."""

import asyncio
import contextlib
import os
import signal
from asyncio.subprocess import DEVNULL, PIPE, STDOUT, Process
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self


class ProcessGroup:
    """Named children in a process group of their own.

    The group's leader waits on a pipe from us and kills the group when it closes, so the children end
    even when this process is killed.
    """

    def __init__(self, logs: Path) -> None:
        self.logs = logs
        self._running: dict[str, Process] = {}

    async def __aenter__(self) -> Self:
        self.logs.mkdir(parents=True, exist_ok=True)
        self._leader = await asyncio.create_subprocess_exec(
            "/bin/sh", "-c", "read line; kill -s KILL 0", stdin=PIPE, process_group=0
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._leader.pid, signal.SIGKILL)
        for process in [*self._running.values(), self._leader]:
            await process.wait()

    async def start(
        self, name: str, command: Sequence[str | Path], env: Mapping[str, str], cwd: Path | None = None
    ) -> Process:
        await self.stop(name)
        with self.log(name).open("ab") as log:
            self._running[name] = await asyncio.create_subprocess_exec(
                *command, env=env, cwd=cwd, stdin=DEVNULL, stdout=log, stderr=STDOUT, process_group=self._leader.pid
            )
        return self._running[name]

    async def stop(self, name: str) -> None:
        if process := self._running.pop(name, None):
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    def pid(self, name: str) -> int:
        return self._running[name].pid

    def crashed(self) -> list[str]:
        return [name for name, process in self._running.items() if process.returncode is not None]

    def log(self, name: str) -> Path:
        return self.logs / f"{name}.log"

    def tail(self, name: str, lines: int = 8) -> str:
        text = self.log(name).read_bytes()[-4000:].decode(errors="replace")
        return "\n".join(text.splitlines()[-lines:])
