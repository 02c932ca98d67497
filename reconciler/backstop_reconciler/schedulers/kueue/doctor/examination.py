"""Puts the doctor's checks for Kueue together, and says where one job stands."""

import dataclasses
from collections.abc import Iterable

from backstop_core.api import Json
from backstop_reconciler.model import Workload
from backstop_reconciler.model.findings import Report, Subject
from backstop_reconciler.model.routes import Verdict
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.schedulers.base import Rehearse
from backstop_reconciler.schedulers.kueue import outlook
from backstop_reconciler.schedulers.kueue.doctor import guarantees, nodes, pending, queues
from backstop_reconciler.schedulers.kueue.quota import forecast
from backstop_reconciler.schedulers.kueue.routing.guarantee import Guarantors
from backstop_reconciler.schedulers.kueue.view import View


def examine(whole: ClusterView, subject: Subject, rehearse: Rehearse) -> Report:
    view = View.of(whole)
    _submit(view, subject.unsubmitted)
    judge = pending.Judge(view, subject)
    waiting = (w for w in view.workloads.values() if w.pending or (w.unfit and w.unfit.waiting and not w.queue))
    judged = [judge.judge(workload) for workload in sorted(waiting, key=lambda w: (*w.rank[:2], str(w.ref)))]
    ledger = pending.ledger_of(view)
    guarantors = Guarantors(view, outlook.ledger(view, outlook.leavers(view)))
    found = (
        *(finding for _, findings in judged for finding in findings),
        *queues.wiring(view),
        *queues.reclaim(view, ledger, guarantors),
        *nodes.unbacked(view, judge.lost, ledger),
        *(nodes.stuck(view, judge.room) if judge.room else ()),
        *nodes.unreleased(view),
        *nodes.fragile(view),
        *nodes.agents(view, subject.live),
    )
    rehearsed = guarantees.judge(view, ledger, guarantors, subject.knows_pods, rehearse)
    return Report(found, tuple(entry for entry, _ in judged), tuple(rehearsed))


def standing(whole: ClusterView, subject: Subject, workload: Workload) -> Json:
    view = View.of(whole)
    leaving, queue, claim = outlook.leavers(view), view.queue_of(workload), view.claim(workload)
    returning = [workload] if workload.uid in leaving or not workload.has_quota else []
    guarantor = Guarantors(view, outlook.ledger(view, leaving), returning).of(workload) if claim else None
    verdict, findings = None, []
    if not workload.queue and not workload.over:
        judged, found = pending.Judge(view, subject).judge(workload)
        verdict = {"outcome": judged.outcome, "victims": judged.victims, "reasons": judged.reasons}
        findings = [{"code": f.code, "message": f.message, "fix": f.fix} for f in found]
    return {
        "queue": queue.name if queue else "",
        "guaranteedBy": guarantor.name if guarantor else "",
        "borrowing": bool(claim) and not guarantor,
        "kueue": verdict,
        "findings": findings,
    }


def _submit(view: View, uids: Iterable[str]) -> None:
    """Admits Job manifests in the order given, as far as they fit, so that the later ones meet a busy cluster."""
    ledger = pending.ledger_of(view)
    for workload in (view.workloads[uid] for uid in uids if uid in view.workloads):
        queue = view.queue_of(workload)
        if queue and queue.spec.namespaces is not None:
            verdict = forecast.forecast(ledger, workload, queue, view.flavors)
            if verdict.outcome == "fits":
                ledger.charge(queue, verdict.usage)
                view.index.put_workload(workload, _admitted(workload, queue.name, verdict))
    view.index.settle()


def _admitted(workload: Workload, queue: str, verdict: Verdict) -> Workload:
    pairs = zip(workload.pod_sets, verdict.flavors, strict=True)
    pod_sets = tuple(dataclasses.replace(p, flavors=flavors, admitted_count=p.count) for p, flavors in pairs)
    return dataclasses.replace(workload, queue=queue, usage=verdict.usage, admitted=True, pod_sets=pod_sets)
