"""Jobs that are moved while they still work."""

import dataclasses

import pytest
from msgspec.structs import replace

from backstop_core import names
from backstop_core.faults import HealthRecord
from backstop_core.notices import Ref
from backstop_reconciler.model import stored
from backstop_reconciler.model.kubernetes import image_id
from backstop_reconciler.model.maintenance import Request
from backstop_reconciler.planning import rehearsal
from backstop_sandbox.objects import queue
from tests.support.planner.build import Cluster
from tests.support.planner.recorded import Recorded
from tests.support.planner.scenes import QUEUES, standard
from tests.support.planner.volcano_gangs import Gangs


def steps(cluster, count=4):
    return [cluster.step() for _ in range(count)][-1]


def obstacles(plan):
    return {uid: decision.obstacle.code for uid, decision in plan.decisions.items() if decision.obstacle}


def roomy(jobs, **settings):
    cluster = Cluster(*queue("own", 8 * 16), nodes=16, **settings)
    for name, nodes in jobs.items():
        cluster.job(name, "own", nodes)
    return cluster


def test_nothing_moves_until_all_nodes_have_had_time_to_be_marked():
    cluster = standard()
    cluster.maintain("n0")
    cluster.now -= 1
    assert (steps(cluster).actions, cluster.inactive) == ([], [])
    cluster.maintain("n1")
    steps(cluster)
    assert (cluster.inactive, cluster.held) == (["old", "young"], {"own": 16})


def test_all_that_a_large_borrower_frees_is_held_while_the_gang_runs_on():
    cluster = Cluster(*QUEUES)
    cluster.job("gang", "own", ["n0", "n1"])
    cluster.job("large", "lend", ["n2", "n3"])
    cluster.maintain("n0")
    steps(cluster)
    assert cluster.inactive == ["large"]
    assert sum(sum(w.usage.values()) for w in cluster.workloads.values() if w.hold) == 16


def test_calling_it_off_returns_the_borrower_and_the_quota():
    cluster = standard()
    cluster.maintain("n0")
    cluster.step()
    cluster.evict("young")
    cluster.node("n0", request=None)
    steps(cluster)
    assert (cluster.inactive, cluster.held, cluster.earmarks, cluster.nodes["n0"].cordoned) == ([], {}, [], False)


@pytest.mark.parametrize(
    ("jobs", "moved"),
    [
        ({name: [f"n{at}"] for at, name in enumerate("abcdef")}, ["a", "b", "c", "d"]),
        ({"a": ["n0", "n1", "n2"], "b": ["n3", "n4"], "c": ["n5"]}, ["a", "c"]),
        ({"a": [f"n{at}" for at in range(5)], "b": ["n5"]}, ["a"]),
    ],
    ids=["four at once", "no gang is split", "a larger gang goes alone"],
)
def test_the_limit_on_nodes_that_are_being_emptied(jobs, moved):
    cluster = roomy(jobs)
    cluster.maintain(*(f"n{at}" for at in range(6)))
    plan = steps(cluster)
    assert cluster.inactive == moved
    assert obstacles(plan) == dict.fromkeys(jobs.keys() - moved, "WaitingItsTurn")


def test_jobs_without_room_do_not_keep_a_later_one_from_its_turn():
    cluster = Cluster(*queue("own", 8 * 41), nodes=41)
    cluster.job("half", "own", ["n40"], gpus=4)
    for at in range(40):
        cluster.job(f"j{at:02}", "own", [f"n{at}"], gpus=4 if at == 33 else 8)
    cluster.maintain(*(f"n{at}" for at in range(40)))
    for _ in range(5):
        cluster.step(2)
    assert cluster.inactive == ["j33"]


def test_a_job_at_its_cap_on_requeues_is_moved_and_the_move_is_not_counted():
    cluster = roomy({"gang": ["n0"]})
    earlier = stored.Recovery(1, "done", requeues=(cluster.now - 5,) * 3)
    cluster.edit("gang", recovery=earlier)
    cluster.maintain("n0")
    steps(cluster)
    assert (cluster.inactive, cluster.workloads["gang"].recovery.requeues) == (["gang"], earlier.requeues)


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"ignored": True}, "OptedOut"),
        ({"kind": ""}, "WouldNotSurvive"),
        ({"pod": {"tolerations": [{"operator": "Exists"}]}}, "DrainBlocked"),
    ],
)
def test_some_jobs_stay_even_at_the_deadline(changes, code):
    cluster = roomy({})
    cluster.job("gang", "own", ["n0"], **changes)
    cluster.maintain("n0", by=1)
    assert (obstacles(steps(cluster)), cluster.inactive) == ({"gang": code}, [])


def test_a_save_may_outlast_every_deadline_of_a_recovery():
    cluster = roomy({})
    cluster.job("gang", "own", ["n0"], pod={"grace": 3600})
    cluster.maintain("n0")
    steps(cluster)
    cluster.edit_pod("gang-0", state="terminating", deadline=cluster.now + 3600)
    pod = cluster.pods["gang-0"]
    cluster.evict("gang")
    cluster.pods["gang-0"] = pod

    cluster.step(3000)
    steps(cluster)
    assert (cluster.inactive, cluster.earmarks.count("gang")) == (["gang"], 1)
    del cluster.pods["gang-0"]
    steps(cluster)
    assert (cluster.inactive, cluster.workloads["gang"].recovery.phase) == ([], "queued")


def test_a_fault_takes_the_room_that_was_being_made_and_goes_first():
    cluster = Cluster(*QUEUES)
    for name, team, node in (("gang", "own", "n0"), ("hit", "own", "n1"), ("b", "lend", "n2"), ("big", "own", "n3")):
        cluster.job(name, team, [node])
    cluster.maintain("n0")
    cluster.step()
    cluster.fail("n1", "hit-0")
    plan = steps(cluster)
    assert "hit" in cluster.stopped
    assert plan.routes["hit"].has_room
    assert (obstacles(plan), cluster.workloads["gang"].active) == ({"gang": "WaitingForCapacity"}, True)


def ending(cluster, name, grace):
    """Kueue evicts the job, and its pod has this long to end."""
    pod = dataclasses.replace(cluster.pods[f"{name}-0"], state="terminating", deadline=cluster.now + grace)
    cluster.evict(name)
    cluster.pods[pod.name] = pod


@pytest.mark.parametrize("borrower", ["is deleted with its Workload", "outlasts maxPark"])
def test_the_room_stays_held_while_a_borrowers_pod_ends(borrower):
    cluster = Cluster(*queue("own", 16), *queue("lend", 0), nodes=2)
    cluster.job("gang", "own", ["n0"])
    cluster.job("b", "lend", ["n1"], pod={"grace": 900})
    cluster.maintain("n0")
    cluster.step()
    ending(cluster, "b", 900)
    if "deleted" in borrower:
        del cluster.workloads["b"]

    cluster.step(800)
    steps(cluster)
    assert (cluster.held, "gang" in cluster.inactive) == ({"own": 8}, False)
    del cluster.pods["b-0"]
    cluster.step(100)
    assert "gang" in cluster.inactive


def test_another_borrower_is_parked_if_the_first_ones_pod_cannot_end():
    cluster = standard()
    cluster.maintain("n0")
    cluster.step()
    ending(cluster, "young", 0)
    cluster.step(1)
    assert cluster.inactive == ["young"]
    cluster.step(10)
    assert cluster.inactive == ["old", "young"]


def replicas(cluster, *nodes):
    owner = cluster.owner("ReplicaSet", "web")
    for at, node in enumerate(nodes):
        cluster.job(f"pod-{at}", "own", [node], kind="", age=100 - at)
        cluster.edit(f"pod-{at}", owners=(Ref("v1", "Pod", "default", f"pod-{at}-0", cluster.pods[f"pod-{at}-0"].uid),))
        cluster.edit_pod(f"pod-{at}-0", owner=owner)


@pytest.mark.parametrize("first_stays", [False, True])
def test_one_replica_moves_at_a_time_and_one_that_stays_holds_up_no_other(first_stays):
    replicas(cluster := roomy({}), "n0", "n1")
    cluster.edit("pod-0", ignored=first_stays)
    cluster.maintain("n0", "n1")
    steps(cluster)
    assert cluster.inactive == ["pod-1" if first_stays else "pod-0"]


def test_the_next_replica_waits_for_a_successor_that_has_not_been_made_yet():
    replicas(cluster := roomy({}), "n0", "n1")
    cluster.maintain("n0", "n1")
    cluster.step()
    del cluster.pods["pod-0-0"], cluster.workloads["pod-0"]
    assert (obstacles(steps(cluster)), cluster.inactive) == ({"pod-1": "WaitingItsTurn"}, [])
    replicas(cluster, "n5")
    steps(cluster)
    assert cluster.inactive == ["pod-1"]


@pytest.mark.parametrize("what", ["jobs of several sizes", "replicas", "a StatefulSet"])
def test_a_dry_run_gives_each_borrower_and_each_free_node_to_one_job(what):
    cluster = Cluster(*queue("own", 24), *queue("lend", 0), nodes=3)
    if what == "replicas":
        replicas(cluster, "n0", "n1")
    elif what == "a StatefulSet":
        cluster.job("web", "own", ["n0", "n1"], kind="StatefulSet")
    else:
        cluster.job("large", "own", ["n0"])
        cluster.job("small", "own", ["n1"], gpus=6)
    cluster.job("b", "lend", ["n2"])

    plan = rehearsal.of_maintenance(
        cluster.take(), cluster.settings, cluster.now, dict.fromkeys(["n0", "n1"], Request("x"))
    )

    assert list(obstacles(plan).values()) == ["WaitingForCapacity"]
    victims = [victim.uid for route in plan.routes.values() for victim in route.forecast.victims]
    assert victims == ([] if what == "a StatefulSet" else ["b"])


def test_a_job_that_a_fault_may_have_hit_stays_in_sight():
    cluster = Cluster(*queue("own", 16), nodes=2)
    cluster.job("gang", "own", ["n0", "n1"], gpus=6)
    cluster.fail("n0", named=False)
    cluster.maintain("n1")
    [down] = steps(cluster).down
    assert "failed (lost), which may have hit this job" in down.status.message


def test_work_on_emptied_nodes_opens_no_breaker_and_is_no_failure_in_the_history():
    history = Recorded(cluster := roomy({}, recovery={"lostNodes": ["NotReady", "Cordoned"]}))
    due = [f"n{at}" for at in range(8)]
    cluster.maintain(*due)
    history.step()
    for node in due[:4]:
        cluster.node(node, ready=False)
    history.step()
    history.step(100)
    assert (history.summary()["incidents"], history.summary()["maintenance"]) == (0, 8)

    for node in due[4:]:
        cluster.fail(node)
    history.step(1)
    assert cluster.state.breaker_from is None
    cluster.node("n4", record=replace(HealthRecord(1), cleared_at=cluster.now), taints=())
    history.step(1)
    of_n4 = [(i["maintenance"], bool(i["endedAt"])) for i in history.described() if i["node"] == "n4"]
    assert of_n4 == [(True, True), (False, True), (True, False)]


def test_no_repair_starts_under_a_technician():
    cluster = roomy({}, repair={"mode": "request", "startAfter": "0s"})
    cluster.maintain("n0")
    cluster.fail("n0")
    steps(cluster)
    assert (cluster.nodes["n0"].repair.phase, cluster.nodes["n0"].conditions) == ("waiting", ())
    cluster.node("n0", request=None)
    steps(cluster)
    assert cluster.nodes["n0"].conditions[0][:2] == (names.REPAIR_CONDITION, "True")


@pytest.mark.parametrize("by", ["", 1], ids=["no deadline", "past its deadline"])
def test_a_volcano_gang_that_has_no_room_restarts_only_at_its_deadline(by):
    cluster = Gangs(borrower="own")
    cluster.repair("n0")
    cluster.maintain("n0", by=by)
    assert len(cluster.run()) == (2 if by else 0)


def test_a_volcano_gang_that_has_room_restarts():
    cluster = Gangs()
    cluster.repair("n0")
    cluster.node("n3")
    cluster.maintain("n0")
    assert len(cluster.run()) == 2


@pytest.mark.parametrize("difference", ["none", "grace", "image", "grace and a higher priority"])
def test_among_equal_borrowers_the_one_whose_node_is_of_use_soonest_goes(difference):
    cluster = Cluster(*QUEUES)
    cluster.job("gang", "own", ["n0", "n1"])
    is_quick, priority = "grace" in difference, int("priority" in difference)
    cluster.job("old", "lend", ["n2"], age=90, priority=priority, pod={"grace": 5 if is_quick else 30})
    cluster.job("young", "lend", ["n3"], age=50, pod={"grace": 30})
    if difference == "image":
        cluster.node("n2", images=frozenset({image_id("docker.io/library/trainer:latest")}))
    cluster.fail("n0", "gang-0")
    [victim] = cluster.plan().routes["gang"].forecast.victims
    assert victim.uid == ("old" if difference in ("grace", "image") else "young")
