"""What `explain` says of a gang's place in its queue."""

from backstop_core.api import Json
from backstop_reconciler.fleet import losses
from backstop_reconciler.model.findings import Subject
from backstop_reconciler.model.index import total
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.schedulers.volcano import assemble, methods
from backstop_reconciler.schedulers.volcano.model import Job
from backstop_reconciler.schedulers.volcano.reclaim import Forecaster


def of(cluster: ClusterView, subject: Subject, workload: Workload) -> Json:
    """`workload` is a PodGroup, or stands for a vcjob that has none."""
    volcano = assemble.part_of(cluster)
    assert volcano
    view = cluster.of_part(volcano)
    group, job = volcano.groups.get(workload.uid), volcano.job_of(workload)
    standing: Json = {"queue": workload.queue if workload.queue in volcano.queues else "", "leftAloneBecause": ""}
    if not group or workload.over:
        return standing | _without_group(view, workload, job)
    forecaster = Forecaster(
        view, volcano, assemble.room(view, losses.without_debounce(cluster)) if subject.knows_pods else None
    )
    waits, stopping = forecaster.waits(group), workload.recovery and workload.recovery.is_stopped_by_us
    gpus, within = view.gpus(total(pod.requests for pod in forecaster.pods[workload.uid])), forecaster.is_within(group)
    standing |= {
        "state": workload.phase if stopping else "pending" if waits else "admitted",
        "gpus": gpus,
        "guaranteedBy": workload.queue if gpus and within else "",
        "borrowing": bool(gpus) and not within,
        "leftAloneBecause": methods.method(view, volcano, workload).why if view.pods_of[workload.uid] else "",
    }
    if waits:
        forecast = forecaster.judge(group)
        standing["volcano"] = {"outcome": forecast.outcome, "victims": forecast.victims, "reasons": forecast.reasons}
        standing["findings"] = [{"code": f.code, "message": f.message, "fix": f.fix} for f in forecast.findings]
    return standing


def _without_group(view: ClusterView, workload: Workload, job: Job | None) -> Json:
    """The state and size of a gang that has ended, or that has no PodGroup yet."""
    if job:
        asks = total({name: n * count for name, n in pod.requests.items()} for count, pod in job.tasks)
        return {
            "state": "succeeded" if job.phase.lower() == "completed" else job.phase.lower() or "pending",
            "gpus": view.gpus(asks),
        }
    return {"state": workload.finished or "pending", "gpus": {}}
