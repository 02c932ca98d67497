"""Lets DaemonSets that do not tolerate our taint put their pods back on a fenced node.

Without the pods of its driver and its device plugin a node can be neither judged nor verified. Every DaemonSet
tolerates a cordon, so one stands in for the taint until they are bound. Anyone may lift a cordon, as NVIDIA's driver
manager does, so this is done only while the node offers no GPU.
"""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from backstop_core import cordons, names
from backstop_core.notices import Notice
from backstop_core.text import listed
from backstop_reconciler.fleet.capacity_drops import inventory
from backstop_reconciler.model.actions import Action, EndCordon, Plan, UseCordon
from backstop_reconciler.model.kubernetes import DaemonSet, Node, Taint
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.placement import matching


class _Limit(NamedTuple):
    """For a cordon under which some pod is not bound."""

    lasts: float
    pause: float
    """How long the taint then stays before the next cordon."""


FOR_A_PLUGIN = _Limit(120, 480)
"""While our cordon stands, nobody can add one of their own."""
FOR_OTHERS = _Limit(2, 30)
"""The device plugin is there, so the node may offer GPUs at any time, and a pod may tolerate a cordon."""
PAUSE_ONCE_LIFTED = 2
"""It doubles each time, in case another program keeps lifting cordons."""
KUBERNETES_TAINTS = "node.kubernetes.io/"
"""The DaemonSet controller adds tolerations for these."""


def plan(view: ClusterView) -> Plan:
    nodes = view.node_index.where(_is_concerned)
    steps = tuple((action,) for node in nodes if (action := _next_write(view, node)))
    return Plan(steps=steps, needs_timer=any(node.cordon for node in nodes))


def _is_concerned(node: Node) -> bool:
    return node.fenced or node.cordon is not None


def is_kept_off(daemon_set: DaemonSet) -> bool:
    """Whether our taint keeps its pods off a node."""
    return not matching.tolerates(daemon_set.placement.tolerations, Taint(names.TAINT, "gpu"))


def missing(view: ClusterView, node: Node) -> Iterator[DaemonSet]:
    """The DaemonSets that would have a pod on this node, but for our taint."""
    present = {pod.owner.uid for pod in view.pods_on[node.name] if pod.owner and pod.occupies}
    others = [taint for taint in node.taints if not taint.key.startswith((names.TAINT, KUBERNETES_TAINTS))]
    for uid, daemon_set in view.index.surroundings.daemon_sets.items():
        placement = daemon_set.placement
        is_due = uid not in present and is_kept_off(daemon_set) and matching.selects(placement, node)
        if is_due and all(matching.tolerates(placement.tolerations, taint) for taint in others):
            yield daemon_set


def _awaited(view: ClusterView, node: Node) -> list[DaemonSet]:
    """The missing DaemonSets, if a cordon may stand in for the taint now."""
    offers_none = inventory(node, view.settings) and not view.gpus(node.allocatable)
    may_act = node.ready and node.fenced and node.needs_fence and not view.settings.observes(node.labels)
    return list(missing(view, node)) if may_act and offers_none else []


def _next_write(view: ClusterView, node: Node) -> Action | None:
    cordon, awaited, now = node.cordon, _awaited(view, node), round(view.now, 3)
    if cordon and not awaited:
        was_the_fence = cordon.is_in_use and node.has_only_cordon and not node.needs_fence
        lifted = Notice(node.ref, "Unfenced", "Ended the cordon that stood in for the taint", str(cordon.since), False)
        return EndCordon(node, None, notices=(lifted,) if was_the_fence else ())
    if cordon and cordon.is_in_use and not node.has_only_cordon:
        pause = min(PAUSE_ONCE_LIFTED << min(cordon.lifts, 16), FOR_A_PLUGIN.pause)
        return EndCordon(node, replace(cordon, again_at=now + pause, lifts=cordon.lifts + 1))
    if cordon and cordon.is_in_use:
        limit = FOR_A_PLUGIN if any(daemon_set.is_plugin for daemon_set in awaited) else FOR_OTHERS
        is_over = now - cordon.since >= limit.lasts
        return EndCordon(node, replace(cordon, again_at=now + limit.pause)) if is_over else None
    return _cordoning(node, awaited, now) if awaited and not (cordon and now < cordon.again_at) else None


def _cordoning(node: Node, awaited: list[DaemonSet], now: float) -> UseCordon:
    value = next(taint.value for taint in node.taints if taint.key == names.TAINT)
    message = (
        f"A cordon stands in for the taint until these have their pods here: {listed(str(d.ref) for d in awaited)}"
    )
    notice = Notice(node.ref, "AdmittingDaemonSets", message, str(now), False)
    cordon = cordons.Cordon(
        cordons.VERSION, now, value, not node.cordoned, lifts=node.cordon.lifts if node.cordon else 0
    )
    return UseCordon(node, cordon, notices=(notice,))
