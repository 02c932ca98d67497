"""YAML events to plain values, refusing repeated keys, alias bombs and endless nesting as they come.

PyYAML's own constructor checks none of these, and takes five times as long over a large dump.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

MAX_DEPTH = 100
MAX_EXPANDED = 100_000
EXPANSION = 100
"""Aliases may add MAX_EXPANDED values, and this many more for each value that is written out."""
MAX_EXPANDED_TEXT = 32 << 20
"""Aliases may add this many characters, and EXPANSION_OF_TEXT more for each one in the file."""
EXPANSION_OF_TEXT = 4
_STARTS = {yaml.MappingStartEvent: dict, yaml.SequenceStartEvent: list}
_ENDS = (yaml.MappingEndEvent, yaml.SequenceEndEvent)
_CONTAINERS = (dict, list)
_NO_KEY = object()
_MERGE = "<<"
_TYPED = {f"tag:yaml.org,2002:{name}" for name in ("null", "bool", "int", "float")}


@dataclass(slots=True)
class _Open:
    value: Any
    start: Any
    size_before: int
    length_before: int
    height: int = 0
    """How deep its deepest part so far nests, with aliases expanded."""
    key: Any = _NO_KEY


class _Anchors:
    """The values that aliases may refer to, and how much aliases have added so far."""

    def __init__(self, text: str) -> None:
        self.by_name: dict[str, tuple[Any, int, int, int]] = {}
        """Each anchor's value, its count of values, its count of characters and its height."""
        self._size = self._length = 0
        self._max_length = MAX_EXPANDED_TEXT + EXPANSION_OF_TEXT * len(text)

    def expand(self, event: Any, size_so_far: int, depth: int) -> tuple[Any, int, int, int]:
        if event.anchor not in self.by_name:
            raise _refuse(f"the alias *{event.anchor} refers to itself or to nothing", event)
        _, size, length, height = anchored = self.by_name[event.anchor]
        max_size = MAX_EXPANDED + EXPANSION * (size_so_far - self._size)
        self._size, self._length = self._size + size, self._length + length
        if self._size > max_size:
            raise _refuse(f"an alias expands to more than {max_size:,} values", event)
        if self._length > self._max_length:
            raise _refuse(f"aliases expand to more than {self._max_length:,} characters", event)
        if depth + height > MAX_DEPTH:
            raise _refuse(f"the alias *{event.anchor} nests too deeply (the limit is {MAX_DEPTH})", event)
        return anchored


def _refuse(problem: str, event: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(None, None, problem, event.start_mark)


def documents(text: str, lines: dict[int, int]) -> Iterator[Any]:
    """Yields each document. `lines` gets the first line of each mapping near the top, by the mapping's id.

    The loop runs once for every value of a large dump, so it makes no call of ours for a plain value that it has met.
    """
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)(text)
    plain: dict[str, Any] = {}
    anchors = _Anchors(text)
    stack: list[_Open] = []
    size = length = 0
    while event := loader.get_event():
        kind, before, length_before, height = type(event), size, length, 0
        if kind is yaml.ScalarEvent:
            value, size, length = event.value, size + 1, length + len(event.value)
            if event.implicit[0] or event.tag in _TYPED:
                value = plain[value] if value in plain else plain.setdefault(value, _typed(loader, event))
        elif kind in _STARTS:
            stack.append(_Open(_STARTS[kind](), event, size, length))
            size += 1
            if len(stack) > MAX_DEPTH:
                raise _refuse(f"nested too deeply (the limit is {MAX_DEPTH})", event)
            continue
        elif kind in _ENDS:
            done = stack.pop()
            value, event, before = done.value, done.start, done.size_before
            length_before, height = done.length_before, done.height + 1
            if kind is yaml.MappingEndEvent:
                _close_mapping(value, event, len(stack), lines)
        elif kind is yaml.AliasEvent:
            value, added, added_length, height = anchors.expand(event, size, len(stack))
            size, length = size + added, length + added_length
        else:
            continue
        if event.anchor and kind is not yaml.AliasEvent:
            anchors.by_name[event.anchor] = value, size - before, length - length_before, height
        if height and stack:
            stack[-1].height = max(stack[-1].height, height)
        if not stack:
            yield value
        elif type((top := stack[-1]).value) is list:
            top.value.append(value)
        elif top.key is not _NO_KEY:
            top.value[top.key], top.key = value, _NO_KEY
        elif isinstance(value, _CONTAINERS) or value in top.value:
            raise _bad_key(value, event)
        else:
            top.key = value


def _bad_key(key: Any, event: Any) -> yaml.MarkedYAMLError:
    if isinstance(key, _CONTAINERS):
        return _refuse("a key must be plain text (is this a template?)", event)
    hint = "; has the file lost its indentation or a '---'?" if event.start_mark.column == 0 else ""
    return _refuse(f"duplicate key {key!r}{hint}", event)


def _close_mapping(mapping: dict[Any, Any], start: Any, depth: int, lines: dict[int, int]) -> None:
    if _MERGE in mapping:
        _merge(mapping, start)
    # An object is a whole document, or an item of a List.
    if depth in (0, 2) and "kind" in mapping:
        lines[id(mapping)] = start.start_mark.line + 1


def _typed(loader: Any, event: Any) -> Any:
    """Times stay text, as in JSON."""
    tag = loader.resolve(yaml.ScalarNode, event.value, (True, False))
    if tag not in _TYPED or ":" in event.value:
        return event.value
    try:
        return loader.yaml_constructors[tag](loader, yaml.ScalarNode(tag, event.value))
    except ValueError:
        return event.value


def _merge(mapping: dict[Any, Any], event: Any) -> None:
    sources = mapping.pop(_MERGE)
    for source in sources if isinstance(sources, list) else [sources]:
        if not isinstance(source, dict):
            raise _refuse("'<<' needs a mapping to merge", event)
        for key, value in source.items():
            mapping.setdefault(key, value)
