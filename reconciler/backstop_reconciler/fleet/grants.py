"""Grants: our leave for an agent to fence a node on a sign that could be false across the whole fleet."""

from backstop_core.settings import Settings
from backstop_reconciler.fleet import clocks
from backstop_reconciler.model.node_index import has_faults
from backstop_reconciler.model.snapshot import Snapshot


def grants(snapshot: Snapshot, settings: Settings, now: float) -> dict[str, frozenset[str]]:
    """Fault ids by node. Each waits one poll, so that a sign on many nodes opens the breaker first."""
    found = {}
    for node in snapshot.node_index.where(has_faults):
        waiting = [f for f in node.faults if f.needs_grant and f.repair_evidence != "seen"]
        if confirmed := frozenset(
            f.id
            for f in waiting
            if now - clocks.began(node, f, snapshot.state, now) >= settings.detection.poll_interval
        ):
            found[node.name] = confirmed
    return found
