"""Output for people. Names and messages come from the cluster, so they are never read as markup or escapes."""

import csv
import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from backstop_core.text import printable

SHOWN = 20
"""Rows of one list in text. JSON has them all."""
COLOURS = {
    **dict.fromkeys(("error", "failed", "fenced", "blocked", "OPEN", "needs-person"), "bold red"),
    **dict.fromkeys(("warning", "degraded", "unknown", "waits", "left-alone", "cannot", "reclaims"), "yellow"),
    **dict.fromkeys(("healthy", "fits", "recovers"), "green"),
    **dict.fromkeys(("info", "idle", "away", "no agent"), "dim"),
}


_FORMULA = re.compile(r"""(^|[,;])(?=[\s"]*[=+@-])""")
"""Where a spreadsheet could begin a formula. Depending on its locale, it splits cells at commas or semicolons."""


def as_csv(rows: Iterable[Iterable[object]]) -> None:
    def inert(cell: object) -> object:
        return _FORMULA.sub(r"\1'", printable(cell, 30_000)) if isinstance(cell, str) else cell

    csv.writer(sys.stdout, lineterminator="\n").writerows(map(inert, row) for row in rows)


def as_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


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
