"""What a plan has decided for each affected job. Events, metrics, `status` and the history all derive from that."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from backstop_core.notices import Notice, Ref
from backstop_reconciler.model.routes import Route, intent
from backstop_reconciler.model.stored import Reason

Standing = Literal["recovering", "stuck", "hanging", "exempt"]
"""A job is on its way back; it has no room, or is overdue; we cannot move it; or we were told not to move it."""

STANDINGS: Mapping[str, Standing] = {
    "OptedOut": "exempt",
    "Stranded": "stuck",
    "ReclaimBlocked": "stuck",
    "PodLingers": "stuck",
    "WaitingForBudget": "recovering",
    "WaitingForKueue": "recovering",
    "WaitingItsTurn": "recovering",
}
"""By the code of an obstacle. With any other code the job is hanging."""


class Obstacle(NamedTuple):
    """Why a job is not being moved, or why its recovery cannot go on."""

    code: str
    """The reason of the job's Event. docs/recovery.md lists them."""
    why: str
    lead: str = "The job is not requeued: "
    """The words before `why` in that Event."""


class Status(NamedTuple):
    standing: Standing
    code: str
    message: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Decision:
    uid: str
    """The UID of the job's Workload, or on Volcano the key of its restart."""
    job: str
    about: tuple[Ref, ...]
    """The job's Workload or PodGroup and that one's owner, on which its Events appear."""
    queue: str
    gpus: int
    nodes: tuple[str, ...]
    reason: Reason
    cause: str
    occasion: str = ""
    """Tells this trouble of the job's from an earlier one, so that each gets its own Events."""
    is_down: bool = True
    """False for a healthy job that is only in the way of a repair, until it is stopped."""
    guaranteed: bool = True
    """True also where we cannot tell, as on Volcano."""
    progress: Status
    """How far the recovery is by its record alone."""
    route: Route | None = None
    announcement: str = ""
    """Set if this plan begins to move the job: the cause, and what is expected to happen."""
    obstacle: Obstacle | None = None

    @property
    def status(self) -> Status:
        if obstacle := self.obstacle:
            message = f"{self.cause}. {obstacle.lead}{obstacle.why}"
            return Status(STANDINGS.get(obstacle.code, "hanging"), obstacle.code, message)
        if self.route and not self.route.has_room:
            return Status("stuck", "WaitingForCapacity", f"A fault has hit it, and {intent(self.route)}")
        return self.progress

    def events(self, reason: str, message: str) -> list[Notice]:
        return [Notice(about, reason, message, self.occasion) for about in self.about]
