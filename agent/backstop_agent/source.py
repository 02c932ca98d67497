"""What the monitor needs from a source that it polls."""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from backstop_agent.health import Health
from backstop_agent.readings import Poll
from backstop_core.settings import Detection

_CLOCK_OFFSET = time.time() - time.monotonic()


def steady_time() -> float:
    """The time of day as it was at our start, and never stepped. A step after boot would cut `bootGrace` short."""
    return time.monotonic() + _CLOCK_OFFSET


class Situation(NamedTuple):
    health: Health
    labels: Mapping[str, str]
    """The labels of the Node."""
    settings: Detection


Now = Callable[[], Situation]
"""A source asks again after each read, since the node's health may have changed while it waited."""


class Source(Protocol):
    name: str

    async def poll(self) -> Poll: ...

    def forget(self) -> None:
        """An operator cleared the node, so counters start afresh."""

    async def close(self) -> None: ...
