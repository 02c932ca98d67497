"""The stream to the reconciler: whole-state reports out, grants in."""

import asyncio
import random
from collections.abc import AsyncIterator, Callable, Collection

import grpc
import structlog
import tenacity

from backstop_agent.checks import holders
from backstop_agent.health import Health
from backstop_core.faults import Kind
from backstop_core.service import wait_for_event
from backstop_core.settings import Settings
from backstop_proto import health_pb2 as pb
from backstop_proto import health_pb2_grpc as rpc

HEARTBEAT_SECONDS = 10
MIN_GAP_SECONDS = 0.05
MAX_BACKOFF_SECONDS = 10
OPTIONS = (
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    # Without this a new channel inherits the old one's backoff, and ours would not be the only one.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
)

log = structlog.get_logger()


def report(node: str, health: Health, settings: Settings) -> pb.Report:
    inventory, history = health.record.inventory, health.history
    devices = []
    parts: list[tuple[str, Kind, str]] = [(gpu.device, "gpu", gpu.uuid) for gpu in inventory.gpus]
    parts += [(port.device, "nic", port.name) for port in inventory.ports]
    for device, kind, name in parts:
        named = holders.holders(device, kind, history, inventory.gpus, settings)
        pods = [h.pod for h in named if h.certain and history.pods[h.pod].last == history.at]
        devices.append(pb.Device(device=device, kind=kind, name=name, pods=pods))
    faults = [
        pb.Fault(
            id=fault.id,
            device=fault.device,
            kind=fault.kind,
            severity=fault.severity,
            reason=fault.reason,
            message=fault.message,
            xid=fault.xid,
            since=fault.since,
            needs_grant=fault.needs_grant,
        )
        for fault in health.faults
    ]
    blind = {source: cause for source, cause in health.blind.items() if cause}
    return pb.Report(node=node, boot_id=health.record.boot_id, faults=faults, devices=devices, blind=blind)


class Stream:
    def __init__(self, address: str) -> None:
        self._address = address
        self._wake = asyncio.Event()

    def wake(self) -> None:
        self._wake.set()

    async def run(self, current: Callable[[], pb.Report], granted: Callable[[Collection[str]], None]) -> None:
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(grpc.RpcError),
            wait=tenacity.wait_random_exponential(multiplier=0.25, max=MAX_BACKOFF_SECONDS),
            before_sleep=self._log_first_failure,
        )
        while True:
            # A stream that worked returns, so that the backoff starts from the bottom again.
            await retrying(self._converse, current, granted)
            await asyncio.sleep(random.random())

    def _log_first_failure(self, state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1:
            log.warning("cannot reach the reconciler; will keep trying", address=self._address)

    async def _converse(self, current: Callable[[], pb.Report], granted: Callable[[Collection[str]], None]) -> None:
        answered = False
        async with grpc.aio.insecure_channel(self._address, OPTIONS) as channel:
            try:
                async for grants in rpc.NodeHealthStub(channel).Watch(self._reports(current)):
                    answered = True
                    granted(frozenset(grants.fault_ids))
            except grpc.RpcError:
                if not answered:
                    raise

    async def _reports(self, current: Callable[[], pb.Report]) -> AsyncIterator[pb.Report]:
        while True:
            yield current()
            await asyncio.sleep(MIN_GAP_SECONDS)
            await wait_for_event(self._wake, HEARTBEAT_SECONDS)
