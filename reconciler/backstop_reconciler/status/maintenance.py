"""How far each node's maintenance is, and what becomes of the jobs on it."""

from collections.abc import Collection, Iterator
from typing import Any

from backstop_core.text import timestamp
from backstop_reconciler.fleet import maintenance, maintenance_presets, maintenance_signals
from backstop_reconciler.fleet.maintenance_signals import Due
from backstop_reconciler.model.actions import Plan
from backstop_reconciler.model.decisions import Decision, intent
from backstop_reconciler.model.findings import Finding
from backstop_reconciler.model.kubernetes import Node, Pod
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.view import ClusterView

STATES = ("requested", "emptying", "empty")


def state_of(view: ClusterView, node: Node) -> str:
    """A node is only `requested` until the reconciler has cordoned it."""
    if not (node.maintenance and node.cordoned):
        return "requested" if node.maintenance or node.request else "none"
    return "emptying" if maintenance.in_the_way(view, node) else "empty"


def concerned(view: ClusterView) -> list[Node]:
    tests = maintenance.has_record, maintenance_signals.has_request
    return view.node_index.named(node.name for test in tests for node in view.node_index.where(test))


def of_nodes(view: ClusterView, nodes: Collection[Node]) -> list[dict[str, Any]]:
    return [_of_node(view, node) for node in nodes]


def _of_node(view: ClusterView, node: Node) -> dict[str, Any]:
    record = node.maintenance or (
        maintenance_signals.requested(node, node.request, view.now) if node.request else Due("")
    )
    by = timestamp(record.by) if record.by else None
    return {
        "node": node.name,
        "state": state_of(view, node),
        "reason": record.reason,
        "signal": record.signal,
        "by": by,
    }


def of_jobs(view: ClusterView, plan: Plan, nodes: Collection[Node]) -> list[dict[str, Any]]:
    """An entry for each job that is still on one of these nodes. `move` is False for one that cannot move now."""
    views = [view.of_part(part) for part in view.snapshot.parts.values()]
    decisions = {ref: decision for decision in plan.decisions.values() for ref in decision.about}
    found: dict[str, dict[str, Any]] = {}
    for node in nodes:
        for pod in maintenance.in_the_way(view, node):
            job = next(filter(None, (own.workload_of(pod) for own in views)), None)
            name = str(job.job) if job else f"{pod.namespace}/{pod.name}"
            key = job.uid if job else pod.uid
            if key not in found:
                found[key] = {"job": name, "nodes": []} | _fate(view, pod, job, decisions.get(job.ref) if job else None)
            found[key]["nodes"] = sorted({*found[key]["nodes"], node.name})
    return list(found.values())


def _fate(view: ClusterView, pod: Pod, job: Workload | None, decision: Decision | None) -> dict[str, Any]:
    route, obstacle = (decision.route, decision.obstacle) if decision else (None, None)
    if pod.state == "terminating" or (job and not job.running):
        moves, words, route = True, "It has been told to stop, and its pods are ending", None
    elif not job:
        moves, words = False, "It belongs to no queue, so it is not moved. kubectl drain evicts it"
    elif obstacle:
        moves, words = obstacle.code == "WaitingItsTurn", obstacle.lead + obstacle.why
    elif route:
        moves, words = True, f"It is moved: {intent(route)}"
    else:
        moves, words = True, (decision and decision.announcement) or "It is about to be moved"
    victims = route.forecast.victims if route and route.has_room else ()
    evicts = [{"job": str(victim.job), "gpus": view.gpu_count(victim)} for victim in victims]
    return {"moves": moves, "gpus": decision.gpus if decision else view.gpus_of([pod]), "evicts": evicts, "plan": words}


def unread_signals(view: ClusterView) -> Iterator[Finding]:
    """Suggests each preset whose signal is on a GPU node."""
    chosen = view.settings.maintenance.presets
    for name, signals in maintenance_presets.PRESETS.items():
        shown = () if name in chosen else view.node_index.where(maintenance_signals.shows, signals)
        if node := next((node for node in shown if view.gpus(node.capacity)), None):
            signal = next(maintenance_signals.sightings(node, signals)).signal.partition(":")[2]
            message = f"Node {node.name} has {signal}, which announces maintenance, and no job is moved for that"
            fix = f"Set maintenance.presets: [{', '.join((*chosen, name))}]"
            yield Finding("maintenance-signal-unread", f"preset/{name}", message, fix)
