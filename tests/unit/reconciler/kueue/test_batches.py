"""A burst of failures in one cohort does not hold up another cohort's recovery."""

import pytest

from backstop_reconciler.schedulers.kueue.recovery.batches import BEGUN_AT_ONCE, PUT_OFF_SECONDS
from backstop_sandbox.objects import queue
from tests.support.planner import crowds
from tests.support.planner.build import Cluster

BURST = 40


def burst(cluster):
    crowds.fail(cluster, BURST)
    return cluster


def begun(plan):
    return {uid for uid, decision in plan.decisions.items() if decision.announcement}


@pytest.fixture
def cluster():
    found = burst(crowds.beside_another_cohort(100, BURST))
    found.fail("x0", *(pod.name for pod in found.index.pods_on["x0"]))
    return found


def test_the_other_cohorts_job_is_in_the_first_plan_which_takes_only_a_part_of_the_burst(cluster):
    plan = cluster.plan()
    assert ("apart" in begun(plan), len(begun(plan)), len(plan.down)) == (True, BEGUN_AT_ONCE + 1, BURST + 1)


def test_the_next_plans_take_the_rest_and_make_room_for_all(cluster):
    seen = set()
    for _ in range(3):
        plan = cluster.step()
        seen |= begun(plan)
        assert all(route.has_room for route in plan.routes.values())
    assert len(seen) == BURST + 1


def test_no_job_is_put_off_for_long(cluster):
    cluster.now += PUT_OFF_SECONDS + 1
    assert len(begun(cluster.plan())) == BURST + 1


def test_with_one_cohort_a_burst_is_one_plan():
    assert len(begun(burst(crowds.many_jobs(100, BURST)).plan())) == BURST


def test_a_queue_that_borrows_only_for_its_broken_jobs_loses_no_healthy_one():
    cluster = Cluster(
        *queue("a", 8 * 12), *queue("b", 8 * 20), *queue("c", 8, cohort="c"), nodes=32, breaker={"nodes": 99}
    )
    for index in range(32):
        cluster.job(f"j{index}", "b" if index < 16 else "a", [f"n{index}"], age=100 - index)
    for index in (*range(16), *range(28, 32)):
        cluster.fail(f"n{index}", f"j{index}-0")
    assert [victim.uid for route in cluster.plan().routes.values() for victim in route.forecast.victims] == []
