"""What a drill on one node would do."""

from typing import Any

from backstop_core import names
from backstop_core.errors import BackstopError
from backstop_reconciler.model import actions
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.routes import intent
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.planning import rehearsal
from backstop_reconciler.status import explain_job


def preview(view: ClusterView, name: str) -> dict[str, Any]:
    if not (node := view.nodes.get(name)):
        raise BackstopError(f"there is no node named {name}")
    if node.ignored:
        raise BackstopError(f"node {name} has the label {names.IGNORE_LABEL}, so a fault there changes nothing")
    plan = rehearsal.of_drill(view.snapshot, view.settings, view.now, name)
    here, gangs = _jobs_on(view, name), _jobs_on(explain_job.of_gangs(view), name)
    routes = {here[uid].ref: route for uid, route in plan.routes.items() if uid in here}
    unrouted = ({job.ref for job in here.values()} - routes.keys()) | {gang.ref for gang in gangs.values()}
    holds = (a for a in plan.actions if isinstance(a, actions.AddHold) and not a.hold.earmark_for)
    return {
        "restarts": _restarts(view, plan, name),
        "node": name,
        "mode": "observe" if view.settings.observes(node.labels) else "enforce",
        "holds": [{"queue": action.queue.name, "holds": str(action.hold)} for action in holds],
        "requeues": [
            {"workload": str(ref), "recovers": (recovers := route.has_room)}
            | {"victims": [str(v.ref) for v in route.forecast.victims if recovers], "plan": intent(route)}
            for ref, route in routes.items()
        ],
        "leftAlone": [
            {"workload": str(notice.about), "why": notice.why or notice.message}
            for notice in plan.notices
            if notice.about in unrouted
        ],
    }


def _jobs_on(view: ClusterView, node: str) -> dict[str, Workload]:
    return {job.uid: job for pod in view.pods_on[node] if (job := view.workload_of(pod))}


def _restarts(view: ClusterView, plan: actions.Plan, node: str) -> list[dict[str, str]]:
    """The restarts on Volcano that the plan records or changes for this node."""
    saved = (r for a in plan.actions if isinstance(a, actions.SaveState) for r in a.state.restarts.items())
    return [
        {"job": r.job, "plan": r.cause}
        for key, r in saved
        if node in r.nodes and r != view.snapshot.state.restarts.get(key)
    ]
