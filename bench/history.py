"""The history: a fault trace against a direct count, 10,000 incidents, and recovery without it."""

import asyncio
import contextlib
import json
import statistics
import time
from collections import Counter

from msgspec.structs import replace

from backstop_core import faults, names, stored
from backstop_reconciler.model import incidents
from backstop_reconciler.model.kubernetes import Taint
from backstop_sandbox.objects import job, queue
from bench import trace
from bench.common import Row, at_most, figure, memory_mib, world_for
from bench.scale import in_parallel
from tests.support.planner.build import NOW, Cluster
from tests.support.planner.recorded import Recorded
from tests.support.planner.scenes import failed
from tests.support.sandbox.world import World, history_refused, without_history

INCIDENTS, ROUNDS, RECOVERIES = 10_000, 4, 3
SITUATIONS = {
    "recording": contextlib.nullcontext,
    "with its writes refused": history_refused,
    "with no CRD": without_history,
}


def counted_directly(events):
    """It shares no code with the product. Faults that overlap on one node are one outage."""
    depth, began, outages, days = Counter(), {}, Counter(), 0
    for event in events:
        node, starts = event["node_id"], event["event_type"] == "fault_start"
        depth[node] += 1 if starts else -1
        if starts and depth[node] == 1:
            began[node], outages[node] = event["event_time"], outages[node] + 1
        days += event["event_time"] - began[node] if not depth[node] else 0
    return {
        "incidents": outages.total(),
        "faultsByReason": dict(Counter(e["fault_type"]["Desc"] for e in events if e["event_type"] == "fault_start")),
        "repeatNodes": {node: count for node, count in outages.items() if count > 1},
        "gpuHours": round(days * 24 * 8),
    }


def counted_by_history(events):
    kept, open_faults = Recorded(cluster := Cluster(nodes=0)), {}
    for event in events:
        node, reason = event["node_id"], event["fault_type"]["Desc"]
        cluster.now, found = NOW + event["event_time"] * trace.DAY, open_faults.setdefault(node, [])
        if event["event_type"] == "fault_start":
            found.append(faults.Fault("node", "gpu", "failed", reason, reason, cluster.now))
        else:
            found.remove(next(fault for fault in found if fault.reason == reason))
        record = faults.HealthRecord(faults.VERSION, faults=tuple(found))
        cluster.node(node, record=record, taints=(Taint(names.TAINT),) * bool(found))
        kept.note()
    summary = kept.summary()
    return {
        "incidents": summary["incidents"],
        "faultsByReason": summary["faultsByReason"],
        "repeatNodes": {entry["node"]: entry["incidents"] for entry in summary["repeatNodes"]},
        "gpuHours": round(summary["gpuHours"]),
    }


def ordinary_incident():
    """A fault with the GPU's identity, a gang, a borrower and a hold."""
    kept = Recorded(cluster := failed())
    identity = {"uuid": f"GPU-{'0' * 36}", "serial": "1650000000000", "model": "NVIDIA H100 80GB HBM3", "index": 3}
    cluster.fail("n0", "gang-0", xid=79, driver="570.86.15", line="NVRM: Xid " + "and so on " * 9, **identity)
    kept.step()
    cluster.evict_stopped()
    cluster.evict("young", by="gang")
    cluster.admit("gang", ["n1", "n3"], at=cluster.now + 1)
    kept.step(2)
    cluster.repair("n0")
    kept.step(3600)
    return kept.incidents()[0]


async def add_incidents(kube, count=INCIDENTS):
    model, now = ordinary_incident(), time.time()

    async def add(number):
        times = {
            "started_at": incidents.moment(now - 3600 - 600 * number),
            "ended_at": incidents.moment(now - 600 * number),
        }
        jobs = {
            key: tuple(replace(j, uid=f"{j.uid}-{number}") for j in getattr(model, key))
            for key in ("affected", "evicted")
        }
        incident = replace(model, node=f"node-{number % 2000}", **times, **jobs)
        item = {"apiVersion": incidents.API, "kind": incidents.KIND, "metadata": {"name": incident.name}}
        await kube.request("POST", incidents.PATH, item | {"spec": json.loads(stored.write(incident))})

    await in_parallel(add, range(count))


async def reconciler_memory(world):
    await world.box.start_reconciler()
    await world.until("the history", lambda: world.measures("history_recording", 1), 120)
    return memory_mib(world.box.processes.pid("reconciler"), "VmHWM")


async def recovery_seconds(world):
    """The demo's."""
    await world.until("full nodes", lambda: len(world.seen.pods()) == 4)
    await asyncio.sleep(1.5)
    started = time.monotonic()
    await world.fail_under("gang")
    await world.runs("gang", 2)
    took = time.monotonic() - started
    await world.finish()
    return took


async def run(options):
    events = trace.load(options)
    direct, replayed = counted_directly(events), counted_by_history(events)
    for key, value in direct.items():
        shown = sum(value.values()) if key == "faultsByReason" else len(value) if key == "repeatNodes" else value
        yield Row(
            f"{'InfiniteHBD' if options.trace else 'synthetic'} trace, {key}",
            shown,
            "",
            "as counted directly",
            replayed[key] == value,
        )
    async with world_for("history", World.settings_text({})) as world:
        settings = {"recovery": {"maxRequeuesPerHour": 99}, "history": {"maxPerNodePerDay": 99, "maxIncidents": 20_000}}
        await world.start(*queue("own", 32), *queue("lend", 0, reclaim="Never"), settings=settings)
        await world.run(job("gang", "own", 2))
        await world.run(job("b1", "lend"), job("b2", "lend"))
        await recovery_seconds(world)
        # They take turns, so that whatever else the machine does falls on each.
        trials = {name: [] for name in SITUATIONS}
        for name in [*SITUATIONS] * ROUNDS:
            async with SITUATIONS[name](world):
                trials[name] += [await recovery_seconds(world) for _ in range(RECOVERIES)]
        times = {name: statistics.median(found) for name, found in trials.items()}
        for name, seconds in times.items():
            yield figure(f"recovery, {name} (median of {len(trials[name])})", seconds, "s")
        yield at_most(
            "the slower of those two, to recording", max(list(times.values())[1:]) / times["recording"], "times", 1.2
        )
        before = await reconciler_memory(world)
        await add_incidents(world.kube)
        yield at_most(
            f"{INCIDENTS} incidents add to the reconciler", await reconciler_memory(world) - before, "MiB", 50
        )
        started = time.monotonic()
        summary = (await world.json("history", "--summary"))["summary"]
        yield at_most(f"history --summary over {summary['incidents']}", time.monotonic() - started, "s", 5)
