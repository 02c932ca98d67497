"""No healthy pod is taken down against a disruption budget."""

import pytest

from backstop_reconciler.model.kubernetes import PodLossPolicy
from backstop_sandbox.objects import queue
from tests.support.planner.build import Cluster
from tests.support.planner.scenes import CPU_BORROWER, QUEUES, failed, mendable

DEADLINE = 121


@pytest.mark.parametrize(("at_least", "stopped"), [(0, ["gang"]), (1, []), (2, [])])
def test_a_job_is_not_requeued_against_its_budget(at_least, stopped):
    cluster = failed()
    cluster.budget("gang", at_least=at_least)
    cluster.step()
    assert cluster.stopped == stopped
    assert stopped or "PodDisruptionBudget default/gang forbids" in cluster.told("gang")["BlockedByBudget"]


def test_a_budget_that_covers_only_broken_pods_stops_no_requeue():
    cluster = failed()
    cluster.fail("n1", "gang-1")
    cluster.budget("gang", at_least=2)
    cluster.step()
    assert "gang" in cluster.stopped


def test_a_replica_is_replaced_within_the_budget_and_the_other_outlasts_the_deadline():
    cluster = mendable(kind="StatefulSet")
    cluster.budget("gang", at_least=1)
    cluster.step()
    assert (cluster.terminating, cluster.stopped) == (["gang-0"], ["young"])
    cluster.step(DEADLINE)
    assert cluster.stopped == ["young"]
    assert "not placed within" in cluster.told("gang")["BlockedByBudget"]


def test_a_budget_that_blocks_the_broken_pod_is_reported_and_no_one_is_parked_meanwhile():
    cluster = mendable(kind="StatefulSet")
    cluster.budget("gang", at_least=2)
    cluster.step()
    assert "If it still does not at 1970-01-12T13:48:40Z" in cluster.told("gang")["WaitingForBudget"]
    cluster.step(DEADLINE)
    assert "has kept the broken pod from being evicted" in cluster.told("gang")["BlockedByBudget"]
    assert (cluster.terminating, cluster.stopped) == ([], [])
    cluster.budget("gang", at_least=1)
    cluster.step(1)
    assert (cluster.terminating, cluster.stopped) == (["gang-0"], ["young"])


def test_a_lone_replica_is_requeued_at_the_deadline():
    cluster = mendable()
    del cluster.pods["gang-1"]
    cluster.job("gang", "own", ["n0"], kind="StatefulSet")
    cluster.budget("gang", at_least=1)
    cluster.step()
    assert cluster.stopped == []
    cluster.step(DEADLINE)
    assert cluster.stopped == ["gang"]


@pytest.mark.parametrize(("policy", "evicted"), [("AlwaysAllow", ["gang-0"]), ("IfHealthyBudget", [])])
def test_a_broken_pod_that_is_not_ready_goes_as_the_budget_says(policy, evicted):
    cluster = mendable(kind="StatefulSet")
    cluster.edit_pod("gang-0", ready=False)
    cluster.budget("gang", at_least=3, allowed=0, unhealthyPodEvictionPolicy=policy)
    cluster.step()
    assert cluster.terminating == evicted


def test_a_group_that_its_controller_would_restart_whole_is_left_alone():
    cluster = mendable(kind="StatefulSet")
    cluster.edit("gang", owners=(cluster.owner("LeaderWorkerSet", "set", pod_loss=PodLossPolicy(restarts_group=True)),))
    cluster.budget("gang", at_least=1)
    cluster.step()
    assert (cluster.terminating, cluster.stopped) == ([], [])


@pytest.mark.parametrize("queues", [QUEUES, CPU_BORROWER], ids=["Kueue would preempt it", "we would park it"])
def test_a_borrower_with_a_budget_is_passed_over(queues):
    cluster = failed(*queues)
    cluster.budget("young", at_least=1)
    cluster.step()
    assert cluster.stopped == ["gang", "old"]


def replicas_and_two_faults(together):
    """Three borrowers share a budget that can spare one, and an older one has none. Two nodes of the owner's fail."""
    cluster = Cluster(*queue("own", 48, cpu=0), *queue("lend", 0), nodes=6)
    cluster.job("batch", "lend", ["n5"])
    for name, nodes in {"gang": ["n0", "n1"]}.items() if together else {"a": ["n0"], "b": ["n1"]}.items():
        cluster.job(name, "own", nodes)
    for number in (2, 3, 4):
        cluster.job(f"web{number}", "lend", [f"n{number}"], age=number)
    cluster.budget("web2", "web3", "web4", at_least=2)
    return cluster


def test_borrowers_that_share_a_budget_are_not_parked_together():
    cluster = replicas_and_two_faults(together=True)
    cluster.fail("n0", "gang-0")
    cluster.fail("n1", "gang-1")
    cluster.step()
    assert cluster.stopped == ["batch", "gang", "web2"]


@pytest.mark.parametrize("at_once", [True, False])
def test_nor_for_two_jobs_before_the_budgets_status_has_caught_up(at_once):
    cluster = replicas_and_two_faults(together=False)
    cluster.fail("n0", "a-0")
    if not at_once:
        cluster.step()
    cluster.fail("n1", "b-0")
    cluster.step()
    assert [name for name in cluster.stopped if name not in ("a", "b")] == ["batch", "web2"]


@pytest.mark.parametrize("groups", [False, True], ids=["jobs with no room for one pod", "groups that restart whole"])
def test_two_broken_jobs_do_not_both_spend_the_budget_that_they_share(groups):
    cluster = Cluster(*queue("own", 32), *queue("lend", 16), nodes=6)
    for name, nodes in (("a", ["n0", "n1"]), ("b", ["n2", "n3"])):
        cluster.job(name, "own", nodes, kind="StatefulSet" if groups else "Job")
        if groups:
            cluster.edit(
                name, owners=(cluster.owner("LeaderWorkerSet", "set", pod_loss=PodLossPolicy(restarts_group=True)),)
            )
        else:
            cluster.owner("Job", name, restart="pod", pod_loss=PodLossPolicy(free=True))
            cluster.job(f"other-{name}", "lend", ["n4" if name == "a" else "n5"])
        cluster.fail(nodes[0], f"{name}-0")
    cluster.budget("a", "b", at_least=1)
    cluster.step()
    assert len(cluster.terminating if groups else cluster.stopped) == 1
