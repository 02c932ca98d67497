"""Puts Volcano's objects together, whether they came from watches, lists or files."""

import dataclasses
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any, TypeVar

import msgspec

from backstop_reconciler.fleet.losses import Loss, open_nodes
from backstop_reconciler.model import volcano as model
from backstop_reconciler.model.index import Index, total
from backstop_reconciler.model.kubernetes import Owner
from backstop_reconciler.model.snapshot import Snapshot
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.model.volcano import Volcano, version
from backstop_reconciler.placement import fit
from backstop_reconciler.schedulers.base import Kind, Objects
from backstop_reconciler.schedulers.volcano import decode, victims

KINDS = (
    Kind(model.SCHEDULING, "Queue", decode.queue),
    Kind(model.SCHEDULING, "PodGroup", decode.group, as_job=attrgetter("workload")),
    Kind(model.BATCH, "Job", decode.job),
    Kind("v1", "ConfigMap", decode.configmap),
)
NAMESPACE = "volcano-system"
ENDED = ("Completed", "Failed", "Terminated", "Aborted")

T = TypeVar("T")


def assemble(snapshot: Snapshot, objects: Objects) -> Snapshot:
    namespace, index = objects.namespace or NAMESPACE, snapshot.index
    config = _its_own(
        {found.namespace or namespace: found for found in objects.by_kind["ConfigMap"]}, objects.namespace
    )
    pods = sorted((pod for pod in index.scheduler_pods.values() if pod.state == "live"), key=attrgetter("created"))
    image = _its_own({**objects.images, **{pod.namespace: pod.scheduler_image for pod in pods}}, objects.namespace)
    found = {kind: dict(enumerate(items)) for kind, items in objects.by_kind.items()}
    everything: dict[str, Mapping[Any, Any]] = {**found, "Pod": index.pods}
    volcano = assembled(everything, index.owners.values(), config, model.version(image or ""), objects.index)
    if volcano:
        volcano.index.surroundings.borrow_from(index.surroundings)
    return dataclasses.replace(snapshot, volcano=volcano)


def _its_own(by_namespace: Mapping[str, T], namespace: str) -> T | None:
    """Anyone can make a namesake elsewhere. If no namespace was given, a lone candidate counts wherever it is."""
    if len(by_namespace) == 1 and not namespace:
        return next(iter(by_namespace.values()))
    return by_namespace.get(namespace or NAMESPACE)


def assembled(
    found: Mapping[str, Mapping[Any, Any]],
    owners: Iterable[Owner],
    config: model.Config | None,
    version: model.Version | None,
    index: Index | None = None,
) -> model.Volcano | None:
    """With no `index` the objects may be manifests, so each job gets the PodGroup that Volcano would make for it."""
    queues, groups, jobs = (list(found.get(kind, {}).values()) for kind in ("Queue", "PodGroup", "Job"))
    if not index:
        if not (queues or groups or jobs or config):
            return None
        grouped = {(group.workload.ref.namespace, owner.name) for group in groups for owner in group.workload.owners}
        groups += [_group_of(j) for j in jobs if (j.ref.namespace, j.ref.name) not in grouped and j.phase not in ENDED]
        index = Index(found.get("Pod", {}).values(), (group.workload for group in groups), owners, attrgetter("group"))
        queues.insert(0, model.Queue("default"))
    by_uid, by_name = {group.workload.uid: group for group in groups}, {queue.name: queue for queue in queues}
    return model.Volcano(index, by_uid, {job.ref.uid: job for job in jobs}, by_name, config, version)


def _group_of(job: model.Job) -> model.Group:
    """The PodGroup that the job controller would make."""
    pods = [pod for count, pod in job.tasks for _ in range(min(count, job.min_available, 10_000))][: job.min_available]
    metadata = {"name": job.ref.name, "namespace": job.ref.namespace, "uid": f"of {job.ref.uid}"}
    bare = decode.group(
        msgspec.json.encode({"metadata": metadata, "spec": {"queue": job.queue, "minMember": job.min_available}})
    )
    workload = dataclasses.replace(bare.workload, owners=(job.ref,))
    return model.Group(workload, job.min_available, total(map(victims.asked, pods)), job.phase)


def of_groups(view: ClusterView, volcano: Volcano) -> tuple[ClusterView, Volcano]:
    """The setting names the version where the cluster does not."""
    stated = version(view.settings.volcano.version)
    volcano = dataclasses.replace(volcano, version=stated or volcano.version)
    whole = view.snapshot
    own = Snapshot(
        whole.nodes, volcano.index, state=whole.state, memo=whole.memo, minds_mode_labels=whole.minds_mode_labels
    )
    return ClusterView(own, view.settings, view.now), volcano


def room(view: ClusterView, losses: Mapping[str, Loss]) -> fit.Room:
    """Volcano does not seat waiting pods in order of arrival, so none is seated here."""
    return fit.Room(open_nodes(view, losses), view.index, fleet=view.node_index)
