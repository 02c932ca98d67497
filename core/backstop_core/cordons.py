"""The record of a cordon that stands in for our taint, so that DaemonSets can put their pods back on a fenced node."""

import json
from collections.abc import Iterable

from backstop_core import names, stored
from backstop_core.api import Json
from backstop_core.conditions import Manager
from backstop_core.stored import Stored

VERSION = 1


class Cordon(Stored, frozen=True):
    version: int
    since: float
    taint: str
    """The value of the taint that was lifted."""
    is_ours: bool
    """We cordoned the node. Otherwise someone else had, and that cordon stays."""
    again_at: float = 0
    """Set once the taint is back although pods are still missing: when a cordon may take its place again."""
    lifts: int = 0
    """How many cordons in a row someone else has lifted."""

    @property
    def is_in_use(self) -> bool:
        return not self.again_at


def decode(text: str | None) -> Cordon | None:
    return stored.read(text, Cordon) if text else None


def uncordoning(cordon: Cordon | None, managers: Iterable[Manager]) -> Json:
    """The patch of a Node's spec that ends our cordon."""
    is_ours = cordon and cordon.is_in_use and cordon.is_ours and is_still_ours(managers)
    return {"unschedulable": None} if is_ours else {}


def is_still_ours(managers: Iterable[Manager]) -> bool:
    """Someone else may have lifted our cordon and made one of their own."""
    owners = {
        entry.manager for entry in managers if "f:unschedulable" in json.loads(bytes(entry.fields_v1)).get("f:spec", {})
    }
    return owners == {names.FIELD_MANAGER}
