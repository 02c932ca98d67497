"""One job's story: where it stands, and what would happen to it."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from backstop_core.errors import BackstopError
from backstop_core.faults import WITHDRAWN
from backstop_core.notices import Ref
from backstop_core.text import listed, timestamp
from backstop_reconciler.model.actions import Plan, SaveState
from backstop_reconciler.model.findings import Subject
from backstop_reconciler.model.index import Index
from backstop_reconciler.model.kubernetes import Pod
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.routes import intent
from backstop_reconciler.model.snapshot import Snapshot
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.model.volcano import BATCH, SCHEDULING, record_key
from backstop_reconciler.planning import planner, scheduler_list
from backstop_reconciler.recovery import survival
from backstop_reconciler.status.overview import KEPT_INACTIVE, states

SHORT_NAMES = {(BATCH, "Job"): ("vcjob", "vcjobs", "vj"), (SCHEDULING, "PodGroup"): ("pg",)}


def _names(view: ClusterView, workload: Workload) -> Iterator[Ref]:
    yield workload.ref
    yield from workload.owners
    for start in (*workload.owners, *{pod.owner for pod in view.pods_of[workload.uid]}):
        yield from view.index.chain(start)


def of_gangs(view: ClusterView) -> ClusterView:
    """The view whose Workloads are Volcano's PodGroups."""
    index = view.snapshot.volcano.index if view.snapshot.volcano else Index()
    return ClusterView(Snapshot(view.snapshot.nodes, index), view.settings, view.now)


def _gangs(view: ClusterView) -> Iterator[Workload]:
    """Each PodGroup with its restart, and a stand-in for each vcjob that has no PodGroup, as one that has ended."""
    if volcano := view.snapshot.volcano:
        groups = [group.workload for group in volcano.groups.values()]
        owned = {owner.uid for group in groups for owner in group.owners}
        groups += (
            Workload(j.ref, queue=j.queue, owners=(j.ref,)) for uid, j in volcano.jobs.items() if uid not in owned
        )
        yield from (dataclasses.replace(g, recovery=view.snapshot.state.restarts.get(record_key(g))) for g in groups)


def _is_kind(ref: Ref, typed: str) -> bool:
    """Whether the object is of the kind as typed for kubectl, such as job, jobs.batch or vcjob."""
    kind, _, group = typed.lower().partition(".")
    known = ("", ref.kind.lower(), f"{ref.kind.lower()}s", *SHORT_NAMES.get((ref.api_version, ref.kind), ()))
    # Two groups have a kind named Job.
    return kind in known and (not group or group.endswith("volcano.sh") == (ref.api_version in (BATCH, SCHEDULING)))


def _named(view: ClusterView, name: str) -> list[tuple[Workload, Ref]]:
    """Each object of this name in any namespace, with the Workload or PodGroup that it belongs to."""
    gangs = of_gangs(view)
    named = [(w, ref) for w in view.workloads.values() for ref in _names(view, w) if ref.name == name]
    # A job whose pods also belong to a Kueue Workload is recovered through Kueue, so that is its story.
    taken = {ref for _, ref in named}
    return named + [(w, ref) for w in _gangs(view) for ref in _names(gangs, w) if ref.name == name and ref not in taken]


def find(view: ClusterView, wanted: str, namespace: str) -> Workload:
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
    if len(matches) == 1:
        return next(iter(matches.values()))
    if matches:
        raise BackstopError(
            f"{wanted} has {len(matches)} Workloads; name one: {listed(w.ref.name for w in matches.values())}"
        )
    elsewhere = f"; there is one in {listed(sorted({ref.namespace for _, ref in named}))}" if named else ""
    raise BackstopError(f"no Workload or job named {wanted} in namespace {namespace}{elsewhere}")


def _state(workload: Workload) -> str:
    if workload.finished:
        return workload.finished
    if workload.is_kept_inactive:
        return KEPT_INACTIVE
    if workload.recovery and workload.recovery.is_stopped_by_us:
        return workload.phase
    if not workload.active:
        return "turned back" if workload.unfit and workload.unfit.waiting else "inactive"
    return (
        "pending"
        if not workload.queue
        else "evicted"
        if not workload.running
        else "admitted"
        if workload.admitted
        else "reserved"
    )


def _failed_device(view: ClusterView, pod: Pod) -> str:
    """The failed device that the pod held, by the word of its node's agent."""
    if not (record := view.nodes[pod.node].record if pod.node in view.nodes else None):
        return ""
    broken = {fault.device for fault in record.faults if fault.reason != WITHDRAWN}
    held = (
        device for device, holders in record.holders.items() for h in holders if h.pod == f"{pod.namespace}/{pod.name}"
    )
    return next((device for device in held if device in broken), "")


def _unknown_standing(workload: Workload, is_gang: bool) -> dict[str, Any]:
    standing = {
        "queue": workload.queue or workload.local_queue,
        "guaranteedBy": "",
        "borrowing": False,
        "findings": [],
        "kueue": None,
    }
    return standing | {"volcano": None} if is_gang else standing


def _evicted_for(view: ClusterView, workload: Workload) -> dict[str, str] | None:
    other = view.workloads.get(workload.evicted_for)
    return {"workload": str(other.ref), "cause": other.recovery.cause} if other and other.recovery else None


def _next_step(plan: Plan, workload: Workload, is_gang: bool) -> str:
    """What the plan does for the job, or else what it says of the job."""
    if route := plan.routes.get(workload.uid):
        return intent(route)
    saved = (a.state.restarts.get(record_key(workload)) for a in plan.actions if is_gang and isinstance(a, SaveState))
    begun = (
        r.cause for r in saved if r and r.is_requeuing and not (workload.recovery and workload.recovery.is_requeuing)
    )
    told = (notice.message for notice in plan.notices if notice.about == workload.ref and notice.reason != "Requeued")
    return next(begun, "") or next(told, "")


def story(subject: Subject, view: ClusterView, workload: Workload) -> dict[str, Any]:
    plan = Plan() if subject.narrow else planner.plan(view.snapshot, view.settings, view.now)
    recovery, state_of, is_gang = workload.recovery, states(view), workload.ref.api_version in (BATCH, SCHEDULING)
    scheduler = scheduler_list.SCHEDULERS["volcano"] if is_gang else scheduler_list.owning(workload.ref)
    own = of_gangs(view) if is_gang else view
    return {
        "workload": str(workload.ref),
        "job": next((f"{owner.kind}/{owner.name}" for owner in workload.owners), ""),
        "state": _state(workload),
        "priority": workload.priority,
        "gpus": view.gpus(workload.demand),
        "leftAloneBecause": survival.assess(own, workload).why,
        "pods": [
            {"name": pod.name, "state": pod.state, "node": pod.node}
            | {"nodeState": state_of(view.nodes[pod.node]) if pod.node in view.nodes else ""}
            | {"failedDevice": _failed_device(view, pod)}
            for pod in sorted(own.pods_of[workload.uid], key=lambda pod: pod.name)
        ],
        "recovery": recovery
        and {
            "phase": recovery.phase,
            "outcome": recovery.outcome,
            "since": timestamp(recovery.since),
            "cause": recovery.cause,
        },
        "turnedBackBecause": workload.unfit.why if workload.unfit and workload.unfit.waiting else "",
        "next": _next_step(plan, workload, is_gang),
        "evictedFor": _evicted_for(view, workload),
        "notRead": subject.forbidden,
        **(_unknown_standing(workload, is_gang) if subject.narrow else scheduler.standing(view, subject, workload)),
    }
