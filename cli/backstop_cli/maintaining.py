"""What `maintain` does and prints, once its arguments are checked."""

import asyncio
import shlex
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from backstop_cli import cluster, printing
from backstop_core import names
from backstop_core.errors import BackstopError
from backstop_core.kube import Kube
from backstop_core.text import counted, listed, timestamp
from backstop_reconciler.cluster import maintenance_requests as requests
from backstop_reconciler.cluster import node_selection
from backstop_reconciler.model.kubernetes import Node
from backstop_reconciler.model.maintenance import Request
from backstop_reconciler.planning import rehearsal
from backstop_reconciler.status import maintenance, problems

REST_FACTOR = 3
"""`--wait` lists the cluster's pods at each look, so it rests this many times as long as that took."""


@dataclass(frozen=True)
class Call:
    nodes: list[str]
    selector: str
    config: Path | None
    as_json: bool

    async def run(
        self, kubeconfig: Path | None, context: str | None, request: Request | None, dry_run: bool, wait: float | None
    ) -> int:
        """With no request, the maintenance ends. `wait` is the patience in seconds, and 0 has no limit."""
        async with await Kube.connect(kubeconfig, context) as kube:
            nodes = await node_selection.select(kube, self.nodes, self.selector)
            if not request:
                return await self._end(kube, nodes)
            if ignored := [node.name for node in nodes if node.ignored]:
                raise BackstopError(
                    f"no job is moved off a node with the label {names.IGNORE_LABEL}: {listed(ignored)}"
                )
            chosen = [node.name for node in nodes]
            found = await self._look(kube, chosen, request)
            if not self.as_json:
                _show_plan(found, request, dry_run)
            if not dry_run:
                found = await self._begin(kube, found, request, wait)
        if self.as_json:
            printing.as_json(found)
        if wait is not None:
            return not _is_empty(found)
        is_taken_up = dry_run or all(node["state"] != "requested" for node in found["nodes"])
        return bool(found["heldBack"]) or not (is_taken_up and all(job["moves"] for job in found["jobs"]))

    async def _look(self, kube: Kube, chosen: list[str], imagined: Request | None = None) -> dict[str, Any]:
        subject, view = await cluster.look(kube, self.config)
        if imagined:
            plan = rehearsal.of_maintenance(view.snapshot, view.settings, view.now, dict.fromkeys(chosen, imagined))
        else:
            plan = problems.plan(view, subject)
        nodes, held_back = view.node_index.named(chosen), (problems.held_back(view, subject, name) for name in chosen)
        return {
            "nodes": maintenance.of_nodes(view, nodes),
            "jobs": maintenance.of_jobs(view, plan, nodes),
            "heldBack": next(filter(None, held_back), ""),
        }

    async def _begin(self, kube: Kube, found: dict[str, Any], request: Request, wait: float | None) -> dict[str, Any]:
        chosen, page = [node["node"] for node in found["nodes"]], printing.Page(stderr=self.as_json)
        await requests.write(kube, chosen, request)
        nodes = await requests.answered(kube, chosen, lambda node: bool(node.maintenance or found["heldBack"]))
        if open_ := [node.name for node in nodes if not node.maintenance]:
            page.line((f"The request is on {listed(open_)}, but no reconciler has cordoned that yet.", "warning"))
        if not self.as_json:
            again = shlex.join(["-l", self.selector] if self.selector else chosen)
            page.line(f"When the work is over: gpu-backstop maintain --done {again}")
        if wait is not None:
            return await self._wait(kube, chosen, page, wait)
        return found | {"nodes": (await self._look(kube, chosen))["nodes"]}

    async def _wait(self, kube: Kube, chosen: list[str], page: printing.Page, patience: float) -> dict[str, Any]:
        began, said = time.monotonic(), set[str]()
        while True:
            looked_at, found = time.monotonic(), await self._look(kube, chosen)
            lines = list(_progress(found))
            for line in (line for line in lines if line not in said):
                page.line(f"{timestamp(time.time())}  {line}")
            said, now = set(lines), time.monotonic()
            if not found["nodes"] or any(node["state"] == "none" for node in found["nodes"]):
                page.line(("The maintenance of a node has been called off.", "warning"))
                return found
            if _is_empty(found):
                return found
            if patience and now - began >= patience:
                page.line(("The nodes are not empty yet. Their maintenance goes on.", "warning"))
                return found
            await asyncio.sleep(max(0.5, REST_FACTOR * (now - looked_at)))

    async def _end(self, kube: Kube, nodes: list[Node]) -> int:
        chosen = [node.name for node in nodes]
        await requests.write(kube, [node.name for node in nodes if node.request], None)
        after = await requests.answered(
            kube, chosen, lambda node: not node.maintenance or bool(node.maintenance.signal)
        )
        found = [{"node": node.name, "isBack": not (why := _still_out(node)), "why": why} for node in after]
        if self.as_json:
            printing.as_json({"nodes": found})
        else:
            page = printing.Page()
            for entry in found:
                page.line(f"node/{entry['node']} {entry['why'] or 'takes jobs again'}")
        return any(node.maintenance for node in after)


def _still_out(node: Node) -> str:
    if node.maintenance and node.maintenance.signal:
        return f"stays in maintenance, since it has the signal {node.maintenance.signal}"
    if node.maintenance:
        return "is still cordoned, since no reconciler has acted yet. It is given back once one does"
    if node.fenced:
        faults = (fault.message for fault in node.faults if fault.wants_fence)
        return f"is out of maintenance, but stays fenced: {listed(faults, 2) or 'see gpu-backstop explain'}"
    return "is out of maintenance, but someone else has cordoned it" if node.cordoned else ""


def _is_empty(found: dict[str, Any]) -> bool:
    return bool(found["nodes"]) and all(node["state"] == "empty" for node in found["nodes"])


def _progress(found: dict[str, Any]) -> Iterator[str]:
    if found["heldBack"]:
        yield f"No job is moved, since {found['heldBack']}"
    yield from (f"{job['job']}: {job['plan']}" for job in found["jobs"])
    yield from (f"node/{node['node']} is empty" for node in found["nodes"] if node["state"] == "empty")


def _show_plan(found: dict[str, Any], request: Request, dry_run: bool) -> None:
    page, jobs = printing.Page(), found["jobs"]
    rows = (("move" if job["moves"] else "cannot", job["job"], listed(job["nodes"]), job["plan"]) for job in jobs)
    page.table(f"The plan for {listed(node['node'] for node in found['nodes'])}", rows)
    moved, evicted = [job for job in jobs if job["moves"]], [victim for job in jobs for victim in job["evicts"]]
    page.line(
        f"The expected cost: {counted(len(moved), 'job')} with {sum(job['gpus'] for job in moved)} GPUs to restart, ",
        f"and {counted(len(evicted), 'borrower')} with {sum(victim['gpus'] for victim in evicted)} GPUs to stop.",
    )
    if len(moved) < len(jobs) and not request.by:
        page.line("With no --by, a job that has no room is left where it is.")
    if found["heldBack"]:
        page.line((f"As things are, no job is moved, since {found['heldBack']}", "warning"))
    if dry_run:
        page.line("Nothing was changed.")
