"""Wires the agent together."""

import asyncio
from pathlib import Path

from backstop_agent import stream
from backstop_agent.monitor import Monitor, Paths
from backstop_agent.node_writer import NodeWriter
from backstop_core.events import EventWriter
from backstop_core.kube import Kube
from backstop_core.settings_file import LiveSettings


async def run(node: str, paths: Paths, settings: LiveSettings, kubeconfig: Path | None, reconciler: str | None) -> None:
    async with await Kube.connect(kubeconfig) as kube, asyncio.TaskGroup() as tasks:
        events = EventWriter(kube, "gpu-backstop-agent")
        writer = NodeWriter(kube, node, settings, events)
        reports = stream.Stream(reconciler) if reconciler else None

        def changed() -> None:
            writer.wake()
            if reports:
                reports.wake()

        for work in (events.run(), writer.mirror.run(), settings.follow(changed)):
            tasks.create_task(work)
        # The Node holds what earlier agents knew, so nothing is judged before it has been read.
        monitor = Monitor(paths, settings, await writer.first_node(), reports is None, changed)
        writer.on_node = monitor.on_node
        tasks.create_task(monitor.run())
        tasks.create_task(writer.run(lambda: monitor.health))
        if reports:
            tasks.create_task(
                reports.run(lambda: stream.report(node, monitor.health, settings.current), monitor.on_grants)
            )
