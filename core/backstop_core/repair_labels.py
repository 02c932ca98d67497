"""Other programs' Node labels that a repair sets for a while. The chart's admission policy allows no more."""

from collections.abc import Mapping
from typing import NamedTuple

from backstop_core.repairs import RepairRecord

DEPLOY = "nvidia.com/gpu.deploy."
"""Each of the GPU Operator's DaemonSets runs on the nodes where its label with this prefix is `true`."""
CLIENTS = tuple(
    DEPLOY + name
    for name in (
        "client",
        "dcgm",
        "dcgm-dra",
        "dcgm-exporter",
        "dcgm-exporter-dra",
        "device-plugin",
        "gpu-feature-discovery",
    )
)
"""The labels of the pods that keep every GPU open, and so make a reset fail."""
OFF = "off-for-gpu-backstop-reset"
"""The value says who set it and that it was `true`, so no other record is needed to undo it."""


class CloudReboot(NamedTuple):
    """A label that asks a cloud to reboot the node."""

    key: str
    value: str
    at_rest: str | None = None


CLOUD_REBOOTS = {
    "gke": CloudReboot("cloud.google.com/perform-reboot", "true"),
    "hyperpod": CloudReboot("sagemaker.amazonaws.com/node-health-status", "UnschedulablePendingReboot", "Schedulable"),
}


def clients_off(labels: Mapping[str, str]) -> dict[str, str | None]:
    return {key: OFF for key in CLIENTS if labels.get(key) == "true"}


def clients_back(labels: Mapping[str, str]) -> dict[str, str | None]:
    return {key: "true" for key in CLIENTS if labels.get(key) == OFF}


def for_cloud(
    labels: Mapping[str, str], before: RepairRecord | None, after: RepairRecord | None
) -> dict[str, str | None]:
    """The label goes in the same write as the record, so one request makes one reboot. The cloud's own values stay."""
    old, new = (CLOUD_REBOOTS.get(record.cloud) if record else None for record in (before, after))
    if new and not old and labels.get(new.key) in (None, new.at_rest):
        return {new.key: new.value}
    if old and not new and labels.get(old.key) == old.value:
        return {old.key: old.at_rest}
    return {}
