"""What `history --summary` says: counts and times over a period."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import Any

from msgspec.structs import replace

from backstop_reconciler.model.incidents import RETURNED, WOULD_EVICT, WOULD_REQUEUE, Incident, StoppedJob, hours

FORECASTS_APART = timedelta(minutes=1)
"""A forecast has no length. Two for one borrower that are closer than this count as one."""


def _spread(seconds: Iterable[float]) -> dict[str, float | None]:
    found = sorted(seconds)

    def at(part: float) -> float | None:
        return round(found[math.ceil(part * len(found)) - 1], 3) if found else None

    return {"count": len(found), "median": at(0.5), "p90": at(0.9), "max": at(1)}


def _once(jobs: Iterable[StoppedJob]) -> list[StoppedJob]:
    """A job that two nodes hit together is in both their incidents, so waits that overlap are joined."""
    found: list[StoppedJob] = []
    for job in sorted(jobs, key=lambda job: (job.uid, job.since)):
        last, slack = found[-1] if found else None, FORECASTS_APART if job.how == WOULD_EVICT else timedelta()
        if not last or last.uid != job.uid or (last.until and job.since > last.until + slack):
            found.append(job)
        elif last.until and (not job.until or job.until > last.until):
            found[-1] = replace(job, since=last.since)
    return found


def _repeat_gpus(incidents: Sequence[Incident]) -> list[dict[str, Any]]:
    """GPUs are told apart by serial, so that one is known again after it has been moved to another node."""
    nodes = dict[str, list[str]]()
    for incident in incidents:
        for serial in {fault.serial or fault.uuid for fault in incident.faults if fault.kind == "gpu"} - {""}:
            nodes.setdefault(serial, []).append(incident.node)
    ranked = sorted(nodes.items(), key=lambda entry: -len(entry[1]))
    return [{"serial": serial, "incidents": len(on), "nodes": sorted(set(on))} for serial, on in ranked if len(on) > 1]


def _repeat_nodes(incidents: Sequence[Incident]) -> list[dict[str, Any]]:
    by_node = Counter[str]()
    for incident in incidents:
        by_node[incident.node] += 1 + incident.repeats
    return [{"node": node, "incidents": count} for node, count in by_node.most_common() if count > 1]


def _durations(incidents: Sequence[Incident], affected: Sequence[StoppedJob]) -> dict[str, Any]:
    # The time between the openings of a flapping node's incident was not spent on a repair.
    repaired = (i for i in incidents if i.state == RETURNED and not i.repeats)
    return {
        "secondsToRecover": _spread(
            3600 * hours(j.since, j.until) for j in affected if j.until and j.outcome == "Recovered"
        ),
        "secondsToRepair": _spread(3600 * hours(i.started_at, i.ended_at) for i in repaired if i.ended_at),
    }


def _queues(
    affected: Sequence[StoppedJob], evicted: Sequence[StoppedJob], now: datetime, start: datetime | None
) -> list[dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for key, jobs in (("affected", affected), ("evicted", evicted)):
        for job in jobs:
            row = found.setdefault(job.queue, {"queue": job.queue, "affected": 0, "evicted": 0, "gpuHours": 0})
            row[key] += 1
            row["gpuHours"] += job.gpus * hours(max(job.since, start or job.since), job.until or now)
    rows = sorted(found.values(), key=lambda row: -row["gpuHours"])
    return [row | {"gpuHours": round(row["gpuHours"], 4)} for row in rows]


def cost(found: Sequence[Incident], now: datetime) -> dict[str, Any]:
    """To the jobs that these incidents stopped."""
    stops = _once(job for i in found for job in (*i.affected, *i.evicted) if job.how != WOULD_EVICT)
    return {
        "stops": len(stops),
        "seconds": round(sum(3600 * hours(job.since, job.until or now) for job in stops), 3),
        "gpuHours": round(sum(job.gpu_hours(now) for job in stops), 4),
    }


def summary(found: Sequence[Incident], now: datetime, start: datetime | None = None) -> dict[str, Any]:
    """Drills, maintenance and stalls are counted, and left out of all the rest. Hours count from `start`."""
    real = [incident for incident in found if incident.is_failure]
    faults = [fault for incident in real for fault in incident.faults]
    affected, evicted = _once(j for i in real for j in i.affected), _once(j for i in real for j in i.evicted)
    return {
        "incidents": len(real),
        "open": sum(not incident.ended_at for incident in real),
        "drills": sum(incident.drill for incident in found),
        "maintenance": sum(incident.maintenance for incident in found),
        "stalls": sum(bool(incident.stalled_job) for incident in found),
        "gpuHours": round(sum(i.node_gpu_hours_since(start or i.started_at, now) for i in real), 4),
        "faultsByKind": dict(Counter(fault.kind for fault in faults).most_common()),
        "faultsByReason": dict(Counter(fault.reason for fault in faults).most_common()),
        **_durations(real, affected),
        "repeatNodes": _repeat_nodes(real),
        "repeatGpus": _repeat_gpus(real),
        "queues": _queues(affected, [job for job in evicted if job.how != WOULD_EVICT], now, start),
        "enforceWouldHave": _enforce_would_have(real, affected, evicted),
    }


def _enforce_would_have(
    incidents: Sequence[Incident], affected: Sequence[StoppedJob], evicted: Sequence[StoppedJob]
) -> dict[str, int]:
    return {
        "fenced": sum(incident.observed for incident in incidents),
        "requeued": sum(job.how == WOULD_REQUEUE for job in affected),
        "evicted": sum(job.how == WOULD_EVICT for job in evicted),
    }
