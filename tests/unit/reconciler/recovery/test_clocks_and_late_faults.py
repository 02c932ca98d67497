"""Faults seen late, wrong clocks, drops that follow each other, and lists that were cut."""

import dataclasses
import random

import pytest
from msgspec.structs import replace

from backstop_core.faults import MAX_HOLDERS, Holder
from backstop_reconciler.fleet import breaker, losses
from backstop_reconciler.model import stored
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.recovery import affected_jobs
from backstop_sandbox.objects import queue
from tests.support.planner.build import DEVICE, GPU, NOW, Cluster
from tests.support.planner.scenes import QUEUES, withdraw

DAY = 86_400


def is_open(cluster):
    return cluster.state.breaker_from is not None


def hits(cluster):
    """By job: whether it is certain that a loss has broken it."""
    cluster.step()
    view = ClusterView(cluster.take(), cluster.settings, cluster.now)
    lost = losses.find(view.snapshot, cluster.state.gaps, view.settings, view.now)
    return {uid: hit.certain for uid, hit in affected_jobs.broken(view, lost).items()}


def watching(**settings):
    """It moves no job, so that `hits` can be asked again and again."""
    return Cluster(*QUEUES, mode="observe", **settings)


def edit_record(cluster, node, **changes):
    cluster.node(node, record=replace(cluster.nodes[node].record, **changes))


class TestBreaker:
    @pytest.mark.parametrize("late", [0, 299, 301, 30 * DAY])
    @pytest.mark.parametrize("soft", [False, True])
    def test_it_opens_however_late_we_look(self, late, soft):
        cluster = Cluster(*queue("own", 320), nodes=40)
        for index in range(20):
            cluster.job(f"job{index}", "own", [f"n{index}"])
            cluster.fail(f"n{index}", f"job{index}-0", fenced=not soft, needs_grant=soft)
        plan = cluster.step(late)
        assert (is_open(cluster), plan.grants, cluster.inactive) == (True, {}, [])

    def test_later_faults_one_by_one_do_not_keep_it_open(self):
        cluster = Cluster(*QUEUES, nodes=40)
        for index in range(7):
            cluster.fail(f"n{index}")
        cluster.step()
        assert is_open(cluster)
        for day in range(8):
            cluster.now += DAY
            cluster.repair(f"n{day}")
            cluster.fail(f"n{7 + day}")
            cluster.step()
            assert not is_open(cluster)
        assert cluster.state.breaker_closed is None

    @pytest.mark.parametrize(("later", "opened_by"), [("1s", "1h"), ("5m", "1h"), ("1s", "an earlier release")])
    def test_a_shorter_window_does_not_close_it_but_repairs_do(self, later, opened_by):
        cluster = Cluster(*QUEUES, nodes=10, breaker={"window": "1h"})
        for index in range(4):
            cluster.fail(f"n{index}")
            cluster.step(600)
        if opened_by == "an earlier release":
            cluster.state = replace(cluster.state, breaker_window=0)
            cluster.step()
        cluster.settings = Cluster(breaker={"window": later}).settings
        cluster.step(DAY)
        assert is_open(cluster)
        cluster.repair("n0")
        cluster.step()
        assert not is_open(cluster)
        # Once it has closed, the shorter window applies.
        for index in range(4, 8):
            cluster.fail(f"n{index}")
            cluster.step(600)
        assert not is_open(cluster)

    def test_faults_that_an_operator_let_through_do_not_open_it_again_but_new_ones_do(self):
        cluster = Cluster(*QUEUES, nodes=40)
        usual = cluster.settings
        for index in range(7):
            cluster.fail(f"n{index}")
        cluster.step()
        cluster.settings = usual.model_copy(update={"breaker": usual.breaker.model_copy(update={"nodes": 10})})
        cluster.step(600)
        cluster.settings = usual
        cluster.step(600)
        assert not is_open(cluster)
        for index in range(7, 14):
            cluster.fail(f"n{index}")
        cluster.step(DAY)
        assert is_open(cluster)

    def test_a_second_fall_on_many_nodes_opens_it(self):
        cluster = Cluster(*QUEUES, nodes=10)
        for index in range(5):
            withdraw(cluster, f"n{index}", 7)
            cluster.step(DAY)
        for index in range(5):
            withdraw(cluster, f"n{index}", 0)
        cluster.step(DAY)
        assert not is_open(cluster)
        cluster.step(60)
        assert is_open(cluster)

    def test_it_agrees_with_a_count_of_every_window(self):
        seen = set()
        for chance in map(random.Random, range(60)):
            cluster, times = (
                Cluster(nodes=12),
                [NOW - chance.randrange(0, 1500, 50) for _ in range(chance.randrange(12))],
            )
            for index, at in enumerate(times):
                cluster.fail(f"n{index}", since=at)
            expected = any(sum(start <= at <= start + 300 for at in times) > 3 for start in times)
            assert (
                breaker.breaker(cluster.take(), {}, cluster.settings, NOW, (), ()).open_from is not None
            ) == expected
            seen.add(expected)
        assert seen == {False, True}


def fail_by_clock(cluster, ahead, stated, **fault):
    """The agent saw the pod 3 s after it was made, and the GPU fails now."""
    cluster.fail("n0", since=cluster.now + ahead, **fault)
    holder = Holder("default/job-0", cluster.pods["job-0"].created + 3 + ahead)
    edit_record(cluster, "n0", holders={DEVICE: (holder,)}, clock_ahead=ahead if stated else 0)


class TestClocks:
    @pytest.mark.parametrize(
        ("ahead", "age", "stated", "certain"),
        [
            (-10, 100, False, True),
            (-3600, DAY, False, True),
            (3600, 100, False, True),
            (-10, 4, True, True),
            (-DAY, 100, True, True),
            (-10, 4, False, False),
            (-10, 14, False, False),
        ],
    )
    def test_a_holder_is_found_or_the_doubt_is_told(self, ahead, age, stated, certain):
        cluster = Cluster(*QUEUES)
        cluster.job("job", "own", ["n0"], gpus=1, age=age)
        cluster.job("neighbour", "own", ["n0"], gpus=1)
        fail_by_clock(cluster, ahead, stated)
        cluster.step()
        [(reason, message)] = cluster.told("job").items()
        assert (reason, "clock" in message) == (("Requeued", False) if certain else ("PossiblyAffected", True))
        assert (cluster.told("neighbour"), "ClockSkew" in cluster.told("n0")) == ({}, stated or ahead > 0)

    @pytest.mark.parametrize("stated", [False, True])
    @pytest.mark.parametrize("ahead", [-600, 0, 600])
    def test_the_pod_that_replaces_a_holder_is_not_one(self, ahead, stated):
        cluster = watching()
        cluster.job("job", "own", ["n0"], gpus=1, age=1000)
        fail_by_clock(cluster, ahead, stated)
        assert hits(cluster) == {"job": True}
        cluster.edit("job", recovery=stored.Recovery(1, "done", NOW, nodes=("n0",), pods=(cluster.pods["job-0"].uid,)))
        cluster.now += 1
        cluster.admit("job", ["n0"])
        assert hits(cluster) == {}
        cluster.now += 100
        [first] = cluster.nodes["n0"].record.faults
        edit_record(cluster, "n0", faults=(replace(first, reason="Again", since=cluster.now + ahead),))
        assert True not in hits(cluster).values()

    @pytest.mark.parametrize(("ahead", "stated"), [(3600, False), (3600, True), (-3600, True)])
    def test_a_grant_waits_one_poll_by_our_clock(self, ahead, stated):
        cluster = Cluster(*QUEUES)
        cluster.job("job", "own", ["n0"])
        fail_by_clock(cluster, ahead, stated, fenced=False, needs_grant=True)
        assert [list(cluster.step(after).grants) for after in (0, 4, 1)] == [[], [], ["n0"]]
        cluster.repair("n0")
        cluster.step()
        assert cluster.state.first_seen == {}

    def test_wrong_clocks_do_not_hide_faults_from_the_breaker(self):
        cluster = Cluster(*QUEUES, nodes=10)
        for index, (ahead, stated) in enumerate([(0, 0), (900, 0), (9000, 9000), (-900, -900)]):
            cluster.fail(f"n{index}", since=NOW + ahead)
            edit_record(cluster, f"n{index}", clock_ahead=stated)
        cluster.step()
        cluster.step(DAY)
        assert is_open(cluster)


def offering(cluster, *amounts, pause=60):
    for amount in amounts:
        withdraw(cluster, "n0", amount)
        cluster.step()
        cluster.step(pause)


class TestDrops:
    @pytest.mark.parametrize("trusted", [False, True])
    def test_a_second_fall_has_its_own_time(self, trusted):
        cluster = watching(recovery={"trustAllocatable": trusted})
        offering(cluster, 7, pause=DAY)
        cluster.job("job", "own", ["n0"], gpus=7)
        cluster.edit_pod("job-0", last_failure_at=None if trusted else cluster.now)
        offering(cluster, 6, pause=59)
        assert hits(cluster) == {}
        cluster.now += 1
        assert hits(cluster) == {"job": True}

    @pytest.mark.parametrize("pause", [10, 600])
    def test_a_plugin_restart_does_not_renew_an_old_fall(self, pause):
        cluster = watching()
        cluster.job("job", "own", ["n0"], gpus=4)
        offering(cluster, 7, pause=DAY)
        before = cluster.state
        offering(cluster, 0, 7, pause=pause)
        cluster.edit_pod("job-0", last_failure_at=cluster.now)
        assert (hits(cluster), cluster.state) == ({"job": False}, before)

    @pytest.mark.parametrize(("after", "certain"), [(-31, False), (1800, True), (3600, False), (7 * DAY, False)])
    def test_only_trouble_near_the_fall_counts(self, after, certain):
        cluster = watching()
        cluster.job("job", "own", ["n0"], gpus=4)
        offering(cluster, 7, pause=7 * DAY)
        cluster.edit_pod("job-0", last_failure_at=NOW + after)
        assert hits(cluster) == {"job": certain}

    def test_trouble_with_no_time_is_a_doubt_once_the_fall_is_old(self):
        cluster = watching()
        cluster.job("job", "own", ["n0"], gpus=4)
        cluster.edit_pod("job-0", last_failure_at=float("inf"))
        offering(cluster, 7)
        assert hits(cluster) == {"job": True}
        cluster.now += DAY
        assert hits(cluster) == {"job": False}

    def test_trouble_long_after_a_fault_does_not_make_a_possible_holder_certain(self):
        cluster = watching()
        cluster.job("job", "own", ["n0"], gpus=4)
        cluster.fail("n0", named=False)
        cluster.now += 7 * DAY
        cluster.edit_pod("job-0", last_failure_at=cluster.now)
        assert hits(cluster) == {"job": False}

    def test_a_drop_that_an_older_release_stored_keeps_its_time(self):
        cluster = watching()
        cluster.job("job", "own", ["n0"], gpus=4)
        cluster.edit_pod("job-0", last_failure_at=NOW - 70)
        cluster.state = stored.State(1, (stored.CapacityDrop("n0", "Withdrawn", NOW - 70, {GPU: 8}),))
        withdraw(cluster, "n0", 7)
        assert hits(cluster) == {"job": True}


class TestCutLists:
    @pytest.mark.parametrize(
        ("kind", "elsewhere", "found"),
        [
            ("gpu", MAX_HOLDERS - 2, {"named": True}),
            ("gpu", MAX_HOLDERS - 1, {"named": True, "calm": False, "crashed": True}),
            ("switch", MAX_HOLDERS - 1, {"named": True, "calm": True, "crashed": True}),
            ("nic", MAX_HOLDERS - 2, {"named": True}),
            ("nic", MAX_HOLDERS - 1, {"named": True, "calm": False}),
        ],
    )
    def test_a_pod_that_a_full_list_of_holders_leaves_out_may_have_held_it(self, kind, elsewhere, found):
        cluster = watching()
        for name in ("named", "calm", "crashed"):
            cluster.job(name, "own", ["n0"], gpus=2)
        cluster.edit_pod("calm-0", requests={GPU: 2, "rdma/hca": 1})
        cluster.edit_pod("crashed-0", last_failure_at=NOW)
        cluster.fail("n0", "named-0", kind=kind)
        others = tuple(Holder(f"default/other-{index}", NOW) for index in range(elsewhere))
        edit_record(cluster, "n0", holders={**cluster.nodes["n0"].record.holders, "0000:07:00": others})
        assert hits(cluster) == found

    @pytest.mark.parametrize(
        ("phase", "outcome", "readmitted", "again"),
        [
            ("requeuing", "", False, False),
            ("queued", "", False, False),
            ("queued", "", True, False),
            ("done", "Recovered", True, False),
            ("done", "EvictionTimedOut", True, True),
        ],
    )
    def test_old_pods_that_the_record_has_no_room_for_begin_no_second_requeue(self, phase, outcome, readmitted, again):
        cluster = watching()
        cluster.job("gang", "own", ["n0"] * 65, gpus=1)
        cluster.fail("n0", *cluster.pods)
        named = () if again else tuple(pod.uid for pod in cluster.pods.values())[: stored.MAX_NAMED_PODS]
        recovery = stored.Recovery(1, phase, NOW, NOW, outcome=outcome, nodes=("n0",), pods=named, evicts=NOW - 100)
        cluster.edit("gang", recovery=recovery, **({"reserved_at": NOW} if readmitted else {}))
        view = ClusterView(cluster.take(), cluster.settings, NOW)
        assert bool(affected_jobs.broken(view, losses.find(view.snapshot, (), view.settings, NOW))) == again

    def test_a_large_gang_is_whole_only_with_its_new_pods(self):
        def is_whole():
            return ClusterView(cluster.take(), cluster.settings, NOW).is_whole(cluster.workloads["gang"])

        cluster = watching()
        cluster.job("gang", "own", ["n0"] * 100, gpus=1)
        old = list(cluster.pods.values())
        cluster.edit("gang", recovery=stored.Recovery(1, "queued", NOW, pods=tuple(pod.uid for pod in old[:64])))
        cluster.edit("gang", reserved_at=NOW)
        for count, pod in enumerate(old, 1):
            name = f"new-{count}"
            cluster.pods[name] = dataclasses.replace(pod, name=name, uid=name, node="n1", created=NOW, bound_at=NOW)
            assert is_whole() == (count == 100)
