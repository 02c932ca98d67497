"""The doctor's findings on faults that are there now, as `status` also shows them."""

from collections.abc import Iterator

from backstop_core import names
from backstop_core.text import listed
from backstop_reconciler.model.findings import Finding, Subject
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.status import present
from backstop_reconciler.status.overview import state_of

SEE = "See gpu-backstop explain for its story"
CODES = {"stuck": "recovery-stuck", "hanging": "job-left-hanging"}
"""By the standing of a job that is down. Any other is a finding only if it is guaranteed."""


def of_now(view: ClusterView, subject: Subject) -> Iterator[Finding]:
    failed = sorted(node.name for node in view.snapshot.nodes if state_of(node) in ("fenced", "failed"))
    if failed:
        yield Finding("node-failed", f"Node/{failed[0]}", f"Failed: {listed(failed)}", "See gpu-backstop status")
    if view.snapshot.state.breaker_from is not None:
        yield Finding(
            "breaker-open",
            "breaker",
            "No job is moved until fewer nodes are faulty",
            "See the runbook, or run gpu-backstop resume",
        )
    if view.settings.is_paused:
        yield Finding("paused", "settings", "Nothing is fenced, repaired or moved", "Run gpu-backstop resume")
    elif view.observes:
        yield Finding("observe-mode", "settings", "Nothing is fenced or moved", "Set mode: enforce once you trust it")
    elif observed := sorted(name for name in view.observed if view.gpus(view.nodes[name].capacity)):
        fix = f"Label them {names.MODE_LABEL}=enforce once you trust it"
        yield Finding("observe-mode", f"Node/{observed[0]}", f"Faults are only reported on {listed(observed)}", fix)
    for node, _, message in present.shortages(view):
        if node.name not in failed:
            yield Finding("gpus-not-offered", f"Node/{node.name}", f"It {message}", "See gpu-backstop status")
    plan = present.plan(view, subject)
    for job in plan.down:
        about = f"{job.about.kind}/{job.about}" if job.about else f"Job/{job.job}"
        if job.standing in CODES or job.guaranteed:
            yield Finding(CODES.get(job.standing, "job-down"), about, job.message, SEE)
    for pod in plan.unqueued:
        message = f"It holds a failed GPU on node {pod.node}, and belongs to no queue"
        yield Finding("unqueued-pod-hit", f"Pod/{pod.namespace}/{pod.name}", message, "Delete it to have it made again")
