"""Who is affected by a fault, or by falling allocatable."""

import dataclasses

import pytest
from msgspec.structs import replace

from backstop_core.faults import Gpu, HealthRecord, Inventory
from backstop_reconciler.model import actions
from tests.support.planner.build import GPU, NOW, Cluster
from tests.support.planner.scenes import QUEUES, failed, standard, withdraw


class TestAffected:
    def test_the_requeue_waits_for_the_hold(self):
        plan = failed().plan()
        assert [type(a) for steps in plan.holds for a in steps] == [actions.AddHold]
        assert [type(a) for steps in plan.after_holds for a in steps] == [actions.Advance, actions.Evict]
        assert plan.steps == ()

    @pytest.mark.parametrize(
        "fault",
        [
            {"fenced": False},
            {"severity": "degraded", "closes_node": True},
            {"needs_grant": True},
            {"repair_evidence": "seen"},
        ],
        ids=["not fenced yet", "degraded", "not granted", "already repaired"],
    )
    def test_faults_that_move_no_job(self, fault):
        cluster = standard()
        cluster.fail("n0", "gang-0", **fault)
        cluster.step()
        assert cluster.stopped == []

    def test_a_namesake_that_came_later_is_not_the_holder(self):
        cluster = failed()
        cluster.edit_pod("gang-0", created=NOW + 5, bound_at=NOW + 5)
        cluster.step(10)
        assert cluster.stopped == []

    @pytest.mark.parametrize(("gpus", "crashed", "moved"), [(4, False, False), (4, True, True), (8, False, True)])
    @pytest.mark.parametrize("how", [{"certain": False}, {"named": False}])
    def test_a_possible_holder_moves_only_on_more_evidence(self, how, gpus, crashed, moved):
        cluster = Cluster(*QUEUES)
        cluster.job("job", "own", ["n0"], gpus=gpus)
        cluster.edit_pod("job-0", last_failure_at=NOW if crashed else None)
        cluster.fail("n0", "job-0", **how)
        cluster.step()
        assert list(cluster.told("job")) == ["Requeued" if moved else "PossiblyAffected"]

    def test_a_switch_spares_single_gpu_jobs(self):
        cluster = Cluster(*QUEUES)
        cluster.job("one", "own", ["n0"], gpus=1)
        cluster.job("two", "own", ["n0"], gpus=2)
        cluster.fail("n0", "one-0", "two-0", kind="switch", fabric=True)
        cluster.step()
        assert cluster.stopped == ["two"]

    def test_a_nic_moves_host_network_gangs_that_span_nodes(self):
        cluster = Cluster(*QUEUES)
        for name, on, host in (
            ("wide", ["n0", "n1"], True),
            ("local", ["n0", "n0"], True),
            ("overlay", ["n0", "n1"], False),
        ):
            cluster.job(name, "own", on, gpus=2)
            cluster.edit_pod(f"{name}-0", host_devices=host)
        cluster.fail("n0", kind="nic")
        cluster.step()
        assert cluster.stopped == ["wide"]

    def test_thousands_of_dead_pods_are_one_requeue(self):
        cluster = failed()
        for index in range(3000):
            dead = dataclasses.replace(
                cluster.pods["gang-0"], name=f"dead-{index}", uid=f"dead-{index}", state="failed"
            )
            cluster.pods[dead.name] = dead
        assert sum(isinstance(action, actions.Advance) for action in cluster.step().actions) == 1

    @pytest.mark.parametrize("replaced", [False, True])
    def test_a_killed_pod_counts_unless_a_healthy_one_has_replaced_it(self, replaced):
        cluster = Cluster(*QUEUES)
        cluster.job("gang", "own", ["n0", "n1"])
        if replaced:
            cluster.pods["new"] = dataclasses.replace(cluster.pods["gang-0"], name="new", uid="new", node="n2")
        cluster.edit_pod("gang-0", state="failed")
        cluster.fail("n0", "gang-0")
        cluster.step()
        assert cluster.stopped == ([] if replaced else ["gang"])

    def test_a_pod_that_was_replaced_long_ago_does_not_count_as_the_job_finishes(self):
        cluster = Cluster(*QUEUES)
        cluster.job("gang", "own", ["n0", "n1"])
        cluster.edit_pod("gang-0", state="failed", last_failure_at=NOW)
        cluster.pods["new"] = dataclasses.replace(
            cluster.pods["gang-1"], name="new", uid="new", node="n2", created=NOW + 9
        )
        cluster.fail("n0", "gang-0")
        for name in ("gang-1", "new"):
            cluster.edit_pod(name, state="succeeded")
            cluster.step(3600)
            assert cluster.stopped == []

    def test_a_recovered_job_is_not_requeued_for_the_old_fault(self):
        cluster = failed()
        dead = dataclasses.replace(cluster.pods["gang-0"], state="failed")
        cluster.step()
        cluster.evict("gang")
        cluster.step()
        cluster.evict("young")
        cluster.admit("gang", ["n1", "n3"])
        cluster.step()
        cluster.pods["gang-0"] = dead
        assert cluster.workloads["gang"].recovery.outcome == "Recovered"
        assert cluster.step(60).actions == []

    def test_a_job_that_the_fault_killed_is_reported(self):
        cluster = failed()
        cluster.edit_pod("gang-0", state="failed")
        cluster.edit("gang", finished="failed", queue="", usage={})
        cluster.step()
        assert (cluster.stopped, list(cluster.told("gang"))) == ([], ["KilledByFault"])

    def test_a_stranded_job_is_moved_only_after_a_while(self):
        cluster = standard()
        cluster.fail("n0")
        cluster.admit("gang", ["", "n1"])
        cluster.step(4)
        assert cluster.stopped == []
        cluster.step(1)
        assert cluster.stopped == ["gang"]

    def test_a_pod_that_no_lost_node_would_take_is_not_our_affair(self):
        cluster = standard()
        cluster.job("picky", "own", [""], pod={"nodeSelector": {"zone": "moon"}})
        cluster.fail("n0")
        cluster.step(60)
        assert (cluster.stopped, cluster.told("picky")) == ([], {})


class TestAllocatable:
    def test_a_plugin_restart_is_no_loss(self):
        cluster = Cluster(*QUEUES)
        for left in (0, 8, 0):
            withdraw(cluster, "n0", left)
            cluster.step()
            cluster.step(59)
            assert cluster.held == {}
        cluster.step(1)
        assert cluster.held == {"own": 8}

    def test_a_dead_plugin_moves_no_healthy_job_even_when_capacity_falls_too(self):
        cluster = Cluster(*QUEUES)
        cluster.job("job", "own", ["n0"], gpus=6)
        withdraw(cluster, "n0", 0)
        cluster.step()
        cluster.node("n0", capacity=cluster.nodes["n0"].allocatable)
        cluster.step(600)
        assert (cluster.stopped, cluster.held) == ([], {"own": 2})

    @pytest.mark.parametrize(("gpus", "moved"), [(7, []), (8, ["job"])])
    def test_trust_moves_only_a_job_that_must_hold_the_gpu(self, gpus, moved):
        cluster = Cluster(*QUEUES, recovery={"trustAllocatable": True})
        cluster.job("job", "own", ["n0"], gpus=gpus)
        withdraw(cluster, "n0", 7)
        cluster.step()
        cluster.step(60)
        assert cluster.stopped == moved

    @pytest.mark.parametrize(
        "change", [{"bound_at": NOW + 30, "last_failure_at": NOW + 40}, {"last_failure_at": NOW - 99}]
    )
    def test_trouble_that_the_withdrawal_cannot_have_caused(self, change):
        cluster = Cluster(*QUEUES)
        cluster.job("job", "own", ["n0"], gpus=4)
        cluster.edit_pod("job-0", **change)
        withdraw(cluster, "n0", 7)
        cluster.step()
        cluster.step(60)
        assert (cluster.stopped, cluster.held) == ([], {"own": 1})

    @pytest.mark.parametrize(
        ("units", "left", "moved"),
        [(8, 7, []), (32, 28, []), (8, 6, ["neighbour"])],
        ids=["whole", "sliced", "another"],
    )
    def test_a_neighbours_blip_counts_only_if_a_gpu_is_unaccounted_for(self, units, left, moved):
        cluster = Cluster(*QUEUES)
        cluster.node("n0", capacity={**cluster.nodes["n0"].capacity, GPU: units})
        cluster.job("neighbour", "own", ["n0"], gpus=4)
        cluster.fail("n0")
        inventory = Inventory(tuple(Gpu(str(index), "") for index in range(8)))
        cluster.node("n0", record=replace(cluster.nodes["n0"].record, inventory=inventory))
        withdraw(cluster, "n0", left)
        cluster.step()
        cluster.edit_pod("neighbour-0", last_failure_at=NOW + 7200)
        cluster.step(7200)
        assert cluster.stopped == moved

    @pytest.mark.parametrize(
        ("now_has", "record", "lost"),
        [
            (4, None, True),
            (4, {"inventory": Inventory(resources={GPU: 8})}, True),
            (4, {"inventory": Inventory(resources={GPU: 4})}, False),
            (0, {"cleared_at": NOW - 1}, True),
            (0, {"cleared_at": NOW + 1}, False),
        ],
        ids=["no agent", "the agent has not looked", "the agent finds it well", "cleared before", "cleared since"],
    )
    def test_a_lower_capacity_is_a_loss_until_it_is_known_to_be_meant(self, now_has, record, lost):
        cluster = Cluster(*QUEUES)
        withdraw(cluster, "n0", 0)
        cluster.step()
        withdraw(cluster, "n0", now_has)
        cluster.node("n0", capacity=cluster.nodes["n0"].allocatable, record=record and HealthRecord(1, **record))
        cluster.step(600)
        assert (bool(cluster.state.gaps), bool(cluster.held)) == (lost, lost)

    @pytest.mark.parametrize("opted_in", [False, True])
    @pytest.mark.parametrize("state", ["NotReady", "Cordoned", "Deleted"])
    def test_other_lost_nodes(self, state, opted_in):
        cluster = Cluster(*QUEUES, recovery={"lostNodes": [state] * opted_in})
        cluster.job("job", "own", ["n0"], gpus=6)
        cluster.node("n0", ready=state != "NotReady", cordoned=state == "Cordoned")
        if state == "Deleted":
            cluster.deleted = [(cluster.nodes.pop("n0"), NOW)]
        cluster.step()
        cluster.deleted = []
        cluster.step(60)
        expected = ([], {"own": 2}) if state == "Cordoned" else (["job"], {"own": 8})
        assert (cluster.stopped, cluster.held) == (expected if opted_in else ([], {}))
