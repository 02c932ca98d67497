"""The reconciler's loop, and its doubts about what the scheduler has seen."""

import math
import threading

import pytest

from backstop_core.repairs import RepairRecord
from backstop_core.settings_file import LiveSettings
from backstop_reconciler import service
from backstop_reconciler.cluster.election import LEASE
from backstop_reconciler.cluster.fence_doubts import FenceDoubts
from backstop_reconciler.cluster.history_writer import HistoryWriter
from backstop_reconciler.model.actions import Plan, SetRepair
from backstop_reconciler.planning import planner
from backstop_sandbox.objects import pod_spec
from tests.support.stub_kube import StubKube, in_background, until


async def test_a_long_plan_neither_costs_the_lease_nor_sees_the_cluster_change(monkeypatch, tmp_path):
    seen, finish = [], threading.Event()

    def plan(snapshot, *_):
        seen.append(len(snapshot.index.pods))
        finish.wait()
        seen.append(len(snapshot.index.pods))
        return Plan()

    monkeypatch.setattr(planner, "plan", plan)
    monkeypatch.setattr(service, "tune_interpreter", lambda: None)
    (tmp_path / "settings").write_text("reconciler: {leaseDuration: 3s}")
    kube, options = StubKube(), service.Options("127.0.0.1:0", "only", None, None, "")
    reconciler = service.Reconciler(kube, LiveSettings(tmp_path / "settings"), options)
    async with in_background(reconciler.run()):
        try:
            await until("a plan", lambda: seen)
            pod = {"metadata": {"name": "new", "namespace": "default"}, "spec": pod_spec()}
            kube.put({"apiVersion": "v1", "kind": "Pod", **pod})
            before = kube.writes.count(("PATCH", LEASE))
            await until("two renewals", lambda: kube.writes.count(("PATCH", LEASE)) >= before + 2)
        finally:
            finish.set()
        await until("the next plan", lambda: len(seen) > 2)
    assert seen[:3] == [0, 0, 1]


async def test_the_history_sees_each_step_of_a_repair_however_soon_the_next_follows(monkeypatch, tmp_path):
    seen = []

    def plan(snapshot, *_):
        [node] = snapshot.nodes
        step = node.repair.since + 1 if node.repair else 1
        if not seen or step > 5:
            return Plan(needs_timer=True)
        return Plan(steps=((SetRepair(node, RepairRecord(1, "waiting", step, step)),),))

    monkeypatch.setattr(planner, "plan", plan)
    monkeypatch.setattr(HistoryWriter, "note", lambda _, view, plan: seen.append(view.nodes["n0"].repair))
    monkeypatch.setattr(service, "tune_interpreter", lambda: None)
    monkeypatch.setattr(service, "RECORD_REST_FACTOR", math.inf)
    (tmp_path / "settings").write_text("{}")
    kube, options = StubKube(), service.Options("127.0.0.1:0", "only", None, None, "")
    kube.put({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n0"}, "spec": {}, "status": {}})
    async with in_background(service.Reconciler(kube, LiveSettings(tmp_path / "settings"), options).run()):
        await until("the last step", lambda: any(record and record.since == 5 for record in seen))
    assert {record.since for record in seen if record} == {1, 2, 3, 4, 5}


@pytest.mark.parametrize(
    ("story", "doubted"),
    [
        ("fence", {"n0"}),
        ("later fence", set()),
        ("later break fence later", {"n0"}),
        ("later break back fence", {"n0"}),
        ("later break back fence later", set()),
        ("later break back fence seen", set()),
        ("later break back fence repair", set()),
        ("later fence break back", set()),
    ],
)
def test_which_fences_the_scheduler_may_have_missed(story, doubted):
    doubts, now = FenceDoubts(), 0
    for step in ("back", *story.split()):
        now += 120 * (step == "later")
        if step in ("break", "back"):
            doubts.watch_changed(step == "back", step == "break", now)
        elif step in ("fence", "repair"):
            doubts.doubt("n0", step == "fence")
        elif step == "seen":
            doubts.doubt("n0", False)
        found = doubts.doubted(120, now)
    assert found == doubted
