"""The host root of one simulated machine: stand-ins for nvidia-smi and for systemd on the D-Bus."""

import asyncio
import contextlib
import json
import sys
from collections.abc import Awaitable, Callable
from typing import Literal

from jeepney import HeaderFields, Parser, new_error, new_method_return

from backstop_sandbox.hardware import Hardware, write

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
        self, hardware: Hardware, reset: Callable[[list[str], bool], Awaitable[str]], reboot: Callable[[bool], None]
    ) -> None:
        self.root, self._hardware, self._reset, self._reboot = hardware.folder / "host", hardware, reset, reboot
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
            options = dict(argument.partition("=")[::2] for argument in json.loads(await reader.readline()))
            uuids = options["--id"].split(",") if "--id" in options else []
            if not set(uuids) <= set(self._hardware.uuids):
                answer = 6, "No devices were found"
            elif "--gpu-reset" in options:
                answer = await self._gpu_reset(uuids, reader)
            else:
                answer = self._persistence(options, uuids or self._hardware.uuids)
            writer.write(json.dumps(answer).encode() + b"\n")

    async def _gpu_reset(self, uuids: list[str], reader: asyncio.StreamReader) -> tuple[int, str]:
        behaviour, refusal = self.behaviours["reset"], "Unknown Error"
        self.asked.append("reset")
        if behaviour == "hangs":
            await reader.read()
        elif behaviour != "fails":
            refusal = await self._reset(uuids, behaviour == "works")
        return (255, refusal) if refusal else (0, "All done.")

    def _persistence(self, options: dict[str, str], uuids: list[str]) -> tuple[int, str]:
        hardware, indexes = self._hardware, {uuid: self._hardware.uuids.index(uuid) for uuid in uuids}
        if options.get("--query-gpu") == "uuid,persistence_mode" and options.get("--format") == "csv,noheader":
            modes = {
                uuid: "Enabled" if hardware.is_persistent(index) else "Disabled" for uuid, index in indexes.items()
            }
            return 0, "\n".join(f"{uuid}, {mode}" for uuid, mode in modes.items())
        if options.get("--persistence-mode") not in ("0", "1"):
            return 2, "Invalid combination of input arguments"
        for index in indexes.values():
            hardware.set_gpu(index, {"persistent": options["--persistence-mode"]})
        return 0, "All done."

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
