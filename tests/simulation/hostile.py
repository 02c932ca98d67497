"""The simulation with every race that real Kueue allows: it acts between any two writes, and the backlog goes first.

Kueue is granted only the two things that tests on the real one show (tests/cluster/kueue/test_backlog.py). It weighs
a job that has just been queued before a backlog that sleeps, and the backlog wakes no sooner than our next write.
"""

import random
from collections import Counter

from backstop_core import names
from tests.simulation import judging, oracle
from tests.simulation.recipes import GRACES, Order
from tests.simulation.simulated import Simulation

ARRIVAL_CHANCE, MOST_ARRIVALS = 0.3, 12
MOST_FINISHES = 6


class Hostile(Simulation):
    def __init__(self, recipe):
        self.has_failed = self.backlog_sleeps = False
        self.just_queued, self.slipped_in = set(), set()
        self.latecomers = {}
        """By name: for each job that got quota since the fault, the stopped gangs that it had no right to go before."""
        self.gangs = []
        super().__init__(recipe)
        self.racing = random.Random(f"racing {recipe.seed}")
        self.cluster.after_write = self._after_write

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
        arrival = self._arrive() if self.racing.random() < ARRIVAL_CHANCE else None
        for _ in range(len(self.orders)):
            if not self._admit_one():
                break
        self.just_queued -= {uid for uid, w in self.cluster.workloads.items() if w.pending}
        # Between the end of a reservation and the job's return lies one write, which no order of ours can close.
        if self.backlog_sleeps and arrival in self.admitted and name.startswith("earmark"):
            self.slipped_in.add(arrival)
        self.backlog_sleeps = False

    def _arrive(self):
        """A team that already uses all its quota submits one more job."""
        state, number = self.state(), len(self.orders)
        full = [team.name for team in self.recipe.teams if _usage(state, team.name) >= team.quota]
        if not full or number >= len(self.recipe.orders) + MOST_ARRIVALS:
            return None
        size, grace = self.racing.choice([1, 2, 4, 8]), self.racing.choice(GRACES)
        self._submit(Order(f"new{number}", self.racing.choice(full), 0, 1, size, grace=grace))
        self.just_queued.add(f"new{number}")
        return f"new{number}"

    def _in_line(self):
        line = super()._in_line()
        if not self.has_failed:
            return line
        fresh = self.just_queued & {w.uid for w in line}
        line = [w for w in line if w.uid in fresh or not self.backlog_sleeps]
        return sorted(line, key=lambda w: (not (w.requeued and w.uid in fresh), w.requeued))

    def _admit(self, name):
        if self.has_failed and name not in {gang.name for gang in self.gangs}:
            order, state = self.orders[name], self.state()
            borrows = _usage(state, order.team) + order.pods * order.size > state.teams[order.team].quota
            rank = -order.priority, (self.cluster.workloads[name].created,)
            self.latecomers[name] = {
                gang.name
                for gang in self.gangs
                if gang.name in self.requeued - self.placed
                and (rank > (-gang.priority, gang.age) if order.team == gang.team else borrows)
            }
        super()._admit(name)

    def fail(self, before, picked):
        super().fail(before, picked)
        broken = (job for job in before.jobs if job.name in picked.values())
        self.gangs, self.has_failed = [job for job in broken if oracle.is_guaranteed(before, job)], True

    def overtaken(self):
        """The gangs for which a latecomer had to be stopped, or which would fit at no cost but for latecomers."""
        state, found = self.state(), set()
        for gang in self.gangs:
            late = {name for name, passed in self.latecomers.items() if gang.name in passed} - self.slipped_in
            if not late.isdisjoint(self.stopped_for.get(gang.name, ())):
                found.add(gang.name)
            elif gang.name not in self.placed and late:
                rest = state._replace(jobs=tuple(job for job in state.jobs if job.name not in {gang.name, *late}))
                if _fits_as_it_is(rest, gang) and not _fits_as_it_is(state, gang):
                    found.add(gang.name)
        return found

    def finish_a_job(self):
        """Room comes free bit by bit while a gang waits. Returns whether one did wait."""
        waiting = [gang for gang in self.gangs if gang.name not in self.placed]
        running = [job for job in self.state().jobs if not self.cluster.workloads[job.name].in_recovery]
        if not (waiting and running):
            return False
        self.cluster.finish(self.racing.choice(running).name)
        self._arrive()
        self._kueue()
        self.settle()
        return True


def _usage(state, team):
    return sum(job.gpus for job in state.jobs if job.team == team)


def _fits_as_it_is(state, gang):
    others = tuple(job for job in state.jobs if job.name != gang.name)
    no_one_goes = state._replace(jobs=others, spared=frozenset(job.name for job in others))
    return oracle.cheapest(no_one_goes, [gang], sure=True) is not None


def run(recipe):
    simulation = Hostile(recipe)
    simulation.incident(recipe.waves[0])
    tally, overtaken = Counter(), simulation.overtaken()
    for gang in simulation.gangs:
        tally[f"gangs that {'came back' if gang.name in simulation.placed else 'waited'}"] += 1
        tally[judging.MISSED] += gang.name not in simulation.placed and judging.has_room_now(gang, simulation.state())
    waited = {gang.name for gang in simulation.gangs} - simulation.placed
    for _ in range(MOST_FINISHES):
        if simulation.finish_a_job():
            overtaken |= simulation.overtaken()
    tally["gangs that waited, and came back as other jobs finished"] += len(waited & simulation.placed)
    tally["borrowers that slipped in between two of our writes"] += len(simulation.slipped_in)
    return +(tally + Counter({judging.OVERTAKEN: len(overtaken)}))
