"""One job's story: where it stands, and what would happen to it."""

from collections.abc import Iterator
from typing import Any

from backstop_core.errors import BackstopError
from backstop_core.notices import Ref
from backstop_core.text import listed, timestamp
from backstop_reconciler.model import Workload
from backstop_reconciler.model.findings import Subject
from backstop_reconciler.model.routes import intent
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.planning import planner, supported
from backstop_reconciler.recovery import survival
from backstop_reconciler.status.overview import state_of


def _names(view: ClusterView, workload: Workload) -> Iterator[Ref]:
    yield workload.ref
    for start in (*workload.owners, *{pod.owner for pod in view.pods_of[workload.uid]}):
        yield from view.index.chain(start)


def find(view: ClusterView, wanted: str, namespace: str) -> Workload:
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


def story(subject: Subject, view: ClusterView, workload: Workload) -> dict[str, Any]:
    plan, recovery = planner.plan(view.snapshot, view.settings, view.now), workload.recovery
    route = plan.routes.get(workload.uid)
    return {
        "workload": str(workload.ref),
        "job": next((f"{owner.kind}/{owner.name}" for owner in workload.owners), ""),
        "state": _state(workload),
        **supported.owning(workload.ref).standing(view, subject, workload),
        "priority": workload.priority,
        "gpus": view.gpus(workload.demand),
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
        "next": intent(route) if route else next((n.message for n in plan.notices if n.about == workload.ref), ""),
    }
