import asyncio
import contextlib
import time

from backstop_agent import health
from backstop_agent.metrics import AgentMetrics
from backstop_agent.node.writer import NodeWriter
from backstop_core import names
from backstop_core.faults import Fault
from backstop_core.kube import ApiError
from backstop_core.settings_file import LiveSettings
from tests.support.stub_kube import StubKube, in_background, until

NODE = "/api/v1/nodes/n0"
LOST = Fault("0000:3b:00", "gpu", "failed", "GpuLost", "lost")
THEIRS = {"key": "example.com/theirs", "effect": "NoSchedule"}


class Rig(list):
    """It is also the list of the Events that were posted."""

    post = list.append

    def __init__(self):
        self.kube = StubKube({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n0"}, "spec": {}})
        self.health = health.start(None, False, "boot", 0)
        self.writer = NodeWriter(self.kube, "n0", LiveSettings(None), self, AgentMetrics(), may_repair=False)

    def set(self, *faults):
        self.health = self.health.with_record(faults=faults)
        self.writer.wake()

    def taints(self):
        return [taint["key"] for taint in self.kube.find(NODE)["spec"].get("taints", ())]


@contextlib.asynccontextmanager
async def running():
    rig = Rig()
    async with in_background(rig.writer.mirror.run(), rig.writer.run(lambda: rig.health, lambda: asyncio.sleep(0))):
        await until("the first write", lambda: rig.kube.writes)
        rig.kube.writes.clear()
        yield rig


async def test_the_taint_and_the_fault_go_in_one_write_and_are_lifted_in_one():
    async with running() as rig:
        rig.set(LOST)
        await until("the fence", rig.taints)
        assert (rig.kube.writes, rig.writer.node.record.faults) == (
            [("PATCH", NODE), ("PATCH", f"{NODE}/status")],
            (LOST,),
        )
        rig.set()
        await until("the fence to lift", lambda: not rig.taints())
        assert [notice.reason for notice in rig] == ["GPUFailed", "Fenced", "FaultCleared", "Unfenced"]


async def test_a_taint_that_the_watch_has_not_brought_yet_is_kept():
    async with running() as rig:
        rig.kube.put({**rig.kube.find(NODE), "spec": {"taints": [THEIRS]}}, tell=False)
        rig.set(LOST)
        await until("the fence", lambda: names.TAINT in rig.taints())
        assert rig.taints() == [THEIRS["key"], names.TAINT]


async def test_a_write_that_fails_is_tried_again():
    async def fail_once(method, path):
        rig.kube.before_write = None
        raise ApiError(500, "no")

    async with running() as rig:
        rig.kube.before_write = fail_once
        rig.set(LOST)
        await until("the fence", rig.taints)
        assert rig.kube.before_write is None


async def test_no_change_cuts_short_the_wait_that_a_busy_server_asks_for():
    async def busy_once(method, path):
        tries.append(time.monotonic())
        if len(tries) == 1:
            rig.writer.wake()
            raise ApiError(429, "busy", 0.1)

    async with running() as rig:
        rig.kube.before_write, tries = busy_once, []
        rig.set(LOST)
        await until("the fence", rig.taints)
    assert tries[1] - tries[0] >= 0.1


async def test_a_wrong_clock_is_recorded_with_the_fault_and_stays_as_long_as_that():
    async with running() as rig:
        rig.kube.clock_ahead = -10.2
        rig.set(LOST)
        await until("the fence", rig.taints)
        assert rig.writer.node.record.clock_ahead == -10
        rig.kube.clock_ahead = 0.4
        rig.set(LOST, Fault("0000:4a:00", "gpu", "failed", "GpuLost", "lost too"))
        await until("the second fault", lambda: len(rig.writer.node.record.faults) == 2)
        assert rig.writer.node.record.clock_ahead == -10
        rig.set()
        await until("the fence to lift", lambda: not rig.taints())
        assert "clockAhead" not in rig.kube.find(NODE)["metadata"]["annotations"][names.HEALTH_ANNOTATION]
