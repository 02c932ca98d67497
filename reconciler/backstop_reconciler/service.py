"""Wires the reconciler together. Every replica watches; the leader also plans, writes and serves agents."""

import asyncio
import contextlib
import dataclasses
import functools
import gc
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import structlog

from backstop_core import monitoring, names, pause_watch
from backstop_core.events import EventWriter
from backstop_core.kube import Kube
from backstop_core.notices import Notice, Ref
from backstop_core.service import wait_for_event
from backstop_core.settings_file import CONFIGMAP, LiveSettings
from backstop_reconciler.cluster.applier import Applier
from backstop_reconciler.cluster.cache import Cache
from backstop_reconciler.cluster.election import Elector
from backstop_reconciler.cluster.history_writer import HistoryWriter
from backstop_reconciler.cluster.scheduler_probe import SchedulerProbe
from backstop_reconciler.cluster.stopped_agents import StoppedAgents
from backstop_reconciler.metrics import ReconcilerMetrics
from backstop_reconciler.model.actions import Advance, Plan, SetRepair
from backstop_reconciler.model.snapshot import Snapshot
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.planning import observe_mode, planner
from backstop_reconciler.server import HealthServer
from backstop_reconciler.trust import certificates
from backstop_reconciler.trust.keeper import Keeper
from backstop_reconciler.trust.tokens import Reviewer, Scrapers

TICK_SECONDS = 0.25
IDLE_SECONDS = 30
REST_FACTOR = 10
"""Ordinary changes wait this many times the last plan's cost, which bounds the CPU on a busy cluster."""
RECORD_REST_FACTOR = 50
"""The same for bringing the history up to date, which then waits a second at most."""
FULL_COLLECTION_EVERY = 200
"""For the garbage collector; Python's default is 10. A full collection takes 0.2 s at 5,000 nodes."""
SWITCH_SECONDS = 0.001
"""How long the planner's thread may keep the event loop waiting after each of its system calls. Python's is 5 ms."""
SETTINGS_REF = Ref("v1", "ConfigMap", names.NAMESPACE, CONFIGMAP, "")

log = structlog.get_logger()


@dataclasses.dataclass(frozen=True)
class Options:
    listen: str
    identity: str
    http: str | None
    tls_folder: Path | None
    volcano_configmap: str
    volcano_namespace: str = ""
    verifies: bool = False
    cloud: str = ""


def tune_interpreter() -> None:
    # The cache has no reference cycles, and collecting garbage in it would stall a recovery noticeably.
    gc.freeze()
    gc.set_threshold(*gc.get_threshold()[:2], FULL_COLLECTION_EVERY)
    sys.setswitchinterval(SWITCH_SECONDS)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """A plan makes so many objects that it would set off the garbage collector, just when a job is waiting.

    Collecting them takes up to 0.15 s at 10,000 nodes, so that is put off until the plan's writes are made.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class Reconciler:
    def __init__(self, kube: Kube, settings: LiveSettings, options: Options) -> None:
        self._settings, self._options = settings, options
        self._changed, self._urgent = asyncio.Event(), asyncio.Event()
        self._metrics, self._plan, self._started = ReconcilerMetrics(), Plan(), False
        self._quiet_until = self._leading_since = self._record_after = 0.0
        self._cache = Cache(kube, self._wake, options.volcano_configmap, options.volcano_namespace)
        self._pause = pause_watch.watch(kube, settings, self._wake)
        self._absences = StoppedAgents()
        self._scrapers = Scrapers(kube)
        self._elector = Elector(kube, options.identity, lambda: settings.current.reconciler.lease_duration)
        self._leader_kube = kube.writing_while(lambda: self._elector.leads)
        self._keeper = Keeper(self._leader_kube, settings, options.tls_folder)
        self._server = HealthServer(Reviewer(kube).node_of, self._cache.pods_on, self._metrics)

    async def run(self) -> None:
        probes = monitoring.serving(
            self._options.http, self._metrics, self._refresh, lambda: self._started, self._scrapers.may_see_names
        )
        async with probes, asyncio.TaskGroup() as tasks:
            tasks.create_task(self._cache.run())
            tasks.create_task(self._settings.follow(self._reloaded))
            tasks.create_task(self._pause.run())
            while not (self._cache.tried and pause_watch.is_known(self._pause)):
                await wait_for_event(self._changed, None)
            self._cache.snapshot()
            tune_interpreter()
            self._started = True
            log.info("ready")
            tasks.create_task(self._stand_by())
            await self._elector.run(self._lead)

    def _wake(self, urgent: bool = True) -> None:
        self._changed.set()
        if urgent:
            self._urgent.set()

    def _reloaded(self) -> None:
        self._keeper.wake.set()
        self._wake()

    async def _stand_by(self) -> None:
        """Keeps the index up to date, so that this replica can take over at once."""
        while True:
            await asyncio.sleep(5)
            if not self._elector.leads:
                self._cache.snapshot()

    async def _lead(self) -> None:
        self._leading_since, self._absences = time.time(), StoppedAgents()
        events = EventWriter(self._leader_kube, names.RECONCILER, self._count_event, self._for_its_readers)
        applier = Applier(
            self._leader_kube, self._cache, events, self._metrics, lambda: self._settings.current.is_paused
        )
        prober = SchedulerProbe(self._leader_kube, self._cache, events, self._wake)
        recorder = HistoryWriter(
            self._leader_kube, self._settings.current.history, self._metrics, functools.partial(self._wake, False)
        )
        async with contextlib.AsyncExitStack() as stack, asyncio.TaskGroup() as tasks:
            stack.callback(applier.cancel)
            for work in (events.run(), prober.run(), recorder.run(), self._keeper.run(), self._serve()):
                tasks.create_task(work)
            while True:
                # A plan from a stale view could evict the wrong job, so a broken watch stops all planning.
                # It also withdraws each leave to repair, since a pod could land unseen.
                cost, needs_timer = 0.0, False
                if self._cache.synced and pause_watch.is_known(self._pause):
                    with _without_collection():
                        cost, needs_timer = await self._step(applier, prober, events, recorder.error)
                    needs_timer |= not self._record(recorder)
                else:
                    self._server.grant(self._plan.grants)
                await wait_for_event(self._urgent, cost * REST_FACTOR)
                await wait_for_event(self._changed, TICK_SECONDS if needs_timer else IDLE_SECONDS)
                self._urgent.clear()

    def _count_event(self, notice: Notice) -> None:
        self._metrics.events.labels(notice.reason).inc()

    def _for_its_readers(self, notice: Notice) -> str:
        return self._cache.directory().for_readers_in(notice.namespace, notice.message)

    async def _serve(self) -> None:
        """Only the leader listens, which is how agents find it."""
        await self._keeper.ready.wait()
        async with self._server.serving(self._options.listen, lambda: self._keeper.files):
            log.info("serving agents")
            await asyncio.Future()

    def _record(self, recorder: HistoryWriter) -> bool:
        """After the plan's writes, so that it delays none of them. Returns False if it is put off to save CPU."""
        # A Node holds only the latest step of its repair, and the very next plan may overwrite that.
        # A requeue ends a stall just as quickly.
        cannot_wait = bool(self._plan.stalls) or any(isinstance(action, SetRepair) for action in self._plan.actions)
        # The requeue of a Deployment's pod deletes its Workload, and our record with it.
        cannot_wait |= any(isinstance(a, Advance) and a.recovery.disposable for a in self._plan.actions)
        if (started := time.monotonic()) < self._record_after and not cannot_wait:
            return False
        # While a scheduler's watches are broken, its jobs would seem to be gone.
        if self._cache.synced and not self._cache.is_catching_up:
            recorder.note(ClusterView(self._cache.snapshot(), self._settings.current, time.time()), self._plan)
        if (error := recorder.error) is not None:
            self._metrics.recording.set(not error)
        self._record_after = started + min((time.monotonic() - started) * RECORD_REST_FACTOR, 1)
        return True

    async def _step(
        self, applier: Applier, prober: SchedulerProbe, events: EventWriter, history_error: str | None
    ) -> tuple[float, bool]:
        started, settings, lifted = time.monotonic(), self._settings.current, self._cache.fences_lifted
        # In a thread, so that the lease and the streams are served however long a plan takes.
        with self._cache.frozen():
            snapshot = self._cache.snapshot(settings.recovery.scheduler_lag)
            self._absences.look(snapshot.nodes, self._server.agents, started)
            noticed = {
                "history_error": history_error,
                "stopped_agents": self._absences.stopped,
                "refused_writes": applier.refused_writes(),
            }
            snapshot = dataclasses.replace(
                snapshot,
                leading_since=self._leading_since,
                verifies=self._options.verifies,
                cloud=self._options.cloud,
                pause=self._settings.pause,
                state_updates={name: value for name, value in noticed.items() if value is not None},
            )
            planning = asyncio.create_task(
                asyncio.to_thread(planner.plan, snapshot, settings, time.time(), self._planning_failed)
            )
            try:
                plan = await asyncio.shield(planning)
            except asyncio.CancelledError:
                # A thread cannot be stopped, and the index must stay as it is until this one ends.
                await planning
                raise
        self._metrics.planning.observe(cost := time.monotonic() - started)
        if not self._cache.synced or lifted != self._cache.fences_lifted or settings is not self._settings.current:
            # The plan's reasons to evict may have ended while it was made.
            plan = observe_mode.without_disruption(plan)
        self._plan = plan
        prober.ask(plan.probe)
        if plan.actions:
            log.info("planned", seconds=round(cost, 3), actions=len(plan.actions))
        self._server.grant(plan.all_grants)
        await applier.apply(plan)
        refused = [self._settings.refusal(SETTINGS_REF)] if self._settings.error else []
        unusable = self._cache.unusable(SETTINGS_REF)
        for notice in (*refused, *unusable, *self._server.unrecorded(snapshot.node_index.by_name)):
            events.post(notice)
        return cost, plan.needs_timer or bool(plan.actions)

    def _planning_failed(self, scheduler: str, error: Exception) -> None:
        self._metrics.plan_failures.labels(scheduler).inc()
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + IDLE_SECONDS
            log.error("cannot plan; will try again", scheduler=scheduler, exc_info=error)

    def _refresh(self, with_names: bool) -> None:
        metrics, leads = self._metrics, self._elector.leads
        metrics.leader.set(leads)
        metrics.watching.set(self._cache.synced)
        metrics.show_settings(self._settings)
        monitoring.set_all(metrics.schedulers, {(name,): ready for name, ready in self._cache.schedulers.items()})
        metrics.certificate.set(certificates.expiry(self._keeper.files) if leads and self._keeper.files else 0)
        snapshot, plan = (self._cache.snapshot(), self._plan) if leads else (Snapshot(), Plan())
        if not leads:
            metrics.recorded((), [])
        metrics.show(snapshot, plan, self._settings.current, self._server.agents, with_names)


async def run(settings: LiveSettings, kubeconfig: Path | None, options: Options) -> None:
    # Every agent takes a descriptor.
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    async with await Kube.connect(kubeconfig) as kube:
        await Reconciler(kube, settings, options).run()
