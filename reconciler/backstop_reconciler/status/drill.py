"""What a drill on one node would do."""

from typing import Any

from backstop_core import names
from backstop_core.errors import BackstopError
from backstop_reconciler.model import actions
from backstop_reconciler.model.routes import intent
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.planning import rehearsal


def preview(view: ClusterView, name: str) -> dict[str, Any]:
    if not (node := view.nodes.get(name)):
        raise BackstopError(f"there is no node named {name}")
    if node.ignored:
        raise BackstopError(f"node {name} has the label {names.IGNORE_LABEL}, so a fault there changes nothing")
    plan = rehearsal.of_drill(view.snapshot, view.settings, view.now, name)
    here = {w.uid: w for pod in view.pods_on[name] if (w := view.workload_of(pod))}
    routes = {view.workloads[uid].ref: route for uid, route in plan.routes.items() if uid in here}
    refs = {workload.ref for workload in here.values()} - routes.keys()
    volcano = view.snapshot.volcano
    groups = (volcano.index.workload_of.get(pod.uid) for pod in view.pods_on[name]) if volcano else ()
    gangs = {volcano.index.workloads[uid].ref for uid in groups if volcano and uid}
    holds = (a for a in plan.actions if isinstance(a, actions.AddHold) and not a.hold.earmark_for)
    before = view.snapshot.state.restarts
    saved = (r for a in plan.actions if isinstance(a, actions.SaveState) for r in a.state.restarts.items())
    return {
        "restarts": [{"job": r.job, "plan": r.cause} for key, r in saved if name in r.nodes and r != before.get(key)],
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
            if notice.about in refs or notice.about in gangs
        ],
    }
