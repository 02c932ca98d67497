"""For each NVLink domain that runs a guaranteed gang: the nodes that could stand in for one of the gang's."""

from collections import Counter
from collections.abc import Iterator, Sequence

from backstop_core.text import counted, listed
from backstop_reconciler.fleet import domains
from backstop_reconciler.model.findings import Finding
from backstop_reconciler.model.kubernetes import Node
from backstop_reconciler.placement import fit
from backstop_reconciler.schedulers.kueue.guarantee import Guarantors
from backstop_reconciler.schedulers.kueue.view import View


def of_domains(view: View, room: fit.Room | None, guarantors: Guarantors) -> Iterator[Finding]:
    members: dict[str, list[Node]] = {}
    for node in view.snapshot.nodes:
        if (name := domains.named(node.labels, view.settings)) and view.gpus(node.capacity):
            members.setdefault(name, []).append(node)
    for name, nodes in sorted(members.items()):
        if room and (message := _spares(view, room, guarantors, nodes)):
            fix = "Keep as many spares as the nodes that it should survive losing. To try that: drill NODE..."
            yield Finding("domain-spares", f"Domain/{name}", message, fix)


def _spares(view: View, room: fit.Room, guarantors: Guarantors, nodes: Sequence[Node]) -> str:
    """A spare is a healthy node with all its GPUs, which are idle or have only borrowers."""
    spans, idle, lent = Counter[str](), 0, 0
    for node in nodes:
        jobs = [view.workload_of(pod) for pod in view.pods_on[node.name] if pod.placed and view.gpus(pod.requests)]
        guaranteed = {str(job.ref) for job in jobs if job and guarantors.of(job)}
        spans.update(guaranteed)
        is_whole = node.name in room.nodes and view.gpus(node.allocatable) == view.gpus(node.capacity)
        if is_whole and all(jobs) and not guaranteed:
            idle, lent = idle + (not jobs), lent + bool(jobs)
    if not (gangs := [f"{job} on {count}" for job, count in sorted(spans.items()) if count > 1]):
        return ""
    runs = f"Its {counted(len(nodes), 'node')} run {listed(gangs)}"
    if idle or lent:
        return f"{runs}, with {counted(idle + lent, 'spare')}: {idle} idle and {lent} lent"
    return f"{runs}, with no spare. A gang that must stay in one domain moves whole if it loses a node"
