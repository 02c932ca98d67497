"""Lines from chunks of text, and the kernel's own message from a line of any log.

A collector may put anything before a line. So we look for the first mark that the kernel's log itself leaves, such as
its uptime stamp or the syslog tag `kernel:`. What follows that mark and any more stamps is the kernel's message,
unless what comes before the mark names a program.
"""

import re
from typing import NamedTuple

import msgspec

from backstop_agent.host import log as host_log
from backstop_agent.kernel_log import traces
from backstop_core.text import timestamp

MAX_LINE = 8192
MAX_PREFIX = 600
_RECORD = re.compile(r"([0-9]{1,5}),([0-9]{1,19}),([0-9]{1,19}),[^;]*;(.*)")
_INVISIBLE = re.compile(r"\x1b\[[0-9;]*[mK]|[\ufeff\u200b-\u200d\u2060\xad]")
_SPACES = re.compile(r"[\s\ufffd]+")
"""A no-break space in Latin-1 is no UTF-8, and so arrives as the replacement character."""
WORDS = (
    "NVRM", "nvidia", "SXid", "mlx", "infiniband", "bnxt", "efa ", "efa:", "AER:", "DPC:", "PCIe", "amdgpu",
    "ice 0", "ice:", "irdma", "i40e", "ixgbe", "ionic", "ena 0", "ena:", "gve", "hfi1",
    "+0x", "INFO: ", "BUG", "LOCKUP", "Oops", "protection fault", "invalid opcode", "divide error", "Unable to handle",
    "Call Trace", "Call trace", "TASK>", "end trace", "WARNING: ", "note: ",
    "EDAC", "mce:", "MCE", "Memory failure", "event severity", "nvme", "md/raid", "error, dev", "error on dev", "-fs (",
    "XFS", "BTRFS",
)  # fmt: skip
"""Every line that tells us anything has one of these. Looking for them is much quicker than judging a line."""
_WORD = re.compile("|".join(map(re.escape, WORDS)))
_OPENING = re.compile(r"NVRM: |SXid \(|Linux version |\w+ [0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
"""How messages begin that only the kernel writes."""
_ALSO_THE_KERNELS = re.compile(
    rf"nvidia-(?:nvswitch|uvm|modeset|nvlink)[0-9]*: |\w+: probe of |Call Trace:|</TASK>|{host_log.ANY.pattern}"
    rf"|{traces.OPENING.pattern}|{traces.FRAME.pattern}"
)
"""More such messages, for a log with no stamps at all."""

ISO_TIME = r"[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-9]{2}:[0-9]{2}[0-9.,]*(?:Z|[+-][0-9:]{2,5})?"
SYSLOG_TIME = r"(?:[A-Z][a-z]{2} )?[A-Z][a-z]{2} [0-9]{1,2} [0-9]{2}:[0-9]{2}:[0-9]{2}[0-9.]*(?: [0-9]{4}\b)?"
_TIME = re.compile(f"{ISO_TIME}|{SYSLOG_TIME}")
_UPTIME = re.compile(r"\[ ?([0-9]{1,9}\.[0-9]+)(?: < ?[0-9.]+>)?\]")
_DMESG_TIME = rf"\[[A-Z][a-z]{{2}} {SYSLOG_TIME}\]|\[ ?\+[0-9]+\.[0-9]{{6}}\]|[0-9-]{{10}}T[0-9:]{{8}},[0-9]{{6}}[+-]"
"""The time as dmesg writes it with -T, -H and --time-format iso."""
_TAG = r"kernel(?:\[0\])?(?::|(?: -){3})"
_LEVEL = r"kern ?: ?\w+ ?:"
_MARK = re.compile(
    rf"""(?<![\w/-])(?:{_TAG}|{_LEVEL})|{_UPTIME.pattern}|{_DMESG_TIME}"""
    r"|(?<![\w,])(?P<priority>[0-9]{1,5}),[0-9]{1,19},[0-9]{1,19},[^; ]*;"
)
_LABEL = re.compile(rf"""["']?(?:[\w./-]+:){{1,2}} ?(?=\[|{ISO_TIME})""")
"""What grep or pdsh put before a stamp that is no mark by itself."""
_STAMPS = re.compile(
    rf"""(?:[ "']|<[0-7]>|{_LEVEL}|{ISO_TIME}|\[[^\]]{{0,120}}\]:?|(?:(?P<host>[\w.-]+) )?{_TAG}"""
    r"|(?P<repeated>message repeated [0-9]+ times: \[))*"
)
_PROGRAM = re.compile(
    r"\w\[[0-9]+\]:|[0-9]{2}:[0-9]{2}:[0-9]{2}\S* \S+ [\w./()-]+: |<(?:[89]|[0-9]{2,3})>"
    r"|\b(?:user|daemon|auth|syslog|local[0-7]) ?: ?\w+ ?:"
)
_NAME = re.compile(r"[\w./-]*[A-Za-z][\w./-]*|(?:[0-9]{1,3}\.){3}[0-9]{1,3}")
_NOT_A_NAME = re.compile(
    r"(?i)stdout|stderr|log|msg|message|output|info|notice|warn(?:ing)?|err(?:or)?|debug|crit|kern(?:el|\.\w+)?"
)


class Record(NamedTuple):
    sequence: int
    seconds: float
    """The time since boot."""
    message: str
    from_kernel: bool


class Line(NamedTuple):
    message: str = ""
    """The message is empty if a program wrote the line."""
    from_kernel: bool = False
    host: str = ""
    """The host, or whatever else the collector names as its source, such as a file or a pod."""
    time: str = ""
    """The time of day, as the line writes it."""
    uptime: float | None = None


def split(rest: str, chunk: str) -> tuple[list[str], str]:
    """Whole lines, cut to MAX_LINE, and the unfinished one to pass as `rest` with the next chunk."""
    *lines, rest = (rest + chunk).replace("\r", "\n").split("\n")
    return [line[:MAX_LINE] for line in lines if line], rest[:MAX_LINE]


def may_matter(text: str) -> bool:
    return "NVRM" in text or bool(_WORD.search(text))


def record(line: str) -> Record | None:
    """One record of /dev/kmsg. Only the kernel can write facility 0."""
    match = _RECORD.match(line)
    return Record(int(match[2]), int(match[3]) / 1e6, match[4], int(match[1]) >> 3 == 0) if match else None


def plain(line: str) -> str:
    """The line without colours, and with one space for any run of them."""
    return _SPACES.sub(" ", _INVISIBLE.sub("", line)).strip()


def read(line: str) -> Line:
    text = plain(_as_text(line))
    opening = _OPENING.search(text, 0, MAX_PREFIX)
    mark = _MARK.search(text, 0, opening.start() if opening else MAX_PREFIX)
    before = text[: mark.start()] if mark else _label(text)
    if _PROGRAM.search(before) or (mark and int(mark["priority"] or 0) > 7):
        return Line()
    stamps = _STAMPS.match(text, mark.end() if mark and mark["priority"] else len(before))
    assert stamps
    prefix, body = text[: stamps.end()], text[stamps.end() :].rstrip("\"', ")
    body = body.removesuffix("]") if stamps["repeated"] else body
    time, uptime = _TIME.search(prefix), _UPTIME.search(prefix)
    host, from_kernel = (
        stamps["host"] or _host(before, mark),
        bool(mark or _OPENING.match(body) or _ALSO_THE_KERNELS.match(body)),
    )
    return Line(body, from_kernel, host, time[0] if time else "", float(uptime[1]) if uptime else None)


def _label(text: str) -> str:
    return label[0] if (label := _LABEL.match(text)) and not _OPENING.match(text) else ""


def _host(before: str, mark: re.Match[str] | None) -> str:
    """A syslog header has the host right before the tag. A collector has it first."""
    names: list[str] = [name for name in _NAME.findall(_TIME.sub(" ", before)) if not _NOT_A_NAME.fullmatch(name)]
    if not names:
        return ""
    return names[-1] if mark and mark[0].startswith("kernel") else names[0]


def _as_text(line: str) -> str:
    """A JSON object is written as a line of syslog if one of its values says `kernel`, and else as its message."""
    try:
        fields = msgspec.json.decode(line, type=dict[str, object]) if line.startswith("{") else {}
    except (msgspec.DecodeError, RecursionError):
        return line
    texts = {key.strip("_@").lower(): value for key, value in fields.items() if isinstance(value, str)}
    if not (text := texts.get("message") or texts.get("log") or texts.get("msg")):
        return line
    if texts.get("transport", "kernel") != "kernel":
        return f"program[0]: {text}"
    time = texts.get("time") or texts.get("timestamp", "")
    if (microseconds := texts.get("realtime_timestamp", "")).isdecimal() and len(microseconds) < 18:
        time = timestamp(int(microseconds) / 1e6)
    host = texts.get("hostname") or texts.get("host", "")
    return f"{time} {host} kernel: {text}" if "kernel" in texts.values() else text
