"""What the parts share."""

import contextlib
import math
import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from backstop_sandbox import sandbox, tools
from backstop_sandbox.observer import observing
from tests.support.sandbox.world import World

OUT = Path(__file__).with_name("out")


class Row(NamedTuple):
    name: str
    value: float | str
    unit: str = ""
    target: str = ""
    met: bool | None = None


def at_most(name: str, value: float, unit: str, limit: float) -> Row:
    return Row(name, rounded(value), unit, f"at most {limit:g}", value <= limit)


def figure(name: str, value: float, unit: str = "") -> Row:
    return Row(name, rounded(value), unit)


def rounded(value: float) -> float:
    return round(value) if 100 <= abs(value) < math.inf else round(value, 2)


def percentile(values: list[float], part: float) -> float:
    return sorted(values)[math.ceil(part * len(values)) - 1]


def memory_mib(pid: int, field: str = "VmRSS") -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def logs(part: str) -> Path:
    shutil.rmtree(OUT / part, ignore_errors=True)
    return OUT / part


@contextlib.asynccontextmanager
async def world_for(part: str, settings: str = "", kueue: dict | None = None, programs: Path | None = None):
    """A sandbox with no nodes."""
    running = sandbox.running(await tools.install(), logs(part), settings, kueue, programs=programs)
    async with running as box, observing(box) as seen:
        world = World(box, seen, OUT / part)
        await world.reset()
        yield world
        world.check_log()
