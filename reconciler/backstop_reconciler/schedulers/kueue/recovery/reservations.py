"""Every reservation that the recoveries want. A reservation is a hold that keeps quota from the backlog."""

from collections.abc import Iterable, Iterator, Mapping

from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model.queueing import Hold
from backstop_reconciler.recovery import survival
from backstop_reconciler.schedulers.kueue.holds import diff
from backstop_reconciler.schedulers.kueue.recovery import surplus
from backstop_reconciler.schedulers.kueue.recovery.allocation import Allocation
from backstop_reconciler.schedulers.kueue.recovery.moves import RecoveringJob
from backstop_reconciler.schedulers.kueue.recovery.situation import Situation
from backstop_reconciler.schedulers.kueue.recovery.stages import STAGES, Reserves, Stage
from backstop_reconciler.schedulers.kueue.view import View


def wanted(
    view: View,
    losses: Mapping[str, Loss],
    allocated: Allocation,
    jobs: Mapping[str, RecoveringJob],
    staged: Iterable[tuple[Situation, Stage]],
) -> Iterator[diff.WantedHold]:
    if view.settings.recovery.holds:
        yield from filter(None, (_for_job(situation, STAGES[stage].reserves) for situation, stage in staged))
        yield from diff.at_places(surplus.wanted(view, losses, allocated, jobs), diff.Purpose.SURPLUS, ())


def _for_job(situation: Situation, reserves: Reserves) -> diff.WantedHold | None:
    """A job's reservation is in its own queue, and stands in for the job."""
    view, workload, route = situation.view, situation.workload, situation.route
    if not route.has_room and reserves is not Reserves.NOTHING:
        purpose, usage = diff.Purpose.FREED_QUOTA, route.reserved
    elif reserves is not Reserves.ITS_QUOTA or not situation.is_guaranteed:
        return None
    elif route.waits_its_turn:
        purpose, usage = diff.Purpose.LATER_TURN, route.reserved
    else:
        purpose, usage = diff.Purpose.INACTIVE_JOB, route.forecast.usage
    queue, usage = view.queue_of(workload), {quota: n for quota, n in usage.items() if quota.resource != "pods"}
    # A Workload that deactivation deletes never comes back for its quota.
    if not (queue and usage) or survival.assess(view, workload).replaced_by:
        return None
    return diff.WantedHold(
        purpose, queue.root, queue.spec, Hold(queue.name, usage, workload.uid), f"kept for {workload.ref}"
    )
