"""Queues and Workloads as Kueue's own configuration changes them."""

import dataclasses
from collections import Counter
from typing import Any

from backstop_core import quantity
from backstop_core.errors import BackstopError
from backstop_reconciler.cluster.inputs.normal import at, listed_at
from backstop_reconciler.model.queueing import PodSet, Queue, Workload


def queues(config: Any, found: list[Queue]) -> list[Queue]:
    fair = at(config, "fairSharing")
    # In v1beta2 the section's presence turns it on.
    if isinstance(fair, dict) and fair.get("enable", str(config.get("apiVersion")).endswith("2")):
        return [dataclasses.replace(q, policy=dataclasses.replace(q.policy, fair_sharing=True)) for q in found]
    return found


def workloads(config: Any, found: list[Workload]) -> list[Workload]:
    excluded = tuple(map(str, listed_at(config, "resources", "excludeResourcePrefixes")))
    try:
        rules = {
            str(at(rule, "input")): (at(rule, "strategy") == "Replace", quantity.parse_all(at(rule, "outputs") or {}))
            for rule in listed_at(config, "resources", "transformations")
        }
    except (ValueError, TypeError, AttributeError) as error:
        raise BackstopError(f"Kueue's Configuration: resources.transformations: {error}") from error
    made = {name for _, outputs in rules.values() for name in outputs}

    def charged(pod_set: PodSet) -> PodSet:
        asked = {name: amount for name, amount in pod_set.charge.items() if not name.startswith(excluded)}
        charge = Counter(asked)
        # Kueue's own figures, where a Workload has them, are already transformed.
        if made.isdisjoint(asked) and not pod_set.flavors:
            for name in rules.keys() & asked.keys():
                replaces, outputs = rules[name]
                charge.update(
                    {output: rate * asked[name] // quantity.parse(name, 1) for output, rate in outputs.items()}
                )
                if replaces:
                    charge[name] -= asked[name]
        return dataclasses.replace(pod_set, charge=dict(+charge))

    return (
        [dataclasses.replace(w, pod_sets=tuple(map(charged, w.pod_sets))) for w in found]
        if excluded or rules
        else found
    )
