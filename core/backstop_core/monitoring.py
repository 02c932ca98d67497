"""Metrics and probes over HTTP."""

import contextlib
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

from aiohttp import web
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from backstop_core.errors import BackstopError
from backstop_core.settings_file import LiveSettings

PREFIX = "gpu_backstop_"


class Metrics:
    """A service's metrics. docs/reference/metrics.md is generated from `described`."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.described: list[tuple[str, str, tuple[str, ...], str]] = []
        """Name, type, labels and meaning."""
        ProcessCollector(registry=self.registry)
        self.settings_valid = self.gauge(
            "settings_valid", "0 while an edit is refused and the last good settings stay."
        )
        self._paused = self.gauge("paused", "1 from `gpu-backstop pause` until `resume`.")
        self._settings_checksum = self.gauge(
            "settings_checksum", "CRC-32 of the settings in force. It is the same everywhere once an edit has arrived."
        )

    def show_settings(self, settings: LiveSettings) -> None:
        self.settings_valid.set(not settings.error)
        self._paused.set(settings.current.is_paused)
        self._settings_checksum.set(zlib.crc32((settings.text or "").encode()))

    def gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        self.described.append((PREFIX + name, "gauge", labels, meaning))
        return Gauge(PREFIX + name, meaning, labels, registry=self.registry)

    def counter(self, name: str, meaning: str, label: str, *values: str) -> Counter:
        """Known values start at 0, so that their first rise shows in a rate."""
        made = self.counter_by(name, meaning, label)
        for value in values:
            made.labels(value)
        return made

    def counter_by(self, name: str, meaning: str, *labels: str) -> Counter:
        self.described.append((PREFIX + name, "counter", labels, meaning))
        return Counter(PREFIX + name, meaning, labels, registry=self.registry)

    def histogram(self, name: str, meaning: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
        self.described.append((PREFIX + name, "histogram", labels, meaning))
        return Histogram(PREFIX + name, meaning, labels, buckets=buckets, registry=self.registry)


def set_all(gauge: Gauge, values: Mapping[tuple[str, ...], float]) -> None:
    """Series that are not among the values go."""
    gauge.clear()
    for labels, value in values.items():
        gauge.labels(*labels).set(value)


@contextlib.asynccontextmanager
async def serving(
    address: str | None,
    metrics: Metrics,
    refresh: Callable[[bool], None],
    ready: Callable[[], bool],
    may_see_names: Callable[[str], Awaitable[bool]] | None = None,
) -> AsyncIterator[None]:
    """/healthz depends on nothing but this process, so neither a sick GPU nor an absent API server fails it.

    `may_see_names` judges a scraper by its Authorization header, and `refresh` is told the answer.
    """

    async def scrape(request: web.Request) -> web.Response:
        with_names = may_see_names is not None and await may_see_names(request.headers.get("Authorization", ""))
        # Nothing may be awaited from here on, or one scraper could get the series that were made for another.
        refresh(with_names)
        return web.Response(body=generate_latest(metrics.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def alive(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readiness(_: web.Request) -> web.Response:
        return web.Response(text="ok\n") if ready() else web.Response(status=503, text="starting\n")

    application = web.Application(client_max_size=1024)
    application.add_routes([web.get("/metrics", scrape), web.get("/healthz", alive), web.get("/readyz", readiness)])
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        if address:
            host, _, port = address.rpartition(":")
            try:
                await web.TCPSite(runner, host.strip("[]") or None, int(port)).start()
            except (OSError, ValueError, OverflowError) as error:
                raise BackstopError(f"--metrics {address}: not HOST:PORT, or the port is taken") from error
        yield
    finally:
        await runner.cleanup()
