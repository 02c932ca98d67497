"""`make soak`: any number of generated clusters, through the planner alone and on real Kueue."""

import argparse
import asyncio
import functools
import multiprocessing
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from backstop_sandbox import tools
from tests.simulation import exiting, hostile, judging, maintenance, racks, real, recipes, simulated, unkind
from tests.support.planner import racks as planner_racks
from tests.support.sandbox import racks as real_racks
from tests.support.sandbox.lending import new_world


class Kind(NamedTuple):
    title: str
    draw: Callable
    on_planner: Callable = simulated.run
    on_real_kueue: Callable | None = None


def _drawn(**more):
    return functools.partial(recipes.draw, **more)


KINDS = {
    "plain": Kind("plain", _drawn(), on_real_kueue=real.run),
    "rules": Kind("with placement rules", _drawn(rules=True), on_real_kueue=real.run),
    "replace": Kind("with jobs that have a pod replaced", _drawn(opting_in=True), on_real_kueue=real.run),
    "scope": Kind("with ignored and protected queues, and observed nodes", _drawn(scoped=True), on_real_kueue=real.run),
    "unkind": Kind(
        "with every way of failing, pods that cannot end and tenants' settings", _drawn(unkind=True), unkind.run
    ),
    "exiting": Kind("with every kind of Job and every exit code", _drawn(exiting=True), exiting.run),
    "hostile": Kind("with a backlog that races our writes, and pods that linger", _drawn(hostile=True), hostile.run),
    "maintenance": Kind("with nodes that are due for maintenance", _drawn(maintenance=True), maintenance.run),
    "racks": Kind("with NVLink racks", racks.draw, planner_racks.run, real_racks.run),
}


def report(title, tallies):
    """Prints the counts, with the seeds of each breach. Returns whether there was one."""
    total = sum(tallies.values(), Counter())
    print(f"\n{title}: {len(tallies)} clusters")
    for key, count in sorted(total.items()):
        seeds = [seed for seed, tally in tallies.items() if key in tally and key in judging.WRONG]
        print(f"{count:7}  {key}" + (f" (seeds {seeds[:20]})" if seeds else ""), flush=True)
    return any(total[key] for key in judging.WRONG)


async def on_real_kueue(run, drawn):
    tallies = {}
    async with new_world(await tools.install(), Path(tempfile.mkdtemp(prefix="soak-"))) as world:
        print(f"\nThe sandbox's logs are in {world.folder}")
        # Adding a node takes seconds, so clusters of one size run together.
        for recipe in sorted(drawn, key=lambda recipe: recipe.nodes):
            await world.reset()
            tallies[recipe.seed] = await run(world, recipe)
            print(f"{len(tallies)} of {len(drawn)}, seed {recipe.seed}: {dict(tallies[recipe.seed])}", flush=True)
        world.check_log()
    return tallies


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--clusters", "--real", "--seed"):
        parser.add_argument(flag, type=int, default=0)
    parser.add_argument("--only", choices=KINDS, help="One kind of cluster, not all.")
    options, wrong = parser.parse_args(), False
    kinds = [KINDS[name] for name in KINDS if options.only in (None, name)]
    seeds = range(options.seed, options.seed + options.clusters)
    with multiprocessing.Pool() as pool:
        for kind in kinds if seeds else ():
            tallies = pool.map(kind.on_planner, list(map(kind.draw, seeds)), 50)
            wrong |= report(f"The planner alone, {kind.title}", dict(zip(seeds, tallies, strict=True)))
    for kind in (kind for kind in kinds if options.real and kind.on_real_kueue):
        drawn = [kind.draw(options.seed + index) for index in range(options.real)]
        wrong |= report(f"Real Kueue, {kind.title}", asyncio.run(on_real_kueue(kind.on_real_kueue, drawn)))
    sys.exit(wrong)


if __name__ == "__main__":
    main()
