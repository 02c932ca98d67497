"""Runs a recipe on real Kueue and the real scheduler, with simulated machines."""

import asyncio
import contextlib
import json
import random
import re
import uuid
from collections import Counter, defaultdict

from backstop_core import names
from backstop_core.mirror import Mirror
from backstop_sandbox import manifests
from backstop_sandbox.kubelet import GPU
from backstop_sandbox.manifests import KUEUE
from backstop_sandbox.objects import job
from backstop_sandbox.observer import condition, job_name
from backstop_sandbox.waiting import WaitError
from tests.simulation import judging, oracle, simulated
from tests.simulation.oracle import Job, State
from tests.support.planner import specs
from tests.support.planner.build import snapshot_of, verdict
from tests.support.sandbox import volumes
from tests.support.sandbox.jobs import IGNORE_DISRUPTION, prioritised, restarting

PATIENCE = 90
REPLACE_WITHIN = 25
"""Longer than the Job controller waits after a second lost pod."""


class Run:
    def __init__(self, world, recipe):
        self.world, self.recipe, self.chance = world, recipe, random.Random(recipe.seed)
        self.orders, self.failed = {order.name: order for order in recipe.orders}, set()
        self.stopped_for, self.came_back = defaultdict(list), set()
        self.zones = {f"gpu-{number}": zone for number, zone in enumerate(recipe.zones)}
        self.storage = []
        self.observed = frozenset(f"gpu-{number}" for number in recipe.observed)
        self.parked, self.requeued, self.carriers, self.ever_requeued = set(), set(), set(), set()
        self.mirror = Mirror(world.kube, manifests.path(KUEUE, "Workload"), json.loads, self._changed)

    def _changed(self, old, new):
        """Notes for whom each job was evicted: Kueue says so in its message, and we in our annotation."""
        self.carriers |= self.world.seen.held().keys()
        if not (old and new and condition(new, "Evicted") and not condition(old, "Evicted")):
            return
        ours = json.loads(new["metadata"].get("annotations", {}).get(names.RECOVERY_ANNOTATION, "{}"))
        if ours and condition(new, "Evicted")["reason"] != "Preempted":
            (self.parked if ours.get("parkedFor") else self.requeued).add(job_name(new))
            self.ever_requeued |= set() if ours.get("parkedFor") else {new["spec"]["queueName"]}
        kueues = re.search(r"\(UID: ([\w-]+)", condition(new, "Evicted")["message"])
        if claimant := self.mirror.items.get(kueues[1] if kueues else ours.get("parkedFor")):
            self.stopped_for[job_name(claimant)].append(job_name(new))

    def state(self):
        seen, jobs = self.world.seen, []
        for workload in seen.workloads.items.values():
            if (order := self.orders.get(job_name(workload))) and condition(workload, "Admitted"):
                meta, nodes = workload["metadata"], seen.nodes_of(order.name)
                age, nodes = (meta["creationTimestamp"], meta["uid"]), (*nodes, *[""] * (order.pods - len(nodes)))
                jobs.append(Job(order.name, order.team, order.priority, age, order.size, nodes, order.rule))
        healthy = tuple(sorted(self.world.box.machines.keys() - self.failed))
        return State(
            {team.name: team for team in self.recipe.teams}, healthy, tuple(sorted(jobs)), self.zones, self.observed
        )

    def _placed(self):
        """Whether every admitted job has its pods, and no Pending one fits on a node."""
        state, seen = self.state(), self.world.seen
        exist = all(len(seen.pods(j.name, "Pending")) == j.nodes.count("") for j in state.jobs)
        only_those = len(self.world.box.pods.items) == sum(len(found.nodes) for found in state.jobs)
        return exist and only_those and all(all(j.nodes) or not oracle.open_nodes(state, j) for j in state.jobs)

    async def _at_rest(self):
        """The planner's model of Kueue only tells us here when to stop waiting. It judges nothing."""
        kinds = ("ResourceFlavor", "ClusterQueue", "LocalQueue", "Workload")
        items = [item for kind in kinds for item in (await self.world.kube.get(manifests.path(KUEUE, kind)))["items"]]
        snapshot = snapshot_of(items)
        workloads = snapshot.index.workloads.values()
        admitted = {w.owners[0].name for w in workloads if w.running}
        blocked = all(verdict(snapshot, w.ref.name).outcome == "blocked" for w in workloads if w.pending)
        return (
            blocked
            and len(workloads) == len(self.orders)
            and admitted == {j.name for j in self.state().jobs}
            and self._placed()
        )

    async def _submit(self, order):
        # A volume of an earlier cluster may still be on its way out.
        claim = f"{order.name}-{uuid.uuid4().hex[:8]}"
        if order.rule.nodes:
            self.storage += (made := specs.bound(claim, *(f"gpu-{number}" for number in order.rule.nodes)))
            await volumes.bind(self.world, *made)
        # A Pending pod may be bound to a node just as it fails, which costs a retry.
        item = job(order.name, order.team, order.pods, order.size, simulated.pod_fields(order, claim), backoffLimit=6)
        item["spec"]["template"]["metadata"] = {"labels": {"team": order.team}}
        if order.opts_in:
            restarting(item, "pod")["spec"]["podFailurePolicy"] = {"rules": [IGNORE_DISRUPTION]}
        await self.world.apply(prioritised(item, order.priority))

    async def fill(self):
        world, left = self.world, sum(team.quota for team in self.recipe.teams)
        settings = self.recipe.settings()
        settings["recovery"]["replaceWithin"] = f"{REPLACE_WITHIN}s"
        await world.start(*simulated.queues(self.recipe, preempting=False), nodes=self.recipe.nodes, settings=settings)
        for number, mode in self.recipe.mode_labels().items():
            await world.label(f"/api/v1/nodes/gpu-{number}", names.MODE_LABEL, mode)
        if self.recipe.teams[0].ignored == "Namespace":
            await world.label("/api/v1/namespaces/default", names.IGNORE_LABEL, "true")
        for name, zone in self.zones.items():
            await world.kube.patch(f"/api/v1/nodes/{name}", {"metadata": {"labels": {specs.ZONE: zone}}})
        for order in self.recipe.orders:
            await self._submit(order)
            if order.pods * order.size <= left:
                left -= order.pods * order.size
                await world.until(
                    order.name, lambda order=order: order.name in {found.name for found in self.state().jobs}
                )
                await world.until("its pods", self._placed)
        await world.apply(*simulated.queues(self.recipe))
        await world.until("Kueue to come to rest", self._at_rest, PATIENCE)

    async def _break(self, picked):
        world = self.world
        if len(picked) > 1:
            # So that it finds both faults at once, as the oracle does.
            await world.box.processes.stop("reconciler")
        for node, name in picked.items():
            machine = world.box.machines[node]
            held = next(held for pod, held in machine.kubelet.running.values() if job_name(pod) == name)
            await world.box.fail(node, machine.hardware.uuids.index(held[GPU][0]), 79)
        self.failed |= picked.keys()
        await world.until("the fences", lambda: world.seen.fenced() == self.failed)
        if len(picked) > 1:
            await world.box.start_reconciler()

    async def incident(self, faults):
        world, before = self.world, self.state()
        # The oracle knows no node that has lost a GPU and still takes pods, so observed nodes do not fail here.
        enforced = before._replace(healthy=tuple(name for name in before.healthy if name not in self.observed))
        failing = judging.pick_faults(enforced, faults, self.chance)
        picked = judging.acted_on(before, failing)
        self.parked.clear()
        self.requeued.clear()
        reservations, broken = len(world.seen.reservations), tuple(picked.values())
        self.stopped_for.clear()
        self.came_back.clear()
        evictions, old_pods = len(world.seen.evictions), {name: world.uids(name) for name in broken}
        await self._break(failing)
        before = before._replace(healthy=self.state().healthy)
        gangs = [found for found in before.jobs if found.name in broken and oracle.is_guaranteed(before, found)]

        async def over():
            now = self.state()
            self.came_back |= {found.name for found in now.jobs if set(found.nodes) <= set(now.healthy)}
            # A job whose pod was replaced may keep others on the node that failed.
            whole = (found.name for found in now.jobs if found.name in broken and all(found.nodes))
            self.came_back |= {name for name in whole if len(world.uids(name) - old_pods[name]) >= broken.count(name)}
            if any(world.recovery(name).get("replaces") and world.recovery(name)["phase"] != "done" for name in broken):
                return False
            waiting = [gang for gang in gangs if gang.name not in self.came_back]
            told = all(
                [
                    await world.events("WaitingForCapacity", g.name) or await world.events("Stranded", g.name)
                    for g in waiting
                ]
            )
            return told and not any(judging.has_room_now(gang, now) for gang in waiting) and await self._at_rest()

        # The judge says what is wrong if this times out.
        with contextlib.suppress(WaitError):
            await world.until("the recoveries to end", over, PATIENCE)
        since = world.seen.reservations[reservations:]
        last = max(
            (len(since) - since[::-1].index(g.name) if g.name in self.came_back else len(since) for g in gangs),
            default=0,
        )
        raced = any(name in self.orders and name not in {gang.name for gang in gangs} for name in since[:last])
        requeued = {name for name, _ in world.seen.evictions[evictions:]}
        parked = [found for found in before.jobs if found.name in self.parked]
        self.scope = judging.judge_scope(before, failing, self.requeued, parked, self.carriers, self.ever_requeued)
        more = {}, judging.opted_in(picked, self.orders), requeued
        return judging.Incident(before, broken, self.state(), self.stopped_for, self.came_back, *more), raced


async def run(world, recipe):
    """As `simulated.run`."""
    real, tally = Run(world, recipe), Counter()
    watching = asyncio.create_task(real.mirror.run())
    try:
        await real.fill()
        for faults in recipe.waves:
            incident, raced = await real.incident(faults)
            found = judging.judge(incident) + real.scope
            if found.keys() & set(judging.WRONG):
                print(f"seed {recipe.seed}: {incident}\n{await world.describe()}")
            tally += found
            tally["incidents in which the backlog got quota before a gang"] += raced
            if any(world.recovery(name).get("phase", "done") != "done" for name in real.orders):
                break
    finally:
        watching.cancel()
        for item in real.storage:
            await world.kube.request("DELETE", manifests.path_of(item))
    return +tally
