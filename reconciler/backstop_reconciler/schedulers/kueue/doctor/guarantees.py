"""For each guaranteed queue: would it get its GPUs back if a node failed now, and at whose cost?"""

from collections.abc import Collection, Iterable

from backstop_core import names
from backstop_core.text import counted
from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model.decisions import Pool, Route, Way, intent
from backstop_reconciler.model.findings import Finding, Guarantee
from backstop_reconciler.model.kubernetes import Node
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.placement import fit
from backstop_reconciler.recovery import survival
from backstop_reconciler.schedulers.base import Rehearse
from backstop_reconciler.schedulers.kueue import projection
from backstop_reconciler.schedulers.kueue.doctor import queues
from backstop_reconciler.schedulers.kueue.guarantee import Guarantors
from backstop_reconciler.schedulers.kueue.holds import carriers
from backstop_reconciler.schedulers.kueue.quota.ledger import Account, Ledger
from backstop_reconciler.schedulers.kueue.router import Router
from backstop_reconciler.schedulers.kueue.view import View

MAX_REHEARSALS = 50
"""Besides one for each queue. Each is a whole plan."""


def of_queues(
    view: View, ledger: Ledger, guarantors: Guarantors, rehearse: Rehearse | None, stand_ins: Collection[str]
) -> tuple[list[Guarantee], list[Finding]]:
    """The outcome for each queue's largest guaranteed job, and a finding for any such job that would not come back."""

    def size(workload: Workload) -> tuple[int, int, str]:
        return view.largest_pod_gpus(workload), sum(view.gpu_usage(workload.usage).values()), str(workload.ref)

    largest, others = list[Guarantee](), list[tuple[Account, Workload]]()
    for queue in (queue for queue in queues.in_use(view) if queues.owned_gpus(view, queue)):
        members = [w for w in ledger.members(queue) if not w.hold and view.gpu_usage(w.usage)]
        jobs = sorted((w for w in members if guarantors.of(w) and w.uid not in stand_ins), key=size)
        if jobs:
            largest.append(_under(view, queue, jobs.pop(), guarantors, rehearse))
            others += [(queue, job) for job in jobs if rehearse]
        else:
            largest.append(_with_no_job(view, queue, any(w.uid in stand_ins for w in members)))
    others.sort(key=lambda pair: size(pair[1]), reverse=True)
    more = [_under(view, queue, job, guarantors, rehearse) for queue, job in others[:MAX_REHEARSALS]]
    findings = [found for guarantee in (*largest, *more) for found in guarantee.findings("Workload")]
    if left_out := len(others[MAX_REHEARSALS:]):
        message = f"No failure was rehearsed under the {counted(left_out, 'smallest guaranteed job')}"
        findings.append(Finding("not-checked", "rehearsals", message, "Use drill on their nodes"))
    return largest, findings


def _with_no_job(view: View, queue: Account, has_unknown_jobs: bool) -> Guarantee:
    """The outcome for a queue that runs no guaranteed job under which a failure could be rehearsed."""
    affected = [
        w for w in view.tracked_workloads if w.in_recovery and not w.parked and view.queue_of(w) is queue and not w.over
    ]
    if affected and not affected[0].running:
        return Guarantee(queue.name, "waits", "It is still being recovered", str(affected[0].ref))
    return Guarantee(
        queue.name, "idle", "Its jobs are not known" if has_unknown_jobs else "It runs no guaranteed GPU job"
    )


def _under(view: View, queue: Account, job: Workload, guarantors: Guarantors, rehearse: Rehearse | None) -> Guarantee:
    pods = [p for p in view.pods_of[job.uid] if p.placed and p.node in view.nodes and view.gpus(p.requests)]
    if not (rehearse and pods):
        if view.pods_of[job.uid] and (fate := survival.assess(view, job)).code == "WouldNotSurvive":
            return Guarantee(queue.name, "left-alone", f"It would not be moved: {fate.why}", str(job.ref))
        return _told(
            queue, job, "", _by_quota(view, queue, job, guarantors), " (by quota alone: its pods are not known)"
        )
    pod = min(pods, key=lambda pod: (-sum(view.gpus(pod.requests).values()), pod.node))
    decision = rehearse(view.snapshot, view.settings, view.now, pod).decisions.get(job.uid)
    if decision and decision.route:
        return _told(queue, job, pod.node, decision.route)
    why, by_label = f"its node has the label {names.IGNORE_LABEL}", True
    if decision and decision.obstacle:
        why, by_label = decision.obstacle.why, decision.obstacle.code == "OptedOut"
    return Guarantee(
        queue.name, "left-alone", f"It would not be moved: {why}", str(job.ref), pod.node, by_label=by_label
    )


def _told(queue: Account, job: Workload, node: str, route: Route, caveat: str = "") -> Guarantee:
    recovers, words = route.has_room, intent(route)
    victims = tuple(str(victim.ref) for victim in route.forecast.victims) if recovers else ()
    return Guarantee(
        queue.name,
        "recovers" if recovers else "waits",
        words + caveat,
        str(job.ref),
        node,
        victims,
        route.blocked_by_label,
        route.needs_topology,
    )


class _Anywhere(fit.Room):
    """Used when the nodes are not known: every pod is taken to fit."""

    def seat(self, tenant: str, shape: fit.Shape, among: Collection[str] | None = None) -> int:
        return 0

    def fits(self, shapes: Iterable[fit.Shape], surely: bool = False) -> bool:
        return True


def _by_quota(view: View, queue: Account, job: Workload, guarantors: Guarantors) -> Route:
    """The GPUs of its largest pod are lost, and there is no spare hardware."""
    leaving = projection.leavers(view, [job.uid])
    victim = carriers.DisplacedJob(job, queue, guarantors.of(job), job.usage, ("",), recovering=True)
    wanted: dict[carriers.Place, int] = {}
    for flavor_resource in view.gpu_usage(job.usage).keys() & {
        flavor_resource for flavor_resource in job.usage if flavor_resource.flavor in view.flavors
    }:
        lost = max(pod_set.charge.get(flavor_resource.resource, 0) for pod_set in job.pod_sets)
        loss = Loss(
            Node("", "", view.flavors[flavor_resource.flavor].labels, {}, {}),
            {flavor_resource.resource: lost},
            closed=True,
        )
        pool = Pool(flavor_resource.resource, (flavor_resource.flavor,), lost, 0, {"": lost})
        wanted |= carriers.place(view, [pool], {"": loss}, projection.ledger(view, leaving), [victim], [job])

    def route(may_park: bool) -> Route:
        ledger = projection.ledger_with_holds(view, leaving, wanted, (hold for hold in view.holds if hold.running))
        return Router(view, ledger, _Anywhere((), view.index), guarantors, [job.uid]).route(job, may_park)

    # With no pods in sight, it cannot be told whether parking would be gentler than Kueue's own choice.
    first = route(may_park=False)
    return first if first.way == Way.KUEUE else route(view.settings.recovery.park_borrowers)
