"""What Kueue would do with a pending Workload: the flavors that it picks, and whom it preempts."""

from collections import Counter
from collections.abc import Mapping, Set
from enum import IntEnum
from typing import NamedTuple

from backstop_core import quantity
from backstop_reconciler.model.decisions import Forecast
from backstop_reconciler.model.queueing import Flavor, FlavorResource, PodSet, Policy, ResourceGroup, Usage, Workload
from backstop_reconciler.placement import matching
from backstop_reconciler.schedulers.kueue.quota import preemption
from backstop_reconciler.schedulers.kueue.quota.ledger import Account, Ledger


class Mode(IntEnum):
    IMPOSSIBLE = 0
    NO_VICTIMS = 1
    PREEMPTS_OWN = 2
    RECLAIMS = 3
    FITS = 4


class Prospect(NamedTuple):
    mode: Mode
    borrowing: int = 0
    """How far up the tree the quota comes from."""


def stoppage(queue: Account) -> str:
    """Why the queue admits nothing, if that is so."""
    stopped = queue.spec.stopped or (queue.root.in_cycle and "its Cohorts form a cycle")
    return f"ClusterQueue {queue.name} admits nothing ({stopped})" if stopped else ""


def forecast(ledger: Ledger, claimant: Workload, queue: Account, flavors: Mapping[str, Flavor]) -> Forecast:
    if stopped := stoppage(queue):
        return Forecast("blocked", reasons=(stopped,))
    usage: Counter[FlavorResource] = Counter()
    chosen, short = [], set()
    reasons: list[str] = []
    for pod_set in claimant.pod_sets:
        asks = {name: amount * pod_set.count for name, amount in {**pod_set.charge, "pods": 1}.items() if amount}
        assigned: dict[str, str] = {}
        for group in queue.spec.groups:
            if part := {name: amount for name, amount in asks.items() if name in group.resources}:
                flavor, modes, why = _pick(ledger, claimant, pod_set, queue, group, part, usage, flavors)
                reasons += why
                if not flavor:
                    return Forecast("blocked", reasons=tuple(dict.fromkeys(reasons)))
                assigned |= dict.fromkeys(part, flavor)
                usage.update({FlavorResource(flavor, name): amount for name, amount in part.items()})
                short |= {FlavorResource(flavor, name) for name, mode in modes.items() if mode != Mode.FITS}
        if uncovered := sorted(asks.keys() - assigned.keys() - {"pods"}):
            return Forecast("blocked", reasons=(f"ClusterQueue {queue.name} has no quota for {uncovered[0]}",))
        chosen.append(assigned)
    if not short:
        return Forecast("fits", (), tuple(chosen), dict(usage))
    if victims := preemption.victims(ledger, preemption.Request(claimant, queue, usage, short)):
        return Forecast("reclaims", tuple(victims), tuple(chosen), dict(usage), tuple(dict.fromkeys(reasons)))
    return Forecast(
        "blocked", (), tuple(chosen), dict(usage), tuple(dict.fromkeys(_why_no_victims(ledger, queue, usage, short)))
    )


def _why_no_victims(ledger: Ledger, queue: Account, usage: Usage, short: Set[FlavorResource]) -> list[str]:
    """Kueue's own message names the resource that is short, which is often not what stops it from reclaiming."""
    policy = queue.spec.policy
    borrowed = [
        flavor_resource for flavor_resource, amount in usage.items() if amount > ledger.unused(queue, flavor_resource)
    ]
    if borrowed and policy.reclaim != "Never" and not (policy.fair_sharing and borrowed == [*short]):
        rule = "only lower priorities" if policy.while_borrowing else "no one"
        return [
            *(_overdraft(ledger, queue, flavor_resource, usage[flavor_resource]) for flavor_resource in borrowed),
            f"ClusterQueue {queue.name} preempts {rule} in other queues while it borrows",
        ]
    return [
        *(_shortfall(ledger, queue, flavor_resource, usage[flavor_resource]) for flavor_resource in sorted(short)),
        f"ClusterQueue {queue.name}, with reclaimWithinCohort: {policy.reclaim}, may preempt too little",
    ]


def _overdraft(ledger: Ledger, queue: Account, flavor_resource: FlavorResource, amount: int) -> str:
    needs, used, owned = (
        quantity.show(flavor_resource.resource, n)
        for n in (amount, ledger.used(queue, flavor_resource), queue.total[flavor_resource])
    )
    held = ledger.used(queue, flavor_resource) - ledger.without_holds().used(queue, flavor_resource)
    ours = f", of which {quantity.show(flavor_resource.resource, held)} are held by gpu-backstop" if held > 0 else ""
    return (
        f"it needs {needs} {flavor_resource.resource} in flavor {flavor_resource.flavor}, "
        f"where its queue owns {owned} and uses {used}{ours}"
    )


def _pick(
    ledger: Ledger,
    claimant: Workload,
    pod_set: PodSet,
    queue: Account,
    group: ResourceGroup,
    asks: Mapping[str, int],
    earlier: Counter[FlavorResource],
    flavors: Mapping[str, Flavor],
) -> tuple[str | None, dict[str, Mode], list[str]]:
    """The flavor for one resource group, each resource's mode in it, and what rules out others."""
    policy = queue.spec.policy
    keys = {key for name in group.flavors if name in flavors for key in flavors[name].labels}
    best: tuple[Prospect, str | None, dict[str, Mode]] = Prospect(Mode.IMPOSSIBLE), None, {}
    reasons = []
    for name in group.flavors:
        if name not in flavors or not matching.suits_flavor(pod_set.placement, flavors[name], keys):
            reasons.append(f"flavor {name} is missing or does not suit the pods' selectors and tolerations")
            continue
        if mismatch := _wrong_topology(pod_set, flavors[name], queue, flavors):
            reasons.append(f"flavor {name} {mismatch}")
            continue
        prospects = {}
        for resource, amount in asks.items():
            flavor_resource = FlavorResource(name, resource)
            prospects[resource] = _prospect(ledger, claimant, queue, flavor_resource, earlier[flavor_resource] + amount)
            if prospects[resource].mode == Mode.IMPOSSIBLE:
                reasons.append(_shortfall(ledger, queue, flavor_resource, earlier[flavor_resource] + amount))
        worst = min(prospects.values(), key=lambda prospect: _merit(prospect, policy))
        modes = {resource: prospect.mode for resource, prospect in prospects.items()}
        goes_on = (
            worst.mode <= Mode.NO_VICTIMS
            or (worst.mode != Mode.FITS and policy.next_flavor_before_preempting)
            or (worst.borrowing > 0 and policy.next_flavor_before_borrowing)
        )
        if not goes_on:
            return name, modes, reasons
        if _merit(worst, policy) > _merit(best[0], policy):
            best = worst, name, modes
    return best[1], best[2], reasons


def _wrong_topology(pod_set: PodSet, flavor: Flavor, queue: Account, flavors: Mapping[str, Flavor]) -> str:
    if pod_set.asks_for_levels is None:
        others = (flavors.get(name) for group in queue.spec.groups for name in group.flavors)
        # Kueue implies the request only in a queue all of whose flavors have a Topology.
        is_mixed = flavor.topology and not all(other.topology for other in others if other)
        return "has a Topology, and the pods ask for none" if is_mixed else ""
    if not flavor.topology:
        return "has no Topology, and the pods ask for one"
    lacking = [level for level in pod_set.asks_for_levels if flavor.levels and level not in flavor.levels]
    return f"has no topology level {lacking[0]}" if lacking else ""


def _merit(prospect: Prospect, policy: Policy) -> tuple[int, ...]:
    if prospect.mode == Mode.IMPOSSIBLE:
        return (0,)
    order = (prospect.mode, -prospect.borrowing)
    return 1, *(reversed(order) if policy.prefers_preempting else order)


def _prospect(
    ledger: Ledger, claimant: Workload, queue: Account, flavor_resource: FlavorResource, amount: int
) -> Prospect:
    policy, usage = queue.spec.policy, {flavor_resource: amount}

    def source(trial: Ledger) -> Account:
        return trial.owner_of(queue, usage) or queue.root

    if amount > queue.ceiling(flavor_resource):
        return Prospect(Mode.IMPOSSIBLE)
    if ledger.fits(queue, usage):
        return Prospect(Mode.FITS, source(ledger).height)
    may_borrow = policy.while_borrowing or (policy.fair_sharing and policy.reclaim != "Never")
    if not (amount <= queue.total[flavor_resource] or source(ledger).parent or may_borrow):
        return Prospect(Mode.IMPOSSIBLE)
    found = preemption.victims(ledger, preemption.Request(claimant, queue, usage, {flavor_resource}))
    own = any(victim.queue == queue.name for victim in found)
    mode = Mode.PREEMPTS_OWN if own else Mode.RECLAIMS if found else Mode.NO_VICTIMS
    return Prospect(mode, source(ledger.without(found)).height)


def _shortfall(ledger: Ledger, queue: Account, flavor_resource: FlavorResource, amount: int) -> str:
    needs, free, owned = (
        quantity.show(flavor_resource.resource, figure)
        for figure in (amount, max(0, ledger.available(queue, flavor_resource)), queue.total[flavor_resource])
    )
    return (
        f"it needs {needs} {flavor_resource.resource} in flavor {flavor_resource.flavor}, "
        f"where {free} are free and its queue owns {owned}"
    )
