"""Whom Kueue preempts to make room for a request, with classical preemption or fair sharing."""

from collections import Counter
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass

from backstop_reconciler.model import FlavorResource, Usage, Workload
from backstop_reconciler.planning.quota import Account, Ledger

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
    """None if no choice of victims makes room."""
    return (_fair if request.queue.spec.policy.fair_sharing else _classical)(ledger, request)


def _order(workload: Workload) -> tuple[int, float, str]:
    return workload.priority, -workload.reserved_at, workload.uid


def _candidates(ledger: Ledger, request: Request, queue: Account) -> list[Workload]:
    policy = request.queue.spec.policy
    own = queue is request.queue
    if not own and (queue.spec.stopped or not ledger.borrows(queue, request.short)):
        return []
    rule = policy.within_queue if own else policy.reclaim
    found = (w for w in ledger.members(queue) if not request.short.isdisjoint(w.usage))
    return sorted((w for w in found if allowed(rule, request.claimant, w)), key=_order)


def _spare(ledger: Ledger, chosen: list[Workload], enough: Callable[[], bool]) -> list[Workload]:
    """Gives back, latest first, each victim that later ones made needless."""
    needed = chosen[-1:]
    for workload in reversed(chosen[:-1]):
        ledger.restore(workload)
        if not enough():
            ledger.remove(workload)
            needed.append(workload)
    return needed


def _classical(ledger: Ledger, request: Request) -> list[Workload]:
    home, policy = request.queue, request.queue.spec.policy
    owner = ledger.owner_of(home, request.usage)

    def over_quota(book: Ledger, queue: Account) -> bool:
        return all(book.borrows(account, request.short) for account in queue.below_fork(home))

    # Those outside the account that owns the quota can be reclaimed from outright.
    outside: list[Workload] = []
    inside: list[Workload] = []
    for queue in home.root.queues():
        if queue is not home and over_quota(ledger, queue):
            (outside if owner and owner not in queue.path() else inside).extend(_candidates(ledger, request, queue))
    threshold = policy.borrowing_threshold
    only_without_borrowing = {
        w.uid
        for w in inside
        if not policy.while_borrowing
        or w.priority >= request.claimant.priority
        or (threshold is not None and w.priority > threshold)
    }
    ranked = sorted(outside, key=_order) + sorted(inside, key=_order) + _candidates(ledger, request, home)

    def attempt(may_borrow: bool) -> list[Workload]:
        book, chosen = ledger.fork(), []

        def enough() -> bool:
            within = may_borrow or all(n <= book.unused(home, what) for what, n in request.usage.items())
            return within and book.fits(home, request.usage)

        for workload in ranked:
            if not (may_borrow and workload.uid in only_without_borrowing) and over_quota(
                book, ledger.tree.queues[workload.queue]
            ):
                book.remove(workload)
                chosen.append(workload)
                if enough():
                    return _spare(book, chosen, enough)
        return []

    under_nominal = all(ledger.unused(home, what) > 0 for what in request.short)
    if not (outside or inside) or not (policy.while_borrowing or under_nominal):
        return attempt(may_borrow=True)
    first = policy.while_borrowing or bool(outside)
    return attempt(may_borrow=first) or attempt(may_borrow=not first)


def _share(ledger: Ledger, account: Account) -> Share:
    """The largest fraction of a lendable resource that it borrows, over its weight. No weight ranks last."""
    borrowed: Counter[str] = Counter()
    lendable: Counter[str] = Counter()
    if account.parent:
        for what in account.total:
            borrowed[what.resource] += max(0, -ledger.unused(account, what))
        for what in account.root.total:
            lendable[what.resource] += account.parent.ceiling(what)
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
    home, book = request.queue, ledger.fork()
    left = {queue: _candidates(ledger, request, queue) for queue in home.root.queues()}
    book.charge(home, request.usage)
    within_nominal = not book.borrows(home, request.short)
    chosen: list[Workload] = []
    passed_over: dict[Account, list[Workload]] = {}

    def enough() -> bool:
        book.charge(home, request.usage, -1)
        fits = book.fits(home, request.usage)
        book.charge(home, request.usage)
        return fits

    def shares(queue: Account) -> Iterable[Share]:
        return (_share(book, (a.below_fork(b) or [a])[-1]) for a, b in ((home, queue), (queue, home)))

    while queue := _greediest(book, home.root, home, left):
        while left[queue]:
            workload = left[queue].pop(0)
            book.remove(workload)
            ours, theirs = shares(queue)
            if queue is home or within_nominal or ours <= theirs:
                chosen.append(workload)
                if enough():
                    return _spare(book, chosen, enough)
                break
            book.restore(workload)
            passed_over.setdefault(queue, []).append(workload)
    while queue := _greediest(book, home.root, home, passed_over):
        workload = passed_over.pop(queue)[0]
        ours, theirs = shares(queue)
        if ours < theirs:
            book.remove(workload)
            chosen.append(workload)
            if enough():
                return _spare(book, chosen, enough)
    return []
