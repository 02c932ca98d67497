"""Faults that other monitors report, and faults that someone declares."""

import pytest

from backstop_core import faults, names, settings_file
from backstop_core.errors import BackstopError
from backstop_reconciler.cluster import node_writes
from backstop_reconciler.model import actions
from backstop_reconciler.model.kubernetes import NodeCondition, Taint
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.status import problems
from backstop_sandbox.objects import queue
from tests.support.planner.build import NOW, Cluster

PRESETS = ["nvsentinel", "eks", "aks", "amd"]
EKS = ("AcceleratedHardwareReady", "False")
AMD_LABEL = "metricsexporter.amd.com.gpu.{}.state"
BAD = ("AMDGPUProblem", "True")


def scene(presets=PRESETS, conditions=(), labels=(), taints=(), **settings):
    monitors = {"presets": presets, "conditions": conditions, "labels": labels, "taints": taints}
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
        *(((*EKS, why), "failed") for why in ("DCGMHealthCode120", "NvidiaFabricError", "FabricManagerNotRunning")),
        *(((*EKS, why), "failed") for why in ("DCGMDiagnosticFailure", "NeuronDMAError", "NvidiaXID142Error")),
        *(((*EKS, f"NvidiaXID{number}Error"), "degraded") for number in (63, 109, 156)),
        (("GpuAllWatch", "True"), "failed"),
        (("GpuNvswitchFatalWatch", "True"), "failed"),
        (("GpuDcgmConnectivityFailure", "True"), None),
        (("AMDGPUHBMError", "True"), "failed"),
        (("AMDGPUGeneralApplicationFault", "True"), None),
        (("XIDErrors", "True"), "degraded"),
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


def severities(cluster, node="n5"):
    return [fault.severity for fault in cluster.nodes[node].reported]


def later(cluster):
    cluster.now += 120
    return settle(cluster)


@pytest.mark.parametrize(
    ("presets", "conditions", "then"),
    [
        (["eks"], [], "DCGMHealthCode120"),
        (["eks"], [], "DCGMError"),
        ([], [{"type": EKS[0], "status": False, "reasons": ["NvidiaXID*"]}], "Unmatched"),
    ],
)
def test_a_fault_gets_no_milder_while_its_condition_stays_bad(presets, conditions, then):
    cluster = scene(presets, conditions)
    for reason in ("NvidiaXID79Error", then):
        report(cluster, *EKS, reason, nodes=["n5"])
    assert (later(cluster), severities(cluster)) == (["n5"], ["failed"])


def test_a_fault_gets_graver_at_once_and_milder_after_a_good_spell():
    cluster = scene()
    assert [report(cluster, *EKS, why, nodes=["n5"]) for why in ("DCGMError", "NvidiaXID79Error")] == [[], ["n5"]]
    report(cluster, EKS[0], "True", nodes=["n5"])
    assert report(cluster, *EKS, "DCGMError", nodes=["n5"]) == ["n5"]
    assert (later(cluster), severities(cluster)) == ([], ["degraded"])


@pytest.mark.parametrize(("xid", "rating", "fenced"), [(109, "failed", ["n0"]), (79, "degraded", []), (48, "info", [])])
def test_eks_xids_follow_the_users_ratings(xid, rating, fenced):
    assert report(scene(detection={"xids": {xid: rating}}), *EKS, f"NvidiaXID{xid}Error") == fenced


@pytest.mark.parametrize(("message", "fenced"), [("XID-48 seen; XID-63 seen", ["n5"]), ("XID-63 seen; XID-1", [])])
def test_a_mild_xid_does_not_hide_the_grave_one_before_it(message, fenced):
    cluster = scene()
    cluster.node("n5", conditions=(NodeCondition(*EKS, "NvidiaXID63Error", message),))
    assert settle(cluster) == fenced


def test_node_problem_detector_counts_only_on_nodes_with_gpus():
    cluster = scene(["node-problem-detector"])
    cluster.node("cpu", gpus=0)
    assert report(cluster, "KernelDeadlock", "True", nodes=["n5", "cpu"]) == ["n5"]
    assert (report(cluster, "FrequentKubeletRestart", "True"), severities(cluster, "n0")) == (["n5"], ["degraded"])


def test_node_problem_detector_does_not_stand_in_for_an_agent():
    def is_watched(**monitors):
        cluster = scene(**monitors)
        return not problems.unwatched(ClusterView(cluster.snapshot, cluster.settings, cluster.now), cluster.nodes["n0"])

    assert not is_watched(presets=["node-problem-detector"])
    assert is_watched(presets=[], taints=[{"key": "example.com/bad"}])


def label(cluster, labels, nodes=("n5",)):
    for node in nodes:
        cluster.node(node, labels={"pool": "gpu", "kubernetes.io/hostname": node, **labels})
    return settle(cluster)


def test_amds_labels_are_one_fault_that_outlasts_them_by_the_healthy_time():
    cluster = scene()
    assert label(cluster, {AMD_LABEL.format(0): "healthy"}) == []
    assert label(cluster, {AMD_LABEL.format(gpu): "unhealthy" for gpu in (0, 3)}) == ["n5"]
    [fault] = cluster.nodes["n5"].reported
    assert AMD_LABEL.format(3) in fault.message
    assert (label(cluster, {}), later(cluster), severities(cluster)) == (["n5"], [], [])


def test_a_label_moves_a_job_but_not_if_the_whole_fleet_has_it():
    one, all_of_them, bad = scene(), scene(), {AMD_LABEL.format(0): "unhealthy"}
    assert (label(one, bad, ["n0"]), one.stopped) == (["n0"], ["gang"])
    assert (label(all_of_them, bad, list(all_of_them.nodes)), all_of_them.stopped) == ([], [])


def test_a_label_rule_of_ones_own_goes_before_a_preset():
    cluster = scene(labels=[{"key": "*.gpu.0.state", "severity": "degraded"}])
    assert (label(cluster, {AMD_LABEL.format(0): "unhealthy"}), severities(cluster)) == ([], ["degraded"])


def test_a_label_whose_value_turns_milder_keeps_its_fence():
    cluster = scene(labels=[{"key": "health", "values": ["dead"]}, {"key": "health", "severity": "degraded"}])
    assert [label(cluster, {"health": value}) for value in ("dead", "slow")] + [later(cluster)] == [["n5"]] * 3


def test_a_taint_is_a_fault():
    cluster = scene(taints=[{"key": "example.com/*", "values": ["ib"], "kind": "nic"}])
    cluster.node("n4", taints=(Taint("example.com/bad", "other"),))
    cluster.node("n5", taints=(Taint("example.com/bad", "ib"),))
    assert (settle(cluster), [fault.kind for fault in cluster.nodes["n5"].reported]) == (["n5"], ["nic"])


def test_no_rule_matches_what_we_write():
    cluster = scene([], [{"type": names.REPAIR_CONDITION}], [{"key": "*/*", "values": ["true"]}], [{"key": "*"}])
    cluster.node(
        "n5",
        taints=(Taint(names.TAINT, "gpu"), Taint("node.kubernetes.io/unschedulable")),
        conditions=(NodeCondition(names.REPAIR_CONDITION, "True"),),
    )
    label(cluster, {names.FENCED_LABEL: "true", "nvidia.com/gpu.deploy.dcgm": "true"})
    assert severities(cluster) == []


def test_a_rule_for_our_own_taint_is_refused():
    with pytest.raises(BackstopError, match=r"^file: monitors\.taints\.0\.key: should be a key that"):
        settings_file.parse(f"monitors: {{taints: [{{key: {names.TAINT}}}]}}", "file")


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
