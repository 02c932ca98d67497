"""Feeds the state machine from the sources. Each runs on its own, so a hung one stops no other."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import structlog
from msgspec.structs import replace

from backstop_agent import health, sysfs
from backstop_agent.health import Health
from backstop_agent.host.source import HostSource
from backstop_agent.kernel_log import formats, kmsg, parse
from backstop_agent.network.source import PortSource
from backstop_agent.node.patch import Node, is_drilling
from backstop_agent.nvidia import log as nvidia_log
from backstop_agent.nvidia import withdrawals
from backstop_agent.nvidia.nvml import Prober
from backstop_agent.nvidia.source import NvmlSource, pausing_label
from backstop_agent.pods import plugin_socket
from backstop_agent.pods.kubelet import Kubelet, KubeletError
from backstop_agent.readings import Allocation, Logged
from backstop_agent.source import Situation, Source, steady_time
from backstop_core import quantity
from backstop_core.errors import BackstopError
from backstop_core.faults import Attempt
from backstop_core.service import wait_for_event
from backstop_core.settings import Settings
from backstop_core.settings_file import LiveSettings

URGENT_KUBELET_SECONDS = 0.25
"""The most that a fence waits for the names of the pods."""
KUBELET_SECONDS = 5
FIRST_PORTS_SECONDS = 5

log = structlog.get_logger()


@dataclass(frozen=True)
class Paths:
    kmsg: Path
    sysfs: Path
    proc: Path
    pod_resources: Path
    driver_roots: tuple[Path, ...]
    device_plugins: Path


class Monitor:
    def __init__(
        self, paths: Paths, settings: LiveSettings, node: Node, standalone: bool, changed: Callable[[], None]
    ) -> None:
        self._paths, self._settings, self._standalone, self._changed = paths, settings, standalone, changed
        try:
            boot_id, uptime = sysfs.boot(paths.proc)
        except (OSError, ValueError, IndexError) as error:
            raise BackstopError(f"{paths.proc}: cannot read the boot id and uptime: {error}") from error
        self._booted_at = steady_time() - uptime
        self.health = health.start(node.record, node.fence is not None and not node.reported, boot_id, time.time())
        self._node = node
        self._kubelet = Kubelet(paths.pod_resources, paths.sysfs)
        prober = Prober(paths.driver_roots, self._on_nvml_xid)
        self.nvml = NvmlSource(prober, paths.sysfs, self._booted_at, self._situation, settings)
        self._host = HostSource(paths.proc, paths.sysfs, paths.pod_resources, self._situation)
        ports = PortSource(paths.sysfs, self._booted_at, self._situation)
        self._sources: list[Source] = [self.nvml, ports, self._host]
        self._poll_now = {source.name: asyncio.Event() for source in self._sources}
        self._name_pods, self._poll_pods, self._ports_read = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._named = asyncio.Event()
        self._named.set()

    def _situation(self) -> Situation:
        return Situation(self.health, self._node.metadata.labels, self.settings.detection)

    @property
    def settings(self) -> Settings:
        return self._settings.current

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                polling = map(self._poll_loop, self._sources)
                for loop in (self._log_loop(), *polling, self._pod_loop(), self._naming_loop()):
                    tasks.create_task(loop)
        finally:
            for source in self._sources:
                await source.close()
            await self._kubelet.close()

    def on_node(self, node: Node) -> None:
        before, self._node = self._node, node
        if (theirs := node.record) and theirs.cleared_at > self.health.record.cleared_at:
            self._update(health.on_clear(self.health, theirs))
            for source in self._sources:
                source.forget()
                self._poll_now[source.name].set()
        if node.status.allocatable != before.status.allocatable:
            self._poll_pods.set()
        if pausing_label(node.metadata.labels) != pausing_label(before.metadata.labels):
            self._poll_now[NvmlSource.name].set()
        self._follow_requests()

    def _follow_requests(self) -> None:
        now = time.time()
        drilled = health.on_drill(self.health, is_drilling(self._node, now), now)
        self._update(health.on_declaration(drilled, self._node.declaration, now))

    def on_grants(self, granted: Collection[str]) -> None:
        self._update(health.on_grants(self.health, granted))

    def on_attempt(self, attempt: Attempt, reset: Collection[str] | None = None) -> None:
        """`reset` has the GPUs that were. One write then carries both."""
        new = self.health if reset is None else health.on_reset(self.health, reset)
        self._update(new.with_record(attempt=attempt))

    def owe_persistence(self, uuids: tuple[str, ...]) -> None:
        self._update(self.health.with_record(owed_persistence=uuids))

    async def allocation(self) -> Allocation:
        return await self._kubelet.read(KUBELET_SECONDS)

    def _update(self, new: Health) -> None:
        old = self.health
        self.health = new = health.on_grants(new, None) if self._standalone else new
        known = {fault.id for fault in old.faults}
        fresh = [fault for fault in new.faults if fault.id not in known]
        for fault in fresh:
            log.info("fault", device=fault.device, severity=fault.severity, message=fault.message)
        for source, cause in new.blind.items():
            if cause and cause != old.blind.get(source):
                log.warning("blind", source=source, cause=cause)
        if any(fault.severity == "failed" for fault in fresh):
            self._named.clear()
            self._name_pods.set()
        elif replace(old.record, cursor=new.record.cursor) != new.record or old.blind != new.blind:
            self._changed()

    async def _naming_loop(self) -> None:
        """Asks the kubelet afresh after a failure, so that one write carries the fence and the pods."""
        while True:
            await wait_for_event(self._name_pods, None)
            await self._read_pods(URGENT_KUBELET_SECONDS, polled=False)
            if not self._name_pods.is_set():
                self._named.set()
            self._changed()

    async def named(self) -> None:
        """Waits until the holders of each new failure are named. Without them, every pod there would be in doubt."""
        with contextlib.suppress(TimeoutError):
            # A storm of new faults must not put off the fence.
            async with asyncio.timeout(2 * URGENT_KUBELET_SECONDS):
                await self._named.wait()

    async def _pod_loop(self) -> None:
        while True:
            self._follow_requests()
            await self._read_pods(KUBELET_SECONDS, polled=True)
            await wait_for_event(self._poll_pods, self.settings.detection.poll_interval)

    async def _read_pods(self, deadline: float, polled: bool) -> None:
        try:
            allocation, blind = await self._kubelet.read(deadline), ""
        except KubeletError as error:
            allocation, blind = None, str(error)
        plugin = await self._plugin() if allocation and polled else None
        new, now, settings = self.health, time.time(), self.settings
        if allocation and plugin:
            new = withdrawals.on_allocation(new, allocation, plugin, now, settings)
        self._update(health.on_pods(new, allocation, now, settings).with_blindness("kubelet", blind))

    async def _plugin(self) -> withdrawals.Plugin:
        """The device plugin's socket is tried only while the Node offers none of its GPUs."""
        capacity, allocatable = self._capacity(), quantity.parse_all(self._node.status.allocatable)
        is_short = any(allocatable.get(name, 0) < count for name, count in capacity.items())
        resources = capacity or self.health.record.inventory.resources
        if not resources or any(map(allocatable.get, resources)):
            return withdrawals.Plugin(is_short, None)
        patterns = withdrawals.socket_patterns(resources)
        return withdrawals.Plugin(is_short, await plugin_socket.answers(self._paths.device_plugins, patterns))

    async def _log_loop(self) -> None:
        # A card's old lines count only if it is in use, which on a first start is not yet known.
        if not self.health.record.inventory.ports:
            await wait_for_event(self._ports_read, FIRST_PORTS_SECONDS)
        while True:
            try:
                descriptor = kmsg.open_log(self._paths.kmsg)
                try:
                    self._update(self.health.with_blindness("kmsg", ""))
                    await self._follow(descriptor)
                finally:
                    os.close(descriptor)
            except OSError as error:
                cause = f"{self._paths.kmsg}: {error.strerror}; using NVML's Xid events instead"
                self._update(self.health.with_blindness("kmsg", cause))
            await asyncio.sleep(self.settings.detection.poll_interval)

    async def _follow(self, descriptor: int) -> None:
        reader, last, live = parse.Reader(self.settings.detection), None, False
        async for records in kmsg.follow(descriptor):
            live = live or not records
            new, now = self.health, time.time()
            previous: Logged | None = None
            reader.use(self.settings.detection, self._host.disks)
            cursor = new.record.cursor
            for record in records:
                if last is not None and record.sequence > last + 1:
                    log.warning("the kernel log overran", records_lost=record.sequence - last - 1)
                last = record.sequence
                if record.from_kernel and record.sequence > cursor and formats.may_matter(record.message):
                    item = reader.read(record.message, record.seconds)
                    # The kernel's stamps can drift by hours, so they date only lines from before our start.
                    age = 0 if live else steady_time() - self._booted_at - record.seconds
                    # The cursor is not saved for a line that repeats, so one from before a `clear` can come again.
                    cleared = not live and new.record.cleared_at and now - age <= self._cleared_at()
                    if item and item != previous and not cleared:
                        new, previous = self._logged(new, item, now, age), item
                cursor = max(cursor, record.sequence)
            self._update(new.with_record(cursor=cursor))

    def _cleared_at(self) -> float:
        """When the node was last cleared, by its own clock."""
        return self.health.record.cleared_at + (record.clock_ahead if (record := self._node.record) else 0)

    def _on_nvml_xid(self, device: str, xid: int) -> None:
        if item := nvidia_log.from_xid(device, xid, "", self.settings.detection):
            self._update(self._logged(self.health, item, time.time()))

    def _logged(self, before: Health, item: Logged, now: float, age: float = 0) -> Health:
        detection = self.settings.detection
        return withdrawals.on_log(health.on_log(before, item, now, detection, age), item, now - age, detection)

    async def _poll_loop(self, source: Source) -> None:
        while True:
            poll = await source.poll()
            record, inventory = self.health.record, self.health.record.inventory
            if poll.ports is not None:
                inventory = replace(inventory, ports=poll.ports)
                self._ports_read.set()
            if poll.gpus is not None:
                inventory = replace(inventory, gpus=poll.gpus)
                well = not any(fault.wants_fence for fault in (*record.faults, *(f.fault for f in poll.findings)))
                if well and poll.answered and not poll.error:
                    inventory = replace(inventory, resources=self._capacity() or inventory.resources, former=())
            detection, doing = self.settings.detection, record.activity if poll.activity is None else poll.activity
            seen = self.health.with_record(inventory=inventory, activity=doing)
            self._update(health.on_poll(seen, poll, time.time(), detection))
            await wait_for_event(self._poll_now[source.name], max(detection.poll_interval, poll.rest))

    def _capacity(self) -> Mapping[str, int]:
        capacity = quantity.parse_all(self._node.status.capacity)
        return {name: count for name, count in capacity.items() if count and self.settings.is_accelerator(name)}
