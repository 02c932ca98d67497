"""The doctor's checks for Volcano, and what `explain` says of a gang's place in its queue."""

from collections.abc import Iterator

from backstop_core.api import Json
from backstop_reconciler.fleet import losses
from backstop_reconciler.model.findings import Finding, Guarantee, Report, Subject
from backstop_reconciler.model.index import total
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.schedulers.base import Rehearse
from backstop_reconciler.schedulers.volcano import assemble, configuration, methods, restarts, waiting
from backstop_reconciler.schedulers.volcano.model import NEWEST, Group, Job, Volcano
from backstop_reconciler.schedulers.volcano.reclaim import Forecaster


def examine(cluster: ClusterView, subject: Subject, rehearse: Rehearse) -> Report:
    if not (volcano := assemble.part_of(cluster)):
        return Report()
    view = cluster.of_part(volcano)
    unseen = any(group.phase == "Running" and not view.pods_of[uid] for uid, group in volcano.groups.items())
    room = assemble.room(view, losses.without_debounce(cluster)) if subject.knows_pods and not unseen else None
    forecaster, guarantees = Forecaster(view, volcano, room), []
    groups = sorted(forecaster.groups, key=lambda group: str(group.workload.ref))
    pending, findings = waiting.judged(view, volcano, forecaster, room, groups, subject.live)
    for queue in volcano.queues.values():
        if view.gpus(queue.deserved) or view.gpus(queue.guarantee):
            guarantee, obstacles = _guarantee(view, volcano, forecaster, queue.name, groups)
            guarantees.append(guarantee)
            findings += obstacles
    findings += (finding for guarantee in guarantees for finding in guarantee.findings("PodGroup"))
    findings += (*_of_scheduler(volcano, forecaster), *_of_queues_and_jobs(view, volcano, forecaster))
    return Report(tuple(findings), tuple(pending), tuple(guarantees))


def _guarantee(
    view: ClusterView, volcano: Volcano, forecaster: Forecaster, queue: str, groups: list[Group]
) -> tuple[Guarantee, tuple[Finding, ...]]:
    """What would become of the queue's largest gang if it lost a node, and the findings of that forecast."""

    def gpus(group: Group) -> int:
        return sum(sum(view.gpus(pod.requests).values()) for pod in forecaster.pods[group.workload.uid] if pod.node)

    running = [group for group in groups if group.workload.queue == queue and gpus(group)]
    if not (largest := max(running, key=gpus, default=None)):
        return Guarantee(queue, "idle", "It runs no GPU job"), ()
    node = min(pod.node for pod in forecaster.pods[largest.workload.uid] if pod.node)
    forecast, method = forecaster.judge(largest, node), methods.method(view, volcano, largest.workload)
    if method.by_parts and (broken := [pod for pod in view.pods_of[largest.workload.uid] if pod.node == node]):
        forecast = methods.first_step(forecaster, largest.workload, broken[:1], forecast) or forecast
    where = str(largest.workload.ref), node if node in view.nodes else ""
    if view.pods_of[largest.workload.uid] and method.why:
        words, by_label = f"It would not be restarted: {method.why}", method.code == "OptedOut"
        return Guarantee(queue, "left-alone", words, *where, by_label=by_label), forecast.findings
    waits, words = forecast.outcome == "blocked", restarts.intent(forecast)
    return Guarantee(queue, "waits" if waits else "recovers", words, *where, forecast.victims), forecast.findings


def _of_scheduler(volcano: Volcano, forecaster: Forecaster) -> Iterator[Finding]:
    config = forecaster.config
    if not volcano.config:
        message = "The scheduler's configuration was not found, so a sound one is assumed"
        yield Finding("not-checked", "volcano-scheduler.conf", message, "Include the scheduler's ConfigMap")
    elif not configuration.reclaims(config, forecaster.version):
        yield configuration.no_reclaim(config)
    elif not forecaster.groups:
        message = "No job or PodGroup was found, and most of what blocks reclaim shows only with one"
        yield Finding("not-checked", "PodGroup", message, "Include a guaranteed job and a borrower")
    if not volcano.version:
        message = f"Volcano's version is not known, so the rules of v{'.'.join(map(str, NEWEST))} are used"
        yield Finding("volcano-version-assumed", "Volcano", message, "Give --volcano-version, or set volcano.version")
    yield from configuration.misspelt(config)
    gangs = [group for group in forecaster.groups if group.min_member > 1]
    if gangs and volcano.config and volcano.version and volcano.version >= (1, 15, 0) and "reclaim" in config.actions:
        message = "reclaim passes over idle nodes, so a gang that is restarted can cost more borrowers than it lost"
        fix = "Put the action gangreclaim in place of reclaim and preempt, and use capacity, not proportion"
        yield Finding("volcano-gangreclaim", config.name, message, fix)


def _of_queues_and_jobs(view: ClusterView, volcano: Volcano, forecaster: Forecaster) -> Iterator[Finding]:
    config, owners = forecaster.config, [queue for queue in volcano.queues.values() if view.gpus(queue.deserved)]
    if owners and not config.plugin("capacity") and not config.error:
        message = f"Queue {owners[0].name} sets deserved, which only the capacity plugin reads"
        yield Finding("volcano-deserved-ignored", config.name, message, "Use capacity in place of proportion")
    for name, (promised, has) in forecaster.limits.unbacked().items():
        if view.settings.is_accelerator(name):
            message = f"Queues are guaranteed {promised} {name}, and the nodes have {has}"
            yield Finding("quota-unbacked", f"Queues of {name}", message, "Lower the guarantees, or bring nodes back")
    for queue in volcano.queues.values():
        if queue.dropped:
            message = f"The scheduler silently drops {', '.join(queue.dropped)}"
            fix = (
                "Write memory for mem"
                if any(name.endswith(".mem") for name in queue.dropped)
                else "Use the name that pods ask for"
            )
            yield Finding("volcano-unknown-resource", f"Queue/{queue.name}", message, fix)
    for group in forecaster.groups:
        known = view.pods_of[group.workload.uid] or volcano.job_of(group.workload)
        if known and any(view.gpus(pod.requests) for pod in forecaster.pods[group.workload.uid]):
            method = methods.method(view, volcano, group.workload)
            if method.code == "WouldNotSurvive":
                message = f"After a failure it would be left hanging, since {method.why}"
                yield Finding(
                    "would-not-survive",
                    f"PodGroup/{group.workload.ref}",
                    message,
                    "Run it as a vcjob with no such policy",
                )


def standing(cluster: ClusterView, subject: Subject, workload: Workload) -> Json:
    """`workload` is a PodGroup, or stands for a vcjob that has none."""
    volcano = assemble.part_of(cluster)
    assert volcano
    view = cluster.of_part(volcano)
    group, job = volcano.groups.get(workload.uid), volcano.job_of(workload)
    told: Json = {"queue": workload.queue if workload.queue in volcano.queues else "", "leftAloneBecause": ""}
    if not group or workload.over:
        return told | _without_group(view, workload, job)
    forecaster = Forecaster(
        view, volcano, assemble.room(view, losses.without_debounce(cluster)) if subject.knows_pods else None
    )
    waits, stopping = forecaster.waits(group), workload.recovery and workload.recovery.is_stopped_by_us
    gpus, within = view.gpus(total(pod.requests for pod in forecaster.pods[workload.uid])), forecaster.is_within(group)
    told |= {
        "state": workload.phase if stopping else "pending" if waits else "admitted",
        "gpus": gpus,
        "guaranteedBy": workload.queue if gpus and within else "",
        "borrowing": bool(gpus) and not within,
        "leftAloneBecause": methods.method(view, volcano, workload).why if view.pods_of[workload.uid] else "",
    }
    if waits:
        forecast = forecaster.judge(group)
        told["volcano"] = {"outcome": forecast.outcome, "victims": forecast.victims, "reasons": forecast.reasons}
        told["findings"] = [{"code": f.code, "message": f.message, "fix": f.fix} for f in forecast.findings]
    return told


def _without_group(view: ClusterView, workload: Workload, job: Job | None) -> Json:
    """The state and size of a gang that has ended, or that has no PodGroup yet."""
    if job:
        asks = total({name: n * count for name, n in pod.requests.items()} for count, pod in job.tasks)
        return {
            "state": "succeeded" if job.phase.lower() == "completed" else job.phase.lower() or "pending",
            "gpus": view.gpus(asks),
        }
    return {"state": workload.finished or "pending", "gpus": {}}
