"""What `history` says of each incident."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from backstop_reconciler.model.incidents import (
    WOULD_EVICT,
    Incident,
    PastFault,
    StoppedJob,
)
from backstop_reconciler.status import advice

SHORT_NAMES = {"deploy": "deployment", "sts": "statefulset", "lws": "leaderworkerset", "wl": "workload", "vcjob": "job"}
FAULT_FIELDS = PastFault.__struct_fields__[PastFault.__struct_fields__.index("device") : -1]


def is_named(job: StoppedJob, wanted: str) -> bool:
    """By NAME, KIND/NAME or NAMESPACE/NAME, of the job or of anything above its pods."""
    prefix, _, name = wanted.rpartition("/")
    kind = prefix.lower().partition(".")[0]
    kind = SHORT_NAMES.get(kind, kind)
    # A job on Volcano, and one that an earlier release recorded, has no owners listed.
    own = job.job.partition("/")[2]
    for its_kind, _, its_name in (owner.partition("/") for owner in job.owners or (f"Job/{own}",)):
        if its_name == name and (prefix in ("", job.namespace) or kind in (its_kind.lower(), f"{its_kind.lower()}s")):
            return True
    return own == name and prefix in ("", job.namespace)


def selected(
    found: Iterable[Incident], node: str | None, since: datetime | None, namespace: str | None, job: str | None = None
) -> list[Incident]:
    """The oldest first. With a namespace or a job, only those that stopped such a job, and only those jobs."""

    def own(jobs: tuple[StoppedJob, ...]) -> tuple[StoppedJob, ...]:
        return tuple(j for j in jobs if (not namespace or j.namespace == namespace) and (not job or is_named(j, job)))

    kept = [i for i in found if node in (None, i.node) and not (since and i.ended_at and i.ended_at < since)]
    if namespace or job:
        narrowed = ((i, own(i.affected), own(i.evicted)) for i in kept)
        kept = [replace(i, affected=hit, evicted=evicted) for i, hit, evicted in narrowed if hit or evicted]
    return sorted(kept, key=lambda incident: (incident.started_at, incident.node))


def shown(moment: datetime | None) -> str | None:
    return f"{moment.isoformat()[:19]}Z" if moment else None


def _names(jobs: Iterable[StoppedJob]) -> list[str]:
    return list(dict.fromkeys(job.job for job in jobs))


def _job(job: StoppedJob, now: datetime) -> dict[str, Any]:
    return {
        **{name: getattr(job, name) for name in ("job", "queue", "gpus", "how", "outcome", "why")},
        "owners": list(job.owners),
        "whatToSet": advice.what_to_set(job),
        "since": shown(job.since),
        "until": shown(job.until),
        "gpuHours": round(job.gpu_hours(now), 4),
        "seconds": round((job.until - job.since).total_seconds(), 3) if job.until else None,
    }


def described(incident: Incident, now: datetime) -> dict[str, Any]:
    """`evicted` names only the jobs that really were evicted."""
    return {
        "name": incident.name,
        "node": incident.node,
        "state": incident.state,
        "startedAt": shown(incident.started_at),
        "endedAt": shown(incident.ended_at),
        "drill": incident.drill,
        "maintenance": incident.maintenance,
        "stall": bool(incident.stalled_job),
        "domain": incident.domain,
        "together": list(incident.together),
        "observed": incident.observed,
        "gpuHours": round(incident.node_gpu_hours(now), 4),
        "faults": [
            {name: getattr(fault, name) for name in FAULT_FIELDS} | {"since": shown(fault.since)}
            for fault in incident.faults
        ],
        "affected": _names(incident.affected),
        "evicted": _names(job for job in incident.evicted if job.how != WOULD_EVICT),
        "wouldEvict": _names(job for job in incident.evicted if job.how == WOULD_EVICT),
        "recoveries": [_job(job, now) for job in incident.affected],
        "evictions": [_job(job, now) for job in incident.evicted],
        "holds": [
            {"queue": h.queue, "resource": h.resource, "amount": h.amount, "observed": h.observed}
            for h in incident.holds
        ],
        "repairs": [{"at": shown(s.at), "phase": s.phase, "action": s.action, "why": s.why} for s in incident.repairs],
        "repeats": incident.repeats,
        "cut": incident.cut,
    }
