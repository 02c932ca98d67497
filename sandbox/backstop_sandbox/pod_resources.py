"""Serves the kubelet's pod-resources API on a Unix socket."""

from collections.abc import Callable, Iterable
from pathlib import Path

import grpc

from backstop_proto import podresources_pb2 as pb
from backstop_proto import podresources_pb2_grpc as rpc


def devices(by_resource: dict[str, list[str]]) -> list[pb.ContainerDevices]:
    return [pb.ContainerDevices(resource_name=name, device_ids=ids) for name, ids in by_resource.items()]


class PodResourcesServer:
    def __init__(
        self, pods: Callable[[], Iterable[pb.PodResources]], offered: Callable[[], dict[str, list[str]]]
    ) -> None:
        self._pods, self._offered = pods, offered

    async def List(self, request: object, context: object) -> pb.ListPodResourcesResponse:
        return pb.ListPodResourcesResponse(pod_resources=self._pods())

    async def GetAllocatableResources(self, request: object, context: object) -> pb.AllocatableResourcesResponse:
        return pb.AllocatableResourcesResponse(devices=devices(self._offered()))

    async def start(self, socket: Path) -> grpc.aio.Server:
        server = grpc.aio.server()
        rpc.add_PodResourcesListerServicer_to_server(self, server)
        server.add_insecure_port(f"unix:{socket}")
        await server.start()
        return server
