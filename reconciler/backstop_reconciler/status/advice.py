"""What a job's owner can set so that the same incident costs less the next time."""

from backstop_core import names
from backstop_reconciler.model.incidents import (
    LEFT_ALONE,
    STALLED,
    UNQUEUED,
    WOULD_EVICT,
    WOULD_REQUEUE,
    StoppedJob,
)

CHECKPOINTS = "Save checkpoints often, since the work after the last one is lost"
BORROWS = (
    "Its queue used more GPUs than its quota, so it could be evicted. Save a checkpoint on SIGTERM, and give that "
    "time in terminationGracePeriodSeconds"
)
ASK = "Nothing in the job caused this. Ask the cluster's operator"
BY_OUTCOME = {
    "WouldNotSurvive": "Make the change that is named above, so that the job survives a requeue",
    "OwnerUnknown": "Ask the cluster's operator to let gpu-backstop read this kind of job",
    "OptedOut": f"Remove the label {names.IGNORE_LABEL} to have it recovered",
    "RequeueLimit": "If it tolerates every taint, remove that toleration, so that it keeps off fenced nodes",
    "Suspect": "Its own program may cause the fault. Try it with another version of its CUDA libraries",
    "BlockedByBudget": "Let its PodDisruptionBudget allow one disruption",
    "KilledByFault": "Set backoffLimit above 0, since a fault can crash a pod before the job is requeued",
    "FailedInRecovery": "Put an Ignore rule for the condition DisruptionTarget first in its podFailurePolicy",
    "RecoveryTimedOut": "No room was found in time. Smaller pods, or more quota for its queue, would help",
    "Shrunk": "Remove kueue.x-k8s.io/job-min-parallelism if it must come back with all its pods",
    UNQUEUED: "Give it the label kueue.x-k8s.io/queue-name to have it moved, or delete the pod",
}
BY_HOW = {
    **dict.fromkeys(("Parked", "Preempted", WOULD_EVICT), BORROWS),
    **dict.fromkeys((LEFT_ALONE, WOULD_REQUEUE), ASK),
    STALLED: f"Set the annotation {names.WHEN_STALLED_ANNOTATION}: requeue to have it restarted when it hangs",
    "Replaced": "Nothing needs to be set: only the broken pod was replaced",
}


def what_to_set(job: StoppedJob) -> str:
    if job.outcome in BY_OUTCOME or job.how in BY_HOW:
        return BY_OUTCOME.get(job.outcome) or BY_HOW[job.how]
    if any(owner.startswith("Deployment/") for owner in job.owners):
        return "Run more than one replica, so that the others serve while the new pod waits for its GPUs"
    return CHECKPOINTS
