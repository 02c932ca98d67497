"""Kueue, as the rest of the reconciler sees it."""

import dataclasses

from backstop_reconciler.model.queueing import KUEUE
from backstop_reconciler.model.snapshot import Snapshot
from backstop_reconciler.schedulers.base import Kind, Objects, Scheduler
from backstop_reconciler.schedulers.kueue import decode, writes
from backstop_reconciler.schedulers.kueue.doctor import checks
from backstop_reconciler.schedulers.kueue.recovery import planner

KINDS = (
    Kind(KUEUE, "ClusterQueue", decode.queue, required=True),
    Kind(KUEUE, "LocalQueue", decode.local_queue, required=True),
    Kind(KUEUE, "ResourceFlavor", decode.flavor, required=True),
    Kind(KUEUE, "Workload", decode.workload, required=True),
    Kind(KUEUE, "Cohort", decode.queue),
    Kind(KUEUE, "AdmissionCheck", decode.admission_check),
)


def _assemble(snapshot: Snapshot, objects: Objects) -> Snapshot:
    """Its Workloads are in the snapshot's own index."""
    found = objects.by_kind
    return dataclasses.replace(
        snapshot,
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
