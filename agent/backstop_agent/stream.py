"""The stream to the reconciler: whole-state reports out, grants in."""

import asyncio
import random
import socket
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass
from pathlib import Path

import grpc
import structlog
import tenacity

from backstop_agent.health import Health
from backstop_agent.pods import holders
from backstop_core import names
from backstop_core.faults import Kind
from backstop_core.service import wait_for_event
from backstop_core.settings import Settings
from backstop_proto import health_pb2 as pb
from backstop_proto import health_pb2_grpc as rpc

HEARTBEAT_SECONDS = 10
MIN_GAP_SECONDS = 0.2
MAX_BACKOFF_SECONDS = 10
OPTIONS = (
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    # Otherwise a new channel inherits gRPC's backoff from the old one, on top of our own.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.ssl_target_name_override", names.SERVER_NAME),
    # This is gRPC's time limit for connecting, which a replica on a dead node would use up.
    ("grpc.min_reconnect_backoff_ms", 5000),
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


@dataclass(frozen=True)
class Link:
    addresses: tuple[str, ...]
    authority: Path
    token: Path


class Stream:
    def __init__(self, link: Link) -> None:
        self._link, self._wake, self._cause = link, asyncio.Event(), ""
        self.connected = False
        self.granted: Collection[str] | None = None
        """What the reconciler grants now. None without a stream."""

    def wake(self) -> None:
        self._wake.set()

    async def run(self, current: Callable[[], pb.Report], granted: Callable[[Collection[str]], None]) -> None:
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(OSError),
            wait=tenacity.wait_random_exponential(multiplier=0.25, max=MAX_BACKOFF_SECONDS),
            before_sleep=self._log_failure,
        )
        while True:
            # A stream that worked returns normally, which resets the backoff.
            await retrying(self._find_leader, current, granted)
            await asyncio.sleep(random.random())

    def _log_failure(self, state: tenacity.RetryCallState) -> None:
        if state.outcome and (cause := str(state.outcome.exception())) != self._cause:
            log.warning("cannot reach the reconciler; will keep trying", cause=cause)
            self._cause = cause

    async def _find_leader(self, current: Callable[[], pb.Report], granted: Callable[[Collection[str]], None]) -> None:
        """The Service is headless, so its name gives every replica. Only the leader listens."""
        causes = []
        for address in self._link.addresses:
            host, _, port = address.rpartition(":")
            try:
                found = await asyncio.get_running_loop().getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
            except (OSError, UnicodeError) as error:
                causes.append(f"{address}: {error}")
                continue
            for ip in sorted({str(entry[4][0]) for entry in found}):
                if not (
                    cause := await self._converse(f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}", current, granted)
                ):
                    return
                causes.append(cause)
        raise ConnectionError("; ".join(causes))

    async def _converse(
        self, address: str, current: Callable[[], pb.Report], granted: Callable[[Collection[str]], None]
    ) -> str:
        """Returns why it never answered, if it did not."""
        # Both files are renewed under us.
        credentials = grpc.ssl_channel_credentials(self._link.authority.read_bytes())
        metadata = (("authorization", f"Bearer {self._link.token.read_text().strip()}"),)
        async with grpc.aio.secure_channel(address, credentials, OPTIONS) as channel:
            try:
                async for grants in rpc.NodeHealthStub(channel).Watch(self._reports(current), metadata=metadata):
                    if not self.connected:
                        log.info("connected to the reconciler", address=address)
                    self.connected, self._cause, self.granted = True, "", frozenset(grants.fault_ids)
                    granted(self.granted)
            except grpc.aio.AioRpcError as error:
                return "" if self.connected else f"{address}: {error.code().name}: {error.details()}"
            finally:
                self.connected, self.granted = False, None
                # gRPC swallows a cancellation that comes just as the call fails.
                if (task := asyncio.current_task()) and task.cancelling():
                    raise asyncio.CancelledError
        return ""

    async def _reports(self, current: Callable[[], pb.Report]) -> AsyncIterator[pb.Report]:
        while True:
            yield current()
            await asyncio.sleep(MIN_GAP_SECONDS)
            await wait_for_event(self._wake, HEARTBEAT_SECONDS)
