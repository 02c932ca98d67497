"""Restarts the gangs that a loss has broken, so that Volcano's own reclaim serves them.

A restart is first recorded, with its pods, and then carried out on exactly those pods. So it happens once,
even if the reconciler dies half-way. Volcano's Command object is not used: it spends a retry, and can run twice.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from backstop_core import names, text
from backstop_core.notices import Notice
from backstop_reconciler.fleet import maintenance, state_size
from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model.actions import DeletePod, MarkPod, Plan, Steps, TagPod, job_events
from backstop_reconciler.model.decisions import Decision, Obstacle
from backstop_reconciler.model.kubernetes import Pod
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.stored import Recovery, State
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.recovery import (
    affected_jobs,
    downtime,
    eligibility,
    machine,
    planned_moves,
    stuck_pods,
    suspects,
    symptoms,
)
from backstop_reconciler.recovery.budgets import Budgets, named
from backstop_reconciler.schedulers.volcano import assemble, methods
from backstop_reconciler.schedulers.volcano.methods import Method, method
from backstop_reconciler.schedulers.volcano.model import Job, Volcano
from backstop_reconciler.schedulers.volcano.reclaim import Forecast, Turns

TAG_SECONDS = 15
"""If an annotated pod is still there after this long, Volcano is too old to know names.OUT_OF_SYNC."""
TRIES = 3
"""A restart times out only once we have tried again this many times, spread over recovery.evictionTimeout."""


def intent(forecast: Forecast) -> str:
    if forecast.outcome == "blocked":
        return f"by our forecast it must wait: {'; '.join(forecast.reasons)}"
    if forecast.victims:
        return f"Volcano can reclaim from {text.listed(forecast.victims)}, and is expected to do so"
    return "Volcano is expected to place it on healthy nodes"


def _short(pod: Pod) -> str:
    return pod.uid[-12:]


def _unfinished(pods: Iterable[Pod]) -> list[Pod]:
    return [pod for pod in pods if pod.state != "succeeded"]


def _still_running(record: Recovery, pods: Iterable[Pod]) -> list[Pod]:
    """The pods that the restart has yet to stop."""
    if not (record.is_requeuing and (doomed := set(record.pods))):
        return []
    return [pod for pod in pods if _short(pod) in doomed and pod.state != "terminating"]


def plan(view: ClusterView, losses: Mapping[str, Loss], breaker_open: bool, state: State) -> tuple[Plan, State]:
    is_busy = losses or state.restarts or view.node_index.where(maintenance.has_record)
    if not (is_busy and (volcano := assemble.part_of(view))):
        return Plan(), state
    restarts = _Restarts(view, volcano, losses, breaker_open, state)
    restarts.begin_new(restarts.follow_open())
    if not breaker_open:
        restarts.abandon_stuck_pods()
    return restarts.result()


def deadlines(view: ClusterView, state: State) -> tuple[Plan, State]:
    if not (volcano := assemble.part_of(view)):
        return Plan(), state
    restarts = _Restarts(view, volcano, None, breaker_open=False, state=state)
    restarts.follow_open()
    return restarts.result()


class _Restarts:
    """`cluster` is the view with Kueue's Workloads. A pod that belongs to one of those is recovered through Kueue.

    `losses` is None if they are not known.
    """

    def __init__(
        self,
        cluster: ClusterView,
        volcano: Volcano,
        losses: Mapping[str, Loss] | None,
        breaker_open: bool,
        state: State,
    ) -> None:
        self._state, self._strikes = state, state.strikes
        self._cluster, self._losses, self._breaker_open = cluster, losses or {}, breaker_open
        self._knows_losses = losses is not None
        self._underway: list[tuple[Recovery, Workload]] = []
        self._view, self._volcano = cluster.of_part(volcano), volcano
        self._now = round(cluster.now, 3)
        self._steps: list[Steps] = []
        self._notices: list[Notice] = []
        self._decisions: dict[str, Decision] = {}
        # A record that is over is kept only as long as it counts towards the limit on requeues.
        self._records = {
            key: record
            for key, record in cluster.snapshot.state.restarts.items()
            if not record.is_over or record.still_down or self._now - record.phase_since < eligibility.HOUR
        }

    @functools.cached_property
    def _turns(self) -> Turns:
        """The gangs that were restarted earlier, and still lack nodes, come first."""
        turns = Turns(self._view, self._volcano, assemble.room(self._view, self._losses))
        for record, group in sorted(self._underway, key=lambda entry: (entry[0].since, entry[0].nodes, entry[0].job)):
            old = _still_running(record, self._view.pods_of[group.uid])
            if old or not self._is_whole(group):
                turns.resume(group, old, record.nodes[0] if old and record.nodes and record.step != 1 else None)
        return turns

    def _budgets(self, asker: Workload) -> Budgets:
        """The pods of other gangs that we are restarting count as gone."""

        def leaves(group: Workload, _: Pod) -> bool:
            record = self._records.get(group.record_key) if group.uid != asker.uid else None
            return bool(record and (record.is_requeuing or (record.step == 1 and not record.is_over)))

        return Budgets(self._view, leaves)

    @functools.cached_property
    def _spare_bytes(self) -> int:
        return state_size.RESTARTS - sum(state_size.needs(record, key) for key, record in self._records.items())

    def result(self) -> tuple[Plan, State]:
        needs_timer = bool(self._decisions) or not all(record.is_over for record in self._records.values())
        made = Plan(
            steps=tuple(self._steps), notices=tuple(self._notices), needs_timer=needs_timer, decisions=self._decisions
        )
        return made, replace(self._state, restarts=self._records, strikes=self._strikes)

    def follow_open(self) -> dict[str, Workload]:
        """Advances each open restart. Returns the PodGroups that have a record, with the record that they had."""
        index, recorded = self._view.index, dict[str, Workload]()
        for key, record in list(self._records.items()):
            groups = [
                dataclasses.replace(w, recovery=record) for w in (*index.owned_by[key], index.workloads.get(key)) if w
            ]
            recorded |= {group.uid: group for group in groups}
            if not record.is_over:
                current = [group for group in groups if not group.deleting]
                broken = (group for group in current if _still_running(record, index.pods_of[group.uid]))
                self._follow(key, record, next(itertools.chain(broken, current), None))
            elif record.still_down:
                facts = self._facts(record, self._volcano.jobs.get(key), next(iter(groups), None), stopped=True)
                self._records[key] = machine.advance(record, facts, self._view.settings.recovery, self._now).record
            if self._records[key].is_down:
                group = next((group for group in groups if not group.deleting), None)
                self._decisions[key] = downtime.of_record(self._view, key, self._records[key], group)
        return recorded

    def begin_new(self, recorded: dict[str, Workload]) -> None:
        for workload in recorded.values():
            self._see_to_blocked(workload)
        view = self._view.replacing(recorded)
        found = planned_moves.beside(view, symptoms.beside(view, affected_jobs.broken(view, self._losses))).values()
        broken = sorted(filter(self._is_new, found), key=lambda affected: affected.is_planned)
        self._strikes = suspects.judged(view, self._losses, broken, self._strikes, self._is_borrower)
        self._notices += suspects.named(view, broken)
        staying = (
            {affected.workload.uid for affected in broken if self._stays(affected)}
            if any(affected.reason == "drained" for affected in broken)
            else set()
        )
        for affected in broken:
            workload, key = affected.workload, affected.workload.record_key
            gpus = view.gpus_of(view.pods_of[workload.uid])
            self._decisions.setdefault(key, downtime.of_affected(view, key, affected, gpus))
            blocked = None if workload.uid in staying else eligibility.by_blocked_repair(view, affected, staying)
            if obstacle := blocked or self._begin(affected):
                self._decide(workload, obstacle=obstacle)

    def _decide(self, group: Workload, **fields: Any) -> None:
        self._decisions[group.record_key] = dataclasses.replace(self._decisions[group.record_key], **fields)

    def _is_new(self, affected: affected_jobs.AffectedJob) -> bool:
        """A pod that we have already stopped begins no second restart, however long it takes to go."""
        record = affected.workload.recovery
        stopped = (
            record and record.outcome != machine.NOT_EVICTED and set(map(_short, affected.pods)) <= set(record.pods)
        )
        return not (
            stopped or (record and record.is_stopped_by_us) or any(map(self._cluster.workload_of, affected.pods))
        )

    def _is_borrower(self, workload: Workload) -> bool:
        return not self._turns.forecaster.is_within(self._volcano.groups[workload.uid])

    def _stays(self, affected: affected_jobs.AffectedJob) -> bool:
        if self._refusal(affected, method(self._view, self._volcano, affected.workload)):
            return True
        return (
            affected.reason == "drained"
            and self._turns.judge(affected.workload, affected.first_node).outcome == "blocked"
        )

    def _refusal(self, affected: affected_jobs.AffectedJob, stop_method: Method) -> Obstacle | None:
        refusal = eligibility.refusal(
            self._view, affected, stop_method, self._breaker_open
        ) or eligibility.by_stuck_pod(self._view, affected, stops_peer=False)
        if not refusal and (affected.is_planned or self._stops_all(affected.workload, stop_method)):
            return eligibility.by_budget(self._view, affected, self._budgets(affected.workload))
        return refusal

    def _replaces_only(self, workload: Workload, stop_method: Method) -> bool:
        """Whether the vcjob can go on without its broken pods, and asks that only those be replaced."""
        owner = (job := self._volcano.job_of(workload)) and self._view.index.owners.get(job.ref.uid)
        return stop_method.by_parts and bool(owner and owner.restart == "pod")

    def _stops_all(self, workload: Workload, stop_method: Method) -> bool:
        return self._volcano.groups[workload.uid].min_member > 1 and not self._replaces_only(workload, stop_method)

    def abandon_stuck_pods(self) -> None:
        planned = stuck_pods.abandon(self._view, self._losses)
        self._steps += (steps for steps in planned if steps[0].target.uid not in self._cluster.index.workload_of)

    def _begin(self, affected: affected_jobs.AffectedJob) -> Obstacle | None:
        """Records the gang's restart, or else returns why it is left alone."""
        view, workload = self._view, affected.workload
        stop_method = method(view, self._volcano, workload)
        # No pod of a stalled gang is more to blame than another, so all go at once.
        is_stalled = affected.reason == "stalled"
        pods_only = self._replaces_only(workload, stop_method) and not is_stalled
        whole_gang = self._stops_all(workload, stop_method)
        if refusal := self._refusal(affected, stop_method):
            return refusal
        forecast, forecaster = self._turns.judge(workload, affected.first_node), self._turns.forecaster
        first = (
            methods.first_step(forecaster, workload, affected.pods, forecast)
            if whole_gang and stop_method.by_parts and not is_stalled
            else None
        )
        forecast = forecaster.judge_without(workload.uid, affected.pods) if pods_only else first or forecast
        if forecast.lacks_room and forecaster.version < (1, 14, 0):
            return Obstacle("WaitingForCapacity", f"{forecast.reasons[0]}, and this Volcano would evict in vain")
        if affected.is_planned and self._now < affected.by and (obstacle := self._too_early(affected, forecast)):
            return obstacle
        restart = "The gang is restarted, its broken pods first" if first else "The gang is restarted"
        what = "Its broken pods are replaced" if pods_only else restart
        message = text.printable(f"{affected.cause}. {what}: {intent(forecast)}", 1000)
        pods = _unfinished(view.pods_of[workload.uid] if whole_gang and not first else affected.pods)
        key, record = workload.record_key, self._new_record(affected, message, pods, step=1 if first else 0)
        needs = state_size.needs(record, key) - (
            state_size.needs(self._records[key], key) if key in self._records else 0
        )
        if not self._cluster.observes:
            if needs > self._spare_bytes:
                # Without a record, a restart could be left half done, or be done twice.
                why = (
                    f"our state has no room to record a restart of {len(pods)} pods. It is restarted once there is room"
                )
                return Obstacle(state_size.FULL, why)
            self._spare_bytes -= needs
            self._records[key] = record
        self._decide(workload, announcement=message)
        self._turns.take(workload, forecast, pods, affected.first_node)
        return None

    def _too_early(self, affected: affected_jobs.AffectedJob, forecast: Forecast) -> Obstacle | None:
        """Volcano reclaims only for a gang that has stopped, so its forecast must stand for room that is free."""
        if forecast.outcome == "blocked":
            return Obstacle("WaitingForCapacity", intent(forecast))
        if affected.reason != "maintenance":
            return None
        records = [record for record in self._records.values() if not record.is_over]
        busy = {node for record in records if record.is_planned for node in record.nodes}
        if planned_moves.is_settling(self._view) or not planned_moves.has_place(self._view, busy, affected):
            return planned_moves.OVER_THE_LIMIT
        return None

    def _new_record(self, affected: affected_jobs.AffectedJob, cause: str, pods: list[Pod], step: int) -> Recovery:
        """The record of a restart that will stop exactly these pods."""
        view, workload = self._view, affected.workload
        return replace(
            machine.begin(None, self._now),
            cause=cause,
            reason=affected.reason,
            nodes=affected.nodes[:8],
            pods=tuple(sorted(map(_short, pods))),
            requeues=eligibility.requeues_with(view, affected),
            job=str(next(iter(workload.owners), workload.ref)),
            step=step,
            queue=workload.queue,
            gpus=view.gpus_of(view.pods_of[workload.uid]),
            pod_count=sum(pod.placed for pod in view.pods_of[workload.uid]),
            finished_pods=view.finished_pods(workload),
            unread=workload.recovery.unread if workload.recovery else "",
        )

    def _follow(self, key: str, record: Recovery, group: Workload | None) -> None:
        """`group` is None between two PodGroups of one job, and once the job has ended."""
        job, index = self._volcano.jobs.get(key), self._view.index
        old = _still_running(record, index.pods_of[group.uid] if group else index.pods.values())
        facts = self._facts(record, job, group, stopped=not old)
        if (
            group
            and record.step == 1
            and record.is_queued
            and not facts.ended
            and (second := self._second(record, group))
        ):
            self._records[key] = second
            self._underway.append((second, group))
            return
        step = self._advance(record, facts, old)
        record = step.record
        if group and step.intent == machine.Intent.STOP:
            record = self._go_on_stopping(record, group, old)
        self._records[key] = record
        if group and not group.over and not record.is_over:
            self._underway.append((record, group))
        if group and record.outcome not in ("Finished", "FailedInRecovery", machine.ABANDONED):
            self._notices += job_events(group, "Requeued", record.cause, record.since)
        about = [group.ref, *group.owners[:1]] if group else [job.ref] if job else []
        if step.message:
            self._notices += (Notice(r, record.outcome, step.message, str(record.since), step.warning) for r in about)

    def _second(self, record: Recovery, group: Workload) -> Recovery | None:
        """The second step begins once the new pods have nodes, or at the deadline.

        The new pods restart too, so that all start together.
        """
        view, limit = self._view, self._view.settings.recovery.replace_within
        pods = _unfinished(view.pods_of[group.uid])
        late = self._now - record.phase_since > limit and not any(pod.state == "terminating" for pod in pods)
        if self._cluster.observes or not (self._is_whole(group) or late):
            return None
        if budget := self._budgets(group).against(pods):
            message = f"Its broken pods were replaced, but {named(budget)} forbids restarting the others"
            self._notices += job_events(group, "WaitingForBudget", message, record.since)
            return None if late else record
        second = replace(
            machine.stop_again(record, self._now),
            pods=tuple(sorted(map(_short, pods))),
            step=2,
            parking_since=self._now,
            tries=(),
            tagged_at=0,
        )
        needs = state_size.needs(second, "") - state_size.needs(record, "")
        if needs > self._spare_bytes:
            return record
        self._spare_bytes -= needs
        return second

    def _advance(self, record: Recovery, facts: machine.Facts, old: list[Pod]) -> machine.Transition:
        """Time in which we were down, or only observed, must not count against a restart."""
        settings, now = self._view.settings.recovery, self._now
        if record.is_requeuing and not facts.ended and now - record.phase_since > settings.eviction_timeout:
            untouched = len(old) == len(record.pods) and not any(pod.out_of_sync for pod in old)
            if old and untouched and self._knows_losses and self._losses.keys().isdisjoint(record.nodes):
                message = "Its nodes were repaired before any pod was stopped, so it is not restarted"
                return machine.end(replace(record, pods=()), now, machine.ABANDONED, message, warning=False)
            if old and (len(record.tries) < TRIES or not self._is_next_try(record) or self._cluster.observes):
                return machine.Transition(record, machine.Intent.STOP)
        if record.is_requeuing and not old and facts.placed and now - record.since > settings.max_wait:
            record = machine.resume(record, now)
        return machine.advance(record, facts, settings, now)

    def _is_next_try(self, record: Recovery) -> bool:
        last = max((record.phase_since, *record.tries))
        return self._now - last >= self._view.settings.recovery.eviction_timeout / (TRIES + 1)

    def _go_on_stopping(self, record: Recovery, group: Workload, old: list[Pod]) -> Recovery:
        if self._cluster.observes:
            message = f"Observe mode, so not done: stop its last {text.counted(len(old), 'old pod')}. Enforce mode will"
            self._notices += job_events(group, "WouldRequeue", f"{message} finish the restart", record.since)
            return replace(record, tries=())
        if self._now - max(record.since, record.waits_from) > self._view.settings.recovery.max_wait / 2:
            # The gang's wait for room has yet to begin.
            record = replace(record, waits_from=self._now)
        waited = self._now - (record.tagged_at or record.phase_since)
        steps = list(self._stop(group, old, waited))
        self._steps += steps
        if any(isinstance(step[0], TagPod) for step in steps) and waited > TAG_SECONDS / 3:
            record = replace(record, tagged_at=self._now)
        is_new = len(record.tries) < TRIES and self._is_next_try(record)
        return replace(record, tries=(*record.tries, self._now)) if is_new else record

    def _facts(self, record: Recovery, job: Job | None, group: Workload | None, stopped: bool) -> machine.Facts:
        # Volcano deletes the PodGroup of a job that ends, so only the job can tell how it ended.
        if job and job.phase == "Failed":
            pods = tuple(pod for pod in self._view.index.pods.values() if pod.owner and pod.owner.uid == job.ref.uid)
            return machine.Facts(stopped, "failed", pods)
        if (job and job.phase in assemble.ENDED) or not (job or group):
            return machine.Facts(stopped, "succeeded")
        return self._facts_of_group(record, group, stopped) if group else machine.Facts(stopped, resume_now=True)

    def _facts_of_group(self, record: Recovery, group: Workload, stopped: bool) -> machine.Facts:
        pods = tuple(self._view.pods_of[group.uid])
        # Volcano also calls a group completed for as long as all that it has are the pods that we killed.
        finished = group.finished and any(pod.state == "succeeded" and _short(pod) not in record.pods for pod in pods)
        # A kubelet refuses a pod whose GPUs another scheduler has just given away, or that have failed.
        placed = self._is_whole(group) and all(pod.accepted for pod in pods if pod.placed)
        lost = self._view.lost_pods(group, record, sum(pod.placed for pod in pods))
        # A gang may run at its minimum while its other pods are still on their way.
        placed = placed and (not lost or self._has_settled(record, pods))
        return machine.Facts(stopped, "succeeded" if finished else "", placed=placed, lost_pods=lost, resume_now=True)

    def _has_settled(self, record: Recovery, pods: Iterable[Pod]) -> bool:
        is_ending = any(pod.state == "terminating" for pod in pods)
        return not is_ending and self._now - record.phase_since > self._view.settings.recovery.eviction_timeout

    def _is_whole(self, group: Workload) -> bool:
        return self._view.is_whole(dataclasses.replace(group, recovery=None))

    def _is_unserved(self, group: Workload, record: Recovery) -> bool:
        """Whether the gang was queued before this plan and still lacks nodes, with no pod left to wait out."""
        is_waiting = record.is_queued and self._records.get(group.record_key) == record and not group.over
        pods = self._view.pods_of[group.uid]
        return is_waiting and not self._is_whole(group) and not any(pod.state == "terminating" for pod in pods)

    def _see_to_blocked(self, group: Workload) -> None:
        """Frees a restarted gang's nodes of intruders, or else tells what blocks the gang once it is overdue."""
        record, pods, limits = group.recovery, self._view.pods_of[group.uid], self._view.settings.recovery
        overdue = record and self._now - record.since > limits.stranded_for
        if not (record and (overdue or record.step == 2) and self._is_unserved(group, record)):
            return
        if not ((forecast := self._turns.forecasts.get(group.uid)) and forecast.outcome == "blocked"):
            return
        # With all its new pods there, Volcano serves the gang before the backlog.
        due = (
            len(pods) >= self._volcano.groups[group.uid].min_member and limits.park_borrowers and not self._breaker_open
        )
        if not (due and self._remove(methods.intruders(record, pods, forecast), group, record)) and overdue:
            fixes = "".join(f". Fix: {finding.fix}" for finding in forecast.findings[:1])
            self._decide(group, obstacle=Obstacle("ReclaimBlocked", "; ".join(forecast.reasons) + fixes, lead=""))

    def _remove(self, intruders: list[Pod], group: Workload, record: Recovery) -> bool:
        """Deletes all of them, or none if that would cost one of their jobs a retry or break a budget."""
        jobs = [(pod, job) for pod in intruders if (job := self._view.workload_of(pod))]
        stop_methods = (method(self._view, self._volcano, job) for _, job in jobs)
        if (
            any(self._view.runs_on_observed(job) for _, job in jobs)
            or any(stop_method.code or stop_method.tags for stop_method in stop_methods)
            or self._budgets(group).against(intruders)
        ):
            return False
        message = f"It took a node of {group.ref} while that was restarted, so its pod is deleted"
        for pod, job in jobs:
            self._steps += self._stop(job, [pod], 0)
            if not self._cluster.observes:
                self._notices += job_events(job, "PreemptedForRecovery", message, record.since)
        return bool(jobs)

    def _stop(self, workload: Workload, pods: list[Pod], waited: float) -> Iterator[Steps]:
        """Half a gang is of no use, so one that was begun is finished even if the breaker opens."""
        stop_method = method(self._view, self._volcano, workload)
        if stop_method.code:
            return
        for pod in pods:
            if stop_method.tags and not pod.out_of_sync:
                yield (TagPod(pod, names.OUT_OF_SYNC),)
            elif stop_method.may_delete and (not stop_method.tags or waited > TAG_SECONDS):
                # A Job counts a deleted pod as failed even if it had no node.
                owner = pod.owner and self._view.index.owners.get(pod.owner.uid)
                if owner and owner.saved_by_mark and not pod.disruption_target:
                    yield MarkPod(pod, f"Restarted by {names.FIELD_MANAGER}"), DeletePod(pod)
                else:
                    yield (DeletePod(pod),)
