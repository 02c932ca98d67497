"""Carries out `clear`. The agent need not be running.

It ends a drill or a declared fault, and nothing else while one stands. Otherwise it declares the node repaired, but
keeps each fault that a check still finds.
"""

import time
from typing import NamedTuple

from msgspec.structs import replace

from backstop_agent import health
from backstop_agent.node import patch as node_patch
from backstop_agent.node.patch import Node
from backstop_core import cordons, faults, names, repair_labels, stored
from backstop_core.api import STRATEGIC, Json
from backstop_core.faults import Fault, HealthRecord
from backstop_core.kube import ApiError, Kube
from backstop_core.settings import Settings

ATTEMPTS = 5
ORDERS = (names.FENCE_ANNOTATION, names.DRILL_ANNOTATION)


class Cleared(NamedTuple):
    forgotten: tuple[Fault, ...]
    remaining: tuple[Fault, ...]
    ended_orders: bool
    """The command ended a drill or a declared fault, and left all else."""
    is_fenced: bool
    repair: str
    """Where a repair stands that still keeps the fence."""


class _Change(NamedTuple):
    record: HealthRecord
    reported: tuple[Fault, ...]
    keeps_repair: bool


async def clear(kube: Kube, name: str, force: bool = False) -> Cleared:
    """Clears the node, and tries again after a conflict. With `force`, every fault is forgotten."""
    for _ in range(ATTEMPTS - 1):
        try:
            return await _clear(kube, node_patch.path(name), force)
        except ApiError as error:
            if error.status != 409:
                raise
    return await _clear(kube, node_patch.path(name), force)


async def _clear(kube: Kube, path: str, force: bool) -> Cleared:
    node, now = node_patch.decode(await kube.request("GET", path)), time.time()
    ends_orders = not force and _has_orders(node, now)
    change = _without_orders(node) if ends_orders else _repaired(node, now, force)
    is_requested = any((c["type"], c["status"]) == (names.REPAIR_CONDITION, "True") for c in node.status.conditions)
    version = node.metadata.resource_version
    if is_requested and not change.keeps_repair:
        # First, or a remediator could reboot the node under its next job.
        withdrawn = {"conditions": [{"type": names.REPAIR_CONDITION, "$patch": "delete"}]}
        body = {"metadata": {"resourceVersion": version}, "status": withdrawn}
        version = node_patch.decode(await kube.patch(f"{path}/status", body, STRATEGIC)).metadata.resource_version
    after = node_patch.decode(await kube.patch(path, _patch(node, change, version)))
    seen = health.Health(change.record, blind={"nvml": "", "sysfs": ""})
    if node.record and node.record.faults and (conditions := node_patch.status_patch(node, seen, now)):
        await kube.patch(f"{path}/status", conditions, STRATEGIC)
    remaining = after.all_faults
    forgotten = tuple(fault for fault in node.all_faults if fault not in remaining)
    repair = after.repair.why if after.repair and after.repair.keeps_fence else ""
    return Cleared(forgotten, remaining, ends_orders, after.fence is not None, repair)


def _has_orders(node: Node, now: float) -> bool:
    return bool(node.declaration) or node_patch.is_drilling(node, now) or any(f.is_ordered for f in node.all_faults)


def _without_orders(node: Node) -> _Change:
    record = node.record or HealthRecord(faults.VERSION)
    record = faults.with_only(record, [fault for fault in record.faults if not fault.is_ordered])
    return _Change(record, tuple(fault for fault in node.reported if not fault.is_ordered), keeps_repair=True)


def _repaired(node: Node, now: float, force: bool) -> _Change:
    before = node.record or HealthRecord(faults.VERSION)
    own = [fault for fault in before.faults if fault.still_shows and not force]
    reported = tuple(fault for fault in node.reported if fault.still_shows and not force)
    # The agent acts only on a time later than the last `clear`, so this must be later even if our clock is behind.
    record = faults.cleared(before, max(now, before.cleared_at + 1), own)
    return _Change(record, reported, keeps_repair=any(fault.wants_fence for fault in own))


def _patch(node: Node, change: _Change, version: str) -> Json:
    """The patch may lift our taint, but never adds one: that depends on settings which only the services know."""
    notes: dict[str, str | None] = dict.fromkeys(ORDERS)
    reported = stored.write(faults.Reported(faults.VERSION, change.reported))
    notes[names.REPORTED_ANNOTATION] = reported if change.reported else None
    if not change.keeps_repair:
        notes[names.REPAIR_ANNOTATION] = None
    # A node without an agent gets no record, or it would seem to have one. An agent's lost record leaves a fence.
    has_agent = names.HEALTH_ANNOTATION in node.metadata.annotations or (node.fence and not node.reported)
    if node.record or (has_agent and not change.keeps_repair):
        notes[names.HEALTH_ANNOTATION] = change.record.encode()
    left = {key: text for key, text in (node.metadata.annotations | notes).items() if text is not None}
    after = replace(node, metadata=replace(node.metadata, annotations=left))
    is_unreadable = names.HEALTH_ANNOTATION in left and not after.record
    patch: Json = {"metadata": {"resourceVersion": version, "annotations": notes}}
    if node.fence is not None and not (is_unreadable or node_patch.wanted_fence(after, change.record, Settings())):
        patch["spec"] = {"taints": [taint for taint in node.spec.taints if taint["key"] != names.TAINT]}
        patch["spec"] |= cordons.uncordoning(node.cordon, node.metadata.managed_fields)
        notes[names.CORDON_ANNOTATION] = None
    if not change.keeps_repair:
        labels = node.metadata.labels
        patch["metadata"]["labels"] = repair_labels.clients_back(labels) | repair_labels.for_cloud(
            labels, node.repair, None
        )
    return patch
