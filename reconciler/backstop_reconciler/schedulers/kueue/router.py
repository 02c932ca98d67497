"""Chooses between Kueue's preemption, parking and waiting for one job after another, and books what each takes."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from backstop_core.text import listed
from backstop_reconciler.model.decisions import Forecast, Route, Way
from backstop_reconciler.model.kubernetes import Pod
from backstop_reconciler.model.queueing import Usage, Workload
from backstop_reconciler.placement import fit
from backstop_reconciler.recovery import survival
from backstop_reconciler.schedulers.kueue import admission, doubts, kueue_option
from backstop_reconciler.schedulers.kueue.guarantee import Guarantors
from backstop_reconciler.schedulers.kueue.parking import search, sparing
from backstop_reconciler.schedulers.kueue.parking.borrowers import Borrowers, Limits
from backstop_reconciler.schedulers.kueue.quota import scheduling
from backstop_reconciler.schedulers.kueue.quota.ledger import Account, Ledger
from backstop_reconciler.schedulers.kueue.view import View

SHORT_GRACE = 2
"""With a grace period of this many seconds or fewer, Kueue is left to preempt. Parking would save too little time."""
BY_TOPOLOGY = "under its Topology, Kueue may still preempt jobs for it that we do not park"


class _Exempt(NamedTuple):
    """Why the borrowers that would make room may not be parked."""

    why: str = ""
    by_label: bool = False


class Router:
    def __init__(
        self,
        view: View,
        ledger: Ledger,
        room: fit.Room,
        guarantors: Guarantors,
        moving: Collection[str],
        prefers_parking: bool = False,
        spares: bool = False,
    ) -> None:
        """With `prefers_parking`, parking is chosen over a preemption that costs the same.

        With `spares`, other victims are sought for those that have a disruption budget or would not survive.
        """
        self._spares = spares
        self._view, self._ledger, self._room, self._moving = view, ledger, room, moving
        self._guarantors, self._prefers_parking = guarantors, prefers_parking
        self._borrowers = Borrowers(view, ledger, self._guarantor)
        self._heads: dict[Account, Workload] = {}

    def _guarantor(self, workload: Workload) -> Account | None:
        """In the ledger's tree, which also has the queues that our holds are about to get."""
        found, tree = self._guarantors.of(workload), self._ledger.tree
        return found and (tree.cohorts if found.is_cohort else tree.queues)[found.name]

    def route(
        self, workload: Workload, may_park: bool, untouchable: frozenset[str] = frozenset(), ahead: bool = False
    ) -> Route:
        """Routes one Workload, and books what it takes. `untouchable` has the UIDs that may not be victims.

        With `ahead`, its room must be made before it stops.
        """
        view, known = self._view, self._view.queue_of(workload)
        if not known:
            return Route(
                Way.WAIT_IN_QUEUE,
                Forecast("blocked"),
                f"LocalQueue {workload.local_queue} or its ClusterQueue is missing",
            )
        queue = self._ledger.tree.queues[known.name]
        closed = admission.barrier(view, workload, queue, None) or scheduling.stoppage(queue)
        if closed and _preempts(queue):
            # Kueue would choose its victims as soon as the queue opens, before we could weigh them.
            return Route(Way.STAY_INACTIVE, Forecast("blocked"), closed, eviction_is_futile=True)
        if why := admission.barrier(view, workload, queue, self._head_of_line(workload, queue)):
            return Route(Way.WAIT_IN_QUEUE, Forecast("blocked"), why)
        choose = functools.partial(self._choose_ahead if ahead else self._choose, workload, queue, may_park)
        route = self._gentlest(workload, choose, untouchable)
        if route.has_room:
            self._ledger.charge(queue, route.forecast.usage)
            self._book(workload, route, fit.gang(workload, route.forecast.flavors, view.flavors))
        elif route.way == Way.WAIT_IN_QUEUE and route.forecast.outcome == "blocked":
            self._heads.setdefault(queue, workload)
        return route

    def route_pods(
        self,
        workload: Workload,
        going: Collection[Pod],
        shapes: Sequence[fit.Shape],
        may_park: bool,
        untouchable: frozenset[str],
    ) -> Route:
        """As `route`, for a job that keeps its quota. Kueue preempts no one for it."""
        replaces = sum(shape.count for shape in shapes)
        if self._ledger.lacks(workload):
            return Route(Way.WAIT_IN_QUEUE, Forecast("blocked"), "it must make room itself", replaces=replaces)
        self._room.thin(workload.uid, going)
        choose = functools.partial(self._choose_nodes, workload, shapes, may_park)
        route = dataclasses.replace(self._gentlest(workload, choose, untouchable | {workload.uid}), replaces=replaces)
        if route.has_room:
            self._book(workload, route, shapes)
        else:
            self._room.wait(workload.uid, shapes)
        return route

    def _gentlest(self, workload: Workload, choose: Callable[[Limits], Route], untouchable: frozenset[str]) -> Route:
        def described(care: sparing.Care | None) -> Route:
            route = choose(Limits(untouchable, care))
            if not route.gets_quota:
                return route
            change = search.changed_flavor(self._view, workload, route.forecast)
            return dataclasses.replace(
                route,
                last_resort=sparing.harms(self._view, route.forecast.victims, self._ledger.lacks),
                flavor_change=change and f"it is expected to move {change}",
            )

        first = described(None)
        return sparing.gentlest(first, described) if self._spares and first.last_resort else first

    def _choose_nodes(self, workload: Workload, shapes: Sequence[fit.Shape], may_park: bool, limits: Limits) -> Route:
        room, queue = self._room, self._ledger.tree.queues.get(workload.queue)
        if room.fits(shapes):
            return Route(Way.KUEUE, search.as_admitted(workload))
        doubt, exempt = doubts.doubt(self._view, workload, fit.unknown_rule(room, shapes)), _Exempt()
        is_hopeless = doubt.blocks or fit.volume_out_of_reach(room, shapes)
        if queue and may_park and self._guarantor(workload) and not is_hopeless:
            if parked := self._search(workload, queue, limits, shapes):
                return Route(Way.PARK, parked, "no healthy node has room")
            exempt = self._exempt_borrowers(workload, queue, limits, shapes)
        why = "; ".join(filter(None, (fit.why_not(room, shapes), doubt.why if doubt.blocks else "", exempt.why)))
        return Route(Way.WAIT_IN_QUEUE, Forecast("blocked"), why, blocked_by_label=exempt.by_label)

    def _search(
        self, workload: Workload, queue: Account, limits: Limits, lacking: Sequence[fit.Shape] = ()
    ) -> Forecast | None:
        return search.search(self._view, self._ledger, self._room, workload, queue, self._borrowers, limits, lacking)

    def _exempt_borrowers(
        self, workload: Workload, queue: Account, limits: Limits, lacking: Sequence[fit.Shape] = ()
    ) -> _Exempt:
        """For a job that has no room: says so if borrowers that we may not park would make it."""
        view = self._view
        if limits.care or not (view.ignores_any or view.observed or view.snapshot.refused):
            return _Exempt()
        found = self._search(workload, queue, limits._replace(minds_exemptions=False), lacking)
        causes = sorted({sparing.exemption(view, borrower) for borrower in found.victims} - {""}) if found else ()
        if not (found and causes):
            return _Exempt()
        return _Exempt(
            f"parking borrowers would make room, but {listed(causes)}", any(map(view.ignoring, found.victims))
        )

    def _book(self, workload: Workload, route: Route, shapes: Sequence[fit.Shape]) -> None:
        for victim in route.forecast.victims:
            self._ledger.remove(victim)
        self._room.evict({victim.uid for victim in route.forecast.victims})
        self._room.book(workload.uid, shapes)

    def reserve(self, workload: Workload) -> Usage:
        """Books the quota that is kept for a job that must wait, and returns it."""
        known, claim = self._view.queue_of(workload), self._view.claim(workload)
        assert known
        queue, unheld = self._ledger.tree.queues[known.name], self._ledger.without_holds()
        kept = {claimed: amount for claimed, amount in claim.items() if claimed.resource != "pods"}
        for gpus, amount in self._view.gpu_usage(claim).items():
            # Beside a hold it could turn the queue into a borrower, and expose its healthy jobs to preemption.
            if amount <= unheld.unused(queue, gpus):
                kept[gpus] = min(amount, self._ledger.unused(queue, gpus))
        if not any(amount > 0 for amount in self._view.gpu_usage(kept).values()):
            return {}
        self._ledger.charge(queue, kept := {claimed: amount for claimed, amount in kept.items() if amount > 0})
        return kept

    def _head_of_line(self, workload: Workload, queue: Account) -> Workload | None:
        if not queue.spec.policy.strict_fifo:
            return None
        pending = self._view.pending_in(queue.name)
        ahead = (other for other in pending if other.uid not in self._moving and other.rank[:2] < workload.rank[:2])
        return self._heads.get(queue) or min(ahead, key=lambda other: other.rank, default=None)

    def _choose(self, workload: Workload, queue: Account, may_park: bool, limits: Limits) -> Route:
        view = self._view
        option = kueue_option.of(view, self._ledger, self._room, workload, queue, limits)
        forecast = option.forecast
        if why := fit.volume_out_of_reach(self._room, option.shapes):
            return Route(Way.STAY_INACTIVE, forecast, why, eviction_is_futile=True)
        if option.places_gang and option.admission.sees_nodes and not option.flavor_change:
            return Route(Way.KUEUE, forecast)
        of_pods = doubts.doubt(view, workload, fit.unknown_rule(self._room, option.shapes))
        if option.places_gang and forecast.victims and of_pods.blocks:
            return Route(Way.STAY_INACTIVE, forecast, of_pods.why, may_get_room=True)
        of_order = doubts.of_order(view, workload, queue.spec)
        by_kueue = Route(Way.KUEUE, forecast, of_pods.why or of_order.why or doubts.of_victims(view, forecast))
        blocking_doubt = next((doubt.why for doubt in (of_pods, of_order) if doubt.blocks), "")
        may_park = may_park and not blocking_doubt and _preempts(queue) and bool(self._guarantor(workload))
        if may_park and (by_parking := self._park_if_better(workload, queue, option, limits)):
            return by_parking
        if option.places_gang:
            return by_kueue
        return self._wait(workload, queue, option, blocking_doubt, limits if may_park else None)

    def _choose_ahead(self, workload: Workload, queue: Account, may_park: bool, limits: Limits) -> Route:
        """Kueue preempts only for a job that has stopped, so room is made by parking or not at all."""
        view = self._view
        option = kueue_option.of(view, self._ledger, self._room, workload, queue, limits)
        of_pods = doubts.doubt(view, workload, fit.unknown_rule(self._room, option.shapes))
        for doubt in (of_pods, doubts.of_order(view, workload, queue.spec)):
            if doubt.blocks:
                return Route(Way.WAIT_IN_QUEUE, Forecast("blocked"), doubt.why)
        is_free = option.places_gang and not option.forecast.victims
        may_park = may_park and _preempts(queue) and bool(self._guarantor(workload))
        parked = self._search(workload, queue, limits) if may_park and (option.flavor_change or not is_free) else None
        if parked and parked.victims and not (is_free and search.changed_flavor(view, workload, parked)):
            return Route(Way.PARK, parked, "it runs on until its new room is free")
        if is_free:
            return Route(Way.KUEUE, option.forecast)
        exempt = self._exempt_borrowers(workload, queue, limits) if may_park else _Exempt()
        why = "; ".join(filter(None, (self._why_none_ahead(option), exempt.why)))
        return Route(Way.WAIT_IN_QUEUE, Forecast("blocked"), why)

    def _why_none_ahead(self, option: kueue_option.KueueOption) -> str:
        if option.forecast.outcome == "blocked":
            return "; ".join(option.forecast.reasons)
        if option.places_gang or self._room.fits(option.shapes):
            return "Kueue would have to preempt a job that we may not park, and does so only once this one has stopped"
        return fit.why_not(self._room, option.shapes)

    def _park_if_better(
        self, workload: Workload, queue: Account, option: kueue_option.KueueOption, limits: Limits
    ) -> Route | None:
        view, victims = self._view, option.forecast.victims
        drawback = kueue_option.drawback(view, self._ledger, workload, option, limits.care)
        cost = self._borrowers.cost(victims)[0]
        wins_ties = bool(victims) and (self._prefers_parking or self._preempts_late(workload))
        # Once the job is back in the queue, Kueue may already be preempting, and a second choice would add to that.
        competes = workload.pending or (workload.requeued and not workload.running)
        could_improve = cost > search.node_gpus(view, workload) or wins_ties or bool(option.flavor_change)
        delay = self._borrowers.delay(workload, victims)
        could_improve = could_improve or delay > SHORT_GRACE
        is_worth_a_search = drawback or (could_improve and not competes)
        if not (is_worth_a_search and (parked := self._search(workload, queue, limits))):
            return None
        keeps_flavor = not search.changed_flavor(view, workload, parked)
        if option.places_gang and option.flavor_change and keeps_flavor:
            return Route(Way.PARK, parked, f"Kueue would move it {option.flavor_change}")
        why = drawback or self._advantage(workload, victims, parked.victims, wins_ties)
        if drawback or (why and keeps_flavor != bool(option.flavor_change)):
            return Route(Way.PARK, parked, doubts.of_victims(view, option.forecast) or why)
        return None

    def _advantage(
        self, workload: Workload, preempted: Sequence[Workload], parked: Sequence[Workload], wins_ties: bool
    ) -> str:
        """Why parking is better than an acceptable preemption, or nothing if it is not."""
        cost, delay = self._borrowers.cost, functools.partial(self._borrowers.delay, workload)
        if (saved := cost(preempted)[0] - cost(parked)[0]) > 0:
            return "Kueue would preempt more than is needed"
        if not saved and cost(parked)[1] <= cost(preempted)[1] and delay(preempted) - delay(parked) > SHORT_GRACE:
            return "Kueue would preempt a job whose nodes take longer to be of use"
        return (
            "Kueue would preempt only after other pods have had their grace period" if wins_ties and not saved else ""
        )

    def _wait(
        self, workload: Workload, queue: Account, option: kueue_option.KueueOption, doubt: str, searched: Limits | None
    ) -> Route:
        """The route of a job that has no room. `searched` has the limits of the search for borrowers, if one ran."""
        foreseen, route = option.admission, _without_room(option)
        obstacle, way = fit.obstacle(self._room, option.shapes), route.way
        if obstacle and not self._may_get_new_nodes(workload, option) and self._may_preempt_later(workload, queue):
            way = Way.STAY_INACTIVE
        rule = obstacle
        if not obstacle and foreseen.room and not (foreseen.pods_fit or self._room.is_plain(option.shapes)):
            rule = fit.why_not(foreseen.room, option.shapes)
        exempt = self._exempt_borrowers(workload, queue, searched) if searched and not obstacle else _Exempt()
        chance = self._left_to_chance(workload, queue, option, searched) if searched and not obstacle else ""
        may_get_room = not (queue.spec.stopped or obstacle)
        unforeseen = BY_TOPOLOGY if foreseen.sees_nodes and may_get_room and _preempts(queue) else ""
        why = "; ".join(filter(None, (chance,) if chance else (route.why, rule, doubt, exempt.why, unforeseen)))
        return Route(
            way,
            route.forecast,
            why,
            may_get_room=may_get_room,
            blocked_by_label=exempt.by_label,
            needs_topology=bool(chance),
        )

    def _left_to_chance(
        self, workload: Workload, queue: Account, option: kueue_option.KueueOption, limits: Limits
    ) -> str:
        """Says so if parking would make room, but the scheduler might not put the pods there."""
        if not any(shape.placement.rules.near for shape in option.shapes):
            return ""
        is_borrower, room = self._borrowers.open_to(workload, queue, self._ledger, limits), self._room.fork()
        room.evict({w.uid for w in self._view.workloads.values() if is_borrower(w.uid) and not self._guarantor(w)})
        return fit.left_to_chance(room, option.shapes)

    def _may_get_new_nodes(self, workload: Workload, option: kueue_option.KueueOption) -> bool:
        """Pending pods are what makes an autoscaler add nodes."""
        autoscaled = self._view.settings.recovery.autoscaled_flavors
        return option.forecast.outcome != "blocked" and any(c.flavor in autoscaled for c in self._view.claim(workload))

    def _may_preempt_later(self, workload: Workload, queue: Account) -> bool:
        """Whether Kueue could come to preempt for it. Once other jobs change, Kueue is quicker than we are."""
        later = admission.foresee(self._view, self._ledger.only_holds(), None, workload, queue)
        return _preempts(queue) and later.whole.outcome != "blocked" and not later.sees_nodes

    def _preempts_late(self, workload: Workload) -> bool:
        """Whether the grace period of Kueue's victims would begin only once the job's own has ended."""
        slow = workload.running and workload.grace > SHORT_GRACE
        return slow and survival.returns_only_when_gone(self._view, workload)


def _preempts(queue: Account) -> bool:
    return (queue.spec.policy.reclaim, queue.spec.policy.within_queue) != ("Never", "Never")


def _without_room(option: kueue_option.KueueOption) -> Route:
    foreseen, forecast = option.admission, option.forecast
    if forecast.outcome == "blocked":
        # With partial admission, Kueue would go on to preempt for fewer pods.
        why, harms = "; ".join(forecast.reasons), bool(foreseen.forecast.victims) and not option.pods_fit
    else:
        why = "no set of healthy nodes has room for all its pods"
        # In a queue with our admission check it would be turned back, again and again.
        harms = bool(forecast.victims or foreseen.checked) and not foreseen.sees_nodes
    return Route(Way.STAY_INACTIVE, foreseen.forecast, why) if harms else Route(Way.WAIT_IN_QUEUE, forecast, why)
