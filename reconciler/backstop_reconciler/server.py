"""The agents' streams: reports in, grants out.

A report alone evicts no one. The planner acts on the Node's annotation, which an agent can
write only on its own Node.
"""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NoReturn

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from backstop_core.errors import BackstopError
from backstop_core.kube import ApiError
from backstop_core.notices import Notice
from backstop_core.text import listed, printable
from backstop_proto import health_pb2 as pb
from backstop_proto import health_pb2_grpc as rpc
from backstop_reconciler.metrics import ReconcilerMetrics
from backstop_reconciler.model.kubernetes import Node, Pod
from backstop_reconciler.trust.certificates import Files

MAX_REPORT_BYTES = 256 << 10
REPORTS_PER_SECOND, BURST = 10, 50
STREAM_SECONDS = 3600
"""Then the agent must show a token again, so that a revoked one stops working."""
UNRECORDED_SECONDS = 30
SERVICE = "gpubackstop.health.v1.NodeHealth"
OPTIONS = (
    ("grpc.max_receive_message_length", MAX_REPORT_BYTES),
    ("grpc.max_concurrent_streams", 8),
    ("grpc.so_reuseport", 0),
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    # The defaults drop connections when thousands of agents return at once.
    ("grpc.server.max_pending_requests", 10_000),
    ("grpc.server.max_pending_requests_hard_limit", 20_000),
)

Context = grpc.aio.ServicerContext[pb.Report, pb.Grants]


@dataclass(eq=False, slots=True)
class Agent:
    node: str
    context: Context
    failed: dict[str, tuple[float, str]] = field(default_factory=dict)
    """By fault id: when we first heard of it, and its message."""
    allowance: float = BURST
    heard_at: float = 0
    sending: asyncio.Task[None] | None = None

    def within_rate(self, now: float) -> bool:
        self.allowance = min(BURST, self.allowance + (now - self.heard_at) * REPORTS_PER_SECOND) - 1
        self.heard_at = now
        return self.allowance >= 0


class HealthServer:
    def __init__(
        self,
        node_of: Callable[[str], Awaitable[str | None]],
        pods_on: Callable[[str], Collection[Pod]],
        metrics: ReconcilerMetrics,
    ) -> None:
        self._node_of, self._pods_on, self._metrics = node_of, pods_on, metrics
        self.agents: dict[str, Agent] = {}
        self._grants: Mapping[str, frozenset[str]] = {}

    @contextlib.asynccontextmanager
    async def serving(self, address: str, files: Callable[[], Files]) -> AsyncIterator[None]:
        """Each new connection gets the certificate of the moment, so a renewal cuts no stream."""
        loaded: Files = {}

        def newer() -> grpc.ServerCertificateConfiguration | None:
            nonlocal loaded
            if loaded == (current := files()):
                return None
            loaded = current
            return grpc.ssl_server_certificate_configuration([(current["tls.key"], current["tls.crt"])])

        server, probe = grpc.aio.server(options=OPTIONS), health.aio.HealthServicer()
        await probe.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        rpc.add_NodeHealthServicer_to_server(self, server)
        health_pb2_grpc.add_HealthServicer_to_server(probe, server)
        first = newer()
        assert first
        try:
            server.add_secure_port(address, grpc.dynamic_ssl_server_credentials(first, newer))  # type: ignore[arg-type]
        except RuntimeError as error:
            raise BackstopError(f"--listen {address}: not HOST:PORT, or the port is taken") from error
        await server.start()
        try:
            yield
        finally:
            self._grants = {}
            await server.stop(None)

    def grant(self, grants: Mapping[str, frozenset[str]]) -> None:
        before, self._grants = self._grants, grants
        for node in grants.keys() | before.keys():
            if grants.get(node) != before.get(node) and (agent := self.agents.get(node)):
                self._send(agent)

    def _send(self, agent: Agent) -> None:
        async def send() -> None:
            sent: object = object()
            with contextlib.suppress(grpc.aio.BaseError, asyncio.InvalidStateError):
                while sent != (current := self._grants.get(agent.node, ())):
                    await agent.context.write(pb.Grants(fault_ids=sorted(sent := current)))

        if not agent.sending or agent.sending.done():
            agent.sending = asyncio.create_task(send())

    def unrecorded(self, nodes: Mapping[str, Node]) -> Iterator[Notice]:
        """Failures that an agent has reported, but seems unable to write on its Node."""
        now = time.monotonic()
        for agent in self.agents.values():
            if agent.failed and (node := nodes.get(agent.node)):
                recorded = {fault.id for fault in node.faults}
                for id_, (heard, message) in agent.failed.items():
                    if id_ not in recorded and now - heard > UNRECORDED_SECONDS:
                        text = f"Its agent reports {message}, but has not fenced the node. Can it reach the API server?"
                        yield Notice(node.ref, "FaultNotRecorded", text)

    async def Watch(self, reports: AsyncIterator[pb.Report], context: Context) -> None:
        metadata = {key: value for key, value in context.invocation_metadata() or ()}  # noqa: C416
        try:
            node = await self._node_of(str(metadata.get("authorization", "")))
        except ApiError as error:
            await self._refuse(context, "unreviewed", grpc.StatusCode.UNAVAILABLE, f"cannot review the token: {error}")
        if not node:
            message = "a token of the agent's service account, for the audience gpu-backstop and a node, is needed"
            await self._refuse(context, "token", grpc.StatusCode.UNAUTHENTICATED, message)
        agent = Agent(node, context)
        try:
            refusal = await self._listen(agent, reports)
        finally:
            if self.agents.get(node) is agent:
                del self.agents[node]
        # gRPC never ends a stream that is closed while a write is on its way.
        if agent.sending:
            await agent.sending
        if refusal:
            await self._refuse(context, *refusal)

    async def _listen(self, agent: Agent, reports: AsyncIterator[pb.Report]) -> tuple[str, grpc.StatusCode, str] | None:
        ends = time.monotonic() + STREAM_SECONDS * random.uniform(0.5, 1)
        async for report in reports:
            now, first = time.monotonic(), not agent.heard_at
            if report.node != agent.node:
                return "node", grpc.StatusCode.PERMISSION_DENIED, f"the token is for {agent.node}"
            if not agent.within_rate(now):
                return "rate", grpc.StatusCode.RESOURCE_EXHAUSTED, f"more than {REPORTS_PER_SECOND} reports a second"
            if first:
                self.agents[agent.node] = agent
                self._send(agent)
            # Only the newest stream of each node is kept.
            if self.agents.get(agent.node) is not agent or now > ends:
                break
            self._hear(agent, report)
        return None

    def _hear(self, agent: Agent, report: pb.Report) -> None:
        failed = {}
        for fault in report.faults[:100]:
            if fault.severity == "failed":
                named = {pod for device in report.devices if device.device == fault.device for pod in device.pods}
                bound = named & {f"{pod.namespace}/{pod.name}" for pod in self._pods_on(agent.node)}
                self._metrics.refusals.labels("pod").inc(len(named - bound))
                words = f"{fault.device}: {fault.message}" + (f", under {listed(sorted(bound))}" if bound else "")
                failed[fault.id] = agent.failed.get(fault.id, (agent.heard_at, printable(words)))
        agent.failed = failed

    async def _refuse(self, context: Context, reason: str, code: grpc.StatusCode, message: str) -> NoReturn:
        self._metrics.refusals.labels(reason).inc()
        await context.abort(code, message)
