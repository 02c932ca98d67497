"""Steps that the scenarios with a repair share."""

import asyncio
import contextlib
import json

from backstop_core import names
from backstop_core.mirror import Mirror
from backstop_core.repairs import decode_repair
from backstop_sandbox.objects import job, pod_spec
from tests.support.sandbox.jobs import on

AUTO = {"repair": {"mode": "auto", "startAfter": "0s"}}
NODE = "gpu-0"


async def with_neighbour(world, xid):
    """It has GPUs 0 and 1."""
    await world.run(job("neighbour", "standard", gpus=2, pod=on(NODE)))
    await world.box.fail(NODE, 7, xid)


def is_back(world):
    record = world.repair(NODE)
    is_cordoned = world.seen.node(NODE)["spec"].get("unschedulable")
    return record and record.phase == "returned" and not is_cordoned and not (world.seen.fenced() or world.seen.holds())


async def needs_a_person(world):
    await world.until("it to need a person", lambda: (record := world.repair(NODE)) and record.phase == "needs-person")
    await world.until("the taint", lambda: world.seen.fenced() == {NODE})
    return world.repair(NODE).why


async def ended(world, count):
    return ["endedAt" in incident for incident in await world.incidents()] == [True] * count


def as_found(world):
    """All that a repair changes on the machine and its Node, and must put back."""
    node, machine = world.seen.node(NODE), world.box.machines[NODE]
    modes = [machine.hardware.is_persistent(index) for index in range(8)]
    has_note = names.CORDON_ANNOTATION in node["metadata"]["annotations"]
    return node["metadata"]["labels"], node["spec"], has_note, modes, sorted(machine.operands.pods())


async def add_backlog(world):
    """Pods outside Kueue that wait for this very node, so that no hold keeps them off it. One tolerates a cordon."""
    cordon = {"key": "node.kubernetes.io/unschedulable", "operator": "Exists"}
    for name, tolerations in (("eager", []), ("bold", [cordon])):
        metadata, spec = {"name": name, "namespace": "default"}, pod_spec(1, tolerations=tolerations, **on(NODE))
        await world.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})


@contextlib.asynccontextmanager
async def closed_until_it_returns(world):
    """Checks that the backlog gets onto the node, and only once its repair is over. Yields each version of the Node."""
    versions, landed = [], []

    def node_changed(old, new):
        if new and new["metadata"]["name"] == NODE:
            versions.append(new)

    def pod_changed(old, new):
        if new and new["metadata"]["name"] in ("eager", "bold") and new["spec"].get("nodeName"):
            landed.append(int(new["metadata"]["resourceVersion"]))

    mirrors = [
        Mirror(world.kube, "/api/v1/nodes", json.loads, node_changed),
        Mirror(world.kube, "/api/v1/namespaces/default/pods", json.loads, pod_changed),
    ]
    with contextlib.ExitStack() as stack:
        for mirror in mirrors:
            stack.callback(asyncio.create_task(mirror.run()).cancel)
        await world.until("the watches", lambda: all(mirror.synced for mirror in mirrors))
        yield versions
        await world.until(
            "the backlog to land", lambda: landed and len(world.seen.pods("eager") + world.seen.pods("bold")) == 2
        )
    phases = {int(node["metadata"]["resourceVersion"]): _phase(node) for node in versions}
    last_in_repair = max(version for version, phase in phases.items() if phase not in ("", "returned"))
    assert min(landed) > min(version for version in phases if version > last_in_repair)
    for name in ("eager", "bold"):
        await world.kube.request("DELETE", f"/api/v1/namespaces/default/pods/{name}")


def _phase(node):
    record = decode_repair(node["metadata"].get("annotations", {}).get(names.REPAIR_ANNOTATION))
    return record.phase if record else ""
