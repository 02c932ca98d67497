"""Gangs whose pods run while their GPUs have stopped working. A stall says nothing of a node, so it fences none."""

from collections.abc import Iterator

from msgspec.structs import replace

from backstop_core import names
from backstop_core.faults import CLOCK_SLACK, Activity
from backstop_core.text import counted, duration
from backstop_reconciler.fleet import clocks
from backstop_reconciler.model.actions import Plan, job_events
from backstop_reconciler.model.decisions import Stall
from backstop_reconciler.model.incidents import STALLED
from backstop_reconciler.model.kubernetes import Pod
from backstop_reconciler.model.node_index import has_spinning_gpu
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.stored import MAX_STOPPED_AGENTS
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.recovery import survival
from backstop_reconciler.recovery.affected_jobs import AffectedJob, is_current

CHOICES = ("report", "requeue")


def plan(cluster: ClusterView) -> Plan:
    resting = [(view, stall) for view in cluster.of_each_part() for stall in _resting(view)]
    due = [(view, stall) for view, stall in resting if _is_due(view, stall)]
    notices = (
        notice
        for view, stall in due
        for notice in job_events(stall.workload, STALLED, f"{stall.cause}. {_advice(view, stall)}", round(stall.since))
    )
    return Plan(notices=tuple(notices), stalls=tuple(stall for _, stall in due), needs_timer=len(due) < len(resting))


def to_requeue(view: ClusterView) -> dict[str, AffectedJob]:
    """By UID. They have lost no node."""
    return {
        stall.workload.uid: AffectedJob(stall.workload, stall.cause, (), stall.pods, reason="stalled")
        for stall in _resting(view)
        if _is_due(view, stall) and _choice(view, stall.workload) == "requeue"
        if not view.runs_on_observed(stall.workload)
    }


def _is_due(view: ClusterView, stall: Stall) -> bool:
    return view.now - stall.since >= view.settings.recovery.stalled_after


def _choice(view: ClusterView, workload: Workload) -> str:
    """A word that is neither choice comes first, and then `report`, so that no slip of the pen stops a job."""
    stated = {workload.when_stalled, *(owner.when_stalled for owner in survival.readable_owners(view, workload))} - {""}
    return min(stated, key=lambda word: (word in CHOICES, word), default=view.settings.recovery.when_stalled)


def _advice(view: ClusterView, stall: Stall) -> str:
    if (choice := _choice(view, stall.workload)) == "requeue":
        return "It is set to be requeued for that"
    if choice != "report":
        return f"It is left running: {names.WHEN_STALLED_ANNOTATION} should be report or requeue, not {choice[:40]!r}"
    return (
        f"It is left running. To have it requeued, give the job the annotation {names.WHEN_STALLED_ANNOTATION}: requeue"
    )


def _resting(view: ClusterView) -> Iterator[Stall]:
    """The gangs that are stalled, or will be if nothing changes."""
    on_spinning = (pod for node in view.node_index.where(has_spinning_gpu) for pod in view.pods_on[node.name])
    jobs = {workload.uid: workload for workload in map(view.workload_of, on_spinning) if workload}
    for _, workload in sorted(jobs.items()):
        if workload.running and view.is_whole(workload) and (stall := _stall(view, workload)):
            yield stall


def _activity(view: ClusterView, pod: Pod) -> list[Activity] | None:
    """That of each of the pod's GPUs, in the cluster's time. None unless every one is measured now."""
    node, stopped = view.nodes.get(pod.node), view.snapshot.state.stopped_agents
    if (
        not (node and node.record and node.ready)
        or node.ignored
        or node.name in stopped
        or len(stopped) >= MAX_STOPPED_AGENTS
    ):
        return None
    found = [gpu for gpu in node.record.activity.values() if gpu.pod == f"{pod.namespace}/{pod.name}"]
    found = [replace(gpu, since=gpu.since - clocks.stated(node)) for gpu in found]
    return found if len(found) == sum(view.gpus(pod.requests).values()) else None


def _stall(view: ClusterView, workload: Workload) -> Stall | None:
    doing: dict[str, list[Activity]] = {}
    pods = sorted(
        (pod for pod in view.pods_of[workload.uid] if pod.placed and view.uses_gpu(pod)), key=lambda p: p.name
    )
    for pod in pods:
        found = _activity(view, pod)
        if not (found and is_current(view, workload, pod)) or any(gpu.state not in ("spins", "idles") for gpu in found):
            return None
        doing[pod.uid] = found
    every = [gpu for found in doing.values() for gpu in found]
    spinning, since = sum(gpu.state == "spins" for gpu in every), max((gpu.since for gpu in every), default=0)
    # Work from before a pod came was that of an earlier pod with its name.
    has_worked = any(gpu.has_worked and gpu.since + CLOCK_SLACK >= p.bound_at for p in pods for gpu in doing[p.uid])
    if not (spinning and has_worked):
        return None
    idle = [pod for pod in pods if any(gpu.state == "idles" and gpu.has_worked for gpu in doing[pod.uid])]
    odd = idle[0] if len(idle) == 1 and len(pods) > 1 else None
    cause = (
        f"None of its {counted(len(every), 'GPU')} has worked for {duration(view.settings.recovery.stalled_after)}, "
        f"and {spinning} of them {'spins' if spinning == 1 else 'spin'} as in a collective that does not end"
    )
    if odd:
        cause += f". Only pod {odd.name} on node {odd.node} has an idle GPU, so look there first"
    return Stall(workload, view.queue_name(workload), tuple(pods), len(every), since, odd, cause)
