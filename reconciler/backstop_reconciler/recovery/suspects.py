"""Jobs whose own program may be what wedges their GPUs.

Such a job, moved from node to node, would fence one after another until the breaker stops every tenant's recovery.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping

from msgspec.structs import replace

from backstop_core.faults import CLOCK_SLACK, COMPANIONS, Fault
from backstop_core.notices import Notice
from backstop_core.text import duration
from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model.actions import job_events
from backstop_reconciler.model.decisions import Obstacle
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.stored import Strike
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.recovery import holders, survival
from backstop_reconciler.recovery.affected_jobs import AffectedJob

SUSPECT = "Suspect"
PROGRAM_XIDS = frozenset({62, 119, 120})
EARLY_SECONDS = 600
REMEMBERED_SECONDS = 86400
MAX_FAULTS = 64


def key(view: ClusterView, workload: Workload) -> str:
    """What stays the same from one of the job's admissions to the next."""
    if workload.ref.kind != "Workload":
        return workload.record_key
    return survival.of_eviction(view, workload).replaced_by or workload.uid


def judged(
    view: ClusterView,
    losses: Mapping[str, Loss],
    broken: Iterable[AffectedJob],
    strikes: Mapping[str, Strike],
    is_borrower: Callable[[Workload], bool],
) -> dict[str, Strike]:
    """The strikes, with those of these jobs brought up to date."""
    found = {name: strike for name, strike in strikes.items() if _is_remembered(view, strike)}
    for affected in (affected for affected in broken if affected.certain and affected.broken_pods):
        faults = _program_faults(losses, affected)
        if not (faults or found):
            continue
        name = key(view, affected.workload)
        if strike := _after(view, affected, faults, found.pop(name, None)):
            found[name] = replace(strike, is_borrower=strike.is_repeat and is_borrower(affected.workload))
    return found


def _is_remembered(view: ClusterView, strike: Strike) -> bool:
    return _stands(view, strike, (node for node, _ in strike.faults)) or view.now - strike.at < REMEMBERED_SECONDS


def _stands(view: ClusterView, strike: Strike, nodes: Iterable[str]) -> bool:
    """Whether one of these nodes still has one of the strike's faults."""
    return any((node.name, fault.id) in strike.faults for node in view.node_index.named(nodes) for fault in node.faults)


def _program_faults(losses: Mapping[str, Loss], affected: AffectedJob) -> list[tuple[float, str, Fault]]:
    """When and where such Xids hit the job's own GPUs, the earliest first. None if those show any other fault."""
    found = []
    for pod in affected.pods:
        if not (loss := losses.get(pod.node)):
            continue
        for fault in loss.faults:
            only_follows = fault.reason in COMPANIONS or fault.is_withdrawal or fault.kills
            if only_follows or not holders.namesakes(loss, fault, pod):
                continue
            if fault.kind != "gpu" or fault.xid not in PROGRAM_XIDS:
                return []
            if loss.began(fault) >= pod.bound_at - CLOCK_SLACK:
                found.append((loss.began(fault), pod.node, fault))
    return sorted(found, key=lambda entry: entry[:2])


def _after(
    view: ClusterView, affected: AffectedJob, faults: list[tuple[float, str, Fault]], before: Strike | None
) -> Strike | None:
    ids = tuple(dict.fromkeys((node, fault.id) for _, node, fault in faults))
    # The API server's times have whole seconds, so the faults themselves tell best which run a strike was of.
    if before and (set(ids) & set(before.faults) or min(pod.created for pod in affected.pods) < int(before.at)):
        together = tuple((node, fault.id) for at, node, fault in faults if at - before.at <= EARLY_SECONDS)
        return replace(before, faults=tuple(dict.fromkeys((*before.faults, *together)))[-MAX_FAULTS:])
    if not faults:
        return None
    at, _, fault = faults[0]
    start = _start(view, affected.workload)
    if at - start > EARLY_SECONDS:
        return None
    job = affected.workload
    strike = Strike(fault.xid or 0, round(at, 3), ids[:MAX_FAULTS], str(job.job), view.queue_name(job))
    if before and before.xid == fault.xid and (before.is_repeat or _is_next_run(affected.workload, start)):
        return replace(strike, faults=(*before.faults, *ids)[-MAX_FAULTS:], is_repeat=True)
    return strike


def _start(view: ClusterView, workload: Workload) -> float:
    """When it was last admitted. A job that we gave new pods instead began anew with those."""
    recovery, pods = workload.recovery, view.pods_of[workload.uid]
    start = workload.reserved_at or min((pod.bound_at for pod in pods if pod.placed), default=0)
    return max(start, recovery.since) if recovery else start


def _is_next_run(workload: Workload, start: float) -> bool:
    """Whether this run is the one that our recovery began. A Deployment's new pod has no record to tell by."""
    recovery = workload.recovery
    return not recovery or not (recovery.was_parked_for or (recovery.is_over and start > recovery.phase_since))


def _words(strike: Strike) -> str:
    return (
        f"Xid {strike.xid} has hit it in two runs in a row, each within {duration(EARLY_SECONDS)} of its start, "
        "so its own program may be the cause"
    )


def _suspicion(view: ClusterView, affected: AffectedJob) -> Strike | None:
    """The strike that makes it a suspect, if one of those very faults hits it, and not another replica."""
    strikes = view.snapshot.state.strikes
    strike = strikes.get(key(view, affected.workload)) if strikes and affected.broken_pods else None
    return strike if strike and strike.is_repeat and _stands(view, strike, affected.nodes) else None


def refusal(view: ClusterView, affected: AffectedJob) -> Obstacle | None:
    if (strike := _suspicion(view, affected)) and strike.is_borrower:
        return Obstacle(SUSPECT, f"{_words(strike)}. It runs on borrowed quota, so it is moved no more")
    return None


def named(view: ClusterView, broken: Iterable[AffectedJob]) -> Iterator[Notice]:
    """For the guaranteed ones, which are recovered all the same. A borrower's refusal names it."""
    for affected in broken:
        if (strike := _suspicion(view, affected)) and not strike.is_borrower:
            message = f"{_words(strike)}. It is still recovered, within recovery.maxRequeuesPerHour"
            yield from job_events(affected.workload, SUSPECT, message, strike.at)
