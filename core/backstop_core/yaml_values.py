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


def _refuse(problem: str, event: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(None, None, problem, event.start_mark)


def documents(text: str, lines: dict[int, int]) -> Iterator[Any]:
    """Each document. `lines` gets the first line of each mapping near the top, by the mapping's id."""
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)(text)
    plain: dict[str, Any] = {}
    anchors: dict[str, tuple[Any, int, int, int]] = {}
    stack: list[_Open] = []
    size = aliased = length = aliased_length = 0
    while event := loader.get_event():
        kind, before, length_before, height = type(event), size, length, 0
        if kind is yaml.ScalarEvent:
            value, size, length = event.value, size + 1, length + len(event.value)
            if event.implicit[0] or event.tag in _TYPED:
                value = plain[value] if value in plain else plain.setdefault(value, _typed(loader, event))
        elif kind is yaml.MappingStartEvent or kind is yaml.SequenceStartEvent:
            stack.append(_Open({} if kind is yaml.MappingStartEvent else [], event, size, length))
            size += 1
            if len(stack) > MAX_DEPTH:
                raise _refuse(f"nested too deeply (the limit is {MAX_DEPTH})", event)
            continue
        elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
            done = stack.pop()
            value, event, before = done.value, done.start, done.size_before
            length_before, height = done.length_before, done.height + 1
            if kind is yaml.MappingEndEvent:
                if _MERGE in value:
                    _merge(value, event)
                if len(stack) in (0, 2) and "kind" in value:
                    lines[id(value)] = event.start_mark.line + 1
        elif kind is yaml.AliasEvent:
            if event.anchor not in anchors:
                raise _refuse(f"the alias *{event.anchor} refers to itself or to nothing", event)
            value, added, added_length, height = anchors[event.anchor]
            size, aliased = size + added, aliased + added
            if aliased > (limit := MAX_EXPANDED + EXPANSION * (size - aliased)):
                raise _refuse(f"an alias expands to more than {limit:,} values", event)
            length, aliased_length = length + added_length, aliased_length + added_length
            if aliased_length > (limit := MAX_EXPANDED_TEXT + EXPANSION_OF_TEXT * len(text)):
                raise _refuse(f"aliases expand to more than {limit:,} characters", event)
            if len(stack) + height > MAX_DEPTH:
                raise _refuse(f"the alias *{event.anchor} nests too deeply (the limit is {MAX_DEPTH})", event)
        else:
            continue
        if event.anchor and kind is not yaml.AliasEvent:
            anchors[event.anchor] = value, size - before, length - length_before, height
        if height and stack:
            stack[-1].height = max(stack[-1].height, height)
        if not stack:
            yield value
        elif type((top := stack[-1]).value) is list:
            top.value.append(value)
        elif top.key is not _NO_KEY:
            top.value[top.key], top.key = value, _NO_KEY
        elif isinstance(value, dict | list):
            raise _refuse("a key must be plain text (is this a template?)", event)
        elif value in top.value:
            hint = "; has the file lost its indentation or a '---'?" if event.start_mark.column == 0 else ""
            raise _refuse(f"duplicate key {value!r}{hint}", event)
        else:
            top.key = value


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
