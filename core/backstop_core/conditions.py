"""Tells our Node conditions from those that another monitor writes under the same names."""

import json
from collections.abc import Iterable

import msgspec

from backstop_core import names
from backstop_core.api import Json

_NO_ONE = ("ancient-changes", "before-first-apply")
"""The API server's names for writers that it has lost track of."""
_KNOWN_FOREIGN_REASONS = ("HealthCheckFailed", "ActiveTestFailed")
"""Those of a DCGM health check for GKE. They tell even in a dump from kubectl, which leaves out managedFields."""


class Manager(msgspec.Struct, frozen=True, rename="camel"):
    """An entry of an object's managedFields."""

    manager: str = ""
    fields_v1: msgspec.Raw = msgspec.Raw(b"{}")


def managers_of(item: Json) -> list[Manager]:
    return msgspec.json.decode(json.dumps(item["metadata"].get("managedFields", [])), type=list[Manager])


class _Status(msgspec.Struct):
    conditions: dict[str, dict[str, msgspec.Raw]] = msgspec.field(default={}, name="f:conditions")


class _Fields(msgspec.Struct):
    status: _Status = msgspec.field(default_factory=_Status, name="f:status")


def is_foreign(kind: str, reason: str, managers: Iterable[Manager]) -> bool:
    """Whether someone else wrote the Node's condition of this type.

    The API server records who last changed each field. Every release of ours has written under one name, and always
    with a reason. The status does not tell, since it keeps its first writer until its value changes.
    """
    if kind == names.REPAIR_CONDITION:
        return False
    if kind not in (names.GPU_CONDITION, names.NIC_CONDITION) or not reason or reason in _KNOWN_FOREIGN_REASONS:
        return True
    return any(_wrote_reason(entry, kind) for entry in managers if entry.manager not in (names.FIELD_MANAGER, *_NO_ONE))


def _wrote_reason(entry: Manager, kind: str) -> bool:
    # Nearly every entry is about other fields, and a fleet has many thousands of them.
    if kind.encode() not in bytes(entry.fields_v1):
        return False
    owned = msgspec.json.decode(entry.fields_v1, type=_Fields).status.conditions
    return "f:reason" in owned.get(f'k:{{"type":"{kind}"}}', {})
