"""Observe mode: the same plan, with everything that would affect scheduling turned into words."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping

from backstop_core.notices import Notice
from backstop_core.settings import Settings
from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model.actions import Action, AddHold, Advance, Plan, Steps
from backstop_reconciler.model.view import ClusterView


def acted_on(view: ClusterView, lost: Mapping[str, Loss]) -> Mapping[str, Loss]:
    """Where some nodes are in enforce mode, only their losses are planned for."""
    if view.observes or not view.snapshot.minds_mode_labels:
        return lost
    return {name: loss for name, loss in lost.items() if not view.settings.observes(loss.node.labels)}


def observed_losses(view: ClusterView, lost: Mapping[str, Loss]) -> tuple[ClusterView, dict[str, Loss]]:
    """What to plan a second time, for words only. The losses that are acted on still take room, but break no job."""
    snapshot = dataclasses.replace(view.snapshot, minds_mode_labels=False)
    harmless = {name: Loss(loss.node, loss.inventory, loss.closed) for name, loss in acted_on(view, lost).items()}
    return ClusterView(snapshot, view.settings.model_copy(update={"mode": "observe"}), view.now), {**lost, **harmless}


def as_events_only(plan: Plan) -> Plan:
    """What that second plan would do, and which jobs it would leave alone."""
    told = for_observe_mode(plan)
    notices = tuple(notice for notice in told.notices if notice.why or notice.reason.startswith("Would"))
    return Plan(notices=notices, routes=told.routes, not_done=told.not_done, down=told.down)


def for_mode(plan: Plan, settings: Settings) -> Plan:
    return for_observe_mode(plan) if settings.mode == "observe" else plan


def for_observe_mode(plan: Plan) -> Plan:
    """Keeps the steps that disrupt nothing, such as those that finish what was begun in enforce mode."""
    would = tuple(notice for action in plan.actions for notice in _in_words(action))
    not_done = tuple(action for action in plan.actions if action.disrupts)
    return dataclasses.replace(without_disruption(plan), notices=plan.notices + would, not_done=not_done)


def without_disruption(plan: Plan) -> Plan:
    return dataclasses.replace(
        plan, holds=_harmless(plan.holds), after_holds=(), steps=_harmless(plan.steps), repairs={}
    )


def _harmless(planned: Iterable[Steps]) -> tuple[Steps, ...]:
    return tuple(steps for steps in planned if not any(action.disrupts for action in steps))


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
