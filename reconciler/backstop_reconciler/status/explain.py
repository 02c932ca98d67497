"""One job's story: where it stands, and what would happen to it."""

from collections.abc import Iterator
from typing import Any

from backstop_core.errors import BackstopError
from backstop_core.notices import Ref
from backstop_core.text import listed, timestamp
from backstop_reconciler.model import Workload
from backstop_reconciler.model.findings import Subject
from backstop_reconciler.planning import planner
from backstop_reconciler.recovery import survival
from backstop_reconciler.schedulers.kueue import outlook, recovering
from backstop_reconciler.schedulers.kueue.doctor import pending
from backstop_reconciler.schedulers.kueue.routing.guarantee import Guarantors
from backstop_reconciler.schedulers.kueue.view import View
from backstop_reconciler.status.overview import state_of


def _names(view: View, workload: Workload) -> Iterator[Ref]:
    yield workload.ref
    for start in (*workload.owners, *{pod.owner for pod in view.pods_of[workload.uid]}):
        yield from view.index.chain(start)


def find(view: View, wanted: str, namespace: str) -> Workload:
    """By NAME, KIND/NAME or NAMESPACE/NAME, of the Workload or of any job above its pods."""
    prefix, _, name = wanted.rpartition("/")
    kind = prefix.partition(".")[0].lower()
    named = [(w, ref) for w in view.workloads.values() for ref in _names(view, w) if ref.name == name]
    here = [(w, r) for w, r in named if r.namespace == namespace and kind in ("", r.kind.lower(), f"{r.kind.lower()}s")]
    here = here or [(w, ref) for w, ref in named if ref.namespace == prefix]
    found = {w.uid: w for w, ref in here if ref == w.ref} or {w.uid: w for w, _ in here if not w.over}
    found = found or {w.uid: w for w, _ in here}
    if len(found) == 1:
        return next(iter(found.values()))
    if found:
        raise BackstopError(
            f"{wanted} has {len(found)} Workloads; name one: {listed(w.ref.name for w in found.values())}"
        )
    elsewhere = f"; there is one in {listed(sorted({ref.namespace for _, ref in named}))}" if named else ""
    raise BackstopError(f"no Workload or job named {wanted} in namespace {namespace}{elsewhere}")


def _state(workload: Workload) -> str:
    if workload.finished:
        return workload.finished
    if workload.phase in ("requeuing", "parked"):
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


def story(subject: Subject, view: View, workload: Workload) -> dict[str, Any]:
    snapshot, settings, now = view.snapshot, view.settings, view.now
    leaving, queue, recovery = outlook.leavers(view), view.queue_of(workload), workload.recovery
    returning = [workload] if workload.uid in leaving or not workload.has_quota else []
    guarantor = (
        Guarantors(view, outlook.ledger(view, leaving), returning).of(workload) if view.claim(workload) else None
    )
    plan = planner.plan(snapshot, settings, now)
    route, verdict, findings = plan.routes.get(workload.uid), None, []
    if not workload.queue and not workload.over:
        judged, found = pending.Judge(view, subject).judge(workload)
        verdict = {"outcome": judged.outcome, "victims": judged.victims, "reasons": judged.reasons}
        findings = [{"code": f.code, "message": f.message, "fix": f.fix} for f in found]
    return {
        "workload": str(workload.ref),
        "job": next((f"{owner.kind}/{owner.name}" for owner in workload.owners), ""),
        "state": _state(workload),
        "queue": queue.name if queue else "",
        "priority": workload.priority,
        "gpus": view.gpus(workload.demand),
        "guaranteedBy": guarantor.name if guarantor else "",
        "borrowing": bool(view.claim(workload)) and not guarantor,
        "leftAloneBecause": survival.assess(view, workload).why,
        "pods": [
            {"name": pod.name, "state": pod.state, "node": pod.node}
            | {"nodeState": state_of(view.nodes[pod.node]) if pod.node in view.nodes else ""}
            for pod in sorted(view.pods_of[workload.uid], key=lambda pod: pod.name)
        ],
        "recovery": recovery
        and {
            "phase": recovery.phase,
            "outcome": recovery.outcome,
            "since": timestamp(recovery.since),
            "cause": recovery.cause,
        },
        "turnedBackBecause": workload.unfit.why if workload.unfit and workload.unfit.waiting else "",
        "kueue": verdict,
        "findings": findings,
        "next": recovering.intent(route)
        if route
        else next((n.message for n in plan.notices if n.about == workload.ref), ""),
    }
