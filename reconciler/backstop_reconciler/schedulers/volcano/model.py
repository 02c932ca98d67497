"""Volcano's objects as frozen values. A PodGroup is also a Workload, so that the shared planning applies to it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from backstop_core.notices import Ref
from backstop_core.quantity import Amounts
from backstop_reconciler.model.index import Index
from backstop_reconciler.model.kubernetes import Pod
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.snapshot import Part

SCHEDULING = "scheduling.volcano.sh/v1beta1"
BATCH = "batch.volcano.sh/v1alpha1"

Version = tuple[int, int, int]
NEWEST: Version = (1, 15, 1)


@dataclass(frozen=True, slots=True)
class Queue:
    name: str
    deserved: Amounts = field(default_factory=dict)
    capability: Amounts = field(default_factory=dict)
    guarantee: Amounts = field(default_factory=dict)
    weight: int = 1
    reclaimable: bool = True
    open: bool = True
    dropped: tuple[str, ...] = ()
    """Fields such as deserved.mem, which the scheduler silently ignores."""
    parent: str = ""
    """Empty for a queue that is right below the root."""
    is_manifest: bool = False
    """No webhook has accepted it yet."""


@dataclass(frozen=True, slots=True)
class Group:
    workload: Workload
    min_member: int
    min_resources: Amounts
    phase: str = ""


class Policy(NamedTuple):
    action: str
    events: frozenset[str]
    exit_code: int | None = None


@dataclass(frozen=True, slots=True)
class Job:
    ref: Ref
    queue: str
    min_available: int
    tasks: tuple[tuple[int, Pod], ...] = ()
    """How many of each pod."""
    policies: tuple[Policy, ...] = ()
    """The policies of the job and of its tasks."""
    phase: str = ""
    retries: int = 0
    max_retry: int = 3
    is_manifest: bool = False
    """No webhook has accepted it yet."""
    refusals: tuple[str, ...] = ()
    """What in its own spec Volcano's webhook refuses."""
    unmodelled: tuple[str, ...] = ()
    """The fields of its spec that bear on scheduling and that we do not judge."""


@dataclass(frozen=True, slots=True)
class Plugin:
    name: str
    settings: Mapping[str, object] = field(default_factory=dict)

    def does(self, switch: str) -> bool:
        return self.settings.get(switch) is not False


@dataclass(frozen=True, slots=True)
class Config:
    name: str
    actions: tuple[str, ...] = ()
    tiers: tuple[tuple[Plugin, ...], ...] = ()
    error: str = ""
    namespace: str = ""
    """The namespace of the ConfigMap, if the configuration came in one."""

    def plugins(self) -> Iterator[Plugin]:
        return (plugin for tier in self.tiers for plugin in tier)

    def plugin(self, name: str) -> Plugin | None:
        return next((plugin for plugin in self.plugins() if plugin.name == name), None)


@dataclass(frozen=True, kw_only=True)
class Volcano(Part):
    index: Index
    """The Workloads of this index are the PodGroups."""
    groups: Mapping[str, Group]
    jobs: Mapping[str, Job]
    """Both by UID."""
    queues: Mapping[str, Queue]
    config: Config | None = None
    version: Version | None = None

    def job_of(self, workload: Workload) -> Job | None:
        return next((self.jobs[owner.uid] for owner in workload.owners if owner.uid in self.jobs), None)


def version(text: str) -> Version | None:
    """From a release's name or an image's tag."""
    found = re.search(r"(?:^|:)v?(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?", text.rpartition("/")[2])
    return (int(found[1]), int(found[2]), int(found[3] or 0)) if found else None
