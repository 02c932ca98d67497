"""Planned maintenance on real Kueue: room is made first, and a gang stops as one."""

import asyncio
import contextlib
import time

import pytest

from backstop_core import names
from backstop_core.api import STRATEGIC
from backstop_core.kube import ApiError, Kube
from backstop_core.text import timestamp
from backstop_sandbox import gpu_operator
from backstop_sandbox.objects import cohort, job, queue
from backstop_sandbox.observer import job_name
from tests.support.sandbox.executioner import PATIENCE, executing, of_a_recovery
from tests.support.sandbox.jobs import BORROWING, QUEUES, borrow, budget, prioritised, replicated

SLOW = {"grace": 2}


def on_nodes(world, name):
    """The job's pods that have a node and have not ended, also those that are told to stop."""
    pods = (pod for pod in world.box.pods.items.values() if job_name(pod) == name)
    return {
        p["metadata"]["uid"]
        for p in pods
        if p["spec"].get("nodeName") and p["status"]["phase"] in ("Pending", "Running")
    }


@contextlib.asynccontextmanager
async def sampling(look):
    """Collects what `look` gives, each time that changes."""
    seen = [look()]

    async def follow():
        while True:
            await asyncio.sleep(0.005)
            if (now := look()) != seen[-1]:
                seen.append(now)

    task = asyncio.create_task(follow())
    try:
        yield seen
    finally:
        task.cancel()


async def moved(world, name, pods, seconds=40):
    def is_elsewhere():
        nodes = world.seen.nodes_of(name)
        return len(nodes) == pods and set(world.in_maintenance(names.MAINTENANCE_ANNOTATION)).isdisjoint(nodes)

    await world.until(f"{name} on other nodes", is_elsewhere, seconds)


@pytest.mark.parametrize(
    "owner",
    [queue("standard", 32), [cohort("team", 32, 256, parentName="all"), *queue("standard", 0, 0, cohort="team")]],
    ids=["own quota", "a Cohort's quota"],
)
async def test_the_gang_runs_until_its_room_is_free_and_starts_only_after_its_old_pods(world, owner):
    await world.start(*owner, *BORROWING)
    await world.run(job("gang", "standard", pods=2, pod=SLOW))
    await world.run(*(prioritised(job(f"b{i}", "besteffort", pod=SLOW), i) for i in (1, 2)))
    await world.apply(*(job(f"w{gpus}", "besteffort", gpus=gpus) for gpus in (8, 4, 1)))
    await world.waits("w8", "w4", "w1")
    node, old = world.seen.nodes_of("gang")[0], world.uids("gang")
    world.seen.reservations.clear()

    preview = await world.json("maintain", node, "--dry-run")
    assert [(j["job"], j["moves"], j["evicts"]) for j in preview["jobs"]] == [
        ("default/gang", True, [{"job": "default/b1", "gpus": 8}])
    ]
    assert not world.in_maintenance(names.MAINTENANCE_ANNOTATION)

    async with sampling(lambda: (world.uids("gang"), on_nodes(world, "gang"), on_nodes(world, "b1"))) as seen:
        said = await world.cli("maintain", node, "--reason", "fan swap", "--wait")
        assert on_nodes(world, "gang").isdisjoint(old)
        await moved(world, "gang", 2)

    assert f"node/{node} is empty" in said
    assert all(running == old for running, _, borrower in seen if borrower)
    assert not any(pods & old and pods - old for _, pods, _ in seen)
    await world.until("the borrower's return to its queue", lambda: not world.inactive())
    assert world.seen.evictions == [("b1", "Deactivated"), ("gang", "Deactivated")]
    assert [name for name in world.seen.reservations if name in ("gang", "b1", "w8", "w4", "w1")] == ["gang"]
    assert world.recovery("gang").get("requeues", []) == []
    assert "job-b1" in await world.told("gang", "Recovered")
    await world.until("only the hold for the node", lambda: len(world.seen.holds()) == 1)
    assert sum(world.seen.held().values()) == 8
    assert [(m["node"], m["state"]) for m in (await world.json("status"))["maintenance"]] == [(node, "empty")]

    assert await world.cli("maintain", node, "--done") == f"node/{node} takes jobs again\n"
    await world.finish()
    await world.until("the node to be used", lambda: any(p["spec"]["nodeName"] == node for p in world.seen.pods()))


async def test_four_nodes_of_eight_with_a_real_fault_in_the_middle(world):
    await world.start(*queue("standard", 64), *BORROWING, nodes=8)
    await world.forget_history()
    await world.run(job("one", "standard", pods=2, pod=SLOW))
    await world.run(job("two", "standard", pod=SLOW), job("hit", "standard"))
    await world.run(*(job(f"b{i}", "besteffort", pod=SLOW) for i in range(4)))
    await world.apply(job("waiting", "besteffort"))
    due = [*world.seen.nodes_of("one"), *world.seen.nodes_of("two"), *world.seen.nodes_of("b0")]
    await world.delete("b0")
    await world.runs("waiting", 1)
    await world.delete("waiting")
    await world.until("its node to be free", lambda: not on_nodes(world, "waiting"))

    await world.maintain(*due)
    await world.until("a parking", world.inactive)
    failed = await world.fail_under("hit")
    await world.runs("hit", 1)
    # Three nodes are left for four nodes' worth of guaranteed jobs.
    await world.until("one of the gangs to move", lambda: {"one", "two"} & set(world.evicted()))
    await world.mend(failed)
    await moved(world, "one", 2)
    await moved(world, "two", 1)

    assert [name for name in world.evicted() if not name.startswith("b")] == ["hit", "one", "two"]
    assert max(map(world.evicted().count, ("b1", "b2", "b3"))) <= 2
    await world.cli("maintain", *due, "--reason", "fan swap", "--wait")
    assert await world.measures("breaker_open", 0)
    assert await world.events("BreakerOpened") == []

    await world.box.fail(due[0])
    await world.until("the fence", lambda: due[0] in world.seen.fenced())
    said = await world.json("maintain", *due, "--done")
    assert [entry["node"] for entry in said["nodes"] if not entry["isBack"]] == [due[0]]
    await world.until("the cordons to go", lambda: not world.cordoned())
    assert world.seen.fenced() == {due[0]}
    await world.until("only the fault's hold", lambda: sum(world.seen.held().values()) == 8)

    async def summary():
        found = (await world.json("history", "--summary"))["summary"]
        return (found["incidents"], found["open"], found["maintenance"], found["secondsToRecover"]["count"])

    async def is_recorded():
        return await summary() == (2, 1, 4, 1)

    await world.until("the history", is_recorded)
    planned = [i for i in await world.incidents() if i.get("maintenance")]
    assert {job["job"] for i in planned for job in i.get("affected", ())} == {"default/one", "default/two"}
    await world.finish()


async def test_a_job_with_no_room_runs_on_and_is_named_until_its_deadline(world):
    await world.start(*QUEUES)
    await world.run(job("gang", "standard", pods=2), job("other", "standard", pods=2))
    node, old = world.seen.nodes_of("gang")[0], world.uids("gang")

    said = await world.cli("maintain", node, "--reason", "fan swap", status=1)
    assert "cannot  default/gang" in said
    assert "runs on, since it has no room" in await world.told("gang", "WaitingForCapacity")
    await world.cli("maintain", node, "--reason", "fan swap", "--wait", "--timeout", "1s", status=1)
    assert (world.uids("gang"), world.seen.holds()) == (old, [])
    assert (await world.json("status"))["down"] == []

    await world.cli("maintain", node, "--reason", "fan swap", "--by", "now", "--wait")
    assert world.evicted() == ["gang"]
    await world.cli("maintain", node, "--done")
    await world.runs("gang", 2)
    await world.finish()


@pytest.mark.parametrize("kind", ["StatefulSet", "Deployment"])
async def test_a_service_moves_pod_by_pod(world, kind):
    await world.start(*QUEUES)
    service = replicated(kind, "web")
    service["spec"]["template"]["spec"]["containers"][0]["readinessProbe"] = {
        "exec": {"command": ["true"]},
        "initialDelaySeconds": 1,
    }
    await world.apply(service)

    def ready():
        pods = (pod for pod in world.seen.pods() if pod["metadata"]["labels"].get("app") == "web")
        up = (p for p in pods if {"type": "Ready", "status": "True"}.items() <= _ready(p).items())
        return sorted(pod["spec"]["nodeName"] for pod in up)

    await world.until("both pods", lambda: len(ready()) == 2)
    await borrow(world)
    due = ready()

    async with sampling(ready) as seen:
        await world.maintain(*due)
        await world.until("both elsewhere", lambda: len(ready()) == 2 and set(ready()).isdisjoint(due), 60)

    assert min(map(len, seen)) == 1
    assert [name for name in world.evicted() if name[0] in "bw" and "web" not in name] == ["b1", "b2"]


def _ready(pod):
    return next((c for c in pod["status"]["conditions"] if c["type"] == "Ready"), {})


async def test_a_budget_holds_even_at_the_deadline(world):
    await world.start(*QUEUES)
    await world.apply(replicated("StatefulSet", "web"))
    await world.runs("web", 2)
    await budget(world, "web", {"app": "web"}, 2, 2)
    old = world.uids("web")

    said = await world.json("maintain", world.seen.nodes_of("web")[0], "--reason=x", "--by=now", status=1)

    assert "PodDisruptionBudget default/web" in said["jobs"][0]["plan"]
    await world.told("web", "BlockedByBudget")
    assert world.uids("web") == old


async def test_the_cordon_comes_back_if_lifted_and_another_persons_stays(world):
    await world.start(*QUEUES)
    await world.cordon("gpu-1")
    await world.cli("maintain", "-l", "kubernetes.io/hostname in (gpu-0,gpu-1)", "--reason", "fan swap", "--wait")

    await world.kubectl("uncordon", "gpu-0")

    async def is_cordoned():
        return (await world.kube.get("/api/v1/nodes/gpu-0"))["spec"].get("unschedulable")

    await world.until("the cordon", is_cordoned)
    said = await world.cli("maintain", "gpu-0", "gpu-1", "--done")

    assert "node/gpu-1 is out of maintenance, but someone else has cordoned it" in said
    await world.until("only theirs", lambda: world.cordoned() == ["gpu-1"])
    async with await Kube.connect(await world.account("reconciler")) as kube:
        for patch in (
            {"spec": {"unschedulable": None}},
            {"metadata": {"annotations": {names.MAINTENANCE_ANNOTATION: "x"}}},
        ):
            with pytest.raises(ApiError, match="the reconciler may"):
                await kube.patch("/api/v1/nodes/gpu-1", patch)


async def test_the_operators_pods_return_after_a_reboot_and_a_fault_keeps_the_node_closed(world):
    await world.start(*QUEUES, nodes=1, operator=True)
    machine = world.box.machines["gpu-0"]
    await world.cli("maintain", "gpu-0", "--reason", "new driver", "--wait")

    await world.box.repair("gpu-0")

    await world.until("the Operator's pods", lambda: len(machine.operands.pods()) == len(gpu_operator.APPS))
    await world.until("the plugin", lambda: not machine.kubelet.plugin.is_away)
    await world.until("the cordon that the driver manager lifted", lambda: world.cordoned() == ["gpu-0"])


async def test_signals_need_their_preset_and_doctor_suggests_it(world):
    await world.start(*QUEUES)
    await world.run(job("gang", "standard"))
    [node] = world.seen.nodes_of("gang")
    path, key = f"/api/v1/nodes/{node}", "cloud.google.com/scheduled-maintenance-time"
    await world.label(path, key, str(int(time.time()) + 1800))

    findings = (await world.json("doctor"))["findings"]
    assert [f["fix"] for f in findings if f["code"] == "maintenance-signal-unread"] == [
        "Set maintenance.presets: [kubernetes, gke]"
    ]
    assert not world.in_maintenance()

    await world.configure({"maintenance": {"presets": ["kubernetes", "gke"]}})
    await world.until("the move", lambda: world.seen.nodes_of("gang") not in ([], [node]))
    assert "signal Label:" in await world.cli("maintain", node, "--done", status=1)
    await world.label(path, key, None)
    await world.until("the node to be given back", lambda: not world.cordoned())

    [node] = world.seen.nodes_of("gang")
    world.tampered.add(node)
    planned = {"type": "MaintenancePlanned", "status": "True", "lastTransitionTime": timestamp(time.time())}
    await world.kube.patch(f"/api/v1/nodes/{node}/status", {"status": {"conditions": [planned]}}, STRATEGIC)
    await world.until("the move", lambda: world.seen.nodes_of("gang") not in ([], [node]))


@pytest.mark.parametrize("leaves", [False, True])
async def test_the_job_on_a_degraded_gpu_is_told_and_by_a_setting_moved(world, leaves):
    await world.start(*QUEUES, settings={"maintenance": {"leaveDegraded": leaves}}, nodes=[8, 8])
    await world.cordon("gpu-1")
    await world.run(job("holder", "standard", gpus=4), job("neighbour", "standard", gpus=4))
    await world.kube.patch("/api/v1/nodes/gpu-1", {"spec": {"unschedulable": None}})
    machine, [pod] = world.box.machines["gpu-0"], world.seen.pods("holder")
    gpu = machine.hardware.uuids.index(machine.kubelet.running[pod["metadata"]["uid"]][1]["nvidia.com/gpu"][0])

    machine.hardware.log(f"NVRM: Xid (PCI:{world.record('gpu-0').inventory.gpus[gpu].device}): 167, pid=1, timeout")

    assert ("It is moved" if leaves else "It runs on") in await world.told("holder", "OnDegradedGPU")
    if leaves:
        await world.until("the move", lambda: world.seen.nodes_of("holder") == ["gpu-1"])
    assert world.evicted() == ["holder"] * leaves
    assert await world.events("OnDegradedGPU", "neighbour") == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["gpu-0"], "--reason: should have 1 to 250 characters"),
        (["--reason=x"], "name the nodes, or select them"),
        (["gpu-0", "gpu-9", "--reason=x"], "there is no node named gpu-9"),
        (["-l", "rack=7", "--reason=x"], "no node matches"),
        (["gpu-0", "--reason=x", "--by=tuesday"], "--by tuesday: should be now"),
        (["gpu-0", "--reason=x", "--by=2020-01-01T00:00:00Z"], "has passed"),
    ],
)
async def test_bad_input_marks_no_node(world, arguments, cause):
    await world.start()
    assert cause in await world.cli("maintain", *arguments, status=2)
    assert not world.in_maintenance(names.MAINTENANCE_ANNOTATION)


@pytest.mark.long
async def test_a_reconciler_that_is_killed_after_each_write_ends_in_the_same_result(world):
    await world.start(*QUEUES)
    await world.run(job("gang", "standard", pods=2))
    await world.run(*(prioritised(job(f"b{i}", "besteffort"), i) for i in (1, 2)))
    await world.apply(job("waiting", "besteffort"))

    async def maintained():
        world.seen.evictions.clear()
        [backlog] = (name for name in ("b1", "b2", "waiting") if not world.seen.pods(name))
        await world.maintain(node := world.seen.nodes_of("gang")[0])
        await world.until("the cordon", lambda: world.cordoned() == [node], PATIENCE)
        await moved(world, "gang", 2, PATIENCE)
        await world.until(
            "the end", lambda: world.recovery("gang")["phase"] == "done" and not world.inactive(), PATIENCE
        )
        await world.until("only the hold for the node", lambda: len(world.seen.holds()) == 1, PATIENCE)
        # Releasing the gang's reservation and activating it are two writes. The backlog can be admitted between them.
        assert [name == "gang" for name, _ in world.seen.evictions if name != backlog] == [False, True]
        await world.end_maintenance()
        await world.finish()
        await world.until("full nodes", lambda: len(world.seen.pods()) == 4 and not world.cordoned(), PATIENCE)

    def counts(request):
        return (of_a_recovery(request) or "/nodes/" in request.path) and "dryRun" not in request.query

    async with executing(world, counts) as executioner:
        for _ in executioner.turns():
            await maintained()

    assert len(executioner.deaths) >= 12
