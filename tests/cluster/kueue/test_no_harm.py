"""Set-ups in which moving a job or repairing a node could do harm, on real Kueue."""

import json

import pytest

from backstop_core import names
from backstop_reconciler.cluster.cleanup import Cleanup
from backstop_sandbox import manifests
from backstop_sandbox.objects import job, pod_spec, queue
from tests.support.sandbox.jobs import budget, on, preferring, replicated
from tests.support.sandbox.repairs import AUTO, NODE, is_back
from tests.support.sandbox.roles import BORROWING, DRAINING
from tests.support.sandbox.world import CHART, helm

QUEUES = [*queue("standard", 32), *BORROWING]


@pytest.mark.long
async def test_an_ordered_stateful_set_keeps_its_healthy_replicas_while_a_new_one_turns_ready(world):
    await world.start(*QUEUES, settings={"recovery": {"replaceWithin": "1s"}})
    item = replicated("StatefulSet", "app", replicas=3)
    await world.cordon("gpu-2")
    await world.cordon("gpu-3")
    item["spec"]["template"]["spec"] = pod_spec(4, restartPolicy="Always", **preferring(NODE))
    probe = {"exec": {"command": ["true"]}, "initialDelaySeconds": 4}
    item["spec"]["template"]["spec"]["containers"][0]["readinessProbe"] = probe
    await world.apply(item)
    await world.runs("app", 3)
    await world.kubectl("uncordon", "gpu-2", "gpu-3")
    assert world.seen.nodes_of("app").count(NODE) == 2
    [healthy] = [pod["metadata"]["uid"] for pod in world.seen.pods("app") if pod["spec"]["nodeName"] != NODE]

    await world.box.fail(NODE, None, 79)

    await world.told("app", "Recovered")
    await world.runs("app", 3)
    assert (healthy in world.uids("app"), world.evicted()) == (True, [])
    await world.finish()


@pytest.mark.long
async def test_no_reboot_follows_a_reset_while_a_technician_is_at_work(world):
    await world.start(*QUEUES, settings={"repair": AUTO["repair"] | {"resetTimeout": "4s"}}, operator=True)
    machine = world.box.machines[NODE]
    # With no scheduler, the device plugin does not come back after the reset.
    await world.box.processes.stop("kube-scheduler")
    await world.box.fail(NODE, 7, 119)
    await world.until("the reset", lambda: (record := world.repair(NODE)) and "device plugin" in record.why)

    await world.cli("fence", NODE, "--reason=technician at work")

    # The cordon still stands in for the taint, since the plugin's pod has no node.
    await world.until("it to need a person", lambda: world.repair(NODE).phase == "needs-person")
    assert "someone may be at work on it" in world.repair(NODE).why
    assert machine.host.asked == ["reset"]
    assert "Its repair goes on" in await world.cli("clear", NODE, status=1)
    await world.until("the reboot", lambda: "reboot" in machine.host.asked)
    await world.box.plane.start_scheduler()
    await world.until("the return", lambda: is_back(world))
    assert machine.host.asked == ["reset", "reboot"]


async def test_no_reboot_takes_down_more_replicas_than_their_budget_allows(world):
    await world.start(*QUEUES, settings=AUTO)
    item = replicated("Deployment", "web", replicas=3)
    del item["metadata"]["labels"]
    item["spec"]["template"]["spec"] = pod_spec(0, restartPolicy="Always", **on(NODE))
    await world.apply(item)
    await budget(world, "web", {"app": "web"}, 2, 3)

    await world.box.fail(NODE, 7, 79)

    assert "reboot waits for default/web-" in await world.told(NODE, "RepairWaiting")
    assert world.box.machines[NODE].host.asked == []
    await world.finish()


async def test_declaring_an_unused_gpu_neither_moves_nor_doubts_its_neighbours(world):
    await world.start(*QUEUES, settings={"recovery": {"schedulerLag": "0s"}})
    await world.run(*(job(name, "standard", gpus=2, pod=on(NODE)) for name in ("calm", "restarted")))
    [pod] = world.seen.pods("restarted")
    status = {"containerStatuses": [pod["status"]["containerStatuses"][0] | {"restartCount": 1}]}
    await world.kube.patch(
        f"{manifests.path('v1', 'Pod', 'default', pod['metadata']['name'])}/status", {"status": status}
    )
    written, tell = [], world.seen.nodes._changed
    world.seen.nodes._changed = lambda old, new: (tell(old, new), written.append(world.record(NODE)))

    try:
        await world.cli("fence", NODE, "--reason=slow", "--gpu=7")
        await world.until("the hold", world.seen.holds)
    finally:
        world.seen.nodes._changed = tell

    assert {bool(record.holders) for record in written if record.faults} == {True}
    assert (world.evicted(), await world.events("PossiblyAffected")) == ([], [])
    await world.finish()


async def test_a_drain_leaves_room_under_the_cap_for_a_real_fault(world):
    await world.start(*QUEUES, settings=DRAINING | {"recovery": {"maxRequeuesPerHour": 1}})
    await world.run(job("train", "standard", gpus=2, pod=preferring(NODE)))
    await world.box.fail(NODE, 7, 79)
    assert "being emptied" in await world.told("train", "Requeued")
    await world.told("train", "Recovered")

    await world.fail_under("train")

    await world.runs("train", 1)
    assert (world.evicted(), await world.events("RequeueLimit")) == (["train"] * 2, [])
    await world.finish()


@pytest.mark.parametrize("blocker", ["tolerates every taint", "has opted out"])
async def test_no_job_is_moved_for_a_reboot_that_one_job_blocks_anyway(world, blocker):
    await world.start(*QUEUES, settings=DRAINING)
    stubborn = job("stubborn", "standard", gpus=2, pod=preferring(NODE))
    if blocker == "has opted out":
        stubborn["metadata"]["labels"][names.IGNORE_LABEL] = "true"
    else:
        stubborn["spec"]["template"]["spec"]["tolerations"] = [{"operator": "Exists"}]
    await world.run(stubborn, job("neighbour", "standard", gpus=2, pod=preferring(NODE)))

    await world.box.fail(NODE, 7, 79)

    assert "another job cannot leave" in await world.told("neighbour", "DrainBlocked")
    await world.told("stubborn", "OptedOut" if blocker == "has opted out" else "DrainBlocked")
    assert world.evicted() == []
    await world.finish()


@pytest.mark.long
async def test_cleanup_ends_a_verification_and_leaves_its_node_closed(world):
    await world.start(*QUEUES, settings=AUTO)
    flags = "--set=verification.dcgmImage=dcgm:4,settings.mode=enforce", "--show-only=templates/verification.yaml"
    (file := world.folder / "verification.yaml").write_text(await helm(world.box, "template", "x", CHART, *flags))
    await world.kubectl("apply", "-f", file)
    await world.box.start_reconciler(None, "--verify")
    machine, said = world.box.machines[NODE], []
    world.tampered.add(NODE)
    try:
        await world.box.fail(NODE, 7, 119)
        await world.until("the Job", lambda: machine.kubelet.running)
        for process in ("reconciler", f"agent-{NODE}"):
            await world.box.processes.stop(process)

        await Cleanup(world.kube, said.append, dry_run=False).run()

        assert (await world.kube.get(manifests.path("batch/v1", "Job", names.NAMESPACE)))["items"] == []
        await world.until("its pod to go", lambda: not machine.kubelet.running, 60)
        assert (world.seen.node(NODE)["spec"].get("unschedulable"), world.seen.fenced()) == (True, set()), said
    finally:
        await world.kubectl("delete", "podtemplate,role,rolebinding", names.VERIFICATION, "-n", names.NAMESPACE)
        await world.box.start_reconciler()


@pytest.mark.long
async def test_a_gang_that_waited_in_a_stopped_queue_costs_no_more_borrowers_than_it_must(world):
    """Kueue would take the youngest borrowers, which lie on different nodes."""
    await world.start(*QUEUES)
    await world.run(job("gang", "standard", pods=2))
    free = sorted(world.box.machines.keys() - set(world.seen.nodes_of("gang")))
    for number in range(4):
        await world.run(job(f"b{number}", "besteffort", gpus=4, pod=preferring(free[number % 2])))
        await world.next_second()
    path = manifests.path_of(QUEUES[0])
    await world.kube.patch(path, {"spec": {"stopPolicy": "Hold"}})

    await world.fail_under("gang")
    assert "admits nothing" in await world.told("gang", "Requeued")
    await world.until("its quota to go", lambda: "admission" not in world.seen.workload("gang")["status"])
    await world.kube.patch(path, {"spec": {"stopPolicy": "None"}})

    await world.runs("gang", 2)
    assert world.evicted() in (["b0", "b2", "gang"], ["b1", "b3", "gang"])


async def test_a_refused_hold_is_said_on_the_job_and_in_status(world):
    await world.start(*QUEUES)
    await world.run(job("gang", "standard", pods=2), job("b1", "besteffort"), job("b2", "besteffort"))
    path = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{names.NAMESPACE}/roles/gpu-backstop-reconciler"
    rules = (await world.kube.get(path))["rules"]
    await world.kube.patch(path, {"rules": [rule for rule in rules if "localqueues" not in json.dumps(rule)]})
    try:
        await world.fail_under("gang")

        assert "refuses the hold" in await world.told("gang", "WriteRefused")
        [down] = (await world.json("status", status=1))["down"]
        assert (down["job"], down["reason"], "forbidden" in down["message"]) == ("default/gang", "WriteRefused", True)
    finally:
        await world.kube.patch(path, {"rules": rules})
    await world.runs("gang", 2)
    await world.finish()
