"""All that the planner knows of the cluster at one moment."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from backstop_core.pause import Pause
from backstop_reconciler.model.index import Index
from backstop_reconciler.model.kubernetes import Node
from backstop_reconciler.model.node_index import NodeIndex
from backstop_reconciler.model.queueing import Flavor
from backstop_reconciler.model.stored import VERSION, State


@dataclass(frozen=True, kw_only=True)
class Part:
    """One scheduler's objects. Its own subclass adds what only that scheduler reads; shared code asks only this."""

    index: Index | None = None
    """The scheduler's jobs, unless they are in the snapshot's own index."""
    flavors: Sequence[Flavor] = ()
    """The node labels and tolerations that the scheduler gives to pods."""
    resources: frozenset[str] = frozenset()
    """The resources for which any queue has quota."""
    queue_names: Mapping[tuple[str, str], str] = field(default_factory=dict)
    """By a namespace and the queue that a job there names: the queue that has the quota."""
    exempt_queues: Mapping[tuple[str, str], str] = field(default_factory=dict)
    """By the same keys, or by no namespace and a queue that has quota: the queue that has the ignore label."""


@dataclass(frozen=True, slots=True)
class Snapshot:
    nodes: Sequence[Node] = ()
    index: Index = field(default_factory=Index)
    parts: Mapping[str, Part] = field(default_factory=dict)
    """By name, the schedulers whose objects are current."""
    deleted_nodes: Sequence[tuple[Node, float]] = ()
    """The nodes that this process saw being deleted, and when."""
    state: State = field(default_factory=lambda: State(VERSION))
    doubted_fences: frozenset[str] = frozenset()
    """The nodes whose fence kube-scheduler may not have seen yet."""
    refused: Mapping[str, str] = field(default_factory=dict)
    """By Workload's UID: the API server's words, if it has just refused to let us park the job or mark its pods."""
    leading_since: float = 0
    """When this reconciler began to lead. A write that was due before then has not been tried."""
    memo: dict[Any, Any] = field(default_factory=dict, compare=False, repr=False)
    """Results of long searches, and the last index of nodes. Each plan gets the same dict; it only saves time."""
    minds_mode_labels: bool = True
    """False in a rehearsal, which treats every node alike."""
    takes_turns: bool = True
    """False in a rehearsal of maintenance, which plans at once all the moves that would follow each other."""
    verifies: bool = False
    """It was installed with a pod template that verifies a node before its return."""
    cloud: str = ""
    """It was installed with leave to ask this cloud for reboots."""
    pause: Pause | None = None
    """What `pause` or `resume` last said. The settings already show whether we are paused."""
    state_updates: Mapping[str, Any] = field(default_factory=dict)
    """New values for the fields of our state that only the leader can know. A command goes by the stored ones."""

    @property
    def main_part(self) -> Part:
        """The part of the scheduler whose jobs are in the snapshot's own index."""
        return next((part for part in self.parts.values() if not part.index), Part())

    @property
    def node_index(self) -> NodeIndex:
        found: NodeIndex = self.memo.get("nodes", NodeIndex()).after(self.nodes)
        self.memo["nodes"] = found
        return found
