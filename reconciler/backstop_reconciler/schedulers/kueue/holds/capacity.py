"""Lost and usable GPUs, for each set of flavors that share nodes."""

from collections.abc import Collection, Mapping

from backstop_reconciler.fleet.losses import Loss, is_open
from backstop_reconciler.model import FlavorResource, Node
from backstop_reconciler.model.index import NOBODY, VACANT
from backstop_reconciler.model.routes import Pool
from backstop_reconciler.schedulers.kueue.view import View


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
    found = []
    for resource in sorted(resources or {name for loss in losses.values() for name in loss.inventory}):
        flavors = tuple(name for name in view.flavors if quotas.get(FlavorResource(name, resource)))
        key = resource, flavors, frozenset(losses)
        if key not in view.worked_out:
            view.worked_out[key] = _groups(view, losses, resource, flavors)
        for names, steady, odd in view.worked_out[key]:
            counts = {node.name: _count(view, node, losses.get(node.name), resource, leaving) for node in odd}
            lost = {name: count for name, (_, count) in sorted(counts.items()) if count}
            if lost or resources is not None:
                total = sum(quotas[FlavorResource(name, resource)] for name in names)
                found.append(Pool(resource, names, total, steady + sum(n for n, _ in counts.values()), lost))
    return found


def _groups(
    view: View, losses: Mapping[str, Loss], resource: str, flavors: tuple[str, ...]
) -> list[tuple[tuple[str, ...], int, list[Node]]]:
    """For flavors that share nodes: their names, what their open and healthy nodes offer, and their other nodes."""
    nodes = {name: node for name, node in view.nodes.items() if node.capacity.get(resource)}
    nodes |= {name: loss.node for name, loss in losses.items() if resource in loss.inventory}
    groups: list[tuple[set[str], set[str]]] = []
    for flavor in flavors:
        labels = view.flavors[flavor].labels.items()
        names, members = {flavor}, {name for name, node in nodes.items() if labels <= node.labels.items()}
        for other in [group for group in groups if group[1] & members]:
            groups.remove(other)
            names, members = names | other[0], members | other[1]
        groups.append((names, members))
    found = []
    for names, members in groups:
        steady, odd = 0, []
        for node in (node for name, node in nodes.items() if name in members):
            foreign = view.index.tenancies.get(node.name, VACANT).tenants.get(NOBODY)
            if node.name in losses or node.cordoned or not node.ready or (foreign and resource in foreign):
                odd.append(node)
            else:
                steady += node.capacity[resource]
        found.append((tuple(sorted(names)), steady, odd))
    return found


def _count(view: View, node: Node, loss: Loss | None, resource: str, leaving: Collection[str]) -> tuple[int, int]:
    """The node's usable and lost GPUs. Those that pods outside Kueue use count as neither."""
    tenants = view.index.tenancies.get(node.name, VACANT).tenants
    foreign = tenants[NOBODY].get(resource, 0) if NOBODY in tenants else 0
    # An unexplained dip that has not lasted may be a device plugin restart.
    offered = (node.allocatable if loss else node.capacity).get(resource, 0)
    staying = sum(held.get(resource, 0) for uid, held in tenants.items() if uid not in leaving) - foreign
    usable = max(staying, offered - foreign if is_open(node, loss) else 0)
    if not loss:
        return usable, 0
    return usable, max(0, loss.inventory.get(resource, 0) - max(staying, 0 if loss.closed else offered))
