"""The whole sandbox: control plane, Kueue, simulated machines, and our two services as processes."""

import asyncio
import collections
import contextlib
import functools
import json
import os
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import aiohttp
import grpc
import structlog

from backstop_core import names
from backstop_core.api import Json
from backstop_core.errors import BackstopError
from backstop_core.faults import decode_record
from backstop_core.kube import ApiError, Kube
from backstop_core.mirror import Mirror
from backstop_sandbox import dra, gpu_operator, manifests, waiting
from backstop_sandbox.control_plane import ControlPlane, child_env
from backstop_sandbox.hardware import HOT, Hardware
from backstop_sandbox.host import Host
from backstop_sandbox.kubelet import KILLED, Kubelet
from backstop_sandbox.kueue_manager import KueueManager
from backstop_sandbox.pod_resources import PodResourcesServer
from backstop_sandbox.ports import free_port
from backstop_sandbox.processes import ProcessGroup
from backstop_sandbox.programs import Programs
from backstop_sandbox.real_plugin import RealPlugin
from backstop_sandbox.tools import Tools
from backstop_sandbox.volumes import Volumes

SHIPPED = (
    *(f"reconciler/{name}.yaml" for name in ("namespace", "settings", "stores", "rbac", "scraper")),
    *(f"daemonset/{name}.yaml" for name in ("rbac", "policy")),
    "history/crd.yaml",
    "history/job-crd.yaml",
)
REPLICAS = ("reconciler", "standby")
LEASE_SECONDS = 8
SEEN_WORKING_SECONDS = 90
PROGRAM = (sys.executable, "-m", "backstop_cli")

How = Literal["xid", "withdraw", "plugin-down", "die", "stall", "slow"]
"""The ways in which a machine can fail. With `withdraw` nothing is logged, and NVML answers as usual."""


@dataclass
class Machine:
    hardware: Hardware
    kubelet: Kubelet
    server: grpc.aio.Server
    host: Host | None = None
    operands: gpu_operator.Operands | None = None
    """Set on a node that is like the GPU Operator's."""
    tasks: list[asyncio.Task[None]] = field(default_factory=list)
    lost_pods: list[str] = field(default_factory=list)
    """Those that a reboot has killed."""


class Sandbox:
    def __init__(self, plane: ControlPlane, kube: Kube) -> None:
        self.plane, self.kube, self.processes = plane, kube, plane.processes
        self.kueue = KueueManager(plane, kube)
        self.volumes = Volumes(kube, plane.folder / "volumes")
        self.machines: dict[str, Machine] = {}
        self.pods: Mirror[Json] = Mirror(kube, "/api/v1/pods", json.loads, self._pod_changed)
        self.addresses = {name: f"127.0.0.1:{free_port()}" for name in REPLICAS}
        self.dialled = list(self.addresses.values())
        """Where agents look for them."""
        self.metrics: dict[str, str] = collections.defaultdict(lambda: f"127.0.0.1:{free_port()}")
        """The HTTP address of each process."""
        self.may_repair = True
        """Whether the agents that start from now on may."""
        self.programs: Programs | None = None
        self._scraper_token = ""
        self._tasks: set[asyncio.Task[None]] = set()
        self._config = [f"--config={self.volumes.settings}", f"--last-good={self.volumes.published / 'last-good.yaml'}"]

    def _env(self, **extra: str) -> dict[str, str]:
        # The Kubernetes client keeps certificates in temporary files, which a killed process leaves behind.
        return child_env(TMPDIR=str(self.plane.folder), **extra)

    async def apply_shipped(self) -> None:
        await manifests.apply(self.kube, *(item for file in SHIPPED for item in manifests.shipped(file)))

    async def add_kueue(self, config: Json) -> None:
        await self.kueue.install()
        await self.kueue.start(config)
        await self.plane.until(
            "the reconciler to see Kueue", lambda: self.measure('scheduler_ready{scheduler="kueue"}')
        )

    async def configure(self, text: str) -> None:
        await self.volumes.configure(text)
        file = self.volumes.settings
        await self.plane.until("the settings", lambda: file.exists() and file.read_bytes() == text.encode())

    async def start_reconciler(
        self, kubeconfig: Path | None = None, *flags: str, wait: bool = True, name: str = REPLICAS[0]
    ) -> None:
        kubeconfig = kubeconfig or await self.plane.account_kubeconfig(self.kube, "reconciler")
        # A test of an upgrade starts from a chart that has no such account.
        with contextlib.suppress(ApiError):
            self._scraper_token = await self.plane.token(self.kube, "scraper")
        ports = f"--listen={self.addresses[name]}", f"--metrics={self.metrics[name]}"
        command = [*PROGRAM, "reconciler", f"--kubeconfig={kubeconfig}", f"--identity={name}", *ports, *self._config]
        await self.processes.start(name, [*command, *flags], self._env())
        if wait:
            await self.plane.until("the reconciler", lambda: self.scrape(name, "/readyz"))

    async def add_machines(
        self,
        gpus: dict[str, int],
        agents: bool = True,
        nics: int = 2,
        operator: bool = False,
        real_plugin: bool = False,
    ) -> None:
        """Adds a node for each name, and returns when all can take pods and their agents have looked."""
        if operator:
            await manifests.apply(self.kube, *gpu_operator.objects())
        for name, count in gpus.items():
            await self._add_machine(Hardware(self.plane.folder / name, name, count, nics), operator, real_plugin)
            await self.issue_tokens(name)
            if agents:
                await self.start_agent(name)

        def is_ready(node: Json) -> bool:
            is_away = self.machines[node["metadata"]["name"]].kubelet.plugin.is_away
            return not (node["spec"].get("taints") or is_away or (agents and not _inventoried(node)))

        async def ready() -> bool:
            nodes = (await self.kube.get("/api/v1/nodes"))["items"]
            return all(is_ready(node) for node in nodes if node["metadata"]["name"] in gpus)

        await self.plane.until("the nodes and their agents", ready)

    async def _add_machine(self, hardware: Hardware, operator: bool, real_plugin: bool) -> None:
        name = hardware.folder.name
        kubelet = Kubelet(self.kube, name, hardware, self.plane.dra, self.programs)
        if real_plugin:
            kubelet.plugin = RealPlugin(hardware, self.plane, kubelet.publish)
        host = Host(hardware, functools.partial(self._reset, name), functools.partial(self._reboot, name))
        await host.start()
        server = await PodResourcesServer(kubelet.pod_resources, kubelet.offered).start(
            hardware.folder / "kubelet.sock"
        )
        machine = self.machines[name] = Machine(hardware, kubelet, server, host)
        if operator:
            await kubelet.plugin.stop()
            machine.operands = gpu_operator.Operands(self.kube, kubelet)
            machine.tasks.append(asyncio.create_task(machine.operands.run()))
        await kubelet.register(gpu_operator.LABELS if operator else {})
        if not (operator or self.plane.dra):
            await kubelet.plugin.start()

    async def issue_tokens(self, name: str) -> None:
        folder = self.machine(name).hardware.folder
        (await self.plane.account_kubeconfig(self.kube, "agent", name)).replace(folder / "kubeconfig")
        (folder / "token").write_text(await self.plane.token(self.kube, "agent", name, names.AUDIENCE))

    async def remove_machine(self, name: str) -> None:
        await self.processes.stop(f"agent-{name}")
        await self._close(self.machines.pop(name))
        shutil.rmtree(self.plane.folder / name)
        await self.kube.request("DELETE", f"/api/v1/nodes/{name}")
        await self._delete_operands(name)

    async def _delete_operands(self, node: str) -> None:
        path, only = manifests.path("v1", "Pod", gpu_operator.NAMESPACE), {"fieldSelector": f"spec.nodeName={node}"}
        await self.kube.request("DELETE", path, {"gracePeriodSeconds": 0}, query=only)

    async def start_agent(self, name: str, *flags: str) -> None:
        hardware = self.machine(name).hardware
        await self.processes.stop(f"agent-{name}")
        hardware.open_log()
        command = [
            *PROGRAM,
            "agent",
            *self._config,
            f"--node={name}",
            f"--kubeconfig={hardware.folder / 'kubeconfig'}",
            *(f"--reconciler={address}" for address in self.dialled),
            f"--ca-file={self.volumes.published / 'ca.crt'}",
            f"--token-file={hardware.folder / 'token'}",
            f"--metrics={self.metrics[f'agent-{name}']}",
            f"--kmsg={hardware.kmsg}",
            f"--sysfs={hardware.sysfs}",
            f"--proc={hardware.proc}",
            f"--pod-resources={hardware.folder / 'kubelet.sock'}",
            f"--device-plugins={self.machine(name).kubelet.plugin.folder}",
            f"--driver-root={self.plane.tools.nvml}",
        ]
        if self.may_repair:
            command.append(f"--repair-root={hardware.folder / 'host'}")
        command += flags
        await self.processes.start(f"agent-{name}", command, self._env(SIMULATED_NVML=str(hardware.nvml)))

    async def scrape(self, process: str = REPLICAS[0], path: str = "/metrics", token: str | None = None) -> str:
        """Nothing, if it does not answer well. By default it authenticates, as the chart's PodMonitor does."""
        url, token = f"http://{self.metrics[process]}{path}", self._scraper_token if token is None else token
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        with contextlib.suppress(aiohttp.ClientError):
            async with aiohttp.request("GET", url, headers=headers, raise_for_status=True) as reply:
                return await reply.text()
        return ""

    async def measure(self, series: str, process: str = REPLICAS[0]) -> float | None:
        lines = (line.rpartition(" ") for line in (await self.scrape(process)).splitlines())
        return next((float(value) for name, _, value in lines if name == f"gpu_backstop_{series}"), None)

    def machine(self, name: str) -> Machine:
        if name not in self.machines:
            raise BackstopError(f"no node {name!r} in the sandbox; it has {', '.join(self.machines)}")
        return self.machines[name]

    async def fail(
        self, name: str, gpu: int | None = 0, xid: int = 79, how: How = "xid", unkillable: bool = False
    ) -> None:
        """With None for `gpu`, all of the machine's GPUs fail."""
        machine = self.machine(name)
        hardware, kubelet = machine.hardware, machine.kubelet
        if gpu is not None and not 0 <= gpu < len(hardware.uuids):
            raise BackstopError(f"{name} has GPUs 0 to {len(hardware.uuids) - 1}, not {gpu}")
        if self.plane.dra and how in ("withdraw", "plugin-down"):
            raise BackstopError(f"--how {how} needs a device plugin, and this sandbox offers its GPUs through DRA")
        indexes = range(len(hardware.uuids)) if gpu is None else [gpu]
        if unkillable:
            kubelet.wedge([hardware.uuids[index] for index in indexes])
        match how:
            case "xid":
                for index in indexes:
                    hardware.fail_gpu(index, xid)
            case "withdraw":
                for index in indexes:
                    hardware.raise_event(index, xid=48)
            case "plugin-down":
                await kubelet.plugin.stop()
            case "die":
                await self.processes.stop(f"agent-{name}")
                await kubelet.die()
            case "stall":
                await self._stall(kubelet)
            case "slow":
                for index in indexes:
                    hardware.set_gpu(index, {"clocks": HOT})
        kubelet.hang([hardware.uuids[index] for index in indexes if how == "withdraw" or index in hardware.broken])
        await kubelet.publish()

    async def _stall(self, kubelet: Kubelet) -> None:
        """It first lets the agent see the pods work, since a gang that never worked is not stalled."""
        used = kubelet.gpus_in_use()
        if not used:
            raise BackstopError(f"no pod on {kubelet.name} holds a GPU, so there is nothing to stall")

        async def has_seen_work() -> bool:
            notes = (await self.kube.get(f"/api/v1/nodes/{kubelet.name}"))["metadata"].get("annotations", {})
            record = decode_record(notes.get(names.HEALTH_ANNOTATION))
            # The record may still tell of the pods that ran here before.
            pods = {"{namespace}/{name}".format(**pod["metadata"]) for pod, _ in kubelet.running.values()}
            seen = [gpu for gpu in record.activity.values() if gpu.has_worked and gpu.pod in pods] if record else []
            return len(seen) >= len(kubelet.gpus_in_use())

        await waiting.until(f"the agent of {kubelet.name} to see its GPUs work", has_seen_work, SEEN_WORKING_SECONDS)
        kubelet.hardware.stalled.update(kubelet.running)
        kubelet.show_load()
        kubelet.hang(used)

    async def repair(self, name: str, uptime: float = 0, cures: bool = True) -> None:
        """Mends the machine and reboots it.

        Unlike a real reboot, this leaves its jobs' pods running, unless it had died. The Operator's pods are deleted,
        as in a graceful shutdown.
        """
        machine = self.machine(name)
        hardware, kubelet = machine.hardware, machine.kubelet
        await self.processes.stop(f"agent-{name}")
        lasting = {} if cures else dict(hardware.broken)
        hardware.boot(uptime)
        kubelet.unwedge()
        kubelet.refuses_gpus = False
        kubelet.show_load()
        if operands := machine.operands:
            for uid in operands.pods().values():
                del kubelet.running[uid]
            operands.lose_driver()
            await kubelet.plugin.stop()
            await self._delete_operands(name)
        elif not self.plane.dra:
            await kubelet.plugin.start()
        for gpu, xid in lasting.items():
            hardware.fail_gpu(gpu, xid)
        if kubelet.is_dead:
            await self._kill_pods(machine)
            kubelet.is_dead = False
            await kubelet.heartbeat()
            for pod in self.pods.items.values():
                if pod["spec"].get("nodeName") == name:
                    kubelet.sync(pod)
        await kubelet.publish()
        await self.start_agent(name)

    async def _reset(self, name: str, uuids: list[str], cures: bool) -> str:
        """As the driver does, it refuses a GPU that is off the bus, or that any program has open."""
        machine = self.machine(name)
        hardware, used = machine.hardware, machine.kubelet.gpus_in_use()
        gpus = {index: hardware.broken.get(index) for index in map(hardware.uuids.index, uuids or hardware.uuids)}
        if 79 in gpus.values():
            return "GPU is lost"
        is_exported = machine.operands and gpu_operator.EXPORTER in machine.operands.pods()
        is_watched = machine.kubelet.plugin.holds_gpus or is_exported or any(map(hardware.is_persistent, gpus))
        if is_watched or not used.isdisjoint(uuids or hardware.uuids):
            return "In use by another client"
        for index, xid in gpus.items():
            hardware.reset(index)
            if xid and not cures:
                self._later(self._relapse(name, index, xid))
        await machine.kubelet.publish()
        return ""

    async def _relapse(self, name: str, gpu: int, xid: int) -> None:
        """A fault that a reset has not cured is back once the agent has taken the GPU for repaired."""

        async def looks_repaired() -> bool:
            notes = (await self.kube.get(f"/api/v1/nodes/{name}"))["metadata"]["annotations"]
            return '"state":"started"' not in notes[names.HEALTH_ANNOTATION]

        await self.plane.until("the agent to see the reset", looks_repaired)
        await self.fail(name, gpu, xid)

    def _reboot(self, name: str, cures: bool) -> None:
        async def go_down_and_up() -> None:
            await self.processes.stop(f"agent-{name}")
            await self._kill_pods(self.machine(name))
            await self.repair(name, cures=cures)

        self._later(go_down_and_up())

    @staticmethod
    async def _kill_pods(machine: Machine) -> None:
        machine.kubelet.unkillable.clear()
        for uid, (pod, _) in list(machine.kubelet.running.items()):
            is_daemon = any(owner["kind"] == "DaemonSet" for owner in pod["metadata"].get("ownerReferences", ()))
            if uid in machine.kubelet.running and not is_daemon:
                machine.lost_pods.append(pod["metadata"]["name"])
                await machine.kubelet.end(uid, KILLED)

    def _later(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def _pod_changed(self, old: Json | None, new: Json | None) -> None:
        pod = new or old
        if pod and (machine := self.machines.get(pod["spec"].get("nodeName", ""))):
            (machine.kubelet.sync if new else machine.kubelet.forget)(pod)
            if machine.operands:
                machine.operands.changed.set()

    async def renew_leases(self) -> None:
        while True:
            await asyncio.sleep(LEASE_SECONDS)
            for machine in list(self.machines.values()):
                with contextlib.suppress(ApiError):
                    await machine.kubelet.heartbeat()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for machine in self.machines.values():
            await self._close(machine)

    @staticmethod
    async def _close(machine: Machine) -> None:
        for task in machine.tasks:
            task.cancel()
        await machine.kubelet.close()
        await machine.kubelet.plugin.close()
        machine.hardware.close()
        if machine.host:
            machine.host.close()
        await machine.server.stop(None)


def _inventoried(node: Json) -> bool:
    reported = any(condition["type"] == names.GPU_CONDITION for condition in node["status"]["conditions"])
    return reported and '"uuid"' in node["metadata"].get("annotations", {}).get(names.HEALTH_ANNOTATION, "")


@contextlib.asynccontextmanager
async def running(
    tools: Tools,
    logs: Path,
    settings: str = "",
    kueue_config: Json | None = None,
    install: Callable[[Sandbox], Awaitable[None]] = Sandbox.apply_shipped,
    kueue: bool = True,
    with_dra: bool = False,
    reconciler: bool = True,
    programs: Path | None = None,
) -> AsyncIterator[Sandbox]:
    """A sandbox with no nodes yet. Leaving it stops every process and removes its data.

    With `programs`, a pod can run a real command, which is sought in that folder first.
    """
    # Memory is fastest for etcd, and a short path keeps Unix sockets within their limit.
    roomy = os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > 1 << 30
    async with contextlib.AsyncExitStack() as stack:
        scratch = tempfile.TemporaryDirectory(prefix="gpu-backstop-", dir="/dev/shm" if roomy else "/tmp")
        folder = Path(stack.enter_context(scratch))
        plane = ControlPlane(tools, await stack.enter_async_context(ProcessGroup(logs)), folder, with_dra)
        own_log = stack.enter_context((logs / "sandbox.log").open("a"))
        stack.callback(structlog.configure, **structlog.get_config())
        structlog.configure(logger_factory=structlog.WriteLoggerFactory(own_log))
        kube = await stack.enter_async_context(await Kube.connect(plane.kubeconfig, manager="sandbox"))
        box = Sandbox(plane, kube)
        if programs:
            box.programs = Programs(await stack.enter_async_context(ProcessGroup(logs / "pods")), programs)
        stack.push_async_callback(box.close)
        await plane.start(kube)
        for work in (box.pods.run(), box.volumes.mirror.run(), box.renew_leases()):
            stack.callback(asyncio.create_task(work).cancel)
        await install(box)
        if with_dra:
            await manifests.apply(kube, dra.DEVICE_CLASS, *map(dra.template, range(1, 9)))
        if reconciler:
            await box.configure(settings)
            # It starts first, as it may in a cluster, and picks Kueue up when it comes.
            await box.start_reconciler()
        default = "/api/v1/namespaces/default/serviceaccounts/default"
        await plane.until("the default service account", lambda: kube.get(default))
        if kueue:
            await box.add_kueue(kueue_config or {})
        yield box
