"""Turns a snapshot into a plan. It needs no earlier plan, so a new reconciler carries on where the last stopped."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TypeVar

from msgspec.structs import replace

from backstop_core.settings import Settings
from backstop_reconciler.fleet import (
    breaker,
    capacity_drops,
    clocks,
    daemons,
    events,
    fences,
    losses,
    maintenance,
    mishaps,
    reported_faults,
    state_size,
)
from backstop_reconciler.model.actions import Advance, Plan, SaveState
from backstop_reconciler.model.node_index import has_faults
from backstop_reconciler.model.snapshot import Snapshot
from backstop_reconciler.model.stored import State, Strike
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.planning import observe_mode
from backstop_reconciler.planning.scheduler_list import SCHEDULERS
from backstop_reconciler.recovery import degraded_gpus, downtime, holders, stalls
from backstop_reconciler.repair import planner as repair

FLEET = "fleet"
"""The name given to `failed` for the part that all schedulers share."""

T = TypeVar("T")


def plan(
    snapshot: Snapshot, settings: Settings, now: float, failed: Callable[[str, Exception], None] | None = None
) -> Plan:
    """With `failed`, a bug in one part is reported to it. The other parts go on, and so do all deadlines."""
    known = replace(breaker.after_resume(snapshot.state, snapshot.pause, now), **snapshot.state_updates)
    view = ClusterView(dataclasses.replace(snapshot, state=known), settings, now)
    result, state = _plan(view, failed)
    if _suspects(state) != _suspects(known):
        # The breaker and the choice of jobs to move both depend on who is a suspect.
        known = replace(known, strikes=state.strikes)
        view = ClusterView(dataclasses.replace(snapshot, state=known), settings, now)
        result, state = _plan(view, failed)
    if state != snapshot.state:
        result = dataclasses.replace(result, steps=(*result.steps, (SaveState(state, snapshot.state),)))
    if view.observes:
        result = observe_mode.without_disruption(result).joined(observe_mode.as_events_only(result))
    if view.recovery_just_started or any(isinstance(action, Advance) and action.disrupts for action in result.actions):
        result = dataclasses.replace(result, labelling=())
    return result


def _suspects(state: State) -> dict[str, Strike]:
    return {key: strike for key, strike in state.strikes.items() if strike.is_repeat}


def _plan(view: ClusterView, failed: Callable[[str, Exception], None] | None) -> tuple[Plan, State]:
    snapshot, retry = view.snapshot, Plan(needs_timer=True)

    def guarded(name: str, part: Callable[..., T], *arguments: object) -> T | None:
        try:
            return part(*arguments)
        except Exception as error:
            if not failed:
                raise
            failed(name, error)
            return None

    def for_jobs(view: ClusterView, lost: Mapping[str, losses.Loss] | None, state: State) -> tuple[Plan, State]:
        result, is_open = Plan(), state.breaker_from is not None
        for name in sorted(snapshot.parts):
            planned = None if lost is None else guarded(name, SCHEDULERS[name].plan, view, lost, is_open, state)
            if not planned:
                result, planned = result.joined(retry), guarded(name, SCHEDULERS[name].deadlines, view, state)
            if planned:
                result, state = result.joined(planned[0]), planned[1]
        return result, state

    result, before, lost = guarded(FLEET, _plan_fleet, view) or (retry, snapshot.state, None)
    acted_on = lost and observe_mode.acted_on(view, lost)
    planned, state = for_jobs(view, acted_on, before)
    if lost and len(acted_on or ()) < len(lost):
        would, _ = for_jobs(*observe_mode.observed_losses(view, lost), before)
        planned = observe_mode.as_events_only(would).joined(planned)
    result = result.joined(planned)
    # What a scheduler's own part says of a job goes before what its record alone shows.
    result = Plan(decisions=downtime.by_records_alone(view)).joined(result)
    obstructed = (decision for decision in result.decisions.values() if decision.obstacle)
    told = [notice for job in obstructed for notice in job.events(job.status.code, job.status.message)]
    state, cuts = guarded(FLEET, state_size.trimmed, state) or (state, ())
    return result.joined(Plan(notices=(*told, *cuts))), state


def _plan_fleet(view: ClusterView) -> tuple[Plan, State, dict[str, losses.Loss] | None]:
    snapshot, settings, now = view.snapshot, view.settings, view.now
    drops, cut = state_size.drops(capacity_drops.drops(snapshot, settings, now), snapshot.state)
    lost = losses.find(snapshot, drops, settings, now)
    circuit = breaker.breaker(snapshot, lost, settings, now, drops, cut)
    faulty = view.node_index.where(has_faults)
    ungranted = any(fault.needs_grant for node in faulty for fault in node.faults)
    result = Plan(
        notices=(
            *events.fleet(snapshot.state, circuit, lost),
            *events.not_understood(view),
            *events.wrong_clocks(view),
            *state_size.forgotten(cut),
        ),
        grants=breaker.grants(snapshot, settings, now) if ungranted and circuit.open_from is None else {},
        needs_timer=ungranted or any(capacity_drops.counts(drop, settings) for drop in drops),
    )
    result = result.joined(reported_faults.plan(view, result.grants)).joined(fences.device_taints(view))
    result = result.joined(fences.labels(view)).joined(repair.plan(view, circuit.open_from is not None))
    result = result.joined(daemons.plan(view)).joined(holders.outside_any_queue(view, lost))
    maintaining, fleet_wide = maintenance.plan(view)
    result = result.joined(maintaining).joined(degraded_gpus.plan(view)).joined(stalls.plan(view))
    state = replace(
        snapshot.state,
        fleet_wide_signals=fleet_wide,
        gaps=drops,
        mishaps=mishaps.noted(view),
        breaker_from=circuit.open_from,
        breaker_closed=circuit.closed,
        breaker_window=circuit.window,
        first_seen=clocks.first_seen(faulty, snapshot.state, now),
    )
    return result, state, lost
