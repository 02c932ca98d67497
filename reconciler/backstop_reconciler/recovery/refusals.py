"""Why a job that a loss has broken is left alone, whichever scheduler it belongs to."""

import dataclasses

from backstop_core.notices import Notice
from backstop_reconciler.model.actions import tell
from backstop_reconciler.recovery.affected import Hit
from backstop_reconciler.recovery.survival import Survival
from backstop_reconciler.schedulers.kueue import recovering
from backstop_reconciler.schedulers.kueue.view import View


def left_alone(hit: Hit, reason: str, why: str) -> tuple[Notice, ...]:
    key = (hit.workload.reserved_at, hit.nodes)
    told = tell(hit.workload, reason, f"{hit.cause}. The job is not requeued: {why}", key)
    return tuple(dataclasses.replace(notice, why=why) for notice in told)


def refusal(view: View, hit: Hit, verdict: Survival, breaker_open: bool) -> tuple[str, str] | None:
    workload = hit.workload
    if workload.finished:
        return "KilledByFault", "it had already failed for good. A higher backoffLimit would have saved it"
    if verdict.code:
        return verdict.code, verdict.why
    if not hit.certain:
        return ("PossiblyAffected", "it is not known whether it holds that device, and its pod there looks well")
    if breaker_open:
        return "BreakerOpen", "too many nodes failed at once, and the circuit breaker is open"
    limit = view.settings.recovery.max_requeues_per_hour
    if len(recovering.recent_requeues(view, workload, verdict.replaced_by)) >= limit:
        return ("RequeueLimit", f"it has had the {limit} requeues that an hour allows (does it tolerate our taint?)")
    return None
