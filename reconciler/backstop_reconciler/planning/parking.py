"""The cheapest borrowers to park so that a guaranteed gang gets both its nodes and its quota."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from backstop_reconciler.model import Usage, Workload
from backstop_reconciler.planning import fit, forecast, preemption
from backstop_reconciler.planning.quota import Account, Ledger
from backstop_reconciler.planning.view import View

EXHAUSTIVE_UP_TO = 8
"""Borrowers on one node. With more, the cheapest are taken until a pod fits."""

Cost = tuple[float, float, float]


@dataclass(frozen=True, slots=True)
class Parking:
    borrowers: tuple[Workload, ...]
    verdict: forecast.Verdict
    """Kueue's, once they have gone."""


def borrowers(
    ledger: Ledger,
    claimant: Workload,
    queue: Account,
    guarantors: Mapping[str, Account],
    may_stop: Callable[[Workload], bool],
) -> dict[str, Workload]:
    """Those whom the claimant's queue may reclaim from: outside its guarantor, with no guarantee against it."""
    shared = set(queue.path())
    return {
        other.uid: other
        for peer in queue.root.queues()
        if guarantors[claimant.uid] not in peer.path()
        for other in ledger.members(peer)
        if other.running and not other.hold and guarantors.get(other.uid, queue) in shared
        if preemption.allowed(queue.spec.policy.reclaim, claimant, other) and may_stop(other)
    }


def search(
    view: View, ledger: Ledger, room: fit.Room, claimant: Workload, queue: Account, eligible: Mapping[str, Workload]
) -> Parking | None:
    # The flavors that Kueue would pick with no borrower in the way, or else those that it had.
    emptied = ledger.fork()
    for borrower in eligible.values():
        emptied.remove(borrower)
    options = [forecast.forecast(book, claimant, queue, view.flavors) for book in (ledger, emptied)]
    found = []
    for verdict in {repr(v.flavors): v for v in options if v.flavors}.values():
        job = _Search(view, ledger, room, claimant, queue, eligible, verdict)
        if parking := job.run():
            found.append((job.cost(parking.borrowers), parking))
    return min(found, key=lambda entry: entry[0])[1] if found else None


class _Search:
    def __init__(
        self,
        view: View,
        ledger: Ledger,
        room: fit.Room,
        claimant: Workload,
        queue: Account,
        eligible: Mapping[str, Workload],
        aim: forecast.Verdict,
    ) -> None:
        self.view, self.claimant, self.queue, self.eligible = view, claimant, queue, eligible
        self.start = ledger, room
        self.ledger, self.room = ledger.fork(), room.fork()
        self.usage: Usage = aim.usage
        self.shapes = fit.gang(claimant, aim.flavors, view.flavors)
        self.chosen: list[Workload] = []

    def cost(self, group: Iterable[Workload]) -> Cost:
        """GPUs lost, then priority, then running time."""
        group = list(group)
        return (
            sum(sum(self.view.gpu_usage(w.usage).values()) for w in group),
            max((w.priority for w in group), default=0),
            sum(self.view.now - w.reserved_at for w in group),
        )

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
        suitable = self.room.suitable(shape.placement)
        options: dict[str, list[tuple[list[Workload], int]]] = {}
        changed: Collection[str] = suitable
        while left := self.room.seat(self.claimant.uid, shape, changed):
            shape = dataclasses.replace(shape, count=left)
            stale = {node for node, found in options.items() if any(self._is_stale(g) for g, _ in found)}
            options |= {node: self._options(node, shape) for node in (*changed, *stale) if node in suitable}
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

    def _is_stale(self, group: Sequence[Workload]) -> bool:
        return any(w.uid not in self.room.homes for w in group) or not self._still_borrow(group)

    def _options(self, node: str, shape: fit.Shape) -> list[tuple[list[Workload], int]]:
        """For each number of pods that a set of this node's borrowers makes room for, the cheapest set."""
        here = sorted((self.eligible[uid] for uid in self.room.tenants[node] if uid in self.eligible), key=self._order)
        if not self.room.slots(node, shape, {w.uid for w in here}):
            return []
        sizes = range(1, len(here) + 1)
        groups = (
            (list(group) for size in sizes for group in itertools.combinations(here, size))
            if len(here) <= EXHAUSTIVE_UP_TO
            else (here[:size] for size in sizes)
        )
        best: dict[int, list[Workload]] = {}
        for group in groups:
            uids = {w.uid for w in group}
            if self.room.slots(node, shape, uids):
                touched = {name for uid in uids for name in self.room.homes[uid]}
                suitable = self.room.suitable(shape.placement)
                gain = sum(self.room.slots(name, shape, uids) for name in touched if name in suitable)
                if (gain not in best or self.cost(group) < self.cost(best[gain])) and self._still_borrow(group):
                    best[gain] = group
        return [(group, gain) for gain, group in best.items()]

    def _order(self, workload: Workload) -> tuple[Cost, str]:
        return self.cost([workload]), workload.uid

    def _free_quota(self) -> bool:
        taken = {borrower.uid for borrower in self.chosen}
        for borrower in sorted(self.eligible.values(), key=self._order):
            short = [what for what, n in self.usage.items() if not self.ledger.fits(self.queue, {what: n})]
            if not short:
                break
            helps = borrower.uid not in taken and any(what in borrower.usage for what in short)
            if helps and self._still_borrow([borrower]):
                self._take([borrower])
        return self.ledger.fits(self.queue, self.usage)
