"""Observe mode: the same plan, with everything that would affect scheduling turned into words."""

import dataclasses
from collections.abc import Iterable, Iterator

from backstop_core.notices import Notice
from backstop_reconciler.model.actions import Action, AddHold, AdmitHold, Advance, MarkPod, Plan, Steps


def only_undoing(plan: Plan) -> Plan:
    """Keeps the steps that release what enforce mode left behind."""
    would = tuple(notice for action in plan.actions for notice in _in_words(action))
    return Plan(_undoing(plan.holds), (), _undoing(plan.steps), plan.notices + would)


def _undoing(planned: Iterable[Steps]) -> tuple[Steps, ...]:
    return tuple(steps for steps in planned if not any(map(_takes_away, steps)))


def _takes_away(action: Action) -> bool:
    return isinstance(action, AddHold | AdmitHold | MarkPod) or (isinstance(action, Advance) and action.active is False)


def _in_words(action: Action) -> Iterator[Notice]:
    if isinstance(action, AddHold) and not action.hold.earmark_for:
        message = f"Observe mode, so not done: hold {action.hold} in {action.queue.name}, since {action.why}"
        yield Notice(action.queue.ref, "WouldHold", message, str(action.hold))
    elif isinstance(action, Advance) and action.active is False:
        reason = "WouldPark" if action.recovery.phase == "parked" else "WouldRequeue"
        key = f"{action.workload.reserved_at} {action.recovery.cause}"
        for notice in action.notices:
            message = f"Observe mode, so not done: {notice.message}"
            yield dataclasses.replace(notice, reason=reason, key=key, message=message)
