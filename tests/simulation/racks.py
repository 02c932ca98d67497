"""Seeded NVLink racks with one gang, and a brute-force oracle for them. It shares no code with the planner."""

import itertools
import random
from collections import Counter
from typing import NamedTuple

from tests.simulation import judging

NODE_GPUS, MOST_BORROWERS = 4, 10
TIES = ("topology", "slices", "affinity")


class Tenant(NamedTuple):
    name: str
    nodes: tuple[str, ...]
    gpus: int = NODE_GPUS
    """On each of them."""
    borrows: bool = True


class Racks(NamedTuple):
    seed: int
    rack_of: dict[str, str]
    tie: str
    """One of TIES. With slices the gang has two, and each stays in one rack."""
    has_channels: bool
    gang: tuple[str, ...]
    others: tuple[Tenant, ...]
    failure: str
    """"one" of the gang's nodes, "two" of them, or its "rack"."""

    @property
    def nodes(self):
        return len(self.rack_of)

    @property
    def together(self):
        """How many of the gang's pods must share a rack."""
        return len(self.gang) // (2 if self.tie == "slices" else 1)

    def failed(self):
        if self.failure == "rack":
            return [node for node, rack in self.rack_of.items() if rack == self.rack_of[self.gang[0]]]
        return list(self.gang[: 1 if self.failure == "one" else 2])


def draw(seed):
    chance = random.Random(f"racks {seed}")
    sizes = [chance.randint(3, 5) for _ in range(chance.choice([2, 2, 3]))]
    numbers, tie = itertools.count(), chance.choice(TIES)
    racks = [[f"gpu-{next(numbers)}" for _ in range(size)] for size in sizes]
    homes = racks[: 2 if tie == "slices" else 1]
    together = max(2, min(map(len, homes)) - chance.choice([0, 1, 1, 2]))
    gang = tuple(node for rack in homes for node in rack[:together])
    rack_of = {node: f"r{number}" for number, rack in enumerate(racks) for node in rack}
    others = _tenants([node for node in rack_of if node not in gang], chance)
    return Racks(seed, rack_of, tie, chance.random() < 0.5, gang, others, chance.choice(["one", "one", "two", "rack"]))


def _tenants(nodes, chance):
    found, nodes = [], chance.sample(nodes, len(nodes))
    while nodes:
        kind, name = chance.choice(["idle", "owner", "wide", "halves", "small", *["whole"] * 4]), f"j{len(found)}"
        taken = tuple(nodes.pop() for _ in range(min(len(nodes), 2 if kind == "wide" else 1)))
        if kind == "owner" or sum(tenant.borrows for tenant in found) >= MOST_BORROWERS - 1:
            found.append(Tenant(name, taken, borrows=False))
        elif kind == "halves":
            found += [Tenant(f"{name}{half}", taken, 2) for half in "ab"]
        elif kind != "idle":
            found.append(Tenant(name, taken, 1 if kind == "small" else NODE_GPUS))
    return tuple(found)


def has_room(racks, evicted):
    """Whether the gang surely fits once these jobs have gone. A job on a failed node is taken to stay."""
    taken = {node for tenant in racks.others if tenant.name not in evicted for node in tenant.nodes}
    free = Counter(rack for node, rack in racks.rack_of.items() if node not in taken and node not in racks.failed())
    if racks.tie == "affinity":
        # The scheduler may put the first pod on any free node, and the others must follow it.
        return bool(free) and min(free.values()) >= racks.together
    return sum(count // racks.together for count in free.values()) * racks.together >= len(racks.gang)


def cost(racks, evicted):
    return sum(tenant.gpus * len(tenant.nodes) for tenant in racks.others if tenant.name in evicted)


def judge(racks, is_back, evicted):
    """`evicted` are the jobs that were stopped for the gang. Those that the fault itself hit cost nothing."""
    hit = {tenant.name for tenant in racks.others if not set(racks.failed()).isdisjoint(tenant.nodes)}
    borrowers = [tenant.name for tenant in racks.others if tenant.borrows and tenant.name not in hit]
    subsets = (set(some) for size in range(len(borrowers) + 1) for some in itertools.combinations(borrowers, size))
    # A job that was hit leaves its other nodes too, but may be back on them first.
    costs = [cost(racks, some) for some in subsets if has_room(racks, some) and has_room(racks, some | hit)]
    evicted, tally = set(evicted) - hit, Counter()
    tally["sure room: came back" if is_back else judging.MISSED] += bool(costs)
    tally["no sure room"] += not costs
    is_in_vain = not (is_back and (has_room(racks, evicted) or has_room(racks, evicted | hit)))
    tally[judging.IN_VAIN] += bool(evicted) and (is_in_vain or not evicted.issubset(borrowers))
    if costs and is_back:
        excess = cost(racks, evicted) - min(costs)
        tally["cost no more than the oracle's"] += excess <= 0
        tally[judging.TOO_COSTLY] += excess > NODE_GPUS * len(racks.failed())
    return +tally
