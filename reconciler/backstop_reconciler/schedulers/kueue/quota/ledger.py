"""Kueue's quota arithmetic over a tree of Cohorts and ClusterQueues."""

import bisect
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from backstop_reconciler.model.index import QueueMembers, roster
from backstop_reconciler.model.queueing import FlavorResource, Queue, Quota, Usage, Workload

NO_QUOTA = Quota(0)


@dataclass(eq=False, slots=True)
class Account:
    """A ClusterQueue or a Cohort in its tree. It does not change once the Tree is built."""

    spec: Queue
    is_cohort: bool
    parent: "Account | None" = None
    children: list["Account"] = field(default_factory=list)
    total: Counter[FlavorResource] = field(default_factory=Counter)
    """The account's own nominal quota and all that its children lend."""
    height: int = 0
    in_cycle: bool = False

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def kind(self) -> str:
        return "Cohort" if self.is_cohort else "ClusterQueue"

    def quota(self, flavor_resource: FlavorResource) -> Quota:
        return self.spec.quotas.get(flavor_resource, NO_QUOTA)

    def reserved(self, flavor_resource: FlavorResource) -> int:
        """The part of its total that it does not lend."""
        limit = self.spec.quotas.get(flavor_resource, NO_QUOTA).lending_limit
        return 0 if limit is None else max(0, self.total[flavor_resource] - limit)

    def path(self) -> Iterator["Account"]:
        account: Account | None = self
        while account:
            yield account
            account = account.parent

    @property
    def root(self) -> "Account":
        return self.parent.root if self.parent else self

    def queues(self) -> Iterator["Account"]:
        if not self.is_cohort:
            yield self
        for child in self.children:
            yield from child.queues()

    def below_fork(self, other: "Account") -> list["Account"]:
        """Itself and the Cohorts above it, stopping before the first that is also above `other`."""
        shared = set(other.path())
        return [account for account in self.path() if account not in shared]

    def ceiling(self, flavor_resource: FlavorResource) -> int:
        """The most that it could use if everything else were idle."""
        if not self.parent:
            return self.total[flavor_resource]
        most, limit = (
            self.reserved(flavor_resource) + self.parent.ceiling(flavor_resource),
            self.quota(flavor_resource).borrowing_limit,
        )
        return most if limit is None else min(most, self.total[flavor_resource] + limit)


class Tree:
    def __init__(self, queues: Iterable[Queue], cohorts: Iterable[Queue]) -> None:
        self.queues = {queue.name: Account(queue, False) for queue in sorted(queues, key=lambda q: q.name)}
        self.cohorts = {cohort.name: Account(cohort, True) for cohort in sorted(cohorts, key=lambda c: c.name)}
        for account in [*self.cohorts.values(), *self.queues.values()]:
            if name := account.spec.cohort:
                # A Cohort exists as soon as something names it.
                parent = self.cohorts.setdefault(name, Account(Queue(name), True))
                if account in parent.path():
                    account.in_cycle = True
                else:
                    account.parent = parent
                    parent.children.append(account)
        for account in self.accounts():
            if not account.parent:
                _add_up(account)

    def accounts(self) -> list[Account]:
        return [*self.queues.values(), *self.cohorts.values()]


def _add_up(account: Account) -> None:
    account.total.update({flavor_resource: quota.nominal for flavor_resource, quota in account.spec.quotas.items()})
    for child in account.children:
        _add_up(child)
        account.height = max(account.height, child.height + 1)
        account.total.update(
            {
                flavor_resource: amount - child.reserved(flavor_resource)
                for flavor_resource, amount in child.total.items()
            }
        )


class Ledger:
    """How much quota each queue and Cohort uses. It can be changed, so `fork` it to try something."""

    def __init__(
        self, tree: Tree, rosters: Mapping[str, QueueMembers] | None = None, more: Iterable[Workload] = ()
    ) -> None:
        self.tree = tree
        self._used: dict[tuple[Account, FlavorResource], int] = {}
        self._members: dict[str, tuple[Workload, ...]] = {}
        self.removed: set[str] = set()
        self._holds = more = [workload for workload in more if workload.queue in tree.queues]
        for name, (members, usage, _) in (*(rosters or {}).items(), *((w.queue, roster([w])) for w in more)):
            if queue := tree.queues.get(name):
                self._members[name] = self._members.get(name, ()) + members
                self.charge(queue, usage)

    def fork(self) -> "Ledger":
        copy = Ledger(self.tree)
        copy._used, copy._members, copy.removed = self._used.copy(), self._members, set(self.removed)
        copy._holds = self._holds
        return copy

    def without(self, workloads: Iterable[Workload]) -> "Ledger":
        """A fork from which these Workloads have been removed."""
        copy = self.fork()
        for workload in workloads:
            copy.remove(workload)
        return copy

    def without_holds(self) -> "Ledger":
        return self.without(workload for workload in self._holds if workload.hold and not self.lacks(workload))

    def only_holds(self) -> "Ledger":
        return Ledger(self.tree, None, self._holds)

    def members(self, queue: Account) -> Iterator[Workload]:
        """In the order in which Kueue preempts."""
        return (w for w in self._members.get(queue.name, ()) if w.ref.uid not in self.removed)

    @property
    def held(self) -> frozenset[tuple[str, FlavorResource, int]]:
        """What each hold takes, and in which queue."""
        return frozenset((w.queue, *entry) for w in self._holds for entry in w.usage.items())

    def lacks(self, workload: Workload) -> bool:
        return workload.uid in self.removed

    def remove(self, workload: Workload) -> None:
        self.removed.add(workload.uid)
        self.charge(self.tree.queues[workload.queue], workload.usage, -1)

    def admit(self, workload: Workload) -> None:
        """A new member, which a later Workload may preempt."""
        members = list(self._members.get(workload.queue, ()))
        bisect.insort(members, workload, key=lambda member: member.preemption_order)
        self._members = self._members | {workload.queue: tuple(members)}
        self.restore(workload)

    def restore(self, workload: Workload) -> None:
        self.removed.discard(workload.uid)
        self.charge(self.tree.queues[workload.queue], workload.usage)

    def charge(self, start: Account, usage: Usage, sign: int = 1) -> None:
        """A parent sees only what a child uses beyond its reserved quota."""
        for flavor_resource, amount in usage.items():
            account, change = start, sign * amount
            while True:
                before = self._used.get((account, flavor_resource), 0)
                self._used[account, flavor_resource] = before + change
                if not account.parent:
                    break
                reserved = account.reserved(flavor_resource)
                account, change = account.parent, max(0, before + change - reserved) - max(0, before - reserved)

    def used(self, account: Account, flavor_resource: FlavorResource) -> int:
        return self._used.get((account, flavor_resource), 0)

    def unused(self, account: Account, flavor_resource: FlavorResource) -> int:
        """Negative while it borrows."""
        return account.total[flavor_resource] - self._used.get((account, flavor_resource), 0)

    def unused_reserve(self, account: Account, flavor_resource: FlavorResource) -> int:
        return max(0, account.reserved(flavor_resource) - self.used(account, flavor_resource))

    def available(self, account: Account, flavor_resource: FlavorResource) -> int:
        """What it can take now, borrowing included. Negative where the tree is over its quota."""
        if not account.parent:
            return self.unused(account, flavor_resource)
        room = self.unused_reserve(account, flavor_resource) + self.available(account.parent, flavor_resource)
        limit = account.quota(flavor_resource).borrowing_limit
        return room if limit is None else min(room, self.unused(account, flavor_resource) + limit)

    def fits(self, queue: Account, usage: Usage) -> bool:
        return all(
            amount <= max(0, self.available(queue, flavor_resource)) for flavor_resource, amount in usage.items()
        )

    def borrows(self, account: Account, among: Iterable[FlavorResource]) -> bool:
        return any(self.unused(account, flavor_resource) < 0 for flavor_resource in among)

    def owner_of(self, queue: Account, usage: Usage) -> Account | None:
        """The lowest account above the queue whose own unused quota covers this usage."""
        rest = dict(usage)
        for account in queue.path():
            if all(amount <= self.unused(account, flavor_resource) for flavor_resource, amount in rest.items()):
                return account
            rest = {
                flavor_resource: max(0, amount - self.unused_reserve(account, flavor_resource))
                for flavor_resource, amount in rest.items()
            }
        return None
