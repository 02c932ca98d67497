"""Wires the reconciler together, and runs snapshot, plan, apply."""

import asyncio
import time
from pathlib import Path

import structlog

from backstop_core.events import EventWriter
from backstop_core.kube import Kube
from backstop_core.service import wait_for_event
from backstop_core.settings_file import LiveSettings
from backstop_reconciler.applier import Applier
from backstop_reconciler.cluster.cache import Cache
from backstop_reconciler.planning import planner
from backstop_reconciler.server import HealthServer

TICK_SECONDS = 0.25
IDLE_SECONDS = 30
REST_FACTOR = 10
"""Ordinary changes wait this many times the last plan's cost, which bounds the CPU on a busy cluster."""

log = structlog.get_logger()


class Reconciler:
    def __init__(self, kube: Kube, settings: LiveSettings) -> None:
        self._settings = settings
        self._changed, self._urgent = asyncio.Event(), asyncio.Event()
        self.cache = Cache(kube, self.wake)
        self.events = EventWriter(kube, "gpu-backstop-reconciler")
        self.server = HealthServer()
        self._applier = Applier(kube, self.cache, self.events)

    def wake(self, urgent: bool = True) -> None:
        self._changed.set()
        if urgent:
            self._urgent.set()

    async def run(self) -> None:
        while not self.cache.synced:
            await wait_for_event(self._changed, None)
        log.info("ready")
        while True:
            # A plan from a stale view could evict the wrong job, so a broken watch stops all planning.
            cost, watchful = await self._step() if self.cache.synced else (0, False)
            await wait_for_event(self._urgent, cost * REST_FACTOR)
            await wait_for_event(self._changed, TICK_SECONDS if watchful else IDLE_SECONDS)
            self._urgent.clear()

    async def _step(self) -> tuple[float, bool]:
        started = time.monotonic()
        snapshot = self.cache.snapshot()
        plan = planner.plan(snapshot, self._settings.current, time.time())
        cost = time.monotonic() - started
        self.server.grant(plan.grants)
        await self._applier.apply(plan)
        for notice in self.server.unrecorded({node.name: node for node in snapshot.nodes}):
            self.events.post(notice)
        return cost, plan.watchful or bool(plan.actions)


async def run(config: Path | None, kubeconfig: Path | None, listen: str) -> None:
    settings = LiveSettings(config)
    async with await Kube.connect(kubeconfig) as kube:
        reconciler = Reconciler(kube, settings)
        server = await reconciler.server.start(listen)
        try:
            async with asyncio.TaskGroup() as tasks:
                for work in (reconciler.cache, reconciler.events, reconciler):
                    tasks.create_task(work.run())
                tasks.create_task(settings.follow(reconciler.wake))
        finally:
            await server.stop(None)
