"""Which nodes have lost GPUs, by all signals together."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from backstop_core.faults import Fault
from backstop_core.quantity import Amounts
from backstop_core.settings import Settings
from backstop_reconciler.fleet import clocks
from backstop_reconciler.model import Node
from backstop_reconciler.model.node_index import has_faults, is_closed, is_fenced
from backstop_reconciler.model.snapshot import Snapshot
from backstop_reconciler.model.stored import CapacityDrop
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.signals import agent, capacity
from backstop_reconciler.signals.evidence import Signal, inventory

SIGNALS: tuple[Signal, ...] = (agent.evidence, capacity.evidence)


@dataclass(frozen=True, slots=True)
class Loss:
    node: Node
    inventory: Amounts
    """Its accelerators when it was last healthy."""
    closed: bool
    """It takes no new work at all. Otherwise only what is no longer allocatable is lost."""
    faults: tuple[Fault, ...] = ()
    """The faults for which jobs are moved."""
    gone: CapacityDrop | None = None
    """Set if the node is not ready or was deleted, so that nothing runs on it any more."""
    withdrawn: CapacityDrop | None = None
    explained: bool = False
    """The agent knows why the device plugin withholds a GPU."""
    dated: Mapping[str, float] = field(default_factory=dict)
    """By fault id: when it began in the cluster's time."""

    def began(self, fault: Fault) -> float:
        return self.dated.get(fault.id, fault.since)

    @property
    def since(self) -> float:
        """When its latest fault or drop began."""
        drops = (at for drop in (self.gone, self.withdrawn) if drop for at in drop.times)
        return max((*map(self.began, self.faults), *drops), default=0)


def find(snapshot: Snapshot, known: tuple[CapacityDrop, ...], settings: Settings, now: float) -> dict[str, Loss]:
    by_node: dict[str, dict[str, CapacityDrop]] = {}
    for drop in known:
        if drop.has_known_cause:
            by_node.setdefault(drop.node, {})[drop.cause] = drop
    deleted = [Node(d.node, "", d.labels, d.inventory, {}, ready=False) for d in known if d.cause == "Deleted"]
    losses = {}
    for node in (*suspects(snapshot, by_node), *deleted):
        if node.ignored:
            continue
        drops = by_node.get(node.name, {})
        found = [signal(node, drops, settings, now) for signal in SIGNALS]
        if any(evidence.lost for evidence in found):
            faults = tuple(fault for evidence in found for fault in evidence.faults)
            losses[node.name] = Loss(
                node,
                inventory(node, settings, drops.get("Withdrawn")),
                closed=any(evidence.closed for evidence in found),
                faults=faults,
                gone=next((evidence.gone for evidence in found if evidence.gone), None),
                withdrawn=next((evidence.withdrawn for evidence in found if evidence.withdrawn), None),
                explained=any(evidence.explained for evidence in found),
                dated={fault.id: clocks.began(node, fault, snapshot.state, now) for fault in faults},
            )
    return losses


def suspects(snapshot: Snapshot, dropped: Iterable[str]) -> list[Node]:
    """The nodes with a fault, a fence or a drop. Asking each signal about all the others would slow every plan."""
    nodes = snapshot.node_index
    return nodes.named((*dropped, *(node.name for test in (has_faults, is_fenced) for node in nodes.where(test))))


def at_one_look(view: ClusterView) -> dict[str, Loss]:
    """For a command, which cannot wait to see whether a drop lasts: every drop counts at once."""
    long_ago = view.now - view.settings.recovery.withdrawn_for - 1
    return find(view.snapshot, capacity.drops(view.snapshot, view.settings, long_ago), view.settings, view.now)


def open_nodes(view: ClusterView, losses: Mapping[str, Loss]) -> Iterable[Node]:
    doubtful = (*view.node_index.where(is_closed), *view.node_index.named(losses))
    return view.node_index.without(node.name for node in doubtful if not is_open(node, losses.get(node.name)))


def is_open(node: Node, loss: Loss | None) -> bool:
    """Whether new pods can be placed on it."""
    return not (is_closed(node) or (loss and loss.closed))
