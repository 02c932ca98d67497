"""Observe mode: the same plan, with everything that would affect scheduling turned into words."""

import dataclasses
from collections.abc import Iterable, Iterator

from backstop_core.notices import Notice
from backstop_core.settings import Settings
from backstop_reconciler.model.actions import Action, AddHold, Advance, Plan, Steps


def for_mode(plan: Plan, settings: Settings) -> Plan:
    return only_undoing(plan) if settings.mode == "observe" else plan


def only_undoing(plan: Plan) -> Plan:
    """Keeps the steps that disrupt nothing, such as those that finish what was begun in enforce mode."""
    would = tuple(notice for action in plan.actions for notice in _in_words(action))
    return dataclasses.replace(without_disruption(plan), notices=plan.notices + would)


def without_disruption(plan: Plan) -> Plan:
    return dataclasses.replace(plan, holds=_harmless(plan.holds), after_holds=(), steps=_harmless(plan.steps))


def _harmless(planned: Iterable[Steps]) -> tuple[Steps, ...]:
    """An action that does not say whether it disrupts is taken to."""
    return tuple(steps for steps in planned if not any(getattr(action, "disrupts", True) for action in steps))


def _in_words(action: Action) -> Iterator[Notice]:
    if isinstance(action, AddHold) and not action.hold.earmark_for:
        message = f"Observe mode, so not done: hold {action.hold} in {action.queue.name}, since {action.why}"
        yield Notice(action.queue.ref, "WouldHold", message, str(action.hold))
    elif isinstance(action, Advance) and action.disrupts:
        reason = "WouldPark" if action.recovery.is_parked else "WouldRequeue"
        key = f"{action.workload.reserved_at} {action.recovery.cause}"
        for notice in action.notices:
            message = f"Observe mode, so not done: {notice.message}"
            yield dataclasses.replace(notice, reason=reason, key=key, message=message)
