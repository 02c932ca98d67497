"""What a borrower's own settings can change, and what they cannot."""

import dataclasses

import pytest

from backstop_core import names
from backstop_sandbox.objects import queue
from tests.support.planner.build import Cluster
from tests.support.planner.scenes import CPU_BORROWER, QUEUES, failed

BOTH = pytest.mark.parametrize("queues", [QUEUES, CPU_BORROWER], ids=["Kueue preempts", "we park"])


def protect(cluster, name, setting):
    if setting == "budget":
        cluster.budget(name, at_least=1)
    elif setting == "FailJob":
        cluster.owner("Job", name, dies_unmarked=True)
    else:
        cluster.edit(name, ignored=True)


def victims(cluster):
    return sorted(victim.uid for victim in cluster.step().routes["gang"].forecast.victims)


@BOTH
@pytest.mark.parametrize("setting", ["budget", "FailJob"])
@pytest.mark.parametrize(("priority", "evicted"), [(0, "old"), (1, "young")])
def test_a_borrower_is_spared_only_at_the_cost_of_its_own_priority_or_lower(queues, setting, priority, evicted):
    cluster = failed(*queues, recovery={"allowDestructive": True})
    cluster.edit("old", priority=priority)
    protect(cluster, "young", setting)
    assert victims(cluster) == [evicted]
    assert any("no other borrowers" in message for message in cluster.told("young").values()) == (evicted == "young")


@BOTH
def test_the_label_on_a_job_plays_no_part(queues):
    cluster = failed(*queues)
    protect(cluster, "young", "label")
    assert victims(cluster) == ["young"]


def test_a_victim_of_a_higher_priority_does_not_raise_the_limit_for_another():
    cluster = Cluster(*queue("own", 40, cpu=0), *queue("lend", 0), nodes=5)
    cluster.job("gang", "own", ["n0", "n1"])
    for name, node, gpus, priority in [("low", "n2", 1, 0), ("high", "n3", 2, 9), ("middle", "n4", 8, 5)]:
        cluster.job(name, "lend", [node], gpus, priority)
    protect(cluster, "low", "FailJob")
    for number in (0, 1):
        cluster.fail(f"n{number}", f"gang-{number}")
    assert victims(cluster) == ["high", "low"]


def test_one_is_spared_where_not_both_can_be():
    cluster = Cluster(*queue("own", 40, cpu=0), *queue("lend", 0), nodes=5)
    cluster.job("gang", "own", ["n0", "n1"])
    for name, node, age in [("a", "n2", 1), ("b", "n3", 2), ("sturdy", "n4", 3)]:
        cluster.job(name, "lend", [node], age=age)
    for number, name in enumerate("ab"):
        protect(cluster, name, "FailJob")
        cluster.fail(f"n{number}", f"gang-{number}")
    assert "sturdy" in victims(cluster)


@pytest.mark.parametrize("cause", ["Namespace other has the label", "refuses to let us park them (denied)"])
def test_what_keeps_us_from_parking_is_named(cause):
    cluster = failed(*CPU_BORROWER)
    if "Namespace" in cause:
        cluster.index.surroundings.namespaces = {"other": {names.IGNORE_LABEL: "true"}}
        for name in ("old", "young"):
            cluster.edit(name, ref=dataclasses.replace(cluster.workloads[name].ref, namespace="other"))
    else:
        cluster.snapshot = dataclasses.replace(cluster.snapshot, refused=dict.fromkeys(("old", "young"), "denied"))
    route = cluster.plan().routes["gang"]
    assert (cause in route.why, route.blocked_by_label) == (True, "Namespace" in cause)
