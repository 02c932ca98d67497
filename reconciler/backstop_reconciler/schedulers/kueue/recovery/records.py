"""A recovering job's record, as it is written when the job is stopped or its broken pods are replaced."""

from msgspec.structs import replace

from backstop_reconciler.model.stored import MAX_NAMED_PODS, Recovery
from backstop_reconciler.recovery import eligibility, machine, stuck_pods, survival
from backstop_reconciler.schedulers.kueue.recovery import surplus
from backstop_reconciler.schedulers.kueue.recovery.situation import Situation


def for_replacement(situation: Situation) -> Recovery:
    record = _current(situation)
    if situation.job.affected:
        return machine.replace_pods(record, situation.workload.reserved_at, situation.view.now)
    return record


def for_eviction(situation: Situation) -> Recovery:
    record = _current(situation)
    if situation.job.affected:
        evicting = machine.evict(record, situation.workload.reserved_at, situation.view.now)
        return replace(evicting, had_pods=situation.untouched_pods)
    return record


def for_deactivation(situation: Situation) -> Recovery:
    record = _current(situation)
    if situation.workload.active and not situation.job.affected:
        record = machine.stop_again(record, situation.view.now)
    return replace(record, fell_back=True) if situation.eviction_was_ignored else record


def _current(situation: Situation) -> Recovery:
    """The record with this plan's victims, and with the new fault if there is one."""
    view, workload, route = situation.view, situation.workload, situation.route
    record = _opened(situation) or workload.recovery
    assert record
    record = replace(record, takes_gpus=surplus.taken_gpus(view, workload, route))
    if not route.parks_now:
        return record
    since = record.parking_since or round(view.now, 3)
    return replace(record, parking_since=since, parking_rounds=record.parking_rounds + 1)


def _opened(situation: Situation) -> Recovery | None:
    view, workload, job = situation.view, situation.workload, situation.job
    if not (affected := job.affected):
        return None
    replaced_by = survival.assess(view, workload).replaced_by
    base = machine.begin(workload.recovery, view.now)
    if not job.replacement and (peer_node := stuck_pods.peer_node(view, workload, affected.nodes)):
        base = replace(base, peer_node=peer_node, peer_stopped_at=round(view.now, 3))
    # While a node that it lost earlier is still down, that node's hold stays in this job's cohort.
    still_lost = (node for node in job.lost_nodes if node in situation.lost_nodes)
    return replace(
        base,
        cause=affected.cause,
        reason=affected.reason,
        nodes=tuple(dict.fromkeys((*affected.nodes, *base.nodes, *still_lost)))[:MAX_NAMED_PODS],
        pods=tuple(pod.uid for pod in (job.replacement or affected).pods[:MAX_NAMED_PODS]) or base.pods,
        requeues=eligibility.requeues_with(view, affected, replaced_by),
        usage=tuple((*used, amount) for used, amount in sorted(workload.usage.items())),
        charges=workload.charges,
        disposable=bool(replaced_by),
        queue=workload.queue,
        gpus=view.gpu_count(workload),
        # A recovery that goes on is still held to the size that the job had when it began.
        pod_count=base.pod_count or workload.admitted_pods,
        finished_pods=base.finished_pods if base.pod_count else view.finished_pods(workload),
    )
