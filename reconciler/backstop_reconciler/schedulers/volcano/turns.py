"""Forecasts for several gangs in turn, each with only the room and the victims that those before it leave."""

import dataclasses
import functools
from collections.abc import Collection, Iterable

from backstop_core.text import listed
from backstop_reconciler.model.kubernetes import Pod
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.model.volcano import Volcano
from backstop_reconciler.placement import fit
from backstop_reconciler.schedulers.volcano.reclaim import NO_ROOM, Forecaster, Verdict


class Turns:
    def __init__(self, view: ClusterView, volcano: Volcano, room: fit.Room) -> None:
        self._view, self._volcano, self._room = view, volcano, room
        self.forecaster = Forecaster(view, volcano, room.fork())
        self.version = self.forecaster.version
        self.verdicts: dict[str, Verdict] = {}
        """By UID, for the gangs that have had their turn."""

    @functools.cached_property
    def _alone(self) -> Forecaster:
        return Forecaster(self._view, self._volcano, self._room)

    def judge(self, workload: Workload, lost_node: str | None) -> Verdict:
        group = self._volcano.groups[workload.uid]
        verdict = self.forecaster.judge(group, lost_node)
        served = [uid for uid, other in self.verdicts.items() if other.outcome != "blocked" and uid != workload.uid]
        if verdict.outcome != "blocked" or not served or self._alone.judge(group, lost_node).outcome == "blocked":
            return verdict
        # Nothing is wrong with its set-up, so the findings would mislead.
        ahead = listed(str(self._volcano.groups[uid].workload.ref) for uid in served)
        reasons = (*(r for r in verdict.reasons[:1] if r == NO_ROOM), f"the room is expected to go to {ahead} first")
        return dataclasses.replace(verdict, reasons=reasons, findings=())

    def take(self, workload: Workload, verdict: Verdict, stopped: Iterable[Pod], lost_node: str | None) -> None:
        self.verdicts[workload.uid] = verdict
        self.forecaster.book(self._volcano.groups[workload.uid], verdict, {pod.uid for pod in stopped}, lost_node)

    def resume(self, workload: Workload, old: Collection[Pod], lost_node: str | None) -> None:
        """The turn of a gang whose restart began in an earlier plan."""
        self.forecaster.fill_up(self._volcano.groups[workload.uid])
        verdict = self.forecaster.judge_without(workload.uid, old) if old and not lost_node else None
        self.take(workload, verdict or self.judge(workload, lost_node), old, lost_node)
