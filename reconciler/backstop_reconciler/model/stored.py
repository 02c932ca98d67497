"""What the reconciler keeps on the API server: a Workload's recovery, and its own state."""

from typing import Literal, TypeVar

import msgspec

from backstop_core.faults import Stored

VERSION = 1
STATE_CONFIGMAP = "gpu-backstop-state"
STATE_KEY = "state.json"


class Recovery(Stored, frozen=True):
    version: int
    phase: Literal["requeuing", "parked", "queued", "done"]
    """In the first two we have deactivated the Workload. `queued` lasts until its gang is placed."""
    since: float = 0
    """When this recovery, or this parking, began."""
    phase_since: float = 0
    cause: str = ""
    outcome: str = ""
    nodes: tuple[str, ...] = ()
    """The nodes whose loss it suffered."""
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
    parking_rounds: int = 0
    job: str = ""
    """Whose it is, where it is not kept on that object."""


class Unfit(Stored, frozen=True):
    """A Workload that the node-fit check has turned back."""

    version: int
    waiting: bool
    """We have deactivated it until there is room."""
    since: float = 0
    count: int = 1
    why: str = ""
    charges: dict[str, dict[str, int]] = {}
    """As in a Recovery: Kueue shows them only for an active Workload."""


class Gap(Stored, frozen=True):
    """Capacity that a node lost with no agent's word for it."""

    node: str
    cause: Literal["Withdrawn", "NotReady", "Cordoned", "Deleted"]
    since: float
    inventory: dict[str, int]
    labels: dict[str, str] = {}
    """Of a deleted node: those that flavors select on."""


class Backoff(Stored, frozen=True):
    count: int
    until: float


class State(Stored, frozen=True):
    version: int
    gaps: tuple[Gap, ...] = ()
    breaker_from: float | None = None
    """While the breaker is open: the start of the window that opened it."""
    requeues: dict[str, dict[str, float]] = {}
    """For Workloads that a requeue deletes: when, by their owner's UID and their own."""
    restarts: dict[str, Recovery] = {}
    """Of Volcano's gangs, by the UID of the job or else the PodGroup. Pods are named by the end of their UID."""
    evicted_holds: dict[str, Backoff] = {}
    """By ClusterQueue."""
    unheld_since: float | None = None
    """Since when our queues have had no hold in them."""


T = TypeVar("T", Recovery, Unfit, State)


def decode(text: str | None, kind: type[T]) -> T | None:
    """None for what is absent, damaged or of a later format."""
    try:
        value = msgspec.json.decode(text or "", type=kind)
    except msgspec.DecodeError:
        return None
    return value if value.version == VERSION else None


def encode(value: Recovery | Unfit | State) -> str:
    return msgspec.json.encode(value, order="deterministic").decode()
