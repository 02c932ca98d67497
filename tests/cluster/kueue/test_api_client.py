"""The API client on the real API server: a watch that breaks, text of any kind, and impersonation."""

import json

import pytest

from backstop_core import mirror
from backstop_core.api import APPLY
from backstop_core.kube import ApiError, Kube
from backstop_core.mirror import Mirror
from tests.support.sandbox.proxy import proxying
from tests.support.stub_kube import in_background

CONFIGMAPS = "/api/v1/namespaces/default/configmaps"


async def test_a_cut_watch_catches_up_without_a_list(world, monkeypatch):
    def refuses(request):
        if not away:
            lists.extend(
                [request.path] if request.query.get("limit") == "2" and "continue" not in request.query else []
            )
            watches.extend([request.path] if "watch" in request.query else [])
        return away

    def changed(old, new):
        if not (old or new) and watch.synced:
            views.append(sorted(item["metadata"]["name"] for item in watch.items.values()))

    async def make(name, **labels):
        await world.kube.request("POST", CONFIGMAPS, {"metadata": {"name": name, "labels": {"made": "here", **labels}}})

    monkeypatch.setattr(mirror, "PAGE", 2)
    lists, watches, views, away = [], [], [], False
    for name in "abc":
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
            await make("d", watched="yes")
            await make("other")
            away = False
            await world.until("it to resume", lambda: len(watches) > 1)
            # The sandbox's etcd is old, so it takes a change of this kind to move the server's bookmarks on.
            await make("another")
            await world.until("it to catch up", lambda: watch.synced)
    await world.kube.request("DELETE", CONFIGMAPS, query={"labelSelector": "made=here"})
    assert (views, lists) == ([["a", "b", "c"], ["b", "c", "d"]], [CONFIGMAPS])


async def test_an_apply_carries_any_character(world):
    text = "".join(map(chr, [*range(0x100), 0x2028, 0x2029, 0xFEFF, 0xFFFF, 0x1F525])) + "\\\x7f"
    sent = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "text"}, "data": {"text": text}}
    await world.kube.request("PATCH", f"{CONFIGMAPS}/text", sent, content_type=APPLY)
    stored = await world.kube.get(f"{CONFIGMAPS}/text")
    await world.kube.request("DELETE", f"{CONFIGMAPS}/text")
    assert stored["data"] == {"text": text}


async def test_a_context_that_impersonates_has_only_that_users_rights(world, tmp_path):
    config = json.loads(world.box.plane.kubeconfig.read_text())
    extra = {"example.com/team": ["a", "b"]}
    config["users"][0]["user"] |= {"as": "ada", "as-uid": "7", "as-groups": ["one", "two"], "as-user-extra": extra}
    (tmp_path / "config").write_text(json.dumps(config))
    review = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
    async with await Kube.connect(tmp_path / "config") as kube:
        seen = json.loads(await kube.request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", review))
        with pytest.raises(ApiError, match='User "ada" cannot create'):
            await kube.request("POST", CONFIGMAPS, {"metadata": {"name": "adas"}})
        with pytest.raises(ApiError, match='User "ada" cannot watch'):
            async with kube.lines(CONFIGMAPS, {"watch": "true"}, "application/json", 5):
                pass
    groups = ["one", "two", "system:authenticated"]
    assert seen["status"]["userInfo"] == {"username": "ada", "uid": "7", "groups": groups, "extra": extra}
