"""What the sandbox's API server shows, kept current by watches, for the demo and the tests to wait on."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable

from backstop_core import names
from backstop_core.api import Json
from backstop_core.mirror import Mirror
from backstop_sandbox import manifests, waiting
from backstop_sandbox.sandbox import Sandbox


def condition(item: Json, kind: str) -> Json | None:
    """The condition, if it is true."""
    found = item.get("status", {}).get("conditions", ())
    return next((c for c in found if c["type"] == kind and c["status"] == "True"), None)


def job_name(item: Json) -> str:
    """Of a pod or a Workload."""
    meta = item["metadata"]
    owners = sorted(meta.get("ownerReferences", ()), key=lambda owner: owner["kind"] == "Pod")
    return str((owners or [meta])[0]["name"])


class Observer:
    def __init__(self, box: Sandbox) -> None:
        self.box = box
        self.evictions: list[tuple[str, str]] = []
        """Each time that a Workload with quota was evicted: its job's name, and Kueue's reason."""
        self.reservations: list[str] = []
        """The job's name, each time that a Workload was given quota."""
        self.nodes: Mirror[Json] = Mirror(box.kube, "/api/v1/nodes", json.loads, lambda old, new: None)
        self.workloads: Mirror[Json] = Mirror(
            box.kube, manifests.path(manifests.KUEUE, "Workload"), json.loads, self._workload_changed
        )

    def _workload_changed(self, old: Json | None, new: Json | None) -> None:
        if new and condition(new, "QuotaReserved") and not (old and condition(old, "QuotaReserved")):
            self.reservations.append(job_name(new))
        evicted = condition(new, "Evicted") if new else None
        if old and evicted and condition(old, "QuotaReserved") and not condition(old, "Evicted"):
            self.evictions.append((job_name(old), evicted["reason"]))

    def node(self, name: str) -> Json:
        return next(node for node in self.nodes.items.values() if node["metadata"]["name"] == name)

    def fenced(self) -> set[str]:
        return {
            node["metadata"]["name"]
            for node in self.nodes.items.values()
            if any(taint["key"] == names.TAINT for taint in node["spec"].get("taints", ()))
        }

    def workload(self, job: str) -> Json | None:
        """Of an elastic job's several, the one that is not finished."""
        found = (item for item in self.workloads.items.values() if job_name(item) == job)
        return min(found, key=lambda item: bool(condition(item, "Finished")), default=None)

    def holds(self) -> list[Json]:
        return [w for w in self.workloads.items.values() if names.HOLD_LABEL in w["metadata"].get("labels", {})]

    def held(self) -> dict[str, int]:
        """Units held for lost GPUs, by ClusterQueue."""
        found: dict[str, int] = {}
        for hold in self.holds():
            if condition(hold, "Admitted") and hold["metadata"]["labels"][names.HOLD_LABEL] == "lost":
                given_back = sum(entry["count"] for entry in hold["status"].get("reclaimablePods", ()))
                queue = hold["status"]["admission"]["clusterQueue"]
                found[queue] = found.get(queue, 0) + hold["spec"]["podSets"][0]["count"] - given_back
        return found

    def pods(self, job: str | None = None, phase: str = "Running") -> list[Json]:
        return [
            pod
            for pod in self.box.pods.items.values()
            if pod["status"]["phase"] == phase and "deletionTimestamp" not in pod["metadata"]
            if job in (None, job_name(pod))
        ]

    def nodes_of(self, job: str) -> list[str]:
        """One entry for each running pod."""
        return sorted(pod["spec"]["nodeName"] for pod in self.pods(job))

    async def until(self, what: str, check: Callable[[], object], seconds: float = 60) -> None:
        def checked() -> object:
            self.box.plane.check_processes()
            return check()

        await waiting.until(what, checked, seconds, every=0.01)


@contextlib.asynccontextmanager
async def observing(box: Sandbox) -> AsyncIterator[Observer]:
    observer = Observer(box)
    with contextlib.ExitStack() as stack:
        for mirror in (observer.nodes, observer.workloads):
            stack.callback(asyncio.create_task(mirror.run()).cancel)
        await observer.until("the watches", lambda: observer.nodes.synced and observer.workloads.answered)
        yield observer
