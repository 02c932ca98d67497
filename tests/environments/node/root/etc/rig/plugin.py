"""A device plugin for the simulated GPUs. Its few messages are simple enough to encode by hand."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

FOLDER = "/var/lib/kubelet/device-plugins"


def field(number, value):
    return bytes([number << 3 | 2, len(value)]) + value


def list_and_watch(request, context):
    uuids = (file.read_bytes() for file in sorted(Path("/etc/rig/sim").glob("*/uuid")))
    yield b"".join(field(1, field(1, uuid) + field(2, b"Healthy")) for uuid in uuids)
    threading.Event().wait()


handlers = {
    "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
    "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda request, context: b""),
    "Allocate": grpc.unary_unary_rpc_method_handler(lambda request, context: field(1, b"")),
}
# The kubelet empties the folder as it starts, so it must be there first.
kubelet = grpc.insecure_channel(f"unix:{FOLDER}/kubelet.sock", [("grpc.max_reconnect_backoff_ms", 2000)])
grpc.channel_ready_future(kubelet).result()
server = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", handlers)])
server.add_insecure_port(f"unix:{FOLDER}/gpu.sock")
server.start()
kubelet.unary_unary("/v1beta1.Registration/Register")(
    field(1, b"v1beta1") + field(2, b"gpu.sock") + field(3, b"nvidia.com/gpu")
)
server.wait_for_termination()
