"""What the doctor is given and what it finds. docs/reference/findings.md is generated from CODES."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.snapshot import Snapshot

Severity = Literal["error", "warning", "info"]

CODES: dict[str, tuple[Severity, str]] = {
    "recovery-stuck": ("warning", "A job that a fault has hit has no room to come back, or is overdue."),
    "job-left-hanging": ("warning", "A fault has hit a job that we do not move."),
    "job-down": ("warning", "A guaranteed job does not run: it is being recovered, or has opted out of that."),
    "unqueued-pod-hit": ("warning", "A pod that belongs to no queue holds a failed GPU, and is not moved."),
    "gpus-not-offered": ("warning", "A GPU node is not ready, or offers fewer GPUs than it has."),
    "would-not-come-back": ("warning", "If a GPU failed under this guaranteed job, it would wait or be left hanging."),
    "breaker-open": ("warning", "Too many nodes have failed at once, so no job is moved."),
    "reclaim-disabled": ("warning", "A queue lends its GPUs, and `reclaimWithinCohort: Never` cannot take them back."),
    "reclaim-defeated-by-priority": ("warning", "With `LowerPriority`, borrowers rank no lower than the owner's jobs."),
    "owner-borrows": (
        "warning",
        "A queue owns GPUs but borrows CPU, memory or another resource, and Kueue does not reclaim for a borrower.",
    ),
    "exceeds-quota": ("warning", "A Workload asks for what its queue could not give even if all else were idle."),
    "quota-unbacked": ("warning", "Queues are promised more GPUs than healthy nodes have, net of our holds."),
    "quota-not-released": ("warning", "A Workload was evicted long ago and still has its quota."),
    "pod-fits-no-node": ("error", "A pod would not fit on any healthy node, even one with no other job."),
    "no-room-on-nodes": ("warning", "Kueue admits, or has admitted, a Workload whose pods have no room."),
    "cohort-field-ignored": ("error", "A manifest names its cohort by another API version's field, so it joins none."),
    "old-field-value": ("error", "A v1beta2 manifest says `Borrow` or `Preempt`, which the API server refuses."),
    "invalid-field": (
        "error",
        "A manifest has a misspelt kind or key, or a value that the API server or a webhook refuses.",
    ),
    "cohort-cycle": ("error", "Cohorts are their own ancestors. In files this is bad input, exit 2."),
    "queue-missing": ("error", "A Workload's LocalQueue, or a LocalQueue's ClusterQueue, does not exist."),
    "flavor-missing": ("error", "A ClusterQueue names a ResourceFlavor that does not exist."),
    "check-missing": ("error", "A ClusterQueue names an AdmissionCheck that does not exist."),
    "topology-missing": ("error", "A ResourceFlavor names a Topology that does not exist."),
    "file-unreadable": ("warning", "A file in a folder could not be read. The others were judged."),
    "queue-admits-nothing": ("warning", "A ClusterQueue is stopped or inactive, or has no `namespaceSelector`."),
    "would-not-survive": ("warning", "A GPU job would be destroyed by a requeue, so it would only be reported."),
    "flavor-tolerates-fence": ("warning", "A flavor's tolerations let its pods land on fenced nodes."),
    "paused": ("warning", "Someone has run `gpu-backstop pause`."),
    "agent-missing": ("warning", "GPU nodes have never had an agent."),
    "reconciler-missing": ("error", "No reconciler leads."),
    "permission-missing": ("error", "One of our service accounts lacks a right that it needs."),
    "bad-settings": ("error", "Our ConfigMap is invalid. The services run on the last good settings."),
    "volcano-config-invalid": ("error", "The scheduler's configuration does not parse, or names an unknown action."),
    "volcano-queue-missing": ("error", "A PodGroup or job names a Queue that does not exist."),
    "volcano-no-reclaim-action": ("warning", "`reclaim` is not among the scheduler's actions."),
    "volcano-never-starves": ("warning", "No plugin says when a job starves, so `reclaim` serves no one."),
    "volcano-not-reclaimable": ("warning", "A Queue is over its share of GPUs, and has `reclaimable: false`."),
    "volcano-queue-closed": ("warning", "A waiting gang's Queue is not open."),
    "volcano-overcommit-gate": ("warning", "`overcommit` keeps a gang within its share from being enqueued."),
    "volcano-gang-veto": ("warning", "`gang` withholds the victims, and no later tier offers them."),
    "volcano-idle-ignored": ("warning", "A gang needs both idle and reclaimed nodes, and `reclaim` uses no idle one."),
    "volcano-wrong-switch": ("warning", "`enablePreemptable` was set where `enableReclaimable` is needed."),
    "volcano-deserved-hole": ("warning", "The claimant's `deserved` lacks a resource that its pods ask for."),
    "volcano-victim-deserved-hole": ("warning", "The borrower's `deserved` has no GPU key, which protects its pods."),
    "volcano-deserved-ignored": ("warning", "Queues set `deserved`, but `capacity` is not in use."),
    "volcano-deserved-bypassed": ("warning", "`conformance` alone picks victims, whatever they deserve."),
    "volcano-unknown-resource": ("warning", "A Queue names a resource, such as `mem`, that the scheduler drops."),
    "volcano-unknown-switch": ("warning", "A plugin has a misspelt switch, which the scheduler ignores."),
    "volcano-gangreclaim": ("info", "This Volcano has `gangreclaim`, which counts idle nodes, and uses `reclaim`."),
    "volcano-version-assumed": ("info", "Volcano's version is not known."),
    "accelerators-assumed": ("info", "No queue has a resource named in `accelerators`, so extended resources count."),
    "driver-upgrades-stall": (
        "warning",
        "The GPU Operator's driver does not tolerate our taint, so one fenced node stops its upgrades on all nodes.",
    ),
    "grace-cut-short": (
        "warning",
        "A job's pods have over 30 s to stop, but `torchrun` kills its workers after 30 s, so a long save is lost.",
    ),
    "maintenance-signal-unread": ("info", "A node announces maintenance by a signal whose preset is not turned on."),
    "domain-spares": ("info", "How many nodes of an NVLink domain could stand in for one of a guaranteed gang's."),
    "node-failed": ("info", "Nodes have a fault that calls for a fence. `status` shows them."),
    "observe-mode": ("info", "The mode is `observe`, so no forecast recovery would be carried out."),
    "not-checked": ("info", "Something could not be read or is not modelled, so part of the check was left out."),
}


@dataclass(frozen=True, slots=True)
class Patch:
    """A JSON patch for one cluster-scoped object."""

    kind: str
    name: str
    patch: tuple[Mapping[str, Any], ...]


@dataclass(frozen=True, slots=True)
class Finding:
    code: str
    object: str
    message: str
    fix: str
    patches: tuple[Patch, ...] = ()
    """The fix, where a machine can apply it."""

    @property
    def severity(self) -> Severity:
        return CODES[self.code][0]


@dataclass(frozen=True, slots=True)
class Forbidden(Finding):
    """A finding about something that the user may not read."""

    fix: str = "Run it with more read access"


@dataclass(frozen=True, slots=True)
class Unmodelled(Finding):
    """A finding about something that could change a forecast, so that the forecast is withheld."""

    scheduler: str = ""
    namespace: str = ""
    workload: str = ""
    """Each of these three that is set narrows the jobs on which it bears. `workload` needs `scheduler`."""

    def bears_on(self, scheduler: str, workload: str) -> bool:
        return self.scheduler in ("", scheduler) and self.namespace in ("", workload.partition("/")[0])


@dataclass(frozen=True, slots=True)
class Pending:
    workload: str
    outcome: Literal["fits", "reclaims", "blocked", "unknown"]
    """What the scheduler alone would do."""
    victims: tuple[str, ...] = ()
    reasons: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Guarantee:
    """What a failure under a queue's largest guaranteed job would lead to."""

    queue: str
    outcome: Literal["recovers", "waits", "left-alone", "idle"]
    message: str
    workload: str = ""
    node: str = ""
    victims: tuple[str, ...] = ()
    by_label: bool = False
    """The ignore label is the cause: a job that is left alone has opted out, or an exempt borrower keeps it waiting."""
    needs_topology: bool = False

    def findings(self, kind: str) -> Iterator[Finding]:
        """Only a rehearsal on a node gives a warning. One by quota alone assumes that there is no spare hardware."""
        if not self.node and self.outcome == "waits":
            message = f"No failure was rehearsed under its pods. The forecast: {self.message}"
            yield Finding("not-checked", f"{kind}/{self.workload}", message, "Run doctor once it is running")
        elif self.node and (self.outcome == "waits" or (self.outcome == "left-alone" and not self.by_label)):
            lacks_gpus = self.outcome == "waits" and not self.by_label
            fix = "Keep spare or borrowed GPUs that it could take" if lacks_gpus else "Remove that cause"
            fix = "Replace its pod affinity with a required topology" if self.needs_topology else fix
            message = f"If a GPU failed on {self.node}: {self.message}"
            yield Finding("would-not-come-back", f"{kind}/{self.workload}", message, fix)


@dataclass(frozen=True, slots=True)
class Report:
    findings: tuple[Finding, ...] = ()
    pending: tuple[Pending, ...] = ()
    guarantees: tuple[Guarantee, ...] = ()
    admitted: tuple[str, ...] = ()
    """The manifests that are expected to be admitted at once. They count as running for all the rest."""


@dataclass(frozen=True, slots=True)
class Subject:
    snapshot: Snapshot
    live: bool = False
    notes: tuple[Finding, ...] = ()
    """Found while reading."""
    unsubmitted: tuple[str, ...] = ()
    """UIDs of the Workloads that stand for Job manifests, in the order given."""
    unqueued: tuple[Workload, ...] = ()
    """These Workloads stand for the manifests of Pods and Jobs that name no queue, and are in no index."""
    stand_ins: frozenset[str] = frozenset()
    """UIDs of the Workloads that each stand for all the usage in a queue's status."""
    narrow: bool = False
    """Nodes, queues or other namespaces' jobs could not be read, so nothing can be forecast."""
    leader: str | None = None
    """The reconciler that holds the Lease, or nothing. None if that is not known."""

    @property
    def forbidden(self) -> list[str]:
        """What the user may not read."""
        return [note.object for note in self.notes if isinstance(note, Forbidden)]

    @property
    def knows_pods(self) -> bool:
        """Whether it can be told how full the nodes are."""
        index = self.snapshot.index
        unread = any(note.object == "/api/v1/pods" for note in self.notes)
        return bool(self.snapshot.nodes) and not unread and (self.live or bool(index.pods) or not index.queue_members)
