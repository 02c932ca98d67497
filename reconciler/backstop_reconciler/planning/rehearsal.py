"""The plan that a failure or maintenance would get, without that happening."""

import dataclasses
from collections.abc import Collection, Mapping

from backstop_core import faults, names
from backstop_core.settings import Settings
from backstop_reconciler.fleet import maintenance, maintenance_signals
from backstop_reconciler.model.actions import Plan
from backstop_reconciler.model.kubernetes import Node, Pod, Taint
from backstop_reconciler.model.maintenance import Request
from backstop_reconciler.model.snapshot import Snapshot
from backstop_reconciler.planning import planner


def of_drill(snapshot: Snapshot, settings: Settings, now: float, nodes: Collection[str]) -> Plan:
    return _failing(snapshot, settings, now, set(nodes), faults.drill(now), {})


def of_gpu_under(snapshot: Snapshot, settings: Settings, now: float, pod: Pod) -> Plan:
    fault = faults.Fault("0000:00:00", "gpu", "failed", "Rehearsal", "a rehearsal", now)
    holder = faults.Holder(f"{pod.namespace}/{pod.name}", now)
    return _failing(snapshot, settings, now, {pod.node}, fault, {fault.device: (holder,)})


def of_maintenance(snapshot: Snapshot, settings: Settings, now: float, requests: Mapping[str, Request]) -> Plan:
    """As if the nodes had been cordoned, and every job could be given its room at once."""

    def imagined(node: Node) -> Node:
        request = requests[node.name]
        record = maintenance.record_for(node, maintenance_signals.requested(node, request, now), now)
        return dataclasses.replace(node, request=request, maintenance=record, cordoned=True)

    nodes = [imagined(node) if node.name in requests else node for node in snapshot.nodes]
    return _enforced(dataclasses.replace(snapshot, takes_turns=False), nodes, settings, now)


def _failing(
    snapshot: Snapshot,
    settings: Settings,
    now: float,
    failed: Collection[str],
    fault: faults.Fault,
    holders: dict[str, tuple[faults.Holder, ...]],
) -> Plan:
    def imagined(node: Node) -> Node:
        before = node.record or faults.HealthRecord(faults.VERSION)
        record = faults.HealthRecord(
            faults.VERSION, faults=(*before.faults, fault), holders=before.holders | holders, inventory=before.inventory
        )
        return dataclasses.replace(node, record=record, taints=(*node.taints, Taint(names.TAINT, "gpu")))

    return _enforced(snapshot, [imagined(n) if n.name in failed else n for n in snapshot.nodes], settings, now)


def _enforced(snapshot: Snapshot, nodes: list[Node], settings: Settings, now: float) -> Plan:
    imagined = dataclasses.replace(snapshot, nodes=nodes, minds_mode_labels=False)
    return planner.plan(imagined, Settings.model_construct(**{**dict(settings), "mode": "enforce"}), now)
