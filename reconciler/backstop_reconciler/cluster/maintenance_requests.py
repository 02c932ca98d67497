"""Writes and withdraws requests for maintenance, for `maintain`. The reconciler does the rest."""

import asyncio
import time
from collections.abc import Callable, Collection

from backstop_core import names, stored
from backstop_core.kube import Kube
from backstop_reconciler.cluster.node_selection import for_each
from backstop_reconciler.model.kubernetes import Node
from backstop_reconciler.model.maintenance import Request

ANSWER_SECONDS = 15


async def write(kube: Kube, nodes: Collection[str], request: Request | None) -> None:
    """A dry run goes first, so that a refusal leaves no gang with only some of its nodes marked."""
    body = {"metadata": {"annotations": {names.MAINTENANCE_ANNOTATION: stored.write(request) if request else None}}}
    await for_each(kube, "PATCH", nodes, body, dryRun="All")
    await for_each(kube, "PATCH", nodes, body)


async def answered(kube: Kube, nodes: Collection[str], is_done: Callable[[Node], bool]) -> list[Node]:
    """The nodes, once the reconciler has acted on them all or has had its time."""
    deadline, found, left = time.monotonic() + ANSWER_SECONDS, dict[str, Node](), list(nodes)
    while True:
        found |= {node.name: node for node in await for_each(kube, "GET", left)}
        left = [name for name in left if not is_done(found[name])]
        if not left or time.monotonic() > deadline:
            return list(found.values())
        await asyncio.sleep(0.1)
