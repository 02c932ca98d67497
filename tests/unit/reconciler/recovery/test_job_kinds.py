"""Which kinds of job survive a requeue."""

import dataclasses

import pytest

from backstop_core.settings import Settings
from backstop_reconciler.model.stored import Recovery
from tests.support.planner.build import Cluster, job_owner
from tests.support.planner.scenes import QUEUES, failed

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
        assert (cluster.pods["gang-1"].disruption_target, cluster.stopped == ["gang"]) == (marked, moved)

    @pytest.mark.parametrize("kinds", CHAINS.values(), ids=CHAINS)
    @pytest.mark.parametrize("ignored", [False, True])
    def test_pods_lead_to_their_workload_through_their_owners(self, kinds, ignored):
        cluster = failed()
        top = parent = cluster.owner(kinds[-1], "top", ignored=ignored)
        for kind in reversed(kinds[:-1]):
            parent = cluster.owner(kind, "part", parent)
        cluster.edit("gang", owners=(top,), restart="job")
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
        assert (cluster.stopped, list(cluster.told("gang"))) == ([], ["OwnerUnknown"])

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


def terminating(cluster, name):
    """Kueue evicts it and takes its quota back, while its pods take their time."""
    pods = {key: pod for key, pod in cluster.pods.items() if pod.workload == name}
    cluster.evict(name)
    for key, pod in pods.items():
        cluster.pods[key] = dataclasses.replace(pod, state="terminating")


def requeued_pytorch_job(kind="PyTorchJob", **settings):
    cluster = failed(**settings)
    cluster.job("gang", "own", ["n0", "n1"], kind=kind)
    cluster.step()
    terminating(cluster, "gang")
    cluster.step(1)
    return cluster


class TestAKubeflowJobResumesOnlyOnceItsKilledPodsAreGone:
    def test_its_quota_is_kept_meanwhile(self):
        cluster = requeued_pytorch_job()
        del cluster.pods["gang-0"]
        cluster.edit_pod("gang-1", state="failed")
        cluster.step(30)
        assert (cluster.stopped, cluster.earmarks) == (["gang"], ["gang"])
        del cluster.pods["gang-1"]
        cluster.step()
        assert (cluster.stopped, cluster.earmarks) == ([], [])

    def test_a_stuck_pod_is_named_and_waited_for_up_to_the_deadline(self):
        cluster = requeued_pytorch_job()
        cluster.step(121)
        assert (cluster.stopped, cluster.earmarks) == (["gang"], [])
        assert "gang-0" in cluster.told("gang")["PodLingers"]
        cluster.step(1800)
        assert (cluster.stopped, "old pods" in cluster.told("gang")["RecoveryTimedOut"]) == ([], True)

    def test_no_one_stays_parked_for_a_job_with_a_stuck_pod(self):
        cluster = requeued_pytorch_job()
        recovery = Recovery(1, "parked", cluster.now, cluster.now, parked_for="gang")
        cluster.job("parked", "lend", 1, active=False, recovery=recovery)
        cluster.step(1)
        assert cluster.stopped == ["gang", "parked"]
        plan = cluster.step(121)
        assert (cluster.stopped, dict(plan.routes)) == (["gang"], {})

    @pytest.mark.parametrize(("state", "inactive"), [("terminating", ["gang"]), ("gated", []), ("succeeded", [])])
    def test_a_kind_from_the_settings_waits_only_for_pods_that_still_run(self, state, inactive):
        cluster = requeued_pytorch_job("Custom", recovery={"restartableKinds": ["Custom"]})
        for name in ("gang-0", "gang-1"):
            cluster.edit_pod(name, state=state)
        cluster.step(1)
        assert cluster.stopped == inactive

    def test_also_in_observe_mode(self):
        cluster = requeued_pytorch_job()
        cluster.settings = Settings(mode="observe")
        cluster.step(1)
        assert cluster.stopped == ["gang"]

    @pytest.mark.parametrize(("kind", "inactive"), [("PyTorchJob", ["parked"]), ("Job", [])])
    def test_also_as_a_parked_borrower(self, kind, inactive):
        cluster = Cluster(*QUEUES)
        recovery = Recovery(1, "parked", cluster.now, cluster.now, parked_for="a job that is gone")
        cluster.job("parked", "lend", ["n0"], kind=kind, active=False, recovery=recovery)
        terminating(cluster, "parked")
        cluster.step(121)
        assert (cluster.stopped, "PodLingers" in cluster.told("parked")) == (inactive, bool(inactive))
