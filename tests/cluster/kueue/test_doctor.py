"""Each fix that the doctor proposes is applied to the real Kueue, which must then reclaim."""

import json

import pytest

from backstop_reconciler.cluster import election
from backstop_sandbox import manifests
from backstop_sandbox.objects import flavor, group, job, kueue_object, queue
from backstop_sandbox.observer import condition
from tests.support.doctor import cases
from tests.support.sandbox.jobs import prioritised


async def apply_fixes(world, findings):
    for patch in (patch for finding in findings for patch in finding["patches"]):
        await world.kubectl("patch", patch["kind"], patch["name"], "--type=json", "-p", json.dumps(patch["patch"]))


@pytest.mark.long
async def test_fixes_for_blocked_reclaim(world):
    await world.start(flavor("host"), *(item for case in cases.BLOCKED.values() for item in case.queues))
    for turn in (0, 1):
        batch = [case.running[turn] for case in cases.BLOCKED.values() if turn < len(case.running)]
        await world.apply(*batch)
        await world.until(
            "quota",
            lambda b=batch: all(condition(world.seen.workload(w["metadata"]["name"]) or {}, "Admitted") for w in b),
        )
    await world.apply(*(case.claimant for case in cases.BLOCKED.values()))
    await world.waits(*(f"{name}-claim" for name in cases.BLOCKED))
    (world.folder / "vcuda.yaml").write_text("accelerators: [nvidia.com/gpu, example.com/vcuda-*]")

    report = await world.json("doctor", f"--config={world.folder / 'vcuda.yaml'}", status=1)

    assert {entry["outcome"] for entry in report["pending"]} == {"blocked"}
    assert not world.evicted()
    chosen = [f for f in report["findings"] if f["object"].startswith("ClusterQueue/")]
    assert sorted(f["code"] for f in chosen) == sorted(case.code for case in cases.BLOCKED.values())
    await apply_fixes(world, chosen)
    await world.until(
        "each reclaim", lambda: world.evicted("Preempted") == sorted(f"{n}-borrower" for n in cases.BLOCKED)
    )


@pytest.mark.long
async def test_a_sound_cluster_and_then_quota_that_no_node_backs(world):
    await world.start(*queue("a", 16), *queue("b", 16))
    await world.run(job("a", "a", pods=2), job("b", "b", pods=2))
    report = await world.json("doctor", status=1)
    assert [f["code"] for f in report["findings"]] == ["would-not-come-back"] * 2
    assert [g["outcome"] for g in report["guarantees"]] == ["waits", "waits"]

    await world.apply(*queue("c", 16), job("c", "c", pods=2))
    await world.until("its pods", lambda: len(world.seen.pods("c", "Pending")) == 2)
    report = await world.json("doctor", status=1)

    assert {f["code"] for f in report["findings"]} >= {"quota-unbacked", "no-room-on-nodes"}
    await apply_fixes(world, report["findings"])
    await world.delete("c")
    await world.run(job("again", "c", pods=2))
    assert world.evicted("Preempted") == ["a"]


async def test_a_topology_aware_flavor_whose_node_is_cordoned(world):
    topology = kueue_object("Topology", "hosts", {"levels": [{"nodeLabel": "kubernetes.io/hostname"}]})
    flavors = [flavor(n, nodeLabels={"kubernetes.io/hostname": n}, topologyName="hosts") for n in ("gpu-0", "gpu-1")]
    both = group({"cpu": 9, cases.GPU: 8}, "gpu-0")
    both["flavors"] += group({"cpu": 9, cases.GPU: 8}, "gpu-1")["flavors"]
    policy = {
        "preemption": {"withinClusterQueue": "LowerPriority"},
        "flavorFungibility": {"whenCanPreempt": "TryNextFlavor"},
    }
    await world.start(topology, *flavors, *queue("q", 0, resourceGroups=[both], **policy))
    await world.cordon("gpu-1")
    await world.run(prioritised(job("low", "q"), 1))
    await world.apply(prioritised(job("high", "q"), 2))
    await world.waits("high")

    report = await world.json("doctor", status=1)

    assert ([entry["outcome"] for entry in report["pending"]], world.evicted()) == (["blocked"], [])
    [finding] = [f for f in report["findings"] if f["code"] == "quota-unbacked"]
    assert finding["object"] == "ResourceFlavor/gpu-1"
    await apply_fixes(world, [finding])
    await world.runs("high", 1)
    assert world.evicted("Preempted") == ["low"]


async def test_missing_permissions_and_a_user_who_may_read_little(world):
    await world.start(*queue("q", 32))
    path = manifests.path("rbac.authorization.k8s.io/v1", "ClusterRoleBinding", name="gpu-backstop-agent")
    subjects = (await world.kube.get(path))["subjects"]
    await world.kube.patch(path, {"subjects": None})
    try:
        report = await world.json("doctor", status=1)
    finally:
        await world.kube.patch(path, {"subjects": subjects})
    assert [(f["code"], "patch nodes" in f["message"]) for f in report["findings"]] == [("permission-missing", True)]

    limited = await world.json("doctor", f"--kubeconfig={await world.account('reconciler')}")
    assert {finding["code"] for finding in limited["findings"]} == {"not-checked"}
    assert "forbidden" in await world.cli("doctor", f"--kubeconfig={await world.account('agent')}", status=2)


async def test_an_install_whose_reconciler_does_not_run(world):
    await world.start(*queue("q", 32))
    await world.box.processes.stop("reconciler")
    try:
        await world.kube.patch(election.LEASE, {"spec": {"renewTime": "2025-01-01T00:00:00.000000Z"}})
        report = await world.json("doctor", status=1)
    finally:
        await world.box.start_reconciler()
    assert [finding["code"] for finding in report["findings"]] == ["reconciler-missing"]
    await world.until("it to lead", lambda: world.measures("leader", 1))
    assert (await world.json("doctor"))["findings"] == []


async def test_drill_status_and_explain(world):
    await world.start(*queue("standard", 32), *queue("besteffort", 0))
    await world.run(job("gang", "standard", pods=2))
    await world.run(*(prioritised(job(f"b{i}", "besteffort"), i) for i in (1, 2)))
    node = world.seen.nodes_of("gang")[0]

    plan = await world.json("drill", node)

    [requeue] = plan["requeues"]
    assert [victim.split("-")[1] for victim in requeue["victims"]] == ["b1"]
    assert not world.record(node).faults
    assert "ends by itself" in await world.cli("drill", node, "--confirm", "--for=1h")
    assert f"Node {node} is in a drill" in await world.told("gang", "Requeued")
    await world.told("gang", "Recovered")
    assert world.evicted() == ["b1", "gang"]

    status = await world.json("status", status=1)
    assert (status["fences"], status["holds"][0]["amount"], status["recoveries"][0]["outcome"]) == (
        [node],
        8,
        "Recovered",
    )
    story = await world.json("explain", "job/gang")
    assert (story["state"], story["guaranteedBy"], len(story["pods"])) == ("admitted", "standard", 2)
    assert {"Requeued", "Recovered"} <= {event["reason"] for event in story["events"]}
    assert "blocked" in await world.cli("explain", "b1")
    assert "there is one in default" in await world.cli("explain", "b1", "-n", "other", status=2)

    await world.cli("clear", node)
    await world.finish()
    idle = world.seen.nodes_of("b2")[0]
    await world.cli("drill", idle, "--confirm", "--for=2s")
    await world.until(
        "the drill to end", lambda: "gpu-backstop/drill" not in world.seen.node(idle)["metadata"]["annotations"]
    )
    await world.until("the fence to lift", lambda: not world.seen.fenced())
    assert not world.record(idle).faults
