"""The simulation with every way of failing, with pods that cannot end, and with tenants who protect their jobs."""

import dataclasses
from collections import Counter

from backstop_core import faults
from backstop_core.faults import Fault, Gpu, HealthRecord, Holder, Inventory
from backstop_reconciler.model import actions
from tests.simulation import judging, oracle
from tests.simulation.recipes import NODE_GPUS
from tests.simulation.simulated import Simulation
from tests.support.planner.build import GPU, Cluster
from tests.support.planner.scenes import withdraw

GRACE = 30
GPUS = tuple(Gpu(f"0000:0{index}:00", f"GPU-{index}") for index in range(NODE_GPUS))


class StickyCluster(Cluster):
    """Some pods stay Terminating until they are abandoned, and their Job may make no successor before that."""

    def __init__(self, *items, **settings):
        super().__init__(*items, **settings)
        self.unkillable, self.abandoned = set(), []
        self._unborn = {}
        """By name: the pods that a Job would have made by now."""

    def evict(self, name, release=True, by=""):
        stuck = [pod for pod in self.pods.values() if pod.workload == name and pod.uid in self.unkillable]
        super().evict(name, release, by)
        self._unborn = {key: pod for key, pod in self._unborn.items() if pod.workload != name}
        for pod in stuck:
            old = pod.name.removesuffix("~") + "~"
            self.pods[old] = dataclasses.replace(
                pod, name=old, state="terminating", deadline=pod.deadline or self.now + GRACE
            )

    def admit(self, name, on, flavor="gpu", at=None):
        super().admit(name, on, flavor, at)
        for pod in [pod for pod in self.pods.values() if pod.workload == name and f"{pod.name}~" in self.pods]:
            if self.owners[pod.owner.uid].awaits_old_pods:
                self._unborn[pod.name] = pod
                del self.pods[pod.name]

    def apply(self, action):
        if not isinstance(action, actions.AbandonPod):
            return super().apply(action)
        self.abandoned.append(action.pod)
        del self.pods[action.pod.name]
        if successor := self._unborn.pop(action.pod.name.removesuffix("~"), None):
            times = dict.fromkeys(("created", "bound_at", "unschedulable_since"), self.now)
            self.pods[successor.name] = dataclasses.replace(successor, **times)

    @property
    def terminating(self):
        return [name for name in super().terminating if self.pods[name].uid not in self.unkillable]


class Unkind(Simulation):
    make_cluster = StickyCluster

    def __init__(self, recipe):
        self.closed, self.dead, self.withheld = set(), set(), set()
        self.ways, self.minds_settings = iter(recipe.ways), True
        super().__init__(recipe)

    def state(self):
        found = super().state()
        healthy = tuple(name for name in found.healthy if name not in self.closed)
        return found._replace(healthy=healthy, withheld=frozenset(self.withheld))

    def _protect(self, hit):
        cluster = self.cluster
        for budget in list(cluster.index.surroundings.budgets["default"]):
            cluster.index.surroundings.put_budget(budget, None)
        for name, order in self.orders.items():
            setting = order.setting if self.minds_settings and name not in hit else ""
            cluster.edit(name, ignored=setting == "label")
            cluster.owner("Job", name, dies_unmarked=setting == "FailJob", awaits_old_pods=order.awaits_old_pods)
            if setting == "budget":
                cluster.budget(name, at_least=order.pods, allowed=0)

    def _record(self, node, **fields):
        inventory = Inventory(GPUS, resources={GPU: NODE_GPUS})
        self.cluster.node(node, record=HealthRecord(faults.VERSION, inventory=inventory, **fields))

    def _withhold(self, node, holders):
        """As the agent records it. `holders` has a pod or None for each GPU that is withheld."""
        by_device = {gpu.device: pod for gpu, pod in zip(GPUS, holders, strict=False)}
        found = (
            Fault(device, "gpu", "degraded", faults.WITHHELD, "withheld", self.cluster.now) for device in by_device
        )
        named = {d: (Holder(f"default/{pod.name}", pod.created + 1),) if pod else () for d, pod in by_device.items()}
        self._record(node, faults=tuple(found), holders=named)
        withdraw(self.cluster, node, NODE_GPUS - len(holders))

    def _fail_slowly(self, node, how, pods):
        if how == "withdraw":
            self._withhold(node, pods)
            self.withheld.add(node)
            return
        self.closed.add(node)
        if how == "withdraw all":
            self._withhold(node, [*pods, *[None] * (NODE_GPUS - len(pods))])
        elif how == "plugin-down":
            self._record(node, plugin_away=True)
            withdraw(self.cluster, node, 0)
        else:
            self.cluster.node(node, ready=False)
            self.dead.add(node)

    def incident(self, faults):
        cluster, before = self.cluster, self.state()
        cluster.now += 100
        picked = {
            node: (name, next(self.ways)) for node, name in judging.pick_faults(before, faults, self.chance).items()
        }
        hit = [job for node, (name, way) in picked.items() for job in judging.broken_by(before, node, name, way.how)]
        self._protect(hit)
        self.forget_the_last_incident()
        logged = {}
        for node, (name, way) in picked.items():
            pods = [pod for pod in cluster.pods.values() if pod.node == node and pod.placed]
            pods = [next(pod for pod in pods if pod.workload == name)] if way.how in ("xid", "withdraw") else pods
            if way.how == "die" or (way.unkillable and way.how != "plugin-down"):
                cluster.unkillable.update(pod.uid for pod in pods)
            if way.how == "xid":
                logged[node] = pods[0].name
            else:
                self._fail_slowly(node, way.how, pods)
        # An Xid comes last, so that the planner finds all faults at once, as the oracle does.
        self._plan()
        early = set(self.requeued)
        cluster.now += cluster.settings.recovery.withdrawn_for
        for node, pod in logged.items():
            cluster.fail(node, pod)
        self.settle()

        after, jobs = self.state(), {job.name: job for job in before.jobs}
        stuck = {n for n in hit if judging.must_wait_for_its_pod(jobs[n], self.dead, self.orders[n].awaits_old_pods)}
        # A Pending pod that gets a node meanwhile is a peer that can be stopped, so nothing is required of its job.
        open_ended = {name for name in stuck if not all(jobs[name].nodes)}
        hit, stuck = [name for name in hit if name not in open_ended], stuck - open_ended
        victims = {name for names in self.stopped_for.values() for name in names}
        whole = {job.name for job in before.jobs if all(job.nodes)} - victims
        down = {n for n in hit if oracle.is_guaranteed(before, jobs[n]) and (n in stuck or n not in self.placed)}
        self.scope = Counter(f"nodes that failed by: {way.how}" for _, way in picked.values())
        self.scope += {
            "pods that were abandoned": len(cluster.abandoned),
            "jobs that wait for a pod on a dead node": len(stuck),
            judging.TOUCHED: len(self.requeued & (whole.difference(hit) | stuck) | early & whole),
            judging.IN_VAIN: sum(bool(self.stopped_for.get(name)) for name in stuck),
            judging.ABANDONED: sum(pod.workload in stuck and pod.node in self.dead for pod in cluster.abandoned),
            judging.UNSEEN: len(down - {job.uid for job in cluster.plan().down}),
        }
        cluster.abandoned.clear()
        broken = tuple(name for name in hit if name not in stuck)
        before = before._replace(healthy=after.healthy, withheld=after.withheld)
        return judging.Incident(before, broken, after, self.stopped_for, self.placed, self.stopped_in)


def _without_settings(recipe, wave):
    """The incident as it would have been had no tenant protected a job."""
    twin = Unkind(recipe)
    for count in recipe.waves[:wave]:
        twin.incident(count)
    twin.minds_settings = False
    return twin.incident(recipe.waves[wave])


def run(recipe):
    simulation, tally = Unkind(recipe), Counter()
    for wave, count in enumerate(recipe.waves):
        incident, plain = simulation.incident(count), _without_settings(recipe, wave)
        found = judging.judge(incident)
        # To spare a borrower may take more GPUs from others, so the cost is judged without the settings.
        found[judging.TOO_COSTLY] = judging.judge(plain)[judging.TOO_COSTLY]
        tally += found + simulation.scope
        # If a further gang happens to come back, its victims are the price of that.
        if incident.came_back.intersection(incident.broken) <= plain.came_back:
            tally[judging.RAISED] += judging.highest_evicted(incident) > judging.highest_evicted(plain)
        tally["incidents in which a setting changed who was evicted"] += incident.stopped_for != plain.stopped_for
        # The oracle does not know of a job that is still down from an earlier fault.
        if simulation.cluster.plan().down:
            break
    return +tally
