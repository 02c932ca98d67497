"""A stand-in for the kubelet of one node, with its device plugin or DRA driver. Most of its pods run nothing."""

import asyncio
import collections
import json
import time
from collections.abc import Collection, Coroutine, Mapping, Sequence
from typing import Any

from backstop_core import quantity
from backstop_core.api import STRATEGIC, Json
from backstop_core.kube import ApiError, Kube
from backstop_core.text import timestamp
from backstop_proto import podresources_pb2 as pb
from backstop_sandbox import manifests, pod_resources
from backstop_sandbox.device_plugin import DevicePlugin
from backstop_sandbox.dra import Driver
from backstop_sandbox.hardware import Hardware
from backstop_sandbox.programs import RUNS, Programs

GPU = "nvidia.com/gpu"
RDMA = "rdma/ib"
MACHINE = {"cpu": "64", "memory": "512Gi", "pods": "110", "ephemeral-storage": "1Ti"}
KILLED = 137
EXIT_ON_SIGTERM = "sandbox.gpu-backstop/exit-on-sigterm"
"""A pod with this annotation ends as soon as it is told to, with the annotation's value as its exit code."""
STATUS_SECONDS = 0.3
"""How soon a status that someone else changed is written back. A real kubelet takes up to 10 s."""


def pod_path(pod: Json) -> str:
    return manifests.path("v1", "Pod", pod["metadata"]["namespace"], pod["metadata"]["name"])


class Kubelet:
    def __init__(
        self, kube: Kube, name: str, hardware: Hardware, dra: bool = False, programs: Programs | None = None
    ) -> None:
        self._kube, self.name, self.hardware = kube, name, hardware
        self.devices = {**({} if dra else {GPU: hardware.uuids}), RDMA: [str(slot) for slot in range(64)]}
        self._driver = Driver(kube, name, hardware) if dra else None
        self.plugin = DevicePlugin(hardware)
        self.extra_resources: dict[str, str] = {}
        self.ready = True
        self._publishing = asyncio.Lock()
        self.is_dead = False
        self.refuses_gpus = False
        """Its device plugin offers every GPU, and fails to allocate any."""
        self.unkillable: dict[str, list[str]] = {}
        """By UID: the GPUs of each pod that is stuck in the driver. It keeps them even once its Pod is deleted."""
        self._unstuck = asyncio.Event()
        self.running: dict[str, tuple[Json, dict[str, list[str]]]] = {}
        """Each running pod and its devices, by UID."""
        self.refused: list[Json] = []
        """Pods that were bound as a device failed, and found it withdrawn."""
        self._programs, self._exits = programs, dict[str, asyncio.Task[int]]()
        self._started: set[str] = set()
        self._stopping: set[str] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    def offered(self) -> dict[str, list[str]]:
        withdrawn = self.plugin.unhealthy()
        return {name: [id_ for id_ in ids if id_ not in withdrawn] for name, ids in self.devices.items()}

    def pod_resources(self) -> list[pb.PodResources]:
        return [
            pb.PodResources(
                name=pod["metadata"]["name"],
                namespace=pod["metadata"]["namespace"],
                containers=[self._container(pod, held)],
            )
            for pod, held in self.running.values()
        ]

    def _container(self, pod: Json, held: dict[str, list[str]]) -> pb.ContainerResources:
        from_plugins = pod_resources.devices({name: ids for name, ids in held.items() if name in self.devices})
        # A kubelet need not list the claim that the scheduler made for an extended resource.
        is_listed = GPU in held and "resourceClaims" in pod["spec"]
        claimed = self._driver.reported(held[GPU]) if self._driver and is_listed else []
        return pb.ContainerResources(devices=from_plugins, dynamic_resources=claimed)

    def gpus_in_use(self) -> set[str]:
        return set[str]().union(*(held.get(GPU, ()) for _, held in self.running.values()), *self.unkillable.values())

    def show_load(self) -> None:
        self.hardware.run_pods({uid: held.get(GPU, ()) for uid, (_, held) in self.running.items()})

    def wedge(self, uuids: Collection[str]) -> None:
        """The pods on these GPUs no longer end when they are killed."""
        self._unstuck.clear()
        for uid, (_, held) in self.running.items():
            if not set(uuids).isdisjoint(held.get(GPU, ())):
                self.unkillable[uid] = held[GPU]

    def hang(self, uuids: Collection[str]) -> None:
        """The workers of the pods on these GPUs stop where they are."""
        for uid, (_, held) in self.running.items():
            if self._programs and not set(uuids).isdisjoint(held.get(GPU, ())):
                self._programs.freeze_workers(uid)

    def unwedge(self) -> None:
        self.unkillable.clear()
        self._unstuck.set()

    async def die(self) -> None:
        """It writes nothing more, so its pods keep the status that they had."""
        self.is_dead = True
        for uid in self.running:
            if self._programs:
                self._programs.freeze(uid)
        await self.close()
        self._stopping.clear()

    async def register(self, more_labels: Mapping[str, str]) -> None:
        labels = {"pool": "gpu", "kubernetes.io/hostname": self.name, "kubernetes.io/os": "linux", **more_labels}
        node = {"metadata": {"name": self.name, "labels": labels}, "status": self._status()}
        made = json.loads(await self._kube.request("POST", "/api/v1/nodes", node))
        if self._driver:
            await self._driver.publish(made["metadata"]["uid"])
        await self.renew_lease()

    async def publish(self) -> None:
        # Of two writes at once, the older status could arrive last and stay.
        async with self._publishing:
            if not self.is_dead:
                await self._kube.patch(f"/api/v1/nodes/{self.name}/status", {"status": self._status()}, STRATEGIC)

    def _status(self) -> Json:
        def counts(devices: dict[str, list[str]]) -> dict[str, str]:
            return {**MACHINE, **self.extra_resources, **{name: str(len(ids)) for name, ids in devices.items()}}

        ready = {"type": "Ready", "status": str(self.ready), "lastHeartbeatTime": timestamp(time.time())}
        known = {**self.devices, GPU: []} if self.plugin.is_forgotten else self.devices
        amounts = {"capacity": counts(known), "allocatable": counts(self.offered())}
        return {**amounts, "conditions": [ready], "nodeInfo": {"bootID": self.hardware.boot_id}}

    async def heartbeat(self) -> None:
        """The node controller marks a node and its pods unready when it misses the lease. A kubelet undoes that."""
        if self.is_dead:
            return
        await self.renew_lease()
        if self.plugin.is_forgotten:
            await self.publish()
        conditions = (await self._kube.get(f"/api/v1/nodes/{self.name}"))["status"]["conditions"]
        if any(found["type"] == "Ready" and found["status"] != str(self.ready) for found in conditions):
            await self.publish()
            if not self.ready:
                return
            for pod, _ in self.running.values():
                self._spawn(self._set_status(pod, {"conditions": _conditions(ready=True)}))

    async def renew_lease(self) -> None:
        now = timestamp(time.time()).replace("Z", ".000000Z")
        lease = {
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {"name": self.name, "namespace": "kube-node-lease"},
            "spec": {"holderIdentity": self.name, "leaseDurationSeconds": 40, "renewTime": now},
        }
        await manifests.apply(self._kube, lease)

    def sync(self, pod: Json) -> None:
        uid = pod["metadata"]["uid"]
        ended = pod["status"]["phase"] in ("Succeeded", "Failed")
        if self.is_dead:
            return
        if ended and uid in self.unkillable:
            self._spawn(self._write_running_back(pod))
        elif ended:
            self.running.pop(uid, None)
        if "deletionTimestamp" in pod["metadata"]:
            if uid not in self._stopping:
                self._stopping.add(uid)
                self._spawn(self._stop(pod))
        elif not ended and uid not in self._started:
            self._started.add(uid)
            self._spawn(self._prepare(pod, self._driver) if self._driver else self._start(pod, self._admit(pod)))

    async def _start(self, pod: Json, status: Json) -> None:
        if gpus := self.running.get(pod["metadata"]["uid"], (pod, {}))[1].get(GPU):
            await self.plugin.allocate(gpus)
        await self._set_status(pod, status)
        await self._run_program(pod)

    async def _run_program(self, pod: Json) -> None:
        uid = pod["metadata"]["uid"]
        is_due = uid in self.running and uid not in self._stopping and RUNS in pod["metadata"].get("annotations", {})
        if self._programs and is_due:
            self._exits[uid] = asyncio.create_task(self._programs.run(pod))
            code = await asyncio.shield(self._exits[uid])
            if uid in self.running and uid not in self._stopping and uid not in self.unkillable:
                await self.end(uid, code)

    async def _write_running_back(self, pod: Json) -> None:
        await asyncio.sleep(STATUS_SECONDS)
        if pod["metadata"]["uid"] in self.unkillable:
            await self._set_status(pod, {"phase": "Running"})

    async def _prepare(self, pod: Json, driver: Driver) -> None:
        uuids, uid = await driver.allocated(pod), pod["metadata"]["uid"]
        if uuids is not None and uid in self._started - self._stopping:
            await self._set_status(pod, self._admit(pod, uuids))
            await self._run_program(pod)

    def forget(self, pod: Json) -> None:
        uid = pod["metadata"]["uid"]
        self.running.pop(uid, None)
        self._started.discard(uid)
        self._stopping.discard(uid)
        self.show_load()
        self._kill_program(uid)

    def _kill_program(self, uid: str) -> None:
        if self._exits.pop(uid, None) and self._programs:
            self._programs.kill(uid)

    async def end(self, uid: str, exit_code: int, message: str = "") -> None:
        """The pod's process exits, with this termination message."""
        pod, _ = self.running.pop(uid)
        self._kill_program(uid)
        state = {"terminated": {"exitCode": exit_code, "finishedAt": timestamp(time.time()), "message": message}}
        await self._set_status(pod, _status(pod, "Failed" if exit_code else "Succeeded", state))

    def _admit(self, pod: Json, claimed: Sequence[str] = ()) -> Json:
        wanted: collections.Counter[str] = collections.Counter()
        for container in pod["spec"]["containers"]:
            wanted.update(quantity.parse_all(container.get("resources", {}).get("limits", {})))
        held = {GPU: list(claimed)}
        for resource, offered in self.offered().items():
            taken = {id_ for _, devices in self.running.values() for id_ in devices.get(resource, ())}
            held[resource] = [id_ for id_ in offered if id_ not in taken][: wanted[resource]]
            if len(held[resource]) < wanted[resource] or (self.refuses_gpus and held[GPU]):
                if self.plugin.unhealthy() or self.refuses_gpus:
                    self.refused.append(pod)
                return {"phase": "Failed", "reason": "UnexpectedAdmissionError", "startTime": timestamp(time.time())}
        self.running[pod["metadata"]["uid"]] = pod, {name: ids for name, ids in held.items() if ids}
        status = _status(pod, "Running", {"running": {"startedAt": timestamp(time.time())}})
        probes = (container.get("readinessProbe", {}) for container in pod["spec"]["containers"])
        if delay := max(probe.get("initialDelaySeconds", 0) for probe in probes):
            self._spawn(self._turn_ready(pod, delay))
            return status | {"conditions": _conditions(ready=False)}
        return status

    async def _turn_ready(self, pod: Json, after: float) -> None:
        await asyncio.sleep(after)
        if pod["metadata"]["uid"] in self.running:
            await self._set_status(pod, {"conditions": _conditions(ready=True)})

    async def _exit_on_sigterm(self, pod: Json) -> int:
        """A pod that runs nothing uses its whole grace period and is then killed, unless its annotation has a code."""
        meta = pod["metadata"]
        stated, grace = meta.get("annotations", {}).get(EXIT_ON_SIGTERM, ""), meta.get("deletionGracePeriodSeconds", 0)
        if self._programs and (exit_ := self._exits.get(meta["uid"])):
            self._programs.terminate(meta["uid"])
            await asyncio.wait([exit_], timeout=grace)
            return exit_.result() if exit_.done() else KILLED
        if stated.isdecimal():
            return int(stated)
        await asyncio.sleep(grace)
        return KILLED

    async def _stop(self, pod: Json) -> None:
        uid = pod["metadata"]["uid"]
        code = await self._exit_on_sigterm(pod) if uid in self.running else KILLED
        if uid in self.unkillable:
            await self._unstuck.wait()
        if uid in self.running:
            await self.end(uid, code)
        elif uid not in self._started and pod["status"]["phase"] == "Pending":
            await self._set_status(pod, {"phase": "Failed"})
        await self._persist("DELETE", pod_path(pod), {"gracePeriodSeconds": 0, "preconditions": {"uid": uid}})

    async def _set_status(self, pod: Json, status: Json) -> None:
        self.show_load()
        body = {"metadata": {"uid": pod["metadata"]["uid"]}, "status": status}
        await self._persist("PATCH", f"{pod_path(pod)}/status", body)

    async def _persist(self, method: str, path: str, body: Json) -> None:
        """Outlasts an absent API server. A refusal means that the pod is gone or replaced."""
        while True:
            try:
                content_type = STRATEGIC if method == "PATCH" else "application/json"
                await self._kube.request(method, path, body, content_type=content_type)
                return
            except ApiError as error:
                if error.status in (404, 409, 422):
                    return
            await asyncio.sleep(0.2)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self.plugin.stop()


def _conditions(ready: bool) -> list[Json]:
    now = timestamp(time.time())
    return [{"type": kind, "status": str(ready), "lastTransitionTime": now} for kind in ("ContainersReady", "Ready")]


def _status(pod: Json, phase: str, state: Json) -> Json:
    ready = phase == "Running"
    return {
        "phase": phase,
        "conditions": _conditions(ready),
        "containerStatuses": [
            {"name": c["name"], "image": c["image"], "imageID": "", "ready": ready, "restartCount": 0, "state": state}
            for c in pod["spec"]["containers"]
        ],
    }
