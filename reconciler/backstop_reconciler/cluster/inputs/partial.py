"""For files that hold only part of a set-up. Missing LocalQueues and flavors get defaults."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from backstop_core.notices import Ref
from backstop_reconciler.model.findings import Finding, Unmodelled
from backstop_reconciler.model.index import Index
from backstop_reconciler.model.kubernetes import Node, Pod
from backstop_reconciler.model.queueing import KUEUE, Flavor, LocalQueue, Queue, Workload
from backstop_reconciler.placement import fit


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


def placed(pods: Iterable[Pod], nodes: Sequence[Node], index: Index) -> Iterator[Pod]:
    """Puts each on the first node with room, in the order given, so that the later ones meet a busy cluster."""
    index.settle()
    room = fit.Room(nodes, index)
    for pod in pods:
        shape = fit.Shape(1, pod.requests, pod.placement, pod.namespace, pod.labels)
        if not pod.node:
            room.seat(pod.uid, shape)
        yield dataclasses.replace(pod, node=pod.node or min(room.homes(pod.uid), default=""))


def unjudged(owner: Ref) -> Finding:
    message = "It cannot be told from this manifest what its scheduler would make of it"
    fix = "Include its Workload or PodGroup, once it is submitted"
    return Unmodelled("not-checked", f"{owner.kind}/{owner}", message, fix, scheduler="kueue", workload=str(owner))
