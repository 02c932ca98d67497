"""Restarts that are interrupted, gangs that compete, and what the commands say of gangs."""

import pytest

from backstop_cli import explain as command
from backstop_reconciler.fleet import state_size
from backstop_reconciler.model import actions
from backstop_reconciler.model.findings import Subject
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.status import drill, explain_job
from tests.support.planner.volcano_gangs import DELETED, RESTART, TAGGED, Gangs
from tests.support.planner.volcano_objects import GPU, group, running, vcjob


def half_done(**set_up):
    cluster = Gangs(**set_up)
    cluster.run(0)
    cluster.apply(min(cluster.plan().actions, key=lambda action: action.target.name))
    return cluster


def set_mode(cluster, mode):
    cluster.settings = cluster.settings.model_copy(update={"mode": mode})


@pytest.mark.parametrize("away", [121, 86_400])
def test_a_restart_is_finished_after_downtime(away):
    cluster = half_done()
    assert cluster.run(away, 0) == DELETED
    cluster.replace_pods("n1", "n2")
    cluster.run(1)
    assert list(cluster.told("gang")) == ["Requeued", "Recovered"]


def test_a_gang_that_came_back_while_we_were_down_has_recovered():
    cluster = Gangs()
    cluster.run(0, 0)
    cluster.replace_pods("n1", "n2")
    cluster.run(86_400)
    assert list(cluster.told("gang")) == ["Requeued", "Recovered"]


def test_observe_mode_pauses_a_restart_and_enforce_mode_finishes_it():
    cluster = half_done()
    set_mode(cluster, "observe")
    assert cluster.run(*[40] * 10) == DELETED[:1]
    assert "its last 1 old pod" in cluster.told("gang")["WouldRequeue"]
    set_mode(cluster, "enforce")
    assert cluster.run() == DELETED
    assert "EvictionTimedOut" not in cluster.told("gang")


def test_a_restart_that_touched_nothing_is_called_off_if_the_node_was_repaired_meanwhile():
    cluster = Gangs()
    cluster.run(0)
    cluster.repair("n0")
    assert (cluster.run(3600, 0), list(cluster.told("gang"))) == ([], ["RecoveryAbandoned"])


def test_downtime_does_not_use_up_the_annotations_time():
    cluster = Gangs(Gangs.gang(policies=[RESTART]))
    assert sorted(cluster.run(0, 121, 0, 15)) == TAGGED
    assert sorted(cluster.run(1)[2:]) == DELETED


@pytest.mark.parametrize("away", [0, 1000])
def test_deletions_that_keep_failing_time_out(away):
    cluster = Gangs()
    apply = cluster.apply
    cluster.apply = lambda action: None if isinstance(action, actions.DeletePod) else apply(action)
    cluster.run(0, away, *[10] * 8)
    assert "EvictionTimedOut" not in cluster.told("gang")
    cluster.run(*[10] * 5)
    assert "EvictionTimedOut" in cluster.told("gang")


def two_gangs(**settings):
    return Gangs(running("gang", "own", ["n0"], 8) + running("second", "own", ["n1"], 8), **settings)


@pytest.mark.parametrize("later", [0, 1, 3], ids=["together", "just recorded", "already stopped"])
@pytest.mark.parametrize("idle", [False, True], ids=["a borrower's node", "an idle node"])
def test_two_gangs_are_not_promised_one_node(later, idle):
    cluster = two_gangs()
    if idle:
        cluster.items = [item for item in cluster.items if item["metadata"]["name"] not in ("b", "b-0")]
    for _ in range(later):
        cluster.step(1)
    cluster.fail("n1", "second-0")
    cluster.run()
    assert ("healthy nodes" if idle else "reclaim from default/b") in cluster.told("gang")["Requeued"]
    assert "must wait: the room is expected to go to default/gang first" in cluster.told("second")["Requeued"]


@pytest.mark.parametrize(("mode", "reason"), [("enforce", "Requeued"), ("observe", "WouldRequeue")])
def test_two_gangs_take_a_borrower_each(mode, reason):
    cluster = two_gangs(mode=mode)
    cluster.node("n3")
    cluster.items += running("c", "lend", ["n3"], 8)
    cluster.fail("n1", "second-0")
    cluster.run()
    assert "from default/b," in cluster.told("gang")[reason]
    assert "from default/c," in cluster.told("second")[reason]


def test_a_restart_that_cannot_be_recorded_waits_for_room_in_the_state(monkeypatch):
    monkeypatch.setattr(state_size, "RESTARTS", 700)
    cluster = two_gangs()
    cluster.fail("n1", "second-0")
    assert (cluster.run(), list(cluster.told("second"))) == ([("DeletePod", "gang-0")], ["StateFull"])
    cluster.replace_pods("n2")
    assert cluster.run()[1:] == [("DeletePod", "second-0")]
    assert state_size.size(cluster.state.restarts) <= 700


def view_of(cluster):
    return ClusterView(cluster.take(), cluster.settings, cluster.now)


def test_a_drill_lists_only_the_gangs_on_its_own_node():
    cluster = Gangs(list(group("gang", "own", ["n10"], 8)) + running("mine", "own", ["n1"], 8))
    cluster.node("n10")
    cluster.repair("n0")
    cluster.fail("n10", "gang-0")
    assert [entry["workload"] for entry in drill.preview(view_of(cluster), "n10")["leftAlone"]] == ["default/gang"]
    preview = drill.preview(view_of(cluster), "n1")
    assert (preview["leftAlone"], [entry["job"] for entry in preview["restarts"]]) == ([], ["default/mine"])


def story(cluster, name):
    view = view_of(cluster)
    return explain_job.story(Subject(view.snapshot), view, *explain_job.matching(view, name, "default"))


@pytest.mark.parametrize("name", ["gang", "vcjob/gang", "job.batch.volcano.sh/gang", "podgroup/gang", "default/gang"])
def test_explain_finds_a_gang(name):
    found = story(Gangs(), name)
    expected = {"job": "Job/gang", "state": "admitted", "queue": "own", "guaranteedBy": "own", "gpus": {GPU: 16}}
    assert {key: found[key] for key in expected} == expected
    assert ([pod["nodeState"] for pod in found["pods"]], "is restarted" in found["next"]) == (
        ["fenced", "no agent"],
        True,
    )


def test_explain_follows_a_restart(capsys):
    cluster = Gangs()
    cluster.run()
    cluster.replace_pods("", "")
    found = story(cluster, "gang")
    assert (found["state"], found["recovery"]["phase"], found["volcano"]["outcome"]) == ("pending", "queued", "blocked")
    command._show_job(found | {"events": [], "history": [], "cost": {}})
    assert "Volcano alone" in capsys.readouterr().out
    assert story(cluster, "b")["borrowing"]


def test_explain_tells_of_a_vcjob_that_has_no_group_and_of_no_other_kind():
    cluster = Gangs()
    cluster.items.append(vcjob("ended", "own", 2) | {"status": {"state": {"phase": "Failed"}}})
    assert [story(cluster, "ended")[key] for key in ("state", "gpus", "pods")] == ["failed", {GPU: 16}, []]
    assert explain_job.matching(view_of(cluster), "job.batch/gang", "default") == []
