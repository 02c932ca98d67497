"""The list of schedulers. Outside `schedulers/`, no other module imports one."""

from backstop_core.notices import Ref
from backstop_reconciler.schedulers.base import Scheduler
from backstop_reconciler.schedulers.kueue.scheduler import KUEUE_SCHEDULER
from backstop_reconciler.schedulers.volcano.scheduler import VOLCANO_SCHEDULER

SCHEDULERS = {scheduler.name: scheduler for scheduler in (KUEUE_SCHEDULER, VOLCANO_SCHEDULER)}


def owning(ref: Ref) -> Scheduler:
    """The scheduler whose job or queue this is."""
    return next(scheduler for scheduler in SCHEDULERS.values() if scheduler.api_version == ref.api_version)
