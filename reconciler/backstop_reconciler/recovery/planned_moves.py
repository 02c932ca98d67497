"""The jobs that still work and are to leave their nodes: for maintenance, for a repair, or for a degraded GPU."""

import math
from collections.abc import Iterator, Mapping, Set
from dataclasses import replace
from typing import NamedTuple

from backstop_core.faults import Fault
from backstop_reconciler.fleet import maintenance, maintenance_signals
from backstop_reconciler.model.decisions import Obstacle
from backstop_reconciler.model.kubernetes import Node, Pod
from backstop_reconciler.model.node_index import is_fenced
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.stored import Reason
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.recovery import degraded_gpus
from backstop_reconciler.recovery.affected_jobs import AffectedJob, is_current
from backstop_reconciler.repair import needs

SETTLING_SECONDS = 2
"""Nodes are marked one after another, and a gang must be moved once for all of them."""


def later(why: str) -> Obstacle:
    return Obstacle("WaitingItsTurn", why, lead="The job runs on, and will be moved ")


OVER_THE_LIMIT = later("once fewer nodes are being emptied (maintenance.maxAtOnce)")


class _Order(NamedTuple):
    """These pods are to leave their node."""

    pods: list[Pod]
    reason: Reason
    cause: str
    by: float = math.inf


def beside(view: ClusterView, broken: Mapping[str, AffectedJob]) -> dict[str, AffectedJob]:
    """The broken jobs and those with a planned move, by UID. A fault goes first if it is sure to have hit the job."""
    found: dict[str, list[tuple[_Order, Pod]]] = {}
    for order in _orders(view):
        for workload, pod in _running(view, order.pods):
            found.setdefault(workload.uid, []).append((order, pod))
    planned = {uid: _job(view.workloads[uid], entries) for uid, entries in found.items()}
    for uid in planned.keys() & broken.keys():
        cause = f"{broken[uid].cause}, which may have hit this job. {planned[uid].cause}"
        planned[uid] = broken[uid] if broken[uid].certain else replace(planned[uid], cause=cause, may_hang=True)
    return {**broken, **planned}


def _job(workload: Workload, entries: list[tuple[_Order, Pod]]) -> AffectedJob:
    first = min((order for order, _ in entries), key=lambda order: order.by)
    pods = tuple({pod.uid: pod for _, pod in entries}.values())
    nodes = tuple(dict.fromkeys(pod.node for pod in pods))
    return AffectedJob(workload, first.cause, nodes, pods, reason=first.reason, counts=False, by=first.by)


def _running(view: ClusterView, pods: list[Pod]) -> Iterator[tuple[Workload, Pod]]:
    for pod in pods:
        if pod.placed and (workload := view.workload_of(pod)) and is_current(view, workload, pod):
            yield workload, pod


def _orders(view: ClusterView) -> Iterator[_Order]:
    def is_acted_on(node: Node) -> bool:
        return not node.ignored and (view.observes or node.name not in view.observed)

    recorded = view.node_index.where(maintenance.has_record)
    # A record outlasts its request by one plan, and that plan must stop no job.
    due = maintenance_signals.due(view)[0] if recorded else {}
    for node in filter(is_acted_on, recorded):
        if node.cordoned and (found := due.get(node.name)):
            cause = f"Node {node.name} is due for maintenance ({found.reason})"
            yield _Order(maintenance.in_the_way(view, node), "maintenance", cause, found.by or math.inf)
    for node in filter(is_acted_on, view.node_index.where(is_fenced)):
        yield _Order(_before_repair(view, node), "drained", f"Node {node.name} is being emptied for its repair")
        if view.settings.maintenance.leave_degraded:
            yield from (
                _Order(pods, "maintenance", degraded_gpus.described(node, fault))
                for fault, pods in _on_degraded(view, node)
            )


def _before_repair(view: ClusterView, node: Node) -> list[Pod]:
    repair = node.repair
    return needs.in_the_way(view, node, repair.action, repair.gpus) if node.fenced and repair and repair.drains else []


def to_drain(view: ClusterView, node: Node) -> Iterator[tuple[Workload, Pod]]:
    """The running pods that must be moved for this node's repair, each with its job."""
    return _running(view, _before_repair(view, node))


def is_settling(view: ClusterView) -> bool:
    records = (node.maintenance for node in view.node_index.where(maintenance.has_record))
    return view.snapshot.takes_turns and any(
        record and 0 <= view.now - record.since < SETTLING_SECONDS for record in records
    )


def has_place(view: ClusterView, busy: Set[str], affected: AffectedJob) -> bool:
    """Whether the job's nodes may be emptied while these are. A gang's nodes are never split, however many they are."""
    if affected.reason != "maintenance" or not busy:
        return True
    return len(busy | set(affected.nodes)) <= max(len(busy), view.settings.maintenance.max_at_once)


def _on_degraded(view: ClusterView, node: Node) -> Iterator[tuple[Fault, list[Pod]]]:
    """Each fault of a GPU that still works, with the pods that are known to hold that GPU."""
    failed = {fault.device for fault in node.faults if fault.severity == "failed"}
    for fault in node.faults:
        if fault.leaves_gpu_working and fault.fences and fault.repair_evidence != "seen" and fault.device not in failed:
            pods = needs.in_the_way(view, node, "reset", (fault.device,))
            # The agent names the holders a moment after it has fenced the node.
            is_known = node.record and node.record.names_all_holders(fault.device)
            yield fault, [pod for pod in pods if is_known or view.gpus(pod.requests) == view.gpus(node.capacity)]
