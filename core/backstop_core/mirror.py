"""A local copy of one kind of object, kept current by list and watch."""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Generic, TypeVar

import msgspec
import structlog

from backstop_core.api import JSON
from backstop_core.kube import ApiError, Kube

V = TypeVar("V")
PAGE = 500
WATCH_SECONDS = 300
UNSERVED_RETRY_SECONDS = 10
FIRST_DELAY = 0.1
STEADY_SECONDS = 2
GIVEN_UP_AFTER = 6
"""Failures in a row, which take about 5 s."""
CATCH_UP_SECONDS = 3
"""The API server sends a bookmark 2 s before a watch ends, so one this short gets it within about a second."""
CATCH_UP_WATCHES = 3
PAGE_TRIES = 5

log = structlog.get_logger()


class _Meta(msgspec.Struct, rename="camel", gc=False):
    uid: str = ""
    resource_version: str = "0"
    next_page: str = msgspec.field(default="", name="continue")


class _Object(msgspec.Struct, gc=False):
    metadata: _Meta


class _Details(msgspec.Struct, rename="camel", gc=False):
    retry_after_seconds: float = 0


class _Status(msgspec.Struct, gc=False):
    code: int = 0
    message: str = ""
    details: _Details | None = None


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
        yield (page := await _page(kube, path, query, accept))
        if not page.metadata.next_page:
            return
        query["continue"] = page.metadata.next_page
        query.pop("resourceVersion", None)


async def _page(kube: Kube, path: str, query: Mapping[str, str], accept: str) -> Page:
    """If the server is too busy for a later page, we wait for it. Starting over would add to its load."""
    tries = PAGE_TRIES if "continue" in query else 1
    while True:
        try:
            return msgspec.json.decode(await kube.request("GET", path, accept=accept, query=query), type=Page)
        except ApiError as error:
            if not (error.retry_after and (tries := tries - 1)):
                raise
            await asyncio.sleep(error.retry_after)


async def _only(page: Page) -> AsyncIterator[Page]:
    yield page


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
        self._position, self._synced_at, self._failures, self._must_list = 0, 0.0, 0, True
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
        delay, self.synced, self.error, self._must_list = FIRST_DELAY, False, None, True
        while True:
            try:
                if not self.synced and (self._must_list or not await self._catch_up()):
                    await self._list(pages(self._kube, self._path, self._query, self._accept_list))
                await self._watch()
                delay, least = FIRST_DELAY, 0.0
            except ApiError as error:
                if error.status != 410 and str(error) != str(self.error):
                    log.warning("cannot watch", path=self._path, cause=str(error))
                delay = next_delay(delay, error, time.monotonic() - self._synced_at if self.synced else 0)
                self._failures = 1 if self.synced else self._failures + 1
                self.error, self.synced, least = error, False, error.retry_after
                self._must_list |= not self._can_resume_after(error)
                self._changed(None, None)
            await asyncio.sleep(max(delay * random.uniform(0.5, 1), least * random.uniform(1, 1.25)))

    def _can_resume_after(self, error: ApiError) -> bool:
        """A server error that persists may come from one event in the history, which only a list gets past."""
        return error.status in (0, 401, 429) or (error.status >= 500 and self._failures < GIVEN_UP_AFTER)

    async def _catch_up(self) -> bool:
        """Replays what was missed. Returns whether `items` is proved to be as new as the server was at the call.

        A watch gives no sign that it has reached the present. So we ask for the server's version first, and watch
        until an event or a bookmark has that version or a later one.
        """
        page = await _page(self._kube, self._path, {**self._query, "limit": "1"}, self._accept_list)
        if not page.metadata.next_page:
            await self._list(_only(page))
            return True
        if (present := int(page.metadata.resource_version)) <= self._position:
            # A lower version means that etcd was restored, and that we hold things which it never had.
            return present == self._position
        if len(self.items) <= PAGE:
            # Bookmarks come from the server's cache, which an old etcd moves on only when this kind changes.
            # One page costs less than waiting for that.
            cached = {"limit": "1", "resourceVersion": str(self._position), "resourceVersionMatch": "NotOlderThan"}
            page = await _page(self._kube, self._path, self._query | cached, self._accept_list)
            if int(page.metadata.resource_version) < present:
                return False
        for _ in range(CATCH_UP_WATCHES):
            before = self._position
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(CATCH_UP_SECONDS), self._lines(CATCH_UP_SECONDS) as lines:
                    async for line in lines:
                        self._take(msgspec.json.decode(line, type=_Event))
                        if self._position >= present:
                            return True
            if self._position == before:
                break
        return False

    async def _list(self, listed: AsyncIterator[Page]) -> None:
        gone, self._must_list = set(self.items), True
        async for page in listed:
            for raw in page.items or ():
                uid = msgspec.json.decode(raw, type=_Object).metadata.uid
                gone.discard(uid)
                self._put(uid, bytes(raw))
        for uid in gone:
            self._put(uid, None)
        self._ahead.clear()
        self._position, self._must_list = int(page.metadata.resource_version), False

    def _lines(self, seconds: int) -> contextlib.AbstractAsyncContextManager[AsyncIterator[bytes]]:
        query = {
            **self._query,
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": str(self._position),
            "timeoutSeconds": str(seconds),
        }
        return self._kube.lines(self._path, query, self._accept_one, seconds + 30)

    async def _watch(self) -> None:
        async with self._lines(round(WATCH_SECONDS * random.uniform(1, 1.5))) as lines:
            if not self.synced:
                self.error, self.synced, self._synced_at = None, True, time.monotonic()
                self._changed(None, None)
            async for line in lines:
                self._take(msgspec.json.decode(line, type=_Event))

    def _take(self, event: _Event) -> None:
        if event.type == "ERROR":
            status = msgspec.json.decode(event.object, type=_Status)
            wait = status.details.retry_after_seconds if status.details else 0
            raise ApiError(status.code, f"watch {self._path}: {status.message}", wait)
        head = msgspec.json.decode(event.object, type=_Object)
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
