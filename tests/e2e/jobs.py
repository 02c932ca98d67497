"""Small changes to the jobs that scenarios submit."""

import json

from backstop_core import names
from backstop_sandbox.kubelet import EXIT_ON_SIGTERM


def on(node, **pod):
    """Pod arguments that pin a job to a node."""
    return {"nodeSelector": {"kubernetes.io/hostname": node}, **pod}


def preferring(node):
    """Pod arguments that put a job on a node while that has room."""
    term = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]}
    preferred = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": term}]}
    return {"affinity": {"nodeAffinity": preferred}}


def prioritised(item, priority):
    item["metadata"]["labels"]["kueue.x-k8s.io/priority-class"] = f"p{priority}"
    return item


def restarting(item, what):
    item["metadata"].setdefault("annotations", {})[names.RESTART_ANNOTATION] = what
    return item


def exiting(item, code):
    """Its pods end as soon as they are told to, with this exit code."""

    def visit(part):
        if isinstance(part, dict) and "containers" in part.get("spec", {}):
            part.setdefault("metadata", {}).setdefault("annotations", {})[EXIT_ON_SIGTERM] = str(code)
            part["spec"]["terminationGracePeriodSeconds"] = 30
        elif isinstance(part, dict | list):
            for inner in part.values() if isinstance(part, dict) else part:
                visit(inner)

    visit(item := json.loads(json.dumps(item)))
    return item
