"""Why pods do not fit, and what about them cannot be judged, in words."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from backstop_core.text import counted, listed
from backstop_reconciler.model.index import NOBODY
from backstop_reconciler.model.kubernetes import Node, Rules, Volume
from backstop_reconciler.placement import gangs, matching
from backstop_reconciler.placement.room import Room
from backstop_reconciler.placement.shapes import Shape


def unknown_rule(room: Room, shapes: Sequence[Shape]) -> str:
    """What cannot be judged, in words that follow "its pods have". Nothing if all can."""
    known = shapes if room.is_plain(shapes) else room.resolve(shapes)
    return next((shape.placement.unknown for shape in known if shape.placement.unknown), "")


def obstacle(room: Room, shapes: Sequence[Shape]) -> str:
    """Why the pods would not fit even if every other Workload left the healthy nodes. Nothing if they would."""
    bare = room.emptied(next((shape.job.uid for shape in shapes if shape.job), NOBODY))
    # Other jobs' pods can help a spread constraint, by filling the domain that has the fewest.
    if bare.fits(shapes) or (any(shape.placement.rules.skews for shape in shapes) and room.fits(shapes)):
        return ""
    return volume_out_of_reach(bare, shapes) or f"even with no other job, {why_not(bare, shapes)}"


def why_not(room: Room, shapes: Sequence[Shape]) -> str:
    if stuck := volume_out_of_reach(room, shapes):
        return stuck
    trial = room.fork()
    for shape in shapes:
        if left := trial.seat(NOBODY, Shape(shape.count, shape.requests, shape.placement)):
            return f"healthy nodes have room for {shape.count - left} of its {counted(shape.count, 'pod')} of {shape}"
    if not room.is_plain(shapes):
        shapes = room.resolve(shapes)
        if rule := next((words for words, fewer in _rule_by_rule(shapes) if not room.fits(fewer)), ""):
            return f"healthy nodes have room for its pods, but not with {rule}"
        if why := left_to_chance(room, shapes):
            return why
    return "its pods are not placed yet"


def left_to_chance(room: Room, shapes: Sequence[Shape]) -> str:
    """Says so if the pods fit only where the scheduler happens to put the first of them in the right domain."""
    shapes = room.resolve(shapes)
    if not (keys := gangs.ties(room, shapes)[1]) or not room.fits(shapes) or room.fits(shapes, surely=True):
        return ""
    return (
        f"its pod affinity lets the scheduler put its first pod in a {listed(keys)} that has no room for the rest, "
        "so no one is evicted for it. A Kueue Topology with that label, required by the job, would cure this"
    )


def _rule_by_rule(shapes: Sequence[Shape]) -> Iterator[tuple[str, list[Shape]]]:
    """The shapes with one more kind of rule each time, and its name."""

    def up_to(*kinds: str, known: bool = True) -> list[Shape]:
        def kept(shape: Shape) -> Shape:
            rules = Rules(**{kind: getattr(shape.placement.rules, kind) for kind in kinds})
            placement = dataclasses.replace(shape.placement, rules=rules)
            return dataclasses.replace(shape, placement=placement, namespace=shape.namespace if known else "")

        return list(map(kept, shapes))

    rules = [shape.placement.rules for shape in shapes]
    volumes = {volume.name for shape in shapes for _, volume in shape.placement.volumes}
    yield f"its volume {listed(volumes)}, which only some nodes can use", up_to(known=False)
    yield "the required anti-affinity of pods that run there", up_to()
    topologies = [r.topology for r in rules if r.topology]
    keys = {key for found in topologies for key in (found.key, *(key for key, _ in found.slices)) if key}
    yield f"its required topology {listed(keys)}", up_to("topology")
    keys = {term.key for r in rules for term in r.apart}
    yield f"its required pod anti-affinity on {listed(keys)}", up_to("topology", "apart")
    keys = {term.key for r in rules for term in r.near}
    yield f"its required pod affinity on {listed(keys)}", up_to("topology", "apart", "near")
    skews = [skew for r in rules for skew in r.skews]
    hint = (
        ""
        if all(skew.minds_taints for skew in skews)
        else ", which counts fenced nodes unless nodeTaintsPolicy is Honor"
    )
    yield f"its spread constraint on {listed({skew.peers.key for skew in skews})}{hint}", list(shapes)


def volume_out_of_reach(room: Room, shapes: Sequence[Shape]) -> str:
    tied = {} if room.is_plain(shapes) else {v: claim for s in room.resolve(shapes) for claim, v in s.placement.volumes}
    for volume, claim in tied.items():
        if not any(matching.reaches(volume, node) for node in room.nodes.values()):
            return f"its volume {volume.name} (claim {claim}) can be used {_only_on(volume, room.fleet)}"
    return ""


def _only_on(volume: Volume, fleet: Iterable[Node]) -> str:
    nodes = [node for node in fleet if matching.reaches(volume, node)]
    if not nodes:
        return "on no node of this cluster"
    state = "fenced" if all(node.fenced for node in nodes) else "out of service"
    names = listed(node.name for node in nodes)
    return f"only on node {names}, which is {state}" if len(nodes) == 1 else f"only on nodes {names}, which are {state}"
