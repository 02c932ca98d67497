"""The one diff from the holds that exist to those that are wanted, for lost GPUs and for reservations alike."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from enum import Enum
from typing import NamedTuple

from backstop_core import names
from backstop_core.notices import Ref
from backstop_reconciler.model.actions import Action, AddHold, AdmitHold, Delete, NameNodes, Plan, ShrinkHold, Steps
from backstop_reconciler.model.decisions import Pool
from backstop_reconciler.model.queueing import HOLD_PRIORITY, KUEUE, FlavorResource, Hold, Queue, Workload
from backstop_reconciler.model.stored import Backoff
from backstop_reconciler.schedulers.kueue.holds.carriers import Place
from backstop_reconciler.schedulers.kueue.quota.ledger import Account
from backstop_reconciler.schedulers.kueue.view import View

MAX_UNITS = 2**31 - 1
MAX_NAMED_NODES = 256
MAX_BACKOFF = 60
FORGIVEN_AFTER = 600
UNHELD_QUEUE_SECONDS = 60
"""Kueue wakes waiting Workloads only if a deleted hold's LocalQueue still exists, so we keep it this long."""
SURPLUS = "surplus"
"""The `earmark_for` of the holds for surplus quota, which serve all recoveries of their cohort tree."""


class Purpose(Enum):
    """All but the first are reservations."""

    LOST_GPUS = "the quota has no GPU behind it"
    INACTIVE_JOB = "a deactivated job is about to take the quota back"
    LATER_TURN = "a job takes the quota back once another recovery is placed"
    FREED_QUOTA = "a job that has no room gets the quota once there is enough"
    SURPLUS = "a recovery frees more quota than its job takes"


class WantedHold(NamedTuple):
    purpose: Purpose
    cohort: Account
    """The root of the hold's cohort tree."""
    queue: Queue
    hold: Hold
    why: str


class Change(NamedTuple):
    earmark_for: str
    """As in the holds that these steps make, shrink or delete."""
    quotas: frozenset[tuple[Account | None, str]]
    """The cohort trees and flavors whose quota is wrong until these steps are done."""
    steps: Steps
    """There are none while an evicted hold must not yet be made again."""


class _Group(NamedTuple):
    """Holds that can stand in for each other. A job's reservation covers all its resources, so it names none."""

    earmark_for: str
    cohort: Account | None
    quota: FlavorResource | None


def is_evicted(hold: Workload) -> bool:
    """An evicted hold must be deleted: it has no job to stop, so Kueue never releases its quota."""
    return hold.evicted_at is not None or not hold.active or bool(hold.finished)


def as_workloads(wanted: Mapping[Place, int], now: float) -> list[Workload]:
    """The holds as Kueue will see them."""
    found = []
    for place, amount in wanted.items():
        hold = Hold(place.queue().name, {place.flavor_resource: amount})
        ref = Ref(KUEUE, "Workload", names.NAMESPACE, "hold", f"hold {hold.queue} {place.flavor_resource}")
        found.append(
            Workload(ref, priority=HOLD_PRIORITY, queue=hold.queue, usage=hold.usage, reserved_at=now, hold=hold)
        )
    return found


def at_places(amounts: Mapping[Place, int], purpose: Purpose, pools: Sequence[Pool]) -> Iterator[WantedHold]:
    for (account, quota), amount in amounts.items():
        queue, pool = Place(account, quota).queue(), _pool_of(pools, quota)
        hold = Hold(queue.name, {quota: amount}, SURPLUS if purpose is Purpose.SURPLUS else "", nodes=_nodes(pool))
        yield WantedHold(purpose, account.root, queue, hold, str(pool or ""))


def changes(view: View, wanted: Iterable[WantedHold]) -> Iterator[Change]:
    """Each change is independent of the others, so a hold that cannot be made stops no other cohort's recoveries."""
    backoffs = backoffs_of(view)
    existing: dict[_Group, list[Workload]] = defaultdict(list)
    targets: dict[_Group, list[WantedHold]] = defaultdict(list)
    for workload in view.holds:
        if (hold := workload.hold) and not workload.deleting:
            cohort = queue.root if (queue := view.tree.queues.get(hold.queue)) else None
            if is_evicted(workload) or not hold.usage:
                yield Change("", _quotas(cohort, [hold]), (Delete(workload.ref),))
            else:
                existing[_group(cohort, hold)].append(workload)
    for target in wanted:
        if not (target.purpose in (Purpose.FREED_QUOTA, Purpose.SURPLUS) and _must_wait(view, backoffs, target.hold)):
            targets[_group(target.cohort, target.hold)].append(target)
    for group in {**existing, **targets}:
        if steps := _steps(view, existing[group], targets[group]):
            holds = [*(w.hold for w in existing[group] if w.hold), *(target.hold for target in targets[group])]
            is_delayed = not group.earmark_for and any(
                isinstance(step, AddHold) and _must_wait(view, backoffs, step.hold) for step in steps
            )
            yield Change(group.earmark_for, _quotas(group.cohort, holds), () if is_delayed else steps)


def _group(cohort: Account | None, hold: Hold) -> _Group:
    return _Group(hold.earmark_for, cohort, next(iter(hold.usage)) if hold.earmark_for in ("", SURPLUS) else None)


def _quotas(cohort: Account | None, holds: Iterable[Hold]) -> frozenset[tuple[Account | None, str]]:
    return frozenset((cohort, quota.flavor) for hold in holds for quota in hold.usage)


def _steps(view: View, existing: Sequence[Workload], targets: Iterable[WantedHold]) -> Steps:
    """A hold that moves or grows is made before the old one goes, so that no borrower slips in between."""
    unclaimed, steps = {workload.uid: workload for workload in existing}, list[Action]()
    for target in sorted(targets, key=lambda target: target.queue.name):
        in_queue = [unclaimed.pop(w.uid) for w in existing if w.hold and w.hold.queue == target.queue.name]
        adjust = _resize if target.purpose in (Purpose.LOST_GPUS, Purpose.SURPLUS) else _replace
        steps += adjust(view, in_queue, target)
    steps += (Delete(workload.ref) for workload in unclaimed.values())
    return tuple(sorted(steps, key=lambda step: not isinstance(step, AddHold | AdmitHold)))


def _resize(view: View, holds: Sequence[Workload], target: WantedHold) -> Iterator[Action]:
    """Holds of one resource add up, and can shrink in place."""
    [(quota, amount)] = target.hold.usage.items()
    for workload in holds:
        assert workload.hold
        size = workload.hold.usage[quota]
        if 0 < size <= amount:
            amount -= size
            if not workload.running:
                yield AdmitHold(workload, target.queue)
        elif 0 < amount < size and workload.hold.units > 1 and workload.running:
            yield ShrinkHold(workload, amount)
            amount = 0
        else:
            yield Delete(workload.ref)
    if amount:
        hold = replace(target.hold, usage={quota: amount}, units=amount if amount <= MAX_UNITS else 1)
        name = _free_name(view, "kept" if hold.earmark_for else "hold", (hold.queue, *quota))
        yield AddHold(name, hold, target.queue, target.why)


def _replace(view: View, holds: Sequence[Workload], target: WantedHold) -> Iterator[Action]:
    """A job has one reservation, so that one write releases it."""
    gpus = view.gpu_usage(target.hold.usage)
    kept = next((w for w in reversed(holds) if w.hold and view.gpu_usage(w.hold.usage) == gpus), None)
    if not kept:
        yield AddHold(_free_name(view, "earmark", target.hold.earmark_for), target.hold, target.queue, target.why)
    elif not kept.running:
        yield AdmitHold(kept, target.queue)
    yield from (Delete(workload.ref) for workload in holds if workload is not kept)


def _free_name(view: View, prefix: str, identity: object) -> str:
    """A name for a new hold. The same snapshot gives the same name, so a repeated create is refused."""
    stem = f"{prefix}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:10]}"
    taken = {workload.ref.name for workload in view.holds}
    return next(name for number in itertools.count() if (name := f"{stem}-{number}") not in taken)


def _pool_of(pools: Sequence[Pool], quota: FlavorResource) -> Pool | None:
    return next((pool for pool in pools if pool.covers(quota)), None)


def _nodes(pool: Pool | None) -> tuple[str, ...]:
    return tuple(itertools.islice(pool.lost, MAX_NAMED_NODES)) if pool else ()


def lost_nodes(hold: Hold, pools: Sequence[Pool]) -> tuple[str, ...]:
    """The nodes that this hold should name. It may stay as it is while one node returns and another is lost."""
    lost = (
        ()
        if hold.earmark_for
        else next((_nodes(_pool_of(pools, flavor_resource)) for flavor_resource in hold.usage), ())
    )
    return lost or hold.nodes


def renamings(view: View, pools: Sequence[Pool], planned: Plan) -> Iterator[Steps]:
    written = {action.target for action in planned.actions}
    for workload in (w for w in view.holds if w.running and w.ref not in written):
        if workload.hold and (nodes := lost_nodes(workload.hold, pools)) != workload.hold.nodes:
            yield (NameNodes(workload, nodes),)


def backoffs_of(view: View) -> dict[str, Backoff]:
    """The pauses after Kueue has evicted a hold. A new one could be evicted in turn, without end."""
    backoffs = {key: b for key, b in view.snapshot.state.evicted_holds.items() if view.now < b.until + FORGIVEN_AFTER}
    for workload in view.holds:
        if workload.hold and is_evicted(workload) and not workload.deleting:
            last = backoffs.get(key := _backoff_key(workload.hold), Backoff(0, 0))
            if last.until <= view.now:
                backoffs[key] = Backoff(last.count + 1, round(view.now + min(1 << last.count, MAX_BACKOFF), 3))
    return dict(sorted(backoffs.items(), key=lambda entry: entry[1].until))


def _backoff_key(hold: Hold) -> str:
    """Reservations have a key of their own, so that they delay no hold for lost GPUs."""
    return f"{hold.queue}/earmark" if hold.earmark_for else hold.queue


def _must_wait(view: View, backoffs: Mapping[str, Backoff], hold: Hold) -> bool:
    return view.now < backoffs.get(_backoff_key(hold), Backoff(0, 0)).until


def reservation_backs_off(view: View, queue: Account) -> bool:
    return _must_wait(view, view.snapshot.state.evicted_holds, Hold(queue.name, {}, SURPLUS))


def idle_queues(view: View, holding: bool) -> tuple[float | None, list[Steps]]:
    """Since when our queues have had no hold, and the steps that delete them once that has lasted long enough."""
    ours = [local.ref for local in view.kueue.local_queues if local.ours]
    ours += [queue.ref for queue in view.kueue.queues if queue.ours and not queue.drains]
    if holding or view.holds or not ours:
        return None, []
    since = view.snapshot.state.unheld_since or round(view.now, 3)
    return since, [(Delete(ref),) for ref in ours if view.now - since >= UNHELD_QUEUE_SECONDS]
