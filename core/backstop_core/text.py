"""Text for people: what came from a log or a user stays text, and times read as Kubernetes writes them."""

from collections.abc import Iterable
from datetime import UTC, datetime


def printable(text: str, limit: int = 300) -> str:
    """One line with no control characters, at most `limit` characters long."""
    text = text[: limit + 1]
    if not text.isprintable():
        text = "".join(char if char.isprintable() else " " if char.isspace() else "?" for char in text)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def duration(seconds: float) -> str:
    hours, rest = divmod(round(seconds, 3), 3600)
    minutes, rest = divmod(rest, 60)
    parts = ((hours, "h"), (minutes, "m"), (round(rest, 3), "s"))
    return "".join(f"{amount:g}{unit}" for amount, unit in parts if amount) or "0s"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def listed(names: Iterable[str], most: int = 5) -> str:
    found = list(names)
    return ", ".join(found[:most]) + (f" and {len(found) - most} more" if len(found) > most else "")
