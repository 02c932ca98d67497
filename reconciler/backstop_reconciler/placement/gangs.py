"""Seats pods whose places depend on each other: by affinity within the gang, or by Kueue's required topology."""

import dataclasses
import sys
from collections.abc import Collection, Iterator, Sequence
from typing import Protocol, Self, TypeVar

from backstop_reconciler.model.index import NOBODY
from backstop_reconciler.model.kubernetes import Requirement
from backstop_reconciler.placement import affinity
from backstop_reconciler.placement.shapes import Shape

Among = Collection[str] | None
Seats = list[tuple[Shape, Among]]
"""Pods in the order of their seating, each lot with the nodes that it is kept to."""


class Floor(Protocol):
    """What this module needs of a Room."""

    census: affinity.Census

    def fork(self) -> Self: ...
    def gate(self, shape: Shape) -> affinity.Gate | None: ...
    def place(self, tenant: str, shape: Shape, among: Among = None, evenly: bool = False) -> int: ...
    def open_to(self, shape: Shape, among: Among = None, evenly: bool = False) -> Iterator[str]: ...
    def space(self, node: str, shape: Shape) -> int: ...


F = TypeVar("F", bound=Floor)


def seat(room: Floor, tenant: str, shapes: Sequence[Shape], among: Among, evenly: bool) -> list[Shape]:
    """Returns the pods that are left."""
    left = []
    for unit in _units(shapes):
        if seats := next((found for found in _domains(room, unit, among) if not _play(room.fork(), found)), None):
            _play(room, seats, tenant)
        else:
            left += unit
    ways = _ways(room, [shape for shape in shapes if not shape.placement.rules.topology], among, evenly)
    best = next(ways)
    if (second := next(ways, None)) and _play(room.fork(), best):
        best = next((way for way in (second, *ways) if not _play(room.fork(), way)), best)
    return left + _play(room, best, tenant, evenly)


def fits(room: Floor, shapes: Sequence[Shape], surely: bool) -> bool:
    room = room.fork()
    if not surely:
        return not seat(room, NOBODY, shapes, None, False)
    if seat(room, NOBODY, [shape for shape in shapes if shape.placement.rules.topology], None, False):
        return False
    ways = _ways(room, [shape for shape in shapes if not shape.placement.rules.topology], None, False)
    return not any(_play(room.fork(), way) for way in ways)


def shortfalls(room: F, tenant: str, shapes: Sequence[Shape]) -> Iterator[tuple[F, Shape]]:
    """If they do not surely fit: rooms in which some are seated, each with pods for which one more place would help."""
    if (bound := [shape for shape in shapes if shape.placement.rules.topology]) and not fits(room, bound, False):
        for shape in map(loosened, bound):
            (trial := room.fork()).place(tenant, shape.times(sys.maxsize))
            yield trial, shape
        return
    seat(room := room.fork(), tenant, bound, None, False)
    for way in _ways(room, [shape for shape in shapes if shape not in bound], None, False):
        if left := _play(trial := room.fork(), way, tenant):
            yield from ((trial, shape) for shape in left)
            return


def loosened(shape: Shape, key: str = "", domain: str = "") -> Shape:
    """Without its required topology. With a domain, it is kept to that in place of its rules about the key."""
    placement, rules = shape.placement, shape.placement.rules
    near = tuple(term for term in rules.near if term.key != key)
    required = placement.required + ((Requirement(key, "In", (domain,)),) if key else ())
    return shape.placed(
        dataclasses.replace(placement, required=required, rules=rules._replace(near=near, topology=None))
    )


def shared_key(room: Floor, shapes: Sequence[Shape]) -> str:
    """A node label in one of whose domains, not yet chosen, the pods must be together."""
    required = (found.key for shape in shapes if (found := shape.placement.rules.topology) and found.key)
    return next(required, "") or next(iter(ties(room, shapes)[1]), "")


def ties(room: Floor, shapes: Sequence[Shape]) -> tuple[Shape | None, list[str]]:
    """If some of the pods ask for others of the gang: those that go first, and the node labels that tie the rest."""
    leads, keys = [], set[str]()
    for shape in shapes:
        terms = affinity.near(shape)
        asked = [other for other in shapes if terms and room.census.picks(terms, other)]
        if asked and (gate := room.gate(shape)) and not gate.is_anchored:
            leads += asked
            keys |= {term.key for term in terms}
    free = (lead for lead in leads if room.census.picks(affinity.near(lead), lead))
    return next(free, leads[0] if leads else None), sorted(keys)


def _ways(room: Floor, shapes: Sequence[Shape], among: Among, evenly: bool) -> Iterator[Seats]:
    """The scheduler places the first pod with no regard for those that must follow it. One way for each domain."""
    (lead, keys), seen = ties(room, shapes), set[object]()
    if lead:
        rest: Seats = [(shape.times(shape.count - (shape is lead)), among) for shape in shapes]
        for node in list(room.open_to(lead, among, evenly)):
            if (domain := tuple(room.census.domains(key).get(node) for key in keys)) not in seen:
                seen.add(domain)
                yield [(lead.times(1), [node]), *rest]
    if not seen:
        yield [(shape, among) for shape in shapes]


def _play(room: Floor, seats: Seats, tenant: str = NOBODY, evenly: bool = False) -> list[Shape]:
    """Returns the pods that are left. As the scheduler does, it tries them again once others have landed."""
    while True:
        after = [(shape.times(room.place(tenant, shape, among, evenly)), among) for shape, among in seats]
        stuck = after == seats or len(seats) == 1
        if not (seats := [entry for entry in after if entry[0].count]) or stuck:
            return [shape for shape, _ in seats]


def _units(shapes: Sequence[Shape]) -> Collection[list[Shape]]:
    """The shapes with a required topology. Those that must share a domain are together."""
    found: dict[object, list[Shape]] = {}
    for shape in shapes:
        if topology := shape.placement.rules.topology:
            found.setdefault(topology.group, []).append(shape)
    return found.values()


def _domains(room: Floor, unit: Sequence[Shape], among: Among) -> Iterator[Seats]:
    """Each domain that might hold all of them. Like Kueue, it takes the tightest first."""
    topology = unit[0].placement.rules.topology
    assert topology
    usable = [list(room.open_to(shape, among)) for shape in unit]
    lots = [room.census.by_domain(topology.key, nodes) if topology.key else {"": nodes} for nodes in usable]
    sizes = {domain: sum(room.space(node, unit[0]) for node in nodes) for domain, nodes in lots[0].items()}
    for domain in sorted((domain for domain in sizes if sizes[domain] >= unit[0].count), key=sizes.__getitem__):
        seats, trial = Seats(), room.fork()
        for shape, nodes in zip(unit, lots, strict=True):
            required = shape.placement.rules.topology
            counts = _sliced(trial, shape, nodes.get(domain, []), required.slices if required else (), shape.count)
            if sum(count for count, _ in counts) < shape.count:
                break
            seats += (more := Seats((shape.times(count), lot) for count, lot in counts))
            _play(trial, more)
        else:
            yield seats


def _sliced(
    room: Floor, shape: Shape, nodes: list[str], slices: Sequence[tuple[str, int]], wanted: int
) -> list[tuple[int, list[str]]]:
    """Up to `wanted` pods in whole slices: how many go to which nodes."""
    if not slices:
        return [(min(wanted, sum(room.space(node, shape) for node in nodes)), nodes)]
    (key, size), found = slices[0], []
    for lot in room.census.by_domain(key, nodes).values():
        most = sum(count for count, _ in _sliced(room, shape, lot, slices[1:], wanted))
        if count := most if most == wanted else most - most % size:
            found += _sliced(room, shape, lot, slices[1:], count)
            wanted -= count
    return found
