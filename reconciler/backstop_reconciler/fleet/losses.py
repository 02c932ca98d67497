"""Which nodes have lost GPUs, by all signals together."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from backstop_core.faults import Fault
from backstop_core.quantity import Amounts
from backstop_core.settings import Settings
from backstop_reconciler.fleet import capacity_drops, clocks
from backstop_reconciler.fleet.evidence import Signal, accelerators, inventory, of_agent
from backstop_reconciler.model.kubernetes import Node
from backstop_reconciler.model.node_index import has_faults, is_closed, is_fenced
from backstop_reconciler.model.snapshot import Snapshot
from backstop_reconciler.model.stored import CapacityDrop
from backstop_reconciler.model.view import ClusterView

SIGNALS: tuple[Signal, ...] = (of_agent, capacity_drops.evidence_of_drops)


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
    only_for: frozenset[str] | None = None
    """Set if nothing has failed, and the node is only cordoned or deleted: the Workloads whose pods miss it."""

    @property
    def plugin_away(self) -> bool:
        """Its agent has found that the device plugin is not running, and that the GPUs answer."""
        return bool(self.node.record and self.node.record.plugin_away)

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
    losses = {}
    for node in (*suspects(snapshot, by_node), *_deleted_nodes(known)):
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


def _deleted_nodes(known: Iterable[CapacityDrop]) -> list[Node]:
    return [
        Node(drop.node, "", drop.labels, drop.inventory, {}, ready=False) for drop in known if drop.cause == "Deleted"
    ]


def absent(view: ClusterView, known: Iterable[CapacityDrop]) -> list[Loss]:
    """The cordoned and deleted GPU nodes, each as the loss that it is to a pod which it would have taken."""
    cordoned = (node for node in view.node_index.where(is_closed) if node.cordoned)
    nodes = (
        node
        for node in (*cordoned, *_deleted_nodes(known))
        if not (node.ignored or capacity_drops.is_scaled_down(node))
    )
    return [Loss(node, had, closed=True) for node in nodes if (had := inventory(node, view.settings))]


def is_emptied(snapshot: Snapshot, node: Node, settings: Settings) -> bool:
    """Whether someone has cordoned the node and moved its GPU pods. It is no failure if it then goes away."""
    placed = (pod for pod in snapshot.index.pods_on[node.name] if pod.placed)
    return node.cordoned and not any(accelerators(pod.requests, settings) for pod in placed)


def suspects(snapshot: Snapshot, dropped: Iterable[str]) -> list[Node]:
    """The nodes with a fault, a fence or a drop. Asking each signal about all the others would slow every plan."""
    nodes = snapshot.node_index
    return nodes.named((*dropped, *(node.name for test in (has_faults, is_fenced) for node in nodes.where(test))))


def without_debounce(view: ClusterView) -> dict[str, Loss]:
    """For a command, which cannot wait to see whether a drop lasts: every drop counts at once."""
    long_ago = view.now - view.settings.recovery.withdrawn_for - 1
    return find(view.snapshot, capacity_drops.drops(view.snapshot, view.settings, long_ago), view.settings, view.now)


def open_nodes(view: ClusterView, losses: Mapping[str, Loss]) -> Iterable[Node]:
    doubtful = (*view.node_index.where(is_closed), *view.node_index.named(losses))
    return view.node_index.without(node.name for node in doubtful if not is_open(node, losses.get(node.name)))


def is_open(node: Node, loss: Loss | None) -> bool:
    """Whether new pods can be placed on it."""
    return not (is_closed(node) or (loss and loss.closed))
