"""The host root of one simulated machine: stand-ins for nvidia-smi and for systemd on the D-Bus."""

import asyncio
import contextlib
import json
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Literal

from jeepney import HeaderFields, Parser, new_error, new_method_return

from backstop_sandbox.hardware import write

Behaviour = Literal["works", "fails", "hangs", "no-cure"]
NVIDIA_SMI = """#!{python} -IS
import json, socket, sys
with socket.socket(socket.AF_UNIX) as machine:
    machine.connect({socket!r})
    machine.sendall(json.dumps(sys.argv[1:]).encode() + b"\\n")
    status, words = json.loads(machine.makefile().readline())
print(words)
sys.exit(status)
"""


class Host:
    """`reset` gets UUIDs, or none for all, and returns why it cannot. Both are told whether to cure the faults."""

    def __init__(
        self, root: Path, reset: Callable[[list[str], bool], Awaitable[str]], reboot: Callable[[bool], None]
    ) -> None:
        self.root, self._reset, self._reboot = root, reset, reboot
        self.behaviours: dict[str, Behaviour] = {"reset": "works", "reboot": "works"}
        self.asked: list[str] = []
        """Each reset and reboot that it was asked for."""
        self._servers: list[asyncio.Server] = []

    async def start(self) -> None:
        driver, bus, program = (
            self.root / part for part in ("smi.sock", "run/dbus/system_bus_socket", "usr/bin/nvidia-smi")
        )
        write(program, NVIDIA_SMI.format(python=sys.executable, socket=str(driver)))
        program.chmod(0o755)
        bus.parent.mkdir(parents=True)
        self._servers = [
            await asyncio.start_unix_server(self._nvidia_smi, driver),
            await asyncio.start_unix_server(self._systemd, bus),
        ]

    def close(self) -> None:
        for server in self._servers:
            server.close()

    async def _nvidia_smi(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(ConnectionError, json.JSONDecodeError):
            flag, *ids = json.loads(await reader.readline())
            behaviour, refusal = self.behaviours["reset"], "Unknown Error"
            self.asked.append("reset")
            if behaviour == "hangs":
                await reader.read()
            elif behaviour != "fails" and flag == "--gpu-reset":
                uuids = [uuid for given in ids for uuid in given.removeprefix("--id=").split(",")]
                refusal = await self._reset(uuids, behaviour == "works")
            writer.write(json.dumps((255, refusal) if refusal else (0, "All done.")).encode() + b"\n")

    async def _systemd(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            await reader.readline()
            writer.write(b"OK %s\r\n" % (b"0" * 32))
            await reader.readline()
            parser = Parser()
            while data := await reader.read(4096):
                for call in parser.feed(data):
                    behaviour, member = self.behaviours["reboot"], call.header.fields[HeaderFields.member]
                    reboots = member == "StartUnit" and call.body[0] == "reboot.target"
                    self.asked += ["reboot"] * reboots
                    agrees = member == "Hello" or (reboots and behaviour != "fails")
                    denied = new_error(call, "org.freedesktop.DBus.Error.AccessDenied")
                    writer.write((new_method_return(call, "s", (":1.1",)) if agrees else denied).serialise(serial=1))
                    if reboots and behaviour in ("works", "no-cure"):
                        self._reboot(behaviour == "works")
