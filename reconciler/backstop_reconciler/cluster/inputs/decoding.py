"""Turns one object into the model's value, or into an error that names its place and field."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import msgspec

from backstop_core.api import Json
from backstop_core.errors import BackstopError
from backstop_reconciler.cluster import watches
from backstop_reconciler.cluster.inputs import normal
from backstop_reconciler.model import decode, dra
from backstop_reconciler.model.queueing import KUEUE_GROUP
from backstop_reconciler.planning import scheduler_list

_OF_KUBERNETES: dict[tuple[str, str], Callable[[bytes], Any]] = {
    ("", "Node"): decode.node,
    ("", "Pod"): decode.pod,
    **{(kind.api_version.rpartition("/")[0], name): kind.decode for name, kind in watches.OPTIONAL_KINDS.items()},
    (dra.GROUP, dra.RULE): functools.partial(dra.taint_rule, dra.API),
}

NODE, POD, WORKLOAD = ("", "Node"), ("", "Pod"), (KUEUE_GROUP, "Workload")
Found = dict[tuple[str, str], dict[tuple[str, str], Any]]
"""By group and kind, and then by namespace and name."""
T = TypeVar("T")


def decoder(group_kind: tuple[str, str]) -> Callable[[bytes], Any] | None:
    kind = scheduler_list.kinds().get(group_kind)
    return kind.decode if kind else _OF_KUBERNETES.get(group_kind)


def keep(found: Found, group: str, item: Json, value: object) -> None:
    found[group, item["kind"]][str(item["metadata"]["namespace"]), item["metadata"]["name"]] = value


def was_submitted(item: Json) -> bool:
    return bool(item["metadata"].get("resourceVersion"))


def decoded(convert: Callable[[bytes], T], item: Json, place: str, written: Json | None = None) -> T:
    try:
        try:
            return convert(msgspec.json.encode(item))
        except msgspec.ValidationError:
            return convert(msgspec.json.encode(normal.without_nulls(item)))
    except (ValueError, TypeError, OverflowError, IndexError) as error:
        written, cause = written or item, str(error)
        if typed := re.fullmatch(r"(.*) - at `\$\.?(.*)`", cause):
            cause = f"{typed[2]}: {typed[1].replace('`', '').lower()}"
        elif field := next((path for path, value in _leaves(written) if cause.startswith(f"{value!r} is not")), None):
            cause = f"{field}: {cause}"
        raise BackstopError(f"{place}: {written['kind']} {written['metadata']['name']}: {cause}") from error


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            if key != "metadata":
                yield from _leaves(item, f"{path}.{key}" if path else str(key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _leaves(item, f"{path}[{index}]")
    else:
        yield path, value
