"""Keeps the token of a kubeconfig current. The client library runs an exec plugin only once."""

import asyncio
import math
import time
from typing import Any

EARLY_SECONDS = 60
"""A token is renewed this long before it expires, or half-way if its life is short."""
PLUGIN_SECONDS = 30
REST_SECONDS = 2
"""The wait after a renewal that brought no new token. A broken plugin would otherwise run for every request."""
_EXPIRY = "exec_plugin_expiry"


class Renewal:
    """Both arguments are the library's, and the loader has just filled in the configuration."""

    def __init__(self, loader: Any, configuration: Any) -> None:
        self._loader, self._configuration = loader, configuration
        self._due, self._rests_until = self._next_due(), 0.0
        self._running: asyncio.Task[None] | None = None

    @property
    def _token(self) -> str | None:
        token: str | None = self._configuration.api_key.get("BearerToken")
        return token

    async def if_due(self) -> None:
        if time.time() >= self._due:
            await self._renew()

    async def after_refusal(self, token: str | None) -> None:
        if token == self._token:
            await self._renew()

    async def _renew(self) -> None:
        if not self._running or self._running.done():
            if time.monotonic() < self._rests_until:
                return
            self._running = asyncio.create_task(self._load())
        # Many requests wait for one run of the plugin, and one that gives up must not end it.
        await asyncio.shield(self._running)

    async def _load(self) -> None:
        before = self._token
        # The loader would keep a token that has not expired, even if the server has refused it.
        vars(self._loader).pop(_EXPIRY, None)
        try:
            async with asyncio.timeout(PLUGIN_SECONDS):
                await self._loader.load_and_set(self._configuration)
        finally:
            if self._token == before:
                self._rests_until = time.monotonic() + REST_SECONDS
        self._due = self._next_due()

    def _next_due(self) -> float:
        """Without an expiry, only a refusal renews the token."""
        if not (expiry := getattr(self._loader, _EXPIRY, None)):
            return math.inf
        ends: float = expiry.timestamp()
        return ends - min(EARLY_SECONDS, (ends - time.time()) / 2)
