"""What each namespace may know of an incident: its own jobs, and the fault that stopped them."""

from msgspec.structs import replace

from backstop_reconciler.model.directory import Directory
from backstop_reconciler.model.incidents import Incident, PastFault, StoppedJob


class _AnyNamespace:
    """A message may name a namespace that has since been deleted, so every word before a slash is taken for one."""

    def __contains__(self, word: object) -> bool:
        return not str(word).isdecimal()


def copies(incident: Incident) -> dict[str, Incident]:
    """By namespace."""
    concerned = sorted({job.namespace for job in (*incident.affected, *incident.evicted)})
    return {namespace: _copy(incident, namespace, Directory((), _AnyNamespace(), {})) for namespace in concerned}


def _copy(incident: Incident, namespace: str, directory: Directory) -> Incident:
    """It is built field by field, so that nothing which is added to an incident later reaches tenants by itself."""

    def own(jobs: tuple[StoppedJob, ...]) -> tuple[StoppedJob, ...]:
        mine = (job for job in jobs if job.namespace == namespace)
        return tuple(replace(job, why=directory.for_readers_in(namespace, job.why), unread="") for job in mine)

    def told(fault: PastFault) -> PastFault:
        message = directory.for_readers_in(namespace, fault.message)
        return PastFault(
            "", fault.since, fault.device, fault.kind, fault.severity, fault.reason, message, xid=fault.xid
        )

    affected, evicted = own(incident.affected), own(incident.evicted)
    return Incident(
        incident.version,
        incident.node,
        incident.started_at,
        incident.state,
        incident.reason,
        counted_until=incident.started_at,
        gpu_hours=0,
        affected_jobs=len({job.job for job in affected}),
        evicted_jobs=len({job.job for job in evicted}),
        drill=incident.drill,
        ended_at=incident.ended_at,
        observed=incident.observed,
        faults=tuple(told(f) for f in incident.faults if f.severity == "failed" or f.reason == incident.reason),
        affected=affected,
        evicted=evicted,
        cut=incident.cut,
        maintenance=incident.maintenance,
        stalled_job=incident.stalled_job,
    )
