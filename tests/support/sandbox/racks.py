"""Generated and written racks on real Kueue, under the real scheduler's DRA plugin."""

import contextlib
from collections import Counter

from backstop_sandbox import racks, waiting
from backstop_sandbox.objects import job
from backstop_sandbox.racks import CLIQUE, NODE_GPUS
from tests.simulation import judging
from tests.simulation import racks as generated
from tests.support.planner.racks import gang_pod, queues

KUEUE = "kueue.x-k8s.io/podset"


async def fill(world, scene):
    await world.start(*queues(scene.nodes, scene.tie), nodes=[NODE_GPUS] * scene.nodes, kueue=racks.KUEUE_CONFIG)
    for node, rack in scene.rack_of.items():
        await racks.assemble(world.kube, rack, [node])
    gang = job("gang", "own", len(scene.gang), NODE_GPUS, gang_pod(scene))
    slices = {f"{KUEUE}-slice-required-topology": CLIQUE, f"{KUEUE}-slice-size": str(scene.together)}
    notes = {"topology": {f"{KUEUE}-required-topology": CLIQUE}, "slices": slices}.get(scene.tie, {})
    gang["spec"]["template"]["metadata"] = {"annotations": notes}
    # A taint that is taken off again steers each job to its nodes, and does not keep it there.
    for item, nodes in ((gang, scene.gang), *((_job(tenant), tenant.nodes) for tenant in scene.others)):
        await _run_on(world, item, nodes, scene.rack_of)


def _job(tenant):
    return job(tenant.name, "lend" if tenant.borrows else "own", len(tenant.nodes), tenant.gpus)


async def _run_on(world, item, nodes, every):
    async def mark(key):
        for node in set(every) - set(nodes):
            taints = [{"key": key, "effect": "NoSchedule"}] if key else None
            await world.kube.patch(f"/api/v1/nodes/{node}", {"spec": {"taints": taints}})

    await mark("elsewhere")
    await world.run(item)
    await mark("")


async def forecast(world, *nodes):
    """Whether `drill` expects the gang back, and at whose cost."""
    entries = (await world.json("drill", *nodes))["requeues"]
    gang = next(entry for entry in entries if "job-gang-" in entry["workload"] or entry["workload"].endswith("/gang"))
    return gang["recovers"], sorted(
        name.removeprefix("default/").removeprefix("job-").split("-")[0] for name in gang["victims"]
    )


async def run(world, scene):
    await fill(world, scene)
    failed, old = scene.failed(), world.uids("gang")
    hit = {tenant.name for tenant in scene.others if not set(failed).isdisjoint(tenant.nodes)}
    is_expected_back, named = await forecast(world, *failed)
    for node in failed:
        await world.box.fail(node, gpu=None, xid=149)

    def is_back():
        return len(world.uids("gang") - old) == len(scene.gang)

    with contextlib.suppress(waiting.WaitError):
        await world.until("the gang", is_back, 30 if is_expected_back else 8)
    evicted = sorted(set(world.evicted()) - hit - {"gang"})
    # Several nodes fail a moment apart, and the first plan knows only of the first.
    differs = judging.UNFORESEEN if len(failed) == 1 else "several nodes failed, and their drill had named others"
    return generated.judge(scene, is_back(), evicted) + Counter(
        [differs] * ((is_expected_back, named) != (is_back(), evicted))
    )
