"""The requests that carry out actions on Kueue's objects."""

from backstop_core import names
from backstop_core.api import APPLY, Json, Write
from backstop_core.notices import Ref
from backstop_core.text import printable, timestamp
from backstop_reconciler.model import KUEUE, Workload, actions, stored
from backstop_reconciler.model.actions import Action, Answer
from backstop_reconciler.schedulers.kueue.holds import objects as holds


def active(now: float) -> Json:
    said = {"reason": "Active", "message": "gpu-backstop answers this check", "lastTransitionTime": timestamp(now)}
    return {"status": {"conditions": [{"type": "Active", "status": "True", **said}]}}


def answer(action: Answer, now: float) -> Json:
    ref, version = action.workload.ref, action.workload.version
    said = {"state": action.state, "message": printable(action.message, 1000), "lastTransitionTime": timestamp(now)}
    return {
        "apiVersion": ref.api_version,
        "kind": ref.kind,
        "metadata": {"name": ref.name, "namespace": ref.namespace, "resourceVersion": version},
        "status": {"admissionChecks": [{"name": name, **said} for name in action.checks]},
    }


def of(action: Action, now: float) -> list[Write]:
    """For AddHold, the queues that the hold needs come first. Whoever sends them skips those that exist."""
    match action:
        case actions.AddHold(name, hold, queue):
            bodies = [holds.cluster_queue(queue)] if queue.ours else []
            return [_create(body) for body in (*bodies, holds.local_queue(queue.name), holds.workload(name, hold))]
        case actions.AdmitHold(workload, queue) if workload.hold:
            # Kueue may write meanwhile, which is no reason to fail, so only the UID must match.
            body = {"metadata": {"uid": workload.uid}, "status": holds.admission(workload.hold, queue, now)}
            return [Write("PATCH", workload.ref, body, "/status")]
        case actions.ShrinkHold(workload, to) if workload.hold:
            body = {"metadata": {"resourceVersion": workload.version}, "status": holds.shrunk(workload.hold, to)}
            return [Write("PATCH", workload.ref, body, "/status")]
        case actions.Advance(workload, recovery, is_active):
            return [_annotate(workload, names.RECOVERY_ANNOTATION, stored.encode(recovery), is_active)]
        case actions.SetUnfit(workload, unfit, is_active):
            return [_annotate(workload, names.UNFIT_ANNOTATION, stored.encode(unfit), is_active)]
        case Answer(workload):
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
