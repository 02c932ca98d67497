"""What the doctor says of generated manifests, and what the real Kueue then does with them."""

import json

import pytest

from backstop_sandbox import manifests
from backstop_sandbox.objects import flavor
from backstop_sandbox.observer import condition
from tests.support.doctor.cases import node
from tests.support.doctor.manifests import for_kueue

QUICK = range(3)
SEEDS = [*QUICK, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(3, 30))]


def has_had_its_turn(world, name):
    """Kueue leaves a Workload without a word only while it is behind another in a StrictFIFO queue."""
    if not (workload := world.seen.workload(name)):
        return False
    said = [c for c in workload.get("status", {}).get("conditions", []) if c["type"] == "QuotaReserved"]
    others = (w for w in world.seen.workloads.items.values() if w is not workload and not condition(w, "Admitted"))
    is_behind = any(other["spec"]["queueName"] == workload["spec"]["queueName"] for other in others)
    return "Pending the preemption" not in said[0]["message"] if said else is_behind


@pytest.mark.parametrize("seed", SEEDS)
async def test_a_job_that_is_said_to_fit_is_admitted(world, cli, tmp_path, seed):
    classes, queues, jobs = for_kueue(seed)
    nodes = [node(f"gpu-{index}") for index in range(4)]
    (tmp_path / "all.json").write_text(json.dumps([flavor(), *nodes, *classes, *queues, *jobs]))
    report = json.loads(cli("doctor", "-f", tmp_path / "all.json", "-o", "json").stdout)
    fitting = {*report["admitted"], *(entry["workload"] for entry in report["pending"] if entry["outcome"] == "fits")}
    queued = fitting | {entry["workload"] for entry in report["pending"]}
    assert fitting or seed not in QUICK

    await world.start(*classes, *queues)
    try:
        await world.run()
        for item in jobs:
            name = item["metadata"]["name"]
            await world.apply(item)
            if f"default/{name}" in fitting:
                await world.until(f"{name}'s turn", lambda n=name: condition(world.seen.workload(n) or {}, "Admitted"))
            elif f"default/{name}" in queued:
                await world.until(f"Kueue to judge {name}", lambda n=name: has_had_its_turn(world, n))
                # Kueue orders Workloads of one second by chance.
                await world.next_second()
            else:
                assert not (await world.kube.get(manifests.path_of(item)))["spec"]["suspend"]
    finally:
        for item in classes:
            await world.kube.request("DELETE", manifests.path_of(item))
