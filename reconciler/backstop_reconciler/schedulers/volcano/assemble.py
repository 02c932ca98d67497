"""Puts Volcano's objects together, whether they came from watches, lists or files."""

import dataclasses
from collections.abc import Mapping
from operator import attrgetter
from typing import TypeVar

import msgspec

from backstop_reconciler.fleet.losses import Loss, open_nodes
from backstop_reconciler.model.index import Index, total
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.snapshot import Part
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.placement import fit
from backstop_reconciler.schedulers.base import Kind, Objects
from backstop_reconciler.schedulers.volcano import decode, model, victims

KINDS = (
    Kind(model.SCHEDULING, "Queue", decode.queue),
    Kind(model.SCHEDULING, "PodGroup", decode.group, as_job=attrgetter("workload"), short_names=("pg",)),
    Kind(model.BATCH, "Job", decode.job, short_names=("vcjob", "vcjobs", "vj")),
    Kind("v1", "ConfigMap", decode.configmap),
)
NAMESPACE = "volcano-system"
ENDED = ("Completed", "Failed", "Terminated", "Aborted")

T = TypeVar("T")


def assemble(objects: Objects, index: Index) -> model.Volcano | None:
    namespace = objects.namespace or NAMESPACE
    config = _its_own(
        {config.namespace or namespace: config for config in objects.by_kind["ConfigMap"]}, objects.namespace
    )
    pods = sorted((pod for pod in index.scheduler_pods.values() if pod.state == "live"), key=attrgetter("created"))
    image = _its_own({**objects.images, **{pod.namespace: pod.scheduler_image for pod in pods}}, objects.namespace)
    if volcano := _assembled(objects, index, config, model.version(image or "")):
        volcano.index.surroundings.borrow_from(index.surroundings)
    return volcano


def _its_own(by_namespace: Mapping[str, T], namespace: str) -> T | None:
    """Anyone can make a namesake elsewhere. If no namespace was given, a lone candidate counts wherever it is."""
    if len(by_namespace) == 1 and not namespace:
        return next(iter(by_namespace.values()))
    return by_namespace.get(namespace or NAMESPACE)


def _assembled(
    objects: Objects, cluster: Index, config: model.Config | None, release: model.Version | None
) -> model.Volcano | None:
    """Objects with no index may be manifests, so each job gets the PodGroup that Volcano would make for it."""
    queues, groups, jobs = (list(objects.by_kind.get(kind, ())) for kind in ("Queue", "PodGroup", "Job"))
    if not (index := objects.index):
        if not (queues or groups or jobs or config):
            return None
        grouped = {(group.workload.ref.namespace, owner.name) for group in groups for owner in group.workload.owners}
        groups += [_group_of(j) for j in jobs if (j.ref.namespace, j.ref.name) not in grouped and j.phase not in ENDED]
        index = Index(
            cluster.pods.values(), (group.workload for group in groups), cluster.owners.values(), attrgetter("group")
        )
        queues.insert(0, model.Queue("default"))
    by_uid, by_name = {group.workload.uid: group for group in groups}, {queue.name: queue for queue in queues}
    return model.Volcano(
        index=index,
        groups=by_uid,
        jobs={job.ref.uid: job for job in jobs},
        queues=by_name,
        config=config,
        version=release,
        resources=frozenset(name for queue in queues for name in (*queue.deserved, *queue.guarantee)),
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


def part_of(cluster: ClusterView) -> model.Volcano | None:
    """The setting names the version where the cluster does not."""
    if not isinstance(volcano := cluster.snapshot.parts.get("volcano"), model.Volcano):
        return None
    return dataclasses.replace(volcano, version=model.version(cluster.settings.volcano.version) or volcano.version)


def jobs_without_group(part: Part) -> list[Workload]:
    """A stand-in for each vcjob that has no PodGroup, as one that has ended."""
    assert isinstance(part, model.Volcano)
    owned = {owner.uid for group in part.groups.values() for owner in group.workload.owners}
    return [Workload(job.ref, queue=job.queue, owners=(job.ref,)) for uid, job in part.jobs.items() if uid not in owned]


def room(view: ClusterView, losses: Mapping[str, Loss]) -> fit.Room:
    """Volcano does not seat waiting pods in order of arrival, so none is seated here."""
    return fit.Room(open_nodes(view, losses), view.index, fleet=view.node_index)
