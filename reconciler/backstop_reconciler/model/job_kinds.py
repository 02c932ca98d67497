"""The one table of the kinds of job: which pods each asks for, and what it does when they are stopped."""

from collections.abc import Callable
from typing import NamedTuple

from backstop_core.api import Json
from backstop_core.notices import Ref
from backstop_core.settings import Settings
from backstop_reconciler.model import job_templates


class JobKind(NamedTuple):
    resumes: bool = True
    """It makes its pods anew when Kueue admits it again."""
    group: str = ""
    """Its API group, if we read its spec."""
    is_read_whole: bool = False
    """Its spec says more about the loss of a pod. Otherwise the reconciler reads only its metadata."""
    pods: Callable[[Json], job_templates.Pods] | None = None
    """Gives the pods that its spec asks for, so that a manifest can be judged."""
    serves: bool = False
    """Its healthy pods are of use without the others. They have ordinals, and claims by ordinal."""
    remakes_a_pod: bool = False
    """It makes one lost pod again, at no cost to the job."""
    judges_stopped_pods: bool = False
    """It takes a pod that we stopped for one that has finished or failed, so it must not see that pod."""
    has_spare_pods: bool = False
    """Each pod stands alone, and a new one need not wait until an old one has gone."""


KUBEFLOW = JobKind(group="kubeflow.org", is_read_whole=True, pods=job_templates.of_kubeflow, judges_stopped_pods=True)
UNKNOWN = JobKind(resumes=False)
NAMED_RESTARTABLE = JobKind(remakes_a_pod=True, judges_stopped_pods=True)
"""A kind in `recovery.restartableKinds`. Nothing more is known of it, so it gets the same care as Kubeflow's."""
JOB_KINDS = {
    "Job": JobKind(group="batch", is_read_whole=True, pods=job_templates.of_job),
    "JobSet": JobKind(group="jobset.x-k8s.io", is_read_whole=True, pods=job_templates.of_job_set),
    "StatefulSet": JobKind(serves=True, remakes_a_pod=True),
    "LeaderWorkerSet": JobKind(
        group="leaderworkerset.x-k8s.io", is_read_whole=True, pods=job_templates.of_leader_worker_set, serves=True
    ),
    "ReplicaSet": JobKind(resumes=False, remakes_a_pod=True, has_spare_pods=True),
    "RayCluster": JobKind(group="ray.io", pods=job_templates.of_ray_cluster),
    "RayJob": JobKind(group="ray.io", pods=job_templates.of_ray_job),
    "RayService": JobKind(group="ray.io", pods=job_templates.of_ray_service),
    **dict.fromkeys(("TrainJob", "AppWrapper"), JobKind()),
    **dict.fromkeys(("JAXJob", "MPIJob", "PaddleJob", "PyTorchJob", "TFJob", "XGBoostJob"), KUBEFLOW),
}


def kind_of(owner: Ref | None, settings: Settings | None = None) -> JobKind:
    """Without `settings`, a kind that only they name is unknown."""
    is_named = owner and settings and owner.kind in settings.recovery.restartable_kinds
    return JOB_KINDS.get(owner.kind if owner else "", NAMED_RESTARTABLE if is_named else UNKNOWN)


def listed_kind(api_version: str, kind: str) -> JobKind:
    """Only if the API group is the table's too. Volcano has a kind named Job."""
    found = JOB_KINDS.get(kind, UNKNOWN)
    return found if found.group == api_version.partition("/")[0] else UNKNOWN
