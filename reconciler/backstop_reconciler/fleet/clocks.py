"""An agent stamps faults and holders by its node's clock. This turns those stamps into the cluster's time."""

from collections.abc import Iterable

from backstop_core.faults import CLOCK_SLACK, Fault
from backstop_reconciler.model.kubernetes import Node
from backstop_reconciler.model.stored import State


def stated(node: Node) -> float:
    """By how many seconds its agent has found its clock to be ahead. An agent of an older release does not say."""
    return node.record.clock_ahead if node.record else 0


def began(node: Node, fault: Fault, state: State, now: float) -> float:
    """Whatever its stamp says, a fault began no later than we first saw it."""
    stamp, seen = fault.since - stated(node), state.first_seen.get(_key(node, fault), now)
    return seen if stamp > seen + CLOCK_SLACK else stamp


def first_seen(nodes: Iterable[Node], state: State, now: float) -> dict[str, float]:
    """What to remember for `began`: only the faults that were stamped in the future."""
    grave = ((node, f) for node in nodes for f in node.faults if f.wants_fence or f.needs_grant or f.kills)
    times = ((node, fault, began(node, fault, state, now)) for node, fault in grave)
    return {_key(node, fault): round(at, 3) for node, fault, at in times if at < fault.since - stated(node)}


def _key(node: Node, fault: Fault) -> str:
    return f"{node.name}/{fault.id}"
