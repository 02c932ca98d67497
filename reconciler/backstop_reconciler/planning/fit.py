"""Whether pods fit on nodes, as the scheduler would see it once those on their way out have gone."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from backstop_core.quantity import Amounts
from backstop_reconciler.model import HOST_PORT, Flavor, Node, Placement, Pod, Requirement, Workload
from backstop_reconciler.planning import matching

NOBODY = ""
"""The tenant of pods that belong to no Workload."""


@dataclass(frozen=True, slots=True)
class Shape:
    """Some identical pods."""

    count: int
    requests: Amounts
    placement: Placement


def gang(workload: Workload, assigned: Sequence[Mapping[str, str]], flavors: Mapping[str, Flavor]) -> list[Shape]:
    """Its pods as they would be started in these flavors, the hardest to place first."""
    shapes = []
    for pod_set, by_resource in zip(workload.pod_sets, assigned, strict=True):
        used = [flavors[name] for name in sorted(set(by_resource.values())) if name in flavors]
        labels = tuple(Requirement(key, "In", (value,)) for f in used for key, value in f.labels.items())
        placement = dataclasses.replace(
            pod_set.placement,
            required=pod_set.placement.required + labels,
            tolerations=pod_set.placement.tolerations + tuple(rule for f in used for rule in f.tolerations),
        )
        shapes.append(Shape(pod_set.count, pod_set.requests, placement))
    return sorted(shapes, key=_difficulty, reverse=True)


def _difficulty(shape: Shape) -> tuple[int, int, int]:
    devices = sum(amount for name, amount in shape.requests.items() if "/" in name)
    return devices, len(shape.placement.required) + len(shape.placement.any_of), shape.requests.get("cpu", 0)


def slots(requests: Amounts, allocatable: Amounts, tenants: Iterable[Amounts]) -> int:
    """How many such pods a node has room for beside its tenants."""
    tenants = list(tenants)
    room = (
        (allocatable.get(name, name.startswith(HOST_PORT)) - sum(held.get(name, 0) for held in tenants)) // amount
        for name, amount in requests.items()
        if amount
    )
    return max(0, min(room, default=0))


class Room:
    """The open nodes and who is on them. Scratch space, like the Ledger: `fork` to try something."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.nodes = {node.name: node for node in sorted(nodes, key=lambda node: node.name)}
        self.tenants: dict[str, Mapping[str, Amounts]] = dict.fromkeys(self.nodes, {})  # noqa: RUF024
        """By node, then by Workload's UID. The inner mappings are replaced, never changed."""
        self.homes: dict[str, frozenset[str]] = {}
        self.waiting: list[tuple[str, Shape]] = []
        """Unbound pods that fit nowhere yet. They are first in line when room appears."""
        self._suitable: dict[Placement, dict[str, None]] = {}

    @classmethod
    def of(cls, nodes: Iterable[Node], pods: Iterable[Pod], tenant_of: Callable[[Pod], str | None]) -> "Room":
        """`tenant_of` gives None for a pod that is on its way out."""
        room, unbound = cls(nodes), Counter[tuple[str, tuple[tuple[str, int], ...], Placement]]()
        for pod in pods:
            if pod.state == "live" and (tenant := tenant_of(pod)) is not None:
                if pod.node in room.nodes:
                    room._add(tenant, pod.node, pod.requests, 1)
                elif not pod.node:
                    unbound[tenant, tuple(pod.requests.items()), pod.placement] += 1
        shapes = [(tenant, Shape(n, dict(requests), placement)) for (tenant, requests, placement), n in unbound.items()]
        room.waiting = sorted(shapes, key=lambda entry: entry[0])
        room._seat_waiting(None)
        return room

    def fork(self) -> "Room":
        copy = Room(())
        copy.nodes, copy._suitable = self.nodes, self._suitable
        copy.tenants, copy.homes, copy.waiting = dict(self.tenants), dict(self.homes), self.waiting
        return copy

    def suitable(self, placement: Placement) -> Collection[str]:
        if placement not in self._suitable:
            found = (name for name, node in self.nodes.items() if matching.suits_node(placement, node))
            self._suitable[placement] = dict.fromkeys(found)
        return self._suitable[placement]

    def slots(self, node: str, shape: Shape, without: Collection[str] = ()) -> int:
        staying = (held for tenant, held in self.tenants[node].items() if tenant not in without)
        return slots(shape.requests, self.nodes[node].allocatable, staying)

    def seat(self, tenant: str, shape: Shape, among: Collection[str] | None = None) -> int:
        """Places as many of the pods as fit, and returns how many are left."""
        left, suitable = shape.count, self.suitable(shape.placement)
        for node in suitable if among is None else sorted(name for name in among if name in suitable):
            if not left:
                break
            if count := min(left, self.slots(node, shape)):
                self._add(tenant, node, shape.requests, count)
                left -= count
        return left

    def seat_all(self, tenant: str, shapes: Iterable[Shape]) -> bool:
        return all(self.seat(tenant, shape) == 0 for shape in shapes)

    def evict(self, tenants: Collection[str]) -> frozenset[str]:
        """Returns the nodes that they left."""
        freed = frozenset(node for tenant in tenants for node in self.homes.pop(tenant, ()))
        for node in freed:
            self.tenants[node] = {name: held for name, held in self.tenants[node].items() if name not in tenants}
        self.waiting = [entry for entry in self.waiting if entry[0] not in tenants]
        self._seat_waiting(freed)
        return freed

    def _seat_waiting(self, among: Collection[str] | None) -> None:
        left = ((tenant, shape, self.seat(tenant, shape, among)) for tenant, shape in self.waiting)
        self.waiting = [(tenant, dataclasses.replace(shape, count=count)) for tenant, shape, count in left if count]

    def _add(self, tenant: str, node: str, requests: Amounts, count: int) -> None:
        held = self.tenants[node].get(tenant)
        if held or count > 1:
            total = Counter(held or {})
            total.update({name: amount * count for name, amount in requests.items()})
            requests = total
        self.tenants[node] = {**self.tenants[node], tenant: requests}
        if tenant != NOBODY and not held:
            self.homes[tenant] = self.homes.get(tenant, frozenset()) | {node}
