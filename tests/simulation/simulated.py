"""Runs a recipe through the pure planner. Kueue is the planner's model of it, and the scheduler spreads pods."""

import dataclasses
import random
from collections import Counter, defaultdict

from backstop_core import names
from backstop_reconciler.model import actions, decode
from backstop_reconciler.model.kubernetes import PodLossPolicy
from backstop_reconciler.model.labels import Labels
from backstop_reconciler.schedulers.kueue import projection
from backstop_reconciler.schedulers.kueue.quota import scheduling
from backstop_reconciler.schedulers.kueue.view import View
from backstop_sandbox.objects import queue
from tests.simulation import judging, oracle
from tests.simulation.oracle import Job, State
from tests.support.objects import ignored
from tests.support.planner import specs
from tests.support.planner.build import GPU, Cluster, raw

TURNS, ADMISSIONS = 30, 100
PAUSE = 6
"""Seconds between turns: more than `strandedFor`, so that a wrong forecast is noticed."""


def queues(recipe, preempting=True):
    for team in recipe.teams:
        policy = {"reclaimWithinCohort": team.reclaim, "withinClusterQueue": team.within} if preempting else {}
        for item in queue(team.name, team.quota, cpu=team.cpu, preemption=policy):
            yield ignored(item) if item["kind"] == team.ignored else item


def pod_fields(order, claim):
    """Its rule, in a pod's spec. Only the Job controller adds the label that most of them select on."""
    rule, own = order.rule, {"batch.kubernetes.io/job-name": order.name}
    term = specs.term(specs.HOST if rule.by == "host" else specs.ZONE, {"team": rule.team} if rule.team else own)
    return {
        "": {},
        "apart": specs.apart(term),
        "shun": specs.apart(term),
        "near": specs.near(term),
        "spread": specs.spread(term),
        "spread over healthy nodes": specs.spread(term | {"nodeTaintsPolicy": "Honor"}),
        "volume": specs.mounts(claim),
    }[rule.kind]


class Simulation:
    make_cluster = Cluster

    def __init__(self, recipe):
        self.recipe, self.chance = recipe, random.Random(recipe.seed)
        self.cluster = self.make_cluster(*queues(recipe), nodes=recipe.nodes, **recipe.settings())
        self.observed = frozenset(f"n{number}" for number in recipe.observed)
        for number, mode in recipe.mode_labels().items():
            self.cluster.node(f"n{number}", labels={**self.cluster.nodes[f"n{number}"].labels, names.MODE_LABEL: mode})
        if recipe.teams[0].ignored == "Namespace":
            self.cluster.index.surroundings.namespaces = {"default": {names.IGNORE_LABEL: "true"}}
        self.parked, self.requeued, self.carriers, self.ever_requeued = [], set(), set(), set()
        self.stopped_for, self.stopped_in, self.placed = defaultdict(list), {}, set()
        self.admitted = set()
        self.orders = {order.name: order for order in recipe.orders}
        self.zones = dict(zip(self.cluster.nodes, recipe.zones, strict=False))
        for name, zone in self.zones.items():
            self.cluster.node(name, labels={**self.cluster.nodes[name].labels, specs.ZONE: zone})
        left = sum(team.quota for team in recipe.teams)
        for order in recipe.orders:
            self.cluster.now += 1
            self._submit(order)
            if order.pods * order.size <= left:
                left -= order.pods * order.size
                self._admit(order.name)
        self._kueue()

    def _submit(self, order):
        cluster, name = self.cluster, order.name
        cluster.job(name, order.team, order.pods, order.size, order.priority, age=0, pod=pod_fields(order, name))
        if order.opts_in:
            cluster.owner("Job", name, restart="pod", pod_loss=PodLossPolicy(free=True))
        if self.zones:
            [pod_set] = cluster.workloads[name].pod_sets
            cluster.edit(name, pod_sets=(dataclasses.replace(pod_set, labels=Labels({"team": order.team})),))
        if order.rule.nodes:
            volume, claim = specs.bound(name, *(f"n{number}" for number in order.rule.nodes))
            cluster.index.surroundings.put_volume(None, decode.volume(raw(volume)))
            cluster.index.surroundings.put_claim(None, decode.claim(raw(claim)))

    def _admit(self, name):
        order = self.orders[name]
        self.cluster.admit(name, [""] * order.pods)
        self.admitted.add(name)
        labels = Labels({"team": order.team, "batch.kubernetes.io/job-name": name})
        for number in range(order.pods) if self.zones else ():
            self.cluster.edit_pod(f"{name}-{number}", labels=labels)
        self._schedule(name)

    def _schedule(self, newest=None):
        """As kube-scheduler does by default: each pod on the emptiest node. Those that were waiting go first."""
        free = {
            name: node.allocatable[GPU] for name, node in self.cluster.nodes.items() if node.ready and not node.fenced
        }
        for pod in self.cluster.pods.values():
            if pod.node in free:
                free[pod.node] -= pod.requests[GPU]
        waiting = [pod for pod in self.cluster.pods.values() if not pod.node]
        for pod in sorted(waiting, key=lambda pod: (pod.workload == newest, self.chance.random())):
            nodes = [name for name, left in free.items() if left >= pod.requests[GPU]]
            if nodes and self.zones:
                state = self.state()
                nodes = oracle.open_nodes(state, next(job for job in state.jobs if job.name == pod.workload))
            if nodes:
                most = max(map(free.get, nodes))
                node = self.chance.choice([name for name in nodes if free[name] == most])
                free[node] -= pod.requests[GPU]
                self.cluster.edit_pod(pod.name, node=node, unschedulable_since=None, bound_at=self.cluster.now)
                own = (other for other in self.cluster.pods.values() if other.workload == pod.workload)
                if sum(other.placed for other in own) == self.orders[pod.workload].pods:
                    self.placed.add(pod.workload)

    def _note_stop(self, claimant, victim):
        if claimant not in self.stopped_in:
            now, workloads = self.state(), self.cluster.workloads
            moving = {uid for uid, w in workloads.items() if w.awaits_eviction} | {*self.cluster.stopped}
            others = (job for job in now.jobs if job.name not in moving or workloads[job.name].parked)
            self.stopped_in[claimant] = now._replace(jobs=tuple(others))
        self.stopped_for[claimant].append(victim)

    def _kueue(self):
        """Admits until no one else fits, and returns whether anyone did. A recovering job never loses a race."""
        cluster, admitted = self.cluster, False
        # Some policies make Kueue preempt in a circle, with or without a fault.
        for _ in range(ADMISSIONS):
            view = View(cluster.take(), cluster.settings, cluster.now)
            ledger = projection.ledger(view, {}, holds=view.holds)
            for workload in sorted(
                (w for w in view.workloads.values() if w.pending), key=lambda w: (not w.requeued, w.rank)
            ):
                verdict = scheduling.forecast(ledger, workload, view.queue_of(workload), view.flavors)
                if verdict.outcome != "blocked":
                    break
            else:
                return admitted
            for victim in verdict.victims:
                self._note_stop(workload.uid, victim.uid)
                cluster.evict(victim.uid, by=workload.uid)
            self._admit(workload.uid)
            admitted = True
            # Victims take time to stop, and the reconciler plans meanwhile.
            if verdict.victims and any(w.in_recovery for w in cluster.workloads.values()):
                self._plan()
        return False

    def _plan(self):
        """The reconciler is quick: it acts on each eviction before Kueue's next cycle."""
        for plans in range(TURNS):
            if not (planned := self.cluster.step().actions):
                return bool(plans)
            for action in planned:
                if isinstance(action, actions.Advance) and action.active is False and action.recovery.parked_for:
                    self._note_stop(action.recovery.parked_for, action.workload.uid)
                    self.parked += [job for job in self.state().jobs if job.name == action.workload.uid]
                elif isinstance(action, actions.Advance) and action.disrupts:
                    self.requeued.add(action.workload.uid)
                    self.ever_requeued.add(action.workload.local_queue)
            self.carriers |= self.cluster.held.keys()
            self.cluster.evict_stopped()
            self._schedule()
            for name in self.cluster.terminating:
                self.cluster.succeed(name, "")
                self._schedule()
        raise AssertionError(f"the planner never comes to rest: {planned}")

    def state(self):
        cluster, nodes = self.cluster, defaultdict(tuple)
        for pod in cluster.pods.values():
            # A pod that outlives its job's admission is not one of the job's pods.
            nodes[pod.workload] += () if pod.deadline else (pod.node,)
        jobs = (
            Job(
                w.uid,
                w.queue,
                w.priority,
                (w.created,),
                w.pod_sets[0].requests[GPU],
                nodes[w.uid] + ("",) * (w.pod_sets[0].count - len(nodes[w.uid])),
                self.orders[w.uid].rule,
            )
            for w in cluster.workloads.values()
            if w.queue and not w.hold
        )
        healthy = tuple(name for name, node in cluster.nodes.items() if not node.fenced)
        return State({team.name: team for team in self.recipe.teams}, healthy, tuple(jobs), self.zones, self.observed)

    def forget_the_last_incident(self):
        for seen in (self.requeued, self.stopped_for, self.stopped_in, self.placed, self.admitted):
            seen.clear()

    def settle(self):
        cluster = self.cluster
        for _ in range(TURNS):
            acted = self._plan()
            cluster.now += 1
            acted = self._kueue() or acted
            landing = any(w.requeued and w.queue for w in cluster.workloads.values())
            ending = any(pod.deadline and cluster.now < pod.deadline + 70 for pod in cluster.pods.values())
            if not (acted or landing or ending):
                break
            cluster.now += PAUSE

    def incident(self, faults):
        cluster, before = self.cluster, self.state()
        cluster.now += 100
        picked = judging.pick_faults(before, faults, self.chance)
        for node, name in picked.items():
            pod = next(p.name for p in cluster.pods.values() if (p.workload, p.node) == (name, node))
            cluster.fail(node, pod, fenced=node not in self.observed)
        self.forget_the_last_incident()
        self.settle()
        after, seen = self.state(), (self.requeued, self.parked, self.carriers, self.ever_requeued)
        self.scope = judging.judge_scope(before, picked, *seen)
        picked = judging.acted_on(before, picked)
        return judging.Incident(
            before._replace(healthy=after.healthy),
            tuple(picked.values()),
            after,
            self.stopped_for,
            self.placed,
            self.stopped_in,
            judging.opted_in(picked, self.orders),
            {name for name in picked.values() if name in self.admitted or not cluster.workloads[name].queue},
        )


def run(recipe):
    simulation, tally = Simulation(recipe), Counter()
    for faults in recipe.waves:
        tally += judging.judge(simulation.incident(faults)) + simulation.scope
        # The oracle does not know of a job that still waits from an earlier fault.
        if any(workload.in_recovery for workload in simulation.cluster.workloads.values()):
            break
    return tally
