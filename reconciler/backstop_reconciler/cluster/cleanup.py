"""Removes all that we wrote. Jobs are reactivated first, in case the run stops half-way."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import datetime

from backstop_core import cordons, names, pause, repair_labels
from backstop_core.api import STRATEGIC, Json, collection_path
from backstop_core.conditions import is_foreign, managers_of
from backstop_core.errors import BackstopError
from backstop_core.faults import DRILL
from backstop_core.kube import Kube
from backstop_core.mirror import pages
from backstop_core.text import listed
from backstop_reconciler.cluster import election, statuses
from backstop_reconciler.cluster.cache import CONFIGMAPS, KUEUE_PATH
from backstop_reconciler.model import decode, dra, stored
from backstop_reconciler.model.job_kinds import kind_of
from backstop_reconciler.model.kubernetes import Node
from backstop_reconciler.model.queueing import KUEUE_GROUP, Workload
from backstop_reconciler.planning import scheduler_list

SERVICES = "app.kubernetes.io/name=gpu-backstop,app.kubernetes.io/component in (agent,reconciler)"
NODE_ANNOTATIONS = (
    names.HEALTH_ANNOTATION,
    names.DRILL_ANNOTATION,
    names.FENCE_ANNOTATION,
    names.REPORTED_ANNOTATION,
    names.REPAIR_ANNOTATION,
    names.CORDON_ANNOTATION,
    names.MAINTENANCE_ANNOTATION,
    names.MAINTAINING_ANNOTATION,
)
WORKLOAD_ANNOTATIONS = (names.RECOVERY_ANNOTATION, names.UNFIT_ANNOTATION)
OURS = f"{KUEUE_PATH}/namespaces/{names.NAMESPACE}"
ATTEMPTS = 8
AT_ONCE = 16
KUEUE_SECONDS = 10
PODS_SECONDS = 90
"""With the wait for the services, this stays within Helm's five minutes for a hook."""


class Cleanup:
    def __init__(self, kube: Kube, say: Callable[[str], None], dry_run: bool) -> None:
        self._kube, self._say, self._dry_run = kube, say, dry_run
        self._turns = asyncio.Semaphore(AT_ONCE)
        self._patient_until, self._was_paused = 0.0, False

    async def wait_for_services(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while running := await self._running():
            if time.monotonic() >= deadline:
                raise BackstopError(f"stop both services first, or they will undo this: {listed(running)} still run")
            await asyncio.sleep(0.5)

    async def _running(self) -> list[str]:
        found = []
        async for pod in self._each(f"/api/v1/namespaces/{names.NAMESPACE}/pods", labelSelector=SERVICES):
            # A pod on a dead node stays Terminating for ever.
            deadline = datetime.fromisoformat(pod["metadata"].get("deletionTimestamp", "9999-01-01T00:00:00Z"))
            if pod["status"].get("phase") == "Running" and deadline.timestamp() >= time.time():
                found.append(f"pod {pod['metadata']['name']}")
        async for lease in self._each(election.LEASES, fieldSelector=f"metadata.name={names.RECONCILER}"):
            if leader := election.holder(lease, time.time()):
                found.append(f"reconciler {leader}")
        return found

    async def run(self) -> None:
        self._patient_until = time.monotonic() + PODS_SECONDS
        async for item in self._each(CONFIGMAPS, fieldSelector=f"metadata.name={pause.REF.name}"):
            self._was_paused = pause.decode(json.dumps(item).encode()).is_on
        await self._revise_all(f"{KUEUE_PATH}/workloads", self._restore_workload)
        # Before the fences lift, or a user's job could land beside a test.
        await self._delete_all(collection_path("batch/v1", "Job", names.NAMESPACE), "Job", names.VERIFY_LABEL)
        await self._delete(f"{collection_path('v1', 'Pod', names.NAMESPACE)}/{names.PROBE_POD}")
        await self._revise_all("/api/v1/nodes", self._restore_node)
        await self._delete_all(f"{OURS}/workloads", "hold")
        for api_version in dra.RULE_APIS:
            await self._delete_all(collection_path(api_version, dra.RULE), dra.RULE, names.DEVICE_FENCE_LABEL)
        # Kueue wakes those who wait for a hold's quota only while the hold's LocalQueue is there.
        await self._until_none(f"{OURS}/localqueues", lambda queue: queue.get("status", {}).get("reservingWorkloads"))
        await self._delete_all(f"{OURS}/localqueues", "LocalQueue")
        await self._delete_all(f"{KUEUE_PATH}/clusterqueues", "ClusterQueue")
        await self._until_none(f"{KUEUE_PATH}/clusterqueues", lambda queue: True)
        await self._delete(f"{CONFIGMAPS}/{stored.STATE_CONFIGMAP}")
        await self._delete(f"{CONFIGMAPS}/{pause.REF.name}")
        async for check in self._each(f"{KUEUE_PATH}/admissionchecks"):
            if check["spec"].get("controllerName") == names.NODE_FIT:
                name = check["metadata"]["name"]
                self._say(f"Warning: no one answers AdmissionCheck {name} now. Take it out of your ClusterQueues")

    async def _each(self, path: str, **query: str) -> AsyncIterator[Json]:
        """A kind that is not served has no objects."""
        with statuses.ignoring(404):
            async for page in pages(self._kube, path, query):
                for raw in page.items or ():
                    yield json.loads(bytes(raw))

    async def _revise_all(self, path: str, revise: Callable[[str, Json], Awaitable[None]]) -> None:
        async def one(item: Json) -> None:
            meta = item["metadata"]
            root, _, plural = path.rpartition("/")
            place = f"{root}/namespaces/{meta['namespace']}" if meta.get("namespace") else root
            place = f"{place}/{plural}/{meta['name']}"
            try:
                with statuses.ignoring(404):
                    for attempt in range(ATTEMPTS - 1):
                        with statuses.ignoring(409):
                            return await revise(place, await self._kube.get(place) if attempt else item)
                    await revise(place, await self._kube.get(place))
            finally:
                self._turns.release()

        async with asyncio.TaskGroup() as tasks:
            async for item in self._each(path):
                await self._turns.acquire()
                tasks.create_task(one(item))

    async def _patch(self, path: str, item: Json, annotations: tuple[str, ...], spec: Json) -> None:
        meta = {"resourceVersion": item["metadata"]["resourceVersion"], "annotations": dict.fromkeys(annotations)}
        if not self._dry_run:
            await self._kube.patch(path, {"metadata": meta, **({"spec": spec} if spec else {})})

    async def _restore_workload(self, path: str, item: Json) -> None:
        if _annotated(item, WORKLOAD_ANNOTATIONS):
            workload: Workload = scheduler_list.kinds()[KUEUE_GROUP, "Workload"].decode(json.dumps(item).encode())
            # Even if our annotation is damaged, the API server's record of who set the field still shows that we did.
            damaged = names.RECOVERY_ANNOTATION in item["metadata"]["annotations"] and not workload.recovery
            ours = workload.deactivated_by_us or (damaged and not (workload.active or workload.deactivated_by_others))
            if ours and not self._dry_run:
                await self._await_killed_pods(workload)
            await self._patch(path, item, WORKLOAD_ANNOTATIONS, {"active": True} if ours else {})
            if ours:
                self._say(f"Reactivate Workload {workload.ref}")

    async def _await_killed_pods(self, workload: Workload) -> None:
        """Kubeflow fails a job that resumes while one of its killed pods still exists."""
        for owner in (owner for owner in workload.owners if kind_of(owner).judges_stopped_pods):
            path, selector = (
                f"/api/v1/namespaces/{owner.namespace}/pods",
                f"training.kubeflow.org/job-name={owner.name}",
            )
            while [pod async for pod in self._each(path, labelSelector=selector)]:
                if time.monotonic() >= self._patient_until:
                    self._say(f"Warning: {owner.kind} {owner} still has old pods, and may fail as it resumes")
                    break
                await asyncio.sleep(0.5)

    async def _restore_node(self, path: str, item: Json) -> None:
        node = decode.node(json.dumps(item).encode())
        if (labels := _labels_as_they_were(node)) and not self._dry_run:
            meta = {"resourceVersion": item["metadata"]["resourceVersion"], "labels": labels}
            item = json.loads(await self._kube.patch(path, {"metadata": meta}))
        taints = item["spec"].get("taints", [])
        others = [taint for taint in taints if taint["key"] != names.TAINT]
        spec: Json = {"taints": others} if others != taints else {}
        spec |= cordons.uncordoning(node.cordon, managers_of(item))
        why = "" if node.cordoned else _why_unfit(node)
        if why and not _is_ours_to_close(node, self._was_paused):
            self._say(f"Warning: node {node.name} was never fenced, so it stays schedulable. {why}")
            why = ""
        if why:
            spec["unschedulable"] = True
        if spec or _annotated(item, NODE_ANNOTATIONS):
            await self._patch(path, item, NODE_ANNOTATIONS, spec)
        if why:
            self._say(f"Cordon node {item['metadata']['name']}. Uncordon it once it is repaired. {why}")
        if others != taints:
            self._say(f"Untaint node {item['metadata']['name']}")
        if node.maintenance and node.maintenance.has_cordon:
            self._say(f"Warning: node {node.name} is in maintenance, so it stays cordoned. Uncordon it afterwards")
        await self._remove_conditions(path, item)

    async def _remove_conditions(self, path: str, item: Json) -> None:
        managers = managers_of(item)
        ours = [
            {"type": c["type"], "$patch": "delete"}
            for c in item["status"].get("conditions", ())
            if not is_foreign(c["type"], c.get("reason", ""), managers)
        ]
        if ours and not self._dry_run:
            await self._kube.patch(f"{path}/status", {"status": {"conditions": ours}}, STRATEGIC)

    async def _delete_all(self, path: str, kind: str, label: str = names.HOLD_LABEL) -> None:
        async for item in self._each(path, labelSelector=label):
            await self._delete(f"{path}/{item['metadata']['name']}")
            self._say(f"Delete {kind} {item['metadata']['name']}")

    async def _delete(self, path: str) -> None:
        with statuses.ignoring(404):
            if not self._dry_run:
                await self._kube.request("DELETE", path, {"propagationPolicy": "Background"})

    async def _until_none(self, path: str, lingers: Callable[[Json], object]) -> None:
        """Kueue may be gone too, so this gives up."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0 if self._dry_run else KUEUE_SECONDS):
                while [item async for item in self._each(path, labelSelector=names.HOLD_LABEL) if lingers(item)]:
                    await asyncio.sleep(0.1)


def _labels_as_they_were(node: Node) -> dict[str, str | None]:
    ours: dict[str, str | None] = {names.FENCED_LABEL: None} if names.FENCED_LABEL in node.labels else {}
    return ours | repair_labels.clients_back(node.labels) | repair_labels.for_cloud(node.labels, node.repair, None)


def _is_ours_to_close(node: Node, was_paused: bool) -> bool:
    """In observe mode, and on an ignored node, we were told to change nothing in scheduling."""
    return node.fenced or (not node.ignored and (was_paused or bool(node.record and node.record.withheld)))


def _why_unfit(node: Node) -> str:
    """Why the node must take no work once we have gone. A drill has broken nothing."""
    grave = [fault for fault in node.faults if fault.wants_fence]
    if real := [fault for fault in grave if fault.reason != DRILL]:
        return f"{real[0].device}: {real[0].message}"
    if node.repair and node.repair.keeps_fence:
        return f"Its repair is not finished: {node.repair.why}"
    return "" if grave or not node.fenced else "It is fenced, and its record does not say why"


def _annotated(item: Json, keys: tuple[str, ...]) -> bool:
    return not item["metadata"].get("annotations", {}).keys().isdisjoint(keys)
