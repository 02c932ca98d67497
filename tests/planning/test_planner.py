"""Who is affected, where holds go, who is parked, and every guard and deadline."""

import dataclasses
import json

import pytest

from backstop_core import names
from backstop_core.faults import HealthRecord, Inventory
from backstop_reconciler import stored
from backstop_reconciler.planning import actions
from backstop_sandbox.objects import cohort, flavor, group, queue
from tests.planning.build import GPU, NOW, Cluster, job_owner

QUEUES = (*queue("own", 32), *queue("lend", 0))
CPU_BORROWER = (*queue("own", 32, cpu=0), *queue("lend", 0))


def standard(*queues, **settings):
    """A gang on n0 and n1, an old borrower on n2 and a young one on n3."""
    cluster = Cluster(*(queues or QUEUES), **settings)
    cluster.job("gang", "own", ["n0", "n1"])
    cluster.job("old", "lend", ["n2"], age=90)
    cluster.job("young", "lend", ["n3"], age=50)
    return cluster


def failed(*queues, **settings):
    cluster = standard(*queues, **settings)
    cluster.fail("n0", "gang-0")
    return cluster


def withdraw(cluster, node, left):
    cluster.node(node, allocatable={**cluster.nodes[node].capacity, GPU: left})


class TestAffected:
    def test_the_requeue_waits_for_the_hold(self):
        plan = failed().plan()
        assert [type(a) for steps in plan.holds for a in steps] == [actions.AddHold]
        assert [(a.workload.uid, a.active) for steps in plan.after_holds for a in steps] == [("gang", False)]
        assert plan.steps == ()

    @pytest.mark.parametrize(
        "fault",
        [{"fenced": False}, {"severity": "degraded", "drain": True}, {"needs_grant": True}, {"repair": "seen"}],
        ids=["not fenced yet", "degraded", "not granted", "already repaired"],
    )
    def test_faults_that_move_no_job(self, fault):
        cluster = standard()
        cluster.fail("n0", "gang-0", **fault)
        cluster.step()
        assert cluster.inactive == []

    def test_a_namesake_that_came_later_is_not_the_holder(self):
        cluster = failed()
        cluster.edit_pod("gang-0", created=NOW + 5, bound_at=NOW + 5)
        cluster.step(10)
        assert cluster.inactive == []

    @pytest.mark.parametrize(("gpus", "crashed", "moved"), [(4, False, False), (4, True, True), (8, False, True)])
    @pytest.mark.parametrize("how", [{"certain": False}, {"named": False}])
    def test_a_possible_holder_moves_only_on_more_evidence(self, how, gpus, crashed, moved):
        cluster = Cluster(*QUEUES)
        cluster.job("job", "own", ["n0"], gpus=gpus)
        cluster.edit_pod("job-0", troubled_at=NOW if crashed else None)
        cluster.fail("n0", "job-0", **how)
        cluster.step()
        assert list(cluster.told("job")) == ["Requeued" if moved else "PossiblyAffected"]

    def test_a_switch_spares_single_gpu_jobs(self):
        cluster = Cluster(*QUEUES)
        cluster.job("one", "own", ["n0"], gpus=1)
        cluster.job("two", "own", ["n0"], gpus=2)
        cluster.fail("n0", "one-0", "two-0", kind="switch", fabric=True)
        cluster.step()
        assert cluster.inactive == ["two"]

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
        assert cluster.inactive == ["wide"]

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
        assert cluster.inactive == ([] if replaced else ["gang"])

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
        assert (cluster.inactive, list(cluster.told("gang"))) == ([], ["KilledByFault"])

    def test_a_stranded_job_is_moved_only_after_a_while(self):
        cluster = standard()
        cluster.fail("n0")
        cluster.admit("gang", ["", "n1"])
        cluster.step(4)
        assert cluster.inactive == []
        cluster.step(1)
        assert cluster.inactive == ["gang"]

    def test_a_pod_that_no_lost_node_would_take_is_not_our_affair(self):
        cluster = standard()
        cluster.job("picky", "own", [""], pod={"nodeSelector": {"zone": "moon"}})
        cluster.fail("n0")
        cluster.step(60)
        assert (cluster.inactive, cluster.told("picky")) == ([], {})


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
        assert (cluster.inactive, cluster.held) == ([], {"own": 2})

    @pytest.mark.parametrize(("gpus", "moved"), [(7, []), (8, ["job"])])
    def test_trust_moves_only_a_job_that_must_hold_the_gpu(self, gpus, moved):
        cluster = Cluster(*QUEUES, recovery={"trustAllocatable": True})
        cluster.job("job", "own", ["n0"], gpus=gpus)
        withdraw(cluster, "n0", 7)
        cluster.step()
        cluster.step(60)
        assert cluster.inactive == moved

    @pytest.mark.parametrize("change", [{"bound_at": NOW + 30, "troubled_at": NOW + 40}, {"troubled_at": NOW - 99}])
    def test_trouble_that_the_withdrawal_cannot_have_caused(self, change):
        cluster = Cluster(*QUEUES)
        cluster.job("job", "own", ["n0"], gpus=4)
        cluster.edit_pod("job-0", **change)
        withdraw(cluster, "n0", 7)
        cluster.step()
        cluster.step(60)
        assert (cluster.inactive, cluster.held) == ([], {"own": 1})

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
        assert (cluster.inactive, cluster.held) == (expected if opted_in else ([], {}))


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
        [ours] = [found for found in cluster.snapshot.queues if found.ours]
        assert (cluster.held, ours.cohort) == ({ours.name: 8}, "all")
        cluster.repair("n0")
        for after, remains in ((0, True), (0, True), (59, True), (1, False)):
            cluster.step(after)
            assert (ours in cluster.snapshot.queues) == remains

    def test_a_hold_moves_when_its_queue_wants_the_quota_and_anothers_is_idle(self):
        cluster = held(*queue("a", 16), *queue("b", 16))
        assert cluster.held == {"a": 8}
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
        assert cluster.inactive == [parked, "gang"]

    def test_the_earmark_lasts_until_all_have_left_and_parking_until_the_gang_is_placed(self):
        cluster = failed(*CPU_BORROWER)
        assert [type(a).__name__ for a in cluster.step().actions] == ["AddHold", "AddHold", "Advance", "Advance"]
        cluster.evict("gang")
        cluster.evict("young", release=False)
        assert cluster.step().actions == []
        cluster.evict("young")
        assert [type(a).__name__ for a in cluster.step().actions] == ["Delete", "Advance"]
        cluster.admit("gang", ["n1", ""])
        cluster.step()
        assert cluster.inactive == ["young"]
        cluster.edit_pod("gang-1", node="n3", unschedulable_since=None)
        cluster.step()
        assert (cluster.inactive, cluster.earmarks) == ([], [])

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
        assert cluster.inactive == ["b1", "gang"]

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
        assert cluster.inactive == ["gang"]

    def test_no_one_is_parked_for_a_job_that_is_behind_another_in_a_strict_queue(self):
        cluster = failed(*queue("own", 32, cpu=0, queueingStrategy="StrictFIFO"), *queue("lend", 0))
        cluster.job("head", "own", 4, priority=9)
        cluster.step()
        assert cluster.inactive == ["gang"]
        assert "behind default/head" in cluster.told("gang")["Requeued"]

    def test_a_borrower_that_would_not_survive_is_spared_where_another_will_do(self):
        cluster = failed()
        cluster.job("young", "lend", ["n3"], age=50, kind=None)
        cluster.step()
        assert cluster.inactive == ["gang", "old"]

    @pytest.mark.parametrize(("setting", "inactive"), [("wait", ["gang"]), ("requeue", [])])
    def test_rules_that_cannot_be_judged_take_the_cautious_path(self, setting, inactive):
        cluster = failed(recovery={"whenUnsure": setting})
        cluster.job("gang", "own", ["n0", "n1"], pod={"resourceClaims": [{"name": "imex"}]})
        cluster.step()
        cluster.evict("gang")
        cluster.step()
        assert cluster.inactive == inactive

    def test_the_only_room_goes_to_the_higher_priority(self):
        cluster = Cluster(*queue("own", 24), *queue("lend", 0), nodes=3)
        cluster.job("low", "own", ["n0"], age=200)
        cluster.job("high", "own", ["n1"], priority=5)
        cluster.job("borrower", "lend", ["n2"])
        cluster.fail("n0", "low-0")
        cluster.fail("n1", "high-0")
        cluster.step()
        cluster.evict_inactive()
        cluster.step()
        assert cluster.inactive == ["low"]
        cluster.evict("borrower")
        cluster.admit("high", ["n2"])
        cluster.step()
        assert cluster.inactive == []


IGNORE = {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}
FAIL_ON_ANY = {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [0]}}
FAIL_ON_42 = {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [42]}}
ON_DISRUPTION = {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget"}]}
CHAINS = {
    "JobSet": ["Job", "JobSet"],
    "TrainJob": ["Job", "JobSet", "TrainJob"],
    "PyTorchJob": ["PyTorchJob"],
    "MPIJob": ["Job", "MPIJob"],
    "RayJob": ["RayCluster", "RayJob"],
    "AppWrapper": ["PyTorchJob", "AppWrapper"],
    "LeaderWorkerSet": ["StatefulSet", "LeaderWorkerSet"],
}


class TestKinds:
    @pytest.mark.parametrize(
        ("rules", "marked", "moved"),
        [
            ([FAIL_ON_42], False, True),
            ([FAIL_ON_ANY], False, False),
            ([FAIL_ON_ANY, IGNORE], False, False),
            ([IGNORE, FAIL_ON_ANY], True, True),
            ([IGNORE], True, True),
            ([ON_DISRUPTION], False, True),
        ],
    )
    def test_pod_failure_policies(self, rules, marked, moved):
        cluster = failed()
        cluster.owners["Job gang"] = job_owner(*rules)
        cluster.step()
        assert (cluster.pods["gang-1"].marked, cluster.inactive == ["gang"]) == (marked, moved)

    @pytest.mark.parametrize("kinds", CHAINS.values(), ids=CHAINS)
    @pytest.mark.parametrize("ignored", [False, True])
    def test_pods_lead_to_their_workload_through_their_owners(self, kinds, ignored):
        cluster = failed()
        top = parent = cluster.owner(kinds[-1], "top", ignored=ignored)
        for kind in reversed(kinds[:-1]):
            parent = cluster.owner(kind, "part", parent)
        cluster.edit("gang", owners=(top,))
        for pod in ("gang-0", "gang-1"):
            cluster.edit_pod(pod, workload="", owner=parent)
        cluster.step()
        assert list(cluster.told("top")) == ["OptedOut" if ignored else "Requeued"]

    @pytest.mark.parametrize(
        ("settings", "reason"),
        [
            ({}, "WouldNotSurvive"),
            ({"restartableKinds": ["Custom"]}, "Requeued"),
            ({"allowDestructive": True}, "Requeued"),
        ],
    )
    def test_an_unknown_kind_needs_an_opt_in(self, settings, reason):
        cluster = failed(recovery=settings)
        cluster.job("gang", "own", ["n0", "n1"], kind="Custom")
        cluster.step()
        assert list(cluster.told("gang")) == [reason]

    def test_a_job_that_cannot_be_read_is_left_alone(self):
        cluster = failed()
        del cluster.owners["Job gang"]
        cluster.step()
        assert (cluster.inactive, list(cluster.told("gang"))) == ([], ["OwnerUnknown"])

    def test_the_cap_follows_a_deployment_across_its_workloads(self):
        cluster = Cluster(*QUEUES)
        replica_set = cluster.owner("ReplicaSet", "web")
        for attempt in range(4):
            name = f"pod-web-{attempt}"
            for kept in (cluster.workloads, cluster.pods):
                for key in list(kept):
                    del kept[key]
            cluster.job(name, "own", ["n0"], kind="Pod", age=0)
            cluster.edit_pod(f"{name}-0", owner=replica_set)
            cluster.fail("n0", f"{name}-0")
            cluster.step(1)
            assert list(cluster.told(name)) == ["Requeued" if attempt < 3 else "RequeueLimit"]


class TestSafety:
    def test_observe_mode_only_says(self):
        cluster = failed(*CPU_BORROWER, mode="observe")
        cluster.node("n0", taints=())
        assert cluster.step().actions == []
        assert [list(cluster.told(name)) for name in ("own", "gang", "young")] == [
            ["WouldHold"],
            ["WouldRequeue"],
            ["WouldPark"],
        ]

    @pytest.mark.parametrize(
        "halt", [{"mode": "observe"}, {"breaker": {"nodes": 0, "percent": 0}}], ids=["observe", "breaker"]
    )
    def test_a_halt_gives_everyone_back_and_keeps_the_hold(self, halt):
        cluster = failed(*CPU_BORROWER)
        cluster.step()
        cluster.evict_inactive()
        cluster.settings = type(cluster.settings).model_validate(halt)
        cluster.step()
        assert (cluster.inactive, cluster.earmarks, cluster.held) == ([], [], {"own": 8})

    @pytest.mark.parametrize(
        ("fleet", "faulty", "is_open"), [(10, 3, False), (10, 4, True), (40, 6, False), (40, 7, True), (0, 0, False)]
    )
    def test_the_breaker_needs_both_limits_and_counts_gpu_nodes_only(self, fleet, faulty, is_open):
        cluster = Cluster(*QUEUES, nodes=fleet)
        for index in range(90):
            cluster.node(f"cpu-{index}", gpus=0)
        for index in range(faulty):
            cluster.fail(f"n{index}", fenced=False, needs_grant=True)
        assert cluster.step().grants == {}
        assert len(cluster.step(5).grants) == (0 if is_open else faulty)

    def test_the_breaker_outlasts_its_window_and_closes_as_nodes_are_repaired(self):
        cluster = Cluster(*queue("own", 80), nodes=10)
        cluster.job("gang", "own", ["n0"])
        for index in range(4):
            cluster.fail(f"n{index}", "gang-0")
        cluster.step()
        cluster.step(3600)
        assert (cluster.inactive, list(cluster.told("gang")), cluster.held) == ([], ["BreakerOpen"], {"own": 24})
        cluster.repair("n3")
        cluster.step()
        assert (cluster.inactive, cluster.held) == (["gang"], {"own": 24})
        assert list(cluster.told(stored.STATE_CONFIGMAP)) == ["BreakerOpened", "BreakerClosed"]

    def test_faults_spread_over_time_do_not_open_it(self):
        cluster = Cluster(*QUEUES, nodes=10)
        for index in range(8):
            cluster.fail(f"n{index}")
            cluster.step(101)
        assert cluster.state.breaker_from is None

    def test_the_requeue_cap_lifts_after_an_hour(self):
        cluster = failed()
        cluster.edit("gang", recovery=stored.Recovery(1, "done", requeues=(NOW - 3000, NOW - 20, NOW - 10)))
        cluster.step()
        assert (cluster.inactive, list(cluster.told("gang"))) == ([], ["RequeueLimit"])
        cluster.step(600)
        assert cluster.inactive == ["gang"]

    @pytest.mark.parametrize("name", ["gang", "young"])
    def test_what_someone_else_deactivated_stays_inactive(self, name):
        cluster = failed(*CPU_BORROWER)
        cluster.step()
        cluster.evict_inactive()
        cluster.edit(name, deactivated_by_others=True)
        cluster.repair("n0")
        for after in (0, 0, 9999):
            cluster.step(after)
        assert (cluster.inactive, cluster.earmarks) == ([name], [])

    def test_deadline_for_the_eviction(self):
        cluster = failed()
        cluster.step()
        cluster.step(121)
        assert "EvictionTimedOut" in cluster.told("gang")
        assert cluster.inactive == []

    def test_deadline_for_the_quota_and_no_second_eviction(self):
        cluster = failed()
        cluster.step()
        cluster.evict("gang", release=False)
        for after in (0, 121, 0, 9999):
            cluster.step(after)
            assert cluster.inactive == []
        assert "QuotaNotReleased" in cluster.told("gang")

    def test_deadlines_for_parking_and_for_the_whole_recovery(self):
        cluster = failed(*CPU_BORROWER)
        cluster.step()
        cluster.evict_inactive()
        cluster.step()
        cluster.step(601)
        assert (cluster.inactive, list(cluster.told("young"))) == ([], ["Parked", "ParkingTimedOut"])
        cluster.admit("young", ["n3"])
        cluster.step()
        assert cluster.inactive == []
        cluster.step(1200)
        assert cluster.workloads["gang"].recovery.outcome == "RecoveryTimedOut"


def test_version_1_of_what_is_stored_opens_whole():
    recovery = (
        '{"cause":"c","charges":{"main":{"cpu":1000}},"disposable":true,"nodes":["n0"],"outcome":"o","parkedFor":"u",'
        '"job":"ns/j","parkingRounds":1,"parkingSince":3.0,"phase":"parked","phaseSince":2.0,"pods":["p"],"requeues":[1.0],'
        '"since":1.0,"usage":[["gpu","cpu",1000]],"version":1}'
    )
    state = (
        '{"breakerFrom":1.0,"evictedHolds":{"q":{"count":1,"until":2.0}},"gaps":[{"cause":"Deleted","inventory":'
        '{"nvidia.com/gpu":8},"labels":{"pool":"gpu"},"node":"n0","since":1.0}],"requeues":{"o":{"w":1.0}},'
        '"restarts":{"u":{"version":1,"phase":"queued"}},"unheldSince":3.0,"version":1}'
    )
    for text, kind in ((recovery, stored.Recovery), (state, stored.State)):
        assert json.loads(stored.encode(stored.decode(text, kind))) == json.loads(text)
