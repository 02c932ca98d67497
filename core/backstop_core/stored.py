"""The JSON documents that we keep on the API server.

After a rollback, a document may hold fields and values from a later release. We read what we can and write the
rest back as we found it.
"""

import contextlib
import functools
import json
from collections.abc import Iterable, Iterator
from types import UnionType
from typing import Any, Literal, TypeVar, get_args, get_origin

import msgspec

from backstop_core.text import listed, printable

_UNREAD = "_unread"
_fields = functools.cache(msgspec.structs.fields)


class Stored(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True, kw_only=True):
    """The base of every document and of its parts.

    A field with a fixed set of words may hold a word that a later release added, so never assume that a word
    which is not one of ours must be the other.
    """

    unread: str = msgspec.field(default="", name=_UNREAD)
    """A JSON object of the unknown fields, and of those values of known fields that could not be read."""

    def unread_fields(self) -> dict[str, Any]:
        return dict(json.loads(self.unread or "{}"))


T = TypeVar("T", bound=Stored)


def read(text: str | None, kind: type[T]) -> T | None:
    """None if the text is absent, is not a JSON object, or lacks a required field."""
    with contextlib.suppress(msgspec.DecodeError, RecursionError):
        # Nearly every document is one that this release wrote.
        if text and _UNREAD not in text and _encode(value := msgspec.json.decode(text, type=kind)) == text:
            return value
    try:
        return _read_struct(msgspec.json.decode(text or ""), kind)
    except (msgspec.DecodeError, RecursionError):
        return None


def write(value: Stored) -> str:
    text = _encode(value)
    if _UNREAD not in text:
        return text
    _add_unread(value, written := json.loads(text))
    return msgspec.json.encode(written).decode()


def _encode(value: Stored) -> str:
    return msgspec.json.encode(value, order="deterministic").decode()


def not_understood(value: object, path: str = "") -> Iterator[str]:
    """Names each unknown field and word in a document, such as `faults.kind: tpu`."""
    if isinstance(value, Stored):
        yield from (f"{path}{key}" for key in value.unread_fields())
        for field in _fields(type(value)):
            found = getattr(value, field.name)
            if get_origin(field.type) is Literal and found not in get_args(field.type):
                yield f"{path}{field.encode_name}: {found}"
            yield from not_understood(found, f"{path}{field.encode_name}.")
    elif isinstance(value, tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from not_understood(item, path)


def describe(parts: Iterable[str]) -> str:
    return printable(f"A later release stored what this one does not know. It is kept as it is: {listed(parts)}")


def _add_unread(value: object, written: Any) -> None:
    """Puts what was not read back into the JSON form of `value`. Where we have since set a value, ours wins."""
    if isinstance(value, tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _add_unread(item, written[key])
    elif isinstance(value, Stored):
        written.pop(_UNREAD, None)
        for field in _fields(type(value)):
            if field.encode_name in written:
                _add_unread(getattr(value, field.name), written[field.encode_name])
        for key, unread in value.unread_fields().items():
            ours = written.setdefault(key, unread)
            if ours is not unread and isinstance(ours, list) and isinstance(unread, list):
                written[key] = ours + unread
            elif isinstance(ours, dict) and isinstance(unread, dict):
                written[key] = unread | ours


def _read_struct(raw: object, kind: type[T]) -> T:
    if not isinstance(raw, dict):
        raise msgspec.ValidationError("not an object")
    known, unread = {}, dict(raw)
    for field in _fields(kind):
        if (key := field.encode_name) in raw and key != _UNREAD:
            with contextlib.suppress(msgspec.ValidationError):
                known[field.name], unread[key] = _read_value(raw[key], field.type)
                if not unread[key]:
                    del unread[key]
        if field.required and field.name not in known:
            raise msgspec.ValidationError(f"no {key}")
    return kind(**known, unread=json.dumps(unread, sort_keys=True) if unread else "")


def _read_value(raw: Any, kind: Any) -> tuple[Any, Any]:
    """The value, and of a list or mapping the entries that could not be read."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal and isinstance(raw, str):
        return raw, None
    if origin is dict and isinstance(raw, dict):
        return _read_entries(raw, arguments[1])
    if origin is tuple and arguments[-1] is ... and isinstance(raw, list):
        known, unread = _read_entries(dict(enumerate(raw)), arguments[0])
        return tuple(known.values()), list(unread.values())
    if origin is UnionType and raw is not None and type(None) in arguments:
        return _read_value(raw, arguments[0])
    if isinstance(kind, type) and issubclass(kind, Stored):
        return _read_struct(raw, kind), None
    return msgspec.convert(raw, kind), None


def _read_entries(raw: dict[Any, Any], kind: Any) -> tuple[dict[Any, Any], dict[Any, Any]]:
    known = {}
    for key, entry in raw.items():
        with contextlib.suppress(msgspec.ValidationError):
            value, unread = _read_value(entry, kind)
            if not unread:
                known[key] = value
    return known, {key: entry for key, entry in raw.items() if key not in known}
