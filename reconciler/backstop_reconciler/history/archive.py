"""The incidents that exist, in little memory, and those that are yet to be written."""

import zlib
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

import msgspec

from backstop_core import stored
from backstop_core.settings import History
from backstop_reconciler.model.groups import Groups
from backstop_reconciler.model.incidents import Incident
from backstop_reconciler.model.wire import Object, Wire

MAX_DRAFTS = 5000
"""While writes fail. Beyond this, the oldest changes are lost."""


class _Job(Wire, frozen=True):
    until: datetime | None = None


class _Head(Wire, frozen=True):
    node: str
    started_at: datetime
    ended_at: datetime | None = None
    affected: tuple[_Job, ...] = ()
    stalled_job: str = ""


class _Object(Object, frozen=True):
    spec: msgspec.Raw


class Entry(NamedTuple):
    name: str
    uid: str
    node: str
    """Empty for a stall, which is no node's trouble."""
    started: float
    ended: float | None
    is_settled: bool
    packed: bytes
    """The incident's spec, compressed, since nearly all are never looked at again."""


def entry(raw: bytes) -> Entry:
    item = msgspec.json.decode(raw, type=_Object)
    head = msgspec.json.decode(item.spec, type=_Head)
    ended = head.ended_at.timestamp() if head.ended_at else None
    is_settled = ended is not None and all(job.until for job in head.affected)
    meta, packed = item.metadata, zlib.compress(bytes(item.spec), 1)
    node = "" if head.stalled_job else head.node
    return Entry(meta.name, meta.uid, node, head.started_at.timestamp(), ended, is_settled, packed)


class Archive:
    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        """By name, as the API server has them."""
        self.drafts: dict[str, Incident] = {}
        """By name. Each is newer than its entry."""
        self._by_node: Groups[Entry] = Groups()
        self._unsettled: dict[str, Incident] = {}

    def put(self, old: Entry | None, new: Entry | None) -> None:
        if old and self.entries.get(old.name) == old:
            del self.entries[old.name]
            self._by_node.set(old.node, old.name, None)
            self._unsettled.pop(old.name, None)
        if new:
            self.entries[new.name] = new
            self._by_node.set(new.node, new.name, new)
            if not new.is_settled and (incident := _unpacked(new)):
                self._unsettled[new.name] = incident

    def draft(self, incident: Incident) -> None:
        self.drafts[incident.name] = incident
        if len(self.drafts) > MAX_DRAFTS:
            del self.drafts[next(iter(self.drafts))]

    def written(self, incident: Incident) -> None:
        if self.drafts.get(incident.name) is incident:
            del self.drafts[incident.name]

    def get(self, name: str) -> Incident | None:
        found = self.drafts.get(name) or self._unsettled.get(name)
        return found or (_unpacked(self.entries[name]) if name in self.entries else None)

    def unsettled(self) -> Iterator[Incident]:
        return (incident for incident in (self._unsettled | self.drafts).values() if not incident.is_settled)

    def of_node(self, node: str) -> list[tuple[float, str]]:
        """The start and name of each of its incidents, the oldest first."""
        drafted = (
            (i.started_at.timestamp(), name) for name, i in self.drafts.items() if i.node == node and not i.stalled_job
        )
        return sorted({*drafted, *((found.started, found.name) for found in self._by_node[node])})

    def expired(self, limits: History, now: float) -> list[Entry]:
        """The incidents to delete. An open incident is never among them."""
        over = sorted(
            (found for found in self.entries.values() if found.is_settled and found.name not in self.drafts),
            key=lambda found: found.ended or 0,
        )
        too_old = sum(now - (found.ended or 0) > limits.keep_for for found in over)
        return over[: max(too_old, len(self.entries) - limits.max_incidents)]


def _unpacked(found: Entry) -> Incident | None:
    """An incident that was saved under another name, as a copy is, would never take our writes."""
    incident = stored.read(zlib.decompress(found.packed).decode(), Incident)
    return incident if incident and incident.name == found.name else None
