"""Notices the agents that have stopped. Each leaves its last record behind, which would go on saying all is well."""

from collections.abc import Container, Iterable

from backstop_reconciler.model.kubernetes import Node
from backstop_reconciler.model.stored import MAX_STOPPED_AGENTS

LOOK_SECONDS = 25
"""An agent counts as stopped if it has no stream at two looks in a row, so a restart or a new leader does not."""


class StoppedAgents:
    def __init__(self) -> None:
        self.stopped: tuple[str, ...] | None = None
        """By node. None until that is known."""
        self._missing: set[str] | None = None
        self._next_look = 0.0

    def look(self, nodes: Iterable[Node], connected: Container[str], now: float) -> None:
        if self.stopped:
            self.stopped = tuple(name for name in self.stopped if name not in connected)
        if now < self._next_look:
            return
        missing = {node.name for node in nodes if node.record and node.ready and node.name not in connected}
        if self._missing is not None:
            self.stopped = tuple(sorted(missing & self._missing)[:MAX_STOPPED_AGENTS])
        self._missing, self._next_look = missing, now + LOOK_SECONDS
