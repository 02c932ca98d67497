"""The reconciler's metrics. Those about the cluster come from the leader alone."""

import itertools
import time
from collections import Counter
from collections.abc import Collection, Iterable

from prometheus_client import Gauge

from backstop_core.monitoring import Metrics, set_all
from backstop_core.settings import Settings
from backstop_reconciler.model import actions
from backstop_reconciler.model.incidents import Incident
from backstop_reconciler.model.snapshot import Snapshot
from backstop_reconciler.model.stored import Recovery
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.planning.planner import FLEET
from backstop_reconciler.planning.scheduler_list import SCHEDULERS
from backstop_reconciler.status import alert_labels, maintenance, problems

RECOVERY_BUCKETS = (0.25, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800)
PLAN_BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2, 5)
MAX_NAMED = 1000
"""Series of one metric that names nodes or jobs."""


def _set_named(gauge: Gauge, series: Iterable[tuple[alert_labels.Series, float]], with_names: bool) -> None:
    def label(value: str | alert_labels.Name) -> str:
        if isinstance(value, str):
            return value
        return value.name if with_names else value.uid

    set_all(gauge, {tuple(map(label, labels)): value for labels, value in itertools.islice(series, MAX_NAMED)})


class ReconcilerMetrics(Metrics):
    def __init__(self) -> None:
        super().__init__()
        gauge, counter = self.gauge, self.counter
        self.leader = gauge("leader", "1 on the replica that leads.")
        self.watching = gauge("watches_current", "1 while every watch is current. Otherwise nothing is planned.")
        self.schedulers = gauge("scheduler_ready", "1 if served and watched, 0 if served but unusable.", "scheduler")
        self.certificate = gauge("certificate_expiry_timestamp_seconds", "When the stream's certificate ends.")
        self._nodes = gauge("gpu_nodes", "Nodes with accelerators.")
        self._fenced = gauge("fenced_nodes", "Nodes with our taint.")
        self._faults = gauge("faults", "Faults recorded on Nodes.", "kind", "severity")
        self._lost = gauge("lost_gpus", "GPUs that can take no work and run none.", "resource", "flavors")
        self._held = gauge("held_gpus", "Quota that is held for lost GPUs.", "resource", "queue")
        self._waiting = gauge("waiting_jobs", "Jobs that are requeuing, queued, parked or turned back.", "state")
        self._maintenance = gauge("maintenance_nodes", "Nodes in maintenance: requested, emptying or empty.", "state")
        self._breaker = gauge("breaker_open", "1 while the circuit breaker is open.")
        self._connected = gauge("agents_connected", "Agents with a stream.")
        self._missing = gauge("agents_missing", "Ready GPU nodes whose agent has no stream.")
        self._recovery = self.histogram(
            "recovery_seconds", "Time in a phase: requeuing, queued or parked; or the total.", RECOVERY_BUCKETS, "phase"
        )
        # A series that begins at its first rise does not show that rise in a rate.
        for phase in ("requeuing", "queued", "parked", "total"):
            self._recovery.labels(phase)
        self._evictions = counter(
            "evictions_total",
            "Jobs requeued for a failure, given a new pod, moved for maintenance, parked, or (as forecast) preempted.",
            "cause",
            *("failure", "replaced", "maintenance", "parked", "preempted"),
        )
        self._outcomes = counter(
            "recoveries_total", "Recoveries and parkings that ended.", "outcome", "Recovered", "RecoveryTimedOut"
        )
        self.events = counter(
            "events_total",
            "Events posted, one for each object told. To count recoveries, use recoveries_total.",
            "reason",
            "WouldNotSurvive",
            "RequeueLimit",
            "KilledByFault",
            "FailedInRecovery",
        )
        self.refusals = counter(
            "refusals_total",
            "Streams, and pods in reports, that were refused.",
            "reason",
            "token",
            "node",
            "pod",
            "rate",
        )
        self.writes = counter("writes_total", "Actions applied.", "result", "ok", "conflict", "failed")
        self.plan_failures = counter(
            "plan_failures_total",
            "Plans in which a bug cost a scheduler's part, or the shared `fleet` part.",
            "scheduler",
            *SCHEDULERS,
            FLEET,
        )
        self.planning = self.histogram("plan_seconds", "Time to make one plan.", PLAN_BUCKETS)
        self._node_fenced = gauge(
            "node_fenced", "1 for each fenced node, with the repair that it needs.", "node", "repair"
        )
        self._node_repair = gauge("node_repair", "1 for each node in repair, with its phase.", "node", "phase")
        self._repairs = counter(
            "repairs_total",
            "Repairs that were asked for, and how they ended.",
            "step",
            "reset",
            "reboot",
            "returned",
            "needs-person",
        )
        self._node_missing = gauge("agent_missing", "1 for each ready GPU node whose agent has no stream.", "node")
        self._node_short = gauge(
            "node_short", "1 for each GPU node that is not ready or offers fewer GPUs than it has.", "node", "cause"
        )
        self._job_down = gauge(
            "job_down", "1 for each guaranteed job that is down, until it runs again.", "workload", "queue", "reason"
        )
        self._unqueued = gauge(
            "unqueued_pod_hit", "1 for each pod outside any queue that holds a failed GPU.", "pod_name", "node"
        )
        self._job_waiting = gauge("job_waiting", "1 for each job that is down and waits for room.", "workload", "queue")
        self._job_left = gauge(
            "job_left_alone",
            "1 for each job that a fault hit and that we cannot recover.",
            "workload",
            "queue",
            "reason",
        )
        self._job_suspect = gauge(
            "job_suspect", "1 for 15 minutes for each job that may be wedging its own GPUs.", "workload", "queue", "xid"
        )
        self._job_stalled = gauge("job_stalled", "1 for each gang that is stalled.", "workload", "queue")
        self._job_degraded = gauge(
            "job_on_degraded_gpu", "1 for each job on a degraded GPU.", "workload", "queue", "node", "reason"
        )
        self._node_degraded = gauge("node_degraded", "1 for each fault of a node that is not fenced.", "node", "reason")
        self._node_suspect = gauge("node_suspect", "1 for each node that keeps failing jobs.", "node")
        self._node_out = gauge(
            "node_out_since_timestamp_seconds",
            "For each node with an open incident: when that began.",
            "node",
            "reason",
        )
        self._node_idle = gauge(
            "node_idle_gpus", "For each node with an open incident: its idle GPUs.", "node", "reason"
        )
        self._job_since = gauge(
            "job_stopped_since_timestamp_seconds",
            "For each job that an incident has stopped, borrowers too: since when.",
            *("workload", "queue", "how"),
        )
        self._job_gpus = gauge("job_stopped_gpus", "For each such job: its GPUs.", "workload", "queue", "how")
        self._queue_evictions = self.counter_by(
            "queue_evictions_total", "As evictions_total, but it counts real preemptions only.", "queue", "cause"
        )
        self._queue_outcomes = self.counter_by("queue_recoveries_total", "As recoveries_total.", "queue", "outcome")
        self._queue_recovery = self.histogram(
            "queue_recovery_seconds", "Time until a job's pods are all placed again.", RECOVERY_BUCKETS, "queue"
        )
        self._queue_lost = self.counter_by(
            "queue_lost_gpu_seconds_total",
            "Of jobs `affected` by a fault, `evicted` for one, or stopped for `maintenance`, once their wait ends.",
            "queue",
            "cause",
        )
        self.recording = gauge("history_recording", "1 while the leader can record incidents.")
        self._unsettled: list[Incident] = []
        self._open = gauge("open_incidents", "Nodes whose trouble has not ended.")
        self._incidents = counter(
            "incidents_total",
            "Incidents opened.",
            "kind",
            "gpu",
            "nic",
            "switch",
            "host",
            "node",
            "stall",
            "drill",
            "maintenance",
        )

    def show(
        self, snapshot: Snapshot, plan: actions.Plan, settings: Settings, connected: Collection[str], with_names: bool
    ) -> None:
        nodes = [node for node in snapshot.nodes if settings.gpus_in(node.capacity)]
        self._nodes.set(len(nodes))
        self._fenced.set(sum(node.fenced for node in snapshot.nodes))
        self._connected.set(len(connected))
        missing = [(node.name,) for node in nodes if node.ready and not node.ignored and node.name not in connected]
        self._missing.set(len(missing))
        view = ClusterView(snapshot, settings, time.time())
        named: dict[Gauge, Iterable[alert_labels.Series]] = {
            self._node_missing: missing,
            self._node_fenced: alert_labels.fenced_nodes(view),
            self._node_repair: alert_labels.repairing_nodes(view),
            self._node_short: alert_labels.short_nodes(view),
            self._job_waiting: alert_labels.waiting_jobs(plan),
            self._job_down: alert_labels.guaranteed_jobs_down(plan),
            self._job_left: alert_labels.unrecovered_jobs(view, plan),
            self._job_suspect: alert_labels.suspect_jobs(view),
            self._unqueued: alert_labels.unqueued_pods(plan),
            self._job_stalled: alert_labels.stalled_jobs(plan),
            self._job_degraded: alert_labels.jobs_on_degraded_gpus(plan),
            self._node_degraded: alert_labels.degraded_nodes(view),
            self._node_suspect: ((suspect.node,) for suspect in problems.suspect_nodes(view)),
        }
        for gauge, series in named.items():
            _set_named(gauge, ((labels, 1) for labels in series), with_names)
        self._show_incidents(with_names)
        for queue in sorted(set(snapshot.main_part.queue_names.values()))[:MAX_NAMED]:
            self._queue_recovery.labels(queue)
            for cause in ("affected", "evicted"):
                self._queue_lost.labels(queue, cause)
        self._breaker.set(snapshot.state.breaker_from is not None)
        due = Counter(maintenance.state_of(view, node) for node in maintenance.concerned(view))
        set_all(self._maintenance, {(state,): due[state] for state in maintenance.STATES})
        self._show_losses(snapshot, plan)
        self._show_waiting(snapshot)

    def _show_incidents(self, with_names: bool) -> None:
        out = [(i, alert_labels.present_fault(i)) for i in self._unsettled if i.keeps_node_out]
        _set_named(self._node_out, (((i.node, f.reason), f.since.timestamp()) for i, f in out), with_names)
        _set_named(self._node_idle, (((i.node, f.reason), i.idle_gpus) for i, f in out), with_names)
        stopped = (job for i in self._unsettled for job in (*i.affected, *i.evicted) if not job.until)
        jobs = [((alert_labels.Name(job.job, job.uid), job.queue, job.how), job) for job in stopped]
        _set_named(self._job_since, ((labels, job.since.timestamp()) for labels, job in jobs), with_names)
        _set_named(self._job_gpus, ((labels, job.gpus) for labels, job in jobs), with_names)

    def _show_losses(self, snapshot: Snapshot, plan: actions.Plan) -> None:
        faults = (fault for node in snapshot.nodes for fault in node.faults)
        set_all(self._faults, Counter((fault.kind, fault.severity) for fault in faults))
        set_all(self._lost, {(pool.resource, ",".join(pool.flavors)): sum(pool.lost.values()) for pool in plan.pools})
        held: Counter[tuple[str, ...]] = Counter()
        for workload in snapshot.index.holds.values():
            if workload.hold and not workload.hold.earmark_for:
                held.update({(what.resource, workload.queue): amount for what, amount in workload.usage.items()})
        set_all(self._held, held)

    def _show_waiting(self, snapshot: Snapshot) -> None:
        tracked = [workload for workload in snapshot.index.tracked_workloads.values() if not workload.over]
        phases = [w.phase for w in tracked] + [record.phase for record in snapshot.state.restarts.values()]
        set_all(
            self._waiting,
            {
                **{(phase,): phases.count(phase) for phase in ("requeuing", "queued", "parked")},
                ("turned-back",): sum(bool(w.unfit and w.unfit.waiting) for w in tracked),
            },
        )

    def applied(self, action: actions.Action) -> None:
        self.writes.labels("ok").inc()
        if isinstance(action, actions.SaveState):
            for key, new in action.state.restarts.items():
                if new != (old := action.before.restarts.get(key)):
                    self._advanced(old, new, evicts=new.is_requeuing)
        elif isinstance(action, actions.SetRepair) and (repair := action.repair):
            is_new = not action.node.repair or action.node.repair.phase != repair.phase
            if is_new and repair.phase not in ("waiting", "verifying"):
                self._repairs.labels(repair.action if repair.phase == "repairing" else repair.phase).inc()
        elif isinstance(action, actions.Advance):
            before = action.workload.recovery
            # Falling back to deactivation is not a second eviction.
            again = action.workload.in_recovery and bool(before and 0 < before.evicts == action.workload.reserved_at)
            self._advanced(before, action.recovery, action.disrupts and action.workload.admitted and not again)
            self._evictions.labels("preempted").inc(action.preempts)

    def _advanced(self, old: Recovery | None, new: Recovery, evicts: bool) -> None:
        if old and old.is_over and old.still_down and new.is_over:
            return
        if new.reason == "maintenance":
            # It is no recovery from a failure, so it is in none of their figures.
            if evicts and not new.is_over:
                self._count_eviction(new.queue, "maintenance")
            return
        if old and not old.is_over and old.phase != new.phase:
            self._recovery.labels(old.phase).observe(new.phase_since - old.phase_since)
        if new.is_over:
            self._outcomes.labels(new.outcome).inc()
            self._queue_outcomes.labels(new.queue, new.outcome).inc()
            if new.outcome == "Recovered":
                self._queue_recovery.labels(new.queue).observe(new.phase_since - new.since)
                self._recovery.labels("total").observe(new.phase_since - new.since)
        elif evicts:
            self._count_eviction(new.queue, "parked" if new.is_parked else "replaced" if new.replaces else "failure")

    def _count_eviction(self, queue: str, cause: str) -> None:
        self._evictions.labels(cause).inc()
        self._queue_evictions.labels(queue, cause).inc()

    def recorded(self, changed: Collection[tuple[Incident | None, Incident]], unsettled: list[Incident]) -> None:
        """Takes each incident as it was and as it is. A wait that ends in two incidents at once counts once."""
        self._unsettled = unsettled
        self._open.set(sum(incident.keeps_node_out for incident in unsettled))
        preempted, lost = set[tuple[str, str]](), dict[tuple[str, str, str], float]()
        for old, new in changed:
            if not old:
                self._incidents.labels("drill" if new.drill else new.faults[0].kind).inc()
            preempted |= {
                (j.uid, j.queue) for j in new.evicted[len(old.evicted) if old else 0 :] if j.how == "Preempted"
            }
            for cause in ("affected", "evicted"):
                counted = {(job.uid, job.since) for job in getattr(old, cause, ()) if job.until}
                for job in getattr(new, cause):
                    if job.until and (job.uid, job.since) not in counted:
                        lost[job.uid, job.queue, "maintenance" if new.maintenance else cause] = 3600 * job.gpu_hours(
                            job.until
                        )
        for _, queue in preempted:
            self._queue_evictions.labels(queue, "preempted").inc()
        for (_, queue, cause), seconds in lost.items():
            self._queue_lost.labels(queue, cause).inc(seconds)
