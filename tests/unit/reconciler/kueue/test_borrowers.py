"""Who counts as a borrower, and the cases that generated clusters brought to light."""

import pytest

from backstop_reconciler.model.findings import Subject
from backstop_reconciler.model.stored import Recovery
from backstop_reconciler.status import doctor
from backstop_sandbox.objects import queue
from tests.support.planner.build import Cluster
from tests.support.planner.scenes import failed

WITHIN = {"preemption": {"reclaimWithinCohort": "Any", "withinClusterQueue": "LowerPriority"}}


def halves(research_quota):
    """A gang on n0 and n1. Each other node has an old and a young job of research, 32 GPUs in all."""
    cluster = Cluster(*queue("llm", 48 - research_quota), *queue("research", research_quota), nodes=6)
    cluster.job("gang", "llm", ["n0", "n1"])
    for index in range(2, 6):
        cluster.job(f"old{index}", "research", [f"n{index}"], gpus=4, age=900 + index)
        cluster.job(f"young{index}", "research", [f"n{index}"], gpus=4, age=10 + index)
    cluster.fail("n0", "gang-0")
    return cluster


@pytest.mark.parametrize(("quota", "parked"), [(16, ["old2", "young2"]), (27, ["old2", "young2"]), (28, [])])
def test_any_job_may_go_while_its_queue_still_borrows(quota, parked):
    cluster = halves(quota)
    cluster.step()
    assert cluster.stopped == ["gang", *parked]


def test_of_equal_plans_the_one_that_leaves_its_queue_at_nominal_is_chosen():
    cluster = Cluster(*queue("own", 18, cpu=0), *queue("barely", 6), *queue("plenty", 0), nodes=3)
    cluster.job("gang", "own", ["n0"])
    cluster.job("a", "barely", ["n1"], priority=0)
    cluster.job("b", "plenty", ["n2"], priority=5)
    cluster.fail("n0", "gang-0")
    cluster.step()
    assert cluster.stopped == ["b", "gang"]


def test_a_queue_that_borrows_only_cpu_is_no_borrower():
    cluster = Cluster(*queue("own", 8, cpu=0), *queue("other", 8, cpu=0), *queue("pool", 0), nodes=2)
    cluster.job("gang", "own", ["n0"])
    cluster.job("other", "other", ["n1"])
    cluster.fail("n0", "gang-0")
    cluster.step()
    assert cluster.stopped == ["gang"]


@pytest.mark.parametrize(("policy", "parked"), [(WITHIN, ["low1", "low2"]), ({}, [])])
def test_its_own_queues_borrowers_go_if_the_policy_within_the_queue_allows(policy, parked):
    cluster = Cluster(*queue("own", 8, **policy), *queue("idle", 16), nodes=3)
    cluster.job("gang", "own", ["n0"], priority=1)
    for name, node, age in (("low1", "n1", 1), ("low2", "n1", 3), ("low3", "n2", 2), ("low4", "n2", 4)):
        cluster.job(name, "own", [node], gpus=4, age=age)
    cluster.edit("low4", ignored=True)
    cluster.fail("n0", "gang-0")
    cluster.step()
    assert cluster.stopped == ["gang", *parked]


def test_a_small_borrower_is_parked_where_kueue_would_preempt_a_large_one():
    cluster = Cluster(*queue("own", 40), *queue("lend", 0), nodes=5)
    cluster.job("gang", "own", ["n0"])
    cluster.job("large", "lend", ["n1", "n2", "n3"], age=1)
    cluster.job("small", "lend", ["n4"], age=99)
    cluster.fail("n0", "gang-0")
    cluster.step()
    assert cluster.stopped == ["gang", "small"]
    assert "more than is needed" in cluster.told("gang")["Requeued"]


def test_a_hold_never_makes_a_recovered_job_a_borrower():
    cluster = Cluster(*queue("a", 16), *queue("b", 8), *queue("idle", 8), nodes=4)
    cluster.job("first", "b", ["n2"])
    cluster.job("second", "a", ["n0", "n3"])
    cluster.fail("n2", "first-0")
    cluster.step()
    cluster.evict("first")
    cluster.step()
    cluster.admit("first", ["n1"], at=cluster.now + 1)
    cluster.step(9)
    cluster.fail("n3", "second-1")
    assert [route.forecast.victims for route in cluster.step().routes.values()] == [()]
    assert cluster.held == {"idle": 8, "a": 8}


def large_and_small(**settings):
    cluster = Cluster(*queue("own", 40), *queue("lend", 0), nodes=5, **settings)
    cluster.job("large", "own", ["n0"], age=200)
    cluster.job("small", "own", ["n1"], gpus=2)
    cluster.job("borrower", "lend", ["n4"], gpus=4)
    cluster.fail("n0", "large-0")
    cluster.fail("n1", "small-0")
    return cluster


def test_a_job_that_cannot_be_stopped_holds_up_another_only_for_a_while():
    cluster = large_and_small()
    assert [route.waits_its_turn for route in cluster.plan().routes.values()] == [False, True]
    cluster.now += 121
    assert [route.waits_its_turn for route in cluster.plan().routes.values()] == [False, False]


def test_observe_mode_tells_of_both():
    cluster = large_and_small(mode="observe")
    cluster.step()
    assert [list(cluster.told(name)) for name in ("large", "small")] == [["WouldRequeue"]] * 2


def test_a_small_pod_stops_at_once_but_starts_only_once_the_large_one_has_its_node():
    cluster = large_and_small()
    cluster.step()
    cluster.evict_stopped()
    cluster.step()
    assert (cluster.inactive, cluster.earmarks) == (["small"], ["small"])
    cluster.admit("large", ["n2"], at=cluster.now + 1)
    cluster.step(1)
    assert (cluster.inactive, cluster.earmarks) == ([], [])


def test_a_job_for_which_no_quota_can_be_kept_is_not_stopped_before_its_turn():
    cluster = Cluster(*queue("own", 32), *queue("lend", 0), recovery={"parkBorrowers": False})
    cluster.job("large", "own", ["n0"], age=200)
    cluster.job("small", "own", ["n1"], gpus=2)
    cluster.job("b1", "lend", ["n2"])
    cluster.job("b2", "lend", ["n3"])
    cluster.fail("n0", "large-0")
    cluster.fail("n1", "small-0")
    cluster.step()
    assert (cluster.stopped, list(cluster.told("small"))) == (["large"], ["WaitingItsTurn"])


def test_a_borrower_that_has_recovered_still_gives_way_to_a_stranded_guaranteed_job():
    cluster = Cluster(*queue("own", 16), *queue("lend", 0), nodes=2)
    cluster.job("borrower", "lend", ["n1"], recovery=Recovery(1, "done", nodes=("n0",), outcome="Recovered"))
    cluster.job("stranded", "own", [""])
    cluster.fail("n0")
    assert [victim.uid for victim in cluster.step().routes["stranded"].forecast.victims] == ["borrower"]


@pytest.mark.parametrize(("team", "inactive"), [("ml", ["gang", "young"]), ("web", ["gang"])])
def test_recovery_and_the_doctor_agree_on_a_namespace_selector(team, inactive):
    selector = {"matchLabels": {"team": "ml"}}
    cluster = failed(*queue("own", 32, cpu=0, namespaceSelector=selector), *queue("lend", 0))
    cluster.index.surroundings.namespaces = {"default": {"team": team}}
    cluster.job("next", "own", 1)
    [waiting] = doctor.examine(Subject(cluster.take()), cluster.settings, cluster.now).pending
    cluster.step()
    assert cluster.stopped == inactive
    assert ("namespaceSelector" in waiting.reasons[0]) == (team == "web")
