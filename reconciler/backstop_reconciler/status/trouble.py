"""The doctor's findings on faults that are there now, as `status` also shows them."""

from collections.abc import Iterator

from backstop_core import names
from backstop_core.text import duration, listed
from backstop_reconciler.model.findings import Finding, Subject
from backstop_reconciler.model.routes import intent
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.planning import planner
from backstop_reconciler.status.overview import state_of

SEE = "See gpu-backstop explain for its story"
NOT_A_PROBLEM = ("OptedOut", "WaitingForKueue", "WaitingForBudget")


def of_now(view: ClusterView, subject: Subject) -> Iterator[Finding]:
    failed = sorted(node.name for node in view.snapshot.nodes if state_of(node) in ("fenced", "failed"))
    if failed:
        yield Finding("node-failed", f"Node/{failed[0]}", f"Failed: {listed(failed)}", "See gpu-backstop status")
    if view.snapshot.state.breaker_from is not None:
        yield Finding("breaker-open", "breaker", "No job is moved until fewer nodes are faulty", "See the runbook")
    if view.observes:
        yield Finding("observe-mode", "settings", "Nothing is fenced or moved", "Set mode: enforce once you trust it")
    elif observed := sorted(name for name in view.observed if view.gpus(view.nodes[name].capacity)):
        fix = f"Label them {names.MODE_LABEL}=enforce once you trust it"
        yield Finding("observe-mode", f"Node/{observed[0]}", f"Faults are only reported on {listed(observed)}", fix)
    jobs = [w for w in view.unusual if w.in_recovery and not (w.parked or w.over)]
    restarts = [record for record in view.snapshot.state.restarts.values() if not record.is_over]
    if (failed or jobs or restarts) and subject.knows_pods and not subject.narrow:
        yield from _by_plan(view)
    for about, record in (*((f"Workload/{w.ref}", w.recovery) for w in jobs), *((f"Job/{r.job}", r) for r in restarts)):
        if record and view.now - record.since > view.settings.recovery.eviction_timeout:
            message = f"It has not come back in {duration(round(view.now - record.since))}. {record.cause}"
            yield Finding("recovery-stuck", about, message, SEE)


def _by_plan(view: ClusterView) -> Iterator[Finding]:
    plan = planner.plan(view.snapshot, view.settings, view.now)
    for uid, route in plan.routes.items():
        if not route.has_room and (workload := view.workloads.get(uid)):
            yield Finding("recovery-stuck", f"Workload/{workload.ref}", f"A fault has hit it, and {intent(route)}", SEE)
    for notice in (notice for notice in plan.notices if notice.about.kind in ("Workload", "PodGroup")):
        about = f"{notice.about.kind}/{notice.about}"
        if notice.reason in ("Stranded", "ReclaimBlocked"):
            yield Finding("recovery-stuck", about, notice.message, SEE)
        elif notice.why and notice.reason not in NOT_A_PROBLEM:
            yield Finding("job-left-hanging", about, notice.message, SEE)
