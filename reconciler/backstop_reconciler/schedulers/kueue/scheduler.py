"""Kueue, as the rest of the reconciler sees it."""

from dataclasses import replace

from backstop_reconciler.model.index import Index
from backstop_reconciler.model.queueing import KUEUE
from backstop_reconciler.schedulers.base import Kind, Objects, Scheduler
from backstop_reconciler.schedulers.kueue import decode, decode_queues, writes
from backstop_reconciler.schedulers.kueue.doctor import checks
from backstop_reconciler.schedulers.kueue.recovery import planner
from backstop_reconciler.schedulers.kueue.view import Kueue

KINDS = (
    Kind(KUEUE, "ClusterQueue", decode_queues.queue, required=True),
    Kind(KUEUE, "LocalQueue", decode_queues.local_queue, required=True),
    Kind(KUEUE, "ResourceFlavor", decode_queues.flavor, required=True),
    Kind(KUEUE, "Workload", decode.workload, required=True),
    Kind(KUEUE, "Cohort", decode_queues.queue),
    Kind(KUEUE, "AdmissionCheck", decode_queues.admission_check),
    Kind(KUEUE, "Topology", decode_queues.topology),
)


def _assemble(objects: Objects, cluster: Index) -> Kueue:
    """Kueue's Workloads are in the cluster's own index."""
    found = {kind.kind: list(objects.by_kind.get(kind.kind, ())) for kind in KINDS if kind.kind != "Workload"}
    theirs = {(local.ref.namespace, local.ref.name): local for local in found["LocalQueue"] if not local.ours}
    exempt = {("", queue.name): f"ClusterQueue {queue.name}" for queue in found["ClusterQueue"] if queue.ignored}
    exempt |= {
        key: exempt.get(("", local.queue)) or f"LocalQueue {local.ref.name}"
        for key, local in theirs.items()
        if local.ignored or ("", local.queue) in exempt
    }
    levels = dict(found["Topology"])
    return Kueue(
        queues=found["ClusterQueue"],
        cohorts=found["Cohort"],
        local_queues=found["LocalQueue"],
        flavors=[replace(flavor, levels=levels.get(flavor.topology, ())) for flavor in found["ResourceFlavor"]],
        checks=found["AdmissionCheck"],
        resources=frozenset(quota.resource for queue in found["ClusterQueue"] for quota in queue.quotas),
        queue_names={key: local.queue for key, local in theirs.items()},
        exempt_queues=exempt,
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
    gpu_quotas=checks.gpu_quotas,
)
