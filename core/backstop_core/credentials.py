"""Keeps the token of a kubeconfig current, wherever it comes from."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from backstop_core.errors import BackstopError

EARLY_SECONDS = 60
"""A token is renewed this long before it expires, or half-way if its life is short."""
RENEWAL_SECONDS = 30
LOGIN_SECONDS = 600
"""The deadline where a person may have to log in first."""
REST_SECONDS = 2
"""The wait after a renewal that brought no new token. A broken plugin would otherwise run for every request."""


@dataclass(frozen=True)
class Credential:
    authorization: str | None = field(repr=False)
    """The value of that header."""
    expires: float = math.inf
    certificate: str = field(default="", repr=False)
    """A client certificate and its key, as PEM."""


Source = Callable[[float], Awaitable[Credential]]
"""Gives a fresh credential within so many seconds, or raises."""


class Renewal:
    def __init__(self, source: Source, first: Credential) -> None:
        self._source, self._current = source, first
        self._due, self._rests_until = _due(first), 0.0
        self._running: asyncio.Task[None] | None = None
        self._failure = ""
        """Why the last renewal failed, if it did."""

    async def authorization(self, refused: str | None = None) -> str | None:
        """The header for the next request. `refused` is one that the server has just turned down."""
        if time.time() >= self._due or self._is_spent(refused):
            await self._renew()
        # A renewal comes early, so its failure matters only once the old token is of no use.
        if self._failure and self._is_spent(refused):
            raise BackstopError(self._failure)
        return self._current.authorization

    def _is_spent(self, refused: str | None) -> bool:
        if not self._current.authorization:
            return False
        return refused == self._current.authorization or time.time() >= self._current.expires

    async def _renew(self) -> None:
        if not self._running or self._running.done():
            if time.monotonic() < self._rests_until:
                return
            self._running = asyncio.create_task(self._load())
        # Many requests wait for one run of the plugin, and one that gives up must not end it.
        await asyncio.shield(self._running)

    async def _load(self) -> None:
        before = self._current.authorization
        try:
            fresh = await self._source(RENEWAL_SECONDS)
            if not fresh.authorization:
                raise BackstopError("no new token was given")
            self._current, self._due, self._failure = fresh, _due(fresh), ""
        except Exception as error:  # the client library's sources raise whatever their files and programs do
            self._failure = str(error) or type(error).__name__
        if self._current.authorization == before:
            self._rests_until = time.monotonic() + REST_SECONDS


def _due(credential: Credential) -> float:
    """Without an expiry, only a refusal renews the token. A client certificate is never renewed."""
    if not credential.authorization:
        return math.inf
    return credential.expires - min(EARLY_SECONDS, (credential.expires - time.time()) / 2)
