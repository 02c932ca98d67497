"""The signal from Kubernetes itself: a node offers fewer GPUs, is not ready, is cordoned or was deleted."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from backstop_core.names import MODE_LABEL
from backstop_core.quantity import Amounts
from backstop_core.settings import Settings
from backstop_reconciler.model.kubernetes import Node
from backstop_reconciler.model.node_index import is_closed
from backstop_reconciler.model.snapshot import Snapshot
from backstop_reconciler.model.stored import CapacityDrop

MAX_FALLS = 8
"""For one resource of one node. The latest are kept."""


SCALE_DOWN_TAINTS = frozenset({"ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted"})
"""An autoscaler that removes a node adds another when a pod needs it."""


def counts(drop: CapacityDrop, settings: Settings) -> bool:
    """Whether it is a loss once it has lasted. A deleted node is remembered even if it is not."""
    return drop.cause == "Withdrawn" or drop.cause in settings.recovery.lost_nodes


def is_scaled_down(node: Node) -> bool:
    return any(taint.key in SCALE_DOWN_TAINTS for taint in node.taints)


def confirmed(drops: Mapping[str, CapacityDrop], settings: Settings, now: float) -> dict[str, CapacityDrop]:
    """By cause, those of a node's drops that have lasted long enough to count."""
    patience = settings.recovery.withdrawn_for
    return {
        cause: replace(drop, falls=tuple(fall for fall in drop.falls if now - fall[2] >= patience))
        for cause, drop in drops.items()
        if counts(drop, settings) and now - drop.since >= patience
    }


def drops(snapshot: Snapshot, settings: Settings, now: float) -> tuple[CapacityDrop, ...]:
    """The drops to remember, also those that have not yet lasted long enough to count."""
    found = [drop for drop in snapshot.state.gaps if not drop.has_known_cause]
    before: dict[tuple[str, str], CapacityDrop] = {(drop.node, drop.cause): drop for drop in snapshot.state.gaps}
    nodes = snapshot.node_index
    suspects = {drop.node for drop in before.values()}.union(
        *(names for short, names in nodes.grouped(_short_of).items() if any(map(settings.is_accelerator, short))),
        (node.name for node in nodes.where(_has_lost_its_capacity)),
        (node.name for node in nodes.where(is_closed) if settings.recovery.lost_nodes),
    )
    for node in nodes.named(suspects):
        if not node.ignored:
            found += _node_drops(node, before, settings, now)
    found += _deleted(snapshot, settings, now)
    return tuple(sorted(found, key=lambda drop: (drop.node, drop.cause)))


def _deleted(snapshot: Snapshot, settings: Settings, now: float) -> list[CapacityDrop]:
    keys = {MODE_LABEL, *(key for flavor in snapshot.main_part.flavors for key in flavor.labels)}
    deleted = {drop.node: drop for drop in snapshot.state.gaps if drop.cause == "Deleted"}
    for node, at in snapshot.deleted_nodes:
        is_missed = "Deleted" in settings.recovery.lost_nodes or not is_scaled_down(node)
        if is_missed and (had := inventory(node, settings)) and not node.ignored:
            labels = {key: value for key, value in node.labels.items() if key in keys}
            deleted.setdefault(node.name, CapacityDrop(node.name, "Deleted", round(at, 3), had, labels))
    present, keep = snapshot.node_index.by_name, settings.recovery.forget_deleted_after
    return [drop for drop in deleted.values() if drop.node not in present and now - drop.since < keep]


def _short_of(node: Node) -> tuple[str, ...]:
    """The resources of which it offers less than its capacity."""
    return tuple([name for name, count in node.capacity.items() if node.allocatable.get(name, 0) < count])


def _has_lost_its_capacity(node: Node) -> bool:
    """A kubelet that restarts zeroes the capacity too, until the plugin registers again."""
    had = node.record.inventory.resources if node.record else {}
    return bool(had) and not any(map(node.capacity.get, had))


def _node_drops(
    node: Node, before: Mapping[tuple[str, str], CapacityDrop], settings: Settings, now: float
) -> Iterator[CapacityDrop]:
    old = before.get((node.name, "Withdrawn"))
    capacity = settings.gpus_in(node.capacity)
    short = any(map(settings.is_accelerator, _short_of(node)))
    # A kubelet lowers capacity too once a plugin has been away for minutes, or comes back without a GPU.
    shrunk = old and (not capacity or any(0 < capacity.get(name, 0) < n for name, n in old.inventory.items()))
    if old and (short or not node.ready or (shrunk and not _is_intended(node, old, capacity))):
        yield _with_falls(old, node, now) if node.ready else old
    elif short and node.ready:
        yield _with_falls(CapacityDrop(node.name, "Withdrawn", round(now, 3), capacity), node, now)
    elif node.ready and not (old or capacity) and _has_lost_its_capacity(node):
        yield _with_falls(CapacityDrop(node.name, "Withdrawn", round(now, 3), inventory(node, settings)), node, now)
    for cause in settings.recovery.lost_nodes:
        if _is_in_state(node, cause) and (had := inventory(node, settings)):
            yield before.get((node.name, cause)) or CapacityDrop(node.name, cause, round(now, 3), had)


def _is_in_state(node: Node, cause: str) -> bool:
    return {"NotReady": not node.ready, "Cordoned": node.cordoned and not node.maintenance}.get(cause, False)


def _with_falls(drop: CapacityDrop, node: Node, now: float) -> CapacityDrop:
    """A further fall gets its own time. One that is undone, as when a device plugin restarts, leaves no trace."""
    falls: list[tuple[str, int, float]] = []
    for resource, count in sorted(drop.inventory.items()):
        if (offered := node.allocatable.get(resource, 0)) < count:
            known = [fall for fall in drop.falls if fall[0] == resource]
            # An older release kept only the time of the first fall.
            default = round(now, 3) if drop.falls else drop.since
            since = min((at for _, amount, at in known if amount <= offered), default=default)
            falls += [*(fall for fall in known if fall[1] > offered), (resource, offered, since)][-MAX_FALLS:]
    return drop if tuple(falls) == drop.falls else replace(drop, falls=tuple(falls))


def _is_intended(node: Node, drop: CapacityDrop, capacity: Amounts) -> bool:
    """A lower capacity is the new normal once an operator runs `clear`, or the agent finds no fault at that size."""
    if not node.record:
        return False
    healthy = bool(capacity) and not node.record.faults and node.record.inventory.resources == capacity
    return healthy or node.record.cleared_at > max(drop.times)


def inventory(node: Node, settings: Settings, drop: CapacityDrop | None = None) -> dict[str, int]:
    """The node's accelerators when it was last healthy."""
    sources = (node.capacity, node.record.inventory.resources if node.record else {}, drop.inventory if drop else {})
    names = {name for source in sources for name in settings.gpus_in(source)}
    return {name: max(source.get(name, 0) for source in sources) for name in sorted(names)}
