"""The agents' streams: reports in, grants out.

Nothing is evicted on the word of a report. The planner acts on the Node's annotation, which only someone
with the right to patch Nodes can write.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass, field

import grpc
import structlog

from backstop_core.errors import BackstopError
from backstop_core.notices import Notice
from backstop_core.service import wait_for_event
from backstop_core.text import printable
from backstop_proto import health_pb2 as pb
from backstop_proto import health_pb2_grpc as rpc
from backstop_reconciler.model import Node

MAX_REPORT_BYTES = 1 << 20
UNRECORDED_SECONDS = 30
OPTIONS = (
    ("grpc.max_receive_message_length", MAX_REPORT_BYTES),
    ("grpc.so_reuseport", 0),
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    # The defaults drop connections when thousands of agents return at once.
    ("grpc.server.max_pending_requests", 10_000),
    ("grpc.server.max_pending_requests_hard_limit", 20_000),
)

log = structlog.get_logger()


@dataclass(eq=False)
class Agent:
    node: str
    failed: dict[str, tuple[float, str]] = field(default_factory=dict)
    """By fault id: when we first heard of it, and its message."""
    wake: asyncio.Event = field(default_factory=asyncio.Event)

    def hear(self, report: pb.Report) -> None:
        now = time.monotonic()
        self.failed = {
            fault.id: self.failed.get(fault.id, (now, printable(f"{fault.device}: {fault.message}")))
            for fault in report.faults[:100]
            if fault.severity == "failed"
        }


class HealthServer:
    def __init__(self) -> None:
        self.agents: set[Agent] = set()
        self._grants: Mapping[str, frozenset[str]] = {}

    async def start(self, address: str) -> grpc.aio.Server:
        server = grpc.aio.server(options=OPTIONS)
        rpc.add_NodeHealthServicer_to_server(self, server)
        try:
            server.add_insecure_port(address)
        except RuntimeError as error:
            raise BackstopError(f"--listen {address}: not HOST:PORT, or the port is taken") from error
        await server.start()
        return server

    def grant(self, grants: Mapping[str, frozenset[str]]) -> None:
        before, self._grants = self._grants, grants
        for agent in self.agents if grants != before else ():
            if grants.get(agent.node) != before.get(agent.node):
                agent.wake.set()

    def unrecorded(self, nodes: Mapping[str, Node]) -> Iterator[Notice]:
        """Failures that an agent has reported, but seems unable to write on its Node."""
        now = time.monotonic()
        for agent in self.agents:
            if agent.failed and (node := nodes.get(agent.node)):
                recorded = {fault.id for fault in node.record.faults} if node.record else set()
                for id_, (heard, message) in agent.failed.items():
                    if id_ not in recorded and now - heard > UNRECORDED_SECONDS:
                        text = f"Its agent reports {message}, but has not fenced the node. Can it reach the API server?"
                        yield Notice(node.ref, "FaultNotRecorded", text)

    async def Watch(self, reports: AsyncIterator[pb.Report], context: object) -> AsyncIterator[pb.Grants]:
        first = await anext(aiter(reports), None)
        if first is None:
            return
        agent = Agent(printable(first.node, 253))
        agent.hear(first)
        self.agents.add(agent)
        log.info("agent connected", node=agent.node, devices=len(first.devices), faults=len(first.faults))

        async def listen() -> None:
            try:
                async for report in reports:
                    agent.hear(report)
            finally:
                agent.wake.set()

        listening = asyncio.create_task(listen())
        try:
            while not listening.done():
                yield pb.Grants(fault_ids=sorted(self._grants.get(agent.node, ())))
                await wait_for_event(agent.wake, None)
        finally:
            listening.cancel()
            self.agents.discard(agent)
            log.info("agent disconnected", node=agent.node)
