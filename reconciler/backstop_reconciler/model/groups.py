"""Values by key, and by UID within a key."""

from collections.abc import Collection, Hashable
from typing import Generic, TypeVar

V = TypeVar("V")


class Groups(Generic[V]):
    def __init__(self) -> None:
        self._groups: dict[Hashable, dict[str, V]] = {}

    def __getitem__(self, key: Hashable) -> Collection[V]:
        group = self._groups.get(key)
        return group.values() if group else ()

    def keys(self) -> Collection[Hashable]:
        return self._groups.keys()

    def set(self, key: Hashable, uid: str, value: V | None) -> None:
        if value is not None:
            self._groups.setdefault(key, {})[uid] = value
        elif (group := self._groups.get(key)) and group.pop(uid, None) and not group:
            del self._groups[key]
