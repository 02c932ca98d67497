"""Every watch that the planner needs, and snapshots of them."""

import asyncio
import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import structlog
from msgspec.structs import replace

from backstop_core import names
from backstop_core.api import collection_path
from backstop_core.kube import ApiError, Kube
from backstop_core.mirror import UNSERVED_RETRY_SECONDS, Mirror
from backstop_core.notices import Notice, Ref
from backstop_reconciler.cluster import discovery, snapshots
from backstop_reconciler.cluster.fence_doubts import FenceDoubts
from backstop_reconciler.cluster.refused_parking import RefusedParking
from backstop_reconciler.cluster.watches import OPTIONAL_KINDS, Watches, served_rules
from backstop_reconciler.model import decode, dra, stored
from backstop_reconciler.model.directory import Directory
from backstop_reconciler.model.index import Index
from backstop_reconciler.model.kubernetes import Node, Owner, Pod
from backstop_reconciler.model.owners import decode_owner, is_read_whole
from backstop_reconciler.model.queueing import KUEUE, KUEUE_GROUP, Workload
from backstop_reconciler.model.snapshot import Snapshot
from backstop_reconciler.planning.scheduler_list import SCHEDULERS

KUEUE_PATH = f"/apis/{KUEUE}"
CONFIGMAPS = f"/api/v1/namespaces/{names.NAMESPACE}/configmaps"
DELETED_NODE_SECONDS = 600
MAX_OWNER_KINDS = 64
DISCOVERY_SECONDS = 3

log = structlog.get_logger()


def _health(node: Node) -> object:
    """While a node relies on a cordon, any change counts, since anyone may lift that."""
    return (
        node.record and replace(node.record, activity={}, cursor=0),
        node.fenced,
        node.declaration,
        node.repair,
        node.request,
        (node.cordon or node.maintenance) and node,
    )


class Cache:
    """`changed` is told whether a change is urgent: a node's health, or one of our own Workloads."""

    def __init__(
        self, kube: Kube, changed: Callable[[bool], None], volcano_configmap: str, volcano_namespace: str
    ) -> None:
        self._kube, self._changed, self._index = kube, changed, Index()
        self._deferred: list[Callable[[], None]] | None = None
        self._memo: dict[Any, Any] = {}
        self.fence_doubts, self.refusals = FenceDoubts(), RefusedParking()
        self.nodes = Mirror(kube, "/api/v1/nodes", decode.node, self._node_changed)
        self.pods = Mirror(kube, "/api/v1/pods", decode.pod, self._deferring(self._pod_changed))
        only_state = {"fieldSelector": f"metadata.name={stored.STATE_CONFIGMAP}"}
        self.state = Mirror(kube, CONFIGMAPS, self._decode_state, self._other_changed, query=only_state)
        self.state_version = ""
        self._namespaces = Mirror(kube, "/api/v1/namespaces", decode.metadata, self._other_changed, metadata_only=True)
        self._placing = {
            name: Mirror(
                kube, collection_path(kind.api_version, name), kind.decode, self._telling(kind.put(self._index))
            )
            for name, kind in OPTIONAL_KINDS.items()
        }
        self._rules = {
            api: Mirror(
                kube, collection_path(api, dra.RULE), functools.partial(dra.taint_rule, api), self._other_changed
            )
            for api in dra.RULE_APIS
        }
        self._optional: list[Mirror[Any]] = [self._namespaces, *self._placing.values(), *self._rules.values()]
        self._core: list[Mirror[Any]] = [self.nodes, self.pods, self.state]
        self._watches = {
            name: Watches(name, kube, volcano_configmap, volcano_namespace, self._other_changed, self._deferring)
            for name in SCHEDULERS
        }
        self.mirrors: dict[tuple[str, str], Mirror[Any]] = {
            **{kind: mirror for watches in self._watches.values() for kind, mirror in watches.by_kind.items()},
            ("", "Node"): self.nodes,
            ("", "Pod"): self.pods,
            ("", "ConfigMap"): self.state,
        }
        """By group and kind, for the replies to our writes."""
        self._served: dict[str, str] | None = None
        """By scheduler: why its version is refused, or nothing."""
        self._owners: dict[tuple[str, str], Mirror[Owner] | None] = {}
        self._undiscovered: set[tuple[str, str]] = set()
        self._deleted: dict[str, tuple[Node, float]] = {}
        self._tasks = asyncio.TaskGroup()
        self._cordoned: set[str] = set()
        """The nodes on which a cordon of ours waits for pods."""
        self.fences_lifted = 0

    async def run(self) -> None:
        async with self._tasks:
            await discovery.require_kubernetes(self._kube)
            for mirror in (*self._core, *self._optional):
                self._tasks.create_task(mirror.run())
            await self._discover()

    async def _discover(self) -> None:
        """Watches a scheduler's kinds while they are served, so one that is absent needs no permissions."""
        watches: dict[str, list[asyncio.Task[None]]] = {}
        while True:
            pause: float = DISCOVERY_SECONDS
            try:
                served = discovery.schedulers(await discovery.groups(self._kube))
            except ApiError as error:
                served, pause = self._served or {}, max(pause, error.retry_after)
            else:
                if served != self._served:
                    log.info("schedulers", **{name: why or "supported" for name, why in served.items()})
                    self._served = served
                    self._changed(False)
            for name, kinds in self._watches.items():
                if served.get(name) != "":
                    for task in watches.pop(name, ()):
                        task.cancel()
                elif name not in watches:
                    watches[name] = [self._tasks.create_task(mirror.run()) for mirror in kinds.mirrors]
            await asyncio.sleep(pause)

    @property
    def schedulers(self) -> dict[str, bool]:
        """For each that is served, whether we can act on it."""
        served = self._served or {}
        return {name: not why and all(m.synced for m in self._watches[name].mirrors) for name, why in served.items()}

    def unusable(self, about: Ref) -> Iterator[Notice]:
        for name, why in (self._served or {}).items():
            denied = next((str(m.error) for m in self._watches[name].mirrors if m.error and m.error.status == 403), "")
            if why or denied:
                yield Notice(about, "SchedulerUnusable", f"No job of {name} is recovered: {why or denied}", name)

    @property
    def synced(self) -> bool:
        """An owner's kind that we may not read does not stop the rest; its jobs are left alone."""
        owners = all(mirror.answered for mirror in self._owners.values() if mirror)
        # A Namespace's label can opt its jobs out.
        known = owners and not self._undiscovered and self._namespaces.answered
        return all(mirror.synced for mirror in self._core) and known

    @property
    def is_catching_up(self) -> bool:
        """A kind of a scheduler that is served has been neither read nor refused."""
        wanted = (
            mirror for name, why in (self._served or {}).items() if not why for mirror in self._watches[name].mirrors
        )
        return self._served is None or not all(mirror.answered for mirror in wanted)

    @property
    def tried(self) -> bool:
        """Everything that is served has been read, or refused."""
        return self.synced and not self.is_catching_up and all(mirror.answered for mirror in self._optional)

    def pods_on(self, node: str) -> Collection[Pod]:
        return self._index.pods_on[node]

    def _indexes(self) -> list[Index]:
        return [self._index] + [watches.index for watches in self._watches.values() if watches.index]

    def directory(self) -> Directory:
        local = {
            (queue.ref.namespace, queue.ref.name): queue.queue
            for queue in self.mirrors[KUEUE_GROUP, "LocalQueue"].items.values()
        }
        return Directory(self._indexes(), {meta.name for meta in self._namespaces.items.values()}, local)

    def workload_of(self, pod: Pod) -> str:
        """The UID of its Workload, or nothing."""
        return self._index.workload_of.get(pod.uid, "")

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """Keeps the watches from changing the index, so that a snapshot stays valid while another thread reads it."""
        self._deferred = []
        try:
            yield
        finally:
            deferred, self._deferred = self._deferred, None
            for change in deferred:
                change()

    def _deferring(self, changed: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
        """Every callback that changes an index must be wrapped in this."""

        def now_or_later(old: Any, new: Any) -> None:
            if self._deferred is None:
                changed(old, new)
            else:
                self._deferred.append(functools.partial(changed, old, new))

        return now_or_later

    def _telling(self, put: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
        def changed(old: Any, new: Any) -> None:
            put(old, new)
            self._changed(False)

        return self._deferring(changed)

    def snapshot(self, scheduler_lag: float = 0) -> Snapshot:
        """It shares the index that the watches change, so outside `frozen` it is valid only until the next await."""
        now = time.time()
        self._deleted = {name: gone for name, gone in self._deleted.items() if now - gone[1] < DELETED_NODE_SECONDS}
        ready = [name for name, usable in self.schedulers.items() if usable]
        for name in self._watches.keys() - ready:
            self._watches[name].rest()
        self._index.surroundings.reads_claims = self._placing["PersistentVolumeClaim"].synced
        if api := served_rules(self._rules):
            self.mirrors[dra.GROUP, dra.RULE] = self._rules[api]
        self._index.devices.use_rules(api, tuple(self._rules[api].items.values()) if api else ())
        found = snapshots.snapshot(
            self.nodes.items.values(),
            self._index,
            next(iter(self.state.items.values()), None),
            {name: self._watches[name].objects(self._index) for name in ready},
            {meta.name: meta.labels for meta in self._namespaces.items.values()},
            list(self._deleted.values()),
        )
        doubted = self.fence_doubts.doubted(scheduler_lag, time.monotonic()) if scheduler_lag else frozenset()
        refused = self.refusals.current(time.monotonic())
        return dataclasses.replace(found, doubted_fences=doubted, refused=refused, memo=self._memo)

    def _decode_state(self, raw: bytes) -> stored.State:
        self.state_version = decode.metadata(raw).resource_version
        return decode.state(raw)

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        if new:
            self._deleted.pop(new.name, None)
        elif old:
            self._deleted[old.name] = old, time.time()
        if not (node := new or old):
            self.fence_doubts.watch_changed(self.nodes.synced, self.nodes.error is not None, time.monotonic())
        elif bool(old and old.fenced) != bool(new and new.fenced):
            self.fence_doubts.doubt(node.name, bool(new and new.fenced))
        if node:
            (self._cordoned.add if new and new.cordon else self._cordoned.discard)(node.name)
        self.fences_lifted += bool(old and new and old.fenced and not new.fenced)
        self._changed(bool(old and new and _health(old) != _health(new)))

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        for index in self._indexes():
            index.put_pod(old, new)
        if new and new.owner and new.may_be_a_job:
            self._follow([new.owner])
        self._changed(bool(new and new.node in self._cordoned))

    def _owner_changed(self, old: Owner | None, new: Owner | None) -> None:
        for index in self._indexes():
            index.put_owner(old, new)
        if new and new.parent:
            self._follow([new.parent])
        self._changed(False)

    def _other_changed(self, old: Any, new: Any) -> None:
        if not isinstance(old or new, Workload):
            return self._changed(False)
        self._index.put_workload(old, new)
        self._follow(new.owners if new else ())
        return self._changed(bool(new and (new.hold or new.in_recovery or (new.checks and new.is_tracked))))

    def _follow(self, owners: Iterable[Ref]) -> None:
        """Watches a kind of owner from the first time that one is named, so absent kinds cost nothing."""
        for owner in owners:
            kind = owner.api_version, owner.kind
            if kind not in self._owners and "/" in owner.api_version and len(self._owners) < MAX_OWNER_KINDS:
                self._owners[kind] = None
                self._undiscovered.add(kind)
                self._tasks.create_task(self._watch_owners(*kind))

    async def _watch_owners(self, api_version: str, kind: str) -> None:
        while True:
            plural = await discovery.plural(self._kube, api_version, kind)
            self._undiscovered.discard((api_version, kind))
            self._changed(False)
            if plural:
                break
            await asyncio.sleep(UNSERVED_RETRY_SECONDS)
        convert = functools.partial(decode_owner, api_version, kind)
        whole = is_read_whole(api_version, kind)
        path, changed = f"/apis/{api_version}/{plural}", self._deferring(self._owner_changed)
        mirror = Mirror(self._kube, path, convert, changed, metadata_only=not whole)
        self._owners[api_version, kind] = mirror
        await mirror.run()
