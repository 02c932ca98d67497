"""Kubernetes objects that several tests share."""

from backstop_core import names
from backstop_core.api import Json


def ignored(item: Json) -> Json:
    labels = {**item["metadata"].get("labels", {}), names.IGNORE_LABEL: "true"}
    return {**item, "metadata": {**item["metadata"], "labels": labels}}


RBAC = "rbac.authorization.k8s.io"


def bound(kind, role):
    metadata = {"name": "test", **({"namespace": "default"} if kind == "RoleBinding" else {})}
    role = {"apiGroup": RBAC, "kind": "ClusterRole", "name": role}
    subjects = [{"kind": "ServiceAccount", "name": "gpu-backstop-user", "namespace": names.NAMESPACE}]
    return {"apiVersion": f"{RBAC}/v1", "kind": kind, "metadata": metadata, "roleRef": role, "subjects": subjects}
