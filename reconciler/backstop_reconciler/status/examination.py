"""Puts the doctor's checks of all schedulers together."""

from collections.abc import Iterable

from backstop_core.settings import Settings
from backstop_reconciler.model.findings import CODES, Finding, Report, Subject
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.planning import rehearsal
from backstop_reconciler.planning.supported import SCHEDULERS
from backstop_reconciler.status import trouble

SEVERITIES = ("error", "warning", "info")


def examine(subject: Subject, settings: Settings, now: float) -> Report:
    settings, assumed = _with_accelerators(subject, settings)
    view = ClusterView(subject.snapshot, settings, now)
    present = list(trouble.of_now(view, subject))
    schedulers = () if subject.narrow else SCHEDULERS.values()
    parts = [scheduler.examine(view, subject, rehearsal.of_gpu_under) for scheduler in schedulers]
    return Report(
        in_order((*subject.notes, *assumed, *present, *(finding for part in parts for finding in part.findings))),
        tuple(entry for part in parts for entry in part.pending),
        tuple(entry for part in parts for entry in part.guarantees),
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
