"""Puts the doctor's checks of all schedulers together."""

import dataclasses
from collections.abc import Iterator, Sequence

from backstop_core import names
from backstop_core.faults import DRILL
from backstop_core.settings import Settings
from backstop_core.text import listed
from backstop_reconciler.model import torchrun
from backstop_reconciler.model.findings import CODES, Finding, Pending, Report, Subject, Unmodelled
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.planning import rehearsal
from backstop_reconciler.planning.scheduler_list import SCHEDULERS
from backstop_reconciler.status import driver_upgrades, maintenance, problems
from backstop_reconciler.status.overview import state_of

SEVERITIES = ("error", "warning", "info")


def examine(subject: Subject, settings: Settings, now: float) -> Report:
    settings, assumed = _with_accelerators(subject, settings)
    view = ClusterView(subject.snapshot, settings, now)
    findings = [*subject.notes, *assumed, *present_faults(view, subject)]
    findings += (*maintenance.unread_signals(view), *_graces_cut_short(view))
    reports = [
        _with_doubts(name, scheduler.examine(view, subject, rehearsal.of_gpu_under), subject)
        for name, scheduler in SCHEDULERS.items()
        if not subject.narrow
    ]
    return Report(
        in_order((*findings, *(finding for report in reports for finding in report.findings))),
        tuple(entry for report in reports for entry in report.pending),
        tuple(entry for report in reports for entry in report.guarantees),
        tuple(name for report in reports for name in report.admitted),
    )


def _with_doubts(scheduler: str, report: Report, subject: Subject) -> Report:
    """No job from files is expected to run while something that bears on it is not modelled."""
    doubts = [f for f in (*subject.notes, *report.findings) if isinstance(f, Unmodelled) and not subject.live]
    general = [doubt for doubt in doubts if not doubt.workload]
    by_job = {doubt.workload: doubt for doubt in doubts if doubt.workload and doubt.scheduler == scheduler}

    def doubted(job: str) -> Pending | None:
        doubt = by_job.pop(job, None) or next((doubt for doubt in general if doubt.bears_on(scheduler, job)), None)
        return Pending(job, "unknown", reasons=(f"{doubt.object}: {doubt.message}",)) if doubt else None

    pending = [
        entry if (doubt := doubted(entry.workload)) is None or entry.outcome == "blocked" else doubt
        for entry in report.pending
    ]
    manifests = {job: doubted(job) for job in report.admitted}
    # What is left are the jobs that could not be judged at all.
    pending += filter(None, (*manifests.values(), *map(doubted, list(by_job))))
    admitted = tuple(job for job, doubt in manifests.items() if not doubt)
    return dataclasses.replace(report, pending=tuple(pending), admitted=admitted)


def in_order(found: Sequence[Finding]) -> tuple[Finding, ...]:
    """One for each code and object, the first that was found, and the gravest first."""
    first = {(finding.code, finding.object): finding for finding in reversed(found)}
    codes = list(CODES)
    return tuple(sorted(first.values(), key=lambda f: (SEVERITIES.index(f.severity), codes.index(f.code), f.object)))


def _with_accelerators(subject: Subject, settings: Settings) -> tuple[Settings, list[Finding]]:
    resources = {name for part in subject.snapshot.parts.values() for name in part.resources}
    extended = tuple(sorted(name for name in resources if "/" in name))
    if not extended or any(map(settings.is_accelerator, resources)):
        return settings, []
    message = f"No queue has {', '.join(settings.accelerators)}; these were taken for GPUs: {', '.join(extended)}"
    finding = Finding("accelerators-assumed", "settings", message, "Name yours in the setting accelerators")
    return settings.model_copy(update={"accelerators": extended}), [finding]


def _graces_cut_short(view: ClusterView) -> Iterator[Finding]:
    for workload in view.workloads.values():
        for pod_set in () if workload.over else workload.pod_sets:
            if pod_set.cut_short_at is not None:
                message = (
                    f"Its pods have {pod_set.grace} s to stop, but torchrun kills its workers after "
                    f"{pod_set.cut_short_at} s"
                )
                fix = f"Set {torchrun.VARIABLE}={pod_set.grace} in the container's env. It needs PyTorch 2.12 or later"
                yield Finding("grace-cut-short", f"{workload.job.kind}/{workload.job}", message, fix)


SEE = "See gpu-backstop explain for its story"
CODE_BY_STANDING = {"stuck": "recovery-stuck", "hanging": "job-left-hanging"}
"""By the standing of a job that is down. Any other is a finding only if it is guaranteed."""


def present_faults(view: ClusterView, subject: Subject) -> Iterator[Finding]:
    failed = sorted(node.name for node in view.snapshot.nodes if state_of(node) in ("fenced", "failed"))
    if failed:
        drilled = [name for name in failed if any(fault.reason == DRILL for fault in view.nodes[name].faults)]
        message = f"Failed: {listed(failed)}" + (f". In a drill: {listed(drilled)}" if drilled else "")
        yield Finding("node-failed", f"Node/{failed[0]}", message, "Repair what gpu-backstop status names")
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
    for node, _, message in problems.shortages(view):
        if node.name not in failed:
            yield Finding("gpus-not-offered", f"Node/{node.name}", f"It {message}", "See gpu-backstop status")
    for stall in driver_upgrades.stalls(view):
        yield Finding("driver-upgrades-stall", f"DaemonSet/{stall.daemon_set}", stall.message, stall.command)
    plan = problems.plan(view, subject)
    for job in plan.down:
        about = f"{job.about[0].kind}/{job.about[0]}" if job.about else f"Job/{job.job}"
        if job.status.standing in CODE_BY_STANDING or job.guaranteed:
            yield Finding(CODE_BY_STANDING.get(job.status.standing, "job-down"), about, job.status.message, SEE)
    for pod in plan.unqueued:
        message = f"It holds a failed GPU on node {pod.node}, and belongs to no queue"
        yield Finding("unqueued-pod-hit", f"Pod/{pod.namespace}/{pod.name}", message, "Delete it to have it made again")
