"""Keeps a label on each fenced Node, since `kubectl get nodes -l` cannot select by taint."""

from backstop_core import names
from backstop_reconciler.model.actions import LabelFence, Plan
from backstop_reconciler.model.kubernetes import Node
from backstop_reconciler.model.view import ClusterView


def plan(view: ClusterView) -> Plan:
    """We write it, and not the agent, so that a refused label can never keep a fence from being written."""
    return Plan(labelling=tuple((LabelFence(node),) for node in view.node_index.where(_is_mislabelled)))


def _is_mislabelled(node: Node) -> bool:
    return node.fenced != (names.FENCED_LABEL in node.labels)
