"""What Volcano's webhooks would refuse among manifests. The rules for a Queue are those of v1.14."""

from collections.abc import Iterator, Mapping

from backstop_core import quantity
from backstop_core.quantity import Amounts
from backstop_reconciler.model.index import total
from backstop_reconciler.schedulers.volcano.limits import ROOT
from backstop_reconciler.schedulers.volcano.model import Job, Queue, Version


def of_queue(queue: Queue, queues: Mapping[str, Queue], version: Version) -> Iterator[str]:
    if not queue.is_manifest or queue.name == ROOT:
        return
    parent = queues.get(queue.parent)
    if queue.parent and parent in (None, queue):
        yield f"Its parent {queue.parent} is {'itself' if parent else 'not among the queues'}"
    if version < (1, 14, 0):
        return
    if queue.capability:
        yield from _above("Its deserved", queue.deserved, "its capability", queue.capability)
    yield from _above("Its guarantee", queue.guarantee, "its deserved", queue.deserved)
    if parent:
        yield from _above("Its capability", queue.capability, f"that of its parent {parent.name}", parent.capability)
        children = [other for other in queues.values() if other.parent == parent.name]
        for field in ("deserved", "guarantee"):
            if limit := getattr(parent, field) or parent.capability:
                together = total(getattr(child, field) for child in children)
                yield from _above(
                    f"With its siblings, its {field}", together, f"what its parent {parent.name} has", limit
                )


def _above(what: str, amounts: Amounts, other: str, limits: Amounts) -> Iterator[str]:
    """The webhook takes a resource that is left out for 0."""
    for name, amount in amounts.items():
        if amount > limits.get(name, 0):
            has, limit = (quantity.show(name, n) for n in (amount, limits.get(name, 0)))
            yield f"{what} of {has} {name} is above {other}, which is {limit}"


def of_job(job: Job, queues: Mapping[str, Queue]) -> Iterator[str]:
    yield from job.refusals
    if job.is_manifest and (job.queue == ROOT or any(queue.parent == job.queue for queue in queues.values())):
        yield f"Its queue {job.queue} is the parent of others, and only a leaf queue takes jobs"
