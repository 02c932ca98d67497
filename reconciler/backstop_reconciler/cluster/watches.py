"""The watches that Volcano's back end needs."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from backstop_core.kube import Kube
from backstop_core.mirror import Mirror
from backstop_reconciler.model import Owner, Pod
from backstop_reconciler.model.index import Index
from backstop_reconciler.model.volcano import BATCH, SCHEDULING, Group, Volcano
from backstop_reconciler.schedulers.volcano import decode


class Watches:
    def __init__(self, kube: Kube, configmap: str, changed: Callable[[object, object], None]) -> None:
        self._changed = changed
        self._index: Index | None = None
        self._groups = Mirror(kube, f"/apis/{SCHEDULING}/podgroups", decode.group, self._group_changed)
        self._queues = Mirror(kube, f"/apis/{SCHEDULING}/queues", decode.queue, changed)
        self._jobs = Mirror(kube, f"/apis/{BATCH}/jobs", decode.job, changed)
        query = {"fieldSelector": f"metadata.name={configmap}"}
        self._config = Mirror(kube, "/api/v1/configmaps", decode.configmap, changed, query=query)
        self.mirrors: list[Mirror[Any]] = [self._groups, self._queues, self._jobs, self._config]

    def put_pod(self, old: Pod | None, new: Pod | None) -> None:
        if self._index:
            self._index.put_pod(old, new)

    def put_owner(self, old: Owner | None, new: Owner | None) -> None:
        if self._index:
            self._index.put_owner(old, new)

    def _group_changed(self, old: Group | None, new: Group | None) -> None:
        if self._index:
            self._index.put_workload(old.workload if old else None, new.workload if new else None)
        self._changed(old, new)

    def rest(self) -> None:
        """An index that no one settles would only grow."""
        self._index = None

    def snapshot(self, whole: Index) -> Volcano:
        """The index is made at the first call, so a cluster without Volcano does not pay for it."""
        if not self._index:
            workloads = (group.workload for group in self._groups.items.values())
            self._index = Index(whole.pods.values(), workloads, whole.owners.values(), attrgetter("group"))
        self._index.settle()
        queues = {queue.name: queue for queue in self._queues.items.values()}
        config = next(iter(self._config.items.values()), None)
        return Volcano(self._index, self._groups.items, self._jobs.items, queues, config)
