"""Kueue, as the rest of the reconciler sees it."""

from backstop_reconciler.model.index import Index
from backstop_reconciler.model.queueing import KUEUE
from backstop_reconciler.schedulers.base import Kind, Objects, Scheduler
from backstop_reconciler.schedulers.kueue import decode, writes
from backstop_reconciler.schedulers.kueue.doctor import checks
from backstop_reconciler.schedulers.kueue.recovery import planner
from backstop_reconciler.schedulers.kueue.view import Kueue

KINDS = (
    Kind(KUEUE, "ClusterQueue", decode.queue, required=True),
    Kind(KUEUE, "LocalQueue", decode.local_queue, required=True),
    Kind(KUEUE, "ResourceFlavor", decode.flavor, required=True),
    Kind(KUEUE, "Workload", decode.workload, required=True),
    Kind(KUEUE, "Cohort", decode.queue),
    Kind(KUEUE, "AdmissionCheck", decode.admission_check),
)


def _assemble(objects: Objects, cluster: Index) -> Kueue:
    """Kueue's Workloads are in the cluster's own index."""
    found = objects.by_kind
    return Kueue(
        queues=list(found["ClusterQueue"]),
        cohorts=list(found["Cohort"]),
        local_queues=list(found["LocalQueue"]),
        flavors=list(found["ResourceFlavor"]),
        checks=list(found["AdmissionCheck"]),
    )


KUEUE_SCHEDULER = Scheduler(
    "kueue",
    KUEUE,
    "Kueue 0.15",
    KINDS,
    _assemble,
    planner.plan,
    planner.deadlines,
    checks.examine,
    writes=writes.of,
    standing=checks.standing,
)
