"""Nodes by name, and by the answers to questions about them, so that a plan need not pass over every node."""

import itertools
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar, TypeVarTuple

from backstop_reconciler.model.kubernetes import Node

MAX_QUESTIONS = 64
"""Beyond this, the one that was asked first is forgotten. Only a change of flavors or resources brings new ones."""

K = TypeVar("K", bound=Hashable)
Arguments = TypeVarTuple("Arguments")
Question = tuple[Callable[..., Any], tuple[Any, ...]]
Answers = Mapping[Any, frozenset[str]]
Labelling = tuple[tuple[str, str], ...]


class NodeIndex(Collection[Node]):
    """An index never changes, so two threads can share it. `after` makes the index of the next snapshot.

    A question is a function of a node and of hashable arguments. It is put to every node once, and from then on only
    to nodes that change. So it must be pure, and the same object each time: a lambda or a closure would save nothing.
    """

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self._given: Sequence[Node] = tuple(nodes)
        self.by_name = {node.name: node for node in self._given}
        self._answers: dict[Question, Answers] = {}

    def __len__(self) -> int:
        return len(self.by_name)

    def __iter__(self) -> Iterator[Node]:
        return iter(self.by_name.values())

    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and self.by_name.get(node.name) == node

    @staticmethod
    def of(nodes: Iterable[Node]) -> "NodeIndex":
        return nodes if isinstance(nodes, NodeIndex) else NodeIndex(nodes)

    def grouped(
        self, ask: Callable[[Node, *Arguments], K | Literal[False]], *arguments: *Arguments
    ) -> Mapping[K, frozenset[str]]:
        """The names of the nodes that give each answer. Those that answer False are left out."""
        if (found := self._answers.get(question := (ask, arguments))) is None:
            groups = _group(question, self)
            found = self._answers[question] = {answer: frozenset(names) for answer, names in groups.items()}
        return found

    def where(self, test: Callable[[Node, *Arguments], bool], *arguments: *Arguments) -> list[Node]:
        """The nodes that pass the test, in the order of their names."""
        return self.named(self.grouped(test, *arguments).get(True, ()))

    def named(self, names: Iterable[str]) -> list[Node]:
        """The named nodes that exist, each once, in the order of their names."""
        return [self.by_name[name] for name in sorted(set(names)) if name in self.by_name]

    def without(self, names: Iterable[str]) -> "NodeIndex":
        rest = NodeIndex()
        rest.by_name = self.by_name.copy()
        for name in names:
            rest.by_name.pop(name, None)
        return rest

    def after(self, nodes: Sequence[Node]) -> "NodeIndex":
        """The index of these nodes. It is quick to make if most of them are the very objects that this one has."""
        if len(nodes) == len(self._given) == len(self) and all(map(operator.is_, nodes, self._given)):
            return self
        moved = [pair for pair in itertools.zip_longest(self._given, nodes) if pair[0] is not pair[1]]
        now = {new.name: new for _, new in moved if new}
        gone = {old.name for old, _ in moved if old} - now.keys()
        later = self.without(gone)
        later._given = tuple(nodes)
        later.by_name |= now
        # While a Node is deleted and made again, a watch can show two of one name.
        if len(self._given) != len(self) or len(later._given) != len(later):
            return NodeIndex(nodes)
        changed = [name for name in (*gone, *now) if self.by_name.get(name) is not now.get(name)]
        left, came = self.named(changed), later.named(changed)
        for question, answers in list(self._answers.items())[-MAX_QUESTIONS:]:
            later._answers[question] = _revised(answers, _group(question, left), _group(question, came))
        return later


def _group(question: Question, nodes: Iterable[Node]) -> dict[Any, list[str]]:
    (ask, arguments), found = question, dict[Any, list[str]]()
    for node in nodes:
        if (answer := ask(node, *arguments)) is not False:
            found.setdefault(answer, []).append(node.name)
    return found


def _revised(answers: Answers, left: Mapping[Any, list[str]], came: Mapping[Any, list[str]]) -> Answers:
    revised = dict(answers)
    for answer in left.keys() | came.keys():
        # Most changes to a node leave its answer as it was, and a group may have thousands of names.
        if (old := left.get(answer, [])) != (new := came.get(answer, [])):
            revised[answer] = answers.get(answer, frozenset()).difference(old).union(new)
            if not revised[answer]:
                del revised[answer]
    return revised


def labelling(node: Node, keys: tuple[str, ...]) -> Labelling:
    """The node's labels that have one of these keys."""
    return tuple([(key, node.labels[key]) for key in keys if key in node.labels])


def has_faults(node: Node) -> bool:
    return bool(node.faults)


def has_spinning_gpu(node: Node) -> bool:
    return bool(node.record and any(gpu.state == "spins" for gpu in node.record.activity.values()))


def is_fenced(node: Node) -> bool:
    return node.fenced


def is_closed(node: Node) -> bool:
    """Kubernetes itself puts no new pod on it."""
    return node.cordoned or not node.ready
