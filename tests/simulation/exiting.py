"""The simulation with every kind of Job and every exit code. It judges by a Job controller of its own."""

from collections import Counter

from tests.simulation import judging, oracle, recipes
from tests.simulation.simulated import Simulation


def fate(order, is_marked, is_tracked):
    """What Kubernetes does to a Job when one of its running pods is deleted: "ends", "shrinks" or nothing."""
    if order.kind == "work queue with a pod done" or (
        order.kind == "work queue" and is_tracked and not order.exit_code
    ):
        return "ends"
    if not order.exit_code:
        return "shrinks" if is_tracked else ""
    for rule in recipes.FAILURE_RULES[order.rules]:
        codes = rule.get("onExitCodes")
        if (order.exit_code in codes["values"]) == (codes["operator"] == "In") if codes else is_marked:
            return "ends" if rule["action"] == "FailJob" else ""
    return ""


class Exiting(Simulation):
    def manifest(self, order):
        job = super().manifest(order)
        job["spec"]["podFailurePolicy"] = {"rules": recipes.FAILURE_RULES[order.rules]}
        if order.kind.startswith("work queue"):
            del job["spec"]["completions"]
        else:
            job["spec"]["completionMode"] = order.kind
        return job | {"status": {"succeeded": int(order.kind == "work queue with a pod done")}}

    def is_last_resort(self, name, incident):
        """It was told so, and no borrowers that are sure to survive and have no higher priority would have done."""
        told = self.cluster.told(name)
        claimants = tuple(claimant for claimant, victims in incident.stopped_for.items() if name in victims)
        if not (claimants and ("LastResort" in told or "last resort" in told.get("Parked", ""))):
            return False
        # The oracle judges one gang at a time, as it was at the fault.
        if len(incident.broken) > 1 or claimants != incident.broken or incident.opted_in:
            return True
        [gang] = (job for job in incident.before.jobs if job.name in incident.broken)
        rest = incident.before._replace(jobs=tuple(job for job in incident.before.jobs if job != gang))

        def may_go(order):
            may_end = any(
                fate(order._replace(exit_code=code), order.rules.startswith("ignore"), False)
                for code in recipes.EXIT_CODES
            )
            return order.priority <= self.orders[name].priority and not may_end

        spared = frozenset(order.name for order in self.orders.values() if not may_go(order))
        return oracle.cheapest(rest._replace(spared=spared), [gang], sure=True) is None


def run(recipe):
    simulation, tally = Exiting(recipe), Counter()
    incident = simulation.incident(recipe.waves[0])
    fates = {}
    for name, is_marked, is_tracked, is_for_backlog in simulation.cluster.stops:
        if not is_for_backlog:
            fates[name] = fates.get(name) or fate(simulation.orders[name], is_marked, is_tracked)
    for name, what in fates.items():
        order = simulation.orders[name]
        tally[f"jobs moved whose pods exit with {order.exit_code}"] += 1
        tally[f"jobs moved of the kind: {order.kind}"] += 1
        if what:
            tally[
                "borrowers that ended as a last resort" if simulation.is_last_resort(name, incident) else judging.ENDED
            ] += 1
    tally["jobs that kept their healthy pods"] += sum(
        name in fates and name not in incident.requeued for name in set(incident.broken)
    )
    tally["jobs left alone that would not survive"] += sum(
        "WouldNotSurvive" in simulation.cluster.told(n) for n in set(incident.broken)
    )
    return +tally
