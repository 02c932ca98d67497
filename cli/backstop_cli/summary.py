"""The output of `history --summary`."""

from datetime import datetime
from typing import Any

from backstop_cli import printing
from backstop_core.text import counted, listed

TIMES = {"secondsToRecover": "Time to recover a job", "secondsToRepair": "Time to repair a node"}


def as_csv(counts: dict[str, Any]) -> None:
    rows: list[tuple[object, ...]] = [("section", "name", "field", "value")]
    for section, value in counts.items():
        if isinstance(value, list):
            for (_, name), *fields in (entry.items() for entry in value):
                rows += [(section, name, key, " ".join(its) if isinstance(its, list) else its) for key, its in fields]
        else:
            rows += [(section, "", *pair) for pair in (value if isinstance(value, dict) else {"": value}).items()]
    printing.as_csv(rows)


def show(counts: dict[str, Any]) -> None:
    page, period = printing.Page(), counts["period"]
    length = datetime.fromisoformat(period["to"]) - datetime.fromisoformat(period["from"])
    span = f"{length.total_seconds() / 86400:.1f} days" if length.days else printing.roughly(length.total_seconds())
    page.title(f"From {period['from']} to {period['to']} ({span})")
    page.line(
        f"{counted(counts['incidents'], 'failure')}, of which {counts['open']} still open. ",
        f"{counts['gpuHours']:,.2f} GPU-hours lay idle." if counts["gpuHours"] else "",
    )
    for key, what in (("drills", "a drill"), ("maintenance", "maintenance of a node"), ("stalls", "a stalled job")):
        if counts[key]:
            page.line(f"Not counted here: {what}, {counted(counts[key], 'time')}.")
    _show_fleet(page, counts)
    _show_tables(page, counts)


def _show_fleet(page: printing.Page, counts: dict[str, Any]) -> None:
    most = counts["mostDown"]
    if counts["availability"] is not None:
        page.line(f"Availability was {counts['availability']:.3%}, on today's {counted(counts['gpus'], 'GPU')}.")
    if most["gpus"]:
        spare = "" if most["spareQuota"] is None else f" The spare quota is {counted(most['spareQuota'], 'GPU')}."
        page.line(f"The most GPUs down at once were {most['gpus']}, at {most['at']}.{spare}")

    def between(model: dict[str, Any]) -> str:
        if not model["failures"]:
            return ""
        each = f", or {hours:,.1f} GPU-hours" if (hours := model["gpuHoursBetweenFailures"]) else ""
        return f"one every {model['hoursBetweenFailures']:,.2f} hours{each}"

    page.table(
        "Time between failures, by GPU model",
        (
            (m["model"], counted(m["gpus"], "GPU"), counted(m["failures"], "failure"), between(m))
            for m in counts["models"]
        ),
    )


def _show_tables(page: printing.Page, counts: dict[str, Any]) -> None:
    page.table("Faults by kind", counts["faultsByKind"].items())
    page.table("Faults by reason", counts["faultsByReason"].items())
    for key, title in TIMES.items():
        spread = counts[key]
        if spread["count"]:
            times = ((name, printing.roughly(spread[name])) for name in ("median", "p90", "max"))
            page.table(f"{title}, from {counted(spread['count'], 'case')}", times)
    page.table("Nodes that failed again", ((r["node"], counted(r["incidents"], "time")) for r in counts["repeatNodes"]))
    page.table("Nodes that keep failing jobs now", ((r["node"], r["message"]) for r in counts["suspectNodes"]))
    page.table(
        "GPUs that failed again, by serial",
        ((r["serial"], counted(r["incidents"], "time"), listed(r["nodes"])) for r in counts["repeatGpus"]),
    )
    page.table(
        "Losses by queue",
        (
            (
                r["queue"] or "no queue",
                f"{r['affected']} hit by a fault",
                f"{r['evicted']} evicted",
                f"{r['gpuHours']:.2f} GPU-hours",
            )
            for r in counts["queues"]
        ),
    )
    if (would := counts["enforceWouldHave"])["fenced"]:
        page.title("In place of observe mode, enforce would have")
        page.line(
            f"  fenced a node {counted(would['fenced'], 'time')}, requeued {counted(would['requeued'], 'job')} ",
            f"and, by its forecast, evicted {counted(would['evicted'], 'borrower')}.",
        )
