"""The model of placement against the real kube-scheduler, on generated cases.

Each case has nodes and labels of its own, so all run at once. BACKSTOP_CASES and BACKSTOP_SEED give more and others.
"""

import asyncio
import json
import os
import random
from collections import Counter

from backstop_core.mirror import Mirror
from backstop_reconciler.model import decode
from backstop_reconciler.model.index import Index
from backstop_reconciler.placement import fit
from backstop_reconciler.schedulers.kueue import decode as kueue
from backstop_sandbox import manifests
from backstop_sandbox.objects import pod_spec
from tests.support.planner.build import raw
from tests.support.planner.specs import HOST, REQUIRED, ZONE, bound, mounts, spread, term
from tests.support.sandbox import volumes

FIRST, CASES = int(os.environ.get("BACKSTOP_SEED", 0)), int(os.environ.get("BACKSTOP_CASES", 24))
BATCH = 25
SLOT, CLOSED, OTHER = "example.com/slot", "example.com/closed", "kube-public"
NO_KUBELET = [{"key": f"node.kubernetes.io/{name}", "operator": "Exists"} for name in ("not-ready", "unreachable")]


class Case:
    def __init__(self, seed):
        self.chance, self.name = random.Random(seed), f"case{seed}"
        self.keys = [f"{self.name}/host", f"{self.name}/zone"]
        self.nodes = [self._node(number) for number in range(self.chance.randint(3, 6))]
        self.residents = [self._resident(number) for number in range(self.chance.randint(0, 4))]
        self.count, self.labels = self.chance.randint(1, 5), self._labels("gang")
        self.storage, self.spec = [], self._spec(1)
        for kind in self.chance.sample(["near", "apart", "spread", "spread", "volume"], self.chance.choice([1, 1, 2])):
            self._add_rule(kind)

    def _node(self, number):
        name, chance = f"{self.name}-{number}", self.chance
        labels = {"case": self.name, HOST: name, self.keys[0]: name, "fast": chance.choice(["yes", "yes", "no"])}
        labels |= dict.fromkeys((self.keys[1], ZONE), chance.choice("aabbc")) if chance.random() < 0.9 else {}
        size = {"cpu": "8", "pods": "20", SLOT: str(chance.randint(0, 4))}
        taints = [{"key": CLOSED, "effect": "NoSchedule"}] * (chance.random() < 0.2)
        metadata, status = {"name": name, "labels": labels}, {"capacity": size, "allocatable": size}
        return {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": {"taints": taints}, "status": status}

    def _labels(self, app):
        return {"case": self.name, "app": app, "round": self.chance.choice("12")}

    def _spec(self, slots, **more):
        fields = {"nodeSelector": {"case": self.name}, "tolerations": NO_KUBELET, **more}
        return pod_spec(0, 0, extra={SLOT: slots}, **fields)

    def _term(self, spreads=False):
        chance = self.chance
        found = term(chance.choice(self.keys), {"case": self.name})
        apps = {"key": "app", "operator": chance.choice(["In"] * 4 + ["NotIn"])}
        found["labelSelector"]["matchExpressions"] = [
            apps | {"values": chance.choice([["gang"]] * 3 + [["db"], ["db", "gang"]])}
        ]
        extras = [{}, {}, {}, {"matchLabelKeys": ["round"]}]
        if not spreads:
            by_name = {"matchLabels": {"kubernetes.io/metadata.name": OTHER}}
            extras += [{"mismatchLabelKeys": ["round"]}, {"namespaces": [OTHER]}]
            extras += [{"namespaceSelector": {}}, {"namespaceSelector": by_name, "namespaces": ["default"]}]
        return found | chance.choice(extras)

    def _resident(self, number):
        chance = self.chance
        spec = self._spec(0, nodeName=chance.choice(self.nodes)["metadata"]["name"])
        if chance.random() < 0.3:
            spec["affinity"] = {"podAntiAffinity": {REQUIRED: [self._term()]}}
        labels, namespace = self._labels(chance.choice(["db", "db", "gang"])), chance.choice(["default"] * 3 + [OTHER])
        return pod(f"{self.name}-resident-{number}", labels, spec, namespace)

    def _add_rule(self, kind):
        chance, spec = self.chance, self.spec
        if kind == "spread":
            rule = self._term(spreads=True) | {
                "maxSkew": chance.choice([1, 1, 2]),
                "minDomains": chance.choice([1, 1, 3]),
            }
            rule |= {
                f"node{what}Policy": chance.choice(["Honor", "Ignore"])
                for what in chance.sample(["Taints", "Affinity"], chance.randint(0, 2))
            }
            others = [r for r in spec.get("topologySpreadConstraints", ()) if r["topologyKey"] != rule["topologyKey"]]
            spec |= spread(*others, rule)
            spec["nodeSelector"] |= chance.choice([{}, {"fast": "yes"}])
        elif kind == "volume":
            some = [node["metadata"]["name"] for node in chance.sample(self.nodes, chance.randint(0, 2))]
            zones = chance.choice([{}, {ZONE: "a"}, {"failure-domain.beta.kubernetes.io/zone": "b__c"}])
            self.storage = bound(self.name, *some, labels=zones)
            spec |= mounts(self.name)
        else:
            terms = [self._term() for _ in range(chance.choice([1, 1, 1, 2]))]
            spec.setdefault("affinity", {})["podAffinity" if kind == "near" else "podAntiAffinity"] = {REQUIRED: terms}

    def model(self, pods):
        """The room that these pods leave, and the gang as its template shows it."""
        index, fleet = Index(decode.pod(raw(item)) for item in pods), [decode.node(raw(node)) for node in self.nodes]
        if self.storage:
            index.surroundings.put_volume(None, decode.volume(raw(self.storage[0])))
            index.surroundings.put_claim(None, decode.claim(raw(self.storage[1])))
        pod_set = {"count": self.count, "template": {"metadata": {"labels": self.labels}, "spec": self.spec}}
        job = kueue.workload(
            raw({"metadata": {"name": "gang", "namespace": "default"}, "spec": {"podSets": [pod_set]}})
        )
        room = fit.Room([node for node in fleet if not node.taints], index, fleet=fleet)
        return room, room.resolve(fit.gang(job, [{}], {}))


def pod(name, labels, spec, namespace="default"):
    metadata = {"name": name, "namespace": namespace, "labels": labels}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


class Scheduler:
    def __init__(self, world):
        self.world, self.made, self._verdicts = world, [], {}
        self.mirror = Mirror(world.kube, "/api/v1/pods", json.loads, self._changed)

    def _changed(self, _, new):
        if new and (new["spec"].get("nodeName") or new["status"].get("conditions")):
            self._verdicts.setdefault(new["metadata"]["name"], new)

    async def create(self, item):
        meta = item["metadata"]
        path = manifests.path("v1", item["kind"], meta.get("namespace", ""))
        made = json.loads(await self.world.kube.request("POST", path, item))
        self.made.append(f"{path}/{meta['name']}")
        return made

    async def furnish(self, cases):
        """Each kind reaches the scheduler in order, so once a pod that needs the last of each is bound, it has all."""
        last = Case(f"-after-{cases[0].name}")
        node, name = last.nodes[0], last.name
        node["spec"]["taints"] = []
        stored = [case.storage for case in cases if case.storage]
        await asyncio.gather(*map(self._bind, stored), *(self.create(item) for case in cases for item in case.nodes))
        await self.create(node)
        await self._bind(bound(name))
        path = manifests.path_of(await self.create(pod(name, {}, last._spec(0, **mounts(name)))))

        async def is_bound():
            return (await self.world.kube.get(path))["spec"].get("nodeName")

        await self.world.until("the scheduler to see the nodes and volumes", is_bound)

    async def _bind(self, storage):
        await volumes.bind(self.world, *storage)
        self.made += map(manifests.path_of, storage)

    async def compare(self, case):
        """Offers the gang's pods one by one, until the scheduler refuses one."""
        pods, tally = [await self.create(resident) for resident in case.residents], Counter()
        room, shapes = case.model(pods)
        forecast = "sure" if room.fits(shapes, surely=True) else "possible" if room.fits(shapes) else "no"
        for number in range(case.count):
            room, [shape] = case.model(pods)
            allowed, name = set(room.open_to(shape)), f"{case.name}-gang-{number}"
            await self.create(pod(name, case.labels, case.spec))
            await self.world.until(f"a verdict on {name}", lambda name=name: name in self._verdicts)
            pods.append(self._verdicts[name])
            node = pods[-1]["spec"].get("nodeName")
            assert node in allowed if node else not allowed, (case.name, allowed, node, pods[-1]["status"], case.spec)
            tally["pods bound" if node else "pods refused"] += 1
            if not node:
                break
        outcome = f"{forecast} room, and the gang {'ran' if node else 'did not run'}"
        return tally + Counter([outcome, *[f"wrong: {case.name}"] * (forecast == ("no" if node else "sure"))])

    async def clear(self):
        made, self.made = self.made, []
        await asyncio.gather(*(self.world.kube.request("DELETE", path, {"gracePeriodSeconds": 0}) for path in made))


async def test_the_model_agrees_with_the_scheduler(world):
    await world.start(nodes=len(world.box.machines))
    scheduler, total = Scheduler(world), Counter()
    watching = asyncio.create_task(scheduler.mirror.run())
    try:
        for first in range(FIRST, FIRST + CASES, BATCH):
            cases = [Case(seed) for seed in range(first, min(first + BATCH, FIRST + CASES))]
            await scheduler.furnish(cases)
            total += sum(await asyncio.gather(*map(scheduler.compare, cases)), Counter())
            await scheduler.clear()
    finally:
        watching.cancel()
        await scheduler.clear()
    print(*sorted(total.items()), sep="\n")
    assert [key for key in total if key.startswith("wrong")] == []
    assert min(total["sure room, and the gang ran"], total["no room, and the gang did not run"]) >= CASES // 6
