"""Retry-After, tokens that expire, and watches that resume, against a server of the test's own."""

import asyncio
import contextlib
import json
import time
from email.utils import formatdate

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from kubernetes.aio.client.configuration import Configuration

from backstop_core import events, mirror
from backstop_core.kube import ApiError, Kube
from backstop_core.notices import Notice, Ref
from backstop_core.text import timestamp
from tests.support.stub_kube import in_background, until


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(mirror, "FIRST_DELAY", 0.001)
    monkeypatch.setattr(events, "RETRY_SECONDS", 0.001)


@contextlib.asynccontextmanager
async def serving(handle):
    application = web.Application()
    application.router.add_route("*", "/{path:.*}", handle)
    async with Server(application, host="127.0.0.1") as server:
        yield f"http://127.0.0.1:{server.port}"


@contextlib.asynccontextmanager
async def connected(handle):
    async with serving(handle) as host, Kube(Configuration(host=host), "test") as kube:
        yield kube


DATE = "Mon, 01 Jan 2024 00:00:00 GMT"
WAITS = {"7": 7, "86400": 60, "inf": 60, "-1": 0, "nan": 0, "soon": 0, "": 0, DATE.replace("00 GMT", "09 GMT"): 9}


async def test_retry_after_is_read_and_bounded():
    async def busy(request):
        return web.Response(status=429, headers={"Retry-After": request.query["wait"], "Date": DATE})

    async with connected(busy) as kube:
        errors = await asyncio.gather(*(kube.get("/", wait=header) for header in WAITS), return_exceptions=True)
    assert [error.retry_after for error in errors] == list(WAITS.values())


async def test_the_servers_clock_is_read_from_its_answers():
    async def ahead(request):
        return web.json_response({}, headers={"Date": formatdate(time.time() + 100, usegmt=True)})

    async def measured():
        await kube.get("/")
        return kube.clock_ahead

    async with connected(ahead) as kube:
        await until("a measurement", measured)
    assert -101 <= kube.clock_ahead <= -99


async def test_an_event_waits_for_a_busy_server():
    async def busy_once(request):
        tries.append(time.monotonic())
        return web.Response(status=429 if len(tries) == 1 else 201, headers={"Retry-After": "0.1"})

    tries = []
    async with connected(busy_once) as kube, in_background((writer := events.EventWriter(kube, "test")).run()):
        writer.post(Notice(Ref("v1", "Node", "", "n0", "n0"), "Reason", "message"))
        await until("a second try", lambda: len(tries) == 2)
    assert tries[1] - tries[0] >= 0.1


class Things:
    """A collection with a history. A watch sends no event past `held_at`."""

    def __init__(self):
        self.version, self.history, self.held_at, self.bookmarks = 0, [], float("inf"), True
        self.requests, self.refusals, self.termination_message, self.items = [], {}, None, {}
        self.cached_at = None
        for name in "abc":
            self.put(name)

    def put(self, name, kind="MODIFIED"):
        self.version += 1
        self.items[name] = item = {"metadata": {"uid": name, "resourceVersion": str(self.version)}}
        if kind == "DELETED":
            del self.items[name]
        self.history.append((self.version, {"type": kind, "object": item}))

    def count(self, kind):
        return sum(seen == kind for seen, _ in self.requests)

    async def handle(self, request):
        query = request.query
        kind = "watch" if "watch" in query else "page" if "continue" in query else "list"
        self.requests.append((kind := "probe" if query.get("limit") == "1" else kind, time.monotonic()))
        if refusal := self.refusals.pop(kind, None):
            return refusal
        if kind == "watch":
            with contextlib.suppress(ConnectionError):
                await (reply := web.StreamResponse()).prepare(request)
                await self._stream(request, reply, int(query["resourceVersion"]))
            return reply
        start = int(query.get("continue", 0))
        end = start + min(2, int(query["limit"]))
        metadata = {"resourceVersion": str(self.version), "continue": str(end) if end < len(self.items) else ""}
        if "resourceVersionMatch" in query and self.cached_at:
            metadata["resourceVersion"] = str(self.cached_at)
        return web.json_response({"metadata": metadata, "items": list(self.items.values())[start:end]})

    async def _stream(self, request, reply, at):
        while request.transport and not self.termination_message:
            due = [(version, event) for version, event in self.history if at < version <= self.held_at]
            if self.bookmarks and not due and at < self.version <= self.held_at:
                due = [
                    (self.version, {"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": str(self.version)}}})
                ]
            for version, event in due:
                at = version
                await reply.write(json.dumps(event).encode() + b"\n")
            await asyncio.sleep(0.001)
        if request.transport:
            status, self.termination_message = self.termination_message, None
            await reply.write(json.dumps({"type": "ERROR", "object": {"metadata": {}, **status}}).encode() + b"\n")


@contextlib.asynccontextmanager
async def mirrored(things):
    """Also gives the mirror's names at each change of `synced`, or None where it turned false."""

    def changed(old, new):
        if not (old or new):
            told.append(sorted(watch.items) if watch.synced else None)

    told = []
    async with connected(things.handle) as kube:
        watch = mirror.Mirror(kube, "/things", json.loads, changed)
        async with in_background(watch.run()):
            await until("the first list", lambda: watch.synced)
            told.clear()
            yield watch, told


@pytest.mark.parametrize(("code", "lists"), [(429, 1), (500, 1), (401, 1), (410, 2), (404, 2)])
async def test_after_a_break_it_lists_only_if_it_must_and_misses_nothing(code, lists):
    async with mirrored(things := Things()) as (_, told):
        things.termination_message = {"code": code}
        things.put("a", "DELETED")
        things.put("d")
        things.version += 5
        await until("it to be back", lambda: len(told) == 2)
    assert (told, things.count("list")) == ([None, ["b", "c", "d"]], lists)


async def test_it_is_not_synced_while_the_watch_is_still_behind():
    async with mirrored(things := Things()) as (watch, told):
        things.termination_message = {"code": 500}
        things.put("d")
        things.held_at = things.version
        things.put("e")
        await until("the first missed event", lambda: "d" in watch.items)
        assert not watch.synced
        things.held_at = things.version
        await until("it to be back", lambda: watch.synced)
    assert (told, things.count("list")) == ([None, ["a", "b", "c", "d", "e"]], 1)


@pytest.mark.parametrize("restored", [False, True], ids=["no bookmark comes", "etcd was restored"])
async def test_it_lists_if_it_cannot_prove_that_it_has_caught_up(monkeypatch, restored):
    monkeypatch.setattr(mirror, "CATCH_UP_SECONDS", 0.05)
    async with mirrored(things := Things()) as (_, told):
        things.termination_message, things.bookmarks = {"code": 500}, False
        things.version += -1 if restored else 1
        del things.items["c"]
        await until("it to be back", lambda: len(told) == 2)
    assert (told, things.count("list")) == ([None, ["a", "b"]], 2)


async def test_a_small_kind_does_not_wait_for_a_bookmark_that_the_server_cannot_send():
    async with mirrored(things := Things()) as (_, told):
        things.termination_message, things.cached_at = {"code": 500}, things.version
        things.version += 1
        await until("it to be back", lambda: len(told) == 2)
    assert [kind for kind, _ in things.requests[3:]] == ["probe", "probe", "list", "page", "watch"]


async def test_a_list_that_broke_half_way_is_not_resumed_as_a_watch():
    async with mirrored(things := Things()) as (watch, _):
        things.termination_message, things.refusals["page"] = {"code": 410}, web.Response(status=500)
        await until("a third list", lambda: things.count("list") == 3 and watch.synced)
    assert things.count("probe") == 0


async def test_a_watch_and_a_page_wait_for_a_busy_server():
    things = Things()
    things.refusals["page"] = web.Response(status=429, headers={"Retry-After": "0.1"})
    async with mirrored(things) as (_, told):
        things.termination_message, broke = {"code": 429, "details": {"retryAfterSeconds": 0.1}}, time.monotonic()
        await until("it to be back", lambda: len(told) == 2)
    kinds, times = zip(*things.requests, strict=True)
    assert kinds == ("list", "page", "page", "watch", "probe", "watch")
    assert min(times[2] - times[1], times[4] - broke) >= 0.1


class Plugin:
    """An exec plugin that prints a file and counts its runs, and a server that accepts one token."""

    def __init__(self, folder):
        self.folder, self.accepted, self.shown = folder, "", []

    def issues(self, token, lasts=None):
        status = {"token": token, **({} if lasts is None else {"expirationTimestamp": timestamp(time.time() + lasts)})}
        answer = {"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status}
        (self.folder / "answer").write_text(json.dumps(answer))
        self.accepted = token

    @property
    def runs(self):
        return len((self.folder / "runs").read_text())

    async def handle(self, request):
        self.shown.append(token := request.headers["Authorization"].removeprefix("Bearer "))
        return web.json_response({"message": "Unauthorized"}, status=200 if token == self.accepted else 401)

    @contextlib.asynccontextmanager
    async def connected(self):
        command = ["-c", 'echo >> "$0/runs"; cat "$0/answer"', str(self.folder)]
        user = {"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "/bin/sh", "args": command}}
        async with serving(self.handle) as host:
            config = {
                "current-context": "x",
                "contexts": [{"name": "x", "context": {"cluster": "x", "user": "x"}}],
                "clusters": [{"name": "x", "cluster": {"server": host}}],
                "users": [{"name": "x", "user": user}],
            }
            (self.folder / "config").write_text(json.dumps(config))
            async with await Kube.connect(self.folder / "config") as kube:
                yield kube


async def test_an_expired_token_is_renewed_before_it_is_used(tmp_path):
    (plugin := Plugin(tmp_path)).issues("old", lasts=-1)
    async with plugin.connected() as kube:
        plugin.issues("new", lasts=120)
        await asyncio.gather(*(kube.get("/") for _ in range(5)))
        await kube.get("/")
    assert (plugin.shown, plugin.runs) == (["new"] * 6, 2)


@pytest.mark.parametrize("lasts", [None, 3600])
async def test_a_refused_token_is_renewed_once_and_the_request_goes_through(tmp_path, lasts):
    (plugin := Plugin(tmp_path)).issues("old", lasts)
    async with plugin.connected() as kube:
        await kube.get("/")
        assert plugin.runs == 1
        plugin.issues("new", lasts)
        await asyncio.gather(*(kube.patch("/", {}) for _ in range(5)))
    assert (plugin.shown.count("new"), plugin.runs) == (5, 2)


async def test_a_plugin_that_breaks_leaves_the_refusal(tmp_path):
    (plugin := Plugin(tmp_path)).issues("old")
    async with plugin.connected() as kube:
        (tmp_path / "answer").unlink()
        plugin.accepted = "another"
        with pytest.raises(ApiError, match="Unauthorized"):
            await kube.get("/")
    assert plugin.shown == ["old"]
