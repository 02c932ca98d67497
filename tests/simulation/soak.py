"""`make soak`: any number of generated clusters, through the planner alone and on real Kueue."""

import argparse
import asyncio
import multiprocessing
import sys
import tempfile
from collections import Counter
from pathlib import Path

from backstop_sandbox import tools
from tests.simulation import exiting, hostile, judging, maintenance, real, recipes, simulated, unkind
from tests.support.sandbox.lending import new_world

KINDS = {
    "plain": ("plain", {}),
    "rules": ("with placement rules", {"rules": True}),
    "replace": ("with jobs that have a pod replaced", {"opting_in": True}),
    "scope": ("with ignored and protected queues, and observed nodes", {"scoped": True}),
    "unkind": ("with every way of failing, pods that cannot end and tenants' settings", {"unkind": True}),
    "exiting": ("with every kind of Job and every exit code", {"exiting": True}),
    "hostile": ("with a backlog that races our writes, and pods that linger", {"hostile": True}),
    "maintenance": ("with nodes that are due for maintenance", {"maintenance": True}),
}
PLANNER_ONLY = {"unkind": unkind.run, "exiting": exiting.run, "hostile": hostile.run, "maintenance": maintenance.run}


def report(title, tallies):
    """Prints the counts, with the seeds of each breach. Returns whether there was one."""
    total = sum(tallies.values(), Counter())
    print(f"\n{title}: {len(tallies)} clusters")
    for key, count in sorted(total.items()):
        seeds = [seed for seed, tally in tallies.items() if key in tally and key in judging.WRONG]
        print(f"{count:7}  {key}" + (f" (seeds {seeds[:20]})" if seeds else ""), flush=True)
    return any(total[key] for key in judging.WRONG)


async def on_real_kueue(drawn):
    tallies = {}
    async with new_world(await tools.install(), Path(tempfile.mkdtemp(prefix="soak-"))) as world:
        print(f"\nThe sandbox's logs are in {world.folder}")
        # Adding a node takes seconds, so clusters of one size run together.
        for recipe in sorted(drawn, key=lambda recipe: recipe.nodes):
            await world.reset()
            tallies[recipe.seed] = await real.run(world, recipe)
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
        for title, more in kinds if seeds else ():
            run = next((PLANNER_ONLY[key] for key in more if key in PLANNER_ONLY), simulated.run)
            tallies = pool.map(run, [recipes.draw(seed, **more) for seed in seeds], 50)
            wrong |= report(f"The planner alone, {title}", dict(zip(seeds, tallies, strict=True)))
    for title, more in (kind for kind in kinds if options.real and PLANNER_ONLY.keys().isdisjoint(kind[1])):
        drawn = [recipes.draw(options.seed + index, **more) for index in range(options.real)]
        wrong |= report(f"Real Kueue, {title}", asyncio.run(on_real_kueue(drawn)))
    sys.exit(wrong)


if __name__ == "__main__":
    main()
