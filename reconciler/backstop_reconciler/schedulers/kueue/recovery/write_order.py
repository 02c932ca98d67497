"""Puts the writes of all recoveries in order: holds before evictions, and evictions only once that is safe."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from backstop_reconciler.model.actions import Delete, Evict, Plan, Probe, Steps, Wake
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.recovery import eligibility
from backstop_reconciler.schedulers.kueue.holds import diff
from backstop_reconciler.schedulers.kueue.quota.ledger import Account
from backstop_reconciler.schedulers.kueue.recovery import steps as recovery_steps
from backstop_reconciler.schedulers.kueue.recovery.allocation import Allocation, RecoveringJob
from backstop_reconciler.schedulers.kueue.recovery.reservations import SURPLUS
from backstop_reconciler.schedulers.kueue.view import View


def probe(view: View, jobs: Iterable[RecoveringJob]) -> Probe | None:
    """While there is one, holds are made but no job is stopped."""
    nodes = tuple(view.nodes[name] for name in sorted(view.snapshot.doubted_fences) if name in view.nodes)
    why = "kube-scheduler may not have seen the fence yet, and could put its new pods on that node"
    told = (eligibility.left_alone(job.affected, "WaitingForScheduler", why) for job in jobs if nodes and job.affected)
    notices = tuple(itertools.chain.from_iterable(told))
    return Probe(nodes, notices) if notices else None


def in_order(
    view: View,
    moving: Mapping[str, RecoveringJob],
    allocated: Allocation,
    parked: Iterable[Workload],
    holds: Sequence[tuple[Account | None, diff.Changes]],
    probing: bool,
) -> Plan:
    """The changes to holds, and each recovering job's steps. Kueue does what was forecast only after the holds."""
    earmarks = [w for w in view.holds if w.hold and w.hold.earmark_for not in ("", SURPLUS) and not w.deleting]
    newest = {w.hold.earmark_for: w for w in earmarks if w.hold}
    parked_for: dict[str, list[Workload]] = defaultdict(list)
    for borrower in parked:
        parked_for[borrower.recovery.parked_for if borrower.recovery else ""].append(borrower)
    competing = {
        view.queue_of(job.workload)
        for uid, job in moving.items()
        if job.workload.requeued and not job.workload.running and allocated.routes[uid].has_room
    }
    progress: dict[str, recovery_steps.Progress] = {}
    places: dict[str, set[tuple[Account | None, str]]] = {}
    delayed = {(root, flavor) for root, changes in holds for flavor in changes.delayed}
    for uid in (uid for uid in allocated.routes if uid in moving):
        workload, earmark, route = moving[uid].workload, newest.get(uid), allocated.routes[uid]
        queue = view.queue_of(workload)
        places[uid] = {
            (queue and queue.root, flavor_resource.flavor)
            for flavor_resource in (*view.claim(workload), *route.forecast.usage)
        }
        if not (earmark and diff.is_evicted(earmark)):
            progress[uid] = recovery_steps.Progress(keeps_earmark=True)
            if places[uid].isdisjoint(delayed) and not (probing and moving[uid].affected):
                progress[uid] = recovery_steps.advance(
                    view, moving[uid], allocated, parked_for[uid], earmark, queue in competing
                )
            if route.has_room and any(isinstance(action, Evict) for action in progress[uid].steps):
                competing.add(queue)

    kept = {newest[uid].uid for uid in newest.keys() & progress.keys() if progress[uid].keeps_earmark}
    dropped = [(view.tree.queues.get(w.hold.queue), w) for w in earmarks if w.hold and w.uid not in kept]
    unsettled = {(root, flavor) for root, changes in holds for flavor in changes.unsettled}
    unsettled |= {(queue and queue.root, flavor_resource.flavor) for queue, w in dropped for flavor_resource in w.usage}
    now = [found.steps for uid, found in progress.items() if found.steps and places[uid].isdisjoint(unsettled)]
    later = [found.steps for uid, found in progress.items() if found.steps and not places[uid].isdisjoint(unsettled)]
    changed = (*(steps for _, changes in holds for steps in changes.steps), *((Delete(w.ref),) for _, w in dropped))
    return Plan(changed, tuple(later), tuple(now), tuple(n for found in progress.values() for n in found.notices))


def wake_held_back(going: Iterable[Workload], result: Plan) -> list[Steps]:
    """A Kueue that does not know our reason for an eviction would leave the job out of its queue for ever."""
    written = {action.target for action in result.actions}
    return [(Wake(w),) for w in going if w.not_requeued and w.pending and w.ref not in written]
