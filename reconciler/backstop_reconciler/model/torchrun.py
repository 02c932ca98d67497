"""How long `torchrun` gives its workers to stop. It does not know the pod's grace period."""

import re
from collections.abc import Iterable

import msgspec

from backstop_reconciler.model import wire

DEFAULT_SECONDS = 30
VARIABLE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
_LAUNCHER = re.compile(rb"torchrun\b|torch\.distributed\.(run|launch)\b")
"""It is sought in JSON, where a line may begin with the letter n of its escape."""
_STATED = re.compile(rf"(?:--shutdown[-_]timeout[=\s]+|{VARIABLE}=)(\d{{0,9}})")


class _Variable(wire.Wire, frozen=True):
    name: str = ""
    value: str | int = ""


def cuts_short_at(containers: Iterable[wire.Container], grace: int) -> int | None:
    """The seconds after which it kills the workers, if that is 30 or fewer and the pod has longer."""
    for container in containers if grace > DEFAULT_SECONDS else ():
        parts = bytes(container.command), bytes(container.args)
        if any(map(_LAUNCHER.search, parts)):
            words = (str(word) for part in parts for word in msgspec.json.decode(part) or ())
            env = msgspec.json.decode(container.env, type=list[_Variable] | None) or ()
            stated = _STATED.search(" ".join((*words, *(f"{entry.name}={entry.value}" for entry in env))))
            # A value that comes from elsewhere cannot be judged, and shows that the author knows of the limit.
            seconds = int(stated[1] or grace) if stated else DEFAULT_SECONDS
            if seconds <= DEFAULT_SECONDS:
                return seconds
    return None
