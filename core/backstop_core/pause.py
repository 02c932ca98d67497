"""What `pause` and `resume` last said. Both services watch it, so it acts at once and outlasts an upgrade."""

import msgspec

from backstop_core import names, stored
from backstop_core.notices import Ref
from backstop_core.settings import PausedSettings, Settings
from backstop_core.stored import Stored

VERSION = 1
REF = Ref("v1", "ConfigMap", names.NAMESPACE, "gpu-backstop-pause", "")
KEY = "pause.json"


class Pause(Stored, frozen=True):
    version: int
    is_on: bool
    at: float = 0
    """When the command was given, by the API server's clock."""
    frees_holds: bool = False


class _ConfigMap(msgspec.Struct):
    data: dict[str, str] = {}


def decode(configmap: bytes) -> Pause:
    """One that cannot be read pauses, so that a ConfigMap made by hand in an emergency does too."""
    return stored.read(msgspec.json.decode(configmap, type=_ConfigMap).data.get(KEY), Pause) or Pause(VERSION, True)


def applied(settings: Settings, pause: Pause | None) -> Settings:
    """The settings that are in force under this pause."""
    if not (pause and pause.is_on):
        return settings
    recovery = settings.recovery.model_copy(update={"holds": False}) if pause.frees_holds else settings.recovery
    return PausedSettings.model_construct(**{**dict(settings), "mode": "observe", "recovery": recovery})
