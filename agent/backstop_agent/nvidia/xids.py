"""What each recovery action means, and what the agent knows of Xids beyond `backstop_core.xid_table`."""

from typing import Literal, NamedTuple

from backstop_agent.readings import REBOOT_REQUIRED
from backstop_core.faults import Fault, Severity

RECOVERY_XID = 154


PLUGIN_IGNORES = frozenset({13, 31, 43, 45, 68, 109})
"""NVIDIA's device plugin withdraws a GPU on any other Xid."""

UNLESS_FATAL: dict[int, Severity] = {147: "info", 148: "info"}
"""The severity of Xids 144 to 150 without the word Fatal. The others are degraded."""
LOST_PACKETS = 0x4 | 0x8
"""The bits of the error status of Xid 145's RLW_SRC_TRACK by which, in NVIDIA's catalog, the application crashes."""


class Action(NamedTuple):
    reason: str
    severity: Severity
    closes_node: bool
    meaning: str


ACTIONS = {
    1: Action("ResetRequired", "failed", False, "the GPU must be reset"),
    2: Action(REBOOT_REQUIRED, "failed", False, "the node must be rebooted"),
    3: Action("DrainPeerToPeer", "degraded", True, "peer-to-peer work must drain"),
    4: Action("DrainAndReset", "degraded", True, "running work may finish, then the GPU must be reset"),
    5: Action("RecoverImexDomain", "degraded", False, "the IMEX domain needs recovery"),
    6: Action("BusResetRequired", "failed", False, "the GPU's bus must be reset"),
    7: Action(REBOOT_REQUIRED, "failed", False, "the system must be rebooted"),
}
UNKNOWN_ACTION = Action("RecoveryAction", "degraded", False, "the driver asks for an unknown recovery action")

ALWAYS_FATAL_SXIDS = frozenset({12020, 22003, 22011, *range(23001, 23018)})
CORRECTED_SXIDS = frozenset(
    {11012, 11021, 11022, 11023, 12021, 12023, 15008, 15011, 24001, 24002, 24003}
    | {19049, 19055, 19057, 19059, 19062, 19065, 19068, 19071}
)


def action_fault(device: str, value: int, xid: int | None = None) -> Fault:
    action = ACTIONS.get(value, UNKNOWN_ACTION)
    message = f"Recovery action {value}: {action.meaning}"
    clears: Literal["repair", "quiet"] = "repair" if action.severity == "failed" or action.closes_node else "quiet"
    return Fault(
        device, "gpu", action.severity, action.reason, message, xid=xid, closes_node=action.closes_node, clears=clears
    )
