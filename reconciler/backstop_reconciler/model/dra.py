"""The objects of Dynamic Resource Allocation that concern NVIDIA's GPUs and ComputeDomains, and their decoders."""

import sys
from typing import NamedTuple

import msgspec

from backstop_core import names
from backstop_core.notices import Ref
from backstop_reconciler.model import wire

GROUP = "resource.k8s.io"
API = f"{GROUP}/v1"
RULE = "DeviceTaintRule"
RULE_APIS = (API, f"{GROUP}/v1beta2", f"{GROUP}/v1alpha3")
"""The versions in which a cluster may serve DeviceTaintRules, the newest first."""
RULE_NODE, RULE_GPU = "gpu-backstop/node", "gpu-backstop/gpu"
"""Annotations on our rules."""
BARRING = ("NoSchedule", "NoExecute")
DOMAIN_DRIVER, CHANNEL_CLASS = "compute-domain.nvidia.com", "compute-domain-default-channel.nvidia.com"


class Device(NamedTuple):
    name: str
    gpu: str
    """The UUID of the GPU that it is, or is a part of."""
    whole: bool = True
    tainted: bool = False


class Slice(NamedTuple):
    ref: Ref
    node: str
    pool: str
    generation: int
    devices: tuple[Device, ...]
    """Empty for another driver."""
    has_channel: bool = False
    """It offers the node's one channel, by which a pod joins a ComputeDomain."""


class DeviceClaim(NamedTuple):
    """A ResourceClaim or a ResourceClaimTemplate."""

    ref: Ref
    gpus: int
    plain: bool
    """The claim asks only for a channel and a number of whole GPUs, and any will do."""
    first_user: str = ""
    """The UID of a pod. GPUs that several pods share are counted for that one."""
    devices: tuple[str, ...] = ()
    """The names of NVIDIA's devices that it was given. Those with adminAccess, which only watches, are left out."""
    channels: int = 0


class DeviceClass(NamedTuple):
    ref: Ref
    extended_resource: str = ""


class TaintRule(NamedTuple):
    ref: Ref
    pool: str
    """Empty for every pool."""
    device: str
    bars: bool
    """The rule keeps new pods off NVIDIA's devices."""
    created: float = 0
    node: str = ""
    """Set only on a rule of ours."""
    gpu: str = ""
    """The PCI address."""


class _Attribute(wire.Wire, frozen=True):
    string: str = ""


class _Device(wire.Wire, frozen=True):
    name: str
    attributes: dict[str, _Attribute] = {}
    taints: tuple[wire.Rule, ...] = ()

    @property
    def is_usable_channel(self) -> bool:
        kind = self.attributes.get("type") or self.attributes.get(f"{DOMAIN_DRIVER}/type", _Attribute())
        return kind.string == "channel" and not self.is_tainted

    @property
    def is_tainted(self) -> bool:
        return any(taint.effect in BARRING for taint in self.taints)

    def device(self) -> Device:
        said = {name.removeprefix(f"{names.DRA_DRIVER}/"): value.string for name, value in self.attributes.items()}
        gpu = said.get("parentUUID") or said.get("uuid", "")
        return Device(sys.intern(self.name), gpu, said.get("type", "gpu") == "gpu", self.is_tainted)


class _Pool(wire.Wire, frozen=True):
    name: str = ""
    generation: int = 0


class _SliceSpec(wire.Wire, frozen=True):
    driver: str = ""
    node_name: str = ""
    pool: _Pool = _Pool()
    devices: tuple[_Device, ...] = ()


class _Slice(wire.Object, frozen=True):
    spec: _SliceSpec


def resource_slice(raw: bytes) -> Slice:
    item = msgspec.json.decode(raw, type=_Slice)
    spec = item.spec
    devices = tuple(found.device() for found in spec.devices if spec.driver == names.DRA_DRIVER)
    has_channel = spec.driver == DOMAIN_DRIVER and any(found.is_usable_channel for found in spec.devices)
    ref = item.metadata.ref(API, "ResourceSlice")
    return Slice(ref, spec.node_name, spec.pool.name, spec.pool.generation, devices, has_channel)


class _Exactly(wire.Wire, frozen=True):
    device_class_name: str = ""
    allocation_mode: str = "ExactCount"
    count: int = 1
    selectors: tuple[wire.Opaque, ...] = ()
    admin_access: bool = False

    def takes(self, device_class: str) -> bool:
        return self.device_class_name == device_class and not self.admin_access


class _Request(wire.Wire, frozen=True):
    exactly: _Exactly = _Exactly()


class _Result(wire.Wire, frozen=True):
    driver: str = ""
    device: str = ""
    admin_access: bool = False


class _Devices(wire.Wire, frozen=True):
    requests: tuple[_Request, ...] = ()
    constraints: tuple[wire.Opaque, ...] = ()
    results: tuple[_Result, ...] = ()


class _ClaimSpec(wire.Wire, frozen=True):
    devices: _Devices = _Devices()
    spec: "_ClaimSpec | None" = None
    """In a template."""


class _User(wire.Wire, frozen=True):
    uid: str = ""


class _ClaimStatus(wire.Wire, frozen=True):
    allocation: _ClaimSpec | None = None
    reserved_for: tuple[_User, ...] = ()


class _Claim(wire.Object, frozen=True):
    spec: _ClaimSpec = _ClaimSpec()
    status: _ClaimStatus = _ClaimStatus()


def device_claim(kind: str, raw: bytes) -> DeviceClaim:
    item = msgspec.json.decode(raw, type=_Claim)
    wanted, status = (item.spec.spec or item.spec).devices, item.status
    asks = [request.exactly for request in wanted.requests]
    counted = [ask for ask in asks if ask.takes(names.DRA_DRIVER) and ask.allocation_mode == "ExactCount"]
    channels = [ask for ask in asks if ask.takes(CHANNEL_CLASS)]
    plain = len(counted) + len(channels) == len(asks) and not (wanted.constraints or any(ask.selectors for ask in asks))
    gpus, devices = sum(ask.count for ask in counted), tuple[str, ...]()
    if status.allocation:
        results = status.allocation.devices.results
        devices = tuple(sys.intern(r.device) for r in results if r.driver == names.DRA_DRIVER and not r.admin_access)
        gpus = sum("-mig-" not in device for device in devices)
    first_user = next((user.uid for user in status.reserved_for), "")
    return DeviceClaim(item.metadata.ref(API, kind), gpus, plain, first_user, devices, len(channels))


class _ClassSpec(wire.Wire, frozen=True):
    extended_resource_name: str = ""


class _Class(wire.Object, frozen=True):
    spec: _ClassSpec = _ClassSpec()


def device_class(raw: bytes) -> DeviceClass:
    item = msgspec.json.decode(raw, type=_Class)
    return DeviceClass(item.metadata.ref(API, "DeviceClass"), item.spec.extended_resource_name)


class _Selector(wire.Wire, frozen=True):
    driver: str = names.DRA_DRIVER
    pool: str = ""
    device: str = ""


class _RuleSpec(wire.Wire, frozen=True):
    device_selector: _Selector | None = None
    taint: wire.Rule = wire.Rule()


class _Rule(wire.Object, frozen=True):
    spec: _RuleSpec


def taint_rule(api_version: str, raw: bytes) -> TaintRule:
    item = msgspec.json.decode(raw, type=_Rule)
    meta, selector = item.metadata, item.spec.device_selector or _Selector(driver="")
    ours = meta.annotations if names.DEVICE_FENCE_LABEL in meta.labels else {}
    return TaintRule(
        meta.ref(api_version, RULE),
        selector.pool,
        selector.device,
        selector.driver == names.DRA_DRIVER and item.spec.taint.effect in BARRING,
        wire.seconds(meta.creation_timestamp),
        ours.get(RULE_NODE, ""),
        ours.get(RULE_GPU, ""),
    )
