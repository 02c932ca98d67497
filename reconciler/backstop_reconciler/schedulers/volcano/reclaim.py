"""What Volcano would do for a gang that needs nodes, and what stops it."""

import dataclasses
import difflib
import functools
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Literal

from backstop_core import quantity
from backstop_core.text import listed
from backstop_reconciler.model.findings import Finding
from backstop_reconciler.model.index import total
from backstop_reconciler.model.kubernetes import Pod
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.placement import fit
from backstop_reconciler.schedulers.volcano import configuration
from backstop_reconciler.schedulers.volcano.limits import Limits
from backstop_reconciler.schedulers.volcano.model import NEWEST, Group, Queue, Volcano
from backstop_reconciler.schedulers.volcano.victims import Candidate, Offer, Rules, asked, proportional, walk

ANYWHERE = "?"
"""The node of a running pod that we know only from its job or its group."""
NO_ROOM = "no set of healthy nodes has room for all its pods, even after reclaim"
ENQUEUE_VOTERS = ("overcommit", "capacity", "proportion", "resourcequota", "sla")


@dataclasses.dataclass(frozen=True, slots=True)
class Forecast:
    outcome: Literal["fits", "reclaims", "blocked"]
    victims: tuple[str, ...] = ()
    reasons: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    evicted: tuple[Candidate, ...] = dataclasses.field(default=(), compare=False, repr=False)
    """The very pods of the victims. If it is blocked: those without which it would fit, where that is known."""
    lacks_room: bool = False
    """The gang is blocked only because the healthy nodes are too small for it, even after reclaim."""


def _blocked(*causes: Finding | str) -> Forecast:
    reasons = tuple(dict.fromkeys(cause if isinstance(cause, str) else cause.message for cause in causes))
    return Forecast("blocked", (), reasons, tuple(cause for cause in causes if isinstance(cause, Finding)))


class Forecaster:
    """`room` is None where it is not known how full the nodes are."""

    def __init__(self, view: ClusterView, volcano: Volcano, room: fit.Room | None) -> None:
        self._view, self._volcano, self._room = view, volcano, room
        self.version = volcano.version or NEWEST
        self.config = configuration.in_force(volcano.config, self.version)
        self._total = total(node.allocatable for node in view.snapshot.nodes)
        self.limits = Limits(self.config, volcano.queues, self._total)
        self.groups = [group for group in volcano.groups.values() if not group.workload.over]
        self.pods = {group.workload.uid: self._pods(group) for group in self.groups}
        self.passes_over_idle_nodes = self.version >= (1, 14, 0) and "gangreclaim" not in self.config.actions

    def _pods(self, group: Group) -> list[Pod]:
        """The group's pods, or else the pods that its job or its minimum stands for."""
        workload, job = group.workload, self._volcano.job_of(group.workload)
        if real := [pod for pod in self._view.pods_of[workload.uid] if pod.state in ("live", "gated")]:
            return real
        count = max(group.min_member, 1)
        each = Pod("", "", "", {name: amount // count for name, amount in group.min_resources.items()})
        runs = group.phase == "Running" or self.is_assumed_to_run(group)
        tasks, node = job.tasks if job else ((count, each),), ANYWHERE if runs else ""
        return [copy for n, pod in tasks for copy in [dataclasses.replace(pod, node=node)] * min(n, 10_000)]

    def is_assumed_to_run(self, group: Group) -> bool:
        """Of manifests with no status, those in a queue that deserves no GPU are the borrowers of the others."""
        queue = self._volcano.queues.get(group.workload.queue)
        is_bare = not (group.phase or self._view.pods_of[group.workload.uid])
        return bool(is_bare and queue and not self._view.gpus(queue.deserved)) and self._has_owner

    @functools.cached_property
    def _has_owner(self) -> bool:
        return any(self._view.gpus(queue.deserved) for queue in self._volcano.queues.values())

    def never_runs(self, group: Group) -> str:
        """Why its queue could not hold the gang even with all else idle."""
        least = self.pods[group.workload.uid][: group.min_member]
        return self.limits.obstacle(group.workload.queue, total(map(asked, least)), {})

    def waits(self, group: Group) -> bool:
        return sum(bool(pod.node) for pod in self.pods[group.workload.uid]) < group.min_member

    @functools.cached_property
    def _rules(self) -> Rules:
        """The plugins' rules, given what each queue now has and asks for."""
        allocated, demand = dict[str, Counter[str]](), dict[str, Counter[str]]()
        for group in self.groups:
            for pod in self.pods[group.workload.uid]:
                demand.setdefault(group.workload.queue, Counter()).update(pod.requests)
                allocated.setdefault(group.workload.queue, Counter()).update(pod.requests if pod.node else {})
        shares = proportional(self._view.gpus(self._total), self._volcano.queues, demand)
        return Rules(self.config, self.version, allocated, Counter(c.group.workload.uid for c in self._running), shares)

    @functools.cached_property
    def _running(self) -> list[Candidate]:
        return [
            Candidate(pod, group, queue)
            for group in self.groups
            if (queue := self._volcano.queues.get(group.workload.queue))
            for pod in self.pods[group.workload.uid]
            if pod.node
        ]

    def is_within(self, group: Group) -> bool:
        """Whether its queue stays within its share of GPUs with all of this gang placed."""
        if not (queue := self._volcano.queues.get(group.workload.queue)):
            return False
        share = self._rules.deserved(queue) if self.config.plugin("capacity") else self._rules.shares[queue.name]
        unbound = (pod.requests for pod in self.pods[group.workload.uid] if not pod.node)
        needs = self._view.gpus(total((self._rules.allocated.get(queue.name, {}), *unbound)))
        return all(amount <= share.get(name, 0) for name, amount in needs.items())

    def fill_up(self, group: Group) -> None:
        """For a gang in mid-restart: the pods that it has lost will be made again, and will need nodes."""
        uid = group.workload.uid
        models = list(self._view.pods_of[uid]) or self.pods[uid]
        have = [pod for pod in self._view.pods_of[uid] if pod.state in ("live", "gated")]
        spare = itertools.cycle([pod for pod in models if pod.state not in ("live", "gated")] or models)
        missing = itertools.islice(spare, max(0, group.min_member - len(have)))
        self._set_pods(uid, [*have, *(dataclasses.replace(pod, node="") for pod in missing)])

    def book(
        self, group: Group, forecast: Forecast, stopped: Collection[str] = (), lost_node: str | None = None
    ) -> None:
        """Takes the verdict as carried out, so that no later gang is promised the same room or victims.

        `stopped` are the UIDs of the group's own pods that a restart replaces.
        """
        victims = () if forecast.outcome == "blocked" else forecast.evicted
        uid, evicted = group.workload.uid, {victim.pod.uid for victim in victims}
        for victim in dict.fromkeys(victim.group.workload.uid for victim in victims):
            self._unseat(victim, evicted)
        self._unseat(uid, stopped)
        if forecast.outcome != "blocked":
            if self._room:
                _seat(self._room, uid, (pod for pod in self.pods[uid] if not pod.node), lost_node)
            self._set_pods(uid, [dataclasses.replace(pod, node=pod.node or ANYWHERE) for pod in self.pods[uid]])

    def all_fit(self, groups: Sequence[Group]) -> bool:
        """Whether all pods of these gangs fit in free room, in any order. It uses this forecaster up."""
        waiting = {g.workload.uid: [p for p in self.pods[g.workload.uid] if p.node in ("", ANYWHERE)] for g in groups}
        for uid in waiting:
            self._set_pods(uid, [pod for pod in self.pods[uid] if pod.node not in ("", ANYWHERE)])
        allocated = {name: Counter(amounts) for name, amounts in self._rules.allocated.items()}
        for group in groups:
            needs, queue = total(map(asked, waiting[group.workload.uid])), group.workload.queue
            if self.limits.obstacle(queue, needs, allocated):
                return False
            allocated.setdefault(queue, Counter()).update(needs)
        return not self._room or _fit_however_spread(self._view, self._room, waiting)

    def _unseat(self, uid: str, going: Collection[str]) -> None:
        self._set_pods(uid, [dataclasses.replace(p, node="") if p.uid in going else p for p in self.pods[uid]])
        if self._room and going:
            self._room.evict([uid])
            for pod in self.pods[uid]:
                self._room.seat(uid, _shape(pod), [pod.node])

    def _set_pods(self, uid: str, pods: list[Pod]) -> None:
        self.pods[uid] = pods
        for cached in ("_rules", "_running"):
            vars(self).pop(cached, None)

    def judge_without(self, uid: str, going: Collection[Pod]) -> Forecast:
        """As `judge`, were these of its pods made anew while the others run."""
        before, gone = self.pods[uid], {pod.uid for pod in going}
        self._set_pods(uid, [dataclasses.replace(pod, node="") if pod.uid in gone else pod for pod in before])
        try:
            return self.judge(self._volcano.groups[uid])
        finally:
            self._set_pods(uid, before)

    def judge(self, group: Group, lost_node: str | None = None) -> Forecast:
        """With `lost_node`, as after a restart for the loss of that node."""
        name, queues = group.workload.queue, self._volcano.queues
        if name in queues:
            return self._judge(group, queues[name], lost_node)
        near = difflib.get_close_matches(name, queues, n=1)
        fix = f"Create it, or name {near[0]}, which the other findings assume" if near else "Create it"
        missing = Finding(
            "volcano-queue-missing",
            f"Queue/{name}",
            f"{group.workload.ref} names queue {name}, which does not exist",
            fix,
        )
        rest = self._judge(group, queues[near[0]], lost_node) if near else Forecast("blocked")
        return Forecast("blocked", (), (missing.message, *rest.reasons), (missing, *rest.findings))

    def _judge(self, group: Group, queue: Queue, lost_node: str | None) -> Forecast:
        """Volcano first decides whether to enqueue the gang, and only then looks for nodes."""
        uid, restarts, rules = group.workload.uid, lost_node is not None, self._rules
        if not queue.open:
            return _blocked(
                Finding("volcano-queue-closed", f"Queue/{queue.name}", f"Queue {queue.name} is not open", "Open it")
            )
        placed = [pod.requests for pod in self.pods[uid] if pod.node]
        if restarts:
            pending = self.pods[uid][: group.min_member]
            kept = Counter(rules.allocated.get(queue.name, {})) - Counter(total(placed))
            rules = dataclasses.replace(rules, allocated={**rules.allocated, queue.name: kept})
        else:
            pending = [pod for pod in self.pods[uid] if not pod.node][: max(0, group.min_member - len(placed))]
        if over := self.limits.obstacle(queue.name, total(map(asked, pending)), rules.allocated):
            return _blocked(over)
        if (restarts or group.phase in ("", "Pending")) and (gate := self._gate(group, queue, rules)):
            return _blocked(gate)
        room = self._room.fork() if self._room else None
        if room and (restarts or not placed):
            room.evict([uid])
        return self._place(group, queue, pending, rules, room, lost_node)

    def _place(
        self, group: Group, queue: Queue, pending: list[Pod], rules: Rules, room: fit.Room | None, lost_node: str | None
    ) -> Forecast:
        """Seats the pending pods in the room that is free, and judges reclaim for the rest."""
        if room:
            vacated, needed = room.fork(), _seat(room, group.workload.uid, pending, lost_node)
        else:
            # With no nodes to go by, a restart is taken to need new room for just one pod.
            vacated, needed = None, pending if lost_node is None else pending[:1]
        claim = total(map(asked, needed))
        scarce = self._view.gpus(claim) or claim
        foreign = [c for c in self._running if c.queue is not queue and c.pod.node != lost_node]
        others = [c for c in foreign if not asked(c.pod).keys().isdisjoint(scarce)]
        if not needed or not (room or others):
            return Forecast("fits")
        if obstacle := configuration.obstacle_to_reclaim(self.config, self.version):
            return _blocked(obstacle)
        barred, reclaimed = self._barred(queue, rules, claim), self._reclaim(needed, others, rules, room)
        if barred:
            is_blocked_twice = isinstance(barred, Finding) and reclaimed.outcome == "blocked"
            return _blocked(barred, *reclaimed.findings) if is_blocked_twice else _blocked(barred)
        if vacated and self.passes_over_idle_nodes and reclaimed.outcome == "reclaims":
            return _as_walked(reclaimed, group, pending, foreign, rules, vacated)
        return reclaimed

    def _gate(self, group: Group, queue: Queue, rules: Rules) -> Finding | str | None:
        """Any rejection is final, but the first tier that permits ends the vote."""
        if "enqueue" not in self.config.actions:
            return None
        for tier in self.config.tiers:
            voters = {plugin.name: plugin for plugin in tier if plugin.does("enableJobEnqueued")}
            for name, amount in group.min_resources.items():
                if "capacity" in voters and self.limits.is_tree and name in self._total:
                    used = sum(amounts.get(name, 0) for amounts in rules.allocated.values())
                    if used + amount > self._total[name]:
                        return f"with a hierarchy, capacity enqueues no gang that takes the root queue past all {name}"
                if "overcommit" in voters and name in self._total:
                    enqueued = (g.min_resources for g in self.groups if g.phase == "Inqueue" and g is not group)
                    used = sum(amounts.get(name, 0) for amounts in (*rules.allocated.values(), *enqueued))
                    factor = configuration.overcommit_factor(voters["overcommit"])
                    if used + amount > factor * self._total[name] and not rules.excess(queue, group.min_resources):
                        return configuration.overcommit_gate(self.config, group, name, factor, used, self._total[name])
            if voters.keys() & ENQUEUE_VOTERS:
                break
        return None

    def _barred(self, queue: Queue, rules: Rules, claim: dict[str, int]) -> Finding | str | None:
        excess, deserved = rules.excess(queue, claim), rules.deserved(queue)
        holes = [name for name in excess if name not in deserved]
        if holes and len(holes) == len(excess) and self._view.gpus(deserved) and self.config.plugin("capacity"):
            has = rules.allocated.get(queue.name, {})
            needs = ", ".join(f"{name}: {quantity.show(name, has.get(name, 0) + claim[name])}" for name in holes)
            message = (
                f"Queue {queue.name} deserves no {' or '.join(holes)}, which its pods ask for, so it may not reclaim"
            )
            return Finding("volcano-deserved-hole", f"Queue/{queue.name}", message, f"Add to deserved at least {needs}")
        return f"it would take queue {queue.name} past its share of {', '.join(excess)}" if excess else None

    def _reclaim(
        self, needed: Sequence[Pod], others: Sequence[Candidate], rules: Rules, room: fit.Room | None
    ) -> Forecast:
        claim, by_node = asked(needed[0]), _evictable(others, room)
        if not by_node:
            withheld = self._withheld(others, rules)
            return _blocked("no pod that it competes with is preemptable and in a reclaimable queue", *withheld)
        left, victims, offers = list(needed), [], []
        # Volcano's own order cannot be known. The nodes whose pods have run least are named first.
        for node, candidates in sorted(by_node.items(), key=lambda e: (-min(c.pod.bound_at for c in e[1]), e[0])):
            if left and (not room or room.suitable(left[0].placement)(node)):
                offers.append((offer := rules.offer(claim, candidates), candidates))
                victims += self._take(left, offer.victims, room, node)
        if not left:
            bypassed = configuration.bypassed(self.config, next(o for o, _ in offers if o.victims).deciders)
            return Forecast("reclaims", _names(victims), (), bypassed, tuple(victims))
        causes = [cause for offer, candidates in offers for cause in self._refusals(offer, candidates, rules)]
        return _blocked(*causes) if causes else Forecast("blocked", reasons=(NO_ROOM,), lacks_room=True)

    def _withheld(self, candidates: Sequence[Candidate], rules: Rules) -> Iterator[Finding]:
        for name, queue in {candidate.queue.name: candidate.queue for candidate in candidates}.items():
            has, deserved = self._view.gpus(rules.allocated.get(name, {})), rules.deserved(queue)
            if not queue.reclaimable and any(amount > deserved.get(gpu, 0) for gpu, amount in has.items()):
                message = f"Queue {name} has more GPUs than it deserves, and is not reclaimable"
                yield Finding("volcano-not-reclaimable", f"Queue/{name}", message, "Set reclaimable: true")

    def _take(self, left: list[Pod], offered: list[Candidate], room: fit.Room | None, node: str) -> list[Candidate]:
        """Takes from `left` the pods for which these victims make room on the node. Returns the victims needed."""
        free = Counter(room.nodes[node].allocatable if room else {})
        free.subtract(room.tenancy(node).used if room else {})
        needed = 0
        for count, victim in enumerate(offered, 1):
            free.update(victim.pod.requests)
            # With no nodes to go by, only GPUs are taken to be scarce.
            while left and fit.slots(
                asks := asked(left[0]) if room else self._view.gpus(asked(left[0])) or asked(left[0]), free, {}
            ):
                free.subtract(asks)
                needed, left[:] = count, left[1:]
        return offered[:needed]

    def _refusals(self, offer: Offer, candidates: Sequence[Candidate], rules: Rules) -> Iterator[Finding | str]:
        pod, group, queue = candidates[0]
        if not offer.deciders:
            yield "no plugin of the scheduler offers victims for reclaim"
        for name in offer.refusers:
            if name == "gang":
                yield from configuration.gang_veto(self.config, group)
            elif name == "capacity" and self._view.gpus(pod.requests).keys() - rules.deserved(queue).keys():
                gpu, old = next(iter(self._view.gpus(pod.requests))), self.version < (1, 12, 3)
                message = (
                    f"Queue {queue.name} has no {gpu} in deserved, so capacity never finds it over its share of them"
                )
                fix = (
                    f"Set {gpu}: 0 in its deserved"
                    if self.version < (1, 14, 0)
                    else "Add its GPU share to deserved, or lower the rest"
                )
                fix = "Make its pods ask for some cpu; this version discards an explicit 0" if old else fix
                yield Finding("volcano-victim-deserved-hole", f"Queue/{queue.name}", message, fix)
            else:
                yield f"the {name} plugin protects {group.workload.ref} in queue {queue.name}"


def _as_walked(
    least: Forecast, group: Group, pods: Sequence[Pod], others: Sequence[Candidate], rules: Rules, room: fit.Room
) -> Forecast:
    """`least` is the verdict if idle nodes were used first. Volcano skips them, so it takes more victims or none."""
    placed, victims = walk(pods, _evictable(others, room), rules, room)
    if placed == len(pods):
        return dataclasses.replace(least, victims=_names(victims), evicted=tuple(victims))
    message = (
        f"reclaim puts no pod on a node that has none to evict, so it is expected to find room for only {placed} "
        f"of the {len(pods)} pods of {group.workload.ref} and to evict no one"
    )
    fix = f"While the gang waits, stop {listed(least.victims)}: it is then expected to fit without reclaim"
    if rules.version >= (1, 15, 0):
        fix += ". For good, put the action gangreclaim in place of reclaim and preempt: it counts idle nodes"
    blocked = _blocked(Finding("volcano-idle-ignored", f"PodGroup/{group.workload.ref}", message, fix))
    return dataclasses.replace(blocked, evicted=least.evicted)


def _evictable(candidates: Iterable[Candidate], room: fit.Room | None) -> dict[str, list[Candidate]]:
    by_node = dict[str, list[Candidate]]()
    for candidate in candidates:
        if candidate.queue.reclaimable and not candidate.pod.not_preemptable:
            by_node.setdefault(candidate.pod.node if room else ANYWHERE, []).append(candidate)
    return by_node


def _names(victims: Iterable[Candidate]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(str(victim.group.workload.ref) for victim in victims))


def _seat(room: fit.Room, uid: str, pods: Iterable[Pod], lost_node: str | None) -> list[Pod]:
    """Returns the pods that do not fit. Like pods are seated together, which takes one pass over the nodes."""
    left, nodes = [], room.nodes.keys() - {lost_node}
    for _, run in itertools.groupby(pods, key=lambda pod: (pod.requests, pod.placement)):
        alike = list(run)
        left += alike[len(alike) - room.seat(uid, _shape(alike[0], len(alike)), nodes) :]
    return left


def _fit_however_spread(view: ClusterView, room: fit.Room, waiting: dict[str, list[Pod]]) -> bool:
    """Volcano may put each small pod on a node of its own, where it then takes the place of a large one."""

    def size(pod: Pod) -> int:
        return sum(view.gpus(pod.requests).values())

    every = [pod for pods in waiting.values() for pod in pods if size(pod)]
    for large in {size(pod): pod for pod in every}.values():
        others = [pod for pod in every if size(pod) != size(large)]
        places = len(every) - len(others) + sum(-(-size(pod) // size(large)) for pod in others)
        if others and room.fork().seat("any", _shape(large, places), room.nodes.keys()):
            return False
    return not any(_seat(room, uid, pods, None) for uid, pods in waiting.items())


def _shape(pod: Pod, count: int = 1) -> fit.Shape:
    return fit.Shape(count, pod.requests, pod.placement)


class Turns:
    def __init__(self, view: ClusterView, volcano: Volcano, room: fit.Room) -> None:
        self._view, self._volcano, self._room = view, volcano, room
        self.forecaster = Forecaster(view, volcano, room.fork())
        self.forecasts: dict[str, Forecast] = {}
        """By UID, for the gangs that have had their turn."""

    @functools.cached_property
    def _alone(self) -> Forecaster:
        return Forecaster(self._view, self._volcano, self._room)

    def judge(self, workload: Workload, lost_node: str | None) -> Forecast:
        group = self._volcano.groups[workload.uid]
        forecast = self.forecaster.judge(group, lost_node)
        served = [uid for uid, other in self.forecasts.items() if other.outcome != "blocked" and uid != workload.uid]
        if forecast.outcome != "blocked" or not served or self._alone.judge(group, lost_node).outcome == "blocked":
            return forecast
        # Nothing is wrong with its set-up, so the findings would mislead.
        ahead = listed(str(self._volcano.groups[uid].workload.ref) for uid in served)
        reason = f"the room is expected to go to {ahead} first"
        return dataclasses.replace(
            forecast, reasons=(NO_ROOM, reason) if forecast.lacks_room else (reason,), findings=()
        )

    def take(self, workload: Workload, forecast: Forecast, stopped: Iterable[Pod], lost_node: str | None) -> None:
        self.forecasts[workload.uid] = forecast
        self.forecaster.book(self._volcano.groups[workload.uid], forecast, {pod.uid for pod in stopped}, lost_node)

    def resume(self, workload: Workload, old: Collection[Pod], lost_node: str | None) -> None:
        """The turn of a gang whose restart began in an earlier plan."""
        self.forecaster.fill_up(self._volcano.groups[workload.uid])
        forecast = self.forecaster.judge_without(workload.uid, old) if old and not lost_node else None
        self.take(workload, forecast or self.judge(workload, lost_node), old, lost_node)
