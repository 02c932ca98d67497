"""Faults that other monitors report, and faults that someone declares."""

import pytest

from backstop_core import faults, names
from backstop_reconciler.cluster import node_writes
from backstop_reconciler.model import actions
from backstop_reconciler.model.kubernetes import NodeCondition
from backstop_sandbox.objects import queue
from tests.support.planner.build import NOW, Cluster

PRESETS = ["nvsentinel", "eks", "aks", "amd"]
BAD = ("AMDGPUProblem", "True")


def scene(presets=PRESETS, conditions=(), **settings):
    monitors = {"presets": presets, "conditions": conditions}
    cluster = Cluster(*queue("own", 80), *queue("lend", 0), nodes=10, monitors=monitors, **settings)
    cluster.job("gang", "own", ["n0", "n1"])
    return cluster


def report(cluster, kind, status, reason="", nodes=("n0",)):
    for node in nodes:
        cluster.node(node, conditions=(NodeCondition(kind, status, reason),))
    return settle(cluster)


def settle(cluster):
    for _ in range(4):
        cluster.step(5)
    return sorted(name for name, node in cluster.nodes.items() if node.fenced)


@pytest.mark.parametrize(
    ("condition", "severity"),
    [
        (("SysLogsXIDError", "True"), "failed"),
        (("SysLogsXIDError", "False"), None),
        (("SysLogsXIDError", "Unknown"), None),
        (("GpuThermalWatch", "True"), "degraded"),
        (("AcceleratedHardwareReady", "False", "NvidiaXID79Error"), "failed"),
        (("AcceleratedHardwareReady", "False", "DCGMError"), "degraded"),
        (("AcceleratedHardwareReady", "True"), None),
        (("GPUMissing", "True"), "failed"),
        (BAD, "failed"),
        (("KernelDeadlock", "True"), None),
    ],
    ids=str,
)
def test_the_presets(condition, severity):
    cluster = scene()
    fenced = report(cluster, *condition)
    assert [fault.severity for fault in cluster.nodes["n0"].reported] == ([severity] if severity else [])
    assert (fenced, cluster.stopped) == ((["n0"], ["gang"]) if severity == "failed" else ([], []))


def test_none_is_on_by_default():
    assert report(scene([]), *BAD) == []


def test_a_rule_of_ones_own_goes_before_a_preset():
    assert report(scene(conditions=[{"type": BAD[0], "status": True, "severity": "degraded"}]), *BAD) == []


def test_a_monitor_that_calls_the_whole_fleet_bad_fences_nothing():
    cluster = scene()
    assert (report(cluster, *BAD, nodes=list(cluster.nodes)), cluster.stopped) == ([], [])


def test_observe_mode_records_the_fault_and_does_no_more():
    cluster = scene(mode="observe")
    assert (report(cluster, *BAD), cluster.stopped, len(cluster.nodes["n0"].reported)) == ([], [], 1)


def test_the_fence_lifts_after_the_healthy_time_and_not_on_unknown():
    cluster = scene()
    report(cluster, *BAD, nodes=["n5"])
    for status, after_the_time in (("Unknown", ["n5"]), ("False", [])):
        assert report(cluster, BAD[0], status, nodes=["n5"]) == ["n5"]
        cluster.now += 120
        assert settle(cluster) == after_the_time


def test_a_condition_that_turns_bad_again_keeps_its_fence_throughout():
    cluster = scene()
    for status in ("True", "False"):
        report(cluster, BAD[0], status, nodes=["n5"])
    cluster.node("n5", conditions=(NodeCondition(*BAD),))
    assert [cluster.step(100) and cluster.nodes["n5"].fenced for _ in range(3)] == [True] * 3


def test_a_reason_that_turns_milder_steps_down():
    cluster = scene()
    for reason in ("NvidiaXID79Error", "DCGMError"):
        assert report(cluster, "AcceleratedHardwareReady", "False", reason, nodes=["n5"]) == ["n5"]
    cluster.now += 120
    assert (settle(cluster), [fault.severity for fault in cluster.nodes["n5"].reported]) == ([], ["degraded"])


@pytest.mark.parametrize(("declared", "moved"), [(False, []), (True, ["half"])])
def test_a_job_with_part_of_the_node_is_moved_only_if_someone_says_so(declared, moved):
    cluster = scene()
    cluster.job("half", "own", ["n5"], 4)
    if declared:
        cluster.node("n5", declaration=faults.decode_declaration("NCCL test failed"))
    assert (settle(cluster) if declared else report(cluster, *BAD, nodes=["n5"]), cluster.stopped) == (["n5"], moved)


@pytest.mark.parametrize(("agents", "stays"), [((), False), ((faults.drill(NOW),), True)])
def test_the_taint_stays_while_the_nodes_agent_needs_it(agents, stays):
    cluster = scene()
    report(cluster, *BAD)
    theirs, notes = {"key": "theirs"}, {names.HEALTH_ANNOTATION: faults.HealthRecord(1, faults=agents).encode()}
    node = {
        "metadata": {"resourceVersion": "7", "annotations": notes},
        "spec": {"taints": [theirs, {"key": names.TAINT}]},
    }
    patch = node_writes.report(actions.ReportFaults(cluster.nodes["n0"], (), None), node)
    assert patch.get("spec") == (None if stays else {"taints": [theirs]})
