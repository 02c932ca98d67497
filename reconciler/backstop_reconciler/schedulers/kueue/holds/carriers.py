"""How much quota to hold, and in which queues."""

import functools
import hashlib
import itertools
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from backstop_core.quantity import Amounts
from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model.decisions import Pool
from backstop_reconciler.model.queueing import FlavorResource, Queue, Quota, ResourceGroup, Usage, Workload
from backstop_reconciler.schedulers.kueue.quota.ledger import Account, Ledger
from backstop_reconciler.schedulers.kueue.view import View


class Place(NamedTuple):
    account: Account
    flavor_resource: FlavorResource

    def queue(self) -> Queue:
        """Where the hold is admitted. A Cohort's quota is held through a zero-quota queue of ours."""
        if not self.account.is_cohort:
            return self.account.spec
        digest = hashlib.sha256(repr((self.account.name, *self.flavor_resource)).encode()).hexdigest()[:10]
        group = ResourceGroup(frozenset({self.flavor_resource.resource}), (self.flavor_resource.flavor,))
        return Queue(f"gpu-backstop-{digest}", self.account.name, {self.flavor_resource: Quota(0)}, (group,), ours=True)


@dataclass(frozen=True, slots=True)
class DisplacedJob:
    """A Workload that was moved because of a node that is still lost."""

    workload: Workload
    queue: Account
    guarantor: Account | None
    usage: Usage
    nodes: tuple[str, ...]
    recovering: bool


class Tier(IntEnum):
    IDLE = 0
    """Unused quota that nothing waits for."""
    FREE_ELSEWHERE = 1
    """Quota in another cohort tree on the same nodes, which no one uses or borrows."""
    WANTED = 2
    OWN = 3
    """The quota that the displaced job itself needs. It must then wait, or borrow."""


def place(
    view: View,
    pools: Sequence[Pool],
    losses: Mapping[str, Loss],
    ledger: Ledger,
    displaced_jobs: Sequence[DisplacedJob],
    leaving: Iterable[Workload],
) -> Counter[Place]:
    """The holds that should exist. The ledger has the Workloads that stay, and no holds."""
    placer = _Placer(view, ledger, displaced_jobs, leaving)
    for pool in pools:
        by_flavor_and_job = itertools.groupby(_shares(view, pool, losses, displaced_jobs), lambda s: (s[0], s[2]))
        for (flavor_resource, displaced), shares in by_flavor_and_job:
            placer.put(flavor_resource, sum(amount for _, amount, _ in shares), displaced)
    return placer.placed


def place_surplus(
    view: View,
    ledger: Ledger,
    amounts: Mapping[Place, int],
    recovering: Collection[Account],
    earmark_for: str,
    emptied: Collection[str],
) -> Counter[Place]:
    """Places free quota, given by the root of its tree. The ledger has all that will be admitted, holds too.

    `recovering` has the recovering jobs' accounts. GPUs stand behind this quota, so another queue gives only what it
    does not want, and nothing if a new job of its own could then preempt a running one. The queues named in `emptied`
    lose a borrower to the recovery. They also give what they want, since their waiting jobs did not have it before.
    """

    def may_carry(account: Account, tier: Tier, root: Account) -> bool:
        exposed = any(q.spec.policy.within_queue != "Never" and any(ledger.members(q)) for q in account.queues())
        gives = tier == Tier.IDLE or (account.name in emptied and not account.is_cohort)
        return account.root is root and (account in recovering or (gives and not exposed))

    placer = _Placer(view, ledger, (), (), earmark_for)
    for (root, flavor_resource), amount in amounts.items():
        placer.put(flavor_resource, amount, None, functools.partial(may_carry, root=root), recovering)
    return placer.placed


def _shares(
    view: View, pool: Pool, losses: Mapping[str, Loss], displaced_jobs: Sequence[DisplacedJob]
) -> list[tuple[FlavorResource, int, DisplacedJob | None]]:
    """The pool's hold, divided among its lost nodes, those with a displaced job first."""
    exempt = view.settings.recovery.autoscaled_flavors
    flavors = [view.flavors[name] for name in pool.flavors if not view.flavors[name].topology and name not in exempt]
    claims = []
    for node, lost in pool.lost.items():
        covering = [f for f in flavors if f.covers(losses[node].node.labels)]
        options = [FlavorResource(f.name, pool.resource) for f in sorted(covering, key=lambda f: -len(f.labels))]
        if options:
            displaced, flavor_resource = _first_displaced(node, options, displaced_jobs)
            claims.append((flavor_resource, lost, displaced))
    claims.sort(key=lambda claim: (not (claim[2] and claim[2].recovering), not (claim[2] and claim[2].guarantor)))
    left, shares = max(0, pool.quota - pool.usable), []
    for flavor_resource, lost, displaced in claims:
        shares.append((flavor_resource, min(lost, left), displaced))
        left -= min(lost, left)
    # If quota exceeded the hardware all along, Kueue would admit the displaced job into that excess and preempt no one.
    # Quota under another name may also be meant for other resources, so an excess of that proves nothing.
    first = claims[0][2] if len(claims) == len(pool.lost) and pool.resource not in view.rates else None
    if left and first and first.recovering and first.guarantor:
        shares.append((claims[0][0], left, first))
    return shares


def _first_displaced(
    node: str, options: Sequence[FlavorResource], displaced_jobs: Sequence[DisplacedJob]
) -> tuple[DisplacedJob | None, FlavorResource]:
    """The job for which this node's quota is held, if there is one, and which of `options` is held."""
    hit = ((job, option) for job in displaced_jobs if node in job.nodes for option in options if option in job.usage)
    return min(
        hit,
        key=lambda pair: (not pair[0].recovering, not pair[0].guarantor, pair[0].workload.rank),
        default=(None, options[0]),
    )


class _Placer:
    def __init__(
        self,
        view: View,
        ledger: Ledger,
        displaced_jobs: Sequence[DisplacedJob],
        leaving: Iterable[Workload],
        earmark_for: str = "",
    ) -> None:
        self.view, self.displaced_jobs = view, displaced_jobs
        self.is_shared = not earmark_for
        """Quota that is kept only for a moment goes in as few holds as can be, since each takes several writes."""
        self.placed: Counter[Place] = Counter()
        self.ledger = ledger.fork()
        self.wanted = Counter[tuple[Account, str]]()
        for key, demand in view.index.demands.items():
            local = view.local_queues.get(key)
            self._want(view.tree.queues.get(local.queue if local else ""), demand, 1)
        for workload in leaving:
            self._want(view.queue_of(workload), workload.demand, workload.returns)
        self.returning = [
            v for v in displaced_jobs if v.guarantor and (ledger.lacks(v.workload) or not v.workload.has_quota)
        ]
        self.claimed = Counter[tuple[Account | None, FlavorResource]]()
        self._guarantors: dict[tuple[Account | None, FlavorResource], list[Account]] = {}
        for displaced in self.returning:
            self.claimed.update(
                {(displaced.guarantor, flavor_resource): amount for flavor_resource, amount in displaced.usage.items()}
            )
            self.ledger.charge(displaced.queue, displaced.usage)
            self._want(displaced.queue, displaced.workload.demand, -1)
        self.existing = Counter[tuple[str, FlavorResource]]()
        for workload in view.holds:
            if workload.hold and workload.hold.earmark_for == earmark_for:
                self.existing.update(
                    {(workload.hold.queue, flavor_resource): n for flavor_resource, n in workload.hold.usage.items()}
                )

    def _want(self, queue: Account | None, demand: Amounts, times: int) -> None:
        if queue:
            self.wanted.update({(queue, name): amount * times for name, amount in demand.items()})

    def put(
        self,
        flavor_resource: FlavorResource,
        amount: int,
        displaced: DisplacedJob | None,
        among: Callable[[Account, Tier], bool] = lambda account, tier: True,
        recovering: Collection[Account] = (),
    ) -> None:
        """`recovering` has the accounts of the jobs that it is held for, besides the displaced job's."""
        own = {*recovering, *(a for a in (displaced.queue, displaced.guarantor) if a)} if displaced else {*recovering}
        protected = self.view.settings.recovery.protected_queues

        def may_carry(account: Account) -> bool:
            return not account.spec.ignored and (account in own or account.name not in protected)

        for tier in Tier:
            if not amount:
                return
            groups = [
                [a for a in group if may_carry(a) and among(a, tier)]
                for group in self._groups(flavor_resource, tier, displaced)
            ]
            # Holds that exist stay where they are, unless a better tier has room.
            for limit in (self._held, self._unused_in_tree, None):
                for group in groups:
                    room = functools.partial(self._room_within, limit, flavor_resource, tier, displaced)
                    amount -= self._divide(flavor_resource, amount, group, room)

    def _held(self, place: Place) -> int:
        return self.existing[place.queue().name, place.flavor_resource] - self.placed[place]

    def _unused_in_tree(self, place: Place) -> int:
        """Beyond this, a hold takes quota that is lent out. Another tree on the same nodes may have some to spare."""
        return self.ledger.unused(place.account.root, place.flavor_resource)

    def _room_within(
        self,
        limit: Callable[[Place], int] | None,
        flavor_resource: FlavorResource,
        tier: Tier,
        displaced: DisplacedJob | None,
        of: Account,
    ) -> int:
        place = Place(of, flavor_resource)
        most = limit(place) if limit else sys.maxsize
        return min(self._room(place, tier, displaced), most) if most > 0 else 0

    def _divide(
        self, flavor_resource: FlavorResource, amount: int, group: list[Account], room: Callable[[Account], int]
    ) -> int:
        """Places up to this amount on these accounts, in proportion to their quota. Returns how much it placed."""
        left = amount
        while left and (group := [account for account in group if room(account) > 0]):
            carriers = group if self.is_shared else group[:1]
            weights = [max(1, _owned(self.ledger, account, flavor_resource)) for account in carriers]
            parts = fair_parts(left, weights, [self.placed[Place(account, flavor_resource)] for account in carriers])
            for account, part in zip(carriers, parts, strict=True):
                # Accounts of one tree share some of their room.
                if part and (take := min(part, room(account))) > 0:
                    self.placed[Place(account, flavor_resource)] += take
                    self.ledger.charge(account, {flavor_resource: take})
                    left -= take
        return amount - left

    def _groups(
        self, flavor_resource: FlavorResource, tier: Tier, displaced: DisplacedJob | None
    ) -> list[list[Account]]:
        """The accounts in this tier. Those of one group share it, and an earlier group goes first."""
        spare, own = (
            self.view.settings.recovery.spare_queues,
            {displaced.queue, displaced.guarantor} if displaced else set(),
        )
        if tier == Tier.OWN:
            return [[account] for account in self._own_accounts(flavor_resource, displaced)]
        found = [
            account
            for account in self.view.tree.accounts()
            if account.total[flavor_resource] and not account.spec.drains and not account.root.in_cycle
            if (displaced is not None and account.root is not displaced.queue.root) == (tier == Tier.FREE_ELSEWHERE)
        ]

        def rank(account: Account) -> tuple[bool, bool]:
            return account.is_cohort or account.name not in spare, account in own

        found.sort(key=lambda a: (rank(a), -self.ledger.unused(a.root, flavor_resource), a.is_cohort))
        return [list(group) for _, group in itertools.groupby(found, rank)]

    def _own_accounts(self, flavor_resource: FlavorResource, first: DisplacedJob | None) -> Iterator[Account]:
        root = first.queue.root if first else None
        if (root, flavor_resource) not in self._guarantors:
            peers = [v for v in self.displaced_jobs if root in (None, v.queue.root) and flavor_resource in v.usage]
            peers.sort(key=lambda displaced: displaced.workload.priority)
            self._guarantors[root, flavor_resource] = list(dict.fromkeys(v.guarantor for v in peers if v.guarantor))
        own = [first.guarantor] if first and first.guarantor and flavor_resource in first.usage else []
        return (account for account in (*own, *self._guarantors[root, flavor_resource]) if not account.spec.drains)

    def _room(self, place: Place, tier: Tier, displaced: DisplacedJob | None) -> int:
        account, flavor_resource = place
        owned = _owned(self.ledger, account, flavor_resource) - (self.placed[place] if account.is_cohort else 0)
        unused = self.ledger.unused(account, flavor_resource)
        if tier == Tier.OWN:
            # Only quota that was set aside for a displaced job. One that runs again would become a borrower.
            return min(owned, unused + self.claimed[account, flavor_resource])
        # Kueue charges a queue's unlendable quota first, so a hold here would take that and not lendable quota.
        mine = set(displaced.queue.path()) if displaced and displaced.guarantor else set()
        if any(self.ledger.unused_reserve(a, flavor_resource) for a in account.path() if a not in mine):
            return 0
        if account.is_cohort and not account.parent:
            unused = owned  # Whoever uses the root's own quota is a borrower.
        elif tier != Tier.WANTED:
            unused -= sum(
                self.wanted[queue, flavor_resource.resource]
                for queue in account.queues()
                if flavor_resource in queue.spec.quotas
            )
        if tier == Tier.FREE_ELSEWHERE:
            unused = min(unused, self.ledger.available(account, flavor_resource))
        return min(owned, unused)


def _owned(ledger: Ledger, account: Account, flavor_resource: FlavorResource) -> int:
    """The account's nominal quota, plus what its draining queues lend. A hold in those queues would be evicted."""
    draining = [child for child in account.children if child.spec.drains]
    lent = sum(
        max(0, ledger.unused(child, flavor_resource) - ledger.unused_reserve(child, flavor_resource))
        for child in draining
    )
    return account.quota(flavor_resource).nominal + lent


def fair_parts(amount: int, weights: Sequence[int], carried: Sequence[int]) -> list[int]:
    """Parts that add up to `amount`, and bring what each already carries as near to its share as they can."""
    sharing = list(range(len(weights)))
    while True:
        total, weight = amount + sum(carried[at] for at in sharing), sum(weights[at] for at in sharing)
        # A carrier that is already above its share takes no more, and the rest is divided without it.
        within = [at for at in sharing if carried[at] * weight <= total * weights[at]]
        if within == sharing:
            break
        sharing = within
    parts, remainders = [0] * len(weights), {}
    for at in sharing:
        share, remainders[at] = divmod(total * weights[at], weight)
        parts[at] = share - carried[at]
    for at in sorted(sharing, key=lambda at: -remainders[at])[: amount - sum(parts)]:
        parts[at] += 1
    return parts
