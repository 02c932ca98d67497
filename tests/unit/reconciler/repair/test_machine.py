"""Repairs through the planner. The test plays the agent."""

import pytest
from msgspec.structs import replace

from backstop_core import names, pause
from backstop_core.faults import Attempt, Declaration
from backstop_core.notices import Ref
from backstop_core.settings import Settings
from backstop_reconciler.model import actions
from backstop_reconciler.model.kubernetes import Pod
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.planning import observe_mode
from backstop_reconciler.status import alert_labels, overview
from backstop_sandbox.objects import queue
from tests.support.planner.build import DEVICE
from tests.support.planner.repairs import Fleet
from tests.support.planner.scenes import withdraw

DAY = 86400


@pytest.mark.parametrize(("xid", "steps"), [(119, ["reset", "reboot", "reboot"]), (79, ["reboot", "reboot"])])
@pytest.mark.parametrize("returns_between", [False, True])
def test_one_step_up_each_time_that_the_fault_is_back(xid, steps, returns_between):
    fleet = Fleet()
    for step in steps:
        fleet.breaks(xid)
        assert fleet.settle() == {"n0": step}
        fleet.does_it()
        assert fleet.stands() == ("verifying", True)
        if returns_between:
            fleet.heals()
            assert fleet.stands() == ("returned", False)
    fleet.breaks(xid)
    assert (fleet.settle(), fleet.heals(), fleet.settle(9 * DAY), fleet.stands()) == (
        {},
        {},
        {},
        ("needs-person", True),
    )
    assert list(fleet.told("n0")).count("NeedsPerson") == 1


def test_a_day_without_a_fault_starts_it_afresh():
    fleet = Fleet()
    for _ in range(4):
        fleet.breaks(119)
        assert fleet.settle() == {"n0": "reset"}
        fleet.does_it()
        fleet.heals()
        fleet.settle(DAY + 1)
        assert fleet.stands() is None


NEVER = {
    "a port": {"kind": "nic", "reason": "PortDown"},
    "a NIC's firmware": {"kind": "nic", "reason": "NicFailed"},
    "the fabric": {"reason": "FabricDown"},
    "a drill": {"reason": "Drill"},
    "a declared fault": {"reason": "Declared"},
    "a lost record": {"reason": "UnexplainedFence"},
    "another monitor's": {"source": "monitor"},
    "one that awaits its grant": {"needs_grant": True},
}


@pytest.mark.parametrize("fault", NEVER.values(), ids=NEVER)
def test_what_is_never_rebooted_for(fault):
    fleet = Fleet()
    fleet.breaks(None, **fault)
    assert (fleet.settle(), fleet.stands()) == ({}, None)


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda f: f.breaks(64), "No reset or reboot mends"),
        (lambda f: f.node("n0", declaration=Declaration("x")), "declared by hand"),
        (lambda f: f.says(may_repair=False), "agent.allowRepair"),
    ],
)
def test_what_needs_a_person_from_the_start(change, why):
    fleet = Fleet()
    fleet.breaks(79)
    change(fleet)
    assert (fleet.settle(), fleet.stands(), why in fleet.why) == ({}, ("needs-person", False), True)


@pytest.mark.parametrize("settings", [{"repair": {"mode": "advise"}}, {"mode": "observe"}])
def test_advise_and_observe_only_name_the_repair(settings):
    fleet = Fleet(**settings)
    fleet.breaks(119)
    assert (fleet.settle(), fleet.stands()) == ({}, None)
    [repair] = overview.status(ClusterView(fleet.take(), fleet.settings, fleet.now))["repairs"]
    assert (repair["phase"], repair["needs"]) == ("advised", "reset")


def test_only_so_many_at_once_the_oldest_first():
    fleet = Fleet(nodes=40, repair={"maxAtOnce": 2})
    for name in ("n9", "n8", "n7", "n6"):
        fleet.breaks(79, name)
        granted = fleet.settle()
    assert granted.keys() == {"n9", "n8"}
    fleet.does_it("n8")
    assert (fleet.settle().keys(), fleet.heals("n8").keys()) == ({"n9"}, {"n9", "n7"})


@pytest.mark.parametrize(("nodes", "why"), [(20, "breaker is open"), (1000, "repair.maxBurst")])
def test_twenty_nodes_that_fail_within_seconds_cause_no_reboot(nodes, why):
    fleet = Fleet(nodes=nodes, repair={"startAfter": "10s"})
    for number in range(20):
        fleet.breaks(79, f"n{number}")
        assert not fleet.step(0.4).repairs
    assert (fleet.settle(DAY), why in fleet.why) == ({}, True)


@pytest.mark.parametrize(
    ("xid", "model", "fault", "waits"),
    [
        (119, "H100", {}, False),
        (119, "Tesla V100", {}, True),
        (119, "", {}, True),
        (119, "H100", {"named": False}, True),
        (79, "H100", {}, True),
    ],
)
def test_when_a_healthy_neighbour_is_in_the_way(xid, model, fault, waits):
    fleet = Fleet(model=model)
    fleet.job("neighbour", "own", ["n0"], gpus=1)
    fleet.breaks(xid, **fault)
    assert (bool(fleet.settle(DAY)), fleet.stopped) == (not waits, [])
    fleet.edit_pod("neighbour-0", state="terminating")
    assert bool(fleet.settle()) != waits
    fleet.edit_pod("neighbour-0", state="succeeded")
    assert fleet.settle()


@pytest.mark.parametrize(
    ("owner", "waits"),
    [("DaemonSet", False), ("Node", False), ("ReplicaSet", False), ("Job", True), ("StatefulSet", True), (None, True)],
)
def test_which_pods_without_gpus_a_reboot_waits_for(owner, waits):
    fleet = Fleet()
    fleet.pods["p"] = Pod("other", "p", "p", {}, "n0", owner=owner and Ref("v1", owner, "other", "o", "o"))
    fleet.breaks(79)
    assert bool(fleet.settle()) != waits


def test_a_wait_is_reported_at_its_deadline_and_still_ends_by_itself():
    fleet = Fleet()
    fleet.job("neighbour", "own", ["n0"], gpus=1)
    fleet.breaks(79)
    fleet.settle()
    assert (fleet.settle(3 * DAY + 1), fleet.stands()) == ({}, ("needs-person", True))
    del fleet.pods["neighbour-0"]
    assert fleet.settle() == {"n0": "reboot"}


@pytest.mark.parametrize("cause", ["a pod lands", "the agent refuses", "advise mode", "the ignore label"])
def test_it_is_checked_again_up_to_the_last_moment(cause):
    fleet = Fleet(repair={"startAfter": "5s"})
    fleet.breaks(79)
    assert (fleet.settle(), fleet.settle(5)) == ({}, {"n0": "reboot"})
    assert not observe_mode.without_disruption(fleet.plan()).all_grants
    if cause == "a pod lands":
        fleet.job("late", "own", ["n0"], gpus=1, age=-9)
    elif cause == "the agent refuses":
        fleet.says(attempt=Attempt(fleet.nodes["n0"].repair.request, "refused", "a pod"))
    elif cause == "advise mode":
        fleet.settings = Fleet(repair={"mode": "advise"}).settings
    else:
        fleet.node("n0", labels={names.IGNORE_LABEL: "true"})
    assert (fleet.plan().repairs, fleet.settle()) == ({}, {})
    assert not (fleet.nodes["n0"].repair and fleet.nodes["n0"].repair.tried)


@pytest.mark.parametrize(("xid", "then"), [(119, {"n0": "reboot"}), (79, {})])
def test_an_agent_that_never_answers(xid, then):
    fleet = Fleet()
    fleet.breaks(xid)
    fleet.settle()
    assert (fleet.settle(2701), fleet.stands()[0]) == (then, "repairing" if then else "needs-person")


def test_a_gpu_that_the_plugin_withholds_after_a_reset_needs_a_reboot():
    fleet = Fleet()
    fleet.breaks(119)
    withdraw(fleet, "n0", 7)
    fleet.settle()
    fleet.does_it()
    assert (fleet.heals(), fleet.settle(121)) == ({}, {"n0": "reboot"})


@pytest.mark.parametrize(
    ("hindrance", "reason"),
    [("", "Requeued"), ("budget", "BlockedByBudget"), ("bare", "WouldNotSurvive"), ("no room", "WaitingForCapacity")],
)
def test_draining_is_an_ordinary_recovery_that_costs_no_guaranteed_job_its_place(hindrance, reason):
    fleet = Fleet(*queue("own", 32), repair={"drainAfter": "1h"})
    fleet.job("neighbour", "own", ["n0"], gpus=4, kind=None if hindrance == "bare" else "Job")
    if hindrance == "budget":
        fleet.budget("neighbour", at_least=1)
    if hindrance == "no room":
        fleet.job("others", "own", ["n1", "n2", "n3"])
    fleet.breaks(79)
    fleet.settle()
    fleet.settle(3599)
    assert fleet.told("neighbour") == {}
    fleet.settle()
    assert (list(fleet.told("neighbour")), fleet.stopped) == ([reason], [] if hindrance else ["neighbour"])


def test_a_remediator_is_asked_anew_for_each_reboot():
    fleet, asked = Fleet(repair={"mode": "request"}), []
    for _ in range(3):
        fleet.breaks(119)
        assert fleet.settle() == {}
        asked += [condition.reason for condition in fleet.nodes["n0"].conditions]
        fleet.does_it()
        assert [condition.status for condition in fleet.nodes["n0"].conditions] == ["False"]
    assert asked == ["ResetNeeded", "ResetNeeded", ""]


@pytest.mark.parametrize("mode", ["auto", "advise"])
@pytest.mark.parametrize(
    ("state", "words", "passes"),
    [
        ("succeeded", "0 Pass\nGPU-b Pass", True),
        ("succeeded", "0 Pass", False),
        ("succeeded", "", False),
        ("succeeded", "0 Pass\n1 Pass\n1 Fail memory", False),
        ("failed", "0 Pass\n1 Pass", False),
        ("live", "", False),
    ],
)
def test_verification(mode, state, words, passes):
    fleet = Fleet(verifies=True, repair={"mode": mode})
    fleet.breaks(79)
    fleet.settle()
    fleet.does_it()
    fleet.heals()
    [name] = fleet.pods
    assert (fleet.stands(), name) == (("verifying", True), fleet.nodes["n0"].repair.job)
    fleet.edit_pod(name, state=state, termination_message=words)
    fleet.settle(2701 if state == "live" else 1)
    assert fleet.stands() == (("returned", False) if passes else ("needs-person", True))
    assert [pod for pod in fleet.pods.values() if pod.occupies] == []


def repaired_and_well(**options):
    fleet = Fleet(verifies=True, **options)
    fleet.breaks(79)
    fleet.settle()
    fleet.does_it()
    fleet.says(faults=())
    return fleet


def test_a_job_that_is_refused_runs_into_the_deadline():
    fleet = repaired_and_well()
    fleet.step()
    assert [type(action) for action in fleet.plan().actions] == [actions.Verify, actions.SetRepair]
    fleet.step(2701)
    assert (fleet.stands(), fleet.pods) == (("needs-person", True), {})


def test_a_verification_waits_for_a_long_job_and_takes_no_turn_meanwhile():
    fleet = repaired_and_well()
    fleet.job("neighbour", "own", ["n0"], gpus=1)
    fleet.breaks(79, "n1")
    assert (fleet.settle(), fleet.settle(9 * DAY), fleet.stands()) == ({"n1": "reboot"}, {}, ("needs-person", True))
    del fleet.pods["neighbour-0"]
    fleet.settle()
    assert fleet.nodes["n0"].repair.job in fleet.pods


def test_observe_mode_does_not_cut_a_verification_short():
    fleet = repaired_and_well()
    fleet.settle()
    fleet.settings = Fleet(mode="observe").settings
    fleet.settle()
    assert fleet.stands() == ("verifying", True)


def test_an_agent_that_always_declines_is_asked_nine_times():
    fleet, asked = Fleet(), 0
    fleet.breaks(79)
    for _ in range(40):
        if fleet.settle(100):
            asked += 1
            fleet.says(attempt=Attempt(fleet.nodes["n0"].repair.request, "refused", "the kubelet does not answer"))
    assert (asked, fleet.stands(), "the kubelet does not answer" in fleet.why) == (9, ("needs-person", True), True)


def test_a_withdrawn_request_to_a_remediator_is_no_reboot():
    fleet = Fleet(repair={"mode": "request"})
    fleet.breaks(79)
    for _ in range(3):
        fleet.settle()
        assert fleet.stands() == ("repairing", True)
        fleet.pods["p"] = Pod("other", "p", "p", {}, "n0")
        fleet.settle()
        del fleet.pods["p"]


@pytest.mark.parametrize("action", ["reset", "reboot"])
def test_a_record_written_by_hand_gets_neither_a_turn_nor_a_greater_repair(action):
    fleet = Fleet(repair={"maxAtOnce": 1 if action == "reset" else 2, "startAfter": "5s"})
    fleet.breaks(79, "n1")
    fleet.settle()
    fleet.settle(5)
    fleet.breaks(119)
    forged = replace(fleet.nodes["n1"].repair, since=fleet.now, action=action, gpus=(DEVICE,) * (action == "reset"))
    fleet.node("n0", repair=forged)
    assert fleet.plan().repairs.keys() == {"n1"}


def test_no_job_is_drained_while_a_pod_outside_any_queue_is_in_the_way():
    fleet = Fleet(repair={"drainAfter": "0s"})
    fleet.job("neighbour", "own", ["n0"], gpus=4)
    fleet.pods["p"] = Pod("other", "p", "p", {}, "n0")
    fleet.breaks(79)
    assert (fleet.settle(), fleet.stopped) == ({}, [])


def test_a_phase_of_a_later_release_is_left_as_it_is():
    fleet = Fleet()
    fleet.breaks(79)
    fleet.settle()
    fleet.node("n0", repair=(later := replace(fleet.nodes["n0"].repair, phase="replacing")))
    assert (fleet.settle(DAY), fleet.nodes["n0"].repair) == ({}, later)


def test_once_a_reset_has_failed_it_is_no_longer_named_as_the_repair():
    fleet, named = Fleet(), []
    for _ in range(4):
        fleet.breaks(119)
        fleet.settle()
        view = ClusterView(fleet.take(), fleet.settings, fleet.now)
        [(_, in_the_alert)], [fault] = alert_labels.fenced_nodes(view), overview.status(view)["faults"]
        named.append({in_the_alert, fault["repair"], overview.repair_of(fleet.nodes["n0"])["needs"]})
        fleet.does_it()
    assert named == [{"reset"}, {"reboot"}, {"reboot"}, {"service"}]


def test_two_nodes_do_not_reboot_together_against_a_budget_that_can_spare_one_pod():
    fleet = Fleet(repair={"maxAtOnce": 2})
    for node in ("n0", "n1", "n2"):
        owner = Ref("apps/v1", "ReplicaSet", "default", "web", "web")
        fleet.pods[node] = Pod("default", node, node, {}, node, owner=owner, workload="web")
    fleet.budget("web", at_least=2)
    fleet.breaks(79, "n0")
    fleet.breaks(79, "n1")
    assert fleet.settle() == {"n0": "reboot"}


def test_a_pause_puts_off_the_verification_and_keeps_the_fence():
    fleet = Fleet(verifies=True)
    fleet.breaks(79)
    fleet.settle()
    fleet.does_it()
    stated, fleet.settings = fleet.settings, pause.applied(fleet.settings, pause.Pause(1, True))
    fleet.heals()
    fleet.settle(DAY)
    assert (fleet.stands(), fleet.nodes["n0"].repair.job) == (("verifying", True), "")
    fleet.settings = stated
    fleet.settle()
    assert fleet.nodes["n0"].repair.job


@pytest.mark.parametrize("stage", ["watched", "awaiting-plugin", "running-job"])
def test_a_verification_that_an_older_release_began_goes_on_with_its_deadline(stage):
    fleet = Fleet(verifies=True)
    fleet.breaks(79)
    fleet.settle()
    fleet.does_it()
    if stage == "awaiting-plugin":
        withdraw(fleet, "n0", 7)
    if stage != "watched":
        fleet.heals()
    before = fleet.nodes["n0"].repair
    fleet.node("n0", repair=replace(before, stage=""))
    fleet.settle()
    assert (before.stage, fleet.nodes["n0"].repair) == (stage, before)
    fleet.settle(DAY)
    assert fleet.stands() == ("needs-person", True)


def test_a_deadline_does_not_hang_on_the_words_of_its_stage():
    fleet = Fleet()
    fleet.breaks(79)
    fleet.settle()
    fleet.does_it()
    fleet.node("n0", repair=replace(fleet.nodes["n0"].repair, why="Another release's words"))
    fleet.settle(DAY)
    assert fleet.stands() == ("needs-person", True)


def test_a_repair_whose_record_has_no_stage_is_finished():
    fleet = Fleet()
    fleet.breaks(79)
    fleet.settle()
    fleet.does_it()
    fleet.node("n0", repair=replace(fleet.nodes["n0"].repair, stage=""))
    fleet.heals()
    assert fleet.stands() == ("returned", False)


def test_the_default_deadline_outlasts_a_reboot_that_systemd_must_force():
    assert Settings().repair.timeout == 45 * 60
