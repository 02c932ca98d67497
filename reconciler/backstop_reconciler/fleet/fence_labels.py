"""Keeps a label on each fenced Node, since `kubectl get nodes -l` cannot select by taint."""

from backstop_core import names
from backstop_reconciler.model.actions import LabelFence, Plan
from backstop_reconciler.model.view import ClusterView


def plan(view: ClusterView) -> Plan:
    """We write it, and not the agent, so that a refused label can never keep a fence from being written."""
    nodes = (node for node in view.snapshot.nodes if node.taints or names.FENCED_LABEL in node.labels)
    return Plan(labelling=tuple((LabelFence(n),) for n in nodes if n.fenced != (names.FENCED_LABEL in n.labels)))
