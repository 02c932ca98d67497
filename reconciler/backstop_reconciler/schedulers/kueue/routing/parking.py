"""The cheapest borrowers to park so that a guaranteed gang gets both its nodes and its quota."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from backstop_reconciler.model import Usage, Workload
from backstop_reconciler.model.routes import Verdict
from backstop_reconciler.placement import fit
from backstop_reconciler.schedulers.kueue.quota import forecast
from backstop_reconciler.schedulers.kueue.quota.ledger import Account, Ledger
from backstop_reconciler.schedulers.kueue.routing.borrowers import Borrowers
from backstop_reconciler.schedulers.kueue.view import View

EXHAUSTIVE_UP_TO = 8
"""Borrowers on one node. With more, the cheapest are taken until a pod fits."""

NODES_COMPARED = 16
"""In a large cluster only the nodes of the smallest borrowers are compared, this many more than the pods."""


@dataclass(frozen=True, slots=True)
class Parking:
    borrowers: tuple[Workload, ...]
    verdict: Verdict
    """Kueue's, once they have gone."""


def search(
    view: View, ledger: Ledger, room: fit.Room, claimant: Workload, queue: Account, borrowers: Borrowers
) -> Parking | None:
    # The flavors that Kueue would pick with no borrower in the way, or else those that it had.
    eligible, emptied = borrowers.open_to(claimant, queue, ledger), Ledger(ledger.tree)
    if any(len(group.flavors) > 1 for group in queue.spec.groups):
        emptied = ledger.fork()
        for borrower in borrowers.in_order(ledger):
            if eligible(borrower.uid):
                emptied.remove(borrower)
    options = [forecast.forecast(book, claimant, queue, view.flavors) for book in (ledger, emptied)]
    aims = {repr(verdict.flavors): verdict for verdict in options if verdict.flavors}.values()
    found = (_Search(view, ledger, room, claimant, queue, borrowers, eligible, aim).run() for aim in aims)
    return min(filter(None, found), key=lambda parking: borrowers.cost(parking.borrowers), default=None)


class _Search:
    def __init__(
        self,
        view: View,
        ledger: Ledger,
        room: fit.Room,
        claimant: Workload,
        queue: Account,
        borrowers: Borrowers,
        eligible: Callable[[str], bool],
        aim: Verdict,
    ) -> None:
        self.view, self.claimant, self.queue, self.eligible = view, claimant, queue, eligible
        self.borrowers, self.cost = borrowers, borrowers.cost
        self.start = ledger, room
        self.ledger, self.room = ledger.fork(), room.fork()
        self.usage: Usage = aim.usage
        self.shapes = fit.gang(claimant, aim.flavors, view.flavors)
        self.chosen: list[Workload] = []

    def run(self) -> Parking | None:
        if not (all(map(self._clear_nodes, self.shapes)) and self._free_quota()):
            return None
        result = self._check(self.chosen)
        for borrower in sorted(self.chosen, key=lambda w: self.cost([w]), reverse=True):
            if result and (smaller := self._check([w for w in result.borrowers if w is not borrower])):
                result = smaller
        return result

    def _check(self, group: Sequence[Workload]) -> Parking | None:
        ledger, room = self.start[0].fork(), self.start[1].fork()
        for borrower in group:
            ledger.remove(borrower)
        if not ledger.fits(self.queue, self.usage):
            return None
        verdict = forecast.forecast(ledger, self.claimant, self.queue, self.view.flavors)
        if verdict.outcome != "fits":
            return None
        room.evict({borrower.uid for borrower in group})
        seated = room.seat_all(self.claimant.uid, fit.gang(self.claimant, verdict.flavors, self.view.flavors))
        return Parking(tuple(group), verdict) if seated else None

    def _still_borrow(self, group: Sequence[Workload]) -> bool:
        """Whether each, in turn, is over its quota in something that the claimant needs."""
        removed = []
        for borrower in group:
            contested = self.usage.keys() & borrower.usage.keys()
            path = self.ledger.tree.queues[borrower.queue].below_fork(self.queue)
            if not all(self.ledger.borrows(account, contested) for account in path):
                break
            self.ledger.remove(borrower)
            removed.append(borrower)
        for borrower in removed:
            self.ledger.restore(borrower)
        return len(removed) == len(group)

    def _take(self, group: Sequence[Workload]) -> Collection[str]:
        for borrower in group:
            self.ledger.remove(borrower)
        self.chosen += group
        return self.room.evict({borrower.uid for borrower in group})

    def _clear_nodes(self, shape: fit.Shape) -> bool:
        suits = self.room.suitable(shape.placement)
        options: dict[str, list[tuple[list[Workload], int]]] = {}
        unseen = filter(suits, self._nodes())
        changed: Collection[str] | None = None
        while left := self.room.seat(self.claimant.uid, shape, changed):
            shape = dataclasses.replace(shape, count=left)
            stale = {node for node, found in options.items() if any(self._is_stale(g) for g, _ in found)}
            options |= {node: self._options(node, shape) for node in (*(changed or ()), *stale) if suits(node)}
            options = {node: found for node, found in options.items() if found}
            while len(options) < NODES_COMPARED + left and (node := next(unseen, None)):
                if found := self._options(node, shape):
                    options[node] = found
            ranked = [
                ((cost[0] / min(gain, left), *cost[1:]), node, group)
                for node, found in options.items()
                for group, gain in found
                if (cost := self.cost(group))
            ]
            if not ranked:
                return False
            changed = self._take(min(ranked, key=lambda option: option[:2])[2])
        return True

    def _candidates(self) -> Iterator[Workload]:
        found = self.borrowers.in_order(self.start[0])
        return (self.view.workloads[borrower.uid] for borrower in found if self.eligible(borrower.uid))

    def _nodes(self) -> Iterator[str]:
        seen: set[str] = set()
        for borrower in self._candidates():
            yield from sorted((homes := self.room.homes(borrower.uid)) - seen)
            seen |= homes

    def _is_stale(self, group: Sequence[Workload]) -> bool:
        return any(map(self.ledger.lacks, group)) or not self._still_borrow(group)

    def _options(self, node: str, shape: fit.Shape) -> list[tuple[list[Workload], int]]:
        """For each number of pods that a set of this node's borrowers makes room for, the cheapest set."""
        tenants = filter(self.eligible, self.room.tenancy(node).tenants)
        here = sorted((self.view.workloads[uid] for uid in tenants), key=self.borrowers.order)
        if not self.room.slots(node, shape, {w.uid for w in here}):
            return []
        sizes = range(1, len(here) + 1)
        groups = (
            (list(group) for size in sizes for group in itertools.combinations(here, size))
            if len(here) <= EXHAUSTIVE_UP_TO
            else (here[:size] for size in sizes)
        )
        best: dict[int, list[Workload]] = {}
        suits = self.room.suitable(shape.placement)
        for group in groups:
            uids = {w.uid for w in group}
            if self.room.slots(node, shape, uids):
                touched = {name for uid in uids for name in self.room.homes(uid)}
                gain = sum(self.room.slots(name, shape, uids) for name in filter(suits, touched))
                if (gain not in best or self.cost(group) < self.cost(best[gain])) and self._still_borrow(group):
                    best[gain] = group
        return [(group, gain) for gain, group in best.items()]

    def _free_quota(self) -> bool:
        for borrower in () if self.ledger.fits(self.queue, self.usage) else self._candidates():
            short = [what for what, n in self.usage.items() if not self.ledger.fits(self.queue, {what: n})]
            if not short:
                break
            helps = not self.ledger.lacks(borrower) and any(what in borrower.usage for what in short)
            if helps and self._still_borrow([borrower]):
                self._take([borrower])
        return self.ledger.fits(self.queue, self.usage)
