"""Tries out sets of borrowers for one claimant. Both searches for room are built on it."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from backstop_reconciler.model import Workload
from backstop_reconciler.model.routes import Verdict
from backstop_reconciler.placement import fit
from backstop_reconciler.schedulers.kueue.quota import forecast
from backstop_reconciler.schedulers.kueue.quota.ledger import Account, Ledger
from backstop_reconciler.schedulers.kueue.routing.borrowers import Borrowers, Excess
from backstop_reconciler.schedulers.kueue.view import View

EXHAUSTIVE_UP_TO = 8
"""Borrowers on one node. With more, only the cheapest one, the cheapest two, and so on are tried."""

Price = tuple[float, bool, float, float]
"""GPUs lost, then whether a queue ends below its nominal quota, then priority, then running time."""


@dataclass(frozen=True, slots=True)
class Parking:
    borrowers: tuple[Workload, ...]
    """The smallest first, so that each is still a borrower if we die after parking only some."""
    verdict: Verdict
    """Kueue's, once they have gone."""


class Trial:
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
        """`aim` has the flavors that the claimant should get, and its usage in them."""
        self.view, self.ledger, self.room, self.claimant, self.queue = view, ledger, room, claimant, queue
        self.borrowers, self._eligible, self.usage = borrowers, eligible, aim.usage
        self.shapes = fit.gang(claimant, aim.flavors, view.flavors)
        self.excess = Excess(view, ledger, queue, aim.usage)

    def candidates(self) -> Iterator[Workload]:
        found = (
            self.view.workloads[w.uid] for w in self.borrowers.in_order(self.excess.ledger) if self._eligible(w.uid)
        )
        return (borrower for borrower in found if self.excess.after([borrower]))

    def groups_on(self, room: fit.Room, node: str, shape: fit.Shape) -> Iterator[tuple[Workload, ...]]:
        """The sets of this node's borrowers that make room there for one more such pod."""
        tenants = filter(self._eligible, room.tenancy(node).tenants)
        here = sorted((self.view.workloads[uid] for uid in tenants), key=self.borrowers.order)
        if not (here and room.slots(node, shape, {w.uid for w in here})):
            return
        for size in range(1, len(here) + 1):
            for group in itertools.combinations(here, size) if len(here) <= EXHAUSTIVE_UP_TO else [tuple(here[:size])]:
                if room.slots(node, shape, {w.uid for w in group}):
                    yield group

    def missing_gpus(self) -> int:
        """The GPUs that it needs beyond all that are free. No plan can cost less."""
        room, gpus = self.room, self.view.gpu_usage(self.usage)
        free = (
            max(0, node.allocatable.get(what.resource, 0) - room.tenancy(name).used.get(what.resource, 0))
            for name, node in room.nodes.items()
            for what in gpus
        )
        return sum(gpus.values()) - sum(free)

    def price(self, group: Sequence[Workload], left: Excess | None = None) -> Price:
        gpus, priority, running = self.borrowers.cost(group)
        left = left or self.excess.after(group)
        return gpus, not left or left.overdrawn, priority, running

    def check(self, group: Sequence[Workload]) -> Parking | None:
        """The plan, if Kueue would admit the claimant once these have gone, and all its pods would fit."""
        ledger, room = self.ledger.fork(), self.room.fork()
        for borrower in group:
            ledger.remove(borrower)
        if not ledger.fits(self.queue, self.usage):
            return None
        verdict = forecast.forecast(ledger, self.claimant, self.queue, self.view.flavors)
        if verdict.outcome != "fits":
            return None
        room.evict({borrower.uid for borrower in group})
        seated = room.seat_all(self.claimant.uid, fit.gang(self.claimant, verdict.flavors, self.view.flavors))
        return Parking(tuple(sorted(group, key=lambda w: w.devices)), verdict) if seated else None

    def trimmed(self, group: Sequence[Workload]) -> Parking | None:
        """As `check`, but spares each borrower that the others make needless, the dearest first."""
        result = self.check(group)
        for borrower in sorted(group, key=self.borrowers.order, reverse=True):
            if result and (smaller := self.check([w for w in result.borrowers if w is not borrower])):
                result = smaller
        return result
