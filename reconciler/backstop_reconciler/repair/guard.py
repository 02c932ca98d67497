"""Every reason not to reset or reboot a node.

The guard is asked before a repair is requested, and again in each plan until the agent or the remediator has begun.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from backstop_core.faults import Attempt
from backstop_core.settings import Settings
from backstop_core.text import listed
from backstop_reconciler.repair.needs import Need
from backstop_reconciler.repair.verification import Verdict


@dataclass(frozen=True, slots=True)
class Facts:
    """What the state machine of a repair and its guard are told of one node."""

    name: str = ""
    need: Need | None = None
    """The least repair for the faults that show no sign of one."""
    forbidden: str = ""
    """What on the Node itself rules out a reset or a reboot."""
    faulty: bool = False
    """A fault has not ended yet, repaired or not."""
    unreadable: bool = False
    """The agent's record cannot be read whole, or is from another boot, so it does not say that the node is well."""
    ends_at: float = 0
    """When the last of the repaired faults ends, if its device stays well."""
    boot_id: str = ""
    attempt: Attempt | None = None
    may_repair: bool = False
    enforced: bool = True
    fenced: bool = True
    offers_all: bool = True
    """The node is Ready, and its device plugin offers every GPU."""
    halted: str = ""
    """Why no repair may start, because of other nodes' faults or of work on this one."""
    has_turn: bool = True
    in_the_way: Callable[[str, tuple[str, ...]], list[str]] = lambda action, gpus: []
    """Names the pods that an action on these GPUs would take down."""
    passed_over: tuple[str, ...] = ()
    has_clients: bool = False
    """The GPU Operator's pods have yet to let go of the GPUs."""
    cloud: str = ""
    can_move: Callable[[str, tuple[str, ...]], bool] = lambda action, gpus: True
    """Whether all those pods belong to jobs in a queue."""
    verifies: bool = False
    verdict: Verdict | None = None
    """Set once its Job has ended."""


class Objection(NamedTuple):
    why: str
    needs_person: bool = False
    """Waiting will not end it."""
    yields_to_drain: bool = False
    """The objection would end if the jobs on the node were moved."""


def objection(action: str, gpus: tuple[str, ...], facts: Facts, settings: Settings) -> Objection | None:
    if why := facts.forbidden or _lacks_leave(action, facts, settings):
        return Objection(why, needs_person=True)
    if facts.halted:
        return Objection(facts.halted)
    if pods := facts.in_the_way(action, gpus):
        return Objection(f"Its {action} waits for {listed(pods)} to leave", yields_to_drain=True)
    if not facts.fenced:
        return Objection(f"Its {action} waits for the agent to fence the node")
    if not facts.has_turn:
        return Objection(f"Its {action} waits for another node's repair (repair.maxAtOnce)")
    return None


def _lacks_leave(action: str, facts: Facts, settings: Settings) -> str:
    if not facts.enforced:
        return f"It needs a {action}, and is in observe mode"
    if settings.repair.mode == "advise":
        return f"It needs a {action}, and repair.mode is advise"
    if settings.repair.mode == "auto" and not facts.may_repair:
        return f"It needs a {action}, but its agent was not installed with agent.allowRepair"
    return ""
