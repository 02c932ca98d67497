"""Lost and usable GPUs, for each set of flavors that share nodes."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping

from backstop_core.quantity import Amounts
from backstop_reconciler.fleet.losses import Loss, is_open
from backstop_reconciler.model import FlavorResource, Node, Pod
from backstop_reconciler.model.index import NOBODY, VACANT, total
from backstop_reconciler.model.routes import Pool
from backstop_reconciler.schedulers.kueue.view import View


def pools(
    view: View,
    losses: Mapping[str, Loss],
    leaving: Collection[str],
    resources: Collection[str] | None = None,
    going: Iterable[Pod] = (),
) -> list[Pool]:
    """The pools that have lost something, or all pools of the given resources.

    `leaving` has the UIDs of admitted Workloads that will not stay, and `going` such pods of those that will.
    A pool is counted in the units of its quota.
    """
    quotas: dict[FlavorResource, int] = {}
    for account in view.tree.accounts():
        for what, quota in account.spec.quotas.items():
            quotas[what] = quotas.get(what, 0) + quota.nominal
    found, freed = [], dict[str, Amounts]()
    for pod in (pod for pod in going if view.index.workload_of.get(pod.uid) not in leaving):
        freed[pod.node] = total((freed.get(pod.node, {}), pod.requests))
    lacking = {name for loss in losses.values() for name in loss.inventory}
    for resource in sorted(resources or lacking | {name for name, of in view.rates.items() if lacking & of.keys()}):
        flavors = tuple(name for name in view.flavors if quotas.get(FlavorResource(name, resource)))
        key = resource, flavors, frozenset(losses)
        if key not in view.worked_out:
            view.worked_out[key] = _groups(view, losses, resource, flavors)
        for names, steady, odd in view.worked_out[key]:
            counts = {
                n.name: _count(view, n, losses.get(n.name), resource, leaving, freed.get(n.name, {})) for n in odd
            }
            lost = {name: count for name, (_, count) in sorted(counts.items()) if count}
            if lost or resources is not None:
                owned = sum(quotas[FlavorResource(name, resource)] for name in names)
                found.append(Pool(resource, names, owned, steady + sum(n for n, _ in counts.values()), lost))
    return found


def _groups(
    view: View, losses: Mapping[str, Loss], resource: str, flavors: tuple[str, ...]
) -> list[tuple[tuple[str, ...], int, list[Node]]]:
    """For flavors that share nodes: their names, what their open and healthy nodes offer, and their other nodes."""
    amount = _measure(view, resource)
    nodes = {name: node for name, node in view.nodes.items() if amount(node.capacity)}
    nodes |= {name: loss.node for name, loss in losses.items() if amount(loss.inventory)}
    groups: list[tuple[set[str], set[str]]] = []
    for flavor in flavors:
        labels = view.flavors[flavor].labels.items()
        names, members = {flavor}, {name for name, node in nodes.items() if labels <= node.labels.items()}
        for other in [group for group in groups if group[1] & members]:
            groups.remove(other)
            names, members = names | other[0], members | other[1]
        groups.append((names, members))
    found, tenancies = [], view.index.tenancies
    for names, members in groups:
        steady, odd = 0, []
        for name, node in nodes.items():
            if name not in members:
                continue
            foreign = tenancies.get(name, VACANT).tenants.get(NOBODY)
            if name in losses or node.cordoned or not node.ready or (foreign and amount(foreign)):
                odd.append(node)
            else:
                steady += amount(node.capacity)
        found.append((tuple(sorted(names)), steady, odd))
    return found


def _measure(view: View, resource: str) -> Callable[[Amounts], int]:
    # It is called for every node, so the common case is kept short.
    return functools.partial(view.in_quota, resource) if resource in view.rates else lambda of: of.get(resource, 0)


def _count(
    view: View, node: Node, loss: Loss | None, resource: str, leaving: Collection[str], freed: Amounts
) -> tuple[int, int]:
    """The node's usable and lost GPUs. Those that pods outside Kueue use count as neither."""
    tenants, amount = view.index.tenancies.get(node.name, VACANT).tenants, _measure(view, resource)
    foreign = amount(tenants.get(NOBODY, {}))
    # An unexplained dip that has not lasted may be a device plugin restart.
    offered = amount(node.allocatable if loss else node.capacity)
    staying = sum(amount(held) for uid, held in tenants.items() if uid not in leaving) - foreign - amount(freed)
    usable = max(staying, offered - foreign if is_open(node, loss) else 0)
    if not loss:
        return usable, 0
    return usable, max(0, amount(loss.inventory) - max(staying, 0 if loss.closed else offered))
