"""Whether pods fit on nodes: all that the rest of the reconciler uses of this package, besides `matching`."""

from backstop_reconciler.placement.explain import left_to_chance, obstacle, unknown_rule, volume_out_of_reach, why_not
from backstop_reconciler.placement.gangs import loosened, shared_key, shortfalls
from backstop_reconciler.placement.room import Room
from backstop_reconciler.placement.shapes import Shape, admitted_gang, gang, shape_of, slots

__all__ = [
    "Room",
    "Shape",
    "admitted_gang",
    "gang",
    "left_to_chance",
    "loosened",
    "obstacle",
    "shape_of",
    "shared_key",
    "shortfalls",
    "slots",
    "unknown_rule",
    "volume_out_of_reach",
    "why_not",
]
