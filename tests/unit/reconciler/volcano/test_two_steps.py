"""A restart in two steps: the broken pods, and then the whole gang."""

import pytest

from backstop_core.text import timestamp
from backstop_reconciler.model import decode
from tests.support.planner import volcano_objects
from tests.support.planner.build import raw
from tests.support.planner.volcano_gangs import RESTART, Gangs
from tests.support.planner.volcano_objects import running


class InSteps(Gangs):
    budget = None

    def __init__(self, gang=None, **settings):
        super().__init__(gang, recovery={"replacePods": True}, **settings)

    def take(self):
        snapshot = super().take()
        if self.budget:
            snapshot.index.surroundings.put_budget(None, decode.budget(raw(self.budget)))
        return snapshot

    def pod(self, name):
        return next(item for item in self.items if item["metadata"]["name"] == name)

    def renew(self, name, node):
        """Its controller makes the pod anew, and the scheduler gives it this node or none."""
        pod = self.pod(name)
        pod["metadata"] |= {"uid": f"{name}@{self.now}", "creationTimestamp": timestamp(self.now)}
        pod["metadata"].pop("deletionTimestamp", None)
        pod["metadata"]["annotations"].pop("volcano.sh/controller-out-of-sync", None)
        pod["spec"]["nodeName"] = node

    def stopped_pods(self, *pauses):
        self.done.clear()
        return sorted(name for _, name in self.run(*pauses))

    def second_step(self):
        assert self.stopped_pods() == ["gang-0"]
        self.now += 5
        self.renew("gang-0", "")
        assert self.stopped_pods() == []
        self.renew("b-0", "")
        self.renew("gang-0", "n2")
        assert self.stopped_pods() == ["gang-0", "gang-1"]
        self.now += 5
        return self


@pytest.mark.parametrize("policies", [[], [RESTART]], ids=["plain", "restart policy"])
def test_the_gang_restarts_once_the_new_pod_has_a_node(policies):
    cluster = InSteps(Gangs.gang(policies=policies)).second_step()
    assert "its broken pods first: Volcano can reclaim from default/b" in cluster.told("gang")["Requeued"]
    cluster.renew("gang-0", "n1")
    cluster.renew("gang-1", "n2")
    assert cluster.stopped_pods() == []
    assert [(r.outcome, len(r.requeues)) for r in cluster.state.restarts.values()] == [("Recovered", 1)]


def test_at_the_deadline_it_restarts_anyway():
    cluster = InSteps()
    cluster.run()
    cluster.renew("gang-0", "")
    assert (cluster.stopped_pods(100, 0), cluster.stopped_pods(21, 0)) == ([], ["gang-0", "gang-1"])


@pytest.mark.parametrize(("ago", "deleted"), [(0, ["b-0"]), (60, [])], ids=["an intruder", "one that ran before"])
def test_only_a_borrower_that_took_a_node_between_the_pods_is_deleted(ago, deleted):
    cluster = InSteps().second_step()
    cluster.renew("gang-0", "")
    cluster.renew("gang-1", "")
    cluster.renew("b-0", "n1")
    cluster.pod("b-0")["metadata"]["creationTimestamp"] = timestamp(cluster.now - ago)
    assert cluster.stopped_pods(1, 1) == deleted
    assert ("ReclaimBlocked" in cluster.told("gang")) == (not deleted)


@pytest.mark.parametrize(
    "changes",
    [
        {"gang": Gangs.gang(policies=[{"event": "Unknown", "action": "RestartJob"}])},
        {"volcano": {"version": "v1.12.1"}},
        {"volcano": {"version": "v1.15.1"}, "conf": volcano_objects.SOUND.replace("reclaim,", "gangreclaim,")},
    ],
    ids=["a policy that a partly running gang trips", "an older reclaim", "gangreclaim"],
)
def test_one_step_is_taken_where_two_would_harm_or_not_help(changes):
    assert InSteps(**changes).stopped_pods() == ["gang-0", "gang-1"]


def test_with_free_room_too():
    cluster = InSteps()
    cluster.node("n3")
    assert cluster.stopped_pods() == ["gang-0", "gang-1"]


def test_a_job_that_asks_for_it_has_no_second_step():
    gang = running("gang", "own", ["n0", "n1"], 8)
    gang[0]["metadata"]["annotations"] = {"gpu-backstop/restart": "pod"}
    cluster = InSteps(gang)
    assert cluster.stopped_pods() == ["gang-0"]
    cluster.now += 5
    cluster.renew("gang-0", "n2")
    assert cluster.stopped_pods() == []
    assert "Recovered" in cluster.told("gang")


def with_an_intruder():
    cluster = InSteps().second_step()
    cluster.renew("gang-0", "")
    cluster.renew("gang-1", "")
    cluster.renew("b-0", "n1")
    return cluster


@pytest.mark.parametrize("action", ["AbortJob", "RestartJob"])
def test_an_intruder_whose_policy_counts_a_deleted_pod_is_spared(action):
    cluster = with_an_intruder()
    cluster.pod("b")["spec"]["policies"] = [{"event": "PodEvicted", "action": action}]
    assert cluster.stopped_pods(1, 1) == []


def test_a_borrower_that_keeps_coming_back_is_not_deleted_for_ever():
    cluster = with_an_intruder()
    assert cluster.stopped_pods(1, 1) == ["b-0"]
    cluster.now += 20
    cluster.renew("b-0", "n1")
    assert cluster.stopped_pods(1, 1) == []


def test_the_second_step_waits_for_a_budget_that_has_run_out():
    cluster = InSteps()
    assert cluster.stopped_pods() == ["gang-0"]
    cluster.budget = {"metadata": {"name": "all", "namespace": "default"}, "spec": {"selector": {}}}
    cluster.now += 5
    cluster.renew("b-0", "")
    cluster.renew("gang-0", "n2")
    cluster.pod("gang-1").setdefault("status", {})["conditions"] = [{"type": "Ready", "status": "True"}]
    assert (cluster.stopped_pods(), "WaitingForBudget" in cluster.told("gang")) == ([], True)
