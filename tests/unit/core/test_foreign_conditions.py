"""A condition that has our name and another writer: the agent, `clear` and `cleanup` leave it, and a rule sees it."""

import json

import pytest

from backstop_agent import health
from backstop_agent.commands import clear
from backstop_agent.node import patch as node_patch
from backstop_core import faults, names
from backstop_reconciler.cluster.cleanup import Cleanup
from backstop_reconciler.model import decode
from tests.support.stub_kube import StubKube

GPU = names.GPU_CONDITION
KUBELET = ("kubelet", "Ready", "f:reason")


def node(reason, *writers, status="True"):
    entries = [
        {"manager": who, "fieldsV1": {"f:status": {"f:conditions": {f'k:{{"type":"{kind}"}}': {field: {}}}}}}
        for who, kind, field in writers
    ]
    record = faults.HealthRecord(1, faults=(faults.Fault("0000:3b:00", "gpu", "failed", "Xid48", "m", xid=48),))
    metadata = {"name": "n0", "managedFields": entries, "annotations": {names.HEALTH_ANNOTATION: record.encode()}}
    conditions = [{"type": GPU, "status": status, "reason": reason, "message": "m"}]
    return {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": {}, "status": {"conditions": conditions}}


CASES = {
    "another monitor's": (node("Broken", KUBELET, ("checker", GPU, "f:reason")), True),
    "even with a reason like ours": (node("Xid79", ("checker", GPU, "f:reason")), True),
    "one with no reason": (node(""), True),
    "the GKE check's, in a dump": (node("HealthCheckFailed"), True),
    "a released agent's": (node("Xid48", KUBELET, ("gpu-backstop", GPU, "f:reason")), False),
    "one that it overwrote": (node("Xid48", ("checker", GPU, "f:status"), ("gpu-backstop", GPU, "f:reason")), False),
    "a later release's": (node("NewReason", ("gpu-backstop", GPU, "f:reason")), False),
    "ours, in a dump": (node("GpuLost"), False),
    "one whose writer is forgotten": (node("GpuLost", ("ancient-changes", GPU, "f:reason")), False),
}
each_case = pytest.mark.parametrize(("item", "is_foreign"), CASES.values(), ids=CASES)


def touched(patches):
    return any(c["type"] == GPU for patch in patches for c in (patch or {}).get("status", {}).get("conditions", ()))


class Recording(StubKube):
    def __init__(self, item):
        super().__init__(item)
        self.patches = []

    async def patch(self, path, body, *rest):
        self.patches.append(body)
        return await super().patch(path.removesuffix("/status"), body, *rest)


@each_case
def test_the_agent_writes_only_its_own(item, is_foreign):
    well = health.Health(faults.HealthRecord(1), blind={"nvml": "", "sysfs": ""})
    assert touched([node_patch.status_patch(node_patch.decode(json.dumps(item).encode()), well, 0)]) != is_foreign


@each_case
async def test_clear_writes_only_our_own(item, is_foreign):
    await clear.clear(kube := Recording(item), "n0", True)
    assert touched(kube.patches) != is_foreign


@each_case
async def test_cleanup_deletes_only_our_own(item, is_foreign):
    await Cleanup(kube := Recording(item), lambda line: None, dry_run=False).run()
    assert touched(kube.patches) != is_foreign


@each_case
def test_the_reconciler_shows_rules_only_a_foreign_one(item, is_foreign):
    assert [c.type for c in decode.node(json.dumps(item).encode()).conditions] == [GPU] * is_foreign


@pytest.mark.parametrize(("writer", "blind"), [("checker", ""), ("gpu-backstop", "m")])
def test_only_our_own_says_that_the_agent_is_blind(writer, blind):
    item = node("CannotSee", (writer, GPU, "f:reason"), status="Unknown")
    assert decode.node(json.dumps(item).encode()).blind == blind
