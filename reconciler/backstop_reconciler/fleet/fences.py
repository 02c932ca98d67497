"""Our part in fences: DeviceTaintRules, and a label on each fenced Node.

With `fence: device` under DRA, a rule takes out the bad GPU, and the agent may then lift the node's taint.
The label is there because `kubectl get nodes -l` cannot select by taint.
"""

import hashlib
from collections.abc import Iterator, Mapping, Set

from backstop_core import names
from backstop_core.faults import Fault
from backstop_core.notices import Ref
from backstop_reconciler.model import dra
from backstop_reconciler.model.actions import Delete, LabelFence, Plan, Steps, TaintDevice
from backstop_reconciler.model.kubernetes import Node
from backstop_reconciler.model.node_index import has_faults
from backstop_reconciler.model.view import ClusterView

SETTLING_SECONDS = 2
"""How old a rule must be before the node's taint goes, so that kube-scheduler has seen it. Its age is known to 1 s."""


def device_taints(view: ClusterView) -> Plan:
    devices = view.index.devices
    if not devices.rule_api:
        return Plan()
    ours = {rule.ref.name: rule for rule in devices.rules if rule.node}
    if view.settings.fence != "device":
        # A rule from before the setting changed must stay until the node's own taint has taken over.
        unfenced = (_made_for(node, fault, ours) for node, fault in _failed_gpus(view) if not node.fenced)
        return Plan(steps=_deletions(view, ours, set[str]().union(*unfenced)))
    steps, grants, kept, settling = list[Steps](), dict[str, frozenset[str]](), set[str](), False
    for node, fault in _failed_gpus(view):
        wanted = {taint.target.name: taint for taint in _taints(view, node, fault)}
        # The driver may stop publishing a failed GPU, and publish it again when it restarts.
        names = wanted.keys() or _made_for(node, fault, ours)
        kept |= names
        if view.observes or node.name not in view.observed:
            steps += [(taint,) for name, taint in wanted.items() if name not in ours]
        if names and all(name in ours and view.now - ours[name].created >= SETTLING_SECONDS for name in names):
            grants[node.name] = grants.get(node.name, frozenset()) | {fault.taint_id}
        else:
            settling = settling or bool(names)
    return Plan(steps=(*steps, *_deletions(view, ours, kept)), grants=grants, needs_timer=settling)


def _made_for(node: Node, fault: Fault, ours: Mapping[str, dra.TaintRule]) -> set[str]:
    return {name for name, rule in ours.items() if (rule.node, rule.gpu) == (node.name, fault.device)}


def _deletions(view: ClusterView, ours: Mapping[str, dra.TaintRule], kept: Set[str]) -> tuple[Steps, ...]:
    return tuple(
        (Delete(rule.ref),)
        for name, rule in ours.items()
        if name not in kept and not _is_in_doubt(view.nodes.get(rule.node))
    )


def _is_in_doubt(node: Node | None) -> bool:
    """A record that cannot be read does not say that the GPU is well."""
    return bool(node and not node.ignored and (not node.record or node.record.has_unread_faults))


def _failed_gpus(view: ClusterView) -> Iterator[tuple[Node, Fault]]:
    for node in view.node_index.where(has_faults):
        if not node.ignored:
            yield from ((node, fault) for fault in node.faults if fault.fences and fault.kind == "gpu")


def _taints(view: ClusterView, node: Node, fault: Fault) -> Iterator[TaintDevice]:
    """The GPU and each MIG device on it get a taint. Names can change at a reboot, so they are found by UUID."""
    assert node.record
    uuids = {gpu.uuid for gpu in node.record.inventory.gpus if gpu.device == fault.device}
    for pool, device in view.index.devices.on(node.name):
        if device.gpu in uuids:
            digest = hashlib.sha256(repr((node.name, fault.device, pool, device.name)).encode()).hexdigest()[:16]
            ref = Ref(view.index.devices.rule_api, dra.RULE, "", f"gpu-backstop-{digest}", "")
            yield TaintDevice(ref, pool, device.name, node.name, fault.device)


def labels(view: ClusterView) -> Plan:
    """We write the label, and not the agent, so that a refused label can never keep a fence from being written."""
    return Plan(labelling=tuple((LabelFence(node),) for node in view.node_index.where(_is_mislabelled)))


def _is_mislabelled(node: Node) -> bool:
    return node.fenced != (names.FENCED_LABEL in node.labels)
