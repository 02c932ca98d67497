"""Keeps a service's settings in step with the pause."""

from collections.abc import Callable

from backstop_core import pause
from backstop_core.api import collection_path
from backstop_core.kube import Kube
from backstop_core.mirror import Mirror
from backstop_core.settings_file import LiveSettings


def watch(kube: Kube, settings: LiveSettings, changed: Callable[[], None]) -> Mirror[pause.Pause]:
    """A service runs it, and does not act before `is_known` says so."""

    def take(old: pause.Pause | None, new: pause.Pause | None) -> None:
        settings.set_pause(next(iter(mirror.items.values()), None))
        changed()

    path = collection_path(pause.REF.api_version, pause.REF.kind, pause.REF.namespace)
    mirror = Mirror(kube, path, pause.decode, take, query={"fieldSelector": f"metadata.name={pause.REF.name}"})
    return mirror


def is_known(mirror: Mirror[pause.Pause]) -> bool:
    """A service that may not read the pause goes on, since it would otherwise never act. `doctor` names that right."""
    return mirror.synced or bool(mirror.error and mirror.error.status == 403)
