"""NVIDIA's real device plugin on the simulated NVML, and the kubelet's side of the device plugin API."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Sequence

import grpc

from backstop_proto import deviceplugin_pb2 as pb
from backstop_proto import deviceplugin_pb2_grpc as rpc
from backstop_sandbox import tools
from backstop_sandbox.control_plane import ControlPlane, child_env
from backstop_sandbox.device_plugin import DevicePlugin
from backstop_sandbox.hardware import Hardware
from backstop_sandbox.processes import ProcessGroup

FOLDER = "/var/lib/kubelet/device-plugins"
IN_ITS_FOLDER = f'mount -t tmpfs none /var/lib && mkdir -p {FOLDER} && mount --bind "$0" {FOLDER} && exec "$@"'
"""The plugin has this path built in. In a mount namespace of its own, the path leads to the sandbox."""


class RealPlugin(DevicePlugin):
    def __init__(self, hardware: Hardware, plane: ControlPlane, changed: Callable[[], Awaitable[None]]) -> None:
        super().__init__(hardware)
        self._plane, self._changed, self._healthy = plane, changed, set[str]()
        self._gone_at = time.monotonic()
        # In a group of its own, since a plugin that crashes is no failure of the sandbox.
        self._processes = ProcessGroup(plane.processes.logs)
        self._name = f"plugin-{hardware.folder.name}"
        self._process: asyncio.subprocess.Process | None = None
        self._channel: grpc.aio.Channel | None = None
        self._resources: contextlib.AsyncExitStack | None = None
        self._watch: asyncio.Task[None] | None = None
        self.allocated: list[list[str]] = []
        """The GPUs that the plugin has agreed to give to each container."""

    @property
    def holds_gpus(self) -> bool:
        return bool(self._process and self._process.returncode is None)

    def unhealthy(self) -> set[str]:
        return set(self.hardware.uuids) - self._healthy

    async def allocate(self, uuids: Sequence[str]) -> None:
        assert self._channel
        request = pb.AllocateRequest(container_requests=[pb.ContainerAllocateRequest(device_ids=uuids)])
        await rpc.DevicePluginStub(self._channel).Allocate(request)
        self.allocated.append(list(uuids))

    async def start(self) -> None:
        """Returns once the plugin has listed its GPUs, or has exited."""
        await self.stop()
        if not self._resources:
            self._resources = await self._serve()
        program = await tools.build(tools.DEVICE_PLUGIN) / "plugin"
        command = ["unshare", "--map-root-user", "--mount", "sh", "-c", IN_ITS_FOLDER, str(self.folder), str(program)]
        env = child_env(SIMULATED_NVML=str(self.hardware.nvml), LD_LIBRARY_PATH=str(self._plane.tools.nvml))
        self._process = await self._processes.start(self._name, [*command, "--device-discovery-strategy=nvml"], env)
        await self._plane.until("the device plugin", lambda: not (self.is_away and self.holds_gpus))

    async def _serve(self) -> contextlib.AsyncExitStack:
        resources, server = contextlib.AsyncExitStack(), grpc.aio.server()
        self.folder.mkdir(exist_ok=True)
        await resources.enter_async_context(self._processes)
        rpc.add_RegistrationServicer_to_server(self, server)
        server.add_insecure_port(f"unix:{self.folder / 'kubelet.sock'}")
        await server.start()
        resources.push_async_callback(server.stop, None)
        return resources

    async def Register(self, request: pb.RegisterRequest, context: object) -> pb.Empty:
        self._watch = asyncio.create_task(self._follow(request.endpoint))
        return pb.Empty()

    async def _follow(self, endpoint: str) -> None:
        """As a kubelet does, this marks every GPU unhealthy once the stream ends."""
        async with grpc.aio.insecure_channel(f"unix:{self.folder / endpoint}") as self._channel:
            with contextlib.suppress(grpc.aio.AioRpcError):
                async for reply in rpc.DevicePluginStub(self._channel).ListAndWatch(pb.Empty()):
                    self._healthy = {device.id for device in reply.devices if device.health == "Healthy"}
                    self._gone_at = None
                    await self._changed()
        self._healthy, self._gone_at = set(), time.monotonic()

    async def stop(self) -> None:
        await self._processes.stop(self._name)
        if self._watch:
            await self._watch

    async def close(self) -> None:
        await self.stop()
        if self._resources:
            await self._resources.aclose()
