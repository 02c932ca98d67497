"""The cluster as it will be once the jobs that are leaving have gone: its quota, and its nodes."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping

from backstop_reconciler.fleet.losses import Loss, open_nodes
from backstop_reconciler.model.index import NOBODY
from backstop_reconciler.model.kubernetes import NO_RULES, Pod
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.surroundings import POD_SET_LABEL
from backstop_reconciler.placement import fit
from backstop_reconciler.recovery import stuck_pods
from backstop_reconciler.schedulers.kueue.holds import diff
from backstop_reconciler.schedulers.kueue.holds.carriers import Place
from backstop_reconciler.schedulers.kueue.quota.ledger import Ledger, Tree
from backstop_reconciler.schedulers.kueue.view import View


def leavers(view: View, moving: Iterable[str] = ()) -> dict[str, Workload]:
    """The Workloads that have quota and are about to give it up, by UID."""
    evicted = (w for w in view.tracked_workloads if not (w.running or view.is_stuck(w)))
    return {w.uid: w for w in (*evicted, *(view.workloads[uid] for uid in moving)) if w.has_quota}


def ledger(
    view: View, leaving: Mapping[str, Workload], tree: Tree | None = None, holds: Iterable[Workload] = ()
) -> Ledger:
    found = Ledger(tree or view.tree, view.index.queue_members, holds)
    for workload in leaving.values():
        if workload.queue in found.tree.queues:
            found.remove(workload)
    return found


def room(view: View, losses: Mapping[str, Loss], leaving: Collection[str], as_now: bool = False) -> fit.Room:
    found = fit.Room(open_nodes(view, losses), view.index, as_now, view.node_index)
    found.evict(leaving)
    unbound = ((view.workload_of(pod), pod) for pod in view.pods_on[""] if pod.state == "live")
    found.line_up(
        (w.uid if w else NOBODY, pod) for w, pod in unbound if not w or (w.has_quota and w.uid not in leaving)
    )
    for workload in view.tracked_workloads:
        # Readmitted a moment ago: its pods are on their way.
        landing = workload.requeued and workload.has_quota and workload.uid not in leaving
        if landing and not any(pod.state == "live" for pod in view.pods_of[workload.uid]):
            found.book(workload.uid, fit.admitted_gang(workload, view.flavors))
        elif landing and not workload.replacing and stuck_pods.awaits_old_pods(view, workload):
            found.thin(workload.uid, ())
            found.wait(workload.uid, missing_pods(view, workload, ()))
    return found


def missing_pods(view: View, workload: Workload, going: Collection[str]) -> Iterator[fit.Shape]:
    """A pod's own labels and claims are known from its successor if that exists, or else from itself."""
    templates, pods = fit.admitted_gang(workload, view.flavors), view.pods_of[workload.uid]
    left = Counter({template.pod_set: template.count for template in templates})

    def take(pod: Pod) -> fit.Shape | None:
        name, gpus = pod.labels.get(POD_SET_LABEL), view.gpus(pod.requests)
        its = (t for t in templates if (t.pod_set == name if name in left else view.gpus(t.requests) == gpus))
        if template := next((template for template in its if left[template.pod_set]), None):
            left[template.pod_set] -= 1
        return template

    staying = {pod.name: pod for pod in pods if pod.placed and pod.uid not in going}
    for pod in staying.values():
        take(pod)
    around, seen = view.index.surroundings, set(staying)
    others = sorted((pod for pod in pods if pod.state != "succeeded"), key=lambda pod: (bool(pod.node), -pod.created))
    for pod in (*others, *reversed(around.former.get(workload.uid, {}).values())):
        if pod.name not in seen and (rules := pod.placement.rules) is not NO_RULES and (template := take(pod)):
            seen.add(pod.name)
            scratch = () if around.scratch_roams(pod) else rules.scratch
            rules = rules._replace(topology=template.placement.rules.topology, scratch=scratch)
            placement = dataclasses.replace(template.placement, rules=rules)
            yield fit.Shape(1, template.requests, placement, pod.namespace, pod.labels)
    yield from (template.times(left[template.pod_set]) for template in templates if left[template.pod_set])


def ledger_with_holds(
    view: View, leaving: Mapping[str, Workload], wanted: Mapping[Place, int], kept: Iterable[Workload] = ()
) -> Ledger:
    """As Kueue will see it once the wanted holds, and the queues of ours that they need, exist."""
    queues = {queue.name: queue for queue in [*(place.queue() for place in wanted), *view.kueue.queues]}
    tree = Tree(queues.values(), view.kueue.cohorts)
    return ledger(view, leaving, tree, [*diff.as_workloads(wanted, view.now), *kept])
