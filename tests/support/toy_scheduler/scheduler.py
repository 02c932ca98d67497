"""A third scheduler, to show that one needs only its own folder and a place in the list.

Its kind has the same name as Volcano's. It recovers a broken gang by deleting its pods and its PodGroup.
"""

import dataclasses
import json

from backstop_core.notices import Ref
from backstop_reconciler.model.actions import Delete, DeletePod, Plan
from backstop_reconciler.model.findings import Report
from backstop_reconciler.model.index import Index
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.snapshot import Part
from backstop_reconciler.recovery import affected_jobs, downtime
from backstop_reconciler.schedulers.base import Kind, Scheduler

API, GROUP_LABEL = "toy.example.com/v1", "toy.example.com/group"


def _decode(raw):
    meta = json.loads(raw)["metadata"]
    ref = Ref(API, "PodGroup", meta["namespace"], meta["name"], meta["uid"])
    return Workload(ref, queue="toys", admitted=True)


def _group_of(pod):
    return pod.labels.get(GROUP_LABEL, "")


def _assemble(objects, cluster):
    return Part(index=objects.index or Index(cluster.pods.values(), objects.by_kind["PodGroup"], (), _group_of))


def _plan(cluster, losses, breaker_open, state):
    view, plan = cluster.of_part(cluster.snapshot.parts["toy"]), Plan()
    for uid, affected in affected_jobs.broken(view, losses).items():
        decision = downtime.of_affected(view, uid, affected, view.gpus_of(view.pods_of[uid]))
        steps = (*map(DeletePod, view.pods_of[uid]), Delete(affected.workload.ref))
        decision = dataclasses.replace(decision, announcement=f"{affected.cause}. The toy gang is deleted")
        plan = plan.joined(Plan(steps=(steps,), decisions={uid: decision}))
    return plan, state


TOY = Scheduler(
    "toy",
    API,
    "Toy 1.0",
    (Kind(API, "PodGroup", _decode, as_job=lambda group: group),),
    _assemble,
    _plan,
    deadlines=lambda view, state: (Plan(), state),
    examine=lambda view, subject, rehearse: Report((), (), ()),
    job_of_pod=_group_of,
)
