"""Puts the writes of all recoveries in order: holds before evictions, and evictions only once that is safe."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from backstop_reconciler.model.actions import Delete, Evict, Plan, Probe, Steps, Wake
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.recovery import refusals
from backstop_reconciler.schedulers.kueue import recovering
from backstop_reconciler.schedulers.kueue.holds import hold_changes
from backstop_reconciler.schedulers.kueue.outlook import Outlook, RecoveringJob
from backstop_reconciler.schedulers.kueue.quota.ledger import Account
from backstop_reconciler.schedulers.kueue.surplus import SURPLUS
from backstop_reconciler.schedulers.kueue.view import View


def probe(view: View, jobs: Iterable[RecoveringJob]) -> Probe | None:
    """While there is one, holds are made but no job is stopped."""
    nodes = tuple(view.nodes[name] for name in sorted(view.snapshot.doubted_fences) if name in view.nodes)
    why = "kube-scheduler may not have seen the fence yet, and could put its new pods on that node"
    told = (refusals.left_alone(job.hit, "WaitingForScheduler", why) for job in jobs if nodes and job.hit)
    notices = tuple(itertools.chain.from_iterable(told))
    return Probe(nodes, notices) if notices else None


def in_order(
    view: View,
    moving: Mapping[str, RecoveringJob],
    survey: Outlook,
    parked: Iterable[Workload],
    holds: Sequence[tuple[Account | None, hold_changes.Changes]],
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
        if job.workload.requeued and not job.workload.running and survey.routes[uid].has_room
    }
    progress: dict[str, recovering.Progress] = {}
    places: dict[str, set[tuple[Account | None, str]]] = {}
    delayed = {(root, flavor) for root, changes in holds for flavor in changes.delayed}
    for uid in (uid for uid in survey.routes if uid in moving):
        workload, earmark, route = moving[uid].workload, newest.get(uid), survey.routes[uid]
        queue = view.queue_of(workload)
        places[uid] = {(queue and queue.root, what.flavor) for what in (*view.claim(workload), *route.verdict.usage)}
        if not (earmark and hold_changes.is_evicted(earmark)):
            progress[uid] = recovering.Progress(keeps_earmark=True)
            if places[uid].isdisjoint(delayed) and not (probing and moving[uid].hit):
                progress[uid] = recovering.advance(
                    view, moving[uid], survey, parked_for[uid], earmark, queue in competing
                )
            if route.has_room and any(isinstance(action, Evict) for action in progress[uid].steps):
                competing.add(queue)

    kept = {newest[uid].uid for uid in newest.keys() & progress.keys() if progress[uid].keeps_earmark}
    dropped = [(view.tree.queues.get(w.hold.queue), w) for w in earmarks if w.hold and w.uid not in kept]
    unsettled = {(root, flavor) for root, changes in holds for flavor in changes.unsettled}
    unsettled |= {(queue and queue.root, what.flavor) for queue, w in dropped for what in w.usage}
    now = [found.steps for uid, found in progress.items() if found.steps and places[uid].isdisjoint(unsettled)]
    later = [found.steps for uid, found in progress.items() if found.steps and not places[uid].isdisjoint(unsettled)]
    changed = (*(steps for _, changes in holds for steps in changes.steps), *((Delete(w.ref),) for _, w in dropped))
    return Plan(changed, tuple(later), tuple(now), tuple(n for found in progress.values() for n in found.notices))


def wake_held_back(going: Iterable[Workload], result: Plan) -> list[Steps]:
    """A Kueue that does not know our reason for an eviction would leave the job out of its queue for ever."""
    written = {action.target for action in result.actions}
    return [(Wake(w),) for w in going if w.held_back and w.pending and w.ref not in written]
