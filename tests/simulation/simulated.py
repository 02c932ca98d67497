"""Runs a recipe through the planner. Kueue admits as the planner's model of it says, and the scheduler spreads pods."""

import random
from collections import Counter, defaultdict

from backstop_core import names
from backstop_reconciler.model import actions
from backstop_reconciler.schedulers.kueue import projection
from backstop_reconciler.schedulers.kueue.quota import scheduling
from backstop_reconciler.schedulers.kueue.view import View
from backstop_sandbox import objects
from backstop_sandbox.objects import queue
from tests.simulation import judging, oracle
from tests.simulation.cluster import Cluster
from tests.simulation.oracle import Job, State
from tests.simulation.recipes import FAILURE_RULES
from tests.support.objects import ignored
from tests.support.planner import specs
from tests.support.planner.build import GPU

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


def _is_open(node):
    return not (node.fenced or node.cordoned)


class Simulation:
    """A kind cluster: pods end at once, Kueue acts only between plans, and a recovering job is weighed first."""

    def __init__(self, recipe):
        self.recipe, self.chance = recipe, random.Random(recipe.seed)
        self.cluster = cluster = Cluster(queues(recipe), recipe.nodes, recipe.settings())
        cluster.after_action = self._note_action
        self.observed = frozenset(f"n{number}" for number in recipe.observed)
        for number, mode in recipe.mode_labels().items():
            cluster.label("Node", f"n{number}", {names.MODE_LABEL: mode})
        if recipe.teams[0].ignored == "Namespace":
            cluster.api.put(ignored({"kind": "Namespace", "metadata": {"name": "default"}}))
        self.parked, self.requeued, self.carriers, self.ever_requeued = [], set(), set(), set()
        self.stopped_for, self.stopped_in, self.placed = defaultdict(list), {}, set()
        self.admitted, self.orders = set(), {}
        self.zones = dict(zip(cluster.nodes, recipe.zones, strict=False))
        for name, zone in self.zones.items():
            cluster.label("Node", name, {specs.ZONE: zone})
        left = sum(team.quota for team in recipe.teams)
        for order in recipe.orders:
            cluster.now += 1
            self._submit(order)
            if order.pods * order.size <= left:
                left -= order.pods * order.size
                self._admit(order.name)
        self._kueue()

    def manifest(self, order):
        pod = pod_fields(order, order.name) | {"grace": order.grace}
        job = objects.job(order.name, order.team, order.pods, order.size, pod)
        job["spec"]["template"]["metadata"] = {"labels": {"team": order.team}}
        if order.opts_in:
            job["metadata"]["annotations"] = {names.RESTART_ANNOTATION: "pod"}
            job["spec"]["podFailurePolicy"] = {"rules": FAILURE_RULES["ignore"]}
        if order.awaits_old_pods:
            job["spec"]["podReplacementPolicy"] = "Failed"
        return job

    def _submit(self, order):
        self.orders[order.name] = order
        self.cluster.submit(self.manifest(order), order.priority)
        if order.rule.nodes:
            for item in specs.bound(order.name, *(f"n{number}" for number in order.rule.nodes)):
                self.cluster.api.put(item)

    def _admit(self, name):
        self.cluster.admit(name)
        self.admitted.add(name)
        self._schedule(name)

    def _schedule(self, newest=None):
        """As kube-scheduler does by default: each pod on the emptiest node. Those that were waiting go first."""
        cluster = self.cluster
        free = {name: node.allocatable[GPU] for name, node in cluster.nodes.items() if node.ready and _is_open(node)}
        for pod in cluster.pods.values():
            if pod.node in free:
                free[pod.node] -= pod.requests[GPU]
        waiting = [pod for pod in cluster.pods.values() if not pod.node]
        for pod in sorted(waiting, key=lambda pod: (pod.workload == newest, self.chance.random())):
            nodes = [name for name, left in free.items() if left >= pod.requests[GPU]]
            if nodes and self.zones:
                state = self.state()
                nodes = oracle.open_nodes(state, next(job for job in state.jobs if job.name == pod.workload))
                nodes = [name for name in nodes if free[name] >= pod.requests[GPU]]
            if nodes:
                most = max(map(free.get, nodes))
                node = self.chance.choice([name for name in nodes if free[name] == most])
                free[node] -= pod.requests[GPU]
                cluster.bind(pod, node)
                if sum(other.placed for other in cluster.pods_of(pod.workload)) == self.orders[pod.workload].pods:
                    self.placed.add(pod.workload)

    def _note_surroundings(self):
        """Remembers the other jobs at the moment when the first victim was stopped for a job."""
        for claimant in self.stopped_for.keys() - self.stopped_in.keys():
            now, workloads = self.state(), self.cluster.workloads
            moving = {uid for uid, w in workloads.items() if w.awaits_eviction or not w.running}
            others = (job for job in now.jobs if job.name not in moving or workloads[job.name].parked)
            self.stopped_in[claimant] = now._replace(jobs=tuple(others))

    def _note_action(self, action):
        if isinstance(action, actions.Advance) and action.active is False and action.recovery.parked_for:
            self.stopped_for[action.recovery.parked_for].append(action.workload.uid)
            self.parked += [job for job in self.state().jobs if job.name == action.workload.uid]
        elif isinstance(action, actions.Advance) and action.disrupts:
            self.requeued.add(action.workload.uid)
            self.ever_requeued.add(action.workload.local_queue)

    def _in_line(self):
        """The waiting jobs, in the order in which Kueue weighs them."""
        waiting = (w for w in self.cluster.workloads.values() if w.pending and not w.hold)
        return sorted(waiting, key=lambda w: (not w.requeued, w.rank))

    def _admit_one(self):
        """Returns the forecast by which a job was admitted, if one was."""
        cluster = self.cluster
        view = View(cluster.api.snapshot(), cluster.settings, cluster.now)
        ledger = projection.ledger(view, {}, holds=[hold for hold in view.holds if hold.queue])
        for workload in self._in_line():
            forecast = scheduling.forecast(ledger, workload, view.queue_of(workload), view.flavors)
            if forecast.outcome == "blocked":
                continue
            for victim in forecast.victims:
                self.stopped_for[workload.uid].append(victim.uid)
                self._note_surroundings()
                cluster.evict(victim.uid, "Preempted", workload.uid)
            if not any(victim.hold for victim in forecast.victims):
                self._admit(workload.uid)
            return forecast
        return None

    def _kueue(self):
        """Admits until no one else fits, and returns whether anyone did."""
        # Some policies make Kueue preempt in a circle, with or without a fault.
        for count in range(ADMISSIONS):
            if not (forecast := self._admit_one()):
                return bool(count)
            # Victims take time to stop, and the reconciler plans meanwhile.
            if forecast.victims and any(w.in_recovery or w.hold for w in self.cluster.workloads.values()):
                self._plan()
        return False

    def _plan(self):
        """The reconciler is quick: it acts on each eviction before Kueue's next cycle."""
        for plans in range(TURNS):
            self.cluster.run_controllers()
            self._schedule()
            if not (planned := self.cluster.step().actions):
                return bool(plans)
            self._note_surroundings()
            self.carriers |= self.cluster.carriers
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
        healthy = tuple(name for name, node in cluster.nodes.items() if _is_open(node))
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

    def fail(self, before, picked):
        for node, name in picked.items():
            pod = next(pod for pod in self.cluster.pods_of(name) if pod.node == node and pod.placed)
            self.cluster.log_xid(node, pod, fenced=node not in self.observed)

    def incident(self, faults):
        cluster, before = self.cluster, self.state()
        cluster.now += 100
        picked = judging.pick_faults(before, faults, self.chance)
        self.fail(before, picked)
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
