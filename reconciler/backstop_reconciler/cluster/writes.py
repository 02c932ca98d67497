"""The requests that carry out each action. A scheduler makes those for its own kinds."""

from collections.abc import Sequence

from backstop_core import names
from backstop_core.api import STRATEGIC, Json, Write
from backstop_core.notices import Ref
from backstop_core.text import printable, timestamp
from backstop_reconciler.model import actions, dra
from backstop_reconciler.planning import scheduler_list

JOB_TRACKING = "batch.kubernetes.io/job-tracking"


def of(action: actions.Action, now: float) -> Sequence[Write]:
    """The requests for an action that needs no read first, in the order in which they are sent."""
    target = action.target
    match action:
        case actions.Delete():
            return [Write("DELETE", target, {"preconditions": {"uid": target.uid}, "propagationPolicy": "Background"})]
        case actions.MarkPod():
            return [_pod_status(action, {"conditions": [_disruption("EvictionByGpuBackstop", action.why, now)]})]
        case actions.TagPod(_, key):
            # The status subresource takes annotations, which spares us the right to patch a pod's spec.
            return [Write("PATCH", target, {"metadata": {"uid": target.uid, "annotations": {key: "true"}}}, "/status")]
        case actions.DeletePod() | actions.EvictPod():
            return _removal_steps(action)
        case actions.AbandonPod():
            return _abandonment(action, now)
        case actions.TaintDevice():
            return [Write("POST", target, _taint_rule(action))]
        case actions.LabelFence(node):
            labels = {names.FENCED_LABEL: "true" if node.fenced else None}
            return [Write("PATCH", target, {"metadata": {"labels": labels}})]
        case actions.AskForRepair():
            return [Write("PATCH", target, _repair_condition(action, now), "/status", STRATEGIC)]
    return scheduler_list.owning(target).writes(action, now)


def _repair_condition(action: actions.AskForRepair, now: float) -> Json:
    said = {"status": str(bool(action.reason)), "reason": action.reason or "NotRequested"}
    times = dict.fromkeys(("lastHeartbeatTime", "lastTransitionTime"), timestamp(now))
    condition = {"type": names.REPAIR_CONDITION, **said, "message": printable(action.message, 600), **times}
    return {"status": {"conditions": [condition]}}


def tracking(pod: Ref, is_tracked: bool) -> Write:
    """A Job counts the end of a pod only if the pod has this finalizer, whatever its exit code."""
    key = "finalizers" if is_tracked else "$deleteFromPrimitiveList/finalizers"
    return Write("PATCH", pod, {"metadata": {"uid": pod.uid, key: [JOB_TRACKING]}}, content_type=STRATEGIC)


def _removal_steps(action: actions.EvictPod | actions.DeletePod) -> list[Write]:
    """As the Job controller does, we first keep a Job from counting the pod as finished or as failed.

    A dry run goes before that, since a pod that stays must go on counting.
    """
    if not action.pod.is_of_job:
        return [_removal(action, {})]
    return [_removal(action, {"dryRun": ["All"]}), tracking(action.target, is_tracked=False), _removal(action, {})]


def _removal(action: actions.EvictPod | actions.DeletePod, options: Json) -> Write:
    """A deletion takes its options from the body, and not from the query."""
    pod = action.target
    options = options | {"preconditions": {"uid": pod.uid}}
    if isinstance(action, actions.DeletePod):
        return Write("DELETE", pod, options)
    options |= {"gracePeriodSeconds": 0} if action.at_once else {}
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}, "deleteOptions": options}
    return Write("POST", pod, eviction, "/eviction")


def _abandonment(action: actions.AbandonPod, now: float) -> list[Write]:
    """The phase and the condition go in one write, since a Job's controller judges a pod as soon as it has failed."""
    conditions = {"conditions": [_disruption("AbandonedByGpuBackstop", action.why, now)]} if action.marks else {}
    untrack = [tracking(action.target, is_tracked=False)] if action.pod.is_of_job else []
    delete = Write("DELETE", action.target, {"gracePeriodSeconds": 0, "preconditions": {"uid": action.pod.uid}})
    return [*untrack, _pod_status(action, {"phase": "Failed", **conditions}), delete]


def _disruption(reason: str, why: str, now: float) -> Json:
    said = {"reason": reason, "message": printable(why), "lastTransitionTime": timestamp(now)}
    return {"type": "DisruptionTarget", "status": "True", **said}


def _pod_status(action: actions.MarkPod | actions.AbandonPod, status: Json) -> Write:
    return Write("PATCH", action.target, {"metadata": {"uid": action.pod.uid}, "status": status}, "/status", STRATEGIC)


def _taint_rule(action: actions.TaintDevice) -> Json:
    notes = {dra.RULE_NODE: action.node, dra.RULE_GPU: action.gpu}
    selector = {"driver": names.DRA_DRIVER, "pool": action.pool, "device": action.device}
    return {
        "metadata": {"name": action.target.name, "labels": {names.DEVICE_FENCE_LABEL: "true"}, "annotations": notes},
        "spec": {"deviceSelector": selector, "taint": {"key": names.TAINT, "value": "gpu", "effect": "NoSchedule"}},
    }
