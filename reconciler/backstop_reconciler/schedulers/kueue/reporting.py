"""Events for jobs that a hold keeps waiting."""

from collections.abc import Collection, Iterator

from backstop_core.notices import Notice
from backstop_reconciler.model.actions import job_events
from backstop_reconciler.schedulers.kueue.outlook import Outlook
from backstop_reconciler.schedulers.kueue.view import View


def kept_waiting(view: View, survey: Outlook, moving: Collection[str]) -> Iterator[Notice]:
    """For each pending Workload that would fit in its queue's own quota if we did not hold some of it."""
    for (account, what), amount in survey.holds.items():
        unused = survey.staying.unused(account, what)
        for workload in () if account.is_cohort else view.pending_in(account.name):
            needs = workload.demand.get(what.resource, 0)
            # From 0.18 on, Kueue writes no verdict on a Workload that is like one that it has refused.
            refused = workload.considered or view.now - workload.created > view.settings.recovery.stranded_for
            if refused and workload.uid not in moving and unused - amount < needs <= unused:
                pool = next(p for p in survey.pools if p.resource == what.resource and what.flavor in p.flavors)
                message = f"It needs {needs} {what.resource}; {pool}. It waits in the queue"
                yield from job_events(workload, "WaitingForCapacity", message, pool.usable)
