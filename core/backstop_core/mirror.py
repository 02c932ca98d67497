"""A local copy of one kind of object, kept current by list and watch."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Generic, TypeVar

import msgspec
import structlog

from backstop_core.kube import JSON, ApiError, Kube

V = TypeVar("V")
PAGE = 500
WATCH_SECONDS = 300
UNSERVED_RETRY_SECONDS = 10
FIRST_DELAY = 0.1
STEADY_SECONDS = 2
GIVEN_UP_AFTER = 6
"""Failures in a row, which take about 5 s."""

log = structlog.get_logger()


class _Meta(msgspec.Struct, rename="camel", gc=False):
    uid: str = ""
    resource_version: str = "0"
    next_page: str = msgspec.field(default="", name="continue")


class _Object(msgspec.Struct, gc=False):
    metadata: _Meta
    code: int = 0
    message: str = ""


class Page(msgspec.Struct, rename="camel", gc=False):
    metadata: _Meta
    api_version: str = ""
    kind: str = ""
    items: list[msgspec.Raw] | None = None


class _Event(msgspec.Struct, gc=False):
    type: str
    object: msgspec.Raw


def next_delay(delay: float, error: ApiError, watched: float) -> float:
    """The pause before the next try. It grows only if the watch keeps breaking, since nothing is planned meanwhile."""
    return min(2 * (FIRST_DELAY if watched >= STEADY_SECONDS else delay), UNSERVED_RETRY_SECONDS if error.status else 3)


async def pages(
    kube: Kube, path: str, query: Mapping[str, str] | None = None, accept: str = JSON
) -> AsyncIterator[Page]:
    query = {**(query or {}), "limit": str(PAGE)}
    while True:
        yield (page := msgspec.json.decode(await kube.request("GET", path, accept=accept, query=query), type=Page))
        if not page.metadata.next_page:
            return
        query["continue"] = page.metadata.next_page


class Mirror(Generic[V]):
    """`items` holds what `convert` makes of each object, by UID. `changed` gets the old and new value."""

    def __init__(
        self,
        kube: Kube,
        path: str,
        convert: Callable[[bytes], V],
        changed: Callable[[V | None, V | None], None],
        *,
        query: Mapping[str, str] | None = None,
        metadata_only: bool = False,
    ) -> None:
        self.items: dict[str, V] = {}
        self.synced = False
        self.error: ApiError | None = None
        self._kube, self._path, self._convert, self._changed = kube, path, convert, changed
        self._query = dict(query or {})
        partial = "application/json;g=meta.k8s.io;v=v1;as=PartialObjectMetadata"
        self._accept_one, self._accept_list = (partial, partial + "List") if metadata_only else (JSON, JSON)
        self._position, self._synced_at, self._failures = 0, 0.0, 0
        self._ahead: dict[str, float] = {}
        """Versions of our own writes that the watch has yet to deliver."""

    @property
    def answered(self) -> bool:
        """There is no point in waiting for it: it is current, was refused, or has failed several times in a row."""
        status = self.error.status if self.error else 0
        return self.synced or status in (403, 404) or (status not in (0, 410) and self._failures >= GIVEN_UP_AFTER)

    def wrote(self, reply: bytes) -> None:
        """Takes in the reply to a write, so that the next decision does not repeat it."""
        meta = msgspec.json.decode(reply, type=_Object).metadata
        version = int(meta.resource_version)
        if version > max(self._position, self._ahead.get(meta.uid, 0)):
            self._ahead[meta.uid] = version
            self._put(meta.uid, reply)

    def deleted(self, uid: str) -> None:
        if uid in self.items:
            self._ahead[uid] = float("inf")
            self._put(uid, None)

    async def run(self) -> None:
        delay, self.synced, self.error = FIRST_DELAY, False, None
        while True:
            try:
                # After a break, a watch would catch up event by event with no sign of when it is done.
                if not self.synced:
                    await self._list()
                await self._watch()
                delay = FIRST_DELAY
            except ApiError as error:
                if error.status != 410 and str(error) != str(self.error):
                    log.warning("cannot watch", path=self._path, cause=str(error))
                delay = next_delay(delay, error, time.monotonic() - self._synced_at if self.synced else 0)
                self._failures = 1 if self.synced else self._failures + 1
                self.error, self.synced = error, False
                self._changed(None, None)
            await asyncio.sleep(delay * random.uniform(0.5, 1))

    async def _list(self) -> None:
        gone = set(self.items)
        async for page in pages(self._kube, self._path, self._query, self._accept_list):
            for raw in page.items or ():
                uid = msgspec.json.decode(raw, type=_Object).metadata.uid
                gone.discard(uid)
                self._put(uid, bytes(raw))
        for uid in gone:
            self._put(uid, None)
        self._ahead.clear()
        self._position = int(page.metadata.resource_version)

    async def _watch(self) -> None:
        seconds = round(WATCH_SECONDS * random.uniform(1, 1.5))
        query = {
            **self._query,
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": str(self._position),
            "timeoutSeconds": str(seconds),
        }
        async with self._kube.lines(self._path, query, self._accept_one, seconds + 30) as lines:
            if not self.synced:
                self.error, self.synced, self._synced_at = None, True, time.monotonic()
                self._changed(None, None)
            async for line in lines:
                self._take(msgspec.json.decode(line, type=_Event))

    def _take(self, event: _Event) -> None:
        head = msgspec.json.decode(event.object, type=_Object)
        if event.type == "ERROR":
            raise ApiError(head.code, f"watch {self._path}: {head.message}")
        uid, self._position = head.metadata.uid, int(head.metadata.resource_version)
        if event.type == "DELETED":
            self._ahead.pop(uid, None)
            self._put(uid, None)
        elif event.type != "BOOKMARK" and self._position >= self._ahead.get(uid, 0):
            self._ahead.pop(uid, None)
            self._put(uid, bytes(event.object))

    def _put(self, uid: str, raw: bytes | None) -> None:
        old, new = self.items.get(uid), None
        if raw is None:
            self.items.pop(uid, None)
        else:
            try:
                new = self.items[uid] = self._convert(raw)
            except (ValueError, msgspec.DecodeError) as error:
                log.error("cannot read an object; keeping its last state", uid=uid, cause=str(error))
                return
        if old != new:
            self._changed(old, new)
