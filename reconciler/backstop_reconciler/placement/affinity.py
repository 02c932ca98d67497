"""Pod affinity, anti-affinity and spread constraints: where the pods already on nodes let one more pod go."""

from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from backstop_reconciler.model.index import NOBODY, Index
from backstop_reconciler.model.kubernetes import Node, Peers, Placement, Pod, Skew
from backstop_reconciler.placement import matching
from backstop_reconciler.placement.shapes import Shape

LEAVING = "leaving"
"""Stands for the tenant of pods that are terminating, or whose Workload has no quota."""

Kind = Literal["near", "apart", "repelled", "skew"]
Where = Mapping[str, Mapping[str, int]]
"""Pods by tenant and node."""
Offer = tuple[int, str]
"""A node, with its rank among those that are tried."""


class Question(NamedTuple):
    kind: Kind
    terms: tuple[Peers, ...]
    """A pod counts if all of them pick it. For "repelled", it counts if it has the one term in its anti-affinity."""


class Census:
    """Answers about the pods in the index and about all nodes, fenced ones too. Each is worked out once."""

    def __init__(self, index: Index, fleet: Iterable[Node]) -> None:
        self._index, self._around, self._fleet = index, index.surroundings, fleet
        self.anti_affinity_terms = self._around.anti_affinity_terms()
        self._where: dict[Question, Where] = {}
        self._domains: dict[object, dict[str, str]] = {}
        self._members: dict[str, dict[str, list[str]]] = {}
        self._repelling: dict[object, list[Peers]] = {}

    def picks(self, terms: Iterable[Peers], who: Shape | Pod) -> bool:
        return all(matching.picks(term, who.namespace, who.labels, self._around.namespaces) for term in terms)

    def repelling(self, shape: Shape) -> list[Peers]:
        """The terms of anti-affinity in the index that pick it."""
        if (key := (shape.namespace, shape.labels)) not in self._repelling:
            self._repelling[key] = [term for term in self.anti_affinity_terms if self.picks([term], shape)]
        return self._repelling[key]

    def counts(self, question: Question, shape: Shape) -> bool:
        if question.kind == "repelled":
            return question.terms[0] in apart(shape)
        # The scheduler counts no pod for a spread constraint with an empty selector.
        return self.picks(question.terms, shape) and bool(question.kind != "skew" or question.terms[0].selector)

    def where(self, question: Question) -> Where:
        if question not in self._where:
            found: dict[str, Counter[str]] = {}
            for pod in self._pods(question):
                tenant = self._index.workload_of.get(pod.uid, NOBODY)
                if not (pod.placed and (tenant == NOBODY or self._index.workloads[tenant].has_quota)):
                    tenant = LEAVING
                found.setdefault(tenant, Counter())[pod.node] += 1
            self._where[question] = found
        return self._where[question]

    def _pods(self, question: Question) -> Iterable[Pod]:
        kind, terms = question
        if kind == "repelled":
            return self._around.repelling[terms[0]]
        if kind == "skew" and not terms[0].selector:
            return ()
        pods = self._around.candidates(rule for term in terms for rule in term.selector or ())
        return (pod for pod in pods if self.picks(terms, pod))

    def domains(self, key: str) -> Mapping[str, str]:
        """The domain of each node that has this label."""
        if key not in self._domains:
            self._domains[key] = {node.name: node.labels[key] for node in self._fleet if key in node.labels}
        return self._domains[key]

    def members(self, key: str) -> Mapping[str, Sequence[str]]:
        """Nodes by domain."""
        if key not in self._members:
            self._members[key] = self.by_domain(key, sorted(self.domains(key)))
        return self._members[key]

    def by_domain(self, key: str, nodes: Iterable[str]) -> dict[str, list[str]]:
        """Groups these nodes by their value of the label, and leaves out those that lack it."""
        members, domains = dict[str, list[str]](), self.domains(key)
        for node in filter(domains.__contains__, nodes):
            members.setdefault(domains[node], []).append(node)
        return members

    def spread_over(self, skew: Skew, placement: Placement) -> Mapping[str, str]:
        """The domain of each node that counts for this constraint."""
        keys = tuple(other.peers.key for other in placement.rules.skews)
        selectors = skew.minds_affinity and (placement.required, placement.any_of)
        if (key := (skew.peers.key, keys, selectors, skew.minds_taints and placement.tolerations)) not in self._domains:
            self._domains[key] = {
                node.name: node.labels[skew.peers.key]
                for node in self._fleet
                if all(key in node.labels for key in keys)
                and (not skew.minds_affinity or matching.selects(placement, node))
                and (not skew.minds_taints or matching.bears(placement, node))
            }
        return self._domains[key]


def near(shape: Shape) -> tuple[Peers, ...]:
    return tuple(term.of(shape.namespace, shape.labels) for term in shape.placement.rules.near)


def apart(shape: Shape) -> tuple[Peers, ...]:
    return tuple(term.of(shape.namespace, shape.labels) for term in shape.placement.rules.apart)


class Tally:
    """The pods that one rule counts, by domain."""

    def __init__(self, domains: Mapping[str, str], where: Where, adds: bool) -> None:
        self.domains, self.where, self.adds = domains, where, adds
        """`adds` says whether the pod to be placed counts too."""
        self.counts: dict[str, int] = {}
        for nodes in where.values():
            for node, count in nodes.items():
                if (domain := domains.get(node)) is not None:
                    self.counts[domain] = self.counts.get(domain, 0) + count

    def at(self, node: str, without: Collection[str] = ()) -> int:
        domain = self.domains.get(node)
        if domain is None or not (count := self.counts.get(domain, 0)):
            return 0
        gone = (entry for tenant in without for entry in self.where.get(tenant, {}).items())
        return count - sum(pods for other, pods in gone if self.domains.get(other) == domain)

    def add(self, node: str) -> None:
        if self.adds and (domain := self.domains.get(node)) is not None:
            self.counts[domain] = self.counts.get(domain, 0) + 1


class Spreading(Tally):
    def __init__(self, domains: Mapping[str, str], where: Where, adds: bool, skew: Skew, picked: bool) -> None:
        super().__init__(domains, where, adds)
        self._size, self._skew, self._slack = len(set(domains.values())), skew, skew.most - picked
        self._level()

    def _level(self) -> None:
        empty = self._size - len(self.counts)
        self._least = 0 if empty else min(self.counts.values(), default=0)
        self._lowest = empty or list(self.counts.values()).count(self._least)
        """How many domains have the least."""

    def spare(self, node: str, without: Collection[str] = ()) -> int:
        """By how many pods its domain could be fuller and still take one. Below 0, it takes none."""
        return (self._least if self._size >= self._skew.min_domains else 0) + self._slack - self.at(node, without)

    def add(self, node: str) -> None:
        if self.adds and self.at(node) == self._least:
            self._lowest -= 1
        super().add(node)
        if not self._lowest:
            self._level()


class Gate:
    """The rules between pods that bear on one shape. `where` gives the pods that count for a question."""

    def __init__(
        self, census: Census, shape: Shape, repelling: Iterable[Peers], where: Callable[[Question], Where]
    ) -> None:
        self._census, self._terms = census, near(shape)
        self._near, self._apart, self._skews = list[Tally](), list[Tally](), list[Spreading]()
        self._held: dict[tuple[int, str], deque[Offer]] = {}
        if self._terms:
            found, adds = where(Question("near", self._terms)), census.picks(self._terms, shape)
            self._near = [Tally(census.domains(term.key), found, adds) for term in self._terms]
        asked = [Question("apart", (term,)) for term in apart(shape)]
        for question in asked + [Question("repelled", (term,)) for term in repelling]:
            domains = census.domains(question.terms[0].key)
            self._apart.append(Tally(domains, where(question), census.counts(question, shape)))
        for skew in shape.placement.rules.skews:
            question = Question("skew", (skew.peers.of(shape.namespace, shape.labels),))
            domains, picked = census.spread_over(skew, shape.placement), census.picks(question.terms, shape)
            self._skews.append(Spreading(domains, where(question), census.counts(question, shape), skew, picked))

    @property
    def is_anchored(self) -> bool:
        """A pod that its affinity asks for is on a node."""
        return any(tally.counts for tally in self._near)

    @property
    def spreads(self) -> bool:
        """Whether one pod's landing can open other nodes."""
        return bool(self._skews)

    def counts_any(self, tenants: Collection[str]) -> bool:
        return any(not tally.where.keys().isdisjoint(tenants) for tally in (*self._near, *self._apart, *self._skews))

    def reach(self) -> Collection[str] | None:
        """The only nodes that its affinity leaves, if it has settled on some."""
        if not self.is_anchored:
            return None
        members = self._census.members(self._terms[0].key)
        return [node for domain in self._near[0].counts for node in members[domain]]

    def _attracts(self, node: str, without: Collection[str]) -> bool:
        if not all(node in tally.domains for tally in self._near):
            return False
        # The first of several pods that ask for each other may go anywhere.
        first = all(t.adds and (not t.counts or (without and t.where.keys() <= set(without))) for t in self._near)
        return first or all(tally.at(node, without) for tally in self._near)

    def limit(self, node: str, most: int, without: Collection[str] = ()) -> int:
        """How many of `most` pods the node may take, with none going elsewhere."""
        if self._near and not self._attracts(node, without):
            return 0
        for tally in self._apart:
            if tally.at(node, without):
                return 0
            most = min(most, 1) if tally.adds and node in tally.domains else most
        for skew in self._skews:
            if node not in skew.domains or (spare := skew.spare(node, without)) < 0:
                return 0
            most = min(most, spare + 1) if skew.adds else most
        return most

    def in_the_way(self, node: str) -> set[str]:
        """The tenants whose pods, on this node or others of its domain, keep the shape off it."""
        tallies = [*(t for t in self._apart if t.at(node)), *(s for s in self._skews if s.spare(node) < 0)]
        return {
            tenant
            for tally in tallies
            for tenant, nodes in tally.where.items()
            if tally.domains.get(node) in map(tally.domains.get, nodes)
        }

    def take(self, offer: Offer) -> bool:
        """Counts one pod on the node, if it may go there. One that must wait for other domains is held back."""
        node = offer[1]
        if self.limit(node, 1):
            for tally in (*self._near, *self._apart, *self._skews):
                tally.add(node)
            return True
        for number, skew in enumerate(self._skews):
            if node in skew.domains and skew.spare(node) < 0:
                self._held.setdefault((number, skew.domains[node]), deque()).append(offer)
                break
        return False

    def reopened(self) -> Iterator[Offer]:
        """Yields a node that was held back from each domain that the others have caught up with."""
        for (number, _), offers in self._held.items():
            if offers and self._skews[number].spare(offers[0][1]) >= 0:
                yield offers.popleft()
