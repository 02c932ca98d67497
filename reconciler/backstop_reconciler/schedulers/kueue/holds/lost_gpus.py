"""Lost and usable GPUs, for each set of flavors that share nodes."""

import functools
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from backstop_core.quantity import Amounts
from backstop_reconciler.fleet.losses import Loss, is_open
from backstop_reconciler.model.decisions import Pool
from backstop_reconciler.model.index import NOBODY, VACANT, total
from backstop_reconciler.model.kubernetes import Node, Pod
from backstop_reconciler.model.node_index import Labelling, is_closed, labelling
from backstop_reconciler.model.queueing import FlavorResource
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
        for flavor_resource, quota in account.spec.quotas.items():
            quotas[flavor_resource] = quotas.get(flavor_resource, 0) + quota.nominal
    found, freed = [], dict[str, Amounts]()
    for pod in (pod for pod in going if view.index.workload_of.get(pod.uid) not in leaving):
        freed[pod.node] = total((freed.get(pod.node, {}), pod.requests))
    for resource in sorted(resources or _lost_resources(view, losses)):
        flavors = tuple(name for name in view.flavors if quotas.get(FlavorResource(name, resource)))
        key = resource, flavors, frozenset(losses)
        if key not in view.cache:
            view.cache[key] = _groups(view, losses, resource, flavors)
        for names, steady, odd in view.cache[key]:
            counts = {
                n.name: _count(view, n, losses.get(n.name), resource, leaving, freed.get(n.name, {})) for n in odd
            }
            lost = {name: count for name, (_, count) in sorted(counts.items()) if count}
            if lost or resources is not None:
                owned = sum(quotas[FlavorResource(name, resource)] for name in names)
                found.append(Pool(resource, names, owned, steady + sum(n for n, _ in counts.values()), lost))
    return found


def _lost_resources(view: View, losses: Mapping[str, Loss]) -> set[str]:
    """The resources of the lost nodes, and the names under which quota counts those."""
    lacking = {name for loss in losses.values() for name in loss.inventory}
    return lacking | {name for name, parts in view.rates.items() if lacking & parts.keys()}


def _groups(
    view: View, losses: Mapping[str, Loss], resource: str, flavors: tuple[str, ...]
) -> list[tuple[tuple[str, ...], int, list[Node]]]:
    """For flavors that share nodes: their names, what their open and healthy nodes offer, and their other nodes."""
    lots = _lots(view, losses, resource, tuple(sorted({key for name in flavors for key in view.flavors[name].labels})))
    groups: list[tuple[set[str], set[int]]] = []
    for flavor in flavors:
        labels = view.flavors[flavor].labels.items()
        names, members = {flavor}, {place for place, lot in enumerate(lots) if labels <= lot.labels.items()}
        for other in [group for group in groups if group[1] & members]:
            groups.remove(other)
            names, members = names | other[0], members | other[1]
        groups.append((names, members))
    return [
        (tuple(sorted(names)), sum(lots[at].steady for at in members), [n for at in members for n in lots[at].odd])
        for names, members in groups
    ]


class _Lot(NamedTuple):
    """Nodes that no flavor can tell apart."""

    labels: Mapping[str, str]
    steady: int = 0
    """What those offer that are open and healthy, and on which no pod outside Kueue has the resource."""
    odd: tuple[Node, ...] = ()
    """The others, which are counted one by one."""


def _lots(view: View, losses: Mapping[str, Loss], resource: str, keys: tuple[str, ...]) -> list[_Lot]:
    """All nodes that have the resource, or had it. `keys` are the labels that flavors select by."""
    nodes, parts = view.node_index, (resource, *view.rates.get(resource, ()))
    outside = (name for part in parts for name in view.index.nodes_used_outside[part])
    doubtful = (*nodes.named((*losses, *outside)), *nodes.where(is_closed))
    odd = {node.name: node for node in doubtful if view.in_quota(resource, node.capacity)}
    odd |= {name: loss.node for name, loss in losses.items() if view.in_quota(resource, loss.inventory)}
    lots, counted = [_Lot(node.labels, odd=(node,)) for node in odd.values()], set(odd)
    for (labels, capacity), names in nodes.grouped(_kind, keys, parts).items():
        if steady := (len(names) - len(names & counted)) * view.in_quota(resource, dict(capacity)):
            lots.append(_Lot(dict(labels), steady))
    return lots


def _kind(node: Node, keys: tuple[str, ...], parts: tuple[str, ...]) -> tuple[Labelling, tuple[tuple[str, int], ...]]:
    return labelling(node, keys), tuple([(name, node.capacity.get(name, 0)) for name in parts])


def _count(
    view: View, node: Node, loss: Loss | None, resource: str, leaving: Collection[str], freed: Amounts
) -> tuple[int, int]:
    """The node's usable and lost GPUs. Those that pods outside Kueue use count as neither."""
    tenants, amount = view.index.node_usage.get(node.name, VACANT).tenants, functools.partial(view.in_quota, resource)
    foreign = amount(tenants.get(NOBODY, {}))
    # An unexplained dip that has not lasted may be a device plugin restart.
    offered = amount(node.allocatable if loss else node.capacity)
    staying = sum(amount(held) for uid, held in tenants.items() if uid not in leaving) - foreign - amount(freed)
    usable = max(staying, offered - foreign if is_open(node, loss) else 0)
    if not loss:
        return usable, 0
    return usable, max(0, amount(loss.inventory) - max(staying, 0 if loss.closed else offered))
