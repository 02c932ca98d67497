"""Which nodes are due for maintenance, by whose signal, and from when."""

import json

import pytest

from backstop_core import cordons, names
from backstop_core.text import timestamp
from backstop_reconciler.cluster import node_writes
from backstop_reconciler.fleet import maintenance_signals
from backstop_reconciler.fleet.maintenance_presets import PRESETS
from backstop_reconciler.model import actions, maintenance
from backstop_reconciler.model.kubernetes import NodeCondition, Taint
from backstop_sandbox.objects import queue
from tests.support.planner.build import Cluster

NOON = 1_793_275_200.0
"""2026-10-29T12:00:00Z."""
UPGRADE, GKE_TIME = "nvidia.com/gpu-driver-upgrade-state", "cloud.google.com/scheduled-maintenance-time"
KURED = (("weave.works/kured-reboot-in-progress", "2026-10-29T11:00:00Z"),)
NEVER, NOW = 0, NOON


def scene(presets=tuple(PRESETS), **more):
    cluster = Cluster(*queue("own", 64), nodes=8, maintenance={"presets": presets, **more})
    cluster.now = NOON
    return cluster


def condition(kind, message=""):
    return {"conditions": (NodeCondition(kind, "True", kind, message),)}


def taint(key):
    return {"taints": (Taint(key),)}


def due(cluster):
    cluster.step()
    return {name: node.maintenance.by for name, node in cluster.nodes.items() if node.maintenance}


@pytest.mark.parametrize(
    ("shown", "by"),
    [
        (condition("MaintenancePlanned"), NEVER),
        ({"labels": {GKE_TIME: str(int(NOON + 1800))}}, NOON + 1500),
        ({"labels": {GKE_TIME: str(int(NOON + 86400))}}, None),
        ({"labels": {GKE_TIME: str(int(NOON - 9 * 86400))}}, None),
        ({"labels": {GKE_TIME: "soon"}}, NEVER),
        ({"labels": {"cloud.google.com/active-node-maintenance": "ONGOING"}}, NOW),
        (condition("VMEventScheduled", "Redeploy Scheduled: Thu, 29 Oct 2026 12:10:00 GMT. More"), NOON + 300),
        (condition("VMEventScheduled", "Freeze Scheduled: Thu, 29 Oct 2026 12:10:00 GMT."), None),
        (taint("aws-node-termination-handler/spot-itn"), NOW),
        (taint("aws-node-termination-handler/rebalance-recommendation"), NEVER),
        ({"labels": {"node.coreweave.cloud/pending-state": "production-reboot"}, "cordoned": True}, NEVER),
        ({"labels": {"node.coreweave.cloud/pending-state": "none"}, "cordoned": True}, None),
        (condition("NebiusMaintenanceScheduled"), NEVER),
        (taint("karpenter.sh/disrupted"), NEVER),
        ({"annotations": KURED}, None),
        ({"annotations": KURED, "cordoned": True}, NOW),
        ({"labels": {UPGRADE: "upgrade-required"}, "cordoned": True}, None),
        ({"labels": {UPGRADE: "wait-for-jobs-required"}, "cordoned": True}, NEVER),
        ({"labels": {UPGRADE: "pod-deletion-required"}, "cordoned": True}, NOW),
        ({"labels": {UPGRADE: "upgrade-done"}}, None),
    ],
    ids=str,
)
def test_what_each_preset_makes_of_its_signal(shown, by):
    cluster, by_default = scene(), Cluster(nodes=8)
    for one in (cluster, by_default):
        one.node("n0", **shown)
    assert due(cluster) == ({} if by is None else {"n0": by})
    assert bool(due(by_default)) == (shown == condition("MaintenancePlanned"))


def test_a_timed_signal_acts_at_its_lead_and_ends_with_the_signal():
    cluster = scene(presets=[], lead="10m", labels=[{"key": "example.com/work-*", "means": "timed"}])
    cluster.relabel("n0", {"example.com/work-at": str(int(NOON + 601))})
    assert due(cluster) == {}
    cluster.now += 1
    assert (due(cluster), cluster.nodes["n0"].cordoned) == ({"n0": NOON + 301}, True)
    cluster.relabel("n0", {"example.com/work-at": None})
    assert (due(cluster), cluster.nodes["n0"].cordoned) == ({}, False)


def test_a_signal_on_the_whole_fleet_waits_for_each_nodes_turn():
    cluster = scene()
    for number in range(8):
        cluster.node(f"n{number}", **condition("MaintenancePlanned"))
        cluster.step(0.1)
    assert due(cluster) == {}
    assert not any(node.cordoned for node in cluster.nodes.values())

    for number in range(6):
        cluster.node(f"n{number}", conditions=())
    assert due(cluster) == {}
    cluster.node("n6", cordoned=True)
    assert due(cluster) == {"n6": NEVER}


@pytest.mark.parametrize("how", ["observe", "ignored"])
def test_a_node_that_we_must_not_touch_is_not_cordoned(how):
    cluster = scene()
    cluster.relabel("n0", {names.MODE_LABEL: "observe"} if how == "observe" else {names.IGNORE_LABEL: "true"})
    cluster.maintain("n0")
    assert (due(cluster), "WouldMaintain" in cluster.told("n0")) == ({}, how == "observe")


@pytest.mark.parametrize(
    ("text", "reason", "by", "bad_time"),
    [
        ("fan swap", "fan swap", 0, ""),
        ("", "no reason given", 0, ""),
        ("42", "42", 0, ""),
        ("two\nlines \x1b[2J", "two lines ?[2J", 0, ""),
        (json.dumps({"reason": "x", "by": timestamp(NOON)}), "x", NOON, ""),
        ('{"reason": "x", "by": "2026-10-29 14:00+02:00"}', "x", NOON, ""),
        (json.dumps({"reason": "x", "by": int(NOON)}), "x", NOON, ""),
        ('{"reason": "x", "by": "2026-10-29T12:00:00"}', "x", 0, "2026-10-29T12:00:00"),
        *(
            (json.dumps({"reason": "x", "by": by}), "x", 0, by)
            for by in ("0001-01-01T00:00:00Z", "9999-12-31T23:59:59-05:00", "2025-10-29T12:00:00Z")
        ),
        ('{"reason": "x", "by": "2026-13-45T12:00:00Z"}', "x", 0, "2026-13-45T12:00:00Z"),
    ],
)
def test_the_annotation_as_scripts_write_it(text, reason, by, bad_time):
    node = scene().nodes["n0"]
    assert maintenance_signals.requested(node, maintenance.decode_request(text), NOON) == (reason, "", by, bad_time)


@pytest.mark.parametrize("begins", [True, False], ids=["begins", "ends"])
def test_a_cordon_that_also_stands_in_for_our_taint_is_handed_over(begins):
    cluster, record = scene(), maintenance.Maintenance(1, NOON, has_cordon=True)
    cluster.node("n0", cordon=cordons.Cordon(1, NOON, "gpu", is_ours=begins), maintenance=None if begins else record)
    ours = {"manager": names.FIELD_MANAGER, "fieldsV1": {"f:spec": {"f:unschedulable": {}}}}
    action = actions.SetMaintenance(cluster.nodes["n0"], record if begins else None)

    patch = node_writes.BY_ACTION[type(action)].patch(
        action, {"metadata": {"resourceVersion": "1", "managedFields": [ours]}}
    )

    assert patch["spec"] == ({"unschedulable": True} if begins else {})
    assert cordons.decode(patch["metadata"]["annotations"][names.CORDON_ANNOTATION]).is_ours != begins
