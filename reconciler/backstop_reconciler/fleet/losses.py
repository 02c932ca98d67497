"""Which nodes have lost GPUs, by their faults and by what Kubernetes shows of them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from backstop_core.faults import WITHDRAWN, WITHHELD, Fault
from backstop_core.quantity import Amounts
from backstop_core.settings import Settings
from backstop_reconciler.fleet import capacity_drops, clocks
from backstop_reconciler.model.kubernetes import Node
from backstop_reconciler.model.node_index import has_faults, is_closed, is_fenced
from backstop_reconciler.model.snapshot import Snapshot
from backstop_reconciler.model.stored import CapacityDrop
from backstop_reconciler.model.view import ClusterView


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

    @property
    def only_crashed_programs(self) -> bool:
        return not (self.closed or self.withdrawn) and bool(self.faults) and all(fault.kills for fault in self.faults)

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
    nodes = (node for node in (*suspects(snapshot, by_node), *_deleted_nodes(known)) if not node.ignored)
    losses = (_loss(snapshot, node, by_node.get(node.name, {}), settings, now) for node in nodes)
    return {loss.node.name: loss for loss in losses if loss}


def _loss(
    snapshot: Snapshot, node: Node, drops: Mapping[str, CapacityDrop], settings: Settings, now: float
) -> Loss | None:
    only_device_is_out = bool(node.record and node.record.withheld)
    # In observe mode no agent fences, so the plan is made as if they had.
    would_fence = settings.observes(node.labels) and not only_device_is_out and any(f.fences for f in node.faults)
    is_closed_by_us, lasting = node.fenced or would_fence, capacity_drops.confirmed(drops, settings, now)
    is_withdrawn = only_device_is_out or any(fault.reason == WITHDRAWN for fault in node.faults)
    crashes = [fault for fault in node.faults if fault.kills]
    if not (is_closed_by_us or is_withdrawn or lasting or crashes):
        return None
    is_acted_on = is_closed_by_us or only_device_is_out
    faults = (*_failures(node, is_acted_on, drops, settings, now), *crashes)
    return Loss(
        node,
        capacity_drops.inventory(node, settings, drops.get("Withdrawn")),
        closed=is_closed_by_us or bool(lasting.keys() - {"Withdrawn"}),
        faults=faults,
        gone=lasting.get("Deleted") or lasting.get("NotReady"),
        withdrawn=lasting.get("Withdrawn"),
        explained=_is_explained(node, is_withdrawn),
        dated={fault.id: clocks.began(node, fault, snapshot.state, now) for fault in faults},
    )


def _failures(
    node: Node, is_acted_on: bool, drops: Mapping[str, CapacityDrop], settings: Settings, now: float
) -> Iterator[Fault]:
    yield from (fault for fault in node.faults if fault.moves_jobs and is_acted_on)
    yield from (fault for fault in node.faults if _has_lasted(node, fault, drops, settings, now))


def _is_explained(node: Node, is_withdrawn: bool) -> bool:
    has_cause = is_withdrawn or any(fault.wants_fence for fault in node.faults)
    return has_cause and all(fault.reason != WITHHELD for fault in node.faults)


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
    return [Loss(node, had, closed=True) for node in nodes if (had := capacity_drops.inventory(node, view.settings))]


def is_emptied(snapshot: Snapshot, node: Node, settings: Settings) -> bool:
    """Whether someone has cordoned the node and moved its GPU pods. It is no failure if it then goes away."""
    placed = (pod for pod in snapshot.index.pods_on[node.name] if pod.placed)
    return node.cordoned and not any(settings.gpus_in(pod.requests) for pod in placed)


def suspects(snapshot: Snapshot, dropped: Iterable[str]) -> list[Node]:
    """The nodes with a fault, a fence or a drop. A look at all the others would slow every plan."""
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


def _has_lasted(node: Node, fault: Fault, drops: Mapping[str, CapacityDrop], settings: Settings, now: float) -> bool:
    """Whether a GPU has been withheld for long enough to count.

    The Node must show the withdrawal too, since an agent that has stopped leaves its last record behind.
    """
    if not (fault.reason == WITHHELD and node.record and (drop := drops.get("Withdrawn"))):
        return False
    return now - max(drop.since, fault.since - node.record.clock_ahead) >= settings.recovery.withdrawn_for
