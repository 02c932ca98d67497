"""Sound manifests, and seeded ways to break one thing in them. Nothing here says whether Kueue minds."""

import copy
import random

from backstop_sandbox.objects import GPU, cohort, flavor, group, kueue_object, queue

ODD = [None, "", "Not A Name", "absent", -1, 10**6, "Never", "Any", "Exists", "TryNextFlavor", [], {}]
EXTRAS = [
    ("ClusterQueue", ("preemption", "borrowWithinCohort"), {"policy": "LowerPriority"}),
    ("ClusterQueue", ("flavorFungibility",), {"preference": "BorrowingOverPreemption"}),
    ("ClusterQueue", ("admissionChecksStrategy",), {"admissionChecks": [{"name": "absent"}]}),
    ("ClusterQueue", ("admissionChecksStrategy",), {"admissionChecks": [{"name": "a", "onFlavors": ["absent"]}]}),
    ("ClusterQueue", ("stopPolicy",), "Hold"),
    ("ClusterQueue", ("concurrentAdmissionPolicy",), {"migration": {"mode": "Odd"}}),
    ("ResourceFlavor", ("topologyName",), "absent"),
    ("ResourceFlavor", ("nodeLabels",), {f"label-{n}": "x" for n in range(9)}),
]


def sound(name):
    gpus, cpus = group({GPU: 8}, name), group({"cpu": 8, "memory": "8Gi"}, f"{name}-host")
    gpus["flavors"][0]["resources"][0] |= {"borrowingLimit": 4, "lendingLimit": 4}
    selector = {"matchExpressions": [{"key": "team", "operator": "NotIn", "values": ["other"]}]}
    more = {"namespaceSelector": selector, "fairSharing": {"weight": 2}, "queueingStrategy": "StrictFIFO"}
    taint = {"key": "pool", "value": "gpu", "effect": "NoSchedule"}
    return [
        flavor(name, nodeLabels={"pool": "gpu"}, nodeTaints=[taint], tolerations=[taint | {"operator": "Equal"}]),
        kueue_object("ResourceFlavor", f"{name}-host", {}),
        cohort(name),
        *queue(name, 0, cohort=name, resourceGroups=[gpus, cpus], **more),
    ]


def _slots(value):
    for key, below in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(below, dict | list):
            yield from _slots(below)


def broken(seed):
    """The manifests, and what was done to them."""
    rng, items = random.Random(seed), copy.deepcopy(sound(f"q{seed}"))
    if rng.random() < 0.15:
        kind, path, value = rng.choice(EXTRAS)
        holder = next(item for item in items if item["kind"] == kind)["spec"]
        for key in path[:-1]:
            holder = holder[key]
        holder[path[-1]] = value
        return items, f"set {path}"
    holder, key = rng.choice([slot for item in items for slot in _slots(item["spec"])])
    way = rng.choice(["remove", "replace", "replace", "repeat" if isinstance(holder, list) else "misspell"])
    if way == "replace":
        holder[key] = rng.choice(ODD)
        return items, f"set {key} to {holder[key]!r}"
    value = holder.pop(key)
    if way == "repeat":
        holder += [value, value]
    elif way == "misspell":
        holder[f"{key}s"] = value
    return items, f"{way} {key}"
