"""Volcano, as the rest of the reconciler sees it."""

from operator import attrgetter

from backstop_reconciler.fleet import losses
from backstop_reconciler.model.findings import Report, Subject
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.model.volcano import SCHEDULING
from backstop_reconciler.schedulers.base import Rehearse, Scheduler
from backstop_reconciler.schedulers.volcano import assemble, decode, doctor, explain, restarts


def _examine(view: ClusterView, subject: Subject, rehearse: Rehearse) -> Report:
    if not (volcano := view.snapshot.volcano):
        return Report()
    return doctor.examine(view, volcano, losses.without_debounce(view), subject.knows_pods)


VOLCANO_SCHEDULER = Scheduler(
    "volcano",
    SCHEDULING,
    "Volcano 1.0",
    assemble.KINDS,
    assemble.assemble,
    restarts.plan,
    restarts.deadlines,
    _examine,
    standing=explain.of,
    job_of_pod=attrgetter("group"),
    configuration=decode.from_document,
)
