"""The real reconciler on large clusters: 10,000 and 1,000 nodes replayed, then 500 on a real API server."""

import asyncio
import contextlib
import functools
import json
import random
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import aiohttp

from backstop_core import names
from backstop_core.api import STRATEGIC
from backstop_core.kube import Kube
from backstop_core.mirror import Mirror
from backstop_core.text import timestamp
from backstop_sandbox import manifests, tools, waiting
from backstop_sandbox.control_plane import ControlPlane, child_env
from backstop_sandbox.manifests import KUEUE
from backstop_sandbox.ports import free_port
from backstop_sandbox.processes import ProcessGroup
from backstop_sandbox.sandbox import PROGRAM, Sandbox
from bench import fleet
from bench.common import at_most, cpu_seconds, figure, logs, memory_mib, percentile

NODES, REST_SECONDS, SAMPLES, BURST, GANG_BURST = 10_000, 20, 100, 100, 20
PODS_AT_ONCE, GANGS_AT_ONCE = f"{BURST} failures under single pods", f"{GANG_BURST} failures under gangs"
NODE_UPDATE_SECONDS, POD_UPDATES_PER_NODE = 300, 0.004
SETTINGS = "{breaker: {nodes: 1000}, recovery: {schedulerLag: 0s}}"
"""No scheduler runs here, so none can be probed."""
ROOT = Path(__file__).parents[1]
OURS = f"/apis/{KUEUE}/namespaces/{names.NAMESPACE}"
TARGETS = {
    "ready": 60,
    "memory": 1536,
    "CPU at rest": 1,
    "report to first write: p99": 250,
    f"{PODS_AT_ONCE} planned": 2,
    f"{GANGS_AT_ONCE} planned": 2,
}


async def in_parallel(work, items, width=16):
    pending = iter(items)

    async def worker():
        for item in pending:
            await work(item)

    await asyncio.gather(*(worker() for _ in range(width)))


@contextlib.asynccontextmanager
async def replayed(processes, folder, nodes, first=0):
    """Yields a client, the reconciler's kubeconfig and a maker of tokens."""
    port = free_port()
    await processes.start(
        "replay", [sys.executable, "-m", "bench.replay", str(port), str(nodes), str(first)], child_env(), ROOT
    )
    config = {"clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{port}"}}], "current-context": "c"}
    config |= {
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "users": [{"name": "u", "user": {}}],
    }
    (folder / "kubeconfig").write_text(json.dumps(config))

    async def token(name):
        return f"a.{name}.c"

    async with await Kube.connect(folder / "kubeconfig") as kube:
        await waiting.until("the replay", lambda: kube.get("/version"), 300)
        yield kube, folder / "kubeconfig", token


@contextlib.asynccontextmanager
async def real(processes, folder, nodes):
    """Only etcd and the API server run, so that the objects stay as they were made."""
    plane = ControlPlane(await tools.install(), processes, folder)
    async with await Kube.connect(plane.kubeconfig, manager="bench") as kube:
        await plane.start(kube)
        await plane.until("the default account", lambda: kube.get("/api/v1/namespaces/default/serviceaccounts/default"))
        for name in ("kube-scheduler", "kube-controller-manager"):
            await processes.stop(name)
        await Sandbox(plane, kube).apply_shipped()
        for file in plane.tools.kueue_components.glob("crd/bases/*.yaml"):
            for crd in manifests.read(file):
                crd["spec"]["versions"] = [version for version in crd["spec"]["versions"] if version["storage"]]
                await manifests.apply(kube, crd)
        for plural in ("workloads", "resourceflavors", "clusterqueues", "localqueues"):
            await plane.until(plural, functools.partial(kube.get, f"/apis/kueue.x-k8s.io/v1beta2/{plural}"))
        uids = {}

        async def create(items):
            for item in items:
                meta = {k: v for k, v in item["metadata"].items() if k not in ("uid", "managedFields")}
                for owner in meta.get("ownerReferences", ()):
                    owner["uid"] = uids.get(owner["name"], owner["uid"])
                reply = await kube.request(
                    "POST", manifests.path_of(item).rpartition("/")[0], {**item, "metadata": meta}
                )
                uids[meta["name"]] = json.loads(reply)["metadata"]["uid"]
                if item["kind"] == "Node":
                    await kube.patch(manifests.path_of(item), fleet.node_patch(0))
                elif "status" in item:
                    await kube.patch(f"{manifests.path_of(item)}/status", {"status": item["status"]})

        await create(fleet.queues(nodes))
        await in_parallel(create, map(fleet.of_node, range(nodes)), 8)
        yield (
            kube,
            await plane.account_kubeconfig(kube, "reconciler"),
            lambda n: plane.token(kube, "agent", n, names.AUDIENCE),
        )


class Trial:
    def __init__(self, processes, folder, kube, nodes, chance):
        self.processes, self.folder, self.kube, self.nodes, self.chance = processes, folder, kube, nodes, chance
        self.address, self.http = (f"127.0.0.1:{free_port()}" for _ in range(2))
        self.wrote = asyncio.Event()
        self.ours = [Mirror(kube, f"{OURS}/{kind}", json.loads, self._changed) for kind in ("workloads", "localqueues")]

    def _changed(self, old, new):
        if new and not old:
            self.wrote.set()

    async def measure(self, series):
        async with aiohttp.request("GET", f"http://{self.http}/metrics") as reply:
            return float(re.search(rf"^gpu_backstop_{re.escape(series)} (\S+)", await reply.text(), re.M)[1])

    async def start(self, kubeconfig, token):
        (self.folder / "settings.yaml").write_text(SETTINGS)
        flags = [f"--kubeconfig={kubeconfig}", f"--listen={self.address}", f"--metrics={self.http}"]
        began = time.monotonic()
        await self.processes.start(
            "reconciler", [*PROGRAM, "reconciler", *flags, f"--config={self.folder}/settings.yaml"], child_env()
        )
        await waiting.until("the reconciler", lambda: "serving agents" in self.processes.tail("reconciler"), 300)
        ready = time.monotonic() - began
        published = await self.kube.get(manifests.path("v1", "ConfigMap", names.NAMESPACE, names.PUBLISHED_CONFIGMAP))
        (self.folder / "ca.crt").write_text(published["data"]["ca.crt"])

        async def issue(name):
            (self.folder / name).write_text(await token(name))

        await in_parallel(issue, (f"node-{index}" for index in range(self.nodes)))
        command = [sys.executable, "-m", "bench.streams", self.address, self.folder, str(self.nodes)]
        await self.processes.start("streams", command, child_env(GRPC_VERBOSITY="NONE"), ROOT)

        async def connected():
            return await self.measure("agents_connected") == self.nodes

        await waiting.until("every stream", connected, 300, every=1)
        return ready

    async def churn(self):
        """Kubelets' status updates, and pods that change."""
        node_rate, pod_rate = self.nodes / NODE_UPDATE_SECONDS, self.nodes * POD_UPDATES_PER_NODE
        due = time.monotonic()
        while True:
            due += self.chance.expovariate(node_rate + pod_rate)
            await asyncio.sleep(due - time.monotonic())
            index, now = self.chance.randrange(self.nodes), timestamp(time.time())
            if self.chance.random() < node_rate / (node_rate + pod_rate):
                beat = {"status": {"conditions": fleet.conditions("Ready", lastHeartbeatTime=now)}}
                await self.kube.patch(f"/api/v1/nodes/node-{index}/status", beat, STRATEGIC)
            else:
                moved = {"status": {"conditions": fleet.conditions("PodScheduled", lastTransitionTime=now)}}
                await self.kube.patch(f"/api/v1/namespaces/default/pods/d{index}-0/status", moved, STRATEGIC)

    async def set_node(self, index, failed):
        await self.kube.patch(f"/api/v1/nodes/node-{index}", fleet.node_patch(index, time.time() if failed else None))

    def log_since(self, mark=0):
        with self.processes.log("reconciler").open() as log:
            log.seek(mark)
            return log.read()

    def mark(self):
        return self.processes.log("reconciler").stat().st_size

    def written(self, mark, action="Advance"):
        """The Workloads that the reconciler has written to."""
        return re.findall(rf'"action": "{action}", "object": "default/(\S+)"', self.log_since(mark))

    async def fail(self, indexes):
        """Seconds until the first write and until every job is requeued, and for the longest plan."""
        mark, jobs, began = self.mark(), {f"job-{fleet.victim(index)[0]}" for index in indexes}, time.monotonic()
        self.wrote.clear()
        reporting = asyncio.gather(*(self.set_node(index, True) for index in indexes))
        async with asyncio.timeout(60):
            await self.wrote.wait()
        first = time.monotonic() - began
        await reporting
        await waiting.until("every requeue", lambda: jobs <= set(self.written(mark)), 120)
        requeued = time.monotonic() - began
        plans = re.findall(r'"seconds": ([\d.]+), .*"planned"', self.log_since(mark))
        await self._undo(indexes, mark)
        return first, requeued, max(map(float, plans))

    async def _undo(self, indexes, mark):
        """There is no Kueue here, so the jobs are put back by hand, until the reconciler leaves them alone."""
        await asyncio.sleep(0.2)
        await in_parallel(lambda index: self.set_node(index, False), indexes)
        undone = 0

        async def put_back(name):
            path = manifests.path(KUEUE, "Workload", "default", name)
            await self.kube.patch(
                path, {"metadata": {"annotations": {names.RECOVERY_ANNOTATION: None}}, "spec": {"active": True}}
            )
            await self.kube.patch(
                f"{path}/status", {"status": {"conditions": fleet.conditions("QuotaReserved", "Admitted")}}
            )

        async def is_quiet():
            nonlocal undone
            if touched := self.written(mark, "(?:Advance|Evict)")[undone:]:
                undone += len(touched)
                await in_parallel(put_back, set(touched))
            return not (touched or self.ours[0].items)

        await waiting.until("the holds to go", is_quiet)
        await asyncio.sleep(0.2 + self.chance.random() * 0.3)


async def measure(server, nodes, samples, rest_seconds, chance):
    in_gangs = [index for index in range(nodes) if fleet.gang_on(index)]
    alone = [index for index in range(nodes) if not (fleet.gang_on(index) or fleet.is_lent(index))]
    with tempfile.TemporaryDirectory() as name:
        group = ProcessGroup(logs(f"scale-{server.__name__}-{nodes}"))
        async with group as processes, server(processes, Path(name), nodes) as (kube, kubeconfig, token):
            trial = Trial(processes, Path(name), kube, nodes, chance)
            found = {"ready": (await trial.start(kubeconfig, token), "s")}
            tasks = [asyncio.create_task(work) for work in (trial.churn(), *(mirror.run() for mirror in trial.ours))]
            pid = processes.pid("reconciler")
            await asyncio.sleep(rest_seconds / 4)
            before = cpu_seconds(pid)
            await asyncio.sleep(rest_seconds)
            found["CPU at rest"] = (cpu_seconds(pid) - before) / rest_seconds, "cores"
            # Every other fault is under a gang.
            times = [1000 * (await trial.fail([chance.choice((in_gangs, alone)[n % 2])]))[0] for n in range(samples)]
            found["report to first write: median for a gang"] = statistics.median(times[::2]), "ms"
            found["report to first write: median for one pod"] = statistics.median(times[1::2]), "ms"
            found["report to first write: p99"] = percentile(times, 0.99), "ms"
            for what, among, count in ((PODS_AT_ONCE, alone, BURST), (GANGS_AT_ONCE, in_gangs, GANG_BURST)):
                _, requeued, planned = await trial.fail(chance.sample(among, count))
                found |= {f"{what} planned": (planned, "s"), f"{what} requeued": (requeued, "s")}
            assert await trial.measure("agents_connected") == nodes
            assert "cannot plan" not in trial.log_since()
            found["memory"] = memory_mib(pid, "VmHWM"), "MiB"
            for task in tasks:
                task.cancel()
    return found


async def run(options):
    chance, results = random.Random(options.seed), []
    large, small, least, rest = (500, 250, 250, 1) if options.smoke else (NODES, NODES // 10, 500, REST_SECONDS)
    for server, nodes, samples in ((replayed, large, SAMPLES), (replayed, small, SAMPLES), (real, least, 30)):
        results.append(await measure(server, nodes, 4 if options.smoke else samples, rest, chance))
        for name, (value, unit) in results[-1].items():
            label = f"{nodes} nodes, {server.__name__}: {name}"
            judged = nodes == large and name in TARGETS
            yield at_most(label, value, unit, TARGETS[name]) if judged else figure(label, value, unit)
    for name in TARGETS:
        yield at_most(f"{large} over {small}: {name}", results[0][name][0] / results[1][name][0], "times", 12)
