"""The reconciler's metrics. Those about the cluster come from the leader alone."""

from collections import Counter
from collections.abc import Collection

from backstop_core.monitoring import Metrics, set_all
from backstop_core.settings import Settings
from backstop_reconciler.model import actions
from backstop_reconciler.model.actions import Action, Plan
from backstop_reconciler.model.snapshot import Snapshot
from backstop_reconciler.model.stored import Recovery
from backstop_reconciler.planning.planner import FLEET
from backstop_reconciler.planning.supported import SCHEDULERS

RECOVERY_BUCKETS = (0.25, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800)
PLAN_BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2, 5)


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
        self._breaker = gauge("breaker_open", "1 while the circuit breaker is open.")
        self._connected = gauge("agents_connected", "Agents with a stream.")
        self._missing = gauge("agents_missing", "Ready GPU nodes whose agent has no stream.")
        self._recovery = self.histogram(
            "recovery_seconds", "Time in a phase: requeuing, queued or parked; or the total.", RECOVERY_BUCKETS, "phase"
        )
        self._evictions = counter(
            "evictions_total",
            "Jobs requeued for a failure, given a new pod, parked, or (as forecast) preempted for a recovery.",
            "cause",
            *("failure", "replaced", "parked", "preempted"),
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

    def show(self, snapshot: Snapshot, plan: Plan, settings: Settings, connected: Collection[str]) -> None:
        nodes = [
            n for n in snapshot.nodes if any(count and settings.is_accelerator(r) for r, count in n.capacity.items())
        ]
        self._nodes.set(len(nodes))
        self._fenced.set(sum(node.fenced for node in snapshot.nodes))
        self._connected.set(len(connected))
        self._missing.set(sum(node.ready and not node.ignored and node.name not in connected for node in nodes))
        self._breaker.set(snapshot.state.breaker_from is not None)
        faults = (fault for node in snapshot.nodes if node.record for fault in node.record.faults)
        set_all(self._faults, Counter((fault.kind, fault.severity) for fault in faults))
        set_all(self._lost, {(pool.resource, ",".join(pool.flavors)): sum(pool.lost.values()) for pool in plan.pools})
        held: Counter[tuple[str, ...]] = Counter()
        for workload in snapshot.index.holds.values():
            if workload.hold and not workload.hold.earmark_for:
                held.update({(what.resource, workload.queue): amount for what, amount in workload.usage.items()})
        set_all(self._held, held)
        unusual = [workload for workload in snapshot.index.unusual.values() if not workload.over]
        phases = [w.phase for w in unusual] + [record.phase for record in snapshot.state.restarts.values()]
        waiting: dict[tuple[str, ...], float] = {(p,): phases.count(p) for p in ("requeuing", "queued", "parked")}
        set_all(self._waiting, {**waiting, ("turned-back",): sum(bool(w.unfit and w.unfit.waiting) for w in unusual)})

    def applied(self, action: Action) -> None:
        self.writes.labels("ok").inc()
        if isinstance(action, actions.SaveState):
            for key, new in action.state.restarts.items():
                if new != (old := action.before.restarts.get(key)):
                    self._advanced(old, new, evicts=new.is_requeuing)
        elif isinstance(action, actions.Advance):
            before = action.workload.recovery
            # Falling back to deactivation is not a second eviction.
            again = action.workload.in_recovery and bool(before and 0 < before.evicts == action.workload.reserved_at)
            self._advanced(before, action.recovery, action.disrupts and action.workload.admitted and not again)
            self._evictions.labels("preempted").inc(action.preempts)

    def _advanced(self, old: Recovery | None, new: Recovery, evicts: bool) -> None:
        if old and not old.is_over and old.phase != new.phase:
            self._recovery.labels(old.phase).observe(new.phase_since - old.phase_since)
        if new.is_over:
            self._outcomes.labels(new.outcome).inc()
            if new.outcome == "Recovered":
                self._recovery.labels("total").observe(new.phase_since - new.since)
        elif evicts:
            self._evictions.labels("parked" if new.is_parked else "replaced" if new.replaces else "failure").inc()
