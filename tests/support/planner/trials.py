"""Seeded random clusters, each with a fault, which are stepped until they settle."""

import random
from collections import Counter

from backstop_reconciler.model import actions
from backstop_sandbox.objects import queue
from tests.support.planner.build import GPU, Cluster, verdict


def gpus(workload):
    return workload.pod_sets[0].requests[GPU] * workload.pod_sets[0].count


class Trial:
    """Random queues, full nodes, a backlog, and failures that come while recoveries run."""

    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        nodes = chance.randint(3, 7)
        first = 4 * chance.randint(1, 2 * nodes)
        self.nominal = {"a": first, "b": max(0, 8 * nodes - first + chance.choice([0, 0, 0, -8, 8])), "c": 0}
        self.policy = {name: chance.choice(["Any", "Any", "Any", "LowerPriority", "Never"]) for name in self.nominal}
        cpu = {"a": chance.choice([0, 256, 256]), "b": 256, "c": 256}
        items = [
            item for name, n in self.nominal.items() for item in queue(name, n, cpu[name], reclaim=self.policy[name])
        ]
        self.cluster = Cluster(*items, nodes=nodes, breaker={"nodes": 99})
        self.flaws, self.broken, self.seen = {}, set(), Counter()
        for index in range(60):
            self._submit(f"w{index}", backlog=index >= 57)

    def _submit(self, name, backlog):
        chance, cluster = self.chance, self.cluster
        size, count = chance.choice([(8, 1), (8, 2), (4, 1), (4, 2), (2, 1), (2, 1)])
        on, flaw = self.seats(size, count), chance.choice(["bare", "ignored", *[""] * 10])
        used = sum(gpus(w) for w in cluster.workloads.values() if w.queue)
        if backlog or (on and used + size * count <= sum(self.nominal.values())):
            options = {"priority": chance.randint(0, 2), "age": chance.randint(10, 999), "ignored": flaw == "ignored"}
            cluster.job(
                name,
                chance.choice("aabcc"),
                count if backlog else on,
                size,
                kind=None if flaw == "bare" else "Job",
                **options,
            )
            if backlog and chance.random() < 0.3:
                cluster.edit(name, active=False, deactivated_by_others=True)
                flaw = "inactive"
            self.flaws[name] = flaw

    def free(self, without=()):
        room = {name: 8 for name, node in self.cluster.nodes.items() if not node.fenced}
        for pod in self.cluster.pods.values():
            if pod.node in room and pod.workload not in without:
                room[pod.node] -= pod.requests[GPU]
        return room

    def seats(self, size, count, without=()):
        found = [name for name, left in self.free(without).items() for _ in range(left // size)]
        return self.chance.sample(found, count) if len(found) >= count else None

    def fail(self):
        pods = [pod for pod in self.cluster.pods.values() if pod.node in self.free()]
        if pods:
            pod = self.chance.choice(pods)
            self.cluster.fail(pod.node, pod.name)
            self.broken.add(pod.workload)

    def guaranteed(self, name):
        mine, room = self.cluster.workloads[name], self.nominal[self.cluster.workloads[name].local_queue]
        peers = [w for w in self.cluster.workloads.values() if w.local_queue == mine.local_queue and not w.hold]
        for peer in sorted((w for w in peers if w.running or w.phase in ("requeuing", "queued")), key=lambda w: w.rank):
            if peer is mine:
                return gpus(peer) <= room
            room -= gpus(peer) if gpus(peer) <= room else 0
        raise AssertionError(name)

    def step(self):
        cluster = self.cluster
        cluster.now += 1
        plan = cluster.plan()
        self.uses = Counter()
        for workload in cluster.workloads.values():
            self.uses[workload.local_queue] += gpus(workload) if workload.running and not workload.hold else 0
        for action in plan.actions:
            self.check(action)
        for action in plan.actions:
            cluster.apply(action)
        for action in plan.actions:
            self.check_outcome(action)
        again = cluster.plan().actions
        assert all(isinstance(action, actions.Evict) for action in again), "planning again adds something"

    def check(self, action):
        cluster = self.cluster
        if isinstance(action, actions.Delete):
            assert cluster.workloads[action.target.uid].hold, "7: only our own objects go"
        if not isinstance(action, actions.Advance):
            return
        workload = action.workload
        flaw, is_borrower = self.flaws[workload.uid], action.recovery.parked_for or action.recovery.was_parked_for
        assert flaw != "inactive", "7: it is not ours to touch"
        assert is_borrower or not flaw, "4: it would not survive, or has opted out"
        if flaw == "bare" and action.active is False:
            assert "last resort" in action.notices[0].message, "4: its Event does not say so"
        if action.active:
            assert workload.phase in ("requeuing", "parked"), "7: we did not deactivate it"
        elif action.active is False and action.recovery.phase == "parked":
            claimant = cluster.workloads[action.recovery.parked_for]
            policy = self.policy[claimant.local_queue]
            assert policy == "Any" or (policy == "LowerPriority" and workload.priority < claimant.priority), "2"
            assert claimant.local_queue != workload.local_queue, "2"
            uses = self.uses[workload.local_queue]
            assert uses > self.nominal[workload.local_queue], "2: its queue does not borrow"
            self.uses[workload.local_queue] = uses - gpus(workload)
            assert self.guaranteed(claimant.uid), "2: parked for a borrower"
            self.seen["parked"] += 1
        elif action.disrupts:
            stranded = any(not pod.node for pod in cluster.pods.values() if pod.workload == workload.uid)
            assert workload.uid in self.broken or stranded, "2: a healthy job"

    def check_outcome(self, action):
        if not isinstance(action, actions.Advance) or not action.disrupts:
            return
        cluster = self.cluster
        leaving = {name for name, w in cluster.workloads.items() if not w.running or w.awaits_eviction}
        if action.recovery.phase == "parked":
            gang = cluster.workloads[action.recovery.parked_for].pod_sets[0]
            # Recoveries ahead of it may have Kueue preempt others, which only adds room.
            alone = sum(w.phase in ("requeuing", "queued") for w in cluster.workloads.values()) == 1
            assert not alone or self.seats(gang.requests[GPU], gang.count, leaving), "3: parked in vain"
        elif self.guaranteed(action.workload.uid):
            fenced = [name for name, node in cluster.nodes.items() if node.fenced]
            staying = sum(
                p.requests[GPU] for p in cluster.pods.values() if p.node in fenced and p.workload not in leaving
            )
            lost = 8 * len(fenced) - staying
            unplaced = sum(p.requests[GPU] for p in cluster.pods.values() if not p.node and p.workload not in leaving)
            needed = min(lost, max(0, sum(self.nominal.values()) - unplaced - (8 * len(cluster.nodes) - lost)))
            assert fenced, "1: requeued before the fence"
            assert sum(cluster.held.values()) >= needed, "1: requeued before the hold"
            self.seen["requeued"] += 1

    def kueue(self):
        """Evicts the inactive, then gives each recovering job its turn, by the model that real Kueue checks."""
        cluster = self.cluster
        cluster.evict_stopped()
        queued = [w for w in cluster.workloads.values() if w.pending and w.phase == "queued"]
        for workload in sorted(queued, key=lambda w: (not self.guaranteed(w.uid), w.rank)):
            found = verdict(cluster.take(), workload.uid)
            if found.outcome == "blocked":
                continue
            for victim in found.victims:
                assert not victim.hold, "3: a hold was preempted"
                cluster.evict(victim.uid)
            gang = workload.pod_sets[0]
            on = self.seats(gang.requests[GPU], gang.count)
            assert on or not found.victims or len(queued) > 1, "3: Kueue preempted in vain"
            self.seen["preempted"] += len(found.victims)
            cluster.admit(workload.uid, on or [""] * gang.count)
