"""Lost and usable GPUs, for each set of flavors that share nodes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from backstop_core.text import listed
from backstop_reconciler.index import NOBODY, VACANT
from backstop_reconciler.model import FlavorResource, Node
from backstop_reconciler.planning.losses import Loss
from backstop_reconciler.planning.view import View


@dataclass(frozen=True, slots=True)
class Pool:
    resource: str
    flavors: tuple[str, ...]
    quota: int
    usable: int
    lost: Mapping[str, int]
    """By node."""

    def __str__(self) -> str:
        nodes, lost = listed(self.lost), sum(self.lost.values())
        return f"{self.usable} {self.resource} are usable for a quota of {self.quota}, with {lost} lost on {nodes}"


def is_open(node: Node, loss: Loss | None) -> bool:
    return node.ready and not node.cordoned and not (loss and loss.closed)


def pools(
    view: View, losses: Mapping[str, Loss], leaving: Collection[str], resources: Collection[str] | None = None
) -> list[Pool]:
    """The pools that have lost something, or all pools of the given resources.

    `leaving` has the UIDs of admitted Workloads that will not stay.
    """
    quotas: dict[FlavorResource, int] = {}
    for account in view.tree.accounts():
        for what, quota in account.spec.quotas.items():
            quotas[what] = quotas.get(what, 0) + quota.nominal
    nodes = {**view.nodes, **{name: loss.node for name, loss in losses.items()}}
    found = []
    for resource in sorted(resources or {name for loss in losses.values() for name in loss.inventory}):
        flavors = [f for f in view.flavors.values() if quotas.get(FlavorResource(f.name, resource))]
        having = [
            node
            for name, node in nodes.items()
            if node.capacity.get(resource) or (name in losses and resource in losses[name].inventory)
        ]
        groups: list[tuple[set[str], set[str]]] = []
        for flavor in flavors:
            names, members = {flavor.name}, {node.name for node in having if flavor.covers(node.labels)}
            for other in [group for group in groups if group[1] & members]:
                groups.remove(other)
                names, members = names | other[0], members | other[1]
            groups.append((names, members))
        for names, members in groups:
            if resources is None and members.isdisjoint(losses):
                continue
            counts = {name: _count(view, nodes[name], losses.get(name), resource, leaving) for name in members}
            lost = {name: counts[name][1] for name in sorted(members & losses.keys()) if counts[name][1]}
            if lost or resources is not None:
                total = sum(quotas[FlavorResource(name, resource)] for name in names)
                found.append(Pool(resource, tuple(sorted(names)), total, sum(n for n, _ in counts.values()), lost))
    return found


def _count(view: View, node: Node, loss: Loss | None, resource: str, leaving: Collection[str]) -> tuple[int, int]:
    """Usable and lost. What pods outside Kueue hold is neither."""
    tenants = view.index.tenancies.get(node.name, VACANT).tenants
    foreign = tenants[NOBODY].get(resource, 0) if NOBODY in tenants else 0
    # An unexplained dip that has not lasted may be a device plugin restart.
    offered = (node.allocatable if loss else node.capacity).get(resource, 0)
    if not loss and is_open(node, None):
        return max(0, offered - foreign), 0
    staying = sum(held.get(resource, 0) for uid, held in tenants.items() if uid not in leaving) - foreign
    usable = max(staying, offered - foreign if is_open(node, loss) else 0)
    if not loss:
        return usable, 0
    return usable, max(0, loss.inventory.get(resource, 0) - max(staying, 0 if loss.closed else offered))
