"""Reads the YAML or JSON that people write, with errors that name the place."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from backstop_core import yaml_values
from backstop_core.errors import BackstopError
from backstop_core.text import printable

MAX_BYTES = 1 << 20
_SPACE = re.compile(r"\s*")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    try:
        with path.open("rb") as file:
            data, large = bytearray(), path.stat().st_size > limit
            # In blocks, since one read would first set aside the whole limit.
            while not large and len(data) <= limit and (block := file.read(1 << 20)):
                data += block
    except OSError as error:
        raise BackstopError(f"{path}: {error.strerror}") from error
    if large or len(data) > limit:
        raise BackstopError(f"{path}: larger than the limit of {limit >> 20} MiB")
    return data.decode(json.detect_encoding(bytes(data[:4])), errors="replace")


def parse(text: str, place: str) -> list[Any]:
    """Every object in the text, with the items of `kubectl get` lists taken out of them."""
    return [item for _, item in _from_yaml(text, place)]


def located(text: str, place: str) -> list[tuple[str, Any]]:
    """Parses like `parse`, but also gives each object's place, and is far quicker for JSON."""
    if _JSON_START.match(text):
        try:
            return [(place, item) for document in _json_documents(text) for item in _items(document)]
        except (ValueError, RecursionError) as error:
            # The text may be YAML in flow style, or JSON documents with '---' between them.
            if len(text) > MAX_BYTES and "\n---" not in text:
                raise BackstopError(f"{place}: not JSON: {printable(str(error))}") from error
    return _from_yaml(text, place)


def _json_documents(text: str) -> Iterator[Any]:
    decoder, at = json.JSONDecoder(), 0
    while (space := _SPACE.match(text, at)) and space.end() < len(text):
        document, at = decoder.raw_decode(text, space.end())
        yield document


def _from_yaml(text: str, place: str) -> list[tuple[str, Any]]:
    lines: dict[int, int] = {}
    try:
        documents = list(yaml_values.documents(text, lines))
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        where = f"{place}:{mark.line + 1}:{mark.column + 1}" if mark else place
        opened = error.context_mark
        context = f" ({error.context}, from line {opened.line + 1})" if opened and error.context else ""
        raise BackstopError(f"{where}: {printable(str(error.problem))}{context}{_hint(text, error)}") from error
    except yaml.reader.ReaderError as error:
        line = text.encode()[: error.position].count(b"\n") + 1
        raise BackstopError(f"{place}:{line}: a control character; is this a text file?") from error
    items = (item for document in documents if document is not None for item in _items(document))
    return [(f"{place}:{lines[id(item)]}" if id(item) in lines else place, item) for item in items]


def _hint(text: str, error: yaml.MarkedYAMLError) -> str:
    """Names a likely slip from pasting. The parser reports an unclosed quote only at the next quote, lines later."""
    last = error.problem_mark.line if error.problem_mark else 0
    recent = list(enumerate(text.split("\n", last + 1)[: last + 1], 1))[-200:]
    for sign, hint in (("```", "a Markdown fence"), ("\t", "a tab"), ("\xa0", "a no-break space")):
        if found := next((number for number, line in recent[-2:] if sign in line), None):
            return f"; line {found} has {hint}"
    for number, line in recent:
        if re.search(r"""(: |- )("[^"]*|'[^']*)$""", line) and not line.lstrip().startswith("#"):
            return f"; is the quote on line {number} closed?"
    return "; check the indentation" if re.search("block|not allowed", f"{error.context} {error.problem}") else ""


def _items(document: Any) -> list[Any]:
    if isinstance(document, list) and document and all(isinstance(i, dict) and "kind" in i for i in document):
        return document
    kind = document.get("kind") if isinstance(document, dict) else None
    if not (isinstance(kind, str) and kind.endswith("List") and isinstance(document.get("items") or [], list)):
        return [document]
    items: list[Any] = document.get("items") or []
    if kind == "List":
        return items
    for item in items:
        # The API server leaves these out of a typed list's items.
        if isinstance(item, dict):
            item.setdefault("kind", kind.removesuffix("List"))
            item.setdefault("apiVersion", document.get("apiVersion"))
    return items
