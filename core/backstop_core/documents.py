"""Reads the YAML or JSON that people write, with errors that name the place."""

import codecs
from pathlib import Path
from typing import Any

import yaml

from backstop_core.errors import BackstopError
from backstop_core.text import printable

MAX_BYTES = 1 << 20
MAX_EXPANDED_NODES = 100_000


def sniff_encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # With no byte order mark, UTF-16 shows as a zero beside every ASCII character.
    even, odd = start[0:64:2], start[1:64:2]
    for zeros, letters, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if len(zeros) > 1 and not any(zeros) and all(letters):
            return encoding
    return "utf-8-sig"


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BackstopError(f"{path}: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise BackstopError(f"{path}: larger than the limit of {MAX_BYTES >> 20} MiB")
    return data.decode(sniff_encoding(data), errors="replace")


def parse(text: str, place: str) -> list[Any]:
    """Every object in the text, with the items of `kubectl get` lists taken out of them."""
    documents = []
    try:
        loader = yaml.SafeLoader(text)
        while loader.check_node():
            node = loader.get_node()
            assert node is not None
            _inspect(node, {})
            documents.append(loader.construct_document(node))
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        where = f"{place}:{mark.line + 1}:{mark.column + 1}" if mark else place
        opened = error.context_mark
        context = f" ({error.context}, from line {opened.line + 1})" if opened and error.context else ""
        raise BackstopError(f"{where}: {printable(str(error.problem))}{context}") from error
    except RecursionError as error:
        raise BackstopError(f"{place}: nested too deeply, or an alias refers to itself") from error
    except (yaml.YAMLError, ValueError) as error:
        raise BackstopError(f"{place}: {printable(str(error).splitlines()[0])}") from error
    return [item for document in documents if document is not None for item in _items(document)]


def _items(document: Any) -> list[Any]:
    is_list = isinstance(document, dict) and str(document.get("kind")).endswith("List")
    return document["items"] if is_list and isinstance(document.get("items"), list) else [document]


def _inspect(node: yaml.Node, sizes: dict[int, int]) -> int:
    """Refuses repeated keys and alias bombs. Returns the node's size with aliases expanded."""
    if id(node) not in sizes:
        children: list[yaml.Node] = []
        if isinstance(node, yaml.SequenceNode):
            children = node.value
        elif isinstance(node, yaml.MappingNode):
            children = [value for _, value in node.value]
            seen = set()
            for key, _ in node.value:
                if str(key.value) in seen:
                    raise yaml.MarkedYAMLError(None, None, f"duplicate key {key.value!r}", key.start_mark)
                seen.add(str(key.value))
        sizes[id(node)] = 1 + sum(_inspect(child, sizes) for child in children)
        if sizes[id(node)] > MAX_EXPANDED_NODES:
            problem = f"expands to more than {MAX_EXPANDED_NODES:,} values"
            raise yaml.MarkedYAMLError(None, None, problem, node.start_mark)
    return sizes[id(node)]
