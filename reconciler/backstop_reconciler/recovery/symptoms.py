"""The jobs that must restart although no node has lost a GPU."""

from collections.abc import Mapping

from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.recovery import degraded_gpus, stalls
from backstop_reconciler.recovery.affected_jobs import AffectedJob


def beside(view: ClusterView, broken: Mapping[str, AffectedJob]) -> dict[str, AffectedJob]:
    """Those and the broken jobs, by UID. A loss is named as the cause if it is sure to have hit the job."""
    certain = {uid: job for uid, job in broken.items() if job.certain}
    return {**broken, **stalls.to_requeue(view), **degraded_gpus.confirmed(view), **certain}
