"""What is wrong with queues and flavors, whatever is waiting in them."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from backstop_core import names, quantity
from backstop_core.text import listed
from backstop_reconciler.model.findings import Finding
from backstop_reconciler.model.kubernetes import Taint
from backstop_reconciler.model.queueing import AdmissionCheck, FlavorResource, Usage, Workload
from backstop_reconciler.placement import matching
from backstop_reconciler.schedulers.kueue.doctor import fixes
from backstop_reconciler.schedulers.kueue.guarantee import Guarantors
from backstop_reconciler.schedulers.kueue.quota.ledger import Account, Ledger
from backstop_reconciler.schedulers.kueue.view import View

ALWAYS_NEEDED = ("cpu", "memory")
MULTIKUEUE, PROVISIONING = "kueue.x-k8s.io/multikueue", "kueue.x-k8s.io/provisioning-request"


def in_use(view: View) -> list[Account]:
    """Queues that jobs can reach. The rest only lend."""
    reached = {local.queue for local in view.kueue.local_queues if not local.ours} | view.index.queue_members.keys()
    return [q for name, q in view.tree.queues.items() if name in reached and not q.spec.ours]


def owned_gpus(view: View, queue: Account) -> Usage:
    """The queue's own GPUs, or else those of the nearest Cohort below the root."""
    for account in queue.path():
        owned = {
            flavor_resource: account.quota(flavor_resource).nominal
            for flavor_resource in view.gpu_usage(account.total)
            if flavor_resource in queue.spec.quotas
        }
        if any(owned.values()) and (account is queue or account.parent):
            return {flavor_resource: amount for flavor_resource, amount in owned.items() if amount}
    return {}


def wiring(view: View) -> Iterator[Finding]:
    for account in view.tree.cohorts.values():
        if account.in_cycle:
            message = f"Its parent {account.spec.cohort} is also below it, so no queue in this tree admits anything"
            yield Finding("cohort-cycle", f"Cohort/{account.name}", message, "Remove one parentName")
    for local in view.kueue.local_queues:
        if local.queue not in view.tree.queues and local.ref.uid and not local.ours:
            message = f"Its ClusterQueue {local.queue} does not exist" if local.queue else "It names no ClusterQueue"
            yield Finding("queue-missing", f"LocalQueue/{local.ref}", message, "Create it, or name another")


def inactive(view: View) -> Iterator[Finding]:
    named = {local.queue for local in view.kueue.local_queues if local.ref.uid and not local.ours}
    # An inactive queue lends nothing either.
    for queue in (queue for queue in view.tree.queues.values() if not queue.spec.ours):
        about = f"ClusterQueue/{queue.name}"
        if missing := sorted({flavor_resource.flavor for flavor_resource in queue.spec.quotas} - view.flavors.keys()):
            yield Finding("flavor-missing", about, f"ResourceFlavor {missing[0]} does not exist", "Create it")
        elif queue.spec.stopped and not queue.root.in_cycle:
            yield Finding("queue-admits-nothing", about, f"It is not active ({queue.spec.stopped})", "Start it again")
        elif queue.spec.namespaces is None and (queue.name in named or any(view.pending_in(queue.name))):
            message = "It has no namespaceSelector, which matches no namespace"
            yield Finding("queue-admits-nothing", about, message, "Add 'namespaceSelector: {}'")


def tolerant_flavors(view: View) -> Iterator[Finding]:
    for flavor in view.flavors.values():
        if any(matching.tolerates(flavor.tolerations, Taint(names.TAINT, value)) for value in ("gpu", "nic")):
            message = f"Kueue adds its tolerations to every pod, and they cover the taint {names.TAINT}"
            yield Finding(
                "flavor-tolerates-fence", f"ResourceFlavor/{flavor.name}", message, "Tolerate named keys only"
            )


def dispatching(view: View) -> list[Account]:
    theirs = {check.ref.name for check in view.kueue.checks if check.controller == MULTIKUEUE}
    return [queue for queue in view.tree.queues.values() if not theirs.isdisjoint(queue.spec.checks)]


def checks(view: View, live: bool) -> Iterator[Finding]:
    known = {check.ref.name: check for check in view.kueue.checks}
    for queue in view.tree.queues.values():
        about = f"ClusterQueue/{queue.name}"
        if missing := [name for name in queue.spec.checks if name not in known]:
            # A live queue's own status says whether it is active.
            code = "check-missing" if known and not (live and queue.spec.served) else "not-checked"
            yield Finding(
                code, about, f"AdmissionCheck {missing[0]} was not found. Without it, it is inactive", "Add it"
            )
        else:
            yield from _foreign_checks(about, [known[name] for name in queue.spec.checks])


def _foreign_checks(about: str, of_queue: Collection[AdmissionCheck]) -> Iterator[Finding]:
    """Reports the checks of one queue whose answers we cannot foresee."""
    controllers = [check.controller for check in of_queue]
    if controllers.count(MULTIKUEUE) > 1 or {MULTIKUEUE, PROVISIONING} <= set(controllers):
        message = "Its MultiKueue check is combined with another, or with a ProvisioningRequest check"
        yield Finding("queue-admits-nothing", about, message, "Keep only one of them")
    elif MULTIKUEUE in controllers:
        message = "MultiKueue runs its jobs in other clusters, whose nodes and queues are not seen here"
        yield Finding("not-checked", about, message, "Run doctor on each worker cluster")
    elif others := [check.ref.name for check in of_queue if not (check.ours and check.active)]:
        message = f"AdmissionCheck {listed(others)} has the last word on its jobs"
        if not all(check.active for check in of_queue):
            message += ". Until that is marked Active, the queue admits nothing"
        yield Finding("not-checked", about, message, "See that its controller runs")


def borrowing_now(view: View, ledger: Ledger, stand_ins: Collection[str]) -> Iterator[Finding]:
    """For the queues of which only the usage in all is known."""
    for queue in filter(None, (view.queue_of(view.workloads[uid]) for uid in sorted(stand_ins))):
        left = {flavor_resource: ledger.unused(queue, flavor_resource) for flavor_resource in queue.spec.quotas}
        lacking = {
            flavor_resource: -amount
            for flavor_resource, amount in left.items()
            if amount < 0 and flavor_resource.resource in ALWAYS_NEEDED
        }
        spare = {
            flavor_resource: amount
            for flavor_resource, amount in left.items()
            if amount > 0 and flavor_resource.resource not in ALWAYS_NEEDED
        }
        if lacking and spare and not queue.spec.policy.fair_sharing:
            yield owner_borrows(ledger, queue, lacking, f"It has {gpus_in_words(spare)} unused, but its jobs already")


def reclaim(view: View, ledger: Ledger, guarantors: Guarantors) -> Iterator[Finding]:
    queues = in_use(view)
    highest = {queue: _highest_borrower(view, ledger, guarantors, queue) for queue in queues}
    for queue in queues:
        owned = owned_gpus(view, queue)
        owner = _owner(queue, owned)
        rivals = [q for q in queues if _may_borrow(q, owner, owned)]
        if not rivals or queue.name in view.settings.recovery.spare_queues:
            continue
        policy, mine = queue.spec.policy, [w for w in ledger.members(queue) if not w.hold and guarantors.of(w)]
        if policy.reclaim == "Never":
            if all(other.spec.policy.reclaim == "Never" for other in owner.queues()):
                yield reclaim_off(queue, f"It is guaranteed {gpus_in_words(owned)} that {rivals[0].name} can borrow")
            continue
        if policy.reclaim == "LowerPriority" and mine:
            yield from _outranked(queue, mine[0], map(highest.get, rivals))
        if owner is queue and not policy.fair_sharing and (lacking := _lacking(view, queue, owned, mine)):
            yield owner_borrows(ledger, queue, lacking, f"It owns {gpus_in_words(owned)}, but its guaranteed jobs")


def _owner(queue: Account, owned: Usage) -> Account:
    """The queue itself, or the nearest Cohort above it, whose nominal quota these GPUs are."""
    return next((a for a in queue.path() if any(a.quota(flavor_resource).nominal for flavor_resource in owned)), queue)


def _outranked(queue: Account, lowest: Workload, borrowers: Iterable[Workload | None]) -> Iterator[Finding]:
    """With `LowerPriority`, the owner's lowest job cannot reclaim from a borrower that ranks as high."""
    top = max(filter(None, borrowers), key=lambda w: w.priority, default=None)
    if top and top.priority >= lowest.priority:
        yield reclaim_off(
            queue, f"{top.ref} borrows at priority {top.priority}, and its own {lowest.ref} has {lowest.priority}"
        )


def _may_borrow(rival: Account, owner: Account, owned: Usage) -> bool:
    """Whether a queue elsewhere in the owner's tree can use what the owner owns."""
    return (
        rival.root is owner.root
        and owner not in rival.path()
        and any(
            flavor_resource in rival.spec.quotas
            and rival.quota(flavor_resource).borrowing_limit != 0
            and owner.quota(flavor_resource).lending_limit != 0
            for flavor_resource in owned
        )
    )


def _highest_borrower(view: View, ledger: Ledger, guarantors: Guarantors, queue: Account) -> Workload | None:
    members = reversed(list(ledger.members(queue)))
    return next((w for w in members if not w.hold and view.gpu_usage(w.usage) and not guarantors.of(w)), None)


def _lacking(view: View, queue: Account, owned: Usage, guaranteed: list[Workload]) -> Usage:
    """Beyond its nominal quota: what its guaranteed GPU jobs use, or with none its GPUs' share of the cohort's."""
    needs: Counter[FlavorResource] = Counter()
    for usage in (workload.usage for workload in guaranteed if view.gpu_usage(workload.usage)):
        needs.update(usage)
    gpu = next(iter(owned))
    for resource in ALWAYS_NEEDED:
        covered = [flavor_resource for flavor_resource in queue.spec.quotas if flavor_resource.resource == resource]
        if covered and not any(queue.total[flavor_resource] or needs[flavor_resource] for flavor_resource in covered):
            flavor_resource = next(
                (flavor_resource for flavor_resource in covered if flavor_resource.flavor == gpu.flavor), covered[0]
            )
            needs[flavor_resource] = (
                queue.root.total[flavor_resource] * owned[gpu] // max(queue.root.total[gpu], owned[gpu])
            )
    return {
        flavor_resource: amount - queue.total[flavor_resource]
        for flavor_resource, amount in needs.items()
        if amount > queue.total[flavor_resource]
        and flavor_resource in queue.spec.quotas
        and not view.is_gpu_quota(flavor_resource.resource)
    }


def gpus_in_words(usage: Usage) -> str:
    return " and ".join(
        f"{quantity.show(flavor_resource.resource, amount)} {flavor_resource.resource}"
        for flavor_resource, amount in usage.items()
    )


def reclaim_off(queue: Account, facts: str) -> Finding:
    fix, policy = fixes.Fix({}, queue), queue.spec.policy.reclaim
    code = "reclaim-disabled" if policy == "Never" else "reclaim-defeated-by-priority"
    other = "" if policy == "Never" else "; or give its jobs a higher priority than any borrower"
    message = f"{facts}, so with reclaimWithinCohort: {policy} it would not get them back"
    return Finding(code, f"ClusterQueue/{queue.name}", message, f"{fix}{other}", fix.patches)


def owner_borrows(ledger: Ledger, queue: Account, lacking: Usage, who: str) -> Finding:
    fix = fixes.moving_to(ledger, queue, lacking)
    message = f"{who} must borrow {gpus_in_words(lacking)}. Kueue reclaims nothing for a job that borrows"
    return Finding("owner-borrows", f"ClusterQueue/{queue.name}", message, str(fix), fix.patches)
