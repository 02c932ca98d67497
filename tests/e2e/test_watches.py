"""A watch that breaks, on the real API server."""

import json

from backstop_core.kube import Kube
from backstop_core.mirror import Mirror
from backstop_sandbox.proxy import proxying
from tests.stub_kube import in_background

CONFIGMAPS = "/api/v1/namespaces/default/configmaps"


async def test_a_cut_watch_catches_up_without_a_list(world):
    def refuses(request):
        lists.extend([request.path] if request.query.get("limit", "1") != "1" else [])
        return away

    def changed(old, new):
        if not (old or new) and watch.synced:
            views.append(sorted(item["metadata"]["name"] for item in watch.items.values()))

    async def make(name, **labels):
        await world.kube.request("POST", CONFIGMAPS, {"metadata": {"name": name, "labels": {"made": "here", **labels}}})

    lists, views, away = [], [], False
    for name in "ab":
        await make(name, watched="yes")
    async with (
        proxying(world.box.plane) as proxy,
        await Kube.connect(proxy.kubeconfig(world.box.plane.kubeconfig)) as kube,
    ):
        proxy.refuses = refuses
        watch = Mirror(kube, CONFIGMAPS, json.loads, changed, query={"labelSelector": "watched=yes"})
        async with in_background(watch.run()):
            await world.until("the first list", lambda: watch.synced)
            away = True
            proxy.cut_watches()
            await world.until("it to notice", lambda: not watch.synced)
            await world.kube.request("DELETE", f"{CONFIGMAPS}/a")
            await make("c", watched="yes")
            # The newest version is now that of no event of this watch, so only a bookmark can reach it.
            await make("other")
            away = False
            await world.until("it to catch up", lambda: watch.synced)
    await world.kube.request("DELETE", CONFIGMAPS, query={"labelSelector": "made=here"})
    assert (views, lists) == ([["a", "b"], ["b", "c"]], [CONFIGMAPS])
