"""Cordoned and deleted nodes count as lost only for a job that misses them, or that is moved off them."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping

from backstop_reconciler.fleet import losses, maintenance
from backstop_reconciler.model.stored import CapacityDrop
from backstop_reconciler.recovery import affected_jobs
from backstop_reconciler.schedulers.kueue import projection
from backstop_reconciler.schedulers.kueue.guarantee import Guarantors
from backstop_reconciler.schedulers.kueue.recovery.moves import RecoveringJob
from backstop_reconciler.schedulers.kueue.view import View


def with_missed(
    view: View, lost: Mapping[str, losses.Loss], drops: Iterable[CapacityDrop]
) -> Mapping[str, losses.Loss]:
    """The losses, and the absent nodes that a job misses. A hold for such a node stays until the node is back."""
    absent = _absent(view, lost, drops)
    if not absent:
        return lost
    named = {node for w in view.holds if w.hold for node in w.hold.nodes}
    named.update(node for w in view.tracked_workloads if w.recovery and w.in_recovery for node in w.recovery.nodes)
    missed_by = _missed_by(view, lost, absent)
    due = {name for name, loss in absent.items() if loss.node.maintenance}
    # Once one node is held for maintenance all are, or Kueue would admit borrowers for the GPUs of the idle ones.
    named.update(due if due & named else ())
    return {**lost, **_as_lost(lost, absent, {*named, *missed_by}, missed_by)}


def _absent(view: View, lost: Mapping[str, losses.Loss], drops: Iterable[CapacityDrop]) -> dict[str, losses.Loss]:
    return {
        loss.node.name: loss
        for loss in losses.absent(view, drops)
        if view.observes or not (view.snapshot.minds_mode_labels and view.settings.observes(loss.node.labels))
        if not ((known := lost.get(loss.node.name)) and (known.closed or known.faults))
    }


def _as_lost(
    lost: Mapping[str, losses.Loss],
    absent: Mapping[str, losses.Loss],
    wanted: Collection[str],
    missed_by: Mapping[str, set[str]],
) -> dict[str, losses.Loss]:
    return {
        name: dataclasses.replace(lost.get(name, loss), closed=True, only_for=frozenset(missed_by.get(name, ())))
        for name, loss in absent.items()
        if name in wanted
    }


def with_vacated(
    view: View, lost: Mapping[str, losses.Loss], jobs: Iterable[RecoveringJob]
) -> Mapping[str, losses.Loss]:
    """The losses, and the nodes in maintenance if one of these jobs leaves such a node."""
    due = {node.name for node in view.node_index.where(maintenance.has_record)}
    if not (due and any(job.is_planned and not due.isdisjoint(job.lost_nodes) for job in jobs)):
        return lost
    return {**lost, **_as_lost(lost, _absent(view, lost, ()), due, {})}


def _missed_by(view: View, lost: Mapping[str, losses.Loss], absent: Mapping[str, losses.Loss]) -> dict[str, set[str]]:
    """By node: the UIDs of the guaranteed jobs with a pod that fits nowhere else, and would fit there."""
    refused = (pod for pod in view.pods_on[""] if pod.unschedulable_since is not None and view.gpus(pod.requests))
    jobs = {w.uid: w for w in map(view.workload_of, refused) if w and w.running and w.admitted}
    if not jobs:
        return {}
    leaving, autoscaled = projection.leavers(view), set(view.settings.recovery.autoscaled_flavors)
    guarantors = Guarantors(view, projection.ledger(view, leaving))
    # Pending pods are what makes an autoscaler add nodes.
    due = {uid for uid, w in jobs.items() if guarantors.of(w) and autoscaled.isdisjoint(u.flavor for u in w.usage)}
    if not due:
        return {}
    found: dict[str, set[str]] = {}
    for uid, shape in projection.room(view, lost, leaving).waiting:
        if uid in due:
            for node in affected_jobs.would_take(view, absent.values(), shape):
                found.setdefault(node, set()).add(uid)
    return found
