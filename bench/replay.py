"""A stand-in API server that replays a fleet into the real reconciler: lists, watches and simple writes only.

Run as `python -m bench.replay PORT NODES FIRST`. It checks no permission, and takes a token's middle part for a node.
"""

import asyncio
import collections
import itertools
import sys

import msgspec
from aiohttp import web

from backstop_core import names
from backstop_core.api import APPLY, STRATEGIC
from backstop_reconciler.trust import tokens
from backstop_sandbox import manifests
from bench import fleet
from tests.support.stub_kube import merged

KINDS = {
    "v1": {"Node": False, "Pod": True},
    "batch/v1": {"Job": True},
    manifests.KUEUE: {"Workload": True, "LocalQueue": True, "ClusterQueue": False, "ResourceFlavor": False},
}
"""Those that kubectl can discover, each with whether it is in a namespace."""
LISTS = {f"{kind.lower()}s": (version, f"{kind}List") for version, kinds in KINDS.items() for kind in kinds}
BOOKMARK_SECONDS = 60
"""A real server sends bookmarks this often. Without them the client would think that a quiet watch is broken."""
encode, decode = msgspec.json.encode, msgspec.json.decode


def discovery(path):
    if kinds := KINDS.get(version := path.partition("/")[2]):
        resources = [{"name": f"{k.lower()}s", "kind": k, "namespaced": n, "verbs": ["list"]} for k, n in kinds.items()]
        return {"kind": "APIResourceList", "groupVersion": version, "resources": resources}
    versions = {v.partition("/")[0]: {"groupVersion": v, "version": v.partition("/")[2]} for v in KINDS if "/" in v}
    groups = [{"name": name, "versions": [its], "preferredVersion": its} for name, its in versions.items()]
    known = {"version": {"gitVersion": "v1.34.3"}, "api": {"versions": ["v1"]}, "apis": {"groups": groups}}
    return known.get(path, {"resources": []})


class Store:
    def __init__(self):
        self.objects = collections.defaultdict(dict)
        self.watchers = collections.defaultdict(list)
        self.version = 1

    def put(self, plural, item, event="MODIFIED"):
        self.version += 1
        meta = item["metadata"]
        meta["resourceVersion"] = str(self.version)
        meta.setdefault("uid", f"uid-{self.version}")
        raw = self.objects[plural][meta["name"]] = encode(item)
        if event == "DELETED":
            del self.objects[plural][meta["name"]]
        for wanted, queue in self.watchers[plural]:
            if wanted(meta.get("namespace"), meta["name"]):
                queue.put_nowait(b'{"type":"%s","object":%s}\n' % (event.encode(), raw))
        return raw

    def bookmark(self):
        event = encode({"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": str(self.version)}}})
        for _, queue in itertools.chain(*self.watchers.values()):
            queue.put_nowait(event + b"\n")
        asyncio.get_running_loop().call_later(BOOKMARK_SECONDS, self.bookmark)

    async def handle(self, request):
        parts = request.path.strip("/").split("/")
        rest = parts[2:] if parts[0] == "api" else parts[3:]
        if not rest:
            return web.json_response(discovery("/".join(parts)))
        namespace, (plural, name, *_) = (
            (rest[1], [*rest[2:], ""]) if rest[0] == "namespaces" and rest[1:] else (None, [*rest, ""])
        )
        if request.method == "GET" and not name:
            return await self._collection(request, plural, namespace)
        body = decode(await request.read() or b"{}")
        if plural == "tokenreviews":
            user = {"username": tokens.AGENT, "extra": {tokens.NODE_CLAIM: [body["spec"]["token"].split(".")[1]]}}
            return web.json_response({"status": {"authenticated": True, "audiences": [names.AUDIENCE], "user": user}})
        if plural == "subjectaccessreviews":
            return web.json_response({"status": {"allowed": True}})
        if request.method == "POST" or (request.content_type == APPLY and name not in self.objects[plural]):
            if plural == "workloads":
                # Kueue's verdict, which a new hold waits for.
                body["status"] = {"conditions": fleet.conditions("QuotaReserved", status="False")}
            body["metadata"] |= {"namespace": namespace} if namespace else {}
            return web.Response(body=b"{}" if plural == "events" else self.put(plural, body, "ADDED"))
        if name not in self.objects[plural]:
            return web.Response(status=404)
        if request.method == "GET":
            return web.Response(body=self.objects[plural][name])
        old = decode(self.objects[plural][name])
        if request.method == "DELETE":
            return web.Response(body=self.put(plural, old, "DELETED"))
        version = old["metadata"]["resourceVersion"]
        if not isinstance(body, dict) or body.get("metadata", {}).get("resourceVersion", version) != version:
            return web.Response(status=409)
        if request.content_type in (APPLY, STRATEGIC) and "conditions" in body.get("status", ()):
            # These kinds of patch merge conditions by type.
            both = (*old.get("status", {}).get("conditions", ()), *body["status"]["conditions"])
            body["status"]["conditions"] = list({found["type"]: found for found in both}.values())
        return web.Response(body=self.put(plural, merged(old, body)))

    async def _collection(self, request, plural, namespace):
        only = request.query.get("fieldSelector", "").partition("=")[2]
        if "watch" not in request.query:
            start, limit = int(request.query.get("continue", 0)), int(request.query.get("limit", 1 << 30))
            items = [
                raw
                for name, raw in itertools.islice(self.objects[plural].items(), start, start + limit)
                if only in ("", name)
            ]
            more = not namespace and start + limit < len(self.objects[plural])
            items = [raw for raw in items if not namespace or decode(raw)["metadata"].get("namespace") == namespace]
            meta = encode({"resourceVersion": str(self.version), "continue": str(start + limit) if more else ""})
            head = b'"apiVersion":%s,"kind":%s' % tuple(map(encode, LISTS.get(plural, ("v1", "List"))))
            body = b'{%s,"metadata":%s,"items":[%s]}' % (head, meta, b",".join(items))
            return web.Response(body=body, content_type="application/json")
        reply, entry = (
            web.StreamResponse(),
            (lambda ns, name: namespace in (None, ns) and only in ("", name), asyncio.Queue()),
        )
        self.watchers[plural].append(entry)
        try:
            await reply.prepare(request)
            while True:
                await reply.write(await entry[1].get())
        except ConnectionError:
            return reply
        finally:
            self.watchers[plural].remove(entry)


def main(port, nodes, first):
    store = Store()
    for item in itertools.chain(fleet.queues(nodes, first=first), *map(fleet.of_node, range(first, first + nodes))):
        store.put(manifests.path(item["apiVersion"], item["kind"]).rpartition("/")[2], item)
    application = web.Application()
    application.router.add_route("*", "/{path:.*}", store.handle)
    loop = asyncio.new_event_loop()
    loop.call_soon(store.bookmark)
    web.run_app(application, host="127.0.0.1", port=port, access_log=None, print=None, loop=loop)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
