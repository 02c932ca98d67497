"""Chooses a route for each recovering Workload in turn, so that no room is counted twice."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence

from backstop_core.text import listed
from backstop_reconciler.model.kubernetes import Pod
from backstop_reconciler.model.queueing import Usage, Workload
from backstop_reconciler.model.routes import Forecast, Route, Way
from backstop_reconciler.placement import fit
from backstop_reconciler.recovery import survival
from backstop_reconciler.schedulers.kueue import admission, doubts
from backstop_reconciler.schedulers.kueue.guarantee import Guarantors
from backstop_reconciler.schedulers.kueue.parking import search, sparing
from backstop_reconciler.schedulers.kueue.parking.borrowers import Borrowers, Limits
from backstop_reconciler.schedulers.kueue.parking.candidates import Parking
from backstop_reconciler.schedulers.kueue.quota import scheduling
from backstop_reconciler.schedulers.kueue.quota.ledger import Account, Ledger
from backstop_reconciler.schedulers.kueue.view import View

PREEMPTION_SECONDS = 15
"""How long we wait for Kueue to preempt. Before 0.16.9, 0.17.4 and 0.18 it can stall on a preemption for ever."""
SHORT_GRACE = 2
"""Seconds. Waiting for two such grace periods in turn is not worth taking the choice of victims from Kueue."""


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
        """With `spares`, other victims are sought for those that have a disruption budget or would not survive."""
        self._spares = spares
        self._view, self._ledger, self._room, self._moving = view, ledger, room, moving
        self._guarantors, self._prefers_parking = guarantors, prefers_parking
        self._borrowers = Borrowers(view, ledger, self._guarantor)
        self._heads: dict[Account, Workload] = {}

    def _guarantor(self, workload: Workload) -> Account | None:
        """In the ledger's tree, which also has the queues that our holds are about to get."""
        found, tree = self._guarantors.of(workload), self._ledger.tree
        return found and (tree.cohorts if found.is_cohort else tree.queues)[found.name]

    def route(self, workload: Workload, may_park: bool, spared: frozenset[str] = frozenset()) -> Route:
        """Decides for one Workload, and books what it will take. `spared` has the UIDs that it may not displace."""
        view, known = self._view, self._view.queue_of(workload)
        if not known:
            return Route(
                Way.WAIT_IN_QUEUE,
                Forecast("blocked"),
                f"LocalQueue {workload.local_queue} or its ClusterQueue is missing",
            )
        queue = self._ledger.tree.queues[known.name]
        closed = admission.barrier(view, workload, queue, None, view.snapshot.namespaces) or scheduling.stoppage(queue)
        if closed and _preempts(queue):
            # Kueue would choose its victims as soon as the queue opens, before we could weigh them.
            return Route(Way.STAY_INACTIVE, Forecast("blocked"), closed, eviction_is_futile=True)
        if why := admission.barrier(
            view, workload, queue, self._head_of_line(workload, queue), view.snapshot.namespaces
        ):
            return Route(Way.WAIT_IN_QUEUE, Forecast("blocked"), why)
        route = self._gentlest(workload, functools.partial(self._choose, workload, queue, may_park), spared)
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
        spared: frozenset[str],
    ) -> Route:
        """As `route`, for a job that keeps its quota. Kueue preempts no one for it."""
        replaces = sum(shape.count for shape in shapes)
        if self._ledger.lacks(workload):
            return Route(Way.WAIT_IN_QUEUE, Forecast("blocked"), "it must make room itself", replaces=replaces)
        self._room.thin(workload.uid, going)
        choose = functools.partial(self._choose_nodes, workload, shapes, may_park)
        route = dataclasses.replace(self._gentlest(workload, choose, spared | {workload.uid}), replaces=replaces)
        if route.has_room:
            self._book(workload, route, shapes)
        else:
            self._room.wait(workload.uid, shapes)
        return route

    def _gentlest(self, workload: Workload, choose: Callable[[Limits], Route], spared: frozenset[str]) -> Route:
        def described(care: sparing.Care | None) -> Route:
            route = choose(Limits(spared, care))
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
        doubt, exempt = doubts.doubt(self._view, workload, fit.unknown_rule(room, shapes)), ""
        is_hopeless = doubt.blocks or fit.volume_out_of_reach(room, shapes)
        if queue and may_park and self._guarantor(workload) and not is_hopeless:
            if found := self._search(workload, queue, limits, shapes):
                forecast = dataclasses.replace(found.forecast, victims=found.borrowers)
                return Route(Way.PARK, forecast, "no healthy node has room")
            exempt = self._exempt_borrowers(workload, queue, limits, shapes)
        why = "; ".join(filter(None, (fit.why_not(room, shapes), doubt.why if doubt.blocks else "", exempt)))
        return Route(Way.WAIT_IN_QUEUE, Forecast("blocked"), why)

    def _search(
        self, workload: Workload, queue: Account, limits: Limits, lacking: Sequence[fit.Shape] = ()
    ) -> Parking | None:
        return search.search(self._view, self._ledger, self._room, workload, queue, self._borrowers, limits, lacking)

    def _exempt_borrowers(
        self, workload: Workload, queue: Account, limits: Limits, lacking: Sequence[fit.Shape] = ()
    ) -> str:
        """For a job that has no room: says so if borrowers that we may not park would make it."""
        view = self._view
        if limits.care or not (view.ignores_any or view.observed or view.snapshot.refused):
            return ""
        found = self._search(workload, queue, limits._replace(minds_exemptions=False), lacking)
        causes = sorted({sparing.exemption(view, borrower) for borrower in found.borrowers} - {""}) if found else ()
        return f"parking borrowers would make room, but {listed(causes)}" if causes else ""

    def _book(self, workload: Workload, route: Route, shapes: Sequence[fit.Shape]) -> None:
        for victim in route.forecast.victims:
            self._ledger.remove(victim)
        self._room.evict({victim.uid for victim in route.forecast.victims})
        self._room.book(workload.uid, shapes)

    def keep(self, workload: Workload) -> Usage:
        """Books the quota that is kept for a job that must wait, and returns it."""
        known, claim = self._view.queue_of(workload), self._view.claim(workload)
        assert known
        queue, unheld = self._ledger.tree.queues[known.name], self._ledger.without_holds()
        kept = {
            flavor_resource: amount for flavor_resource, amount in claim.items() if flavor_resource.resource != "pods"
        }
        for flavor_resource, amount in self._view.gpu_usage(claim).items():
            # Beside a hold it could turn the queue into a borrower, and expose its healthy jobs to preemption.
            if amount <= unheld.unused(queue, flavor_resource):
                kept[flavor_resource] = min(amount, self._ledger.unused(queue, flavor_resource))
        if not any(amount > 0 for amount in self._view.gpu_usage(kept).values()):
            return {}
        self._ledger.charge(
            queue, kept := {flavor_resource: amount for flavor_resource, amount in kept.items() if amount > 0}
        )
        return kept

    def _head_of_line(self, workload: Workload, queue: Account) -> Workload | None:
        if not queue.spec.policy.strict_fifo:
            return None
        pending = self._view.pending_in(queue.name)
        ahead = (other for other in pending if other.uid not in self._moving and other.rank[:2] < workload.rank[:2])
        return self._heads.get(queue) or min(ahead, key=lambda other: other.rank, default=None)

    def _choose(self, workload: Workload, queue: Account, may_park: bool, limits: Limits) -> Route:
        view = self._view
        foreseen = admission.foresee(view, self._ledger, self._room, workload, queue)
        forecast, sees_nodes = foreseen.whole, foreseen.sees_nodes
        admits = forecast.outcome != "blocked"
        had = {flavor_resource.resource: flavor_resource.flavor for flavor_resource in view.claim(workload)}
        shapes = foreseen.shapes or fit.gang(workload, forecast.flavors or [had] * len(workload.pod_sets), view.flavors)
        if why := fit.volume_out_of_reach(self._room, shapes):
            return Route(Way.STAY_INACTIVE, forecast, why, eviction_is_futile=True)
        doubt = doubts.doubt(view, workload, fit.unknown_rule(self._room, shapes))
        # A preempted hold frees quota, but no GPU.
        pods_fit = (
            foreseen.pods_fit
            and not any(victim.hold or victim.uid in limits.spared for victim in foreseen.forecast.victims)
            and not self._borrows_only_through_our_hold(foreseen.forecast, queue)
        )
        seated = admits and pods_fit
        owns_all = self._ledger.owner_of(queue, forecast.usage) is queue and queue.spec.policy.reclaim != "Never"

        moves = search.changed_flavor(view, workload, forecast)
        if admits and sees_nodes and (seated or owns_all) and not moves:
            return Route(Way.KUEUE, forecast)
        if seated and forecast.victims and doubt.blocks:
            return Route(Way.STAY_INACTIVE, forecast, doubt.why, may_get_room=True)
        objection = self._objection(forecast.victims, limits.care)
        overdue = bool(forecast.victims) and self._is_overdue(workload)
        unforeseeable = doubts.of_victims(view, forecast)
        acceptable = seated and not objection and not overdue and not (unforeseeable and workload.running)
        rivals = doubts.of_order(view, workload, queue.spec)
        cost = self._borrowers.cost(forecast.victims)[0]
        # Once the job is back in the queue, Kueue may already be preempting, and a second choice would add to that.
        competes = workload.pending or (workload.requeued and not workload.running)
        late = bool(forecast.victims) and (self._prefers_parking or self._preempts_late(workload))
        by_kueue = Route(Way.KUEUE, forecast, doubt.why or rivals.why or unforeseeable)
        if acceptable and (competes or (cost <= search.node_gpus(view, workload) and not (late or moves))):
            return by_kueue
        doubt = doubt if doubt.blocks else rivals
        may_park = may_park and not doubt.blocks and _preempts(queue)
        may_park = may_park and bool(self._guarantor(workload))
        if may_park and (found := self._search(workload, queue, limits)):
            parked = dataclasses.replace(found.forecast, victims=found.borrowers)
            saves, also_moves = (
                cost - self._borrowers.cost(found.borrowers)[0],
                search.changed_flavor(view, workload, parked),
            )
            if seated and moves and not also_moves:
                return Route(Way.PARK, parked, f"Kueue would move it {moves}")
            is_better = (saves > 0 or (late and saves == 0)) and bool(moves) == bool(also_moves)
            if is_better or not acceptable:
                return Route(
                    Way.PARK, parked, unforeseeable or _why_not_kueue(forecast, seated, objection, overdue, saves > 0)
                )
        if seated or (admits and sees_nodes and owns_all):
            # We have no better choice, and the queue's own policy allows Kueue's.
            return by_kueue
        route = _without_room(foreseen, pods_fit)
        obstacle = fit.obstacle(self._room, shapes)
        # Pending pods are what makes an autoscaler add nodes.
        may_grow = admits and not set(had.values()).isdisjoint(view.settings.recovery.autoscaled_flavors)
        if obstacle and not may_grow and self._may_preempt_later(workload, queue):
            route = dataclasses.replace(route, way=Way.STAY_INACTIVE)
        rule = fit.why_not(foreseen.room, shapes) if foreseen.room and not self._room.is_plain(shapes) else ""
        exempt = self._exempt_borrowers(workload, queue, limits) if may_park and not obstacle else ""
        causes = route.why, obstacle or ("" if foreseen.pods_fit else rule), doubt.why if doubt.blocks else "", exempt
        why = "; ".join(filter(None, causes))
        return dataclasses.replace(route, why=why, may_get_room=not (queue.spec.stopped or obstacle))

    def _may_preempt_later(self, workload: Workload, queue: Account) -> bool:
        """Whether Kueue could come to preempt for it. Once other jobs change, Kueue is quicker than we are."""
        later = admission.foresee(self._view, self._ledger.only_holds(), None, workload, queue)
        return _preempts(queue) and later.whole.outcome != "blocked" and not later.sees_nodes

    def _objection(self, victims: Collection[Workload], care: sparing.Care | None) -> str:
        """Which of Kueue's victims we would rather spare, in words."""
        view = self._view
        if labelled := next(filter(None, (view.ignoring(victim) for victim in victims if not victim.hold)), ""):
            return f"a job of the exempt {labelled}"
        # Kueue may readmit its victim at any time. We wait until that is safe.
        if any(survival.lingering(view, victim) for victim in victims):
            return "a job that fails if it resumes while its old pods are ending"
        if care and not care.chosen.issuperset(sparing.harms(view, victims, self._ledger.lacks)):
            return "work that does not survive it, or against a disruption budget"
        return "a job of a higher priority" if care and not all(care.allows(view, victim) for victim in victims) else ""

    def _borrows_only_through_our_hold(self, forecast: Forecast, claimant: Account) -> bool:
        """Whether Kueue would preempt in a queue that borrows only because one of our holds is in it."""
        others = {victim.queue for victim in forecast.victims} - {claimant.name}
        unheld = self._ledger.without_holds() if others else self._ledger
        return not all(unheld.borrows(unheld.tree.queues[name], forecast.usage) for name in others)

    def _preempts_late(self, workload: Workload) -> bool:
        """Whether the grace period of Kueue's victims would begin only once the job's own has ended."""
        slow = workload.running and any(pod_set.grace > SHORT_GRACE for pod_set in workload.pod_sets)
        return slow and survival.returns_only_when_gone(self._view, workload)

    def _is_overdue(self, workload: Workload) -> bool:
        due = workload.recovery.preemption_due if workload.recovery and workload.pending else 0
        return bool(due) and self._view.now - due >= PREEMPTION_SECONDS


def _preempts(queue: Account) -> bool:
    return (queue.spec.policy.reclaim, queue.spec.policy.within_queue) != ("Never", "Never")


def _without_room(foreseen: admission.Admission, pods_fit: bool) -> Route:
    forecast = foreseen.whole
    if forecast.outcome == "blocked":
        # With partial admission, Kueue would go on to preempt for fewer pods.
        why, harms = "; ".join(forecast.reasons), bool(foreseen.forecast.victims) and not pods_fit
    else:
        why = "no set of healthy nodes has room for all its pods"
        # In a queue with our admission check it would be turned back, again and again.
        harms = bool(forecast.victims or foreseen.checked) and not foreseen.sees_nodes
    return Route(Way.STAY_INACTIVE, foreseen.forecast, why) if harms else Route(Way.WAIT_IN_QUEUE, forecast, why)


def _why_not_kueue(forecast: Forecast, seated: bool, objection: str, overdue: bool, cheaper: bool) -> str:
    if seated and overdue:
        return "Kueue has not preempted for it"
    if seated and not (objection or cheaper):
        return "Kueue would preempt only after other pods have had their grace period"
    if seated:
        return f"Kueue would preempt {objection or 'more than is needed'}"
    if forecast.outcome == "blocked":
        return f"Kueue would not reclaim for it ({forecast.reasons[0]})"
    return "Kueue's own choice would leave no nodes on which all its pods fit"
