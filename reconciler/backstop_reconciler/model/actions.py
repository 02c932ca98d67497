"""What a plan is made of. Each action is one write, except that making a hold takes a few.

Every action has a `target`, the object that it writes. It `disrupts` if it can stop a job or keep one from starting,
and is taken to unless it says otherwise. Observe mode lets through only the actions that do not.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from backstop_core import names
from backstop_core.cordons import Cordon
from backstop_core.faults import Fault
from backstop_core.notices import Notice, Ref
from backstop_core.repairs import RepairRecord
from backstop_reconciler.model.decisions import Decision, OnDegraded, Pool, Route, Stall
from backstop_reconciler.model.kubernetes import Node, Pod
from backstop_reconciler.model.maintenance import Maintenance
from backstop_reconciler.model.queueing import KUEUE, Hold, Queue, Workload
from backstop_reconciler.model.stored import STATE_REF, Recovery, State, Unfit


@dataclass(frozen=True, slots=True)
class _Action:
    notices: tuple[Notice, ...] = field(default=(), kw_only=True)
    """Posted once the write has succeeded."""

    @property
    def disrupts(self) -> bool:
        return True


@dataclass(frozen=True, slots=True)
class _OnWorkload(_Action):
    workload: Workload

    @property
    def target(self) -> Ref:
        return self.workload.ref


@dataclass(frozen=True, slots=True)
class _OnPod(_Action):
    pod: Pod

    @property
    def target(self) -> Ref:
        return Ref("v1", "Pod", self.pod.namespace, self.pod.name, self.pod.uid)


@dataclass(frozen=True, slots=True)
class _OnRef(_Action):
    target: Ref


@dataclass(frozen=True, slots=True)
class _OnNode(_Action):
    node: Node

    @property
    def target(self) -> Ref:
        return self.node.ref


@dataclass(frozen=True, slots=True)
class SaveState(_Action):
    state: State
    before: State
    target: ClassVar[Ref] = STATE_REF

    @property
    def disrupts(self) -> bool:
        """On Volcano, the record of a restart is the order to stop its pods."""
        ordered = {(key, record.phase_since) for key, record in self.before.restarts.items() if record.is_requeuing}
        records = self.state.restarts.items()
        return any(record.is_requeuing and (key, record.phase_since) not in ordered for key, record in records)


@dataclass(frozen=True, slots=True)
class AddHold(_Action):
    name: str
    hold: Hold
    queue: Queue
    why: str

    @property
    def target(self) -> Ref:
        return Ref(KUEUE, "Workload", names.NAMESPACE, self.name, "")


@dataclass(frozen=True, slots=True)
class AdmitHold(_OnWorkload):
    """For a hold that exists but is not admitted: we died while making it, or someone undid its admission."""

    queue: Queue


@dataclass(frozen=True, slots=True)
class ShrinkHold(_OnWorkload):
    to: int
    disrupts: ClassVar[bool] = False


@dataclass(frozen=True, slots=True)
class NameNodes(_OnWorkload):
    """Brings the list of a hold's lost nodes up to date."""

    nodes: tuple[str, ...]
    disrupts: ClassVar[bool] = False


@dataclass(frozen=True, slots=True)
class Delete(_OnRef):
    """One of our holds, queues, DeviceTaintRules or verification Jobs."""

    disrupts: ClassVar[bool] = False


@dataclass(frozen=True, slots=True)
class TaintDevice(_OnRef):
    """Makes a DeviceTaintRule."""

    pool: str
    device: str
    node: str
    gpu: str


@dataclass(frozen=True, slots=True)
class ReportFaults(_OnNode):
    """Writes the faults that we keep on a Node, and with `fence` its taint. The taint goes once no fault needs it."""

    faults: tuple[Fault, ...]
    fence: str | None

    @property
    def disrupts(self) -> bool:
        return bool(self.fence)


@dataclass(frozen=True, slots=True)
class LabelFence(_OnNode):
    """Sets or removes the label that shows our taint."""

    disrupts: ClassVar[bool] = False


@dataclass(frozen=True, slots=True)
class UseCordon(_OnNode):
    """Lifts our taint and cordons the node, in one write."""

    cordon: Cordon


@dataclass(frozen=True, slots=True)
class EndCordon(_OnNode):
    """Puts the taint back, if the node still needs a fence, and ends our cordon in the same write."""

    left: Cordon | None
    """What the annotation then says."""
    disrupts: ClassVar[bool] = False


@dataclass(frozen=True, slots=True)
class SetMaintenance(_OnNode):
    """Writes a Node's record of maintenance with its cordon, or removes both."""

    maintenance: Maintenance | None

    @property
    def disrupts(self) -> bool:
        return self.maintenance is not None


@dataclass(frozen=True, slots=True)
class SetClients(_OnNode):
    """Takes the GPU Operator's pods that keep GPUs open off the node, by their labels, or lets them back."""

    are_off: bool

    @property
    def disrupts(self) -> bool:
        return self.are_off


@dataclass(frozen=True, slots=True)
class SetRepair(_OnNode):
    """Writes or removes a Node's repair annotation, if the Node is still as the planner saw it."""

    repair: RepairRecord | None

    @property
    def disrupts(self) -> bool:
        new, old = self.repair, self.node.repair
        adds_fence = new and new.keeps_fence and not (old and old.keeps_fence)
        return bool(new and (adds_fence or (new.drains and not (old and old.drains)) or new.phase == "repairing"))


@dataclass(frozen=True, slots=True)
class AskForRepair(_OnNode):
    """Sets the Node condition on which a remediator acts."""

    reason: str
    """Empty withdraws the request."""
    message: str

    @property
    def disrupts(self) -> bool:
        return bool(self.reason)


@dataclass(frozen=True, slots=True)
class Verify(_OnRef):
    """Makes the Job that verifies a node."""

    node: str
    seconds: float


@dataclass(frozen=True, slots=True)
class MarkPod(_OnPod):
    why: str


@dataclass(frozen=True, slots=True)
class TagPod(_OnPod):
    annotation: str


@dataclass(frozen=True, slots=True)
class DeletePod(_OnPod):
    """Deletes a pod of a Volcano gang, with its usual grace period."""


@dataclass(frozen=True, slots=True)
class EvictPod(_OnPod):
    """Through the Eviction API, which minds disruption budgets and marks the pod DisruptionTarget."""

    at_once: bool = False
    """With no grace period, so that its controller never sees how it ended."""


@dataclass(frozen=True, slots=True)
class AbandonPod(_OnPod):
    """Gives a pod that cannot end the phase Failed, and then deletes it with no grace period. That is two writes."""

    why: str
    marks: bool
    """Whether the same write gives it the condition DisruptionTarget."""


@dataclass(frozen=True, slots=True)
class Advance(_OnWorkload):
    """Writes a Workload's recovery annotation and, in the same patch, `spec.active` unless that is None."""

    recovery: Recovery
    active: bool | None = None
    preempts: int = 0
    """How many Workloads Kueue is expected to preempt for it."""
    evicts: bool = False
    """The record announces an Evict or an EvictPod."""

    @property
    def disrupts(self) -> bool:
        return self.active is False or self.evicts


@dataclass(frozen=True, slots=True)
class Evict(_OnWorkload):
    """Sets the condition Evicted. Kueue then frees the job's quota and queues it again in one step."""

    message: str


@dataclass(frozen=True, slots=True)
class Wake(_OnWorkload):
    """Sets the condition Requeued, so that Kueue weighs the job at once and not with the backlog a second later.

    It only saves time, so the steps after it go on if we lack the right to do it.
    """

    disrupts: ClassVar[bool] = False


@dataclass(frozen=True, slots=True)
class ActivateCheck(_OnRef):
    disrupts: ClassVar[bool] = False


@dataclass(frozen=True, slots=True)
class Answer(_OnWorkload):
    """Sets our admission checks on a Workload."""

    checks: tuple[str, ...]
    state: str
    message: str

    @property
    def disrupts(self) -> bool:
        return self.state != "Ready"


@dataclass(frozen=True, slots=True)
class SetUnfit(_OnWorkload):
    """Writes the node-fit check's annotation and, in the same patch, `spec.active` unless that is None."""

    unfit: Unfit
    active: bool | None

    @property
    def disrupts(self) -> bool:
        return self.active is False


Action = (
    SaveState
    | AddHold
    | AdmitHold
    | ShrinkHold
    | Delete
    | MarkPod
    | TagPod
    | DeletePod
    | EvictPod
    | AbandonPod
    | TaintDevice
    | ReportFaults
    | LabelFence
    | UseCordon
    | EndCordon
    | SetMaintenance
    | SetClients
    | SetRepair
    | AskForRepair
    | Verify
    | NameNodes
    | Advance
    | Evict
    | Wake
    | ActivateCheck
    | Answer
    | SetUnfit
)
Steps = tuple[Action, ...]
"""Done in order. If one fails, the rest wait for the next plan."""


@dataclass(frozen=True, slots=True)
class Probe:
    """Asks whether kube-scheduler has seen the fences of these nodes."""

    nodes: tuple[Node, ...]
    notices: tuple[Notice, ...]
    """Posted if it has not."""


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
    needs_timer: bool = False
    """The plan can change with time alone, so it must be made again soon even if no object changes."""
    decisions: Mapping[str, Decision] = field(default_factory=dict)
    """One for each job that is down or is to be moved, by UID."""
    pools: tuple[Pool, ...] = ()
    probe: Probe | None = None
    not_done: tuple[Action, ...] = ()
    """For the history: what observe mode left out."""
    labelling: tuple[Steps, ...] = ()
    """Writes that only inform people. They come last, nothing waits for them, and they are not among `actions`."""
    repairs: Mapping[str, str] = field(default_factory=dict)
    """By node: the request that its agent may carry out now."""
    unqueued: tuple[Pod, ...] = ()
    """The pods that hold a failed GPU and belong to no queue, so that nothing moves them."""
    stalls: tuple[Stall, ...] = ()
    on_degraded: tuple[OnDegraded, ...] = ()

    def joined(self, other: "Plan") -> "Plan":
        return Plan(
            self.holds + other.holds,
            self.after_holds + other.after_holds,
            self.steps + other.steps,
            self.notices + other.notices,
            {**self.grants, **{node: ids.union(self.grants.get(node, ())) for node, ids in other.grants.items()}},
            self.needs_timer or other.needs_timer,
            {**self.decisions, **other.decisions},
            self.pools + other.pools,
            self.probe or other.probe,
            self.not_done + other.not_done,
            self.labelling + other.labelling,
            {**self.repairs, **other.repairs},
            self.unqueued + other.unqueued,
            self.stalls + other.stalls,
            self.on_degraded + other.on_degraded,
        )

    @property
    def down(self) -> list[Decision]:
        return [decision for decision in self.decisions.values() if decision.is_down]

    @property
    def routes(self) -> dict[str, Route]:
        return {uid: decision.route for uid, decision in self.decisions.items() if decision.route}

    def decision_on(self, job: Workload) -> Decision | None:
        return next((decision for decision in self.decisions.values() if job.ref in decision.about), None)

    @property
    def all_grants(self) -> Mapping[str, frozenset[str]]:
        """What the agents are sent."""
        return {**self.grants, **{n: frozenset({id_, *self.grants.get(n, ())}) for n, id_ in self.repairs.items()}}

    @property
    def actions(self) -> list[Action]:
        return [action for steps in (*self.holds, *self.after_holds, *self.steps) for action in steps]


def job_events(
    workload: Workload, reason: str, message: str, key: object = "", warning: bool = True
) -> tuple[Notice, ...]:
    """A notice on the Workload and on its job, where its owner is likelier to look."""
    return tuple(Notice(about, reason, message, str(key), warning) for about in workload.event_targets)
