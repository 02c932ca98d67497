"""A year of faults through the simulation, with a sample of its steps checked on real Kueue."""

import asyncio
import itertools
import json
import random

from backstop_core.text import timestamp
from backstop_reconciler.schedulers.kueue.writes import UNCOVERED
from backstop_sandbox import manifests
from backstop_sandbox.objects import flavor, job, kueue_object, pod_spec, queue
from bench import simulation
from bench.common import OUT, Row, at_most, figure, world_for
from bench.scale import in_parallel
from tests.support.planner.build import GPU, NOW
from tests.support.sandbox.world import World

DAY, SAMPLES = 86400, 4
GRACES = ((0, 0), (0, 5), (3, 0), (3, 3))
"""Of the gang and of the borrowers."""
ROUNDS = 3
SET_UPS = {
    "stock Kueue": (simulation.Stock, 0),
    "taint and requeue": (simulation.Requeue, 0.8),
    "topology and NoExecute": (simulation.Topology, 10.4),
    "ours": (simulation.Ours, 0.8),
}
"""With the seconds that one restart is taken to cost. The recovery part measures that, or less for ours."""


def trace(path, chance):
    """Days, node and whether a fault begins. Without a file, 584 faults with a median of 20 hours."""
    if not path:
        starts = [(chance.uniform(0, 348), f"n{chance.randrange(simulation.NODES)}") for _ in range(584)]
        ends = [(day + chance.lognormvariate(-0.18, 1.6), node, False) for day, node in starts]
        return sorted([*((day, node, True) for day, node in starts), *ends])
    events = json.loads(path.read_text())
    ids = sorted({event["node_id"] for event in events})
    nodes = dict(zip(ids, chance.sample(range(simulation.NODES), len(ids)), strict=True))
    found = [(e["event_time"], f"n{nodes[e['node_id']]}", e["event_type"] == "fault_start") for e in events]
    return sorted(found, key=lambda event: (event[0], not event[2]))


def replay(world, events, restart_seconds):
    """Yields the day, and the guaranteed and borrowed GPU-hours lost so far."""
    lost = evicted = last = 0
    for day, node, begins in events:
        idle = world.idle_gpus()
        lost, evicted, last = lost + idle[0] * (day - last) * 24, evicted + idle[1] * (day - last) * 24, day
        world.cluster.now = max(world.cluster.now, NOW + day * DAY)
        (world.fail if begins else world.repair)(node)
        world.settle()
        yield day, lost + world.tally["restarted GPUs"] * restart_seconds / 3600, evicted


def plot(curves, source):
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams["svg.fonttype"] = "none"
    figure_ = Figure(figsize=(10, 3.8), layout="constrained")
    titles = ("Guaranteed GPU-hours lost", "Borrower GPU-hours evicted")
    for column, axes in enumerate(figure_.subplots(1, 2), 1):
        for name, points in curves.items():
            axes.plot([point[0] for point in points], [point[column] for point in points], label=name)
        axes.set(title=titles[column - 1], xlabel="Day", yscale="symlog" if column == 1 else "linear", ylim=(0, None))
    axes.legend()
    figure_.suptitle(f"Simulation: 400 nodes, {source}")
    figure_.savefig(OUT / "year.svg", metadata={"Date": None})


async def agrees(world, admitted, claimant, victims):
    """Rebuilds one step's quota on real Kueue, and sees whom it preempts."""

    def item(workload, count=1, gpus=1, extra=None):
        pod_sets = [{"name": "main", "count": count, "template": {"spec": pod_spec(gpus, extra=extra)}}]
        spec = {"queueName": workload.queue or workload.local_queue, "priority": workload.priority, "podSets": pod_sets}
        return kueue_object("Workload", workload.ref.name, spec, "default")

    async def admit(entry):
        age, workload = entry
        usage = {what.resource: f"{n}m" if what.resource == "cpu" else n for what, n in workload.usage.items()}
        assignment = {"name": "main", "count": 1, "flavors": dict.fromkeys(usage, "gpu"), "resourceUsage": usage}
        stamp = {"status": "True", "message": "", "lastTransitionTime": timestamp(1.7e9 - age)}
        status = {"admission": {"clusterQueue": workload.queue, "podSetAssignments": [assignment]}}
        status["conditions"] = [{"type": kind, "reason": kind, **stamp} for kind in ("QuotaReserved", "Admitted")]
        await world.kube.patch(f"{manifests.path_of(item(workload))}/status", {"status": status})

    async def counted():
        queues = (await world.kube.get(manifests.path(manifests.KUEUE, "ClusterQueue")))["items"]
        return sum(found["status"].get("admittedWorkloads", 0) for found in queues) == len(admitted)

    await world.reset()
    await world.apply(flavor(), *simulation.QUEUES)
    # As with a hold, asking for what no queue has leaves the admission to us.
    await in_parallel(world.apply, (item(workload, extra={UNCOVERED: 1}) for workload in admitted))
    seen = world.seen.workloads.items
    await world.until("Kueue's verdicts", lambda: sum("status" in w for w in seen.values()) == len(admitted), 120)
    await in_parallel(admit, enumerate(sorted(admitted, key=lambda workload: workload.preemption_order)))
    await world.until("Kueue to count them", counted, 60)
    await world.apply(item(claimant, claimant.pod_sets[0].count, claimant.pod_sets[0].requests[GPU]))
    await world.waits(claimant.ref.name)
    return world.evicted("Preempted") == sorted(victim.ref.name for victim in victims)


async def stir(world):
    """Any change in a cohort has Kueue try its backlog again within a second. A busy one changes all the time."""
    for turn in itertools.count():
        await world.apply(*queue("busy", 0, cpu=turn % 2))
        await asyncio.sleep(0.25)


async def backlog_admitted(world, cpu, graces, chance):
    """The simulation takes it that the backlog gets none of a requeued gang's quota. With no CPU quota, we park.

    Returns how many waiting borrowers were admitted, and how many running ones were evicted beyond the one needed.
    """
    gang, borrower = ({"grace": seconds} for seconds in graces)
    waiting = [f"waiting-{index}" for index in range(4)]
    await world.reset()
    await world.start(*queue("own", 48, cpu), *queue("lend", 0, reclaim="Never"), nodes=6)
    await world.run(job("gang", "own", 4, pod=gang))
    await world.run(job("b1", "lend", pod=borrower), job("b2", "lend", pod=borrower))
    await world.next_second()
    await world.apply(*(job(name, "lend", pod=borrower) for name in waiting))
    await world.waits(*waiting)
    stirring = asyncio.create_task(stir(world))
    try:
        await asyncio.sleep(1 + chance.random())
        await world.fail_under("gang")
        await world.runs("gang", 4)
    finally:
        stirring.cancel()
    return sum(name in waiting for name in world.seen.reservations), len({"b1", "b2"} & {*world.evicted()}) - 1


async def run(options):
    chance, curves = random.Random(options.seed), {}
    events = trace(options.trace, chance)
    source = "InfiniteHBD fault trace" if options.trace else "synthetic fault trace"
    yield Row(f"simulation on the {source}", len(events) // 2, "faults")
    for name, (kind, restart_seconds) in SET_UPS.items():
        simulated = kind(options.seed)
        curves[name] = list(replay(simulated, events, restart_seconds))
        yield figure(f"{name}: guaranteed GPU-hours lost", curves[name][-1][1])
        yield figure(f"{name}: borrower GPU-hours evicted", curves[name][-1][2])
        for key in (
            "guaranteed restarts",
            "retries",
            "borrowers evicted",
            "their GPUs",
            "borrowers stopped on the failed node",
            "in vain",
            "parked",
            "breaker trips",
        ):
            value, judged = simulated.tally[key], name == "ours" and key in ("in vain", "breaker trips")
            if name == "ours" or key not in ("parked", "breaker trips"):
                yield at_most(f"{name}: {key}", value, "", 0) if judged else figure(f"{name}: {key}", value)
    plot(curves, source)
    async with world_for("year", World.settings_text({})) as world:
        results = [await agrees(world, *sample) for sample in chance.sample(simulated.samples, SAMPLES)]
        races = [await backlog_admitted(world, cpu, graces, chance) for cpu in (256, 0) for graces in GRACES * ROUNDS]
    admitted, beyond = zip(*races, strict=True)
    yield figure(
        f"of {len(races)} recoveries on real Kueue, those in which the backlog got in", sum(map(bool, admitted))
    )
    yield figure("waiting borrowers admitted in those", sum(admitted))
    yield at_most("running borrowers evicted beyond the one needed", sum(beyond), "", 0)
    yield at_most(
        f"of {SAMPLES} sampled steps, those where real Kueue chose other victims", results.count(False), "", 0
    )
