"""`sandbox up`, and the socket through which the other `sandbox` commands reach it."""

import asyncio
import contextlib
import fcntl
import json
from collections.abc import Callable, Iterator
from pathlib import Path

from backstop_core import documents
from backstop_core.api import Json
from backstop_core.errors import BackstopError
from backstop_sandbox import racks, sandbox, tools
from backstop_sandbox.sandbox import Sandbox


async def serve(
    folder: Path,
    nodes: int,
    settings: Path | None,
    kueue: Path | None,
    kueue_components: Path | None,
    kueue_config: Json,
    ready: Callable[[tools.Tools], None],
    kueue_version: str = tools.KUEUE_VERSIONS[0],
    dra: bool = False,
    operator: bool = False,
    pytorch: bool = False,
    rack_size: int = 0,
) -> None:
    """Runs until cancelled, or until one of its processes dies."""
    with _claim(folder):
        installed = await tools.install(kueue, kueue_components, kueue_version)
        text = documents.read_text(settings) if settings else ""
        programs = await tools.pytorch() if pytorch else None
        kueue_config = {**(racks.KUEUE_CONFIG if rack_size else {}), **kueue_config}
        async with sandbox.running(
            installed, folder / "logs", text, kueue_config, with_dra=dra, programs=programs
        ) as box:
            machines = [f"gpu-{index}" for index in range(nodes)]
            await box.add_machines(dict.fromkeys(machines, racks.NODE_GPUS if rack_size else 8), operator=operator)
            for first in range(0, nodes, rack_size) if rack_size else ():
                await racks.assemble(box.kube, machines[first], machines[first : first + rack_size])
            socket = box.plane.folder / "control.sock"
            async with await asyncio.start_unix_server(lambda r, w: _answer(box, r, w), socket):
                (folder / "control.sock").symlink_to(socket)
                fresh = folder / ".kubeconfig"
                fresh.touch(mode=0o600)
                fresh.write_text(box.plane.kubeconfig.read_text())
                fresh.replace(folder / "kubeconfig")
                ready(installed)
                async with asyncio.TaskGroup() as tasks:
                    if settings:
                        tasks.create_task(box.volumes.follow(settings, text))
                    while True:
                        await asyncio.sleep(1)
                        box.plane.check_processes()


@contextlib.contextmanager
def _claim(folder: Path) -> Iterator[None]:
    """Makes the folder this sandbox's alone, with no kubeconfig in it except while the sandbox is ready."""
    if (folder / "kubeconfig").exists() and not (folder / "sandbox.lock").exists():
        raise BackstopError(f"{folder / 'kubeconfig'} is not a sandbox's; choose another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / "sandbox.lock").open("w")
    except OSError as error:
        raise BackstopError(f"{folder}: {error.strerror}") from error

    def tidy() -> None:
        for name in ("kubeconfig", "control.sock"):
            (folder / name).unlink(missing_ok=True)

    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BackstopError(f"{folder}: a sandbox is already running here") from None
        tidy()
        try:
            yield
        finally:
            tidy()


async def _answer(box: Sandbox, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer):
        order = json.loads(await reader.readline())
        try:
            if order["do"] == "repair":
                await box.repair(order["node"])
            elif order["do"] == "behave" and (host := box.machine(order["node"]).host):
                host.behaviours |= {"reset": order["reset"], "reboot": order["reboot"]}
            elif order["do"] == "fail-nic":
                hardware = box.machine(order["node"]).hardware
                if order["nic"] >= hardware.nics:
                    raise BackstopError(f"{order['node']} has NICs 0 to {hardware.nics - 1}, not {order['nic']}")
                hardware.fail_nic(order["nic"])
            else:
                await box.fail(order["node"], order["gpu"], order["xid"], order["how"], order["unkillable"])
            writer.write(b"{}\n")
        except BackstopError as error:
            writer.write(json.dumps({"error": str(error)}).encode() + b"\n")
        await writer.drain()
