"""An incident: the record of one node's trouble, as the `spec` of a GPUIncident holds it."""

import hashlib
from datetime import UTC, datetime

from backstop_core.api import collection_path
from backstop_core.stored import Stored

GROUP = "history.gpu-backstop"
API, KIND = f"{GROUP}/v1", "GPUIncident"
PATH = collection_path(API, KIND)
JOBS_KIND = "GPUJobIncident"
"""An incident as one namespace may know it."""
NO_CRD = f"the CustomResourceDefinition gpuincidents.{GROUP} is not installed"
OPEN, RETURNED, DELETED, IGNORED = "Open", "Returned", "NodeDeleted", "Ignored"
LEFT_ALONE, WOULD_REQUEUE, WOULD_EVICT = "LeftAlone", "WouldRequeue", "WouldEvict"
STALLED = "Stalled"
UNQUEUED = "Unqueued"
"""The outcome of a pod that held a failed GPU and belonged to no queue."""
NODE_KIND = "node"
"""The kind of the fault of a node that is not ready or was deleted."""
MAINTENANCE_KIND, STALL_KIND = "maintenance", "stall"


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(round(seconds, 3), UTC)


def hours(since: datetime, until: datetime) -> float:
    return max(0, (until - since).total_seconds()) / 3600


class PastFault(Stored, frozen=True):
    """The fields from `device` on are those of `repairs.for_vendor`."""

    id: str
    since: datetime
    device: str
    kind: str
    severity: str
    reason: str
    message: str
    repair: str = ""
    xid: int | None = None
    uuid: str = ""
    index: int | None = None
    serial: str = ""
    model: str = ""
    driver: str = ""
    line: str = ""


class StoppedJob(Stored, frozen=True):
    """A job that a fault hit, or that was evicted for one that it hit."""

    job: str
    uid: str
    """The UID of the job's Workload, or on Volcano the key of its restart."""
    how: str
    """Requeued, Replaced, Restarted or LeftAlone; Parked or Preempted; in observe mode WouldRequeue or WouldEvict."""
    since: datetime
    queue: str = ""
    gpus: int = 0
    until: datetime | None = None
    outcome: str = ""
    why: str = ""
    owners: tuple[str, ...] = ()
    """Kind/name of the objects above its pods, by which its owner may ask for it when they are gone."""

    @property
    def namespace(self) -> str:
        return self.job.partition("/")[0]

    def gpu_hours(self, now: datetime) -> float:
        return self.gpus * hours(self.since, self.until or now)


class HeldQuota(Stored, frozen=True):
    queue: str
    resource: str
    amount: int
    """The most that this queue carried, for this node and others that were lost with it."""
    observed: bool = False
    """The quota was not held, but would have been in enforce mode."""


class RepairStep(Stored, frozen=True):
    at: datetime
    phase: str
    action: str = ""
    why: str = ""


class Incident(Stored, frozen=True):
    version: int
    node: str
    started_at: datetime
    state: str
    reason: str
    """The reason of the incident's first fault."""
    counted_until: datetime
    gpu_hours: float
    """The hours for which the node's GPUs lay idle, up to `counted_until`."""
    affected_jobs: int
    evicted_jobs: int
    drill: bool
    ended_at: datetime | None = None
    observed: bool = False
    """For some of it the node was not fenced, since it was in observe mode."""
    idle_gpus: int = 0
    """Since `counted_until`."""
    faults: tuple[PastFault, ...] = ()
    affected: tuple[StoppedJob, ...] = ()
    evicted: tuple[StoppedJob, ...] = ()
    holds: tuple[HeldQuota, ...] = ()
    repairs: tuple[RepairStep, ...] = ()
    repeats: int = 0
    """How often it was opened again, because the node had reached its limit of incidents for one day."""
    cut: bool = False
    """One of its lists was full, so something is left out."""
    maintenance: bool = False
    """Nothing had failed: the node was out for planned work."""
    domain: str = ""
    """The node's NVLink domain, if it shares one."""
    together: tuple[str, ...] = ()
    """The names of the incidents of that domain which began within `breaker.window` of this one."""
    stalled_job: str = ""
    """Set if no node has failed, and the incident is that of a stalled gang: the gang's UID. `node` is one of its."""
    most_idle_gpus: int = 0

    @property
    def name(self) -> str:
        """The same for every reconciler that sees this trouble, so that no two of them record it twice."""
        digest = hashlib.sha256(f"{self.node} {self.started_at.timestamp()}{self.stalled_job}".encode()).hexdigest()[:5]
        return f"{self.node[:200].rstrip('.-')}-{self.started_at:%Y%m%d-%H%M%S}-{digest}"

    @property
    def is_settled(self) -> bool:
        """A job's recovery may outlast the node's trouble."""
        return self.ended_at is not None and all(job.until for job in self.affected)

    @property
    def keeps_node_out(self) -> bool:
        return not (self.ended_at or self.stalled_job)

    @property
    def is_failure(self) -> bool:
        return not (self.drill or self.maintenance or self.stalled_job)

    def node_gpu_hours(self, now: datetime) -> float:
        return self.gpu_hours + self.idle_gpus * hours(self.counted_until, now)

    def node_gpu_hours_since(self, start: datetime, now: datetime) -> float:
        """An incident that began earlier counts with the share of its time that lies after `start`."""
        end = self.ended_at or now
        share = hours(start, end) / whole if start > self.started_at and (whole := hours(self.started_at, end)) else 1
        return self.node_gpu_hours(now) * share
