"""Asks nodes' agents for a drill. Each agent ends its own, so it ends even if whoever asked is gone."""

import asyncio
import time
from collections.abc import Sequence

import msgspec

from backstop_agent.node import patch as node_patch
from backstop_core import faults, names
from backstop_core.errors import BackstopError
from backstop_core.kube import Kube
from backstop_core.text import listed

ANSWER_SECONDS = 15


async def start(kube: Kube, nodes: Sequence[str], seconds: float) -> float:
    """Returns the time at which the drill ends. No node is asked unless all can be."""
    for name in nodes:
        if (before := await _recorded(kube, name)) is None:
            raise BackstopError(f"node {name} has no agent, and it is the agent that runs a drill")
        if any(fault.wants_fence for fault in before):
            raise BackstopError(f"node {name} already has a fault or a drill; see 'gpu-backstop status'")
    until = round(time.time() + seconds, 3)
    request = msgspec.json.encode(faults.Drill(faults.VERSION, until)).decode()
    await asyncio.gather(*(_ask(kube, name, request) for name in nodes))
    left, deadline = list(nodes), time.monotonic() + ANSWER_SECONDS
    while left := [name for name in left if not await _has_begun(kube, name)]:
        if time.monotonic() > deadline:
            await asyncio.gather(*(_ask(kube, name, None) for name in left))
            others = ". On the other nodes it runs until its time is up" if len(left) < len(nodes) else ""
            raise BackstopError(
                f"the agent on {listed(left)} did not answer in {ANSWER_SECONDS} s, so the drill is called off{others}"
            )
        await asyncio.sleep(0.1)
    return until


async def _recorded(kube: Kube, name: str) -> tuple[faults.Fault, ...] | None:
    record = node_patch.decode(await kube.request("GET", node_patch.path(name))).record
    return record.faults if record else None


async def _has_begun(kube: Kube, name: str) -> bool:
    return any(fault.reason == faults.DRILL for fault in await _recorded(kube, name) or ())


async def _ask(kube: Kube, name: str, request: str | None) -> None:
    await kube.patch(node_patch.path(name), {"metadata": {"annotations": {names.DRILL_ANNOTATION: request}}})
