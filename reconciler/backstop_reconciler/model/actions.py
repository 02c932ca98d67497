"""What a plan is made of. Each action is one write, apart from the few that it takes to make a hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from backstop_core.notices import Notice, Ref
from backstop_reconciler.model import Hold, Pod, Queue, Workload
from backstop_reconciler.model.stored import Recovery, State, Unfit

if TYPE_CHECKING:
    from backstop_reconciler.schedulers.kueue.holds.capacity import Pool
    from backstop_reconciler.schedulers.kueue.routing.routes import Route


@dataclass(frozen=True, slots=True)
class SaveState:
    state: State
    before: State


@dataclass(frozen=True, slots=True)
class AddHold:
    name: str
    hold: Hold
    queue: Queue
    why: str


@dataclass(frozen=True, slots=True)
class AdmitHold:
    """For a hold that was made but is not admitted: we died in between, or Kueue's verdict overwrote ours."""

    workload: Workload
    queue: Queue


@dataclass(frozen=True, slots=True)
class ShrinkHold:
    workload: Workload
    to: int


@dataclass(frozen=True, slots=True)
class Delete:
    """One of our holds or queues."""

    ref: Ref


@dataclass(frozen=True, slots=True)
class MarkPod:
    pod: Pod
    why: str


@dataclass(frozen=True, slots=True)
class TagPod:
    pod: Pod
    annotation: str


@dataclass(frozen=True, slots=True)
class DeletePod:
    pod: Pod


@dataclass(frozen=True, slots=True)
class Advance:
    """Writes a Workload's recovery annotation and, in the same patch, `spec.active` unless that is None."""

    workload: Workload
    recovery: Recovery
    active: bool | None = None
    notices: tuple[Notice, ...] = ()
    """Posted once the write has succeeded."""
    preempts: int = 0
    """How many Workloads Kueue is expected to preempt for it."""


@dataclass(frozen=True, slots=True)
class ActivateCheck:
    ref: Ref


@dataclass(frozen=True, slots=True)
class Answer:
    """Sets our admission checks on a Workload."""

    workload: Workload
    checks: tuple[str, ...]
    state: str
    message: str
    notices: tuple[Notice, ...] = ()


@dataclass(frozen=True, slots=True)
class SetUnfit:
    """As Advance, for the node-fit check's annotation."""

    workload: Workload
    unfit: Unfit
    active: bool | None
    notices: tuple[Notice, ...] = ()


Action = (
    SaveState
    | AddHold
    | AdmitHold
    | ShrinkHold
    | Delete
    | MarkPod
    | TagPod
    | DeletePod
    | Advance
    | ActivateCheck
    | Answer
    | SetUnfit
)
Steps = tuple[Action, ...]
"""Done in order. If one fails, the rest wait for the next plan."""


@dataclass(frozen=True, slots=True)
class Plan:
    """Within each group, the Steps are independent of each other."""

    holds: tuple[Steps, ...] = ()
    after_holds: tuple[Steps, ...] = ()
    """Only if all of `holds` succeeded."""
    steps: tuple[Steps, ...] = ()
    notices: tuple[Notice, ...] = ()
    grants: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """Fault ids by node."""
    watchful: bool = False
    """Time alone may change the plan."""
    routes: Mapping[str, "Route"] = field(default_factory=dict)
    """For those who explain: the way back of each Workload that moves, by UID."""
    pools: tuple["Pool", ...] = ()

    def joined(self, other: "Plan") -> "Plan":
        return Plan(
            self.holds + other.holds,
            self.after_holds + other.after_holds,
            self.steps + other.steps,
            self.notices + other.notices,
            {**self.grants, **other.grants},
            self.watchful or other.watchful,
            {**self.routes, **other.routes},
            self.pools + other.pools,
        )

    @property
    def actions(self) -> list[Action]:
        return [action for steps in (*self.holds, *self.after_holds, *self.steps) for action in steps]


def tell(workload: Workload, reason: str, message: str, key: object = "", warning: bool = True) -> tuple[Notice, ...]:
    """A notice on the Workload and on its job, where its owner is likelier to look."""
    return tuple(Notice(about, reason, message, str(key), warning) for about in (workload.ref, *workload.owners[:1]))
