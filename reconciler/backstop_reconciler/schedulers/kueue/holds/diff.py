"""The steps from the holds that exist to those that should."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from backstop_core import names
from backstop_core.notices import Ref
from backstop_reconciler.model.actions import Action, AddHold, AdmitHold, Delete, NameNodes, ShrinkHold, Steps
from backstop_reconciler.model.queueing import HOLD_PRIORITY, KUEUE, FlavorResource, Hold, Queue, Workload
from backstop_reconciler.model.routes import Pool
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


@dataclass(frozen=True, slots=True)
class Changes:
    steps: tuple[Steps, ...]
    unsettled: frozenset[str]
    """The flavors whose holds are not yet as they should be."""
    delayed: frozenset[str]
    """The flavors that will still be wrong after these steps, since an evicted hold is remade only after a pause."""
    backoffs: dict[str, Backoff]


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


def free_name(view: View, prefix: str, identity: object) -> str:
    """A name for a new hold. The same snapshot gives the same name, so a repeated create is refused."""
    stem = f"{prefix}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:10]}"
    taken = {workload.ref.name for workload in view.holds}
    return next(name for number in itertools.count() if (name := f"{stem}-{number}") not in taken)


def by_tree(
    view: View, wanted: Mapping[Place, int], pools: Sequence[Pool], earmark_for: str = ""
) -> dict[Account | None, Changes]:
    """For each cohort tree, by its root, so that a hold that cannot be made stops the recoveries of no other tree."""
    existing: dict[Account | None, list[Workload]] = {place.account.root: [] for place in wanted}
    for workload in view.holds:
        queue = view.tree.queues.get(workload.hold.queue if workload.hold else "")
        existing.setdefault(queue.root if queue else None, []).append(workload)
    return {
        root: changes(view, {p: n for p, n in wanted.items() if p.account.root is root}, pools, holds, earmark_for)
        for root, holds in existing.items()
    }


def changes(
    view: View,
    wanted: Mapping[Place, int],
    pools: Sequence[Pool],
    among: Sequence[Workload] | None = None,
    earmark_for: str = "",
) -> Changes:
    """For the holds with this `earmark_for`: by default, those of lost GPUs."""
    backoffs = _unforgiven(view)
    steps: list[Steps] = []
    existing: dict[tuple[str, FlavorResource], list[Workload]] = defaultdict(list)
    unsettled, delayed = set(), set()
    for workload in view.holds if among is None else among:
        assert workload.hold
        hold = workload.hold
        if hold.earmark_for != earmark_for or workload.deleting:
            continue
        if is_evicted(workload) or len(hold.usage) != 1:
            steps.append((Delete(workload.ref),))
            unsettled |= {flavor_resource.flavor for flavor_resource in hold.usage}
            _back_off(backoffs, hold.queue, view.now)
        else:
            existing[hold.queue, next(iter(hold.usage))].append(workload)

    targets = {(place.queue().name, place.flavor_resource): (place.queue(), amount) for place, amount in wanted.items()}
    first: dict[FlavorResource, list[Action]] = defaultdict(list)
    then: dict[FlavorResource, list[Action]] = defaultdict(list)
    for name, flavor_resource in sorted({*existing, *targets}):
        queue, amount = targets.get((name, flavor_resource), (Queue(name), 0))
        waits = name in backoffs and view.now < backoffs[name].until
        for action in _adjust(
            view,
            existing[name, flavor_resource],
            queue,
            flavor_resource,
            amount,
            _pool_of(pools, flavor_resource),
            earmark_for,
        ):
            unsettled.add(flavor_resource.flavor)
            if waits and isinstance(action, AddHold):
                delayed.add(flavor_resource.flavor)
            else:
                (first if isinstance(action, AddHold | AdmitHold) else then)[flavor_resource].append(action)
    # A hold that moves is made before the old one goes, so that no borrower slips in between.
    steps += [
        (*first[flavor_resource], *then[flavor_resource])
        for flavor_resource in sorted({*first, *then})
        if flavor_resource.flavor not in delayed
    ]
    return Changes(tuple(steps), frozenset(unsettled), frozenset(delayed), backoffs)


def _adjust(
    view: View,
    holds: Sequence[Workload],
    queue: Queue,
    flavor_resource: FlavorResource,
    amount: int,
    pool: Pool | None,
    earmark_for: str,
) -> Iterator[Action]:
    for workload in holds:
        assert workload.hold
        size = workload.hold.usage[flavor_resource]
        if 0 < size <= amount:
            amount -= size
            if not workload.running:
                yield AdmitHold(workload, queue)
        elif 0 < amount < size and workload.hold.units > 1 and workload.running:
            yield ShrinkHold(workload, amount)
            amount = 0
        else:
            yield Delete(workload.ref)
    if amount:
        hold = Hold(
            queue.name, {flavor_resource: amount}, earmark_for, amount if amount <= MAX_UNITS else 1, _nodes(pool)
        )
        name = free_name(view, "kept" if earmark_for else "hold", (queue.name, *flavor_resource))
        yield AddHold(name, hold, queue, str(pool or ""))


def _pool_of(pools: Sequence[Pool], flavor_resource: FlavorResource) -> Pool | None:
    return next(
        (
            pool
            for pool in pools
            if flavor_resource.flavor in pool.flavors and pool.resource == flavor_resource.resource
        ),
        None,
    )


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


def renamings(view: View, pools: Sequence[Pool], written: Container[Ref]) -> Iterator[Steps]:
    for workload in (w for w in view.holds if w.running and w.ref not in written):
        if workload.hold and (nodes := lost_nodes(workload.hold, pools)) != workload.hold.nodes:
            yield (NameNodes(workload, nodes),)


def _unforgiven(view: View) -> dict[str, Backoff]:
    return {key: b for key, b in view.snapshot.state.evicted_holds.items() if view.now < b.until + FORGIVEN_AFTER}


def _back_off(backoffs: dict[str, Backoff], key: str, now: float) -> None:
    last = backoffs.get(key, Backoff(0, 0))
    if last.until <= now:
        backoffs[key] = Backoff(last.count + 1, round(now + min(1 << last.count, MAX_BACKOFF), 3))


def backoffs_of(view: View, found: Iterable[Changes]) -> dict[str, Backoff]:
    """Those to store. An earmark's has a key of its own, so that it delays no hold for lost GPUs."""
    entries = [*_unforgiven(view).items(), *(entry for changed in found for entry in changed.backoffs.items())]
    backoffs = dict(sorted(entries, key=lambda entry: entry[1].until))
    for workload in view.holds:
        if workload.hold and workload.hold.earmark_for and is_evicted(workload):
            _back_off(backoffs, f"{workload.hold.queue}/earmark", view.now)
    return backoffs


def reservation_backs_off(view: View, queue: Account) -> bool:
    """Whether Kueue has just evicted an earmark in this queue. A new one could be evicted in turn, without end."""
    backoff = view.snapshot.state.evicted_holds.get(f"{queue.name}/earmark")
    return bool(backoff and view.now < backoff.until)


def idle_queues(view: View, holding: bool) -> tuple[float | None, list[Steps]]:
    """Since when our queues have had no hold, and the steps that delete them once that has lasted long enough."""
    ours = [local.ref for local in view.snapshot.local_queues if local.ours]
    ours += [queue.ref for queue in view.snapshot.queues if queue.ours and not queue.drains]
    if holding or view.holds or not ours:
        return None, []
    since = view.snapshot.state.unheld_since or round(view.now, 3)
    return since, [(Delete(ref),) for ref in ours if view.now - since >= UNHELD_QUEUE_SECONDS]
