"""Nodes that keep failing jobs while every check passes.

A tenant can make its own pods fail in any way, so only what befalls several namespaces counts. Crashes make a node a
suspect and no more: most nodes with a bad record do well afterwards.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from backstop_core import ratings
from backstop_core.faults import PODS, WHOLE_NODE, Fault
from backstop_core.text import counted
from backstop_reconciler.fleet import clocks
from backstop_reconciler.model.index import total
from backstop_reconciler.model.kubernetes import Node, Pod
from backstop_reconciler.model.node_index import has_faults
from backstop_reconciler.model.stored import Mishap
from backstop_reconciler.model.view import ClusterView

REFUSES = "RefusesPods"
NAMESPACES, JOBS, REFUSALS = 2, 3, 5
"""The least that count: namespaces for anything, jobs for a suspect, and refused pods in a row for a fence."""
REFUSING_SECONDS = 30
"""A device plugin that restarts has pods refused too, until the kubelet's next status shows that it is away."""
FRESH_SECONDS = 120
"""After a reboot a kubelet refuses its old pods again. Those it first saw long ago."""
BURST_SECONDS = 40 * 60
"""A gang's other pods may take this long to time out after the first has crashed."""
KEPT_SECONDS, MAX_KEPT = 7 * 86400, 200
MAX_OF_NAMESPACE = 50
"""So that one tenant's crashes cannot push out all others."""
CHANCE = 0.05
"""A node is a suspect if chance alone would give any node so bad a record less often than this."""
SHORT = 13
"""So much of a UID is kept."""


class Suspect(NamedTuple):
    node: str
    crashed_jobs: int
    refused_pods: int
    namespaces: int

    @property
    def message(self) -> str:
        crashes = f"{counted(self.crashed_jobs, 'job')} crashed there first" if self.crashed_jobs else ""
        refusals = f"its kubelet refused {counted(self.refused_pods, 'GPU pod')}" if self.refused_pods else ""
        what = " and ".join(filter(None, (crashes, refusals)))
        return f"In the last week {what}. They were of {self.namespaces} namespaces"


def noted(view: ClusterView) -> dict[str, Mishap]:
    """The mishaps to remember, since the pods that show them are soon deleted."""
    found, crashes = dict(view.snapshot.state.mishaps), dict[str, list[Mishap]]()
    for pod in view.index.failed_pods.values():
        node = view.nodes.get(pod.node)
        if not (node and view.gpus(pod.requests)) or node.ignored or pod.verifies:
            continue
        at = (pod.refused_at or pod.crashed_at) - clocks.stated(node)
        if not pod.refused_at:
            crashes.setdefault(_job(view, pod), []).append(Mishap(node.name, pod.namespace, at))
        elif view.now - at < FRESH_SECONDS and _is_sound(view, node) and _had_room(view, node, pod):
            found.setdefault(pod.uid[:SHORT], Mishap(node.name, pod.namespace, at, _job(view, pod), node.boot_id[:8]))
    for job, its in crashes.items():
        first = _first([*its, *filter(None, [found.get(job)])])
        if first != found.get(job) and view.now - first.at < BURST_SECONDS:
            # A crash on a node with a known fault needs no other explanation.
            found[job] = (
                first
                if first.node in view.nodes and _is_sound(view, view.nodes[first.node])
                else replace(first, node="")
            )
    return {key: replace(m, is_spent=True) if _is_spent(view, m) else m for key, m in _newest(found, view.now)}


def _newest(found: Mapping[str, Mishap], now: float) -> Iterator[tuple[str, Mishap]]:
    kept = Counter[str]()
    for key, mishap in sorted(found.items(), key=lambda item: (-item[1].at, item[0])):
        if now - mishap.at < KEPT_SECONDS and kept.total() < MAX_KEPT and kept[mishap.namespace] < MAX_OF_NAMESPACE:
            kept[mishap.namespace] += 1
            yield key, mishap


def _job(view: ClusterView, pod: Pod) -> str:
    owners = list(view.index.chain(pod.owner))
    return (owners[-1].uid if owners else view.index.workload_of.get(pod.uid, pod.uid))[:SHORT]


def _first(crashes: list[Mishap]) -> Mishap:
    """The crash that began the job's latest trouble. It blames no node if that is not clear."""
    latest = max(crash.at for crash in crashes)
    burst = [crash for crash in crashes if latest - crash.at <= BURST_SECONDS]
    first = min(burst, key=lambda crash: (crash.at, crash.node))
    is_tied = any(crash.at == first.at and crash.node != first.node for crash in burst)
    return replace(first, node="") if is_tied else first


def _is_sound(view: ClusterView, node: Node) -> bool:
    offered = view.gpus(node.allocatable)
    is_faulty = any(fault.wants_fence or fault.kills for fault in node.faults)
    return node.ready and bool(offered) and offered == view.gpus(node.capacity) and not is_faulty


def _had_room(view: ClusterView, node: Node, pod: Pod) -> bool:
    """A tenant can name a full node in its pod's spec, and the kubelet is right to refuse that."""
    used = total(other.requests for other in view.pods_on[node.name] if other.occupies and other.accepted)
    asked = {name: count for name, count in pod.requests.items() if "/" in name}
    return all(used.get(name, 0) + count <= node.allocatable.get(name, 0) for name, count in asked.items())


def _has_taken_a_pod(view: ClusterView, node: Node, since: float) -> bool:
    taken = (pod for pod in view.pods_on[node.name] if pod.accepted and not pod.refused_at)
    return any(pod.bound_at >= since and view.gpus(pod.requests) for pod in taken)


def _is_spent(view: ClusterView, mishap: Mishap) -> bool:
    if mishap.is_spent or not mishap.refused_job:
        return mishap.is_spent
    node = view.nodes.get(mishap.node)
    is_same = node and _is_sound(view, node) and node.boot_id.startswith(mishap.boot)
    return not (node and is_same) or _has_taken_a_pod(view, node, mishap.at)


def _streaks(view: ClusterView) -> dict[str, list[Mishap]]:
    """By node, the refusals in a row, if they are enough."""
    found: dict[str, list[Mishap]] = {}
    for mishap in view.snapshot.state.mishaps.values():
        if mishap.refused_job and not _is_spent(view, mishap):
            found.setdefault(mishap.node, []).append(mishap)
    return {
        n: its for n, its in found.items() if len(its) >= REFUSALS and len({m.namespace for m in its}) >= NAMESPACES
    }


def awaits_time(view: ClusterView) -> bool:
    return any(view.now - min(m.at for m in its) < REFUSING_SECONDS for its in _streaks(view).values())


def refusing(view: ClusterView) -> Iterator[tuple[Node, Fault]]:
    """A detector. No pod can prove a fenced node well, so its fault ends with a reboot, or else with time."""
    limits, mishaps = view.settings.detection, view.snapshot.state.mishaps.values()
    standing = {n.name: f for n in view.node_index.where(has_faults) for f in n.reported if f.reason == REFUSES}
    for name, fault in standing.items():
        node, boots = (
            view.nodes[name],
            {mishap.boot for mishap in mishaps if mishap.node == name and mishap.refused_job},
        )
        has_rebooted = bool(boots) and node.boot_id[:8] not in boots
        if view.now - fault.since < limits.forget_after and not (
            has_rebooted or _has_taken_a_pod(view, node, fault.since)
        ):
            yield node, fault
    for name, its in _streaks(view).items():
        times = [mishap.at for mishap in its]
        if (
            name not in standing
            and view.now - min(times) >= REFUSING_SECONDS
            and view.now - max(times) < limits.forget_after
        ):
            message = (
                f"Its kubelet has refused the last {len(its)} GPU pods, of {len({m.namespace for m in its})} namespaces"
            )
            fault = Fault(WHOLE_NODE, "host", "degraded", REFUSES, message, round(view.now, 3), closes_node=True)
            fault = replace(fault, needs_grant=True, clears="passing", source=PODS, needs="reboot")
            yield view.nodes[name], ratings.rated(fault, limits.reasons)


def suspects(mishaps: Mapping[str, Mishap], fleet: int, now: float) -> list[Suspect]:
    """The worst first. `fleet` is the number of GPU nodes."""
    jobs: dict[str, dict[str, list[Mishap]]] = {}
    for key, mishap in mishaps.items():
        if mishap.node and now - mishap.at < KEPT_SECONDS:
            jobs.setdefault(mishap.node, {}).setdefault(mishap.refused_job or key, []).append(mishap)
    spread = {node: len({m.namespace for its in own.values() for m in its}) for node, own in jobs.items()}
    # What one tenant does on one node is no measure of what is usual.
    weights = {node: len(own) if spread[node] >= NAMESPACES else 1 for node, own in jobs.items()}
    everywhere, found = sum(weights.values()), []
    for node, own in sorted(jobs.items(), key=lambda item: (-len(item[1]), item[0])):
        its = [mishap for of_job in own.values() for mishap in of_job]
        namespaces, usual = spread[node], (everywhere - weights[node]) / max(fleet - 1, 1)
        if len(own) >= JOBS and namespaces >= NAMESPACES and fleet * _at_least(len(own), usual) < CHANCE:
            refused = sum(bool(mishap.refused_job) for mishap in its)
            found.append(Suspect(node, len(its) - refused, refused, namespaces))
    return found


def _at_least(count: int, mean: float) -> float:
    """The chance of so many independent events or more."""
    below, term = 0.0, math.exp(-mean)
    for k in range(count):
        below, term = below + term, term * mean / (k + 1)
    return 1 - below
