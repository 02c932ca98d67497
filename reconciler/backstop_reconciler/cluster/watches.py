"""The watches of one scheduler's kinds, and those of DRA's kinds."""

import functools
from collections.abc import Callable
from typing import Any

from backstop_core.api import collection_path
from backstop_core.kube import Kube
from backstop_core.mirror import Mirror
from backstop_reconciler.model import dra
from backstop_reconciler.model.index import Index
from backstop_reconciler.planning.scheduler_list import SCHEDULERS
from backstop_reconciler.schedulers.base import Kind, Objects

Changed = Callable[[Any, Any], None]
DRA_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "ResourceSlice": dra.resource_slice,
    **{kind: functools.partial(dra.device_claim, kind) for kind in ("ResourceClaim", "ResourceClaimTemplate")},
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


def dra_putter(index: Index, kind: str) -> Changed:
    return index.devices.put_slice if kind == "ResourceSlice" else index.put_device_claim


class DraWatches:
    """A cluster may serve none of DRA's kinds, and DeviceTaintRules in one of several versions."""

    def __init__(self, kube: Kube, index: Index, telling: Callable[[Changed], Changed]) -> None:
        self._index = index
        self._rules = {
            api: Mirror(
                kube,
                collection_path(api, dra.RULE),
                functools.partial(dra.taint_rule, api),
                telling(lambda old, new: None),
            )
            for api in dra.RULE_APIS
        }
        self.mirrors: list[Mirror[Any]] = [
            *(
                Mirror(kube, collection_path(dra.API, k), read, telling(dra_putter(index, k)))
                for k, read in DRA_DECODERS.items()
            ),
            *self._rules.values(),
        ]

    def settle(self) -> dict[tuple[str, str], Mirror[Any]]:
        """Hands the rules to the index. Returns their mirror by kind, for the replies to our writes."""
        # A watch that has broken for a moment keeps its place, or every fence that a rule stands in for would return.
        served = (api for api, m in self._rules.items() if m.synced or (m.items and m.error and m.error.status != 404))
        api = next(served, "")
        self._index.devices.use_rules(api, tuple(self._rules[api].items.values()) if api else ())
        return {(dra.GROUP, dra.RULE): self._rules[api]} if api else {}
