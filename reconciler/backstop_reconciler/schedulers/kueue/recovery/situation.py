"""One recovering job with all that its next writes depend on."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from backstop_reconciler.model.actions import Steps
from backstop_reconciler.model.decisions import Route
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.schedulers.kueue.recovery.moves import RecoveringJob
from backstop_reconciler.schedulers.kueue.view import View


@dataclass(frozen=True, slots=True)
class Situation:
    view: View
    job: RecoveringJob
    route: Route
    is_guaranteed: bool
    parked: Sequence[Workload]
    """The borrowers that are already parked for the job."""
    has_reservation: bool
    lost_nodes: Collection[str]
    """All nodes whose GPUs are lost now."""
    runs_on: bool = False
    """The job's move is planned, and its new room is not free yet."""
    reservation_steps: Steps = ()
    """The writes that make, change or delete the job's reservation."""

    @property
    def workload(self) -> Workload:
        return self.job.workload

    @property
    def may_set_conditions(self) -> bool:
        """Whether we may write the conditions Evicted and Requeued. Otherwise only `spec.active` is ours to set."""
        recovery = self.workload.recovery
        fell_back = recovery and self.workload.in_recovery and recovery.fell_back
        return self.view.settings.recovery.requeue_by == "eviction" and not fell_back

    @property
    def untouched_pods(self) -> int:
        return sum(pod.state != "terminating" for pod in self.view.pods_of[self.workload.uid])

    @property
    def eviction_was_ignored(self) -> bool:
        """Whether the job still has its quota and its pods, well after we set out to evict it."""
        view, workload, recovery = self.view, self.workload, self.workload.recovery
        if not (recovery and workload.requeued and workload.has_quota and 0 < recovery.evicts == workload.reserved_at):
            return False
        limit = view.settings.recovery.deactivate_after
        if workload.awaits_eviction:
            return view.now - max(recovery.phase_since, view.snapshot.leading_since) > limit
        # A large job's pods go slowly, since its controller's requests are rate limited.
        unheeded = workload.evicted_at is not None and self.untouched_pods >= max(1, recovery.had_pods)
        return unheeded and view.now - max(recovery.phase_since, workload.evicted_at or 0) > limit
