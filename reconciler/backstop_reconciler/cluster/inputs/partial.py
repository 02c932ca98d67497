"""For files that hold only part of a set-up. Missing LocalQueues and flavors get defaults."""

from collections.abc import Sequence

from backstop_core.notices import Ref
from backstop_reconciler.model import KUEUE, Flavor, LocalQueue, Queue, Workload
from backstop_reconciler.model.findings import Finding


def local_queues(queues: Sequence[Queue], workloads: Sequence[Workload]) -> tuple[list[LocalQueue], list[Finding]]:
    """Each leads to the ClusterQueue that admitted its Workloads, or else to that of its own name."""
    known = {queue.name for queue in queues}
    wanted = {(w.ref.namespace, w.local_queue) for w in workloads} | {("default", name) for name in known}
    leads = {key: key[1] for key in wanted if key[1] in known}
    leads |= {(w.ref.namespace, w.local_queue): w.queue for w in workloads if w.queue}
    made = [LocalQueue(Ref(KUEUE, "LocalQueue", *key, ""), queue) for key, queue in leads.items()]
    message = "No LocalQueue is among the files, so some Workloads have no queue"
    return made, [Finding("not-checked", "LocalQueue", message, "Include them")] if wanted - leads.keys() else []


def flavors(queues: Sequence[Queue]) -> list[Flavor]:
    return [Flavor(name) for name in {what.flavor for queue in queues for what in queue.quotas}]


def missing_priority(name: str) -> Finding:
    return Finding("not-checked", f"PriorityClass/{name}", "It was not found, so it counts as 0", "Include it")


def unjudged(owner: Ref) -> Finding:
    message = "Only batch Jobs are judged from their manifests"
    return Finding("not-checked", f"{owner.kind}/{owner}", message, "Submit it, and include its Workload")
