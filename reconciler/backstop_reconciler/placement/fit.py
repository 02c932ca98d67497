"""Whether pods fit on nodes, as the scheduler would see it once those on their way out have gone."""

import copy
import dataclasses
import functools
import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from backstop_core import quantity
from backstop_core.quantity import Amounts
from backstop_core.text import counted
from backstop_reconciler.model import HOST_PORT, Flavor, Node, Placement, Pod, Requirement, Workload
from backstop_reconciler.model.index import NOBODY, VACANT, Index, Tenancy, total
from backstop_reconciler.placement import matching


@dataclass(frozen=True, slots=True)
class Shape:
    """Some identical pods."""

    count: int
    requests: Amounts
    placement: Placement

    def __str__(self) -> str:
        shown = sorted(self.requests.keys() - {"pods"}, key=lambda name: ("/" not in name, name))
        return ", ".join(f"{quantity.show(name, self.requests[name])} {name}" for name in shown) or "no resources"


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


def admitted_gang(workload: Workload, flavors: Mapping[str, Flavor]) -> list[Shape]:
    """The pods that it has quota for."""
    pod_sets = tuple(dataclasses.replace(pod_set, count=pod_set.admitted_count or 0) for pod_set in workload.pod_sets)
    return gang(dataclasses.replace(workload, pod_sets=pod_sets), [p.flavors for p in pod_sets], flavors)


def _difficulty(shape: Shape) -> tuple[int, int, int]:
    devices = sum(amount for name, amount in shape.requests.items() if "/" in name)
    return devices, len(shape.placement.required) + len(shape.placement.any_of), shape.requests.get("cpu", 0)


def slots(requests: Amounts, allocatable: Amounts, used: Amounts) -> int:
    """How many such pods a node has room for."""
    room = None
    for name, amount in requests.items():
        if amount:
            free = (allocatable.get(name) or name.startswith(HOST_PORT)) - used.get(name, 0)
            if free < amount:
                return 0
            room = free // amount if room is None else min(room, free // amount)
    return room or 0


class Room:
    """The nodes that take new pods, and what runs on them. It can be changed, so `fork` it to try something.

    With `as_now`, terminating pods still take their room. `fleet` also has the nodes that take no new pods.
    """

    def __init__(self, nodes: Iterable[Node], index: Index, as_now: bool = False, fleet: Collection[Node] = ()) -> None:
        self.nodes, self._index, self._as_now = {node.name: node for node in nodes}, index, as_now
        self._presumed = functools.cache(functools.partial(matching.presumed_tolerations, fleet or self.nodes.values()))
        self.waiting: list[tuple[str, Shape]] = []
        """Unbound pods that fit nowhere yet. They are first in line when room appears."""
        self._reversed: Room | None = None
        """A copy in which waiting pods are placed smallest first, not largest first. We cannot know the real order."""
        self._changed: dict[str, Tenancy] = {}
        self._homes: dict[str, frozenset[str]] = {}
        self._suits: dict[Placement, dict[str, bool]] = {}
        self._roomy: dict[tuple[tuple[str, int], ...], list[str]] = {}
        self._emptiest: dict[tuple[tuple[str, int], ...], list[str]] = {}

    def fork(self) -> "Room":
        other = copy.copy(self)
        other._changed, other._homes = dict(self._changed), dict(self._homes)
        other._reversed = self._reversed and self._reversed.fork()
        return other

    def tenancy(self, node: str) -> Tenancy:
        return self._changed.get(node) or self._index.tenancies.get(node, VACANT)

    def homes(self, tenant: str) -> frozenset[str]:
        if tenant not in self._homes:
            return frozenset(pod.node for pod in self._index.pods_of[tenant] if pod.placed and pod.node in self.nodes)
        return self._homes[tenant]

    def suitable(self, placement: Placement) -> Callable[[str], bool]:
        if placement.extended and (presumed := self._presumed(placement.extended)):
            placement = dataclasses.replace(placement, tolerations=placement.tolerations + presumed)
        known = self._suits.setdefault(placement, {})

        def suits(node: str) -> bool:
            if node not in known:
                known[node] = node in self.nodes and matching.suits_node(placement, self.nodes[node])
            return known[node]

        return suits

    def slots(self, node: str, shape: Shape, without: Collection[str] = ()) -> int:
        tenancy = self.tenancy(node)
        used = total(held for name, held in tenancy.tenants.items() if name not in without) if without else tenancy.used
        if self._as_now and tenancy.departing:
            used = total((used, tenancy.departing))
        return slots(shape.requests, self.nodes[node].allocatable, used)

    def seat(self, tenant: str, shape: Shape, among: Collection[str] | None = None) -> int:
        """Places as many of the pods as fit, and returns how many are left."""
        left, suits = shape.count, self.suitable(shape.placement)
        nodes = heapq.merge(self._with_room(shape), sorted(self._changed)) if among is None else sorted(among)
        for node in nodes:
            if not left:
                break
            if node in self.nodes and (count := min(left, self.slots(node, shape))) and suits(node):
                self._add(tenant, node, {name: amount * count for name, amount in shape.requests.items()})
                left -= count
        return left

    def seat_all(self, tenant: str, shapes: Iterable[Shape]) -> bool:
        """Whether all fit, in whichever order the waiting pods were seated."""
        shapes = list(shapes)
        return all(room.seat(tenant, shape) == 0 for room in (self, self._reversed) if room for shape in shapes)

    def book(self, tenant: str, shapes: Iterable[Shape]) -> None:
        """Seats pods where the scheduler is likely to put them, which matters to those that come after."""
        for shape, room in itertools.product(shapes, filter(None, (self, self._reversed))):
            room._spread(tenant, shape, None)

    def _spread(self, tenant: str, shape: Shape, among: Collection[str] | None) -> int:
        """As `seat`, but each pod goes to the emptiest node, as kube-scheduler does by default."""
        suits, scarce = (
            self.suitable(shape.placement),
            min(shape.requests, key=lambda name: "/" not in name, default=""),
        )

        def entry(node: str, used: Amounts) -> tuple[int, str]:
            return used.get(scarce, 0) - self.nodes[node].allocatable.get(scarce, 0), node

        def has_room(node: str) -> bool:
            return node in self.nodes and bool(self.slots(node, shape)) and suits(node)

        nodes = set(self._changed if among is None else among)
        if among is None:
            # The rest are as in the index, so they are sorted only once however many jobs are placed.
            if (key := tuple(shape.requests.items())) not in self._emptiest:
                used = {node: self._index.tenancies.get(node, VACANT).used for node in self._with_room(shape)}
                self._emptiest[key] = sorted(used, key=lambda node: entry(node, used[node]))
            unchanged = (node for node in self._emptiest[key] if node not in self._changed and has_room(node))
            nodes.update(itertools.islice(unchanged, shape.count))
        heap, left = sorted(entry(node, self.tenancy(node).used) for node in nodes if has_room(node)), shape.count
        while left and heap:
            _, node = heapq.heappop(heap)
            self._add(tenant, node, shape.requests)
            left -= 1
            if self.slots(node, shape):
                heapq.heappush(heap, entry(node, self.tenancy(node).used))
        return left

    def line_up(self, pods: Iterable[tuple[str, Pod]]) -> None:
        """Places pods that have no node yet, each given with its Workload's UID. Those left over wait."""
        alike = Counter((tenant, tuple(pod.requests.items()), pod.placement) for tenant, pod in pods)
        shapes = [(tenant, Shape(n, dict(requests), placement)) for (tenant, requests, placement), n in alike.items()]
        self.waiting = sorted(shapes, key=lambda entry: (_difficulty(entry[1]), entry[0]), reverse=True)
        if len({_difficulty(shape) for _, shape in shapes}) > 1:
            self._reversed = self.fork()
            self._reversed.waiting = self.waiting[::-1]
            self._reversed._seat_waiting(None)
        self._seat_waiting(None)

    def evict(self, tenants: Collection[str]) -> frozenset[str]:
        """Takes these Workloads' pods off their nodes, and returns those nodes."""
        freed = frozenset(node for tenant in tenants for node in self.homes(tenant))
        self._homes |= dict.fromkeys(tenants, frozenset[str]())
        for node in freed:
            before = self.tenancy(node)
            staying = {name: held for name, held in before.tenants.items() if name not in tenants}
            going = (held for name, held in before.tenants.items() if name in tenants)
            self._changed[node] = Tenancy(staying, total(staying.values()), total((before.departing, *going)))
        self.waiting = [entry for entry in self.waiting if entry[0] not in tenants]
        self._seat_waiting(freed)
        if self._reversed:
            self._reversed.evict(tenants)
        return freed

    def _with_room(self, shape: Shape) -> list[str]:
        """The nodes that had room for such a pod before anything was tried."""
        # Devices run out first, so asking for them first rules out most nodes at once.
        key = tuple(sorted(shape.requests.items(), key=lambda item: ("/" not in item[0], item)))
        if key not in self._roomy:
            requests, tenancies = dict(key), self._index.tenancies
            self._roomy[key] = sorted(
                name
                for name, node in self.nodes.items()
                if slots(requests, node.allocatable, tenancies.get(name, VACANT).used)
            )
        return self._roomy[key]

    def _seat_waiting(self, among: Collection[str] | None) -> None:
        left = ((tenant, shape, self._spread(tenant, shape, among)) for tenant, shape in self.waiting)
        self.waiting = [(tenant, dataclasses.replace(shape, count=count)) for tenant, shape, count in left if count]

    def _add(self, tenant: str, node: str, amounts: Amounts) -> None:
        before = self.tenancy(node)
        tenants = {**before.tenants, tenant: total((before.tenants.get(tenant, {}), amounts))}
        self._changed[node] = Tenancy(tenants, total((before.used, amounts)), before.departing)
        if tenant != NOBODY:
            self._homes[tenant] = self.homes(tenant) | {node}


def why_not(room: Room, shapes: Iterable[Shape]) -> str:
    room = room.fork()
    for shape in shapes:
        if left := room.seat(NOBODY, shape):
            return f"healthy nodes have room for {shape.count - left} of its {counted(shape.count, 'pod')} of {shape}"
    return "its pods are not placed yet"
