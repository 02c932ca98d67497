"""Which gangs are restarted, how, and only once."""

import pytest

from backstop_reconciler.model import actions
from backstop_reconciler.model.kubernetes import Taint
from backstop_reconciler.planning import observe_mode
from tests.support.planner import volcano_objects
from tests.support.planner.volcano_gangs import DELETED, QUEUES, RESTART, TAGGED, Gangs
from tests.support.planner.volcano_objects import group, running


def test_the_event_names_the_victims():
    cluster = Gangs(running("gang", "own", ["n0"], 8) + running("other", "own", ["n1"], 8))
    cluster.run()
    assert "Volcano can reclaim from default/b, and is expected to do so" in cluster.told("gang")["Requeued"]


def test_it_is_recorded_first_done_once_and_closed():
    cluster = Gangs()
    assert cluster.run(0) == []
    assert sorted(cluster.run(0, 1, 1, 60)) == DELETED
    assert "room for only 1 of the 2 pods" in cluster.told("gang")["Requeued"]
    cluster.replace_pods("n1", "n2")
    assert sorted(cluster.run()) == DELETED
    assert [record.outcome for record in cluster.state.restarts.values()] == ["Recovered"]
    cluster.run(3600)
    assert cluster.state.restarts == {}


@pytest.mark.parametrize(
    ("retries", "version", "soon", "later"),
    [(0, "", TAGGED, DELETED), (2, "", TAGGED, []), (1, "v1.12.1", DELETED, []), (2, "v1.12.1", [], [])],
    ids=["the annotation first", "only the annotation", "old and affordable", "old and out of retries"],
)
def test_a_restart_policy_never_costs_the_last_retry(retries, version, soon, later):
    cluster = Gangs(Gangs.gang(policies=[RESTART], status={"retryCount": retries}), volcano={"version": version})
    assert sorted(cluster.run()) == soon
    assert sorted(cluster.run(20, 0)[len(soon) :]) == later


BATCH_JOB = {"apiVersion": "batch/v1", "kind": "Job", "name": "gang", "uid": "j", "controller": True}
OWNED = [
    {**BATCH_JOB, "metadata": {"name": "gang", "uid": "j"}},
    *group("gang", "own", ["n0", "n1"], 8, owner=BATCH_JOB),
]
OPTED_OUT = Gangs.gang()
OPTED_OUT[0]["metadata"]["labels"] = {"gpu-backstop/ignore": "true"}
LEFT_ALONE = {
    "abort on eviction": ({"gang": Gangs.gang(policies=[{**RESTART, "action": "AbortJob"}])}, "WouldNotSurvive"),
    "terminate on anything": (
        {"gang": Gangs.gang(policies=[{"events": ["*"], "action": "TerminateJob"}])},
        "WouldNotSurvive",
    ),
    "abort on the kill code": (
        {"gang": Gangs.gang(policies=[{"exitCode": 137, "action": "AbortJob"}])},
        "WouldNotSurvive",
    ),
    "bare pods": ({"gang": list(group("gang", "own", ["n0", "n1"], 8))}, "WouldNotSurvive"),
    "a batch Job": ({"gang": OWNED}, "WouldNotSurvive"),
    "already restarting": ({"gang": Gangs.gang(status={"state": {"phase": "Restarting"}})}, "AlreadyStopping"),
    "a closed queue": ({"queues": [{**QUEUES[0], "status": {"state": "Closed"}}]}, "QueueClosed"),
    "opted out": ({"gang": OPTED_OUT}, "OptedOut"),
    "observe mode": ({"mode": "observe"}, "WouldRequeue"),
    "an open breaker": ({"breaker": {"nodes": 0}}, "BreakerOpen"),
    "the cap": ({"recovery": {"maxRequeuesPerHour": 0}}, "RequeueLimit"),
}


@pytest.mark.parametrize(("set_up", "reason"), LEFT_ALONE.values(), ids=LEFT_ALONE)
def test_left_alone(set_up, reason):
    cluster = Gangs(**set_up)
    assert (cluster.run(), list(cluster.told("gang"))) == ([], [reason])


def test_the_version_in_the_schedulers_image_protects_the_last_retry():
    cluster = Gangs(Gangs.gang(policies=[RESTART], status={"retryCount": 2}))
    metadata, container = {"name": "scheduler", "namespace": "volcano-system"}, {"image": "vc-scheduler:v1.12.1"}
    cluster.items.append({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [container]}})
    assert (cluster.run(), list(cluster.told("gang"))) == ([], ["WouldNotSurvive"])


def test_a_record_lasts_as_long_as_its_gang_may_wait():
    cluster = Gangs(recovery={"maxWait": "4h"})
    cluster.run()
    cluster.replace_pods("", "")
    cluster.run(7200)
    assert [record.phase for record in cluster.state.restarts.values()] == ["queued"]
    cluster.run(7201)
    assert "RecoveryTimedOut" in cluster.told("gang")


def test_a_job_between_two_groups_has_been_stopped_however_late_we_look():
    cluster = Gangs()
    cluster.run(0, 0)
    cluster.items.remove(next(item for item in cluster.items if item["kind"] == "PodGroup"))
    cluster.run(121)
    assert [record.phase for record in cluster.state.restarts.values()] == ["queued"]


def test_blocked_reclaim_is_told_with_its_fix():
    cluster = Gangs(conf=volcano_objects.FIRST_SUGGESTION)
    cluster.run()
    cluster.replace_pods("", "")
    cluster.run(10)
    assert "Fix: Set enableReclaimable: false on gang" in cluster.told("gang")["ReclaimBlocked"]


@pytest.mark.parametrize(
    ("metadata", "phase", "pods", "outcome"),
    [
        ({"deletionTimestamp": "2025-01-01T00:00:00Z"}, "Pending", "Pending", ""),
        ({}, "Completed", "Pending", ""),
        ({}, "Completed", "Succeeded", "Finished"),
    ],
    ids=["is being deleted", "seems complete while its pods are replaced", "completes"],
)
def test_a_group_that_ends_while_it_waits_is_not_judged(metadata, phase, pods, outcome):
    cluster = Gangs(conf=volcano_objects.FIRST_SUGGESTION)
    cluster.run()
    cluster.replace_pods("", "")
    found = next(item for item in cluster.items if item["kind"] == "PodGroup")
    found["metadata"] |= metadata
    found["status"] = {"phase": phase}
    for item in cluster.items:
        if item["metadata"]["name"].startswith("gang-"):
            item["status"] = {"phase": pods}
    cluster.run(10)
    assert "ReclaimBlocked" not in cluster.told("gang")
    assert [record.outcome for record in cluster.state.restarts.values()] == [outcome]


@pytest.mark.parametrize(
    ("pods", "job", "outcome"),
    [("Running", "Running", "Recovered"), ("Failed", "Failed", "FailedInRecovery"), ("Failed", "Aborted", "Finished")],
)
def test_a_gang_has_not_recovered_until_the_kubelets_take_its_pods(pods, job, outcome):
    cluster = Gangs()
    cluster.run()
    cluster.replace_pods("n1", "n2")
    new = [item for item in cluster.items if item["metadata"]["name"].startswith("gang-")]
    new[1]["status"] = {"phase": "Pending"}
    cluster.run(10)
    assert list(cluster.told("gang")) == ["Requeued"]

    new[1]["status"] = {"phase": pods}
    next(item for item in cluster.items if item["kind"] == "Job")["status"] = {"state": {"phase": job}}
    if job != "Running":
        cluster.items.remove(next(item for item in cluster.items if item["kind"] == "PodGroup"))
    cluster.run()

    assert [record.outcome for record in cluster.state.restarts.values()] == [outcome]
    assert ("gang-1 failed on node n2" in cluster.told("gang").get("FailedInRecovery", "")) == (job == "Failed")


def test_a_policy_on_waiting_pods_could_spend_the_last_retry_whatever_we_annotate():
    policy = {"event": "PodPending", "action": "RestartJob", "timeout": "1m"}
    cluster = Gangs(Gangs.gang(policies=[policy], status={"retryCount": 2}))
    assert (cluster.run(), list(cluster.told("gang"))) == ([], ["WouldNotSurvive"])


@pytest.mark.parametrize(("pool", "done"), [("gpu", DELETED), ("other", [])])
def test_its_new_pods_are_placed_by_the_rules_of_the_old(pool, done):
    gang = Gangs.gang()
    for pod in (item for item in gang if item["kind"] == "Pod"):
        pod["spec"] |= {"tolerations": [{"key": "dedicated", "operator": "Exists"}], "nodeSelector": {"pool": "gpu"}}
    cluster = Gangs(gang, volcano={"version": "v1.12.1"})
    for name in ("n2", "n3"):
        cluster.node(name, taints=(Taint("dedicated", "ml"),), labels={"pool": pool})
    assert sorted(cluster.run()) == done


def test_an_unbound_pod_of_a_batch_job_is_marked_too():
    policy = {"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]}
    job = {**OWNED[0], "spec": {"podFailurePolicy": policy}}
    cluster = Gangs([job, *group("gang", "own", ["n0", "n1", ""], 8, owner=BATCH_JOB, minMember=2)])
    cluster.run(0)
    steps = {steps[0].pod.name: [type(action) for action in steps] for steps in cluster.plan().steps}
    assert steps == {f"gang-{index}": [actions.MarkPod, actions.DeletePod] for index in range(3)}


def test_a_pod_that_fails_at_the_end_of_a_long_grace_period_ends_nothing():
    cluster = Gangs()
    cluster.run(0, 0, 0, 0, 130)
    next(item for item in cluster.items if item["metadata"]["name"] == "gang-1")["status"] = {"phase": "Failed"}
    cluster.run(0)
    assert [record.phase for record in cluster.state.restarts.values()] == ["queued"]


def test_a_plan_that_is_discarded_records_no_restart():
    cluster = Gangs()
    saved = [action for action in cluster.plan().actions if isinstance(action, actions.SaveState)]
    assert (
        [len(action.state.restarts) for action in saved],
        observe_mode.without_disruption(cluster.plan()).actions,
    ) == ([1], [])


def test_a_gang_that_runs_at_its_minimum_is_not_called_recovered():
    gang = running("gang", "own", ["n0", "n1", "n1"], 4, minAvailable=2)
    gang[1]["spec"]["minMember"] = 2
    cluster = Gangs(gang)
    cluster.run()
    cluster.replace_pods("n1", "n1", "")
    outcomes = [[record.outcome for record in cluster.state.restarts.values()] for _ in map(cluster.step, (0, 5, 130))]
    assert outcomes == [[""], [""], ["Shrunk"]]
