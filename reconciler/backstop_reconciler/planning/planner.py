"""Snapshot in, plan out. Level-triggered: the same snapshot gives the same plan, whoever died before."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from backstop_core import names
from backstop_core.notices import Notice, Ref
from backstop_core.settings import Settings
from backstop_reconciler.model import Snapshot, Workload
from backstop_reconciler.planning import (
    affected,
    closing,
    hold_changes,
    losses,
    movers,
    observing,
    recovering,
    survival,
)
from backstop_reconciler.planning.actions import Advance, Delete, Plan, SaveState, Steps, tell
from backstop_reconciler.planning.outlook import Mover, Outlook
from backstop_reconciler.planning.routes import Way
from backstop_reconciler.planning.view import View
from backstop_reconciler.stored import STATE_CONFIGMAP, State

STATE_REF = Ref("v1", "ConfigMap", names.NAMESPACE, STATE_CONFIGMAP, "")


def plan(snapshot: Snapshot, settings: Settings, now: float) -> Plan:
    gaps = losses.gaps(snapshot, settings, now)
    lost = losses.find(snapshot, gaps, settings, now)
    breaker = losses.breaker(snapshot, lost, settings, now)
    is_open = breaker.open_from is not None
    requeues = {uid: at for uid, at in snapshot.state.requeues.items() if now - max(at) < recovering.HOUR}
    state = replace(snapshot.state, gaps=gaps, breaker_from=breaker.open_from, requeues=requeues)
    steps: list[Steps] = []
    notices = list(_fleet_notices(snapshot.state, breaker, lost))

    ours = any(w.hold or w.phase != "done" for w in snapshot.workloads) or any(q.ours for q in snapshot.local_queues)
    busy = bool(lost) or ours or any(queue.ours for queue in snapshot.queues)
    if busy:
        state, steps, more = _recover(View(snapshot, settings, now), lost, is_open, state)
        notices += more
    else:
        state = replace(state, unheld_since=None)
    if state != snapshot.state:
        steps.append((SaveState(state),))
    ungranted = any(fault.needs_grant for node in snapshot.nodes if node.record for fault in node.record.faults)
    grants = {} if is_open else losses.grants(snapshot, settings, now)
    return Plan(tuple(steps), tuple(notices), grants, watchful=busy or ungranted or bool(gaps))


def _recover(
    view: View, lost: Mapping[str, losses.Loss], breaker_open: bool, state: State
) -> tuple[State, list[Steps], list[Notice]]:
    observes = view.settings.mode == "observe"
    halted = breaker_open or observes
    hits = affected.hits(view, lost)
    open_ones = [w for w in view.workloads.values() if w.recovery and w.phase != "done" and not w.deleting]
    # A job that is hit again as it lands has not recovered.
    endings = {w.uid: step for w in open_ones if (step := closing.close(view, w, halted))}
    endings = {uid: s for uid, s in endings.items() if uid not in hits or s.recovery.outcome != "Recovered"}
    going = [w for w in open_ones if w.uid not in endings and w.recovery and not w.recovery.disposable]
    underway = [w for w in going if w.phase != "parked" and not w.running]
    moving, survey, notices = movers.choose(view, lost, hits, underway, breaker_open)
    notices += _kept_waiting(view, survey, moving)

    holds = hold_changes.changes(view, survey.holds, survey.pools)
    steps = list(holds.steps)
    earmarks = {w.hold.earmark_for: w for w in view.holds if w.hold and w.hold.earmark_for and not w.deleting}
    parked = [w for w in going if w.phase == "parked"]
    kept: set[str] = set()
    requeues = dict(state.requeues)
    for uid, mover in moving.items():
        if breaker_open or (observes and not mover.hit):
            continue
        earmark = earmarks.get(uid)
        flavors = {what.flavor for what in (*view.claim(mover.workload), *survey.routes[uid].verdict.usage)}
        settled = observes or flavors.isdisjoint(holds.unsettled)
        if earmark and hold_changes.is_evicted(earmark):
            continue
        its_parked = [w for w in parked if w.recovery and w.recovery.parked_for == uid]
        progress = recovering.advance(view, mover, survey, its_parked, earmark, settled)
        steps.append(progress.steps)
        notices += progress.notices
        kept |= {earmark.uid} if earmark and progress.keeps_earmark else set()
        for action in progress.steps if mover.hit and not observes else ():
            if isinstance(action, Advance) and action.workload.uid == uid and action.recovery.disposable:
                requeues[survival.assess(view, mover.workload).replaced_by] = action.recovery.requeues
    steps += [(Delete(w.ref),) for w in view.holds if w.hold and w.hold.earmark_for and w.uid not in kept]

    served = {w.uid for w in going if w.phase == "queued" and w.running and not halted} - hits.keys() - moving.keys()
    served |= {uid for uid, route in survey.routes.items() if route.way in (Way.KUEUE, Way.PARK) and not halted}
    for workload in parked:
        assert workload.recovery
        if step := closing.unpark(view, workload, workload.recovery.parked_for in served):
            endings[workload.uid] = step
    patched = {step.workload.uid for chain in steps for step in chain if isinstance(step, Advance)}
    steps += [(step,) for uid, step in endings.items() if uid not in patched]

    unheld_since, removals = hold_changes.idle_queues(view, bool(survey.holds))
    steps = [chain for chain in (*steps, *removals) if chain]
    if observes:
        steps, would = observing.only_undoing(steps)
        notices += would
    return (replace(state, requeues=requeues, evicted_holds=holds.backoffs, unheld_since=unheld_since), steps, notices)


def _kept_waiting(view: View, survey: Outlook, moving: Mapping[str, Mover]) -> Iterator[Notice]:
    """Tells pending Workloads that their queue's own quota would admit, were some of it not held."""
    held = {place.account for place in survey.holds}
    pending: list[Workload] = [w for w in view.workloads.values() if w.pending and w.uid not in moving] if held else []
    for workload in pending:
        for (account, what), amount in survey.holds.items() if (queue := view.queue_of(workload)) in held else ():
            needs = sum(pod_set.charge.get(what.resource, 0) * pod_set.count for pod_set in workload.pod_sets)
            unused = survey.staying.unused(account, what)
            if account is queue and workload.considered and unused - amount < needs <= unused:
                pool = next(p for p in survey.pools if p.resource == what.resource and what.flavor in p.flavors)
                message = f"It needs {needs} {what.resource}; {pool}. It waits in the queue"
                yield from tell(workload, "WaitingForCapacity", message, pool.usable)


def _fleet_notices(before: State, breaker: losses.Breaker, lost: Mapping[str, losses.Loss]) -> Iterator[Notice]:
    if breaker.open_from is not None:
        message = (
            f"{len(breaker.faulty)} of {breaker.fleet} GPU nodes failed within one window "
            f"({', '.join(breaker.faulty[:10])}). Nothing is requeued, parked or granted until fewer are faulty"
        )
        yield Notice(STATE_REF, "BreakerOpened", message, str(before.breaker_from or breaker.open_from))
    elif before.breaker_from is not None:
        yield Notice(STATE_REF, "BreakerClosed", "Recoveries resume", str(before.breaker_from), warning=False)
    for loss in lost.values():
        if (gap := loss.withdrawn) and not loss.explained:
            short = {name: (loss.node.allocatable.get(name, 0), count) for name, count in gap.inventory.items()}
            listed = ", ".join(f"{has} of {had} {name}" for name, (has, had) in short.items() if has < had)
            yield Notice(loss.node.ref, "CapacityLost", f"It offers only {listed}", str(gap.since))
