"""One look at the live cluster, for the commands that read it."""

import gc
import time
from pathlib import Path

from backstop_core import pause, settings_file
from backstop_core.kube import Kube
from backstop_core.settings import Settings
from backstop_reconciler.cluster import statuses
from backstop_reconciler.cluster.inputs.collector import Collector
from backstop_reconciler.cluster.inputs.live import Reader
from backstop_reconciler.model.findings import Subject
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.status import problems

OBJECTS_BETWEEN_COLLECTIONS = 1_000_000


def settings_of(collector: Collector, config: Path | None) -> Settings:
    return pause.applied(settings_file.load(config) if config else collector.settings or Settings(), collector.pause)


async def look(kube: Kube, config: Path | None, pods: bool = True, namespace: str = "") -> tuple[Subject, ClusterView]:
    """With a `namespace` it does with what may be read there. Without `pods` it reads them only if there is trouble."""
    reader = Reader(kube, namespace=namespace)
    # A large cluster is millions of objects with no cycle among them.
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    collector = await reader.read(pods)
    await reader.check_leader(time.time())

    def seen() -> tuple[Subject, ClusterView]:
        subject = collector.subject(live=True)
        return subject, ClusterView(subject.snapshot, settings_of(collector, config), time.time())

    subject, view = seen()
    if pods or problems.is_calm(view):
        return subject, view
    await reader.read_pods()
    return seen()


async def fleet(kube: Kube) -> ClusterView | None:
    """Nodes, queues and our state, without jobs. None if the user may not read them."""
    reader = Reader(kube)
    with statuses.ignoring(403):
        collector = await reader.read(pods=False, jobs=False)
        return ClusterView(collector.subject(live=True).snapshot, settings_of(collector, None), time.time())
    return None


async def held_back(kube: Kube, node: str) -> str:
    """For a command that has just declared a fault on this node. It reads neither jobs nor queues."""
    reader = Reader(kube)
    await reader.read_own_state(node)
    await reader.check_leader(time.time())
    subject = reader.collector.subject(live=True)
    view = ClusterView(subject.snapshot, settings_of(reader.collector, None), time.time())
    return problems.held_back(view, subject, node)
