"""An API server in memory, for unit tests of the adapters. It knows versions, merge patches and watches."""

import asyncio
import contextlib
import json
from collections import defaultdict

from backstop_core.api import APPLY, collection_path
from backstop_core.kube import ApiError, Kube
from backstop_sandbox import waiting


def merged(old, patch):
    if not isinstance(patch, dict):
        return patch
    old = old if isinstance(old, dict) else {}
    both = {**old, **{key: merged(old.get(key), value) for key, value in patch.items()}}
    return {key: value for key, value in both.items() if value is not None}


class StubKube(Kube):
    def __init__(self, *items, groups=("kueue.x-k8s.io/v1beta2",)):
        self.objects, self.groups, self.writes = defaultdict(dict), groups, []
        self.before_write = None
        """Awaited with the method and path. It may hang, or raise."""
        self.forbidden, self._watches, self._version = set(), defaultdict(list), 0
        for item in items:
            self.put(item)

    @staticmethod
    def _split(path):
        """The path of the kind's collection over all namespaces, the namespace, and the name."""
        parts = path.strip("/").split("/")
        at = 2 if parts[0] == "api" else 3
        namespace = parts[at + 1] if parts[at] == "namespaces" and len(parts) > at + 2 else ""
        plural, name, *_ = *parts[at + 2 * bool(namespace) :], ""
        return "/".join(["", *parts[:at], plural]), namespace, name

    def put(self, item, collection=None, event="MODIFIED", tell=True):
        collection, meta = collection or collection_path(item["apiVersion"], item["kind"]), item["metadata"]
        self._version += 1
        item = {**item, "metadata": {"uid": f"uid-{self._version}", **meta, "resourceVersion": str(self._version)}}
        self.objects[collection][meta.get("namespace", ""), meta["name"]] = item
        for watch in self._watches[collection] if tell else ():
            watch.put_nowait(json.dumps({"type": event, "object": item}).encode())
        return item

    def find(self, path):
        collection, *key = self._split(path)
        return self.objects[collection].get(tuple(key))

    async def request(self, method, path, body=None, *, content_type="", accept="", query=None):
        if method != "GET":
            if self.before_write:
                await self.before_write(method, path)
            self.writes.append((method, path))
        return json.dumps(self._answer(method, path, body, content_type)).encode()

    def _answer(self, method, path, body, content_type):
        if path in ("/version", "/apis"):
            groups = [{"name": g.split("/")[0], "versions": [{"version": g.split("/")[1]}]} for g in self.groups]
            return {"gitVersion": "v1.34.0", "groups": groups}
        if path in self.forbidden or len(path.split("/")) < 4 + path.startswith("/apis"):
            raise ApiError(403, f"{path} is forbidden")
        (collection, namespace, name), old = self._split(path), self.find(path)
        if method == "GET" and not name:
            return {"metadata": {"resourceVersion": str(self._version)}, "items": [*self.objects[collection].values()]}
        if method == "POST" or (content_type == APPLY and not old):
            return self.put(merged(body, {"metadata": {"namespace": namespace}}), collection)
        if not old:
            raise ApiError(404, f"{path} not found")
        if method == "DELETE":
            self.put(old, collection, "DELETED")
            return self.objects[collection].pop((namespace, name))
        if isinstance(body, list):
            return self.put(merged(old, {"spec": {body[-1]["path"].rpartition("/")[2]: None}}), collection)
        version = old["metadata"]["resourceVersion"]
        if body and body.get("metadata", {}).get("resourceVersion", version) != version:
            raise ApiError(409, f"{path} has changed")
        return self.put(merged(old, body), collection) if body else old

    @contextlib.asynccontextmanager
    async def lines(self, path, query, accept, silence):
        self._watches[self._split(path)[0]].append(watch := asyncio.Queue())

        async def events():
            while True:
                if isinstance(line := await watch.get(), ApiError):
                    raise line
                yield line

        yield events()

    def break_watches(self, collection):
        for watch in self._watches.pop(collection):
            watch.put_nowait(ApiError(0, "the connection broke"))


@contextlib.asynccontextmanager
async def in_background(*work):
    tasks = [asyncio.create_task(one) for one in work]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        ended = await asyncio.gather(*tasks, return_exceptions=True)
    assert [result for result in ended if isinstance(result, Exception)] == []


async def until(what, condition):
    await waiting.until(what, condition, every=0.002)
