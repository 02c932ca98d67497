"""The cheapest borrowers to park so that a guaranteed gang gets both its nodes and its quota.

A greedy search clears the cheapest node, then the next. It scales, but an early choice can use up what a queue
borrows on the wrong node. So if it fails, or costs more than a node, a bounded search backtracks.
"""

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterator, Sequence

from backstop_reconciler.model import Workload
from backstop_reconciler.placement import fit
from backstop_reconciler.schedulers.kueue.quota import forecast
from backstop_reconciler.schedulers.kueue.quota.ledger import Account, Ledger
from backstop_reconciler.schedulers.kueue.routing.borrowers import Borrowers, Excess
from backstop_reconciler.schedulers.kueue.routing.trial import Parking, Trial
from backstop_reconciler.schedulers.kueue.view import View

NODES_COMPARED = 16
"""In a large cluster only the nodes of the smallest borrowers are compared, this many more than the pods."""
BACKTRACK_CANDIDATES = 64
"""Backtracking looks only at the nodes of this many borrowers, the smallest."""
BACKTRACK_STEPS = 2000
"""It gives up after weighing this many next steps, since the search is repeated in every plan while a job waits."""
BACKTRACK_PODS = 16
"""It is skipped for a gang with more pods than this left to place, since so few tries would not help."""


def search(
    view: View,
    ledger: Ledger,
    room: fit.Room,
    claimant: Workload,
    queue: Account,
    borrowers: Borrowers,
    spared: frozenset[str] = frozenset(),
) -> Parking | None:
    # The flavors that Kueue would pick with no borrower in the way, or else those that it had.
    eligible, emptied = borrowers.open_to(claimant, queue, ledger, spared), Ledger(ledger.tree)
    if any(len(group.flavors) > 1 for group in queue.spec.groups):
        emptied = ledger.fork()
        for borrower in borrowers.in_order(ledger):
            if eligible(borrower.uid):
                emptied.remove(borrower)
    options = [forecast.forecast(book, claimant, queue, view.flavors) for book in (ledger, emptied)]
    found = []
    for aim in {repr(verdict.flavors): verdict for verdict in options if verdict.flavors}.values():
        trial = Trial(view, ledger, room, claimant, queue, borrowers, eligible, aim)
        best = _Greedy(trial).run()
        cost = borrowers.cost(best.borrowers)[0] if best else math.inf
        if cost > node_gpus(view, claimant) and cost > trial.missing_gpus():
            best = _Backtracking(trial, best).run()
        found += [(trial.price(best.borrowers), best)] if best else []
    return min(found, key=lambda entry: entry[0])[1] if found else None


def node_gpus(view: View, claimant: Workload) -> int:
    """How many GPUs a node of the kind that it runs on has. A plan that costs no more is not worth improving."""
    own = (pod.node for pod in view.pods_of[claimant.uid])
    names = itertools.chain(own, claimant.recovery.nodes if claimant.recovery else ())
    return next((sum(view.gpus(view.nodes[name].capacity).values()) for name in names if name in view.nodes), 0)


class _Greedy:
    def __init__(self, trial: Trial) -> None:
        self.trial, self.ledger, self.room, self.excess = trial, trial.ledger.fork(), trial.room.fork(), trial.excess
        self.chosen: list[Workload] = []

    def run(self) -> Parking | None:
        found = all(map(self._clear_nodes, self.trial.shapes)) and self._free_quota()
        return self.trial.trimmed(self.chosen) if found else None

    def _left_after(self, group: Sequence[Workload]) -> Excess | None:
        return None if any(map(self.ledger.lacks, group)) else self.excess.after(group)

    def _take(self, group: Sequence[Workload], left: Excess) -> Collection[str]:
        for borrower in group:
            self.ledger.remove(borrower)
        self.chosen += group
        self.excess = left
        return self.room.evict({borrower.uid for borrower in group})

    def _clear_nodes(self, shape: fit.Shape) -> bool:
        suits = self.room.suitable(shape.placement)
        options: dict[str, list[tuple[Sequence[Workload], int]]] = {}
        unseen = filter(suits, self._nodes())
        changed: Collection[str] | None = None
        while left := self.room.seat(self.trial.claimant.uid, shape, changed):
            shape = dataclasses.replace(shape, count=left)
            options |= {node: self._options(node, shape) for node in changed or () if suits(node)}
            while True:
                options = {node: found for node, found in options.items() if found}
                while len(options) < NODES_COMPARED + left and (node := next(unseen, None)):
                    if found := self._options(node, shape):
                        options[node] = found
                ranked = [(self._rank(g, min(gain, left)), node, g) for node in options for g, gain in options[node]]
                if not ranked:
                    return False
                _, node, group = min(ranked, key=lambda option: option[:2])
                if excess := self._left_after(group):
                    break
                # Earlier choices have used up what these jobs' queue borrows.
                options[node] = self._options(node, shape)
            changed = self._take(group, excess)
        return True

    def _rank(self, group: Sequence[Workload], pods: int) -> tuple[float, ...]:
        gpus, *rest = self.trial.price(group, self._left_after(group))
        return gpus / pods, *rest

    def _nodes(self) -> Iterator[str]:
        seen: set[str] = set()
        for borrower in self.trial.candidates():
            yield from sorted((homes := self.room.homes(borrower.uid)) - seen)
            seen |= homes

    def _options(self, node: str, shape: fit.Shape) -> list[tuple[Sequence[Workload], int]]:
        """For each number of pods that a set of this node's borrowers makes room for, the cheapest set."""
        best: dict[int, Sequence[Workload]] = {}
        suits, cost = self.room.suitable(shape.placement), self.trial.borrowers.cost
        for group in self.trial.groups_on(self.room, node, shape):
            uids = {w.uid for w in group}
            touched = {name for uid in uids for name in self.room.homes(uid)}
            gain = sum(self.room.slots(name, shape, uids) for name in filter(suits, touched))
            may_win = gain not in best or cost(group)[0] <= cost(best[gain])[0]
            if may_win and self._left_after(group):
                best[gain] = min(best.get(gain, group), group, key=lambda found: self._rank(found, 1))
        return [(group, gain) for gain, group in best.items()]

    def _free_quota(self) -> bool:
        queue, usage = self.trial.queue, self.trial.usage
        for borrower in () if self.ledger.fits(queue, usage) else self.trial.candidates():
            short = [what for what, amount in usage.items() if not self.ledger.fits(queue, {what: amount})]
            if not short:
                break
            if any(what in borrower.usage for what in short) and (left := self._left_after([borrower])):
                self._take([borrower], left)
        return self.ledger.fits(queue, usage)


class _Backtracking:
    """Depth first. Each step adds borrowers that make room for one more pod or, once all fit, that free quota."""

    def __init__(self, trial: Trial, best: Parking | None) -> None:
        self.trial, self.best = trial, best
        self.candidates = list(itertools.islice(trial.candidates(), BACKTRACK_CANDIDATES))
        self.steps_left = BACKTRACK_STEPS
        self.tried: set[frozenset[str]] = set()
        self.groups: dict[object, list[tuple[Workload, ...]]] = {}
        """For each node, as full as it was seen. Listing them is dear, and most nodes are the same in every try."""

    def run(self) -> Parking | None:
        self._extend((), self.trial.excess)
        return self.best and self.trial.trimmed(self.best.borrowers)

    def _extend(self, chosen: tuple[Workload, ...], excess: Excess) -> None:
        trial, cost = self.trial, self.trial.borrowers.cost
        if found := trial.check(chosen):
            self.best = min(filter(None, (self.best, found)), key=lambda plan: trial.price(plan.borrowers))
            return
        steps = sorted(self._steps(chosen), key=cost)
        self.steps_left -= len(steps)
        for more in steps:
            group = chosen + more
            if self.steps_left < 0 or (self.best and cost(group)[0] >= cost(self.best.borrowers)[0]):
                return
            if (key := frozenset(w.uid for w in group)) not in self.tried and (left := excess.after(more)):
                self.tried.add(key)
                self._extend(group, left)

    def _steps(self, chosen: tuple[Workload, ...]) -> Iterator[tuple[Workload, ...]]:
        trial, room, uids = self.trial, self.trial.room.fork(), {w.uid for w in chosen}
        room.evict(uids)
        others = [borrower for borrower in self.candidates if borrower.uid not in uids]
        for number, shape in enumerate(trial.shapes):
            if left := room.seat(trial.claimant.uid, shape):
                nodes = {node for borrower in others if left <= BACKTRACK_PODS for node in room.homes(borrower.uid)}
                for node in sorted(filter(room.suitable(shape.placement), nodes)):
                    key = number, node, *room.tenancy(node).tenants, *room.tenancy(node).used.values()
                    if key not in self.groups:
                        self.groups[key] = list(_minimal(trial.groups_on(room, node, shape)))
                    yield from self.groups[key]
                return
        yield from ((borrower,) for borrower in others)


def _minimal(groups: Iterator[tuple[Workload, ...]]) -> Iterator[tuple[Workload, ...]]:
    """Leaves out each group that contains an earlier one."""
    kept: list[set[str]] = []
    for group in groups:
        uids = {w.uid for w in group}
        if not any(smaller <= uids for smaller in kept):
            kept.append(uids)
            yield group
