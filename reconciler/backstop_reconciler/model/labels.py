"""A pod's labels, in little memory."""

import functools
from collections.abc import Hashable, Iterator, Mapping
from typing import TypeVar, cast

T = TypeVar("T", bound=Hashable)


class Labels(Mapping[str, str]):
    """Most pods have a label of their own, such as an index, so keys and values are shared apart from each other."""

    __slots__ = ("_keys", "_values")

    def __init__(self, labels: Mapping[str, str]) -> None:
        self._keys = share(tuple(sorted(labels)))
        self._values = tuple(share(labels[key]) for key in self._keys)

    def __getitem__(self, key: str) -> str:
        if key not in self._keys:
            raise KeyError(key)
        return self._values[self._keys.index(key)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __hash__(self) -> int:
        return hash(self._values)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Labels):
            return self._values == other._values and self._keys == other._keys
        return super().__eq__(other)


def share(value: T) -> T:
    """An equal value that was seen lately, or else this one. Unlike sys.intern, it lets go of old values."""
    return cast(T, _recent(value))


@functools.lru_cache(maxsize=16384, typed=True)
def _recent(value: Hashable) -> Hashable:
    return value


NO_LABELS = Labels({})
