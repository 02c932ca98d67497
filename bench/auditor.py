"""Checks the design's invariants against every version of every Node and Workload that a watch delivers."""

import json
import math
import time
from collections import Counter

from backstop_core import names
from backstop_core.mirror import Mirror
from backstop_sandbox import manifests
from backstop_sandbox.observer import condition, job_name

IN_FLIGHT_SECONDS = 0.5
"""No write can depend on another object, so one that is on its way when a fence is lifted still lands."""
SECOND_TRY = "second tries after the node's repair"
IN_FLIGHT = "requeues on their way as the fence was lifted"
FOREIGN_TAINT = {"key": "example.com/theirs", "effect": "PreferNoSchedule"}


class Auditor:
    """The two watches are not in step, so versions are put in the API server's own order before they are judged."""

    def __init__(self, kube, guaranteed, untouchable):
        self._guaranteed, self._untouchable, self._history = guaranteed, untouchable, []
        paths = ("/api/v1/nodes", manifests.path(manifests.KUEUE, "Workload"))
        self.mirrors = [Mirror(kube, path, json.loads, self._changed) for path in paths]
        self.broken, self.excused, self.violations = set(), set(), []
        """Nodes that are really broken, and jobs that have a pod on one."""
        self.allowed = Counter({SECOND_TRY: 0, IN_FLIGHT: 0})
        """Requeues with no fence on their node that are no violation. They are counted so that none is hidden."""
        self._fenced, self._lifted, self._opened = set(), {}, set()

    def _changed(self, old, new):
        if old and new:
            self._history.append(
                (int(new["metadata"]["resourceVersion"]), old, new, {*self.broken}, {*self.excused}, time.monotonic())
            )

    def audit(self):
        for _, old, new, broken, excused, at in sorted(self._history, key=lambda entry: entry[0]):
            self._now = at
            found = self._node(old, new, broken) if "podSets" not in new["spec"] else self._workload(old, new, excused)
            self.violations += [f"{new['metadata']['name']}: {text}" for text in found]
        self._history.clear()

    def _node(self, old, new, broken):
        name = new["metadata"]["name"]
        was, now = (any(t["key"] == names.TAINT for t in node["spec"].get("taints", ())) for node in (old, new))
        (self._fenced.add if now else self._fenced.discard)(name)
        if was and not now:
            self._lifted[name] = self._now
        if now != was and now != (name in broken):
            yield "5: fenced while healthy" if now else "5: unfenced while broken"
        if FOREIGN_TAINT in old["spec"].get("taints", ()) and FOREIGN_TAINT not in new["spec"].get("taints", ()):
            yield "7: someone else's taint was removed"

    def _workload(self, old, new, excused):
        job = job_name(new)
        recovery = json.loads(new["metadata"].get("annotations", {}).get(names.RECOVERY_ANNOTATION, "{}"))
        stopped = old["spec"]["active"] and not new["spec"]["active"] and condition(old, "Admitted")
        evicted = (condition(new, "Evicted") or {}).get("reason") if not condition(old, "Evicted") else None
        if job in self._untouchable and old["spec"]["active"] != new["spec"]["active"]:
            yield "4, 7: it was not ours to touch"
        if (stopped and recovery.get("phase") == "requeuing") or evicted == "NodeFailures":
            yield from self._requeue(new["metadata"]["uid"], recovery)
        if job in self._guaranteed and (evicted == "Preempted" or (stopped and recovery.get("phase") == "parked")):
            yield "2: a guaranteed job made room for another"
        if job in self._guaranteed and (stopped or evicted == "NodeFailures") and job not in excused:
            yield "2: a healthy job was requeued"
        if names.HOLD_LABEL in new["metadata"].get("labels", {}) and evicted == "Preempted":
            yield "3: a hold was preempted"

    def _requeue(self, uid, recovery):
        """A recovery must open under a fence. It may try again after the repair: the job is still owed a place."""
        key, nodes = (uid, recovery["since"]), recovery["nodes"]
        again = key in self._opened
        self._opened.add(key)
        if not self._fenced.isdisjoint(nodes):
            return
        if again:
            self.allowed[SECOND_TRY] += 1
        elif any(self._now - self._lifted.get(name, -math.inf) < IN_FLIGHT_SECONDS for name in nodes):
            self.allowed[IN_FLIGHT] += 1
        else:
            yield f"1: requeued with no fence: {recovery}"
