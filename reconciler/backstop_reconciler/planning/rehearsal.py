"""The plan that a failure would get, without the failure."""

import dataclasses

from backstop_core import faults, names
from backstop_core.settings import Settings
from backstop_reconciler.model.actions import Plan
from backstop_reconciler.model.kubernetes import Pod, Taint
from backstop_reconciler.model.snapshot import Snapshot
from backstop_reconciler.planning import planner


def of_drill(snapshot: Snapshot, settings: Settings, now: float, node: str) -> Plan:
    return _plan(snapshot, settings, now, node, faults.drill(now), {})


def of_gpu_under(snapshot: Snapshot, settings: Settings, now: float, pod: Pod) -> Plan:
    fault = faults.Fault("0000:00:00", "gpu", "failed", "Rehearsal", "a rehearsal", now)
    return _plan(
        snapshot, settings, now, pod.node, fault, {fault.device: (faults.Holder(f"{pod.namespace}/{pod.name}", now),)}
    )


def _plan(
    snapshot: Snapshot,
    settings: Settings,
    now: float,
    name: str,
    fault: faults.Fault,
    holders: dict[str, tuple[faults.Holder, ...]],
) -> Plan:
    nodes = list(snapshot.nodes)
    at, node = next((at, node) for at, node in enumerate(nodes) if node.name == name)
    before = node.record or faults.HealthRecord(faults.VERSION)
    record = faults.HealthRecord(
        faults.VERSION, faults=(*before.faults, fault), holders=before.holders | holders, inventory=before.inventory
    )
    nodes[at] = dataclasses.replace(node, record=record, taints=(*node.taints, Taint(names.TAINT, "gpu")))
    imagined = dataclasses.replace(snapshot, nodes=nodes, minds_mode_labels=False)
    return planner.plan(imagined, Settings.model_construct(**{**dict(settings), "mode": "enforce"}), now)
