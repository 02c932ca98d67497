"""The two annotations of a node's maintenance: what a person or a script asks for, and our record of it."""

from backstop_core import stored
from backstop_core.stored import Stored

VERSION = 1
MAX_REASON = 250


class Request(Stored, frozen=True):
    """The annotation may also be the reason alone, as plain text."""

    reason: str = ""
    by: str = ""
    """A time with its zone, as in RFC 3339."""


class Maintenance(Stored, frozen=True):
    version: int
    since: float
    reason: str = ""
    signal: str = ""
    """The signal that announced it. Empty if it was asked for."""
    by: float = 0
    """When the node's jobs are stopped even if they have no room. With 0 they never are."""
    has_cordon: bool = False
    """We cordoned the node. Otherwise someone else had, and that cordon stays."""


def decode_request(text: str | None) -> Request | None:
    if text is None:
        return None
    found = stored.read(text, Request) or Request(text)
    # A script may well write the time as a number of seconds.
    return Request(found.reason, found.by or str(found.unread_fields().get("by") or ""))


def decode(text: str | None) -> Maintenance | None:
    return stored.read(text, Maintenance) if text else None
