"""How much work a plan takes, counted and not timed, and what it remembers of searches that failed."""

import sys

import pytest

from backstop_reconciler.model.decisions import Way
from backstop_reconciler.model.kubernetes import Taint
from backstop_reconciler.schedulers.kueue.parking import candidates, failed_searches, search
from backstop_sandbox.objects import flavor, group, queue
from tests.support.planner import crowds
from tests.support.planner.build import GPU, Cluster

NODES = failed_searches.SMALL_CLUSTER + 6


def calls(cluster, by_line=False):
    """How many Python functions one plan calls, or how many lines it runs."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += 1
        return note if by_line else None

    assert cluster.take().node_index
    before = sys.gettrace()
    sys.settrace(note)
    try:
        cluster.plan()
    finally:
        sys.settrace(before)
    return count


@pytest.fixture
def searched(monkeypatch):
    """The claimants for which nodes were really searched."""
    found, run = [], search._Greedy.run
    monkeypatch.setattr(search._Greedy, "run", lambda self: found.append(self.trial.claimant.uid) or run(self))
    return found


def ways(cluster):
    return {uid: route.way for uid, route in cluster.plan().routes.items()}


def victims(cluster, uid="gang"):
    return sorted(victim.uid for victim in cluster.plan().routes[uid].forecast.victims)


def pinned(jobs, nodes=NODES):
    return crowds.fail(crowds.many_jobs(nodes, jobs, pinned=True), jobs)


@pytest.mark.parametrize("cpu", [True, False], ids=["reclaiming", "parking"])
def test_one_failure_costs_no_more_work_among_more_nodes(cpu):
    def lines(nodes):
        cluster = crowds.fail(crowds.one_gang(nodes, 2, cpu=cpu), 1)
        for name in cluster.nodes:
            cluster.node(name, taints=(*cluster.nodes[name].taints, Taint(GPU)))
        assert cluster.plan().routes["gang"].has_room
        cluster.node("n9", cordoned=True)
        return calls(cluster, by_line=True)

    # A single pass over the nodes would run a line for each.
    assert lines(NODES + 400) - lines(NODES) < 400


@pytest.mark.parametrize("build", [crowds.one_gang, crowds.many_jobs])
def test_eight_times_the_failed_nodes_cost_at_most_twelve_times_the_work(build):
    cluster = build(100, 32)
    few = calls(crowds.fail(cluster, 3))
    assert few < calls(crowds.fail(cluster, 24)) <= 12 * few
    assert sum(len(route.forecast.victims) for route in cluster.plan().routes.values()) == 8 * 24


@pytest.mark.parametrize("borrower_pods", [1, 16])
def test_no_borrower_in_a_large_plan_is_needless(borrower_pods):
    cluster = crowds.fail(crowds.one_gang(NODES, 24, borrower_pods), 20)
    gone = set(victims(cluster))
    tenants = [set(cluster.index.node_usage[f"n{index}"].tenants) for index in range(24, NODES)]
    assert sum(there <= gone for there in tenants) >= 20
    assert all(sum(there <= gone - {uid} for there in tenants) < 20 for uid in gone)


def test_a_borrower_that_only_seems_needless_still_goes(monkeypatch):
    cluster = Cluster(*queue("own", 32, cpu=0), *queue("lend", 0), nodes=3)
    cluster.job("gang", "own", ["n0"])
    for name, node in (("a", "n1"), ("b", "n1"), ("c", "n2"), ("d", "n2")):
        cluster.job(name, "lend", [node], gpus=4)
    cluster.fail("n0", "gang-0")
    trimmed, everyone = candidates.Trial.trimmed, [cluster.workloads[name] for name in "abcd"]
    monkeypatch.setattr(candidates.Trial, "trimmed", lambda self, group: trimmed(self, everyone))
    monkeypatch.setattr(candidates.Trial, "_seem_needless", lambda self, group, among: list(among))
    assert victims(cluster) == ["a", "b"]


def test_choosing_a_flavor_does_not_weigh_every_borrower():
    def cluster_of(nodes):
        quotas = group({"cpu": 64 * nodes, GPU: 8 * nodes})
        quotas["flavors"] += group({"cpu": 1, GPU: 1}, "other")["flavors"]
        own = queue("own", 0, resourceGroups=[quotas])
        cluster = Cluster(flavor("other", nodeLabels={"pool": "other"}), *own, *queue("lend", 0, cpu=999), nodes=nodes)
        cluster.job("gang", "own", ["n0"])
        crowds.lend(cluster, range(1, nodes))
        return crowds.fail(cluster, 1)

    small, large = cluster_of(20), cluster_of(60)
    assert calls(large) < 1.5 * calls(small)
    assert len(victims(large)) == 8


class TestFailedSearches:
    def test_like_jobs_share_one_and_later_plans_remember_it_while_pods_change(self, searched):
        cluster = pinned(5)
        first = ways(cluster)
        assert (set(first.values()), searched) == ({Way.STAY_INACTIVE}, ["job0"])
        for index in range(3):
            [pod] = cluster.index.pods_of[f"b{index}"]
            cluster.evict(f"b{index}")
            cluster.job(f"new{index}", "lend", [pod.node], gpus=1)
            cluster.now += 1
            assert ways(cluster) == first
        assert searched == ["job0"]

    def test_a_smaller_job_still_gets_its_own(self):
        cluster = pinned(2)
        cluster.job("job1", "own", ["n1"], gpus=7)
        cluster.now += 200
        assert ways(cluster) == {"job0": Way.STAY_INACTIVE, "job1": Way.PARK}

    def test_the_jobs_ahead_of_one_that_failed_keep_their_room(self):
        cluster = pinned(4)
        cluster.evict("pin10")
        cluster.evict("pin11")
        expected = {"job0": Way.PARK, "job1": Way.PARK, "job2": Way.STAY_INACTIVE, "job3": Way.STAY_INACTIVE}
        assert [ways(cluster), ways(cluster)] == [expected] * 2

    @pytest.mark.parametrize(
        ("nodes", "late"), [(NODES, failed_searches.REMEMBERED_SECONDS), (failed_searches.SMALL_CLUSTER, 0)]
    )
    def test_a_node_that_can_now_be_cleared_is_found_soon(self, nodes, late):
        cluster = pinned(1, nodes)
        assert ways(cluster) == {"job0": Way.STAY_INACTIVE}
        cluster.evict("pin10")
        cluster.now += late
        assert ways(cluster) == {"job0": Way.PARK}

    def test_a_new_fault_is_searched_for_at_once(self):
        cluster = crowds.fail(crowds.many_jobs(NODES, 2, pinned=True), 1)
        cluster.plan()
        cluster.evict("pin10")
        assert ways(crowds.fail(cluster, 2))["job0"] == Way.PARK

    def test_so_is_everything_after_the_clock_is_set_back(self):
        cluster = pinned(1)
        cluster.now += 60
        cluster.plan()
        cluster.evict("pin10")
        cluster.now -= 30
        assert ways(cluster) == {"job0": Way.PARK}

    def test_a_lack_of_quota_in_one_queue_says_nothing_of_another(self):
        capped = queue("capped", 8, cpu={"nominalQuota": 1, "borrowingLimit": 1})
        cluster = crowds.many_jobs(NODES, 2)
        more = Cluster(*capped, nodes=0).kueue
        cluster.edit_kueue(
            queues=[*cluster.kueue.queues, *more.queues],
            local_queues=[*cluster.kueue.local_queues, *more.local_queues],
        )
        cluster.job("job0", "capped", ["n0"], age=200)
        cluster.job("cpus", "capped", ["n9"], gpus=0, pod={"cpu": 2})
        assert ways(crowds.fail(cluster, 2)) == {"job0": Way.WAIT_IN_QUEUE, "job1": Way.PARK}

    def test_only_so_many_are_kept(self, monkeypatch):
        monkeypatch.setattr(failed_searches, "REMEMBERED_SEARCHES", 2)
        cluster = crowds.many_jobs(NODES, 4, pinned=True)
        for count in range(1, 5):
            crowds.fail(cluster, count).plan()
        assert len(cluster.snapshot.memo["failed searches"]) == 2
