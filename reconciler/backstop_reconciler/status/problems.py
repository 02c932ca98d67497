"""What is wrong now, as `status`, `doctor` and the metrics all show it."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from backstop_core.faults import WITHHELD
from backstop_reconciler.fleet import capacity_drops, events, mishaps
from backstop_reconciler.fleet.maintenance_signals import has_request
from backstop_reconciler.model.actions import Plan
from backstop_reconciler.model.findings import Subject
from backstop_reconciler.model.kubernetes import Node
from backstop_reconciler.model.node_index import has_faults, has_spinning_gpu, is_closed, is_fenced
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.planning import planner
from backstop_reconciler.recovery import downtime


class Shortage(NamedTuple):
    """A GPU node that offers less than it has."""

    node: Node
    cause: Literal["NotReady", "PluginAway", "Withheld", "Explained", "Unknown"]
    """With Explained, its agent has a fault that says why. With Unknown, no agent can tell."""
    message: str


def shortages(view: ClusterView) -> Iterator[Shortage]:
    """However short a time they have lasted, and whatever `lostNodes` says."""
    for node in view.node_index.where(is_closed):
        if not (node.ready or node.ignored) and capacity_drops.inventory(node, view.settings):
            yield Shortage(node, "NotReady", "is not ready")
    for drop in capacity_drops.drops(view.snapshot, view.settings, view.now):
        if drop.cause == "Withdrawn" and (node := view.nodes[drop.node]).ready:
            message = events.shortage(node, drop.inventory)
            if node.record and node.record.plugin_away:
                yield Shortage(node, "PluginAway", message)
            elif any(fault.reason == WITHHELD for fault in node.faults):
                yield Shortage(node, "Withheld", f"{message}, and its device plugin withholds the rest")
            elif any(fault.wants_fence or fault.is_withdrawal for fault in node.faults):
                yield Shortage(node, "Explained", message)
            else:
                yield Shortage(node, "Unknown", f"{message}, and no agent there can tell why")


def held_back(view: ClusterView, subject: Subject, node: str) -> str:
    """Why the jobs on this node would not be moved now, however it fails. Nothing if they would."""
    if view.settings.is_paused:
        return "gpu-backstop is paused. To go on: gpu-backstop resume"
    if node in view.nodes and view.settings.observes(view.nodes[node].labels):
        return "the node is in observe mode"
    if view.snapshot.state.breaker_from is not None:
        return "the breaker is open. To close it: gpu-backstop resume"
    return "no reconciler leads" if subject.leader == "" else ""


def unwatched(view: ClusterView, node: Node) -> str:
    """Why a fault of this node's GPUs could go unnoticed. Nothing for a node that takes no work."""
    monitors = view.settings.monitors
    if node.ignored or not node.ready or node.cordoned:
        return ""
    if not node.record:
        return "" if monitors.watch_gpus else "no agent has reported"
    if node.name in view.snapshot.state.stopped_agents:
        return "the agent has stopped, or cannot reach the reconciler"
    return f"the agent cannot tell: {node.blind}" if node.blind else ""


def is_calm(view: ClusterView) -> bool:
    """Whether it is certain, without a look at pods, that no job is down."""
    nodes, state = view.node_index, view.snapshot.state
    troubled = any(nodes.where(test) for test in (has_faults, is_fenced, is_closed, has_request, has_spinning_gpu))
    return not (troubled or state.gaps or downtime.by_records_alone(view))


def plan(view: ClusterView, subject: Subject) -> Plan:
    """The plan that the reconciler would make, as far as the user may read what that takes."""
    if is_calm(view):
        return Plan()
    if subject.narrow or not subject.knows_pods:
        return Plan(decisions=downtime.by_records_alone(view))
    return planner.plan(view.snapshot, view.settings, view.now)


def suspect_nodes(view: ClusterView) -> list[mishaps.Suspect]:
    if not (known := view.snapshot.state.mishaps):
        return []
    fleet = sum(bool(view.gpus(node.capacity)) for node in view.snapshot.nodes)
    return [suspect for suspect in mishaps.suspects(known, fleet, view.now) if suspect.node in view.nodes]
