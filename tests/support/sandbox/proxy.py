"""A way to the sandbox's API server on which a client's writes can be counted and its watches cut."""

import contextlib
import json
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

import aiohttp
from aiohttp import web

from backstop_sandbox.control_plane import ControlPlane
from backstop_sandbox.ports import free_port

EXPIRED = b'{"type":"ERROR","object":{"metadata":{},"code":410,"message":"too old resource version"}}\n'
FORWARDED = ("Authorization", "Accept", "Content-Type", "User-Agent")


class ApiProxy:
    def __init__(self, plane: ControlPlane, session: aiohttp.ClientSession, port: int) -> None:
        self._plane, self._session, self._port = plane, session, port
        self._streams: set[aiohttp.ClientResponse] = set()
        self._last_words = b""
        self.refuses: Callable[[web.Request], bool] = lambda request: False
        self.headers: dict[str, str] = {}
        """Added to each request. Go's client sends no credentials over plain HTTP."""
        self.rewrites: Callable[[bytes], bytes] = lambda body: body
        self.wrote: Callable[[web.Request], Awaitable[None]] | None = None
        """Called when a write has succeeded, before the client learns of it."""

    def kubeconfig(self, direct: Path) -> Path:
        """The same account, by way of this proxy."""
        config = json.loads(direct.read_text())
        config["clusters"][0]["cluster"] = {"server": f"http://127.0.0.1:{self._port}"}
        file = direct.with_suffix(f".{self._port}")
        file.write_text(json.dumps(config))
        return file

    def cut_watches(self, expired: bool = False) -> None:
        """With `expired`, each is told that its resource version is too old."""
        self._last_words = EXPIRED if expired else b""
        for stream in list(self._streams):
            stream.close()

    async def forward(self, request: web.Request) -> web.StreamResponse:
        body = self.rewrites(await request.read())
        if self.refuses(request):
            return web.Response(status=503, text="cut off")
        headers = {name: request.headers[name] for name in FORWARDED if name in request.headers} | self.headers
        url, reply = self._plane.server + request.raw_path, web.StreamResponse(status=502)
        with contextlib.suppress(aiohttp.ClientError, ConnectionError):
            async with self._session.request(request.method, url, data=body, headers=headers) as upstream:
                if request.method != "GET" and upstream.ok and self.wrote:
                    await self.wrote(request)
                reply.set_status(upstream.status)
                reply.headers["Content-Type"] = upstream.headers.get("Content-Type", "application/json")
                await reply.prepare(request)
                chunk = b"\n"
                if "watch" in request.query:
                    self._streams.add(upstream)
                try:
                    async for chunk in upstream.content.iter_any():
                        await reply.write(chunk)
                except aiohttp.ClientError:
                    await reply.write(self._last_words if chunk.endswith(b"\n") else b"")
                finally:
                    self._streams.discard(upstream)
        return reply


@contextlib.asynccontextmanager
async def proxying(plane: ControlPlane) -> AsyncIterator[ApiProxy]:
    connector = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=plane.keys / "ca.crt"), limit=0)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session:
        port = free_port()
        proxy = ApiProxy(plane, session, port)
        application = web.Application()
        application.router.add_route("*", "/{path:.*}", proxy.forward)
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", port).start()
            yield proxy
        finally:
            proxy.cut_watches()
            await runner.cleanup()
