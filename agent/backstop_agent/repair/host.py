"""The only way in which the agent acts on its machine: through programs and sockets below one folder.

There is no fallback to `/` or to PATH, and no link is followed out of that folder. So an agent that is given a folder
of stand-ins, as in every test, cannot reach the machine that it runs on.
"""

import asyncio
import contextlib
import re
from asyncio.subprocess import DEVNULL, PIPE, STDOUT
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from backstop_core.errors import BackstopError
from backstop_core.text import duration, printable

DRIVER_TREES = ("driver", "run/nvidia/driver", "")
"""The folders that the chart mounts: `agent.driverRoot`, the GPU Operator's driver, and the host's."""
NVIDIA_SMI = ("usr/bin/nvidia-smi", "usr/lib/nvidia/current/nvidia-smi", "bin/nvidia-smi")
SYSTEM_BUS = "run/dbus/system_bus_socket"
BUS_SECONDS = 60
_UUID = re.compile(r"GPU-[0-9a-f-]{36}")


class RepairError(Exception):
    pass


class Host:
    def __init__(self, root: Path) -> None:
        self._root = root.resolve()
        if not self._root.is_dir():
            raise BackstopError(f"--repair-root {root}: no such folder")
        if self._root.samefile("/"):
            raise BackstopError(f"--repair-root {root}: give the folder where the host's parts are mounted, not /")

    def _find(self, *parts: str) -> Path | None:
        found = self._root.joinpath(*parts).resolve()
        return found if found.is_relative_to(self._root) and found.exists() else None

    async def reset(self, uuids: Sequence[str], seconds: float) -> None:
        """Resets these GPUs, or with no UUID all of them."""
        await self._nvidia_smi(["--gpu-reset"], uuids, seconds)

    async def persistent(self, uuids: Sequence[str], seconds: float) -> tuple[str, ...]:
        """The UUIDs of those of these GPUs, or of all, that are in persistence mode."""
        said = await self._nvidia_smi(["--query-gpu=uuid,persistence_mode", "--format=csv,noheader"], uuids, seconds)
        return tuple(re.findall(rf"^({_UUID.pattern}), Enabled$", said, re.MULTILINE))

    async def set_persistence(self, uuids: Sequence[str], is_on: bool, seconds: float) -> None:
        if uuids:
            await self._nvidia_smi([f"--persistence-mode={int(is_on)}"], uuids, seconds)

    async def _nvidia_smi(self, options: Sequence[str], uuids: Sequence[str], seconds: float) -> str:
        if wrong := [uuid for uuid in uuids if not _UUID.fullmatch(uuid)]:
            raise RepairError(f"{printable(wrong[0], 60)!r} is not a GPU's UUID")
        # Below the root itself, `bin` could be this machine's /usr/bin.
        places = ((tree, name) for tree in DRIVER_TREES for name in NVIDIA_SMI if tree or name.startswith("usr/"))
        tree, program = next(((t, path) for t, name in places if (path := self._find(t, name))), ("", None))
        if not program:
            raise RepairError(f"there is no nvidia-smi below {self._root}")
        arguments = [*options, f"--id={','.join(uuids)}"] if uuids else options
        try:
            process = await asyncio.create_subprocess_exec(
                program, *arguments, env=self._library(tree), stdin=DEVNULL, stdout=PIPE, stderr=STDOUT
            )
        except OSError as error:
            raise RepairError(f"{program}: {error.strerror}") from error
        try:
            async with asyncio.timeout(seconds):
                said, _ = await process.communicate()
        except TimeoutError as error:
            raise RepairError(f"nvidia-smi did not end within {duration(seconds)}") from error
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
        text = said.decode(errors="replace").strip()
        if process.returncode:
            raise RepairError(f"nvidia-smi exited with {process.returncode}: {text}")
        return text

    def _library(self, tree: str) -> dict[str, str]:
        """nvidia-smi needs its own driver's NVML. A library path would also give it the host's C library."""
        # These imports cost memory on every node, so they wait until there is a repair.
        from backstop_agent.nvidia.nvml_child import LIBRARY, LIBRARY_FOLDERS

        found = filter(None, (self._find(tree, folder, LIBRARY) for folder in LIBRARY_FOLDERS))
        return {"LD_PRELOAD": str(library)} if (library := next(found, None)) else {}

    async def reboot(self) -> None:
        """Returns once systemd has agreed.

        Unlike `systemctl reboot`, this passes by logind. So the kubelet's graceful shutdown does not run, which
        would delete NVIDIA's pods.
        """
        from jeepney import DBusAddress, DBusErrorResponse, new_method_call
        from jeepney.auth import AuthenticationError
        from jeepney.io.asyncio import open_dbus_router
        from jeepney.io.common import RouterClosed
        from jeepney.wrappers import unwrap_msg

        if not (socket := self._find(SYSTEM_BUS)):
            raise RepairError(f"there is no D-Bus socket at {self._root / SYSTEM_BUS}")
        systemd = DBusAddress(
            "/org/freedesktop/systemd1", "org.freedesktop.systemd1", "org.freedesktop.systemd1.Manager"
        )
        call = new_method_call(systemd, "StartUnit", "ss", ("reboot.target", "replace-irreversibly"))
        try:
            async with asyncio.timeout(BUS_SECONDS), open_dbus_router(f"unix:path={quote(str(socket))}") as bus:
                unwrap_msg(await bus.send_and_get_reply(call))
        except (OSError, EOFError, AuthenticationError, DBusErrorResponse, RouterClosed) as error:
            raise RepairError(f"systemd did not agree to reboot: {str(error) or type(error).__name__}") from error
