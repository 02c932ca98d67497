"""Whether a pod's selectors, node affinity and tolerations admit a node or a flavor."""

from collections.abc import Collection, Iterable, Mapping, Set

from backstop_reconciler.model import Flavor, Node, Placement, Requirement, Taint, Toleration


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
    return taint.effect == "PreferNoSchedule" or any(
        rule.key in ("", taint.key)
        and rule.effect in ("", taint.effect)
        and (rule.operator == "Exists" or (rule.operator == "Equal" and rule.value == taint.value))
        for rule in tolerations
    )


def presumed_tolerations(fleet: Collection[Node], extended: Iterable[str]) -> tuple[Toleration, ...]:
    """The API server's ExtendedResourceToleration plugin adds these to pods, and not to their templates.

    We cannot read whether it is on. We assume so if every node with a resource has that resource's taint, since
    otherwise no pod could run there.
    """

    def is_guarded(name: str) -> bool:
        return all(any(taint.key == name for taint in node.taints) for node in fleet if node.capacity.get(name))

    return tuple(Toleration(name, "Exists", effect="NoSchedule") for name in extended if is_guarded(name))


def selects(placement: Placement, node: Node) -> bool:
    def all_hold(requirements: Iterable[Requirement]) -> bool:
        return all(holds(requirement, node.labels, node.name) for requirement in requirements)

    return all_hold(placement.required) and (
        not placement.any_of or any(term and all_hold(term) for term in placement.any_of)
    )


def suits_node(placement: Placement, node: Node) -> bool:
    return selects(placement, node) and all(tolerates(placement.tolerations, taint) for taint in node.taints)


def suits_flavor(placement: Placement, flavor: Flavor, keys: Set[str]) -> bool:
    """Kueue judges only the label `keys` that the flavors of a resource group set."""

    def all_hold(requirements: Iterable[Requirement]) -> bool:
        return all(holds(r, flavor.labels) for r in requirements if r.key in keys and not r.on_name)

    return (
        all_hold(placement.required)
        and (not placement.any_of or any(map(all_hold, placement.any_of)))
        and all(tolerates(placement.tolerations + flavor.tolerations, taint) for taint in flavor.taints)
    )
