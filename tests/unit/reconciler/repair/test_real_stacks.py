"""Repairs beside the GPU Operator, DRA, remediators and clouds."""

import dataclasses

import pytest

from backstop_core import repair_labels
from backstop_core.names import DRA_DRIVER
from backstop_reconciler.model import decode, dra
from backstop_reconciler.model.kubernetes import ClaimRef, Pod
from backstop_sandbox import gpu_operator
from tests.support.planner.build import raw
from tests.support.planner.repairs import Fleet
from tests.support.planner.scenes import withdraw

HOUR = 3600
PLUGIN, DCGM = (repair_labels.DEPLOY + name for name in ("device-plugin", "dcgm"))


def with_operator(fleet):
    fleet.relabel("n0", gpu_operator.LABELS | {DCGM: "false"})
    for item in gpu_operator.objects()[1:]:
        fleet.index.surroundings.put_daemon_set(None, found := decode.daemon_set(raw(item)))
        fleet.pods[found.ref.name] = Pod(found.ref.namespace, found.ref.name, found.ref.name, {}, "n0", owner=found.ref)
    return fleet


def test_a_reset_waits_for_the_operators_clients_to_leave_and_then_lets_them_back():
    fleet = with_operator(Fleet())
    before = fleet.nodes["n0"].labels
    fleet.breaks(119)
    assert (fleet.settle(), fleet.nodes["n0"].labels[PLUGIN]) == ({}, repair_labels.OFF)
    del fleet.pods["nvidia-device-plugin-daemonset"]
    fleet.edit_pod("nvidia-dcgm-exporter", state="terminating")
    assert fleet.settle() == {}
    del fleet.pods["nvidia-dcgm-exporter"]
    assert fleet.settle() == {"n0": "reset"}
    fleet.does_it()
    assert before.items() <= fleet.nodes["n0"].labels.items()


def test_clients_that_never_leave_cost_a_reset_only_its_deadline():
    fleet = with_operator(Fleet())
    fleet.breaks(119)
    assert (fleet.settle(), fleet.settle(121)) == ({}, {"n0": "reset"})


@pytest.mark.parametrize("cause", ["the record is gone", "observe mode", "the ignore label"])
def test_the_clients_come_back_however_the_reset_ends(cause):
    fleet = with_operator(Fleet())
    fleet.breaks(119)
    fleet.settle()
    if cause == "observe mode":
        fleet.settings = Fleet(mode="observe").settings
    elif cause == "the ignore label":
        fleet.relabel("n0", {"gpu-backstop/ignore": "true"})
    else:
        fleet.node("n0", repair=None, record=None, taints=())
    fleet.settle()
    assert [fleet.nodes["n0"].labels[key] for key in (PLUGIN, DCGM)] == ["true", "false"]


def test_with_mps_a_reset_waits_for_the_neighbours():
    fleet = Fleet()
    fleet.relabel("n0", {"nvidia.com/mps.capable": "true"})
    fleet.job("neighbour", "own", ["n0"], gpus=1)
    fleet.breaks(119)
    assert (fleet.settle(), "waits for default/neighbour-0" in fleet.why) == ({}, True)


@pytest.mark.parametrize("xid", [79, 119])
@pytest.mark.parametrize(
    ("result", "waits"),
    [
        ({"driver": DRA_DRIVER, "device": "gpu-0", "adminAccess": True}, False),
        ({"driver": "dra.net", "device": "nic-0"}, False),
        ({"driver": DRA_DRIVER, "device": "gpu-0"}, True),
        ({"driver": DRA_DRIVER, "device": "gpu-0-mig-1g"}, True),
        (None, True),
    ],
    ids=["adminAccess", "a NIC", "a GPU", "a part of one", "a claim that cannot be read"],
)
def test_only_a_claim_that_takes_a_gpu_is_in_the_way(xid, result, waits):
    fleet = with_operator(Fleet())
    fleet.relabel("n0", dict.fromkeys(repair_labels.CLIENTS))
    del fleet.pods["nvidia-device-plugin-daemonset"], fleet.pods["nvidia-dcgm-exporter"]
    fleet.edit_pod("nvidia-operator-validator", device_claims=(ClaimRef("c"),))
    if result:
        status = {"allocation": {"devices": {"results": [result]}}}
        item = {"metadata": {"name": "c", "namespace": gpu_operator.NAMESPACE}, "status": status}
        fleet.index.put_device_claim(None, dra.device_claim("ResourceClaim", raw(item)))
    fleet.breaks(xid, named=False)
    assert bool(fleet.settle()) != waits
    assert fleet.nodes["n0"].repair.passed_over == (() if waits else ("gpu-operator/nvidia-operator-validator",))


def test_a_reboot_is_seen_from_the_node_while_the_agent_cannot_return():
    fleet = Fleet(repair={"mode": "request"})
    fleet.breaks(79)
    fleet.node("n0", boot_id="boot")
    fleet.settle()
    assert [condition.status for condition in fleet.nodes["n0"].conditions] == ["True"]
    fleet.node("n0", boot_id="the next")
    fleet.settle()
    assert ([c.status for c in fleet.nodes["n0"].conditions], fleet.why) == (
        ["False"],
        "It waits for its agent to report",
    )
    fleet.says(boot_id="the next", faults=())
    fleet.settle()
    assert (fleet.stands(), len(fleet.nodes["n0"].repair.tried)) == (("returned", False), 1)


@pytest.mark.parametrize(
    ("cloud", "before", "asking", "after"),
    [
        ("gke", None, "true", None),
        ("hyperpod", "Schedulable", "UnschedulablePendingReboot", "Schedulable"),
        ("hyperpod", *["UnschedulablePendingReplacement"] * 3),
    ],
)
def test_a_clouds_label_asks_for_the_reboot(cloud, before, asking, after):
    fleet, key = Fleet(repair={"mode": "request"}), repair_labels.CLOUD_REBOOTS[cloud].key
    fleet.snapshot = dataclasses.replace(fleet.snapshot, cloud=cloud)
    fleet.relabel("n0", {key: before})
    fleet.breaks(79)
    fleet.settle()
    assert fleet.nodes["n0"].labels.get(key) == asking
    fleet.does_it()
    assert fleet.nodes["n0"].labels.get(key) == after


def test_a_label_that_the_cloud_has_taken_is_not_set_again():
    fleet, key = Fleet(repair={"mode": "request"}), repair_labels.CLOUD_REBOOTS["gke"].key
    fleet.snapshot = dataclasses.replace(fleet.snapshot, cloud="gke")
    fleet.breaks(79)
    fleet.settle()
    fleet.relabel("n0", {key: None})
    fleet.settle(60)
    assert (fleet.stands(), key in fleet.nodes["n0"].labels) == (("repairing", True), False)


@pytest.mark.parametrize("late", ["the reboot", "the device plugin"])
def test_a_timeout_ends_when_the_node_comes_back_well(late):
    fleet = Fleet()
    fleet.breaks(79)
    fleet.settle()
    if late == "the device plugin":
        withdraw(fleet, "n0", 0)
        fleet.does_it()
        fleet.heals()
    assert [fleet.settle(HOUR) for _ in range(3)] == [{}] * 3
    assert (fleet.stands(), [n.reason for n in fleet.notices].count("NeedsPerson")) == (("needs-person", True), 1)
    fleet.does_it()
    withdraw(fleet, "n0", 8)
    fleet.heals()
    assert (fleet.stands(), len(fleet.nodes["n0"].repair.tried)) == (("returned", False), 1)


def verifying():
    fleet = Fleet(verifies=True)
    fleet.breaks(79)
    fleet.settle()
    fleet.does_it()
    fleet.heals()
    return fleet


@pytest.mark.parametrize("end", [{"termination_message": "node NotRun no host engine"}, {"has_run": False}])
def test_a_verification_that_could_not_run_is_tried_again(end):
    fleet = verifying()
    fleet.edit_pod(first := fleet.nodes["n0"].repair.job, state="failed", **end)
    fleet.settle()
    assert (fleet.stands(), "could not test it" in fleet.why) == (("needs-person", True), True)
    fleet.settle(2)
    second = fleet.nodes["n0"].repair.job
    assert second != first
    fleet.edit_pod(second, state="succeeded", termination_message="0 Pass\n1 Pass")
    fleet.settle()
    assert fleet.stands() == ("returned", False)


@pytest.mark.parametrize("words", ["", "0 Fail memory\nnode NotRun", "0 Pass\nnode Skip", "node Skip MIG"])
def test_a_test_that_ran_and_failed_gets_no_second_chance(words):
    fleet = verifying()
    fleet.edit_pod(fleet.nodes["n0"].repair.job, state="failed", termination_message=words)
    fleet.settle()
    fleet.settle(9 * HOUR)
    assert fleet.nodes["n0"].repair.is_final


def test_a_node_that_the_test_skips_returns_and_says_so():
    fleet = verifying()
    fleet.edit_pod(fleet.nodes["n0"].repair.job, state="succeeded", termination_message="node Skip it has MIG")
    fleet.settle()
    assert (fleet.stands(), "not verified" in fleet.why, "it has MIG" in fleet.why) == (("returned", False), True, True)


def test_a_node_that_goes_down_under_its_test_has_failed_it():
    fleet = verifying()
    fleet.node("n0", ready=False)
    fleet.settle()
    fleet.node("n0", ready=True, boot_id="the next")
    fleet.settle()
    assert (fleet.nodes["n0"].repair.is_final, "went down" in fleet.why) == (True, True)


def test_a_fault_that_follows_a_test_with_no_result_is_repaired():
    fleet = verifying()
    fleet.step(HOUR)
    assert fleet.stands() == ("needs-person", True)
    fleet.breaks(79)
    fleet.settle()
    assert fleet.settle(9) == {"n0": "reboot"}
