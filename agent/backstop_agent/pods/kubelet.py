"""Which pod holds which device, from the kubelet's pod-resources socket."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import grpc

from backstop_agent import sysfs
from backstop_agent.readings import Allocation
from backstop_proto import podresources_pb2 as pb
from backstop_proto import podresources_pb2_grpc as rpc

OPTIONS = (
    ("grpc.default_authority", "localhost"),
    ("grpc.max_receive_message_length", 16 << 20),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.http2.bdp_probe", 0),
)


class KubeletError(Exception):
    pass


def _ids(devices: Iterable[pb.ContainerDevices]) -> Iterator[tuple[str, str]]:
    return ((entry.resource_name, id_) for entry in devices for id_ in entry.device_ids)


def _held(pod: pb.PodResources) -> Iterator[tuple[str, str]]:
    for container in pod.containers:
        yield from _ids(container.devices)
        for claim in container.dynamic_resources:
            yield from ((device.driver_name, device.device_name) for device in claim.claim_resources)


class Kubelet:
    def __init__(self, socket: Path, sysfs_root: Path) -> None:
        self._socket, self._sysfs = socket, sysfs_root
        self._channel = grpc.aio.insecure_channel(f"unix:{socket}", OPTIONS)
        self._stub = rpc.PodResourcesListerStub(self._channel)

    async def read(self, deadline: float) -> Allocation:
        listing = self._stub.List(pb.ListPodResourcesRequest(), timeout=deadline)
        offering = self._stub.GetAllocatableResources(pb.AllocatableResourcesRequest(), timeout=deadline)
        try:
            offered = frozenset(_ids((await offering).devices))
        except grpc.aio.AioRpcError:
            offered = None
        try:
            listed = (await listing).pod_resources
        except grpc.aio.AioRpcError as error:
            raise KubeletError(f"{self._socket}: the kubelet does not answer ({error.code().name})") from error
        pods = {f"{pod.namespace}/{pod.name}": held for pod in listed if (held := frozenset(_held(pod)))}
        ids = {id_ for held in pods.values() for _, id_ in held}
        return Allocation(pods, offered, {id_: card for id_ in ids if (card := sysfs.card_of(self._sysfs, id_))})

    async def close(self) -> None:
        await self._channel.close()
