"""The nodes that take new pods, as the scheduler would see them once the pods on their way out have gone."""

import copy
import dataclasses
import functools
import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Literal

from backstop_core.quantity import Amounts
from backstop_reconciler.model.index import NOBODY, VACANT, Index, NodeUsage, total
from backstop_reconciler.model.kubernetes import HOST_PORT, Node, Peers, Placement, Pod
from backstop_reconciler.model.node_index import NodeIndex
from backstop_reconciler.placement import gangs, matching
from backstop_reconciler.placement.affinity import LEAVING, Census, Gate, Offer, Question, Where, apart
from backstop_reconciler.placement.shapes import Shape, difficulty, shape_of, slots
from backstop_reconciler.placement.templates import Templates

LANDINGS_TRIED = 32
"""To be sure of room for pods with rules, this many other nodes are tried for the pods that were waiting."""

Seating = tuple[Shape, Mapping[str, int]]
"""How many such pods were put on each node."""


class Room:
    """The nodes that take new pods, and what runs on them. It can be changed, so `fork` it to try something.

    With `as_now`, terminating pods still take their room. `fleet` also has the nodes that take no new pods.
    """

    def __init__(self, nodes: Iterable[Node], index: Index, as_now: bool = False, fleet: Collection[Node] = ()) -> None:
        nodes = NodeIndex.of(nodes)
        self.nodes, self._index, self._as_now = nodes.by_name, index, as_now
        self.fleet = NodeIndex.of(fleet or nodes)
        self.census, self._templates = Census(index, self.fleet), Templates(index)
        self._presumed = functools.cache(functools.partial(matching.presumed_tolerations, self.fleet))
        self._is_unseen = functools.cache(functools.partial(matching.is_on_no_node, self.fleet))
        self.waiting: list[tuple[str, Shape]] = []
        """Unbound pods that fit nowhere yet. They are first in line when room appears."""
        self._reversed: Room | None = None
        """A copy in which waiting pods are placed smallest first, not largest first. We cannot know the real order."""
        self._base: Mapping[str, NodeUsage] = index.node_usage
        self._changed: dict[str, NodeUsage] = {}
        self._gone: set[str] = set()
        """The tenants whose pods in the index were evicted."""
        self._dropped: tuple[tuple[str, Pod], ...] = ()
        """Single pods in the index that were evicted, each with its tenant."""
        self._seated: dict[str, tuple[Seating, ...]] = {}
        self._repellents: frozenset[Peers] = frozenset()
        """The anti-affinity of the pods that were seated."""
        self._last_gate: tuple[Shape, Gate | None] | None = None
        self._emptied = False
        self._lined_up: frozenset[str] = frozenset()
        # Forks share the rest.
        self._homes: dict[str, frozenset[str]] = {}
        self._suits: dict[object, Callable[[str], bool]] = {}
        self._roomy: dict[object, list[Offer]] = {}
        self._free: dict[str, list[str]] = {}
        self._bare: list[Room] = []

    @property
    def _orders(self) -> tuple["Room", ...]:
        """One room for each order in which the waiting pods were seated."""
        return (self, self._reversed) if self._reversed else (self,)

    def fork(self) -> "Room":
        other = copy.copy(self)
        other._changed, other._gone, other._seated = dict(self._changed), set(self._gone), dict(self._seated)
        other._reversed = self._reversed and self._reversed.fork()
        return other

    def emptied(self, own: str) -> "Room":
        """With only the pods that belong to no Workload. Jobs other than `own` still meet a pod affinity."""
        if not self._bare:
            bare = copy.copy(self)
            kept = {node: found.tenants[NOBODY] for node, found in self._base.items() if NOBODY in found.tenants}
            bare._base = {node: NodeUsage({NOBODY: used}, used, {}) for node, used in kept.items()}
            bare._changed, bare._seated, bare._roomy, bare._free, bare.waiting = {}, {}, {}, {}, []
            bare._reversed, bare._last_gate, bare._as_now, bare._emptied = None, None, False, True
            self._bare.append(bare)
        found = self._bare[0].fork()
        found._gone = {own} - {NOBODY}
        return found

    def tenancy(self, node: str) -> NodeUsage:
        return self._changed.get(node) or self._base.get(node, VACANT)

    def homes(self, tenant: str) -> frozenset[str]:
        if tenant not in self._homes:
            pods = self._index.pods_of[tenant]
            self._homes[tenant] = frozenset(pod.node for pod in pods if pod.placed and pod.node in self.nodes)
        found = frozenset() if tenant in self._gone else self._homes[tenant]
        seated = self._seated.get(tenant) if tenant != NOBODY else None
        return found.union(*(nodes for _, nodes in seated)) if seated else found

    def resolve(self, shapes: Iterable[Shape]) -> list[Shape]:
        """With the labels and volumes that the pods would really have. A pod set may fall into several shapes."""
        parts = (part for shape in shapes if shape.count for part in self._templates.resolve(shape))
        return sorted(map(self._without_unseen, parts), key=difficulty, reverse=True)

    def _unseen(self, shape: Shape) -> list[str]:
        """The resources of a job's pods that no node has. Something that we cannot see may provide them."""
        return [name for name in shape.requests if self._is_unseen(name)] if shape.job else []

    def _without_unseen(self, shape: Shape) -> Shape:
        if not (unseen := self._unseen(shape)):
            return shape
        requests = {name: amount for name, amount in shape.requests.items() if name not in unseen}
        unknown = shape.placement.unknown or f"a request for {unseen[0]}, which we find on no node"
        return dataclasses.replace(
            shape.placed(dataclasses.replace(shape.placement, unknown=unknown)), requests=requests
        )

    def is_plain(self, shapes: Iterable[Shape]) -> bool:
        """Whether each node can be judged by itself for these pods, with no look at labels or volumes."""
        others = self.census.anti_affinity_terms or self._repellents
        return not any(
            self._templates.has_rules(shape)
            or self._unseen(shape)
            or (others and any(map(self._repelling, self._templates.resolve(shape))))
            for shape in shapes
        )

    def is_choosy(self, shapes: Collection[Shape]) -> bool:
        """Whether a rule or a volume keeps them from some nodes. A volume that any node can use does not."""
        known = [] if self.is_plain(shapes) else self.resolve(shapes)
        has_unseen = bool(known) and any(map(self._unseen, shapes))
        return has_unseen or not self.is_plain(known) or any(shape.placement.volumes for shape in known)

    def suitable(self, placement: Placement) -> Callable[[str], bool]:
        """Judges what no eviction can change. It sees volumes only in a shape that `resolve` gave."""
        placement, nodes = self._as_admitted(placement), self.nodes
        key = placement.required, placement.any_of, placement.tolerations, placement.volumes
        if key not in self._suits:
            self._suits[key] = functools.cache(
                lambda node: node in nodes and matching.suits_node(placement, nodes[node])
            )
        return self._suits[key]

    def slots(self, node: str, shape: Shape, without: Collection[str] = ()) -> int:
        """How many such pods the node could take next, were these tenants gone from it and from all others."""
        count = self.space(node, shape, without)
        return gate.limit(node, count, without) if count and (gate := self.gate(shape)) else count

    def space(self, node: str, shape: Shape, without: Collection[str] = ()) -> int:
        """Counts the pods that the node could take as `slots` does, but by their requests alone."""
        tenancy = self._changed.get(node) or self._base.get(node, VACANT)
        used = total(held for name, held in tenancy.tenants.items() if name not in without) if without else tenancy.used
        if self._as_now and tenancy.departing:
            used = total((used, tenancy.departing))
        return slots(shape.requests, self.nodes[node].allocatable, used)

    def free(self, resource: str) -> int:
        """How much of it no tenant uses, on all nodes together."""
        nodes = (self.nodes[name] for name in {*self._with_free(resource, 1), *self._changed} if name in self.nodes)
        return sum(max(0, n.allocatable.get(resource, 0) - self.tenancy(n.name).used.get(resource, 0)) for n in nodes)

    def gate(self, shape: Shape) -> Gate | None:
        """The rules between pods that bear on its next pod, if any do. It holds until the room changes."""
        if not (shape.placement.rules.peers or self.census.anti_affinity_terms or self._repellents):
            return None
        if not (self._last_gate and self._last_gate[0] is shape):
            self._last_gate = shape, self._new_gate(next(self._templates.resolve(shape), shape))
        return self._last_gate[1]

    def seat(self, tenant: str, shape: Shape, among: Collection[str] | None = None) -> int:
        """Places as many of the pods as fit, and returns how many are left."""
        return sum(left.count for left in self._seat(tenant, [shape], among, evenly=False))

    def seat_all(self, tenant: str, shapes: Sequence[Shape]) -> bool:
        """Whether all fit, in whichever order the waiting pods were seated."""
        return not any(room._seat(tenant, shapes, None, evenly=False) for room in self._orders)

    def fits(self, shapes: Iterable[Shape], surely: bool = False) -> bool:
        """Whether all the pods fit, without seating them. With `surely`, they must fit whatever the scheduler picks."""
        shapes = [shape for shape in shapes if shape.count]
        if self.is_choosy(shapes):
            shapes = self.resolve(shapes)
            return all(gangs.fits(room, shapes, surely) for room in (self.outcomes() if surely else self._orders))
        if len(shapes) == 1:
            return all(
                sum(room._allot(shapes[0], None, False, None).values()) == shapes[0].count for room in self._orders
            )
        return self.fork().seat_all(NOBODY, shapes)

    def outcomes(self) -> Iterator["Room"]:
        """This room, and some in which the pods that were waiting have landed otherwise."""
        yield from self._orders
        yield from itertools.islice(
            (other for room in self._orders for other in room._with_one_moved()), LANDINGS_TRIED
        )

    def _with_one_moved(self) -> Iterator["Room"]:
        for tenant in sorted(self._lined_up & self._seated.keys()):
            seatings = self._seated[tenant]
            for number, (shape, nodes) in enumerate(seatings):
                if not (any("/" in name for name in shape.requests) or shape.placement.rules.apart):
                    continue
                for node in nodes:
                    (without := self.fork())._give_back(tenant, node, shape.requests)
                    fewer = (shape, Counter(nodes) - Counter([node]))
                    without._seated[tenant] = (*seatings[:number], fewer, *seatings[number + 1 :])
                    for other in without.open_to(shape, evenly=True):
                        if other != node:
                            (moved := without.fork()).place(tenant, shape.times(1), [other])
                            yield moved

    def book(self, tenant: str, shapes: Sequence[Shape]) -> None:
        """Seats pods where the scheduler is likely to put them, which matters to those that come after."""
        for room in self._orders:
            room._seat(tenant, shapes, None, evenly=True)

    def line_up(self, pods: Iterable[tuple[str, Pod]]) -> None:
        """Places pods that have no node yet, each given with its Workload's UID. Those left over wait."""
        alike: dict[tuple[str, object, Placement, str], list[Pod]] = {}
        for tenant, pod in pods:
            alike.setdefault((tenant, tuple(pod.requests.items()), pod.placement, pod.namespace), []).append(pod)
        self._lined_up = frozenset(tenant for tenant, *_ in alike)
        tested = {key for _, _, placement, _ in alike for peers in placement.rules.peers for key in peers.tested}
        shapes = [
            (tenant, shape)
            for (tenant, _, placement, namespace), found in alike.items()
            for lot, labels in self._templates.alike(found, tested)
            for shape in self._templates.resolve(Shape(len(lot), lot[0].requests, placement, namespace, labels))
        ]
        self.waiting = sorted(shapes, key=lambda entry: (difficulty(entry[1]), entry[0]), reverse=True)
        if len({difficulty(shape) for _, shape in shapes}) > 1:
            self._reversed = self.fork()
            self._reversed.waiting = self.waiting[::-1]
            self._reversed._seat_waiting(None)
        self._seat_waiting(None)

    def evict(self, tenants: Collection[str]) -> frozenset[str]:
        """Takes these Workloads' pods off their nodes, and returns those nodes."""
        freed = frozenset[str]().union(*map(self.homes, tenants))
        stirred = [shape for _, shape in self.waiting if (gate := self.gate(shape)) and gate.counts_any(tenants)]
        self._gone.update(tenants)
        self._last_gate = None
        for tenant in tenants:
            self._seated.pop(tenant, None)
        for node in freed:
            before = self.tenancy(node)
            staying = {name: held for name, held in before.tenants.items() if name not in tenants}
            departing = before.departing
            if self._as_now:
                departing = total((departing, *(held for name, held in before.tenants.items() if name in tenants)))
            self._changed[node] = NodeUsage(staying, total(staying.values()), departing)
        self.waiting = [entry for entry in self.waiting if entry[0] not in tenants]
        self._seat_waiting(None if stirred else freed)
        if self._reversed:
            self._reversed.evict(tenants)
        return freed

    def thin(self, tenant: str, pods: Collection[Pod]) -> None:
        """Leaves the tenant only its pods that have a node, less these."""
        self._dropped += tuple((tenant, pod) for pod in pods)
        seated = (
            (node, shape.requests, n) for shape, nodes in self._seated.pop(tenant, ()) for node, n in nodes.items()
        )
        for node, requests, count in (
            *seated,
            *((pod.node, pod.requests, 1) for pod in pods if pod.node in self.nodes),
        ):
            self._give_back(tenant, node, requests, count)
        self.waiting = [entry for entry in self.waiting if entry[0] != tenant]
        self._seat_waiting(None)
        if self._reversed:
            self._reversed.thin(tenant, pods)

    def wait(self, tenant: str, shapes: Iterable[Shape]) -> None:
        """Lines up pods that will soon be there, to take whatever room appears."""
        entries = [(tenant, shape) for shape in self.resolve(shapes)]
        for room in self._orders:
            room.waiting = [*room.waiting, *entries]
            room._seat_waiting(None)

    def keep_stuck(self, now: float) -> None:
        """Pods that have outlived their kill take their room again, since they may never go."""
        for node in (node for node, usage in self._base.items() if usage.departing and node in self.nodes):
            for pod in (pod for pod in self._index.pods_on[node] if pod.outlives_its_kill(now)):
                for room in self._orders:
                    before = room.tenancy(node)
                    tenants = {**before.tenants, NOBODY: total((before.tenants.get(NOBODY, {}), pod.requests))}
                    room._changed[node] = NodeUsage(tenants, total((before.used, pod.requests)), before.departing)

    def _give_back(self, tenant: str, node: str, requests: Amounts, count: int = 1) -> None:
        before, back = self.tenancy(node), {name: -amount * count for name, amount in requests.items()}
        tenants = {**before.tenants, tenant: total((before.tenants[tenant], back))}
        self._changed[node], self._last_gate = NodeUsage(tenants, total((before.used, back)), before.departing), None

    def place(self, tenant: str, shape: Shape, among: Collection[str] | None = None, evenly: bool = False) -> int:
        """Seats a resolved shape with no thought for its gang or its topology, and returns how many pods are left.

        With `evenly`, each pod goes to the emptiest node, as kube-scheduler does by default.
        """
        taken = self._allot(shape, among, evenly, self._new_gate(shape))
        self._commit(tenant, shape, taken)
        return shape.count - sum(taken.values())

    def open_to(self, shape: Shape, among: Collection[str] | None = None, evenly: bool = False) -> Iterator[str]:
        """The nodes that could take its next pod, in the order in which `place` tries them."""
        suits = self.suitable(shape.placement)
        return (node for _, node in self._offers(shape, among, evenly) if self.slots(node, shape) and suits(node))

    def _seat(self, tenant: str, shapes: Sequence[Shape], among: Collection[str] | None, evenly: bool) -> list[Shape]:
        """Returns the pods that are left."""
        if not self.is_plain(shapes):
            return gangs.seat(self, tenant, self.resolve(shapes), among, evenly)
        left = []
        for shape in shapes:
            self._commit(tenant, shape, taken := self._allot(shape, among, evenly, None))
            if count := shape.count - sum(taken.values()):
                left.append(shape.times(count))
        return left

    def _seat_waiting(self, among: Collection[str] | None) -> None:
        while self.waiting:
            left = [(tenant, shape, self.place(tenant, shape, among, evenly=True)) for tenant, shape in self.waiting]
            self.waiting = [(t, s if count == s.count else s.times(count)) for t, s, count in left if count]
            # A pod that has landed may be what another was waiting for, on any node.
            follows = any(shape.placement.rules.near or shape.placement.rules.skews for _, shape in self.waiting)
            if not follows or all(count == shape.count for _, shape, count in left):
                return
            among = None

    def _allot(self, shape: Shape, among: Collection[str] | None, evenly: bool, gate: Gate | None) -> dict[str, int]:
        """How many of the pods each node gets."""
        if gate and (reach := gate.reach()) is not None:
            among = reach if among is None else set(reach).intersection(among)
        suits, offers = self.suitable(shape.placement), self._offers(shape, among, evenly)
        step = shape.requests.get(_scarce(shape.requests), 0) if evenly else 0
        left, taken, again, head = shape.count, dict[str, int](), list[Offer](), next(offers, None)
        while left and (head or again or (gate and (again := sorted(gate.reopened())))):
            if head and not (again and again[0] < head):
                offer, head = head, next(offers, None)
            else:
                offer = heapq.heappop(again)
            rank, node = offer
            free = self.space(node, shape) - taken.get(node, 0)
            if free and suits(node) and (not gate or gate.take(offer)):
                count = 1 if evenly or gate else min(left, free)
                taken[node], left = taken.get(node, 0) + count, left - count
                if free > count:
                    heapq.heappush(again, (rank + step, node))
        return taken

    def _offers(self, shape: Shape, among: Collection[str] | None, evenly: bool) -> Iterator[Offer]:
        """Nodes that may have room: the emptiest first with `evenly`, or else by name."""
        scarce = _scarce(shape.requests)

        def offer(node: str, tenancy: NodeUsage) -> Offer:
            return (tenancy.used.get(scarce, 0) - self.nodes[node].allocatable.get(scarce, 0) if evenly else 0), node

        changed = self._changed
        listed = sorted(
            offer(node, self.tenancy(node)) for node in (changed if among is None else among) if node in self.nodes
        )
        if among is not None:
            return iter(listed)
        # The rest are as in the index, so they are sorted only once however many jobs are placed.
        if (key := (evenly, *shape.requests.items())) not in self._roomy:
            self._roomy[key] = sorted(
                offer(name, tenancy)
                for name in self._with_free(scarce, shape.requests.get(scarce, 0))
                if slots(shape.requests, self.nodes[name].allocatable, (tenancy := self._base.get(name, VACANT)).used)
            )
        return heapq.merge((found for found in self._roomy[key] if found[1] not in changed), listed)

    def _with_free(self, resource: str, amount: int) -> Collection[str]:
        """Leaves out the nodes that are full in the index. Devices run out first, so that rules out most nodes."""
        if not amount or resource.startswith(HOST_PORT):
            return self.nodes
        if resource not in self._free:
            not_full = (
                names if self._emptied else names.difference(self._index.nodes_using[resource, offered])
                for offered, names in self.fleet.grouped(_offered, resource).items()
            )
            self._free[resource] = [name for names in not_full for name in names if name in self.nodes]
        return self._free[resource]

    def _commit(self, tenant: str, shape: Shape, taken: Mapping[str, int]) -> None:
        if not taken:
            return
        for node, count in taken.items():
            before = self.tenancy(node)
            amounts = shape.requests if count == 1 else {name: n * count for name, n in shape.requests.items()}
            held = total((before.tenants[tenant], amounts)) if tenant in before.tenants else amounts
            used = total((before.used, amounts)) if before.used else amounts
            self._changed[node] = NodeUsage({**before.tenants, tenant: held}, used, before.departing)
        earlier = self._seated.get(tenant, ())
        if earlier and earlier[-1][0].times(0) == shape.times(0):
            nodes, earlier = earlier[-1][1], earlier[:-1]
            taken = {**nodes, **{node: nodes.get(node, 0) + count for node, count in taken.items()}}
        self._seated[tenant], self._last_gate = (*earlier, (shape, taken)), None
        if shape.placement.rules.apart and shape.namespace:
            self._repellents = self._repellents.union(apart(shape))

    def _as_admitted(self, placement: Placement) -> Placement:
        presumed = self._presumed(placement.extended) if placement.extended else ()
        return dataclasses.replace(placement, tolerations=placement.tolerations + presumed) if presumed else placement

    def _repelling(self, shape: Shape) -> set[Peers]:
        seated = (term for term in self._repellents if self.census.picks([term], shape))
        return {*self.census.repelling(shape), *seated}

    def _new_gate(self, shape: Shape) -> Gate | None:
        repelling = self._repelling(shape) if self.census.anti_affinity_terms or self._repellents else ()
        if not (shape.namespace and (repelling or shape.placement.rules.peers)):
            return None
        return Gate(self.census, shape.placed(self._as_admitted(shape.placement)), repelling, self._where)

    def _where(self, question: Question) -> Where:
        """The pods that count for the question: those of the index that are still here, and those that were seated."""
        counted = self._still_here(question)
        for tenant, (shape, nodes) in ((t, seating) for t, seatings in self._seated.items() for seating in seatings):
            if self.census.counts(question, next(self._templates.resolve(shape)) if shape.pod_set else shape):
                counted[tenant] = Counter(counted[tenant]) + Counter(nodes) if tenant in counted else nodes
        return counted

    def _still_here(self, question: Question) -> dict[str, Mapping[str, int]]:
        # Terminating pods count for affinity, but not for spreading.
        lingering = self._as_now and question.kind != "skew"
        counted = {
            tenant: nodes
            for tenant, nodes in self.census.where(question).items()
            if lingering or not (tenant == LEAVING or tenant in self._gone)
        }
        for tenant, pod in self._dropped:
            if tenant in counted and self.census.counts(question, shape_of(pod)):
                counted[tenant] = Counter(counted[tenant]) - Counter([pod.node])
        if self._emptied and question.kind != "near":
            for tenant in counted.keys() - {NOBODY}:
                counted[tenant] = {node: count for node, count in counted[tenant].items() if node not in self.nodes}
        return counted


def _offered(node: Node, resource: str) -> int | Literal[False]:
    return node.allocatable.get(resource) or False


def _scarce(requests: Amounts) -> str:
    return min(requests, key=lambda name: "/" not in name, default="")
