"""Edits to queues, as words, as patches, and as the tree that would result."""

import dataclasses
from collections.abc import Iterable, Mapping

from backstop_core import quantity
from backstop_reconciler.model.findings import Patch
from backstop_reconciler.model.queueing import FlavorResource, Queue, Usage
from backstop_reconciler.schedulers.kueue.quota.ledger import Account, Ledger, Tree


@dataclasses.dataclass(frozen=True, slots=True)
class Fix:
    nominal: Mapping[tuple[Account, FlavorResource], int]
    reclaims: Account | None = None
    """A queue whose reclaimWithinCohort becomes Any."""

    def __str__(self) -> str:
        words = [f"reclaimWithinCohort of {self.reclaims.name} to Any"] if self.reclaims else []
        for (account, flavor_resource), amount in self.nominal.items():
            old, new = (
                quantity.show(flavor_resource.resource, n) for n in (account.quota(flavor_resource).nominal, amount)
            )
            words.append(
                f"nominalQuota of {flavor_resource.resource} ({flavor_resource.flavor}) "
                f"in {account.name} from {old} to {new}"
            )
        return f"Change {'; '.join(words)}"

    @property
    def patches(self) -> tuple[Patch, ...]:
        edits: dict[Account, list[Mapping[str, object]]] = {}
        for (account, flavor_resource), amount in self.nominal.items():
            edit = {
                "op": "replace",
                "path": _path(account.spec, flavor_resource),
                "value": quantity.show(flavor_resource.resource, amount),
            }
            edits.setdefault(account, []).append(edit)
        if self.reclaims:
            edit = {"op": "add", "path": "/spec/preemption/reclaimWithinCohort", "value": "Any"}
            edits.setdefault(self.reclaims, []).append(edit)
        return tuple(Patch(account.kind, account.name, tuple(found)) for account, found in edits.items())

    def applied(self, tree: Tree) -> Tree:
        def edited(account: Account) -> Queue:
            spec = account.spec
            quotas = {
                flavor_resource: quota._replace(nominal=self.nominal.get((account, flavor_resource), quota.nominal))
                for flavor_resource, quota in spec.quotas.items()
            }
            policy = dataclasses.replace(spec.policy, reclaim="Any") if account is self.reclaims else spec.policy
            return dataclasses.replace(spec, quotas=quotas, policy=policy)

        return Tree(map(edited, tree.queues.values()), map(edited, tree.cohorts.values()))


def _path(spec: Queue, flavor_resource: FlavorResource) -> str:
    at, group = next((at, g) for at, g in enumerate(spec.groups) if flavor_resource.resource in g.resources)
    resources = [
        other.resource
        for other in spec.quotas
        if other.flavor == flavor_resource.flavor and other.resource in group.resources
    ]
    flavor, resource = group.flavors.index(flavor_resource.flavor), resources.index(flavor_resource.resource)
    return f"/spec/resourceGroups/{at}/flavors/{flavor}/resources/{resource}/nominalQuota"


def taken_from(
    ledger: Ledger, accounts: Iterable[Account], flavor_resource: FlavorResource, amount: int, used_too: bool = False
) -> dict[tuple[Account, FlavorResource], int]:
    """New nominal quotas that give up the amount, or what they can of it, from those with most to spare."""

    def spare(account: Account) -> int:
        quota = account.quota(flavor_resource)
        used = 0 if used_too or account.is_cohort else ledger.used(account, flavor_resource)
        return quota.nominal - max(used, quota.lending_limit or 0)

    found = {}
    for account in sorted(accounts, key=lambda account: (-ledger.unused(account, flavor_resource), -spare(account))):
        if (take := min(amount, spare(account))) > 0:
            found[account, flavor_resource], amount = account.quota(flavor_resource).nominal - take, amount - take
    return found


def moving_to(ledger: Ledger, queue: Account, lacking: Usage) -> Fix:
    """Raises a queue's quota at the cost of its cohort's unused quota, so that the sum stays as it is."""
    nominal = {
        (queue, flavor_resource): queue.quota(flavor_resource).nominal + amount
        for flavor_resource, amount in lacking.items()
    }
    others = [account for account in ledger.tree.accounts() if account is not queue and account.root is queue.root]
    for flavor_resource, amount in lacking.items():
        nominal |= taken_from(ledger, others, flavor_resource, amount)
    return Fix(nominal)
