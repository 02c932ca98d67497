"""Observe mode: the same plan, with everything that would affect scheduling turned into words."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping

from backstop_core.notices import Notice
from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model.actions import Action, AddHold, Advance, Plan, Steps
from backstop_reconciler.model.view import ClusterView

NOT_DONE = "Observe mode, so not done: "


def acted_on(view: ClusterView, lost: Mapping[str, Loss]) -> Mapping[str, Loss]:
    """Where some nodes are in enforce mode, only their losses are planned for."""
    if view.observes or not view.snapshot.minds_mode_labels:
        return lost
    return {name: loss for name, loss in lost.items() if not view.settings.observes(loss.node.labels)}


def observed_losses(view: ClusterView, lost: Mapping[str, Loss]) -> tuple[ClusterView, dict[str, Loss]]:
    """The input of a dry run that only yields Events. The losses that are acted on take room, but break no job."""
    snapshot = dataclasses.replace(view.snapshot, minds_mode_labels=False)
    harmless = {name: Loss(loss.node, loss.inventory, loss.closed) for name, loss in acted_on(view, lost).items()}
    return ClusterView(snapshot, view.settings.model_copy(update={"mode": "observe"}), view.now), {**lost, **harmless}


def as_events_only(plan: Plan) -> Plan:
    """What a plan would do, with none of its writes."""
    not_done = tuple(action for action in plan.actions if action.disrupts)
    would = [notice for action in not_done for notice in _in_words(action)]
    for decision in plan.decisions.values():
        if decision.announcement:
            would += decision.events("WouldRequeue", NOT_DONE + decision.announcement)
    return Plan(notices=tuple(would), decisions=plan.decisions, not_done=not_done)


def without_disruption(plan: Plan) -> Plan:
    """Keeps the steps that disrupt nothing, such as those that finish what was begun in enforce mode."""
    return dataclasses.replace(
        plan, holds=_harmless(plan.holds), after_holds=(), steps=_harmless(plan.steps), repairs={}
    )


def _harmless(planned: Iterable[Steps]) -> tuple[Steps, ...]:
    return tuple(steps for steps in planned if not any(action.disrupts for action in steps))


def _in_words(action: Action) -> Iterator[Notice]:
    if isinstance(action, AddHold) and not action.hold.earmark_for:
        message = f"{NOT_DONE}hold {action.hold} in {action.queue.name}, since {action.why}"
        yield Notice(action.queue.ref, "WouldHold", message, str(action.hold))
    elif isinstance(action, Advance) and action.recovery.is_parked:
        key = f"{action.workload.reserved_at} {action.recovery.cause}"
        yield from (Notice(told.about, "WouldPark", NOT_DONE + told.message, key) for told in action.notices)
