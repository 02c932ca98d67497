"""Puts the doctor's checks together."""

import dataclasses
from collections.abc import Iterable

from backstop_core.settings import Settings
from backstop_reconciler.model import Workload
from backstop_reconciler.model.findings import CODES, Finding, Report, Subject
from backstop_reconciler.schedulers.kueue import outlook
from backstop_reconciler.schedulers.kueue.doctor import guarantees, nodes, pending, queues
from backstop_reconciler.schedulers.kueue.quota import forecast
from backstop_reconciler.schedulers.kueue.routing.guarantee import Guarantors
from backstop_reconciler.schedulers.kueue.view import View
from backstop_reconciler.schedulers.volcano import doctor as volcano_doctor

SEVERITIES = ("error", "warning", "info")


def examine(subject: Subject, settings: Settings, now: float) -> Report:
    settings, assumed = _with_accelerators(subject, settings)
    view = View(subject.snapshot, settings, now)
    _submit(view, subject.unsubmitted)
    judge = pending.Judge(view, subject)
    waiting = (w for w in view.workloads.values() if w.pending or (w.unfit and w.unfit.waiting and not w.queue))
    judged = [judge.judge(workload) for workload in sorted(waiting, key=lambda w: (*w.rank[:2], str(w.ref)))]
    ledger = pending.ledger_of(view)
    guarantors = Guarantors(view, outlook.ledger(view, outlook.leavers(view)))
    found = [
        *subject.notes,
        *assumed,
        *(finding for _, findings in judged for finding in findings),
        *queues.wiring(view),
        *queues.reclaim(view, ledger, guarantors),
        *nodes.unbacked(view, judge.lost, ledger),
        *(nodes.stuck(view, judge.room) if judge.room else ()),
        *nodes.unreleased(view),
        *nodes.fragile(view),
        *nodes.agents(view, subject.live),
    ]
    rehearsed = guarantees.rehearse(view, ledger, guarantors, subject.knows_pods)
    volcano = view.snapshot.volcano
    more = volcano_doctor.examine(view, volcano, judge.lost, subject.knows_pods) if volcano else Report()
    return Report(
        in_order((*found, *more.findings)),
        (*(entry for entry, _ in judged), *more.pending),
        (*rehearsed, *more.guarantees),
    )


def in_order(found: Iterable[Finding]) -> tuple[Finding, ...]:
    """One for each code and object, the first that was found, and the gravest first."""
    first: dict[tuple[str, str], Finding] = {}
    for finding in found:
        first.setdefault((finding.code, finding.object), finding)
    codes = list(CODES)
    return tuple(sorted(first.values(), key=lambda f: (SEVERITIES.index(f.severity), codes.index(f.code), f.object)))


def _with_accelerators(subject: Subject, settings: Settings) -> tuple[Settings, list[Finding]]:
    resources = {what.resource for queue in subject.snapshot.queues for what in queue.quotas}
    if volcano := subject.snapshot.volcano:
        resources |= {name for queue in volcano.queues.values() for name in (*queue.deserved, *queue.guarantee)}
    extended = tuple(sorted(name for name in resources if "/" in name))
    if not extended or any(map(settings.is_accelerator, resources)):
        return settings, []
    message = f"No queue has {', '.join(settings.accelerators)}; these were taken for GPUs: {', '.join(extended)}"
    finding = Finding("accelerators-assumed", "settings", message, "Name yours in the setting accelerators")
    return settings.model_copy(update={"accelerators": extended}), [finding]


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


def _admitted(workload: Workload, queue: str, verdict: forecast.Verdict) -> Workload:
    pairs = zip(workload.pod_sets, verdict.flavors, strict=True)
    pod_sets = tuple(dataclasses.replace(p, flavors=flavors, admitted_count=p.count) for p, flavors in pairs)
    return dataclasses.replace(workload, queue=queue, usage=verdict.usage, admitted=True, pod_sets=pod_sets)
