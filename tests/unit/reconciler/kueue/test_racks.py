"""Gangs of 16 nodes in NVLink racks of 18."""

import pytest

from backstop_reconciler.model import dra
from backstop_reconciler.model.decisions import intent
from backstop_reconciler.model.findings import Subject
from backstop_reconciler.model.kubernetes import ClaimRef, Taint
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.planning import rehearsal
from backstop_reconciler.schedulers.kueue.doctor import checks
from backstop_reconciler.status import drill
from backstop_sandbox import racks
from backstop_sandbox.racks import CLIQUE
from tests.simulation.racks import TIES, Tenant
from tests.support.planner.build import GPU, raw
from tests.support.planner.racks import RackCluster, lent

CRASH = {"severity": "degraded", "reason": "NvLinkPacketsLost", "kills": True, "fenced": False}


def rack(number, count=18):
    return [f"r{number}-{node}" for node in range(count)]


def view_of(cluster):
    return ClusterView(cluster.take(), cluster.settings, cluster.now)


def findings(cluster, code):
    report = checks.examine(view := view_of(cluster), Subject(view.snapshot), rehearsal.of_gpu_under)
    return [finding for finding in report.findings if finding.code == code]


@pytest.mark.parametrize("has_channels", [False, True])
@pytest.mark.parametrize("tie", TIES)
def test_a_lost_node_costs_the_borrower_of_one_spare_and_the_drill_names_it(tie, has_channels):
    cluster = RackCluster(lent([18, 18, 18], tie, has_channels=has_channels))
    [forecast] = drill.preview(view_of(cluster), "r0-3")["requeues"]
    is_back, [borrower] = cluster.lose("r0-3").outcome()
    assert is_back
    assert borrower in ("on-r0-16", "on-r0-17")
    assert forecast["victims"] == [f"default/{borrower}"]


def test_with_no_spare_the_gang_moves_whole_to_the_rack_that_costs_least():
    cluster = RackCluster(lent([16, 18, 18], idle=rack(2, 3))).lose("r0-3")
    is_back, victims = cluster.outcome()
    assert (is_back, len(victims), {name[:5] for name in victims}) == (True, 13, {"on-r2"})


def test_a_node_that_lacks_a_label_of_the_topology_is_no_room():
    cluster = RackCluster(lent([18], idle=["r0-17"]))
    cluster.relabel("r0-17", {"kubernetes.io/hostname": None})
    assert cluster.lose("r0-3").outcome() == (True, ["on-r0-16"])


def test_a_gang_with_no_rack_is_never_said_to_fit():
    scene = lent([16, 18])
    owners = tuple(tenant._replace(borrows=number > 2) for number, tenant in enumerate(scene.others))
    route = RackCluster(scene._replace(others=owners)).lose("r0-3").plan().routes["gang"]
    assert intent(route).startswith("it must wait, since no set of healthy nodes has room for all its pods")


def test_no_one_is_evicted_where_the_scheduler_may_pick_the_wrong_rack():
    cluster = RackCluster(lent([16, 18], "affinity"))
    [finding] = findings(cluster, "would-not-come-back")
    assert f"its pod affinity lets the scheduler put its first pod in a {CLIQUE} that has no room" in finding.message
    assert finding.fix == "Replace its pod affinity with a required topology"
    cluster.lose("r0-3").step()
    assert cluster.stopped == ["gang"]
    assert "A Kueue Topology with that label" in str(cluster.told("gang"))


def test_affinity_is_not_blamed_when_the_other_rack_has_no_borrowers():
    scene = lent([16, 18], "affinity")
    cluster = RackCluster(scene._replace(others=tuple(tenant._replace(borrows=False) for tenant in scene.others)))
    assert "Topology" not in intent(cluster.lose("r0-3").plan().routes["gang"])


class TestChannels:
    def test_a_node_that_offers_none_is_no_room(self):
        cluster = RackCluster(lent([18], idle=["r0-17"]))
        cluster.index.devices.put_slice(dra.resource_slice(raw(racks.resource_slice("r0-17"))), None)
        assert cluster.lose("r0-3").outcome() == (True, ["on-r0-16"])

    def test_a_borrower_that_holds_the_channel_must_go_although_gpus_are_free(self):
        scene = lent([17])
        cluster = RackCluster(scene._replace(others=(Tenant("small", ("r0-16",), 1),)))
        cluster.node("r0-16", allocatable={**cluster.nodes["r0-16"].allocatable, GPU: 5})
        assert cluster.lose("r0-3").outcome() == (True, [])
        cluster.edit_pod("small-0", device_claims=(ClaimRef("", "channel"),))
        assert cluster.outcome() == (True, ["small"])

    def test_the_gpus_pool_has_generations_of_its_own(self):
        cluster = RackCluster(lent([17]))
        gpus = racks.resource_slice("r0-16")
        gpus["spec"] |= {"driver": "gpu.nvidia.com", "pool": {"name": "r0-16", "generation": 7}}
        cluster.index.devices.put_slice(None, dra.resource_slice(raw(gpus, uid="gpus")))
        assert cluster.lose("r0-3").outcome() == (True, ["on-r0-16"])


class TestCauseAndVictims:
    def test_only_the_node_with_the_fatal_error_is_lost_and_named(self):
        cluster = RackCluster(lent([18, 18])).lose(*rack(0, 16), **CRASH).lose("r0-9")
        cluster.step()
        assert (len(cluster.stopped), cluster.state.breaker_from) == (2, None)
        assert "on node r0-9 failed" in cluster.workloads["gang"].recovery.cause

    @pytest.mark.parametrize("tie", TIES)
    def test_a_crash_alone_moves_the_job_once_and_costs_no_one(self, tie):
        scene = lent([18, 18], tie)
        cluster = RackCluster(scene).lose(*rack(0, 16), **CRASH)
        cluster.step()
        assert (cluster.stopped, cluster.held) == (["gang"], {})
        cluster.evict("gang")
        cluster.step(1)
        cluster.admit("gang", scene.gang)
        for _ in range(3):
            # The agent names whichever pod has the GPU now.
            cluster.lose(*rack(0, 16), **CRASH, since=cluster.workloads["gang"].recovery.since).step(20)
        assert cluster.stopped == []

    def test_a_crash_of_long_ago_moves_no_one(self):
        cluster = RackCluster(lent([18])).lose(*rack(0, 16), **CRASH)
        cluster.step(301)
        assert (cluster.stopped, list(cluster.told("gang"))) == ([], ["PossiblyAffected"])

    def test_a_node_with_a_crash_has_lost_no_capacity(self):
        cluster = RackCluster(lent([16, 18], "affinity", idle=["r1-0"]))
        cluster.edit_pod("gang-0", node="", unschedulable_since=cluster.now - 60)
        cluster.job("owner", "own", ["r0-0"], 4)
        cluster.lose("r1-0", **CRASH).step()
        assert cluster.stopped == []

    def test_a_peers_crash_does_not_excuse_a_program_that_wedges_gpus(self):
        cluster = RackCluster(lent([18])).lose("r0-1", **CRASH, xid=145).lose("r0-0", reason="Xid119", xid=119)
        cluster.step()
        assert len(cluster.state.strikes) == 1


NO_CLUSTER = "00000000-0000-0000-0000-000000000000.0"


@pytest.mark.parametrize(
    ("racks_in_fleet", "failed", "opens"),
    [
        (2, rack(0), False),
        (2, ["r0-0", "r0-1", "r1-0", "r1-1"], False),
        (2, [*rack(0), *rack(1)], True),
        (3, [*rack(0), *rack(1)], True),
        (6, [*rack(0), *rack(1), *rack(2)], False),
        (6, [f"r{number}-0" for number in range(4)], True),
        (30, [f"r{number}-0" for number in range(4)], False),
    ],
)
def test_the_breaker_counts_domains(racks_in_fleet, failed, opens):
    cluster = RackCluster(lent([18] * racks_in_fleet, has_channels=False))
    assert drill.preview(view_of(cluster), *failed)["wouldOpenBreaker"] == opens
    cluster.lose(*failed).step()
    assert (cluster.state.breaker_from is not None) == opens


@pytest.mark.parametrize("how", ["no label is set", "the label names no cluster"])
def test_otherwise_each_node_counts(how):
    cluster = RackCluster(lent([18, 18]), recovery={"domainLabel": ""} if how == "no label is set" else {})
    for node in rack(0) if "cluster" in how else ():
        cluster.relabel(node, {CLIQUE: NO_CLUSTER})
    cluster.lose(*rack(0)).step()
    assert cluster.state.breaker_from is not None


@pytest.mark.parametrize(("label", "waits"), [(CLIQUE, False), ("", True)])
def test_a_rack_counts_once_for_a_burst_of_repairs(label, waits):
    settings = {"repair": {"mode": "request"}, "recovery": {"domainLabel": label}, "breaker": {"nodes": 99}}
    cluster = RackCluster(lent([18, 18]), **settings).lose(*rack(1), needs="reset")
    for _ in range(3):
        cluster.step(20)
    assert any("repair.maxBurst" in node.repair.why for node in cluster.nodes.values() if node.repair) == waits


def test_a_drill_of_a_whole_rack_shows_the_move_to_another():
    preview = drill.preview(view_of(RackCluster(lent([18, 18], idle=rack(1, 15)))), *rack(0))
    gang = next(entry for entry in preview["requeues"] if entry["workload"] == "default/gang")
    assert (preview["nodes"], gang["recovers"], len(gang["victims"])) == (rack(0), True, 1)


def test_doctor_gives_the_spares_of_each_rack_that_runs_a_gang():
    cluster = RackCluster(lent([21, 16, 18], "slices", idle=["r0-17"]))
    cluster.node("r0-18", cordoned=True)
    cluster.node("r0-19", taints=(Taint("reserved", ""),))
    cluster.index.devices.put_slice(dra.resource_slice(raw(racks.resource_slice("r0-20"))), None)
    assert [(finding.object, finding.message) for finding in findings(cluster, "domain-spares")] == [
        ("Domain/r0", "Its 21 nodes run default/gang on 16, with 2 spares: 1 idle and 1 lent"),
        (
            "Domain/r1",
            "Its 16 nodes run default/gang on 16, with no spare. "
            "A gang that must stay in one domain moves whole if it loses a node",
        ),
    ]
