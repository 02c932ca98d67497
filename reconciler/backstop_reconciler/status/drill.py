"""What a drill on some nodes would do."""

from collections.abc import Sequence
from typing import Any

from backstop_core import names
from backstop_core.errors import BackstopError
from backstop_core.notices import Ref
from backstop_reconciler.fleet import breaker
from backstop_reconciler.model import actions
from backstop_reconciler.model.decisions import intent
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.planning import rehearsal


def preview(view: ClusterView, *nodes: str) -> dict[str, Any]:
    _check(view, nodes)
    plan = rehearsal.of_drill(view.snapshot, view.settings, view.now, nodes)
    jobs, observes = _jobs_on(view, nodes), any(view.settings.observes(view.nodes[name].labels) for name in nodes)
    here = [decision for decision in plan.decisions.values() if jobs.intersection(decision.about)]
    holds = (a for a in plan.actions if isinstance(a, actions.AddHold) and not a.hold.earmark_for)
    return {
        "restarts": [{"job": job.job, "plan": job.announcement} for job in here if job.announcement and not job.route],
        "node": nodes[0],
        "nodes": list(nodes),
        "wouldOpenBreaker": breaker.would_open(view.snapshot, view.settings, nodes),
        "mode": "observe" if observes else "enforce",
        "holds": [{"queue": action.queue.name, "holds": str(action.hold)} for action in holds],
        "requeues": [
            {
                "workload": str(job.about[0]),
                "recovers": route.has_room,
                "victims": [str(victim.ref) for victim in route.forecast.victims] if route.has_room else [],
                "plan": intent(route),
            }
            for job in here
            if (route := job.route)
        ],
        "leftAlone": [
            {"workload": str(job.about[0]), "why": job.obstacle.why} for job in here if job.obstacle and not job.route
        ],
    }


def _check(view: ClusterView, nodes: Sequence[str]) -> None:
    for name in nodes:
        if name not in view.nodes:
            raise BackstopError(f"there is no node named {name}")
        if view.nodes[name].ignored:
            raise BackstopError(f"node {name} has the label {names.IGNORE_LABEL}, so a fault there changes nothing")


def _jobs_on(view: ClusterView, nodes: Sequence[str]) -> set[Ref]:
    views = (view.of_part(part) for part in view.snapshot.parts.values())
    return {job.ref for own in views for node in nodes for pod in own.pods_on[node] if (job := own.workload_of(pod))}
