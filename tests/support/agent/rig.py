"""The checks and the state machine on a fake clock, fed by the real sources."""

from msgspec.structs import replace

from backstop_agent import health, sysfs
from backstop_agent.host.log import Disks
from backstop_agent.kernel_log import formats, parse
from backstop_agent.network import ports
from backstop_agent.network import source as network_source
from backstop_agent.node import patch as node_patch
from backstop_agent.nvidia import gpus
from backstop_core.faults import decode_record
from backstop_core.settings import Settings

NODE = node_patch.Node(node_patch.Meta("test"))


class Rig:
    def __init__(self, hardware=None, prober=None, uptime=86400, **detection):
        self.hardware, self.prober = hardware, prober
        self.settings = Settings.model_validate({"detection": detection})
        self.now, self.boots, self.lent, self.disks = 1e9, 0, (), Disks()
        self.booted_at, self.clock_error = self.now - uptime, 0
        self.health = health.start(None, False, "boot-0", self.now)
        self._forget()

    @property
    def time_of_day(self):
        """`now` is the steady clock, which no one can set."""
        return self.now + self.clock_error

    def _forget(self):
        self._gpus, self._ports, self._reader = gpus.Memory(self.booted_at), {}, parse.Reader(self.settings.detection)

    def restart(self, reboot=False):
        """A new agent, which knows only what the annotation says."""
        self.boots += reboot
        self.booted_at = self.now if reboot else self.booted_at
        record = decode_record(self.health.stored().encode())
        self.health = health.start(record, bool(self.fence), f"boot-{self.boots}", self.time_of_day)
        self._forget()

    def log(self, *messages, age=0):
        for message in messages:
            self._reader.use(self.settings.detection, self.disks)
            if formats.may_matter(message) and (item := self._reader.read(message, self.now)):
                self.health = health.on_log(self.health, item, self.time_of_day, self.settings.detection, age)

    async def probe(self, times=1, deadline=20):
        for _ in range(times):
            self.judge(await self.prober.probe(deadline))

    def judge(self, probe, times=1):
        for _ in range(times):
            record, detection = self.health.record, self.settings.detection
            drivers = sysfs.gpu_drivers(self.hardware.sysfs) if self.hardware else {}
            known = gpus.Known(record.inventory.gpus, detection.expected_gpus, record.contained, drivers)
            poll, found, self._gpus = gpus.judge(probe, known, self._gpus, self.now, detection)
            self._polled(poll, gpus=found)

    def read_ports(self, times=1):
        for _ in range(times):
            root = self.hardware.sysfs
            self.judge_ports(
                sysfs.ports(root, network_source.port_counters(self.settings.detection)), sysfs.on_bus(root)
            )

    def judge_ports(self, readings, on_bus):
        known = ports.Known(self.health.record.inventory.ports, self.booted_at, on_bus, self.lent)
        poll, found, self._ports = ports.judge(readings, known, self._ports, self.now, self.settings.detection)
        self._polled(poll, ports=found)

    def _polled(self, poll, **inventory):
        state = self.health.with_record(inventory=replace(self.health.record.inventory, **inventory))
        self.health = health.on_poll(state, poll, self.time_of_day, self.settings.detection)
        self.now += self.settings.detection.poll_interval

    def conditions(self):
        patch = node_patch.status_patch(NODE, self.health, self.now)
        return {condition["type"]: condition for condition in patch["status"]["conditions"]}

    def grant(self):
        self.health = health.on_grants(self.health, None)

    @property
    def faults(self):
        return sorted((fault.device, fault.severity, fault.reason) for fault in self.health.stored().faults)

    @property
    def fence(self):
        return node_patch.wanted_fence(NODE, self.health.record, self.settings)
