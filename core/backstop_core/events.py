"""Kubernetes Events, each written once however often it is asked for and whoever restarts."""

import asyncio
import dataclasses
import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass

import structlog

from backstop_core.kube import ApiError, Kube
from backstop_core.notices import Notice, Ref
from backstop_core.text import printable, timestamp

BACKLOG = 1000
RETRY_SECONDS = 2
REMEMBERED = 50_000
REPEAT_SECONDS = 3600
"""The API server drops an Event after an hour, so one that still holds is written again."""

log = structlog.get_logger()


@dataclass
class EventWriter:
    kube: Kube
    component: str
    posted: Callable[[Notice], object] = lambda notice: None
    worded: Callable[[Notice], str] = lambda notice: notice.message
    """Gives the message as the readers of the Event's namespace may see it. The log has it whole."""

    def __post_init__(self) -> None:
        self._queue: asyncio.Queue[tuple[str, Notice]] = asyncio.Queue(BACKLOG)
        self._sent: dict[str, float] = {}

    def post(self, notice: Notice) -> None:
        identity = f"{notice.about.uid} {notice.reason} {notice.key}"
        name = f"{notice.about.name[:200].rstrip('.-')}.{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
        now = time.monotonic()
        if self._queue.full() or now < self._sent.get(name, -REPEAT_SECONDS) + REPEAT_SECONDS:
            return
        if len(self._sent) >= REMEMBERED:
            del self._sent[next(iter(self._sent))]
        self._sent[name] = now
        self._queue.put_nowait((name, dataclasses.replace(notice, message=self.worded(notice))))
        self.posted(notice)
        log.info(notice.reason, kind=notice.about.kind, object=str(notice.about), message=notice.message)

    async def run(self) -> None:
        while True:
            name, notice = await self._queue.get()
            while pause := await self._write(name, notice):
                await asyncio.sleep(pause)

    async def _write(self, name: str, notice: Notice) -> float:
        """Returns how long to wait if trying again may help, and otherwise 0."""
        about, now = notice.about, timestamp(time.time())
        body = {
            "metadata": {"name": name},
            "involvedObject": {
                "apiVersion": about.api_version,
                "kind": about.kind,
                "namespace": about.namespace,
                "name": about.name,
                "uid": about.uid,
            },
            "type": "Warning" if notice.warning else "Normal",
            "reason": notice.reason,
            "message": printable(notice.message, 1000),
            "source": {"component": self.component},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            await self.kube.request("POST", f"/api/v1/namespaces/{notice.namespace}/events", body)
        except ApiError as error:
            if error.status != 409:
                log.warning("cannot write an Event", cause=str(error))
            if error.status in (401, 429) or not 400 <= error.status < 500:
                return max(RETRY_SECONDS, error.retry_after)
        return 0


async def about(kube: Kube, ref: Ref) -> list[dict[str, str]]:
    """Anyone's Events on an object, the oldest first; none if we may not read them."""
    try:
        found = await kube.get(
            f"/api/v1/namespaces/{ref.namespace or 'default'}/events", fieldSelector=f"involvedObject.uid={ref.uid}"
        )
    except ApiError as error:
        if error.status != 403:
            raise
        return []
    events = sorted(
        found["items"], key=lambda e: (e["metadata"]["creationTimestamp"], int(e["metadata"]["resourceVersion"]))
    )
    return [
        {"time": e["metadata"]["creationTimestamp"], "reason": e.get("reason", ""), "message": e.get("message", "")}
        for e in events
    ]
