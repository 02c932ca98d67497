"""`explain`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from backstop_cli import options, printing
from backstop_core.text import listed


def explain(
    name: Annotated[str, typer.Argument(metavar="WORKLOAD", help="A Workload's name, its job's, or KIND/NAME.")],
    namespace: Annotated[str | None, typer.Option("--namespace", "-n", help="Default: the context's.")] = None,
    config: options.ClusterConfig = None,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    output: options.Output = options.Format.TEXT,
) -> None:
    """Tell one job's story: where it stands, what was done to it, and what comes next."""
    import asyncio

    story = asyncio.run(_read(name, namespace, config, kubeconfig, context))
    (printing.as_json if output == options.Format.JSON else _show)(story)


async def _read(
    name: str, namespace: str | None, config: Path | None, kubeconfig: Path | None, context: str | None
) -> Any:
    from backstop_cli import cluster
    from backstop_core import events
    from backstop_core.kube import Kube
    from backstop_reconciler.status import explain as report

    async with await Kube.connect(kubeconfig, context) as kube:
        subject, view = await cluster.look(kube, config)
        workload = report.find(view, name, namespace or kube.namespace)
        return report.story(subject, view, workload) | {"events": await events.about(kube, workload.ref)}


def _show(story: dict[str, Any]) -> None:
    page, kueue, recovery = printing.Page(), story["kueue"], story["recovery"]
    facts = {
        "State": story["state"],
        "Queue": f"{story['queue'] or 'missing'}, priority {story['priority']}",
        "Asks for": ", ".join(f"{count} {name}" for name, count in story["gpus"].items()),
        "Guaranteed": "no, it borrows"
        if story["borrowing"]
        else story["guaranteedBy"] and f"by {story['guaranteedBy']}",
        "Never moved": story["leftAloneBecause"],
        "Turned back": story["turnedBackBecause"],
        "Recovery": recovery and f"{recovery['outcome'] or recovery['phase']}; {recovery['cause']}",
        "Kueue alone": kueue and " ".join((kueue["outcome"], listed(kueue["victims"]), "; ".join(kueue["reasons"]))),
        "Next": story["next"],
    }
    page.table(
        f"Workload {story['workload']}" + (f" of {story['job']}" if story["job"] else ""),
        (f for f in facts.items() if f[1]),
    )
    page.table("Findings", ((f["code"], f"{f['message']}. Fix: {f['fix']}") for f in story["findings"]))
    page.table("Pods", (pod.values() for pod in sorted(story["pods"], key=lambda pod: pod["nodeState"] == "healthy")))
    page.table("Events", (event.values() for event in story["events"][-printing.SHOWN :]))
