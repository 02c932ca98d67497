"""Remembers the searches for borrowers that found nothing, since a job that must wait is planned again and again."""

from collections.abc import Hashable

from backstop_reconciler.model.queueing import Usage, Workload
from backstop_reconciler.schedulers.kueue.quota.ledger import Ledger
from backstop_reconciler.schedulers.kueue.view import View

REMEMBERED_SECONDS = 5
"""So a job's borrowers may be parked this much later than they could have been. Free room is found at once."""
REMEMBERED_SEARCHES = 256
SMALL_CLUSTER = 64
"""With no more nodes than this a search is cheap, so nothing is remembered and fewer corners are cut."""


def is_large(view: View) -> bool:
    return len(view.snapshot.nodes) > SMALL_CLUSTER


class Failures:
    """For one round of jobs that book room in turn. A `question` is all that a search's outcome depends on."""

    def __init__(self, view: View, ledger: Ledger) -> None:
        self._view, self._start = view, ledger.fork()
        # Other jobs come and go all the time. Only those that we move are a reason to search again at once.
        self._moving = frozenset(
            uid for uid in ledger.removed if (w := view.workloads.get(uid)) and (w.running or w.in_recovery)
        )
        self._this_round: set[Hashable] = set()
        self._earlier: dict[Hashable, float] = view.snapshot.memo.setdefault("failed searches", {})

    def has(self, question: Hashable, claimant: Workload, ledger: Ledger, usage: Usage) -> bool:
        """Booking only takes room, so what failed for one job fails for those like it that come later in the round."""
        if question not in self._this_round:
            failed_at = self._earlier.get(self._occasion(question, claimant, ledger, usage))
            if failed_at is None or not 0 <= self._view.now - failed_at < REMEMBERED_SECONDS:
                return False
            self._this_round.add(question)
        return True

    def add(self, question: Hashable, claimant: Workload, ledger: Ledger, usage: Usage) -> None:
        if is_large(self._view):
            self._this_round.add(question)
            self._earlier.pop(occasion := self._occasion(question, claimant, ledger, usage), None)
            self._earlier[occasion] = self._view.now
            if len(self._earlier) > REMEMBERED_SEARCHES:
                del self._earlier[next(iter(self._earlier))]

    def _occasion(self, question: Hashable, claimant: Workload, ledger: Ledger, usage: Usage) -> Hashable:
        """Between rounds a failure holds only for the same job, behind the same bookings."""
        booked = frozenset(
            (name, flavor_resource, change)
            for name, queue in ledger.tree.queues.items()
            for flavor_resource in usage
            if (change := ledger.used(queue, flavor_resource) - self._start.used(queue, flavor_resource))
        )
        return question, claimant.uid, self._moving, booked
