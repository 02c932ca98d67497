"""The patches of a Node that must be made from a fresh copy of it, since its agent and others write there too."""

from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from backstop_core import cordons, faults, names, repair_labels, stored
from backstop_core.api import Json
from backstop_core.conditions import managers_of
from backstop_reconciler.model import actions
from backstop_reconciler.model.kubernetes import Node


class Guarded(NamedTuple):
    depends_on: Callable[[Node], object]
    """The part of the Node that must still be as the planner saw it. Its version moves with every heartbeat."""
    patch: Callable[[Any, Json], Json]


def _patch(node: Json, **metadata: Json) -> Json:
    return {"metadata": {"resourceVersion": node["metadata"]["resourceVersion"], **metadata}}


def _other_taints(node: Json) -> list[Json]:
    return [taint for taint in node["spec"].get("taints", []) if taint["key"] != names.TAINT]


def _tainted(node: Json, value: str) -> Json:
    """A taint that is there keeps its value."""
    others = _other_taints(node)
    if others != node["spec"].get("taints", []):
        return {}
    return {"taints": [*others, {"key": names.TAINT, "value": value, "effect": "NoSchedule"}]}


def report(action: actions.ReportFaults, node: Json) -> Json:
    text = stored.write(faults.Reported(faults.VERSION, action.faults)) if action.faults else None
    patch = _patch(node, annotations={names.REPORTED_ANNOTATION: text})
    own = node["metadata"].get("annotations", {}).get(names.HEALTH_ANNOTATION)
    record = faults.decode_record(own)
    agent_needs_it = bool(own) and (not record or record.has_unread_faults or bool(faults.fence_for(record.faults)))
    agent_needs_it = agent_needs_it or bool(action.node.repair and action.node.repair.keeps_fence)
    if action.fence and (spec := _tainted(node, action.fence)):
        patch["spec"] = spec
    elif faults.fence_for(action.node.reported) and not (faults.fence_for(action.faults) or agent_needs_it):
        patch["spec"] = {"taints": _other_taints(node)} | _uncordoning(action.node, node)
        patch["metadata"]["annotations"][names.CORDON_ANNOTATION] = None
    return patch


def _uncordoning(planned: Node, node: Json) -> Json:
    return cordons.uncordoning(planned.cordon, managers_of(node))


def _repair(action: actions.SetRepair, node: Json) -> Json:
    annotations = {names.REPAIR_ANNOTATION: stored.write(action.repair) if action.repair else None}
    labels = repair_labels.for_cloud(node["metadata"].get("labels", {}), action.node.repair, action.repair)
    return _patch(node, annotations=annotations, labels=labels)


def _use_cordon(action: actions.UseCordon, node: Json) -> Json:
    patch = _patch(node, annotations={names.CORDON_ANNOTATION: stored.write(action.cordon)})
    return patch | {"spec": {"taints": _other_taints(node), "unschedulable": True}}


def _end_cordon(action: actions.EndCordon, node: Json) -> Json:
    patch = _patch(node, annotations={names.CORDON_ANNOTATION: stored.write(action.left) if action.left else None})
    cordon = action.node.cordon
    taints = _tainted(node, cordon.taint) if cordon and cordon.is_in_use and action.node.needs_fence else {}
    return patch | {"spec": taints | _uncordoning(action.node, node)}


def _maintenance(action: actions.SetMaintenance, node: Json) -> Json:
    """While the same cordon also stands in for our taint, it must last as long as either needs it."""
    planned, record = action.node, action.maintenance
    notes = {names.MAINTAINING_ANNOTATION: stored.write(record) if record else None}
    had_cordon = planned.maintenance and planned.maintenance.has_cordon and cordons.is_still_ours(managers_of(node))
    spec: Json = {"unschedulable": True} if record else {"unschedulable": None} if had_cordon else {}
    if spec and planned.cordon and planned.cordon.is_in_use:
        notes[names.CORDON_ANNOTATION] = stored.write(replace(planned.cordon, is_ours=not record))
        spec = spec if record else {}
    return _patch(node, annotations=notes) | {"spec": spec}


def _clients(action: actions.SetClients, node: Json) -> Json:
    change = repair_labels.clients_off if action.are_off else repair_labels.clients_back
    return _patch(node, labels=change(node["metadata"].get("labels", {})))


BY_ACTION: dict[type, Guarded] = {
    actions.ReportFaults: Guarded(lambda node: (node.reported, node.declaration, node.repair, node.cordon), report),
    actions.SetRepair: Guarded(lambda node: (node.repair, node.record, node.fenced, node.boot_id), _repair),
    actions.UseCordon: Guarded(lambda node: (node.fenced, node.cordon, node.cordoned, node.ready), _use_cordon),
    actions.EndCordon: Guarded(lambda node: (node.cordon, node.needs_fence), _end_cordon),
    actions.SetMaintenance: Guarded(
        lambda node: (node.request, node.maintenance, node.cordon, node.cordoned), _maintenance
    ),
    actions.SetClients: Guarded(lambda node: node.repair, _clients),
}
