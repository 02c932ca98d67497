"""What a snapshot and its plan show of the jobs that a node's trouble has stopped."""

import math
from collections.abc import Iterable, Iterator
from datetime import datetime

from msgspec.structs import replace

from backstop_core.faults import CLOCK_SLACK
from backstop_core.notices import Ref
from backstop_core.text import printable
from backstop_reconciler.model.actions import Plan
from backstop_reconciler.model.groups import Groups
from backstop_reconciler.model.incidents import (
    LEFT_ALONE,
    UNQUEUED,
    WOULD_EVICT,
    WOULD_REQUEUE,
    Incident,
    StoppedJob,
    moment,
)
from backstop_reconciler.model.stored import Recovery
from backstop_reconciler.model.view import ClusterView

MAX_WHY, MAX_OWNERS = 400, 8
GONE = "Gone"
"""The outcome of a job that ended or was deleted, and left no record."""


def owners_of(view: ClusterView, uid: str) -> tuple[str, ...]:
    workload = view.workloads.get(uid)
    return _named([workload.ref, *view.owners_above(workload)]) if workload else ()


def _named(refs: Iterable[Ref]) -> tuple[str, ...]:
    """We do not watch every ReplicaSet. A Deployment names each of its own after itself, with a hash at the end."""
    found = {f"{ref.kind}/{ref.name}" for ref in refs}
    found |= {
        name.replace("ReplicaSet", "Deployment", 1).rpartition("-")[0]
        for name in found
        if name.startswith("ReplicaSet/")
    }
    return tuple(sorted(found - {""}))[:MAX_OWNERS]


class Jobs:
    def __init__(self, view: ClusterView, plan: Plan) -> None:
        self._view, self._now = view, moment(view.now)
        self._recoveries = {
            w.uid: w.recovery for w in view.tracked_workloads if w.recovery
        } | view.snapshot.state.restarts
        self._down = {job.uid: job for job in plan.down}
        self._unqueued = {pod.uid: pod for pod in plan.unqueued}
        self._by_node, self._parked_for = Groups[str](), Groups[str]()
        for uid, record in self._recoveries.items():
            for node in record.nodes:
                self._by_node.set(node, uid, uid)
            if claimant := record.parked_for or record.was_parked_for:
                self._parked_for.set(claimant, uid, uid)

    def owners_of(self, uid: str) -> tuple[str, ...]:
        return owners_of(self._view, uid)

    def affected(self, incident: Incident) -> Iterator[StoppedJob]:
        """The jobs that its node has hit, as they stand now."""
        started, known = incident.started_at.timestamp(), {job.uid for job in incident.affected if job.until}
        back = incident.ended_at.timestamp() if incident.ended_at else math.inf
        for uid in sorted(self._by_node[incident.node]):
            record = self._recoveries[uid]
            began, ended = max((record.since, *record.requeues)), None if record.is_down else record.phase_since
            # A record goes on naming a node that is still lost, after the node of its latest fault.
            is_ours = record.nodes[0] == incident.node or uid not in known
            is_ours = is_ours and (record.reason == "maintenance" or not incident.maintenance)
            if is_ours and started - CLOCK_SLACK <= began <= back and (ended is None or ended >= started):
                yield self._recovered(uid, record, max(record.since, started))
        if not (incident.ended_at or incident.maintenance):
            yield from self._not_moved(incident)

    def _recovered(self, uid: str, record: Recovery, since: float) -> StoppedJob:
        name = record.job or str(self._view.workloads[uid].job)
        how = "Restarted" if record.job else "Replaced" if record.replaces else "Requeued"
        until = None if record.is_down else moment(record.phase_since)
        why = printable(record.cause, MAX_WHY)
        return StoppedJob(name, uid, how, moment(since), record.queue, record.gpus, until, record.outcome, why)

    def _not_moved(self, incident: Incident) -> Iterator[StoppedJob]:
        since = max((fault.since for fault in incident.faults if fault.severity == "failed"), default=self._now)
        for job in (job for job in self._down.values() if incident.node in job.nodes):
            if job.obstacle and job.status.standing != "recovering":
                why = printable(job.obstacle.why, MAX_WHY)
                yield StoppedJob(job.job, job.uid, LEFT_ALONE, since, job.queue, job.gpus, None, job.obstacle.code, why)
            elif job.announcement and job.progress.standing == "exempt":
                why = printable(f"Observe mode, so not done: {job.announcement}", MAX_WHY)
                yield StoppedJob(job.job, job.uid, WOULD_REQUEUE, since, job.queue, job.gpus, why=why)
        for pod in (pod for pod in self._unqueued.values() if pod.node == incident.node):
            name, gpus = f"{pod.namespace}/{pod.name}", self._view.gpus_of([pod])
            why, owners = "it holds a failed GPU, and belongs to no queue", _named(self._view.index.chain(pod.owner))
            yield StoppedJob(name, pod.uid, LEFT_ALONE, since, "", gpus, None, UNQUEUED, why, owners)

    def followed(self, job: StoppedJob, incident: Incident) -> StoppedJob:
        """An affected job with its end, if that has come."""
        record = self._recoveries.get(job.uid)
        if job.until:
            return job
        if job.how in (LEFT_ALONE, WOULD_REQUEUE):
            is_down = job.uid in self._down or job.uid in self._unqueued
            return job if is_down else replace(job, until=incident.ended_at or self._now)
        if record and record.is_down:
            return replace(job, outcome=record.outcome)
        if record and record.is_over and record.phase_since >= job.since.timestamp():
            return replace(job, until=moment(record.phase_since), outcome=record.outcome)
        if (record and not record.is_over) or (not incident.ended_at and self._successor_waits(job)):
            return job
        return replace(job, until=self._now, outcome=GONE)

    def _successor_waits(self, job: StoppedJob) -> bool:
        """A Deployment's pod goes with its Workload. The service is short until the new pod has a node."""
        sets = {owner.removeprefix("ReplicaSet/") for owner in job.owners if owner.startswith("ReplicaSet/")}
        waiting = (pod for pod in self._view.pods_on[""] if pod.state in ("live", "gated")) if sets else ()
        return any(pod.owner and pod.owner.name in sets and pod.namespace == job.namespace for pod in waiting)

    def evicted_for(self, job: StoppedJob) -> Iterator[StoppedJob]:
        """Volcano does not say for whom it evicts, so only Kueue's victims are known."""
        view, why = self._view, f"For {job.job}"
        if (
            job.how == WOULD_REQUEUE
            and job.uid in self._down
            and (route := self._down[job.uid].route)
            and route.has_room
        ):
            for w in route.forecast.victims:
                yield StoppedJob(
                    str(w.job), w.uid, WOULD_EVICT, job.since, w.queue, view.gpu_count(w), job.since, why=why
                )
        if job.how in (WOULD_REQUEUE, LEFT_ALONE):
            return
        stopped = {w.uid: (w, "Preempted", w.evicted_at or 0) for w in view.index.evicted_for[job.uid]}
        for uid in self._parked_for[job.uid]:
            workload = view.workloads[uid]
            if workload.has_stopped or not workload.in_recovery:
                stopped[uid] = workload, "Parked", self._recoveries[uid].since
        # Kueue's times have whole seconds, and it may have evicted others when it first admitted the job.
        record = self._recoveries.get(job.uid)
        began = min(job.since, moment(record.room_since)) if record and record.is_planned else job.since
        first, last = int(began.timestamp()) - CLOCK_SLACK, (job.until or self._now).timestamp() + CLOCK_SLACK
        for workload, how, at in (entry for entry in stopped.values() if first <= entry[2] <= last):
            gpus = view.gpus_asked(workload)
            since = max(moment(at), began)
            yield StoppedJob(str(workload.job), workload.uid, how, since, view.queue_name(workload), gpus, why=why)

    def resumed(self, job: StoppedJob, ended_at: datetime | None) -> StoppedJob:
        """An evicted job with its end. Once the node is back, its wait is no longer put down to this incident."""
        workload = self._view.workloads.get(job.uid)
        if job.until:
            return job
        if workload and workload.running:
            return replace(job, until=max(job.since, moment(workload.reserved_at)), outcome="Readmitted")
        if not workload or workload.over:
            return replace(job, until=self._now, outcome=GONE)
        return replace(job, until=max(job.since, ended_at)) if ended_at else job
