"""Asks a node's agent for a drill. The agent ends it, so it ends even if whoever asked is gone."""

import asyncio
import time

import msgspec

from backstop_agent.node import patch as node_patch
from backstop_core import faults, names
from backstop_core.errors import BackstopError
from backstop_core.kube import Kube

ANSWER_SECONDS = 15


async def start(kube: Kube, name: str, seconds: float) -> float:
    """Returns the time at which the drill ends."""
    path = node_patch.path(name)

    async def recorded() -> tuple[faults.Fault, ...] | None:
        record = node_patch.decode(await kube.request("GET", path)).record
        return record.faults if record else None

    async def ask(value: str | None) -> None:
        await kube.patch(path, {"metadata": {"annotations": {names.DRILL_ANNOTATION: value}}})

    if (before := await recorded()) is None:
        raise BackstopError(f"node {name} has no agent, and it is the agent that runs a drill")
    if any(fault.wants_fence for fault in before):
        raise BackstopError(f"node {name} already has a fault or a drill; see 'gpu-backstop status'")
    until, deadline = round(time.time() + seconds, 3), time.monotonic() + ANSWER_SECONDS
    await ask(msgspec.json.encode(faults.Drill(faults.VERSION, until)).decode())
    while not any(fault.reason == faults.DRILL for fault in await recorded() or ()):
        if time.monotonic() > deadline:
            await ask(None)
            raise BackstopError(f"the agent on {name} did not answer in {ANSWER_SECONDS} s, so the drill is called off")
        await asyncio.sleep(0.1)
    return until
