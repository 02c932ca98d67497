"""How large holds are, and where they go."""

import pytest

from backstop_core import names
from backstop_core.faults import HealthRecord, Inventory
from backstop_reconciler.model import actions
from backstop_sandbox.objects import cohort, flavor, group, queue
from tests.support.planner.build import GPU, Cluster
from tests.support.planner.scenes import QUEUES, failed


def held(*items, nodes=4, **settings):
    cluster = Cluster(*items, nodes=nodes, **settings)
    cluster.fail("n0")
    cluster.step()
    return cluster


class TestHolds:
    @pytest.mark.parametrize(("quota", "amount"), [(24, 0), (27, 3), (32, 8), (40, 8)])
    def test_spare_hardware_absorbs_a_loss_first(self, quota, amount):
        assert sum(held(*queue("own", quota)).held.values()) == amount

    def test_a_gpu_that_is_missing_from_capacity_is_still_lost(self):
        cluster = Cluster(*QUEUES)
        cluster.fail("n0")
        record = HealthRecord(1, faults=cluster.nodes["n0"].record.faults, inventory=Inventory(resources={GPU: 8}))
        cluster.node("n0", record=record, capacity={GPU: 7}, allocatable={GPU: 7})
        cluster.step()
        assert cluster.held == {"own": 8}

    def test_a_queue_named_as_spare_comes_first(self):
        assert held(*queue("a", 26), *queue("z", 6), recovery={"spareQueues": ["z"]}).held == {"z": 6, "a": 2}

    def test_autoscaled_flavors_and_ignored_nodes_get_none(self):
        assert held(*QUEUES, recovery={"autoscaledFlavors": ["gpu"]}).held == {}
        cluster = failed()
        cluster.node("n0", labels={"pool": "gpu", names.IGNORE_LABEL: "true"})
        assert cluster.step().actions == []

    def test_two_flavors_on_the_same_nodes_hold_each_gpu_once(self):
        other = queue("other", 0, resourceGroups=[group({"cpu": 9, GPU: 16}, "twin")])
        assert sum(held(flavor("twin"), *queue("own", 16), *other).held.values()) == 8

    def test_the_roots_own_quota_is_held_through_our_queue_which_goes_later(self):
        cluster = held(cohort("all", 32), *queue("own", 0))
        [ours] = [found for found in cluster.kueue.queues if found.ours]
        assert (cluster.held, ours.cohort) == ({ours.name: 8}, "all")
        cluster.repair("n0")
        for after, remains in ((0, True), (0, True), (59, True), (1, False)):
            cluster.step(after)
            assert (ours in cluster.kueue.queues) == remains

    def test_a_hold_moves_when_its_queue_wants_the_quota_and_anothers_is_idle(self):
        cluster = held(*queue("a", 16), *queue("b", 16))
        assert cluster.held == {"a": 4, "b": 4}
        cluster.job("wish", "a", 2)
        assert [type(action) for action in cluster.step().actions] == [actions.AddHold, actions.Delete]
        assert cluster.held == {"b": 8}
        cluster.job("rival", "b", 2)
        assert cluster.step().actions == []

    def test_a_hold_never_puts_another_queue_above_its_nominal_quota(self):
        cluster = Cluster(*queue("own", 16), *queue("other", 16))
        cluster.job("gang", "own", ["n0", "n1"])
        cluster.job("healthy", "other", ["n2", "n3"], gpus=7)
        cluster.fail("n0", "gang-0")
        cluster.step()
        assert cluster.held == {"other": 2, "own": 6}

    def test_a_hold_shrinks_in_place(self):
        cluster = held(*QUEUES)
        cluster.node("extra", gpus=2)
        assert [type(action) for action in cluster.step().actions] == [actions.ShrinkHold]
        assert cluster.held == {"own": 6}

    def test_an_undone_admission_is_repaired(self):
        cluster = held(*QUEUES)
        cluster.edit(next(iter(cluster.workloads)), queue="")
        assert [type(action) for action in cluster.step().actions] == [actions.AdmitHold]

    def test_an_evicted_hold_goes_at_once_and_returns_with_backoff(self):
        cluster = held(*QUEUES)
        for wait in (1, 2, 4):
            cluster.edit(next(iter(cluster.workloads)), evicted_at=cluster.now)
            cluster.step()
            cluster.step(wait - 0.5)
            assert cluster.held == {}
            cluster.step(0.5)
            assert cluster.held == {"own": 8}
