"""The simulation with every way of failing, with pods that cannot end, and with tenants who protect their jobs."""

from collections import Counter

from backstop_core import faults, names
from backstop_core.faults import Fault, Gpu, Holder, Inventory
from tests.simulation import judging, oracle
from tests.simulation.cluster import JOB_NAME
from tests.simulation.recipes import FAILURE_RULES, NODE_GPUS
from tests.simulation.simulated import Simulation
from tests.support.planner.build import GPU

GPUS = tuple(Gpu(f"0000:0{index}:00", f"GPU-{index}") for index in range(NODE_GPUS))


class Unkind(Simulation):
    def __init__(self, recipe):
        self.closed, self.dead, self.withheld = set(), set(), set()
        self.ways, self.minds_settings = iter(recipe.ways), True
        super().__init__(recipe)

    def state(self):
        found = super().state()
        healthy = tuple(name for name in found.healthy if name not in self.closed)
        return found._replace(healthy=healthy, withheld=frozenset(self.withheld))

    def _protect(self, hit):
        api = self.cluster.api
        for name in list(api.json["PodDisruptionBudget"]):
            api.delete("PodDisruptionBudget", name)
        for name, order in self.orders.items():
            setting = order.setting if self.minds_settings and name not in hit else ""
            self.cluster.label("Workload", name, {names.IGNORE_LABEL: "true" if setting == "label" else None})
            policy = {"rules": FAILURE_RULES["fail on any error"]} if setting == "FailJob" else None
            api.patch("Job", name, {"spec": {"podFailurePolicy": policy}})
            if setting == "budget":
                budget = {"kind": "PodDisruptionBudget", "metadata": {"name": name, "namespace": "default"}}
                status = {"currentHealthy": order.pods, "desiredHealthy": order.pods, "disruptionsAllowed": 0}
                api.put(budget | {"spec": {"selector": {"matchLabels": {JOB_NAME: name}}}, "status": status})

    def _record(self, node, **fields):
        self.cluster.record(node, inventory=Inventory(GPUS, resources={GPU: NODE_GPUS}), **fields)

    def _withhold(self, node, holders):
        """As the agent records it. `holders` has a pod or None for each GPU that is withheld."""
        by_device = {gpu.device: pod for gpu, pod in zip(GPUS, holders, strict=False)}
        found = (
            Fault(device, "gpu", "degraded", faults.WITHHELD, "withheld", self.cluster.now) for device in by_device
        )
        named = {d: (Holder(f"default/{pod.name}", pod.created + 1),) if pod else () for d, pod in by_device.items()}
        self._record(node, faults=tuple(found), holders=named)
        self.cluster.offer(node, NODE_GPUS - len(holders))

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
            self.cluster.offer(node, 0)
        else:
            self.cluster.switch_off(node)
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
                logged[node] = pods[0]
            else:
                self._fail_slowly(node, way.how, pods)
        # An Xid comes last, so that the planner finds all faults at once, as the oracle does.
        self._plan()
        early = set(self.requeued)
        cluster.now += cluster.settings.recovery.withdrawn_for
        for node, pod in logged.items():
            cluster.log_xid(node, pod)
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
