"""Seeded descriptions of ordinary clusters. This module and the oracle import nothing from the product."""

import random
from typing import NamedTuple

NODE_GPUS = 8


class Team(NamedTuple):
    name: str
    quota: int
    reclaim: str
    """Its reclaimWithinCohort."""
    within: str
    """Its withinClusterQueue."""


class Order(NamedTuple):
    """A job as it is submitted."""

    name: str
    team: str
    priority: int
    pods: int
    size: int
    """GPUs for each pod."""


class Recipe(NamedTuple):
    seed: int
    nodes: int
    teams: tuple[Team, ...]
    orders: tuple[Order, ...]
    """More than the quotas allow, so that the last are a backlog."""
    waves: tuple[int, ...]
    """How many nodes fail together, for each time that some do."""


def draw(seed):
    chance = random.Random(seed)
    nodes, names = chance.randint(4, 8), "abcde"[: chance.randint(2, 5)]
    total = NODE_GPUS * nodes + chance.choice([0, 0, 0, 0, -8, -4, 4, 8, 16])
    step = chance.choice([8, 8, 4, 1])
    cuts = sorted(step * chance.randint(0, total // step) for _ in names[1:])
    teams = tuple(
        Team(name, high - low, chance.choice(["Any"] * 6 + ["LowerPriority", "Never"]), chance.choice(WITHIN))
        for name, low, high in zip(names, [0, *cuts], [*cuts, total], strict=True)
    )
    # A team's appetite has nothing to do with its quota, so some lend and others borrow.
    appetites, orders = [chance.choice([1, 2, 4]) for _ in names], []
    sizes = chance.choice([(1, 2, 3, 4, 5, 6, 7, 8), (1, 2, 4, 4, 8, 8), (2, 4, 8, 8), (4, 8)])
    while sum(order.pods * order.size for order in orders) < 1.4 * total:
        [team], pods = chance.choices(names, appetites), chance.choice([1, 1, 1, 1, 2, 2, 3, 4])
        orders.append(Order(f"{team}{len(orders)}", team, chance.choice([0, 0, 1, 2]), pods, chance.choice(sizes)))
    return Recipe(seed, nodes, teams, tuple(orders), chance.choice([(1,), (1,), (2,), (1, 1)]))


WITHIN = ["Never", "LowerPriority"]
