"""Nodes like the GPU Operator's, under the real DaemonSet controller and with NVIDIA's stock tolerations."""

import pytest

from backstop_core import names, repair_labels
from backstop_core.kube import ApiError, Kube
from backstop_reconciler.cluster.cleanup import Cleanup
from backstop_sandbox import gpu_operator
from backstop_sandbox.objects import queue
from tests.support.sandbox.repairs import (
    AUTO,
    NODE,
    add_backlog,
    as_found,
    closed_until_it_returns,
    is_back,
    with_neighbour,
)

PATH = f"/api/v1/nodes/{NODE}"
DAEMON_SETS = f"/apis/apps/v1/namespaces/{gpu_operator.NAMESPACE}/daemonsets"


@pytest.mark.parametrize(("xid", "repair"), [(79, "reboot"), (119, "reset")])
async def test_the_node_returns_by_itself_and_takes_no_job_before(world, xid, repair):
    await world.start(*queue("standard", 16), nodes=2, settings=AUTO, operator=True)
    machine = world.box.machines[NODE]
    machine.hardware.set_gpu(6, {"persistent": int(xid == 79)})
    await world.until("the Operator's pods", lambda: len(machine.operands.pods()) == len(gpu_operator.APPS))
    before = as_found(world)

    async with closed_until_it_returns(world) as versions:
        await (world.box.fail(NODE, 7, xid) if repair == "reboot" else with_neighbour(world, xid))
        await world.until("the fence", world.seen.fenced)
        await add_backlog(world)
        await world.until("the return", lambda: is_back(world))

    await world.until("all to be as it was", lambda: as_found(world) == before)
    assert (machine.host.asked, machine.lost_pods, world.evicted()) == ([repair], [], [])
    assert any(node["spec"].get("unschedulable") for node in versions)
    assert len(world.seen.pods("neighbour")) == (repair == "reset")


async def test_a_reboot_by_hand_ends_the_fault_under_default_settings(world):
    await world.start(*queue("standard", 16), nodes=2, operator=True)
    await world.box.fail(NODE, 7, 79)
    await world.until("the fence", world.seen.fenced)

    # A taint alone does not make the controller count again.
    await world.kube.patch(f"{DAEMON_SETS}/nvidia-driver-daemonset", {"metadata": {"annotations": {"any": "change"}}})

    async def miscounts():
        status = (await world.kube.get(f"{DAEMON_SETS}/nvidia-driver-daemonset"))["status"]
        return status["desiredNumberScheduled"] == 1 and len(world.seen.pods("nvidia-driver-daemonset")) == 2

    await world.until("the miscount on which the Operator stops its upgrades", miscounts)
    [stall] = (await world.json("status", status=1))["stalledUpgrades"]
    assert stall["fix"] in [finding["fix"] for finding in (await world.json("doctor", status=1))["findings"]]
    assert "kubectl patch clusterpolicy" in await world.cli("status", status=1)

    await world.box.repair(NODE)

    await world.until("the return", lambda: not (world.record(NODE).faults or world.seen.node(NODE)["spec"]))
    await world.until("its GPUs", lambda: world.seen.node(NODE)["status"]["allocatable"]["nvidia.com/gpu"] == "8")


async def stuck_under_our_cordon(world):
    """With no scheduler, the Operator's pods are made and never bound."""
    await world.start(*queue("standard", 16), nodes=2, operator=True)
    await world.box.fail(NODE, 7, 79)
    await world.until("the fence", world.seen.fenced)
    await world.box.processes.stop("kube-scheduler")
    await world.box.repair(NODE)
    await world.until(
        "our cordon", lambda: world.seen.node(NODE)["spec"].get("unschedulable") and not world.seen.fenced()
    )


@pytest.mark.parametrize("away", ["reconciler", f"agent-{NODE}"])
@pytest.mark.long_except("reconciler")
async def test_the_taint_is_back_when_the_driver_manager_uncordons(world, away):
    await stuck_under_our_cordon(world)
    await world.box.processes.stop(away)

    await world.kube.patch(PATH, {"spec": {"unschedulable": None}})

    await world.until("the taint", world.seen.fenced)
    await (world.box.start_reconciler() if away == "reconciler" else world.box.start_agent(NODE))
    await world.box.plane.start_scheduler()
    await world.until("the return", lambda: not (world.record(NODE).faults or world.seen.node(NODE)["spec"]))


@pytest.mark.parametrize("command", ["clear", "cleanup"])
@pytest.mark.long
async def test_with_no_reconciler_the_commands_undo_the_cordon_and_the_labels(world, command):
    await stuck_under_our_cordon(world)
    await world.box.processes.stop("reconciler")
    await world.box.processes.stop(f"agent-{NODE}")
    await world.kube.patch(PATH, {"metadata": {"labels": repair_labels.clients_off(gpu_operator.LABELS)}})

    await (world.cli("clear", NODE, "--force") if command == "clear" else Cleanup(world.kube, print, False).run())

    node = await world.kube.get(PATH)
    assert gpu_operator.LABELS.items() <= node["metadata"]["labels"].items()
    assert names.CORDON_ANNOTATION not in node["metadata"].get("annotations", {})
    # An uninstall leaves a faulty node cordoned.
    assert node["spec"].get("unschedulable", False) == (command == "cleanup")
    await world.box.plane.start_scheduler()
    await world.box.start_reconciler()


async def test_the_reconciler_may_do_no_more_to_a_node_than_that(world):
    await world.start(nodes=2, operator=True)
    await world.cordon("gpu-1")
    note = {"annotations": {names.CORDON_ANNOTATION: "{}"}}
    refused = [
        (NODE, {"spec": {"unschedulable": True}, "metadata": note}),
        ("gpu-1", {"spec": {"unschedulable": None}, "metadata": note}),
        (NODE, {"metadata": {"labels": {f"{repair_labels.DEPLOY}driver": repair_labels.OFF}}}),
        (NODE, {"metadata": {"labels": {f"{repair_labels.DEPLOY}device-plugin": "false"}}}),
        (NODE, {"metadata": {"labels": {f"{repair_labels.DEPLOY}dcgm": "true"}}}),
        *((NODE, {"metadata": {"labels": {key: value}}}) for key, value, _ in repair_labels.CLOUD_REBOOTS.values()),
    ]
    async with await Kube.connect(await world.account("reconciler")) as kube:
        for name, patch in refused:
            with pytest.raises(ApiError, match="the reconciler may"):
                await kube.patch(f"/api/v1/nodes/{name}", patch)


async def test_the_agent_comes_back_under_the_taint_of_medik8s(world):
    await world.start(nodes=1, operator=True)
    await world.until("the agent's pod", lambda: world.uids("gpu-backstop-agent"))
    before = world.uids("gpu-backstop-agent")
    taint = {"key": "remediation.medik8s.io/self-node-remediation", "effect": "NoSchedule"}
    await world.kube.patch(PATH, {"spec": {"taints": [taint]}})

    await world.kube.request("DELETE", f"/api/v1/namespaces/{names.NAMESPACE}/pods", {"gracePeriodSeconds": 0})

    await world.until("its next pod", lambda: world.uids("gpu-backstop-agent") - before)
