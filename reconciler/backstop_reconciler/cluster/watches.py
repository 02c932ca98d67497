"""The watches of one scheduler's kinds, and the optional kinds that tell where pods can go."""

import functools
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

from backstop_core.api import collection_path
from backstop_core.kube import Kube
from backstop_core.mirror import Mirror
from backstop_reconciler.model import decode, dra
from backstop_reconciler.model.index import Index
from backstop_reconciler.planning.scheduler_list import SCHEDULERS
from backstop_reconciler.schedulers.base import Kind, Objects

Changed = Callable[[Any, Any], None]


class OptionalKind(NamedTuple):
    """A kind that may be forbidden or not served. The rules that need it are then unknown."""

    api_version: str
    decode: Callable[[bytes], Any]
    put: Callable[[Index], Changed]


OPTIONAL_KINDS = {
    "PersistentVolumeClaim": OptionalKind("v1", decode.claim, attrgetter("surroundings.put_claim")),
    "PersistentVolume": OptionalKind("v1", decode.volume, attrgetter("surroundings.put_volume")),
    "PodDisruptionBudget": OptionalKind("policy/v1", decode.budget, attrgetter("surroundings.put_budget")),
    "DaemonSet": OptionalKind("apps/v1", decode.daemon_set, attrgetter("surroundings.put_daemon_set")),
    "DeviceClass": OptionalKind(dra.API, dra.device_class, attrgetter("put_device_class")),
    "ResourceSlice": OptionalKind(dra.API, dra.resource_slice, attrgetter("devices.put_slice")),
    **{
        name: OptionalKind(dra.API, functools.partial(dra.device_claim, name), attrgetter("put_device_claim"))
        for name in ("ResourceClaim", "ResourceClaimTemplate")
    },
}


class Watches:
    """`configmap` and `namespace` say where the scheduler's configuration is, if it has one that we read."""

    def __init__(
        self,
        scheduler: str,
        kube: Kube,
        configmap: str,
        namespace: str,
        changed: Changed,
        deferring: Callable[[Changed], Changed],
    ) -> None:
        self._scheduler, self._changed, self._namespace = SCHEDULERS[scheduler], changed, namespace
        self.index: Index | None = None
        """The scheduler's own index, if it has one. The cache puts pods and owners into it."""
        self.by_kind: dict[tuple[str, str], Mirror[Any]] = {
            kind.group_kind: Mirror(
                kube,
                collection_path(kind.api_version, kind.kind),
                kind.decode,
                deferring(functools.partial(self._put, kind)),
                query={"fieldSelector": f"metadata.name={configmap}"} if kind.is_configuration else None,
            )
            for kind in self._scheduler.kinds
        }
        self.mirrors = list(self.by_kind.values())

    def _put(self, kind: Kind, old: object, new: object) -> None:
        if self.index and kind.as_job:
            self.index.put_workload(kind.as_job(old) if old else None, kind.as_job(new) if new else None)
        self._changed(old, new)

    def rest(self) -> None:
        """Drops the index while the scheduler is not served, since its list of changes would only grow."""
        self.index = None

    def objects(self, whole: Index) -> Objects:
        """A scheduler's own index is made at the first call, so a cluster without that scheduler pays nothing."""
        found, job_of_pod = (
            {kind: m.items.values() for (_, kind), m in self.by_kind.items()},
            self._scheduler.job_of_pod,
        )
        if job_of_pod and not self.index:
            jobs = (kind.as_job(item) for kind in self._scheduler.kinds if kind.as_job for item in found[kind.kind])
            self.index = Index(whole.pods.values(), jobs, whole.owners.values(), job_of_pod)
        if self.index:
            self.index.settle()
        return Objects(found, self._namespace, self.index)


def served_rules(mirrors: Mapping[str, Mirror[dra.TaintRule]]) -> str:
    """The API version in which the cluster serves DeviceTaintRules, or nothing."""
    # A watch that has broken for a moment keeps its place, or every fence that a rule stands in for would return.
    return next((api for api, m in mirrors.items() if m.synced or (m.items and m.error and m.error.status != 404)), "")
