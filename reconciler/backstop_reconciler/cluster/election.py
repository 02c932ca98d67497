"""One leader among the replicas, by a Lease. It writes only while it can prove that no one else may lead."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from typing import Any

import structlog

from backstop_core import names
from backstop_core.api import Json
from backstop_core.kube import ApiError, Kube

LEASES = f"/apis/coordination.k8s.io/v1/namespaces/{names.NAMESPACE}/leases"
LEASE = f"{LEASES}/{names.RECONCILER}"
TRUSTED_PART = 2 / 3
"""We write for this part of the lease. The rest allows for slow writes and for clocks that drift."""
TRIES_PER_LEASE = 7

log = structlog.get_logger()


def holder(lease: Json, now: float) -> str:
    """Who leads, if anyone. It trusts the leader's clock, so it is for commands and not for the election."""
    spec = lease.get("spec", {})
    renewed = datetime.fromisoformat(spec["renewTime"]).timestamp() if spec.get("renewTime") else 0
    return str(spec.get("holderIdentity") or "") if now < renewed + spec.get("leaseDurationSeconds", 0) else ""


class Elector:
    def __init__(self, kube: Kube, identity: str, duration: Callable[[], float]) -> None:
        self._kube, self._identity, self._duration = kube, identity, duration
        self._until = 0.0
        self._seen: tuple[object, float] = (None, 0)
        """The Lease as last seen, and since when by our own clock."""
        self._last_error, self._not_before = "", 0.0

    @property
    def leads(self) -> bool:
        return time.monotonic() < self._until

    async def run(self, lead: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Runs `lead` for as long as we hold the Lease, and stands by in between."""
        try:
            while True:
                await asyncio.sleep(self._not_before - time.monotonic())
                while not await self._claim(self._duration()):
                    await self._pause()
                log.info("leading")
                async with asyncio.TaskGroup() as tasks:
                    work = tasks.create_task(lead())
                    await self._keep()
                    work.cancel()
                log.warning("lost the lease; standing by")
        finally:
            await self._release()

    async def _pause(self) -> None:
        await asyncio.sleep(max(self._duration() / TRIES_PER_LEASE, self._not_before - time.monotonic()))

    async def _keep(self) -> None:
        while self.leads:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._until - time.monotonic()):
                    await self._pause()
                    await self._claim(self._duration())

    async def _claim(self, duration: float) -> bool:
        # The lease counts from before the request, since we cannot know when the others saw it.
        began = time.monotonic()
        try:
            async with asyncio.timeout(duration / 3):
                if not await self._write(duration):
                    self._until = 0
                    return False
        except (ApiError, TimeoutError) as error:
            if str(error) != self._last_error:
                log.warning("cannot write the lease", cause=str(error) or "no answer")
            self._last_error = str(error)
            self._not_before = time.monotonic() + (error.retry_after if isinstance(error, ApiError) else 0)
            return False
        self._until, self._last_error = began + duration * TRUSTED_PART, ""
        return True

    async def _write(self, duration: float) -> bool:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        mine: Json = {"holderIdentity": self._identity, "leaseDurationSeconds": math.ceil(duration), "renewTime": now}
        lease = await self._kube.get_or_make(LEASE, "coordination.k8s.io/v1", "Lease")
        spec = lease.get("spec", {})
        if spec != self._seen[0]:
            self._seen = spec, time.monotonic()
        # If the Lease has our name, it is from before this container restarted, so we need not wait for it.
        if (holder := spec.get("holderIdentity")) != self._identity:
            if holder and time.monotonic() - self._seen[1] < spec.get("leaseDurationSeconds", duration):
                return False
            mine |= {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", 0) + 1}
        version = lease["metadata"]["resourceVersion"]
        await self._kube.patch(LEASE, {"metadata": {"resourceVersion": version}, "spec": mine})
        return True

    async def _release(self) -> None:
        """So that a rolling update does not wait out the lease."""
        led, self._until = self.leads, 0
        if led:
            test = {"op": "test", "path": "/spec/holderIdentity", "value": self._identity}
            with contextlib.suppress(ApiError, TimeoutError):
                async with asyncio.timeout(2):
                    await self._kube.edit(LEASE, [test, {"op": "remove", "path": "/spec/holderIdentity"}])
