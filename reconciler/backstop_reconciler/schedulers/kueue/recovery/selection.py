"""Selects the jobs that are moved, and how. A choice is revised if the allocation of room shows that it cannot work."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model.decisions import Obstacle, Way
from backstop_reconciler.model.kubernetes import Pod
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.recovery import affected_jobs, eligibility, survival
from backstop_reconciler.recovery.budgets import Budgets
from backstop_reconciler.schedulers.kueue import projection
from backstop_reconciler.schedulers.kueue.recovery import batches, moves, room_first, turns
from backstop_reconciler.schedulers.kueue.recovery.allocation import Allocation, allocate
from backstop_reconciler.schedulers.kueue.view import View


class Selection:
    def __init__(
        self,
        view: View,
        losses: Mapping[str, Loss],
        broken: Mapping[str, affected_jobs.AffectedJob],
        underway: Collection[Workload],
        breaker_open: bool,
    ) -> None:
        self._view, self._losses, self._breaker_open = view, losses, breaker_open
        self.affected = dict(broken)
        """By UID, whether or not they are moved: the jobs that are broken or stranded, or whose move is planned."""
        self.jobs: dict[str, moves.RecoveringJob] = {}
        """By UID: the jobs that are moved."""
        self.obstacles: dict[str, Obstacle] = {}
        self.planned = room_first.Planned()
        self._awaiting: dict[str, moves.RecoveringJob] = {}
        """By UID: the jobs that await room. They get what the others leave."""
        self._fallbacks: dict[str, list[moves.RecoveringJob]] = {}
        self._budgets = Budgets(view, self._takes_down)
        everyone = {
            w.uid: w
            for w in (*underway, *(affected.workload for affected in broken.values() if not affected.is_planned))
        }
        self._per_cohort = Counter(map(view.cohort_of, everyone.values()))
        for workload in underway:
            self._take(workload, moves.for_open(view, workload, self._budgets, breaker_open))
        failed = (affected for affected in broken.values() if not affected.is_planned)
        self._consider(batches.this_plan(view, losses, failed, self.jobs.__contains__))
        if any(pod.unschedulable_since is not None for pod in view.pods_on[""]):
            self._consider_stranded()
        self._consider(room_first.candidates(view, [job for job in broken.values() if job.is_planned]))

    def allocate(self) -> Allocation:
        """Each revision changes the room and the holds for the other jobs, so room is then allocated anew."""
        revisions = self._requeue_preempted, self._fall_back, self._drop_futile
        while True:
            allocated = allocate(self._view, self._losses, self.jobs)
            if any(revise(allocated) for revise in revisions):
                continue
            allocated = self._put_off_later_turns(allocated)
            awaiting = (job for uid, job in self._awaiting.items() if uid not in allocated.victims)
            allocated, self.planned = room_first.add(self._view, self._losses, self.jobs, allocated, awaiting)
            if not self._drop_blocked_drains():
                self.jobs |= self.planned.jobs
                self.obstacles |= self.planned.obstacles
                return allocated

    def _takes_down(self, workload: Workload, pod: Pod) -> bool:
        job = self.jobs.get(workload.uid)
        return bool(job and job.takes_down(pod))

    def _take(self, workload: Workload, options: moves.Options) -> None:
        if options.obstacle:
            self.obstacles[workload.uid] = options.obstacle
        if options.moves and options.moves[0].awaits_room:
            self._awaiting[workload.uid] = options.moves[0]
        elif options.moves:
            self.jobs[workload.uid], *self._fallbacks[workload.uid] = options.moves

    def _leave_alone(self, uid: str, obstacle: Obstacle) -> None:
        self.obstacles[uid] = obstacle
        del (self.jobs if uid in self.jobs else self._awaiting)[uid]

    def _consider(self, found: Iterable[affected_jobs.AffectedJob]) -> None:
        for affected in found:
            crowded = self._per_cohort[self._view.cohort_of(affected.workload)] > 1
            options = moves.for_new(self._view, self._losses, affected, self._budgets, self._breaker_open, crowded)
            self._take(affected.workload, options)

    def _consider_stranded(self) -> None:
        """A job that only lacks a node waits for the broken ones, since its plan would upset theirs."""
        view, losses = self._view, self._losses
        room = projection.room(view, losses, projection.leavers(view, moves.giving_up_quota(self.jobs.values())))
        stranded = affected_jobs.stranded(view, losses, room)
        fresh = [job for uid, job in stranded.items() if uid not in self.affected and uid not in self.jobs]
        must_wait = self._broken_jobs_are_moving()
        self.affected = stranded | self.affected
        self._consider(affected for affected in fresh if affected.workload.requeued or not must_wait)

    def _broken_jobs_are_moving(self) -> bool:
        view = self._view
        under_way = [(w, None) for w in view.tracked_workloads if w.in_recovery and w.recovery and w.recovery.pods]
        beginning = [(job.workload, job.affected) for job in self.jobs.values() if job.affected]
        return any(turns.is_recent(view, self._losses, *job) for job in (*under_way, *beginning))

    def _requeue_preempted(self, allocated: Allocation) -> bool:
        """A job that keeps its quota may be another's victim. It is requeued instead, so that it comes back too."""
        preempted = sorted(allocated.victims & self.jobs.keys())
        for job in map(self.jobs.pop, preempted):
            self._take(job.workload, moves.for_preempted(self._view, job, self._budgets))
        return bool(preempted)

    def _fall_back(self, allocated: Allocation) -> bool:
        """A job that has no room tries its next move."""
        stuck = [uid for uid in self.jobs if self._fallbacks[uid] and not allocated.routes[uid].has_room]
        for uid in stuck:
            last, move = self.jobs.pop(uid), self._fallbacks[uid].pop(0)
            # Another job may have used up a shared budget since this move was found.
            stops_all = move.affected if not move.replacement else None
            self.jobs[uid] = last if stops_all and eligibility.by_budget(self._view, stops_all, self._budgets) else move
        return bool(stuck)

    def _drop_blocked_drains(self) -> bool:
        """No job is moved for a repair that cannot begin anyway."""
        obstacles = (self.obstacles | self.planned.obstacles).items()
        staying = {uid for uid, why in obstacles if uid not in self.jobs and why.code != "WaitingItsTurn"}
        moving = [job.affected for job in (*self.jobs.values(), *self.planned.jobs.values()) if job.affected]
        refusals = {job.workload.uid: eligibility.by_blocked_repair(self._view, job, staying) for job in moving}
        for uid, refusal in refusals.items():
            if refusal:
                self._leave_alone(uid, refusal)
        return any(refusals.values())

    def _drop_futile(self, allocated: Allocation) -> bool:
        futile = [job.affected for job in self.jobs.values() if job.affected and self._is_futile(job, allocated)]
        for affected in futile:
            why = f"a requeue would not help: {allocated.routes[affected.workload.uid].why}"
            self._leave_alone(
                affected.workload.uid, Obstacle("Stranded" if affected.only_lacks_a_node else "WaitingForCapacity", why)
            )
        return bool(futile)

    def _is_futile(self, job: moves.RecoveringJob, allocated: Allocation) -> bool:
        """Whether a job for which there is no room is better left as it is."""
        view, workload, route = self._view, job.workload, allocated.routes[job.workload.uid]
        if route.has_room or not (affected := job.affected):
            return False
        if job.replacement:
            return affected.only_lacks_a_node or job.replacement.by_kueue
        if not affected.only_lacks_a_node:
            # The pod that replaces it would be queued at once, and we could not keep it waiting.
            return route.way == Way.STAY_INACTIVE and bool(survival.assess(view, workload).replaced_by)
        # Where there is no room, a job is requeued only if it has no running work to lose.
        is_idle = workload.requeued or not any(pod.placed for pod in view.pods_of[workload.uid])
        return not (is_idle and route.forecast.outcome == "blocked")

    def _put_off_later_turns(self, allocated: Allocation) -> Allocation:
        """A guaranteed job that must wait its turn is not stopped yet if no quota can be kept for it meanwhile.

        It is stopped at once only if the jobs ahead of it need what it leaves, or would otherwise evict other jobs.
        """
        later = {
            uid
            for uid, job in self.jobs.items()
            if job.affected and allocated.guarantors.of(job.workload)
            if allocated.routes[uid].has_room and not allocated.routes[uid].quota_is_reserved
        }
        if not later or self._view.observes:
            return allocated
        first = {uid: job for uid, job in self.jobs.items() if uid not in later}
        without = allocate(self._view, self._losses, first)
        if not (without.left_waiting <= allocated.left_waiting and without.victims <= allocated.victims):
            return allocated
        for uid in later:
            why = "once another recovery in its cohort is placed"
            self._leave_alone(uid, Obstacle("WaitingItsTurn", why, lead="The job will be requeued "))
        return without
