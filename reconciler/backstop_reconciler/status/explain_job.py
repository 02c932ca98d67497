"""One job's story: where it stands, and what would happen to it."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from backstop_core.faults import WITHDRAWN
from backstop_core.notices import Ref
from backstop_core.text import timestamp
from backstop_reconciler.model.actions import Plan
from backstop_reconciler.model.decisions import intent
from backstop_reconciler.model.findings import Subject
from backstop_reconciler.model.kubernetes import Pod
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.snapshot import Part
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.planning import planner, scheduler_list
from backstop_reconciler.recovery import survival
from backstop_reconciler.status.overview import KEPT_INACTIVE, states


def _names(view: ClusterView, workload: Workload) -> Iterator[Ref]:
    yield workload.ref
    yield from workload.owners
    for start in (*workload.owners, *{pod.owner for pod in view.pods_of[workload.uid]}):
        yield from view.index.chain(start)


def _jobs(view: ClusterView, name: str, part: Part) -> Iterator[tuple[Workload, Ref]]:
    """Each object that belongs to one of this scheduler's jobs, with that job. A gang comes with its restart."""
    own, restarts = view.of_part(part), view.snapshot.state.restarts
    for job in (*own.workloads.values(), *scheduler_list.SCHEDULERS[name].more_jobs(part)):
        recorded = dataclasses.replace(job, recovery=restarts.get(job.record_key)) if part.index else job
        yield from ((recorded, ref) for ref in _names(own, job))


def _is_kind(ref: Ref, typed: str) -> bool:
    """Whether the object is of the kind as typed for kubectl, such as job, jobs.batch or vcjob."""
    kind, _, group = typed.lower().partition(".")
    listed_kind = scheduler_list.kinds().get(ref.group_kind)
    known = ("", ref.kind.lower(), f"{ref.kind.lower()}s", *(listed_kind.short_names if listed_kind else ()))
    # Volcano's group batch.volcano.sh begins like that of Kubernetes' own Job.
    is_abbreviation = ref.group.startswith(group) and group != "batch"
    return kind in known and (is_abbreviation or group.endswith(ref.group))


def _named(view: ClusterView, name: str) -> list[tuple[Workload, Ref]]:
    """Each object of this name in any namespace, with the Workload or PodGroup that it belongs to."""
    named: list[tuple[Workload, Ref]] = []
    for scheduler, part in view.snapshot.parts.items():
        # A job whose pods also belong to a Kueue Workload is recovered through Kueue, which comes first in the list.
        taken = {ref for _, ref in named}
        named += [(job, ref) for job, ref in _jobs(view, scheduler, part) if ref.name == name and ref not in taken]
    return named


def matching(view: ClusterView, wanted: str, namespace: str) -> list[Workload]:
    """Finds by NAME, KIND/NAME or NAMESPACE/NAME, of the Workload or of any job above its pods."""
    prefix, _, name = wanted.rpartition("/")
    named = _named(view, name)
    here = [(w, ref) for w, ref in named if ref.namespace == namespace and _is_kind(ref, prefix)]
    here = here or [(w, ref) for w, ref in named if ref.namespace == prefix]
    matches = (
        {w.uid: w for w, ref in here if ref == w.ref}
        or {w.uid: w for w, _ in here if not w.over}
        or {w.uid: w for w, _ in here}
    )
    return list(matches.values())


def pods_under(view: ClusterView, wanted: str, namespace: str) -> list[Pod]:
    """For a job whose Workloads the user may not read, or that is in no queue."""
    prefix, _, name = wanted.rpartition("/")

    def is_wanted(ref: Ref) -> bool:
        return ref.name == name and (ref.namespace == prefix or (ref.namespace == namespace and _is_kind(ref, prefix)))

    owners = {owner for pod in view.index.pods.values() if (owner := pod.owner)}
    under = {owner for owner in owners if any(map(is_wanted, view.index.chain(owner)))}
    return [
        pod
        for pod in view.index.pods.values()
        if pod.owner in under or is_wanted(Ref("v1", "Pod", pod.namespace, pod.name, pod.uid))
    ]


def namespaces_with(view: ClusterView, wanted: str) -> list[str]:
    """Those that have a job of this name."""
    name = wanted.rpartition("/")[2]
    refs = (*(ref for _, ref in _named(view, name)), *(owner.ref for owner in view.index.owners.values()))
    return sorted({ref.namespace for ref in refs if ref.name == name})


def outline(
    subject: Subject, view: ClusterView, name: str, workloads: Sequence[Workload], pods: Iterable[Pod]
) -> dict[str, Any]:
    """In place of a story, for a job that has several Workloads, or none that can be read."""
    return {
        "job": name,
        "workloads": [
            {"workload": str(w.ref), "state": _state(w)} for w in sorted(workloads, key=lambda w: w.ref.name)
        ],
        "pods": _pods(view, pods),
        "notRead": subject.forbidden,
    }


def _pods(view: ClusterView, pods: Iterable[Pod]) -> list[dict[str, str]]:
    state_of = states(view)
    return [
        {"name": pod.name, "state": pod.state, "node": pod.node}
        | {"nodeState": state_of(view.nodes[pod.node]) if pod.node in view.nodes else ""}
        | {"failedDevice": _failed_device(view, pod)}
        for pod in sorted(pods, key=lambda pod: pod.name)
    ]


def _state(workload: Workload) -> str:
    if workload.finished:
        return workload.finished
    if workload.is_kept_inactive:
        return KEPT_INACTIVE
    if workload.recovery and workload.recovery.is_stopped_by_us:
        return workload.phase
    if not workload.active:
        return "turned back" if workload.unfit and workload.unfit.waiting else "inactive"
    if not workload.running:
        return "evicted" if workload.queue else "pending"
    return "admitted" if workload.admitted else "reserved"


def _failed_device(view: ClusterView, pod: Pod) -> str:
    """The failed device that the pod held, by the word of its node's agent."""
    if not (record := view.nodes[pod.node].record if pod.node in view.nodes else None):
        return ""
    broken = {fault.device for fault in record.faults if fault.reason != WITHDRAWN}
    held = (
        device for device, holders in record.holders.items() for h in holders if h.pod == f"{pod.namespace}/{pod.name}"
    )
    return next((device for device in held if device in broken), "")


def _evicted_for(view: ClusterView, workload: Workload) -> dict[str, str] | None:
    other = view.workloads.get(workload.evicted_for)
    return {"workload": str(other.ref), "cause": other.recovery.cause} if other and other.recovery else None


def _next_step(plan: Plan, workload: Workload) -> str:
    """What the plan does for the job, or else what it says of the job."""
    if (decision := plan.decision_on(workload)) and decision.route:
        return intent(decision.route)
    if decision and (decision.obstacle or decision.announcement):
        return decision.announcement or decision.status.message
    told = (notice.message for notice in plan.notices if notice.about == workload.ref and notice.reason != "Requeued")
    return next(told, "")


def story(subject: Subject, view: ClusterView, workload: Workload) -> dict[str, Any]:
    plan = Plan() if subject.narrow else planner.plan(view.snapshot, view.settings, view.now)
    recovery, scheduler = workload.recovery, scheduler_list.owning(workload.ref)
    own = view.of_part(view.snapshot.parts[scheduler.name])
    return {
        "workload": str(workload.ref),
        "job": next((f"{owner.kind}/{owner.name}" for owner in workload.owners), ""),
        "state": _state(workload),
        "priority": workload.priority,
        "gpus": view.gpus(workload.demand),
        "leftAloneBecause": survival.assess(own, workload).why,
        "pods": _pods(view, own.pods_of[workload.uid]),
        "recovery": recovery
        and {
            "phase": recovery.phase,
            "outcome": recovery.outcome,
            "since": timestamp(recovery.since),
            "cause": recovery.cause,
        },
        "turnedBackBecause": workload.unfit.why if workload.unfit and workload.unfit.waiting else "",
        "next": _next_step(plan, workload),
        "evictedFor": _evicted_for(view, workload),
        "notRead": subject.forbidden,
        "queue": workload.queue or workload.local_queue,
        "guaranteedBy": "",
        "borrowing": False,
        "findings": [],
        **dict.fromkeys(("kueue", scheduler.name)),
        **({} if subject.narrow else scheduler.standing(view, subject, workload)),
    }
