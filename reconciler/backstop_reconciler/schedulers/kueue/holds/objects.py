"""The Kueue objects that make up a hold."""

from collections import defaultdict

import msgspec

from backstop_core import names, quantity
from backstop_core.api import Json
from backstop_core.text import timestamp
from backstop_reconciler.model import stored
from backstop_reconciler.model.queueing import HOLD_PRIORITY, KUEUE, Hold, Queue
from backstop_reconciler.schedulers.kueue.decode import FOR_DEFAULT, HOLD_ANNOTATION, StoredHold

UNCOVERED = "gpu-backstop/hold"
"""A resource that no queue covers. Asking for it keeps a hold from preempting anyone while it is pending.

Kueue can be set to ignore such a resource, so the request is also above its limit, which its scheduler never accepts.
"""


def _object(kind: str, name: str, label: str, spec: Json, namespace: str = names.NAMESPACE) -> Json:
    metadata = {"name": name, "namespace": namespace, "labels": {names.HOLD_LABEL: label}}
    return {"apiVersion": KUEUE, "kind": kind, "metadata": metadata, "spec": spec}


def cluster_queue(queue: Queue) -> Json:
    groups = [
        {
            "coveredResources": [flavor_resource.resource],
            "flavors": [
                {"name": flavor_resource.flavor, "resources": [{"name": flavor_resource.resource, "nominalQuota": 0}]}
            ],
        }
        for flavor_resource in queue.quotas
    ]
    # With no namespaceSelector it admits nothing by itself, so no one else can use it.
    return _object("ClusterQueue", queue.name, "queue", {"cohortName": queue.cohort, "resourceGroups": groups}, "")


def local_name(queue: str) -> str:
    return FOR_DEFAULT if queue == "default" else queue


def local_queue(queue: str) -> Json:
    """Without one, deleting a hold would wake no waiting Workload."""
    return _object("LocalQueue", local_name(queue), "queue", {"clusterQueue": queue})


def _by_flavor(hold: Hold) -> list[tuple[str, str, dict[str, int]]]:
    """A pod set for each flavor: its name, the flavor and the amounts."""
    amounts: dict[str, dict[str, int]] = defaultdict(dict)
    for flavor_resource, amount in sorted(hold.usage.items()):
        amounts[flavor_resource.flavor][flavor_resource.resource] = amount
    return [(f"held-{index}", flavor, found) for index, (flavor, found) in enumerate(amounts.items())]


def workload(name: str, hold: Hold) -> Json:
    pod_sets = []
    for pod_set, _, amounts in _by_flavor(hold):
        requests = {resource: quantity.show(resource, amount // hold.units) for resource, amount in amounts.items()}
        resources = {"requests": {**requests, UNCOVERED: "1"}, "limits": {UNCOVERED: "0"}}
        container = {"name": "hold", "resources": resources}
        pod_sets.append({"name": pod_set, "count": hold.units, "template": {"spec": {"containers": [container]}}})
    spec = {"queueName": local_name(hold.queue), "priority": HOLD_PRIORITY, "podSets": pod_sets}
    body = _object("Workload", name, "earmark" if hold.earmark_for else "lost", spec)
    usage = [(*flavor_resource, amount) for flavor_resource, amount in hold.usage.items()]
    note = StoredHold(stored.VERSION, usage, hold.earmark_for, hold.queue)
    body["metadata"]["annotations"] = {HOLD_ANNOTATION: msgspec.json.encode(note).decode()}
    if hold.nodes:
        body["metadata"]["annotations"][names.LOST_NODES_ANNOTATION] = ",".join(hold.nodes)
    return body


def unqueued(name: str, hold: Hold) -> Json:
    """A hold as it is first made: in no queue, so that Kueue's scheduler does not see it.

    That scheduler writes its verdict on a pending Workload with no regard to later changes, so a verdict that was on
    its way would undo our admission. The hold joins its queue only once `kept_from_scheduler` is in its status.
    """
    body = workload(name, hold)
    del body["spec"]["queueName"]
    return body


def kept_from_scheduler(now: float) -> Json:
    said = {"reason": "Hold", "message": "gpu-backstop admits it itself", "lastTransitionTime": timestamp(now)}
    return {"conditions": [{"type": "Requeued", "status": "False", **said}]}


def admission(hold: Hold, queue: Queue, now: float) -> Json:
    """The status that Kueue counts as usage. PodsReady keeps waitForPodsReady from evicting it."""
    stamp = {"message": "Held by gpu-backstop", "lastTransitionTime": timestamp(now)}
    assignments = [
        {
            "name": name,
            "count": hold.units,
            "flavors": dict.fromkeys(amounts, flavor),
            # A hold that has shrunk is still admitted for all its units.
            "resourceUsage": {r: quantity.show(r, n if hold.units == 1 else hold.units) for r, n in amounts.items()},
        }
        for name, flavor, amounts in _by_flavor(hold)
    ]
    return {
        "admission": {"clusterQueue": hold.queue, "podSetAssignments": assignments},
        "conditions": [
            {"type": kind, "status": "True", "reason": kind, **stamp}
            for kind in ("QuotaReserved", "Admitted", "PodsReady")
        ],
        "admissionChecks": [{"name": check, "state": "Ready", **stamp} for check in queue.checks],
    }


def shrunk(hold: Hold, to: int) -> Json:
    """An admission cannot change, but Kueue stops counting pods that are reclaimable."""
    return {"reclaimablePods": [{"name": _by_flavor(hold)[0][0], "count": hold.units - to}]}
