"""Kueue's part of a snapshot, and the view of a cluster with its queues and flavors."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

from backstop_core.settings import Settings
from backstop_reconciler.model.actions import Advance
from backstop_reconciler.model.queueing import AdmissionCheck, FlavorResource, LocalQueue, Queue, Usage, Workload
from backstop_reconciler.model.snapshot import Part, Snapshot
from backstop_reconciler.model.stored import MakingRoom
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.schedulers.kueue.quota.ledger import Account, Tree


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kueue(Part):
    queues: Sequence[Queue] = ()
    cohorts: Sequence[Queue] = ()
    local_queues: Sequence[LocalQueue] = ()
    checks: Sequence[AdmissionCheck] = ()


class View(ClusterView):
    def __init__(self, snapshot: Snapshot, settings: Settings, now: float) -> None:
        super().__init__(snapshot, settings, now)
        self.kueue = kueue = self.part if isinstance(self.part, Kueue) else Kueue()
        self.flavors = {flavor.name: flavor for flavor in kueue.flavors}
        self.tree = Tree(kueue.queues, kueue.cohorts)
        self.local_queues = {(queue.ref.namespace, queue.ref.name): queue for queue in kueue.local_queues}
        self.our_checks = frozenset(check.ref.name for check in kueue.checks if check.ours)

    @classmethod
    def of(cls, view: ClusterView) -> Self:
        return view if isinstance(view, cls) else cls(view.snapshot, view.settings, view.now)

    def after(self, steps: Iterable[Advance]) -> Self:
        """The view once these writes have been made."""
        changed = {
            step.workload.uid: dataclasses.replace(
                step.workload,
                recovery=step.recovery,
                active=step.workload.active if step.active is None else step.active,
            )
            for step in steps
        }
        return self.replacing(changed)

    @property
    def open_recoveries(self) -> list[Workload]:
        """Leaves out the Workloads that our deactivation deletes, and those in a phase that we do not know."""
        still_open = (w for w in self.tracked_workloads if w.in_recovery and not w.deleting)
        return [w for w in still_open if w.recovery and w.recovery.has_known_phase and not w.recovery.disposable]

    def making_room(self, workload: Workload) -> MakingRoom | None:
        """What was parked for the job's planned move, until it has been placed again or `maxWait` has passed."""
        found = self.snapshot.state.making_room.get(workload.uid)
        is_moved = (
            found and workload.recovery and workload.recovery.is_over and workload.recovery.phase_since > found.at
        )
        is_recent = found and self.now < found.until + self.settings.recovery.max_wait
        return found if is_recent and not is_moved else None

    def queue_of(self, workload: Workload) -> Account | None:
        local = self.local_queues.get((workload.ref.namespace, workload.local_queue))
        return self.tree.queues.get(workload.queue or (local.queue if local else ""))

    def cohort_of(self, workload: Workload) -> Account | None:
        """The root of its queue's cohort tree."""
        return queue.root if (queue := self.queue_of(workload)) else None

    def pending_in(self, queue: str) -> Iterator[Workload]:
        for key, local in self.local_queues.items():
            if local.queue == queue:
                yield from (now for w in self.index.waiting[key] if (now := self.workloads[w.uid]).pending)

    def claim(self, workload: Workload) -> Usage:
        """Its usage, or while it recovers that of its last admission."""
        if workload.usage or not workload.recovery:
            return workload.usage
        return {FlavorResource(flavor, name): amount for flavor, name, amount in workload.recovery.usage}

    def largest_pod_gpus(self, workload: Workload) -> int:
        return max((sum(self.gpus(pod_set.requests).values()) for pod_set in workload.pod_sets), default=0)

    def has_other_flavors(self, workload: Workload) -> bool:
        """Whether its queue offers its GPUs in more than one flavor."""
        queue, resources = (
            self.queue_of(workload),
            {flavor_resource.resource for flavor_resource in self.gpu_usage(self.claim(workload))},
        )
        return queue is not None and any(len(g.flavors) > 1 and g.resources & resources for g in queue.spec.groups)

    def is_stuck(self, workload: Workload) -> bool:
        """Evicted long ago, yet its quota was never released."""
        waited = self.now - (self.now if workload.evicted_at is None else workload.evicted_at)
        return bool(workload.queue) and waited > self.settings.recovery.eviction_timeout
