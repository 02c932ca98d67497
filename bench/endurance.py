"""Faults and repairs on real Kueue while everything is killed, cut and expired."""

import asyncio
import contextlib
import random
import re
import time
from collections import Counter

from backstop_sandbox import manifests
from backstop_sandbox.kubelet import GPU
from backstop_sandbox.objects import job, queue
from backstop_sandbox.ports import free_port
from bench.auditor import FOREIGN_TAINT, Auditor
from bench.common import at_most, figure, memory_mib, world_for
from tests.support.sandbox.proxy import proxying
from tests.support.sandbox.world import World

FAULTS = 200
SETTINGS = {"recovery": {"maxRequeuesPerHour": 9999}, "breaker": {"nodes": 99}}
GUARANTEED = {"gang": 2, "solo": 1}
BORROWERS = {"b8": 8, "b8x": 8, "b4": 4, "b4x": 4, "b2": 2, "b2x": 2, "b2y": 2, "b2z": 2}
NODES, MOST_DOWN = 6, 2
CALM = "gpu-0"
"""Its agent is never restarted, so that its memory can be followed."""
PATIENCE = 180
RETRIES = 6
"""A borrower's pod may be bound to a GPU just as it fails. Any other spent retry fails the run."""


class Relay:
    """The agents' way to the reconciler, which can be cut."""

    def __init__(self, target):
        self._target, self._writers, self.port = target.split(":"), set(), free_port()

    async def serve(self, reader, writer):
        async def copy(source, sink):
            self._writers.add(sink)
            with contextlib.closing(sink), contextlib.suppress(OSError):
                while data := await source.read(65536):
                    sink.write(data)
            self._writers.discard(sink)

        with contextlib.closing(writer), contextlib.suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection(*self._target)
            await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    def cut(self):
        for writer in list(self._writers):
            writer.transport.abort()


class Run:
    def __init__(self, world, chance):
        self.world, self.box, self.chance, self.tally = world, world.box, chance, Counter()
        self.seconds = {}
        """By upset, from each fault until all has settled."""
        self.auditor = Auditor(world.kube, GUARANTEED.keys(), {"resting"})

    @contextlib.asynccontextmanager
    async def set_up(self):
        world, box = self.world, self.box
        self.relay, direct = Relay(box.addresses["reconciler"]), box.dialled
        async with (
            proxying(box.plane) as self.proxy,
            await asyncio.start_server(self.relay.serve, "127.0.0.1", self.relay.port),
        ):
            box.dialled, self.kubeconfig = (
                [f"127.0.0.1:{self.relay.port}"],
                self.proxy.kubeconfig(await world.account("reconciler")),
            )
            tasks = []
            try:
                for name in list(box.machines):
                    await box.remove_machine(name)
                await box.start_reconciler(self.kubeconfig)
                await self._fill()
                tasks += [asyncio.create_task(mirror.run()) for mirror in self.auditor.mirrors]
                await world.until("the auditor", lambda: all(mirror.synced for mirror in self.auditor.mirrors))
                yield
            finally:
                for task in tasks:
                    task.cancel()
                box.dialled = direct
                world.tampered |= box.machines.keys()
                await box.start_reconciler()
                self.relay.cut()

    async def _fill(self):
        """One owner has CPU quota and one borrows it, so both Kueue's reclaim and parking are used."""
        world = self.world
        queues = [*queue("gang", 32), *queue("solo", 16, cpu=0), *queue("lend", 0, reclaim="Never")]
        await world.start(*queues, nodes=NODES, settings=SETTINGS)
        await world.run(*(job(name, name, pods) for name, pods in GUARANTEED.items()))
        await world.apply(
            *(job(name, "lend", gpus=gpus, backoffLimit=RETRIES) for name, gpus in BORROWERS.items()),
            job("resting", "lend", gpus=99),
        )
        await world.waits("resting")
        await world.kube.patch(manifests.path_of(world.seen.workload("resting")), {"spec": {"active": False}})
        for name in self.box.machines:
            await world.kube.patch(f"/api/v1/nodes/{name}", {"spec": {"taints": [FOREIGN_TAINT]}})

    async def upset(self, kind, node):
        await asyncio.sleep(self.chance.random() * 0.8)
        self.tally[kind] += 1
        if kind == "agent killed" and node != CALM:
            await self.box.start_agent(node)
        elif kind == "reconciler killed":
            await self.box.start_reconciler(self.kubeconfig)
        elif kind == "Kueue killed":
            await self.box.kueue.start({})
        elif kind == "API server killed":
            await self.box.plane.start_api_server(self.world.kube)
            # As when it loses its Lease. Left running, it misses taints for a while: see docs/reference/recovery.md.
            await self.box.plane.start_scheduler()
        elif kind == "streams cut":
            self.relay.cut()
        elif kind == "watches expired":
            self.proxy.cut_watches(expired=True)

    def _on_broken(self):
        return {name for name in GUARANTEED if not self.auditor.broken.isdisjoint(self.world.seen.nodes_of(name))}

    async def fault(self, upset):
        world, broken = self.world, self.auditor.broken
        under = [node for name in GUARANTEED for node in world.seen.nodes_of(name)]
        node = self.chance.choice(sorted({*self.box.machines} - broken) + under)
        broken.add(node)
        began = time.monotonic()
        self.auditor.excused = self._on_broken()
        await self.box.fail(node, self.chance.randrange(8), self.chance.choice((48, 79, 95, 119)))
        await self.upset(upset, node)
        await world.until("the fence", lambda: node in world.seen.fenced(), PATIENCE)
        await self.calm()
        self.tally["faults"] += 1
        self.seconds.setdefault(upset, []).append(time.monotonic() - began)
        while len(broken) >= MOST_DOWN or (broken and self.chance.random() < 0.5):
            await self.repair(self.chance.choice(sorted(broken)))

    async def repair(self, node):
        self.box.machines[node].hardware.mend()
        self.auditor.broken.discard(node)
        await self.world.mend(node)

    async def calm(self):
        """Invariants 3 and 6: every guaranteed job runs again, no one stays parked, and exactly the loss is held."""
        world = self.world

        def settled():
            whole = (
                all(len(world.seen.pods(name)) == pods for name, pods in GUARANTEED.items()) and not self._on_broken()
            )
            kubelets = [self.box.machines[node].kubelet for node in self.auditor.broken]
            lost = sum(8 - sum(len(held[GPU]) for _, held in kubelet.running.values()) for kubelet in kubelets)
            done = all(world.recovery(name).get("phase", "done") == "done" for name in GUARANTEED)
            return whole and done and world.inactive() == ["resting"] and sum(world.seen.held().values()) == lost

        await world.until("the cluster to settle", settled, PATIENCE)
        self.auditor.audit()

    async def end(self):
        """Returns what is left over."""
        for node in sorted(self.auditor.broken):
            await self.repair(node)
        await self.calm()
        await self.world.delete("resting")
        await self.world.finish()
        return self.auditor.violations


async def run(options):
    chance = random.Random(options.seed)
    light = ["nothing", "agent killed", "streams cut", "watches expired"] * 4
    async with world_for("endurance", World.settings_text({})) as world:
        endurance, memory = Run(world, chance), []
        async with endurance.set_up():
            try:
                for turn in range(FAULTS):
                    # The reconciler lives through the second half, so that its memory can be followed too.
                    heavy = ["Kueue killed", *["reconciler killed"] * 6 * (turn < FAULTS // 2)]
                    await endurance.fault("API server killed" if turn % 50 == 25 else chance.choice(light + heavy))
                    if turn in (FAULTS * 5 // 8, FAULTS - 1):
                        memory.append(
                            [memory_mib(world.box.processes.pid(name)) for name in ("reconciler", f"agent-{CALM}")]
                        )
                violations = await endurance.end()
                endurance.tally["parkings since Kueue did not preempt"] = len(
                    re.findall(r'"Workload".*Kueue has not preempted', world.log("reconciler"))
                )
                endurance.tally["pods bound to a GPU as it failed"] = world.refusals().total()
            except BaseException:
                print(await world.describe())
                raise
    for name, count in (*sorted(endurance.tally.items()), *endurance.auditor.allowed.items()):
        yield figure(name, count)
    for name, seconds in sorted(endurance.seconds.items()):
        yield figure(f"{name}: longest time to settle", max(seconds), "s")
    print(*violations, sep="\n")
    yield at_most("violations, leaks and jobs left inactive", len(violations), "", 0)
    for index, name in enumerate(("reconciler", "agent")):
        yield at_most(f"{name}'s growth over the last 75 faults", memory[1][index] - memory[0][index], "MiB", 5)
