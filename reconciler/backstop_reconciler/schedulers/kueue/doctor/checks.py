"""Puts the doctor's checks for Kueue together, and says where one job stands."""

from backstop_core.api import Json
from backstop_reconciler.model.findings import Report, Subject
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.schedulers.base import Rehearse
from backstop_reconciler.schedulers.kueue.doctor import guarantees, manifests, nodes, pending, queues, spares
from backstop_reconciler.schedulers.kueue.guarantee import Guarantors
from backstop_reconciler.schedulers.kueue.view import View


def examine(cluster: ClusterView, subject: Subject, rehearse: Rehearse) -> Report:
    # Submitting manifests changes the index, and with it `subject.knows_pods`.
    view, knows_pods = _without_remote_nodes(View.of(cluster)), subject.knows_pods
    submitted = manifests.submit(view, subject.unsubmitted)
    judge = pending.Judge(view, subject, submitted.booked)
    waiting = (w for w in view.workloads.values() if w.pending or w.is_kept_inactive or _is_turned_back(w))
    judged = [judge.judge(workload) for workload in sorted(waiting, key=lambda w: _place_in_line(view, w))]
    ledger, guarantors = judge.ledger, Guarantors.now(view)
    rehearsed, doubts = guarantees.of_queues(
        view, ledger, guarantors, rehearse if knows_pods else None, subject.stand_ins
    )
    found = (
        *(finding for _, findings in judged for finding in findings),
        *queues.wiring(view),
        *queues.inactive(view),
        *queues.tolerant_flavors(view),
        *queues.checks(view, subject.live),
        *queues.reclaim(view, ledger, guarantors),
        *queues.borrowing_now(view, ledger, subject.stand_ins),
        *nodes.unbacked(view, judge.lost, ledger),
        *nodes.stuck(view, judge.room),
        *nodes.unqueued(view, judge.open, subject.unqueued),
        *nodes.unseen(view, subject, knows_pods),
        *spares.of_domains(view, judge.room, guarantors),
        *nodes.unreleased(view),
        *nodes.fragile(view),
        *nodes.agents(view, subject.live),
        *doubts,
    )
    entries = tuple(submitted.after_the_others(entry) for entry, _ in judged)
    admitted = tuple(str(view.workloads[uid].ref) for uid in submitted.booked)
    return Report((*found, *manifests.awaiting_checks(view, submitted.booked)), entries, tuple(rehearsed), admitted)


def _is_turned_back(workload: Workload) -> bool:
    return bool(workload.unfit and workload.unfit.waiting and not workload.queue)


def _place_in_line(view: View, workload: Workload) -> tuple[float, int, float, str]:
    queue, local = view.queue_of(workload), view.local_queues.get((workload.ref.namespace, workload.local_queue))
    past_use = local.past_use if local and queue and queue.spec.policy.ranks_by_usage else 0
    return past_use, *workload.rank[:2], str(workload.ref)


def _without_remote_nodes(view: View) -> View:
    """A MultiKueue manager's quota stands for other clusters' nodes. As with an autoscaler's, we cannot see them."""
    remote = {flavor_resource.flavor for queue in queues.dispatching(view) for flavor_resource in queue.spec.quotas}
    if not remote:
        return view
    recovery = view.settings.recovery
    recovery = recovery.model_copy(update={"autoscaled_flavors": (*recovery.autoscaled_flavors, *sorted(remote))})
    return View(view.snapshot, view.settings.model_copy(update={"recovery": recovery}), view.now)


def gpu_quotas(cluster: ClusterView) -> list[tuple[str, int]]:
    view = View.of(cluster)
    nominal = ((a.name, {what: quota.nominal for what, quota in a.spec.quotas.items()}) for a in view.tree.accounts())
    return [(name, sum(view.gpu_usage(amounts).values())) for name, amounts in nominal]


def standing(cluster: ClusterView, subject: Subject, workload: Workload) -> Json:
    view = View.of(cluster)
    queue, claim = view.queue_of(workload), view.claim(workload)
    guarantor = Guarantors.now(view, [workload]).of(workload) if claim else None
    forecast, findings = None, []
    if not workload.queue and not workload.over:
        judged, found = pending.Judge(view, subject).judge(workload)
        forecast = {"outcome": judged.outcome, "victims": judged.victims, "reasons": judged.reasons}
        findings = [{"code": f.code, "message": f.message, "fix": f.fix} for f in found]
    return {
        "queue": queue.name if queue else "",
        "guaranteedBy": guarantor.name if guarantor else "",
        "borrowing": bool(claim) and not guarantor,
        "kueue": forecast,
        "findings": findings,
    }
