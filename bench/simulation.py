"""400 simulated nodes under each set-up. Ours runs the real planner; Kueue is the planner's model of it."""

import random
from collections import Counter

from backstop_reconciler.model import actions
from backstop_reconciler.schedulers.kueue import projection
from backstop_reconciler.schedulers.kueue.quota import scheduling
from backstop_reconciler.schedulers.kueue.view import View
from backstop_sandbox.objects import queue
from tests.support.planner.build import GPU, Cluster

NODES, OWNERS = 400, 4
GUARANTEED = {(8, 8): 2, (4, 8): 4, (2, 8): 8, (1, 8): 14, (1, 4): 8, (1, 2): 16}
"""For each owner, by pods and GPUs a pod: 560 of its 800 GPUs."""
BORROWING = {(1, 8): 60, (1, 4): 60, (1, 2): 120}
QUEUES = [item for i in range(OWNERS) for item in queue(f"own{i}", 800, 9999)] + queue("lend", 0, 9999, reclaim="Never")
MAX_TURNS = 20


def size(workload):
    return workload.pod_sets[0].requests[GPU]


def gpus(workload):
    return size(workload) * workload.pod_sets[0].count


class Stock:
    """Nothing reacts. A job hangs until its node is repaired."""

    def __init__(self, seed):
        self.chance, self.cluster, self.tally = random.Random(seed), Cluster(*QUEUES, nodes=NODES), Counter()
        self.down, self.hung, self.evicted, self.paid_for = Counter(), {}, set(), Counter()
        self.free = dict.fromkeys(self.cluster.nodes, 8)
        mix = [(f"own{i}", *shape) for i in range(OWNERS) for shape, n in GUARANTEED.items() for _ in range(n)]
        mix += [("lend", *shape) for shape, n in BORROWING.items() for _ in range(n)]
        self.chance.shuffle(mix)
        for index, (name, pods, each) in enumerate(sorted(mix, key=lambda entry: -entry[2])):
            on = [self._seat(each) for _ in range(pods)]
            self.cluster.job(f"j{index}", name, on, each, age=self.chance.randrange(1, 99999))

    def _seat(self, each):
        """The scheduler packs: the fullest open node with room, or none."""
        found = min(
            (n for n, left in self.free.items() if left >= each and self._is_open(n)), key=self.free.get, default=""
        )
        if found:
            self.free[found] -= each
        return found

    def _is_open(self, node):
        return True

    def pods(self, name):
        return list(self.cluster.take().index.pods_of[name])

    def works(self, workload):
        return (
            workload.running
            and workload.uid not in self.hung
            and all(pod.node for pod in self.cluster.index.pods_of[workload.uid])
        )

    def idle_gpus(self):
        """Of guaranteed jobs that do not work, and of evicted borrowers that do not yet work again."""
        self.cluster.index.settle()
        idle = [w for w in self.cluster.workloads.values() if not w.hold and not self.works(w)]
        self.evicted &= {w.uid for w in idle}
        return sum(gpus(w) for w in idle if w.local_queue != "lend"), sum(
            gpus(w) for w in idle if w.uid in self.evicted
        )

    def fail(self, node):
        self.down[node] += 1
        here = sorted(self.cluster.take().index.pods_on[node], key=lambda pod: pod.name)
        slots = [pod for pod in here for _ in range(pod.requests[GPU])]
        victim = slots[at] if (at := self.chance.randrange(8)) < len(slots) else None
        if victim:
            self.hung[victim.workload] = node
        self.react(node, victim, here)

    def react(self, node, victim, here):
        pass

    def repair(self, node):
        self.down[node] -= 1
        if not self.down[node]:
            self.cluster.repair(node)
            self.hung = {name: where for name, where in self.hung.items() if where != node}

    def settle(self):
        pass


class Requeue(Stock):
    """The node is tainted and the job requeued. Kueue counts quota alone."""

    def _is_open(self, node):
        return not self.down[node]

    def react(self, node, victim, here):
        if victim:
            self.stop(victim.workload)

    def stop(self, name, for_whom=None):
        for pod in self.pods(name):
            if pod.node:
                self.free[pod.node] += pod.requests[GPU]
        self.hung.pop(name, None)
        self.cluster.evict(name)
        workload = self.cluster.workloads[name]
        if workload.local_queue != "lend":
            self.tally["guaranteed restarts"] += 1
            self.tally["restarted GPUs"] += gpus(workload)
        elif for_whom:
            self.evicted.add(name)
            self.paid_for[for_whom] += 1
            self.tally["borrowers evicted"] += 1
            self.tally["their GPUs"] += gpus(workload)
        else:
            self.tally["borrowers stopped on the failed node"] += 1

    def settle(self):
        self.turn()
        self.judge()

    def judge(self):
        self.cluster.index.settle()
        self.tally["in vain"] += sum(
            n for name, n in self.paid_for.items() if not self.works(self.cluster.workloads[name])
        )
        self.paid_for.clear()

    def turn(self, backlog=True):
        cluster, refused = self.cluster, set()
        self.bind()
        for workload in sorted(
            (w for w in cluster.workloads.values() if w.pending), key=lambda w: (w.local_queue == "lend", w.rank)
        ):
            if (workload.local_queue, gpus(workload)) in refused or (workload.local_queue == "lend" and not backlog):
                continue
            if (victims := self.victims_for(workload)) is None:
                refused.add((workload.local_queue, gpus(workload)))
                continue
            for victim in victims:
                self.stop(victim.uid, workload.uid)
            self.bind()
            cluster.admit(workload.uid, [self._seat(size(workload)) for _ in range(workload.pod_sets[0].count)])

    def bind(self):
        for pod in list(self.cluster.take().index.pods_on[""]):
            if node := self._seat(pod.requests[GPU]):
                self.cluster.edit_pod(pod.name, node=node, bound_at=self.cluster.now, unschedulable_since=None)

    def victims_for(self, workload):
        """None if Kueue leaves it waiting."""
        view = View(self.cluster.take(), self.cluster.settings, self.cluster.now)
        ledger = projection.ledger(view, {}, holds=view.holds)
        verdict = scheduling.forecast(ledger, workload, view.queue_of(workload), view.flavors)
        return None if verdict.outcome == "blocked" else verdict.victims


class Topology(Requeue):
    """NoExecute ends every job on the node. Kueue sees nodes, and preempts the newest borrowers that make room."""

    def react(self, node, victim, here):
        for name in dict.fromkeys(pod.workload for pod in here):
            self.tally["retries"] += 1
            self.stop(name)

    def victims_for(self, workload):
        index, chosen = self.cluster.take().index, []
        free = {node: left for node, left in self.free.items() if self._is_open(node)}

        def fits():
            return sum(left // size(workload) for left in free.values()) >= workload.pod_sets[0].count

        def release(borrower, sign):
            for pod in index.pods_of[borrower.uid]:
                free[pod.node] += sign * pod.requests[GPU]

        candidates = iter(index.queue_members["lend"].members if workload.local_queue != "lend" else ())
        while not fits():
            if not (borrower := next(candidates, None)):
                return None
            release(borrower, 1)
            chosen.append(borrower)
        for borrower in chosen[-2::-1]:
            release(borrower, -1)
            chosen.remove(borrower) if fits() else release(borrower, 1)
        return chosen


class Ours(Requeue):
    def __init__(self, seed):
        super().__init__(seed)
        self.samples = []
        """Each time that Kueue was to preempt: those with quota, the claimant and the victims."""

    def react(self, node, victim, here):
        self.cluster.fail(node, *([victim.name] if victim else []))

    def victims_for(self, workload):
        if victims := super().victims_for(workload):
            self.samples.append(([w for w in self.cluster.workloads.values() if w.queue], workload, victims))
        return victims

    def settle(self):
        cluster = self.cluster
        for _ in range(MAX_TURNS):
            was_open = cluster.state.breaker_from is not None
            plan = cluster.step(0.25)
            cluster.notices.clear()
            self.tally["breaker trips"] += not was_open and cluster.state.breaker_from is not None
            for action in plan.actions:
                if isinstance(action, actions.Advance) and action.active is False and action.workload.queue:
                    self.tally["parked"] += bool(action.recovery.parked_for)
                    self.stop(action.workload.uid, action.recovery.parked_for)
                elif isinstance(action, actions.Evict):
                    self.stop(action.workload.uid)
            # Kueue wakes the backlog a second after quota is freed, and by then the job has competed for it.
            self.turn(backlog=not plan.actions)
            if not plan.actions:
                if not self.idle_gpus()[0]:
                    break
                cluster.now += cluster.settings.recovery.stranded_for
        self.judge()
