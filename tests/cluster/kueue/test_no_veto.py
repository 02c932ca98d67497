"""Nothing that a borrower sets keeps a guaranteed job from its GPUs, or from its flavor, on real Kueue."""

import contextlib

import pytest

from backstop_core import names
from backstop_core.api import MERGE
from backstop_core.kube import ApiError
from backstop_sandbox import manifests
from backstop_sandbox.kubelet import GPU
from backstop_sandbox.objects import flavor, group, job, queue
from tests.support.objects import ignored
from tests.support.sandbox.jobs import FAIL_ON_ERROR, QUEUES, budget, on, prioritised

SETTINGS = ("label", "budget", "FailJob")


async def borrow(world, name, setting="", priority=0, gpus=8, node=None):
    spec = {"podFailurePolicy": {"rules": [FAIL_ON_ERROR]}} if setting == "FailJob" else {}
    item = prioritised(job(name, "besteffort", gpus=gpus, pod=on(node) if node else None, **spec), priority)
    await world.run(ignored(item) if setting == "label" else item)
    if setting == "budget":
        await budget(world, name, {"job-name": name}, 1, 1)


async def scattered(world, setting="", gpus=4):
    """Kueue's own victims would free no whole node. Returns each node's borrowers."""
    await world.run(job("gang", "standard", pods=2))
    free = sorted(world.box.machines.keys() - set(world.seen.nodes_of("gang")))
    borrowers = {node: [f"b{turn}-{node}" for turn in range(8 // gpus)] for node in free}
    for turn in range(8 // gpus):
        for node in free:
            await borrow(world, borrowers[node][turn], setting, gpus=gpus, node=node)
        await world.next_second()
    return borrowers


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.long_except("budget")
async def test_scattered_borrowers_cannot_keep_the_gang_out(world, setting):
    await world.start(*QUEUES)
    borrowers = await scattered(world, setting)

    await world.fail_under("gang")

    await world.runs("gang", 2)
    [parked] = [borrowers[node] for node in world.seen.nodes_of("gang") if node in borrowers]
    assert world.evicted() == [*parked, "gang"]
    assert ("last resort" in await world.told(parked[0], "Parked")) == (setting != "label")


@pytest.mark.parametrize("setting", SETTINGS)
async def test_a_borrower_cannot_have_one_of_a_higher_priority_evicted_in_its_place(world, setting):
    await world.start(*QUEUES)
    await world.run(job("gang", "standard", pods=2))
    await borrow(world, "urgent", priority=1000)
    await borrow(world, "sweep", setting)

    await world.fail_under("gang")

    await world.runs("gang", 2)
    assert world.evicted() == ["gang", "sweep"]
    assert setting == "label" or "no other borrowers" in await world.told("sweep", "LastResort")


@pytest.mark.long
async def test_an_exempt_queue_is_named_as_what_keeps_the_gang_waiting(world):
    cluster_queue, local_queue = queue("besteffort", 0, reclaim="Never")
    await world.start(*queue("standard", 32), ignored(cluster_queue), local_queue)
    await scattered(world)
    cause = f"ClusterQueue besteffort has the label {names.IGNORE_LABEL}"

    async def findings():
        return {f["code"]: f["message"] for f in (await world.json("doctor", status=1))["findings"]}

    assert cause in (await findings())["would-not-come-back"]
    await world.fail_under("gang")

    assert cause in await world.told("gang", "WaitingForCapacity")
    assert cause in (await findings())["recovery-stuck"]
    assert not set(world.evicted()) - {"gang"}
    await world.finish()


@contextlib.asynccontextmanager
async def refusing_to_park(world, jobs):
    """An admission policy that keeps these jobs' Workloads active."""
    base = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": "keep-active"}}
    rule = {"apiGroups": ["kueue.x-k8s.io"], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": ["workloads"]}
    check = f"object.spec.active || !(object.metadata.ownerReferences[0].name in {jobs})"
    policy = base | {"kind": "ValidatingAdmissionPolicy"}
    policy["spec"] = {"matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": check}]}
    binding = base | {"kind": "ValidatingAdmissionPolicyBinding"}
    binding["spec"] = {"policyName": "keep-active", "validationActions": ["Deny"]}
    await world.apply(policy, binding)

    async def in_force():
        path, body = manifests.path_of(world.seen.workload(jobs[0])), {"spec": {"active": False}}
        try:
            await world.kube.request("PATCH", path, body, content_type=MERGE, query={"dryRun": "All"})
        except ApiError as error:
            return "keep-active" in str(error)

    try:
        await world.until("the policy", in_force)
        yield
    finally:
        for item in (binding, policy):
            await world.kube.request("DELETE", manifests.path_of(item))


async def test_a_refused_write_makes_us_choose_others_before_anyone_is_evicted(world):
    await world.start(*QUEUES)
    borrowers = await scattered(world, gpus=2)
    forecast = (await world.json("drill", world.seen.nodes_of("gang")[0]))["requeues"][0]["victims"]
    chosen, others = sorted(borrowers.values(), key=lambda jobs: not any(jobs[0] in victim for victim in forecast))

    async with refusing_to_park(world, [job for job in chosen if job in forecast[-1]]):
        await world.fail_under("gang")
        await world.runs("gang", 2)

    assert world.evicted() == [*others, "gang"]
    assert (await world.events("MakingRoom"), await world.events("EvictionIgnored")) == ([], [])
    await world.finish()


@pytest.mark.long
async def test_a_gang_that_every_refusal_keeps_out_says_so_and_comes_back_when_they_end(world):
    await world.start(*QUEUES)
    borrowers = await scattered(world)

    async with refusing_to_park(world, [jobs[0] for jobs in borrowers.values()]):
        await world.fail_under("gang")
        assert "refuses to let us park" in await world.told("gang", "WaitingForCapacity")
        assert not set(world.evicted()) - {"gang"}

    await world.runs("gang", 2)
    assert len(world.evicted()) == 3
    await world.finish()


async def two_flavors(world, h100):
    """Four nodes of H100s, of which the gang has two, and two idle nodes of A100s."""

    def quotas(**gpus):
        flavors = [group({"cpu": 99, GPU: count}, name)["flavors"][0] for name, count in gpus.items()]
        return [{"coveredResources": ["cpu", GPU], "flavors": flavors}]

    await world.start(
        *(flavor(name, nodeLabels={"model": name}) for name in ("h100", "a100")),
        *queue("standard", 0, resourceGroups=quotas(h100=h100, a100=16)),
        *queue("besteffort", 0, reclaim="Never", resourceGroups=quotas(h100=32 - h100)),
        nodes=6,
    )
    for number, node in enumerate(sorted(world.box.machines)):
        await world.label(f"/api/v1/nodes/{node}", "model", "h100" if number < 4 else "a100")
    await world.run(job("gang", "standard", pods=2))
    await world.run(*(prioritised(job(f"b{i}", "besteffort"), i) for i in (1, 2)))
    return (await world.json("drill", world.seen.nodes_of("gang")[0]))["requeues"][0]["plan"]


async def test_a_gang_comes_back_on_its_own_flavor_where_that_is_guaranteed(world):
    assert "Kueue would move it from flavor h100 to flavor a100" in await two_flavors(world, h100=32)

    await world.fail_under("gang")

    assert "flavor" not in await world.told("gang", "Recovered")
    await world.runs("gang", 2)
    assert {"gpu-4", "gpu-5"}.isdisjoint(world.seen.nodes_of("gang"))
    assert world.evicted() == ["b1", "gang"]
    await world.finish()


async def test_otherwise_the_change_of_flavor_is_named_before_and_after(world):
    change = "from flavor h100 to flavor a100"
    assert f"it is expected to move {change}" in await two_flavors(world, h100=16)

    await world.fail_under("gang")

    assert change in await world.told("gang", "Requeued")
    assert change in await world.told("gang", "Recovered")
    await world.runs("gang", 2)
    assert (world.seen.nodes_of("gang"), world.evicted()) == (["gpu-4", "gpu-5"], ["gang"])
    await world.finish()
