"""Those who run on borrowed quota, cheapest first. Worked out once for all the recoveries of a plan."""

import functools
from collections.abc import Callable, Iterable

from backstop_reconciler.model import Workload
from backstop_reconciler.planning import fit, preemption, survival
from backstop_reconciler.planning.quota import Account, Ledger
from backstop_reconciler.planning.view import View

Cost = tuple[float, float, float]
"""GPUs lost, then priority, then running time."""


class Borrowers:
    def __init__(
        self, view: View, ledger: Ledger, room: fit.Room, guarantor: Callable[[Workload], Account | None]
    ) -> None:
        self._view, self._ledger, self._room, self._guarantor = view, ledger.fork(), room.fork(), guarantor
        self._costs: dict[str, Cost] = {}
        self._nodes: dict[tuple[tuple[str, int], ...], list[str]] = {}

    @functools.cached_property
    def ranked(self) -> dict[str, Workload]:
        """By UID."""
        found = [
            workload
            for queue in self._ledger.tree.queues.values()
            if self._ledger.borrows(queue, queue.spec.quotas)
            for workload in self._ledger.members(queue)
            if workload.running and not workload.hold and self._guarantor(workload) is not queue
        ]
        for w in found:
            self._costs[w.uid] = sum(self._view.gpu_usage(w.usage).values()), w.priority, self._view.now - w.reserved_at
        return {workload.uid: workload for workload in sorted(found, key=self.order)}

    def order(self, workload: Workload) -> tuple[Cost, str]:
        return self._costs[workload.uid], workload.uid

    def cost(self, group: Iterable[Workload]) -> Cost:
        gpus, priorities, times = zip(*([self._costs[w.uid] for w in group] or [(0, 0, 0)]), strict=True)
        return sum(gpus), max(priorities), sum(times)

    def nodes(self, shape: fit.Shape) -> list[str]:
        """The nodes with borrowers on them, those that look cheapest to clear for such a pod first."""
        key = tuple(shape.requests.items())
        if key not in self._nodes:
            here: dict[str, list[Workload]] = {}
            for uid, workload in self.ranked.items():
                for node in self._room.homes(uid):
                    here.setdefault(node, []).append(workload)
            self._nodes[key] = sorted(here, key=lambda node: (self._estimate(node, shape, here[node]), node))
        return self._nodes[key]

    def _estimate(self, node: str, shape: fit.Shape, here: list[Workload]) -> tuple[bool, Cost]:
        """By GPUs alone: whether it cannot be cleared, and the cost of taking the cheapest until it is."""
        tenancy, allocatable = self._room.tenancy(node), self._room.nodes[node].allocatable
        taken, cleared = 0, True
        for name, amount in self._view.gpus(shape.requests).items():
            short, count = amount + tenancy.used.get(name, 0) - allocatable.get(name, 0), 0
            while short > 0 and count < len(here):
                short, count = short - tenancy.tenants.get(here[count].uid, {}).get(name, 0), count + 1
            taken, cleared = max(taken, count), cleared and short <= 0
        return not cleared, self.cost(here[:taken])

    def open_to(self, claimant: Workload, queue: Account, ledger: Ledger) -> Callable[[str], bool]:
        """Whether the claimant's queue may reclaim from one: outside its guarantor, with no guarantee against it."""
        shared, guarantor = set(queue.path()), self._guarantor(claimant)

        @functools.cache
        def eligible(uid: str) -> bool:
            other = self.ranked.get(uid)
            if not other or ledger.lacks(other) or not preemption.allowed(queue.spec.policy.reclaim, claimant, other):
                return False
            path = list(ledger.tree.queues[other.queue].path())
            if path[-1] not in shared or guarantor in path or (self._guarantor(other) or queue) not in shared:
                return False
            return not survival.assess(self._view, other).code

        return eligible
