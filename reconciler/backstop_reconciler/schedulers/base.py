"""What the rest of the reconciler needs from a scheduler. Every function here is pure."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from backstop_core.api import Json, Write
from backstop_core.settings import Settings
from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model.actions import Action, Plan
from backstop_reconciler.model.findings import Report, Subject
from backstop_reconciler.model.index import Index
from backstop_reconciler.model.kubernetes import Pod
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.snapshot import Part, Snapshot
from backstop_reconciler.model.stored import State
from backstop_reconciler.model.view import ClusterView

Rehearse = Callable[[Snapshot, Settings, float, Pod], Plan]
"""Gives the plan that a GPU failure under this pod would get."""


class Kind(NamedTuple):
    """A kind of object that is watched, listed and read from files."""

    api_version: str
    kind: str
    decode: Callable[[bytes], Any]
    required: bool = False
    """A command fails if it may not list this kind."""
    as_job: Callable[[Any], Workload] | None = None
    """Set for the kind that stands for a job, if the scheduler keeps its jobs in an index of its own."""
    short_names: tuple[str, ...] = ()
    """Those that kubectl accepts for it."""

    @property
    def group_kind(self) -> tuple[str, str]:
        return self.api_version.rpartition("/")[0], self.kind

    @property
    def is_configuration(self) -> bool:
        return self.kind == "ConfigMap"


@dataclasses.dataclass(frozen=True, slots=True)
class Objects:
    """One scheduler's decoded objects, whether they came from watches, lists or files."""

    by_kind: Mapping[str, Collection[Any]]
    namespace: str = ""
    """Where the scheduler is said to be installed. Empty means its usual place."""
    index: Index | None = None
    """Its own index of jobs, where watches keep one current."""
    images: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Its image by namespace, from manifests of pods that do not exist yet."""


@dataclasses.dataclass(frozen=True, slots=True)
class Scheduler:
    name: str
    api_version: str
    """That of its jobs. The scheduler counts as installed while this is served."""
    oldest_release: str
    """The first that serves that version."""
    kinds: Sequence[Kind]
    assemble: Callable[[Objects, Index], Part | None]
    """Makes the scheduler's part of a snapshot from its objects and the cluster's index. None if it is not in use."""
    plan: Callable[[ClusterView, Mapping[str, Loss], bool, State], tuple[Plan, State]]
    """From the losses by node, whether the breaker is open, and the state: its steps, and the state to save."""
    deadlines: Callable[[ClusterView, State], tuple[Plan, State]]
    """Only the steps that end recoveries. It needs no losses and no forecast, so it works when `plan` fails."""
    examine: Callable[[ClusterView, Subject, Rehearse], Report]
    """The doctor's checks."""
    writes: Callable[[Action, float], Sequence[Write]] = lambda action, now: ()
    """The requests for an action on its own kinds."""
    standing: Callable[[ClusterView, Subject, Workload], Json] = lambda view, subject, workload: {}
    """What `explain` says of a job's place in its queue."""
    gpu_quotas: Callable[[ClusterView], Iterable[tuple[str, int]]] = lambda view: ()
    """For the history's summary: each holder of quota, with the GPUs that it is promised."""
    more_jobs: Callable[[Part], Iterable[Workload]] = lambda part: ()
    """For `explain`: stand-ins for the jobs that are in no index."""
    job_of_pod: Callable[[Pod], str] | None = None
    """With an index of its own: the name by which a pod refers to its job."""
    configuration: Callable[[Json, str], Any] = lambda document, place: None
    """Decodes a document if it is the scheduler's configuration, bare or in a ConfigMap."""

    @property
    def group(self) -> str:
        return self.api_version.partition("/")[0]
