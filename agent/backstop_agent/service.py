"""Wires the agent together."""

import asyncio
from collections.abc import Collection
from pathlib import Path

from backstop_agent import stream
from backstop_agent.metrics import AgentMetrics
from backstop_agent.monitor import Monitor, Paths
from backstop_agent.node import patch as node_patch
from backstop_agent.node.writer import NodeWriter
from backstop_agent.repair.host import Host
from backstop_agent.repair.repairer import Repairer
from backstop_core import monitoring, pause_watch
from backstop_core.events import EventWriter
from backstop_core.kube import Kube
from backstop_core.service import wait_for_event
from backstop_core.settings_file import LiveSettings


async def run(
    node: str,
    paths: Paths,
    settings: LiveSettings,
    kubeconfig: Path | None,
    link: stream.Link | None,
    http: str | None,
    host: Host | None = None,
) -> None:
    """Without a `host` the agent repairs nothing, whatever the settings say."""
    async with await Kube.connect(kubeconfig) as kube:
        metrics, events = AgentMetrics(), EventWriter(kube, "gpu-backstop-agent")
        writer = NodeWriter(kube, node, settings, events, metrics, may_repair=bool(host and link))
        reports = stream.Stream(link) if link else None
        monitor: Monitor | None = None
        may_be_due = asyncio.Event()

        def on_node(found: node_patch.Node) -> None:
            running.on_node(found)
            may_be_due.set()

        def on_grants(granted: Collection[str]) -> None:
            running.on_grants(granted)
            may_be_due.set()

        def changed() -> None:
            writer.wake()
            if reports:
                reports.wake()

        def reloaded() -> None:
            # With a reconciler, one Event from it says so for the whole fleet.
            if settings.error and writer.node and not reports:
                events.post(settings.refusal(node_patch.ref(writer.node)))
            may_be_due.set()
            changed()

        def refresh(with_names: bool) -> None:
            metrics.show_settings(settings)
            metrics.connected.set(bool(reports and reports.connected))
            metrics.fenced.set(bool(writer.node and writer.node.fence))
            if monitor:
                metrics.show(monitor.health)

        async with (
            monitoring.serving(http, metrics, refresh, lambda: monitor is not None),
            asyncio.TaskGroup() as tasks,
        ):
            paused = pause_watch.watch(kube, settings, reloaded)
            for work in (events.run(), writer.mirror.run(), paused.run(), settings.follow(reloaded)):
                tasks.create_task(work)
            while not pause_watch.is_known(paused):
                await wait_for_event(may_be_due, 1)
            # The Node holds what earlier agents knew, so nothing is judged before it has been read.
            monitor = running = Monitor(paths, settings, await writer.first_node(), reports is None, changed)
            writer.on_node = on_node
            tasks.create_task(running.run())
            tasks.create_task(writer.run(lambda: running.health, running.named))
            if reports:
                tasks.create_task(reports.run(lambda: stream.report(node, running.health, settings.current), on_grants))
            if reports and host:
                tasks.create_task(Repairer(host, running, lambda: writer.node, lambda: reports.granted).run(may_be_due))
