"""For the doctor: what Volcano would do with each gang that waits, and what its webhooks would say first."""

from collections.abc import Iterator, Sequence

from backstop_core.text import listed
from backstop_reconciler.model.findings import Finding, Pending, Unmodelled
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.placement import fit
from backstop_reconciler.schedulers.volcano import webhooks
from backstop_reconciler.schedulers.volcano.limits import ROOT
from backstop_reconciler.schedulers.volcano.model import Group, Volcano
from backstop_reconciler.schedulers.volcano.reclaim import Forecaster

KNOWN_PLUGINS = {
    *("priority", "gang", "conformance", "overcommit", "drf", "predicates", "proportion", "capacity"),
    *("nodeorder", "binpack", "resource-strategy-fit", "task-topology", "pdb", "cdp", "rescheduling"),
}
"""Those that we model, and those that cannot keep a gang from free nodes."""
PREEMPTS = ("preempt", "gangpreempt")


def judged(
    view: ClusterView,
    volcano: Volcano,
    forecaster: Forecaster,
    room: fit.Room | None,
    groups: Sequence[Group],
    live: bool,
) -> tuple[list[Pending], list[Finding]]:
    refused = {
        name: why
        for name, q in volcano.queues.items()
        for why in webhooks.of_queue(q, volcano.queues, forecaster.version)
    }
    findings = [_refused(f"Queue/{name}", why) for name, why in refused.items()]
    pending: dict[str, Pending] = {}
    for group in groups:
        is_assumed, ref, job = forecaster.is_assumed_to_run(group), group.workload.ref, volcano.job_of(group.workload)
        if not (is_assumed or forecaster.waits(group)):
            continue
        own = [_refused(f"Job/{ref}", why) for why in webhooks.of_job(job, volcano.queues)] if job else []
        own += _too_big(group, forecaster, room)
        forecast = forecaster.judge(group, "" if is_assumed else None)
        reasons = [finding.message for finding in own]
        reasons += (
            f"Volcano refuses queue {q.name}" for q in forecaster.limits.line(group.workload.queue) if q.name in refused
        )
        if is_assumed and (never := forecaster.never_runs(group)):
            reasons.append(never)
        if reasons:
            pending[group.workload.uid] = Pending(
                str(ref), "blocked", reasons=tuple(dict.fromkeys((*reasons, *forecast.reasons)))
            )
        elif not is_assumed:
            pending[group.workload.uid] = Pending(str(ref), forecast.outcome, forecast.victims, forecast.reasons)
        findings += (*own, *(() if is_assumed else forecast.findings))
        if job and job.unmodelled and not is_assumed:
            findings.append(_doubt(f"Job/{ref}", f"Not judged: {listed(job.unmodelled)}", str(ref)))
        if not reasons and not is_assumed and forecast.outcome == "blocked" and (doubt := _preempts(group, forecaster)):
            pending[group.workload.uid] = Pending(str(ref), "unknown", reasons=(doubt.message, *forecast.reasons))
            findings.append(doubt)
    if not live:
        pending |= _contested(view, volcano, room, groups, pending)
        findings += _of_scheduler(volcano, forecaster, room)
    return list(pending.values()), findings


def _refused(about: str, why: str) -> Finding:
    return Finding("invalid-field", about, f"{why}, so Volcano's webhook refuses it", "Correct that")


def _doubt(about: str, message: str, workload: str = "") -> Finding:
    return Unmodelled("not-checked", about, message, "Check it yourself", scheduler="volcano", workload=workload)


def _too_big(group: Group, forecaster: Forecaster, room: fit.Room | None) -> list[Finding]:
    pods = {(id(pod.requests), pod.placement): pod for pod in forecaster.pods[group.workload.uid][: group.min_member]}
    for pod in pods.values():
        if room and not any(
            fit.slots(pod.requests, node.allocatable, {}) and room.suitable(pod.placement)(name)
            for name, node in room.nodes.items()
        ):
            shape = fit.Shape(1, pod.requests, pod.placement)
            message = f"No healthy node that suits it could hold a pod of {shape}"
            return [Finding("pod-fits-no-node", f"PodGroup/{group.workload.ref}", message, "Make the pod smaller")]
    return []


def _preempts(group: Group, forecaster: Forecaster) -> Finding | None:
    action = next((action for action in forecaster.config.actions if action in PREEMPTS), None)
    neighbours = (other for other in forecaster.groups if other.workload.queue == group.workload.queue)
    if not action or all(map(forecaster.waits, neighbours)):
        return None
    message = f"The action {action} may give it the GPUs of a lower priority in its own queue, and that is not judged"
    return Finding("not-checked", f"PodGroup/{group.workload.ref}", message, "Compare the priorities yourself")


def _contested(
    view: ClusterView, volcano: Volcano, room: fit.Room | None, groups: Sequence[Group], alone: dict[str, Pending]
) -> dict[str, Pending]:
    """Volcano does not serve gangs in the order of their arrival. If not all fit, it is open which ones do."""
    together = Forecaster(view, volcano, room.fork() if room else None)
    hopeful = {uid: entry for uid, entry in alone.items() if entry.outcome in ("fits", "reclaims")}
    rivals = [
        group
        for group in groups
        if group.workload.uid in hopeful or (together.is_assumed_to_run(group) and group.workload.uid not in alone)
    ]
    fitting = {uid: entry for uid, entry in hopeful.items() if entry.outcome == "fits"}
    if len(rivals) < 2 or not fitting or together.all_fit(rivals):
        return {}
    why = f"it fits alone, but not together with all of {listed(str(group.workload.ref) for group in rivals)}"
    return {uid: Pending(entry.workload, "unknown", reasons=(why,)) for uid, entry in fitting.items()}


def _of_scheduler(volcano: Volcano, forecaster: Forecaster, room: fit.Room | None) -> Iterator[Finding]:
    config = forecaster.config
    if others := sorted({plugin.name for plugin in config.plugins()} - KNOWN_PLUGINS):
        yield _doubt(f"Plugins of {config.name}", f"These plugins are not judged: {listed(others)}")
    if not volcano.config and any(queue.parent not in ("", ROOT) for queue in volcano.queues.values()):
        yield _doubt("Parents of queues", "Without the scheduler's configuration it is not known whether they count")
    if "allocate" not in config.actions:
        yield _doubt(f"Actions of {config.name}", "The action allocate is missing, and nothing is judged without it")
    if not room and any(map(forecaster.waits, forecaster.groups)):
        message = "Nodes or pods are not among the files, so it is not known whether a gang has room"
        yield Finding("not-checked", "Node", message, "Include them")
