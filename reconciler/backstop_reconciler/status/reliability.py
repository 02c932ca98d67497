"""How reliable the fleet was over a period. The incidents are set against the nodes that it has today."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from backstop_reconciler.fleet.capacity_drops import inventory
from backstop_reconciler.model.incidents import Incident, hours
from backstop_reconciler.model.kubernetes import Node
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.planning.scheduler_list import SCHEDULERS
from backstop_reconciler.status.history import shown

PRODUCT_LABEL = "nvidia.com/gpu.product"
UNKNOWN = "unknown"


class Fleet(NamedTuple):
    nodes: Mapping[str, tuple[str, int]]
    """By name, the model and the number of each node's GPUs."""
    spare_quota: int | None = None
    """That of `spareQueues`, and the GPUs for which no queue has quota. None if no scheduler tells its quotas."""


def _model(node: Node) -> str:
    told = (gpu.model for gpu in node.record.inventory.gpus if gpu.model) if node.record else iter(())
    return next(told, node.labels.get(PRODUCT_LABEL, UNKNOWN))


def fleet_of(view: ClusterView, only: str | None = None) -> Fleet:
    """`only` names one node."""
    sizes = ((node, sum(inventory(node, view.settings).values())) for node in view.snapshot.nodes if not node.ignored)
    nodes = {node.name: (_model(node), gpus) for node, gpus in sizes if gpus}
    if only:
        return Fleet({only: nodes[only]} if only in nodes else {})
    quotas = [pair for name in view.snapshot.parts for pair in SCHEDULERS[name].gpu_quotas(view)]
    unpromised = max(0, sum(gpus for _, gpus in nodes.values()) - sum(gpus for _, gpus in quotas))
    spare = sum(gpus for name, gpus in quotas if name in view.settings.recovery.spare_queues)
    return Fleet(nodes, spare + unpromised if quotas else None)


def _most_down(failures: Sequence[Incident], start: datetime, now: datetime) -> tuple[int, datetime | None]:
    changes = Counter[datetime]()
    for incident in failures:
        end = incident.ended_at or now
        # An incident of an earlier release has only its GPU-hours.
        average = round(incident.gpu_hours / whole) if (whole := hours(incident.started_at, end)) else 0
        gpus = max(incident.most_idle_gpus, incident.idle_gpus) or average
        changes[max(start, incident.started_at)] += gpus
        changes[max(start, end)] -= gpus
    times = sorted(changes)
    down = zip(itertools.accumulate(changes[at] for at in times), times, strict=True)
    return max(((gpus, at) for gpus, at in down if gpus), key=lambda pair: pair[0], default=(0, None))


def _models(failures: Sequence[Incident], fleet: Fleet, start: datetime, now: datetime) -> list[dict[str, Any]]:
    """Only a GPU's own fault counts against its model, and not that of a NIC, a host or a dead node."""
    gpus, failed = Counter[str](), Counter[str]()
    for model, count in fleet.nodes.values():
        gpus[model] += count
    for incident in (incident for incident in failures if incident.started_at >= start):
        own = [fault for fault in incident.faults if fault.kind == "gpu"]
        failures_of_gpus = sum(fault.severity == "failed" or fault.reason == incident.reason for fault in own)
        if failures_of_gpus:
            failed[own[0].model or fleet.nodes.get(incident.node, (UNKNOWN, 0))[0]] += min(
                1 + incident.repeats, failures_of_gpus
            )
    span = hours(start, now)
    return [
        {"model": model, "gpus": gpus[model], "failures": failed[model]}
        | {"hoursBetweenFailures": round(span / failed[model], 2) if failed[model] else None}
        | {
            "gpuHoursBetweenFailures": round(gpus[model] * span / failed[model], 2)
            if failed[model] and gpus[model]
            else None
        }
        for model in sorted(gpus | failed)
    ]


def over(found: Sequence[Incident], fleet: Fleet, start: datetime, now: datetime) -> dict[str, Any]:
    """With a fleet of no nodes, as a job's owner sees it, only the period is known."""
    failures = [i for i in found if i.is_failure and (i.ended_at or now) >= start] if fleet.nodes else []
    gpus = sum(count for _, count in fleet.nodes.values())
    offered, idle = gpus * hours(start, now), sum(incident.node_gpu_hours_since(start, now) for incident in failures)
    most, at = _most_down(failures, start, now)
    return {
        "period": {"from": shown(start), "to": shown(now), "hours": round(hours(start, now), 2)},
        "gpus": gpus or None,
        "availability": round(max(0, 1 - idle / offered), 6) if offered else None,
        "mostDown": {"gpus": most if gpus else None, "at": shown(at), "spareQuota": fleet.spare_quota},
        "models": _models(failures, fleet, start, now),
    }
