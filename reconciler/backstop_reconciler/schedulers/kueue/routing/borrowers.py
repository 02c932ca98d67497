"""Who may be parked for whom, and at what cost."""

import functools
import heapq
from collections.abc import Callable, Iterable, Iterator

from backstop_reconciler.model import Workload
from backstop_reconciler.recovery import survival
from backstop_reconciler.schedulers.kueue.quota import preemption
from backstop_reconciler.schedulers.kueue.quota.ledger import Account, Ledger
from backstop_reconciler.schedulers.kueue.view import View

Cost = tuple[float, float, float]
"""GPUs lost, then priority, then running time."""


class Borrowers:
    def __init__(self, view: View, ledger: Ledger, guarantor: Callable[[Workload], Account | None]) -> None:
        self._view, self._guarantor = view, guarantor
        self._queues = [q for q in ledger.tree.queues.values() if q.name in view.index.rosters]
        self._costs: dict[str, Cost] = {}

    def in_order(self, ledger: Ledger) -> Iterator[Workload]:
        """The members of the queues that borrow, the smallest first. Lazily, since a few of thousands are enough."""
        rosters = [self._view.index.rosters[q.name].by_size for q in self._queues if ledger.borrows(q, q.spec.quotas)]
        return heapq.merge(*rosters, key=lambda workload: (workload.devices, workload.expendability))

    def order(self, workload: Workload) -> tuple[Cost, str]:
        if workload.uid not in self._costs:
            gpus = sum(self._view.gpu_usage(workload.usage).values())
            self._costs[workload.uid] = gpus, workload.priority, self._view.now - workload.reserved_at
        return self._costs[workload.uid], workload.uid

    def cost(self, group: Iterable[Workload]) -> Cost:
        gpus, priorities, times = zip(*([self.order(w)[0] for w in group] or [(0, 0, 0)]), strict=True)
        return sum(gpus), max(priorities), sum(times)

    def open_to(self, claimant: Workload, queue: Account, ledger: Ledger) -> Callable[[str], bool]:
        """Whether the claimant's queue may reclaim from one: outside its guarantor, with no guarantee against it."""
        shared, guarantor = set(queue.path()), self._guarantor(claimant)

        @functools.cache
        def eligible(uid: str) -> bool:
            other = self._view.workloads.get(uid)
            if not (other and other.running and other.queue in ledger.tree.queues) or ledger.lacks(other):
                return False
            if not preemption.allowed(queue.spec.policy.reclaim, claimant, other):
                return False
            path = list(ledger.tree.queues[other.queue].path())
            if path[-1] not in shared or guarantor in path or (self._guarantor(other) or queue) not in shared:
                return False
            return not survival.assess(self._view, other).code

        return eligible
