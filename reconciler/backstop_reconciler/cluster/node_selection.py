"""Reads and patches the nodes that a command names or selects."""

import asyncio
from collections.abc import Collection, Sequence
from urllib.parse import quote

from backstop_core.api import MERGE, Json
from backstop_core.errors import BackstopError
from backstop_core.kube import ApiError, Kube
from backstop_core.mirror import pages
from backstop_core.text import listed, printable
from backstop_reconciler.model import decode
from backstop_reconciler.model.kubernetes import Node

NODES = "/api/v1/nodes"
AT_ONCE = 16


async def select(kube: Kube, wanted: Sequence[str], selector: str) -> list[Node]:
    if not selector:
        return await for_each(kube, "GET", list(dict.fromkeys(wanted)))
    query = {"labelSelector": selector}
    found = [decode.node(bytes(raw)) async for page in pages(kube, NODES, query) for raw in page.items or ()]
    if not found:
        raise BackstopError(f"--selector {printable(selector)}: no node matches")
    return found


async def for_each(
    kube: Kube, method: str, nodes: Collection[str], body: Json | None = None, **query: str
) -> list[Node]:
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
