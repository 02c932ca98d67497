"""Device to pod, over the real gRPC API of the kubelet."""

import tempfile
from pathlib import Path

import pytest

from backstop_agent import health
from backstop_agent.pods.kubelet import Kubelet, KubeletError
from backstop_agent.readings import GpuReading, Probe
from backstop_proto import podresources_pb2 as pb
from backstop_sandbox.pod_resources import PodResourcesServer, devices
from tests.support.agent.rig import Rig

BAD, GOOD, NIC = "0000:3b:00", "0000:5d:00", "0000:1c:00"
UUID, OTHER = (f"GPU-00000000-0000-0000-0000-00000000000{tail}" for tail in "ab")
GPU = "nvidia.com/gpu"
PROBE = Probe((GpuReading(BAD, UUID, minor=3, mig=("MIG-x",)), GpuReading(GOOD, OTHER, minor=30, mig=("MIG-y",))))
XID_79 = f"NVRM: Xid (PCI:{BAD}): 79, pid=5200, name=probe, GPU has fallen off the bus."


class Node(Rig):
    def __init__(self, hardware):
        super().__init__(hardware)
        self.pods, self.offered, self.kubelet = {}, {GPU: [UUID, OTHER]}, None

    def listed(self):
        for name, (resource, id_) in self.pods.items():
            container = pb.ContainerResources(devices=devices({resource: [id_]}))
            if "/" not in resource:
                claim = pb.DynamicResource(claim_resources=[pb.ClaimResource(driver_name=resource, device_name=id_)])
                container = pb.ContainerResources(dynamic_resources=[claim])
            yield pb.PodResources(name=name, namespace="ns", containers=[pb.ContainerResources(), container])

    async def ask(self):
        self.health = health.on_pods(self.health, await self.kubelet.read(10), self.now, self.settings)
        self.now += 5

    def named(self, device=BAD):
        return {holder.pod.removeprefix("ns/"): holder.certain for holder in self.health.record.holders[device]}


@pytest.fixture
async def node(hardware):
    made = Node(hardware)
    made.judge(PROBE)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        socket = Path(folder, "kubelet.sock")
        server = await PodResourcesServer(made.listed, lambda: made.offered).start(socket)
        made.kubelet = Kubelet(socket, hardware.sysfs)
        yield made
        await made.kubelet.close()
        await server.stop(None)


FORMS = {
    "whole": (GPU, UUID, OTHER),
    "renamed": ("example.com/a100", UUID, OTHER),
    "time-sliced or MPS": ("nvidia.com/gpu.shared", f"{UUID}::3", f"{OTHER}::3"),
    "MIG": ("nvidia.com/mig-1g.10gb", "MIG-x", "MIG-y"),
    "shared MIG": ("nvidia.com/mig-1g.10gb", "MIG-x::1", "MIG-y::1"),
    "old MIG": (GPU, f"MIG-{UUID}/5/0", f"MIG-{OTHER}/5/0"),
    "by minor number": (GPU, "nvidia3/gi1", "nvidia30"),
    "DRA": ("gpu.nvidia.com", "gpu-3", "gpu-30"),
    "DRA MIG": ("gpu.nvidia.com", "gpu-3-mig-1g10gb-19-0", "gpu-30-mig-1g10gb-19-0"),
}


@pytest.mark.parametrize(("resource", "bad", "good"), FORMS.values(), ids=FORMS)
async def test_only_the_holder_is_named(node, resource, bad, good):
    node.pods = {"holder": (resource, bad), "neighbour": (resource, good), "other": ("example.com/fpga", "3")}
    node.log(XID_79)
    await node.ask()
    assert node.named() == {"holder": True}


async def test_all_replicas_are_named(node):
    node.pods = {f"p{n}": (GPU, f"{UUID}::{n}") for n in range(4)}
    node.log(XID_79)
    await node.ask()
    assert list(node.named()) == ["p0", "p1", "p2", "p3"]


async def test_a_mig_device_of_unknown_parent_is_possibly_affected(node):
    node.pods = {"maybe": (GPU, "MIG-unknown")}
    node.log(XID_79)
    await node.ask()
    assert node.named() == {"maybe": False}


async def test_the_log_names_a_gpu_that_nvml_never_showed(node):
    uuid = UUID.replace("a", "c")
    node.pods = {"holder": (GPU, uuid)}
    node.log(f"NVRM: GPU at PCI:0000:9a:00: {uuid}", "NVRM: Xid (PCI:0000:9a:00): 79, x")
    await node.ask()
    assert node.named("0000:9a:00") == {"holder": True}


async def test_a_pod_that_the_fault_killed_is_named_but_not_one_long_gone(node):
    node.pods = {"long-gone": (GPU, UUID)}
    await node.ask()
    node.now += 60
    node.pods = {"killed": (GPU, UUID)}
    await node.ask()
    node.pods = {}
    node.log(XID_79)
    await node.ask()
    assert node.named() == {"killed": True}


async def test_a_nic_names_its_functions_and_shared_rdma(node):
    for function, parent in (("0000:1c:02.1", NIC), ("0000:2c:02.1", "0000:2c:00")):
        (node.hardware.pci_function(function) / "physfn").symlink_to(f"../{parent}.0")
    subfunction = node.hardware.pci_function(f"{NIC}.0") / "mlx5_core.sf.2"
    subfunction.mkdir()
    (node.hardware.sysfs / "bus/auxiliary/devices").mkdir(parents=True)
    (node.hardware.sysfs / "bus/auxiliary/devices/mlx5_core.sf.2").symlink_to(subfunction)
    node.pods = {
        "vf": ("intel.com/sriov", "0000:1c:02.1"),
        "sf": ("nvidia.com/sf", "mlx5_core.sf.2"),
        "claim": ("dra.net", "pci-0000-1c-00-0"),
        "shared": ("rdma/ib", "17"),
        "other-card": ("rdma/sriov", "0000:2c:02.1"),
        "no-nic": (GPU, UUID),
    }
    node.log(f"mlx5_core {NIC}.0: device's health compromised")
    await node.ask()
    assert node.named(NIC) == {"claim": True, "sf": True, "shared": True, "vf": True}


async def test_a_switch_names_every_gpu_holder(node):
    node.pods = {"a": (GPU, UUID), "b": (GPU, OTHER), "c": ("rdma/ib", "0")}
    node.log("nvidia-nvswitch1: SXid (PCI:0000:c4:00.0): 20034, Fatal, Link 12 LTSSM Fault Up")
    await node.ask()
    assert node.named("0000:c4:00") == {"a": True, "b": True}


@pytest.mark.parametrize(
    ("offered", "fence"),
    [([OTHER], None), ([UUID, OTHER], "gpu"), ([f"{UUID}::1", f"{OTHER}::0"], "gpu"), ([], "gpu"), (["MIG-?"], "gpu")],
    ids=["withheld", "offered", "one replica still offered", "plugin down", "unknown parent"],
)
async def test_fence_device_lifts_the_taint_only_while_every_id_is_withheld(node, offered, fence):
    node.settings = node.settings.model_copy(update={"fence": "device"})
    node.offered = {GPU: offered}
    node.log(XID_79)
    assert node.fence == "gpu"
    await node.ask()
    assert node.fence == fence
    node.log(XID_79.replace(BAD, GOOD))
    assert node.fence == "gpu"


async def test_no_kubelet_leaves_the_holders_unknown(tmp_path):
    kubelet, rig = Kubelet(Path("/nonexistent/kubelet.sock"), tmp_path), Rig()
    with pytest.raises(KubeletError, match="does not answer"):
        await kubelet.read(5)
    await kubelet.close()
    rig.log(XID_79)
    assert health.on_pods(rig.health, None, rig.now, rig.settings).record.holders == {}
