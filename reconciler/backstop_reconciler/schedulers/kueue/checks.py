"""The writes of an admission check's controller."""

from backstop_core.kube import Json
from backstop_core.text import printable, timestamp
from backstop_reconciler.model.actions import Answer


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
