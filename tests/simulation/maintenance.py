"""Generated clusters in which nodes are due for maintenance. Each stop of a job is judged at the moment it happens."""

import contextlib
import json
import random
from collections import Counter

from backstop_core import names
from backstop_core.text import timestamp
from backstop_reconciler.model import actions
from tests.simulation import judging, oracle
from tests.simulation.recipes import NODE_GPUS
from tests.simulation.simulated import PAUSE, Simulation
from tests.support.planner.build import GPU

DEADLINE, ROUNDS = 1500, 3


class Died(Exception):
    pass


class Maintained(Simulation):
    def __init__(self, recipe):
        self.moves, self.away, self.tally, self.by = Counter(), set(), Counter(), float("inf")
        super().__init__(recipe)
        self.due = {f"n{number}" for number in recipe.work.nodes}
        if recipe.work.crashes:
            self._die_often()

    def _die_often(self):
        chance, step = random.Random(f"dying {self.recipe.seed}"), self.cluster.step

        def die(action):
            self._note_action(action)
            if chance.random() < 0.5:
                raise Died

        def restarted():
            while True:
                with contextlib.suppress(Died):
                    return step()
                self.cluster.run_controllers()

        self.cluster.after_action, self.cluster.step = die, restarted

    def _note_action(self, action):
        super()._note_action(action)
        is_move = isinstance(action, actions.Advance) and action.disrupts and action.recovery.reason == "maintenance"
        if is_move and not action.workload.in_recovery and self.cluster.now < self.by:
            self.moves[action.workload.uid] += 1
            self.away.add(action.workload.uid)
            self.tally[judging.NO_ROOM] += not self._all_away_fit()

    def _all_away_fit(self):
        """Pods that are still ending take their room, unless they are those of a job that is away."""
        free = {name: NODE_GPUS for name in self.cluster.nodes if name not in self.due}
        for pod in self.cluster.pods.values():
            if pod.node in free and pod.workload not in self.away:
                free[pod.node] -= pod.requests[GPU]
        pods = (self.orders[name].size for name in self.away for _ in range(self.orders[name].pods))
        return oracle.fits(tuple(sorted(free.values())), tuple(sorted(pods, reverse=True)))

    def _admit(self, name):
        if name in self.away and any(pod.node for pod in self.cluster.pods_of(name)):
            self.tally[judging.OLD_CHECKPOINT] += 1
        super()._admit(name)

    def _schedule(self, newest=None):
        super()._schedule(newest)
        running = (name for name in self.away if self.cluster.workloads[name].running)
        self.away -= {name for name in running if all(pod.placed for pod in self.cluster.pods_of(name))}

    def ask(self, request):
        for node in self.due:
            self.cluster.api.patch("Node", node, {"metadata": {"annotations": {names.MAINTENANCE_ANNOTATION: request}}})

    def run_until_calm(self):
        for _ in range(ROUNDS):
            self.settle()
            self.cluster.now += PAUSE

    def on_due_nodes(self):
        return [job for job in self.state().jobs if self.due.intersection(job.nodes)]


def run(recipe):
    simulation = Maintained(recipe)
    cluster, tally = simulation.cluster, simulation.tally
    cluster.now += 100
    simulation.settle()
    simulation.forget_the_last_incident()
    before, present = simulation.state(), simulation.on_due_nodes()
    simulation.by = cluster.now + DEADLINE if recipe.work.has_deadline else simulation.by
    simulation.ask(
        json.dumps({"reason": "work", "by": timestamp(simulation.by)}) if recipe.work.has_deadline else "work"
    )

    simulation.run_until_calm()
    left = simulation.on_due_nodes()
    tally.update({"moved before the deadline": len(simulation.moves), "left running": len(left)})
    tally[judging.NOT_BACK] += len(simulation.away)
    tally[judging.TWICE] += any(count > 1 for count in simulation.moves.values())
    parked_for = {w.recovery.parked_for or w.recovery.was_parked_for for w in cluster.workloads.values() if w.recovery}
    tally[judging.IN_VAIN] += bool(parked_for & {job.name for job in left})
    tally[judging.MISSED] += _could_have_moved(before, present, left, simulation.due)

    if recipe.work.has_deadline:
        cluster.now = max(cluster.now, simulation.by)
        simulation.run_until_calm()
        tally[judging.NOT_EMPTY] += bool(simulation.on_due_nodes())
    simulation.ask(None)
    simulation.run_until_calm()
    is_kept = any(w.hold and not w.hold.earmark_for for w in cluster.workloads.values())
    tally[judging.NOT_GIVEN_BACK] += is_kept or any(node.cordoned for node in cluster.nodes.values())
    return +tally


def _could_have_moved(before, present, left, due):
    """Judged where one guaranteed job is alone on the nodes, since the oracle knows no turns."""
    if not (len(present) == 1 == len(left) and oracle.is_guaranteed(before, present[0])):
        return False
    others = tuple(job for job in before.jobs if job.name != present[0].name)
    rest = before._replace(jobs=others, healthy=tuple(node for node in before.healthy if node not in due))
    return oracle.cheapest(rest, present, sure=True) is not None
