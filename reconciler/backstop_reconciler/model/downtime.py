"""The jobs that a loss has stopped, as a plan reports them."""

from dataclasses import dataclass
from typing import Literal

from backstop_core.notices import Ref

Standing = Literal["recovering", "stuck", "hanging", "exempt"]
"""It is on its way back; it has no room, or is overdue; we cannot move it; we were told not to move it."""


@dataclass(frozen=True, slots=True)
class DownJob:
    """A job that a loss has broken or left without a node, and that does not run whole again yet."""

    uid: str
    """Its Workload's, or on Volcano the key of its restart."""
    job: str
    about: Ref | None
    """Its Workload or PodGroup, if it has one."""
    queue: str
    gpus: int
    nodes: tuple[str, ...]
    message: str
    standing: Standing = "recovering"
    reason: str = "Recovering"
    """That of the Event which says why it does not run."""
    refusal: str = ""
    """Why it is not being moved, if it is not."""
    guaranteed: bool = True
    """True also where we cannot tell, as on Volcano."""
