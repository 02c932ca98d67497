"""For each guaranteed queue: would it get its GPUs back if a node failed now, and at whose cost?"""

from collections.abc import Collection, Iterable, Iterator

from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model import Node, Workload
from backstop_reconciler.model.findings import Guarantee
from backstop_reconciler.model.routes import Pool, Route, Way, intent
from backstop_reconciler.placement import fit
from backstop_reconciler.schedulers.base import Rehearse
from backstop_reconciler.schedulers.kueue import outlook
from backstop_reconciler.schedulers.kueue.doctor import queues
from backstop_reconciler.schedulers.kueue.holds import hold_places
from backstop_reconciler.schedulers.kueue.quota.ledger import Account, Ledger
from backstop_reconciler.schedulers.kueue.routing.guarantee import Guarantors
from backstop_reconciler.schedulers.kueue.routing.routes import Router
from backstop_reconciler.schedulers.kueue.view import View


def judge(
    view: View, ledger: Ledger, guarantors: Guarantors, knows_pods: bool, rehearse: Rehearse
) -> Iterator[Guarantee]:
    def size(workload: Workload) -> tuple[int, int, str]:
        per_pod = max((sum(view.gpus(pod_set.requests).values()) for pod_set in workload.pod_sets), default=0)
        return per_pod, sum(view.gpu_usage(workload.usage).values()), str(workload.ref)

    for queue in queues.in_use(view):
        if queues.owned_gpus(view, queue):
            jobs = (w for w in ledger.members(queue) if not w.hold and view.gpu_usage(w.usage) and guarantors.of(w))
            if job := max(jobs, key=size, default=None):
                yield _under(view, queue, job, guarantors, rehearse if knows_pods else None)
            else:
                yield Guarantee(queue.name, "idle", "It runs no guaranteed GPU job")


def _under(view: View, queue: Account, job: Workload, guarantors: Guarantors, rehearse: Rehearse | None) -> Guarantee:
    pods = [p for p in view.pods_of[job.uid] if p.placed and p.node in view.nodes and view.gpus(p.requests)]
    if not (rehearse and pods):
        return _told(
            queue, job, "", _by_quota(view, queue, job, guarantors), " (by quota alone: its pods are not known)"
        )
    pod = min(pods, key=lambda pod: (-sum(view.gpus(pod.requests).values()), pod.node))
    plan = rehearse(view.snapshot, view.settings, view.now, pod)
    if route := plan.routes.get(job.uid):
        return _told(queue, job, pod.node, route)
    told = next((notice.why for notice in plan.notices if notice.about == job.ref), "")
    return Guarantee(
        queue.name, "left-alone", f"It would not be moved: {told or 'its node has opted out'}", str(job.ref), pod.node
    )


def _told(queue: Account, job: Workload, node: str, route: Route, caveat: str = "") -> Guarantee:
    recovers, words = route.has_room, intent(route)
    victims = tuple(str(victim.ref) for victim in route.verdict.victims) if recovers else ()
    return Guarantee(queue.name, "recovers" if recovers else "waits", words + caveat, str(job.ref), node, victims)


class _Anywhere(fit.Room):
    """Used when the nodes are not known: every pod is taken to fit."""

    def seat(self, tenant: str, shape: fit.Shape, among: Collection[str] | None = None) -> int:
        return 0

    def seat_all(self, tenant: str, shapes: Iterable[fit.Shape]) -> bool:
        return True

    def fits(self, shapes: Iterable[fit.Shape], surely: bool = False) -> bool:
        return True


def _by_quota(view: View, queue: Account, job: Workload, guarantors: Guarantors) -> Route:
    """The GPUs of its largest pod are lost, and there is no spare hardware."""
    leaving = outlook.leavers(view, [job.uid])
    victim = hold_places.Victim(job, queue, guarantors.of(job), job.usage, ("",), recovering=True)
    wanted: dict[hold_places.Place, int] = {}
    for what in view.gpu_usage(job.usage).keys() & {what for what in job.usage if what.flavor in view.flavors}:
        lost = max(pod_set.charge.get(what.resource, 0) for pod_set in job.pod_sets)
        loss = Loss(Node("", "", view.flavors[what.flavor].labels, {}, {}), {what.resource: lost}, closed=True)
        pool = Pool(what.resource, (what.flavor,), lost, 0, {"": lost})
        wanted |= hold_places.place(view, [pool], {"": loss}, outlook.ledger(view, leaving), [victim], [job])

    def route(may_park: bool) -> Route:
        ledger = outlook.ledger_with_holds(view, leaving, wanted, (hold for hold in view.holds if hold.running))
        return Router(view, ledger, _Anywhere((), view.index), guarantors, [job.uid]).route(job, may_park)

    # With no pods in sight, it cannot be told whether parking would be gentler than Kueue's own choice.
    first = route(may_park=False)
    return first if first.way == Way.KUEUE else route(view.settings.recovery.park_borrowers)
