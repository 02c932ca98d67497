"""Carries out `clear`, by which an operator declares a node repaired. The agent need not be running."""

import time

import msgspec

from backstop_agent import health
from backstop_agent.node import node_patch
from backstop_core import faults
from backstop_core.kube import STRATEGIC, ApiError, Kube
from backstop_core.settings import Settings

ATTEMPTS = 5


async def clear(kube: Kube, name: str) -> tuple[faults.Fault, ...]:
    """Returns the faults that were forgotten."""
    path = node_patch.path(name)
    for attempt in range(1, ATTEMPTS + 1):
        node = msgspec.json.decode(await kube.request("GET", path), type=node_patch.Node)
        before = node.record or faults.HealthRecord(faults.VERSION)
        # The agent acts only on a time later than the last `clear`, so this must be later even if our clock is behind.
        record = faults.cleared(before, max(time.time(), before.cleared_at + 1))
        try:
            # Passing infinity as the time also ends any drill.
            await kube.patch(path, node_patch.main_patch(node, record, Settings(), float("inf")) or {})
            break
        except ApiError as error:
            if error.status != 409 or attempt == ATTEMPTS:
                raise
    well = health.Health(record, blind={"nvml": "", "sysfs": ""})
    if before.faults and (conditions := node_patch.status_patch(node, well, time.time())):
        await kube.patch(f"{path}/status", conditions, STRATEGIC)
    return before.faults
