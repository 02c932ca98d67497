"""The search for borrowers, for gangs with placement rules."""

import dataclasses

import pytest

from backstop_reconciler.model.kubernetes import Topology
from backstop_reconciler.model.labels import Labels
from backstop_sandbox.objects import queue
from tests.support.planner import crowds
from tests.support.planner.build import Cluster
from tests.support.planner.specs import HOST, ZONE, apart, near, spread, term

OWN = {"job-name": "gang"}


def zoned(cluster, zones):
    for (name, node), zone in zip(list(cluster.nodes.items()), zones, strict=True):
        cluster.node(name, labels={**node.labels, ZONE: zone})
    return cluster


def site(zones):
    """The gang's queue borrows CPU, so Kueue reclaims nothing for it. Nodes n0, n1, ... are in these zones."""
    queues = *queue("own", 8 * len(zones), cpu=0), *queue("lend", 0)
    return zoned(Cluster(*queues, nodes=len(zones)), zones)


def require(cluster, topology):
    [pod_set] = cluster.workloads["gang"].pod_sets
    placement = dataclasses.replace(pod_set.placement, rules=pod_set.placement.rules._replace(topology=topology))
    cluster.edit("gang", pod_sets=(dataclasses.replace(pod_set, placement=placement),))


def parked(cluster):
    cluster.fail("n0", "gang-0")
    route = cluster.plan().routes["gang"]
    return sorted(victim.uid for victim in route.forecast.victims) if route.has_room else None


def test_a_borrower_on_another_node_of_the_zone_keeps_the_gang_out():
    cluster = site("abb")
    cluster.job("gang", "own", ["n0"])
    cluster.job("shy", "lend", ["n1"], gpus=1, pod=apart(term(ZONE, OWN)))
    cluster.job("stays", "own", ["n1"], gpus=1)
    assert parked(cluster) == ["shy"]


def test_it_takes_both_those_on_the_node_and_those_that_it_shuns():
    cluster = site("abb")
    cluster.job("gang", "own", ["n0"], pod=apart(term(ZONE, {"app": "db"})))
    for name, queue_, node in (("db", "lend", "n1"), ("stays", "own", "n1"), ("plain", "lend", "n2")):
        cluster.job(name, queue_, [node], gpus=2)
    cluster.edit_pod("db-0", labels=Labels({"app": "db"}))
    assert parked(cluster) == ["db", "plain"]


@pytest.mark.parametrize("topology", [None, Topology(ZONE, "g"), Topology("", "g", ((ZONE, 2),))], ids=str)
def test_the_borrowers_are_all_in_one_zone_although_others_are_cheaper(topology):
    cluster = site("abcc")
    cluster.job("gang", "own", ["n0", "n0"], gpus=4, pod=None if topology else near(term(ZONE, OWN)))
    require(cluster, topology)
    for node, borrowed in (("n1", 1), ("n2", 4), ("n3", 4)):
        cluster.job(f"stays-{node}", "own", [node], gpus=4)
        cluster.job(f"on-{node}", "lend", [node], gpus=borrowed)
    assert parked(cluster) == ["on-n2", "on-n3"]


def test_no_one_is_parked_if_the_first_pod_may_land_in_a_zone_that_is_too_small():
    cluster = site("aabb")
    cluster.job("gang", "own", ["n0", "n1"], pod=near(term(ZONE, OWN)))
    cluster.job("b2", "lend", ["n2"])
    cluster.job("b3", "lend", ["n3"])
    assert parked(cluster) is None


def test_a_waiting_pod_that_may_take_the_only_node_of_a_zone_is_reckoned_with():
    cluster = site("aabb")
    cluster.job("gang", "own", ["n0", "n2"], pod=apart(term(ZONE, OWN)))
    cluster.job("b1", "lend", ["n1"])
    cluster.job("b3", "lend", ["n3"])
    cluster.job("waiting", "own", [""])
    assert parked(cluster) is None


@pytest.mark.parametrize("rule", [apart(term(HOST, OWN)), spread(term(ZONE, OWN)), near(term(ZONE, OWN))], ids=str)
def test_a_large_gang_takes_one_node_for_each_that_it_lost(rule):
    cluster, together = crowds.empty(120), "podAffinity" in str(rule)
    zoned(cluster, "a" * 60 + "b" * 60 if together else "ab" * 60)
    cluster.job("gang", "own", [f"n{index}" for index in range(40)], pod=rule)
    crowds.lend(cluster, range(40, 120))
    route = crowds.fail(cluster, 20).plan().routes["gang"]
    assert (route.has_room, len(route.forecast.victims)) == (True, 20 * 8)
