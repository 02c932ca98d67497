"""Asks kube-scheduler whether it has seen our fences, with a pod that may go only to the fenced nodes."""

import asyncio
import contextlib
import json
from collections.abc import Callable, Collection

import structlog

from backstop_core import names
from backstop_core.api import Json
from backstop_core.events import EventWriter
from backstop_core.kube import ApiError, Kube
from backstop_core.service import wait_for_event
from backstop_reconciler.cluster.cache import Cache
from backstop_reconciler.model.actions import Probe
from backstop_reconciler.model.kubernetes import Node, Pod

PODS = f"/api/v1/namespaces/{names.NAMESPACE}/pods"
ANSWER_SECONDS = 1
PAUSE_SECONDS = 0.5

log = structlog.get_logger()


def probe_pod(nodes: Collection[Node]) -> Json:
    """Only our fence can keep it off these nodes. It passes the strictest Pod Security Standard."""
    terms = [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node.name]}]} for node in nodes]
    keys = sorted({taint.key for node in nodes if not node.has_only_cordon for taint in node.taints} - {names.TAINT})
    confined = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    return {
        "metadata": {"name": names.PROBE_POD},
        "spec": {
            "affinity": {
                "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
            },
            "tolerations": [{"key": key, "operator": "Exists"} for key in keys],
            "automountServiceAccountToken": False,
            "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [{"name": "probe", "image": "gpu-backstop.invalid/probe", "securityContext": confined}],
        },
    }


class SchedulerProbe:
    def __init__(self, kube: Kube, cache: Cache, events: EventWriter, wake: Callable[[], None]) -> None:
        self._kube, self._cache, self._events, self._wake = kube, cache, events, wake
        self._asked = asyncio.Event()
        self._wanted: Probe | None = None

    def ask(self, probe: Probe | None) -> None:
        self._wanted = probe
        if probe:
            self._asked.set()

    async def run(self) -> None:
        # An earlier leader may have died before it deleted its pod.
        await self._delete()
        while True:
            await wait_for_event(self._asked, None)
            probe, self._wanted = self._wanted, None
            if probe and not await self._settle(probe):
                for notice in probe.notices:
                    self._events.post(notice)
                await asyncio.sleep(PAUSE_SECONDS)

    async def _settle(self, probe: Probe) -> bool:
        """Returns whether the doubt is over."""
        doubts, answer = self._cache.fence_doubts, None
        try:
            made = json.loads(await self._kube.request("POST", PODS, probe_pod(probe.nodes)))
            answer = await self._answer(made["metadata"]["uid"])
        except ApiError as error:
            log.warning("cannot probe the scheduler", cause=str(error))
            await asyncio.sleep(error.retry_after if doubts.is_certain else 0)
        doubts.is_certain |= bool(answer and answer.node)
        if seen := bool(answer and not answer.node):
            for node in probe.nodes:
                doubts.doubt(node.name, False)
        elif not doubts.is_certain:
            # A recent start of ours is too weak a reason to keep a job waiting.
            doubts.give_up()
        self._wanted = None
        self._wake()
        await self._delete()
        return seen or not doubts.is_certain

    async def _answer(self, uid: str) -> Pod | None:
        """The pod, once the scheduler has bound or refused it."""
        pods: dict[str, Pod] = self._cache.pods.items
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(ANSWER_SECONDS):
                while not ((pod := pods.get(uid)) and (pod.node or pod.unschedulable_since is not None)):
                    await asyncio.sleep(0.005)
                return pod
        return None

    async def _delete(self) -> None:
        with contextlib.suppress(ApiError):
            await self._kube.request("DELETE", f"{PODS}/{names.PROBE_POD}", {"gracePeriodSeconds": 0})
