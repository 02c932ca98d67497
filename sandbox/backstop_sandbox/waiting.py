"""Waiting on conditions."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable

from backstop_core.errors import BackstopError
from backstop_core.kube import ApiError

REQUEST_PAUSE = 0.05
"""The least time between checks that ask a server."""


class WaitError(BackstopError):
    pass


async def until(
    what: str, condition: Callable[[], Awaitable[object] | object], seconds: float = 60, every: float = 0.05
) -> None:
    """Polls until the condition is true. An API error counts as not yet."""
    deadline, cause = time.monotonic() + seconds, ""
    while time.monotonic() < deadline:
        pause = every
        try:
            result = condition()
            if inspect.isawaitable(result):
                pause, result = max(every, REQUEST_PAUSE), await result
            if result:
                return
        except ApiError as error:
            cause = f": {error}"
        await asyncio.sleep(pause)
    raise WaitError(f"gave up after {seconds:g} s waiting for {what}{cause}")
