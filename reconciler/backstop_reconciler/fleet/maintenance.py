"""Keeps a record and a cordon on each node that is due for maintenance, and takes both off afterwards.

It is a cordon and not our taint, since DaemonSets must be able to put a new driver on the node meanwhile.
"""

from collections.abc import Iterator

from backstop_core import names
from backstop_core.notices import Notice
from backstop_core.text import printable, timestamp
from backstop_reconciler.fleet import maintenance_signals
from backstop_reconciler.model.actions import Plan, SetMaintenance, Steps
from backstop_reconciler.model.kubernetes import Node, Pod
from backstop_reconciler.model.maintenance import VERSION, Maintenance
from backstop_reconciler.model.view import ClusterView


def has_record(node: Node) -> bool:
    return node.maintenance is not None


def in_the_way(view: ClusterView, node: Node) -> list[Pod]:
    """The pods that must have gone before the node counts as empty: those with a GPU, and those of a queue's job."""
    pods = (pod for pod in view.pods_on[node.name] if pod.may_still_run(view.now))
    jobs = (pod for pod in pods if view.uses_gpu(pod) or pod.group or view.workload_of(pod))
    found = (pod for pod in jobs if not (pod.owner and pod.owner.kind == "DaemonSet"))
    return sorted(found, key=lambda pod: (pod.namespace, pod.name))


def plan(view: ClusterView) -> tuple[Plan, tuple[str, ...]]:
    """Also gives the signals that are on the whole fleet, for our state."""
    due, fleet_wide = maintenance_signals.due(view)
    steps, notices = list[Steps](), list[Notice]()
    for node in view.node_index.named((*due, *(node.name for node in view.node_index.where(has_record)))):
        if not (found := due.get(node.name)):
            assert node.maintenance
            ended = Notice(node.ref, "MaintenanceEnded", node.maintenance.reason, str(node.maintenance.since), False)
            steps.append((SetMaintenance(node, None, notices=(ended,)),))
            continue
        notices += _warnings(view, node, found)
        record = record_for(node, found, view.now)
        if (record != node.maintenance or not node.cordoned) and not view.settings.observes(node.labels):
            steps.append((SetMaintenance(node, record, notices=(_announcement(node, record),)),))
    return Plan(steps=tuple(steps), notices=tuple(notices)), fleet_wide


def record_for(node: Node, due: maintenance_signals.Due, now: float) -> Maintenance:
    before = node.maintenance or Maintenance(VERSION, round(now, 3))
    has_cordon = before.has_cordon or not node.cordoned
    return Maintenance(VERSION, before.since, due.reason, due.signal, due.by, has_cordon, unread=before.unread)


def _announcement(node: Node, record: Maintenance) -> Notice:
    then = f"and at {timestamp(record.by)} in any case" if record.by else "and are left if they have none"
    message = f"{record.reason}. The node is cordoned. Its jobs are moved once they have room, {then}"
    return Notice(node.ref, "MaintenanceBegan", message, f"{record.since} {record.by}", False)


def _warnings(view: ClusterView, node: Node, due: maintenance_signals.Due) -> Iterator[Notice]:
    if due.bad_time:
        place = due.signal or f"`by` in the annotation {names.MAINTENANCE_ANNOTATION}"
        message = (
            f"{place} should have a coming time such as 2030-01-31T18:00:00Z, and has {printable(due.bad_time, 80)}. "
            "So no job is stopped without room"
        )
        yield Notice(node.ref, "BadMaintenanceTime", message, due.bad_time)
    if view.settings.observes(node.labels) and not node.maintenance:
        message = f"Observe mode, so not done: cordon the node and move its jobs ({due.reason})"
        yield Notice(node.ref, "WouldMaintain", message, due.reason)
