"""Who is parked, and for how long."""

import pytest

from backstop_sandbox.objects import cohort, queue
from tests.support.planner.build import NOW, Cluster
from tests.support.planner.scenes import CPU_BORROWER, DEACTIVATING, QUEUES, failed


class TestParking:
    @pytest.mark.parametrize(
        ("n2", "n3", "parked"),
        [
            ({"on": ["n2", "n4"], "priority": 0}, {"on": ["n3"], "priority": 9}, "b"),
            ({"on": ["n2"], "priority": 0, "age": 99}, {"on": ["n3"], "priority": 9, "age": 1}, "a"),
            ({"on": ["n2"], "age": 99}, {"on": ["n3"], "age": 1}, "b"),
        ],
        ids=["fewest GPUs", "then lowest priority", "then least running time"],
    )
    def test_the_cheapest_go(self, n2, n3, parked):
        nodes = 3 + len(n2["on"])
        cluster = Cluster(
            *queue("own", 8 * nodes, cpu=0), *queue("lend", 0, cpu=0), cohort("all", cpu=nodes), nodes=nodes
        )
        cluster.job("gang", "own", ["n0", "n1"])
        cluster.job("a", "lend", **n2)
        cluster.job("b", "lend", **n3)
        cluster.fail("n0", "gang-0")
        cluster.step()
        assert cluster.stopped == [parked, "gang"]

    def test_the_earmark_lasts_until_all_have_left_and_parking_until_the_gang_is_placed(self):
        cluster = failed(*CPU_BORROWER, recovery=DEACTIVATING)
        assert [type(a).__name__ for a in cluster.step().actions] == ["AddHold", "AddHold", "Advance", "Advance"]
        cluster.evict("gang")
        cluster.evict("young", release=False)
        assert cluster.step().actions == []
        cluster.evict("young")
        assert [type(a).__name__ for a in cluster.step().actions] == ["Delete", "Advance"]
        cluster.admit("gang", ["n1", ""])
        cluster.step()
        assert cluster.stopped == ["young"]
        cluster.edit_pod("gang-1", node="n3", unschedulable_since=None)
        cluster.step()
        assert (cluster.stopped, cluster.earmarks) == ([], [])

    def test_a_wrong_forecast_is_mended(self):
        cluster = Cluster(*QUEUES)
        cluster.job("gang", "own", ["n0", "n1"])
        for name, node, age in (("a1", "n2", 4), ("a2", "n2", 3), ("b1", "n3", 2), ("b2", "n3", 1)):
            cluster.job(name, "lend", [node], gpus=4, age=age)
        cluster.fail("n0", "gang-0")
        cluster.step()
        cluster.evict("gang")
        cluster.step()
        for name in ("a2", "b2"):
            cluster.evict(name)
        cluster.admit("gang", ["n1", ""], at=NOW + 1)
        cluster.step(6)
        assert cluster.stopped == ["b1", "gang"]

    @pytest.mark.parametrize(
        ("queues", "settings"),
        [
            (CPU_BORROWER, {"recovery": {"parkBorrowers": False}}),
            ((*queue("own", 32, cpu=0, reclaim="LowerPriority"), *queue("lend", 0)), {}),
            ((*queue("own", 16, cpu=0), *queue("lend", 16)), {}),
        ],
        ids=["switched off", "the policy forbids it", "they are not borrowers"],
    )
    def test_no_one_is_parked(self, queues, settings):
        cluster = failed(*queues, **settings)
        cluster.step()
        assert cluster.stopped == ["gang"]

    def test_no_one_is_parked_for_a_job_that_is_behind_another_in_a_strict_queue(self):
        cluster = failed(*queue("own", 32, cpu=0, queueingStrategy="StrictFIFO"), *queue("lend", 0))
        cluster.job("head", "own", 4, priority=9)
        cluster.step()
        assert cluster.stopped == ["gang"]
        assert "behind default/head" in cluster.told("gang")["Requeued"]

    def test_a_borrower_that_would_not_survive_is_spared_where_another_will_do(self):
        cluster = failed()
        cluster.job("young", "lend", ["n3"], age=50, kind=None)
        cluster.step()
        assert cluster.stopped == ["gang", "old"]

    @pytest.mark.parametrize(("setting", "inactive"), [("wait", ["gang"]), ("requeue", [])])
    def test_rules_that_cannot_be_judged_take_the_cautious_path(self, setting, inactive):
        cluster = failed(recovery={"whenUnsure": setting})
        cluster.job("gang", "own", ["n0", "n1"], pod={"resourceClaims": [{"name": "imex"}]})
        cluster.step()
        cluster.evict("gang")
        cluster.step()
        assert cluster.stopped == inactive

    def test_the_only_room_goes_to_the_higher_priority(self):
        cluster = Cluster(*queue("own", 24), *queue("lend", 0), nodes=3)
        cluster.job("low", "own", ["n0"], age=200)
        cluster.job("high", "own", ["n1"], priority=5)
        cluster.job("borrower", "lend", ["n2"])
        cluster.fail("n0", "low-0")
        cluster.fail("n1", "high-0")
        for stopped in (["low"], ["high", "low"]):
            cluster.step()
            assert cluster.stopped == stopped
            cluster.evict_stopped()
        cluster.step()
        assert cluster.stopped == ["low"]
        cluster.evict("borrower")
        cluster.admit("high", ["n2"])
        cluster.step()
        assert cluster.stopped == []


class TestKueueDoesNotPreempt:
    @staticmethod
    def queued(**settings):
        cluster = failed(**settings)
        cluster.step()
        cluster.evict("gang")
        cluster.step()
        assert cluster.step(4).actions == []
        cluster.step(1)
        return cluster

    def test_the_borrower_is_parked_instead_and_once(self):
        cluster = self.queued()
        cluster.step(14)
        assert cluster.stopped == []
        cluster.step(1)
        assert cluster.stopped == ["gang", "young"]
        cluster.evict("young")
        for _ in range(3):
            cluster.step(20)
            assert cluster.stopped == ["young"]
        cluster.admit("gang", ["n1", "n3"])
        cluster.step()
        assert (cluster.stopped, cluster.workloads["gang"].recovery.outcome) == ([], "Recovered")

    def test_a_victim_that_is_slow_to_stop_stops_the_clock(self):
        cluster = self.queued()
        cluster.evict("young", release=False)
        cluster.step(60)
        assert (cluster.stopped, cluster.workloads["gang"].recovery.preemption_due) == ([], 0)

    def test_not_where_parking_is_off(self):
        cluster = self.queued(recovery={"parkBorrowers": False})
        assert cluster.step(60).actions == []
