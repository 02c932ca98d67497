"""From the Xid to the whole gang on healthy GPUs: ours, the floor, and what Kueue does without us."""

import asyncio
import itertools
import json
import math
import random
import statistics
import time
from collections import defaultdict
from typing import NamedTuple

from backstop_core import names
from backstop_core.kube import APPLY
from backstop_core.mirror import Mirror
from backstop_core.text import timestamp
from backstop_reconciler.model import FlavorResource, Hold, Queue
from backstop_reconciler.schedulers.kueue import decode
from backstop_reconciler.schedulers.kueue.holds import objects as holds
from backstop_sandbox import manifests, waiting
from backstop_sandbox.kubelet import GPU
from backstop_sandbox.objects import flavor, group, job, kueue_object, queue
from backstop_sandbox.observer import job_name
from bench.common import Row, at_most, figure, percentile, rounded, world_for

SIZES, BACKLOG = (2, 16), (8, 4, 2, 1)
"""The gang's nodes, and the GPUs of each borrower that waits."""
NEVER_SECONDS, STAGGER_SECONDS, OVER_THE_FLOOR = 25, 2, 1.2
OURS, FLOOR, STOCK, REQUEUE, TOPOLOGY = "ours", "floor", "stock Kueue", "taint and requeue", "topology and NoExecute"
HOSTNAME = "kubernetes.io/hostname"
SALTS = itertools.count(1)


class Effort(NamedTuple):
    graces: tuple[int, ...] = (5, 30)
    """Besides 0."""
    quick_trials: int = 11
    slow_trials: int = 3
    fences: int = 100
    scheduler_lag: int = 45
    """For so long after it starts, the reconciler probes the scheduler before it requeues. No trial is made then."""


SMOKE = Effort((3,), 2, 1, 3, 0)


class Outcome(NamedTuple):
    seconds: float
    """Infinite if the gang did not come back."""
    gang_lost: float
    borrowers_lost: float
    retries: int
    ahead: int
    """How often a borrower was admitted while the gang was not."""


class Pool:
    """A cohort of its own, with no GPU free: a guaranteed gang of whole nodes, two borrowers of 8, and a backlog."""

    def __init__(self, world, name, way, size):
        self.world, self.name, self.way, self.size = world, name, way, size
        self.nodes = [f"{name}-{index}" for index in range(size + 2)]
        self.node, self.gang, self.hold = self.nodes[0], f"{name}-gang", f"{name}-hold"
        self.borrowers, self.backlog = [f"{name}-b1", f"{name}-b2"], {f"{name}-w{gpus}": gpus for gpus in BACKLOG}
        self.jobs = [*self.backlog, *self.borrowers, self.gang]

    async def build(self):
        """Only the node that fails has an agent, since the others' would have nothing to say."""
        world, name = self.world, self.name
        await world.box.add_machines(dict.fromkeys(self.nodes[1:], 8), agents=False)
        await world.box.add_machines({self.node: 8}, agents=self.way == OURS)
        for node in self.nodes:
            labels = {"pool": name, names.IGNORE_LABEL: str(self.way != OURS).lower()}
            await world.kube.patch(f"/api/v1/nodes/{node}", {"metadata": {"labels": labels}})
        await world.apply(
            flavor(name, nodeLabels={"pool": name}, **({"topologyName": "hosts"} if self.way == TOPOLOGY else {}))
        )
        for suffix, gpus, reclaim in (("own", 8 * len(self.nodes), "Any"), ("lend", 0, "Never")):
            quotas = [group({"cpu": 256, GPU: gpus}, name)]
            await world.apply(*queue(f"{name}-{suffix}", 0, cohort=name, reclaim=reclaim, resourceGroups=quotas))

    async def fill(self, grace):
        """The borrowers keep off the node that will fail, which leaves it to the gang."""
        world, lend, pod = self.world, f"{self.name}-lend", {"grace": grace}
        elsewhere = [{"matchExpressions": [{"key": HOSTNAME, "operator": "NotIn", "values": [self.node]}]}]
        rule = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": elsewhere}}}
        await world.run(*(job(name, lend, pod={**pod, "affinity": rule}) for name in self.borrowers))
        # NoExecute spends a retry, so there must be some.
        await world.run(job(self.gang, f"{self.name}-own", pods=self.size, pod=pod, backoffLimit=6))
        await world.apply(*(job(name, lend, gpus=gpus, pod=pod) for name, gpus in self.backlog.items()))
        await world.waits(*self.backlog)

    async def empty(self):
        """Removes the jobs without waiting for their grace periods, and mends the node."""
        world, machine = self.world, self.world.box.machines[self.node]
        for name in self.jobs:
            await world.delete(name)

        async def gone():
            theirs = {"labelSelector": f"job-name in ({','.join(self.jobs)})"}
            await world.kube.request(
                "DELETE", manifests.path("v1", "Pod", "default"), {"gracePeriodSeconds": 0}, query=theirs
            )
            return not any(job_name(pod) in self.jobs for pod in world.box.pods.items.values())

        await world.until("empty nodes", gone)
        if self.way == OURS:
            await world.mend(self.node)
            await world.until(
                "the hold to go", lambda: not any(q.startswith(f"{self.name}-") for q in world.seen.held())
            )
        else:
            machine.hardware.mend()
            await machine.kubelet.publish()
            await world.kube.patch(f"/api/v1/nodes/{self.node}", {"spec": {"taints": None}})
        if self.way == FLOOR:
            await world.kube.request("DELETE", manifests.path_of(world.seen.workload(self.hold)))

    async def remove(self):
        for node in self.nodes:
            await self.world.box.remove_machine(node)

    async def trial(self, grace):
        world, admitted, began = self.world, len(self.world.seen.reservations), time.monotonic()
        lost_from, stopped = {}, {}
        """By a borrower's pod: its GPUs and when it started, if after the fault; and when it was told to stop."""
        before = {pod["metadata"]["uid"] for pod in world.seen.pods()}

        def is_back():
            now, running = time.monotonic(), {}
            for pod in world.seen.pods():
                if (name := job_name(pod)) in self.jobs and (name, pod["spec"]["nodeName"]) != (self.gang, self.node):
                    running[pod["metadata"]["uid"]] = name
            for uid, name in running.items():
                if name != self.gang:
                    lost_from.setdefault(uid, (self.backlog.get(name, 8), now))
            stopped.update(dict.fromkeys(lost_from.keys() - running.keys() - stopped.keys(), now))
            return len(running.keys() - lost_from.keys()) == self.size

        is_back()
        acting = asyncio.gather(world.box.fail(self.node, 0, 79), self._act())
        try:
            await world.until("the gang", is_back, NEVER_SECONDS + 3 * grace)
            ended = time.monotonic()
        except waiting.WaitError:
            ended = math.inf
        await acting
        # A borrower that was running loses the time from its eviction on. One that slipped in loses all that it ran.
        lost = sum(
            lost_from[uid][0] * (ended - at if uid in before else at - lost_from[uid][1]) for uid, at in stopped.items()
        )
        theirs = (name for name in world.seen.reservations[admitted:] if name in self.jobs)
        ahead = len(list(itertools.takewhile(lambda name: name != self.gang, theirs)))
        jobs = (await world.kube.get(manifests.path("batch/v1", "Job", "default")))["items"]
        retries = sum(item["status"].get("failed", 0) for item in jobs if item["metadata"]["name"] in self.jobs)
        return Outcome(ended - began, 8 * self.size * (ended - began), lost, retries, ahead)

    async def _act(self):
        if self.way in (FLOOR, REQUEUE, TOPOLOGY):
            taint = {"key": "bench", "effect": "NoExecute" if self.way == TOPOLOGY else "NoSchedule"}
            tainting = self.world.kube.patch(f"/api/v1/nodes/{self.node}", {"spec": {"taints": [taint]}})
            await asyncio.gather(tainting, *([self._hold()] if self.way == FLOOR else []))
        if self.way in (FLOOR, REQUEUE):
            await self._evict()

    async def _hold(self):
        hold = Hold(f"{self.name}-own", {FlavorResource(self.name, GPU): 8})
        item = holds.workload(self.hold, hold, next(SALTS)) | {"metadata": {"name": self.hold, "namespace": "default"}}
        await manifests.apply(self.world.kube, item)

        def weighed():
            return (found := self.world.seen.workload(self.hold)) and decode.workload(
                json.dumps(found).encode()
            ).weighed

        # An admission written before Kueue's first verdict may be undone by it.
        await waiting.until("Kueue's verdict", weighed, every=0.002)
        await self.world.kube.patch(
            f"{manifests.path_of(item)}/status", {"status": holds.admission(hold, Queue(""), time.time())}
        )

    async def _evict(self):
        item = self.world.seen.workload(self.gang)
        said = {"reason": "NodeFailures", "message": "A GPU has failed", "lastTransitionTime": timestamp(time.time())}
        body = {key: item[key] for key in ("apiVersion", "kind")} | {"metadata": {"name": item["metadata"]["name"]}}
        body["status"] = {"conditions": [{"type": "Evicted", "status": "True", **said}]}
        path, query = f"{manifests.path_of(item)}/status", {"force": "true", "fieldManager": "floor"}
        await self.world.kube.request("PATCH", path, body, content_type=APPLY, query=query)


async def in_turn(pools, trials, chance):
    """With no grace period. Ours and the floor alternate, so that whatever else the machine does falls on both."""
    for pool in pools * trials:
        await pool.fill(0)
        await asyncio.sleep(1 + chance.random() / 2)
        yield pool.way, await pool.trial(0)
        await pool.empty()


async def side_by_side(pools, grace):
    """These trials mostly wait, so each has its own pool. They start in turn, so that their work seldom overlaps."""

    async def later(index, pool):
        await asyncio.sleep(STAGGER_SECONDS * (index + 1))
        return pool.way, await pool.trial(grace)

    await asyncio.gather(*(pool.fill(grace) for pool in pools))
    found = await asyncio.gather(*itertools.starmap(later, enumerate(pools)))
    await asyncio.gather(*(pool.empty() for pool in pools))
    return found


def median(outcomes, field="seconds"):
    return statistics.median(getattr(outcome, field) for outcome in outcomes)


def rows(name, outcomes):
    def row(what, value, unit):
        return Row(f"{name}: {what}", rounded(value) if value < math.inf else "never", unit)

    yield row(f"median of {len(outcomes)}", median(outcomes), "s")
    if median(outcomes) < math.inf:
        yield row("worst", max(outcome.seconds for outcome in outcomes), "s")
        yield row("lost by the gang", median(outcomes, "gang_lost"), "GPU-s")
        yield row("lost by borrowers", median(outcomes, "borrowers_lost"), "GPU-s")
        yield row("retries spent", statistics.mean(outcome.retries for outcome in outcomes), "a trial")
        yield row("borrowers admitted first", statistics.mean(outcome.ahead for outcome in outcomes), "a trial")


async def fences(world, node, count):
    """Milliseconds from the line being written to a watch showing the taint."""
    tainted, found = asyncio.Event(), []

    def changed(old, new):
        (tainted.set if new and new["spec"].get("taints") else tainted.clear)()

    watch = Mirror(world.kube, "/api/v1/nodes", json.loads, changed, query={"fieldSelector": f"metadata.name={node}"})
    watching = asyncio.create_task(watch.run())
    for _ in range(count):
        await asyncio.sleep(0.3)
        began = time.monotonic()
        world.box.machines[node].hardware.log("NVRM: Xid (PCI:0000:1a:00): 48, pid=1, name=a, An uncorrectable error")
        await asyncio.wait_for(tainted.wait(), 30)
        found.append(1000 * (time.monotonic() - began))
        await asyncio.sleep(0.2)
        await world.clear(node)
    watching.cancel()
    return found


async def measure(world, size, effort, chance):
    """The outcomes by grace period and way."""
    found, numbers = defaultdict(lambda: defaultdict(list)), itertools.count()

    async def built(*ways):
        pools = [Pool(world, f"g{size}p{next(numbers)}", way, size) for way in ways]
        await asyncio.gather(*(pool.build() for pool in pools))
        return pools

    # The other pools come later, since their nodes' heartbeats would weigh on the quick trials.
    pools = await built(OURS, FLOOR)
    async for way, outcome in in_turn(pools, effort.quick_trials, chance):
        found[0][way].append(outcome)
    pools += await built(TOPOLOGY, *(OURS, FLOOR, TOPOLOGY) * (effort.slow_trials - 1))
    hopeless = await built(STOCK, REQUEUE) if size == SIZES[0] else []
    slow_anyway = hopeless + [pool for pool in pools if pool.way == TOPOLOGY]
    for grace, among in ((0, slow_anyway), *((grace, pools) for grace in effort.graces)):
        for way, outcome in await side_by_side(among, grace):
            found[grace][way].append(outcome)
    await asyncio.gather(*(pool.remove() for pool in (*pools, *hopeless)))
    return found


async def run(options):
    chance, effort = random.Random(options.seed), SMOKE if options.smoke else Effort()
    settings = {"recovery": {"schedulerLag": f"{effort.scheduler_lag}s"}, "breaker": {"nodes": 1000}}
    async with world_for("recovery", json.dumps(settings)) as world:
        settled = time.monotonic() + effort.scheduler_lag
        await world.apply(kueue_object("Topology", "hosts", {"levels": [{"nodeLabel": HOSTNAME}]}))
        await world.box.add_machines({"fenced": 8})
        latencies = await fences(world, "fenced", effort.fences)
        await world.box.remove_machine("fenced")
        yield figure("Xid to taint: median", statistics.median(latencies), "ms")
        yield at_most("Xid to taint: p99", percentile(latencies, 0.99), "ms", 100)
        await asyncio.sleep(settled - time.monotonic())
        for size in SIZES:
            for grace, by_way in (await measure(world, size, effort, chance)).items():
                name, ours = f"{size} nodes, grace {grace} s", median(by_way[OURS])
                for way, outcomes in by_way.items():
                    for row in rows(f"{name}, {way}", outcomes):
                        yield row
                over = ours / median(by_way[FLOOR]) if median(by_way[FLOOR]) < math.inf else math.inf
                yield at_most(f"{name}: ours over the floor", over, "times", OVER_THE_FLOOR)
                yield figure(f"{name}: the best stock set-up over ours", median(by_way[TOPOLOGY]) / ours, "times")
