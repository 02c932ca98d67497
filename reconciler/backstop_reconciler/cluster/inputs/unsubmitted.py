"""Manifests that have not been to an API server, and the objects that a scheduler would make for them."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from backstop_core.api import Json
from backstop_core.notices import Ref
from backstop_reconciler.cluster.inputs import coverage, job_workloads, normal, partial
from backstop_reconciler.cluster.inputs.decoding import NODE, POD, WORKLOAD, Found, decoded, keep, was_submitted
from backstop_reconciler.model import decode
from backstop_reconciler.model.findings import Finding, Unmodelled
from backstop_reconciler.model.index import Index
from backstop_reconciler.model.queueing import KUEUE_GROUP, Workload
from backstop_reconciler.planning import scheduler_list


class Unsubmitted:
    def __init__(self, found: Found) -> None:
        """What is made is added to `found`."""
        self._found = found
        self._plain_pods: list[tuple[str, Json]] = []
        """Manifests of Pods for Volcano that name no PodGroup."""
        self.later: list[tuple[str, Json]] = []
        """Workloads, Jobs and Pods that need objects which may come after them."""
        self.other_jobs: list[Ref] = []
        """Jobs whose Workload we cannot work out."""
        self.volcano_jobs: list[Json] = []
        self.priorities = job_workloads.Priorities()

    def takes_pod(self, pod: Json, place: str) -> bool:
        """Whether it is the manifest of a plain Pod, which is judged as a job once all is read."""
        meta = pod["metadata"]
        if was_submitted(pod) or pod.get("status") or meta.get("ownerReferences"):
            return False
        if normal.at(pod, "spec", "schedulerName") == "volcano":
            if plain := not normal.at(meta, "annotations", "scheduling.k8s.io/group-name"):
                self._plain_pods.append((place, pod))
            return plain
        labels = meta.get("labels") if isinstance(meta.get("labels"), dict) else {}
        if plain := not normal.at(pod, "spec", "nodeName") and labels.keys().isdisjoint(decode.WORKLOAD_NAME_KEYS):
            self.later.append((place, pod))
        elif normal.QUEUE_LABEL in labels:
            self.other_jobs.append(Ref("v1", "Pod", meta["namespace"], meta["name"], meta["uid"]))
        return plain

    def submit_to_kueue(self, kueue_config: Any) -> tuple[list[str], list[Workload], list[Finding]]:
        """Returns the UIDs of the Workloads that stand for manifests, those with no queue, and what was not judged."""
        workloads, unsubmitted, unqueued = self._found[WORKLOAD].values(), list[str](), []
        owned = {(workload.ref.namespace, owner.name) for workload in workloads for owner in workload.owners}
        owned |= {
            (item["metadata"]["namespace"], str(normal.at(owner, "name")))
            for _, item in self.later
            for owner in normal.listed_at(item, "metadata", "ownerReferences")
        }
        notes = [partial.unjudged(ref) for ref in self.other_jobs if (ref.namespace, ref.name) not in owned]
        youngest = max((workload.created for workload in workloads), default=0)
        for place, item in self.later:
            if item["kind"] == "Workload":
                notes += self._submit_workload(item, place)
            elif (item["metadata"]["namespace"], item["metadata"]["name"]) not in owned:
                queue = job_workloads.queue_of(item, self._found[KUEUE_GROUP, "LocalQueue"])
                made = job_workloads.made_for(
                    item, place, self.priorities, queue, functools.partial(self._is_taken, item)
                )
                for workload in (workload for workload in made.workloads if workload["spec"]["podSets"]):
                    # Each is younger than those before it, as if they were applied one after another.
                    value = decoded(scheduler_list.kinds()[WORKLOAD].decode, workload, place, item)
                    value = dataclasses.replace(value, created=youngest + len(unsubmitted) + 1)
                    if queue:
                        keep(self._found, KUEUE_GROUP, workload, value)
                        unsubmitted.append(value.uid)
                    else:
                        unqueued.append(value)
                notes += coverage.of_job(item, made, kueue_config, place) if queue else ()
        return unsubmitted, unqueued, notes

    def _is_taken(self, job: Json, name: str) -> bool:
        """A second manifest of the same job replaces the first, as it does under kubectl apply."""
        other = self._found[WORKLOAD].get((job["metadata"]["namespace"], name))
        return bool(other and job["metadata"]["uid"] not in (owner.uid for owner in other.owners))

    def _submit_workload(self, item: Json, place: str) -> list[Finding]:
        name, priority = self.priorities.of_workload(item)
        workload = normal.completed(item, priority or 0)
        keep(self._found, KUEUE_GROUP, workload, decoded(scheduler_list.kinds()[WORKLOAD].decode, workload, place))
        missing = Finding("not-checked", f"PriorityClass/{name}", coverage.NO_CLASS, "Include it")
        return [missing] if priority is None else []

    def missing_classes(self) -> Iterator[Finding]:
        """The API server refuses the pods of a Volcano job if they name a PriorityClass that does not exist."""
        for job in (job for job in self.volcano_jobs if not (was_submitted(job) or job.get("status"))):
            workload = "{namespace}/{name}".format(**job["metadata"])
            specs = (normal.at(task, "template", "spec") for task in normal.listed_at(job, "spec", "tasks"))
            for name in (str(normal.at(spec, "priorityClassName") or "") for spec in (job.get("spec"), *specs)):
                if self.priorities.of("PriorityClass", name) is None:
                    about, message = f"PriorityClass/{name}", "It is not among the files, and no pod is made without it"
                    yield Unmodelled(
                        "not-checked", about, message, "Include it", scheduler="volcano", workload=workload
                    )

    def submit_to_volcano(self) -> None:
        if not (pods := [decoded(decode.pod, item, place) for place, item in self._plain_pods]):
            return
        volcano = scheduler_list.SCHEDULERS["volcano"].group
        placed = list(partial.placed(pods, list(self._found[NODE].values()), Index(self._found[POD].values())))
        for (place, item), pod in zip(self._plain_pods, placed, strict=True):
            group = normal.group_of_pod(item, bool(pod.node))
            keep(
                self._found,
                volcano,
                group,
                decoded(scheduler_list.kinds()[volcano, "PodGroup"].decode, group, place, item),
            )
            keep(self._found, "", item, dataclasses.replace(pod, group=pod.name))
