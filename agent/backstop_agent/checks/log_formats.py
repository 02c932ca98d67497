"""Lines from chunks of text, and the kernel's own message from a line of any usual log format."""

import re
from typing import NamedTuple

MAX_LINE = 8192
_RECORD = re.compile(r"([0-9]{1,5}),([0-9]{1,19}),([0-9]{1,19}),[^;]*;(.*)")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_PREFIX = re.compile(
    r"""[\s\ufeff]*
    (?:(?:[\w./-]{1,200}:){1,2}\ ?(?=\[|kern\ *:))?       # what grep, pdsh or talosctl put before dmesg
    (?:<[0-7]>)?                                          # dmesg -r; other priorities are not the kernel's
    (?:kern\ *:\ *\w+\ *:\ )?                             # dmesg -x
    (?:(?:(?:(?!:\ ).){0,120}?\ )?kernel(?::|(?:\ -){3})\ +)?   # syslog or journal, with no other tag first
    (?:[0-9]{4}-[0-9]{2}-[0-9]{2}T\S+\ )?                 # dmesg --time-format iso
    (?:\[[^\]]{0,60}\]:?\ *){0,2}                         # dmesg, dmesg -T, and the caller's id
    """,
    re.VERBOSE,
)
_OTHER_WORDS = re.compile(r"SXid|mlx5_core|bnxt_en|efa\s[0-9]|nvidia[:\s]|AER:|DPC:|PCIe\sBus|amdgpu")
_ODD_SPACE = re.compile(r"[^\S \t]")
_REPEATED = re.compile(r"message repeated [0-9]+ times: \[ ?(.*)\]")
_JOURNAL_FIELD = re.compile(r'\s*(?:MESSAGE=|(?:\{.*)?"MESSAGE" ?: ?")')


class Record(NamedTuple):
    sequence: int
    seconds: float
    """Since boot."""
    message: str
    from_kernel: bool


def split(rest: str, chunk: str) -> tuple[list[str], str]:
    """Whole lines, cut to MAX_LINE, and the unfinished one to pass as `rest` with the next chunk."""
    *lines, rest = (rest + chunk).replace("\r", "\n").split("\n")
    return [line[:MAX_LINE] for line in lines if line], rest[:MAX_LINE]


def may_matter(text: str) -> bool:
    return "NVRM" in text or bool(_OTHER_WORDS.search(text))


def record(line: str) -> Record | None:
    """One record of /dev/kmsg. Only the kernel can write facility 0."""
    match = _RECORD.match(line)
    return Record(int(match[2]), int(match[3]) / 1e6, match[4], int(match[1]) >> 3 == 0) if match else None


def message(line: str) -> str:
    """The message in a line of raw kmsg, dmesg, syslog or journal text."""
    if raw := record(line):
        return raw.message if raw.from_kernel else ""
    line = _ODD_SPACE.sub(" ", _COLOUR.sub("", line))
    text = _unprefixed(line)
    return _unprefixed(repeated[1]) if (repeated := _REPEATED.fullmatch(text)) else text


def _unprefixed(line: str) -> str:
    prefix = _PREFIX.match(line)
    return line[prefix.end() if prefix else 0 :].rstrip()


def is_journal_field(line: str) -> bool:
    """Of journalctl's json, export or verbose output, where who wrote a message is told apart from it."""
    return bool(_JOURNAL_FIELD.match(line))
