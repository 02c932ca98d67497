"""`explain`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from backstop_cli import options, printing
from backstop_core.errors import BackstopError
from backstop_core.text import listed


def explain(
    name: Annotated[str, typer.Argument(metavar="NAME", hidden=True)],
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", metavar="NAME", help="Default: the context's.")
    ] = None,
    config: options.ClusterConfig = None,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    output: options.Output = options.Format.TEXT,
) -> None:
    """Tell a job's or a node's story: where it stands, what was done to it, and what comes next.

    NAME is that of a job, a Workload or a node, or is KIND/NAME.
    """
    import asyncio

    story = asyncio.run(_read(name, namespace, config, kubeconfig, context))
    (printing.as_json if output == options.Format.JSON else _show_node if "node" in story else _show)(story)


async def _read(
    name: str, namespace: str | None, config: Path | None, kubeconfig: Path | None, context: str | None
) -> Any:
    from backstop_cli import cluster
    from backstop_core import events
    from backstop_core.kube import Kube
    from backstop_reconciler.planning import scheduler_list
    from backstop_reconciler.status import explain_job as report
    from backstop_reconciler.status import overview

    async with await Kube.connect(kubeconfig, context) as kube:
        subject, view = await cluster.look(kube, config, namespace=namespace or kube.namespace)
        kind, _, bare = name.rpartition("/")
        node, asks_for_node = view.nodes.get(bare), kind.lower() in ("node", "nodes", "no")
        try:
            workload = report.find(view, name, namespace or kube.namespace)
        except BackstopError as error:
            if node and (asks_for_node or not kind):
                return overview.node_story(view, node) | {"events": await events.about(kube, node.ref)}
            unread = subject.forbidden
            cause = f"no node named {bare}" if asks_for_node else str(error)
            raise BackstopError(f"{cause}; you may not read all of {listed(unread)}" if unread else cause) from error
        # A vcjob outlives its PodGroups, and gets all our Events too.
        about = next((owner for owner in workload.owners if owner.group_kind in scheduler_list.kinds()), workload.ref)
        return report.story(subject, view, workload) | {"events": await events.about(kube, about)}


def _show_node(story: dict[str, Any]) -> None:
    page = printing.Page()
    page.title(f"Node {story['node']}: {story['state']}{', and ignored by label' if story['ignored'] else ''}")
    if story["suspect"]:
        page.line((f"It is a suspect. {story['suspect']}.", "warning"))
    for fault in story["faults"]:
        facts = {
            "Device": fault["device"],
            "Severity": fault["severity"],
            "Since": fault["since"],
            "Repair": fault["repair"] if fault["returnsIn"] is None else f"done; returns in {fault['returnsIn']} s",
            "Model": fault["model"],
            "Index": "" if fault["index"] is None else str(fault["index"]),
            "UUID": fault["uuid"],
            "Serial": fault["serial"],
            "Driver": fault["driver"],
            "Kernel log": fault["line"],
            "Held by": listed(fault["heldBy"]),
        }
        page.table(fault["message"], (fact for fact in facts.items() if fact[1]))
    if repair := story["repair"]:
        steps = {repair["phase"]: repair["why"], "tried": ", ".join(repair["tried"])}
        page.table("Repair", (step for step in steps.items() if step[1]))
    page.table("Jobs that it has hit", (job.values() for job in story["jobsHit"]))
    page.table("Jobs on it now", ([name] for name in story["jobsHere"]))
    gpus = (["" if value is None else value for value in gpu.values()] for gpu in story["gpus"])
    page.table(f"GPUs, on driver {story['driver'] or 'unknown'}", gpus)
    page.table("Events", (event.values() for event in story["events"][-printing.SHOWN :]))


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
        "Evicted for": (other := story["evictedFor"]) and f"{other['workload']}. {other['cause']}",
        "Next": story["next"],
        "Not readable": ", ".join(story["notRead"]),
    }
    page.table(
        f"{'Gang' if is_gang else 'Workload'} {story['workload']}" + (f" of {story['job']}" if story["job"] else ""),
        (f for f in facts.items() if f[1]),
    )
    page.table("Findings", ((f["code"], f"{f['message']}. Fix: {f['fix']}") for f in story["findings"]))
    pods = sorted(story["pods"], key=lambda pod: (not pod["failedDevice"], pod["nodeState"] == "healthy"))
    page.table(
        "Pods",
        (
            (
                p["name"],
                p["state"],
                p["node"],
                p["nodeState"],
                p["failedDevice"] and f"held the failed {p['failedDevice']}",
            )
            for p in pods
        ),
    )
    page.table("Events", (event.values() for event in story["events"][-printing.SHOWN :]))
