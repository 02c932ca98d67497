"""From the Xid to the whole gang on healthy GPUs: ours, the floor, and what Kueue does without us."""

import asyncio
import json
import random
import statistics
import time

from backstop_core import names
from backstop_core.mirror import Mirror
from backstop_reconciler.model import FlavorResource, Hold, Queue
from backstop_reconciler.schedulers.kueue.holds import objects as holds
from backstop_sandbox import manifests, waiting
from backstop_sandbox.kubelet import GPU
from backstop_sandbox.objects import flavor, group, job, kueue_object, queue
from backstop_sandbox.observer import condition
from bench.common import Row, at_most, figure, percentile, rounded, world_for

TRIALS, FENCES = 10, 100
NEVER_SECONDS = 25
SETTINGS = "recovery: {maxRequeuesPerHour: 999}"
OURS, FLOOR, STOCK, REQUEUE, TOPOLOGY = "ours", "floor", "stock Kueue", "taint and requeue", "topology and NoExecute"


class Pool:
    """Four nodes with a cohort of their own: a guaranteed gang of 2 x 8, and two borrowers of 8."""

    def __init__(self, world, name, way):
        self.world, self.name, self.way = world, name, way
        self.nodes, self.gang = [f"{name}-{index}" for index in range(4)], f"{name}-gang"
        self.jobs = [self.gang, f"{name}-b1", f"{name}-b2"]

    async def build(self):
        world, name = self.world, self.name
        await world.box.add_machines(dict.fromkeys(self.nodes, 8), agents=self.way == OURS)
        for node in self.nodes:
            labels = {"pool": name, names.IGNORE_LABEL: str(self.way != OURS).lower()}
            await world.kube.patch(f"/api/v1/nodes/{node}", {"metadata": {"labels": labels}})
        await world.apply(
            flavor(name, nodeLabels={"pool": name}, **({"topologyName": "hosts"} if self.way == TOPOLOGY else {}))
        )
        for suffix, gpus in (("own", 32), ("lend", 0)):
            await world.apply(
                *queue(f"{name}-{suffix}", 0, cohort=name, resourceGroups=[group({"cpu": 256, GPU: gpus}, name)])
            )

    async def fill(self, grace):
        # NoExecute spends a retry, so there must be some.
        await self.world.run(job(self.gang, f"{self.name}-own", pods=2, pod={"grace": grace}, backoffLimit=6))
        await self.world.run(*(job(name, f"{self.name}-lend", pod={"grace": grace}) for name in self.jobs[1:]))

    async def empty(self):
        for name in self.jobs:
            await self.world.delete(name)
        kubelets = [self.world.box.machines[node].kubelet for node in self.nodes]
        await self.world.until("empty nodes", lambda: not any(kubelet.running for kubelet in kubelets))

    async def trial(self):
        """Seconds or None, retries spent, and borrowers' GPUs evicted."""
        world, seen = self.world, self.world.seen
        node, evictions, retries = seen.nodes_of(self.gang)[0], len(seen.evictions), await self._retries()
        began = time.monotonic()
        acting = asyncio.gather(world.box.fail(node, 0, 79), self._act(node))
        try:
            await world.until("the gang", lambda: len(set(seen.nodes_of(self.gang)) - {node}) == 2, NEVER_SECONDS)
            took = time.monotonic() - began
        except waiting.WaitError:
            took = None
        await acting
        evicted = sum(name in self.jobs[1:] for name, _ in seen.evictions[evictions:])
        result = took, await self._retries() - retries, 8 * evicted
        await self._repair(node)
        return result

    async def _retries(self):
        return (await self.world.kube.get(manifests.path("batch/v1", "Job", "default", self.gang)))["status"].get(
            "failed", 0
        )

    async def _act(self, node):
        if self.way in (FLOOR, REQUEUE, TOPOLOGY):
            taint = {"key": "bench", "effect": "NoExecute" if self.way == TOPOLOGY else "NoSchedule"}
            tainting = self.world.kube.patch(f"/api/v1/nodes/{node}", {"spec": {"taints": [taint]}})
            await asyncio.gather(tainting, *([self._hold()] if self.way == FLOOR else []))
        if self.way in (FLOOR, REQUEUE):
            path = manifests.path_of(self.world.seen.workload(self.gang))
            await self.world.kube.patch(path, {"spec": {"active": False}})
            await waiting.until(
                "the eviction", lambda: condition(self.world.seen.workload(self.gang), "Evicted"), every=0.002
            )
            await self.world.kube.patch(path, {"spec": {"active": True}})

    async def _hold(self):
        hold = Hold(f"{self.name}-own", {FlavorResource(self.name, GPU): 8})
        item = {**holds.workload("floor", hold), "metadata": {"name": "floor", "namespace": "default"}}
        await manifests.apply(self.world.kube, item)
        # An admission written before Kueue's first verdict may be undone by it.
        await waiting.until("Kueue's verdict", lambda: self.world.refused("floor"), every=0.002)
        await self.world.kube.patch(
            f"{manifests.path_of(item)}/status", {"status": holds.admission(hold, Queue(""), time.time())}
        )

    async def _repair(self, node):
        world, machine = self.world, self.world.box.machines[node]
        if self.way == OURS:
            await world.mend(node)
        else:
            machine.hardware.mend()
            await machine.kubelet.publish()
            await world.kube.patch(f"/api/v1/nodes/{node}", {"spec": {"taints": None}})
        if self.way == FLOOR:
            await world.kube.request("DELETE", manifests.path_of(world.seen.workload("floor")))
        await world.until("every job", lambda: sum(len(world.seen.pods(name)) for name in self.jobs) == 4, 120)


async def in_turn(pools, chance):
    """Ours and the floor alternate, so that whatever else the machine does falls on both."""
    results = {pool.way: [] for pool in pools}
    for _ in range(TRIALS):
        for pool in pools:
            await asyncio.sleep(1 + chance.random())
            results[pool.way].append(await pool.trial())
    return results


async def side_by_side(pools):
    """The slow ones mostly wait, so each trial has its own pool, and they start a second apart."""

    async def later(seconds, pool):
        await asyncio.sleep(seconds)
        return await pool.trial()

    return await asyncio.gather(*(later(index, pool) for index, pool in enumerate(pools)))


def rows(way, grace, trials):
    times = [took for took, _, _ in trials if took is not None]
    name = f"grace {grace} s, {way}"
    yield Row(f"{name}: median", rounded(statistics.median(times)) if 2 * len(times) > len(trials) else "never", "s")
    yield Row(f"{name}: worst", rounded(max(times)) if len(times) == len(trials) else "never", "s")
    yield figure(f"{name}: retries spent", statistics.mean(trial[1] for trial in trials), "a trial")
    yield figure(f"{name}: borrower GPUs evicted", statistics.mean(trial[2] for trial in trials), "a trial")


async def fences(world, node):
    """Milliseconds from the line being written to a watch showing the taint."""
    tainted, found = asyncio.Event(), []

    def changed(old, new):
        (tainted.set if new and new["spec"].get("taints") else tainted.clear)()

    watch = Mirror(world.kube, "/api/v1/nodes", json.loads, changed, query={"fieldSelector": f"metadata.name={node}"})
    watching = asyncio.create_task(watch.run())
    for _ in range(FENCES):
        await asyncio.sleep(0.3)
        began = time.monotonic()
        world.box.machines[node].hardware.log("NVRM: Xid (PCI:0000:1a:00): 48, pid=1, name=a, An uncorrectable error")
        await asyncio.wait_for(tainted.wait(), 30)
        found.append(1000 * (time.monotonic() - began))
        await asyncio.sleep(0.2)
        await world.clear(node)
    watching.cancel()
    return found


async def run(options):
    chance, medians = random.Random(options.seed), {}
    async with world_for("recovery", SETTINGS) as world:
        await world.apply(kueue_object("Topology", "hosts", {"levels": [{"nodeLabel": "kubernetes.io/hostname"}]}))
        quick = [Pool(world, way, way) for way in (OURS, FLOOR)]
        for pool in quick:
            await pool.build()
        latencies = await fences(world, quick[0].nodes[0])
        yield figure("Xid to taint: median", statistics.median(latencies), "ms")
        yield at_most("Xid to taint: p99", percentile(latencies, 0.99), "ms", 100)
        results = {}
        for grace in (0, 5):
            for pool in quick:
                await pool.fill(grace)
            results |= {(way, grace): found for way, found in (await in_turn(quick, chance)).items()}
            for pool in quick:
                await pool.empty()
        for ways in ((STOCK, REQUEUE), (TOPOLOGY,)):
            slow = [Pool(world, f"{ways[0][0]}{index}", ways[0]) for index in range(TRIALS)]
            for pool in slow:
                await pool.build()
            for grace in (0, 5):
                await asyncio.gather(*(pool.fill(grace) for pool in slow))
                for way in ways:
                    for pool in slow:
                        pool.way = way
                    results[way, grace] = await side_by_side(slow)
                await asyncio.gather(*(pool.empty() for pool in slow))
    for (way, grace), trials in sorted(results.items(), key=lambda entry: entry[0][1]):
        medians[way, grace] = statistics.median(took or float("inf") for took, _, _ in trials)
        for row in rows(way, grace, trials):
            yield row
    yield at_most("grace 0 s: ours over the floor", medians[OURS, 0] / medians[FLOOR, 0], "times", 1.5)
    lead = min(medians[way, 0] for way in (STOCK, REQUEUE, TOPOLOGY)) / medians[OURS, 0]
    yield Row("grace 0 s: the best stock set-up over ours", round(lead, 2), "times", "at least 8", lead >= 8)
