"""Which nodes are due for maintenance, by an operator's request or by another program's signal."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import NamedTuple

from backstop_core.settings import Meaning
from backstop_core.text import printable
from backstop_reconciler.fleet import maintenance_presets
from backstop_reconciler.fleet.maintenance_presets import Signals
from backstop_reconciler.model.kubernetes import Node
from backstop_reconciler.model.maintenance import MAX_REASON, Request
from backstop_reconciler.model.view import ClusterView

SPREADING_SECONDS = 60
"""A signal that reaches most of the fleet within this time was never about the nodes that it reached first."""
STALE_SECONDS = 86400
LATEST = 10**10
"""In the year 2286."""
_MAIL_TIME = re.compile(r"\d{1,2} [A-Z][a-z]{2} \d{4} \d\d:\d\d:\d\d GMT")
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d:?\d\d)")


class Due(NamedTuple):
    reason: str
    signal: str = ""
    by: float = 0
    """As in the node's record."""
    bad_time: str = ""
    """The text that should have given a time, and does not."""


class Sighting(NamedTuple):
    signal: str
    """Its name, such as `Label:example.com/work-at`."""
    rule: Meaning
    text: str
    """The value of the label, taint or annotation, or the message of the condition."""


def time_in(text: str) -> float:
    """Reads Unix seconds, or a date with its zone anywhere in the text. It gives 0 if there is no sane time."""
    return found if 0 < (found := _any_time_in(text)) < LATEST else 0


def _is_stale(node: Node, at: float, now: float) -> bool:
    """Whether this time had long passed when the node's maintenance began, or would begin."""
    return at < (node.maintenance.since if node.maintenance else now) - STALE_SECONDS


def _any_time_in(text: str) -> float:
    if re.fullmatch(r"\d{9,10}(\.\d+)?", text.strip()):
        return float(text)
    with contextlib.suppress(ValueError, OverflowError):
        if found := _ISO_TIME.search(text):
            return datetime.fromisoformat(found[0]).timestamp()
        if found := _MAIL_TIME.search(text):
            return parsedate_to_datetime(found[0]).timestamp()
    return 0


def sightings(node: Node, signals: Signals) -> Iterator[Sighting]:
    for wanted in signals.conditions:
        for found in node.conditions:
            if (found.type, found.status) == (wanted.type, wanted.status) and wanted.fits(found.reason, found.message):
                yield Sighting(f"Condition:{wanted.type}", wanted, found.message)
    for noun, rules, marks in (
        ("Label", signals.labels, node.labels.items()),
        ("Taint", signals.taints, [taint[:2] for taint in node.taints]),
        ("Annotation", signals.annotations, node.annotations),
    ):
        for rule in rules:
            yield from (Sighting(f"{noun}:{key}", rule, value) for key, value in marks if rule.fits(key, value))


def shows(node: Node, signals: Signals) -> bool:
    return any(sightings(node, signals))


def has_request(node: Node) -> bool:
    return node.request is not None


def due(view: ClusterView) -> tuple[dict[str, Due], tuple[str, ...]]:
    """By node, the maintenance with the earliest deadline. Also the signals that are on the whole fleet."""
    signals = maintenance_presets.in_force(view.settings.maintenance)
    signalled = (node for node in view.node_index.where(shows, signals) if node.maintenance or view.gpus(node.capacity))
    seen = [
        (node, one, found) for node in signalled for one in sightings(node, signals) if (found := _due(view, node, one))
    ]
    fleet_wide = _fleet_wide(view, Counter(signal for _, signal in {(node.name, one.signal) for node, one, _ in seen}))
    candidates = [
        (node, requested(node, node.request, view.now)) for node in view.node_index.where(has_request) if node.request
    ]
    candidates += [
        (node, found)
        for node, one, found in seen
        if _is_cordoned_by_others(node) or not one.rule.when_cordoned
        if one.signal not in fleet_wide or _has_its_turn(node, found, view.now)
    ]
    earliest: dict[str, Due] = {}
    for node, found in sorted(candidates, key=lambda entry: (not entry[1].by, entry[1].by)):
        if not node.ignored:
            earliest.setdefault(node.name, found)
    return earliest, fleet_wide


def requested(node: Node, request: Request, now: float) -> Due:
    reason, by = printable(request.reason.strip(), MAX_REASON) or "no reason given", time_in(request.by)
    return Due(reason, by=by) if by and not _is_stale(node, by, now) else Due(reason, bad_time=request.by)


def _due(view: ClusterView, node: Node, sighting: Sighting) -> Due | None:
    """None while the signal's time is further away than the lead, and for a signal that was left behind."""
    limits, (signal, rule, text) = view.settings.maintenance, sighting
    found = Due(printable(f"{signal.partition(':')[2]} {text}".strip(), MAX_REASON), signal)
    if rule.means == "now":
        passed = node.maintenance.by if node.maintenance and node.maintenance.by <= view.now else 0
        return found._replace(by=passed or int(view.now))
    if rule.means == "planned":
        return found
    if not (at := time_in(text)):
        return found._replace(bad_time=text or "(empty)")
    if _is_stale(node, at, view.now):
        return None
    return found._replace(by=at - limits.stop_before) if at - view.now <= max(limits.lead, limits.stop_before) else None


def _fleet_wide(view: ClusterView, counts: Counter[str]) -> tuple[str, ...]:
    """A signal on most nodes does not say which is next. It still does not once some of them are done."""
    known = counts.keys() & view.snapshot.state.fleet_wide_signals
    common = {signal: count for signal, count in counts.items() if count > 2 and signal not in known}
    fleet = sum(bool(view.gpus(node.capacity)) for node in view.snapshot.nodes) if common else 0
    return tuple(sorted(known | {signal for signal, count in common.items() if 2 * count > fleet}))


def _is_cordoned_by_others(node: Node) -> bool:
    return node.cordoned and not (node.maintenance and node.maintenance.has_cordon)


def _has_its_turn(node: Node, found: Due, now: float) -> bool:
    had_begun = node.maintenance and node.maintenance.has_cordon and now - node.maintenance.since > SPREADING_SECONDS
    return _is_cordoned_by_others(node) or 0 < found.by <= now or bool(had_begun)
