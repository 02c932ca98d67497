"""The cheapest borrowers to park so that a guaranteed gang gets both its nodes and its quota.

A greedy search clears the cheapest node, then the next. It scales, but an early choice can use up what a queue
borrows on the wrong node. So if it fails, or costs more than a node, a bounded search backtracks.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from backstop_reconciler.model.decisions import Forecast, flavor_change
from backstop_reconciler.model.queueing import FlavorResource, Workload
from backstop_reconciler.placement import fit
from backstop_reconciler.schedulers.kueue.parking.borrowers import Borrowers, Excess, Limits
from backstop_reconciler.schedulers.kueue.parking.candidates import Trial, slots_without
from backstop_reconciler.schedulers.kueue.parking.failed_searches import is_large
from backstop_reconciler.schedulers.kueue.quota import scheduling
from backstop_reconciler.schedulers.kueue.quota.ledger import Account, Ledger
from backstop_reconciler.schedulers.kueue.view import View

NODES_COMPARED = 16
"""In a large cluster only the nodes of the smallest borrowers are compared, this many more than the pods."""
NODES_REVISITED = 8
"""Each step compares anew this many of the nodes that earlier choices have partly emptied, the emptiest first."""
BACKTRACK_CANDIDATES = 64
"""Backtracking looks only at this many borrowers, the smallest, and at this many of their nodes."""
BACKTRACK_STEPS = 2000
"""Backtracking gives up after weighing this many next steps. Seating 8 pods counts as one."""
BACKTRACK_PODS = 16
"""Backtracking is skipped for a gang with more pods than this left to place, since so few tries would not help."""
SECOND_LOOKS = 4
"""In a large cluster, only this many of the jobs that recover at once backtrack to improve a plan that they have."""


def search(
    view: View,
    ledger: Ledger,
    room: fit.Room,
    claimant: Workload,
    queue: Account,
    borrowers: Borrowers,
    limits: Limits,
    lacking: Sequence[fit.Shape] = (),
) -> Forecast | None:
    """Kueue's forecast once the borrowers have gone, with those borrowers as its victims.

    With `lacking`, the claimant keeps its quota, and needs only nodes for these pods.
    """
    eligible, found = borrowers.open_to(claimant, queue, ledger, limits), []
    for aim in [as_admitted(claimant)] if lacking else _aims(view, ledger, claimant, queue, borrowers, eligible):
        trial = Trial(view, ledger, room, claimant, queue, borrowers, eligible, aim, lacking, limits.care)
        for_nodes = trial.question(), limits, frozenset(view.snapshot.refused)
        for_quota = for_nodes, queue.name, tuple(aim.usage.items()), ledger.held
        if any(borrowers.failures.has(question, claimant, ledger, aim.usage) for question in (for_nodes, for_quota)):
            continue
        tries = [_Greedy(trial, shapes) for shapes in trial.targets()]
        best = min(filter(None, map(_Greedy.run, tries)), key=lambda plan: trial.price(plan.victims), default=None)
        if _is_worth_backtracking(trial, best):
            borrowers.second_looks += bool(best)
            best = _Backtracking(trial, best).run()
        if best:
            found.append(((bool(changed_flavor(view, claimant, best)), trial.price(best.victims)), best))
        else:
            has_nodes = any(greedy.has_nodes for greedy in tries)
            borrowers.failures.add(for_quota if has_nodes else for_nodes, claimant, ledger, aim.usage)
    return min(found, key=lambda entry: entry[0])[1] if found else None


def changed_flavor(view: View, claimant: Workload, forecast: Forecast) -> str:
    """In words, how this verdict would change the flavors of the claimant's GPUs."""
    return flavor_change(view.gpu_usage(view.claim(claimant)), view.gpu_usage(forecast.usage))


def as_admitted(workload: Workload) -> Forecast:
    """For a job that needs no more quota. Its usage has no amounts, but still names what it contends for."""
    return Forecast("fits", (), tuple(p.flavors for p in workload.pod_sets), dict.fromkeys(workload.usage, 0))


def _aims(
    view: View,
    ledger: Ledger,
    claimant: Workload,
    queue: Account,
    borrowers: Borrowers,
    eligible: Callable[[str], bool],
) -> Iterable[Forecast]:
    """The flavors that Kueue would pick now, those with no borrower in the way, and the claimant's own."""
    emptied = Ledger(ledger.tree)
    if any(len(group.flavors) > 1 for group in queue.spec.groups):
        emptied = _emptied(ledger, claimant, queue, borrowers, eligible)
    options = [scheduling.forecast(supposed, claimant, queue, view.flavors) for supposed in (ledger, emptied)]
    has_own = any(forecast.flavors and not changed_flavor(view, claimant, forecast) for forecast in options)
    if view.has_other_flavors(claimant) and not has_own:
        had = {flavor_resource.resource: flavor_resource.flavor for flavor_resource in view.claim(claimant)}
        options.append(Forecast("fits", (), (had,) * len(claimant.pod_sets), view.claim(claimant)))
    return {repr(forecast.flavors): forecast for forecast in options if forecast.flavors}.values()


def _is_worth_backtracking(trial: Trial, best: Forecast | None) -> bool:
    if max(trial.unseated, default=0) > BACKTRACK_PODS:
        return False
    if not best:
        return True
    if is_large(trial.view) and trial.borrowers.second_looks >= SECOND_LOOKS:
        return False
    cost = trial.borrowers.cost(best.victims)[0]
    return cost > node_gpus(trial.view, trial.claimant) and cost > trial.missing_gpus()


def _emptied(
    ledger: Ledger, claimant: Workload, queue: Account, borrowers: Borrowers, eligible: Callable[[str], bool]
) -> Ledger:
    """Without the borrowers, as far as that can change the claimant's flavors."""
    supposed, rules = ledger.fork(), borrowers.rules(claimant, queue)
    demand = {**claimant.demand, "pods": sum(pod_set.count for pod_set in claimant.pod_sets)}
    lenders = [lender for lender in borrowers.queues(ledger) if lender.name in rules]
    above = [account for account in queue.path() if any(account in lender.path() for lender in lenders)]

    def is_tight(flavor_resource: FlavorResource) -> bool:
        room = min((supposed.unused(account, flavor_resource) for account in above), default=0)
        return room < demand.get(flavor_resource.resource, -math.inf) and any(
            supposed.used(lender, flavor_resource) for lender in lenders
        )

    tight = set(filter(is_tight, queue.spec.quotas))
    for borrower in borrowers.in_order(ledger, rules):
        if not tight:
            break
        if not tight.isdisjoint(borrower.usage) and eligible(borrower.uid):
            supposed.remove(borrower)
            tight = set(filter(is_tight, tight))
    return supposed


def node_gpus(view: View, claimant: Workload) -> int:
    """How many GPUs a node of the kind that it runs on has. A plan that costs no more is not worth improving."""
    own = (pod.node for pod in view.pods_of[claimant.uid])
    names = itertools.chain(own, claimant.recovery.nodes if claimant.recovery else ())
    return next((sum(view.gpus(view.nodes[name].capacity).values()) for name in names if name in view.nodes), 0)


class _Greedy:
    def __init__(self, trial: Trial, shapes: Sequence[fit.Shape]) -> None:
        self.shapes = shapes
        self.trial, self.ledger, self.room, self.excess = trial, trial.ledger.fork(), trial.room.fork(), trial.excess
        self.chosen: list[Workload] = []
        self.has_nodes = False
        self._slots: dict[str, dict[frozenset[str], int]] = {}
        """By node, for the shape in hand: how many pods fit without these of its tenants."""

    def run(self) -> Forecast | None:
        self.has_nodes = all(map(self._clear_nodes, self.shapes))
        return self.trial.trimmed(self.chosen) if self.has_nodes and self._free_quota() else None

    def _left_after(self, group: Sequence[Workload]) -> Excess | None:
        return None if any(map(self.ledger.lacks, group)) else self.excess.after(group)

    def _take(self, group: Sequence[Workload], left: Excess) -> Collection[str]:
        for borrower in group:
            self.ledger.remove(borrower)
        self.chosen += group
        self.excess = left
        return self.room.evict({borrower.uid for borrower in group})

    def _clear_nodes(self, shape: fit.Shape) -> bool:
        suits, offers, unseen = self.room.suitable(shape.placement), _Offers(), self._nodes(shape)
        changed: Collection[str] | None = None
        barred, anywhere = dict[str, _Offer](), False
        """Offers that a rule forbids for now, and whether the last step may have opened nodes that it did not free."""
        self._slots.clear()
        while left := self.room.seat(self.trial.claimant.uid, shape, None if anywhere else changed):
            shape = shape.times(left)
            if gate := self.trial.ruled and self.room.gate(shape):
                self._slots.clear()
                while barred:
                    offers.put(*barred.popitem())
            for node in filter(suits, changed or ()):
                self._slots.pop(node, None)
                offers.put_aside(node, self._load(node))
            while True:
                self._refill(offers, unseen, shape)
                if not offers:
                    if not anywhere:
                        return False
                    unseen, anywhere = self._nodes(shape), False
                    continue
                node, (rank, group, gain) = offers.best()
                if gate and not self.room.slots(node, shape, {w.uid for w in group}):
                    barred[node] = _Offer(rank, group, gain)
                    offers.put(node, None)
                    continue
                # Ranks only get worse as the search goes on, so it is enough that the best one is up to date.
                if (excess := self._left_after(group)) and rank == self._rank(group, excess, min(gain, left)):
                    break
                offers.put(node, self._options(node, shape))
            anywhere = bool(gate and (gate.spreads or gate.counts_any([w.uid for w in group])))
            changed = self._take(group, excess)
        return True

    def _refill(self, offers: "_Offers", unseen: Iterator[str], shape: fit.Shape) -> None:
        """Gets new offers from the emptiest nodes that have changed, and then from others until there are enough."""
        for node in itertools.islice(iter(offers.next_aside, None), NODES_REVISITED):
            offers.put(node, self._options(node, shape))
        while len(offers) < NODES_COMPARED + shape.count and (fresh := offers.next_aside() or next(unseen, None)):
            offers.put(fresh, self._options(fresh, shape))

    def _rank(self, group: Sequence[Workload], left: Excess, pods: int) -> tuple[float, ...]:
        gpus, *rest = self.trial.price(group, left)
        return gpus / pods, *rest

    def _load(self, node: str) -> float:
        """The GPUs that emptying it would cost, on whichever nodes."""
        known, order = self.trial.view.index.workloads, self.trial.borrowers.order
        tenants = (uid for uid in self.room.tenancy(node).tenants if uid in known and uid != self.trial.claimant.uid)
        return sum(order(known[uid])[0][0] for uid in tenants)

    def _nodes(self, shape: fit.Shape) -> Iterator[str]:
        trial, suits, seen = self.trial, self.room.suitable(shape.placement), set[str]()
        yield from trial.blocked(self.room, shape)
        for member in trial.members():
            if unseen := self.room.homes(member.uid) - seen:
                hopeful = {node for node in unseen if suits(node) and trial.might_clear(self.room, node, shape)}
                seen |= unseen - hopeful
                if hopeful and trial.is_candidate(member):
                    seen |= hopeful
                    yield from sorted(hopeful)

    def _options(self, node: str, shape: fit.Shape) -> "_Offer | None":
        """The set of this node's borrowers that costs least for each pod that it makes room for."""
        groups = list(self.trial.groups_on(self.room, node, shape))
        gain, cost = self._gains({w.uid for group in groups for w in group}, shape), self.trial.borrowers.cost
        best = None
        weighed = ((cost(group)[0] / min(pods, shape.count), pods, group) for group in groups if (pods := gain(group)))
        for each, pods, group in sorted(weighed, key=lambda entry: entry[0]):
            if best and each > best.rank[0]:
                break
            if left := self._left_after(group):
                offer = _Offer(self._rank(group, left, min(pods, shape.count)), group, pods)
                best = offer if not best or offer.rank < best.rank else best
        return best

    def _gains(self, borrowers: Collection[str], shape: fit.Shape) -> Callable[[Sequence[Workload]], int]:
        """Counts the pods that some of these borrowers make room for, on all their nodes."""
        tenants: dict[str, frozenset[str]] = {}
        for uid in borrowers:
            alone = frozenset((uid,))
            for node in self.room.homes(uid):
                tenants[node] = tenants[node] | alone if node in tenants else alone
        # Most nodes gain nothing even if all go, and the others fall into a few kinds.
        alike: dict[frozenset[str], list[str]] = {}
        for node in filter(self.room.suitable(shape.placement), tenants):
            if self._slots_without(node, shape, tenants[node]):
                alike.setdefault(tenants[node], []).append(node)

        def gain(group: Sequence[Workload]) -> int:
            uids = {w.uid for w in group}
            going = ((nodes, gone) for there, nodes in alike.items() if (gone := there & uids))
            # A group that was in the way from elsewhere makes room on a node that is not its own.
            return sum(self._slots_without(node, shape, gone) for nodes, gone in going for node in nodes) or 1

        return gain

    def _slots_without(self, node: str, shape: fit.Shape, uids: frozenset[str]) -> int:
        if uids not in (known := self._slots.setdefault(node, {})):
            known[uids] = slots_without(self.room, node, shape, uids)
        return known[uids]

    def _free_quota(self) -> bool:
        trial, spent = self.trial, set[Hashable]()

        def lacking() -> set[FlavorResource]:
            return {
                flavor_resource
                for flavor_resource, amount in trial.usage.items()
                if not self.ledger.fits(trial.queue, {flavor_resource: amount})
            }

        short = lacking()
        for member in trial.members():
            if not short:
                break
            if short.isdisjoint(member.usage) or (kind := self.excess.kind(member)) in spent:
                continue
            if trial.is_candidate(member) and not self.ledger.lacks(member):
                if left := self.excess.after([member]):
                    self._take([trial.view.workloads[member.uid]], left)
                    short = lacking()
                else:
                    spent.add(kind)
        return not short


class _Offer(NamedTuple):
    rank: tuple[float, ...]
    group: Sequence[Workload]
    pods: int


class _Offers:
    """The best offer of each node that is being compared, and the nodes that have changed since they made one."""

    def __init__(self) -> None:
        self._offers: dict[str, _Offer] = {}
        self._ranks: list[tuple[tuple[float, ...], str]] = []
        self._aside: dict[str, float] = {}
        self._loads: list[tuple[float, str]] = []

    def __len__(self) -> int:
        return len(self._offers)

    def put(self, node: str, offer: _Offer | None) -> None:
        self._offers.pop(node, None)
        if offer:
            self._offers[node] = offer
            heapq.heappush(self._ranks, (offer.rank, node))

    def best(self) -> tuple[str, _Offer]:
        while True:
            rank, node = self._ranks[0]
            if (offer := self._offers.get(node)) and offer.rank == rank:
                return node, offer
            heapq.heappop(self._ranks)

    def put_aside(self, node: str, load: float) -> None:
        self._offers.pop(node, None)
        self._aside[node] = load
        heapq.heappush(self._loads, (load, node))

    def next_aside(self) -> str | None:
        """Takes up the node with the least load of those that were put aside."""
        while self._loads:
            load, node = heapq.heappop(self._loads)
            if self._aside.get(node) == load:
                del self._aside[node]
                return node
        return None


class _Backtracking:
    """Depth first. Each step adds borrowers that make room for one more pod or, once all fit, that free quota."""

    def __init__(self, trial: Trial, best: Forecast | None) -> None:
        self.trial, self.best = trial, best
        self.candidates = list(itertools.islice(trial.candidates(), BACKTRACK_CANDIDATES))
        self.steps_left = BACKTRACK_STEPS
        self.tried: set[frozenset[str]] = set()
        self.groups: dict[object, list[tuple[Workload, ...]]] = {}
        """For each node, as full as it was seen. Listing them is dear, and most nodes are the same in every try."""

    def run(self) -> Forecast | None:
        self._extend((), self.trial.excess)
        return self.best and self.trial.trimmed(self.best.victims)

    def _extend(self, chosen: tuple[Workload, ...], excess: Excess) -> None:
        trial, cost = self.trial, self.trial.borrowers.cost
        if found := trial.check(chosen):
            self.best = min(filter(None, (self.best, found)), key=lambda plan: trial.price(plan.victims))
            return
        steps = sorted(self._steps(chosen), key=cost)
        self.steps_left -= len(steps) + trial.pods // 8
        for more in steps:
            group = chosen + more
            if self.steps_left < 0 or (self.best and cost(group)[0] >= cost(self.best.victims)[0]):
                return
            if (key := frozenset(w.uid for w in group)) not in self.tried and (left := excess.after(more)):
                self.tried.add(key)
                self._extend(group, left)

    def _steps(self, chosen: tuple[Workload, ...]) -> Iterator[tuple[Workload, ...]]:
        trial, room, uids = self.trial, self.trial.room.fork(), {w.uid for w in chosen}
        room.evict(uids)
        others = [borrower for borrower in self.candidates if borrower.uid not in uids]
        if trial.ruled:
            shortfalls = (
                list(fit.shortfalls(outcome, trial.claimant.uid, trial.shapes)) for outcome in room.outcomes()
            )
            if short := next(filter(None, shortfalls), None):
                for partly, shape in short:
                    for node in _nodes_to_try(partly, shape, others, trial.blocked(partly, shape)):
                        yield from _minimal(trial.groups_on(partly, node, shape))
                return
        else:
            for number, shape in enumerate(trial.shapes):
                if (left := room.seat(trial.claimant.uid, shape)) > BACKTRACK_PODS:
                    return
                if left:
                    for node in _nodes_to_try(room, shape, others):
                        key = number, node, *room.tenancy(node).tenants, *room.tenancy(node).used.values()
                        if key not in self.groups:
                            self.groups[key] = list(_minimal(trial.groups_on(room, node, shape)))
                        yield from self.groups[key]
                    return
        yield from ((borrower,) for borrower in others)


def _nodes_to_try(
    room: fit.Room, shape: fit.Shape, borrowers: Iterable[Workload], first: Iterable[str] = ()
) -> list[str]:
    """The first few nodes that suit the shape, among `first` and then the nodes of these borrowers."""
    homes = (node for borrower in borrowers for node in sorted(room.homes(borrower.uid)))
    nodes = dict.fromkeys(filter(room.suitable(shape.placement), itertools.chain(first, homes)))
    return sorted(itertools.islice(nodes, BACKTRACK_CANDIDATES))


def _minimal(groups: Iterator[tuple[Workload, ...]]) -> Iterator[tuple[Workload, ...]]:
    """Leaves out each group that contains an earlier one."""
    kept: list[set[str]] = []
    for group in groups:
        uids = {w.uid for w in group}
        if not any(smaller <= uids for smaller in kept):
            kept.append(uids)
            yield group
