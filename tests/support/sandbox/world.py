"""The shared sandbox, with the steps and checks that scenarios are written in."""

import asyncio
import contextlib
import json
import time
import zlib
from asyncio.subprocess import PIPE, STDOUT
from collections import Counter

from backstop_agent.commands import clear as clear_command
from backstop_core import names
from backstop_core.api import STRATEGIC
from backstop_core.faults import decode_record
from backstop_core.kube import ApiError, Kube
from backstop_core.repairs import decode_repair
from backstop_core.text import timestamp
from backstop_reconciler.cluster import statuses
from backstop_reconciler.model import incidents
from backstop_sandbox import gpu_operator, manifests, objects, tools, waiting
from backstop_sandbox.control_plane import child_env
from backstop_sandbox.manifests import KUEUE
from backstop_sandbox.observer import condition, job_name
from backstop_sandbox.sandbox import PROGRAM
from tests.support.project import ROOT

QUICK = {
    "detection": {"pollInterval": "500ms", "confirmPolls": 2, "clearAfter": "300ms", "bootGrace": "0s"},
    # Tests share their nodes. Past the default limit, one test's fault would reopen another's incident.
    "history": {"maxPerNodePerDay": 1000},
}
"""Recovery keeps its default timers, which a slow machine does not trip. A test that waits for one shortens it."""
CHART = ROOT / "deploy" / "helm"
JOB_KINDS = [("batch/v1", "Job"), ("apps/v1", "Deployment"), ("apps/v1", "ReplicaSet"), ("apps/v1", "StatefulSet")]


def _request(workload):
    spec = workload["spec"]
    pods = [(pod_set["count"], pod_set["template"]["spec"]["containers"]) for pod_set in spec["podSets"]]
    return spec["queueName"], spec.get("priority"), pods


async def call(box, *command, status=0):
    env = child_env(KUBECONFIG=str(box.plane.kubeconfig), HOME=str(box.plane.folder))
    process = await asyncio.create_subprocess_exec(*command, env=env, stdout=PIPE, stderr=STDOUT)
    output = (await process.communicate())[0].decode()
    assert process.returncode == status, output
    return output


async def helm(box, *arguments):
    return await call(box, await tools.helm(), *arguments, "--namespace=gpu-backstop")


async def helm_install(box):
    """Sandbox pods run nothing, so the services run as processes under the chart's accounts instead."""
    values = "--set=reconciler.replicas=0,settings.mode=enforce"
    await helm(box, "install", "gpu-backstop", CHART, "--create-namespace", values)


@contextlib.asynccontextmanager
async def without_history(world):
    [crd] = manifests.shipped("history/crd.yaml")
    meta = (await world.kube.get(manifests.path_of(crd)))["metadata"]
    await world.kube.request("DELETE", manifests.path_of(crd))
    await world.until("the reconciler to miss it", lambda: world.measures("history_recording", 0))
    yield
    # Helm takes it for its own by these.
    crd["metadata"] |= {key: meta[key] for key in ("labels", "annotations") if key in meta}
    await world.kube.request(
        "POST", manifests.path(crd["apiVersion"], crd["kind"]), crd, query={"fieldManager": "helm"}
    )
    await world.box.start_reconciler()
    await world.until("the history to be back", lambda: world.measures("history_recording", 1))


@contextlib.asynccontextmanager
async def history_refused(world):
    path = "/apis/rbac.authorization.k8s.io/v1/clusterroles/gpu-backstop-reconciler"
    rules = (await world.kube.get(path))["rules"]
    fewer = [rule | {"verbs": ["list", "watch"]} if "gpuincidents" in rule["resources"] else rule for rule in rules]
    await world.kube.patch(path, {"rules": fewer})
    yield
    await world.kube.patch(path, {"rules": rules})


class World:
    job_kinds = JOB_KINDS

    def __init__(self, box, seen, folder):
        self.box, self.seen, self.kube, self.until = box, seen, box.kube, seen.until
        self._kueue, self.folder = {}, folder
        self._cordoned, self._labels = set(), set()
        self._generations, self._agentless = {}, set()
        self.tampered = set()
        """Nodes that a test changed in ways that only a new machine undoes."""

    @staticmethod
    def settings_text(settings):
        merged = {**settings, **{name: values | settings.get(name, {}) for name, values in QUICK.items()}}
        return json.dumps(merged, sort_keys=True)

    async def start(self, *items, nodes=4, settings=None, kueue=None, agents=True, **kind):
        """Brings the sandbox to this shape, then applies a flavor named gpu and the items.

        `kind` has arguments of `add_machines`. Such machines last for one test.
        """
        wanted = {f"gpu-{i}": n for i, n in enumerate([8] * nodes if isinstance(nodes, int) else nodes)}
        for name, machine in list(self.box.machines.items()):
            if kind or wanted.get(name) != len(machine.hardware.uuids) or (name in self._agentless) == agents:
                await self.scale_down(name)
        await self.configure(settings or {})
        if (kueue or {}) != self._kueue:
            self._kueue = kueue or {}
            await self.box.kueue.start(self._kueue)
        self.tampered.update(wanted if kind else ())
        new = {name: n for name, n in wanted.items() if name not in self.box.machines}
        await self.box.add_machines(new, agents, **kind)
        self._agentless = set() if agents else set(wanted)
        await self.apply(objects.flavor(), *items)

    async def scale_down(self, node):
        """As an autoscaler removes a node, so that no later test's job misses it."""
        taint = {"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}
        await self.kube.patch(f"/api/v1/nodes/{node}", {"spec": {"taints": [taint]}})
        await self.box.remove_machine(node)

    async def kill(self, node):
        """The machine dies. We then do at once what the node controller does after 50 s."""
        self.tampered.add(node)
        await self.box.fail(node, how="die")
        ready = {"type": "Ready", "status": "Unknown", "reason": "NodeStatusUnknown"}
        await self.kube.patch(f"/api/v1/nodes/{node}/status", {"status": {"conditions": [ready]}}, STRATEGIC)

    async def configure(self, settings):
        """Edits the settings, and waits until every service has taken the edit."""
        text = self.settings_text(settings)
        services = ["reconciler", *(f"agent-{name}" for name in self.box.machines.keys() - self._agentless)]
        await self.box.configure(text)

        async def in_force():
            checksum = zlib.crc32(text.encode())
            return all([await self.measures("settings_checksum", checksum, name) for name in services])

        await self.until("the new settings", in_force)

    def log(self, process):
        return self.box.processes.log(process).read_text()

    async def apply(self, *items):
        for item in items:
            if priority := item["metadata"].get("labels", {}).get("kueue.x-k8s.io/priority-class"):
                kind = {"apiVersion": KUEUE, "kind": "WorkloadPriorityClass", "metadata": {"name": priority}}
                await manifests.apply(self.kube, {**kind, "value": int(priority[1:])})
            await manifests.apply(self.kube, item)
            if item["kind"] in ("ClusterQueue", "Cohort"):
                path = manifests.path_of(item)
                self._generations[path] = (await self.kube.get(path))["metadata"]["generation"]

    async def cli(self, *arguments, status=0):
        return await call(self.box, *PROGRAM, *arguments, status=status)

    async def json(self, *arguments, status=0):
        return json.loads(await self.cli(*arguments, "-o", "json", status=status))

    async def kubectl(self, *arguments):
        return await call(self.box, self.box.plane.tools.bin / "kubectl", *arguments)

    async def account(self, name, node=""):
        return await self.box.plane.account_kubeconfig(self.kube, name, node)

    async def measures(self, series, value, process="reconciler"):
        return await self.box.measure(series, process) == value

    async def activate_check(self, check):
        """As the controller of someone else's AdmissionCheck does."""
        await self.apply(check)
        active = {"type": "Active", "status": "True", "reason": "A", "message": "", "lastTransitionTime": timestamp(0)}
        await self.kube.patch(f"{manifests.path_of(check)}/status", {"status": {"conditions": [active]}})

    async def cordon(self, node):
        self._cordoned.add(node)
        await self.kube.patch(f"/api/v1/nodes/{node}", {"spec": {"unschedulable": True}})

    async def maintain(self, *nodes, reason="fan swap"):
        """As a script does."""
        for node in nodes:
            notes = {names.MAINTENANCE_ANNOTATION: reason}
            await self.kube.patch(f"/api/v1/nodes/{node}", {"metadata": {"annotations": notes}})

    def in_maintenance(self, key=names.MAINTAINING_ANNOTATION):
        nodes = (node["metadata"] for node in self.seen.nodes.items.values())
        return sorted(node["name"] for node in nodes if key in node.get("annotations", {}))

    async def end_maintenance(self):
        asked = set(self.in_maintenance(names.MAINTENANCE_ANNOTATION)) & self.box.machines.keys()
        await self.maintain(*asked, reason=None)
        await self.until("the nodes to be given back", lambda: asked.isdisjoint(self.in_maintenance()))

    def cordoned(self):
        return sorted(name for name in self.box.machines if self.seen.node(name)["spec"].get("unschedulable"))

    async def bind(self, pod, node):
        binding = {"metadata": {"name": pod}, "target": {"name": node}}
        await self.kube.request("POST", f"{manifests.path('v1', 'Pod', 'default', pod)}/binding", binding)

    async def delete(self, job):
        path = manifests.path("batch/v1", "Job", "default", job)
        await self.kube.request("DELETE", path, {"propagationPolicy": "Background"})
        await self.until(f"{job} to go", lambda: not self.seen.workload(job))

    async def run(self, *jobs):
        """Submits Jobs, and waits until all their pods run."""
        await self.apply(*jobs)
        for job in jobs:
            await self.runs(job["metadata"]["name"], job["spec"]["parallelism"])
        await self.until("Kueue to show that their queues are open", self._queues_in_use_are_active)

    async def _queues_in_use_are_active(self):
        """A queue's status can lag behind its first admissions, and a job of a closed queue is kept inactive."""
        statuses = [workload.get("status", {}) for workload in self.seen.workloads.items.values()]
        used = {
            status["admission"]["clusterQueue"]
            for status in statuses
            if status.get("admissionChecks") and "admission" in status
        }
        return all(
            [condition(await self.kube.get(manifests.path(KUEUE, "ClusterQueue", name=n)), "Active") for n in used]
        )

    async def runs(self, job, pods, seconds=40):
        """Waits until this many of the job's pods run, and none on a GPU that has failed."""

        def healthy():
            found = self.seen.pods(job)
            return len(found) == pods and not any(map(self._on_broken_device, found))

        await self.until(f"{pods} pods of {job} on healthy GPUs", healthy, seconds)

    def _on_broken_device(self, pod):
        machine = self.box.machines.get(pod["spec"]["nodeName"])
        _, held = machine.kubelet.running.get(pod["metadata"]["uid"], (None, None)) if machine else (None, None)
        if held is None or machine.kubelet.is_dead:
            return True
        return any(id_ in machine.hardware.withdrawn for ids in held.values() for id_ in ids)

    def refused(self, job):
        """Whether Kueue has considered this active job, and given it no quota.

        From 0.18 on, Kueue writes its refusal on only one of several Workloads that ask for the same.
        """
        workload = self.seen.workload(job)
        if not workload or condition(workload, "QuotaReserved") or not workload["spec"]["active"]:
            return False
        twins = (other for other in self.seen.workloads.items.values() if _request(other) == _request(workload))
        return any(
            found["type"] == "QuotaReserved" and found["status"] == "False" and "deactivated" not in found["message"]
            for twin in twins
            for found in twin.get("status", {}).get("conditions", ())
        )

    async def waits(self, *jobs):
        await self.until(f"{jobs} to wait in the queue", lambda: all(map(self.refused, jobs)), 40)

    async def next_second(self):
        """Kueue tells age in whole seconds. Whatever it admits after this is younger than all that runs."""
        now = timestamp(time.time())
        await self.until("the next second", lambda: timestamp(time.time()) != now)

    async def fail_under(self, job, xid=79, index=0, **way):
        """Fails a GPU that one of the job's pods holds. Returns the node."""
        pod = sorted(self.seen.pods(job), key=lambda pod: pod["spec"]["nodeName"])[index]
        machine = self.box.machines[pod["spec"]["nodeName"]]
        uuid = machine.kubelet.running[pod["metadata"]["uid"]][1]["nvidia.com/gpu"][0]
        await self.box.fail(machine.kubelet.name, machine.hardware.uuids.index(uuid), xid, **way)
        return machine.kubelet.name

    async def events(self, reason, about=None):
        found = await self.kube.get("/api/v1/events", fieldSelector=f"reason={reason}")
        ours = [e for e in found["items"] if e["source"].get("component", "").startswith("gpu-backstop")]
        return [event["message"] for event in ours if about in (None, event["involvedObject"]["name"])]

    async def told(self, about, reason):
        """Waits for our Event on the named object, and returns its message."""
        await self.until(f"the Event {reason} on {about}", lambda: self.events(reason, about), 40)
        return (await self.events(reason, about))[-1]

    def uids(self, *jobs):
        return {pod["metadata"]["uid"] for job in jobs for pod in self.seen.pods(job)}

    def evicted(self, reason=None):
        return sorted(job for job, why in self.seen.evictions if reason in (None, why))

    def evicted_once(self):
        """As `evicted`, but a job that Kueue preempts, readmits and evicts again counts once.

        That race between two recoveries and their victims is a known limit. Any other second eviction shows.
        """
        found, last = [], {}
        for job, why in self.seen.evictions:
            found += [] if last.get(job) == "Preempted" else [job]
            last[job] = why
        return sorted(found)

    def record(self, node):
        return decode_record(self.seen.node(node)["metadata"].get("annotations", {}).get(names.HEALTH_ANNOTATION))

    def recovery(self, job):
        annotations = (self.seen.workload(job) or {"metadata": {}})["metadata"].get("annotations", {})
        return json.loads(annotations.get(names.RECOVERY_ANNOTATION, "{}"))

    def repair(self, node):
        return decode_repair(self.seen.node(node)["metadata"].get("annotations", {}).get(names.REPAIR_ANNOTATION))

    async def label(self, path, key, value):
        """Until the next test."""
        self._labels.add((path, key))
        await self.kube.patch(path, {"metadata": {"labels": {key: value}}})

    async def incidents(self):
        return [item["spec"] for item in (await self.kube.get(incidents.PATH))["items"]]

    async def forget_history(self):
        """The reconciler writes an incident again if it has not seen it end."""

        async def is_gone():
            found = await self.incidents()
            if found and all("endedAt" in i and all("until" in job for job in i.get("affected", ())) for i in found):
                await self.kube.request("DELETE", incidents.PATH)
            return not found

        await self.until("the history to go", is_gone)

    def inactive(self):
        return sorted(job_name(w) for w in self.seen.workloads.items.values() if not w["spec"]["active"])

    async def clear(self, name):
        # Under the sandbox's own name, the conditions that it writes would count as another monitor's.
        async with await Kube.connect(self.box.plane.kubeconfig) as kube:
            await clear_command.clear(kube, name, force=True)
        await self.until("the fence to lift", lambda: name not in self.seen.fenced())

    async def mend(self, *nodes):
        """The quick way back: the hardware is put right and the operator says so."""
        for name in nodes:
            machine = self.box.machines[name]
            machine.hardware.mend()
            machine.kubelet.unwedge()
            if machine.kubelet.plugin.is_away:
                await machine.kubelet.plugin.start()
            await machine.kubelet.publish()

            async def cleared(name=name):
                # A probe that began before the mending may still bring the fault back.
                await self.clear(name)
                at = (await self.kube.get(f"/api/v1/nodes/{name}"))["metadata"]["resourceVersion"]
                await self.until(
                    "the watch", lambda: int(self.seen.node(name)["metadata"]["resourceVersion"]) >= int(at)
                )
                await self.until("a new inventory", lambda: (found := self.record(name).inventory).gpus and found.ports)
                return not self.record(name).faults

            if name not in self._agentless:
                await self.until(f"{name} to be cleared", cleared)

    def _faulty(self):
        return [
            name
            for name, machine in self.box.machines.items()
            if machine.hardware.withdrawn
            or machine.kubelet.plugin.is_away
            or self.repair(name)
            or ((record := self.record(name)) and (record.faults or record.offences))
        ]

    async def finish(self, reboot=False):
        """Repairs every node, then checks what must hold after any scenario."""
        if reboot:
            for name in self._faulty():
                await self.box.repair(name)
        else:
            await self.mend(*self._faulty())
        await self.until(
            "no fence, hold or inactive Workload",
            lambda: not (self.seen.fenced() or self.seen.holds() or self.inactive()),
        )
        for path, generation in self._generations.items():
            assert (await self.kube.get(path))["metadata"]["generation"] == generation, f"{path} was edited"
        for job in (await self.kube.get("/apis/batch/v1/jobs"))["items"]:
            name = job["metadata"]["name"]
            assert not condition(job, "Failed"), name
            assert 0 <= job["status"].get("failed", 0) - self.crashes.get(name, 0) <= self.refusals()[name], name

    def refusals(self):
        """By job, the pods that a kubelet refused. No fence can be quick enough for them."""
        return Counter(job_name(pod) for machine in self.box.machines.values() for pod in machine.kubelet.refused)

    def check_log(self):
        """The reconciler outlives a bug in its planner, but a test must not."""
        assert [line for line in self.log("reconciler").splitlines() if "cannot plan" in line] == []

    async def crash(self, job, node):
        pod = next(pod for pod in self.seen.pods(job) if pod["spec"]["nodeName"] == node)
        await self.box.machines[node].kubelet.end(pod["metadata"]["uid"], 1)
        self.crashes[job] = self.crashes.get(job, 0) + 1

    async def _purge(self, api_version, kind, namespace=""):
        """Returns whether none was left to delete."""
        path = manifests.path(api_version, kind, namespace)
        found = (await self.kube.get(path))["items"]
        if found:
            options = {"gracePeriodSeconds": 0, "propagationPolicy": "Background"}
            with contextlib.suppress(ApiError):
                await self.kube.request("DELETE", path, options)
        for item in found:
            if item["metadata"].get("finalizers"):
                with contextlib.suppress(ApiError):
                    await self.kube.patch(f"{path}/{item['metadata']['name']}", {"metadata": {"finalizers": None}})
        return not found

    async def _purge_all(self, kinds):
        async def done():
            return all(await asyncio.gather(*(self._purge(*kind) for kind in kinds)))

        await waiting.until(f"{kinds} to go", done, every=0.01)

    async def purge_events(self):
        for namespace in ("default", names.NAMESPACE):
            for service in ("agent", "reconciler"):
                ours = {"fieldSelector": f"source=gpu-backstop-{service}"}
                await self.kube.request("DELETE", manifests.path("v1", "Event", namespace), query=ours)

    async def reset(self):
        await self._purge_all([(*kind, "default") for kind in self.job_kinds])
        await self._purge_all([("v1", "Pod", "default"), (KUEUE, "Workload", "default")])
        await self._purge_all([("v1", "PersistentVolumeClaim", "default"), ("v1", "PersistentVolume")])
        await self._purge("policy/v1", "PodDisruptionBudget", "default")
        await self._purge_all([("apps/v1", "DaemonSet", gpu_operator.NAMESPACE)])
        for name in self.tampered & self.box.machines.keys():
            await self.scale_down(name)
        await self.end_maintenance()
        for name in self._cordoned - self.tampered:
            await self.kube.patch(f"/api/v1/nodes/{name}", {"spec": {"unschedulable": None}})
        for path, key in self._labels:
            with contextlib.suppress(ApiError):
                await self.kube.patch(path, {"metadata": {"labels": {key: None}}})
        self._labels.clear()
        self._cordoned.clear()
        self.tampered.clear()
        await self.mend(*self._faulty())

        async def is_empty():
            # A DaemonSet may make one more pod for a node that has just gone.
            for namespace in (gpu_operator.NAMESPACE, names.NAMESPACE):
                await self._purge("v1", "Pod", namespace)
            return not self.seen.workloads.items and not self.box.pods.items

        await self.until("the holds to go", is_empty)
        local = [(KUEUE, "LocalQueue", namespace) for namespace in ("default", names.NAMESPACE)]
        await self._purge_all([*local, (KUEUE, "ClusterQueue"), (KUEUE, "Cohort")])
        await self._purge_all([(KUEUE, "ResourceFlavor"), (KUEUE, "Topology"), (KUEUE, "AdmissionCheck")])
        for name in ("gpu-backstop-pause", "gpu-backstop-state"):
            with contextlib.suppress(ApiError):
                await self.kube.request("DELETE", f"/api/v1/namespaces/{names.NAMESPACE}/configmaps/{name}")
        await self.purge_events()
        # The last release, which a test of upgrades installs first, does not have this kind.
        with statuses.ignoring(404):
            await self._purge(incidents.API, incidents.JOBS_KIND, "default")
        for machine in self.box.machines.values():
            machine.kubelet.refused.clear()
            machine.host.asked.clear()
            machine.host.behaviours = dict.fromkeys(machine.host.behaviours, "works")
        self.seen.evictions.clear()
        self.seen.reservations.clear()
        self._generations, self.crashes = {}, {}

    async def describe(self):
        """Shown when a test fails."""
        lines = [
            f"logs: {self.box.processes.logs}",
            f"held: {self.seen.held()}",
            f"evictions: {self.seen.evictions[-40:]}",
        ]
        for workload in self.seen.workloads.items.values():
            name, status = job_name(workload), workload.get("status", {})
            verdict = [c["message"] for c in status.get("conditions", ()) if c["type"] == "QuotaReserved"]
            lines.append(f"{name}: active={workload['spec']['active']} {self.seen.nodes_of(name)} {verdict}")
        return "\n".join([*lines, *self.log("reconciler").splitlines()[-25:]])
