"""Snapshot in, plan out. Level-triggered: the same snapshot gives the same plan, whoever died before."""

import dataclasses
from collections.abc import Callable

from msgspec.structs import replace

from backstop_core.settings import Settings
from backstop_reconciler.fleet import losses
from backstop_reconciler.model.actions import Plan, SaveState
from backstop_reconciler.model.snapshot import Snapshot
from backstop_reconciler.schedulers.kueue import reclaiming, reporting
from backstop_reconciler.schedulers.kueue.view import View
from backstop_reconciler.schedulers.volcano import restarts

BACK_ENDS = {"kueue": reclaiming.plan, "volcano": restarts.plan}


def plan(
    snapshot: Snapshot, settings: Settings, now: float, failed: Callable[[str, Exception], None] | None = None
) -> Plan:
    """With `failed`, a bug in one scheduler's part is reported to it, and costs only that part of this plan."""
    gaps = losses.gaps(snapshot, settings, now)
    lost = losses.find(snapshot, gaps, settings, now)
    breaker = losses.breaker(snapshot, lost, settings, now)
    is_open = breaker.open_from is not None
    ungranted = any(fault.needs_grant for node in snapshot.nodes if node.record for fault in node.record.faults)
    result = Plan(
        notices=tuple(reporting.fleet(snapshot.state, breaker, lost)),
        grants={} if is_open or not ungranted else losses.grants(snapshot, settings, now),
        watchful=ungranted or bool(gaps),
    )
    view, state = View(snapshot, settings, now), replace(snapshot.state, gaps=gaps, breaker_from=breaker.open_from)
    for name in sorted(snapshot.schedulers):
        try:
            part, state = BACK_ENDS[name](view, lost, is_open, state)
        except Exception as error:
            if not failed:
                raise
            failed(name, error)
            part = Plan(watchful=True)
        result = result.joined(part)
    saving = ((SaveState(state, snapshot.state),),) if state != snapshot.state else ()
    return dataclasses.replace(result, steps=result.steps + saving)
