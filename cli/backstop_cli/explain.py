"""`explain`."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from backstop_cli import options, printing, timeline
from backstop_core.errors import BackstopError
from backstop_core.text import listed

NODE_KINDS = ("node", "nodes", "no")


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
    """Tell a job's or a node's story.

    It says where the job stands, what has hit it, what that cost, what to set and what comes next. NAME is that of a
    job, a Workload or a node, or is KIND/NAME. Rights in the job's namespace are enough.
    """
    import asyncio

    with printing.progress("Reading the cluster"):
        story = asyncio.run(_read(name, namespace, config, kubeconfig, context))
    (printing.as_json if output == options.Format.JSON else _show_node if "node" in story else _show_job)(story)


async def _read(
    name: str, namespace: str | None, config: Path | None, kubeconfig: Path | None, context: str | None
) -> Any:
    from backstop_cli import cluster, past
    from backstop_core import events
    from backstop_core.kube import Kube
    from backstop_reconciler.planning import scheduler_list
    from backstop_reconciler.status import explain_job as report
    from backstop_reconciler.status import overview

    async with await Kube.connect(kubeconfig, context) as kube:
        namespace = namespace or kube.namespace
        subject, view = await cluster.look(kube, config, namespace=namespace)
        kind, _, bare = name.rpartition("/")
        workloads, node = report.matching(view, name, namespace), view.nodes.get(bare)
        if len(workloads) == 1:
            [workload] = workloads
            # A vcjob outlives its PodGroups, and gets all our Events too.
            about = next((o for o in workload.owners if o.group_kind in scheduler_list.kinds()), workload.ref)
            story = report.story(subject, view, workload) | {"events": await events.about(kube, about)}
            job = workload.job.name if bare == workload.ref.name else name
            return story | _history(await past.of_job(kube, job, workload.ref.namespace))
        if node and not workloads and kind.lower() in ("", *NODE_KINDS):
            return overview.node_story(view, node) | {"events": await events.about(kube, node.ref)}
        namespace = workloads[0].ref.namespace if workloads else namespace
        pods, incidents = report.pods_under(view, name, namespace), await past.of_job(kube, name, namespace)
        if not (workloads or pods or incidents):
            raise BackstopError(_not_found(name, namespace, report.namespaces_with(view, name), subject.forbidden))
        return report.outline(subject, view, f"{namespace}/{bare}", workloads, pods) | _history(incidents)


def _not_found(name: str, namespace: str, places: Sequence[str], unread: Sequence[str]) -> str:
    kind, _, bare = name.rpartition("/")
    cause = f"no {'' if kind else 'node, '}Workload or job named {name} in namespace {namespace}"
    if kind.lower() in NODE_KINDS:
        cause = f"no node named {bare}"
    elif others := [place for place in places if place != namespace]:
        cause += f"; there is one in {listed(others)}"
    return f"{cause}; you may not read all of {listed(unread)}" if unread else cause


def _history(incidents: Any) -> dict[str, Any]:
    from backstop_reconciler.status import history, summary

    now = datetime.now(UTC)
    return {"history": [history.described(i, now) for i in incidents], "cost": summary.cost(incidents, now)}


def _show_node(story: dict[str, Any]) -> None:
    page = printing.Page()
    state = printing.NODE_STATES.get(story["state"], story["state"])
    page.title(f"Node {story['node']}: {state}{', and ignored by label' if story['ignored'] else ''}")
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


def _show_job(story: dict[str, Any]) -> None:
    page = printing.Page()
    (_show_outline if "workloads" in story else _show_standing)(page, story)
    pods = sorted(story["pods"], key=lambda pod: (not pod["failedDevice"], pod["nodeState"] == "healthy"))
    page.table("Pods", map(_pod, pods))
    page.table("Events", (event.values() for event in story.get("events", [])[-printing.SHOWN :]))
    timeline.show(page, story["history"])
    timeline.show_cost(page, story["history"], story["cost"])


def _pod(pod: dict[str, str]) -> tuple[str, ...]:
    state = ("placed" if pod["node"] else "Pending") if pod["state"] == "live" else pod["state"]
    node_state = printing.NODE_STATES.get(pod["nodeState"], pod["nodeState"])
    return pod["name"], state, pod["node"], node_state, pod["failedDevice"] and f"held the failed {pod['failedDevice']}"


def _show_outline(page: printing.Page, story: dict[str, Any]) -> None:
    page.title(f"Job {story['job']}")
    if not (story["workloads"] or story["pods"]):
        page.line("  It has no pod now.")
    if not story["history"]:
        page.line("  No incident is recorded for it.")
    if not story["workloads"] and any(path.endswith("/workloads") for path in story["notRead"]):
        page.line("  Its place in the queue is not shown, since that takes the right to list Workloads.")
    page.table("Its Workloads. To see one, give its name to explain", (w.values() for w in story["workloads"]))


def _recovery(recovery: dict[str, str], state: str) -> str:
    phase = "it has quota again, and waits for its pods" if (recovery["phase"], state) == ("queued", "admitted") else ""
    words = recovery["outcome"] or phase or printing.PHASES.get(recovery["phase"], recovery["phase"])
    return f"{words}. The cause was: {recovery['cause']}"


def _show_standing(page: printing.Page, story: dict[str, Any]) -> None:
    recovery, is_gang = story["recovery"], "volcano" in story
    alone = story["volcano" if is_gang else "kueue"]
    facts = {
        "State": story["state"],
        "Queue": (story["queue"] or "missing") + ("" if is_gang else f", priority {story['priority']}"),
        "Asks for": ", ".join(f"{count} {name}" for name, count in story["gpus"].items()),
        "Guaranteed": "no, it borrows"
        if story["borrowing"]
        else story["guaranteedBy"] and f"yes, by the quota of {story['guaranteedBy']}",
        "Never moved": story["leftAloneBecause"],
        "Turned back": story["turnedBackBecause"],
        "Recovery": recovery and _recovery(recovery, story["state"]),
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
