"""The simulation with every race that real Kueue allows: it acts between any two writes, and the backlog goes first.

Kueue is granted only the two things that tests on the real one show (tests/cluster/kueue/test_backlog.py). It weighs
a job that has just been queued before a backlog that sleeps, and the backlog wakes no sooner than our next write.
"""

import random
from collections import Counter

from backstop_core import names
from tests.simulation import judging, oracle
from tests.simulation.recipes import GRACES, NODE_GPUS, Order
from tests.simulation.simulated import Simulation

ARRIVAL_CHANCE, MOST_ARRIVALS = 0.3, 12
MOST_FINISHES, FILLS = 6, 100


class Hostile(Simulation):
    def __init__(self, recipe):
        self.has_failed = self.backlog_sleeps = False
        self.gangs, self.just_queued, self.slipped_in = [], set(), set()
        self.latecomers = set()
        """The jobs that got quota while a gang was stopped, and had no right to go before it."""
        self.took_needed_quota = False
        super().__init__(recipe)
        self.racing = random.Random(f"racing {recipe.seed}")
        self._fill()
        self.ordered, self.cluster.after_write = len(self.orders), self._after_write

    def _fill(self):
        """Leaves no pod Pending and no GPU free, so that all quota which the backlog gets was freed after the fault."""
        for _ in range(FILLS):
            state = self.state()
            if unplaced := [job for job in state.jobs if not all(job.nodes)]:
                self.cluster.finish(unplaced[-1].name)
            elif sum(job.gpus for job in state.jobs) < NODE_GPUS * self.recipe.nodes:
                team = max(self.recipe.teams, key=lambda team: _usage(state, team.name) - team.quota)
                self._submit(Order(f"fill{len(self.orders)}", team.name, 0, 1, 1))
            else:
                return
            self._kueue()
            self.cluster.now += max(GRACES)
            self.cluster.run_controllers()
            self._schedule()

    def _submit(self, order):
        super()._submit(order)
        if order.needs_deactivation:
            check = {"name": "provisioning", "state": "Ready", "podSetUpdates": [{"name": "main"}]}
            self.cluster.api.patch("Workload", order.name, {"status": {"admissionChecks": [check]}})

    def _after_write(self, write):
        name = write.about.name
        if write.about.kind == "Workload" and write.about.namespace != names.NAMESPACE:
            self.just_queued.add(name)
        self.backlog_sleeps = write.method == "DELETE" and write.about.kind == "Workload"
        if self.racing.random() < 0.5:
            self.cluster.run_controllers()
        if self.racing.random() < ARRIVAL_CHANCE:
            self._arrive()
        before = set(self.latecomers)
        for _ in range(len(self.orders)):
            if not self._admit_one():
                break
        self.just_queued -= {uid for uid, w in self.cluster.workloads.items() if w.pending}
        # Between the end of a reservation and the job's return lies one write, which no order of ours can close.
        if self.backlog_sleeps and name.startswith("earmark"):
            self.slipped_in |= self.latecomers - before
        self.backlog_sleeps = False

    def _arrive(self):
        """A team that already uses all its quota submits one more job."""
        state, number = self.state(), len(self.orders)
        full = [team.name for team in self.recipe.teams if _usage(state, team.name) >= team.quota]
        if not full or number >= self.ordered + MOST_ARRIVALS:
            return
        size, grace = self.racing.choice([1, 2, 4, 8]), self.racing.choice(GRACES)
        self._submit(Order(f"new{number}", self.racing.choice(full), 0, 1, size, grace=grace))
        self.just_queued.add(f"new{number}")

    def _in_line(self):
        line = super()._in_line()
        if not self.has_failed:
            return line
        fresh = self.just_queued & {w.uid for w in line}
        line = [w for w in line if w.uid in fresh or not self.backlog_sleeps]
        return sorted(line, key=lambda w: (not (w.requeued and w.uid in fresh), w.requeued))

    def _admit(self, name):
        stopped = [gang for gang in self.gangs if gang.name in self.requeued - self.placed]
        if name not in {gang.name for gang in self.gangs} and any(self._passes(name, gang) for gang in stopped):
            self.latecomers.add(name)
            free = self._free_quota() - self.orders[name].pods * self.orders[name].size
            self.took_needed_quota |= free < sum(g.gpus for g in stopped if not self.cluster.workloads[g.name].queue)
        super()._admit(name)

    def _passes(self, name, gang):
        """Whether the job ranks below the gang in their queue, or borrows in another."""
        order, state = self.orders[name], self.state()
        if order.team == gang.team:
            return (-order.priority, (self.cluster.workloads[name].created,)) > (-gang.priority, gang.age)
        return _usage(state, order.team) + order.pods * order.size > state.teams[order.team].quota

    def _free_quota(self):
        """The healthy GPUs that no admitted job has a claim to."""
        state = self.state()
        claimed = sum(job.size for job in state.jobs for node in job.nodes if not node or node in state.healthy)
        return NODE_GPUS * len(state.healthy) - claimed

    def fail(self, before, picked):
        super().fail(before, picked)
        broken = (job for job in before.jobs if job.name in picked.values())
        self.gangs, self.has_failed = [job for job in broken if oracle.is_guaranteed(before, job)], True

    def finish_a_job(self):
        """A job on a lost node is never picked, since it frees quota before any hold can grow."""
        state = self.state()
        running = [job for job in state.jobs if set(job.nodes) <= set(state.healthy)]
        if running:
            self.cluster.finish(self.racing.choice(running).name)
            self._kueue()
            self.settle()


def _usage(state, team):
    return sum(job.gpus for job in state.jobs if job.team == team)


def run(recipe):
    simulation = Hostile(recipe)
    incident, gangs = simulation.incident(recipe.waves[0]), simulation.gangs
    rest = incident.before._replace(jobs=tuple(job for job in incident.before.jobs if job.name not in incident.broken))
    if gangs and oracle.cheapest(rest, gangs, sure=True) is not None:
        # All come back, and no one who came later has to be stopped for them.
        victims = {name for gang in gangs for name in simulation.stopped_for.get(gang.name, ())}
        is_back = all(gang.name in simulation.placed for gang in gangs)
        case, is_overtaken = "sure room", bool(simulation.latecomers & victims or not is_back)
    elif len(gangs) == 1 and oracle.cheapest(rest._replace(jobs=()), gangs, sure=True) is not None:
        # Room comes free bit by bit, and no one who comes later takes quota that the gang lacks.
        for _ in range(MOST_FINISHES):
            if not simulation.cluster.workloads[gangs[0].name].queue:
                simulation.finish_a_job()
        case, is_overtaken = "must wait", simulation.took_needed_quota
    else:
        return Counter(["not judged: no guaranteed gang, or no room for all"])
    if simulation.slipped_in:
        return Counter([f"{case}: a borrower slipped in between two of our writes"])
    return Counter([judging.OVERTAKEN if is_overtaken else f"{case}: never overtaken"])
