"""The one writer. Every write is safe to repeat, and its reply goes straight into the cache."""

import asyncio
import contextlib
import itertools
import time
from typing import Any, assert_never

import structlog

from backstop_core import names
from backstop_core.events import EventWriter
from backstop_core.kube import APPLY, STRATEGIC, ApiError, Json, Kube
from backstop_core.mirror import Mirror
from backstop_core.notices import Notice, Ref
from backstop_core.text import printable, timestamp
from backstop_reconciler.cluster.cache import CONFIGMAPS, KUEUE_PATH, Cache
from backstop_reconciler.metrics import ReconcilerMetrics
from backstop_reconciler.model import Pod, Queue, Workload, actions, stored
from backstop_reconciler.model.actions import Action, Plan, Steps
from backstop_reconciler.schedulers.kueue import checks, decode
from backstop_reconciler.schedulers.kueue.holds import objects as holds

VERDICT_SECONDS = 0.25
"""How long a new hold waits for Kueue's "pending", which would undo an admission written before it."""
CONCURRENCY = 16
MAX_RETRY_SECONDS = 30

log = structlog.get_logger()


def _path(ref: Ref) -> str:
    namespace = f"/namespaces/{ref.namespace}" if ref.namespace else ""
    return f"{KUEUE_PATH}{namespace}/{ref.kind.lower()}s/{ref.name}"


def _pod_path(pod: Pod) -> str:
    return f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}"


def _target(action: Action) -> Ref:
    match action:
        case actions.SaveState():
            return Ref("v1", "ConfigMap", names.NAMESPACE, stored.STATE_CONFIGMAP, "")
        case actions.AddHold():
            return action.queue.ref
        case actions.Delete() | actions.ActivateCheck():
            return action.ref
        case actions.MarkPod(pod) | actions.TagPod(pod) | actions.DeletePod(pod):
            return Ref("v1", "Pod", pod.namespace, pod.name, pod.uid)
    return action.workload.ref


class Applier:
    def __init__(self, kube: Kube, cache: Cache, events: EventWriter, metrics: ReconcilerMetrics) -> None:
        self._kube, self._cache, self._events, self._metrics = kube, cache, events, metrics
        self._turns = asyncio.Semaphore(CONCURRENCY)
        self._failures: dict[Ref, tuple[int, float]] = {}
        """By target: failures in a row, and when to try again."""

    async def apply(self, plan: Plan) -> None:
        targets = {_target(action) for action in plan.actions}
        self._failures = {ref: entry for ref, entry in self._failures.items() if ref in targets}
        await asyncio.gather(self._hold_then(plan), *map(self._run, plan.steps))
        for notice in plan.notices:
            self._events.post(notice)

    async def _hold_then(self, plan: Plan) -> None:
        # Holds take a while. A node that is repaired meanwhile calls for a new plan, not for this one's evictions.
        lifted = self._cache.fences_lifted
        if all(await asyncio.gather(*map(self._run, plan.holds))) and lifted == self._cache.fences_lifted:
            await asyncio.gather(*map(self._run, plan.after_holds))

    async def _run(self, steps: Steps) -> bool:
        # Steps that are bound to stop half-way are not begun.
        if any(time.monotonic() < self._failures.get(_target(action), (0, 0))[1] for action in steps):
            return False
        async with self._turns:
            # Holds do not depend on each other, and each must wait for Kueue.
            adding = list(itertools.takewhile(lambda a: isinstance(a, actions.AddHold | actions.AdmitHold), steps))
            for together in (adding, *([action] for action in steps[len(adding) :])):
                if not all(await asyncio.gather(*map(self._try, together))):
                    return False
        return True

    async def _try(self, action: Action) -> bool:
        try:
            await self._do(action)
        except ApiError as error:
            self._failed(action, error)
            return False
        return True

    def _failed(self, action: Action, error: ApiError) -> None:
        target = _target(action)
        count = self._failures.get(target, (0, 0))[0]
        # A conflict only means that our copy was old, and the watch is about to say so.
        stale = error.status in (404, 409) and count < 5
        self._failures[target] = (
            count + 1,
            time.monotonic() + (0 if stale else min(0.1 * 2**count, MAX_RETRY_SECONDS)),
        )
        self._metrics.writes.labels("conflict" if stale else "failed").inc()
        if not stale:
            log.warning("write failed; will try again", action=type(action).__name__, cause=str(error))
            if count >= 3 and error.status:
                self._events.post(Notice(target, "WriteFailed", str(error), type(action).__name__))

    async def _do(self, action: Action) -> None:
        match action:
            case actions.SaveState(state):
                await self._save(state)
            case actions.AddHold():
                await self._add_hold(action)
            case actions.AdmitHold(workload, queue):
                await self._admit(workload, queue)
            case actions.ShrinkHold(workload, to):
                assert workload.hold
                await self._patch(workload, "/status", {"status": holds.shrunk(workload.hold, to)})
            case actions.Delete(ref):
                await self._delete(ref)
            case actions.MarkPod():
                await self._mark(action)
            case actions.TagPod(pod, key):
                # The status subresource takes annotations, which spares us the right to patch a pod's spec.
                body = {"metadata": {"uid": pod.uid, "annotations": {key: "true"}}}
                self._cache.pods.wrote(await self._kube.patch(f"{_pod_path(pod)}/status", body))
            case actions.DeletePod(pod):
                self._cache.pods.wrote(
                    await self._kube.request("DELETE", _pod_path(pod), {"preconditions": {"uid": pod.uid}})
                )
            case actions.Advance(workload, recovery, active):
                await self._annotate(workload, names.RECOVERY_ANNOTATION, recovery, active)
            case actions.SetUnfit(workload, unfit, active):
                await self._annotate(workload, names.UNFIT_ANNOTATION, unfit, active)
            case actions.Answer():
                await self._answer(action)
            case actions.ActivateCheck(ref):
                self._cache.checks.wrote(await self._kube.patch(f"{_path(ref)}/status", checks.active(time.time())))
            case _:
                assert_never(action)
        log.info("wrote", action=type(action).__name__, object=str(_target(action)))
        self._metrics.applied(action)
        for notice in getattr(action, "notices", ()):
            self._events.post(notice)

    async def _annotate(
        self, workload: Workload, key: str, value: stored.Recovery | stored.Unfit, active: bool | None
    ) -> None:
        spec = {} if active is None else {"spec": {"active": active}}
        await self._patch(workload, "", {"metadata": {"annotations": {key: stored.encode(value)}}, **spec})

    async def _answer(self, action: actions.Answer) -> None:
        # A merge patch would replace the list, and with it other controllers' answers.
        path, body = f"{_path(action.workload.ref)}/status", checks.answer(action, time.time())
        self._cache.workloads.wrote(
            await self._kube.request("PATCH", path, body, content_type=APPLY, query={"force": "true"})
        )

    async def _patch(self, workload: Workload, part: str, body: Json) -> None:
        """Only if the Workload is still as the planner saw it."""
        metadata = {**body.get("metadata", {}), "resourceVersion": workload.version}
        self._cache.workloads.wrote(await self._kube.patch(_path(workload.ref) + part, {**body, "metadata": metadata}))

    async def _create(self, mirror: Mirror[Any], path: str, body: Json) -> bytes:
        reply = await self._kube.request("POST", path, body)
        mirror.wrote(reply)
        return reply

    async def _save(self, state: stored.State) -> None:
        body: Json = {"metadata": {"name": stored.STATE_CONFIGMAP}, "data": {stored.STATE_KEY: stored.encode(state)}}
        if self._cache.state.items:
            self._cache.state.wrote(await self._kube.patch(f"{CONFIGMAPS}/{stored.STATE_CONFIGMAP}", body))
        else:
            await self._create(self._cache.state, CONFIGMAPS, body)

    async def _add_hold(self, action: actions.AddHold) -> None:
        cache, queue, ours = self._cache, action.queue, f"{KUEUE_PATH}/namespaces/{names.NAMESPACE}"
        if queue.ours and all(found.name != queue.name for found in cache.queues.items.values()):
            await self._create(cache.queues, f"{KUEUE_PATH}/clusterqueues", holds.cluster_queue(queue))
        locals_ = (found.ref for found in cache.local_queues.items.values())
        if all((ref.namespace, ref.name) != (names.NAMESPACE, holds.local_name(queue.name)) for ref in locals_):
            await self._create(cache.local_queues, f"{ours}/localqueues", holds.local_queue(queue.name))
        made = decode.workload(
            await self._create(cache.workloads, f"{ours}/workloads", holds.workload(action.name, action.hold))
        )
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(VERDICT_SECONDS):
                while not cache.workloads.items.get(made.uid, made).considered:
                    await asyncio.sleep(0.005)
        await self._admit(made, queue)
        if not action.hold.earmark_for:
            self._events.post(
                Notice(made.ref, "Held", f"Holds {action.hold} in {queue.name}: {action.why}", warning=False)
            )

    async def _admit(self, workload: Workload, queue: Queue) -> None:
        assert workload.hold
        # Kueue may write meanwhile, which is no reason to fail, so only the UID must match.
        body = {"metadata": {"uid": workload.uid}, "status": holds.admission(workload.hold, queue, time.time())}
        self._cache.workloads.wrote(await self._kube.patch(f"{_path(workload.ref)}/status", body))

    async def _delete(self, ref: Ref) -> None:
        try:
            await self._kube.request("DELETE", _path(ref), {"preconditions": {"uid": ref.uid}})
        except ApiError as error:
            if error.status != 404:
                raise
        cache = self._cache
        for mirror in (cache.workloads, cache.local_queues, cache.queues):
            mirror.deleted(ref.uid)

    async def _mark(self, action: actions.MarkPod) -> None:
        pod = action.pod
        condition = {
            "type": "DisruptionTarget",
            "status": "True",
            "reason": "EvictionByGpuBackstop",
            "message": printable(action.why),
            "lastTransitionTime": timestamp(time.time()),
        }
        body = {"metadata": {"uid": pod.uid}, "status": {"conditions": [condition]}}
        self._cache.pods.wrote(await self._kube.patch(f"{_pod_path(pod)}/status", body, STRATEGIC))
