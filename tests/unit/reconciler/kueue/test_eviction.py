"""The requeue by the condition Evicted, its fallback, and who is told."""

import dataclasses

import pytest

from backstop_core import names
from backstop_reconciler.model import actions, decode, owners
from backstop_reconciler.model.queueing import CheckState
from backstop_reconciler.schedulers.kueue import writes
from backstop_sandbox.objects import queue
from tests.support.planner import specs
from tests.support.planner.build import NOW, Cluster, raw
from tests.support.planner.scenes import CPU_BORROWER, DEACTIVATING, QUEUES, failed, standard


def kinds(plan):
    return [type(action).__name__ for action in plan.actions]


def all_but_the_eviction(cluster):
    for action in cluster.plan().actions:
        if not isinstance(action, actions.Evict):
            cluster.apply(action)


def test_room_is_made_while_the_job_keeps_its_quota():
    cluster = failed(*CPU_BORROWER)
    written = [(type(a).__name__, a.target.name) for a in cluster.step().actions[1:]]
    assert written == [("Advance", "gang"), ("Advance", "young"), ("Evict", "gang")]
    assert (cluster.inactive, cluster.earmarks) == (["young"], [])


def test_a_successor_writes_the_eviction_that_the_record_announces_and_only_once():
    cluster = failed()
    usage = cluster.workloads["gang"].usage
    all_but_the_eviction(cluster)
    assert kinds(cluster.step(1)) == ["Evict"]
    # Kueue admits it again within the second of its first admission, and our watch of its pods lags.
    cluster.edit("gang", evicted_at=None, usage=usage)
    assert "Evict" not in kinds(cluster.step())
    assert len(cluster.workloads["gang"].recovery.requeues) == 1


@pytest.mark.parametrize("written", [True, False], ids=["Kueue ignores it", "the write is refused"])
def test_it_is_deactivated_at_the_deadline(written):
    cluster = failed()
    cluster.step() if written else all_but_the_eviction(cluster)
    cluster.now += 10
    assert set(kinds(cluster.plan())) <= {"Evict"}
    cluster.step(1)
    assert (cluster.inactive, cluster.earmarks) == (["gang"], ["gang"])
    assert "within 10s" in cluster.told("gang")["EvictionIgnored"]
    assert cluster.step(1).actions == []
    cluster.evict("gang")
    assert kinds(cluster.step()) == ["Delete", "Advance"]
    assert (cluster.inactive, len(cluster.workloads["gang"].recovery.requeues)) == ([], 1)


def test_a_job_whose_pods_are_stopping_is_not_deactivated_although_it_keeps_its_quota():
    cluster = failed()
    cluster.step()
    for pod in ("gang-0", "gang-1"):
        cluster.edit_pod(pod, state="terminating")
    assert cluster.step(60).actions == []


def test_a_job_that_kueue_did_not_queue_again_is_woken():
    cluster = failed()
    cluster.step()
    cluster.evict("gang")
    cluster.edit("gang", not_requeued=True)
    assert [kinds(cluster.step()) for _ in range(2)] == [["Wake"], []]


@pytest.mark.parametrize(
    ("settings", "job"),
    [({"recovery": DEACTIVATING}, {}), ({}, {"needs_full_eviction": True}), ({}, {"kind": "PyTorchJob"})],
    ids=["the setting", "a check has changed its pods", "Kubeflow"],
)
def test_what_still_needs_deactivation_gets_an_earmark_first(settings, job):
    cluster = failed(**settings)
    cluster.job("gang", "own", ["n0", "n1"], **job)
    assert kinds(cluster.step()) == ["AddHold", "AddHold", "Advance"]
    assert (cluster.inactive, cluster.earmarks) == (["gang"], ["gang"])


def test_the_eviction_resets_every_admission_check_under_a_manager_of_its_own():
    gang = dataclasses.replace(failed().workloads["gang"], checks=(CheckState("a", "Ready"), CheckState("b", "Ready")))
    [write] = writes.of(actions.Evict(gang, "why"), NOW)
    assert [(c["name"], c["state"]) for c in write.body["status"]["admissionChecks"]] == [
        ("a", "Pending"),
        ("b", "Pending"),
    ]
    assert write.manager not in ("", names.FIELD_MANAGER)


@pytest.mark.parametrize(
    ("kind", "grace", "parked"),
    [("StatefulSet", 30, ["young"]), ("PyTorchJob", 30, ["young"]), ("StatefulSet", 1, []), ("Job", 30, [])],
)
def test_no_two_grace_periods_are_waited_in_turn(kind, grace, parked):
    cluster = failed()
    cluster.job("gang", "own", ["n0", "n1"], kind=kind, pod={"grace": grace}, restart="job")
    cluster.step()
    assert cluster.stopped == ["gang", *parked]


def two_in_one_queue():
    cluster = Cluster(*QUEUES)
    for name, node, owner in (("one", "n0", "own"), ("two", "n1", "own"), ("b1", "n2", "lend"), ("b2", "n3", "lend")):
        cluster.job(name, owner, [node])
    cluster.fail("n0", "one-0")
    cluster.fail("n1", "two-0")
    cluster.step()
    cluster.evict("one")
    cluster.step()
    assert cluster.workloads["two"].running
    return cluster


def test_the_second_job_of_a_queue_keeps_its_quota_until_the_first_has_it_again():
    cluster = two_in_one_queue()
    for name in ("b1", "b2"):
        cluster.evict(name)
    cluster.admit("one", [""], at=NOW + 1)
    cluster.step()
    assert cluster.stopped == ["two"]


def test_but_not_for_long():
    cluster = two_in_one_queue()
    cluster.step(2)
    assert cluster.stopped == ["two"]


def test_quota_that_is_freed_beyond_the_jobs_own_is_held_until_it_is_placed():
    cluster = Cluster(*QUEUES)
    cluster.job("gang", "own", ["n0", "n1"])
    cluster.job("large", "lend", ["n2", "n3"])
    cluster.fail("n0", "gang-0")
    cluster.step()
    cluster.evict("gang")
    cluster.evict("large")
    cluster.admit("gang", ["n1", ""], at=NOW + 1)
    cluster.step(1)
    assert sum(w.devices for w in cluster.workloads.values() if w.queue) == 32
    cluster.edit_pod("gang-1", node="n2")
    cluster.step(1)
    assert (cluster.earmarks, cluster.held) == ([], {"own": 8})


def test_the_events_name_who_was_really_evicted_even_if_it_is_gone():
    cluster = failed()
    cluster.step()
    cluster.evict("gang")
    cluster.evict("old", by="gang")
    del cluster.workloads["old"]
    cluster.admit("gang", ["n1", "n2"], at=NOW + 1)
    cluster.step(1)
    told = cluster.told("gang")
    assert told["Requeued"].endswith("Kueue is expected to preempt default/young for it")
    assert told["Recovered"].endswith("Evicted for it: default/old (preempted)")
    assert "Job default/gang" in (message := cluster.told("old")["PreemptedForRecovery"])
    assert "GPU 0000:3b:00 on node n0" in message
    assert (cluster.told("young"), list(cluster.take().index.evicted_for["gang"])) == ({}, [])


def test_a_job_that_was_preempted_when_the_gang_first_started_is_not_named():
    cluster = standard()
    cluster.evict("young", by="gang")
    cluster.now += 60
    cluster.fail("n0", "gang-0")
    cluster.step()
    cluster.evict("gang")
    cluster.admit("gang", ["n1", "n3"], at=cluster.now + 1)
    cluster.step(1)
    assert cluster.told("gang")["Recovered"].endswith("No other job was evicted for it")


def test_nothing_moves_while_the_scheduler_may_have_missed_a_fence():
    cluster = failed()
    cluster.snapshot = dataclasses.replace(cluster.snapshot, doubted_fences=frozenset({"n0"}))
    probe = cluster.step().probe
    assert (cluster.stopped, cluster.held, [node.name for node in probe.nodes]) == ([], {"own": 8}, ["n0"])
    assert {notice.reason for notice in probe.notices} == {"WaitingForScheduler"}


@pytest.mark.parametrize(
    ("setting", "annotation", "inactive", "named"),
    [
        ("wait", "", ["gang"], "recovery.whenUnsure is wait"),
        ("requeue", "", [], "recovery.whenUnsure is requeue"),
        ("wait", "requeue", ["gang"], "only with recovery.jobsMayRequeueWhenUnsure"),
        ("wait, unless a job says so", "requeue", [], "overrides recovery.whenUnsure"),
        ("requeue", "wait", ["gang"], "when-unsure says wait"),
        ("requeue", "yes", ["gang"], "should be wait or requeue, not 'yes'"),
    ],
)
def test_what_cannot_be_judged_is_named_with_what_decides_it(setting, annotation, inactive, named):
    setting, _, unless = setting.partition(", ")
    cluster = failed(recovery={"whenUnsure": setting, "jobsMayRequeueWhenUnsure": bool(unless)})
    cluster.job("gang", "own", ["n0", "n1"], pod={"resourceClaims": [{"name": "imex"}]})
    job = raw({"metadata": {"name": "gang", "annotations": {names.WHEN_UNSURE_ANNOTATION: annotation}}}, uid="Job gang")
    cluster.owners["Job gang"] = owners.decode_owner("batch/v1", "Job", job)
    cluster.step()
    assert cluster.inactive == inactive
    assert "a resource claim" in (message := cluster.told("gang")["Requeued"])
    assert named in message


class TestWaiting:
    @staticmethod
    def waiting(own=16, **settings):
        """The gang's queue also runs two younger jobs, which its policy does not let it preempt."""
        cluster = Cluster(*queue("own", own), *queue("idle", 32 - own), **settings)
        cluster.job("gang", "own", ["n0", "n1"], age=200)
        cluster.job("second", "own", ["n2"])
        cluster.job("third", "own", ["n3"])
        cluster.fail("n0", "gang-0")
        cluster.step()
        cluster.evict("gang")
        cluster.step()
        return cluster

    def test_its_quota_is_kept_and_handed_over_once_there_is_room(self):
        cluster = self.waiting()
        assert [w.devices for w in cluster.workloads.values() if w.hold and w.hold.earmark_for] == [16]
        assert "guaranteed" not in cluster.told("gang")["Requeued"]
        assert "kept for it, for 10m at most" in cluster.told("gang")["WaitingForCapacity"]
        cluster.evict("third")
        assert kinds(cluster.step(1)) == ["Delete", "Wake"]

    def test_only_for_a_bounded_time(self):
        cluster = self.waiting()
        cluster.step(599)
        assert cluster.earmarks == ["gang"]
        cluster.step(1)
        assert cluster.earmarks == []

    def test_what_is_kept_makes_no_borrower_of_a_queue_that_was_none(self):
        cluster = self.waiting(own=32)
        assert cluster.earmarks == ["gang"]
        assert sum(w.devices for w in cluster.workloads.values() if w.queue == "own") == 32

    @pytest.mark.parametrize("recovery", [{"keepRoomFor": "0s"}, {"holds": False}])
    def test_not_where_it_is_turned_off(self, recovery):
        assert self.waiting(recovery=recovery).earmarks == []

    def test_nothing_is_kept_for_a_borrower(self):
        cluster = standard()
        cluster.fail("n3", "young-0")
        cluster.step()
        assert (cluster.stopped, cluster.earmarks) == (["young"], [])


def test_a_job_that_a_volume_ties_to_the_lost_node_waits_for_the_repair_however_long_it_takes():
    cluster = failed()
    del cluster.pods["gang-1"]
    cluster.job("gang", "own", ["n0"], pod=specs.mounts("data"))
    volume, claim = map(raw, specs.bound("data", "n0"))
    cluster.index.surroundings.put_volume(None, decode.volume(volume))
    cluster.index.surroundings.put_claim(None, decode.claim(claim))
    cluster.step()
    cluster.evict("gang")
    for _ in range(10):
        cluster.step(600)
    assert (cluster.stopped, cluster.earmarks) == (["gang"], [])
    assert "volume pv-data (claim data)" in cluster.told("gang")["WaitingForCapacity"]
    cluster.repair("n0")
    cluster.step()
    assert (cluster.stopped, cluster.workloads["gang"].phase) == ([], "queued")


def test_a_hold_that_cannot_be_made_stops_no_other_cohorts_recovery():
    far = *queue("far", 16, cohort="far"), *queue("far-lend", 0, cohort="far")
    cluster = Cluster(*queue("own", 16), *queue("lend", 0), *far)
    for node, name in enumerate(("own", "far", "lend", "far-lend")):
        cluster.job(name, name, [f"n{node}"])
    cluster.fail("n0", "own-0")
    cluster.fail("n1", "far-0")
    [ours] = (action for steps in cluster.plan().holds for action in steps if action.queue.name == "own")
    cluster.apply(ours)
    assert [a.target.name for steps in cluster.plan().steps for a in steps if isinstance(a, actions.Evict)] == ["own"]


def test_a_large_job_whose_pods_go_slowly_is_not_deactivated():
    cluster = failed()
    cluster.step()
    del cluster.pods["gang-1"]
    assert cluster.step(60).actions == []


def test_a_new_leader_tries_the_eviction_before_it_falls_back():
    cluster = failed()
    all_but_the_eviction(cluster)
    cluster.snapshot = dataclasses.replace(cluster.snapshot, leading_since=NOW + 15)
    assert kinds(cluster.step(16)) == ["Evict"]


def test_a_late_eviction_marks_the_pods_made_since_and_minds_an_opt_out():
    cluster = failed()
    cluster.owner("Job", "gang", saved_by_mark=True)
    all_but_the_eviction(cluster)
    cluster.edit_pod("gang-1", disruption_target=False)
    assert kinds(cluster.plan()) == ["MarkPod", "Evict"]
    cluster.edit("gang", ignored=True)
    assert "Evict" not in kinds(cluster.plan())


def test_an_earmark_that_kueue_evicts_is_made_again_only_after_a_pause():
    cluster = TestWaiting.waiting()
    [earmark] = (name for name in cluster.workloads if name.startswith("earmark"))
    cluster.evict(earmark, release=False)
    assert [cluster.step(after) and cluster.earmarks for after in (0, 0, 1)] == [[], [], ["gang"]]


@pytest.mark.parametrize(("within", "wants", "kept"), [("Never", 0, 8), ("Never", 8, 0), ("LowerPriority", 0, 0)])
def test_free_quota_is_kept_in_another_queue_only_where_that_harms_none_of_its_jobs(within, wants, kept):
    other = queue("other", 32, preemption={"withinClusterQueue": within})
    cluster = Cluster(*queue("own", 16), *other, nodes=6)
    cluster.job("gang", "own", ["n0", "n1"])
    for node in range(2, 6):
        cluster.job(f"small{node}", "other", [f"n{node}"], gpus=4)
    if wants:
        cluster.job("next", "other", 2, wants)
    cluster.fail("n0", "gang-0")
    cluster.step()
    cluster.evict("gang")
    cluster.admit("gang", ["n1", ""], at=NOW + 1)
    cluster.step(1)
    assert sum(w.devices for w in cluster.workloads.values() if w.hold and w.hold.earmark_for) == kept


def test_the_quota_that_a_parked_borrower_frees_is_kept_from_its_own_queues_backlog():
    cluster = Cluster(*queue("own", 24, cpu=0), *queue("other", 16), nodes=5)
    cluster.job("gang", "own", ["n0"])
    cluster.job("large", "other", ["n1", "n2", "n3", "n4"])
    cluster.job("next", "other", 1)
    cluster.fail("n0", "gang-0")
    cluster.step()
    assert cluster.stopped == ["gang", "large"]
    cluster.evict("large")
    cluster.step(1)
    assert sum(w.devices for w in cluster.workloads.values() if w.hold and w.hold.queue == "other") == 16


@pytest.mark.parametrize(("autoscaled", "inactive"), [([], ["gang"]), (["gpu"], [])])
def test_a_gang_that_fits_in_quota_but_on_no_nodes_stays_out_of_the_queue(autoscaled, inactive):
    """In the queue it could preempt in vain, if another job took the free quota first."""
    cluster = Cluster(*queue("own", 16), *queue("lend", 0), nodes=2, recovery={"autoscaledFlavors": autoscaled})
    for name in ("small-0", "small-1"):
        cluster.node(name, gpus=4)
    cluster.job("gang", "own", ["n0", "n1"])
    cluster.fail("n0", "gang-0")
    cluster.step()
    cluster.evict("gang")
    cluster.step(1)
    assert cluster.inactive == inactive


def test_a_job_is_not_said_to_wait_before_it_has_been_stopped():
    cluster = failed(*queue("own", 32, reclaim="Never"), *queue("lend", 0))
    cluster.step()
    assert cluster.told("gang").keys() == {"Requeued"}
    cluster.evict_stopped()
    cluster.step()
    assert "WaitingForCapacity" in cluster.told("gang")
