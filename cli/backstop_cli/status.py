"""`status`."""

import contextlib
import gc
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from backstop_cli import options, printing
from backstop_core.errors import BackstopError
from backstop_core.text import counted, listed

WATCH_SECONDS = 2


def status(
    namespace: options.Filter = None,
    config: options.ClusterConfig = None,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    output: options.Output = options.Format.TEXT,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Show it again on each change, until Ctrl-C.")] = False,
) -> None:
    """Show what is down, and why.

    It lists jobs, nodes, faults, holds and the breaker.

    Exit 1 if a guaranteed job is down, a gang is stalled, a node has failed, offers fewer GPUs than it has or is not
    watched, the breaker is open, all action is paused or no reconciler leads.
    """
    import asyncio

    def read() -> Any:
        return asyncio.run(_read(namespace, config, kubeconfig, context))

    with printing.progress("Reading the cluster"):
        found = read()
    if watch:
        with contextlib.suppress(KeyboardInterrupt):
            _watch(found, read, output)
        return
    (printing.as_json if output == options.Format.JSON else show)(found)
    raise typer.Exit(not _is_well(found))


def _watch(found: dict[str, Any], read: Callable[[], Any], output: options.Format) -> None:
    shown, took = None, 0.0
    while True:
        if found != shown and output == options.Format.JSON:
            printing.as_json(found)
        elif found != shown:
            page = printing.Page()
            page.clear()
            page.title(f"Changed at {time.strftime('%H:%M:%S')}. Ctrl-C ends the watch.")
            if "error" in found:
                page.line((f"Cannot read the cluster: {found['error']}", "error"))
            else:
                show(found)
        shown = found
        # Each look lists the cluster, so a large one is asked less often.
        time.sleep(max(WATCH_SECONDS, 4 * took))
        gc.collect()
        began = time.monotonic()
        try:
            found = read()
        except BackstopError as error:
            found = {"error": str(error)}
        took = min(time.monotonic() - began, 15)


def _is_well(found: dict[str, Any]) -> bool:
    failed = any(node["state"] in ("fenced", "failed") for node in found["nodes"]) or found["shortages"]
    is_down = any(job["guaranteed"] for job in found["down"]) or found["stalled"]
    cannot_tell = found["unwatched"] or not (found["nodes"] or "/api/v1/nodes" in found["notRead"])
    cannot_act = found["breaker"]["open"] or found["paused"] or found["leader"] == ""
    return not (failed or is_down or cannot_tell or cannot_act)


async def _read(namespace: str | None, config: Path | None, kubeconfig: Path | None, context: str | None) -> Any:
    from backstop_cli import cluster
    from backstop_core.kube import Kube
    from backstop_reconciler.status import overview as report

    async with await Kube.connect(kubeconfig, context) as kube:
        subject, view = await cluster.look(kube, config, pods=False, namespace=namespace or "")
    return report.status(view, namespace, subject)


def _in_words(fault: dict[str, Any]) -> str:
    from backstop_core.repairs import ADVICE

    left = fault.get("returnsIn")
    if left is not None:
        return f"Repaired; returns in {left} s. It was: {fault['message']}"
    advice = ADVICE.get(fault.get("repair", ""))
    return f"{fault['message']}. {advice}" if advice else str(fault["message"])


def _down(job: dict[str, Any]) -> tuple[str, ...]:
    return job["job"], "guaranteed" if job["guaranteed"] else "borrowing", job["reason"], job["message"]


def _holds(holds: list[dict[str, Any]]) -> Iterator[tuple[str, ...]]:
    """One row for all that a queue holds for one purpose."""
    amounts = Counter[tuple[str, str, str, str]]()
    for hold in holds:
        why = "kept for a recovery" if hold["earmark"] else f"lost on {listed(hold.get('nodes') or ['no node now'])}"
        amounts[hold["queue"], hold["resource"], hold["flavor"], why] += hold["amount"]
    return (
        (queue, f"{amount} {resource}", f"of flavor {flavor}", why)
        for (queue, resource, flavor, why), amount in amounts.items()
    )


def _unwatched(entries: list[dict[str, str]]) -> Iterator[tuple[str, str]]:
    """One row for each cause, since it is often the same across the fleet."""
    for why in dict.fromkeys(entry["why"] for entry in entries):
        yield listed(entry["node"] for entry in entries if entry["why"] == why), why


def show(found: dict[str, Any]) -> None:
    page = printing.Page()
    _show_reconciler(page, found)
    _show_fleet(page, found)
    _show_map(page, found["nodes"])
    _show_tables(page, found)


def _show_reconciler(page: printing.Page, found: dict[str, Any]) -> None:
    unread, leader = found.get("notRead", ()), found.get("leader")
    known = not any(path.endswith("/configmaps") for path in unread)
    breaker = ("OPEN", "OPEN") if found["breaker"]["open"] else "closed" if known else "unknown"
    leads = ("NONE, so no job is recovered", "OPEN") if leader == "" else leader or "unknown"
    mode = "paused" if found["paused"] else found["mode"] if known else "unknown"
    page.line(f"Mode: {mode}. Breaker: ", breaker, ". Leader: ", leads, ".")
    if found["paused"]:
        page.line(("PAUSED, so no further node is fenced and no job is moved. To go on: gpu-backstop resume", "OPEN"))
    if unread:
        page.line((f"You may not read all of: {', '.join(unread)}", "warning"))
    if error := found.get("history", {}).get("error"):
        page.line((f"History is not being recorded: {error}. Recovery goes on.", "warning"))


def _show_fleet(page: printing.Page, found: dict[str, Any]) -> None:
    from backstop_reconciler.status.overview import STATES

    tally = Counter(node["state"] for node in found["nodes"])
    legend = ", ".join(
        f"{tally[state]} {printing.NODE_STATES.get(state, state)} ({mark})"
        for state, mark in STATES.items()
        if tally[state]
    )
    if "/api/v1/nodes" not in found.get("notRead", ()):
        page.title(counted(len(found["nodes"]), "GPU node") + (f": {legend}" if legend else ", so nothing is watched"))
    if away := [node["name"] for node in found["nodes"] if node["state"] == "away"]:
        page.line(f"  Not ready or cordoned: {listed(away)}")
    if ignored := found.get("ignored"):
        page.line((f"  Ignored by label, and so never fenced: {listed(ignored)}", "warning"))
    observed = found.get("observed", ())
    if len(observed) != (len(found["nodes"]) if found["mode"] == "observe" else 0):
        enforcing = len(found["nodes"]) - len(observed)
        page.line(f"  By their labels, {enforcing} enforce. In observe mode: {listed(observed) or 'none'}")


def _show_map(page: printing.Page, nodes: list[dict[str, Any]]) -> None:
    from backstop_reconciler.status.overview import STATES, fleet_map

    each, rows = fleet_map(nodes)
    if rows:
        page.line(f"  Each mark is {f'the worst of {each} nodes' if each > 1 else 'one node'}:")
    width = max((len(name) for name, _ in rows), default=0)
    for name, cells in rows:
        marks = ((f"{STATES[cell]} " if at % 10 == 9 else STATES[cell], cell) for at, cell in enumerate(cells))
        page.line(f"  {name:{width}}  ", *marks)


def _show_tables(page: printing.Page, found: dict[str, Any]) -> None:
    page.table("Jobs that are down", map(_down, found["down"]))
    page.table("Gangs that are stalled", ((job["job"], job["since"], job["message"]) for job in found["stalled"]))
    page.table("Nodes that keep failing jobs", ((entry["node"], entry["message"]) for entry in found["suspectNodes"]))
    page.table("Pods outside any queue that hold a failed GPU", (entry.values() for entry in found["unqueued"]))
    page.table("Nodes that lack GPUs", ((entry["node"], entry["message"]) for entry in found["shortages"]))
    page.table("Nodes on which a fault could go unnoticed", _unwatched(found["unwatched"]))
    faults = sorted(found["faults"], key=lambda fault: fault["severity"] != "failed")
    page.table("Faults", ((f["severity"], f["node"], f["device"], f["since"], _in_words(f)) for f in faults))
    page.table("Repairs", ((r["phase"], r["node"], r["why"]) for r in found.get("repairs", ()) if r["since"]))
    for stall in found["stalledUpgrades"]:
        page.line((f"{stall['message']}. To end that:", "warning"))
        page.line(f"  {stall['fix']}")
    page.table(
        "Maintenance", ((m["node"], m["state"], m["by"] or "no deadline", m["reason"]) for m in found["maintenance"])
    )
    page.table("Jobs on those nodes", ((job["job"], listed(job["nodes"]), job["plan"]) for job in found["moves"]))
    page.table("Quota that is held, by queue", _holds(found["holds"]))
    page.table(
        "Recoveries, and what caused each",
        (
            (r["workload"], printing.PHASES.get(r["state"], r["state"]), r["since"], r["cause"])
            for r in found["recoveries"]
        ),
    )
    page.table("Turned back by the node-fit check", (entry.values() for entry in found["turnedBack"]))
