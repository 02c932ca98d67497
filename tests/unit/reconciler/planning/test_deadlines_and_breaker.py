"""Every guard and deadline, and what is stored."""

import json

import pytest

from backstop_core import stored as core_stored
from backstop_reconciler.model import stored
from backstop_reconciler.schedulers.kueue import decode
from backstop_sandbox.objects import queue
from tests.support.planner.build import GPU, NOW, Cluster, raw
from tests.support.planner.scenes import CPU_BORROWER, DEACTIVATING, QUEUES, failed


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
        cluster.evict_stopped()
        cluster.settings = type(cluster.settings).model_validate(halt)
        cluster.step()
        assert (cluster.stopped, cluster.earmarks, cluster.held) == ([], [], {"own": 8})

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
        assert (cluster.stopped, list(cluster.told("gang")), cluster.held) == ([], ["BreakerOpen"], {"own": 24})
        cluster.repair("n3")
        cluster.step()
        assert (cluster.stopped, cluster.held) == (["gang"], {"own": 24})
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
        assert (cluster.stopped, list(cluster.told("gang"))) == ([], ["RequeueLimit"])
        cluster.step(600)
        assert cluster.stopped == ["gang"]

    @pytest.mark.parametrize("name", ["gang", "young"])
    def test_what_someone_else_deactivated_stays_inactive(self, name):
        cluster = failed(*CPU_BORROWER)
        cluster.step()
        cluster.evict_stopped()
        cluster.edit(name, active=False, deactivated_by_others=True)
        cluster.repair("n0")
        for after in (0, 0, 9999):
            cluster.step(after)
        assert (cluster.stopped, cluster.earmarks) == ([name], [])

    def test_deadline_for_the_eviction(self):
        cluster = failed(recovery=DEACTIVATING)
        cluster.step()
        cluster.step(121)
        assert "EvictionTimedOut" in cluster.told("gang")
        assert cluster.stopped == []

    def test_a_pod_that_outlives_the_requeue_earns_another_at_the_deadline(self):
        cluster = failed()
        pods, usage = dict(cluster.pods), cluster.workloads["gang"].usage
        cluster.step()
        cluster.evict("gang", release=False)
        cluster.step()
        cluster.edit("gang", evicted_at=None, reserved_at=cluster.now, usage=usage)
        cluster.step(119)
        assert (cluster.pods, cluster.stopped, list(cluster.told("gang"))) == (pods, [], ["Requeued"])
        cluster.step(2)
        cluster.step()
        assert "was never stopped" in cluster.told("gang")["EvictionTimedOut"]
        assert cluster.stopped == ["gang"]

    @pytest.mark.parametrize(
        ("pod", "finished", "outcome"),
        [({"accepted": True}, "", "Recovered"), ({"state": "failed"}, "failed", "FailedInRecovery")],
    )
    def test_a_pod_on_a_fenced_node_counts_only_once_its_kubelet_answers(self, pod, finished, outcome):
        cluster = failed()
        cluster.step()
        cluster.evict("gang")
        cluster.step(10)
        cluster.admit("gang", ["n0", "n1"], at=cluster.now + 1)
        cluster.edit_pod("gang-0", accepted=False, requests={GPU: 4})
        cluster.step(1)
        assert cluster.workloads["gang"].phase == "queued"
        cluster.edit_pod("gang-0", **pod)
        cluster.edit("gang", finished=finished)
        cluster.step()
        assert outcome in cluster.told("gang")

    def test_deadline_for_the_quota_and_no_second_eviction(self):
        cluster = failed()
        cluster.step()
        for pod in ("gang-0", "gang-1"):
            cluster.edit_pod(pod, state="terminating")
        for after in (0, 121, 0, 9999):
            cluster.step(after)
            assert cluster.inactive == []
        assert "QuotaNotReleased" in cluster.told("gang")

    def test_deadlines_for_parking_and_for_the_whole_recovery(self):
        cluster = failed(*CPU_BORROWER)
        cluster.step()
        cluster.evict_stopped()
        cluster.step()
        cluster.step(601)
        assert (cluster.stopped, list(cluster.told("young"))) == ([], ["Parked", "ParkingTimedOut"])
        cluster.admit("young", ["n3"])
        cluster.step()
        assert cluster.stopped == []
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
        assert json.loads(core_stored.write(core_stored.read(text, kind))) == json.loads(text)


@pytest.mark.parametrize(
    ("fields", "theirs"),
    [({"f:active": {}}, True), ({"f:podSets": {"f:template": {"f:metadata": {"f:labels": {"f:active": {}}}}}}, False)],
    ids=["spec.active", "a label of that name"],
)
def test_who_deactivated_it(fields, theirs):
    metadata = {"name": "job", "managedFields": [{"manager": "someone", "fieldsV1": {"f:spec": fields}}]}
    item = {"metadata": metadata, "spec": {"active": False, "podSets": [{"name": "main"}]}}
    assert decode.workload(raw(item)).deactivated_by_others is theirs
