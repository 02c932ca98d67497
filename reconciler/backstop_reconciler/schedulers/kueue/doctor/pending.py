"""What Kueue would do with each waiting Workload, were it first in line, and what really blocks it."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping

from backstop_reconciler.fleet import losses
from backstop_reconciler.model.decisions import Forecast
from backstop_reconciler.model.findings import Finding, Pending, Subject
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.placement import fit
from backstop_reconciler.schedulers.kueue import admission, projection
from backstop_reconciler.schedulers.kueue.doctor import fixes, nodes, queues
from backstop_reconciler.schedulers.kueue.holds import lost_gpus
from backstop_reconciler.schedulers.kueue.quota import scheduling
from backstop_reconciler.schedulers.kueue.quota.ledger import Account, Ledger, Tree
from backstop_reconciler.schedulers.kueue.view import View

DIAGNOSES_PER_QUEUE = 3


def ledger_of(view: View, tree: Tree | None = None) -> Ledger:
    return projection.ledger(view, projection.leavers(view), tree, [hold for hold in view.holds if hold.running])


class Judge:
    def __init__(self, view: View, subject: Subject, booked: Mapping[str, list[fit.Shape]] | None = None) -> None:
        """`booked` has the pods of the manifests that count as admitted."""
        self._view, self.ledger = view, ledger_of(view)
        self.lost = losses.without_debounce(view)
        self.open = projection.room(view, self.lost, projection.leavers(view)) if view.nodes else None
        for uid, shapes in (booked or {}).items():
            if self.open:
                self.open.book(uid, shapes)
        self.room = self.open if subject.knows_pods else None
        """None where it is not known how full the nodes are."""
        self._pools = lost_gpus.pools(view, self.lost, ())
        self._alike: dict[object, tuple[Forecast, list[Finding]]] = {}
        self._heads: dict[Account, Workload] = {}
        self._diagnoses: Counter[Account] = Counter()

    def judge(self, workload: Workload) -> tuple[Pending, list[Finding]]:
        """Call it in order of rank."""
        forecast, findings = self.forecast(workload)
        victims = tuple(str(victim.ref) for victim in forecast.victims)
        reasons = forecast.reasons if forecast.outcome == "blocked" else ()
        about = f"Workload/{workload.ref}"
        findings = [dataclasses.replace(f, object=about) if f.object.startswith("Workload/") else f for f in findings]
        return Pending(str(workload.ref), forecast.outcome, victims, reasons), findings

    def forecast(self, workload: Workload) -> tuple[Forecast, list[Finding]]:
        view, queue = self._view, self._view.queue_of(workload)
        local = view.local_queues.get((workload.ref.namespace, workload.local_queue))
        if not queue or not local:
            name = (
                f"ClusterQueue {local.queue}"
                if local
                else f"LocalQueue {workload.ref.namespace}/{workload.local_queue}"
            )
            finding = Finding("queue-missing", f"Workload/{workload.ref}", f"{name} does not exist", "Create it")
            return Forecast("blocked", reasons=(finding.message,)), [finding]
        if barred := admission.barrier(view, workload, queue, self._heads.get(queue)):
            return Forecast("blocked", reasons=(barred,)), []
        age = workload.created if queue.spec.policy.within_queue == "LowerOrNewerEqualPriority" else 0
        sets = (
            (p.count, p.min_count, p.placement, p.asks_for_levels, *p.requests.items(), *p.charge.items())
            for p in workload.pod_sets
        )
        # Such rules depend on the job's own labels, namespace and pods.
        alone = self.open and not self.open.is_plain(fit.gang(workload, [{}] * len(workload.pod_sets), {}))
        key = queue, workload.priority, age, alone and workload.uid, workload.grows_from, *sets
        if key not in self._alike:
            self._alike[key] = self._decide(workload, queue)
        if self._alike[key][0].outcome == "blocked" and queue.spec.policy.strict_fifo:
            self._heads[queue] = workload
        return self._alike[key]

    def _decide(self, workload: Workload, queue: Account) -> tuple[Forecast, list[Finding]]:
        view, ledger, open_room = self._view, self.ledger, self.open
        if workload.grows_from and (
            old := next((w for w in ledger.members(queue) if str(w.ref) == workload.grows_from), None)
        ):
            # The new slice of an elastic job takes over the quota and the pods of the old one.
            ledger, open_room = ledger.without([old]), open_room and open_room.fork()
            if open_room:
                open_room.evict({old.uid})
        foreseen = admission.foresee(view, ledger, open_room, workload, queue)
        if foreseen.forecast.outcome != "blocked":
            return self._on_nodes(workload, foreseen)
        short = (
            p for p in self._pools if p.resource in workload.demand and (p.flavors[0], p.resource) in queue.root.total
        )
        reasons = (*foreseen.forecast.reasons, *map(str, short))
        return dataclasses.replace(foreseen.forecast, reasons=reasons), list(self._causes(workload, queue))

    def _on_nodes(self, workload: Workload, foreseen: admission.Admission) -> tuple[Forecast, list[Finding]]:
        """Judges whether a job that would get its quota would also find nodes for its pods."""
        view, forecast, room, shapes = self._view, foreseen.forecast, foreseen.room, foreseen.shapes
        flavors = sorted({name for chosen in forecast.flavors for name in chosen.values()})
        if not room or foreseen.pods_fit or not set(flavors).isdisjoint(view.settings.recovery.autoscaled_flavors):
            return forecast, []
        stays = foreseen.sees_nodes or foreseen.checked
        result = "It stays in the queue" if stays else "Kueue will admit it, and its pods will sit Pending"
        finding = nodes.no_room(view, room, workload, shapes, result)
        findings = [finding] if finding.code == "pod-fits-no-node" or not stays else []
        # With a topology, Kueue goes on to preempt by node, which frees room if the victims are there.
        if foreseen.sees_nodes and forecast.outcome == "fits":
            reason = f"Kueue picks flavor {', '.join(flavors)}, where {fit.why_not(room, shapes)}"
            return Forecast("blocked", reasons=(reason,)), findings
        return forecast, findings

    def _causes(self, workload: Workload, queue: Account) -> Iterator[Finding]:
        """For a job within its queue's GPU guarantee: the smallest edit with which Kueue would reclaim for it."""
        view, ledger = self._view, self.ledger
        if queue.spec.stopped or queue.root.in_cycle:
            return
        idle = scheduling.forecast(Ledger(view.tree), workload.at_fewest(), queue, view.flavors)
        if idle.outcome == "blocked":
            fix = "Ask for less, or raise the queue's quota or borrowing limit"
            yield Finding("exceeds-quota", f"Workload/{workload.ref}", f"With all else idle, {idle.reasons[0]}", fix)
            return
        own = {queue.name: view.index.queue_members[queue.name]} if queue.name in view.index.queue_members else {}
        usage = scheduling.forecast(Ledger(view.tree, own), workload, queue, view.flavors).usage or idle.usage
        gpus = view.gpu_usage(usage) or usage
        owner = ledger.owner_of(queue, gpus)
        if not owner or not owner.parent or self._diagnoses[queue] >= DIAGNOSES_PER_QUEUE:
            return
        self._diagnoses[queue] += 1
        lacking = {
            flavor_resource: amount - unused
            for flavor_resource, amount in usage.items()
            if flavor_resource not in gpus and amount > (unused := ledger.unused(owner, flavor_resource))
        }
        quota = fixes.moving_to(ledger, queue, lacking)
        for fix_ in (quota, fixes.Fix({}, queue), fixes.Fix(quota.nominal, queue)):
            tree = fix_.applied(view.tree)
            if (
                scheduling.forecast(ledger_of(view, tree), workload, tree.queues[queue.name], view.flavors).outcome
                != "blocked"
            ):
                within = f"{workload.ref} is within its guarantee of {queues.gpus_in_words(gpus)}"
                if fix_.nominal:
                    yield queues.owner_borrows(ledger, queue, lacking, f"{within}, but")
                if fix_.reclaims:
                    yield queues.reclaim_off(
                        queue, f"{within}, at priority {workload.priority}, and borrowers have them"
                    )
                return
