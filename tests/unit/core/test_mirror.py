"""A watch whose server, or whatever stands before it, misbehaves."""

import asyncio
import contextlib
import os
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from kubernetes.aio.client.configuration import Configuration

from backstop_core import mirror
from backstop_core.kube import ApiError, Kube
from backstop_sandbox import waiting


@pytest.mark.parametrize(
    ("status", "watched", "last"),
    [(410, 60, 0.2), (0, 60, 0.2), (410, 0.01, 10), (403, 0, 10), (0, 0, 3)],
    ids=["expiries far apart", "cuts far apart", "expiries at once", "refused", "no answer"],
)
def test_only_breaks_in_quick_succession_add_up(status, watched, last):
    delay = mirror.FIRST_DELAY
    for _ in range(20):
        delay = mirror.next_delay(delay, ApiError(status, "broken"), watched)
    assert delay == last


@contextlib.asynccontextmanager
async def watching(renew=None, **answer):
    async def reply(_):
        return web.Response(**answer)

    application = web.Application()
    application.router.add_get("/things", reply)
    async with Server(application, host="127.0.0.1") as server:
        configuration = Configuration(host=f"http://127.0.0.1:{server.port}", api_key={"BearerToken": "old"})
        configuration.refresh_api_key_hook = renew
        async with Kube(configuration, "test") as kube:
            watch = mirror.Mirror(kube, "/things", bytes, lambda old, new: None)
            task = asyncio.create_task(watch.run())
            await waiting.until("a failure", lambda: watch.error or task.done())
            yield watch
            assert not task.done()
            task.cancel()


async def test_a_proxys_web_page_is_outlasted():
    async with watching(text="<html>", content_type="text/html") as watch:
        assert ("is a proxy in the way" in str(watch.error), watch.answered) == (True, False)


async def test_a_token_that_cannot_be_read_is_outlasted(tmp_path):
    async with watching(lambda _: (tmp_path / "token").read_text()) as watch:
        assert ("cannot renew the credentials" in str(watch.error), watch.answered) == (True, False)


async def test_a_kind_that_keeps_failing_stops_holding_up_the_rest(monkeypatch):
    monkeypatch.setattr(mirror, "FIRST_DELAY", 0.01)
    async with watching(status=500, text="conversion webhook failed") as watch:
        await waiting.until("it to be given up", lambda: watch.answered)
        assert not watch.synced


def seconds_to_keepalive(port):
    """The kernel's own timers on our connections to this port."""
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    timers = [row[5].split(":") for row in rows if row[2] == f"0100007F:{port:04X}"]
    return [int(ticks, 16) / os.sysconf("SC_CLK_TCK") for kind, ticks in timers if kind == "02"]


async def test_a_quiet_watch_is_probed_for_a_server_that_died_without_a_word():
    done = asyncio.Event()

    async def stream(request):
        await (response := web.StreamResponse()).prepare(request)
        await done.wait()
        return response

    application = web.Application()
    application.router.add_get("/things", stream)
    async with (
        Server(application, host="127.0.0.1") as server,
        Kube(Configuration(host=f"http://127.0.0.1:{server.port}"), "test") as kube,
        kube.lines("/things", {}, "*/*", 300),
    ):
        timers = seconds_to_keepalive(server.port)
        done.set()
    assert [0 < seconds <= 15 for seconds in timers] == [True]
