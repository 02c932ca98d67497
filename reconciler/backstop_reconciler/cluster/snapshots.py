"""The one place where a snapshot is made, so that the reconciler and the commands see a cluster alike."""

from collections.abc import Iterable, Mapping, Sequence

from backstop_reconciler.model.index import Index
from backstop_reconciler.model.kubernetes import Node
from backstop_reconciler.model.snapshot import Snapshot
from backstop_reconciler.model.stored import VERSION, State
from backstop_reconciler.planning.scheduler_list import SCHEDULERS
from backstop_reconciler.schedulers.base import Objects


def snapshot(
    nodes: Iterable[Node],
    index: Index,
    state: State | None,
    objects: Mapping[str, Objects],
    namespaces: Mapping[str, Mapping[str, str]],
    deleted_nodes: Sequence[tuple[Node, float]] = (),
) -> Snapshot:
    """`objects` has, by name, the schedulers whose objects are current."""
    index.settle()
    index.surroundings.namespaces = namespaces
    parts = {name: part for name, own in objects.items() if (part := SCHEDULERS[name].assemble(own, index))}
    return Snapshot(index.devices.nodes(nodes), index, parts, deleted_nodes, state or State(VERSION))
