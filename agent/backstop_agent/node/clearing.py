"""Carries out `clear`, by which an operator declares a node repaired. The agent need not be running."""

import time

import msgspec
from msgspec.structs import replace

from backstop_agent import health
from backstop_agent.node import node_patch
from backstop_core import faults, names
from backstop_core.kube import STRATEGIC, ApiError, Kube
from backstop_core.settings import Settings

ATTEMPTS = 5
FROM_OTHERS = (names.FENCE_ANNOTATION, names.REPORTED_ANNOTATION, names.REPAIR_ANNOTATION)


async def clear(kube: Kube, name: str) -> tuple[faults.Fault, ...]:
    """Returns the faults that were forgotten."""
    path = node_patch.path(name)
    for attempt in range(1, ATTEMPTS + 1):
        node = msgspec.json.decode(await kube.request("GET", path), type=node_patch.Node)
        if any((c["type"], c["status"]) == (names.REPAIR_CONDITION, "True") for c in node.status.conditions):
            # First, or a remediator could reboot the node under its next job.
            withdrawn = {"status": {"conditions": [{"type": names.REPAIR_CONDITION, "$patch": "delete"}]}}
            node = msgspec.json.decode(await kube.patch(f"{path}/status", withdrawn, STRATEGIC), type=node_patch.Node)
        before = node.record or faults.HealthRecord(faults.VERSION)
        # The agent acts only on a time later than the last `clear`, so this must be later even if our clock is behind.
        record = faults.cleared(before, max(time.time(), before.cleared_at + 1))
        notes = {key: value for key, value in node.metadata.annotations.items() if key not in FROM_OTHERS}
        bare = replace(node, metadata=replace(node.metadata, annotations=notes))
        # Passing infinity as the time also ends any drill.
        patch = node_patch.main_patch(bare, record, Settings(), float("inf"))
        assert patch
        patch["metadata"]["annotations"] |= dict.fromkeys(FROM_OTHERS)
        try:
            await kube.patch(path, patch)
            break
        except ApiError as error:
            if error.status != 409 or attempt == ATTEMPTS:
                raise
    well = health.Health(record, blind={"nvml": "", "sysfs": ""})
    if before.faults and (conditions := node_patch.status_patch(node, well, time.time())):
        await kube.patch(f"{path}/status", conditions, STRATEGIC)
    return (*before.faults, *node.reported)
