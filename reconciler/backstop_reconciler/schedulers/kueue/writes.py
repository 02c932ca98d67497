"""The requests that carry out actions on Kueue's objects, and the objects that make up a hold."""

from collections import defaultdict

import msgspec

from backstop_core import names, quantity, stored
from backstop_core.api import APPLY, Json, Write
from backstop_core.notices import Ref
from backstop_core.text import printable, timestamp
from backstop_reconciler.model import actions
from backstop_reconciler.model.queueing import HOLD_PRIORITY, KUEUE, Hold, Queue, Workload
from backstop_reconciler.model.stored import VERSION
from backstop_reconciler.schedulers.kueue.decode import FOR_DEFAULT, HOLD_ANNOTATION, StoredHold

NODE_FAILURES = "NodeFailures"
"""Apart from Preempted, the only reason for an eviction after which Kueue queues a Workload again at once."""
HAND_BACK_SECONDS = 60


def active(now: float) -> Json:
    said = {"reason": "Active", "message": "gpu-backstop answers this check", "lastTransitionTime": timestamp(now)}
    return {"status": {"conditions": [{"type": "Active", "status": "True", **said}]}}


def answer(action: actions.Answer, now: float) -> Json:
    said = {"state": action.state, "message": printable(action.message, 1000), "lastTransitionTime": timestamp(now)}
    return _status(action.workload, {"admissionChecks": [{"name": name, **said} for name in action.checks]})


def _status(workload: Workload, status: Json) -> Json:
    ref = workload.ref
    metadata = {"name": ref.name, "namespace": ref.namespace, "resourceVersion": workload.version}
    return {"apiVersion": ref.api_version, "kind": ref.kind, "metadata": metadata, "status": status}


def _condition(workload: Workload, kind: str, message: str, now: float, more: Json) -> Write:
    said = {"reason": NODE_FAILURES, "message": printable(message, 1000), "lastTransitionTime": timestamp(now)}
    body = _status(workload, {"conditions": [{"type": kind, "status": "True", **said}], **more})
    return Write("PATCH", workload.ref, body, "/status", APPLY, f"{names.FIELD_MANAGER}-{kind.lower()}")


def _evict(workload: Workload, message: str, now: float) -> Write:
    """As in Kueue's own evictions, every admission check must answer anew."""
    said = {"state": "Pending", "message": "Reset for the eviction", "lastTransitionTime": timestamp(now)}
    checks = [{"name": check.name, **said} for check in workload.checks]
    more: Json = {"admissionChecks": checks} if checks else {}
    if workload.from_multikueue:
        # If the worker admits it again while its manager is taking it back, the manager's copy never stops.
        more["requeueState"] = {"requeueAt": timestamp(now + HAND_BACK_SECONDS)}
    return _condition(workload, "Evicted", message, now, more)


def of(action: actions.Action, now: float) -> list[Write]:
    """For AddHold, the queues that the hold needs come first. Whoever sends them skips those that exist."""
    match action:
        case actions.AddHold(name, hold, queue):
            bodies = [cluster_queue(queue)] if queue.ours else []
            bodies += local_queue(queue.name), unqueued(name, hold)
            return [_create(body) for body in bodies]
        case actions.AdmitHold(workload, queue) if workload.hold:
            # Kueue may write meanwhile, which is no reason to fail, so only the UID must match.
            def patch(part: str, value: Json) -> Write:
                body = {"metadata": {"uid": workload.uid}, part: value}
                return Write("PATCH", workload.ref, body, "/status" if part == "status" else "")

            hide = [] if workload.local_queue or workload.not_requeued else [patch("status", kept_from_scheduler(now))]
            join = [] if workload.local_queue else [patch("spec", {"queueName": local_name(workload.hold.queue)})]
            return [*hide, *join, patch("status", admission(workload.hold, queue, now))]
        case actions.ShrinkHold(workload, to) if workload.hold:
            body = {"metadata": {"resourceVersion": workload.version}, "status": shrunk(workload.hold, to)}
            return [Write("PATCH", workload.ref, body, "/status")]
        case actions.NameNodes(workload, nodes):
            metadata = {"uid": workload.uid, "annotations": {names.LOST_NODES_ANNOTATION: ",".join(nodes)}}
            return [Write("PATCH", workload.ref, {"metadata": metadata})]
        case actions.Advance(workload, recovery, is_active):
            return [_annotate(workload, names.RECOVERY_ANNOTATION, stored.write(recovery), is_active)]
        case actions.Evict(workload, message):
            return [_evict(workload, message, now)]
        case actions.Wake(workload):
            # Kueue looks again only if the condition has changed, so the message has the time.
            return [_condition(workload, "Requeued", f"Woken by gpu-backstop at {now:.3f}", now, {})]
        case actions.SetUnfit(workload, unfit, is_active):
            return [_annotate(workload, names.UNFIT_ANNOTATION, stored.write(unfit), is_active)]
        case actions.Answer(workload):
            # A merge patch would replace the list, and with it other controllers' answers.
            return [Write("PATCH", workload.ref, answer(action, now), "/status", APPLY)]
        case actions.ActivateCheck(ref):
            return [Write("PATCH", ref, active(now), "/status")]
    return []


def _create(body: Json) -> Write:
    return Write("POST", Ref(KUEUE, body["kind"], body["metadata"]["namespace"], body["metadata"]["name"], ""), body)


def _annotate(workload: Workload, key: str, text: str, is_active: bool | None) -> Write:
    """It succeeds only if the Workload is still as the planner saw it."""
    spec = {} if is_active is None else {"spec": {"active": is_active}}
    metadata = {"resourceVersion": workload.version, "annotations": {key: text}}
    return Write("PATCH", workload.ref, {"metadata": metadata, **spec})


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
    note = StoredHold(VERSION, usage, hold.earmark_for, hold.queue)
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
