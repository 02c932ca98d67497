"""Whether a job survives being deactivated, and what must be done first so that it does."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from backstop_core import names
from backstop_core.notices import Ref
from backstop_reconciler.model.job_kinds import KUBEFLOW, kind_of
from backstop_reconciler.model.kubernetes import Owner, Pod
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.view import ClusterView


@dataclass(frozen=True, slots=True)
class Survival:
    code: str = ""
    """Why we leave it alone, if we do."""
    why: str = ""
    marks: tuple[Pod, ...] = ()
    """Pods to mark DisruptionTarget first."""
    replaced_by: str = ""
    """If deactivation deletes the Workload: the UID of the owner that makes another."""


def readable_owners(view: ClusterView, workload: Workload) -> list[Owner]:
    """The owners above the Workload that are in the index."""
    return [view.index.owners[ref.uid] for ref in view.owners_above(workload) if ref.uid in view.index.owners]


def assess(view: ClusterView, workload: Workload) -> Survival:
    """For a job that is to be moved for its own fault."""
    if why := opt_out(view, workload):
        return Survival("OptedOut", why)
    found = of_eviction(view, workload)
    if found.code == "WouldNotSurvive" and view.settings.recovery.allow_destructive:
        return Survival(marks=found.marks, replaced_by=found.replaced_by)
    return Survival(found.code, found.why) if found.code else found


def opt_out(view: ClusterView, workload: Workload) -> str:
    """Why we must not move the job for its own fault, if it has opted out."""
    parts: list[Pod | Owner] = [*view.pods_of[workload.uid], *readable_owners(view, workload)]
    if workload.ignored or any(part.ignored for part in parts):
        return f"it has the label {names.IGNORE_LABEL}"
    return f"its {labelled} has the label {names.IGNORE_LABEL}" if (labelled := view.ignoring(workload)) else ""


def of_eviction(view: ClusterView, workload: Workload, kills_pods: bool = True) -> Survival:
    """What an eviction would do to the job, whatever its labels and our settings allow.

    `kills_pods` is False for a job none of whose pods has started, so that none can end with an exit code.
    """
    pods, seen, chain = list(view.pods_of[workload.uid]), view.index.owners, view.owners_above(workload)
    owners = [seen[ref.uid] for ref in chain if ref.uid in seen]
    if unseen := [ref for ref in chain if ref.uid not in seen and kind_of(ref, view.settings).resumes]:
        return Survival("OwnerUnknown", f"its {unseen[0].kind} {unseen[0].name} cannot be read")
    saved = {owner.ref.uid for owner in owners if owner.saved_by_mark}
    marks = tuple(
        pod for pod in pods if pod.placed and not pod.disruption_target and pod.owner and pod.owner.uid in saved
    )
    unfinished = [pod for pod in pods if pod.state not in ("succeeded", "failed")]
    why = _fails_by_policy(owners) if kills_pods else ""
    why = why or _completes_early(owners, pods) or _is_not_made_again(view, workload, unfinished, chain)
    return Survival("WouldNotSurvive" if why else "", why, marks, _replaced_by(workload, pods, unfinished))


def _replaced_by(workload: Workload, pods: Collection[Pod], unfinished: Iterable[Pod]) -> str:
    """Only the Workload of a lone pod goes with that pod. Kueue names it itself, while the user names a group's."""
    is_lone = len(pods) <= 1 and workload.ref.name.startswith("pod-")
    if not (is_lone and [owner.kind for owner in workload.owners] == ["Pod"]):
        return ""
    return next((pod.owner.uid for pod in unfinished if pod.owner), workload.uid)


def _fails_by_policy(owners: Iterable[Owner]) -> str:
    for owner in owners:
        if owner.dies_unmarked and not owner.saved_by_mark:
            return (
                f"the podFailurePolicy of Job {owner.ref.name} fails it when its pods are killed; "
                "put an Ignore rule for the condition DisruptionTarget first"
            )
    return ""


def _completes_early(owners: Iterable[Owner], pods: Collection[Pod]) -> str:
    for owner in (owner for owner in owners if owner.is_work_queue):
        its = [pod for pod in pods if pod.owner and pod.owner.uid == owner.ref.uid]
        has_success = owner.has_succeeded_pod or any(pod.has_done_its_work for pod in its)
        if has_success and any(pod.state in ("live", "gated") for pod in its):
            return (
                f"Job {owner.ref.name} has no completions and one of its pods has succeeded, so it would make "
                "no pod again and count as complete"
            )
    return ""


def _is_not_made_again(view: ClusterView, workload: Workload, pods: Collection[Pod], chain: Iterable[Ref]) -> str:
    if any(kind_of(owner, view.settings).resumes for owner in workload.owners):
        return ""
    if pods and all(owner.kind == "Pod" for owner in workload.owners):
        if workload.owners and any(pod.is_of_job for pod in pods):
            return "Kueue manages its pods and not their Job, which would count them as finished or failed"
        if all((kind := kind_of(pod.owner, view.settings)).resumes or kind.remakes_a_pod for pod in pods):
            return ""
    if strange := [ref for ref in chain if not kind_of(ref, view.settings).resumes]:
        return f"it is not known whether a {strange[0].kind} makes its pods again (see recovery.restartableKinds)"
    return "nothing would make its pods again"


def may_count_as_done(view: ClusterView, pod: Pod) -> bool:
    """Whether its controller could take this pod for finished if it were evicted and exited with 0.

    Kubeflow would then end the whole job. A Job's pod is first taken out of that Job's count.
    """
    return kind_of(pod.owner, view.settings).judges_stopped_pods


def lingering(view: ClusterView, workload: Workload) -> Pod | None:
    """A pod that must be gone before its job resumes.

    Kubeflow fails a job that resumes while one of its killed pods still exists. An unknown kind may do so too.
    """
    if all(owner.kind == "Pod" for owner in workload.owners):
        return None
    pods = view.pods_of[workload.uid]
    found = (pod for pod in pods if kind_of(pod.owner) is KUBEFLOW or (pod.occupies and may_count_as_done(view, pod)))
    return min(found, key=lambda pod: pod.name, default=None)


def is_saving(view: ClusterView, workload: Workload) -> bool:
    """Whether we have stopped the job while it still worked, and an old pod of it may still be saving.

    Its new pods must not start before that is over, or they would load the older checkpoint.
    """
    record = workload.recovery
    if not (record and record.is_planned and record.is_stopped_by_us):
        return False
    return any(pod.may_still_run(view.now) for pod in view.pods_of[workload.uid])


def returns_only_when_gone(view: ClusterView, workload: Workload) -> bool:
    """Whether it competes again only once its old pods have gone. Kueue keeps a pod group's quota until then."""
    is_pod_group = any(owner.kind == "Pod" or kind_of(owner).serves for owner in workload.owners)
    return is_pod_group or bool(lingering(view, workload))
