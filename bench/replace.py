"""GPU-seconds lost when one pod is replaced, when the whole gang is requeued, and with Kueue's own node swap."""

import asyncio
import json
from collections import defaultdict

from bench.common import world_for
from bench.pools import HOSTS, OURS, REPLACE, SWAPS, Pool, rows, side_by_side

SIZE = 4


async def run(options):
    graces, trials = ((3,), 1) if options.smoke else ((5, 30), 3)
    settings = {"recovery": {"schedulerLag": "0s"}, "breaker": {"nodes": 1000}}
    async with world_for("replace", json.dumps(settings)) as world:
        await world.apply(HOSTS)
        pools = [Pool(world, f"p{number}", way, SIZE) for number, way in enumerate((REPLACE, OURS, *SWAPS) * trials)]
        await asyncio.gather(*(pool.build() for pool in pools))
        for grace in graces:
            found = defaultdict(list)
            for way, outcome in await side_by_side(pools, grace):
                found[way].append(outcome)
            for way, outcomes in found.items():
                for row in rows(f"grace {grace} s, {way}", outcomes):
                    yield row
