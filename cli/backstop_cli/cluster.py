"""One look at the live cluster, for the commands that read it."""

import time
from pathlib import Path

from backstop_core import settings_file
from backstop_core.kube import Kube
from backstop_core.settings import Settings
from backstop_reconciler.cluster.inputs.collector import Collector
from backstop_reconciler.cluster.inputs.live import Reader
from backstop_reconciler.model.findings import Subject
from backstop_reconciler.schedulers.kueue.view import View
from backstop_reconciler.status import present


def settings_of(collector: Collector, config: Path | None) -> Settings:
    return settings_file.load(config) if config else collector.settings or Settings()


async def look(kube: Kube, config: Path | None, pods: bool = True, namespace: str = "") -> tuple[Subject, View]:
    """With a `namespace` it does with what may be read there. Without `pods` it reads them only if there is trouble."""
    reader = Reader(kube, namespace=namespace)
    collector = await reader.read(pods)
    await reader.check_leader(time.time())

    def seen() -> tuple[Subject, View]:
        subject = collector.subject(live=True)
        return subject, View(subject.snapshot, settings_of(collector, config), time.time())

    subject, view = seen()
    if pods or present.is_calm(view):
        return subject, view
    await reader.read_pods()
    return seen()
