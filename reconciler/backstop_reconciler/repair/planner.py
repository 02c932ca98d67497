"""Tells the state machine the facts of each node, and turns its answers into writes and grants."""

import bisect
import functools
from collections.abc import Iterator, Sequence

from backstop_core import names, repair_labels, repairs
from backstop_core.faults import VERSION, HealthRecord
from backstop_core.notices import Notice, Ref
from backstop_reconciler.fleet import clocks, domains
from backstop_reconciler.fleet.capacity_drops import inventory
from backstop_reconciler.model.actions import AskForRepair, Delete, Plan, SetClients, SetRepair, Steps, Verify
from backstop_reconciler.model.kubernetes import Node, NodeCondition
from backstop_reconciler.model.node_index import has_faults
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.repair import machine, needs, verification
from backstop_reconciler.repair.guard import Facts

REASONS = {
    "waiting": "RepairWaiting",
    "repairing": "Repairing",
    "verifying": "Verifying",
    "returned": "Repaired",
    "needs-person": "NeedsPerson",
}
"""The reason of the Event that is posted for each phase."""


def plan(view: ClusterView, breaker_open: bool) -> Plan:
    settings, limits = view.settings, view.settings.repair
    begins = limits.mode != "advise" or view.snapshot.verifies
    nodes = view.node_index.where(_is_concerned, begins)
    nodes.sort(key=lambda node: (_since(view, node), node.name))
    crowded = _in_a_burst(view, [node for node in nodes if not node.ignored and needs.need(node)], nodes)
    turns = [node.name for node in nodes if _takes_a_turn(node.repair)]
    steps, granted, is_timed = list[Steps](), dict[str, str](), False
    for node in nodes:
        halted = _halt(view, node, node.name in crowded, breaker_open)
        facts = _facts(view, node, halted, node.name in [*turns, node.name][: limits.max_at_once])
        record = None if node.ignored else machine.advance(node.repair, facts, settings, view.now)
        if _takes_a_turn(record) and not _takes_a_turn(node.repair):
            turns.append(node.name)
        is_timed = is_timed or bool(record and record.phase != "returned" and not record.is_final)
        steps += list(_writes(view, node, record)) or _clients(node)
        if record and record == node.repair and machine.is_granted(record, facts, settings, view.now):
            granted[node.name] = record.request
    return Plan(steps=(*steps, *_strays(view)), repairs=granted, needs_timer=is_timed)


def _is_concerned(node: Node, begins: bool) -> bool:
    has_leftover = (node.conditions and _condition(node)) or repair_labels.clients_back(node.labels)
    return bool(node.repair or (begins and has_faults(node)) or has_leftover)


def _takes_a_turn(record: repairs.RepairRecord | None) -> bool:
    """A node counts towards repair.maxAtOnce, unless someone else has repaired it."""
    return bool(record and record.phase in ("repairing", "verifying") and record.action)


def _since(view: ClusterView, node: Node) -> float:
    return node.repair.since if node.repair else view.now


def _in_a_burst(view: ClusterView, needy: Sequence[Node], nodes: Sequence[Node]) -> set[str]:
    """The nodes around whose time too many domains needed a repair. `needy` is in the order of time.

    In a large fleet, a fault that many nodes share may stay below the breaker's percentage.
    """
    settings, starts = view.settings, [_since(view, node) for node in needy]
    names, window = [domains.counted_as(node.name, node.labels, settings) for node in needy], settings.breaker.window

    @functools.cache
    def is_crowded(first: int, last: int) -> bool:
        return len(set(names[first:last])) > settings.repair.max_burst

    times = ((node.name, _since(view, node)) for node in nodes)
    return {
        name
        for name, at in times
        if is_crowded(bisect.bisect_left(starts, at - window), bisect.bisect_right(starts, at + window))
    }


def _halt(view: ClusterView, node: Node, is_in_a_burst: bool, breaker_open: bool) -> str:
    if breaker_open:
        return "No repair starts while the breaker is open"
    if node.maintenance or node.request:
        return "No repair starts while the node is in maintenance"
    if is_in_a_burst:
        most = view.settings.repair.max_burst
        return f"Over {most} nodes needed a repair at about the same time. To repair them, raise repair.maxBurst"
    return ""


def _facts(view: ClusterView, node: Node, halted: str, has_turn: bool) -> Facts:
    health, faults = node.record or HealthRecord(VERSION), repairs.hardware_faults(node.faults)
    enforced, job = not view.settings.observes(node.labels), node.repair.job if node.repair else ""
    has_all = all(node.allocatable.get(name, 0) >= n for name, n in inventory(node, view.settings).items())
    # What the agent recorded before a reboot says nothing of the node after it.
    is_outdated = bool(node.boot_id and health.boot_id) and node.boot_id != health.boot_id
    return Facts(
        node.name,
        None if is_outdated else needs.need(node),
        repairs.forbidden(node.record, node.declaration),
        faulty=bool(faults),
        unreadable=not node.record or health.has_unread_faults or is_outdated,
        ends_at=max((fault.ends_at - clocks.stated(node) for fault in faults), default=0),
        # A lost record is no sign of a reboot.
        boot_id=node.boot_id or health.boot_id or (node.repair.boot_id if node.repair else ""),
        attempt=health.attempt,
        may_repair=health.may_repair,
        enforced=enforced,
        fenced=node.fenced,
        offers_all=node.ready and has_all,
        halted=halted,
        has_turn=has_turn,
        in_the_way=lambda *what: [f"{pod.namespace}/{pod.name}" for pod in needs.in_the_way(view, node, *what)],
        passed_over=needs.passed_over(view, node),
        has_clients=needs.has_clients(view, node),
        cloud=view.snapshot.cloud,
        can_move=lambda *what: all(p.group or view.workload_of(p) for p in needs.in_the_way(view, node, *what)),
        verifies=view.snapshot.verifies and (enforced or bool(job) or view.settings.is_paused),
        verdict=verification.verdict_of_job(job, view.pods_on[node.name], health.inventory.gpus),
    )


def _condition(node: Node) -> NodeCondition | None:
    return next((c for c in node.conditions if (c.type, c.status) == (names.REPAIR_CONDITION, "True")), None)


def _writes(view: ClusterView, node: Node, record: repairs.RepairRecord | None) -> Iterator[Steps]:
    before, is_asked = node.repair, bool(record and (record.phase, record.by) == ("repairing", "request"))
    # The condition goes before the record moves on, and comes after it, so that it never stands unrecorded.
    if _condition(node) and not is_asked:
        yield (AskForRepair(node, "", "No repair is asked for"),)
    elif record != before:
        told: tuple[Notice, ...] = ()
        if record and (not before or (before.phase, before.why) != (record.phase, record.why)):
            key = f"{record.since} {len(record.tried)} {record.why}"
            told = (Notice(node.ref, REASONS[record.phase], record.why, key, record.phase == "needs-person"),)
        if record and record.job and not (before and before.job):
            yield (
                Verify(
                    Ref("batch/v1", "Job", names.NAMESPACE, record.job, ""), node.name, view.settings.repair.timeout
                ),
                SetRepair(node, record, notices=told),
            )
        else:
            yield (SetRepair(node, record, notices=told),)
    elif is_asked and not _condition(node) and (need := needs.need(node)):
        causes = "; ".join(f"{fault.device}: {fault.message}" for fault in repairs.hardware_faults(node.faults))
        yield (AskForRepair(node, f"{need.action.capitalize()}Needed", f"The node is fenced and empty. {causes}"),)


def _clients(node: Node) -> list[Steps]:
    """The GPU Operator's pods are off the node exactly while its record asks the agent for a reset."""
    record = node.repair
    is_resetting = bool(record and (record.phase, record.action, record.by) == ("repairing", "reset", "auto"))
    change = repair_labels.clients_off if is_resetting else repair_labels.clients_back
    return [(SetClients(node, are_off=is_resetting),)] if change(node.labels) else []


def _strays(view: ClusterView) -> Iterator[Steps]:
    """A test must not go on once its node takes jobs again, or is to be repaired anew."""
    for pod in view.index.verifiers.values():
        node = view.nodes.get(pod.node)
        if pod.owner and pod.state == "live" and not (node and node.repair and node.repair.phase == "verifying"):
            yield (Delete(pod.owner),)
