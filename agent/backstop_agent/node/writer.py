"""The one writer of this agent's Node."""

import asyncio
import time
from collections.abc import Awaitable, Callable

import structlog
from msgspec.structs import replace

from backstop_agent.health import Health
from backstop_agent.metrics import AgentMetrics
from backstop_agent.node import patch as node_patch
from backstop_agent.node.patch import Node
from backstop_core.api import STRATEGIC
from backstop_core.events import EventWriter
from backstop_core.faults import HealthRecord
from backstop_core.kube import ApiError, Kube
from backstop_core.mirror import Mirror
from backstop_core.notices import Notice
from backstop_core.service import wait_for_event
from backstop_core.settings_file import LiveSettings

PAUSE_SECONDS = 1
"""After a write, changes that neither add nor lift a fence wait this long, so a storm costs few writes."""

log = structlog.get_logger()


class NodeWriter:
    def __init__(
        self,
        kube: Kube,
        name: str,
        settings: LiveSettings,
        events: EventWriter,
        metrics: AgentMetrics,
        may_repair: bool,
    ) -> None:
        self._may_repair = may_repair
        self._kube, self._settings, self._events, self._metrics = kube, settings, events, metrics
        self._path = node_patch.path(name)
        self._wake = asyncio.Event()
        self.on_node: Callable[[Node], None] = lambda node: None
        query = {"fieldSelector": f"metadata.name={name}"}
        self.mirror = Mirror(kube, "/api/v1/nodes", node_patch.decode, self._node_changed, query=query)

    def wake(self) -> None:
        self._wake.set()

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        if new:
            self.on_node(new)
        self.wake()

    @property
    def node(self) -> Node | None:
        return next(iter(self.mirror.items.values()), None)

    async def first_node(self) -> Node:
        while not (node := self.node):
            if self.mirror.synced:
                log.warning("waiting for the Node to exist", path=self._path)
            await wait_for_event(self._wake, 60)
        return node

    async def run(self, health: Callable[[], Health], complete: Callable[[], Awaitable[None]]) -> None:
        """`complete` waits until the health is fit to be written."""
        retry: float | None = 0
        calm_at = 0.0
        while True:
            await wait_for_event(self._wake, retry)
            await complete()
            retry = None
            if not (node := self.node):
                continue
            if (pause := calm_at - time.monotonic()) > 0 and not self._urgent(node, health()):
                retry = pause
                continue
            try:
                if await self._write(node, health):
                    self._metrics.writes.labels("ok").inc()
                    calm_at = time.monotonic() + PAUSE_SECONDS
            except ApiError as error:
                log.warning("cannot write the Node; will try again", cause=str(error))
                self._metrics.writes.labels("failed").inc()
                # Unlike the pause before a retry, this one is not cut short by a change.
                await asyncio.sleep(error.retry_after)
                retry = max(0, 1 - error.retry_after)

    @staticmethod
    def _urgent(node: Node, health: Health) -> bool:
        def essence(record: HealthRecord | None) -> object:
            fencing = {(f.device, f.fences) for f in record.faults if f.wants_fence} if record else set()
            repair = record and (record.attempt, record.owed_persistence)
            return fencing, record and record.withheld, (record and record.holders) or {}, repair

        return node.has_lost_its_cordon or essence(node.record) != essence(health.record)

    async def _write(self, node: Node, health: Callable[[], Health]) -> bool:
        """Returns whether the annotation or taint was written."""
        settings = self._settings.current
        record = node_patch.with_clock(health().stored(), node.record, self._kube.clock_ahead)
        record = replace(record, may_repair=self._may_repair)
        if patch := node_patch.main_patch(node, record, settings, time.time()):
            try:
                reply = await self._kube.patch(self._path, patch)
            except ApiError as error:
                if error.status != 409:
                    raise
                # The watch may be behind or silently dead, so ask.
                self.mirror.wrote(await self._kube.request("GET", self._path))
                self.wake()
                return False
            self.mirror.wrote(reply)
            for notice in node_patch.notices(node, node_patch.decode(reply), settings):
                self._events.post(notice)
        if conditions := node_patch.status_patch(self.node or node, health(), time.time()):
            self.mirror.wrote(await self._kube.patch(f"{self._path}/status", conditions, STRATEGIC))
        for source, cause in health().blind.items():
            if cause:
                self._events.post(Notice(node_patch.ref(node), "CannotSee", cause, source))
        return patch is not None
