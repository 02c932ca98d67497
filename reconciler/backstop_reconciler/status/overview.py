"""Faults, fences, holds, recoveries and the breaker, a map of the fleet, and one node's story."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from backstop_core import repairs
from backstop_core.faults import VERSION, Fault, HealthRecord
from backstop_core.text import timestamp
from backstop_reconciler.fleet import clocks, losses
from backstop_reconciler.model.actions import Plan
from backstop_reconciler.model.findings import Subject
from backstop_reconciler.model.kubernetes import Node
from backstop_reconciler.model.queueing import FlavorResource
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.status import driver_upgrades, maintenance, problems

STATES = {"fenced": "X", "failed": "!", "degraded": "~", "away": "-", "no agent": "?", "unknown": "u", "healthy": "."}
"""The worst first."""
KEPT_INACTIVE = "kept inactive until there is room"
MAP_COLUMNS, MAP_ROWS = 50, 20


def state_of(node: Node, is_short: bool = False, agent_stopped: bool = False) -> str:
    """With `is_short`, the node is Ready, and offers fewer GPUs than it has."""
    found = node.faults
    tests = (
        node.fenced,
        any(f.wants_fence for f in found),
        found or is_short or (node.record and node.record.has_unread_faults),
        node.cordoned or not node.ready,
        not node.record or agent_stopped,
        node.blind,
        True,
    )
    return next(state for state, applies in zip(STATES, tests, strict=True) if applies)


def states(view: ClusterView) -> Callable[[Node], str]:
    """Gives each node's state, also where only the Node's own figures show that GPUs are missing."""
    short = {found.node.name for found in problems.shortages(view) if found.node.ready}
    return lambda node: state_of(node, node.name in short, node.name in view.snapshot.state.stopped_agents)


def _naturally(node: Node) -> list[tuple[int, str]]:
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", node.name)]


def fault_of(node: Node, fault: Fault, now: float) -> dict[str, Any]:
    returns_in = max(0, round(fault.ends_at - clocks.stated(node) - now)) if fault.ends_at else None
    told = {"node": node.name, "since": timestamp(fault.since), "returnsIn": returns_in} | repairs.for_vendor(fault)
    return told | {"repair": repairs.still_needed([fault], node.repair)} if fault.wants_fence else told


def repair_of(node: Node) -> dict[str, Any] | None:
    """With no record, as in `advise` mode, its phase is `advised`."""
    needs, record = repairs.still_needed(node.faults, node.repair), node.repair
    if record and (record.phase != "returned" or needs == "none"):
        said = {"phase": record.phase, "since": timestamp(record.phase_since), "why": record.why}
        return {"node": node.name, "needs": needs, "tried": [past.action for past in record.tried]} | said
    said = {"phase": "advised", "since": "", "why": repairs.ADVICE.get(needs, "")}
    return None if needs == "none" else {"node": node.name, "needs": needs, "tried": []} | said


def _nodes_behind(view: ClusterView, what: FlavorResource) -> list[str]:
    """For a hold of an earlier release, which does not name its nodes."""
    flavors, lost = [f for f in view.part.flavors if f.name == what.flavor], losses.without_debounce(view)
    return sorted(name for name, loss in lost.items() if any(f.covers(loss.node.labels) for f in flavors))


def _gpu_nodes(view: ClusterView) -> list[Node]:
    """The nodes that have GPUs or have had them, with node-2 before node-10."""
    dropped = {drop.node for drop in view.snapshot.state.gaps}
    return sorted(
        (n for n in view.snapshot.nodes if view.gpus(n.capacity) or n.record or n.fenced or n.name in dropped),
        key=_naturally,
    )


def _holds(view: ClusterView) -> list[dict[str, Any]]:
    behind = functools.cache(functools.partial(_nodes_behind, view))
    return [
        {"name": w.ref.name, "queue": w.hold.queue, "flavor": what.flavor, "resource": what.resource}
        | {"amount": amount, "admitted": w.running, "earmark": bool(w.hold.earmark_for)}
        | {"nodes": [] if w.hold.earmark_for else list(w.hold.nodes) or behind(what)}
        for w in view.holds
        if w.hold
        for what, amount in w.hold.usage.items()
    ]


def _job_records(view: ClusterView, namespace: str | None) -> dict[str, Any]:
    """What we have recorded of jobs: their recoveries, the open ones first, and those that were turned back."""
    jobs = [w for w in view.tracked_workloads if namespace in (None, w.ref.namespace) and not w.over]
    inactive = {str(w.ref) for w in jobs if w.is_kept_inactive}
    recoveries = [(str(w.ref), w.recovery) for w in jobs if w.recovery] + [
        (r.job, r) for r in view.snapshot.state.restarts.values() if namespace in (None, r.job.partition("/")[0])
    ]
    return {
        "recoveries": [
            {"workload": name, "phase": r.phase, "outcome": r.outcome, "since": timestamp(r.since), "cause": r.cause}
            | {"state": KEPT_INACTIVE if name in inactive else r.outcome or r.phase}
            for name, r in sorted(recoveries, key=lambda entry: (entry[1].is_over, -entry[1].since))
        ],
        "turnedBack": [{"workload": str(w.ref), "why": w.unfit.why} for w in jobs if w.unfit and w.unfit.waiting],
    }


def suspect_nodes(view: ClusterView) -> list[dict[str, Any]]:
    return [
        {"node": s.node, "crashedJobs": s.crashed_jobs, "refusedPods": s.refused_pods, "message": s.message}
        for s in problems.suspect_nodes(view)
    ]


def _stalled_upgrades(view: ClusterView) -> list[dict[str, str]]:
    return [
        {"daemonSet": str(stall.daemon_set), "message": stall.message, "fix": stall.command}
        for stall in driver_upgrades.stalls(view)
        if stall.fenced
    ]


def _maintenance(view: ClusterView, plan: Plan, namespace: str | None) -> dict[str, Any]:
    due = maintenance.concerned(view)
    moves = [job for job in maintenance.of_jobs(view, plan, due) if namespace in (None, job["job"].partition("/")[0])]
    return {"maintenance": maintenance.of_nodes(view, due), "moves": moves}


def status(view: ClusterView, namespace: str | None = None, subject: Subject | None = None) -> dict[str, Any]:
    nodes, state, subject = _gpu_nodes(view), states(view), subject or Subject(view.snapshot, live=True)
    plan, shortages = problems.plan(view, subject), problems.shortages(view)
    down = [job for job in plan.down if namespace in (None, job.job.partition("/")[0])]
    return {
        "mode": view.settings.mode,
        "paused": view.settings.is_paused,
        "breaker": {"open": view.snapshot.state.breaker_from is not None},
        "leader": subject.leader,
        "notRead": subject.forbidden,
        "history": {"error": view.snapshot.state.history_error},
        "observed": [node.name for node in nodes if view.settings.observes(node.labels)],
        "ignored": [node.name for node in nodes if node.ignored],
        "nodes": [{"name": node.name, "state": state(node)} for node in nodes],
        "unwatched": [{"node": node.name, "why": why} for node in nodes if (why := problems.unwatched(view, node))],
        "shortages": [{"node": node.name, "cause": cause, "message": message} for node, cause, message in shortages],
        "down": [
            {"job": job.job, "queue": job.queue, "guaranteed": job.guaranteed, "reason": job.status.code}
            | {"message": job.status.message}
            for job in sorted(down, key=lambda job: (not job.guaranteed, job.job))
        ],
        "unqueued": [
            {"pod": f"{pod.namespace}/{pod.name}", "node": pod.node}
            for pod in plan.unqueued
            if namespace in (None, pod.namespace)
        ],
        "stalled": [
            {"job": str(stall.workload.job), "queue": stall.queue, "since": timestamp(stall.since)}
            | {"oddPod": stall.odd and stall.odd.name, "message": stall.cause}
            for stall in plan.stalls
            if namespace in (None, stall.workload.ref.namespace)
        ],
        "suspectNodes": suspect_nodes(view),
        "fences": [node.name for node in nodes if node.fenced],
        "faults": [fault_of(node, fault, view.now) for node in nodes for fault in node.faults],
        "repairs": list(filter(None, map(repair_of, nodes))),
        "stalledUpgrades": _stalled_upgrades(view),
        **_maintenance(view, plan, namespace),
        "holds": _holds(view),
        **_job_records(view, namespace),
    }


def fleet_map(nodes: Sequence[dict[str, str]]) -> tuple[int, list[tuple[str, list[str]]]]:
    """How many nodes a cell stands for, and each row's nodes and cells. A cell shows its worst node."""
    each = -(-len(nodes) // (MAP_COLUMNS * MAP_ROWS)) or 1
    order = list(STATES)
    cells = [min((n["state"] for n in nodes[at : at + each]), key=order.index) for at in range(0, len(nodes), each)]

    def span(at: int) -> str:
        first, last = nodes[at * each]["name"], nodes[: (at + MAP_COLUMNS) * each][-1]["name"]
        return first if first == last else f"{first} to {last}"

    return each, [(span(at), cells[at : at + MAP_COLUMNS]) for at in range(0, len(cells), MAP_COLUMNS)]


def node_story(view: ClusterView, node: Node) -> dict[str, Any]:
    """One node's story, with all that a vendor's ticket needs."""
    record, restarts = node.record or HealthRecord(VERSION), view.snapshot.state.restarts.values()
    affected = [(str(w.ref), w.recovery) for w in view.tracked_workloads if w.recovery and not w.recovery.parked_for]
    here = {str(job.ref) for pod in view.pods_on[node.name] if pod.placed and (job := view.workload_of(pod))}
    return {
        "node": node.name,
        "state": states(view)(node),
        "ignored": node.ignored,
        "suspect": next((s.message for s in problems.suspect_nodes(view) if s.node == node.name), ""),
        "repair": repair_of(node),
        "driver": record.inventory.driver,
        "faults": [
            fault_of(node, fault, view.now)
            | {"heldBy": [holder.pod for holder in record.holders.get(fault.device, ())]}
            for fault in record.faults
        ],
        "gpus": [
            {name: getattr(gpu, name) for name in ("index", "device", "uuid", "serial", "model")}
            for gpu in record.inventory.gpus
        ],
        "jobsHit": [
            {"workload": name, "state": recovery.outcome or recovery.phase}
            for name, recovery in (*affected, *((restart.job, restart) for restart in restarts))
            if node.name in recovery.nodes
        ],
        "jobsHere": sorted(here),
    }
