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
    cpu: int = 999
    """Its CPU quota. Each pod asks for one, so with a small quota it borrows, and Kueue reclaims nothing for it."""
    ignored: str = ""
    """The kind of object above its jobs that has the ignore label."""
    protected: bool = False


class Rule(NamedTuple):
    """What a job's pods require of their nodes."""

    kind: str = ""
    """One of RULES, or nothing."""
    by: str = "host"
    """Or "zone"."""
    team: str = ""
    """For "shun": no pod of this team may share its domain."""
    nodes: tuple[int, ...] = ()
    """For "volume": the numbers of the nodes that can use it."""


class Order(NamedTuple):
    """A job as it is submitted."""

    name: str
    team: str
    priority: int
    pods: int
    size: int
    """GPUs for each pod."""
    rule: Rule = Rule()
    opts_in: bool = False
    """It asks that only its broken pod be replaced."""
    awaits_old_pods: bool = False
    """Its controller makes no successor for a pod that is still terminating."""
    setting: str = ""
    """One of SETTINGS, or nothing. It has that only while no fault hits the job itself."""
    kind: str = "Indexed"
    """One of JOB_KINDS."""
    rules: str = "none"
    """A key of FAILURE_RULES."""
    exit_code: int = 137
    """With which its pods end when they are told to stop."""
    grace: int = 0
    """The seconds that its pods take to end."""
    needs_deactivation: bool = False
    """An admission check has changed its pods, which only an eviction by Kueue itself undoes."""


class Way(NamedTuple):
    """How one node fails."""

    how: str = "xid"
    """One of WAYS."""
    unkillable: bool = False


class Work(NamedTuple):
    """Planned maintenance."""

    nodes: tuple[int, ...]
    has_deadline: bool
    crashes: bool
    """The reconciler dies after many of its writes."""


class Recipe(NamedTuple):
    seed: int
    nodes: int
    teams: tuple[Team, ...]
    orders: tuple[Order, ...]
    """More than the quotas allow, so that the last are a backlog."""
    waves: tuple[int, ...]
    """How many nodes fail together, for each time that some do."""
    zones: tuple[str, ...] = ()
    """One for each node, if any job has a rule."""
    observed: tuple[int, ...] = ()
    """The numbers of the nodes in observe mode."""
    mode: str = "enforce"
    """The setting. Nodes that differ from it have the label."""
    ways: tuple[Way, ...] = ()
    """For each node that fails, in turn. Any further one logs an Xid."""
    work: Work | None = None

    def settings(self):
        protected = [team.name for team in self.teams if team.protected]
        return {"mode": self.mode, "breaker": {"nodes": 99}, "recovery": {"protectedQueues": protected}}

    def mode_labels(self):
        """By node's number."""
        modes = ("observe" if number in self.observed else "enforce" for number in range(self.nodes))
        return {number: mode for number, mode in enumerate(modes) if mode != self.mode}


def draw(
    seed, rules=False, opting_in=False, scoped=False, unkind=False, exiting=False, hostile=False, maintenance=False
):
    """With `rules`, the same cluster gets zones, placement rules and queues that borrow CPU."""
    plain, chance = _plain(seed), random.Random(f"opting in {seed}")
    recipe = _with_rules(plain, random.Random(f"rules {seed}")) if rules else plain
    recipe = _with_scope(recipe, random.Random(f"scope {seed}")) if scoped else recipe
    recipe = _unkind(recipe, random.Random(f"unkind {seed}")) if unkind else recipe
    recipe = _exiting(recipe, random.Random(f"exiting {seed}")) if exiting else recipe
    recipe = _hostile(recipe, random.Random(f"hostile {seed}")) if hostile else recipe
    recipe = _with_work(recipe, random.Random(f"work {seed}")) if maintenance else recipe
    opting_in = opting_in or exiting
    return recipe._replace(orders=tuple(o._replace(opts_in=opting_in and chance.random() < 0.7) for o in recipe.orders))


def _unkind(recipe, chance):
    """Nodes fail in every way, pods may never end, and tenants protect their jobs."""
    share = chance.choice([0.3, 0.6, 1])
    orders = tuple(
        order._replace(
            awaits_old_pods=chance.random() < 0.5, setting=chance.choice(SETTINGS) * (chance.random() < share)
        )
        for order in recipe.orders
    )
    ways = tuple(Way(chance.choice(WAYS), chance.random() < 0.5) for _ in range(sum(recipe.waves)))
    return recipe._replace(orders=orders, ways=ways)


def _hostile(recipe, chance):
    """Pods take their time to end, and some jobs can be stopped only by deactivation, which has more writes."""
    orders = tuple(
        order._replace(grace=chance.choice(GRACES), needs_deactivation=chance.random() < 0.4) for order in recipe.orders
    )
    # Quota beyond the hardware would let the backlog in with no race at all.
    total, owned = NODE_GPUS * recipe.nodes, sum(team.quota for team in recipe.teams)
    largest = max(recipe.teams, key=lambda team: team.quota)
    teams = tuple(t._replace(quota=t.quota + total - owned) if t is largest else t for t in recipe.teams)
    return recipe._replace(teams=teams, orders=orders, waves=recipe.waves[:1])


def _with_work(recipe, chance):
    """Up to half of the nodes are due, and pods take their time to end."""
    orders = tuple(order._replace(grace=chance.choice(GRACES)) for order in recipe.orders)
    nodes = tuple(chance.sample(range(recipe.nodes), chance.choice([1, 1, 2, recipe.nodes // 2])))
    return recipe._replace(orders=orders, work=Work(nodes, chance.random() < 0.5, chance.random() < 0.3))


def _exiting(recipe, chance):
    """Jobs are of every kind and have failure rules, and their pods end with any exit code."""

    def drawn(order):
        kind, rules = chance.choice(JOB_KINDS), chance.choice(["none", "ignore", "ignore", *FAILURE_RULES])
        return order._replace(kind=kind, rules=rules, exit_code=chance.choice(EXIT_CODES))

    return recipe._replace(orders=tuple(map(drawn, recipe.orders)))


def _with_scope(recipe, chance):
    """All jobs are in one namespace, so its label is rare."""
    kinds = ["Namespace"] if chance.random() < 0.05 else [""] * 8 + ["LocalQueue", "ClusterQueue"]
    teams = tuple(team._replace(ignored=chance.choice(kinds), protected=chance.random() < 0.3) for team in recipe.teams)
    observed = tuple(sorted(chance.sample(range(recipe.nodes), chance.choice([0, 1, 2]))))
    return recipe._replace(teams=teams, observed=observed, mode=chance.choice(["enforce", "observe"]))


def _with_rules(recipe, chance):
    names, share = "xyz"[: chance.choice([2, 2, 3])], chance.choice([0.3, 0.6, 0.9])
    lender = chance.choice(recipe.teams)
    teams = tuple(t if t is lender else t._replace(cpu=chance.choice([999, 999, 2, 0])) for t in recipe.teams)

    def rule(order):
        kind = chance.choice(RULES if order.pods > 1 else ("shun", "volume", "apart"))
        by = chance.choice(["zone"] * 4 + ["host"] if kind == "near" else ["host", "host", "zone"])
        if kind == "volume":
            return Rule(kind, nodes=tuple(sorted(chance.sample(range(recipe.nodes), chance.randint(1, 4)))))
        return Rule(kind, by, chance.choice(teams).name if kind == "shun" else "")

    orders = tuple(order._replace(rule=rule(order)) if chance.random() < share else order for order in recipe.orders)
    return recipe._replace(teams=teams, orders=orders, zones=tuple(chance.choice(names) for _ in range(recipe.nodes)))


def _plain(seed):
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


WAYS = ("xid", "withdraw", "withdraw all", "plugin-down", "die")
SETTINGS = ("label", "budget", "FailJob")
GRACES = (0, 3, 3, 20)
EXIT_CODES = (0, 1, 137, 143)
JOB_KINDS = ("Indexed", "Indexed", "NonIndexed", "NonIndexed", "work queue", "work queue with a pod done")
_IGNORE = {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}
_ON_ERROR = {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [0]}}
FAILURE_RULES = {
    "none": [],
    "ignore": [_IGNORE],
    "ignore, then fail on any error": [_IGNORE, _ON_ERROR],
    "fail on any error": [_ON_ERROR],
    "fail on 1, then ignore": [{"action": "FailJob", "onExitCodes": {"operator": "In", "values": [1]}}, _IGNORE],
    "fail on 42, then ignore": [{"action": "FailJob", "onExitCodes": {"operator": "In", "values": [42]}}, _IGNORE],
    "fail on a disruption": [{**_IGNORE, "action": "FailJob"}],
}
WITHIN = ["Never", "LowerPriority"]
RULES = ("apart", "near", "spread", "spread over healthy nodes", "shun", "volume")
"""The first four are about the job's own pods. A spread has a skew of 1."""
