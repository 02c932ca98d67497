"""What Kueue would do with jobs' manifests that are applied one after another, in the order given."""

import bisect
import dataclasses
from collections.abc import Collection, Container, Iterator
from typing import NamedTuple

from backstop_core.text import listed
from backstop_reconciler.fleet import losses
from backstop_reconciler.model.decisions import Forecast
from backstop_reconciler.model.findings import Finding, Pending, Unmodelled
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.placement import fit
from backstop_reconciler.schedulers.kueue import admission, projection
from backstop_reconciler.schedulers.kueue.doctor import pending
from backstop_reconciler.schedulers.kueue.quota import scheduling
from backstop_reconciler.schedulers.kueue.quota.ledger import Account, Ledger
from backstop_reconciler.schedulers.kueue.view import View


class Submitted(NamedTuple):
    booked: dict[str, list[fit.Shape]]
    """By UID, the pods of the manifests that count as admitted. They are in no index."""
    blocked: dict[str, tuple[str, ...]]
    """By name, why each of the others gets no quota in its turn."""

    def after_the_others(self, alone: Pending) -> Pending:
        """A job ahead of this one may take the quota that it would get by itself."""
        if alone.outcome == "blocked" or alone.workload not in self.blocked:
            return alone
        return Pending(alone.workload, "blocked", reasons=self.blocked[alone.workload])


def submit(view: View, uids: Collection[str]) -> Submitted:
    """Admits the manifests as far as they fit, so that the later ones meet a busy cluster."""
    found = Submitted({}, {})
    if not uids:
        return found
    ledger, heads, given = pending.ledger_of(view), dict[Account, Workload](), set(uids)
    room = projection.room(view, losses.without_debounce(view), projection.leavers(view)) if view.nodes else None
    earlier = sorted((w for w in view.workloads.values() if w.pending and w.uid not in given), key=lambda w: w.rank)
    for waiting in (*earlier, *(view.workloads[uid] for uid in uids if uid in view.workloads)):
        head = heads.get(queue) if (queue := view.queue_of(waiting)) else None
        if not queue or admission.barrier(view, waiting, queue, head if head and head.rank < waiting.rank else None):
            continue
        workload = _with_most_pods(view, ledger, waiting, queue)
        foreseen = admission.foresee(view, ledger, room, workload, queue)
        forecast, has_nodes = foreseen.forecast, foreseen.pods_fit or not room
        if forecast.outcome == "blocked" or (not has_nodes and (foreseen.sees_nodes or foreseen.checked)):
            if forecast.outcome == "blocked" and waiting.uid in given:
                found.blocked[str(waiting.ref)] = forecast.reasons
            if queue.spec.policy.strict_fifo:
                heads[queue] = waiting
            continue
        ledger = ledger.without(forecast.victims) if forecast.victims else ledger
        admitted = _admitted(workload, queue.name, forecast)
        ledger.admit(admitted)
        if forecast.outcome == "fits" and has_nodes and waiting.uid in given:
            view.index.put_workload(waiting, admitted)
            found.booked[workload.uid] = foreseen.shapes
            if room:
                room.book(workload.uid, foreseen.shapes)
    view.index.settle()
    return found


def _with_most_pods(view: View, ledger: Ledger, workload: Workload, queue: Account) -> Workload:
    """Partial admission gives a Job as many pods as there is quota for."""
    if len(workload.pod_sets) != 1 or not (fewest := (pod_set := workload.pod_sets[0]).min_count):
        return workload

    def with_pods(count: int) -> Workload:
        return dataclasses.replace(workload, pod_sets=(dataclasses.replace(pod_set, count=count),))

    def is_blocked(count: int) -> bool:
        return scheduling.forecast(ledger, with_pods(count), queue, view.flavors).outcome == "blocked"

    fitting = bisect.bisect(range(fewest, pod_set.count + 1), False, key=is_blocked)
    return with_pods(fewest + fitting - 1) if fitting else workload


def _admitted(workload: Workload, queue: str, forecast: Forecast) -> Workload:
    pairs = zip(workload.pod_sets, forecast.flavors, strict=True)
    pod_sets = tuple(dataclasses.replace(p, flavors=flavors, admitted_count=p.count) for p, flavors in pairs)
    return dataclasses.replace(workload, queue=queue, usage=forecast.usage, admitted=True, pod_sets=pod_sets)


def awaiting_checks(view: View, booked: Container[str]) -> Iterator[Finding]:
    """Quota is not admission where another controller has its say."""
    for workload in view.workloads.values():
        queue = view.queue_of(workload) if workload.pending or workload.uid in booked else None
        if queue and (theirs := sorted(set(queue.spec.checks) - view.our_checks)):
            message = f"Its jobs also need the admission check {listed(theirs)}, which is not judged"
            about, name = f"ClusterQueue/{queue.name}", str(workload.ref)
            yield Unmodelled("not-checked", about, message, "Check it yourself", scheduler="kueue", workload=name)
