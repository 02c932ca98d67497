"""Who is covered, and who pays."""

import dataclasses
import random
import re

import pytest

from backstop_core import names
from backstop_reconciler.schedulers.kueue.holds.carriers import fair_parts
from backstop_sandbox.objects import queue
from tests.support.objects import ignored
from tests.support.planner.build import Cluster
from tests.support.planner.scenes import CPU_BORROWER, QUEUES, failed, standard


def in_mode(cluster, mode, *nodes):
    for name in nodes:
        cluster.node(name, labels={**cluster.nodes[name].labels, names.MODE_LABEL: mode})


@pytest.mark.parametrize(("at", "named"), [(0, "ClusterQueue own"), (1, "LocalQueue own"), (None, "Namespace default")])
def test_the_ignore_label_covers_all_jobs_below_it(at, named):
    cluster = failed(*(ignored(item) if number == at else item for number, item in enumerate(QUEUES)))
    cluster.index.surroundings.namespaces = {"default": {names.IGNORE_LABEL: str(at is None).lower()}}
    cluster.step()
    assert cluster.stopped == []
    assert f"its {named} has the label" in cluster.told("gang")["OptedOut"]


@pytest.mark.parametrize("at", [2, 3])
def test_no_borrower_of_an_ignored_queue_is_parked(at):
    cluster = failed(*(ignored(item) if number == at else item for number, item in enumerate(CPU_BORROWER)))
    cluster.step()
    assert cluster.stopped == ["gang"]


@pytest.mark.parametrize(
    ("mode", "label", "acts"),
    [
        ("observe", "enforce", True),
        ("enforce", "observe", False),
        ("enforce", "Enforce", False),
        ("observe", "", False),
    ],
)
def test_the_node_that_failed_decides_for_a_job_that_spans_both_modes(mode, label, acts):
    cluster = standard(mode=mode)
    in_mode(cluster, label, "n0")
    cluster.fail("n0", "gang-0", fenced=acts)
    cluster.step()
    assert (cluster.stopped, cluster.held) == ((["gang"], {"own": 8}) if acts else ([], {}))
    assert ("WouldRequeue" in cluster.told("gang"), "WouldHold" in cluster.told("own")) == (not acts, not acts)


def test_a_borrower_on_an_observed_node_is_never_parked():
    cluster = failed(*CPU_BORROWER)
    in_mode(cluster, "observe", "n3")
    cluster.step()
    assert cluster.stopped == ["gang", "old"]


def test_faults_in_both_modes_at_once():
    cluster = Cluster(*QUEUES, mode="observe")
    in_mode(cluster, "enforce", "n0", "n2")
    for name, node in (("first", "n0"), ("second", "n1")):
        cluster.job(name, "own", [node])
        cluster.fail(node, f"{name}-0", fenced=node == "n0")
    cluster.step()
    assert (cluster.stopped, cluster.held) == (["first"], {"own": 8})
    assert (list(cluster.told("first")), list(cluster.told("second"))) == (["Requeued"], ["WouldRequeue"])


def teams(**settings):
    return Cluster(*queue("a", 16), *queue("b", 16), *queue("c", 32), nodes=8, **settings)


def test_a_loss_is_shared_in_proportion_as_it_grows_and_shrinks():
    cluster, held = teams(), []
    for change, node in ((cluster.fail, "n0"), (cluster.fail, "n1"), (cluster.repair, "n0")):
        change(node)
        # The applier does not wait for the holds to be renamed, so the next plan may come first.
        for action in cluster.plan().actions:
            cluster.apply(action)
        cluster.step()
        cluster.step()
        held.append((cluster.held, {w.hold.nodes for w in cluster.workloads.values()}))
    assert held == [
        ({"a": 2, "b": 2, "c": 4}, {("n0",)}),
        ({"a": 4, "b": 4, "c": 8}, {("n0", "n1")}),
        ({"a": 2, "b": 2, "c": 4}, {("n1",)}),
    ]
    told = [n for n in cluster.notices if n.reason == "CarriesHold" and n.about.name == "c"]
    assert {notice.about.kind for notice in told} == {"ClusterQueue", "LocalQueue"}
    assert {re.search(r"^(\d+) nvidia.com/gpu .* lost on (.*)\. ", notice.message).groups() for notice in told} == {
        ("4", "n0"),
        ("8", "n0, n1"),
        ("4", "n1"),
    }


def test_a_hold_that_cannot_be_renamed_keeps_the_event_only_from_its_own_queue():
    cluster = teams()
    cluster.fail("n0")
    cluster.step()
    name, stuck = next((name, w.hold) for name, w in cluster.workloads.items() if w.hold.queue == "a")
    cluster.edit(name, hold=dataclasses.replace(stuck, nodes=("n1",)))
    assert {n.about.name for n in cluster.plan().notices if n.reason == "CarriesHold"} == {"b", "c"}


def test_a_team_that_uses_its_quota_gives_only_the_rest():
    cluster = teams()
    cluster.job("busy", "c", ["n4", "n5", "n6", "n7"], gpus=7)
    cluster.fail("n0")
    cluster.fail("n1")
    cluster.step()
    assert cluster.held == {"a": 6, "b": 6, "c": 4}


def test_a_protected_queue_carries_a_hold_only_for_its_own_job():
    cluster = teams(recovery={"protectedQueues": ["a", "b", "c"]})
    cluster.fail("n0")
    cluster.step()
    assert cluster.held == {}
    cluster.job("gang", "b", ["n1"])
    cluster.fail("n1", "gang-0")
    cluster.step()
    assert cluster.held == {"b": 8}


def test_a_queue_that_becomes_protected_or_ignored_hands_its_hold_on():
    cluster = teams()
    cluster.fail("n0")
    cluster.step()
    cluster.settings = teams(recovery={"protectedQueues": ["a"]}).settings
    queues = [dataclasses.replace(found, ignored=found.name == "c") for found in cluster.kueue.queues]
    cluster.edit_kueue(queues=queues)
    cluster.step()
    assert cluster.held == {"b": 8}


def test_no_unit_of_a_division_could_go_to_a_much_fairer_place():
    chance = random.Random(17)
    for _ in range(2000):
        weights = [chance.randint(1, 64) for _ in range(chance.randint(1, 6))]
        carried, amount = [chance.choice([0, 0, chance.randint(0, 30)]) for _ in weights], chance.randint(1, 100)
        parts = fair_parts(amount, weights, carried)
        assert (sum(parts), min(parts) >= 0) == (amount, True)
        ends = list(zip(carried, parts, weights, strict=True))
        assert max((c + p - 1) / w for c, p, w in ends if p) <= min((c + p + 1) / w for c, p, w in ends)


def test_a_label_follows_the_fence():
    cluster = failed()
    for after in (0, 1):
        assert not cluster.step(after).labelling, "the recovery goes first"
    cluster.step(1)
    assert [name for name, node in cluster.nodes.items() if names.FENCED_LABEL in node.labels] == ["n0"]
    cluster.repair("n0")
    cluster.step()
    assert names.FENCED_LABEL not in cluster.nodes["n0"].labels
