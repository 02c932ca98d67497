"""`status`."""

from collections import Counter
from pathlib import Path
from typing import Any

import typer

from backstop_cli import options, printing
from backstop_core.text import counted


def status(
    namespace: options.Filter = None,
    config: options.ClusterConfig = None,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    output: options.Output = options.Format.TEXT,
) -> None:
    """Show faults, fences, holds, recoveries and the breaker. Exit 1 if a node has failed or the breaker is open."""
    import asyncio

    found = asyncio.run(_read(namespace, config, kubeconfig, context))
    (printing.as_json if output == options.Format.JSON else show)(found)
    raise typer.Exit(found["breaker"]["open"] or any(node["state"] in ("fenced", "failed") for node in found["nodes"]))


async def _read(namespace: str | None, config: Path | None, kubeconfig: Path | None, context: str | None) -> Any:
    from backstop_cli import cluster
    from backstop_core.kube import Kube
    from backstop_reconciler.status import overview as report

    async with await Kube.connect(kubeconfig, context) as kube:
        _, view = await cluster.look(kube, config, pods=False)
    return report.status(view, namespace)


def show(found: dict[str, Any]) -> None:
    from backstop_reconciler.status.overview import STATES, fleet_map

    page, tally = printing.Page(), Counter(node["state"] for node in found["nodes"])
    page.line(f"Mode: {found['mode']}. Breaker: ", ("OPEN", "OPEN") if found["breaker"]["open"] else "closed", ".")
    each, rows = fleet_map(found["nodes"])
    legend = ", ".join(f"{tally[state]} {state} ({mark})" for state, mark in STATES.items() if tally[state])
    page.title(counted(len(found["nodes"]), "GPU node") + (f": {legend}" if legend else ""))
    if each > 1:
        page.line(f"  Each cell shows the worst of {each} nodes.")
    width = max((len(name) for name, _ in rows), default=0)
    for name, cells in rows:
        page.line(
            f"  {name:{width}}  ", *((STATES[cell] + " " * (at % 10 == 9), cell) for at, cell in enumerate(cells))
        )
    faults = sorted(found["faults"], key=lambda fault: fault["severity"] != "failed")
    page.table("Faults", ([f[key] for key in ("severity", "node", "device", "since", "message")] for f in faults))
    page.table(
        "Holds",
        (
            (
                h["queue"],
                f"{h['amount']} {h['resource']}",
                h["flavor"],
                "kept for a recovery" if h["earmark"] else "lost",
            )
            for h in found["holds"]
        ),
    )
    page.table(
        "Recoveries", ((r["workload"], r["outcome"] or r["phase"], r["since"], r["cause"]) for r in found["recoveries"])
    )
    page.table("Turned back by the node-fit check", (entry.values() for entry in found["turnedBack"]))
