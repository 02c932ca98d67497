"""Guaranteed or opportunistic: which account's nominal quota, if any, each Workload fits in."""

from collections.abc import Iterable

from backstop_reconciler.model import Workload
from backstop_reconciler.planning.quota import Account, Ledger
from backstop_reconciler.planning.view import View


def guarantors(view: View, workloads: Iterable[Workload]) -> dict[str, Account]:
    """By UID: its own queue, or a Cohort below the root. Ranked by priority, then age."""
    book, found = Ledger(view.tree), {}
    left = [(w, queue) for w in sorted(workloads, key=lambda w: w.rank) if (queue := view.queue_of(w))]
    for height in range(max((queue.root.height for _, queue in left), default=0) + 1):
        for workload, queue in left:
            usage = view.claim(workload)
            usage = view.gpu_usage(usage) or usage
            owner = book.owner_of(queue, usage)
            # The root lends to everyone, so its quota is a guarantee against no one.
            if owner and owner.height <= height and (owner is queue or owner.parent):
                found[workload.uid] = owner
                book.charge(queue, usage)
        left = [entry for entry in left if entry[0].uid not in found]
    return found
