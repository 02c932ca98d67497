"""Which fences kube-scheduler may not have seen.

Each of its watches backs off on its own when the API server is away, so it can see new pods long before it sees a new
taint, and binding checks no taint. Our own broken watch of Nodes is the sign that this may be so.
"""

import math


class FenceDoubts:
    """Times are monotonic."""

    def __init__(self) -> None:
        self.is_certain = False
        """A watch of ours really broke. Otherwise we only cannot know what happened before we started."""
        self._away, self._back_at = True, -math.inf
        self._nodes: set[str] = set()

    def watch_changed(self, synced: bool, failed: bool, now: float) -> None:
        self.is_certain |= failed
        if self._away and synced:
            self._back_at = now
        self._away = not synced

    def doubt(self, node: str, is_in_doubt: bool) -> None:
        (self._nodes.add if is_in_doubt else self._nodes.discard)(node)

    def give_up(self) -> None:
        """Stops doubting until a watch breaks."""
        self._back_at = -math.inf

    def doubted(self, lag: float, now: float) -> frozenset[str]:
        if not self._away and now - self._back_at >= lag:
            self._nodes.clear()
        return frozenset(self._nodes)
