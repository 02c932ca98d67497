"""Volcano, as the rest of the reconciler sees it."""

from operator import attrgetter

from backstop_reconciler.schedulers.base import Scheduler
from backstop_reconciler.schedulers.volcano import assemble, decode, doctor, model, restarts

VOLCANO_SCHEDULER = Scheduler(
    "volcano",
    model.SCHEDULING,
    "Volcano 1.0",
    assemble.KINDS,
    assemble.assemble,
    restarts.plan,
    restarts.deadlines,
    doctor.examine,
    standing=doctor.standing,
    more_jobs=assemble.jobs_without_group,
    job_of_pod=attrgetter("group"),
    configuration=decode.from_document,
)
