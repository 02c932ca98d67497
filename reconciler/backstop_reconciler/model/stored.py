"""What the reconciler keeps on the API server: a Workload's recovery, and its own state.

Any version is read, since a dropped record would leave its job inactive.
"""

from datetime import UTC, datetime
from typing import Literal, get_args

from backstop_core import names
from backstop_core.notices import Ref
from backstop_core.stored import Stored

VERSION = 1
STATE_CONFIGMAP = "gpu-backstop-state"
STATE_KEY = "state.json"
STATE_REF = Ref("v1", "ConfigMap", names.NAMESPACE, STATE_CONFIGMAP, "")
MAX_NAMED_PODS = 64
"""A Workload's annotation names no more of its broken pods. A list this long may have been cut."""

MAX_STOPPED_AGENTS = 200
"""Our state names no more. A list this long may have been cut."""

HOLDS = "holds"

Phase = Literal["requeuing", "parked", "queued", "done"]
Reason = Literal["failed", "stranded", "cordoned", "drained", "maintenance", "stalled"]
"""Why a job is moved: its GPU or node has failed; a pod has no node since others have failed, or since they are
cordoned or deleted; the job is healthy, and in the way of a repair or of maintenance; or its gang is stalled."""
PLANNED: tuple[Reason, ...] = ("drained", "maintenance")
"""The reasons for which a job is moved while it still works."""
Cause = Literal["Withdrawn", "NotReady", "Cordoned", "Deleted"]


class Recovery(Stored, frozen=True):
    version: int
    phase: Phase
    """Only recovery/machine.py sets it."""
    since: float = 0
    """When this recovery, or this parking, began."""
    phase_since: float = 0
    cause: str = ""
    outcome: str = ""
    nodes: tuple[str, ...] = ()
    """The lost nodes that it had pods on."""
    pods: tuple[str, ...] = ()
    """UIDs of the pods that it was requeued for."""
    requeues: tuple[float, ...] = ()
    """When it was requeued in the last hour."""
    usage: tuple[tuple[str, str, int], ...] = ()
    """Flavor, resource and amount of its last admission."""
    charges: dict[str, dict[str, int]] = {}
    """By pod set, what Kueue charged for one pod, which its configuration may have changed."""
    disposable: bool = False
    """Deactivation deletes this Workload, and its owner makes another."""
    parked_for: str = ""
    """The UID of the Workload that this one makes room for."""
    preemption_due: float = 0
    """While it is queued: since when Kueue could have preempted for it, and has not."""
    parking_since: float = 0
    """When borrowers were first parked for the job. A restart on Volcano has the start of its second step here."""
    parking_rounds: int = 0
    job: str = ""
    """The job's namespace and name, if the record is kept in our state and not on the job."""
    evicts: float = 0
    """If it is requeued by the condition Evicted: when Kueue reserved the quota that this is to end."""
    had_pods: int = 0
    """How many pods it had then. Once it has fewer, Kueue has acted."""
    fell_back: bool = False
    """Kueue did not act on that condition, so this recovery goes on by deactivation."""
    takes_gpus: int = 0
    """The GPUs of the jobs that are to make room for it."""
    waits_from: float = 0
    """If later than `since`: from when `maxWait` counts.

    A planned move sets it to the end of the grace period. It is moved on while a volume ties the job to a lost node.
    """
    tries: tuple[float, ...] = ()
    """Some times, well apart, at which we were stopping the pods of a restart on Volcano."""
    tagged_at: float = 0
    """When we last asked Volcano to replace pods."""
    step: int = 0
    """A restart in two steps has 1 while only the broken pods are replaced, and then 2."""
    replaces: float = 0
    """If only `pods` are replaced: when Kueue reserved the quota that the job keeps meanwhile."""
    queue: str = ""
    """Where it had quota when it was stopped."""
    gpus: int = 0
    """For the history: how many GPUs the fault stopped."""
    was_parked_for: str = ""
    """Once its parking is over: what `parked_for` was."""
    peer_node: str = ""
    """A Ready node on which the requeue stopped a pod. The job's pods elsewhere cannot go on without that one."""
    peer_stopped_at: float = 0
    still_down: bool = False
    """The recovery ended, or the job was parked, before it ran again. Once the job does, `phase_since` says when."""
    pod_count: int = 0
    """For how many pods the job had quota when the recovery began."""
    finished_pods: int = 0
    """How many of its pods had succeeded by then."""
    reason: Reason = "failed"

    @property
    def is_over(self) -> bool:
        return self.phase == "done"

    @property
    def is_down(self) -> bool:
        """We have stopped the job for its own fault, and it has not run since."""
        return self.still_down or not (self.is_over or self.is_parked)

    @property
    def is_planned(self) -> bool:
        return self.reason in PLANNED

    @property
    def room_since(self) -> float:
        """From when other jobs may have been evicted for this one. For a planned move, that is before it stops."""
        return min(self.since, self.parking_since or self.since) if self.is_planned else self.since

    @property
    def is_parked(self) -> bool:
        return self.phase == "parked"

    @property
    def is_requeuing(self) -> bool:
        return self.phase == "requeuing"

    @property
    def is_queued(self) -> bool:
        """It competes for room again, until its gang is placed."""
        return self.phase == "queued"

    @property
    def is_stopped_by_us(self) -> bool:
        """Also in a phase that we do not know, since a later release may have stopped the job in it."""
        return not (self.is_queued or self.is_over)

    @property
    def eviction_stamp(self) -> str:
        """In the message of our condition Evicted, it tells this eviction from earlier ones."""
        return datetime.fromtimestamp(self.phase_since, UTC).isoformat(timespec="milliseconds")

    @property
    def has_known_phase(self) -> bool:
        return self.phase in get_args(Phase)


class Unfit(Stored, frozen=True):
    """A Workload that the node-fit check has turned back."""

    version: int
    waiting: bool
    """We have deactivated it until there is room."""
    since: float = 0
    count: int = 1
    why: str = ""
    charges: dict[str, dict[str, int]] = {}
    """As in a Recovery. They are kept because Kueue shows them only for an active Workload."""


class CapacityDrop(Stored, frozen=True):
    """Capacity that a node lost, though no agent reported a fault."""

    node: str
    cause: Cause
    since: float
    inventory: dict[str, int]
    labels: dict[str, str] = {}
    """The labels of a deleted node that flavors select on."""
    falls: tuple[tuple[str, int, float], ...] = ()
    """Each step of a withdrawal: a resource, an amount, and since when the node has offered no more than that."""

    @property
    def times(self) -> set[float]:
        return {self.since, *(since for _, _, since in self.falls)}

    @property
    def has_known_cause(self) -> bool:
        return self.cause in get_args(Cause)


class Backoff(Stored, frozen=True):
    count: int
    until: float


class Strike(Stored, frozen=True):
    """An Xid that a program can cause has hit a job soon after its start."""

    xid: int
    at: float
    faults: tuple[tuple[str, str], ...]
    """The node and the id of each such fault, in this run and in those before it."""
    job: str = ""
    queue: str = ""
    is_repeat: bool = False
    """It did so in the run before too, which makes the job a suspect."""
    is_borrower: bool = False


class MakingRoom(Stored, frozen=True):
    """Borrowers were parked for a job that still runs. Their own records may go with their Workloads."""

    at: float
    """When the last of them were."""
    until: float
    """By when their pods should have gone."""
    gpus: int
    rounds: int


class MovingService(Stored, frozen=True):
    """We have stopped one of a service's pods for a planned move."""

    at: float
    serving: int
    """How many were ready before that."""


class Mishap(Stored, frozen=True):
    """A kubelet has refused a GPU pod, or a job's first pod to crash was on this node."""

    node: str
    """Empty if pods on several nodes crashed in the same second."""
    namespace: str
    at: float
    refused_job: str = ""
    """For a refusal: the start of the UID of the pod's job."""
    boot: str = ""
    """For a refusal: the start of the node's boot id."""
    is_spent: bool = False
    """The refusal no longer counts towards a fence."""


class State(Stored, frozen=True):
    version: int
    gaps: tuple[CapacityDrop, ...] = ()
    breaker_from: float | None = None
    """While the breaker is open: the start of the window that opened it."""
    requeues: dict[str, dict[str, float]] = {}
    """For Workloads that a requeue deletes: when, by their owner's UID and their own."""
    restarts: dict[str, Recovery] = {}
    """Of Volcano's gangs, by the UID of the job or else the PodGroup. Pods are named by the end of their UID."""
    evicted_holds: dict[str, Backoff] = {}
    """By ClusterQueue."""
    unheld_since: float | None = None
    """Since when there has been no hold in the queues that we made."""
    breaker_closed: float | None = None
    """When the breaker last closed, for as long as faults from before then remain. They do not open it again."""
    first_seen: dict[str, float] = {}
    """By node and fault id: when we first saw a fault that was stamped in the future."""
    history_error: str = ""
    """For `status`: why incidents are not being recorded."""
    breaker_window: float = 0
    """While the breaker is open: the setting `breaker.window` when it opened."""
    strikes: dict[str, Strike] = {}
    """By the UID of the Workload, or of an owner whose Workloads come and go."""
    pause_seen: float = 0
    """The time of the last `pause` or `resume` that a leader has acted on."""
    breaker_dismissed: float = 0
    """`resume` closed the breaker at this time, so the failures up to then no longer count."""
    stopped_agents: tuple[str, ...] = ()
    """For `status`: some of the Ready nodes whose agent has had no stream for a while."""
    refused_writes: dict[str, str] = {}
    """The API server's words for each write that a recovery waits for, by Workload's UID or under HOLDS."""
    making_room: dict[str, MakingRoom] = {}
    """By the UID of the job's Workload."""
    moving_services: dict[str, MovingService] = {}
    """By the UID of the topmost owner of their pods."""
    fleet_wide_signals: tuple[str, ...] = ()
    """The signals of maintenance that were seen on most nodes at once, for as long as any node has them."""
    mishaps: dict[str, Mishap] = {}
    """By the start of the UID of the job that crashed, or of the pod that was refused."""
