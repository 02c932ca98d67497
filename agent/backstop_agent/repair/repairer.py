"""Carries out the reconciler's requests. It acts only once the Node shows that it has started."""

import asyncio
import contextlib
from collections.abc import Callable, Collection

import structlog

from backstop_agent.monitor import Monitor
from backstop_agent.node.patch import Node
from backstop_agent.pods.kubelet import KubeletError
from backstop_agent.repair import requests
from backstop_agent.repair.host import Host, RepairError
from backstop_core.faults import Attempt
from backstop_core.repairs import RepairRecord
from backstop_core.service import wait_for_event
from backstop_core.text import listed, printable

RESTORE_SECONDS = 10

log = structlog.get_logger()


class Repairer:
    def __init__(
        self,
        host: Host,
        monitor: Monitor,
        node: Callable[[], Node | None],
        granted: Callable[[], Collection[str] | None],
    ) -> None:
        self._host, self._monitor, self._node, self._granted = host, monitor, node, granted

    def _due(self) -> RepairRecord | None:
        node, monitor = self._node(), self._monitor
        return requests.due(node, monitor.health.record, self._granted() or (), monitor.settings) if node else None

    async def run(self, wake: asyncio.Event) -> None:
        while True:
            await wait_for_event(wake, RESTORE_SECONDS if self._monitor.health.record.owed_persistence else None)
            if not ((asked := self._due()) and (node := self._node())):
                await self._restore_persistence()
                self._give_back()
                continue
            started = Attempt(asked.request, "started")
            if self._monitor.health.record.attempt != started:
                await self._note_persistence(asked)
                self._monitor.on_attempt(started)
            # Writing this and the reconciler's withdrawal of the request are each guarded by the Node's version.
            if not node.record or node.record.attempt != started:
                continue
            async with self._monitor.nvml.closed():
                attempt = await self._carry_out(asked)
                await self._restore_persistence()
                if attempt:
                    log.info("repair", action=asked.action, state=attempt.state, cause=attempt.why)
                    was_reset = (asked.action, attempt.state) == ("reset", "done")
                    self._monitor.on_attempt(attempt, asked.gpus if was_reset else None)
                else:
                    self._give_back()

    def _uuids(self, asked: RepairRecord) -> list[str]:
        uuids = {gpu.device: gpu.uuid for gpu in self._monitor.health.record.inventory.gpus}
        return [uuids.get(device, "") for device in asked.gpus]

    async def _note_persistence(self, asked: RepairRecord) -> None:
        """The Node gets this note before the mode is turned off, so that the next agent can turn it on again."""
        if asked.action == "reset":
            # A GPU that cannot say may still be reset.
            with contextlib.suppress(RepairError):
                found = await self._host.persistent(self._uuids(asked), self._monitor.settings.repair.reset_timeout)
                self._monitor.owe_persistence(tuple(sorted({*found, *self._monitor.health.record.owed_persistence})))

    async def _restore_persistence(self) -> None:
        if owed := self._monitor.health.record.owed_persistence:
            try:
                await self._host.set_persistence(owed, True, self._monitor.settings.repair.reset_timeout)
            except RepairError as error:
                log.warning("cannot turn persistence mode on again; will try again", cause=printable(str(error)))
            else:
                self._monitor.owe_persistence(())

    def _give_back(self) -> None:
        """Once we have started, the reconciler waits for our word, also on a request that it has withdrawn."""
        attempt = self._monitor.health.record.attempt
        if attempt and attempt.state == "started" and self._granted() is not None:
            self._monitor.on_attempt(Attempt(attempt.request, "refused", "the request no longer stood"))

    async def _carry_out(self, asked: RepairRecord) -> Attempt | None:
        """Returns None if the repair is no longer due."""
        record, settings = self._monitor.health.record, self._monitor.settings
        try:
            if pods := requests.in_the_way(asked, await self._monitor.allocation(), record, settings):
                return Attempt(asked.request, "refused", printable(f"the kubelet says that {listed(pods)} still run"))
            if self._due() != asked:
                return None
            if asked.action == "reboot":
                await self._host.reboot()
            else:
                # The persistence daemon keeps a GPU open, and the driver resets none that is open.
                await self._host.set_persistence(record.owed_persistence, False, settings.repair.reset_timeout)
                await self._host.reset(self._uuids(asked), settings.repair.reset_timeout)
        except KubeletError as error:
            return Attempt(asked.request, "refused", printable(str(error)))
        except RepairError as error:
            return Attempt(asked.request, "failed", printable(str(error)))
        return Attempt(asked.request, "done")
