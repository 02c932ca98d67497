"""Splits a burst of failures in one cohort over several plans, so that no other cohort waits for all of it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.recovery.affected_jobs import AffectedJob
from backstop_reconciler.schedulers.kueue import projection
from backstop_reconciler.schedulers.kueue.guarantee import Guarantors
from backstop_reconciler.schedulers.kueue.view import View

BEGUN_AT_ONCE = 16
"""In one cohort. A plan's time and its writes grow with the recoveries that it begins."""
PUT_OFF_SECONDS = 10
"""After its fault, a job is put off no longer than this, in case the jobs ahead of it make no progress."""


def this_plan(
    view: View, losses: Mapping[str, Loss], broken: Iterable[AffectedJob], is_moved: Callable[[str], bool]
) -> Iterator[AffectedJob]:
    """The broken jobs to consider now. `is_moved` tells by UID whether one that was given earlier is being moved."""
    jobs = list(broken)
    if len(jobs) <= BEGUN_AT_ONCE or view.observes or not _has_several_cohorts(view):
        yield from jobs
        return
    guarantors, begun = Guarantors.now(view, [job.workload for job in jobs]), Counter[object]()
    ledger = projection.ledger(view, projection.leavers(view))
    for job in sorted(jobs, key=lambda job: (not guarantors.of(job.workload), job.workload.rank)):
        cohort, is_new = view.cohort_of(job.workload), not job.workload.in_recovery
        since = max((losses[node].since for node in job.nodes if node in losses), default=0)
        # A job that is put off keeps its quota. Its queue would go on borrowing, and lose its healthy jobs for that.
        borrows = (queue := view.queue_of(job.workload)) and ledger.borrows(queue, view.gpu_usage(job.workload.usage))
        if not is_new or borrows or begun[cohort] < BEGUN_AT_ONCE or view.now - since > PUT_OFF_SECONDS:
            yield job
            begun[cohort] += is_new and is_moved(job.workload.uid)


def _has_several_cohorts(view: View) -> bool:
    roots = (account for account in view.tree.accounts() if not account.parent)
    return sum(any(view.gpu_usage(root.total).values()) for root in roots) > 1
