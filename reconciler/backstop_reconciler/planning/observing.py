"""Observe mode: the same plan, with everything that would affect scheduling turned into words."""

import dataclasses
from collections.abc import Iterable

from backstop_core.notices import Notice
from backstop_reconciler.planning.actions import AddHold, AdmitHold, Advance, MarkPod, Steps


def only_undoing(planned: Iterable[Steps]) -> tuple[list[Steps], list[Notice]]:
    """Keeps the steps that release what enforce mode left behind."""
    kept, notices = [], []
    for steps in planned:
        adds = False
        for step in steps:
            if isinstance(step, AddHold) and not step.hold.earmark_for:
                held = ", ".join(f"{amount} {what.resource}" for what, amount in step.hold.usage.items())
                notices.append(
                    Notice(step.queue.ref, "WouldHold", f"Observe mode: would hold {held}: {step.why}", held)
                )
            elif isinstance(step, Advance) and step.active is False:
                reason = "WouldPark" if step.recovery.phase == "parked" else "WouldRequeue"
                key = f"{step.workload.reserved_at} {step.recovery.cause}"
                notices += [
                    dataclasses.replace(n, reason=reason, key=key, message=f"Observe mode, so not done: {n.message}")
                    for n in step.notices
                ]
            adds |= isinstance(step, AddHold | AdmitHold | MarkPod) or (
                isinstance(step, Advance) and step.active is False
            )
        if not adds:
            kept.append(steps)
    return kept, notices
