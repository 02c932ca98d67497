"""Writes the history, apart from all else, so that no recovery waits for it or fails with it."""

import asyncio
import json
import time
from collections.abc import Callable

import structlog

from backstop_core import stored
from backstop_core.api import APPLY, collection_path
from backstop_core.kube import ApiError, Kube
from backstop_core.mirror import Mirror
from backstop_core.service import wait_for_event
from backstop_core.settings import History
from backstop_reconciler.cluster import statuses
from backstop_reconciler.history import archive, recording, tenants
from backstop_reconciler.metrics import ReconcilerMetrics
from backstop_reconciler.model.actions import Plan
from backstop_reconciler.model.incidents import API, JOBS_KIND, KIND, NO_CRD, PATH, Incident
from backstop_reconciler.model.view import ClusterView

PAUSE_SECONDS = 0.5
"""Between rounds of writes, so that an incident which changes fast costs few of them."""
MAX_RETRY_SECONDS = 30
PRUNE_SECONDS = 60
DELETED_AT_ONCE = 100

log = structlog.get_logger()


class HistoryWriter:
    """`wake` asks for a new plan: there is something to catch up on, or to tell `status`."""

    def __init__(self, kube: Kube, limits: History, metrics: ReconcilerMetrics, wake: Callable[[], None]) -> None:
        self._kube, self._metrics, self._wake = kube, metrics, wake
        self._copied: dict[str, dict[str, Incident]] = {}
        """By name and namespace, what we last wrote of each incident that is not settled."""
        self._archive, self._due, self._failure, self._bug = archive.Archive(), asyncio.Event(), "", ""
        self._limits, self._is_hurrying = limits, False
        self._mirror = Mirror(kube, PATH, archive.entry, self._changed)

    @property
    def error(self) -> str | None:
        """Why incidents are not being recorded, or nothing. None while that is not known yet."""
        if not self._mirror.answered:
            return None
        if refused := self._mirror.error:
            return NO_CRD if refused.status == 404 else str(refused)
        return self._bug or self._failure

    def _changed(self, old: archive.Entry | None, new: archive.Entry | None) -> None:
        self._archive.put(old, new)
        if not new:
            self._wake()

    def note(self, view: ClusterView, plan: Plan) -> None:
        self._is_hurrying = view.recovery_just_started
        if view.settings.history != self._limits:
            self._limits = view.settings.history
            self._due.set()
        # Without the incidents that exist, one would be opened twice.
        if not self._mirror.synced:
            return
        try:
            changed = list(recording.changes(view, plan, self._archive))
        except Exception as error:
            if not self._bug:
                log.error("cannot record the history", exc_info=error)
            self._bug = "a bug; see 'cannot record the history' in the reconciler's log"
            return
        self._bug = ""
        for _, incident in changed:
            self._archive.draft(incident)
            self._due.set()
        self._metrics.recorded(changed, list(self._archive.unsettled()))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._mirror.run())
            pause = PAUSE_SECONDS
            while True:
                refused = await self._write_all() if self._mirror.synced else None
                # The cause names one incident or another, and each new wording would cost a write of our state.
                if bool(refused) != bool(self._failure):
                    self._failure = str(refused or "")
                    self._wake()
                pause = max(min(2 * pause, MAX_RETRY_SECONDS), refused.retry_after) if refused else PAUSE_SECONDS
                await asyncio.sleep(pause)
                is_behind = self._archive.drafts or not self._mirror.synced
                await wait_for_event(self._due, 0 if is_behind else PRUNE_SECONDS)

    async def _write_all(self) -> ApiError | None:
        """One incident that is refused does not keep the others from being written."""
        refused = None
        expired = self._archive.expired(self._limits, time.time())
        items: list[Incident | archive.Entry] = [*self._archive.drafts.values(), *expired[:DELETED_AT_ONCE]]
        if self._is_hurrying:
            # A new leader can fill in the rest, but the fault itself is gone once the node is repaired.
            items = [incident for name, incident in self._archive.drafts.items() if name not in self._archive.entries]
        for item in items:
            try:
                await (self._delete(item) if isinstance(item, archive.Entry) else self._write(item))
            except ApiError as error:
                log.warning("cannot write the history; will try again", cause=str(error))
                refused = error
                if error.status not in (400, 413, 422):
                    break
        if expired:
            self._due.set()
        return refused

    async def _write(self, incident: Incident) -> None:
        spec, path = json.loads(stored.write(incident)), f"{PATH}/{incident.name}"
        is_new = False
        if incident.name not in self._archive.entries:
            body = {"apiVersion": API, "kind": KIND, "metadata": {"name": incident.name}, "spec": spec}
            with statuses.ignoring(409):
                self._mirror.wrote(await self._kube.request("POST", PATH, body))
                is_new = True
        # The copies go first, since a new leader would not write an incident again that is up to date.
        owner = self._archive.entries.get(incident.name)
        await self._copy(incident, owner.uid if owner else (await self._kube.get(path))["metadata"]["uid"])
        if not is_new:
            self._mirror.wrote(await self._kube.edit(path, [{"op": "replace", "path": "/spec", "value": spec}]))
        self._archive.written(incident)
        if incident.is_settled:
            self._copied.pop(incident.name, None)

    async def _copy(self, incident: Incident, uid: str) -> None:
        """Gives each namespace its part. Kubernetes deletes that together with the incident."""
        done = self._copied.setdefault(incident.name, {})
        owner = {"apiVersion": API, "kind": KIND, "name": incident.name, "uid": uid}
        for namespace, copy in tenants.copies(incident).items():
            if done.get(namespace) == copy:
                continue
            body = {"apiVersion": API, "kind": JOBS_KIND, "spec": json.loads(stored.write(copy))}
            body["metadata"] = {"name": incident.name, "ownerReferences": [owner]}
            path = f"{collection_path(API, JOBS_KIND, namespace)}/{incident.name}"
            try:
                await self._kube.request("PATCH", path, body, content_type=APPLY, query={"force": "true"})
            except ApiError as error:
                # A namespace that is being deleted, or its own quota or policy, must not cost the operator's record.
                if error.status not in (400, 403, 404, 422):
                    raise
                log.warning("cannot give a namespace its history", namespace=namespace, cause=str(error))
            done[namespace] = copy

    async def _delete(self, entry: archive.Entry) -> None:
        with statuses.ignoring(404):
            await self._kube.request("DELETE", f"{PATH}/{entry.name}", {"preconditions": {"uid": entry.uid}})
        self._mirror.deleted(entry.uid)
