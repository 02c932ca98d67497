"""Generated clusters through the planner, and checks of the oracle that judges them."""

from collections import Counter

import pytest

from backstop_reconciler.cluster import writes
from tests.simulation import exiting, judging, oracle, recipes, simulated, unkind
from tests.simulation.oracle import Job, State
from tests.simulation.recipes import Rule, Team

CLUSTERS, WITH_RULES, BATCH = 2000, 100, 100
ON_EVERY_CHANGE = 500


@pytest.mark.parametrize(
    "first", [pytest.param(n, marks=() if n < ON_EVERY_CHANGE else pytest.mark.long) for n in range(0, CLUSTERS, BATCH)]
)
def test_the_gang_comes_back_wherever_the_oracle_finds_room(first):
    tallies = {seed: simulated.run(recipes.draw(seed)) for seed in range(first, first + BATCH)}
    assert {seed: tally for seed, tally in tallies.items() if tally.keys() & set(judging.WRONG)} == {}
    total = sum(tallies.values(), Counter())
    assert total["sure room: back"] > 60
    assert total["no room: waits"] > 5


@pytest.mark.parametrize("seed", [2070, 2522, 5814, 6136, 6567, 6573, 6762, 7184, 8283, 9875, 11351, 700565])
def test_two_gangs_that_are_hard_to_bring_back_together(seed):
    assert simulated.run(recipes.draw(seed)).keys() & set(judging.WRONG) == set()


@pytest.mark.parametrize("seed", [834, 956, 3339, 700474])
def test_two_gangs_whose_rules_make_it_matter_which_nodes_each_gets(seed):
    assert simulated.run(recipes.draw(seed, rules=True)).keys() & set(judging.WRONG) == set()


@pytest.mark.parametrize("first", range(0, WITH_RULES, BATCH))
def test_also_with_placement_rules(first):
    tallies = {seed: simulated.run(recipes.draw(seed, rules=True)) for seed in range(first, first + BATCH)}
    assert {seed: tally for seed, tally in tallies.items() if tally.keys() & set(judging.WRONG)} == {}
    total = sum(tallies.values(), Counter())
    assert total["sure room: back"] > 60
    assert total["no room: waits"] > 10


@pytest.mark.parametrize("rules", [False, True], ids=["plain", "with rules"])
def test_also_with_jobs_that_have_a_pod_replaced(rules):
    tallies = {seed: simulated.run(recipes.draw(seed, rules, opting_in=True)) for seed in range(BATCH)}
    assert {seed: tally for seed, tally in tallies.items() if tally.keys() & set(judging.WRONG)} == {}
    assert sum(tallies.values(), Counter())["back with its healthy pods"] > 40


def test_also_with_ignored_and_protected_queues_and_observed_nodes():
    tallies = {seed: simulated.run(recipes.draw(seed, scoped=True)) for seed in range(2 * BATCH)}
    assert {seed: tally for seed, tally in tallies.items() if tally.keys() & set(judging.WRONG)} == {}
    total = sum(tallies.values(), Counter())
    assert min(total["sure room: back"], total["faults out of scope"]) > 50


@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.long) for n in range(BATCH, 700, BATCH))])
def test_also_however_nodes_fail_and_whatever_tenants_set(first):
    tallies = {seed: unkind.run(recipes.draw(seed, unkind=True)) for seed in range(first, first + BATCH)}
    assert {seed: tally for seed, tally in tallies.items() if tally.keys() & set(judging.WRONG)} == {}
    total = sum(tallies.values(), Counter())
    assert min(total[f"nodes that failed by: {how}"] for how in recipes.WAYS) > 10
    assert min(total["sure room: back"], total["pods that were abandoned"]) > 20
    # That is too rare to expect of every batch.
    assert first or total["incidents in which a setting changed who was evicted"]


def test_no_job_ends_or_shrinks_because_of_us():
    tallies = {seed: exiting.run(recipes.draw(seed, exiting=True)) for seed in range(2 * BATCH)}
    assert {seed: tally for seed, tally in tallies.items() if judging.ENDED in tally} == {}
    total = sum(tallies.values(), Counter())
    assert min(total[f"jobs moved whose pods exit with {code}"] for code in recipes.EXIT_CODES) > 20
    assert min(total["jobs that kept their healthy pods"], total["jobs left alone that would not survive"]) > 10
    assert total["borrowers that ended as a last resort"]


def test_the_judge_notices_a_pod_that_is_evicted_with_its_finalizer(monkeypatch):
    monkeypatch.setattr(writes, "_removal_steps", lambda action: [writes._removal(action, {})])
    assert any(judging.ENDED in exiting.run(recipes.draw(seed, exiting=True)) for seed in range(BATCH))


def test_a_gang_that_cannot_fit_on_empty_nodes_is_kept_from_preempting_later():
    simulation = simulated.Simulation(recipes.draw(14, rules=True))
    cluster = simulation.cluster
    for name in [name for name in cluster.nodes if simulation.zones[name] == "y"]:
        cluster.log_xid(name, *(pod for pod in cluster.pods_of("b0") if pod.node == name))
    for _ in range(3):
        cluster.now += 1
        cluster.step()
        cluster.run_controllers()
    assert not cluster.workloads["b0"].active


def state(*jobs, lender=0, reclaim="Any"):
    teams = {"own": Team("own", 32, reclaim, "Never"), "lend": Team("lend", lender, "Never", "Never")}
    return State(teams, ("n0", "n1"), jobs)


def borrower(name, size, *nodes, priority=0):
    return Job(name, "lend", priority, (name,), size, nodes)


GANG = Job("gang", "own", 1, ("a",), 8, ("lost",))
HALVES = [borrower(f"b{index}", 4, f"n{index % 2}") for index in range(4)]
PENDING = Job("pending", "own", 0, ("b",), 4, ("",))
ANSWERS = {
    "a free node": (state(borrower("b", 8, "n0")), 0, 0),
    "the cheaper node": (state(borrower("b", 8, "n0"), borrower("c", 2, "n1")), 2, 2),
    "a gang goes whole": (state(borrower("b", 3, "n0", "n1")), 6, 6),
    "a queue gives until it no longer borrows": (state(*HALVES, lender=11), 8, 8),
    "and no further": (state(*HALVES, lender=12), None, None),
    "the policy forbids it": (state(*HALVES, reclaim="Never"), None, None),
    "only lower priorities": (
        state(borrower("b", 2, "n0", priority=1), borrower("c", 8, "n1"), reclaim="LowerPriority"),
        8,
        8,
    ),
    "a Pending pod may take one node": (state(*HALVES, PENDING), 16, 8),
}


@pytest.mark.parametrize(("cluster", "sure", "possible"), ANSWERS.values(), ids=ANSWERS)
def test_the_oracle(cluster, sure, possible):
    assert (oracle.cheapest(cluster, [GANG], True), oracle.cheapest(cluster, [GANG], False)) == (sure, possible)


def zoned(*jobs):
    """Nodes lost and n0 are in zone x, and n1 and n2 in zone y."""
    return state(*jobs)._replace(healthy=("n0", "n1", "n2"), zones={"lost": "x", "n0": "x", "n1": "y", "n2": "y"})


FULL = [borrower("b0", 8, "n0"), borrower("b1", 1, "n1"), borrower("b2", 2, "n2")]
RULED = {
    "apart by host": (Rule("apart"), 4, zoned(borrower("b1", 5, "n1"), borrower("b2", 6, "n2")), 5, 5),
    "apart by zone": (Rule("apart", "zone"), 8, zoned(*FULL), 9, 9),
    "near": (Rule("near", "zone"), 8, zoned(*FULL), 3, 3),
    "near, and the first pod may go astray": (Rule("near", "zone"), 8, zoned(*FULL[1:]), None, 3),
    "spread": (Rule("spread"), 4, zoned(*FULL), 0, 0),
    "spread by zone": (Rule("spread", "zone"), 4, zoned(*FULL), 8, 8),
    "shunning": (Rule("shun", "zone", "lend"), 1, zoned(*FULL), 3, 3),
    "shunned": (Rule(), 8, zoned(FULL[0], FULL[1]._replace(rule=Rule("shun", "zone", "own"))), 1, 1),
    "a volume on the lost node": (Rule("volume", nodes=(0,)), 1, zoned(*FULL), None, None),
    "a volume that one more node can use": (Rule("volume", nodes=(0, 1)), 1, zoned(*FULL), 8, 8),
}


@pytest.mark.parametrize(("rule", "size", "cluster", "sure", "possible"), RULED.values(), ids=RULED)
def test_the_oracle_with_rules(rule, size, cluster, sure, possible):
    gangs = [GANG._replace(size=size, nodes=("lost", "lost"), rule=rule)]
    assert (oracle.cheapest(cluster, gangs, True), oracle.cheapest(cluster, gangs, False)) == (sure, possible)


@pytest.mark.parametrize(
    ("cluster", "stopped", "back", "breach"),
    [
        (state(*HALVES, GANG), [], set(), judging.MISSED),
        (state(*HALVES, GANG, lender=12), ["b0"], set(), judging.IN_VAIN),
        (state(borrower("b", 5, "n0", "lost"), GANG), ["b"], {"gang"}, judging.TOO_COSTLY),
    ],
)
def test_the_judge_notices_each_breach(cluster, stopped, back, breach):
    tally = judging.judge(judging.Incident(cluster, ("gang",), cluster, {"gang": stopped}, back))
    assert tally.keys() & set(judging.WRONG) == {breach}
