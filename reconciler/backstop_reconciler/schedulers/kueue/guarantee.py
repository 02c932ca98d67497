"""Which queue's or Cohort's nominal quota, if any, guarantees each Workload."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from backstop_reconciler.model.queueing import FlavorResource, Usage, Workload
from backstop_reconciler.schedulers.kueue import projection
from backstop_reconciler.schedulers.kueue.quota.ledger import Account, Ledger
from backstop_reconciler.schedulers.kueue.view import View


class Guarantors:
    """Ranks the admitted Workloads, and the recovering ones in `returning`, by priority and then age."""

    def __init__(self, view: View, ledger: Ledger, returning: Iterable[Workload] = ()) -> None:
        self._view, self._ledger = view, ledger
        self._returning: dict[Account | None, list[Workload]] = defaultdict(list)
        self._claims: dict[Account | None, Counter[FlavorResource]] = defaultdict(Counter)
        for workload in returning:
            self._returning[queue := view.queue_of(workload)].append(workload)
            self._claims[queue].update(view.claim(workload))
        self._branches: dict[Account, dict[str, Account]] = {}

    @classmethod
    def now(cls, view: View, asked_about: Iterable[Workload] = ()) -> "Guarantors":
        """Ranks the jobs that keep their quota, and with them the jobs asked about."""
        leaving = projection.leavers(view)
        returning = [w for w in asked_about if w.uid in leaving or not w.has_quota]
        return cls(view, projection.ledger(view, leaving), returning)

    def of(self, workload: Workload) -> Account | None:
        """The job's queue, a Cohort below the root, or None. The root's quota is everyone's, so it is no guarantee."""
        if not (queue := self._view.queue_of(workload)):
            return None
        branch = queue
        while branch.parent and branch.parent.parent:
            branch = branch.parent
        # Most queues own all that they use, or none of it, and need no ranking.
        usage = self._counted(workload)
        if branch is queue and any(amount > queue.total[flavor_resource] for flavor_resource, amount in usage.items()):
            return None
        if all(
            self._claims[queue][flavor_resource] <= self._ledger.unused(queue, flavor_resource)
            for flavor_resource in usage
        ):
            return queue
        if branch not in self._branches:
            self._branches[branch] = self._rank(branch)
        return self._branches[branch].get(workload.uid)

    def _counted(self, workload: Workload) -> Usage:
        usage = self._view.claim(workload)
        return self._view.gpu_usage(usage) or usage

    def _rank(self, branch: Account) -> dict[str, Account]:
        trial, found = Ledger(self._view.tree), {}
        left: list[tuple[Workload, Account, Usage]] = []
        for queue in branch.queues():
            room = dict(queue.total)
            for workload in sorted((*self._ledger.members(queue), *self._returning[queue]), key=lambda w: w.rank):
                usage = self._counted(workload)
                if all(amount <= room.get(flavor_resource, 0) for flavor_resource, amount in usage.items()):
                    found[workload.uid] = queue
                    room |= {
                        flavor_resource: room.get(flavor_resource, 0) - amount
                        for flavor_resource, amount in usage.items()
                    }
                elif branch.is_cohort:
                    left.append((workload, queue, usage))
            trial.charge(
                queue, {flavor_resource: queue.total[flavor_resource] - rest for flavor_resource, rest in room.items()}
            )
        left.sort(key=lambda entry: entry[0].rank)
        for height in range(1, branch.height + 1):
            for workload, queue, usage in left:
                owner = None if workload.uid in found else trial.owner_of(queue, usage)
                if owner and owner.parent and owner.height <= height:
                    found[workload.uid] = owner
                    trial.charge(queue, usage)
        return found
