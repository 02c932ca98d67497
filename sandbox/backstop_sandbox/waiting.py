"""Waiting on conditions."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable

from backstop_core.errors import BackstopError
from backstop_core.kube import ApiError


class WaitError(BackstopError):
    pass


async def until(
    what: str, condition: Callable[[], Awaitable[object] | object], seconds: float = 60, every: float = 0.05
) -> None:
    """Polls until the condition is true. An API error counts as not yet."""
    deadline, cause = time.monotonic() + seconds, ""
    while time.monotonic() < deadline:
        try:
            result = condition()
            if await result if inspect.isawaitable(result) else result:
                return
        except ApiError as error:
            cause = f": {error}"
        await asyncio.sleep(every)
    raise WaitError(f"gave up after {seconds:g} s waiting for {what}{cause}")
