"""Volcano's objects among the inputs of the commands that only read."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from typing import Any

import msgspec

from backstop_reconciler.model import Owner, Pod
from backstop_reconciler.model import volcano as model
from backstop_reconciler.model.index import Index, total
from backstop_reconciler.schedulers.volcano import decode, victims

GROUP = model.SCHEDULING.partition("/")[0]
DECODERS: dict[tuple[str, str], Callable[[bytes], Any]] = {
    (GROUP, "Queue"): decode.queue,
    (GROUP, "PodGroup"): decode.group,
    (model.BATCH.partition("/")[0], "Job"): decode.job,
}
ENDED = ("Completed", "Failed", "Terminated", "Aborted")


def assembled(
    found: Mapping[str, Mapping[Any, Any]],
    owners: Iterable[Owner],
    config: model.Config | None,
    version: model.Version | None,
) -> model.Volcano | None:
    queues, groups, jobs = (list(found.get(kind, {}).values()) for kind in ("Queue", "PodGroup", "Job"))
    if not (queues or groups or jobs or config):
        return None
    grouped = {(group.workload.ref.namespace, owner.name) for group in groups for owner in group.workload.owners}
    groups += [
        _group_of(job) for job in jobs if (job.ref.namespace, job.ref.name) not in grouped and job.phase not in ENDED
    ]
    pods: Iterable[Pod] = found.get("Pod", {}).values()
    index = Index(pods, (group.workload for group in groups), owners, attrgetter("group"))
    by_name = {"default": model.Queue("default")} | {queue.name: queue for queue in queues}
    return model.Volcano(
        index, {g.workload.uid: g for g in groups}, {job.ref.uid: job for job in jobs}, by_name, config, version
    )


def _group_of(job: model.Job) -> model.Group:
    """The PodGroup that the job controller would make."""
    pods = [pod for count, pod in job.tasks for _ in range(min(count, job.min_available, 10_000))][: job.min_available]
    metadata = {"name": job.ref.name, "namespace": job.ref.namespace, "uid": f"of {job.ref.uid}"}
    bare = decode.group(
        msgspec.json.encode({"metadata": metadata, "spec": {"queue": job.queue, "minMember": job.min_available}})
    )
    workload = dataclasses.replace(bare.workload, owners=(job.ref,))
    return model.Group(workload, job.min_available, total(map(victims.asked, pods)), job.phase)
