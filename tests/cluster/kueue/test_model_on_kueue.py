"""Random cohorts, each with one claimant: the model must say what the real Kueue then does."""

import asyncio
import contextlib
import os
import random
from collections import Counter

import pytest

from backstop_sandbox import manifests
from backstop_sandbox.manifests import KUEUE
from backstop_sandbox.objects import flavor, group, kueue_object, pod_spec
from backstop_sandbox.observer import condition
from backstop_sandbox.waiting import WaitError
from tests.support.planner.build import GPU, snapshot_of, verdict

SEED = int(os.environ.get("BACKSTOP_SEED", "2025"))
COHORTS = 20
FILLERS = 7
FAIR = {"fairSharing": {"preemptionStrategies": ["LessThanOrEqualToFinalShare", "LessThanInitialShare"]}}


class Case:
    def __init__(self, name, chance):
        self.name, self.chance = name, chance
        self.flavors = chance.choice([["gpu"], ["gpu"], ["gpu", "other"]])
        teams = [f"{name}-team{index}" for index in range(chance.choice([0, 1, 2]))]
        self.cohorts = [kueue_object("Cohort", team, {"parentName": name, **self._quotas()}) for team in teams]
        self.queues = [
            kueue_object(
                "ClusterQueue",
                f"{name}-q{index}",
                {"cohortName": chance.choice([name, *teams]), "namespaceSelector": {}, **self._quotas()},
            )
            for index in range(3)
        ]
        self.locals = [
            kueue_object("LocalQueue", queue, {"clusterQueue": queue}, "default")
            for queue in (item["metadata"]["name"] for item in self.queues)
        ]
        self.fillers = [self._workload(f"w{index}", chance.randrange(3), (1, 2, 4)) for index in range(FILLERS)]
        self.claimant = self._workload("claimant", 0, (2, 4))

    def _quotas(self):
        def quota(sizes):
            nominal = self.chance.choice(sizes)
            limits = {"lendingLimit": nominal // 2, "borrowingLimit": 4}
            return {"nominalQuota": nominal} | {k: v for k, v in limits.items() if self.chance.random() < 0.15}

        groups = [group({"cpu": quota((0, 4, 16, 16)), GPU: quota((0, 2, 4, 4))}, name) for name in self.flavors]
        return {"resourceGroups": [{**groups[0], "flavors": [found["flavors"][0] for found in groups]}]}

    def _workload(self, suffix, queue, sizes):
        pod = pod_spec(self.chance.choice(sizes), self.chance.choice((1, 2)))
        spec = {"queueName": f"{self.name}-q{queue}", "priority": self.chance.randrange(3)}
        spec["podSets"] = [{"name": "main", "count": 1, "template": {"spec": pod}}]
        return kueue_object("Workload", f"{self.name}-{suffix}", spec, "default")

    def armed(self):
        """The claimant's queue, now with policies. Until then nothing may preempt."""
        choose, queue = self.chance.choice, self.queues[0]
        reclaim = choose(["Any", "Any", "LowerPriority", "Never"])
        borrow = "Never" if reclaim == "Never" else choose(["Never", "LowerPriority"])
        within = choose(["Never", "Never", "LowerPriority"])
        policy = {
            "reclaimWithinCohort": reclaim,
            "withinClusterQueue": within,
            "borrowWithinCohort": {"policy": borrow},
        }
        fungibility = {"whenCanPreempt": choose(["TryNextFlavor", "MayStopSearch"])}
        return {**queue, "spec": {**queue["spec"], "preemption": policy, "flavorFungibility": fungibility}}


async def everything(world):
    kinds = ("ResourceFlavor", "Cohort", "ClusterQueue", "LocalQueue", "Workload")
    return [item for kind in kinds for item in (await world.kube.get(manifests.path(KUEUE, kind)))["items"]]


def outcome(workload):
    found = next((c for c in workload.get("status", {}).get("conditions", ()) if c["type"] == "QuotaReserved"), None)
    if not found:
        return None
    return "fits" if found["status"] == "True" else "reclaims" if "preemption of" in found["message"] else "blocked"


@pytest.mark.parametrize("kueue", [{}, FAIR], ids=["classical", "fair sharing"])
async def test_fresh_random_cohorts(world, kueue):
    # With this gate on, Kueue writes no verdict on a Workload that is like one that it has refused.
    await world.start(flavor("other"), kueue={**kueue, "featureGates": {"SchedulingEquivalenceHashing": False}})
    chance = random.Random(f"{SEED} {kueue}")
    cases = [Case(f"c{index}", chance) for index in range(COHORTS)]

    async def apply(parts):
        await asyncio.gather(*(manifests.apply(world.kube, *parts(case)) for case in cases))

    async def settled():
        queues = (await world.kube.get(manifests.path(KUEUE, "ClusterQueue")))["items"]
        if not all(
            (c := condition(q, "Active")) and c["observedGeneration"] == q["metadata"]["generation"] for q in queues
        ):
            return False
        return sum(queue["status"]["admittedWorkloads"] for queue in queues) == len(workloads)

    async def fill(fillers):
        """One Workload for each cohort: two at once would race for its quota, and the seed would not fix the case."""
        names = [filler["metadata"]["name"] for filler in fillers]
        await asyncio.gather(*(manifests.apply(world.kube, filler) for filler in fillers))
        await world.until("verdicts", lambda: all(outcome(world.seen.workload(name) or {}) for name in names))
        refused = [workload for workload in workloads.values() if outcome(workload) != "fits"]
        await asyncio.gather(*(world.kube.request("DELETE", manifests.path_of(workload)) for workload in refused))
        await world.until("the refused to go", lambda: all(outcome(found) == "fits" for found in workloads.values()))

    workloads = world.seen.workloads.items
    await apply(lambda case: [*case.cohorts, *case.queues, *case.locals])
    await world.until("the queues", settled)
    for index in range(FILLERS):
        await fill([case.fillers[index] for case in cases])
    await apply(lambda case: [case.armed()])
    await world.until("Kueue to settle", settled)
    snapshot = snapshot_of([*await everything(world), *(case.claimant for case in cases)])
    verdicts = {case.name: verdict(snapshot, f"{case.name}-claimant") for case in cases}
    forecast = {name: (found.outcome, sorted(w.ref.name for w in found.victims)) for name, found in verdicts.items()}

    await apply(lambda case: [case.claimant])

    def real():
        return {
            name: (
                outcome(world.seen.workload(f"{name}-claimant") or {}),
                [victim for victim in world.evicted("Preempted") if victim.startswith(f"{name}-")],
            )
            for name in forecast
        }

    # With several flavors, Kueue's first word may not be its last.
    with contextlib.suppress(WaitError):
        await world.until("the forecast verdicts", lambda: real() == forecast, 20)
    assert real() == forecast
    assert min(Counter(found.outcome for found in verdicts.values())[kind] for kind in ("reclaims", "blocked")) >= 2
