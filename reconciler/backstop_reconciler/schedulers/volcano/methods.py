"""How a gang's pods can be stopped without ending its job or spending a retry that it lacks, and in how many steps.

Two steps take from borrowers no more than the gang has lost.
Volcano's reclaim passes over idle nodes, so a gang that is restarted whole needs a victim for each of its pods. If
only the broken pods go first, the others keep their nodes while reclaim serves those. Then the whole gang restarts,
and all the nodes that it needs are its own.
"""

from collections.abc import Collection
from dataclasses import dataclass

from backstop_reconciler.model.job_kinds import kind_of
from backstop_reconciler.model.kubernetes import KILL_CODES, Pod
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.stored import Recovery
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.recovery import survival
from backstop_reconciler.schedulers.volcano.model import BATCH, Job, Policy, Volcano
from backstop_reconciler.schedulers.volcano.reclaim import Forecast, Forecaster

RAISED = frozenset({"*", "PodEvicted", "PodFailed", "TaskFailed", "TaskCompleted", "Unknown", "PodPending"})
"""The events that killing a gang's pods, and then waiting for nodes, can raise."""
WHILE_PART_WAITS = frozenset({"*", "Unknown", "PodPending"})
"""The events of a gang that runs in part."""
FATAL = ("AbortJob", "TerminateJob", "CompleteJob")
SETTLED_PHASES = ("", "Pending", "Running")


@dataclass(frozen=True, slots=True)
class Method(survival.Survival):
    tags: bool = False
    """Deleting its pods would spend a retry, so the annotation is tried first."""
    may_delete: bool = True
    by_parts: bool = False
    """Some of its pods can be made anew while the others run."""


def method(view: ClusterView, volcano: Volcano, workload: Workload) -> Method:
    fate, queue = survival.assess(view, workload), volcano.queues.get(workload.queue)
    if fate.code:
        return Method(fate.code, fate.why)
    if not (queue and queue.open):
        return Method("QueueClosed", f"its queue {workload.queue} is missing or not open, so it could not start again")
    limits = view.settings.recovery
    if job := volcano.job_of(workload):
        return _for_job(job, volcano, limits.replace_pods)
    for owner in {pod.owner for pod in view.pods_of[workload.uid] if pod.owner}:
        known = view.index.owners.get(owner.uid)
        harmless = kind_of(owner, view.settings).remakes_a_pod or (known and known.saved_by_mark)
        if owner.api_version == BATCH:
            return Method("OwnerUnknown", f"its Job {owner.name} cannot be read")
        if not (harmless or limits.allow_destructive):
            return Method("WouldNotSurvive", f"its {owner.kind} may count a deleted pod as a failure")
    return Method()


def _for_job(job: Job, volcano: Volcano, replaces_pods: bool) -> Method:
    if job.phase not in SETTLED_PHASES:
        return Method("AlreadyStopping", f"Volcano has it in phase {job.phase}")
    tripped = [p for p in job.policies if p.events & RAISED or p.exit_code in KILL_CODES]
    # Volcano raises no TaskCompleted for a pod that is being deleted, even if it exits with 0.
    tripped_anyhow = [p for p in tripped if p.events & RAISED != {"TaskCompleted"} or p.exit_code]
    if fatal := next((policy.action for policy in tripped_anyhow if policy.action in FATAL), None):
        return Method("WouldNotSurvive", f"its policy answers a killed or waiting pod with {fatal}")
    affordable = _has_retries_for(job, tripped)
    tags = bool(tripped) and (volcano.version is None or volcano.version >= (1, 14, 0))
    # The annotation shields only the events of the pods that have it.
    shielded = tags and not any(policy.events & WHILE_PART_WAITS for policy in tripped)
    if not (affordable or shielded):
        return Method(
            "WouldNotSurvive", f"it has used {job.retries} of its {job.max_retry} retries, and a restart would end it"
        )
    return Method(tags=tags, may_delete=affordable, by_parts=replaces_pods and (shielded or not tripped_anyhow))


def _has_retries_for(job: Job, tripped: list[Policy]) -> bool:
    """RestartJob alone spends one retry. Any other kind of restart may spend one for each pod."""
    restarts = {policy.action for policy in tripped if policy.action.startswith("Restart")}
    cost = 0 if not restarts else 1 if restarts == {"RestartJob"} else sum(count for count, _ in job.tasks)
    return not cost or job.retries + cost < job.max_retry


BINDING_SECONDS = 10
"""A pod that is bound this long after the gang's last pod was made did not merely slip in before it."""


def first_step(forecaster: Forecaster, workload: Workload, broken: Collection[Pod], whole: Forecast) -> Forecast | None:
    """The forecast for the broken pods alone, if that is better than `whole`, the one for a restart in one step."""
    if whole.outcome == "fits" or not forecaster.passes_over_idle_nodes:
        return None
    alone = forecaster.judge_without(workload.uid, broken)
    better = whole.outcome == "blocked" or len(alone.evicted) < len(whole.evicted)
    return alone if alone.outcome == "reclaims" and better else None


def intruders(record: Recovery, own: Collection[Pod], forecast: Forecast) -> list[Pod]:
    """Borrowers' pods that took the gang's nodes while its `own` were made anew, if nothing else keeps it waiting.

    Reclaim may evict them, but will not while the gang's other nodes are idle.
    """
    pods = [victim.pod for victim in forecast.evicted]
    began, ended = int(record.parking_since), max((pod.created for pod in own), default=0) + BINDING_SECONDS
    fits = record.step == 2 and forecast.outcome == "blocked" and all(began <= pod.bound_at <= ended for pod in pods)
    return pods if fits else []
