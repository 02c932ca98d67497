"""A fault trace through the repair's state machine: the GPU-hours that lie idle with and without `auto`.

This is a simulation. The trace says only when each outage began and ended, so all below is assumed.
"""

import dataclasses
import random

from backstop_core.faults import Attempt
from backstop_core.settings import Settings
from backstop_reconciler.repair import machine
from backstop_reconciler.repair.guard import Facts
from backstop_reconciler.repair.needs import Need
from bench import trace
from bench.common import figure

GPUS = 8
NEEDS = {
    **dict.fromkeys(("GPU DBE(Double Bit ECC) > Threshold", "GPU xid Error"), "reset"),
    **dict.fromkeys(("GPU Lost", "GPU device unknow error", "nvidia-smi Timeout"), "reboot"),
}
"""No other fault is repaired by us."""
TAKES = {"reset": 60, "reboot": 600}
CURES = (0.25, 0.5, 0.75)
"""The share of those faults that a reset or reboot can cure. The rest last as long as in the trace."""
TICK = 10
SETTINGS = Settings.model_validate({"repair": {"mode": "auto"}})


def outages(events):
    """Node, start, end, and the repair that its first fault needs."""
    depth, began = {}, {}
    for event in events:
        node, at = event["node_id"], event["event_time"] * trace.DAY
        depth[node] = depth.get(node, 0) + (1 if event["event_type"] == "fault_start" else -1)
        began.setdefault(node, (at, NEEDS.get(event["fault_type"]["Desc"])))
        if not depth[node]:
            start, need = began.pop(node)
            yield node, start, at, need


def repaired(record, start, end, need, curable, free_at):
    """The node's record, when it was back, and until when it had the one turn. A person still comes at `end`."""
    faulty = Facts(need=Need(need), faulty=True, may_repair=True)
    facts, now = faulty, start
    while now < end:
        record = machine.advance(record, dataclasses.replace(facts, has_turn=now >= free_at), SETTINGS, now)
        if record.phase == "returned":
            return record, now, now
        if record.is_final:
            break
        if record.phase == "repairing":
            now += TAKES[record.action]
            facts = dataclasses.replace(faulty, need=None, boot_id=str(now), attempt=Attempt(record.request, "done"))
        elif record.phase == "verifying":
            now += SETTINGS.detection.clear_after
            facts = dataclasses.replace(facts, need=None if curable else faulty.need, faulty=not curable)
        else:
            now += TICK
    return None, end, max(free_at, min(now, end))


def idle_hours(found, cures, chance):
    records, free_at, idle = {}, 0, 0
    for node, start, end, need in sorted(found, key=lambda outage: outage[1]):
        if need:
            records[node], end, free_at = repaired(
                records.get(node), start, end, need, chance.random() < cures, free_at
            )
        idle += GPUS * (end - start) / 3600
    return idle


async def run(options):
    found = list(outages(trace.load(options)))
    ours = [outage for outage in found if outage[3]]
    yield figure(f"outages in the {'InfiniteHBD' if options.trace else 'synthetic'} trace", len(found))
    yield figure("those that need a reset or reboot", len(ours))
    yield figure("idle without auto", sum(GPUS * (end - start) / 3600 for _, start, end, _ in found), "GPU-hours")
    yield figure("of that, for those", sum(GPUS * (end - start) / 3600 for _, start, end, _ in ours), "GPU-hours")
    for cures in CURES:
        mean = sum(idle_hours(found, cures, random.Random(seed)) for seed in range(100)) / 100
        yield figure(f"idle with auto, if {cures:.0%} of those can be cured", mean, "GPU-hours")
