"""The one table of the kinds of job: what each does when its pods are stopped."""

from typing import NamedTuple

from backstop_core.notices import Ref
from backstop_core.settings import Settings


class JobKind(NamedTuple):
    resumes: bool = True
    """It makes its pods anew when Kueue admits it again."""
    read_whole_in: str = ""
    """Its API group, if its spec says more about the loss of a pod. Otherwise only its metadata is read."""
    serves: bool = False
    """Its healthy pods are of use without the others. They have ordinals, and claims by ordinal."""
    remakes_a_pod: bool = False
    """It makes one lost pod again, at no cost to the job."""
    judges_stopped_pods: bool = False
    """It takes a pod that we stopped for one that has finished or failed, so it must not see that pod."""
    has_spare_pods: bool = False
    """Each pod stands alone, and a new one need not wait until an old one has gone."""


KUBEFLOW = JobKind(read_whole_in="kubeflow.org", judges_stopped_pods=True)
UNKNOWN = JobKind(resumes=False)
NAMED_RESTARTABLE = JobKind(remakes_a_pod=True, judges_stopped_pods=True)
"""A kind in `recovery.restartableKinds`. Nothing more is known of it, so it gets the same care as Kubeflow's."""
JOB_KINDS = {
    "Job": JobKind(read_whole_in="batch"),
    "JobSet": JobKind(read_whole_in="jobset.x-k8s.io"),
    "StatefulSet": JobKind(serves=True, remakes_a_pod=True),
    "LeaderWorkerSet": JobKind(read_whole_in="leaderworkerset.x-k8s.io", serves=True),
    "ReplicaSet": JobKind(resumes=False, remakes_a_pod=True, has_spare_pods=True),
    **dict.fromkeys(("TrainJob", "AppWrapper", "RayCluster", "RayJob", "RayService"), JobKind()),
    **dict.fromkeys(("JAXJob", "MPIJob", "PaddleJob", "PyTorchJob", "TFJob", "XGBoostJob"), KUBEFLOW),
}


def kind_of(owner: Ref | None, settings: Settings | None = None) -> JobKind:
    """Without `settings`, a kind that only they name is unknown."""
    is_named = owner and settings and owner.kind in settings.recovery.restartable_kinds
    return JOB_KINDS.get(owner.kind if owner else "", NAMED_RESTARTABLE if is_named else UNKNOWN)
