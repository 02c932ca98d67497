"""A new scheduler or detector works once it is listed. Nothing else in the product knows of it."""

import time
from types import SimpleNamespace

import pytest

from backstop_core import faults, names
from backstop_core.settings import Settings
from backstop_reconciler.cluster.applier import Applier
from backstop_reconciler.cluster.cache import Cache
from backstop_reconciler.cluster.inputs.live import Reader
from backstop_reconciler.fleet import reported_faults
from backstop_reconciler.metrics import ReconcilerMetrics
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.planning import planner, scheduler_list
from backstop_reconciler.status import drill, explain_job, overview
from backstop_sandbox.objects import pod_spec
from tests.support.planner import volcano_objects
from tests.support.planner.scenes import standard
from tests.support.stub_kube import StubKube, in_background, until
from tests.support.toy_scheduler.scheduler import API, GROUP_LABEL, TOY

TOY_GROUP = f"/apis/{API}/namespaces/default/podgroups/gang"
VOLCANO_GROUP = f"/apis/{volcano_objects.SCHEDULING}/namespaces/default/podgroups/gang"


@pytest.fixture
def kube(monkeypatch):
    """A toy gang on a failed node, beside a PodGroup of Volcano's with the same name."""
    monkeypatch.setitem(scheduler_list.SCHEDULERS, "toy", TOY)
    fault, size = faults.Fault("0000:3b:00", "gpu", "failed", "GpuLost", "lost", time.time()), {"nvidia.com/gpu": 8}
    notes = {names.HEALTH_ANNOTATION: faults.HealthRecord(faults.VERSION, faults=(fault,)).encode()}
    node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n0", "annotations": notes}}
    node["spec"] = {"taints": [{"key": names.TAINT, "effect": "NoSchedule"}]}
    node["status"] = {"capacity": size, "allocatable": size, "conditions": [{"type": "Ready", "status": "True"}]}
    here = {"name": "gang", "namespace": "default"}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": here | {"name": "p", "labels": {GROUP_LABEL: "gang"}}}
    pod |= {"spec": pod_spec(nodeName="n0"), "status": {"phase": "Running"}}
    apis = API, volcano_objects.SCHEDULING
    return StubKube(
        node, pod, *({"apiVersion": api, "kind": "PodGroup", "metadata": here} for api in apis), groups=apis
    )


async def test_a_third_scheduler_is_watched_planned_for_and_written_to(kube):
    cache = Cache(kube, lambda urgent: None, "", "")
    applier = Applier(kube, cache, SimpleNamespace(post=print), ReconcilerMetrics(), lambda: False)
    async with in_background(cache.run()):
        await until("the cache", lambda: cache.tried)
        plan = planner.plan(cache.snapshot(), Settings(mode="enforce"), time.time())
        await applier.apply(plan)
        jobs = {name: len(part.index.workloads) for name, part in cache.snapshot().parts.items()}

    assert ([job.job for job in plan.down], plan.unqueued) == (["default/gang"], ())
    assert jobs == {"volcano": 1, "toy": 0}
    left = [bool(kube.find(path)) for path in (TOY_GROUP, "/api/v1/namespaces/default/pods/p", VOLCANO_GROUP)]
    assert left == [False, False, True]


async def test_the_commands_and_observe_mode_tell_of_its_jobs(kube):
    subject = (await Reader(kube).read()).subject(live=True)
    view = ClusterView(subject.snapshot, Settings(mode="observe"), time.time())

    story = explain_job.story(subject, view, *explain_job.matching(view, "podgroup.toy.example.com/gang", "default"))
    plan = planner.plan(view.snapshot, view.settings, view.now)

    assert (story["queue"], [pod["name"] for pod in story["pods"]]) == ("toys", ["p"])
    assert story["next"].endswith("The toy gang is deleted")
    assert [job["job"] for job in overview.status(view, subject=subject)["down"]] == ["default/gang"]
    assert [job["job"] for job in drill.preview(view, "n0")["restarts"]] == ["default/gang"]
    assert [notice.about.api_version for notice in plan.notices if notice.reason == "WouldRequeue"] == [API]


def test_a_new_detectors_fault_fences_moves_the_job_and_ends(monkeypatch):
    cluster, broken = standard(), {"n0"}
    fault = faults.Fault(faults.WHOLE_NODE, "gpu", "failed", "Toy", "toy", cluster.now, source=faults.MONITOR)

    def detector(view):
        return [(view.nodes[name], fault) for name in broken]

    monkeypatch.setattr(reported_faults, "DETECTORS", [*reported_faults.DETECTORS, detector])
    for _ in range(2):
        cluster.step()
    assert (cluster.nodes["n0"].fenced, cluster.stopped) == (True, ["gang"])
    broken.clear()
    cluster.step()
    assert (cluster.nodes["n0"].fenced, cluster.nodes["n0"].faults) == (False, ())
