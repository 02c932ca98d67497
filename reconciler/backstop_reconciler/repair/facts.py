"""What the state machine of a repair and its guard are told of one node."""

from collections.abc import Callable
from dataclasses import dataclass

from backstop_core.faults import Attempt
from backstop_reconciler.repair.needs import Need


@dataclass(frozen=True, slots=True)
class Facts:
    name: str = ""
    need: Need | None = None
    """The least repair for the faults that show no sign of one."""
    forbidden: str = ""
    """What on the Node itself rules out a reset or a reboot."""
    faulty: bool = False
    """A fault has not ended yet, repaired or not."""
    unreadable: bool = False
    """The agent's record cannot be read, or not all of it, so it does not say that the node is well."""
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
    """Why no repair may start, because of other nodes' faults."""
    has_turn: bool = True
    in_the_way: Callable[[str, tuple[str, ...]], list[str]] = lambda action, gpus: []
    """Names the pods that an action on these GPUs would take down."""
    stuck_pods: tuple[str, ...] = ()
    can_move: Callable[[str, tuple[str, ...]], bool] = lambda action, gpus: True
    """Whether all those pods belong to jobs in a queue."""
    verifies: bool = False
    verdict: str | None = None
    """Once its Job has ended: why that is no pass, or nothing."""
