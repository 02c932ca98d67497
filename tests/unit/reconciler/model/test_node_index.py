"""The index of nodes gives the answers that a pass over every node would, whatever changes came before."""

import dataclasses
import random

import pytest

from backstop_core import names
from backstop_reconciler.model import node_index
from backstop_reconciler.model.kubernetes import Node, Taint
from backstop_reconciler.model.node_index import NodeIndex
from backstop_reconciler.planning import planner
from tests.support.planner import crowds
from tests.support.planner.build import GPU


def zone(node):
    return node.labels.get("zone", False)


def has_at_least(node, gpus):
    return node.capacity[GPU] >= gpus


def drawn(chance, name):
    labels = {"zone": chance.choice("abc")} if chance.random() < 0.7 else {}
    return Node(name, name, labels, {GPU: chance.choice((0, 4, 8))}, {})


def edited(chance, nodes):
    nodes = list(nodes)
    for _ in range(chance.randrange(4)):
        what, at = chance.choice(("add", "add", "change", "copy", "delete", "move")), chance.randrange(len(nodes) + 1)
        if what == "add":
            # The name may be taken, as it is while a watch shows both a deleted Node and the one that replaces it.
            nodes.insert(at, drawn(chance, f"n{chance.randrange(60)}"))
        elif at < len(nodes) and what in ("change", "copy"):
            nodes[at] = drawn(chance, nodes[at].name) if what == "change" else dataclasses.replace(nodes[at])
        elif at < len(nodes):
            node = nodes.pop(at)
            nodes += [node] * (what == "move")
    return nodes


def check(index, nodes):
    by_name = {node.name: node for node in nodes}
    assert {name: id(node) for name, node in index.by_name.items()} == {name: id(n) for name, n in by_name.items()}
    zones = {z: {name for name, node in by_name.items() if node.labels == {"zone": z}} for z in "abc"}
    assert index.grouped(zone) == {z: members for z, members in zones.items() if members}
    for gpus in (4, 8):
        assert index.where(has_at_least, gpus) == [n for _, n in sorted(by_name.items()) if n.capacity[GPU] >= gpus]


@pytest.mark.parametrize("seed", range(50))
def test_answers_follow_any_change_and_earlier_ones_stand(seed):
    chance = random.Random(seed)
    history = [(NodeIndex(), [])]
    for _ in range(40):
        index, nodes = chance.choice(history[-3:])
        nodes = edited(chance, nodes)
        history.append((index.after(nodes), nodes))
        check(*history[-1])
    for entry in history:
        check(*entry)


def test_a_question_is_put_again_only_to_the_nodes_that_changed():
    chance, asked = random.Random(0), []
    nodes = [drawn(chance, f"n{number}") for number in range(10)]
    (index := NodeIndex(nodes)).grouped(ask := lambda node: asked.append(node.name))
    asked.clear()
    index.after([*nodes[1:5], drawn(chance, "n5"), *nodes[6:], drawn(chance, "new")]).grouped(ask)
    assert set(asked) == {"n0", "n5", "new"}


def test_old_questions_are_forgotten():
    chance, asked = random.Random(0), []
    index, ask = NodeIndex([drawn(chance, "n0")]), lambda node, number: asked.append(number)
    for number in range(node_index.MAX_QUESTIONS + 1):
        index.grouped(ask, number)
    asked.clear()
    index.after([drawn(chance, "n0")])
    assert set(asked) == set(range(1, node_index.MAX_QUESTIONS + 1))


def test_a_snapshot_whose_list_of_nodes_was_edited_has_a_new_index():
    snapshot = crowds.empty(2).take()
    assert list(snapshot.node_index.by_name) == ["n0", "n1"]
    del snapshot.nodes[0]
    assert list(snapshot.node_index.by_name) == ["n1"]


@pytest.mark.parametrize("seed", range(8))
def test_a_plan_does_not_depend_on_the_snapshots_before_it(seed):
    chance, cluster = random.Random(seed), crowds.fail(crowds.many_jobs(8, 3, cpu=seed % 2), 2)
    healthy, routed = dict(cluster.nodes), 0
    for _ in range(15):
        was = healthy[name := chance.choice(sorted(healthy))]
        changes = (
            {},
            {"cordoned": True},
            {"ready": False},
            {"allocatable": {**was.allocatable, GPU: 4}},
            {"allocatable": {**was.allocatable, GPU: 16}, "capacity": {**was.capacity, GPU: 16}},
            {"taints": (Taint(names.TAINT, "gpu"),)},
            {"labels": {**was.labels, names.MODE_LABEL: "observe"}},
            {"labels": {**was.labels, names.FENCED_LABEL: "true"}},
            None,
        )
        if (change := chance.choice(changes)) is None:
            cluster.nodes.pop(name, None)
        else:
            cluster.nodes[name] = dataclasses.replace(was, **change)
        afresh = planner.plan(dataclasses.replace(cluster.take(), memo={}), cluster.settings, cluster.now)
        plan = cluster.plan()
        assert (plan.pools, plan.notices, repr(plan.actions)) == (afresh.pools, afresh.notices, repr(afresh.actions))
        routed += bool(plan.routes)
    assert routed
