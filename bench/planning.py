"""The planner alone on clusters with no GPU free: CPU seconds for one plan."""

import functools
import gc
import time

from bench.common import at_most, figure
from tests.support.planner import crowds
from tests.support.planner.racks import RackCluster, lent

NODES, PODS, FEW, MANY, BURST = 5000, 1024, 18, 144, 100
RACKS, RACK = 280, 18
LIMIT_SECONDS, LIMIT_GROWTH, REPEATS = 2, 12, 3
GANG = f"a gang of {PODS:,} pods"
SET_UPS = {
    GANG: functools.partial(crowds.one_gang, pods=PODS),
    "the same among scattered 16-pod borrowers": functools.partial(crowds.one_gang, pods=PODS, borrower_pods=16),
    "separate jobs": functools.partial(crowds.many_jobs, jobs=MANY),
    "separate jobs that must wait": functools.partial(crowds.many_jobs, jobs=MANY, pinned=True),
}


def timed(cluster, remembering=False):
    """The least of a few tries, and the plan."""
    cluster.take()
    # The reconciler, too, keeps its long-lived objects out of the collector's way.
    gc.collect()
    gc.freeze()
    times = []
    for _ in range(REPEATS):
        if not remembering:
            cluster.snapshot.memo.clear()
        began = time.process_time()
        plan = cluster.plan()
        times.append(time.process_time() - began)
    gc.unfreeze()
    return min(times), plan


async def run(options):
    for name, build in SET_UPS.items():
        cluster, seconds, waits = build(NODES), {}, name.endswith("wait")
        for failed in (1, FEW, BURST, MANY):
            seconds[failed], plan = timed(crowds.fail(cluster, failed))
            assert {route.has_room for route in plan.routes.values()} == {not waits}
            yield at_most(f"{name}: {failed} of {NODES:,} nodes failed", seconds[failed], "CPU s", LIMIT_SECONDS)
        yield at_most(f"{name}: {MANY} failed over {FEW}", seconds[MANY] / seconds[FEW], "times", LIMIT_GROWTH)
        if waits:
            yield figure(f"{name}: {MANY} failed, the next plan", timed(cluster, remembering=True)[0], "CPU s")
        else:
            lost = sum(victim.devices for route in plan.routes.values() for victim in route.forecast.victims)
            yield figure(f"{name}: {MANY} failed, borrowers parked", lost, "GPUs")
    apart = crowds.fail(crowds.beside_another_cohort(NODES, MANY), MANY)
    whole = timed(crowds.fail(crowds.many_jobs(NODES, MANY), MANY))[0]
    yield figure(
        f"{MANY} failed in one cohort: the plan that another waits for, to one for all",
        timed(apart)[0] / whole,
        "times",
    )
    small, large = (timed(crowds.fail(crowds.many_jobs(n, 1, pinned=True), 1))[0] for n in (NODES // 8, NODES))
    yield at_most(f"a search of every node: {NODES:,} nodes over {NODES // 8}", large / small, "times", LIMIT_GROWTH)
    for name, together in (("a lent spare", 1), ("a whole rack", RACK)):
        cluster = RackCluster(lent([RACK] * RACKS)).lose(*(f"r0-{number}" for number in range(together)))
        seconds, plan = timed(cluster)
        assert len(plan.routes["gang"].forecast.victims) == min(together, 16)
        yield at_most(f"{RACKS} racks, and the gang needs {name}", seconds, "CPU s", LIMIT_SECONDS)
