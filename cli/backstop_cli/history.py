"""`history`."""

import sys
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from backstop_cli import options, printing
from backstop_core.errors import BackstopError
from backstop_core.text import counted, duration, listed, printable

CSV_COLUMNS = ("name", "node", "state", "startedAt", "endedAt", "drill", "observed", "gpuHours")
CSV_FAULT_COLUMNS = ("reason", "xid", "device", "serial", "message")
CSV_JOB_COLUMNS = ("affected", "evicted", "wouldEvict")
TIMES = {"secondsToRecover": "Time to recover a job", "secondsToRepair": "Time to repair a node"}


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"
    CSV = "csv"


def history(
    node: Annotated[str | None, typer.Argument(metavar="[NODE]", hidden=True)] = None,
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
    """Show past and open incidents: the faults, the jobs that they hit, and who was evicted."""
    import asyncio

    from backstop_reconciler.status import history as report

    now = datetime.now(UTC)
    start = _start(since, now) if since is not None else None
    everything, unread = asyncio.run(_read(kubeconfig, context))
    for cause in unread:
        print(printable(f"gpu-backstop: left out GPUIncident {cause}"), file=sys.stderr)
    found = report.selected(everything, node and node.removeprefix("node/"), start, namespace)
    if summary:
        counts = report.summary(found, now)
        {Format.JSON: _summary_as_json, Format.CSV: _summary_as_csv, Format.TEXT: _show_summary}[output](counts)
    else:
        incidents = [report.described(incident, now) for incident in found]
        {Format.JSON: _as_json, Format.CSV: _as_csv, Format.TEXT: _show}[output](incidents)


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


async def _read(kubeconfig: Path | None, context: str | None) -> Any:
    from backstop_core.kube import Kube
    from backstop_reconciler.cluster.inputs import live

    async with await Kube.connect(kubeconfig, context) as kube:
        return await live.read(kube)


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


def _summary_as_csv(counts: dict[str, Any]) -> None:
    rows: list[tuple[object, ...]] = [("section", "name", "field", "value")]
    for section, value in counts.items():
        if isinstance(value, list):
            for (_, name), *fields in (entry.items() for entry in value):
                rows += [(section, name, key, " ".join(its) if isinstance(its, list) else its) for key, its in fields]
        else:
            rows += [(section, "", *pair) for pair in (value if isinstance(value, dict) else {"": value}).items()]
    printing.as_csv(rows)


def _job_in_words(job: dict[str, Any]) -> str:
    stopped = f"{job['job']} ({job['gpus']} GPUs of {job['queue'] or 'no queue'})"
    if job["how"] in ("LeftAlone", "WouldRequeue", "WouldEvict"):
        return f"{stopped}: {job['why']}"
    after = f"{job['outcome'] or 'waited'} after {duration(job['seconds'])}" if job["until"] else "still waits"
    return f"{stopped}: {after}" + (f". {job['why']}" if job["how"] in ("Parked", "Preempted") else "")


def _timeline(incident: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    for fault in incident["faults"]:
        serial = f" (serial {fault['serial']})" if fault["serial"] else ""
        yield fault["since"], fault["severity"], f"{fault['device']}{serial}: {fault['message']}"
    if others := incident["together"]:
        yield incident["startedAt"], "Together", f"with {listed(others)}, in domain {incident['domain']}"
    for hold in incident["holds"]:
        words = f"up to {hold['amount']} {hold['resource']} in {hold['queue']}"
        yield incident["startedAt"], "WouldHold" if hold["observed"] else "Held", words
    yield from (
        (job["since"], job["how"], _job_in_words(job)) for job in incident["recoveries"] + incident["evictions"]
    )
    yield from ((step["at"], step["phase"], step["why"]) for step in incident["repairs"])
    if incident["endedAt"]:
        yield incident["endedAt"], incident["state"], f"{incident['gpuHours']:.2f} GPU-hours lay idle"


def _show(incidents: Sequence[dict[str, Any]]) -> None:
    page = printing.Page()
    if not incidents:
        page.line("No incidents.")
    elif len(incidents) > printing.SHOWN:
        page.line(f"The latest {printing.SHOWN} of {len(incidents)} incidents; -o json lists all.")
    for incident in incidents[-printing.SHOWN :]:
        marks = {
            "a drill": incident["drill"],
            "maintenance": incident["maintenance"],
            "in observe mode": incident["observed"],
            "still open": not incident["endedAt"],
            f"opened again {counted(incident['repeats'], 'time')}": incident["repeats"],
            "too long to record whole": incident["cut"],
        }
        title = ", ".join((incident["node"], *(words for words, applies in marks.items() if applies)))
        page.table(title, sorted(_timeline(incident), key=lambda row: row[0]))


def _show_summary(counts: dict[str, Any]) -> None:
    page, would = printing.Page(), counts["enforceWouldHave"]
    page.line(
        f"{counted(counts['incidents'], 'incident')}, {counts['open']} still open, ",
        f"and {counted(counts['drills'], 'drill')}. ",
        f"{counts['gpuHours']:.1f} GPU-hours lay idle.",
    )
    if counts["maintenance"]:
        page.line(f"Not counted here: maintenance of a node, {counted(counts['maintenance'], 'time')}.")
    page.table("Faults by kind", counts["faultsByKind"].items())
    page.table("Faults by reason", counts["faultsByReason"].items())
    for key, title in TIMES.items():
        spread = counts[key]
        if spread["count"]:
            times = ((name, duration(round(spread[name], 1))) for name in ("median", "p90", "max"))
            page.table(f"{title}, of {spread['count']}", times)
    page.table("Nodes that failed again", ((r["node"], counted(r["incidents"], "time")) for r in counts["repeatNodes"]))
    page.table(
        "GPUs that failed again, by serial",
        ((r["serial"], counted(r["incidents"], "time"), listed(r["nodes"])) for r in counts["repeatGpus"]),
    )
    page.table(
        "Losses by queue",
        (
            (r["queue"], f"{r['affected']} hit", f"{r['evicted']} evicted", f"{r['gpuHours']:.2f} GPU-hours")
            for r in counts["queues"]
        ),
    )
    if would["fenced"]:
        page.title("In place of observe mode, enforce would have")
        page.line(
            f"  fenced a node {counted(would['fenced'], 'time')}, requeued {counted(would['requeued'], 'job')} ",
            f"and, by its forecast, evicted {counted(would['evicted'], 'borrower')}.",
        )
