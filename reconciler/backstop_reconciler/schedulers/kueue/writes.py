"""The requests that carry out actions on Kueue's objects."""

from backstop_core import names, stored
from backstop_core.api import APPLY, Json, Write
from backstop_core.notices import Ref
from backstop_core.text import printable, timestamp
from backstop_reconciler.model import actions
from backstop_reconciler.model.queueing import KUEUE, Workload
from backstop_reconciler.schedulers.kueue.holds import objects as holds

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
            bodies = [holds.cluster_queue(queue)] if queue.ours else []
            bodies += holds.local_queue(queue.name), holds.unqueued(name, hold)
            return [_create(body) for body in bodies]
        case actions.AdmitHold(workload, queue) if workload.hold:
            # Kueue may write meanwhile, which is no reason to fail, so only the UID must match.
            def patch(part: str, value: Json) -> Write:
                body = {"metadata": {"uid": workload.uid}, part: value}
                return Write("PATCH", workload.ref, body, "/status" if part == "status" else "")

            hide = (
                []
                if workload.local_queue or workload.not_requeued
                else [patch("status", holds.kept_from_scheduler(now))]
            )
            join = [] if workload.local_queue else [patch("spec", {"queueName": holds.local_name(workload.hold.queue)})]
            return [*hide, *join, patch("status", holds.admission(workload.hold, queue, now))]
        case actions.ShrinkHold(workload, to) if workload.hold:
            body = {"metadata": {"resourceVersion": workload.version}, "status": holds.shrunk(workload.hold, to)}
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
