"""Replacing only a job's broken pods."""

import dataclasses

import pytest

from backstop_reconciler.model import actions, decode, owners
from backstop_reconciler.model.kubernetes import HOSTNAME, Topology
from backstop_reconciler.model.labels import Labels
from backstop_sandbox.objects import flavor, queue
from tests.support.planner import specs
from tests.support.planner.build import Cluster, raw
from tests.support.planner.scenes import CPU_BORROWER, QUEUES, mendable, standard

IGNORES = {"podFailurePolicy": {"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]}}
DEADLINE = 121


@pytest.mark.parametrize("queues", [QUEUES, CPU_BORROWER], ids=["plain", "borrows CPU"])
def test_the_job_keeps_its_quota_and_one_borrower_makes_room(queues):
    cluster = mendable(*queues)
    kinds = [type(action) for action in cluster.step().actions]
    assert kinds.index(actions.AddHold) < kinds.index(actions.Advance) < kinds.index(actions.EvictPod)
    assert (cluster.terminating, cluster.stopped, cluster.held) == (["gang-0"], ["young"], {"own": 8})
    assert "only gang-0 must be replaced" in cluster.told("gang")["Replacing"]

    cluster.evict_stopped()
    del cluster.pods["gang-0"]
    assert cluster.step(60).actions == []

    cluster.pods["new"] = dataclasses.replace(cluster.pods["gang-1"], name="new", uid="new", node="n3")
    cluster.step(1)
    assert "young (parked)" in cluster.told("gang")["Recovered"]
    assert (cluster.stopped, cluster.held, cluster.earmarks) == ([], {"own": 8}, [])


def test_free_room_costs_no_one():
    cluster = mendable(nodes=5)
    cluster.step()
    assert (cluster.terminating, cluster.stopped) == (["gang-0"], [])
    assert "its new pod is expected to fit" in cluster.told("gang")["Replacing"]


def test_a_healthy_pod_on_the_fenced_node_stays_and_is_not_counted_as_lost():
    cluster = Cluster(*queue("own", 16), *queue("lend", 0), nodes=2)
    cluster.job("gang", "own", ["n0", "n0"], 4, kind="StatefulSet")
    cluster.job("old", "lend", ["n1"], 4, age=90)
    cluster.job("young", "lend", ["n1"], 4, age=50)
    cluster.fail("n0", "gang-0")
    cluster.step()
    assert (cluster.terminating, cluster.stopped, cluster.held) == (["gang-0"], ["young"], {"own": 4})


def test_room_that_another_job_takes_is_made_again():
    cluster = mendable()
    cluster.step()
    cluster.evict_stopped()
    cluster.job("thief", "lend", ["n3"], 1, age=0)
    cluster.succeed("gang-0", "")
    cluster.step(10)
    assert cluster.stopped == ["thief", "young"]


def test_a_second_fault_joins_the_replacement():
    cluster = mendable()
    cluster.step()
    cluster.evict_stopped()
    cluster.now += 5
    cluster.fail("n1", "gang-1")
    cluster.step()
    assert (cluster.terminating, cluster.stopped) == (["gang-0", "gang-1"], ["old", "young"])
    assert len(cluster.workloads["gang"].recovery.pods) == 2


@pytest.mark.parametrize("evicted", [True, False], ids=["no new pod comes", "the eviction is refused"])
def test_at_the_deadline_it_is_requeued_which_counts_as_the_same_recovery(evicted):
    cluster = mendable(recovery={"maxRequeuesPerHour": 1})
    cluster.step()
    cluster.evict_stopped()
    cluster.edit_pod("gang-0", state="terminating" if evicted else "live")
    cluster.step(DEADLINE)
    assert cluster.stopped == ["gang", "young"]
    assert "not placed within 2m" in cluster.told("gang")["Requeued"]
    assert len(cluster.workloads["gang"].recovery.requeues) == 1


@pytest.mark.parametrize(("kind", "stopped"), [("Job", ["gang"]), ("StatefulSet", [])])
def test_with_no_room_it_waits_and_a_service_keeps_its_replicas_past_the_deadline(kind, stopped):
    cluster = mendable(*queue("own", 16), *queue("lend", 16), kind=kind)
    cluster.step()
    assert (cluster.terminating, cluster.stopped) == (["gang-0"], [])
    assert "keeps its quota" in cluster.told("gang")["WaitingForCapacity"]
    cluster.succeed("gang-0", "")
    cluster.step(DEADLINE)
    assert cluster.stopped == stopped


def test_it_is_requeued_at_once_where_only_that_makes_room():
    cluster = mendable(recovery={"parkBorrowers": False})
    cluster.step()
    assert (cluster.terminating, cluster.stopped) == ([], ["gang"])
    assert "no room was found for new pods alone" in cluster.told("gang")["Requeued"]


def test_a_job_that_kueue_evicts_meanwhile_goes_on_as_a_requeue():
    cluster = mendable()
    cluster.step()
    cluster.evict_stopped()
    cluster.evict("gang")
    cluster.step(1)
    cluster.admit("gang", ["n1", "n3"])
    cluster.step(1)
    assert cluster.workloads["gang"].recovery.outcome == "Recovered"


def test_a_replica_that_has_long_lacked_a_node_gets_one_and_the_others_stay():
    cluster = standard()
    cluster.job("gang", "own", ["", "n1"], kind="StatefulSet")
    cluster.fail("n0")
    cluster.step()
    assert (cluster.terminating, cluster.stopped) == ([], ["young"])


def test_observe_mode_only_says_so():
    cluster = mendable(mode="observe")
    cluster.step()
    assert (cluster.terminating, cluster.stopped, cluster.held) == ([], [], {})
    assert "only gang-0 must be replaced" in cluster.told("gang")["WouldRequeue"]


@pytest.mark.parametrize(("rule", "parked"), [(specs.apart, ["old"]), (specs.near, ["young"])], ids=["apart", "near"])
def test_the_new_pod_is_judged_by_the_pods_that_stay(rule, parked):
    cluster = standard()
    for node, zone in zip(cluster.nodes, "xyxy" if rule is specs.apart else "yyxy", strict=True):
        cluster.node(node, labels={**cluster.nodes[node].labels, specs.ZONE: zone})
    cluster.job("gang", "own", ["n0", "n1"], kind="StatefulSet", pod=rule(specs.term(specs.ZONE, {"app": "gang"})))
    for pod in ("gang-0", "gang-1"):
        cluster.edit_pod(pod, labels=Labels({"app": "gang"}))
    cluster.fail("n0", "gang-0")
    cluster.step()
    assert cluster.stopped == parked


@pytest.mark.parametrize(("homes", "parked"), [(["n0"], []), (["n0", "n2"], ["old"])])
def test_the_broken_pods_own_volume_decides(homes, parked):
    cluster = mendable(kind="StatefulSet")
    for pod, nodes in (("gang-0", homes), ("gang-1", ["n1"])):
        volume, claim = specs.bound(pod, *nodes)
        cluster.index.surroundings.put_volume(None, decode.volume(raw(volume)))
        cluster.index.surroundings.put_claim(None, decode.claim(raw(claim)))
        placement = cluster.pods[pod].placement
        cluster.edit_pod(pod, placement=dataclasses.replace(placement, rules=placement.rules._replace(claims=(pod,))))
    cluster.step()
    del cluster.pods["gang-0"]
    cluster.step(1)
    assert cluster.stopped == parked


def torch(restart="OnFailure", **spec):
    roles = {"pytorchReplicaSpecs": {"Worker": {"restartPolicy": restart}}}
    return {**roles, "elasticPolicy": {"maxRestarts": 3}, **spec}


def in_place(attempt, restarts=0, counted=0):
    status = {"currentInPlaceRestartAttempt": attempt, "restarts": restarts, "restartsCountTowardsMax": counted}
    return [("Job", {}), ("JobSet", IN_PLACE, status)]


WORKER = {"training.kubeflow.org/replica-type": "worker"}
IN_PLACE = {"failurePolicy": {"restartStrategy": "InPlaceRestart", "maxRestarts": 2}}
CHOICES = {
    "a plain Job": ([("Job", IGNORES)], "", {}, False),
    "a Job that opts in": ([("Job", IGNORES)], "pod", {}, True),
    "and would spend a retry": ([("Job", {})], "pod", {}, "would spend a retry"),
    "a misspelt annotation": ([("StatefulSet", {})], "Pod", {}, "should be pod or job, not 'Pod'"),
    "a StatefulSet": ([("StatefulSet", {})], "", {}, True),
    "that opts out": ([("StatefulSet", {})], "job", {}, False),
    "a JobSet": ([("Job", IGNORES), ("JobSet", {})], "", {}, False),
    "a JobSet that opts in": ([("Job", IGNORES), ("JobSet", {})], "pod", {}, True),
    "a JobSet that restarts in place": ([("Job", {}), ("JobSet", IN_PLACE)], "", {}, True),
    "with no restart left": (in_place(attempt=2), "", {}, "no restart to spare"),
    "with one whole restart, which is also an attempt": (in_place(attempt=1, restarts=1, counted=1), "", {}, True),
    "with restarts that do not count": (in_place(attempt=3, restarts=2), "", {}, True),
    "with restarts that do": (in_place(attempt=2, restarts=2, counted=2), "", {}, "no restart to spare"),
    "a TrainJob": ([("Job", IGNORES), ("JobSet", {}), ("TrainJob", {})], "pod", {}, True),
    "an AppWrapper": ([("Job", IGNORES), ("AppWrapper", {})], "pod", {}, "counts a lost pod"),
    "a LeaderWorkerSet": ([("StatefulSet", {}), ("LeaderWorkerSet", {"leaderWorkerTemplate": {}})], "", {}, True),
    "a Ray worker": ([("RayCluster", {})], "", {"ray.io/node-type": "worker"}, True),
    "a Ray head": ([("RayCluster", {})], "pod", {"ray.io/node-type": "head"}, "lost with its head"),
    "an elastic PyTorchJob": ([("PyTorchJob", torch())], "", WORKER, True),
    "its rendezvous host": (
        [("PyTorchJob", torch(elasticPolicy={"maxRestarts": 3, "rdzvHost": "gang-0.x"}))],
        "",
        WORKER,
        False,
    ),
    "a PyTorchJob that is not elastic": ([("PyTorchJob", torch(elasticPolicy={}))], "", WORKER, False),
    "one that never restarts": ([("PyTorchJob", torch("Never"))], "", WORKER, "would fail"),
    "one near its limit": ([("PyTorchJob", torch(runPolicy={"backoffLimit": 1}))], "", WORKER, "no restart to spare"),
}


@pytest.mark.parametrize(("chain", "stated", "labels", "outcome"), CHOICES.values(), ids=CHOICES)
def test_which_jobs_have_a_pod_replaced(chain, stated, labels, outcome):
    cluster, above = mendable(), []
    for kind, spec, *status in reversed(chain):
        notes = {} if above else {"gpu-backstop/restart": stated}
        metadata = {"name": kind, "namespace": "default", "annotations": notes, "ownerReferences": above[-1:]}
        owner = owners.decode_owner(
            "example/v1", kind, raw({"metadata": metadata, "spec": spec, "status": (*status, {})[0]})
        )
        cluster.owners[kind] = owner
        above.append({"apiVersion": "example/v1", "kind": kind, "name": kind, "uid": kind, "controller": True})
    cluster.edit("gang", owners=(cluster.owners[chain[-1][0]].ref,))
    for pod in ("gang-0", "gang-1"):
        cluster.edit_pod(pod, owner=owner.ref, labels=Labels(labels))
    cluster.step()
    assert (cluster.terminating == ["gang-0"], "gang" in cluster.stopped) == (outcome is True, outcome is not True)
    said = cluster.told("gang").get("Requeued", "").partition("All its pods restart, since")[2]
    assert outcome in said if isinstance(outcome, str) else not said


def test_the_setting_turns_it_off():
    cluster = mendable(kind="StatefulSet", recovery={"replacePods": False})
    cluster.step()
    assert (cluster.terminating, cluster.stopped) == ([], ["gang"])


class TestTopology:
    @staticmethod
    def tied(cluster, level=HOSTNAME, topology=None):
        [pod_set] = cluster.workloads["gang"].pod_sets
        rules = pod_set.placement.rules._replace(topology=topology)
        placement = dataclasses.replace(pod_set.placement, rules=rules)
        cluster.edit("gang", pod_sets=(dataclasses.replace(pod_set, assigned_by=level, placement=placement),))
        return cluster

    def scene(self, *queues, **settings):
        return self.tied(mendable(flavor(topologyName="hosts"), *(queues or QUEUES), **settings))

    def test_the_pod_goes_only_once_kueue_can_see_the_room(self):
        cluster = self.scene()
        cluster.step()
        assert (cluster.terminating, cluster.stopped, cluster.held, cluster.earmarks) == (
            [],
            ["young"],
            {},
            ["surplus"],
        )
        cluster.step(1)
        assert cluster.terminating == []
        cluster.evict_stopped()
        cluster.step(1)
        assert (cluster.terminating, cluster.earmarks) == (["gang-0"], ["surplus"])

    def test_all_its_pods_on_that_node_go(self):
        cluster = self.scene(nodes=5)
        cluster.job("gang", "own", ["n0", "n0", "n1"], 4, kind="StatefulSet")
        self.tied(cluster).step()
        assert cluster.terminating == ["gang-0", "gang-1"]

    def test_room_is_made_in_the_required_domain(self):
        cluster = self.tied(self.scene(), topology=Topology("rack"))
        for node, rack in zip(cluster.nodes, "aaab", strict=True):
            cluster.node(node, labels={**cluster.nodes[node].labels, "rack": rack})
        cluster.step()
        assert cluster.stopped == ["old"]

    @pytest.mark.parametrize(("stated", "stopped"), [("", ["young"]), ("job", [])])
    def test_a_swap_that_kueue_has_begun_is_not_raced(self, stated, stopped):
        cluster = self.scene()
        cluster.owner("Job", "gang", restart=stated)
        cluster.edit_pod("gang-0", state="failed")
        cluster.edit("gang", unhealthy_nodes=("n0",))
        cluster.step()
        assert cluster.stopped == stopped
        cluster.step(DEADLINE)
        assert "gang" in cluster.stopped

    @pytest.mark.parametrize("why", ["only one node", "last level", "no room"])
    def test_it_is_requeued_where_kueue_would_not_swap(self, why):
        cluster = self.scene(*queue("own", 16), *queue("lend", 16)) if why == "no room" else self.scene()
        if why == "only one node":
            cluster.fail("n1", "gang-1")
        self.tied(cluster, "rack" if why == "last level" else HOSTNAME).step()
        assert (cluster.terminating, "gang" in cluster.stopped) == ([], True)
        assert why in cluster.told("gang")["Requeued"]


def waiting_service():
    """Its broken pod has gone, there is no room for the new one, and the deadline has passed."""
    cluster = mendable(*queue("own", 16), *queue("lend", 16), kind="StatefulSet")
    cluster.step()
    cluster.succeed("gang-0", "")
    cluster.step(2 * DEADLINE)
    return cluster


def test_room_that_comes_after_the_deadline_costs_a_service_no_healthy_pod():
    cluster = waiting_service()
    cluster.repair("n0")
    cluster.step(1)
    assert (cluster.stopped, "Requeued" in cluster.told("gang")) == ([], False)


def test_nor_does_an_old_pod_that_will_not_go():
    cluster = mendable(kind="StatefulSet")
    cluster.step()
    cluster.evict_stopped()
    cluster.step(2 * DEADLINE)
    assert (cluster.terminating, cluster.stopped) == (["gang-0"], ["young"])


def test_a_new_leader_counts_the_deadline_from_its_start():
    cluster = mendable()
    cluster.step()
    cluster.evict_stopped()
    cluster.succeed("gang-0", "")
    cluster.snapshot = dataclasses.replace(cluster.snapshot, leading_since=cluster.now + 200)
    cluster.step(200)
    assert "gang" not in cluster.stopped


def test_no_gang_waits_behind_a_replacement_that_has_no_room():
    cluster = Cluster(*queue("own", 40), *queue("lend", 0), nodes=5)
    cluster.job("gang", "own", ["n0", "n1"])
    cluster.job("service", "lend", ["n2", "n3", "n4"], kind="StatefulSet")
    cluster.budget("service", at_least=2)
    cluster.fail("n2", "service-0")
    cluster.step()
    cluster.succeed("service-0", "")
    cluster.fail("n0", "gang-0")
    cluster.step(5)
    assert cluster.stopped == ["gang"]
