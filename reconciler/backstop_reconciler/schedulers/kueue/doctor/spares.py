"""For each NVLink domain that runs a guaranteed gang: the nodes that could stand in for one of the gang's."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from backstop_core.text import counted, listed
from backstop_reconciler.fleet import domains
from backstop_reconciler.model.findings import Finding
from backstop_reconciler.model.kubernetes import Node
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.placement import fit
from backstop_reconciler.schedulers.kueue.guarantee import Guarantors
from backstop_reconciler.schedulers.kueue.parking.sparing import exemption
from backstop_reconciler.schedulers.kueue.view import View


def of_domains(view: View, room: fit.Room | None, guarantors: Guarantors) -> Iterator[Finding]:
    members: dict[str, list[Node]] = {}
    for node in view.snapshot.nodes:
        if (name := domains.named(node.labels, view.settings)) and view.gpus(node.capacity):
            members.setdefault(name, []).append(node)
    for name, nodes in sorted(members.items()):
        spans = Counter(
            uid for node in nodes for uid in {job.uid for job in _jobs(view, node) if job and guarantors.of(job)}
        )
        if room and (gangs := {uid: count for uid, count in spans.items() if count > 1}):
            runs = listed(sorted(f"{view.workloads[uid].ref} on {count}" for uid, count in gangs.items()))
            spares = _in_words(list(_spares(view, room, guarantors, nodes, gangs)))
            fix = "Keep as many spares as the nodes that it should survive losing. To try that: drill NODE..."
            yield Finding("domain-spares", f"Domain/{name}", f"Its {len(nodes)} nodes run {runs}, with {spares}", fix)


def _jobs(view: View, node: Node) -> list[Workload | None]:
    """The job of each GPU pod there. None stands for a pod that belongs to no queue."""
    return [view.workload_of(pod) for pod in view.pods_on[node.name] if pod.placed and view.gpus(pod.requests)]


def _spares(
    view: View, room: fit.Room, guarantors: Guarantors, nodes: Sequence[Node], gangs: Iterable[str]
) -> Iterator[set[str]]:
    """The borrowers of each healthy node that would take a pod of any of these gangs once they were parked."""
    shapes = [shape for uid in gangs for shape in fit.admitted_gang(view.workloads[uid], view.flavors)]
    shapes = [shape for shape in shapes if view.gpus(shape.requests)]
    for node in nodes:
        borrowers = {job.uid for job in _jobs(view, node) if job and not (guarantors.of(job) or exemption(view, job))}
        if node.name in room.nodes and all(
            room.suitable(shape.placement)(node.name) and room.space(node.name, shape, borrowers) for shape in shapes
        ):
            yield borrowers


def _in_words(spares: Sequence[set[str]]) -> str:
    if not spares:
        return "no spare. A gang that must stay in one domain moves whole if it loses a node"
    lent = sum(map(bool, spares))
    return f"{counted(len(spares), 'spare')}: {len(spares) - lent} idle and {lent} lent"
