"""Withheld GPUs, dead and cordoned nodes, and pods that cannot end."""

import dataclasses

import pytest

from backstop_core import faults, names
from backstop_core.faults import Fault, HealthRecord, Holder, Inventory
from backstop_reconciler.model import actions
from backstop_reconciler.model.kubernetes import Claim, Placement, PodLossPolicy, Rules, Taint, Volume
from backstop_sandbox.objects import queue
from tests.support.planner.build import DEVICE, GPU, Cluster, job_owner
from tests.support.planner.scenes import QUEUES, failed, standard, withdraw


def agent_says(cluster, node, **fields):
    cluster.node(node, record=HealthRecord(faults.VERSION, inventory=Inventory(resources={GPU: 8}), **fields))


def withhold(cluster, node, pod, reason=faults.WITHHELD):
    fault = Fault(DEVICE, "gpu", "degraded", reason, "withheld", cluster.now)
    agent_says(cluster, node, faults=(fault,), holders={DEVICE: (Holder(f"default/{pod}", cluster.now - 50),)})
    withdraw(cluster, node, 7)


def wait(cluster, seconds):
    cluster.step()
    return cluster.step(seconds)


def down(cluster):
    return {job.uid: job.status.code for job in cluster.plan().down if job.guaranteed}


class TestWithheld:
    def test_the_holder_moves_after_withdrawn_for(self):
        cluster = standard()
        withhold(cluster, "n0", "gang-0")
        wait(cluster, 59)
        assert cluster.stopped == []
        cluster.step(1)
        assert "gang" in cluster.stopped

    def test_a_record_that_the_node_does_not_bear_out_moves_no_job(self):
        cluster = standard()
        withhold(cluster, "n0", "gang-0")
        withdraw(cluster, "n0", 8)
        wait(cluster, 3600)
        assert cluster.stopped == []

    @pytest.mark.parametrize(("troubled", "moved"), [(None, []), ("neighbour", []), ("buggy", ["buggy"])])
    def test_after_a_harmless_xid_only_a_holder_that_fails_moves(self, troubled, moved):
        cluster = Cluster(*QUEUES)
        for name in ("buggy", "neighbour"):
            cluster.job(name, "own", ["n0"], gpus=4)
        withhold(cluster, "n0", "buggy-0", faults.WITHDRAWN)
        wait(cluster, 80)
        if troubled:
            cluster.edit_pod(f"{troubled}-0", last_failure_at=cluster.now)
        cluster.step()
        assert (cluster.stopped, list(down(cluster))) == (moved, moved)

    def test_a_plugin_that_is_away_moves_no_job_whatever_else_says_so(self):
        cluster = standard(recovery={"trustAllocatable": True})
        agent_says(cluster, "n0", plugin_away=True)
        withdraw(cluster, "n0", 0)
        cluster.edit_pod("gang-0", last_failure_at=cluster.now)
        wait(cluster, 3600)
        assert (cluster.stopped, down(cluster)) == ([], {})

    @pytest.mark.parametrize(
        ("offered", "capacity", "seconds", "moves"),
        [(0, 8, 359, False), (0, 8, 360, True), (0, 0, 3600, False), (7, 8, 3600, False)],
    )
    def test_with_no_agent_the_node_must_offer_nothing_for_six_minutes(self, offered, capacity, seconds, moves):
        cluster = standard()
        withdraw(cluster, "n0", offered)
        wait(cluster, 300)
        cluster.node("n0", capacity={**cluster.nodes["n0"].capacity, GPU: capacity})
        cluster.step(seconds - 300)
        assert cluster.stopped == ["gang"] * moves
        assert down(cluster) == {"gang": "Recovering" if moves else "PossiblyAffected"}

    def test_a_plugin_that_never_returns_after_a_reboot_is_a_loss(self):
        cluster = Cluster(*QUEUES)
        agent_says(cluster, "n0")
        cluster.node("n0", capacity={GPU: 0}, allocatable={GPU: 0})
        wait(cluster, 60)
        assert cluster.held == {"own": 8}


class TestDeadNodes:
    @pytest.mark.parametrize(("seconds", "moved"), [(30, []), (60, ["gang"])])
    def test_jobs_move_after_withdrawn_for(self, seconds, moved):
        cluster = standard()
        cluster.node("n0", ready=False)
        wait(cluster, seconds)
        assert cluster.stopped == moved

    def test_the_first_of_many_waits_for_the_breaker(self):
        cluster = standard(nodes=8)
        for node in ("n0", "n4", "n5", "n6"):
            cluster.node(node, ready=False)
            cluster.step()
            cluster.now += 5
        cluster.step(40)
        assert (cluster.stopped, down(cluster)) == ([], {"gang": "BreakerOpen"})

    def test_nodes_that_were_drained_first_do_not_open_the_breaker(self):
        cluster = standard(nodes=8)
        for node in ("n4", "n5", "n6", "n7"):
            cluster.node(node, ready=False, cordoned=True)
        wait(cluster, 60)
        assert cluster.state.breaker_from is None


def dead(kind="Job", pods=("n0", "n1"), claim=None, **pod):
    """A job that waits for its old pods, a minute after n0 died."""
    cluster = Cluster(*queue("own", 32, cpu=0), *queue("lend", 0), nodes=len(pods) + 1)
    cluster.job("gang", "own", list(pods), kind=kind)
    cluster.owner(kind, "gang", awaits_old_pods=True)
    cluster.job("borrower", "lend", [f"n{len(pods)}"])
    if claim is not None:
        cluster.index.surroundings.put_volume(None, Volume("data"))
        cluster.index.surroundings.put_claim(None, Claim("default", "data", "data", "data", single_writer=claim))
        pod["placement"] = Placement(rules=Rules(claims=("data",)))
    cluster.edit_pod("gang-0", **pod)
    cluster.node("n0", ready=False)
    wait(cluster, 60)
    return cluster


def delete(cluster, *pods):
    for pod in pods:
        cluster.edit_pod(pod, state="terminating", deadline=cluster.now + 30)


def abandoned(plan):
    return [action.pod.name for action in plan.actions if isinstance(action, actions.AbandonPod)]


class TestPodsThatCannotEnd:
    @pytest.mark.parametrize(
        ("arguments", "cause"),
        [
            ({}, ""),
            ({"claim": False}, ""),
            ({"pods": ["n0"], "safe_to_force": True}, ""),
            ({"pods": ["n0"]}, names.SAFE_TO_FORCE),
            ({"claim": True, "safe_to_force": True}, "its claim data"),
            ({"has_block_device": True}, "its disk"),
            ({"kind": "StatefulSet", "safe_to_force": True}, "a StatefulSet"),
            ({"kind": "PyTorchJob"}, "a PyTorchJob"),
        ],
    )
    def test_on_a_dead_node(self, arguments, cause):
        cluster = dead(**arguments)
        assert cluster.stopped == ([] if cause else ["borrower", "gang"])
        delete(cluster, "gang-0")
        if not cause and "gang-1" in cluster.pods:
            del cluster.pods["gang-1"]
        assert abandoned(cluster.step(89)) == []
        assert abandoned(cluster.step(1)) == ([] if cause else ["gang-0"])
        if cause:
            assert (cause in cluster.told("gang")["PodCannotEnd"], down(cluster)) == (True, {"gang": "PodCannotEnd"})

    def test_a_peer_that_could_not_be_stopped_either_does_not_count(self):
        cluster = dead()
        delete(cluster, "gang-0", "gang-1")
        cluster.node("n1", ready=False)
        assert (abandoned(cluster.step(100)), down(cluster)) == ([], {"gang": "PodCannotEnd"})

    def test_a_job_that_asks_for_one_new_pod_is_requeued_whole(self):
        cluster = standard()
        cluster.owner("Job", "gang", restart="pod", pod_loss=PodLossPolicy(free=True), awaits_old_pods=True)
        cluster.node("n0", ready=False)
        wait(cluster, 60)
        assert "cannot be replaced alone" in cluster.told("gang")["Requeued"]

    def test_the_taint_out_of_service_lets_the_recovery_begin(self):
        cluster = dead("StatefulSet")
        cluster.node("n0", taints=(Taint(names.OUT_OF_SERVICE, "nodeshutdown", "NoExecute"),))
        cluster.step()
        assert cluster.stopped == ["borrower"]

    @pytest.mark.parametrize(
        ("case", "seconds", "found"),
        [
            ("plain", 34, []),
            ("plain", 35, ["gang-0"]),
            ("we died between the two writes", 35, ["gang-0"]),
            ("only a finalizer keeps it", 35, []),
            ("a drill", 3000, []),
            ("opted out", 3000, []),
            ("observe mode", 3000, []),
        ],
    )
    def test_on_a_ready_node_only_where_a_device_has_failed(self, case, seconds, found):
        cluster = failed(mode="observe" if case == "observe mode" else "enforce")
        if case == "a drill":
            cluster.fail("n0", device="node", reason=faults.DRILL)
        delete(cluster, "gang-0", "gang-1")
        cluster.edit("gang", ignored=case == "opted out")
        if "died" in case or "finalizer" in case:
            cluster.edit_pod("gang-0", state="failed", is_forced="finalizer" in case)
        assert abandoned(cluster.step(seconds)) == found

    def test_a_job_that_the_mark_would_fail_gets_none(self):
        cluster = failed()
        rule = {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget"}]}
        cluster.owners["Job gang"] = dataclasses.replace(job_owner(rule), ref=cluster.owners["Job gang"].ref)
        delete(cluster, "gang-0")
        assert [a.marks for a in cluster.step(35).actions if isinstance(a, actions.AbandonPod)] == [False]


class TestAbsentNodes:
    def drained(self, job="gang", node="n0", **settings):
        cluster = standard(**settings)
        cluster.node(node, cordoned=True)
        cluster.succeed(f"{job}-0", "")
        return cluster

    def test_a_cordon_alone_does_nothing(self):
        cluster = standard()
        cluster.node("n0", cordoned=True)
        assert wait(cluster, 3600).actions == []

    def test_room_is_made_for_the_pending_pod_alone_and_the_hold_lasts_as_long_as_the_cordon(self):
        cluster = self.drained()
        wait(cluster, 5)
        assert (cluster.stopped, cluster.held) == (["young"], {"own": 8})
        cluster.evict_stopped()
        cluster.edit_pod("gang-0", node="n3", unschedulable_since=None)
        wait(cluster, 3600)
        assert (cluster.inactive, cluster.held, down(cluster)) == ([], {"own": 8}, {})
        cluster.node("n0", cordoned=False)
        cluster.step()
        assert cluster.held == {}

    @pytest.mark.parametrize("case", ["a borrower", "an autoscaled flavor", "a scale-down", "observe mode"])
    def test_nothing_is_done_for(self, case):
        settings = {"recovery": {"autoscaledFlavors": ["gpu"]}} if "autoscaled" in case else {}
        cluster = self.drained(*(("old", "n2") if case == "a borrower" else ()), **settings)
        if case == "a scale-down":
            cluster.node("n0", taints=(Taint("ToBeDeletedByClusterAutoscaler"),))
        if case == "observe mode":
            cluster.node("n0", labels={**cluster.nodes["n0"].labels, names.MODE_LABEL: "observe"})
        wait(cluster, 3600)
        assert (cluster.stopped, cluster.held) == ([], {})
