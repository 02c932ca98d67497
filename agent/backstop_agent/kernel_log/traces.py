"""Stack traces that show a GPU's or a NIC's driver to be stuck, or to have crashed.

Only the innermost frame that belongs to any module counts. A task that waits for NFS on behalf of a GPU's driver says
nothing about that driver, and neither does the list of all loaded modules.
"""

import re
from typing import NamedTuple

from msgspec.structs import replace

from backstop_agent.readings import logged_fault
from backstop_core.faults import WHOLE_NODE, Fault, Kind

MODULES: dict[str, Kind] = {
    **dict.fromkeys(("nvidia", "nvidia_uvm", "nvidia_modeset", "nvidia_drm", "nvidia_peermem"), "gpu"),
    **dict.fromkeys(("mlx5_core", "mlx5_ib", "efa", "bnxt_en", "bnxt_re"), "nic"),
}
BLOCKED_SECONDS, LOCKED_SECONDS = 240, 45
"""Each is past the kernel's first report at its default settings. A driver may well get over one report."""
TRACE_SECONDS = 5
TIMEOUT_SECONDS = 300
"""A queue that timed out this long before its driver got stuck shows which card it is stuck on."""

_BLOCKED = re.compile(r"INFO: task .{1,80} blocked (?:in I/O wait )?for more than ([0-9]{1,9}) seconds")
_LOCKED = re.compile(
    r"(?:(?:NMI )?watchdog: )?(?:BUG: soft lockup - CPU#[0-9]+ stuck for ([0-9]{1,9})s"
    r"|(?:CPU[0-9]+: )?Watchdog detected hard LOCKUP)|(?:rcu: )?INFO: rcu_\w+ (?:self-)?detected stall"
)
_CRASHED = re.compile(
    r"BUG: (?:kernel NULL|unable to handle)|Oops[: ]|general protection fault|kernel BUG at |invalid opcode: "
    r"|Unable to handle kernel |Internal error: Oops|divide error: "
)
_END = re.compile(r"</TASK>|---\[ end trace|WARNING: |note: ")
FRAME = re.compile(r"(?:RIP: [0-9a-f]{4}:|pc : )?([\w.]+)\+0x[0-9a-f]+/0x[0-9a-f]+ \[(\w+)[ \]]")
"""A frame that begins with a question mark is only a stale value on the stack, and does not match."""
OPENING = re.compile("|".join(pattern.pattern for pattern in (_BLOCKED, _LOCKED, _CRASHED)))


class _Open(NamedTuple):
    at: float
    what: str
    has_crashed: bool = False
    has_lasted: bool = False
    seconds: int = 0
    has_frames: bool = False


class Traces:
    def __init__(self) -> None:
        self._open: _Open | None = None

    def read(self, message: str, at: float, timed_out: tuple[str, float]) -> Fault | None:
        """`timed_out` is the card whose queue last timed out, and when. A trace itself names no card."""
        text, trace = message.lstrip(), self._open
        if OPENING.match(text):
            self._open = _opened(text, at)
        elif trace and (abs(at - trace.at) > TRACE_SECONDS or _END.match(text)):
            self._open = None
        elif trace and text.lower().startswith("call trace:"):
            # Older kernels mark no end, so a second trace is the only sign that the first is over.
            self._open = None if trace.has_frames else trace._replace(has_frames=True)
        elif trace and (frame := FRAME.match(text)):
            self._open = None
            card = timed_out[0] if at - timed_out[1] <= trace.seconds + TIMEOUT_SECONDS else ""
            return _fault(trace, frame[1], frame[2], card) if frame[2] in MODULES else None
        return None


def _opened(text: str, at: float) -> _Open:
    if match := _BLOCKED.match(text):
        seconds = int(match[1])
        return _Open(at, f"A task has been blocked for {seconds} s", False, seconds >= BLOCKED_SECONDS, seconds)
    if match := _LOCKED.match(text):
        seconds = int(match[1] or 0)
        what = f"A CPU has been stuck for {seconds} s" if seconds else "A CPU is stuck"
        return _Open(at, what, False, seconds >= LOCKED_SECONDS, seconds)
    return _Open(at, "The kernel has crashed a task", has_crashed=True)


def _fault(trace: _Open, function: str, module: str, card: str) -> Fault:
    kind, fences = MODULES[module], trace.has_crashed or trace.has_lasted
    reason = ("NicDriver" if kind == "nic" else "Driver") + ("Crashed" if trace.has_crashed else "Blocked")
    message = f"{trace.what} in the driver {module} ({function})"
    device = card if kind == "nic" and card else WHOLE_NODE
    if device != WHOLE_NODE and trace.has_lasted:
        return replace(logged_fault(device, kind, "failed", reason, message), needs_grant=True)
    fault = logged_fault(device, kind, "degraded", reason, message, closes_node=fences)
    # One release of a driver may do the same on every node. A lock may still come free, but a crash is for good.
    return replace(fault, needs_grant=fences, clears="repair" if trace.has_crashed else "quiet")
