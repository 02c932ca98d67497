"""Kills the reconciler or an agent after a given number of its writes, and starts it again."""

import asyncio
import contextlib
import itertools

from tests.support.sandbox.proxy import proxying

PATIENCE = 300
"""Each wait spans several starts of a service."""


def of_a_recovery(request):
    return "kueue" in request.path or "/default/pods/" in request.path


class Executioner:
    """It kills the process before that hears of the last write that is let through."""

    def __init__(self, box, proxy, process, start, counts):
        self._box, self._process, self._start, self._counts = box, process, start, counts
        self._dead = asyncio.Event()
        self.allowed, self.then, self.deaths = float("inf"), float("inf"), []
        self.refuses_evictions = False
        proxy.refuses, proxy.wrote = self._refuses, self._wrote

    def _refuses(self, request):
        evicts = request.query.get("fieldManager") == "gpu-backstop-evicted"
        is_late = request.method != "GET" and self._counts(request) and self.allowed <= 0
        return (evicts and self.refuses_evictions) or is_late

    async def _wrote(self, request):
        if self._counts(request):
            self.allowed -= 1
            if self.allowed == 0:
                await self._box.processes.stop(self._process)
                self.deaths.append(f"{request.method} {request.path}")
                self._dead.set()

    async def revive(self):
        while await self._dead.wait():
            self._dead.clear()
            self.allowed = self.then
            await self._start()

    def turns(self):
        """Yields until the process has died after each write in turn, of whatever the caller does in one turn.

        The first is a warm-up. It makes our LocalQueue, so every later recovery is one write shorter.
        """
        for turn in itertools.count():
            self.deaths[:] = self.deaths if turn > 1 else ()
            self.allowed = max(1, turn)
            yield turn
            if len(self.deaths) < turn:
                self.allowed = float("inf")
                return


@contextlib.asynccontextmanager
async def executing(world, counts=of_a_recovery, node=None):
    """Of the reconciler, or of this node's agent."""
    box = world.box
    async with proxying(box.plane) as proxy:
        file = box.machine(node).hardware.folder / "kubeconfig" if node else await world.account("reconciler")
        direct, proxied = file.read_text(), proxy.kubeconfig(file)

        async def start():
            await (box.start_agent(node) if node else box.start_reconciler(proxied, wait=False))

        # An agent that a reboot starts must go through it too.
        file.write_text(proxied.read_text() if node else direct)
        found = Executioner(box, proxy, f"agent-{node}" if node else "reconciler", start, counts)
        await (box.start_agent(node) if node else box.start_reconciler(proxied))
        reviving = asyncio.create_task(found.revive())
        try:
            yield found
        finally:
            reviving.cancel()
            file.write_text(direct)
    await (box.start_agent(node) if node else box.start_reconciler())
