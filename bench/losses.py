"""What users lose, with a real trainer: GPU-seconds from the trouble until it is past the step at which it had been."""

import asyncio
import itertools
import json
import math
import statistics
import time
from collections import defaultdict
from typing import NamedTuple

from backstop_core import names
from backstop_sandbox import manifests, tools, waiting
from backstop_sandbox.kubelet import GPU
from backstop_sandbox.objects import flavor, group, job, queue
from backstop_sandbox.observer import job_name
from bench.common import Row, at_most, rounded, world_for
from bench.pools import HOSTS
from tests.support.sandbox.trainer import STEP_SECONDS, Trainer

XID, WITHHELD, DEAD, STUCK = "an Xid", "a withheld GPU", "a dead node", "a pod that cannot end"
DRAIN, UPGRADE = "a drain", "an upgrade of all its nodes"
TROUBLES = (XID, WITHHELD, DEAD, STUCK, DRAIN, UPGRADE)
OURS, STOCK = "ours", "best stock"
GOAL = 0.5
GRACE, GANG_GPUS = 30, 16
SAVE_EVERY, TROUBLE_AT = 100, 50
"""Steps. The trouble comes halfway between two checkpoints."""
NEVER_SECONDS, STAGGER_SECONDS = 240, 25
LIVENESS_SECONDS = 60
"""The stock job has a liveness probe on its progress. It is given the patience that `withdrawnFor` has."""
PODS_READY = {"timeout": "5m", "recoveryTimeout": "5s", "requeuingStrategy": {"backoffBaseSeconds": 1}}
STOCK_KUEUE = {"waitForPodsReady": {**PODS_READY, "blockAdmission": False}}
AT_ONCE = [
    {"key": f"node.kubernetes.io/{state}", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 0}
    for state in ("not-ready", "unreachable")
]


class Loss(NamedTuple):
    gang: float
    """Infinite if it did not come back."""
    borrowers: float
    steps: int
    retries: int


class Trial:
    """A cohort of its own, with no GPU free: the trainer on two nodes, two borrowers of a node each, and a backlog."""

    def __init__(self, world, name, side, trouble):
        self.world, self.name, self.side, self.trouble = world, name, side, trouble
        self.nodes = [f"{name}-{index}" for index in range(4)]
        self.borrowers, self.backlog = [f"{name}-b1", f"{name}-b2"], {f"{name}-w{gpus}": gpus for gpus in (8, 4, 1)}
        self.trainer = Trainer(world, f"{name}gang", f"{name}-own", f"--save-every={SAVE_EVERY}", grace=GRACE)

    async def run(self):
        await self._fill()
        await self.trainer.reaches(TROUBLE_AT)
        world, stopped = self.world, {}
        borrowing = {pod["metadata"]["uid"] for name in self.borrowers for pod in world.seen.pods(name)}

        def is_over():
            running = {pod["metadata"]["uid"] for pod in world.seen.pods()}
            stopped.update(dict.fromkeys(borrowing - running - stopped.keys(), time.time()))
            return self.trainer.has_caught_up()

        acting = asyncio.create_task(self._cause_trouble())
        try:
            await waiting.until("the trainer", is_over, NEVER_SECONDS, every=0.2)
            loss = await self._loss(stopped.values())
        except waiting.WaitError:
            loss = Loss(math.inf, math.inf, 0, 0)
        acting.cancel()
        await self._remove()
        return loss

    async def _loss(self, stops):
        """A job that works on after the trouble, as it does before a planned move, loses nothing meanwhile."""
        *earlier, last = ([line for line in run if line.what != "saved"] for run in self.trainer.runs())
        had = max((line for run in earlier for line in run), key=lambda line: (line.step, -line.at))
        back = next(line.at for line in last if line.step > had.step) - STEP_SECONDS
        lost_by_borrowers = sum(8 * (back - at) for at in stops)
        return Loss(
            GANG_GPUS * (back - had.at), lost_by_borrowers, had.step - last[0].step, await self.trainer.retries()
        )

    async def _fill(self):
        world, name, is_stock = self.world, self.name, self.side == STOCK
        await world.box.add_machines(dict.fromkeys(self.nodes, 8), agents=False)
        for node in self.nodes:
            await self._patch(node, {"metadata": {"labels": {"pool": name, names.IGNORE_LABEL: str(is_stock).lower()}}})
        await world.apply(flavor(name, nodeLabels={"pool": name}, **({"topologyName": "hosts"} if is_stock else {})))
        for suffix, gpus, reclaim in (("own", 32, "Any"), ("lend", 0, "Never")):
            quotas = [group({"cpu": 256, GPU: gpus}, name)]
            await world.apply(*queue(f"{name}-{suffix}", 0, cohort=name, reclaim=reclaim, resourceGroups=quotas))
        if is_stock:
            self.trainer.job["spec"]["template"]["spec"]["tolerations"] = AT_ONCE
        await world.run(self.trainer.job)
        # The first pod hosts the store at which the ranks meet. On loopback its successor would need the same port.
        pods = sorted(world.seen.pods(self.trainer.name), key=lambda pod: pod["metadata"]["name"])
        self.other, self.node = (pod["spec"]["nodeName"] for pod in pods)
        if not is_stock:
            await world.box.start_agent(self.node)
        await world.run(*(job(borrower, f"{name}-lend", pod={"grace": GRACE}) for borrower in self.borrowers))
        await world.apply(*(job(w, f"{name}-lend", gpus=n, pod={"grace": GRACE}) for w, n in self.backlog.items()))

    async def _cause_trouble(self):
        world, due = self.world, [self.node, self.other] if self.trouble == UPGRADE else [self.node]
        if self.trouble not in (DRAIN, UPGRADE):
            how = {WITHHELD: "withdraw", DEAD: "die"}.get(self.trouble, "xid")
            await world.box.fail(self.node, how=how, unkillable=self.trouble == STUCK)
        elif self.side == OURS:
            await world.maintain(*due)
        if self.side == OURS or self.trouble == DEAD:
            return
        if self.trouble == WITHHELD:
            await asyncio.sleep(LIVENESS_SECONDS)
            kubelet = world.box.machines[self.node].kubelet
            for pod in world.seen.pods(self.trainer.name):
                if pod["spec"]["nodeName"] == self.node:
                    # The probe is tuned to kill at once, with a grace period of its own.
                    await kubelet.end(pod["metadata"]["uid"], 137)
            return
        taints = {"spec": {"taints": [{"key": "bench", "effect": "NoExecute"}]}}
        await asyncio.gather(*(self._patch(node, taints) for node in due))

    async def _patch(self, node, patch):
        await self.world.kube.patch(f"/api/v1/nodes/{node}", patch)

    async def _remove(self):
        world, jobs = self.world, [*self.backlog, *self.borrowers, self.trainer.name]
        for name in jobs:
            await world.delete(name)

        async def gone():
            theirs = {"labelSelector": f"job-name in ({','.join(jobs)})"}
            path = manifests.path("v1", "Pod", "default")
            await world.kube.request("DELETE", path, {"gracePeriodSeconds": 0}, query=theirs)
            return not any(job_name(pod) in jobs for pod in world.box.pods.items.values())

        await world.until("empty nodes", gone)
        for node in self.nodes:
            await world.scale_down(node)


async def measure(side, troubles, trials):
    """The trials mostly wait, so they overlap. They start in turn, so that their work seldom does."""
    # So many failures in so small a cluster would open the breaker.
    settings = json.dumps({"breaker": {"nodes": 1000}, "recovery": {"schedulerLag": "0s"}})
    kueue, found = STOCK_KUEUE if side == STOCK else {}, defaultdict(list)
    async with world_for(f"losses-{side.split()[-1]}", settings, kueue, await tools.pytorch()) as world:
        await world.apply(HOSTS)

        async def later(number, trouble):
            await asyncio.sleep(STAGGER_SECONDS * number)
            found[trouble].append(await Trial(world, f"p{number}", side, trouble).run())

        await asyncio.gather(*itertools.starmap(later, enumerate(troubles * trials)))
    return found


def _spread(values):
    if statistics.median(values) == math.inf:
        return "never recovers"
    return f"{rounded(statistics.median(values)):g} ({rounded(min(values)):g} to {rounded(max(values)):g})"


async def run(options):
    trials = 1 if options.smoke else 3
    found = {side: await measure(side, TROUBLES, trials) for side in (OURS, STOCK)}
    for trouble in TROUBLES:
        for side, by_trouble in found.items():
            name, losses = f"{trouble}, {side}", by_trouble[trouble]
            yield Row(f"{name}: lost by the gang", _spread([loss.gang for loss in losses]), "GPU-s")
            yield Row(f"{name}: lost by borrowers", _spread([loss.borrowers for loss in losses]), "GPU-s")
            yield Row(f"{name}: steps done twice", max(loss.steps for loss in losses), "at most")
            yield Row(f"{name}: retries spent", max(loss.retries for loss in losses), "at most")
        ours, stock = (statistics.median(loss.gang for loss in found[side][trouble]) for side in (OURS, STOCK))
        if stock < math.inf:
            yield at_most(f"{trouble}: our loss over stock's", ours / stock, "times", GOAL)
