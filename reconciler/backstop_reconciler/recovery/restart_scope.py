"""Whether a job can go on with new pods in place of its broken ones, or must restart whole."""

from collections.abc import Collection
from typing import NamedTuple

from backstop_core import names
from backstop_reconciler.model.job_kinds import KUBEFLOW, kind_of
from backstop_reconciler.model.kubernetes import Owner, Pod
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.recovery import survival

CHOICES = ("pod", "job")


class Choice(NamedTuple):
    replaces: bool = False
    why_not: str = ""
    """Said only if its kind or its annotation would lead one to expect a replacement."""
    serves: bool = False
    """Its healthy pods are of use without the broken ones."""
    restarts_group: bool = False
    """Its controller answers the loss of one pod by making all of them anew."""


def choose(view: ClusterView, workload: Workload, pods: Collection[Pod], begun: bool = False) -> Choice:
    """`begun`: these pods are already being replaced without us, so only a reason against that counts."""
    owners = survival.readable_owners(view, workload)
    stated = {workload.restart, *(owner.restart for owner in owners), *(pod.restart for pod in pods)} - {""}
    if wrong := stated.difference(CHOICES):
        return Choice(
            why_not=f"the annotation {names.RESTART_ANNOTATION} should be pod or job, not {min(wrong)[:40]!r}"
        )
    if "job" in stated or not view.settings.recovery.replace_pods:
        return Choice()
    if not (stated or begun or all(_rejoins(owners, pod) for pod in pods)):
        return Choice()
    if harm := next(filter(None, (_harm(view, owners, pod) for pod in pods)), ""):
        return Choice(why_not=harm)
    restarts_group = _restarts_group(owners, pods)
    return Choice(True, "", _is_service(owners) and not restarts_group, restarts_group)


def _restarts_group(owners: Collection[Owner], pods: Collection[Pod]) -> bool:
    leads = any(pod.labels.get("leaderworkerset.sigs.k8s.io/worker-index") == "0" for pod in pods)
    return any(owner.ref.kind == "LeaderWorkerSet" and (leads or owner.pod_loss.restarts_group) for owner in owners)


def _is_service(owners: Collection[Owner]) -> bool:
    return any(kind_of(owner.ref).serves for owner in owners)


def _rejoins(owners: Collection[Owner], pod: Pod) -> bool:
    """Whether its kind or its spec shows that the program takes in a new pod. A plain Job's never does."""
    if _is_service(owners) or pod.labels.get("ray.io/node-type") == "worker":
        return True
    is_host = pod.labels.get("training.kubeflow.org/replica-type") == "master"
    return not is_host and any(o.pod_loss.rejoins and o.pod_loss.rendezvous != pod.name for o in owners)


def _harm(view: ClusterView, owners: Collection[Owner], pod: Pod) -> str:
    """What it would cost the job to lose this pod alone. Nothing if it is safe."""
    if not (pod.owner and (parent := view.index.owners.get(pod.owner.uid))):
        return f"nothing is known to make pod {pod.name} again"
    if spent := next((owner.ref for owner in owners if owner.pod_loss.exhausted), None):
        return f"{spent.kind} {spent.name} has no restart to spare"
    if any(owner.ref.kind == "AppWrapper" for owner in owners):
        return "an AppWrapper counts a lost pod as a failure"
    kind, name = parent.ref.kind, parent.ref.name
    if kind == "Job":
        # A pod that has failed or has no node is not evicted, so it costs no more than it already has.
        restarts_in_place = any(owner.ref.kind == "JobSet" and owner.pod_loss.rejoins for owner in owners)
        if not pod.placed or parent.pod_loss.free or restarts_in_place:
            return ""
        return f"Job {name} would spend a retry on it. To avoid that, ignore DisruptionTarget in its podFailurePolicy"
    if kind_of(parent.ref) is KUBEFLOW:
        safe = pod.labels.get("training.kubeflow.org/replica-type") in parent.pod_loss.tolerant_roles
        return "" if safe else f"{kind} {name} would fail, since that pod's restartPolicy is not OnFailure or Always"
    if kind == "RayCluster":
        return "" if pod.labels.get("ray.io/node-type") == "worker" else "a Ray cluster's state is lost with its head"
    if kind_of(parent.ref, view.settings).remakes_a_pod:
        return ""
    return f"it is not known whether a {kind} makes one pod again (see recovery.restartableKinds)"
