"""Which pods Volcano's plugins offer to a claimant, by the rules of its tiers, and which of them `reclaim` takes."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from backstop_core.quantity import Amounts
from backstop_reconciler.model.kubernetes import Pod
from backstop_reconciler.placement import fit
from backstop_reconciler.schedulers.volcano.model import Config, Group, Queue, Version

FILTERS = ("gang", "conformance", "capacity", "proportion")
"""The plugins that we model. Others are taken to withhold nothing."""


class Candidate(NamedTuple):
    pod: Pod
    group: Group
    queue: Queue


class Offer(NamedTuple):
    victims: list[Candidate]
    deciders: tuple[str, ...]
    """The filters of the tier that had the last word."""
    refusers: tuple[str, ...] = ()
    """The deciders that offered nothing."""


@dataclasses.dataclass(frozen=True)
class Rules:
    config: Config
    version: Version
    allocated: Mapping[str, Amounts]
    """By queue."""
    running: Mapping[str, int]
    """Pods by group's UID."""
    shares: Mapping[str, Amounts]
    """What the proportion plugin gives each queue."""

    def tiers(self) -> list[tuple[str, ...]]:
        """The filters of each tier, which may be none."""
        return [
            tuple(p.name for p in tier if p.name in FILTERS and p.does("enableReclaimable"))
            for tier in self.config.tiers
        ]

    def offer(self, claim: Amounts, candidates: Sequence[Candidate]) -> Offer:
        """The first tier that offers anything decides. A filter that offers nothing ends only its own tier."""
        last = Offer([], ())
        for tier in filter(None, self.tiers()):
            offers = {name: self._filter(name, claim, candidates) for name in tier}
            kept: set[int] = set()
            for offered in offers.values():
                # An empty intersection is forgotten when another filter follows.
                kept = (kept & offered) if kept else offered
                if not offered:
                    break
            if kept:
                return Offer([candidates[at] for at in sorted(kept)], tier)
            last = Offer([], tier, tuple(name for name, offered in offers.items() if not offered))
        return last

    def _filter(self, name: str, claim: Amounts, candidates: Sequence[Candidate]) -> set[int]:
        if name == "conformance":
            return {at for at, candidate in enumerate(candidates) if not candidate.pod.critical}
        offered, gone = set(), Counter[str]()
        left = {c.queue.name: Counter(self.allocated.get(c.queue.name, {})) for c in candidates}
        for at, (pod, group, queue) in enumerate(candidates):
            if name == "gang":
                takes = self.running.get(group.workload.uid, 0) - gone[group.workload.uid] > group.min_member
            elif name == "proportion":
                takes = any(left[queue.name][k] > n for k, n in self.shares.get(queue.name, {}).items())
            else:
                takes = self._over_deserved(queue, left[queue.name], asked(pod), claim)
            if takes:
                offered.add(at)
                gone[group.workload.uid] += 1
                left[queue.name].subtract(pod.requests)
        return offered

    def deserved(self, queue: Queue) -> dict[str, int]:
        stated = {k: n for k, n in queue.deserved.items() if n or self.version >= (1, 12, 3)}
        capped = {name: min(amount, queue.capability.get(name, amount)) for name, amount in stated.items()}
        return capped | {name: max(amount, capped.get(name, 0)) for name, amount in queue.guarantee.items()}

    def _over_deserved(self, queue: Queue, allocated: Counter[str], pod: Amounts, claim: Amounts) -> bool:
        deserved = self.deserved(queue)
        if any(allocated[name] - pod.get(name, 0) < amount for name, amount in queue.guarantee.items()):
            return False
        if self.version < (1, 14, 0):
            # A missing cpu or memory is 0, but any other missing resource is unlimited.
            return any(allocated[name] > amount for name, amount in {"cpu": 0, "memory": 0, **deserved}.items())
        owed = [name for name in pod if deserved.get(name)]
        return not pod.keys().isdisjoint(claim) and (not owed or any(allocated[name] > deserved[name] for name in owed))

    def excess(self, queue: Queue, claim: Amounts) -> list[str]:
        """The resources for which its plugins bar a queue from reclaiming this much."""

        def over(limits: Amounts, among: Callable[[str], bool] = lambda name: True) -> list[str]:
            allocated = self.allocated.get(queue.name, {})
            return [k for k, n in claim.items() if among(k) and allocated.get(k, 0) + n > limits.get(k, 0)]

        if (plugin := self.config.plugin("capacity")) and plugin.does("enablePreemptive"):
            found = over(self.deserved(queue))
            return found if self.version <= (1, 13, 0) or len(found) == len(claim) else []
        share = self.shares.get(queue.name, {})
        return over(share, share.__contains__) if self.config.plugin("proportion") else []


def asked(pod: Pod) -> dict[str, int]:
    return {name: amount for name, amount in pod.requests.items() if amount and name != "pods" and " " not in name}


def proportional(
    total: Amounts, queues: Mapping[str, Queue], demand: Mapping[str, Amounts]
) -> dict[str, dict[str, int]]:
    """Each resource by weight, no queue getting more than it asks for or may have, nor less than its guarantee."""
    shares: dict[str, dict[str, int]] = {name: {} for name in queues}
    for resource, left in total.items():
        wants = {
            n: min(w := demand.get(n, {}).get(resource, 0), q.capability.get(resource, w)) for n, q in queues.items()
        }
        weights = sum(max(queue.weight, 1) for queue in queues.values())
        for name in sorted(queues, key=lambda name: wants[name] / max(queues[name].weight, 1)):
            weight = max(queues[name].weight, 1)
            given = min(wants[name], left * weight // weights)
            left, weights = left - given, weights - weight
            shares[name][resource] = max(given, queues[name].guarantee.get(resource, 0))
    return shares


def walk(
    pods: Sequence[Pod], by_node: Mapping[str, Sequence[Candidate]], rules: Rules, room: fit.Room
) -> tuple[int, list[Candidate]]:
    """Returns how many of the pods find room, and the victims that this takes.

    From v1.14 on, `reclaim` places a gang pod by pod, all or nothing, and never on a node with no pod to evict.
    """
    allocated = {name: Counter(amounts) for name, amounts in rules.allocated.items()}
    running = Counter(rules.running)
    rules = dataclasses.replace(rules, allocated=allocated, running=running)
    placed, victims = 0, []
    for node in sorted(by_node.keys() & room.nodes.keys()):
        staying, free = list(by_node[node]), Counter(room.nodes[node].allocatable)
        free.subtract(room.tenancy(node).used)
        while staying and placed < len(pods) and room.suitable(pods[placed].placement)(node):
            asks = asked(pods[placed])
            taken = list[Candidate]()
            for victim in rules.offer(asks, staying).victims:
                # v1.14 evicts one before it looks whether the pod fits.
                if (taken or rules.version >= (1, 15, 0)) and fit.slots(asks, free, {}):
                    break
                free.update(victim.pod.requests)
                taken.append(victim)
            if not fit.slots(asks, free, {}):
                break
            free.subtract(asks)
            for victim in taken:
                staying.remove(victim)
                allocated[victim.queue.name].subtract(victim.pod.requests)
                running[victim.group.workload.uid] -= 1
            placed += 1
            victims += taken
    return placed, victims
