"""What every long-running process does: log as JSON and stop on a signal."""

import asyncio
import contextlib
import signal
import sys
from collections.abc import Coroutine
from typing import Any

import structlog


def log_as_json() -> None:
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(),
        ],
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )


def run_until_signal(main: Coroutine[Any, Any, None]) -> bool:
    """Runs `main`, cancelling it on SIGINT, SIGTERM or SIGHUP. Returns whether it ended by itself."""

    async def supervise() -> bool:
        task = asyncio.create_task(main)

        def stop() -> None:
            # A second signal must not cut the clean-up short.
            if not task.cancelling():
                task.cancel()

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, stop)
        with contextlib.suppress(asyncio.CancelledError):
            await task
        return not task.cancelled()

    return asyncio.run(supervise())


async def wait_for_event(event: asyncio.Event, seconds: float | None) -> None:
    """Waits until the event is set or the time is up, then clears it."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    event.clear()
