"""What must hold whatever is added to the planner later."""

import inspect
import typing

import pytest

from backstop_reconciler.fleet import losses
from backstop_reconciler.model import actions
from backstop_reconciler.model.stored import Recovery, Unfit
from backstop_reconciler.planning import observe_mode, planner
from backstop_reconciler.schedulers.kueue.holds import carriers
from tests.support.planner.scenes import CPU_BORROWER, DEACTIVATING, failed
from tests.support.planner.volcano_gangs import Gangs


@pytest.mark.parametrize("action", typing.get_args(actions.Action))
def test_every_action_says_whether_it_disrupts(action):
    assert isinstance(inspect.getattr_static(action, "disrupts"), bool | property)


def test_observe_mode_lets_through_only_what_is_declared_harmless():
    cluster = failed()
    pod, workload, unfit = cluster.pods["gang-0"], cluster.workloads["gang"], Unfit(1, True)
    harmful = [
        actions.DeletePod(pod),
        actions.TagPod(pod, "key"),
        actions.MarkPod(pod, "why"),
        actions.SetUnfit(workload, unfit, False),
        actions.Answer(workload, (), "Pending", ""),
    ]
    harmless = [actions.SetUnfit(workload, unfit, True), actions.Advance(workload, Recovery(1, "done"), True)]
    plan = actions.Plan(steps=tuple((action,) for action in (*harmful, *harmless)))
    assert observe_mode.without_disruption(plan).actions == harmless


def test_a_restart_that_was_recorded_stops_no_pod_in_observe_mode():
    cluster = Gangs()
    cluster.run(0)
    cluster.settings = cluster.settings.model_copy(update={"mode": "observe"})
    assert cluster.run() == []


def step_with_bug(cluster, after):
    cluster.now += after
    told = []
    for action in planner.plan(
        cluster.take(), cluster.settings, cluster.now, lambda part, _: told.append(part)
    ).actions:
        cluster.apply(action)
    return told


@pytest.mark.parametrize(("module", "name", "part"), [(carriers, "place", "kueue"), (losses, "find", "fleet")])
def test_deadlines_run_in_spite_of_a_bug_in_planning(monkeypatch, module, name, part):
    cluster = failed(*CPU_BORROWER, recovery=DEACTIVATING)
    cluster.step()
    cluster.evict_stopped()
    monkeypatch.setattr(module, name, lambda *_: {}["bug"])
    for after, inactive in ((1, ["gang", "young"]), (600, ["gang"]), (1200, [])):
        assert (step_with_bug(cluster, after), cluster.stopped) == ([part], inactive)
    assert (cluster.stopped, cluster.earmarks, cluster.held) == ([], [], {"own": 8})


def test_a_bug_in_finding_losses_leaves_no_gang_half_restarted(monkeypatch):
    cluster = Gangs()
    cluster.run(0)
    monkeypatch.setattr(losses, "find", lambda *_: {}["bug"])
    assert (step_with_bug(cluster, 1), len(cluster.done)) == (["fleet"], 2)
