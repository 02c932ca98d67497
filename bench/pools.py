"""One trial of a recovery on real Kueue, in each of the ways that `replace` compares."""

import asyncio
import itertools
import math
import random
import statistics
import time
from typing import NamedTuple

from backstop_core import names
from backstop_core.service import wait_for_event
from backstop_sandbox import manifests, waiting
from backstop_sandbox.kubelet import GPU
from backstop_sandbox.objects import flavor, group, job, kueue_object, queue
from backstop_sandbox.observer import job_name
from bench.common import Row, rounded
from tests.support.sandbox.jobs import restarting

BACKLOG = (8, 4, 2, 1)
"""The GPUs of each borrower that waits."""
NEVER_SECONDS, STAGGER_SECONDS = 25, 2
KUBELET_PERIOD = 10
"""Seconds between a kubelet's updates of its Node's status: the default of nodeStatusUpdateFrequency."""
OURS = "ours"
REPLACE, SWAP, SWAP_TO_SPARE = "ours, one pod replaced", "Kueue's node swap", "Kueue's node swap with a node idle"
WITH_US, SWAPS = (OURS, REPLACE), (SWAP, SWAP_TO_SPARE)
HOSTNAME = "kubernetes.io/hostname"
HOSTS = kueue_object("Topology", "hosts", {"levels": [{"nodeLabel": HOSTNAME}]})
CARRIES_ON = {
    "completionMode": "Indexed",
    "podFailurePolicy": {"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]},
}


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
        self.node, self.gang = self.nodes[0], f"{name}-gang"
        self.borrowers, self.backlog = [f"{name}-b1", f"{name}-b2"], {f"{name}-w{gpus}": gpus for gpus in BACKLOG}
        if way == SWAP_TO_SPARE:
            self.borrowers, self.backlog = self.borrowers[:1], {}
        self.jobs = [*self.backlog, *self.borrowers, self.gang]
        self._chance = random.Random(name)

    async def build(self):
        """Only the node that fails has an agent, since the others' would have nothing to say."""
        world, name = self.world, self.name
        await world.box.add_machines(dict.fromkeys(self.nodes[1:], 8), agents=False)
        await world.box.add_machines({self.node: 8}, agents=self.way in WITH_US)
        for node in self.nodes:
            labels = {"pool": name, names.IGNORE_LABEL: str(self.way not in WITH_US).lower()}
            await world.kube.patch(f"/api/v1/nodes/{node}", {"metadata": {"labels": labels}})
        await world.apply(
            flavor(name, nodeLabels={"pool": name}, **({"topologyName": "hosts"} if self.way in SWAPS else {}))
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
        gang = job(self.gang, f"{self.name}-own", pods=self.size, pod=pod, backoffLimit=6)
        if self.way in (REPLACE, *SWAPS):
            restarting(gang, "pod")["spec"] |= CARRIES_ON
        await world.run(gang)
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
        if self.way in WITH_US:
            await world.mend(self.node)
            await world.until(
                "the hold to go", lambda: not any(q.startswith(f"{self.name}-") for q in world.seen.held())
            )
        else:
            machine.hardware.mend()
            await machine.kubelet.publish()
            await world.kube.patch(f"/api/v1/nodes/{self.node}", {"spec": {"taints": None}})

    async def trial(self, grace):
        world, admitted, began = self.world, len(self.world.seen.reservations), time.monotonic()
        lost_from, stopped = {}, {}
        """By a borrower's pod: its GPUs and when it started, if after the fault; and when it was told to stop."""
        before = {pod["metadata"]["uid"] for pod in world.seen.pods()}

        healthy = {p["metadata"]["uid"] for p in world.seen.pods(self.gang) if p["spec"]["nodeName"] != self.node}
        ran_until = {}

        def is_back():
            now, running = time.monotonic(), {}
            for pod in world.seen.pods():
                if (name := job_name(pod)) in self.jobs and (name, pod["spec"]["nodeName"]) != (self.gang, self.node):
                    running[pod["metadata"]["uid"]] = name
            ran_until.update(dict.fromkeys(healthy & running.keys(), now))
            for uid, name in running.items():
                if name != self.gang:
                    lost_from.setdefault(uid, (self.backlog.get(name, 8), now))
            stopped.update(dict.fromkeys(lost_from.keys() - running.keys() - stopped.keys(), now))
            return len(running.keys() - lost_from.keys()) == self.size

        is_back()
        over = asyncio.Event()
        acting = asyncio.gather(self._fail(over), self._act())
        try:
            await world.until("the gang", is_back, NEVER_SECONDS + 3 * grace)
            ended = time.monotonic()
        except waiting.WaitError:
            ended = math.inf
        over.set()
        await acting
        # A borrower that was running loses the time from its eviction on. One that slipped in loses all that it ran.
        lost = sum(
            lost_from[uid][0] * (ended - at if uid in before else at - lost_from[uid][1]) for uid, at in stopped.items()
        )
        theirs = (name for name in world.seen.reservations[admitted:] if name in self.jobs)
        ahead = len(list(itertools.takewhile(lambda name: name != self.gang, theirs)))
        jobs = (await world.kube.get(manifests.path("batch/v1", "Job", "default")))["items"]
        retries = sum(item["status"].get("failed", 0) for item in jobs if item["metadata"]["name"] in self.jobs)
        # A job that can take in a new pod is taken to work on meanwhile. Any other hangs from the fault on.
        worked = sum(at - began for at in ran_until.values()) if self.way in (REPLACE, *SWAPS) else 0
        return Outcome(ended - began, 8 * (self.size * (ended - began) - worked), lost, retries, ahead)

    async def _fail(self, over):
        """The Node offers one GPU less from the kubelet's next update on, which may be anywhere in its period.

        `over` is set when the trial ends. The update is then made at once, so that it cannot fall into the next trial.
        """
        machine = self.world.box.machines[self.node]
        machine.hardware.fail_gpu(0, 79)
        await wait_for_event(over, self._chance.uniform(0, KUBELET_PERIOD))
        await machine.kubelet.publish()

    async def _act(self):
        if self.way in SWAPS:
            taint = {"key": "bench", "effect": "NoSchedule"}
            await self.world.kube.patch(f"/api/v1/nodes/{self.node}", {"spec": {"taints": [taint]}})
            [name] = (
                p["metadata"]["name"] for p in self.world.seen.pods(self.gang) if p["spec"]["nodeName"] == self.node
            )
            eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
            await self.world.kube.request("POST", f"{manifests.path('v1', 'Pod', 'default', name)}/eviction", eviction)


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
