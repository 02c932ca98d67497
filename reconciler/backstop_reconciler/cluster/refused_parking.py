"""Remembers for a while which borrowers the API server has refused to let us park, so that others are chosen."""

REMEMBERED_SECONDS = 15
"""From the latest refusal, so that the first of many jobs under one policy is not retried before the last is found."""


class RefusedParking:
    def __init__(self) -> None:
        self._why: dict[str, str] = {}
        self._until = 0.0

    def add(self, uid: str, why: str, now: float) -> None:
        self._why, self._until = {**self.current(now), uid: why}, now + REMEMBERED_SECONDS

    def current(self, now: float) -> dict[str, str]:
        """The server's words, by Workload's UID."""
        return self._why if now < self._until else {}
