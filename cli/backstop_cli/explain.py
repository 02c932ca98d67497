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
    from backstop_reconciler.model.volcano import BATCH
    from backstop_reconciler.status import explain as report

    async with await Kube.connect(kubeconfig, context) as kube:
        subject, view = await cluster.look(kube, config)
        workload = report.find(view, name, namespace or kube.namespace)
        # A vcjob outlives its PodGroups, and gets all our Events too.
        about = next((owner for owner in workload.owners if owner.api_version == BATCH), workload.ref)
        return report.story(subject, view, workload) | {"events": await events.about(kube, about)}


def _show(story: dict[str, Any]) -> None:
    page, recovery, is_gang = printing.Page(), story["recovery"], "volcano" in story
    alone = story["volcano" if is_gang else "kueue"]
    facts = {
        "State": story["state"],
        "Queue": (story["queue"] or "missing") + ("" if is_gang else f", priority {story['priority']}"),
        "Asks for": ", ".join(f"{count} {name}" for name, count in story["gpus"].items()),
        "Guaranteed": "no, it borrows"
        if story["borrowing"]
        else story["guaranteedBy"] and f"by {story['guaranteedBy']}",
        "Never moved": story["leftAloneBecause"],
        "Turned back": story["turnedBackBecause"],
        "Recovery": recovery and f"{recovery['outcome'] or recovery['phase']}; {recovery['cause']}",
        f"{'Volcano' if is_gang else 'Kueue'} alone": alone
        and " ".join((alone["outcome"], listed(alone["victims"]), "; ".join(alone["reasons"]))),
        "Next": story["next"],
    }
    page.table(
        f"{'Gang' if is_gang else 'Workload'} {story['workload']}" + (f" of {story['job']}" if story["job"] else ""),
        (f for f in facts.items() if f[1]),
    )
    page.table("Findings", ((f["code"], f"{f['message']}. Fix: {f['fix']}") for f in story["findings"]))
    page.table("Pods", (pod.values() for pod in sorted(story["pods"], key=lambda pod: pod["nodeState"] == "healthy")))
    page.table("Events", (event.values() for event in story["events"][-printing.SHOWN :]))
