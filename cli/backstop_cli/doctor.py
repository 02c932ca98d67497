"""`doctor`."""

import dataclasses
import itertools
import json
import re
import shlex
import time
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from backstop_cli import options, printing
from backstop_core.errors import BackstopError
from backstop_core.text import counted, listed

if TYPE_CHECKING:
    from backstop_reconciler.cluster.inputs.collector import Collector
    from backstop_reconciler.model.findings import Report


def doctor(
    files: Annotated[
        list[Path] | None,
        typer.Option("--filename", "-f", metavar="PATH", help="A manifest, dump or folder; - is stdin. Repeatable."),
    ] = None,
    config: options.ClusterConfig = None,
    volcano_version: Annotated[
        str | None, typer.Option(metavar="VERSION", help="Default: the setting, or the tag of its scheduler's image.")
    ] = None,
    volcano_namespace: options.VolcanoNamespace = "",
    namespace: options.Filter = None,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    output: options.Output = options.Format.TEXT,
) -> None:
    """Say whether reclaim will work, and if not, why.

    It reads the cluster, or files. A manifest with no namespace is in that of -n. Exit 1 on a warning or an error.
    """
    import asyncio
    import gc

    from backstop_cli import cluster
    from backstop_core import settings_file
    from backstop_reconciler.cluster.inputs import files as from_files
    from backstop_reconciler.status.doctor import examine

    # A large dump is millions of objects with no cycle among them.
    gc.disable()
    with printing.progress("Reading the files" if files else "Reading the cluster"):
        if files:
            collector = from_files.collect(files, namespace or "default")
        else:
            collector = asyncio.run(_live(kubeconfig, context, volcano_namespace, namespace or ""))
        collector.scheduler_namespace = volcano_namespace
        subject = collector.subject(live=not files)
    snapshot = subject.snapshot
    if files and not (
        collector.has_queues
        or any(part.index for part in snapshot.parts.values())
        or (subject.unqueued and snapshot.nodes)
    ):
        nothing = f"{listed(map(str, files))}: no queue of Kueue or Volcano, so there is nothing to judge"
        raise BackstopError(next((note.message for note in subject.notes if note.code == "file-unreadable"), nothing))
    settings = cluster.settings_of(collector, config)
    if volcano_version:
        stated = settings_file.parse(json.dumps({"volcano": {"version": volcano_version}}), "--volcano-version")
        settings = settings.model_copy(update={"volcano": stated.volcano})
    with printing.progress("Judging the queues and rehearsing failures", after=0.5):
        report = examine(subject, settings, time.time())
    if namespace:
        report = _within(report, namespace)
    if output == options.Format.JSON:
        public = ("code", "severity", "object", "message", "fix")
        findings = [
            {name: getattr(f, name) for name in public} | {"patches": list(map(dataclasses.asdict, f.patches))}
            for f in report.findings
        ]
        private = ("by_label", "needs_topology")
        guarantees = [{k: v for k, v in dataclasses.asdict(g).items() if k not in private} for g in report.guarantees]
        printing.as_json({**dataclasses.asdict(report), "findings": findings, "guarantees": guarantees})
    else:
        _show(report)
    raise typer.Exit(any(finding.severity != "info" for finding in report.findings))


async def _live(kubeconfig: Path | None, context: str | None, volcano_namespace: str, namespace: str) -> "Collector":
    from backstop_core.kube import Kube
    from backstop_reconciler.cluster.inputs.live import Reader

    async with await Kube.connect(kubeconfig, context) as kube:
        reader = Reader(kube, volcano_namespace or "volcano-system", namespace)
        await reader.read()
        await reader.read_limits()
        reader.require_scheduler()
        await reader.check_leader(time.time())
        await reader.check_rights()
    return reader.collector


def _within(report: "Report", namespace: str) -> "Report":
    spaces = ((finding, re.fullmatch(r"\w+/([^/]+)/[^/]+", finding.object)) for finding in report.findings)
    findings = (finding for finding, space in spaces if not space or space[1] == namespace)
    pending = (entry for entry in report.pending if entry.workload.startswith(f"{namespace}/"))
    admitted = tuple(name for name in report.admitted if name.startswith(f"{namespace}/"))
    return dataclasses.replace(report, findings=tuple(findings), pending=tuple(pending), admitted=admitted)


def _show(report: "Report") -> None:
    page = printing.Page()
    tally = Counter(finding.severity for finding in report.findings)
    summary = [counted(tally[kind], kind) for kind in ("error", "warning") if tally[kind]]
    notes = f"No error or warning in what was checked, but see {counted(tally['info'], 'note')}"
    page.title(f"Found {' and '.join(summary)}" if summary else notes if tally["info"] else "No problem found")
    for _, group in itertools.groupby(report.findings, key=lambda finding: finding.code):
        findings = list(group)
        for finding in findings[: printing.SHOWN]:
            page.line("  ", (finding.severity, finding.severity), f"  {finding.code}  {finding.object}")
            page.line(f"    {finding.message}")
            page.line(f"    Fix: {finding.fix}")
            for patch in finding.patches:
                command = ["kubectl", "patch", patch.kind.lower(), patch.name, "--type=json", "-p"]
                page.line("      ", shlex.join([*command, json.dumps(patch.patch, separators=(",", ":"))]))
        page.more(len(findings))
    page.table("Manifests that are expected to be admitted, in the order given", ([name] for name in report.admitted))
    pending = sorted(report.pending, key=lambda entry: entry.outcome != "blocked")
    page.table(
        "Waiting jobs, and what the scheduler alone would do",
        (
            (p.outcome, p.workload, f"preempts {listed(p.victims)}" if p.victims else "; ".join(p.reasons))
            for p in pending
        ),
    )
    page.table(
        "If a GPU failed now under each queue's largest guaranteed job",
        (
            (g.outcome, g.queue, g.workload + (f" on {g.node}" if g.node else ""), g.message)
            for g in sorted(report.guarantees, key=lambda g: (g.outcome == "idle", g.outcome == "recovers"))
        ),
    )
