"""Whom Kueue preempts to make room for a request, with classical preemption or fair sharing."""

import functools
import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass

from backstop_reconciler.model.queueing import FlavorResource, Usage, Workload
from backstop_reconciler.schedulers.kueue.quota.ledger import Account, Ledger

Share = tuple[bool, float]


@dataclass(frozen=True, slots=True)
class Request:
    claimant: Workload
    queue: Account
    usage: Usage
    short: Set[FlavorResource]
    """The part of the usage for which there is no room."""


def allowed(policy: str, claimant: Workload, other: Workload) -> bool:
    """Whether a reclaimWithinCohort or withinClusterQueue policy lets the claimant displace the other."""
    newer_peer = other.priority == claimant.priority and other.created > claimant.created
    lower = other.priority < claimant.priority
    return {"Any": True, "LowerPriority": lower, "LowerOrNewerEqualPriority": lower or newer_peer}.get(policy, False)


def victims(ledger: Ledger, request: Request) -> list[Workload]:
    """Empty if no choice of victims makes room."""
    return (_fair if request.queue.spec.policy.fair_sharing else _classical)(ledger, request)


def _order(workload: Workload) -> tuple[int, float, str]:
    return workload.preemption_order


def _candidates(ledger: Ledger, request: Request, queue: Account) -> Iterator[Workload]:
    """Lazily, since a queue may have thousands and a few are enough."""
    policy, own = request.queue.spec.policy, queue is request.queue
    rule = policy.within_queue if own else policy.reclaim
    if rule == "Never" or (not own and (queue.spec.stopped or not ledger.borrows(queue, request.short))):
        return
    highest = request.claimant.priority - (rule == "LowerPriority")
    for workload in ledger.members(queue):
        if rule != "Any" and workload.priority > highest:
            return
        if not request.short.isdisjoint(workload.usage) and allowed(rule, request.claimant, workload):
            yield workload


def _spare(ledger: Ledger, chosen: list[Workload], enough: Callable[[], bool]) -> list[Workload]:
    """Drops each victim that is not needed once the later ones are gone, the latest first."""
    needed = chosen[-1:]
    for workload in reversed(chosen[:-1]):
        ledger.restore(workload)
        if not enough():
            ledger.remove(workload)
            needed.append(workload)
    return needed


def _peers(ledger: Ledger, request: Request, over_quota: Callable[[Ledger, Account], bool]) -> list[Account]:
    """The other queues of the claimant's tree that borrow what it lacks, and that have a job it may preempt."""
    return [
        queue
        for queue in request.queue.root.queues()
        if queue is not request.queue and ledger.borrows(queue, request.short)
        if over_quota(ledger, queue) and any(_candidates(ledger, request, queue))
    ]


def _classical(ledger: Ledger, request: Request) -> list[Workload]:
    home, policy = request.queue, request.queue.spec.policy
    owner = ledger.owner_of(home, request.usage)

    below_fork = functools.cache(lambda queue: queue.below_fork(home))

    def over_quota(trial: Ledger, queue: Account) -> bool:
        return all(trial.borrows(account, request.short) for account in below_fork(queue))

    # Queues outside the account that owns the quota can be reclaimed from whatever their priority.
    peers = _peers(ledger, request, over_quota)
    outside = [queue for queue in peers if owner and owner not in queue.path()]
    inside = [queue for queue in peers if not owner or owner in queue.path()]
    limit = request.claimant.priority - 1
    limit = limit if policy.borrowing_threshold is None else min(limit, policy.borrowing_threshold)

    def ranked(trial: Ledger, may_borrow: bool) -> Iterator[Workload]:
        def line(queue: Account, low_only: bool) -> Iterator[Workload]:
            for workload in _candidates(ledger, request, queue):
                if (low_only and workload.priority > limit) or not over_quota(trial, queue):
                    return
                yield workload

        yield from heapq.merge(*(line(queue, False) for queue in outside), key=_order)
        if policy.while_borrowing or not may_borrow:
            yield from heapq.merge(*(line(queue, may_borrow) for queue in inside), key=_order)
        yield from _candidates(ledger, request, home)

    def could_be_within(flavor_resource: FlavorResource, amount: int, may_borrow: bool) -> bool:
        """Whether its own queue's quota or borrowing limit leaves any hope. Other queues' victims cannot help there."""
        limit = home.quota(flavor_resource).borrowing_limit if may_borrow else 0
        if limit is None or not amount:
            return True
        own = (workload.usage.get(flavor_resource, 0) for workload in _candidates(ledger, request, home))
        return any(
            amount <= room + limit for room in itertools.accumulate(own, initial=ledger.unused(home, flavor_resource))
        )

    def attempt(may_borrow: bool) -> list[Workload]:
        if not all(
            could_be_within(flavor_resource, amount, may_borrow) for flavor_resource, amount in request.usage.items()
        ):
            return []
        trial, chosen = ledger.fork(), []

        def enough() -> bool:
            within = may_borrow or all(
                n <= trial.unused(home, flavor_resource) for flavor_resource, n in request.usage.items()
            )
            return within and trial.fits(home, request.usage)

        for workload in ranked(trial, may_borrow):
            if over_quota(trial, ledger.tree.queues[workload.queue]):
                trial.remove(workload)
                chosen.append(workload)
                if enough():
                    return _spare(trial, chosen, enough)
        return []

    under_nominal = all(ledger.unused(home, flavor_resource) > 0 for flavor_resource in request.short)
    if not (outside or inside) or not (policy.while_borrowing or under_nominal):
        return attempt(may_borrow=True)
    first = policy.while_borrowing or bool(outside)
    return attempt(may_borrow=first) or attempt(may_borrow=not first)


def _share(ledger: Ledger, account: Account) -> Share:
    """The largest fraction that it borrows of any resource, divided by its weight. With weight 0 it ranks highest."""
    borrowed: Counter[str] = Counter()
    lendable: Counter[str] = Counter()
    if account.parent:
        for flavor_resource in account.total:
            borrowed[flavor_resource.resource] += max(0, -ledger.unused(account, flavor_resource))
        for flavor_resource in account.root.total:
            lendable[flavor_resource.resource] += account.parent.ceiling(flavor_resource)
    ratio = max((amount * 1000 / lendable[name] for name, amount in borrowed.items() if lendable[name]), default=0)
    weight = account.spec.weight
    return (False, ratio / weight) if weight else (ratio > 0, ratio)


def _greediest(ledger: Ledger, top: Account, home: Account, left: dict[Account, list[Workload]]) -> Account | None:
    """The queue with candidates left that is reached by following the highest share down from `top`."""
    if not top.is_cohort:
        return top if left.get(top) else None
    ours = set(home.path())
    options = [
        (child, found)
        for child in top.children
        if (child in ours or ledger.borrows(child, child.total)) and (found := _greediest(ledger, child, home, left))
    ]
    options.sort(key=lambda option: (option[1] is home, _order(left[option[1]][0])))
    best = max(options, key=lambda option: (_share(ledger, option[0]), option[0].is_cohort), default=None)
    return best[1] if best else None


def _fair(ledger: Ledger, request: Request) -> list[Workload]:
    """Kueue's default strategies: first where the victim keeps a share no lower than ours, then the rest."""
    home, trial = request.queue, ledger.fork()
    lines = {queue: _candidates(ledger, request, queue) for queue in home.root.queues()}
    left = {queue: list(itertools.islice(line, 1)) for queue, line in lines.items()}
    trial.charge(home, request.usage)
    within_nominal = not trial.borrows(home, request.short)
    chosen: list[Workload] = []
    passed_over: dict[Account, list[Workload]] = {}

    def enough() -> bool:
        trial.charge(home, request.usage, -1)
        fits = trial.fits(home, request.usage)
        trial.charge(home, request.usage)
        return fits

    def shares(queue: Account) -> Iterable[Share]:
        return (_share(trial, (a.below_fork(b) or [a])[-1]) for a, b in ((home, queue), (queue, home)))

    while queue := _greediest(trial, home.root, home, left):
        while left[queue]:
            workload = left[queue].pop()
            left[queue] += itertools.islice(lines[queue], 1)
            trial.remove(workload)
            ours, theirs = shares(queue)
            if queue is home or within_nominal or ours <= theirs:
                chosen.append(workload)
                if enough():
                    return _spare(trial, chosen, enough)
                break
            trial.restore(workload)
            passed_over.setdefault(queue, []).append(workload)
    while queue := _greediest(trial, home.root, home, passed_over):
        workload = passed_over.pop(queue)[0]
        ours, theirs = shares(queue)
        if ours < theirs:
            trial.remove(workload)
            chosen.append(workload)
            if enough():
                return _spare(trial, chosen, enough)
    return []
