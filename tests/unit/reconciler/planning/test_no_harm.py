"""Ways in which a plan could lose a job's work, hold the wrong quota or say the wrong thing."""

import dataclasses

import pytest
from msgspec.structs import replace

from backstop_core import faults, names, pause
from backstop_core.settings import Settings
from backstop_reconciler.cluster.stopped_agents import StoppedAgents
from backstop_reconciler.model import actions
from backstop_reconciler.model.directory import Directory
from backstop_reconciler.model.kubernetes import PodLossPolicy
from backstop_reconciler.model.stored import VERSION
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.planning import planner
from backstop_reconciler.status import overview
from tests.support.planner.build import GPU, NOW, job_owner
from tests.support.planner.scenes import failed, mendable, standard


@pytest.mark.parametrize("annotated", ["a", "z"])
def test_restart_job_counts_on_any_of_two_owners_of_one_kind(annotated):
    cluster = mendable()
    parent = cluster.owner("JobSet", "set", restart="pod")
    cluster.edit("gang", owners=(parent,))
    for name, pod in (("a", "gang-0"), ("z", "gang-1")):
        restart = "job" if name == annotated else ""
        cluster.edit_pod(
            pod, owner=cluster.owner("Job", name, parent, restart=restart, pod_loss=PodLossPolicy(free=True))
        )
    cluster.step()
    assert ("Requeued" in cluster.told("gang"), cluster.terminating) == (True, [])


@pytest.mark.parametrize("resource", ["cpu", "memory", "ephemeral-storage", "hugepages-2Mi"])
def test_an_ordinary_resource_is_never_taken_for_a_gpus_quota(resource):
    cluster = standard()
    [pod_set] = cluster.workloads["old"].pod_sets
    charged = dataclasses.replace(pod_set, requests={GPU: 8}, charge={"example.com/credits": 8, resource: 1000})
    cluster.edit("old", pod_sets=(charged,))
    assert {name for _, name, _ in cluster.take().index.rates} == {"example.com/credits"}


def test_a_rule_that_fails_a_job_on_exit_code_1_is_minded():
    cluster = failed()
    rule = {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [1]}}
    cluster.owners["Job gang"] = dataclasses.replace(job_owner(rule), ref=cluster.owners["Job gang"].ref)
    cluster.step()
    assert (cluster.stopped, list(cluster.told("gang"))) == ([], ["WouldNotSurvive"])


@pytest.mark.parametrize(("finished", "outcome"), [(False, "Shrunk"), (True, "Recovered")])
def test_recovered_means_as_many_pods_as_before_but_for_those_that_did_their_work(finished, outcome):
    cluster = mendable()
    cluster.step()
    if finished:
        cluster.edit_pod("gang-1", state="succeeded")
        cluster.succeed("gang-0", "n3")
    else:
        cluster.edit_pod("gang-0", state="succeeded", deadline=cluster.now)
    [pod_set] = cluster.workloads["gang"].pod_sets
    cluster.edit("gang", pod_sets=(dataclasses.replace(pod_set, admitted_count=1),))
    cluster.step(1)
    assert cluster.workloads["gang"].recovery.outcome == outcome


@pytest.mark.parametrize(("kind", "at_once"), [("PyTorchJob", True), ("StatefulSet", False), ("Job", False)])
def test_a_pod_that_kubeflow_could_count_as_done_gets_no_time_to_exit(kind, at_once):
    cluster = mendable(kind=kind)
    if kind == "PyTorchJob":
        cluster.owner(kind, "gang", restart="pod", pod_loss=PodLossPolicy(tolerant_roles=frozenset({None})))
    assert [a.at_once for a in cluster.plan().actions if isinstance(a, actions.EvictPod)] == [at_once]


def test_a_kubeflow_borrower_is_parked_so_that_it_cannot_resume_beside_its_old_pods():
    cluster = failed()
    cluster.job("young", "lend", ["n3"], age=50, kind="PyTorchJob")
    cluster.step()
    assert (cluster.inactive, cluster.stopped) == (["young"], ["gang", "young"])


def test_a_drill_does_not_count_towards_the_cap():
    cluster = standard()
    cluster.fail("n0", device="node", reason=faults.DRILL)
    cluster.step()
    assert ("gang" in cluster.stopped, cluster.workloads["gang"].recovery.requeues) == (True, ())


def test_but_a_job_that_lands_on_the_drilled_node_again_does():
    cluster = standard()
    cluster.fail("n0", device="node", reason=faults.DRILL)
    for _ in range(6):
        cluster.step(5)
        if "gang" in cluster.stopped:
            cluster.evict_stopped()
            cluster.admit("gang", ["n0", "n1"], at=cluster.now + 1)
            record = cluster.nodes["n0"].record
            holders = {"node": (faults.Holder("default/gang-0", cluster.now + 2),)}
            cluster.node("n0", record=replace(record, holders=holders))
    assert "RequeueLimit" in cluster.told("gang")


def test_a_stopped_agent_is_not_taken_for_a_healthy_node():
    cluster, absences, seen = standard(), StoppedAgents(), []
    for node in cluster.nodes:
        cluster.node(node, record=faults.HealthRecord(VERSION))
    for at, connected in ((0, ["n0"]), (30, ["n0", "n1"]), (31, cluster.nodes)):
        absences.look(cluster.nodes.values(), connected, at)
        updates = {} if absences.stopped is None else {"stopped_agents": absences.stopped}
        cluster.snapshot = dataclasses.replace(cluster.snapshot, state_updates=updates)
        cluster.step()
        status = overview.status(ClusterView(cluster.take(), cluster.settings, cluster.now))
        seen.append(([entry["node"] for entry in status["unwatched"]], status["nodes"][-1]["state"]))
    assert seen == [([], "healthy"), (["n2", "n3"], "no agent"), ([], "healthy")]


def test_in_observe_mode_the_label_of_a_fence_is_kept_current_while_a_job_would_be_requeued():
    cluster = failed(mode="observe")
    cluster.step()
    assert names.FENCED_LABEL in cluster.nodes["n0"].labels


class TestBreaker:
    def broken(self, **fault):
        cluster = standard(nodes=12)
        for node in range(4, 8):
            cluster.fail(f"n{node}", **fault)
        cluster.step()
        return cluster

    def resume(self, cluster):
        cluster.snapshot = dataclasses.replace(cluster.snapshot, pause=pause.Pause(VERSION, False, cluster.now))
        cluster.step()

    @pytest.mark.parametrize("reason", [faults.DRILL, faults.DECLARED])
    def test_drills_and_declared_faults_do_not_open_it(self, reason):
        assert self.broken(device="node", reason=reason).state.breaker_from is None

    def test_resume_closes_it_for_the_faults_so_far_and_only_once(self):
        cluster = self.broken()
        assert cluster.state.breaker_from == NOW
        self.resume(cluster)
        for node in range(8, 12):
            assert cluster.state.breaker_from is None
            cluster.now += 1
            cluster.fail(f"n{node}")
            cluster.step()
        cluster.step(1)
        assert cluster.state.breaker_from is not None

    def test_also_for_dead_nodes(self):
        cluster = standard(nodes=12)
        for node in range(4, 8):
            cluster.node(f"n{node}", ready=False)
        cluster.step()
        cluster.step(60)
        assert cluster.state.breaker_from is not None
        self.resume(cluster)
        cluster.step(600)
        assert cluster.state.breaker_from is None


def test_a_pause_overrides_a_nodes_label():
    cluster = failed()
    cluster.node("n0", labels={**cluster.nodes["n0"].labels, names.MODE_LABEL: "enforce"})
    paused = pause.applied(Settings(), pause.decode(b"{}"))
    assert [action for action in planner.plan(cluster.take(), paused, NOW).actions if action.disrupts] == []
    assert [action for action in cluster.plan().actions if action.disrupts]


@pytest.mark.parametrize(
    ("reader", "message", "shown"),
    [
        ("default", "preempt default/old for it", "preempt default/old for it"),
        (
            "other",
            "preempt default/old, (default/young).",
            "preempt Workload old of queue lend, (Workload young of queue lend).",
        ),
        ("other", "for Workload default/gang", "for Workload gang of queue own"),
        ("other", "waits for default/gang-0", "waits for pod gang-0@999900.0"),
        ("other", "PodDisruptionBudget default/deleted", "PodDisruptionBudget an object in another namespace"),
        ("other", "8 nvidia.com/gpu, rdma/ib, gpu-backstop/ignore", "8 nvidia.com/gpu, rdma/ib, gpu-backstop/ignore"),
        (names.NAMESPACE, "kept for default/gang", "kept for default/gang"),
    ],
)
def test_names_across_namespaces(reader, message, shown):
    directory = Directory([standard().take().index], {"default", "other", names.NAMESPACE}, {})
    assert directory.for_readers_in(reader, message) == shown
