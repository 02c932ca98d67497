"""The watches of one scheduler's kinds."""

import functools
from collections.abc import Callable
from typing import Any

from backstop_core.api import collection_path
from backstop_core.kube import Kube
from backstop_core.mirror import Mirror
from backstop_reconciler.model.index import Index
from backstop_reconciler.model.kubernetes import Owner, Pod
from backstop_reconciler.planning.scheduler_list import SCHEDULERS
from backstop_reconciler.schedulers.base import Kind, Objects

Changed = Callable[[Any, Any], None]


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
        self._index: Index | None = None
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

    def put_pod(self, old: Pod | None, new: Pod | None) -> None:
        if self._index:
            self._index.put_pod(old, new)

    def put_owner(self, old: Owner | None, new: Owner | None) -> None:
        if self._index:
            self._index.put_owner(old, new)

    def _put(self, kind: Kind, old: object, new: object) -> None:
        if self._index and kind.as_job:
            self._index.put_workload(kind.as_job(old) if old else None, kind.as_job(new) if new else None)
        self._changed(old, new)

    def rest(self) -> None:
        """Drops the index while the scheduler is not served, since its list of changes would only grow."""
        self._index = None

    def objects(self, whole: Index) -> Objects:
        """A scheduler's own index is made at the first call, so a cluster without that scheduler pays nothing."""
        found, job_of_pod = (
            {kind: m.items.values() for (_, kind), m in self.by_kind.items()},
            self._scheduler.job_of_pod,
        )
        if job_of_pod and not self._index:
            jobs = (kind.as_job(item) for kind in self._scheduler.kinds if kind.as_job for item in found[kind.kind])
            self._index = Index(whole.pods.values(), jobs, whole.owners.values(), job_of_pod)
        if self._index:
            self._index.settle()
        return Objects(found, self._namespace, self._index)

    @property
    def own_indexes(self) -> list[Index]:
        return [self._index] if self._index else []
