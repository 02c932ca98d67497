"""Restarts the gangs that a loss has broken, so that Volcano's own reclaim serves them.

A restart is first recorded, with its pods, and then carried out on exactly those pods. So it happens once,
whoever dies in between. No Command is used: it would spend a retry, and could be executed twice.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from backstop_core import names
from backstop_core.notices import Notice
from backstop_core.text import duration, listed
from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model import KILL_CODES, Pod, Workload
from backstop_reconciler.model.actions import DeletePod, MarkPod, Plan, Steps, TagPod, tell
from backstop_reconciler.model.stored import VERSION, Recovery, State
from backstop_reconciler.model.volcano import BATCH, Job, Volcano
from backstop_reconciler.recovery import affected, refusals, survival
from backstop_reconciler.schedulers.kueue import closing, recovering
from backstop_reconciler.schedulers.kueue.view import View
from backstop_reconciler.schedulers.volcano import views
from backstop_reconciler.schedulers.volcano.reclaim import NO_ROOM, Forecaster, Verdict

TAG_SECONDS = 15
"""After this, the controller is taken not to know names.OUT_OF_SYNC."""
RAISED = frozenset({"*", "PodEvicted", "PodFailed", "TaskFailed", "TaskCompleted", "Unknown", "PodPending"})
"""The events that killing a gang's pods, and then waiting for nodes, can raise."""
FATAL = ("AbortJob", "TerminateJob", "CompleteJob")
SETTLED_PHASES = ("", "Pending", "Running")
ENDED_PHASES = ("Failed", "Completed", "Aborted", "Terminated")


@dataclass(frozen=True, slots=True)
class Method:
    code: str = ""
    why: str = ""
    """Why it is left alone, if it is."""
    tags: bool = False
    """Deleting its pods would spend a retry, so the annotation is tried first."""
    may_delete: bool = True


def method(view: View, volcano: Volcano, workload: Workload) -> Method:
    verdict, queue = survival.assess(view, workload), volcano.queues.get(workload.queue)
    if verdict.code:
        return Method(verdict.code, verdict.why)
    if not (queue and queue.open):
        return Method("QueueClosed", f"its queue {workload.queue} is missing or not open, so it could not start again")
    if job := volcano.job_of(workload):
        return _for_job(job, volcano)
    limits = view.settings.recovery
    for owner in {pod.owner for pod in view.pods_of[workload.uid] if pod.owner}:
        known = view.index.owners.get(owner.uid)
        harmless = owner.kind in ("ReplicaSet", "StatefulSet", *limits.restartable_kinds) or (
            known and known.saved_by_mark
        )
        if owner.api_version == BATCH:
            return Method("OwnerUnknown", f"its Job {owner.name} cannot be read")
        if not (harmless or limits.allow_destructive):
            return Method("WouldNotSurvive", f"its {owner.kind} may count a deleted pod as a failure")
    return Method()


def _for_job(job: Job, volcano: Volcano) -> Method:
    if job.phase not in SETTLED_PHASES:
        return Method("AlreadyStopping", f"Volcano has it in phase {job.phase}")
    tripped = [p for p in job.policies if p.events & RAISED or p.exit_code in KILL_CODES]
    # A task completes only by pods that exit well, and that policy is in nearly every job with a launcher.
    tripped_anyhow = [p for p in tripped if p.events & RAISED != {"TaskCompleted"} or p.exit_code]
    if fatal := next((policy.action for policy in tripped_anyhow if policy.action in FATAL), None):
        return Method("WouldNotSurvive", f"its policy answers a killed or waiting pod with {fatal}")
    restarts = {policy.action for policy in tripped if policy.action.startswith("Restart")}
    cost = 0 if not restarts else 1 if restarts == {"RestartJob"} else sum(count for count, _ in job.tasks)
    affordable = not cost or job.retries + cost < job.max_retry
    tags = bool(tripped) and (volcano.version is None or volcano.version >= (1, 14, 0))
    # The annotation shields only the events of the pods that have it.
    if not affordable and (not tags or any(policy.events & {"*", "Unknown", "PodPending"} for policy in tripped)):
        return Method(
            "WouldNotSurvive", f"it has used {job.retries} of its {job.max_retry} retries, and a restart would end it"
        )
    return Method(tags=tags, may_delete=affordable)


def intent(verdict: Verdict) -> str:
    if verdict.outcome == "blocked":
        return f"it must wait: {'; '.join(verdict.reasons)}"
    return (
        f"Volcano can reclaim from {listed(verdict.victims)}"
        if verdict.victims
        else "Volcano will place it on healthy nodes"
    )


def _key(workload: Workload) -> str:
    """A vcjob outlives its PodGroups."""
    return next((owner.uid for owner in workload.owners), workload.uid)


def _short(pod: Pod) -> str:
    return pod.uid[-12:]


def plan(view: View, losses: Mapping[str, Loss], breaker_open: bool, state: State) -> tuple[Plan, State]:
    if not (view.snapshot.volcano and (losses or state.restarts)):
        return Plan(), state
    restarts = _Restarts(view, view.snapshot.volcano, losses, breaker_open)
    return restarts.plan(), replace(state, restarts=restarts.records)


class _Restarts:
    """`whole` is the view with Kueue's Workloads. Pods that belong to one are Kueue's affair."""

    def __init__(self, whole: View, volcano: Volcano, losses: Mapping[str, Loss], breaker_open: bool) -> None:
        self._whole, self._losses, self._breaker_open = whole, losses, breaker_open
        self._view, self._volcano = views.of_groups(whole, volcano)
        self._now, self._observes = round(whole.now, 3), whole.settings.mode == "observe"
        self._steps: list[Steps] = []
        self._notices: list[Notice] = []
        stored = whole.snapshot.state.restarts
        self.records = {key: r for key, r in stored.items() if self._now - r.phase_since < recovering.HOUR}
        """What the state should hold once the plan is made."""

    @functools.cached_property
    def _forecaster(self) -> Forecaster:
        return Forecaster(self._view, self._volcano, views.room(self._view, self._losses))

    def plan(self) -> Plan:
        view, index = self._view, self._view.index
        for key, stored in self.records.items():
            if stored.phase != "done" and (job := self._volcano.jobs.get(key)) and job.phase in ENDED_PHASES:
                self.records[key] = self._ended(job, stored)
        recorded = {
            workload.uid: dataclasses.replace(workload, recovery=record)
            for key, record in self.records.items()
            for workload in (*index.owned_by(key), index.workloads.get(key))
            if workload
        }
        for workload in recorded.values():
            # Its job may make another group, and the record then goes on with that one.
            if workload.phase != "done" and not workload.deleting:
                self._follow(workload)
        present = set(map(_key, recorded.values())) | self._volcano.jobs.keys()
        for key in [key for key, record in self.records.items() if record.phase != "done" and key not in present]:
            self.records[key] = replace(self.records[key], phase="done", phase_since=self._now, outcome="Finished")
        for hit in affected.hits(view.replacing(recorded), self._losses).values():
            # A pod that was told to go counts once, however long it takes.
            record = hit.workload.recovery
            again = record and record.outcome != "EvictionTimedOut" and set(map(_short, hit.pods)) <= set(record.pods)
            if not (again or hit.workload.phase == "requeuing" or any(map(self._whole.workload_of, hit.pods))):
                self._consider(hit)
        watchful = any(record.phase != "done" for record in self.records.values())
        return Plan(steps=tuple(self._steps), notices=tuple(self._notices), watchful=watchful)

    def _ended(self, job: Job, record: Recovery) -> Recovery:
        """Volcano deletes the PodGroup of a job that ends, so only the job can tell how."""
        outcome = "FailedInRecovery" if job.phase == "Failed" else "Finished"
        if job.phase == "Failed":
            pods = (pod for pod in self._view.index.pods.values() if pod.owner and pod.owner.uid == job.ref.uid)
            self._notices.append(Notice(job.ref, outcome, closing.failure(pods), str(record.since)))
        return replace(record, phase="done", phase_since=self._now, outcome=outcome)

    def _consider(self, hit: affected.Hit) -> None:
        view, workload = self._view, hit.workload
        way = method(view, self._volcano, workload)
        if refusal := refusals.refusal(view, hit, survival.Survival(way.code, way.why), self._breaker_open):
            self._notices += refusals.left_alone(hit, *refusal)
            return
        verdict = self._forecaster.judge(self._volcano.groups[workload.uid], hit.nodes[0])
        if verdict.reasons[:1] == (NO_ROOM,) and self._forecaster.version < (1, 14, 0):
            self._notices += refusals.left_alone(
                hit, "WaitingForCapacity", f"{verdict.reasons[0]}, and this Volcano would evict in vain"
            )
            return
        message = f"{hit.cause}. The gang is restarted: {intent(verdict)}"
        if self._observes:
            self._notices += tell(workload, "WouldRequeue", f"Observe mode, so not done: {message}", hit.cause)
            return
        whole_gang = self._volcano.groups[workload.uid].min_member > 1
        pods = [pod for pod in (view.pods_of[workload.uid] if whole_gang else hit.pods) if pod.state != "succeeded"]
        self.records[_key(workload)] = Recovery(
            VERSION,
            "requeuing",
            self._now,
            self._now,
            message,
            nodes=hit.nodes[:8],
            pods=tuple(sorted(map(_short, pods))),
            requeues=(*recovering.recent_requeues(view, workload, ""), self._now),
            job=str(next(iter(workload.owners), workload.ref)),
        )

    def _follow(self, workload: Workload) -> None:
        view, record, limits = self._view, workload.recovery, self._view.settings.recovery
        assert record
        waited, pods = self._now - record.since, list(view.pods_of[workload.uid])
        doomed = record.pods if record.phase == "requeuing" else ()
        old = [pod for pod in pods if _short(pod) in doomed and pod.state != "terminating"]
        whole = view.is_whole(dataclasses.replace(workload, recovery=None))

        def advance(phase: str, outcome: str = "", message: str = "") -> None:
            self.records[_key(workload)] = replace(record, phase=phase, phase_since=self._now, outcome=outcome)
            self._notices += tell(workload, outcome, message, record.since, outcome != "Recovered") if message else ()

        self._notices += tell(workload, "Requeued", record.cause, record.since)
        # Volcano also calls a group completed for as long as all that it has are the pods that we killed.
        if workload.finished and any(pod.state == "succeeded" and _short(pod) not in record.pods for pod in pods):
            advance("done", "Finished")
        elif old and waited > limits.eviction_timeout:
            advance(
                "done", "EvictionTimedOut", f"Its pods were not replaced within {duration(limits.eviction_timeout)}"
            )
        elif old:
            self._steps += self._stop(workload, old, waited)
        elif record.phase == "requeuing":
            advance("queued")
        # A kubelet refuses a pod whose GPUs another scheduler has just given away, or that have failed.
        elif whole and all(pod.accepted for pod in pods if pod.placed):
            advance("done", "Recovered", f"All its pods are placed again after {waited:.1f} s")
        elif waited > limits.max_wait:
            advance("done", "RecoveryTimedOut", f"It found no room within {duration(limits.max_wait)}")
        elif waited > limits.stranded_for and not (
            whole or workload.over or any(pod.state == "terminating" for pod in pods)
        ):
            verdict = self._forecaster.judge(self._volcano.groups[workload.uid])
            if verdict.outcome == "blocked":
                fixes = "".join(f". Fix: {finding.fix}" for finding in verdict.findings[:1])
                self._notices += tell(workload, "ReclaimBlocked", "; ".join(verdict.reasons) + fixes, record.since)

    def _stop(self, workload: Workload, pods: list[Pod], waited: float) -> Iterator[Steps]:
        """Half a gang is of no use, so one that was begun is finished even if the breaker opens."""
        way = method(self._view, self._volcano, workload)
        for pod in pods if not (self._observes or way.code) else ():
            if way.tags and not pod.tagged:
                yield (TagPod(pod, names.OUT_OF_SYNC),)
            elif way.may_delete and (not way.tags or waited > TAG_SECONDS):
                # A Job counts a deleted pod as failed even if it had no node.
                owner = pod.owner and self._view.index.owners.get(pod.owner.uid)
                saves = owner and owner.saved_by_mark and not pod.marked
                mark = (MarkPod(pod, f"Restarted by {names.FIELD_MANAGER}"),) if saves else ()
                yield (*mark, DeletePod(pod))
