"""What each Xid means, whoever reports it. docs/reference/detection.md is generated from this table."""

from typing import Literal, NamedTuple

from backstop_core.faults import Severity


class Xid(NamedTuple):
    severity: Severity | Literal["by line"]
    meaning: str
    closes_node: bool = False


HARMLESS = (37, 38, 44, 66, 67, 106, 107, 141, 152, 153)
OF_THE_APPLICATION = (
    *(8, 11, 25, 39, 40, 41, 60, 70, 71, 72, 75, 76, 77, 80, 82, 83, 84, 85, 86, 88, 89),
    *(*range(96, 106), *range(126, 136), 139),
)
"""For these two groups NVIDIA's catalog advises no action on the GPU."""

XIDS = {
    **dict.fromkeys(HARMLESS, Xid("info", "it needs no action")),
    **dict.fromkeys(OF_THE_APPLICATION, Xid("info", "only the application must be restarted")),
    13: Xid("info", "graphics or compute engine exception, usually the application's"),
    31: Xid("info", "page fault in the application"),
    32: Xid("info", "corrupt command stream"),
    43: Xid("info", "a channel stopped after a software fault"),
    45: Xid("info", "a channel was torn down"),
    46: Xid("failed", "the GPU stopped processing"),
    48: Xid("failed", "uncorrectable ECC error"),
    54: Xid("failed", "auxiliary power is missing"),
    61: Xid("degraded", "internal microcontroller breakpoint"),
    62: Xid("failed", "internal microcontroller halted"),
    63: Xid("degraded", "a row remap or page retirement was recorded"),
    64: Xid("failed", "a row remap or page retirement failed"),
    68: Xid("info", "video decoder exception"),
    69: Xid("info", "engine class error"),
    74: Xid("failed", "NVLink error"),
    79: Xid("failed", "the GPU has fallen off the bus"),
    81: Xid("failed", "VGA subsystem error"),
    92: Xid("info", "many corrected ECC errors"),
    93: Xid("info", "InfoROM write limit passed"),
    94: Xid("by line", "memory error confined to one application"),
    95: Xid("failed", "memory error that was not confined"),
    109: Xid("degraded", "context switch timed out"),
    110: Xid("failed", "security fault"),
    119: Xid("failed", "GSP firmware call timed out"),
    120: Xid("failed", "GSP firmware error"),
    121: Xid("info", "corrected error on the link to the CPU"),
    136: Xid("failed", "NVLink training failed"),
    137: Xid("info", "NVLink privilege fault in the application"),
    140: Xid("failed", "ECC error that the driver could not recover from"),
    143: Xid("failed", "the GPU failed to initialise"),
    144: Xid("by line", "NVLink error (SAW)"),
    145: Xid("by line", "NVLink error (RLW)"),
    146: Xid("by line", "NVLink error (TLW)"),
    147: Xid("by line", "NVLink error (TREX)"),
    148: Xid("by line", "NVLink error (NVLPW)"),
    149: Xid("by line", "NVLink error (NETIR)"),
    150: Xid("by line", "NVLink error (MSE)"),
    151: Xid("failed", "key rotation failed"),
    154: Xid("by line", "the GPU's recovery action changed"),
    155: Xid("failed", "software-defined NVLink error"),
    156: Xid("degraded", "an on-chip resource was retired"),
    157: Xid("info", "an on-chip resource could not be retired"),
    158: Xid("failed", "fatal GPU timeout"),
    159: Xid("degraded", "error on the coherent interface to the CPU (CHI)"),
    160: Xid("info", "a channel was retired"),
    161: Xid("info", "a channel could not be retired"),
    162: Xid("info", "power smoothing is on again"),
    163: Xid("degraded", "power smoothing was switched off"),
    164: Xid("degraded", "the circuit for power smoothing is nearly worn out"),
    165: Xid("degraded", "the circuit for power smoothing is worn out"),
    166: Xid("degraded", "NVLink carried confidential traffic before its encryption was set up"),
    167: Xid("degraded", "fatal PCIe timeout", closes_node=True),
    168: Xid("degraded", "the GPU has less memory than it should"),
    169: Xid("degraded", "internal microcontroller halted", closes_node=True),
    170: Xid("degraded", "NVLink error in confidential computing"),
    171: Xid("info", "detail of an uncorrectable DRAM error"),
    172: Xid("info", "detail of an uncorrectable SRAM error"),
    173: Xid("degraded", "fatal error on the link to the CPU", closes_node=True),
    174: Xid("info", "a channel was reset and its process killed"),
    175: Xid("failed", "GSP firmware call timed out on an error in the memory subsystem"),
    176: Xid("degraded", "corrected PCIe error"),
}
