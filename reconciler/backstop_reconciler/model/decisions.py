"""What a plan has decided for each affected job. Events, metrics, `status` and the history all derive from that."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal, NamedTuple

from backstop_core.notices import Notice, Ref
from backstop_core.text import counted, listed
from backstop_reconciler.model.kubernetes import Pod
from backstop_reconciler.model.queueing import FlavorResource, Usage, Workload
from backstop_reconciler.model.stored import Reason

NO_OTHER_BORROWERS = "no other borrowers of that priority or lower will do"


@dataclass(frozen=True, slots=True)
class Forecast:
    """What Kueue would do with a pending Workload."""

    outcome: Literal["fits", "reclaims", "blocked"]
    victims: tuple[Workload, ...] = ()
    flavors: tuple[Mapping[str, str], ...] = ()
    """For each pod set, by resource."""
    usage: Usage = field(default_factory=dict)
    reasons: tuple[str, ...] = ()


class Way(Enum):
    KUEUE = "Kueue admits it, preempting if it must, and the gang then fits"
    PARK = "we park borrowers first"
    WAIT_IN_QUEUE = "nothing fits, and it can wait in the queue without harm"
    STAY_INACTIVE = "nothing fits, and in the queue it would make Kueue preempt in vain"


@dataclass(frozen=True, slots=True)
class Route:
    way: Way
    forecast: Forecast
    """Its victims are those that Kueue would preempt, or with PARK the borrowers to park."""
    why: str = ""
    waits_its_turn: bool = False
    """It stays inactive for now, or keeps its broken pods, so that it cannot take room that is meant for another."""
    reserved: Usage = field(default_factory=dict)
    """Of a guaranteed job that waits or yields: the quota that is kept for it meanwhile."""
    may_get_room: bool = False
    """It must wait, but only for other jobs to leave."""
    parks_early: bool = False
    """Its borrowers may be parked although it yields."""
    eviction_is_futile: bool = False
    """No eviction can help it, since a volume ties it to nodes that are out of service or its queue is closed to it."""
    replaces: int = 0
    """If the job keeps its quota: for how many new pods it needs room."""
    last_resort: Mapping[str, str] = field(default_factory=dict)
    """By UID, the victims that do not survive their eviction or have a disruption budget against it, and why."""
    flavor_change: str = ""
    """In words, if the job is expected to come back on other flavors than it had."""
    blocked_by_label: bool = False
    """Parking borrowers would make room, but the ignore label exempts some of them."""
    needs_topology: bool = False
    """Parking borrowers would make room, but its pod affinity leaves it to chance whether its pods go there."""

    @property
    def has_room(self) -> bool:
        return self.way in (Way.KUEUE, Way.PARK)

    @property
    def gets_quota(self) -> bool:
        """Kueue may admit a job whose pods do not all fit."""
        return self.has_room or (self.way == Way.WAIT_IN_QUEUE and self.forecast.outcome == "fits")

    @property
    def quota_is_reserved(self) -> bool:
        """Whether its quota is set aside now."""
        return self.has_room and (bool(self.reserved) or not self.waits_its_turn)

    @property
    def parks_now(self) -> bool:
        return self.way == Way.PARK and (self.parks_early or not self.waits_its_turn)

    @property
    def preempted(self) -> tuple[Workload, ...]:
        """The jobs that Kueue is expected to preempt."""
        return self.forecast.victims if self.way == Way.KUEUE else ()


def intent(route: Route) -> str:
    """The route in words, for Events and commands."""
    parts = [_way_in_words(route), route.flavor_change]
    if harmed := [str(victim.ref) for victim in route.forecast.victims if victim.uid in route.last_resort]:
        parts.append(f"{listed(harmed)} must go as a last resort, since {NO_OTHER_BORROWERS}")
    return "; ".join(filter(None, parts))


def flavor_change(before: Iterable[FlavorResource], after: Iterable[FlavorResource]) -> str:
    """Such as "from flavor h100 to flavor a100". Nothing if they are the same, or if either is not known."""
    old, new = (sorted({flavor_resource.flavor for flavor_resource in usage}) for usage in (before, after))
    return f"from flavor {listed(old)} to flavor {listed(new)}" if old and new and old != new else ""


def _way_in_words(route: Route) -> str:
    victims = route.forecast.victims
    named = listed(str(victim.ref) for victim in victims)
    if route.way == Way.PARK:
        return f"{route.why}, so room is made by parking {counted(len(victims), 'borrower')} ({named})"
    if route.way == Way.KUEUE:
        fits = "its new pods are" if route.replaces > 1 else "its new pod is" if route.replaces else "it is"
        forecast = (
            f"Kueue is expected to preempt {named} for it" if victims else f"{fits} expected to fit as things are"
        )
        return f"{forecast}, although {route.why}" if route.why else forecast
    return f"it must wait, since {route.why}"


@dataclass(frozen=True, slots=True)
class Pool:
    """One GPU resource on the nodes that some flavors share."""

    resource: str
    flavors: tuple[str, ...]
    quota: int
    usable: int
    lost: Mapping[str, int]
    """By node."""

    def covers(self, quota: FlavorResource) -> bool:
        return quota.flavor in self.flavors and quota.resource == self.resource

    def __str__(self) -> str:
        nodes, lost = listed(self.lost), sum(self.lost.values())
        return f"{self.usable} {self.resource} are usable for a quota of {self.quota}, with {lost} lost on {nodes}"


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
    """The reason of the job's Event. docs/reference/recovery.md lists them."""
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
    """False for a healthy job that is only in the way of a repair or of maintenance, until it is stopped."""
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


class Stall(NamedTuple):
    """A gang whose pods run, and whose GPUs have stopped working."""

    workload: Workload
    queue: str
    pods: tuple[Pod, ...]
    gpus: int
    since: float
    """When one of its GPUs last worked."""
    odd: Pod | None
    """The one pod with an idle GPU among pods that spin. It has most likely never entered their collective."""
    cause: str

    @property
    def node(self) -> str:
        return (self.odd or self.pods[0]).node


class OnDegraded(NamedTuple):
    """A job that runs on a degraded GPU."""

    workload: Workload
    queue: str
    node: str
    reason: str
