"""Racks of nodes that share an NVLink fabric, with the objects that NVIDIA's driver for ComputeDomains makes."""

import uuid
from collections.abc import Iterable

from backstop_core.api import Json
from backstop_core.kube import Kube
from backstop_sandbox import manifests
from backstop_sandbox.dra import API

NODE_GPUS = 4
CLIQUE = "nvidia.com/gpu.clique"
DRIVER, CHANNELS = "compute-domain.nvidia.com", "compute-domain-default-channel.nvidia.com"
QUOTA = "example.com/channel"
KUEUE_CONFIG = {"resources": {"deviceClassMappings": [{"name": QUOTA, "deviceClassNames": [CHANNELS]}]}}
_OF_THE_CLASS = f"device.driver == '{DRIVER}' && device.attributes['{DRIVER}'].type == 'channel'"
DEVICE_CLASS = {
    "apiVersion": API,
    "kind": "DeviceClass",
    "metadata": {"name": CHANNELS},
    "spec": {"selectors": [{"cel": {"expression": _OF_THE_CLASS}}]},
}
TEMPLATE = {
    "apiVersion": API,
    "kind": "ResourceClaimTemplate",
    "metadata": {"name": "channel", "namespace": "default"},
    "spec": {"spec": {"devices": {"requests": [{"name": "channel", "exactly": {"deviceClassName": CHANNELS}}]}}},
}
CLAIMING = {"resourceClaims": [{"name": "channel", "resourceClaimTemplateName": "channel"}]}
"""Arguments for `objects.pod_spec`."""


def clique(rack: str) -> str:
    return f"{uuid.uuid5(uuid.NAMESPACE_DNS, rack)}.32766"


def resource_slice(node: str) -> Json:
    kinds = ("channel", "daemon")
    devices = [{"name": f"{kind}-0", "attributes": {"type": {"string": kind}, "id": {"int": 0}}} for kind in kinds]
    pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": DRIVER, "nodeName": node, "pool": pool, "devices": devices}
    return {"apiVersion": API, "kind": "ResourceSlice", "metadata": {"name": f"{node}-{DRIVER}"}, "spec": spec}


async def assemble(kube: Kube, rack: str, nodes: Iterable[str]) -> None:
    await manifests.apply(kube, DEVICE_CLASS, TEMPLATE)
    for node in nodes:
        await kube.patch(f"/api/v1/nodes/{node}", {"metadata": {"labels": {CLIQUE: clique(rack)}}})
        await manifests.apply(kube, resource_slice(node))
