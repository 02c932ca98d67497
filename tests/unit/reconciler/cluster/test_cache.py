import contextlib

import pytest

from backstop_core import names
from backstop_reconciler.cluster.cache import Cache
from backstop_reconciler.cluster.inputs.collector import Collector
from backstop_sandbox.objects import flavor, pod_spec, queue
from tests.support.planner import volcano_objects
from tests.support.stub_kube import StubKube, in_background, until

NODE = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n0"}}


@contextlib.asynccontextmanager
async def watching(kube, namespace=""):
    woken = []
    cache = Cache(kube, woken.append, "volcano-scheduler-configmap", namespace)
    async with in_background(cache.run()):
        await until("the cache", lambda: cache.tried)
        yield cache, woken


async def test_a_fence_is_urgent_and_a_label_is_not():
    kube = StubKube(NODE)
    async with watching(kube) as (cache, woken):
        for change, urgent, lifted in (
            ({"metadata": {"labels": {"a": "b"}}}, False, 0),
            ({"spec": {"taints": [{"key": names.TAINT}]}}, True, 0),
            ({"spec": {"taints": []}}, True, 1),
        ):
            woken.clear()
            await kube.patch("/api/v1/nodes/n0", change)
            await until("the change", lambda: woken)
            assert (woken, cache.fences_lifted) == ([urgent], lifted)


async def test_nothing_is_planned_from_a_broken_watch():
    kube = StubKube(NODE)
    async with watching(kube) as (cache, _):
        kube.forbidden.add("/api/v1/nodes")
        kube.break_watches("/api/v1/nodes")
        await until("it to notice", lambda: not cache.synced)
        kube.put({**NODE, "metadata": {"name": "n1"}})
        kube.forbidden.clear()
        await until("it to catch up", lambda: cache.synced)
        assert [node.name for node in cache.snapshot().nodes] == ["n0", "n1"]


async def test_the_rights_of_an_earlier_release_are_enough():
    kube = StubKube(flavor(), *queue("q", 8))
    kube.forbidden.add("/api/v1/namespaces")
    async with watching(kube) as (cache, _):
        found = cache.snapshot()
        assert (cache.synced, found.parts.keys(), [q.name for q in found.parts["kueue"].queues]) == (
            True,
            {"kueue"},
            ["q"],
        )


async def test_a_scheduler_whose_kinds_are_forbidden_is_named_and_left_out():
    kube = StubKube()
    kube.forbidden.add("/apis/kueue.x-k8s.io/v1beta2/cohorts")
    async with watching(kube) as (cache, _):
        assert cache.snapshot().parts.keys() == frozenset()
        assert ["cohorts is forbidden" in notice.message for notice in cache.unusable(None)] == [True]


def installed_in(namespace, actions, version):
    config = volcano_objects.configmap(volcano_objects.configuration(["priority"], actions=actions))
    config["metadata"]["namespace"] = namespace
    spec = pod_spec(0)
    spec["containers"][0]["image"] = f"volcanosh/vc-scheduler:{version}"
    return config, {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "s", "namespace": namespace}, "spec": spec}


REAL, OTHER = installed_in("volcano-system", "reclaim", "v1.12.1"), installed_in("other", "allocate", "v1.15.0")
INSTALLS = {
    "a namesake listed first": ((*OTHER, *REAL), "", (("reclaim",), (1, 12, 1))),
    "a namesake listed last": ((*REAL, *OTHER), "", (("reclaim",), (1, 12, 1))),
    "the namespace is given": ((*REAL, *OTHER), "other", (("allocate",), (1, 15, 0))),
    "the only one is elsewhere": (OTHER, "", (("allocate",), (1, 15, 0))),
    "the only one is not where it was said to be": (OTHER, "volcano-system", (None, None)),
    "two, and neither is Volcano's": ((*REAL, *OTHER), "third", (None, None)),
}


@pytest.mark.parametrize(("items", "namespace", "expected"), INSTALLS.values(), ids=INSTALLS)
async def test_the_reconciler_and_the_commands_see_the_same_volcano(items, namespace, expected):
    items, collector = (*items, volcano_objects.queue("own")), Collector("default")
    collector.scheduler_namespace = namespace
    for item in items:
        collector.add(item, "test")
    async with watching(StubKube(*items, groups=[volcano_objects.SCHEDULING]), namespace) as (cache, _):
        for volcano in (cache.snapshot().parts["volcano"], collector.subject(live=True).snapshot.parts["volcano"]):
            assert (volcano.config and volcano.config.actions, volcano.version) == expected
