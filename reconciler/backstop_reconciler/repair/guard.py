"""Every reason not to reset or reboot a node.

The guard is asked before a repair is requested, and again in each plan until the agent or the remediator has begun.
"""

from typing import NamedTuple

from backstop_core.settings import Settings
from backstop_core.text import listed
from backstop_reconciler.repair.facts import Facts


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
