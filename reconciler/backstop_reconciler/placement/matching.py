"""Whether a pod's selectors, node affinity, tolerations and volumes admit a node or a flavor, and whom a term picks."""

from collections.abc import Collection, Iterable, Mapping, Set

from backstop_reconciler.model.kubernetes import (
    ZONE_LABELS,
    Budget,
    Node,
    Peers,
    Placement,
    Pod,
    Requirement,
    Taint,
    Toleration,
    Volume,
)
from backstop_reconciler.model.node_index import NodeIndex
from backstop_reconciler.model.queueing import Flavor
from backstop_reconciler.model.wire import extended

NAMESPACE_NAME = "kubernetes.io/metadata.name"


def holds(requirement: Requirement, labels: Mapping[str, str], name: str = "") -> bool:
    value = name if requirement.on_name else labels.get(requirement.key)
    match requirement.operator:
        case "In" | "NotIn":
            return (value in requirement.values) == (requirement.operator == "In")
        case "Exists" | "DoesNotExist":
            return (value is not None) == (requirement.operator == "Exists")
        case "Gt" | "Lt":
            try:
                difference = int(value or "") - int(requirement.values[0])
            except (ValueError, IndexError):
                return False
            return difference > 0 if requirement.operator == "Gt" else difference < 0
    return False


def tolerates(tolerations: Iterable[Toleration], taint: Taint) -> bool:
    """An operator that we do not know is taken to match. The placement then says that it cannot be judged."""
    return taint.effect == "PreferNoSchedule" or any(
        rule.key in ("", taint.key)
        and rule.effect in ("", taint.effect)
        and (rule.operator != "Equal" or rule.value == taint.value)
        for rule in tolerations
    )


def presumed_tolerations(fleet: Collection[Node], resources: Iterable[str]) -> tuple[Toleration, ...]:
    """The API server's ExtendedResourceToleration plugin adds these to pods, and not to their templates.

    We cannot read whether it is on. We assume so if every node with a resource has that resource's taint, since
    otherwise no pod could run there.
    """
    nodes = NodeIndex.of(fleet)
    guarded = (name for name in resources if not nodes.grouped(_is_unguarded, name))
    return tuple(Toleration(name, "Exists", effect="NoSchedule") for name in guarded)


def is_on_no_node(fleet: NodeIndex, resource: str) -> bool:
    """For an extended resource. A node that has lost all of one still lists it."""
    return bool(extended({resource: 1})) and bool(fleet) and not fleet.grouped(_lists, resource)


def _lists(node: Node, resource: str) -> bool:
    return resource in node.capacity or resource in node.allocatable


def _is_unguarded(node: Node, resource: str) -> bool:
    return bool(node.capacity.get(resource)) and resource not in [taint.key for taint in node.taints]


def selects(placement: Placement, node: Node) -> bool:
    def all_hold(requirements: Iterable[Requirement]) -> bool:
        return all(holds(requirement, node.labels, node.name) for requirement in requirements)

    return all_hold(placement.required) and (
        not placement.any_of or any(term and all_hold(term) for term in placement.any_of)
    )


def bears(placement: Placement, node: Node) -> bool:
    return all(tolerates(placement.tolerations, taint) for taint in node.taints)


def reaches(volume: Volume, node: Node) -> bool:
    """A node with no zone or region label at all is in every zone."""
    labels = node.labels
    zones = volume.zones if any(key in labels for key in ZONE_LABELS) else ()
    in_zone = all(labels.get(rule.key, labels.get(ZONE_LABELS[rule.key])) in rule.values for rule in zones)
    return in_zone and selects(Placement(any_of=volume.any_of), node)


def suits_node(placement: Placement, node: Node) -> bool:
    return (
        selects(placement, node)
        and bears(placement, node)
        and (not placement.volumes or all(reaches(volume, node) for _, volume in placement.volumes))
    )


def selects_namespace(selector: Iterable[Requirement], name: str, namespaces: Mapping[str, Mapping[str, str]]) -> bool:
    """Where the Namespace cannot be read, only a rule about its name can be judged. The others are taken to hold."""
    labels = namespaces.get(name)
    known = labels or {NAMESPACE_NAME: name}
    return all(holds(rule, known) for rule in selector if labels or rule.key in known)


def picks(peers: Peers, namespace: str, labels: Mapping[str, str], namespaces: Mapping[str, Mapping[str, str]]) -> bool:
    """`peers` is as `Peers.of` gives it."""
    covered = namespace in peers.namespaces or (
        peers.namespace_selector is not None and selects_namespace(peers.namespace_selector, namespace, namespaces)
    )
    return covered and peers.selector is not None and all(holds(rule, labels) for rule in peers.selector)


def suits_flavor(placement: Placement, flavor: Flavor, keys: Set[str]) -> bool:
    """Kueue judges only the label `keys` that the flavors of a resource group set."""

    def all_hold(requirements: Iterable[Requirement]) -> bool:
        return all(holds(r, flavor.labels) for r in requirements if r.key in keys and not r.on_name)

    return (
        all_hold(placement.required)
        and (not placement.any_of or any(map(all_hold, placement.any_of)))
        and all(tolerates(placement.tolerations + flavor.tolerations, taint) for taint in flavor.taints)
    )


def covers(budget: Budget, pod: Pod) -> bool:
    selector = budget.selector if budget.ref.namespace == pod.namespace else None
    return selector is not None and all(holds(rule, pod.labels) for rule in selector)
