"""The one writer. Every write is safe to repeat, and its reply goes straight into the cache."""

import asyncio
import contextlib
import dataclasses
import itertools
import json
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import structlog

from backstop_core import names, stored
from backstop_core.api import APPLY, JSON, Write, collection_path
from backstop_core.events import EventWriter
from backstop_core.kube import ApiError, Kube
from backstop_core.notices import Notice, Ref
from backstop_core.text import printable
from backstop_reconciler.cluster import node_writes, statuses, writes
from backstop_reconciler.cluster.cache import Cache
from backstop_reconciler.metrics import ReconcilerMetrics
from backstop_reconciler.model import actions, decode
from backstop_reconciler.model.stored import HOLDS, STATE_KEY
from backstop_reconciler.planning import scheduler_list
from backstop_reconciler.repair import verification

PATIENCE_SECONDS = 2
"""How long the next plan waits for this plan's writes. Slower ones go on in the background."""
CONCURRENCY = 16
MAX_RETRY_SECONDS = 30
MAX_REFUSALS_SHOWN = 16

log = structlog.get_logger()


def _names(steps: actions.Steps) -> set[tuple[tuple[str, str], str, str]]:
    """The objects that these steps write. A hold that is being made has no UID yet, so names are used."""
    return {(action.target.group_kind, action.target.namespace, action.target.name) for action in steps}


def _parks(action: actions.Action) -> bool:
    return isinstance(action, actions.Advance) and action.recovery.is_parked and action.active is False


class _Failure(NamedTuple):
    in_a_row: int = 0
    retry_at: float = 0
    blocks: str = ""
    """If it was refused, or keeps failing: the UID of the Workload that waits for this write, or HOLDS."""
    why: str = ""


class Applier:
    def __init__(
        self, kube: Kube, cache: Cache, events: EventWriter, metrics: ReconcilerMetrics, is_paused: Callable[[], bool]
    ) -> None:
        self._is_paused = is_paused
        self._kube, self._cache, self._events, self._metrics = kube, cache, events, metrics
        self._turns = asyncio.Semaphore(CONCURRENCY)
        self._failures: dict[Ref, _Failure] = {}
        self._in_flight: dict[asyncio.Task[bool], actions.Steps] = {}

    async def apply(self, plan: actions.Plan) -> None:
        targets = {action.target for action in itertools.chain(plan.actions, *plan.labelling)}
        self._failures = {ref: entry for ref, entry in self._failures.items() if ref in targets}
        self._forget_finished()
        busy, lifted = set().union(*map(_names, self._in_flight.values())), self._cache.fences_lifted

        def start(planned: Iterable[actions.Steps]) -> list[asyncio.Task[bool]]:
            started = {asyncio.create_task(self._run(s)): s for s in planned if busy.isdisjoint(_names(s))}
            self._in_flight |= started
            return list(started)

        holds, others = start(plan.holds), start(plan.steps)
        held = await self._wait(holds) and len(holds) == len(plan.holds)
        # Holds take a while. A node that is repaired meanwhile calls for a new plan, not for this one's evictions.
        if held and lifted == self._cache.fences_lifted:
            others += start(plan.after_holds)
        await self._wait(others)
        self._forget_finished()
        start(plan.labelling)
        for notice in plan.notices:
            self._events.post(notice)

    def refused_writes(self) -> dict[str, str]:
        lasting = (failure for failure in self._failures.values() if failure.blocks)
        return {failure.blocks: failure.why for failure in itertools.islice(lasting, MAX_REFUSALS_SHOWN)}

    def _waiting_for(self, action: actions.Action) -> str:
        if isinstance(action, actions.AddHold | actions.AdmitHold):
            return HOLDS
        if isinstance(action, actions.MarkPod | actions.EvictPod):
            return self._cache.workload_of(action.pod)
        return action.target.uid if isinstance(action, actions.Advance | actions.Evict) and not _parks(action) else ""

    def cancel(self) -> None:
        """Stops the writes that are still going on, when this replica stops leading."""
        for task in self._in_flight:
            task.cancel()

    @staticmethod
    async def _wait(tasks: list[asyncio.Task[bool]]) -> bool:
        """Returns whether all succeeded in time."""
        if tasks:
            await asyncio.wait(tasks, timeout=PATIENCE_SECONDS)
        return all(task.done() and task.result() for task in tasks)

    def _forget_finished(self) -> None:
        for task in [task for task in self._in_flight if task.done()]:
            del self._in_flight[task]
            task.result()  # Raises if it ended in a bug.

    async def _run(self, steps: actions.Steps) -> bool:
        # If one of the steps is still backing off from a failure, none is begun.
        if any(time.monotonic() < self._failures.get(action.target, _Failure()).retry_at for action in steps):
            return False
        versions: dict[Ref, str] = {}
        async with self._turns:
            if not await self._may_park(steps):
                return False
            # Holds do not depend on each other, and each takes several writes.
            adding = list(itertools.takewhile(lambda a: isinstance(a, actions.AddHold | actions.AdmitHold), steps))
            for together in (adding, *([action] for action in steps[len(adding) :])):
                if not all(await asyncio.gather(*(self._try(action, versions) for action in together))):
                    return False
        return True

    async def _may_park(self, steps: actions.Steps) -> bool:
        """Tries each borrower's writes as a dry run, so that a refusal of the last does not waste the first."""
        now, parked = time.time(), {self._workload_stopped_by(a): a for a in steps if _parks(a)}
        marks = {self._workload_stopped_by(a): a for a in steps if isinstance(a, actions.MarkPod)}
        trials = (*parked.values(), *(mark for uid, mark in marks.items() if uid in parked))
        tried = [(action, write) for action in trials for write in writes.of(action, now)]
        return all(await asyncio.gather(*itertools.starmap(self._dry_run, tried)))

    async def _dry_run(self, action: actions.Action, write: Write) -> bool:
        try:
            await self._request(write, dryRun="All")
        except ApiError as error:
            self._failed(action, error)
            return False
        return True

    def _workload_stopped_by(self, action: actions.Action) -> str:
        """Its UID, if the action parks a Workload or marks one's pod."""
        if isinstance(action, actions.MarkPod):
            return self._cache.workload_of(action.pod)
        return action.target.uid if _parks(action) else ""

    async def _try(self, action: actions.Action, versions: dict[Ref, str]) -> bool:
        """`versions` has those that earlier writes of the same steps left, which the planner could not know."""
        if action.disrupts and self._is_paused():
            return False
        if isinstance(action, actions.Advance | actions.Evict | actions.Wake) and action.target in versions:
            workload = dataclasses.replace(action.workload, version=versions[action.target])
            action = dataclasses.replace(action, workload=workload)
        try:
            if reply := await self._do(action):
                versions[action.target] = decode.metadata(reply).resource_version
        except ApiError as error:
            self._failed(action, error)
            return isinstance(action, actions.Wake) and error.status == 403
        self._failures.pop(action.target, None)
        log.info("wrote", action=type(action).__name__, object=str(action.target))
        self._metrics.applied(action)
        for notice in action.notices:
            self._events.post(notice)
        return True

    def _failed(self, action: actions.Action, error: ApiError) -> None:
        count = self._failures.get(action.target, _Failure()).in_a_row
        # A conflict only means that our copy was old, and the watch is about to bring the new one.
        stale = error.status in (404, 409) and count < 5
        pause = 0 if stale else min(0.1 * 2**count, MAX_RETRY_SECONDS)
        # Tenants read this, and the object may be another tenant's.
        why = printable(str(error).replace(action.target.name, action.target.uid or action.target.name), 300)
        is_lasting = error.status in statuses.REFUSED or (count >= 3 and error.status >= 500)
        blocks = self._waiting_for(action) if is_lasting else ""
        retry_at = time.monotonic() + max(pause, error.retry_after)
        self._failures[action.target] = _Failure(count + 1, retry_at, blocks, why)
        self._metrics.writes.labels("conflict" if stale else "failed").inc()
        if refused := error.status in statuses.REFUSED and self._workload_stopped_by(action):
            self._cache.refusals.add(refused, why, time.monotonic())
        if not stale:
            log.warning("write failed; will try again", action=type(action).__name__, cause=str(error))
            if refused or (count >= 3 and error.status):
                about = action.queue.ref if isinstance(action, actions.AddHold) else action.target
                self._events.post(Notice(about, "WriteFailed", str(error), type(action).__name__))

    async def _do(self, action: actions.Action) -> bytes | None:
        match action:
            case actions.SaveState():
                await self._save(action)
            case actions.AddHold():
                await self._add_hold(action)
            case actions.Delete() | actions.AbandonPod():
                with statuses.ignoring(404):
                    await self._send_all(action)
                if isinstance(action, actions.Delete) and (mirror := self._cache.mirrors.get(action.target.group_kind)):
                    mirror.deleted(action.target.uid)
            case actions.DeletePod() | actions.EvictPod():
                await self._remove(action)
            case _ if guarded := node_writes.BY_ACTION.get(type(action)):
                await self._patch_node(action, guarded)
            case actions.Verify():
                await self._verify(action)
            case _:
                return await self._send_all(action)
        return None

    async def _remove(self, action: actions.EvictPod | actions.DeletePod) -> None:
        try:
            await self._send_all(action)
        except ApiError:
            # A pod that goes on running must count when it finishes.
            if action.pod.is_of_job:
                with contextlib.suppress(ApiError):
                    await self._request(writes.tracking(action.target, is_tracked=True))
            raise

    async def _send_all(self, action: actions.Action) -> bytes:
        """Returns the reply to the action's last request."""
        return [await self._send(write) for write in writes.of(action, time.time())][-1]

    async def _send(self, write: Write) -> bytes:
        reply = await self._request(write)
        # The reply to a deletion or an eviction is not the object.
        if write.method != "DELETE" and write.subresource != "/eviction":
            self._cache.mirrors[write.about.group_kind].wrote(reply)
        return reply

    async def _request(self, write: Write, **query: str) -> bytes:
        content_type = write.content_type if write.method == "PATCH" else JSON
        query |= {"force": "true"} if content_type == APPLY else {}
        query |= {"fieldManager": write.manager} if write.manager else {}
        return await self._kube.request(write.method, write.path, write.body, content_type=content_type, query=query)

    async def _patch_node(self, action: Any, guarded: node_writes.Guarded) -> None:
        raw = await self._kube.request("GET", f"/api/v1/nodes/{action.node.name}")
        if guarded.depends_on(decode.node(raw)) != guarded.depends_on(action.node):
            raise ApiError(409, "the Node has changed since this plan was made")
        await self._send(Write("PATCH", action.target, guarded.patch(action, json.loads(raw))))

    async def _verify(self, action: actions.Verify) -> None:
        source = await self._kube.get(f"{collection_path('v1', 'PodTemplate', names.NAMESPACE)}/{names.VERIFICATION}")
        create = Write("POST", action.target, verification.job(action, source["template"]))
        with statuses.ignoring(409):
            await self._kube.request(create.method, create.path, create.body)

    async def _save(self, action: actions.SaveState) -> None:
        """It succeeds only if the state is still as the planner saw it."""
        target, data = action.target, {STATE_KEY: stored.write(action.state)}
        if not self._cache.state.items:
            await self._send(Write("POST", target, {"metadata": {"name": target.name}, "data": data}))
        elif action.before in self._cache.state.items.values():
            metadata = {"resourceVersion": self._cache.state_version}
            await self._send(Write("PATCH", target, {"metadata": metadata, "data": data}))
        else:
            raise ApiError(409, "the state has changed since this plan was made")

    async def _add_hold(self, action: actions.AddHold) -> None:
        *queues, create = writes.of(action, time.time())
        for write in queues:
            there = (found.ref for found in self._cache.mirrors[write.about.group_kind].items.values())
            if all((ref.namespace, ref.name) != (write.about.namespace, write.about.name) for ref in there):
                await self._send(write)
        made = scheduler_list.kinds()[action.target.group_kind].decode(await self._send(create))
        await self._do(actions.AdmitHold(made, action.queue))
        if not action.hold.earmark_for:
            message = f"Holds {action.hold} in {action.queue.name}: {action.why}"
            self._events.post(Notice(made.ref, "Held", message, warning=False))
