"""Brings incidents up to date with a snapshot. Seeing the same snapshot again changes nothing."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta

from msgspec.structs import replace

from backstop_core.faults import DECLARED, DRILL
from backstop_reconciler.fleet import domains
from backstop_reconciler.history import nodes, stalls
from backstop_reconciler.history.archive import Archive
from backstop_reconciler.history.jobs import Jobs
from backstop_reconciler.model.actions import AddHold, Plan
from backstop_reconciler.model.incidents import (
    DELETED,
    IGNORED,
    LEFT_ALONE,
    OPEN,
    RETURNED,
    WOULD_REQUEUE,
    HeldQuota,
    Incident,
    PastFault,
    RepairStep,
    StoppedJob,
    moment,
)
from backstop_reconciler.model.stored import VERSION
from backstop_reconciler.model.view import ClusterView

MAX_LISTED = 64
"""In each list of one incident."""
DAY = 86400


def changes(view: ClusterView, plan: Plan, archive: Archive) -> Iterator[tuple[Incident | None, Incident]]:
    """Each incident that is new or has changed, as it was and as it is."""
    troubles, unsettled = nodes.troubles(view), list(archive.unsettled())
    for incident in stalls.revised(view, plan, [incident for incident in unsettled if incident.stalled_job]):
        if incident != (before := archive.get(incident.name)):
            yield before, incident
    unsettled = [incident for incident in unsettled if not incident.stalled_job]
    if not (troubles or unsettled):
        return
    jobs, holds, revised = Jobs(view, plan), _holds(view, plan), dict[str, Incident]()
    for incident in unsettled:
        trouble = troubles.get(incident.node)
        if incident.ended_at:
            revised[incident.name] = incident
        elif trouble and not (_changed_kind(incident, trouble) or _came_and_went(incident, trouble)):
            revised[incident.name] = _with_trouble(view, incident, troubles.pop(incident.node))
        else:
            revised[incident.name] = _ended(view, incident)
    for trouble in (trouble for trouble in troubles.values() if trouble.grave):
        incident = _with_trouble(view, _opened(view, trouble, archive, revised), trouble)
        revised[incident.name] = incident
    revised |= _linked(view, revised.values())
    for name, incident in revised.items():
        before = archive.get(name)
        # An incident that has just ended gets a last look, since its jobs may have been recovered unseen.
        was_over = bool(incident.ended_at and before and before.ended_at)
        incident = _with_jobs(_with_repair(view, incident), jobs, () if was_over else jobs.affected(incident))
        incident = incident if incident.ended_at else _with_holds(incident, holds.get(incident.node, ()))
        if incident != before:
            yield before, incident


def _linked(view: ClusterView, incidents: Iterable[Incident]) -> dict[str, Incident]:
    """By name, the failures in NVLink domains, each naming those that came with it."""
    by_domain: dict[str, dict[str, Incident]] = {}
    for incident in incidents:
        if incident.domain and not incident.maintenance:
            by_domain.setdefault(incident.domain, {})[incident.name] = incident
    found, window = {}, timedelta(seconds=view.settings.breaker.window)
    for alike in by_domain.values():
        for name, incident in alike.items():
            near = {key for key, other in alike.items() if abs(other.started_at - incident.started_at) <= window}
            found[name] = _with_lists(incident, together=sorted(near.union(incident.together) - {name}))
    return found


def _changed_kind(incident: Incident, trouble: nodes.Trouble) -> bool:
    """A fault during maintenance is an incident of its own, so that the figures of failures have only failures."""
    return incident.maintenance != trouble.is_maintenance


def _came_and_went(incident: Incident, trouble: nodes.Trouble) -> bool:
    """Whether the node returned and failed again while no reconciler was looking."""
    back = moment(nodes.returned_at(trouble.node))
    if (repair := trouble.node.repair) and repair.keeps_fence and moment(repair.since) < back:
        return False
    is_new = trouble.grave and not _knows(incident, trouble) and not incident.cut
    return bool(is_new) and max(fault.since for fault in incident.faults) < back <= trouble.grave[0].since


def _knows(incident: Incident, trouble: nodes.Trouble) -> bool:
    return not {fault.id for fault in incident.faults}.isdisjoint(fault.id for fault in trouble.grave)


def _opened(view: ClusterView, trouble: nodes.Trouble, archive: Archive, revised: dict[str, Incident]) -> Incident:
    first, earlier = trouble.grave[0], archive.of_node(trouble.node.name)
    latest, began = (revised.get(name := earlier[-1][1]) or archive.get(name)) if earlier else None, first.since
    if latest and not _changed_kind(latest, trouble):
        flaps = sum(view.now - at < DAY for at, _ in earlier) >= view.settings.history.max_per_node_per_day
        # The latest incident knows the fault if the node was only ignored for a while.
        if flaps or _knows(latest, trouble) or latest.started_at == first.since:
            repeats = latest.repeats + (not _knows(latest, trouble))
            return replace(latest, state=OPEN, ended_at=None, repeats=repeats)
    elif latest and trouble.is_maintenance:
        began = max(began, latest.ended_at or began)
    return Incident(
        VERSION,
        trouble.node.name,
        began,
        OPEN,
        first.reason,
        began,
        0,
        0,
        0,
        True,
        idle_gpus=trouble.idle_gpus,
        maintenance=trouble.is_maintenance,
        domain=domains.named(trouble.node.labels, view.settings),
    )


def _with_trouble(view: ClusterView, incident: Incident, trouble: nodes.Trouble) -> Incident:
    faults = {_identity(fault): fault for fault in incident.faults}
    for fault in (*trouble.grave, *trouble.minor):
        known = faults.get(key := _identity(fault), fault)
        # An agent may learn a GPU's identity only after the fault.
        faults[key] = replace(fault, since=known.since, unread=known.unread)
    incident = replace(
        _with_lists(incident, faults=list(faults.values())),
        drill=incident.drill and all(fault.reason == DRILL for fault in trouble.grave),
        # A pause, or a change of mode, takes nothing back from a fence that was really made.
        observed=incident.observed or (view.settings.observes(trouble.node.labels) and not trouble.node.fenced),
    )
    return (
        incident if trouble.idle_gpus == incident.idle_gpus else _counted(incident, moment(view.now), trouble.idle_gpus)
    )


def _identity(fault: PastFault) -> str:
    """The reconciler reports a declared fault until the agent does, and each gives it an id of its own."""
    return f"{fault.device}/{fault.message}" if fault.reason == DECLARED else fault.id


def _counted(incident: Incident, until: datetime, idle_gpus: int) -> Incident:
    spent, most = round(incident.node_gpu_hours(until), 4), max(incident.most_idle_gpus, incident.idle_gpus)
    return replace(incident, gpu_hours=spent, counted_until=until, idle_gpus=idle_gpus, most_idle_gpus=most)


def _ended(view: ClusterView, incident: Incident) -> Incident:
    node, at = view.nodes.get(incident.node), moment(view.now)
    state = DELETED if not node else IGNORED if node.ignored else RETURNED
    # The agent's time is the better one if we were away, unless a repair kept the fence for longer.
    if node and not node.repair and incident.counted_until < (back := moment(nodes.returned_at(node))) < at:
        at = back
    at = max(at, incident.started_at)
    return replace(_counted(incident, at, 0), state=state, ended_at=at)


def _with_repair(view: ClusterView, incident: Incident) -> Incident:
    record = node.repair if (node := view.nodes.get(incident.node)) else None
    if not record or (at := moment(record.phase_since)) < incident.started_at:
        return incident
    if incident.ended_at and moment(record.since) > incident.ended_at:
        return incident
    last = incident.repairs[-1] if incident.repairs else None
    if last and (last.at, last.phase) == (at, record.phase):
        return incident
    return _with_lists(incident, repairs=(*incident.repairs, RepairStep(at, record.phase, record.action, record.why)))


def _with_jobs(incident: Incident, jobs: Jobs, seen: Iterable[StoppedJob]) -> Incident:
    forecast = {job.uid for job in incident.affected if job.how == WOULD_REQUEUE}
    affected = [jobs.followed(job, incident) for job in _merged(jobs, incident.affected, seen)]
    # A forecast changes with the cluster, and only the one from the time of the fault is kept.
    victims = (
        victim
        for job in affected
        if job.how != WOULD_REQUEUE or job.uid not in forecast
        for victim in jobs.evicted_for(job)
    )
    evicted = [jobs.resumed(job, incident.ended_at) for job in _merged(jobs, incident.evicted, victims)]
    incident = _with_lists(incident, affected=affected, evicted=evicted)
    return replace(
        incident,
        affected_jobs=len({job.job for job in incident.affected}),
        evicted_jobs=len({job.job for job in incident.evicted}),
    )


def _merged(jobs: Jobs, known: Iterable[StoppedJob], seen: Iterable[StoppedJob]) -> list[StoppedJob]:
    """A job gets a second entry only if it is stopped again after its first has ended."""
    found = list(known)
    for job in seen:
        at = next((at for at in reversed(range(len(found))) if found[at].uid == job.uid), None)
        if at is None or ((until := found[at].until) and job.since > until):
            found.append(replace(job, owners=job.owners or jobs.owners_of(job.uid)))
        elif not until and (job.until or job.how != LEFT_ALONE or found[at].how == job.how):
            # The words of a forecast or a refusal can change with every plan.
            why = found[at].why if (found[at].how, found[at].outcome) == (job.how, job.outcome) else job.why
            found[at] = replace(job, since=found[at].since, why=why, owners=found[at].owners, unread=found[at].unread)
    return found


def _holds(view: ClusterView, plan: Plan) -> dict[str, list[HeldQuota]]:
    """By the lost node that they name."""
    made = [(w.hold, False) for w in view.holds if w.hold and w.running]
    amounts = Counter[tuple[str, str, str, bool]]()
    for hold, observed in (*made, *((a.hold, True) for a in plan.not_done if isinstance(a, AddHold))):
        for what, amount in hold.usage.items():
            amounts.update({(node, hold.queue, what.resource, observed): amount for node in hold.nodes})
    found: dict[str, list[HeldQuota]] = {}
    for (node, queue, resource, observed), amount in amounts.items():
        found.setdefault(node, []).append(HeldQuota(queue, resource, amount, observed))
    return found


def _with_holds(incident: Incident, seen: Iterable[HeldQuota]) -> Incident:
    by_amount = sorted((*seen, *incident.holds), key=lambda held: held.amount)
    most = {(held.queue, held.resource, held.observed): held for held in by_amount}
    return _with_lists(incident, holds=[most[key] for key in sorted(most)])


def _with_lists(incident: Incident, **lists: Sequence[object]) -> Incident:
    """Sets these lists of the incident, each cut to MAX_LISTED entries, and notes whether any was cut."""
    is_cut = incident.cut or any(len(items) > MAX_LISTED for items in lists.values())
    return replace(incident, cut=is_cut, **{name: tuple(items[:MAX_LISTED]) for name, items in lists.items()})
