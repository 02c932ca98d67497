"""Writes and withdraws requests for maintenance, for `maintain`. The reconciler does the rest."""

import asyncio
import time
from collections.abc import Callable, Collection, Sequence
from urllib.parse import quote

from backstop_core import names, stored
from backstop_core.api import MERGE, Json
from backstop_core.errors import BackstopError
from backstop_core.kube import ApiError, Kube
from backstop_core.mirror import pages
from backstop_core.text import listed, printable
from backstop_reconciler.model import decode
from backstop_reconciler.model.kubernetes import Node
from backstop_reconciler.model.maintenance import Request

NODES = "/api/v1/nodes"
ANSWER_SECONDS = 15
AT_ONCE = 16


async def select(kube: Kube, wanted: Sequence[str], selector: str) -> list[Node]:
    if not selector:
        return await _each(kube, "GET", list(dict.fromkeys(wanted)))
    query = {"labelSelector": selector}
    found = [decode.node(bytes(raw)) async for page in pages(kube, NODES, query) for raw in page.items or ()]
    if not found:
        raise BackstopError(f"--selector {printable(selector)}: no node matches")
    return found


async def write(kube: Kube, nodes: Collection[str], request: Request | None) -> None:
    """A dry run goes first, so that a refusal leaves no gang with only some of its nodes marked."""
    body = {"metadata": {"annotations": {names.MAINTENANCE_ANNOTATION: stored.write(request) if request else None}}}
    await _each(kube, "PATCH", nodes, body, dryRun="All")
    await _each(kube, "PATCH", nodes, body)


async def answered(kube: Kube, nodes: Collection[str], is_done: Callable[[Node], bool]) -> list[Node]:
    """The nodes, once the reconciler has acted on them all or has had its time."""
    deadline, found, left = time.monotonic() + ANSWER_SECONDS, dict[str, Node](), list(nodes)
    while True:
        found |= {node.name: node for node in await _each(kube, "GET", left)}
        left = [name for name in left if not is_done(found[name])]
        if not left or time.monotonic() > deadline:
            return list(found.values())
        await asyncio.sleep(0.1)


async def _each(kube: Kube, method: str, nodes: Collection[str], body: Json | None = None, **query: str) -> list[Node]:
    turns, missing = asyncio.Semaphore(AT_ONCE), []

    async def one(name: str) -> Node | None:
        path = f"{NODES}/{quote(name, safe='') or '-'}"
        async with turns:
            try:
                return decode.node(await kube.request(method, path, body, content_type=MERGE, query=query))
            except ApiError as error:
                if error.status != 404:
                    raise
        missing.append(printable(name, 80))
        return None

    found = await asyncio.gather(*map(one, nodes))
    if missing:
        raise BackstopError(f"there is no node named {listed(sorted(missing))}")
    return [node for node in found if node]
