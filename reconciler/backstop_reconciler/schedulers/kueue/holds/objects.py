"""The Kueue objects that make up a hold."""

from collections import defaultdict

import msgspec

from backstop_core import names, quantity
from backstop_core.api import Json
from backstop_core.text import timestamp
from backstop_reconciler.model import HOLD_PRIORITY, KUEUE, Hold, Queue, stored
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
            "coveredResources": [what.resource],
            "flavors": [{"name": what.flavor, "resources": [{"name": what.resource, "nominalQuota": 0}]}],
        }
        for what in queue.quotas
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
    for what, amount in sorted(hold.usage.items()):
        amounts[what.flavor][what.resource] = amount
    return [(f"held-{index}", flavor, found) for index, (flavor, found) in enumerate(amounts.items())]


def workload(name: str, hold: Hold, salt: int = 1) -> Json:
    """Kueue gives no verdict on a Workload that is like one it has refused, so `salt` makes each hold differ."""
    pod_sets = []
    for pod_set, _, amounts in _by_flavor(hold):
        requests = {resource: quantity.show(resource, amount // hold.units) for resource, amount in amounts.items()}
        resources = {"requests": {**requests, UNCOVERED: str(salt)}, "limits": {UNCOVERED: "0"}}
        container = {"name": "hold", "resources": resources}
        pod_sets.append({"name": pod_set, "count": hold.units, "template": {"spec": {"containers": [container]}}})
    spec = {"queueName": local_name(hold.queue), "priority": HOLD_PRIORITY, "podSets": pod_sets}
    body = _object("Workload", name, "earmark" if hold.earmark_for else "lost", spec)
    note = StoredHold(stored.VERSION, [(*what, amount) for what, amount in hold.usage.items()], hold.earmark_for)
    body["metadata"]["annotations"] = {HOLD_ANNOTATION: msgspec.json.encode(note).decode()}
    return body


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
