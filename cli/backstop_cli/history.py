"""`history`."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import Annotated, Any

import typer

from backstop_cli import options, printing, timeline
from backstop_cli import summary as figures
from backstop_core.errors import BackstopError

CSV_COLUMNS = ("name", "node", "state", "startedAt", "endedAt", "drill", "observed", "gpuHours")
CSV_FAULT_COLUMNS = ("reason", "xid", "device", "serial", "message")
CSV_JOB_COLUMNS = ("affected", "evicted", "wouldEvict")


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"
    CSV = "csv"


def history(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", hidden=True)] = None,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Leave out what ended before this, such as 7d or 2026-12-01.")
    ] = None,
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", metavar="NAME", help="Only what stopped this namespace's jobs.")
    ] = None,
    summary: Annotated[bool, typer.Option("--summary", help="Counts and times, in place of the timeline.")] = False,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    output: Annotated[
        Format, typer.Option("--output", "-o", metavar="text|json|csv", help="Output format.")
    ] = Format.TEXT,
) -> None:
    """Show past and open incidents.

    Each has its faults, the jobs that they hit, and who was evicted. NAME is that of a node or a job, or is KIND/NAME.
    With rights in one namespace, you see what happened to its jobs.
    """
    import asyncio

    from backstop_cli import past
    from backstop_reconciler.status import history as report
    from backstop_reconciler.status.summary import cost

    now = datetime.now(UTC)
    question = past.Question(name, _start(since, now) if since is not None else None, namespace, now)
    with printing.progress("Reading the history"):
        answer = asyncio.run(past.ask(question, summary, kubeconfig, context))
    past.warn_of(answer.unread)
    if summary:
        {Format.JSON: _summary_as_json, Format.CSV: figures.as_csv, Format.TEXT: figures.show}[output](answer.summary)
        return
    incidents = [report.described(incident, now) for incident in answer.incidents]
    if output != Format.TEXT:
        (_as_json if output == Format.JSON else _as_csv)(incidents)
        return
    page = printing.Page()
    if not incidents:
        page.line("No incidents.")
    timeline.show(page, incidents)
    if answer.is_about_jobs:
        timeline.show_cost(page, incidents, cost(answer.incidents, now))


def _start(text: str, now: datetime) -> datetime:
    from backstop_core import settings

    try:
        if text[:4].isdecimal() and text[4:5] == "-":
            given = datetime.fromisoformat(text)
            return given if given.tzinfo else given.replace(tzinfo=UTC)
        return now - timedelta(seconds=min(settings.seconds(text), now.timestamp()))
    except ValueError as error:
        raise BackstopError(
            f"--since {text}: should be a duration such as 12h or 7d, or a date such as 2026-12-01"
        ) from error


def _as_json(incidents: Sequence[dict[str, Any]]) -> None:
    printing.as_json({"incidents": incidents})


def _summary_as_json(counts: dict[str, Any]) -> None:
    printing.as_json({"summary": counts})


def _as_csv(incidents: Sequence[dict[str, Any]]) -> None:
    def row(incident: dict[str, Any]) -> Iterator[object]:
        yield from (incident[name] for name in CSV_COLUMNS)
        for name in CSV_FAULT_COLUMNS:
            yield " | ".join(str(fault[name]) for fault in incident["faults"] if fault[name] not in (None, ""))
        yield from (" ".join(incident[name]) for name in CSV_JOB_COLUMNS)

    printing.as_csv([(*CSV_COLUMNS, *CSV_FAULT_COLUMNS, *CSV_JOB_COLUMNS), *map(row, incidents)])
