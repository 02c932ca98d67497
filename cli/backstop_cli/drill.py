"""`drill`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from backstop_cli import options, printing
from backstop_core.errors import BackstopError
from backstop_core.text import duration, listed, timestamp


def drill(
    nodes: options.Nodes = None,
    selector: options.Selector = "",
    confirm: Annotated[bool, typer.Option("--confirm", help="Do it: jobs are really requeued and preempted.")] = False,
    length: Annotated[
        str, typer.Option("--for", metavar="DURATION", help="It then ends by itself. At most 1h.")
    ] = "2m",
    config: options.ClusterConfig = None,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    output: options.Output = options.Format.TEXT,
) -> None:
    """Rehearse the failure of all GPUs of some nodes. Without --confirm it only shows the plan.

    Exit 1 if the drill has begun and their jobs are not being moved.
    """
    import asyncio

    from backstop_core import faults

    named = options.require_nodes(nodes, selector)
    if not 1 <= (seconds := options.seconds("--for", length)) <= faults.MAX_DRILL_SECONDS:
        raise BackstopError(f"--for {length}: should be from 1s to {duration(faults.MAX_DRILL_SECONDS)}")
    with printing.progress("Reading the cluster"):
        plan = asyncio.run(_run(named, selector, seconds if confirm else 0, config, kubeconfig, context))
    (printing.as_json if output == options.Format.JSON else _show)(plan)
    raise typer.Exit(bool(plan["until"] and plan["heldBack"]))


async def _run(
    named: list[str], selector: str, seconds: float, config: Path | None, kubeconfig: Path | None, context: str | None
) -> Any:
    from backstop_agent.commands import drill as drill_command
    from backstop_cli import cluster
    from backstop_core.kube import Kube
    from backstop_reconciler.cluster import node_selection
    from backstop_reconciler.status import drill as report
    from backstop_reconciler.status import problems

    async with await Kube.connect(kubeconfig, context) as kube:
        subject, view = await cluster.look(kube, config)
        nodes = [node.name for node in await node_selection.select(kube, named, selector)]
        held_back = next(filter(None, (problems.held_back(view, subject, node) for node in nodes)), "")
        plan = report.preview(view, *nodes) | {"heldBack": held_back}
        return plan | {"until": timestamp(await drill_command.start(kube, nodes, seconds)) if seconds else None}


def _show(plan: dict[str, Any]) -> None:
    page, nodes = printing.Page(), listed(plan["nodes"])
    steps = [("fence", nodes, "")]
    steps += [("hold", hold["queue"], hold["holds"]) for hold in plan["holds"]]
    steps += [("requeue", entry["workload"], entry["plan"]) for entry in plan["requeues"]]
    steps += [("restart", entry["job"], entry["plan"]) for entry in plan["restarts"]]
    steps += [("leave", entry["workload"], entry["why"]) for entry in plan["leftAlone"]]
    page.table(f"If every GPU of {nodes} failed now", steps)
    page.line()
    if plan["wouldOpenBreaker"]:
        page.line(("A real failure of so many nodes would open the breaker, and move no job until `resume`", "warning"))
    if plan["heldBack"]:
        page.line((f"As things are, no job is moved, since {plan['heldBack']}", "warning"))
    if plan["until"]:
        clear = "; ".join(f"gpu-backstop clear {node}" for node in plan["nodes"])
        page.line(f"The drill has begun, and ends by itself at {plan['until']}. To end it now: {clear}")
    else:
        page.line("Nothing was changed. To do it for real, add --confirm.")
