"""Tries out sets of borrowers for one claimant. Both searches for room are built on it."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence, Set
from dataclasses import replace

from backstop_reconciler.model.decisions import Forecast
from backstop_reconciler.model.index import total
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.placement import fit
from backstop_reconciler.schedulers.kueue.parking.borrowers import Borrowers, Excess
from backstop_reconciler.schedulers.kueue.parking.failed_searches import is_large
from backstop_reconciler.schedulers.kueue.parking.sparing import Care
from backstop_reconciler.schedulers.kueue.quota import scheduling
from backstop_reconciler.schedulers.kueue.quota.ledger import Account, Ledger
from backstop_reconciler.schedulers.kueue.view import View

EXHAUSTIVE_UP_TO = 8
"""Borrowers on one node. With more, only the cheapest one, the cheapest two, and so on are tried."""
GROUPS_KEPT = 9
"""In a large cluster, only this many sets of one node's borrowers are tried, the cheapest."""
TRIM_WORK = 10_000
"""Sparing needless borrowers stops once its checks have placed this many pods and borrowers. One check is the rule."""
DOMAINS_TRIED = 8
"""For a gang that must be together in one zone or rack, this many are tried: those with the most free room."""

Price = tuple[float, bool, float, float, float]
"""GPUs lost, then whether a queue ends below its nominal quota, then priority, then the delay, then running time."""


def slots_without(room: fit.Room, node: str, shape: fit.Shape, tenants: Collection[str]) -> int:
    """Gives what `Room.slots` does, but is quick where these tenants leave too few devices, as most do."""
    held, used = room.tenancy(node).tenants, room.tenancy(node).used
    for name, amount in shape.requests.items():
        if "/" in name:
            freed = sum([held[uid].get(name, 0) for uid in tenants if uid in held])
            if amount and room.nodes[node].allocatable.get(name, 0) - used.get(name, 0) + freed < amount:
                return 0
    return room.slots(node, shape, tenants)


class Trial:
    def __init__(
        self,
        view: View,
        ledger: Ledger,
        room: fit.Room,
        claimant: Workload,
        queue: Account,
        borrowers: Borrowers,
        eligible: Callable[[str], bool],
        aim: Forecast,
        lacking: Sequence[fit.Shape],
        care: Care | None = None,
    ) -> None:
        """`aim` has the flavors that the claimant should get, and its usage in them.

        A claimant that keeps its quota needs only nodes, for the pods in `lacking`.
        """
        self.view, self.ledger, self.room, self.claimant, self.queue = view, ledger, room, claimant, queue
        self.borrowers, self._eligible, self.usage = borrowers, eligible, aim.usage
        self._has_quota = aim if lacking else None
        self.shapes = list(lacking) or fit.gang(claimant, aim.flavors, view.flavors)
        if not room.is_plain(self.shapes):
            self.shapes = room.resolve(self.shapes)
        self.ruled = not room.is_plain(self.shapes)
        """Where one of its pods may go depends on other nodes."""
        self.excess = Excess(view, ledger, queue, aim.usage, care)
        self.pods = sum(shape.count for shape in self.shapes)
        self._borrows: dict[Hashable, bool] = {}
        """By queue and size: whether such a job is a borrower when it is chosen first."""
        rules = borrowers.rules(claimant, queue)
        self._rules = {q.name: rules[q.name] for q in borrowers.queues(self.excess.ledger) if q.name in rules}
        seated = room.fork()
        self.unseated = [
            seated.seat(claimant.uid, fit.loosened(shape) if self.ruled else shape) for shape in self.shapes
        ]
        """For each shape, how many pods do not fit as things are."""

    def question(self) -> Hashable:
        """Claimants for which this is equal can have the same nodes cleared."""
        rules, claimant = set(self._rules.values()), self.claimant
        return (
            tuple((tuple(shape.requests.items()), shape.placement) for shape in self.shapes),
            tuple(self.unseated),
            frozenset(self.usage),
            len(self.room.nodes),
            tuple(self._rules.items()),
            (self.queue.name, *self.usage.values()) if self.queue.name in self._rules else self.queue.spec.cohort,
            claimant.priority if rules != {"Any"} else None,
            claimant.created if "LowerOrNewerEqualPriority" in rules else None,
            claimant.uid if self.ruled else None,
        )

    def targets(self) -> Iterator[list[fit.Shape]]:
        """The shapes to clear nodes for. If they must be together, once for each domain that might hold them."""
        room, shapes = self.room, self.shapes
        if not (self.ruled and (key := fit.shared_key(room, shapes))):
            yield list(map(fit.loosened, shapes)) if self.ruled else shapes
            return
        shape, free = shapes[0], dict[str, int]()
        suits = room.suitable(shape.placement)
        for domain, members in room.census.members(key).items():
            nodes = list(filter(suits, members))
            if sum(room.space(node, shape, self._in_reach(room, node)) for node in nodes) >= shape.count:
                free[domain] = sum(room.space(node, shape) for node in nodes)
        for domain in sorted(free, key=lambda domain: -free[domain])[: DOMAINS_TRIED if is_large(self.view) else None]:
            yield [fit.loosened(shape, key, domain) for shape in shapes]

    def _in_reach(self, room: fit.Room, node: str) -> set[str]:
        known = self.view.index.workloads
        return {uid for uid in room.tenancy(node).tenants if uid in known and known[uid].queue in self._rules}

    def blockers(self, room: fit.Room, node: str, shape: fit.Shape) -> tuple[Workload, ...]:
        """The candidates whose pods keep such a pod off the node by a rule, from there or from elsewhere."""
        if not (self.ruled and (gate := room.gate(shape))):
            return ()
        found = filter(None, map(self.view.workloads.get, gate.in_the_way(node) - {self.claimant.uid}))
        return tuple(sorted(filter(self.is_candidate, found), key=self.borrowers.order))

    def blocked(self, room: fit.Room, shape: fit.Shape) -> Iterator[str]:
        """The nodes that have space for such a pod, and from which only other jobs' pods may keep it."""
        if self.ruled and room.gate(shape):
            spacious = room.open_to(fit.Shape(1, shape.requests, shape.placement))
            yield from (node for node in list(spacious) if self.blockers(room, node, shape))

    def members(self) -> Iterator[Workload]:
        """The jobs of the borrowing queues that it may take from, the smallest first. Not all are candidates."""
        return self.borrowers.in_order(self.excess.ledger, self._rules)

    def is_candidate(self, member: Workload) -> bool:
        if member.queue not in self._rules:
            return False
        if (kind := self.excess.kind(member)) not in self._borrows:
            self._borrows[kind] = bool(self.excess.after([member]))
        return self._borrows[kind] and self._eligible(member.uid)

    def candidates(self) -> Iterator[Workload]:
        return (self.view.workloads[member.uid] for member in self.members() if self.is_candidate(member))

    def might_clear(self, room: fit.Room, node: str, shape: fit.Shape) -> bool:
        """A quick test that rules out most nodes in a search that will fail."""
        going = self._in_reach(room, node)
        if self.ruled and going and room.space(node, shape, going):
            going.update(w.uid for w in self.blockers(room, node, shape))
        return bool(going and room.slots(node, shape, going))

    def groups_on(self, room: fit.Room, node: str, shape: fit.Shape) -> Iterator[tuple[Workload, ...]]:
        """The sets of borrowers that make room on this node for one more such pod, the smallest first."""
        if not (blockers := self.blockers(room, node, shape)):
            return self._tenant_groups(room, node, shape, ())
        gone = tuple(w.uid for w in blockers)
        if room.slots(node, shape, gone):
            return iter([blockers])
        return (blockers + group for group in self._tenant_groups(room, node, shape, gone))

    def _tenant_groups(
        self, room: fit.Room, node: str, shape: fit.Shape, gone: tuple[str, ...]
    ) -> Iterator[tuple[Workload, ...]]:
        """The sets of the node's own borrowers that make room, once the jobs in `gone` have left too."""
        tenants = filter(None, map(self.view.workloads.get, room.tenancy(node).tenants))
        here = sorted((w for w in tenants if w.uid not in gone and self.is_candidate(w)), key=self.borrowers.order)
        uids = tuple(w.uid for w in here)
        if not (here and room.slots(node, shape, gone + uids)):
            return iter(())
        if len(here) > EXHAUSTIVE_UP_TO:
            sizes = (size for size in range(1, len(here) + 1) if room.slots(node, shape, gone + uids[:size]))
            return (tuple(here[:size]) for size in sizes)
        return self._subsets(room, node, shape, gone, here, uids)

    def _subsets(
        self,
        room: fit.Room,
        node: str,
        shape: fit.Shape,
        gone: tuple[str, ...],
        here: Sequence[Workload],
        uids: tuple[str, ...],
    ) -> Iterator[tuple[Workload, ...]]:
        """Yields the subsets of `here` that make room. Among like borrowers, each has those that ran least."""
        held, large = room.tenancy(node).tenants, is_large(self.view)
        groups, last_of_kind = [uids], dict[Hashable, str]()
        gpus = {w.uid: self.borrowers.order(w)[0][0] for w in here}
        for w, uid in zip(reversed(here), reversed(uids), strict=True):
            alone = len(self.view.pods_of[uid]) == 1
            kind = (self.excess.kind(w), w.priority, w.grace, *held[uid].items()) if alone else uid
            dearer, last_of_kind[kind] = last_of_kind.get(kind), uid
            fewer = [tuple(other for other in group if other != uid) for group in groups if dearer not in group]
            groups += [group for group in fewer if group and slots_without(room, node, shape, gone + group)]
            if large and len(groups) > GROUPS_KEPT:
                groups = sorted(groups, key=lambda group: sum(map(gpus.__getitem__, group)))[:GROUPS_KEPT]
        for places in sorted(([*map(uids.index, group)] for group in groups), key=lambda found: (len(found), found)):
            yield tuple(here[place] for place in places)

    def missing_gpus(self) -> int:
        """The GPUs that it needs beyond all that are free. No plan can cost less."""
        gpus = total(self.view.gpus(shape.requests) for shape in self.shapes for _ in range(shape.count))
        return sum(gpus.values()) - sum(map(self.room.free, gpus))

    def price(self, group: Sequence[Workload], left: Excess | None = None) -> Price:
        gpus, priority, running = self.borrowers.cost(group)
        left = left or self.excess.after(group)
        return gpus, not left or left.overdrawn, priority, self.borrowers.delay(self.claimant, group), running

    def check(self, group: Sequence[Workload]) -> Forecast | None:
        """The forecast with these as its victims, if Kueue would then admit the claimant and all its pods would fit."""
        ledger, room = self.ledger.without(group), self.room.fork()
        if not ledger.fits(self.queue, self.usage):
            return None
        forecast = self._has_quota or scheduling.forecast(ledger, self.claimant, self.queue, self.view.flavors)
        if forecast.outcome != "fits":
            return None
        room.evict({borrower.uid for borrower in group})
        shapes = self.shapes if self._has_quota else fit.gang(self.claimant, forecast.flavors, self.view.flavors)
        seated = room.fits(shapes, surely=True)
        # The smallest go first, so that each is still a borrower if we die after parking only some.
        return replace(forecast, victims=tuple(sorted(group, key=lambda w: w.devices))) if seated else None

    def trimmed(self, group: Sequence[Workload]) -> Forecast | None:
        """Checks the plan, and spares each borrower that the others make needless, the dearest first."""
        result, left = self.check(group), sorted(group, key=self.borrowers.order, reverse=True)
        checks, batch = max(4, TRIM_WORK // (len(group) + self.pods or 1)), len(group)
        # A count of places misjudges rules, so each is checked where that is affordable.
        each = self.ruled and checks >= 2 * len(group)
        while result and checks and (guess := left[:1] if each else self._seem_needless(result.victims, left)[:batch]):
            checks, spared = checks - 1, {w.uid for w in guess}
            if smaller := self.check([w for w in result.victims if w.uid not in spared]):
                result = smaller
            if smaller or len(guess) == 1:
                left = left[left.index(guess[-1]) + 1 :]
            batch = 2 * len(guess) if smaller else max(1, len(guess) // 2)
        return result

    def _seem_needless(self, group: Sequence[Workload], among: Sequence[Workload]) -> list[Workload]:
        """The borrowers that can stay, one after the other, by quota and by a count of the places on each node."""
        room, ledger, going = self.room, self.ledger.without(group), {w.uid for w in group}
        homes = {uid: room.homes(uid) for uid in going}
        shapes = {(*shape.requests.items(), shape.placement): shape for shape in self.shapes}
        suits = {kind: room.suitable(shape.placement) for kind, shape in shapes.items()}

        def places(nodes: Collection[str], without: Set[str]) -> Counter[Hashable]:
            found: Counter[Hashable] = Counter()
            for kind, shape in shapes.items():
                for node in filter(suits[kind], nodes):
                    found[kind] += slots_without(
                        room, node, shape, [t for t in room.tenancy(node).tenants if t in without]
                    )
            return found

        touched = frozenset[str]().union(*homes.values())
        to_spare, found = places(touched, going) - places(touched, frozenset()), []
        for shape, count in zip(self.shapes, self.unseated, strict=True):
            to_spare -= Counter({(*shape.requests.items(), shape.placement): count})
        for borrower in among:
            uid, before = borrower.uid, places(homes[borrower.uid], going)
            going.remove(uid)
            ledger.restore(borrower)
            if ledger.fits(self.queue, self.usage) and (lost := before - places(homes[uid], going)) <= to_spare:
                to_spare -= lost
                found.append(borrower)
            else:
                going.add(uid)
                ledger.remove(borrower)
        return found
