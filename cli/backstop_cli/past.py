"""Reads and selects the incidents that `history` is asked for."""

import sys
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from backstop_core.errors import BackstopError
from backstop_core.kube import Kube
from backstop_core.text import printable
from backstop_reconciler.cluster import statuses
from backstop_reconciler.cluster.inputs import past
from backstop_reconciler.model.incidents import Incident
from backstop_reconciler.status import history, summary


class Question(NamedTuple):
    name: str | None
    since: datetime | None
    namespace: str | None
    now: datetime


class Answer(NamedTuple):
    incidents: list[Incident]
    is_about_jobs: bool
    node: str | None
    unread: list[str]
    summary: dict[str, Any]


async def ask(question: Question, wants_summary: bool, kubeconfig: Path | None, context: str | None) -> Answer:
    async with await Kube.connect(kubeconfig, context) as kube:
        found = await past.read(kube, question.namespace or kube.namespace)
        namespace = question.namespace or found.only_of
        node, job = (
            await _node_or_job(kube, question.name, found.incidents, namespace) if question.name else (None, None)
        )
        incidents = history.selected(found.incidents, node, question.since, namespace, job)
        answer = Answer(incidents, bool(namespace or job), node, found.unread, {})
        return answer._replace(summary=await _summary(kube, question, answer, found)) if wants_summary else answer


async def _node_or_job(kube: Kube, name: str, known: list[Incident], namespace: str) -> tuple[str | None, str | None]:
    node = name.removeprefix("node/").removeprefix("nodes/")
    if any(incident.node == node for incident in known):
        return node, None
    if node == name and history.selected(known, None, None, namespace, name):
        return None, name
    with statuses.ignoring(403, 404):
        if "/" not in node and node.strip("."):
            await kube.get(f"/api/v1/nodes/{quote(node, safe='')}")
            return node, None
    from backstop_cli import cluster
    from backstop_reconciler.status import explain_job

    _, view = await cluster.look(kube, None, namespace=namespace or kube.namespace)
    places = explain_job.namespaces_with(view, name)
    if node == name and (namespace in places if namespace else places):
        return None, name
    where = f"namespace {namespace}" if namespace else "any namespace"
    raise BackstopError(f"{name} names neither a node that you can see nor a job in {where}, now or in the history")


async def _summary(kube: Kube, question: Question, answer: Answer, found: past.Past) -> dict[str, Any]:
    from backstop_cli import cluster
    from backstop_reconciler.status import overview, reliability

    fleet, suspects, now = reliability.Fleet({}), [], question.now
    start = question.since or min((incident.started_at for incident in found.incidents), default=now)
    # The fleet's figures would be false if they were made from some jobs' incidents only.
    if not answer.is_about_jobs and (view := await cluster.fleet(kube)):
        fleet, suspects = reliability.fleet_of(view, answer.node), overview.suspect_nodes(view)
        suspects = [suspect for suspect in suspects if answer.node in (None, suspect["node"])]
        start = max(start, now - timedelta(seconds=view.settings.history.keep_for))
    start = min(start, now)
    counts = summary.summary(answer.incidents, now, start) | {"suspectNodes": suspects}
    return counts | reliability.over(answer.incidents, fleet, start, now)


async def of_job(kube: Kube, name: str, namespace: str) -> list[Incident]:
    """For `explain`, which goes on without a history."""
    with statuses.ignoring(403, 404):
        return history.selected((await past.of_namespace(kube, namespace)).incidents, None, None, namespace, name)
    return []


def warn_of(unread: list[str]) -> None:
    for cause in unread:
        print(printable(f"gpu-backstop: left out GPUIncident {cause}"), file=sys.stderr)
