"""The InfiniteHBD fault trace, or a seeded one like it, in the trace's own format."""

import json
import random

DAY = 86400
KINDS = {
    "GPU DBE(Double Bit ECC) > Threshold": "GPU",
    "GPU Lost": "GPU",
    "GPU PCI link width low": "GPU",
    "NIC Lost": "NIC",
    "Unknown Error": "Unknown Error",
}


def synthetic(seed, faults=584):
    """On few nodes, so that some faults overlap."""
    chance, events = random.Random(seed), []
    for _ in range(faults):
        day, words = chance.uniform(0, 348), chance.choice(list(KINDS))
        fault = {"node_id": f"n{chance.randrange(faults // 10)}", "fault_type": {"Class": KINDS[words], "Desc": words}}
        events.append(fault | {"event_time": day, "event_type": "fault_start"})
        events.append(fault | {"event_time": day + chance.lognormvariate(-0.18, 1.6), "event_type": "fault_end"})
    return in_order(events)


def in_order(events):
    """A fault of no length begins before it ends."""
    return sorted(events, key=lambda event: (event["event_time"], event["event_type"] == "fault_end"))


def load(options):
    return in_order(json.loads(options.trace.read_text())) if options.trace else synthetic(options.seed)
