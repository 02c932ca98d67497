"""Which borrowers are spared. An operator's exemption always counts, and a tenant's own settings never raise a cost.

Victims are first chosen as if no borrower had a disruption budget or work that would not survive. Such a borrower is
then spared only if others of its priority or lower will do, so it can neither block a job nor shift its eviction up.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from backstop_core import names
from backstop_reconciler.model.decisions import Route
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.recovery import survival
from backstop_reconciler.recovery.budgets import Budgets, named
from backstop_reconciler.schedulers.kueue.view import View

SINGLE_TRIES = 4
"""If not all such victims can be spared, this many are tried one by one."""


class Care(NamedTuple):
    """Limits a second choice of victims."""

    chosen: frozenset[str]
    """The UIDs of the first choice's victims that may go again, whatever their priority and their settings."""
    highest: int
    """Any other victim may have this priority at most. It must survive, and its budget must allow it."""

    def allows(self, view: View, borrower: Workload) -> bool:
        return borrower.uid in self.chosen or (borrower.priority <= self.highest and not _fate(view, borrower))


def exemption(view: View, borrower: Workload) -> str:
    """Why we may not park this job, if we may not. Kueue may preempt it all the same."""
    if labelled := view.ignoring(borrower):
        return f"{labelled} has the label {names.IGNORE_LABEL}"
    if borrower.uid in view.snapshot.refused:
        return f"the API server refuses to let us park them ({view.snapshot.refused[borrower.uid]})"
    if view.runs_on_observed(borrower):
        return "they run on nodes in observe mode"
    return "they belong to a MultiKueue manager" if borrower.from_multikueue else ""


def harms(view: View, victims: Collection[Workload], has_left: Callable[[Workload], bool]) -> dict[str, str]:
    """By UID: why each of these should be spared, if all were evicted together."""
    jobs, budgets = [victim for victim in victims if not victim.hold], Budgets(view, lambda job, _: has_left(job))
    whole = budgets.cost(pod for job in jobs for pod in view.pods_of[job.uid])
    found = {}
    for job in jobs:
        broken = (budget for budget in budgets.cost_of(job) if whole[budget] > budgets.spare(budget))
        if why := _fate(view, job) or next((f"{named(budget)} is against it" for budget in broken), ""):
            found[job.uid] = why
    return found


def _fate(view: View, borrower: Workload) -> str:
    if (key := ("fate", borrower.uid)) not in view.cache:
        pods = view.pods_of[borrower.uid]
        found = survival.of_eviction(view, borrower, kills_pods=not pods or any(pod.node for pod in pods))
        is_unmarkable = found.marks and borrower.uid in view.snapshot.refused
        view.cache[key] = found.why or ("its pods cannot be marked DisruptionTarget" if is_unmarkable else "")
    return str(view.cache[key])


def gentlest(first: Route, choose: Callable[[Care], Route]) -> Route:
    """The route that harms the fewest borrowers, of those that are no worse for the job."""
    best = first
    for uids in _to_spare(first):
        if spared := [victim for victim in best.forecast.victims if victim.uid in uids & best.last_resort.keys()]:
            chosen = frozenset(victim.uid for victim in best.forecast.victims) - uids
            other = choose(Care(chosen, min(victim.priority for victim in spared)))
            keeps_flavor = other.flavor_change in ("", first.flavor_change)
            if other.has_room and keeps_flavor and _is_gentler(other, best, chosen, spared):
                best = other
    return best


def _to_spare(route: Route) -> Iterator[frozenset[str]]:
    harmed = [victim for victim in route.forecast.victims if victim.uid in route.last_resort]
    yield frozenset(route.last_resort)
    if len(harmed) > 1:
        harmed.sort(key=lambda victim: victim.preemption_order, reverse=True)
        yield from (frozenset({victim.uid}) for victim in harmed[:SINGLE_TRIES])


def _is_gentler(other: Route, best: Route, chosen: Collection[str], spared: Collection[Workload]) -> bool:
    """Where we find no borrowers to park, the route is Kueue's own choice, which knows nothing of our limits."""
    added = (victim for victim in other.forecast.victims if victim.uid not in chosen)
    within = all(victim.priority <= min(w.priority for w in spared) for victim in added)
    return within and len(other.last_resort) < len(best.last_resort)


def is_fair(gentle: Mapping[str, Route], first: Mapping[str, Route]) -> bool:
    """Whether sparing has cost no other job its room, nor made it take a borrower of a higher priority."""

    def highest(routes: Mapping[str, Route]) -> float:
        victims = (victim for route in routes.values() if route.has_room for victim in route.forecast.victims)
        return max((victim.priority for victim in victims), default=float("-inf"))

    keeps_room = all(gentle[uid].has_room for uid, route in first.items() if route.has_room)
    return keeps_room and highest(gentle) <= highest(first)
