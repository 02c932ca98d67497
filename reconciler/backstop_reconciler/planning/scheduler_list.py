"""The list of schedulers. Outside `schedulers/`, no other module imports one."""

from backstop_core.notices import Ref
from backstop_reconciler.schedulers.base import Kind, Scheduler
from backstop_reconciler.schedulers.kueue.scheduler import KUEUE_SCHEDULER
from backstop_reconciler.schedulers.volcano.scheduler import VOLCANO_SCHEDULER

SCHEDULERS = {scheduler.name: scheduler for scheduler in (KUEUE_SCHEDULER, VOLCANO_SCHEDULER)}


def owning(ref: Ref) -> Scheduler:
    """The scheduler that has this object's kind."""
    return next(s for s in SCHEDULERS.values() if any(kind.group_kind == ref.group_kind for kind in s.kinds))


def kinds() -> dict[tuple[str, str], Kind]:
    """All schedulers' kinds of jobs and queues, by group and kind."""
    return {kind.group_kind: kind for s in SCHEDULERS.values() for kind in s.kinds if not kind.is_configuration}
