"""Carries out `fence`, by which an operator declares a fault. The agent or the reconciler then fences the node."""

import asyncio
import time

from backstop_agent.node import patch as node_patch
from backstop_core import faults, names, stored
from backstop_core.errors import BackstopError
from backstop_core.kube import Kube
from backstop_core.text import listed, printable, timestamp

ANSWER_SECONDS = 15
MAX_REASON = 250


async def declare(kube: Kube, name: str, reason: str, gpu: str) -> node_patch.Node | None:
    """Returns the Node once the fault is recorded on it, or None if no one has done that in time."""
    if not 0 < len(reason.strip()) <= MAX_REASON:
        raise BackstopError(f"--reason: should have 1 to {MAX_REASON} characters")
    path = node_patch.path(name)

    node = node_patch.decode(await kube.request("GET", path))
    if node_patch.is_ignored(node):
        raise BackstopError(f"node {name} has the label {names.IGNORE_LABEL}, so it is never fenced")
    if earlier := node.declaration:
        raise BackstopError(f"node {name} already has a declared fault ({printable(earlier.reason)}); clear it first")
    declaration = faults.Declaration(reason, _uuid(node, gpu) if gpu else "", timestamp(time.time()))
    notes = {names.FENCE_ANNOTATION: stored.write(declaration)}
    await kube.patch(path, {"metadata": {"annotations": notes}})
    deadline = time.monotonic() + ANSWER_SECONDS
    while time.monotonic() < deadline:
        node = node_patch.decode(await kube.request("GET", path))
        if any(fault.reason == faults.DECLARED for fault in node.all_faults):
            return node
        await asyncio.sleep(0.1)
    return None


def _uuid(node: node_patch.Node, id_: str) -> str:
    """An index or an address may name another GPU after a reboot."""
    gpus, name = node.record.inventory.gpus if node.record else (), node.metadata.name
    if not gpus:
        raise BackstopError(f"--gpu: no agent has listed the GPUs of node {name}; leave it out to move all its jobs")
    if found := next((gpu.uuid for gpu in gpus if gpu.is_named(id_)), None):
        return found
    known = listed((f"{gpu.index} at {gpu.device}" if gpu.index is not None else gpu.device for gpu in gpus), 16)
    raise BackstopError(
        f"--gpu {printable(id_, 60)}: node {name} has no GPU of that UUID, index or address. It has {known}"
    )
