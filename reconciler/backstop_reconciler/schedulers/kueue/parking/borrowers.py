"""Who may be parked for whom, and at what cost.

A borrower is any job of a queue that is above its nominal GPU quota at the moment the job is chosen, as in Kueue.
"""

import copy
import functools
import heapq
from collections import Counter
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

from backstop_reconciler.model.kubernetes import Budget, Node
from backstop_reconciler.model.queueing import FlavorResource, Usage, Workload
from backstop_reconciler.recovery.budgets import Budgets
from backstop_reconciler.schedulers.kueue.parking import sparing
from backstop_reconciler.schedulers.kueue.parking.failed_searches import Failures
from backstop_reconciler.schedulers.kueue.quota import preemption
from backstop_reconciler.schedulers.kueue.quota.ledger import Account, Ledger
from backstop_reconciler.schedulers.kueue.view import View

Cost = tuple[float, float, float]
"""GPUs lost, then priority, then running time."""


PULL_SECONDS = 120
"""A guess at how long a node takes to pull a training image."""


class Limits(NamedTuple):
    """Which borrowers one search may choose, besides what the queue's policy says."""

    untouchable: frozenset[str] = frozenset()
    """The UIDs of jobs that it may not displace."""
    care: sparing.Care | None = None
    minds_exemptions: bool = True
    """False only to learn whether an exemption is what keeps the job waiting."""


class Borrowers:
    """For one round of jobs that book room in turn."""

    def __init__(self, view: View, ledger: Ledger, guarantor: Callable[[Workload], Account | None]) -> None:
        self._view, self._guarantor = view, guarantor
        self._queues = [q for q in ledger.tree.queues.values() if q.name in view.index.queue_members]
        self._orders: dict[str, tuple[Cost, str]] = {}
        self._is_exempt = functools.cache(lambda uid: bool(sparing.exemption(view, view.workloads[uid])))
        self.failures = Failures(view, ledger)
        self.second_looks = 0
        """How many searches have gone on to look for a cheaper plan."""

    def queues(self, ledger: Ledger) -> list[Account]:
        return [queue for queue in self._queues if ledger.borrows(queue, queue.spec.quotas)]

    def in_order(self, ledger: Ledger, among: Container[str] | None = None) -> Iterator[Workload]:
        """The members of the queues that borrow, the smallest first. Lazily, since a few of thousands are enough."""
        names = [queue.name for queue in self.queues(ledger) if among is None or queue.name in among]
        rosters = [self._view.index.queue_members[name].by_size for name in names]
        return heapq.merge(*rosters, key=lambda workload: (workload.devices, workload.preemption_order))

    def order(self, workload: Workload) -> tuple[Cost, str]:
        if (uid := workload.uid) not in self._orders:
            gpus = gpus_in_use(self._view, workload)
            self._orders[uid] = (gpus, workload.priority, self._view.now - workload.reserved_at), uid
        return self._orders[uid]

    def cost(self, group: Iterable[Workload]) -> Cost:
        gpus, priorities, times = zip(*([self.order(w)[0] for w in group] or [(0, 0, 0)]), strict=True)
        return sum(gpus), max(priorities), sum(times)

    def delay(self, claimant: Workload, group: Collection[Workload]) -> float:
        """How long after these are stopped the claimant could start on their nodes, at most."""
        view, images = self._view, frozenset[int]().union(*(pod_set.images for pod_set in claimant.pod_sets))
        # An image that no node lists is small, or would have to be pulled anywhere.
        if (key := ("nodes with", images)) not in view.cache:
            groups = view.node_index.grouped(_images).items()
            view.cache[key] = frozenset[str]().union(*(nodes for has, nodes in groups if has & images))
        homes = (pod.node for borrower in group for pod in view.pods_of[borrower.uid] if pod.placed)
        must_pull = bool(view.cache[key]) and not view.cache[key].issuperset(homes)
        return max((borrower.grace for borrower in group), default=0) + PULL_SECONDS * must_pull

    def rules(self, claimant: Workload, queue: Account) -> dict[str, str]:
        """By name, the queues whose jobs the claimant may displace, each with the policy that says which jobs."""
        guarantor, policy, root = self._guarantor(claimant), queue.spec.policy, queue.root
        # A Cohort's quota guarantees the claimant only against queues outside that Cohort.
        found = {q.name: policy.reclaim for q in self._queues if q.root is root and guarantor not in [*q.path()]}
        return {name: rule for name, rule in (found | {queue.name: policy.within_queue}).items() if rule != "Never"}

    def open_to(self, claimant: Workload, queue: Account, ledger: Ledger, limits: Limits) -> Callable[[str], bool]:
        """Whether the claimant's queue has a policy that lets it displace a job, within these limits."""
        rules = self.rules(claimant, queue)

        @functools.cache
        def eligible(uid: str) -> bool:
            other = None if uid in limits.untouchable else self._view.workloads.get(uid)
            if not (other and other.running and other.queue in rules) or ledger.lacks(other):
                return False
            if not preemption.allowed(rules[other.queue], claimant, other):
                return False
            is_exempt = limits.minds_exemptions and self._is_exempt(uid)
            return not is_exempt and (not limits.care or limits.care.allows(self._view, other))

        return eligible


def _images(node: Node) -> frozenset[int] | Literal[False]:
    return node.images or False


def gpus_in_use(view: View, workload: Workload) -> int:
    """The job's GPUs, less those of pods that have no node, since stopping such a pod destroys no work."""
    waiting = (pod for pod in view.pods_of[workload.uid] if not pod.node and pod.state == "live")
    unplaced = sum(sum(view.gpus(pod.requests).values()) for pod in waiting)
    return max(0, view.gpu_count(workload) - unplaced)


class Excess:
    """What each queue uses beyond its nominal quota, and so how many of its jobs may be parked.

    A queue may lose jobs until it no longer borrows. The largest can be chosen last, so a set of its jobs is allowed
    if the queue still borrows without all the others. Our holds do not make a queue a borrower. With `care`, the set
    may also take no more pods than a disruption budget can spare.
    """

    def __init__(self, view: View, ledger: Ledger, queue: Account, usage: Usage, care: sparing.Care | None) -> None:
        self._view, self._queue, self._usage, self._care = view, queue, usage, care
        self.ledger = ledger.without_holds()
        """With the claimant in it, since its own queue may borrow too."""
        self.ledger.charge(queue, usage)
        self._taken: dict[tuple[Account, FlavorResource], tuple[int, int]] = {}
        """The sum and the largest of the jobs chosen so far."""
        self._terms = functools.cache(self._work_out_terms)
        self._budgets, self._spent = Budgets(view, lambda job, _: self.ledger.lacks(job)), Counter[Budget]()
        self._spare = functools.cache(self._budgets.spare)

    def kind(self, borrower: Workload) -> Hashable:
        """Jobs for which this is equal are allowed or refused alike."""
        return borrower.queue, *borrower.usage.items(), *self._budget_cost(borrower).items()

    def _budget_cost(self, borrower: Workload) -> Mapping[Budget, int]:
        return self._budgets.cost_of(borrower) if self._care and borrower.uid not in self._care.chosen else {}

    def _work_out_terms(
        self, queue: str, used: tuple[FlavorResource, ...]
    ) -> tuple[list[Account], set[tuple[Account, frozenset[FlavorResource]]]]:
        """For such a job: the accounts that it borrows through, and the sets of which each must borrow something."""
        home = self.ledger.tree.queues[queue]
        accounts, contested = home.below_fork(self._queue) or [home], frozenset(self._usage.keys() & used)
        # Each account must borrow GPUs, if the job has any, and something that the claimant needs.
        gpus = frozenset(self._view.gpu_usage(dict.fromkeys(used, 0))) or contested
        return accounts, {(account, among) for account in accounts for among in (gpus, contested)}

    def after(self, group: Iterable[Workload]) -> "Excess | None":
        """What is left once these are chosen too. None if one of them would not be a borrower, or may not go."""
        later, tests = copy.copy(self), set()
        later._taken = dict(self._taken)
        for borrower in group:
            if cost := self._budget_cost(borrower):
                later._spent = later._spent + Counter(cost)
                if any(later._spent[budget] > self._spare(budget) for budget in cost):
                    return None
            accounts, its_tests = self._terms(borrower.queue, tuple(borrower.usage))
            tests |= its_tests
            for account in accounts:
                for flavor_resource, amount in borrower.usage.items():
                    total, largest = later._taken.get((account, flavor_resource), (0, 0))
                    later._taken[account, flavor_resource] = total + amount, max(largest, amount)
        return (
            later
            if all(
                any(later._borrowed(account, flavor_resource) for flavor_resource in among) for account, among in tests
            )
            else None
        )

    def _borrowed(self, account: Account, flavor_resource: FlavorResource) -> bool:
        total, largest = self._taken[account, flavor_resource]
        return total - largest < -self.ledger.unused(account, flavor_resource)

    @property
    def overdrawn(self) -> bool:
        """Whether the jobs chosen leave a queue below its nominal GPU quota."""
        return any(
            total > -self.ledger.unused(account, flavor_resource) and self._view.is_gpu_quota(flavor_resource.resource)
            for (account, flavor_resource), (total, _) in self._taken.items()
        )
