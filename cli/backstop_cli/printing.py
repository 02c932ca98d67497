"""Output for people. Names and messages come from the cluster, so they are never read as markup or escapes."""

import contextlib
import csv
import json
import re
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from backstop_core.text import duration, printable

SHOWN = 20
"""Rows of one list in text. JSON has them all."""
PROGRESS_AFTER = 1.5
"""Seconds. With the start of the program, that makes about two."""
COLOURS = {
    **dict.fromkeys(("error", "failed", "fenced", "blocked", "OPEN", "needs-person"), "bold red"),
    **dict.fromkeys(("warning", "degraded", "unknown", "waits", "left-alone", "cannot", "reclaims"), "yellow"),
    **dict.fromkeys(("healthy", "fits", "recovers"), "green"),
    **dict.fromkeys(("info", "idle", "away", "no agent"), "dim"),
}
NODE_STATES = {"away": "not ready or cordoned", "no agent": "without an agent"}
PHASES = {
    "requeuing": "it is being stopped",
    "queued": "it waits to run again",
    "parked": "it is parked for another job",
}
"""Plain words for those values of the JSON output that do not explain themselves."""

_FORMULA = re.compile(r"""(^|[,;])(?=[\s"]*[=+@-])""")
"""Where a spreadsheet could begin a formula. Depending on its locale, it splits cells at commas or semicolons."""


def as_csv(rows: Iterable[Iterable[object]]) -> None:
    def inert(cell: object) -> object:
        return _FORMULA.sub(r"\1'", printable(cell, 30_000)) if isinstance(cell, str) else cell

    csv.writer(sys.stdout, lineterminator="\n").writerows(map(inert, row) for row in rows)


def as_json(value: Any) -> None:
    print(json.dumps(value, indent=2), flush=True)


@contextlib.contextmanager
def progress(what: str, after: float = PROGRESS_AFTER) -> Iterator[None]:
    """On a terminal, says what takes so long. Nothing else may be printed meanwhile."""
    done, began = threading.Event(), time.monotonic()

    def show() -> None:
        if not done.wait(after):
            while not done.is_set():
                print(f"\r{what}: {time.monotonic() - began:.0f} s", end="", file=sys.stderr, flush=True)
                done.wait(0.5)
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    if not sys.stderr.isatty():
        yield
        return
    (thread := threading.Thread(target=show, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def roughly(seconds: float) -> str:
    return duration(round(seconds, 1) if seconds < 10 else round(seconds))


class Page:
    def __init__(self, stderr: bool = False) -> None:
        from rich.console import Console

        self._console, self._begun = Console(soft_wrap=True, highlight=False, stderr=stderr), False

    def line(self, *parts: str | tuple[str, str]) -> None:
        """A part is text, or text and the word that gives it its colour."""
        from rich.text import Text

        text = Text()
        for part in parts:
            words, word = (part, "") if isinstance(part, str) else part
            text.append(printable(words, 4000), COLOURS.get(word, "bold" if word == "title" else None))
        text.rstrip()
        self._console.print(text)
        self._begun = True

    def clear(self) -> None:
        """Only on a terminal."""
        self._console.clear()

    def title(self, text: str) -> None:
        if self._begun:
            self.line()
        self.line((text, "title"))

    def table(self, title: str, rows: Iterable[Sequence[object]]) -> None:
        cells = [[printable(str(cell), 1000) for cell in row] for row in rows]
        if cells:
            self.title(title)
            widths = [max(map(len, column)) for column in zip(*cells[:SHOWN], strict=True)]
            for row in cells[:SHOWN]:
                self.line("  ", *((cell.ljust(width + 2), cell) for cell, width in zip(row, widths, strict=True)))
            self.more(len(cells))

    def more(self, count: int) -> None:
        if count > SHOWN:
            self.line(f"  ... and {count - SHOWN} more; -o json lists all")
