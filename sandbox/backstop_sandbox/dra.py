"""A stand-in for NVIDIA's DRA driver on one node. The real scheduler allocates the devices that it publishes."""

from backstop_core.api import Json
from backstop_core.kube import ApiError, Kube
from backstop_core.names import DRA_DRIVER
from backstop_proto import podresources_pb2 as pb
from backstop_sandbox import manifests
from backstop_sandbox.hardware import Hardware

API = "resource.k8s.io/v1"
QUOTA = "example.com/gpu"
KUEUE_CONFIG = {"resources": {"deviceClassMappings": [{"name": QUOTA, "deviceClassNames": [DRA_DRIVER]}]}}
DEVICE_CLASS = {
    "apiVersion": API,
    "kind": "DeviceClass",
    "metadata": {"name": DRA_DRIVER},
    "spec": {"selectors": [{"cel": {"expression": f"device.driver == '{DRA_DRIVER}'"}}]},
}


def template(gpus: int) -> Json:
    request = {"name": "gpus", "exactly": {"deviceClassName": DRA_DRIVER, "count": gpus}}
    metadata, spec = {"name": f"gpus-{gpus}", "namespace": "default"}, {"spec": {"devices": {"requests": [request]}}}
    return {"apiVersion": API, "kind": "ResourceClaimTemplate", "metadata": metadata, "spec": spec}


def claiming(gpus: int) -> Json:
    """Arguments for `objects.pod_spec`. The pod's own `gpus` must be 0, and `template(gpus)` must exist."""
    return {"resourceClaims": [{"name": "gpus", "resourceClaimTemplateName": f"gpus-{gpus}"}]}


class Driver:
    """As NVIDIA's does by default, it goes on publishing a GPU that has failed."""

    def __init__(self, kube: Kube, node: str, hardware: Hardware) -> None:
        self._kube, self._node, self._hardware = kube, node, hardware

    async def publish(self, node_uid: str) -> None:
        def device(index: int, uuid: str) -> Json:
            bus = f"{self._hardware.gpu_address(index)}.0"
            said = {"type": "gpu", "uuid": uuid, "resource.kubernetes.io/pciBusID": bus}
            return {"name": f"gpu-{index}", "attributes": {name: {"string": value} for name, value in said.items()}}

        owner = {"apiVersion": "v1", "kind": "Node", "name": self._node, "uid": node_uid, "controller": True}
        spec = {
            "driver": DRA_DRIVER,
            "nodeName": self._node,
            "pool": {"name": self._node, "generation": 1, "resourceSliceCount": 1},
            "devices": [device(*entry) for entry in enumerate(self._hardware.uuids)],
        }
        metadata = {"name": f"{self._node}-{DRA_DRIVER}", "ownerReferences": [owner]}
        await manifests.apply(
            self._kube, {"apiVersion": API, "kind": "ResourceSlice", "metadata": metadata, "spec": spec}
        )

    async def allocated(self, pod: Json) -> list[str] | None:
        """The UUIDs of the pod's GPUs. None if its claims have gone."""
        found, status = [], pod["status"]
        for entry in filter(
            None, (*status.get("resourceClaimStatuses", ()), status.get("extendedResourceClaimStatus"))
        ):
            path = manifests.path(API, "ResourceClaim", pod["metadata"]["namespace"], entry["resourceClaimName"])
            try:
                results = (await self._kube.get(path))["status"]["allocation"]["devices"]["results"]
            except (ApiError, KeyError):
                return None
            gpus = (result["device"] for result in results if result["driver"] == DRA_DRIVER)
            found += [self._hardware.uuids[int(name.removeprefix("gpu-"))] for name in gpus]
        return found

    def reported(self, uuids: list[str]) -> list[pb.DynamicResource]:
        """As the kubelet's pod-resources API shows them."""
        named = (f"gpu-{self._hardware.uuids.index(uuid)}" for uuid in uuids)
        claimed = [pb.ClaimResource(driver_name=DRA_DRIVER, device_name=name) for name in named]
        return [pb.DynamicResource(claim_resources=claimed)]
