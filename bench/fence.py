"""From the Xid to the whole gang on healthy GPUs: ours, the floor, and what Kueue does without us."""

import asyncio
import itertools
import json
import math
import random
import statistics
import time
from collections import defaultdict
from typing import NamedTuple

from backstop_core.mirror import Mirror
from bench.common import Row, at_most, figure, percentile, world_for
from bench.pools import FLOOR, HOSTS, KUBELET_PERIOD, OURS, REQUEUE, STOCK, TOPOLOGY, Pool, median, rows, side_by_side

SIZES = (2, 16)
"""The gang's nodes."""
OVER_THE_FLOOR = 1.2
CONFLICT = ", the kubelet writing at once"
"""The worst moment for us: its update conflicts with our taint, which unlike the floor's has a resourceVersion."""


class Effort(NamedTuple):
    graces: tuple[int, ...] = (5, 30)
    """Besides 0."""
    quick_trials: int = 51
    """With no grace period, single trials differ by more than the target allows, so the median needs many."""
    slow_trials: int = 3
    fences: int = 100
    scheduler_lag: int = 45
    """For so long after it starts, the reconciler probes the scheduler before it requeues. No trial is made then."""
    closest_trials: int = 201
    """For the smallest gang with no grace period, which comes too close to the target for `quick_trials` to decide."""


SMOKE = Effort((3,), 2, 1, 3, 0, 2)


async def in_turn(pools, trials, chance, kubelet_period=KUBELET_PERIOD):
    """With no grace period. Ours and the floor alternate, so that whatever else the machine does falls on both."""
    for pool in pools * trials:
        await pool.fill(0)
        await asyncio.sleep(1 + chance.random() / 2)
        yield pool.way, await pool.trial(0, kubelet_period)
        await pool.empty()


async def fences(world, node, count):
    """Milliseconds from the line being written to a watch showing the taint."""
    tainted, found = asyncio.Event(), []

    def changed(old, new):
        (tainted.set if new and new["spec"].get("taints") else tainted.clear)()

    watch = Mirror(world.kube, "/api/v1/nodes", json.loads, changed, query={"fieldSelector": f"metadata.name={node}"})
    watching = asyncio.create_task(watch.run())
    for _ in range(count):
        await asyncio.sleep(0.3)
        began = time.monotonic()
        world.box.machines[node].hardware.log("NVRM: Xid (PCI:0000:1a:00): 48, pid=1, name=a, An uncorrectable error")
        async with asyncio.timeout(30):
            await tainted.wait()
        found.append(1000 * (time.monotonic() - began))
        await asyncio.sleep(0.2)
        await world.clear(node)
    watching.cancel()
    return found


async def measure(world, size, effort, chance):
    """The outcomes by grace period and way."""
    found, numbers = defaultdict(lambda: defaultdict(list)), itertools.count()

    async def built(*ways):
        pools = [Pool(world, f"g{size}p{next(numbers)}", way, size) for way in ways]
        await asyncio.gather(*(pool.build() for pool in pools))
        return pools

    # The other pools come later, since their nodes' heartbeats would weigh on the quick trials.
    pools = await built(OURS, FLOOR)
    trials = effort.closest_trials if size == SIZES[0] else effort.quick_trials
    async for way, outcome in in_turn(pools, trials, chance):
        found[0][way].append(outcome)
    if size == SIZES[0]:
        async for way, outcome in in_turn(pools, effort.quick_trials, chance, kubelet_period=0):
            found[0][way + CONFLICT].append(outcome)
    pools += await built(TOPOLOGY, *(OURS, FLOOR, TOPOLOGY) * (effort.slow_trials - 1))
    hopeless = await built(STOCK, REQUEUE) if size == SIZES[0] else []
    slow_anyway = hopeless + [pool for pool in pools if pool.way == TOPOLOGY]
    for grace, among in ((0, slow_anyway), *((grace, pools) for grace in effort.graces)):
        for way, outcome in await side_by_side(among, grace):
            found[grace][way].append(outcome)
    await asyncio.gather(*(pool.remove() for pool in (*pools, *hopeless)))
    return found


def over_the_floor(ours, floor):
    return median(ours) / median(floor) if median(floor) < math.inf else math.inf


def likely_range(ours, floor, chance):
    """Where 90% of the ratios fall when the pairs of trials are drawn again at random (a bootstrap)."""
    pairs = list(zip(ours, floor, strict=True))
    ratios = [over_the_floor(*zip(*chance.choices(pairs, k=len(pairs)), strict=True)) for _ in range(2000)]
    return f"{percentile(ratios, 0.05):.2f} to {percentile(ratios, 0.95):.2f}"


async def run(options):
    chance, effort = random.Random(options.seed), SMOKE if options.smoke else Effort()
    settings = {"recovery": {"schedulerLag": f"{effort.scheduler_lag}s"}, "breaker": {"nodes": 1000}}
    async with world_for("recovery", json.dumps(settings)) as world:
        settled = time.monotonic() + effort.scheduler_lag
        await world.apply(HOSTS)
        await world.box.add_machines({"fenced": 8})
        latencies = await fences(world, "fenced", effort.fences)
        await world.box.remove_machine("fenced")
        yield figure("Xid to taint: median", statistics.median(latencies), "ms")
        yield at_most("Xid to taint: p99", percentile(latencies, 0.99), "ms", 50)
        await asyncio.sleep(settled - time.monotonic())
        for size in SIZES:
            for grace, by_way in (await measure(world, size, effort, chance)).items():
                name, ours = f"{size} nodes, grace {grace} s", median(by_way[OURS])
                for way, outcomes in by_way.items():
                    for row in rows(f"{name}, {way}", outcomes):
                        yield row
                over = over_the_floor(by_way[OURS], by_way[FLOOR])
                yield at_most(f"{name}: ours over the floor", over, "times", OVER_THE_FLOOR)
                if grace == 0:
                    likely = likely_range(by_way[OURS], by_way[FLOOR], chance)
                    yield Row(f"{name}: ours over the floor, 90% interval", likely, "times")
                if OURS + CONFLICT in by_way:
                    over = over_the_floor(by_way[OURS + CONFLICT], by_way[FLOOR + CONFLICT])
                    yield figure(f"{name}: ours over the floor{CONFLICT}", over, "times")
                yield figure(f"{name}: the best stock set-up over ours", median(by_way[TOPOLOGY]) / ours, "times")
