"""Keeps one tenant's names from another.

Our messages name a job or a pod as namespace/name. Before one is written where tenants can read it, each such name
from another namespace becomes a UID, with the queue if it is a job's. Commands and incidents keep the names.
"""

import re
from collections.abc import Collection, Container
from typing import NamedTuple

from backstop_core import names
from backstop_reconciler.model.index import Index
from backstop_reconciler.model.queueing import Workload

_NAMED = re.compile(r"(?<![\w./-])(?:(?:Workload|PodGroup) )?([a-z0-9-]+)/([a-z0-9](?:[a-z0-9.-]*[a-z0-9])?)")


def anonymous(workload: Workload, queue: str) -> str:
    return f"{workload.ref.kind} {workload.uid}" + (f" of queue {queue}" if queue else "")


class Directory(NamedTuple):
    indexes: Collection[Index]
    """One for each scheduler."""
    namespaces: Container[str]
    queues: dict[tuple[str, str], str]
    """The ClusterQueue of each LocalQueue, by namespace and name."""

    def for_readers_in(self, namespace: str, message: str) -> str:
        def shown(match: re.Match[str]) -> str:
            if match[1] in (namespace, names.NAMESPACE):
                return match[0]
            unknown = "an object in another namespace" if match[1] in self.namespaces else match[0]
            return self._described(match[1], match[2]) or unknown

        # Only operators can read our own namespace.
        return message if namespace == names.NAMESPACE else _NAMED.sub(shown, message)

    def _described(self, namespace: str, name: str) -> str:
        for index in self.indexes:
            if workload := index.named(namespace, name):
                return anonymous(workload, workload.queue or self.queues.get((namespace, workload.local_queue), ""))
        # Few messages name another namespace's pod, so no index is kept for this.
        pods = (pod for index in self.indexes for pod in index.pods.values())
        return next((f"pod {pod.uid}" for pod in pods if pod.name == name and pod.namespace == namespace), "")
